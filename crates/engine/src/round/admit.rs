//! Decides which of the planned steps may start now. Each other one becomes a reason, or an error if it keeps failing.

use std::collections::{BTreeMap, BTreeSet};

use super::clusters::Clusters;
use super::hosts::is_leaving;
use super::{Intent, Observation, Wait};
use crate::gate::{Gate, Member, Planner, Pool};
use crate::job::Mode;
use crate::lane::{Failure, Lane, LaneId};
use crate::model::{Demand, Fleet, Health, Host, Power, Sight};
use crate::names::{Name, NodePath, PoolRef};
use crate::plan::{Goal, Impact, Outlook, Plan, Reason, Remark, Step, Target, Waiting};

pub struct Admitted {
    pub plan: Plan,
    pub failures: Vec<Failure>,
    pub settled: Vec<LaneId>,
}

pub fn gate(
    intent: &Intent<'_>,
    fleet: &Fleet,
    clusters: &Clusters,
    demands: &BTreeMap<PoolRef, Demand>,
    health: &BTreeMap<Name, Health>,
    lanes: &BTreeMap<LaneId, Lane>,
) -> Gate {
    let mut gate = Gate::default();
    let nodes: BTreeMap<_, _> = clusters.standings.values().flat_map(|standing| &standing.nodes).collect();
    let all_clusters = || intent.orb().clusters.keys().chain(intent.orphaned_clusters());
    let unknown: Vec<_> = all_clusters().filter(|name| !clusters.standings.contains_key(*name)).collect();
    for (provider, entry) in &intent.orb().providers {
        for (pool, offer) in entry.node.offer().pools {
            let reference = PoolRef { provider: provider.clone(), pool };
            let serving =
                fleet.pool(&reference).unwrap_or_default().into_iter().filter(|host| !is_leaving(host, demands));
            let members: BTreeMap<_, _> = serving
                .map(|host| {
                    let unseen = if matches!(host.sight, Sight::Unreachable) { Health::Down } else { Health::Unknown };
                    // A failed batch stops the rest, even if it left its machines looking well.
                    let has_failed = lanes.get(&LaneId::Machine(host.name().clone())).is_some_and(has_failed);
                    let at_best = if has_failed { Health::Unknown } else { Health::Healthy };
                    let member = Member {
                        host: health.get(host.name()).copied().unwrap_or(unseen).max(at_best),
                        node: nodes.get(host.name()).map_or(Health::Healthy, |health| **health),
                        busy: host.busy || matches!(host.sight, Sight::Awaited),
                        has_failed,
                    };
                    (host.name().clone(), member)
                })
                .collect();
            let pool = Pool {
                max_unavailable: offer.rollout.max_unavailable.of(members.len()),
                window_is_open: offer.rollout.is_open(intent.env.now),
                unknown_cluster: unknown
                    .iter()
                    .find(|name| intent.pools_of(name).contains(&reference))
                    .map(|name| NodePath::cluster(name)),
                members,
            };
            gate.add_pool(reference, pool);
        }
    }
    let staying = clusters.standings.iter().filter(|(name, _)| intent.goal(&NodePath::cluster(name)) == Goal::Present);
    staying.for_each(|(_, standing)| gate.add_quorum(standing.quorum.clone()));
    gate
}

pub fn admit(
    intent: &Intent<'_>,
    seen: &Observation,
    fleet: &Fleet,
    lanes: &BTreeMap<LaneId, Lane>,
    gate: &mut Gate,
    mut plan: Plan,
    doubt: Option<&Wait>,
) -> Admitted {
    narrow_to_scope(intent, fleet, &mut plan);
    narrow_to_errand(intent, &mut plan);
    let doorman = Doorman { intent, seen, fleet, lanes };
    let mut wanted = BTreeSet::new();
    let mut held = BTreeSet::new();
    let mut failures = BTreeMap::new();

    for mut step in std::mem::take(&mut plan.steps) {
        let id = LaneId::of(&step.node, &step.target);
        wanted.insert(id.clone());
        if doorman.is_busy(&step.node, &id) {
            continue;
        }
        let failure = lanes.get(&id).and_then(|lane| lane.failure.as_ref());
        failures.extend(failure.map(|failure| (id.clone(), failure.clone())));
        if failure.is_some_and(|failure| !failure.is_due || !intent.job.mode.retries(failure)) {
            continue;
        }
        let verdict = match doorman.pause(&step).as_ref().or(doubt) {
            Some(wait) => Err(because(&step, wait)),
            None if doorman.needs_a_look(&step) => Err(because(&step, &Wait::Late)),
            None if held.contains(&(id.clone(), step.node.clone())) => Err(because(&step, &Wait::EarlierStep)),
            None => doorman.pass_gate(gate, &step),
        };
        match verdict {
            Ok(note) => {
                step.note = step.note.or(note);
                plan.steps.push(step);
            }
            Err(reason) => {
                held.insert((id, step.node));
                plan.waiting.push(reason);
            }
        }
    }
    plan.errors.extend(failures.values().map(|failure| failure.remark.clone()));

    let mut settled = Vec::new();
    for (id, lane) in lanes.iter().filter(|(_, lane)| lane.running.is_none()) {
        if doorman.is_busy(&lane.node, id) {
            plan.wait(&lane.node, id.target(), &Wait::Stale);
        } else if !wanted.contains(id) && seen.is_complete {
            // A step that went through and left its machine down has nothing to retry, and has failed all the same.
            let is_left_down = has_failed(lane) && matches!(id, LaneId::Machine(name) if gate.is_down(name));
            settled.extend((!is_left_down).then(|| id.clone()));
        }
    }
    Admitted { plan, failures: failures.into_values().collect(), settled }
}

fn has_failed(lane: &Lane) -> bool {
    lane.failure.as_ref().is_some_and(|failure| failure.impact != Impact::Safe)
}

fn because(step: &Step, reason: &impl Reason) -> Waiting {
    let mut waiting = Waiting::new(&step.node, step.target.clone(), reason);
    waiting.remark.text = format!("{}: {reason}", step.summary());
    waiting
}

/// `destroy NODE` touches that node alone, and for a cluster, the machines that it gives back.
fn narrow_to_scope(intent: &Intent<'_>, fleet: &Fleet, plan: &mut Plan) {
    let Mode::Destroy(scope) = &intent.job.mode else { return };
    let cluster = intent.orb().clusters.iter().find(|(_, entry)| entry.path == *scope);
    let pools = cluster.map(|(name, _)| intent.pools_of(name)).unwrap_or_default();
    let is_inside = |node: &NodePath, target: &Target| {
        let is_its_machine = |name| fleet.hosts.get(name).is_some_and(|host| pools.contains(&host.machine.pool));
        scope.contains(node) || matches!(target, Target::Machine(name) if is_its_machine(name))
    };
    plan.steps.retain(|step| is_inside(&step.node, &step.target));
    // A parent or a provider that is late or broken keeps the scope from being seen at all.
    let supplies = |node: &NodePath| pools.iter().any(|pool| NodePath::provider(&pool.provider) == *node);
    let concerns = |Remark { node, target, .. }: &Remark| {
        is_inside(node, target) || node.contains(scope) || (supplies(node) && *target == Target::whole())
    };
    plan.waiting.retain(|waiting| concerns(&waiting.remark));
    plan.errors.retain(concerns);
    plan.notices.retain(concerns);
}

/// The cluster says which machines it misses, so one that is dead, or waits for the cluster, fails no errand.
fn narrow_to_errand(intent: &Intent<'_>, plan: &mut Plan) {
    let Mode::Errand { cluster, providers } = &intent.job.mode else { return };
    let supplies = |node: &NodePath| providers.iter().any(|provider| provider.contains(node));
    let pools = intent.orb().clusters.get(cluster.name()).map(|entry| entry.node.pools()).unwrap_or_default();
    let is_used = |node: &NodePath| pools.iter().any(|pool| NodePath::provider(&pool.provider) == *node);
    plan.steps.retain(|step| step.node == *cluster || supplies(&step.node));
    plan.waiting.retain(|Waiting { remark, outlook, .. }| {
        remark.node == *cluster || (is_used(&remark.node) && *outlook == Outlook::Soon)
    });
    plan.errors.retain(|remark| remark.node == *cluster || (is_used(&remark.node) && remark.target == Target::whole()));
    plan.notices.retain(|remark| remark.node == *cluster);
}

struct Doorman<'a> {
    intent: &'a Intent<'a>,
    seen: &'a Observation,
    fleet: &'a Fleet,
    lanes: &'a BTreeMap<LaneId, Lane>,
}

impl Doorman<'_> {
    fn is_busy(&self, node: &NodePath, id: &LaneId) -> bool {
        let was_busy = |lane: &Lane| lane.was_busy_since(self.seen.since(node));
        let is_unlisted = |id: &LaneId| matches!(id, LaneId::Machine(name) if !self.fleet.hosts.contains_key(name));
        match id {
            LaneId::Machine(name) => match self.fleet.hosts.get(name) {
                Some(host) => host.busy,
                // A machine that is being made is not listed yet, and must not be made again under another name.
                None => self
                    .lanes
                    .iter()
                    .any(|(other, lane)| (other == id || (is_unlisted(other) && lane.node == *node)) && was_busy(lane)),
            },
            LaneId::Part(..) => self.lanes.get(id).is_some_and(was_busy),
        }
    }

    /// A late probe may yet say that the host is paused or locked.
    fn needs_a_look(&self, step: &Step) -> bool {
        let Target::Machine(name) = &step.target else { return false };
        let is_late = |host: &Host| host.machine.power == Power::On && matches!(host.sight, Sight::Awaited);
        step.impact() != Impact::Safe && self.fleet.hosts.get(name).is_some_and(is_late)
    }

    fn pause(&self, step: &Step) -> Option<Wait> {
        self.intent.pause(&step.node).or_else(|| {
            let Target::Machine(name) = &step.target else { return None };
            let host = self.fleet.hosts.get(name).filter(|host| host.paused)?;
            let by_file = || Wait::Paused("paused by /etc/orbiter/paused on the host; remove that file".to_owned());
            Some(self.intent.machine_pause(&host.machine).unwrap_or_else(by_file))
        })
    }

    #[allow(clippy::result_large_err)]
    fn pass_gate(&self, gate: &mut Gate, step: &Step) -> Result<Option<String>, Waiting> {
        let Target::Machine(name) = &step.target else { return Ok(None) };
        let by_cluster = self.intent.orb().clusters.values().any(|entry| entry.path.contains(&step.node));
        if by_cluster && self.intent.goal(&step.node) == Goal::Absent {
            return Ok(None);
        }
        let planner = if by_cluster { Planner::Cluster } else { Planner::Provider };
        gate.admit(name, step.impact(), planner).map_err(|held| because(step, &held))
    }
}
