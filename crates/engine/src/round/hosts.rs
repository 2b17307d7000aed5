//! Plans providers and the hosts stage, and reports the hosts that cannot be planned.

use std::collections::BTreeMap;

use super::clusters::Clusters;
use super::fleet::Refusal;
use super::{Intent, Observation, Wait, handover};
use crate::disruption::Problem;
use crate::kind::{HostInput, ProviderInput};
use crate::model::{Demand, Fleet, Host, Power, Sight, Wishes};
use crate::names::{Name, NodePath, PoolRef};
use crate::plan::{Action, Goal, Plan, Target};

#[derive(Default)]
pub struct Hosts {
    pub plan: Plan,
    /// Of the hosts that were planned.
    pub problems: BTreeMap<Name, Vec<Problem>>,
}

/// Whether the orb is about to be rid of the machine. One that no cluster uses also leaves by being detached.
pub fn is_leaving(host: &Host, demands: &BTreeMap<PoolRef, Demand>) -> bool {
    match demands.get(&host.machine.pool) {
        None => host.is_leaving(&Demand::Free) || host.machine.flags.detach,
        Some(demand) => host.is_leaving(demand),
    }
}

pub fn plan(
    intent: &Intent<'_>,
    seen: &Observation,
    fleet: &Fleet,
    clusters: &Clusters,
    demands: &BTreeMap<PoolRef, Demand>,
) -> Hosts {
    let mut all = Hosts::default();
    let refusals = seen.refusals(intent.env);
    let cluster_wishes: Vec<_> =
        clusters.needs.iter().map(|(name, needs)| (NodePath::cluster(name), &needs.wishes)).collect();
    let (nothing, root, of_orb) = (Wishes::default(), NodePath::root(), intent.orb().egress.wishes());

    for (name, entry) in &intent.orb().providers {
        let node = &entry.path;
        let view = match seen.providers.get(name).map(|answer| &answer.outcome) {
            Some(Ok(view)) => view,
            Some(Err(error)) => {
                all.plan.error(node, Target::whole(), error);
                continue;
            }
            None => {
                all.plan.wait(node, Target::whole(), &Wait::Late);
                continue;
            }
        };
        let own = demands.iter().filter(|(pool, _)| pool.provider == *name);
        let own_demands = own.map(|(pool, demand)| (pool.pool.clone(), demand.clone())).collect();
        let input = ProviderInput { env: intent.env, goal: intent.goal(node), fleet, demands: &own_demands };
        let child_wishes = view.wishes(&input);
        let children = child_wishes.iter().filter(|(child, _)| intent.pause(child).is_none());
        let wishers: Vec<_> = children.chain(cluster_wishes.iter().map(|(path, wishes)| (path, *wishes))).collect();

        let machines = fleet.inventories.get(name).into_iter().flat_map(|inventory| &inventory.machines);
        let hosts: Vec<_> = machines.filter_map(|machine| fleet.hosts.get(&machine.name)).collect();
        let view_of = |host: &Host| host.facts().and(seen.hosts.get(host.name())?.outcome.as_deref().ok());
        let views: Vec<_> = hosts.iter().filter_map(|host| Some((*host, view_of(host)?))).collect();
        for host in &hosts {
            let is_leaving = is_leaving(host, demands);
            if is_leaving && host.machine.disposable {
                // A busy machine gets no step, so without a reason it would pass for deleted.
                if host.busy {
                    let locked = seen.facts(host.name()).filter(|facts| facts.locked);
                    let reason = locked.map_or(Wait::Stale, |facts| Wait::Locked(facts.lock_holder.clone()));
                    all.plan.wait(node, host.name(), &reason);
                }
                continue;
            }
            let answer = seen.hosts.get(host.name()).map(|answer| &answer.outcome);
            let demand = demands.get(&host.machine.pool).unwrap_or(&Demand::Free);
            let bare = HostInput {
                env: intent.env,
                node,
                host,
                fleet,
                goal: host.goal,
                demand,
                wishes: BTreeMap::new(),
                probed: &views,
            };
            if let Some(Ok(probed)) = answer
                && let Some(plan) = handover::plan(&**probed, &bare, refusals.get(host.name()))
            {
                all.plan.extend(plan);
                continue;
            }
            let (Sight::Seen(facts), Some(Ok(probed))) = (&host.sight, answer) else {
                let error = answer.and_then(|outcome| outcome.as_ref().err());
                report_unseen(node, host, error, refusals.get(host.name()), &mut all.plan);
                continue;
            };
            if facts.locked {
                all.plan.wait(node, host.name(), &Wait::Locked(facts.lock_holder.clone()));
            }
            let is_undecided = |wisher: &NodePath| {
                let mut all = clusters.needs.iter();
                all.any(|(name, needs)| needs.undecided.contains(host.name()) && NodePath::cluster(name) == *wisher)
            };
            let decided = wishers.iter().filter(|(path, _)| !is_undecided(path));
            let of_others = decided.map(|(path, wishes)| (*path, wishes.get(host.name()).unwrap_or(&nothing)));
            let all_wishes = of_others.chain([(node, &*host.machine.wishes), (&root, &of_orb)]);
            let wishes = all_wishes.filter(|(wisher, _)| intent.is_in_scope(wisher)).collect();
            let goal = if is_leaving { Goal::Absent } else { Goal::Present };
            let planned = probed.plan(&HostInput { goal, wishes, ..bare });
            all.problems.insert(host.name().clone(), planned.problems);
            if host.goal != goal && host.goal == Goal::Absent && !host.machine.disposable {
                all.plan.wait(node, host.name(), &Wait::NotReleased);
            }
            // A machine on its way out is kept up until it is released: it may have an address to hand over.
            if goal == Goal::Absent || input.goal == Goal::Present {
                all.plan.extend(planned.plan);
            }
        }
        pin_host_keys(intent, node, &hosts, &mut all.plan);
        if !entry.flags.detach || hosts.iter().any(|host| !host.machine.flags.detach) {
            all.plan.extend(view.plan(&input));
        }
    }
    all
}

fn report_unseen(node: &NodePath, host: &Host, error: Option<&String>, refusal: Option<&Refusal>, plan: &mut Plan) {
    let name = host.name();
    match (refusal, error, host.machine.power) {
        (Some(Refusal::Foreign(mark)), ..) => {
            let reason = Wait::ForeignMark { name: mark.owner.name.to_string(), id: mark.owner.id.to_string() };
            match host.goal {
                Goal::Present => plan.wait(node, name, &reason),
                Goal::Absent => {
                    plan.notice(node, name, format!("left alone: it belongs to the orb {}", mark.owner.name))
                }
            }
        }
        (Some(Refusal::Twin(twin)), ..) if twin == name => {
            plan.error(node, name, "two providers have a machine of this name; rename one")
        }
        (Some(Refusal::Twin(twin)), ..) => plan.error(
            node,
            name,
            format!(
                "bears the same id as {twin}; list the machine once, or if it is a clone, remove {} from it",
                crate::shell::STATE_FOLDER
            ),
        ),
        // Its provider says what it does about that.
        (.., Power::Off) => {}
        (.., Power::Booting) => plan.wait(node, name, &Wait::Booting),
        (_, Some(_), _) if matches!(host.sight, Sight::Awaited) => plan.wait(node, name, &Wait::Rebooting),
        // It may be rebooting because we told it to.
        (_, Some(_), _) if host.busy => plan.wait(node, name, &Wait::Stale),
        (_, Some(error), _) => plan.error(node, name, error),
        (_, None, _) => plan.wait(node, name, &Wait::Late),
    }
}

/// One step for all of a provider's hosts, so that a first contact with many makes one commit.
fn pin_host_keys(intent: &Intent<'_>, node: &NodePath, hosts: &[&Host], plan: &mut Plan) {
    let mut pins = BTreeMap::new();
    let mut actions = Vec::new();
    for (host, facts) in
        hosts.iter().filter(|host| host.goal == Goal::Present).filter_map(|host| Some((host, host.facts()?)))
    {
        let before = pins.len();
        let is_new = |(route, key): &(String, String)| intent.env.memory.host_keys.get(route) != Some(key);
        pins.extend(facts.new_host_keys.clone().into_iter().filter(is_new));
        actions.extend((pins.len() > before).then(|| Action::safe(format!("pin the host key of {}", host.name()))));
    }
    if pins.is_empty() {
        return;
    }
    let why = format!("Pin host keys for {node}");
    plan.step(node, Target::part("host keys"), actions, |context| async move {
        context.remember(&why, move |memory| memory.host_keys.extend(pins.clone())).await
    });
}
