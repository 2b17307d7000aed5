//! Plans providers and the hosts stage, and reports the hosts that cannot be planned.

use std::collections::BTreeMap;

use super::clusters::ClusterPlans;
use super::fleet::HostRefusal;
use super::gather::value_or_report;
use super::pins::pin_host_keys;
use super::{EngineWait, Planner, PoolDemands, handover};
use crate::code::Code;
use crate::disruption::Problem;
use crate::kind::{HostInput, ProviderInput};
use crate::model::{DesiredHost, Host, PoolDemand, Power, ProbeResult};
use crate::names::{Name, TreePath};
use crate::plan::{Goal, Plan};
use crate::shell::STATE_FOLDER;

#[derive(Default)]
pub struct HostPlans {
    pub plan: Plan,
    /// The problems of each host that was planned.
    pub problems: BTreeMap<Name, Vec<Problem>>,
}

/// Whether the machine is about to leave the orb. A machine that no cluster uses also leaves by being detached.
pub fn is_leaving(host: &Host, demands: &PoolDemands) -> bool {
    match demands.get(&host.machine.pool) {
        None => host.is_leaving(&PoolDemand::Free) || host.machine.flags.detach,
        Some(demand) => host.is_leaving(demand),
    }
}

impl Planner<'_> {
    pub(super) fn plan_hosts(&self, clusters: &ClusterPlans, demands: &PoolDemands) -> HostPlans {
        let Self { input, observed, fleet, .. } = *self;
        let (env, mut all) = (input.env, HostPlans::default());
        let refusals = observed.refusals(env);
        let cluster_needs: Vec<_> =
            clusters.needs.iter().map(|(name, needs)| (TreePath::cluster(name), needs)).collect();
        let (nothing, root, of_orb) = (DesiredHost::default(), TreePath::root(), input.orb().egress.desired());

        for (name, entry) in &input.orb().providers {
            let path = &entry.path;
            let Some(provider) =
                value_or_report(observed.providers.get(name), path, Code::ProviderFailed, &mut all.plan)
            else {
                continue;
            };
            let own = demands.iter().filter(|(pool, _)| pool.provider == *name);
            let own_demands = own.map(|(pool, demand)| (pool.pool.clone(), demand.clone())).collect();
            let provider_input = ProviderInput { env, goal: input.goal(path), fleet, demands: &own_demands };
            let mut of_children = provider.desired(&provider_input);
            of_children.retain(|child, _| input.pause(child).is_none());

            let hosts: Vec<_> = fleet.hosts_of(name).collect();
            let probe_of = |host: &Host| host.facts().and(observed.hosts.get(host.name())?.outcome.as_deref().ok());
            let probed: Vec<_> = hosts.iter().filter_map(|host| Some((*host, probe_of(host)?))).collect();
            for &host in &hosts {
                let decided = cluster_needs.iter().filter(|(_, needs)| !needs.undecided.contains(host.name()));
                let others = of_children.iter().chain(decided.map(|(path, needs)| (path, &needs.desired)));
                let others = others.map(|(path, by_host)| (path, by_host.get(host.name()).unwrap_or(&nothing)));
                let desired = others.chain([(path, &*host.machine.desired), (&root, &of_orb)]);
                let desired = desired.filter(|(path, _)| input.is_in_scope(path)).collect();
                let demand = demands.get(&host.machine.pool).unwrap_or(&PoolDemand::Free);
                let goal = if is_leaving(host, demands) { Goal::Absent } else { Goal::Present };
                let host_input = HostInput { env, path, host, fleet, goal, demand, desired, probed: &probed };
                self.plan_host(&host_input, provider_input.goal, refusals.get(host.name()), &mut all);
            }
            pin_host_keys(input.state(), path, &hosts, &mut all.plan);
            if !entry.flags.detach || hosts.iter().any(|host| !host.machine.flags.detach) {
                all.plan.extend(provider.plan(&provider_input));
            }
        }
        all
    }

    fn plan_host(&self, input: &HostInput<'_>, parent_goal: Goal, refusal: Option<&HostRefusal>, all: &mut HostPlans) {
        let (path, host, name) = (input.path, input.host, input.host.name());
        if input.goal == Goal::Absent && host.machine.disposable {
            // A busy machine gets no step, so without a wait it would look as if it had been deleted.
            if host.busy {
                let locked = self.observed.facts(name).filter(|facts| facts.locked);
                let reason = locked.map_or(EngineWait::Stale, |facts| EngineWait::Locked(facts.lock_holder.clone()));
                all.plan.wait(path, name, &reason);
            }
            return;
        }
        let answer = self.observed.hosts.get(name).map(|answer| &answer.outcome);
        let handover_input = HostInput { goal: host.goal, desired: BTreeMap::new(), ..*input };
        if let Some(Ok(probed)) = answer
            && let Some(plan) = handover::plan(&**probed, &handover_input, refusal)
        {
            return all.plan.extend(plan);
        }
        let (ProbeResult::Observed(facts), Some(Ok(probed))) = (&host.probe_result, answer) else {
            let error = answer.and_then(|outcome| outcome.as_ref().err());
            return report_unplanned(path, host, error.map(String::as_str), refusal, &mut all.plan);
        };
        if facts.locked {
            all.plan.wait(path, name, &EngineWait::Locked(facts.lock_holder.clone()));
        }
        let planned = probed.plan(input);
        all.problems.insert(name.clone(), planned.problems);
        if host.goal == Goal::Absent && input.goal == Goal::Present && !host.machine.disposable {
            all.plan.wait(path, name, &EngineWait::NotReleased);
        }
        // A machine that is to be removed is maintained until it is released: it may have an address to hand over.
        if input.goal == Goal::Absent || parent_goal == Goal::Present {
            all.plan.extend(planned.plan);
        }
    }
}

fn report_unplanned(path: &TreePath, host: &Host, error: Option<&str>, refusal: Option<&HostRefusal>, plan: &mut Plan) {
    let name = host.name();
    match (refusal, error, host.machine.power) {
        (Some(HostRefusal::OtherOrb(mark)), ..) if host.goal == Goal::Absent => {
            plan.notice(path, name, format!("left alone: it belongs to the orb {}", mark.owner.name))
        }
        (Some(HostRefusal::OtherOrb(mark)), ..) => {
            let reason = EngineWait::ForeignMark { name: mark.owner.name.to_string(), id: mark.owner.id.to_string() };
            plan.wait(path, name, &reason)
        }
        (Some(HostRefusal::Duplicate(other)), ..) if other == name => {
            plan.error(path, name, Code::DuplicateName, "two providers have a machine of this name; rename one")
        }
        (Some(HostRefusal::Duplicate(other)), ..) => {
            let remedy = format!("list the machine once, or if it is a clone, remove {STATE_FOLDER} from it");
            plan.error(path, name, Code::DuplicateId, format!("bears the same id as {other}; {remedy}"))
        }
        // The provider reports on a machine that is off.
        (.., Power::Off) => {}
        (.., Power::Booting) => plan.wait(path, name, &EngineWait::Booting),
        (_, Some(_), _) if host.is_awaited() => plan.wait(path, name, &EngineWait::Rebooting),
        // The step that keeps the machine busy may be rebooting it.
        (_, Some(_), _) if host.busy => plan.wait(path, name, &EngineWait::Stale),
        (_, Some(error), _) => plan.error(path, name, Code::HostUnreachable, error),
        (_, None, _) => plan.wait(path, name, &EngineWait::Late),
    }
}
