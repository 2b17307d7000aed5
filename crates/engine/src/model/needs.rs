//! What kinds ask of providers and hosts, and whether a machine does its job.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::IpNet;

use super::{DesiredHost, Endpoint};
use crate::change::{Problem, Severity};
use crate::names::{Name, PoolRef};

/// What one tree entry needs.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// A cluster names every pool that it lists or still has a machine in. A pool it stops naming is free.
    pub pools: BTreeMap<PoolRef, PoolNeed>,
    /// By machine.
    pub desired: BTreeMap<Name, DesiredHost>,
    /// Machines of which too little was observed to decide. What was put on them earlier stays.
    pub undecided: BTreeSet<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolNeed {
    /// How many machines the pool should have, not counting released ones.
    pub size: usize,
    /// Machines that the cluster has left for good and does not want, which their provider may delete.
    pub released: BTreeSet<Name>,
    /// Machines that a load balancer must send nothing: spares, and those that are being removed.
    pub withdrawn: BTreeSet<Name>,
    /// Machines that may be rebooted or patched now: those that are drained, and those with nothing to drain.
    pub may_go_down: BTreeSet<Name>,
    /// What a firewall must let in on the pool's machines.
    pub openings: BTreeSet<OpenPort>,
    /// For a control plane's pool, the endpoint at which the cluster has its API now. It must be kept.
    pub api_endpoint: Option<Endpoint>,
    /// The endpoints that the API is moving away from. They must be kept too.
    pub former_api_endpoints: Vec<Endpoint>,
    /// Those of the pool's addresses for Services that are in use, in order. `None` if that is not known.
    pub services: Option<Vec<ServiceAddress>>,
}

/// The address of a Service of type `LoadBalancer`, which one node of the pool is to hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceAddress {
    pub address: Ipv4Addr,
    /// Each with the number of its IP protocol first.
    pub ports: BTreeSet<(u8, u16)>,
    pub health_check: ServiceHealthCheck,
    /// Some node of the pool should pass the check.
    pub is_servable: bool,
}

/// The port on which a node answers `/healthz` while it may hold the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceHealthCheck {
    /// On loopback. It passes while the node forwards traffic.
    Node(u16),
    /// On the node's address. It passes while the node has a ready pod of the Service.
    LocalPods(u16),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpenPort {
    /// The TCP ports of a cluster's API, from `first` to `last`. They admit anyone, unless an endpoint leads there.
    Ports { first: u16, last: u16 },
    /// Any traffic from a network: the pods', or one machine of the cluster.
    From(IpNet),
}

/// What clusters demand of one pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "there is only one for each pool")]
pub enum PoolDemand {
    /// No cluster uses the pool, so its own spec sets its size.
    Free,
    Cluster(PoolNeed),
    /// The pool's cluster is unknown, paused or orphaned, so no machine may be created or deleted.
    Frozen,
}

impl PoolDemand {
    /// Whether no cluster stands in the way of removing the machine.
    pub fn has_released(&self, machine: &Name) -> bool {
        match self {
            Self::Free => true,
            Self::Cluster(need) => need.released.contains(machine),
            Self::Frozen => false,
        }
    }
}

/// Whether a machine does its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MachineHealth {
    Healthy,
    /// The machine counts against a budget, but must not be treated as broken.
    Unknown,
    /// The machine is known to be out of service. It counts against a budget, and is repaired outside windows too.
    Down,
}

impl MachineHealth {
    pub fn with(problems: &[Problem]) -> Self {
        match problems.iter().map(|problem| problem.severity).max() {
            None => Self::Healthy,
            Some(Severity::Unknown) => Self::Unknown,
            Some(Severity::Failing | Severity::Fatal) => Self::Down,
        }
    }
}
