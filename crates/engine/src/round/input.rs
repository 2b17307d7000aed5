//! The input of a round: the tree, with pauses and the `destroy` command applied to it.

use std::collections::BTreeSet;

use super::EngineWait;
use crate::kind::{Env, WorkloadSet};
use crate::model::{Flags, Machine};
use crate::names::{Name, PoolRef, TreePath};
use crate::plan::Goal;
use crate::request::{RunMode, RunRequest};
use crate::state::{StoredState, machine_pause_key};
use crate::tree::Orb;

const PAUSED_IN_TREE: &str = "`paused: true` is set";

pub struct RoundInput<'a> {
    pub request: &'a RunRequest,
    pub env: &'a Env,
}

impl RoundInput<'_> {
    pub fn orb(&self) -> &Orb {
        &self.request.orb
    }

    pub fn state(&self) -> &StoredState {
        &self.env.stored
    }

    /// An entry that left the tree has the flags of the nearest entry above it.
    pub fn flags(&self, path: &TreePath) -> Flags {
        let above = self.orb().outline.iter().filter(|entry| entry.path.contains(path));
        above.fold(self.orb().flags, |flags, entry| flags.or(entry.flags))
    }

    pub fn goal(&self, path: &TreePath) -> Goal {
        let by_command = matches!(&self.request.mode, RunMode::Destroy(scope) if scope.contains(path));
        let flags = self.flags(path);
        if (by_command && !flags.detach) || flags.destroy { Goal::Absent } else { Goal::Present }
    }

    /// `destroy NODE` leaves what all other entries have put on hosts as it is.
    pub fn is_in_scope(&self, path: &TreePath) -> bool {
        !matches!(&self.request.mode, RunMode::Destroy(scope) if !scope.contains(path))
    }

    /// Why nothing of this entry may change, if that is so.
    pub fn pause(&self, path: &TreePath) -> Option<EngineWait> {
        if self.flags(path).paused {
            return Some(EngineWait::Paused(PAUSED_IN_TREE.to_owned()));
        }
        path.lineage().find_map(|key| self.pause_by_command(key)).or_else(|| {
            let (request, state) = (self.request, self.state());
            let (destroyed, _) = state.destroyed.iter().find(|(destroyed, commit)| {
                destroyed.contains(path) && request.mode == RunMode::Daemon && !request.is_newer_than(commit, state)
            })?;
            Some(EngineWait::Destroyed(destroyed.clone()))
        })
    }

    pub fn machine_pause(&self, machine: &Machine) -> Option<EngineWait> {
        if machine.flags.paused {
            return Some(EngineWait::Paused(PAUSED_IN_TREE.to_owned()));
        }
        self.pause_by_command(machine_pause_key(machine.name.as_str()))
            .or_else(|| self.pause(&TreePath::provider(&machine.pool.provider)))
    }

    fn pause_by_command(&self, key: &str) -> Option<EngineWait> {
        self.state().describe_pause(key, self.env.now).map(EngineWait::Paused)
    }

    /// The pools that a cluster lists, and those it is remembered to use.
    pub fn pools_of(&self, cluster: &Name) -> BTreeSet<PoolRef> {
        let mut pools = self.orb().clusters.get(cluster).map(|entry| entry.adapted.pools()).unwrap_or_default();
        pools.extend(self.state().known_resources.clusters.get(cluster).into_iter().flatten().cloned());
        pools
    }

    pub fn workloads(&self, cluster: &Name) -> WorkloadSet {
        let mut entries = self.orb().workloads.get(cluster).cloned().unwrap_or_default();
        for entry in &mut entries {
            entry.flags.paused = self.pause(&entry.path).is_some();
            entry.flags.destroy = self.goal(&entry.path) == Goal::Absent;
        }
        let rules = self.orb().clusters.get(cluster).map(|entry| entry.adapted.workload_rules()).unwrap_or_default();
        WorkloadSet { cluster: TreePath::cluster(cluster), entries, rules }
    }
}
