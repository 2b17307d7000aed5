//! Joins the providers' machines with their probes, and decides which hosts may be changed.

use std::collections::BTreeMap;

use super::{Observation, RoundInput};
use crate::kind::Env;
use crate::model::{Fleet, Host, Machine, MaintenanceState, OwnerMark, Power, ProbeResult};
use crate::names::{MachineId, Name, PoolRef, TreePath};
use crate::plan::Goal;
use crate::queue::{QueueId, StepQueues, Tick};

/// Why a machine that answers must not be changed.
pub enum HostRefusal {
    OtherOrb(OwnerMark),
    /// The other machine has the same name, or bears the same id.
    Duplicate(Name),
}

impl Observation {
    pub fn refusals(&self, env: &Env) -> BTreeMap<Name, HostRefusal> {
        let mut refusals = BTreeMap::new();
        let mut names = BTreeMap::new();
        let mut ids: BTreeMap<MachineId, &Name> = BTreeMap::new();
        for name in self.machines().map(|machine| &machine.name) {
            let mark = self.facts(name).and_then(|facts| facts.mark.clone());
            let other = names.insert(name, name).or_else(|| ids.insert(mark.as_ref()?.machine.clone(), name));
            match (mark, other) {
                (Some(mark), _) if mark.owner.id != env.owner.id => {
                    refusals.insert(name.clone(), HostRefusal::OtherOrb(mark));
                }
                (_, Some(other)) => {
                    refusals.insert(name.clone(), HostRefusal::Duplicate(other.clone()));
                    refusals.insert(other.clone(), HostRefusal::Duplicate(name.clone()));
                }
                _ => {}
            }
        }
        refusals
    }

    pub fn fleet(&self, input: &RoundInput<'_>, queues: &StepQueues) -> Fleet {
        let (refusals, state, now) = (self.refusals(input.env), input.state(), input.env.now);
        let mut pools_since = BTreeMap::new();
        let hosts = self.machines().filter_map(|machine| {
            let (name, pool) = (&machine.name, &machine.pool);
            let facts = self.facts(name);
            let pool_since = *pools_since.entry(pool).or_insert_with(|| self.pool_since(input, pool));
            let since = self.hosts.get(name).map_or(pool_since, |answer| answer.began.min(pool_since));
            let in_queue = queues.get(&QueueId::Machine(name.clone())).is_some_and(|queue| queue.was_busy_since(since));
            let provider_goal = input.goal(&TreePath::provider(&machine.pool.provider));
            let is_rebooting = state.awaits_reboot(machine, now);
            // A cluster has to see its machines until it is detached itself.
            let is_clustered = || state.known_resources.clusters.values().any(|pools| pools.contains(pool));
            let is_refused =
                refusals.contains_key(name) || (machine.flags.detach && facts.is_some() && !is_clustered());
            let mut host = Host {
                machine: machine.clone(),
                shell: self.shells.get(name)?.clone(),
                goal: if machine.flags.destroy { Goal::Absent } else { provider_goal },
                busy: in_queue || facts.as_ref().is_some_and(|facts| facts.locked),
                paused: input.machine_pause(machine).is_some() || facts.as_ref().is_some_and(|facts| facts.paused),
                probe_result: if is_refused { ProbeResult::Refused } else { self.probe_result(machine, is_rebooting) },
            };
            host.busy |= is_rebooting && host.maintenance_state(now) == Some(MaintenanceState::GoingDown);
            Some((name.clone(), host))
        });
        Fleet { hosts: hosts.collect(), inventories: self.inventories.clone() }
    }

    fn probe_result(&self, machine: &Machine, is_rebooting: bool) -> ProbeResult {
        match (self.hosts.get(&machine.name).map(|answer| &answer.outcome), machine.power) {
            (Some(Err(_)), Power::On) if is_rebooting => ProbeResult::Awaited,
            (_, Power::Off) | (Some(Err(_)), Power::On) => ProbeResult::Unreachable,
            (Some(Ok(host)), _) => ProbeResult::Observed(host.facts()),
            (None, _) | (Some(Err(_)), Power::Booting) => ProbeResult::Awaited,
        }
    }

    /// When the oldest query began on which a plan for one of the pool's machines may depend, apart from its probe.
    fn pool_since(&self, input: &RoundInput<'_>, pool: &PoolRef) -> Tick {
        let users = self.clusters.iter().filter(|(name, _)| input.pools_of(name).contains(pool));
        users.map(|(_, answer)| answer.began).fold(self.since(&TreePath::provider(&pool.provider)), Tick::min)
    }
}
