//! Summarizes what a round has observed of each machine, for admission and for trials.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::clusters::ClusterPlans;
use super::hosts::is_leaving;
use super::{Planner, PoolDemands};
use crate::disruption::trial::TrialTimers;
use crate::disruption::{Availability, ControlPlaneState, Disruption, MachineState, PoolState, Problem, Severity};
use crate::model::{Host, MachineHealth, ProbeResult};
use crate::names::{Name, PoolRef, TreePath};
use crate::plan::{Goal, Plan};
use crate::queue::QueueId;

/// An etcd election takes a second or two, and an answer may be used in place of a late one for ten seconds.
const LONGER_THAN_AN_ELECTION: Duration = Duration::from_secs(15);

impl Planner<'_> {
    /// The state of every pool and machine. The control planes are left out.
    pub(super) fn pool_availability(
        &self,
        clusters: &ClusterPlans,
        demands: &PoolDemands,
        mut host_problems: BTreeMap<Name, Vec<Problem>>,
        plan: &Plan,
    ) -> Availability {
        let (input, mut all) = (self.input, Availability::default());
        let known: Vec<_> = input.orb().clusters.keys().chain(input.orphaned_clusters()).collect();
        for (provider, entry) in &input.orb().providers {
            for (pool, offer) in entry.adapted.offer().pools {
                let reference = PoolRef { provider: provider.clone(), pool };
                let users = || known.iter().copied().filter(|name| input.pools_of(name).contains(&reference));
                let cluster = users().find(|name| input.orb().clusters.contains_key(*name));
                let mut hosts = self.fleet.pool(&reference).unwrap_or_default();
                hosts.retain(|host| !is_leaving(host, demands));
                for host in &hosts {
                    let machine = self.machine_state(host, host_problems.remove(host.name()), cluster, clusters);
                    all.machines.insert(host.name().clone(), machine);
                }
                let pool = PoolState {
                    machines: hosts.iter().map(|host| host.name().clone()).collect(),
                    max_unavailable: offer.rollout.max_unavailable.of(hosts.len()),
                    window_is_open: offer.rollout.is_open(input.env.now),
                    settle_time: offer.rollout.settle_time,
                    cluster: cluster.map(TreePath::cluster),
                    unknown_cluster: users().find(|name| !clusters.statuses.contains_key(*name)).map(TreePath::cluster),
                };
                all.pools.insert(reference, pool);
            }
        }
        for (name, problem) in &plan.problems {
            if let Some(machine) = all.machines.get_mut(name) {
                machine.other_problems.push(problem.clone());
            }
        }
        all
    }

    /// Also notes in `timers` since when each etcd member has been down.
    pub(super) fn control_planes(
        &self,
        clusters: &ClusterPlans,
        timers: &mut TrialTimers,
    ) -> BTreeMap<TreePath, ControlPlaneState> {
        let (before, mut all) = (std::mem::take(&mut timers.down_since), BTreeMap::new());
        for (name, status) in &clusters.statuses {
            let path = TreePath::cluster(name);
            if self.input.goal(&path) == Goal::Absent {
                continue;
            }
            let (machines, quorum) = (status.control_planes.clone(), status.quorum.clone());
            let observed_at = self.observed_at(machines.iter(), Some(name));
            let mut broken_members = BTreeSet::new();
            for (member, _) in quorum.0.iter().filter(|(_, health)| **health == MachineHealth::Down) {
                let key = (path.clone(), member.clone());
                let since = before.get(&key).copied().unwrap_or(self.input.env.now);
                if since + LONGER_THAN_AN_ELECTION <= observed_at {
                    broken_members.insert(member.clone());
                }
                timers.down_since.insert(key, since);
            }
            all.insert(path, ControlPlaneState { machines, quorum, broken_members });
        }
        all
    }

    /// `problems` is `None` for a host that was not planned.
    fn machine_state(
        &self,
        host: &Host,
        problems: Option<Vec<Problem>>,
        cluster: Option<&Name>,
        clusters: &ClusterPlans,
    ) -> MachineState {
        let (name, env) = (host.name(), self.input.env);
        let status = cluster.map(|cluster| clusters.statuses.get(cluster));
        let queue = self.queues.get(&QueueId::Machine(name.clone()));
        let is_rebooting = env.stored.awaits_reboot(&host.machine, env.now);
        let no_answer = match host.probe_result {
            ProbeResult::Unreachable => Problem::new(Severity::Failing, "SSH", "it does not answer over SSH"),
            _ => Problem::new(Severity::Unknown, "probe", "it has not answered yet"),
        };
        let is_locked = host.facts().is_some_and(|facts| facts.locked);
        MachineState {
            id: host.facts().and_then(|facts| Some(facts.mark.as_ref()?.machine.clone())),
            pool: host.machine.pool.clone(),
            is_observed: problems.is_some() && status.is_none_or(|status| status.is_some()),
            host_problems: problems.unwrap_or_else(|| vec![no_answer]),
            other_problems: Vec::new(),
            node: status.flatten().and_then(|status| status.nodes.get(name)).cloned(),
            is_busy: host.busy || is_rebooting || host.is_awaited(),
            busy_with: match queue {
                _ if is_rebooting => Disruption::Maintenance,
                Some(queue) if host.busy && (queue.running.is_some() || !is_locked) => queue.disrupts.clone(),
                _ if is_locked => Disruption::Restart,
                _ => Disruption::None,
            },
            failed_at: queue.and_then(|queue| queue.failure.as_ref()).map(|it| it.disrupts.clone()).unwrap_or_default(),
            is_paused: host.paused,
            observed_at: self.observed_at([name].into_iter(), cluster),
            retry_after: host.machine.requests.retry_after.latest(env.now),
        }
    }

    /// When the oldest query of these machines and of their cluster began.
    fn observed_at<'n>(&self, machines: impl Iterator<Item = &'n Name>, cluster: Option<&Name>) -> Timestamp {
        let probes = machines.filter_map(|name| self.observed.hosts.get(name)).filter(|answer| answer.outcome.is_ok());
        let of_cluster = cluster.and_then(|name| self.observed.clusters.get(name)).map(|answer| answer.asked);
        probes.map(|answer| answer.asked).chain(of_cluster).fold(self.input.env.now, Timestamp::min)
    }
}
