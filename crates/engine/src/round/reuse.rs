//! Lets a round reuse the probes of the hosts that its work does not involve.
//!
//! A host is *quiet* in a round if it is healthy, the plan says nothing of it, and no admission depends on its health.
//! The next round may reuse its probe if it would ask the same. If the host is not quiet in the plan that results, the
//! engine drops that plan and probes the host.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::gather::QueryAnswer;
use super::{Observation, Planner};
use crate::disruption::{Availability, Disruption, Trials};
use crate::kind::ObservedHost;
use crate::model::{BALANCER_MEMBERS, FactsRequest, Host, Machine, ProbeResult};
use crate::names::{Name, PoolRef, TreePath};
use crate::plan::{Plan, Target};

type ProbeAnswer = QueryAnswer<Arc<dyn ObservedHost>>;
/// What a probe asks of every machine of a pool: the facts, and the pool's check.
pub type PoolProbe = (FactsRequest, Option<String>);

#[derive(Default)]
pub struct ReusableProbes(BTreeMap<Name, ReusableProbe>);

struct ReusableProbe {
    machine: Arc<Machine>,
    of_pool: Arc<PoolProbe>,
    /// When a round first asked this. A late answer to an earlier round may be about something else.
    since: Timestamp,
    /// Set if the host was quiet in the last round.
    answer: Option<ProbeAnswer>,
}

impl ReusableProbes {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Notes what this round asks of the machine, and returns an answer that it may reuse.
    pub(super) fn ask(
        &mut self,
        machine: &Arc<Machine>,
        of_pool: &Arc<PoolProbe>,
        now: Timestamp,
    ) -> Option<ProbeAnswer> {
        let same = self.0.remove(&machine.name).filter(|last| last.machine == *machine && last.of_pool == *of_pool);
        let (since, answer) = same.map_or((now, None), |last| (last.since, last.answer));
        let probe = ReusableProbe { machine: machine.clone(), of_pool: of_pool.clone(), since, answer: None };
        self.0.insert(machine.name.clone(), probe);
        answer
    }

    /// Keeps the answers of the `quiet` hosts for the next round, and no others.
    pub fn keep(&mut self, observed: &Observation, quiet: &BTreeSet<Name>) {
        self.0.retain(|name, _| observed.shells.contains_key(name));
        for (name, probe) in &mut self.0 {
            let answer = observed.hosts.get(name).filter(|answer| quiet.contains(name) && answer.asked >= probe.since);
            probe.answer = answer.cloned();
        }
    }
}

/// The hosts that a plan involves: some by name, and all of some pools and providers.
#[derive(Default)]
pub(super) struct InvolvedHosts {
    machines: BTreeSet<Name>,
    pools: BTreeSet<PoolRef>,
    /// The entries with work that is on no single machine, such as a cloud's firewall.
    paths: BTreeSet<TreePath>,
}

impl InvolvedHosts {
    fn add(&mut self, path: &TreePath, target: &Target) {
        match target.machine() {
            Some(name) => self.machines.insert(name.clone()),
            None => self.paths.insert(path.clone()),
        };
    }

    fn has(&self, machine: &Machine) -> bool {
        let provider = TreePath::provider(&machine.pool.provider);
        self.machines.contains(&machine.name)
            || self.pools.contains(&machine.pool)
            || self.paths.iter().any(|path| provider.contains(path))
    }
}

impl Planner<'_> {
    /// The targets of the steps that are due, and the hosts by whose health those steps are admitted.
    pub(super) fn hosts_involved_in(&self, proposed: &Plan, trials: &Trials) -> InvolvedHosts {
        let mut involved = InvolvedHosts::default();
        for step in &proposed.steps {
            involved.add(&step.path, &step.target);
            let proofs = step.changes().filter_map(|change| trials.proven.get(&change.id));
            involved.machines.extend(proofs.flat_map(|proof| proof.recipients.keys().cloned()));
            if *step.disrupts() > Disruption::InPlace {
                match step.target.machine().and_then(|name| self.fleet.hosts.get(name)) {
                    Some(host) => involved.pools.insert(host.machine.pool.clone()),
                    None => involved.paths.insert(step.path.clone()),
                };
            }
        }
        involved
    }

    /// A member of a cluster and a host of a load balancer are never quiet: work elsewhere changes what they report.
    pub(super) fn quiet_hosts(
        &self,
        mut involved: InvolvedHosts,
        plan: &Plan,
        availability: &Availability,
        trials: &Trials,
    ) -> BTreeSet<Name> {
        // Only new probes of the other hosts tell a change that cut its machine off from a bastion that is cut off.
        let mut trying = self.input.state().trials.attempts.keys().filter_map(|name| self.fleet.hosts.get(name));
        if trying.any(|host| matches!(host.probe_result, ProbeResult::Unreachable)) {
            return BTreeSet::new();
        }
        plan.waiting.iter().for_each(|wait| involved.add(&wait.message.path, &wait.message.target));
        plan.errors.iter().for_each(|error| involved.add(&error.path, &error.target));
        let is_quiet = |host: &&Host| {
            let name = host.name();
            let (machine, pool) = (availability.machines.get(name), availability.pool_of(name));
            machine.is_some_and(|it| it.is_observed && !it.is_busy && it.problems().next().is_none())
                && pool.is_some_and(|pool| pool.cluster.is_none() && pool.unknown_cluster.is_none())
                && host.facts().is_some_and(|facts| !matches!(facts.files.get(BALANCER_MEMBERS), Some(Some(_))))
                && !trials.has_attempt(name)
                && !involved.has(&host.machine)
        };
        self.fleet.hosts.values().filter(is_quiet).map(|host| host.name().clone()).collect()
    }
}
