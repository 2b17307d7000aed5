//! What the queries of one round returned.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::gather::Answers;
use crate::kind::{ObservedCluster, ObservedHost, ObservedProvider, ObservedWorkloads};
use crate::model::{Facts, Machine, MachineInventory};
use crate::names::{Name, TreePath};
use crate::queue::Tick;
use crate::shell::Shell;

#[derive(Default)]
pub struct Observation {
    pub began: Tick,
    pub providers: Answers<Arc<dyn ObservedProvider>>,
    pub inventories: BTreeMap<Name, MachineInventory>,
    pub shells: BTreeMap<Name, Arc<dyn Shell>>,
    pub hosts: Answers<Arc<dyn ObservedHost>>,
    /// The hosts that were not probed, because an earlier answer was reused.
    pub reused: BTreeSet<Name>,
    pub clusters: Answers<Arc<dyn ObservedCluster>>,
    /// The workloads are queried once per cluster.
    pub workloads: Answers<Arc<dyn ObservedWorkloads>>,
    pub is_complete: bool,
}

impl Observation {
    pub fn machines(&self) -> impl Iterator<Item = &Arc<Machine>> {
        self.inventories.values().flat_map(|inventory| &inventory.machines)
    }

    pub fn facts(&self, machine: &Name) -> Option<Arc<Facts>> {
        Some(self.hosts.get(machine)?.ok()?.facts())
    }

    /// When the oldest query began on which the plan for this entry's own parts depends.
    pub fn since(&self, path: &TreePath) -> Tick {
        let providers = self.providers.iter().map(|(name, answer)| (TreePath::provider(name), answer.began));
        let clusters = self.clusters.iter().map(|(name, answer)| (TreePath::cluster(name), answer.began));
        let workloads = self.workloads.iter().map(|(name, answer)| (TreePath::cluster(name), answer.began));
        let above = providers.chain(clusters).chain(workloads).filter(|(parent, _)| parent.contains(path));
        above.map(|(_, began)| began).fold(self.began, Tick::min)
    }
}
