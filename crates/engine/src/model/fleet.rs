//! Every machine of the orb, as one round sees it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::{Facts, Machine, MachineInventory, PoolDemand};
use crate::names::{Name, PoolRef};
use crate::plan::Goal;
use crate::shell::Shell;

/// On a host of a load balancer: a line `ROLE MACHINE ADDRESS` for each `host` and `backend` that it knows.
pub const BALANCER_MEMBERS: &str = "/etc/orbiter/balancer/members";

#[derive(Clone, Default)]
pub struct Fleet {
    /// By provider. One that is missing could not be listed: its machines are unknown, not gone.
    pub inventories: BTreeMap<Name, MachineInventory>,
    pub hosts: BTreeMap<Name, Host>,
}

impl Fleet {
    /// The pool's hosts in their provider's order, or `None` if the provider could not be listed.
    pub fn pool(&self, pool: &PoolRef) -> Option<Vec<&Host>> {
        let machines = self.inventories.get(&pool.provider)?.machines.iter();
        Some(machines.filter(|machine| machine.pool == *pool).filter_map(|m| self.hosts.get(&m.name)).collect())
    }

    pub(crate) fn hosts_of(&self, provider: &Name) -> impl Iterator<Item = &Host> {
        let machines = self.inventories.get(provider).into_iter().flat_map(|inventory| &inventory.machines);
        machines.filter_map(|machine| self.hosts.get(&machine.name))
    }

    /// Whether a load balancer on a host that answers, and is not paused, has the machine among its back ends.
    pub fn routes_to(&self, machine: &Name) -> bool {
        let start = format!("backend {machine} ");
        let live = self.hosts.values().filter(|host| !host.paused).filter_map(|host| host.facts());
        let lists = live.filter_map(|facts| facts.files.get(BALANCER_MEMBERS)?.as_ref()?.content.as_deref());
        lists.flat_map(str::lines).any(|line| line.starts_with(&start))
            || self.inventories.values().any(|inventory| inventory.routed.contains(machine))
    }
}

#[derive(Clone)]
pub struct Host {
    pub machine: Arc<Machine>,
    pub probe_result: ProbeResult,
    pub shell: Arc<dyn Shell>,
    /// `Absent` if the machine or its provider is to be destroyed.
    pub goal: Goal,
    /// A step has run on the machine since its query began, or its lock is held, so the facts may show unfinished work.
    /// The engine drops steps for a busy machine.
    pub busy: bool,
    /// The tree, `orbiter pause` or a file on the host has paused the machine. The engine drops steps for it.
    pub paused: bool,
}

/// The engine reports every result but `Observed`, so planners need not.
#[derive(Clone, Debug)]
pub enum ProbeResult {
    /// The machine is unmarked, or bears this orb's mark.
    Observed(Arc<Facts>),
    /// No answer yet: the probe is late, or the machine boots.
    Awaited,
    /// The machine is off, or the probe failed.
    Unreachable,
    /// The machine answers but must not be changed: it bears another orb's mark, is listed twice, or is to be detached.
    Refused,
}

impl Host {
    pub fn name(&self) -> &Name {
        &self.machine.name
    }

    /// Whether nothing needs the machine any more, so that it is only left to be cleaned or deleted.
    pub fn is_leaving(&self, demand: &PoolDemand) -> bool {
        let is_unwanted = self.goal == Goal::Absent || (self.machine.disposable && *demand != PoolDemand::Free);
        is_unwanted && demand.has_released(self.name())
    }

    pub(crate) fn is_awaited(&self) -> bool {
        matches!(self.probe_result, ProbeResult::Awaited)
    }

    pub fn facts(&self) -> Option<&Facts> {
        match &self.probe_result {
            ProbeResult::Observed(facts) => Some(facts),
            _ => None,
        }
    }

    /// The address for cluster traffic: `nodeAddress`, else the host's own in `nodeNetwork`, else that of SSH.
    pub fn node_address(&self) -> Option<IpAddr> {
        let machine = &self.machine;
        if machine.node_address.is_some() {
            return machine.node_address;
        }
        match machine.node_network {
            Some(network) => {
                let inside = self.facts()?.addresses.iter().filter(|own| network.contains(&own.addr()));
                // A virtual address has a full-length prefix, and moves between machines.
                let is_virtual = |own: &&ipnet::IpNet| own.prefix_len() == own.max_prefix_len();
                inside.filter(|own| !is_virtual(own)).map(ipnet::IpNet::addr).next()
            }
            None => machine.ssh.address.parse().ok().or_else(|| self.facts()?.ssh_address),
        }
    }
}
