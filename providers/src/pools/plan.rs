//! Decides which machines to create, start and delete.

use std::collections::BTreeMap;

use orbiter_engine::disruption;
use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::{Host, PoolDemand, Power};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Goal, Loss, WaitKind, WaitReason};

use super::{Instance, Pool, PoolsRecord, machine_name};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PoolChange {
    Create { pool: Name },
    Start,
    Delete { pool: Name, serial: u32 },
}

/// Why a machine that should go stays for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum RemovalWait {
    #[error("its cluster has not released it")]
    NotReleased,
    #[error("its cluster is paused, orphaned or not observed, and releases nothing; resume or destroy that cluster")]
    ClusterUnknown,
}

impl RemovalWait {
    pub fn on(machine: &Name, demand: &PoolDemand) -> Option<Self> {
        let reason = if *demand == PoolDemand::Frozen { Self::ClusterUnknown } else { Self::NotReleased };
        (!demand.has_released(machine)).then_some(reason)
    }
}

impl WaitReason for RemovalWait {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::AfterOthers
    }
}

/// Each list holds machine names first.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct PoolsDecision {
    pub changes: Vec<(Name, PoolChange)>,
    pub held: Vec<(Name, RemovalWait)>,
    /// The machines that nothing sizes any more, each with its pool.
    pub orphans: Vec<(Name, Name)>,
    /// By pool, the change that its new machines carry. The provider fills this in.
    pub carried: BTreeMap<Name, disruption::Change>,
    /// The disks that a change would lose. Making a replacement counts as losing the machine that it replaces.
    pub losses: BTreeMap<Name, Loss>,
}

impl PoolsDecision {
    /// The machines to create, by pool.
    pub fn new_machines(&self) -> BTreeMap<Name, Vec<Name>> {
        let mut by_pool = BTreeMap::<_, Vec<_>>::new();
        for (name, change) in &self.changes {
            if let PoolChange::Create { pool } = change {
                by_pool.entry(pool.clone()).or_default().push(name.clone());
            }
        }
        by_pool
    }

    pub fn deletes(&self, machine: &Name) -> bool {
        self.changes.iter().any(|(name, change)| name == machine && matches!(change, PoolChange::Delete { .. }))
    }
}

/// Whether the machine has been logged in to and set up.
pub fn serves(machine: &Name, input: &ProviderInput<'_>) -> bool {
    input.fleet.hosts.get(machine).is_some_and(|host| !host.busy && host.facts().is_some_and(|it| it.mark.is_some()))
}

/// The loss of a machine that is in no cluster. The content of its disks is unknown, so deleting it needs consent,
/// unless `replaceAfter` names the machine or it has never been in service.
fn loss_of(machine: &Name, pool: &Pool, record: &PoolsRecord, input: &ProviderInput<'_>) -> Option<Loss> {
    let is_unused = input.fleet.hosts.get(machine).and_then(Host::facts).is_some_and(|facts| facts.mark.is_none());
    let is_outdated = pool.requests.of(machine, record, input.env.now).outdated;
    if is_unused || is_outdated || input.env.stored.trials.has_failed_on(machine) {
        return None;
    }
    let id = record.made.get(machine).map_or_else(|| machine.to_string(), ToString::to_string);
    Some(Loss { name: format!("machine {machine}"), id })
}

/// `found` is oldest first.
pub fn decide<D>(
    provider: &Name,
    pools: &BTreeMap<Name, Pool>,
    found: &[Instance<D>],
    input: &ProviderInput<'_>,
) -> PoolsDecision {
    let demand_on = |pool: &Name| input.demands.get(pool).unwrap_or(&PoolDemand::Free);
    let delete =
        |it: &Instance<D>| (it.name.clone(), PoolChange::Delete { pool: it.pool.clone(), serial: it.serial() });
    let mut decision = PoolsDecision::default();
    if input.goal == Goal::Absent {
        for machine in found {
            match RemovalWait::on(&machine.name, demand_on(&machine.pool)) {
                Some(reason) => decision.held.push((machine.name.clone(), reason)),
                None => decision.changes.push(delete(machine)),
            }
        }
        return decision;
    }

    let orphans = found.iter().filter(|machine| !pools.contains_key(&machine.pool));
    decision.orphans = orphans.map(|machine| (machine.name.clone(), machine.pool.clone())).collect();
    let record = PoolsRecord::of(&input.env.stored, &TreePath::provider(provider));
    for (name, pool) in pools {
        let members = found.iter().filter(|machine| machine.pool == *name);
        let (mut kept, mut leaving): (Vec<_>, Vec<_>) = (members.collect(), Vec::new());
        let size = match (demand_on(name), pool.offer.size) {
            (PoolDemand::Frozen, _) => kept.len(),
            (PoolDemand::Cluster(need), _) => {
                (leaving, kept) = kept.into_iter().partition(|machine| need.released.contains(&machine.name));
                need.size
            }
            (PoolDemand::Free, Some(count)) => resize(count, &mut kept, &mut leaving, input),
            (PoolDemand::Free, None) => {
                // A `count` that was only removed from the tree deletes no machine.
                decision.orphans.extend(kept.drain(..).map(|machine| (machine.name.clone(), name.clone())));
                0
            }
        };
        let needs_consent = *demand_on(name) == PoolDemand::Free && size > 0;
        let loss = |it: &Instance<D>| if needs_consent { loss_of(&it.name, pool, &record, input) } else { None };
        decision.losses.extend(leaving.iter().filter_map(|machine| Some((machine.name.clone(), loss(machine)?))));
        decision.changes.extend(leaving.into_iter().map(delete));
        let stopped = kept.iter().filter(|machine| machine.power == Power::Off);
        decision.changes.extend(stopped.map(|machine| (machine.name.clone(), PoolChange::Start)));

        // Take the lowest free names, so a machine that is not listed yet is requested again and not duplicated.
        let first = record.retired.get(name).map_or(1, |serial| serial.saturating_add(1));
        let is_free = |new: &Name| !input.fleet.hosts.contains_key(new) && found.iter().all(|it| it.name != *new);
        let names = (first..u32::MAX).map_while(|serial| machine_name(provider, name, serial)).filter(is_free);
        let new: Vec<_> = names.take(size.saturating_sub(kept.len())).collect();
        let replaced = kept.iter().rfind(|machine| machine.outdated).and_then(|machine| loss(machine));
        decision.losses.extend(new.last().cloned().zip(replaced));
        decision.changes.extend(new.into_iter().map(|new| (new, PoolChange::Create { pool: name.clone() })));
    }
    decision
}

/// Moves the surplus of a pool that no cluster uses from `kept` to `leaving`. Returns how many machines to have.
fn resize<'a, D>(
    count: usize,
    kept: &mut Vec<&'a Instance<D>>,
    leaving: &mut Vec<&'a Instance<D>>,
    input: &ProviderInput<'_>,
) -> usize {
    // Prefer running machines, then up-to-date ones, then older ones.
    kept.sort_by_key(|machine| (machine.power == Power::Off, machine.outdated));
    // A rollout surges by one machine, and deletes an outdated one only once all up-to-date ones are in service.
    let size = count + usize::from(count > 0 && kept.iter().any(|machine| machine.outdated));
    *leaving = kept.split_off(size.min(kept.len()));
    if kept.len() > count && kept.iter().all(|machine| machine.outdated || serves(&machine.name, input)) {
        leaving.extend(kept.iter().rposition(|machine| machine.outdated).map(|last| kept.remove(last)));
        return count;
    }
    size
}
