//! What admission and trials know of each machine, and what makes one count as unavailable.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::{Disruption, Problem, Quorum};
use crate::model::MachineHealth;
use crate::names::{MachineId, Name, PoolRef, TreePath};

#[derive(Default)]
pub struct Availability {
    /// The machines that are meant to serve. One that nothing needs any more is left out.
    pub machines: BTreeMap<Name, MachineState>,
    pub pools: BTreeMap<PoolRef, PoolState>,
    /// The control planes of the clusters that were observed and are not being destroyed.
    pub control_planes: BTreeMap<TreePath, ControlPlaneState>,
}

pub struct PoolState {
    pub machines: Vec<Name>,
    pub max_unavailable: usize,
    pub window_is_open: bool,
    pub settle_time: Option<Duration>,
    /// The cluster that uses the pool.
    pub cluster: Option<TreePath>,
    /// A cluster that uses the pool and could not be observed.
    pub unknown_cluster: Option<TreePath>,
}

#[derive(Default)]
pub struct ControlPlaneState {
    /// The control planes, and the machines that are joining or leaving them.
    pub machines: BTreeSet<Name>,
    pub quorum: Quorum,
    /// The etcd members that have read as down for longer than an election takes.
    pub broken_members: BTreeSet<String>,
}

pub struct MachineState {
    /// The id in the machine's mark.
    pub id: Option<MachineId>,
    pub pool: PoolRef,
    pub host_problems: Vec<Problem>,
    /// The problems from `Plan::problem`. They count for trials, and not for budgets.
    pub other_problems: Vec<Problem>,
    /// `None` unless the machine is a member of a cluster.
    pub node: Option<MemberState>,
    /// The machine is expected back by itself: a step runs on it or has just ended, it reboots, or its probe is late.
    pub is_busy: bool,
    /// What the step that keeps it busy disrupts. A command that an earlier run left behind counts as a restart.
    pub busy_with: Disruption,
    /// What the machine's last step disrupts, if that step failed.
    pub failed_at: Disruption,
    pub is_paused: bool,
    /// The machine answered the probe, and its cluster, if it has one, was observed too.
    pub is_observed: bool,
    /// When the oldest of the queries about the machine began.
    pub observed_at: Timestamp,
    /// The latest `retryAfter` that has come.
    pub retry_after: Option<Timestamp>,
}

/// How a cluster's machines are doing.
#[derive(Clone, Debug, Default)]
pub struct ClusterStatus {
    /// The members of the cluster. Spares and blank machines are left out.
    pub nodes: BTreeMap<Name, MemberState>,
    /// The control planes, and the machines that are joining or leaving them.
    pub control_planes: BTreeSet<Name>,
    pub quorum: Quorum,
}

/// How a member of a cluster is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberState {
    /// Whether its kubelet, its static pods and its Node work. A cordon does not count.
    pub health: MachineHealth,
    /// Orbiter has cordoned the Node, and has not uncordoned it yet.
    pub is_drained: bool,
    /// All that a change is judged by. That is more than `health`, as a new pressure on the Node counts too.
    pub problems: Vec<Problem>,
    /// The version of Kubernetes that it runs.
    pub version: Option<String>,
}

impl MemberState {
    pub fn with_health(health: MachineHealth) -> Self {
        Self { health, is_drained: false, problems: Vec::new(), version: None }
    }
}

impl MachineState {
    pub fn is_drained(&self) -> bool {
        self.node.as_ref().is_some_and(|node| node.is_drained)
    }

    pub fn is_node_down(&self) -> bool {
        self.node.as_ref().is_some_and(|node| node.health == MachineHealth::Down)
    }

    pub fn is_host_down(&self) -> bool {
        MachineHealth::with(&self.host_problems) == MachineHealth::Down
    }

    /// A disruptive step that failed stops the rest, even if it left its machine looking healthy.
    pub fn has_failed(&self) -> bool {
        self.failed_at >= Disruption::Restart
    }

    /// An unknown machine is not healthy, and not down either.
    pub fn is_healthy(&self) -> bool {
        let is_node_healthy = self.node.as_ref().is_none_or(|node| node.health == MachineHealth::Healthy);
        self.host_problems.is_empty() && is_node_healthy && !self.has_failed()
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.host_problems.iter().chain(&self.other_problems).chain(self.node.iter().flat_map(|node| &node.problems))
    }
}

impl Availability {
    pub fn pool_of(&self, machine: &Name) -> Option<&PoolState> {
        self.pools.get(&self.machines.get(machine)?.pool)
    }

    /// The control plane that the machine is part of, or is joining or leaving.
    pub fn control_plane_of(&self, machine: &Name) -> Option<&ControlPlaneState> {
        self.control_planes.values().find(|control_plane| control_plane.machines.contains(machine))
    }

    pub fn is_healthy(&self, machine: &Name) -> bool {
        self.machines.get(machine).is_some_and(MachineState::is_healthy)
    }
}
