//! Keeps track of what the tree has held, so that what merely vanishes is reported and left running.

use std::collections::BTreeSet;

use super::clusters::ClusterPlans;
use super::hosts::is_leaving;
use super::{Planner, PoolDemands, RoundInput};
use crate::names::{Name, PoolRef, TreePath};
use crate::plan::{Goal, Plan, Target};
use crate::state::{KnownMachine, KnownResources, machine_pin};

const ORPHANED: &str =
    "is orphaned: it left the tree and is left running; to remove it, put it back with `destroy: true`";

impl RoundInput<'_> {
    pub fn orphaned_clusters(&self) -> impl Iterator<Item = &Name> {
        self.state().known_resources.clusters.keys().filter(|name| !self.orb().clusters.contains_key(*name))
    }

    /// The pools that a cluster lists, or none if it is to be destroyed.
    pub fn wanted_pools(&self, cluster: &Name) -> BTreeSet<PoolRef> {
        let entry = self.orb().clusters.get(cluster).filter(|entry| self.goal(&entry.path) == Goal::Present);
        entry.map(|entry| entry.adapted.pools()).unwrap_or_default()
    }
}

impl Planner<'_> {
    pub(super) fn next_known_resources(&self, clusters: &ClusterPlans, demands: &PoolDemands) -> KnownResources {
        let Self { input, fleet, .. } = *self;
        let mut known = input.state().known_resources.clone();

        for (name, entry) in &input.orb().providers {
            let is_empty = fleet.inventories.contains_key(name)
                && fleet.hosts_of(name).all(|host| !host.machine.disposable && is_leaving(host, demands));
            match input.goal(&entry.path) {
                Goal::Present if entry.flags.detach => drop(known.providers.remove(name)),
                Goal::Present => drop(known.providers.insert(name.clone())),
                Goal::Absent if is_empty => drop(known.providers.remove(name)),
                Goal::Absent => {}
            }
        }

        for (name, entry) in &input.orb().clusters {
            let mut pools = input.wanted_pools(name);
            match clusters.needs.get(name) {
                Some(needs) => pools.extend(needs.pools.keys().cloned()),
                None => pools.extend(known.clusters.get(name).into_iter().flatten().cloned()),
            }
            if clusters.gone.contains(name) || (entry.flags.detach && !known.clusters.contains_key(name)) {
                known.clusters.remove(name);
            } else if known.clusters.contains_key(name) || input.goal(&entry.path) == Goal::Present {
                known.clusters.insert(name.clone(), pools);
            }
        }

        known.identities.extend(clusters.identities.clone());
        known.identities.retain(|name, _| known.clusters.contains_key(name));

        // A name that now answers with another id, or none, was reinstalled: the old machine no longer exists.
        known.machines.retain(|id, machine| {
            fleet.hosts.get(&machine.name).is_none_or(|host| {
                let is_replaced =
                    host.facts().is_some_and(|facts| facts.mark.as_ref().is_none_or(|mark| mark.machine != *id));
                !is_replaced && !is_leaving(host, demands)
            })
        });
        for host in fleet.hosts.values().filter(|host| !host.machine.disposable && !is_leaving(host, demands)) {
            let Some((facts, mark)) = host.facts().and_then(|facts| Some((facts, facts.mark.as_ref()?))) else {
                continue;
            };
            // A known machine is never trusted on first contact, so a machine is added only once its key is pinned.
            let pin = machine_pin(host.name());
            let awaits_pin = facts.new_host_keys.contains_key(&pin) && !input.state().host_keys.contains_key(&pin);
            if !awaits_pin || known.machines.contains_key(&mark.machine) {
                let machine = KnownMachine { name: host.name().clone(), pool: host.machine.pool.clone() };
                known.machines.insert(mark.machine.clone(), machine);
            }
        }
        known
    }

    pub(super) fn report_orphans(&self, known: &KnownResources, plan: &mut Plan) {
        let Self { input, fleet, .. } = *self;
        for name in known.providers.iter().filter(|name| !input.orb().providers.contains_key(*name)) {
            plan.notice(&TreePath::provider(name), Target::whole(), ORPHANED);
        }
        for name in input.orphaned_clusters() {
            plan.notice(&TreePath::cluster(name), Target::whole(), ORPHANED);
        }
        for machine in known.machines.values() {
            if fleet.inventories.contains_key(&machine.pool.provider) && !fleet.hosts.contains_key(&machine.name) {
                plan.notice(&TreePath::provider(&machine.pool.provider), &machine.name, ORPHANED);
            }
        }
    }
}
