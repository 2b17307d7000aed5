//! A provider's outputs: machines, pools and endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::Arc;

use ipnet::IpNet;

use super::{DesiredHost, MaintenanceRequests, RolloutPolicy};
use crate::names::{Name, PoolRef};
use crate::secret::Secret;

/// What a provider's spec alone tells, so that a cluster's spec can be checked against it.
#[derive(Clone, Debug, Default)]
pub struct ProviderOffer {
    pub pools: BTreeMap<Name, PoolOffer>,
    pub endpoints: BTreeMap<Name, Endpoint>,
    /// The networks and single addresses that the spec names, which a cluster's ranges must not overlap.
    pub networks: Vec<IpNet>,
    /// The network drops a packet whose source is not the address of the machine that sent it, so pods need a tunnel.
    pub drops_foreign_sources: bool,
    /// The endpoints that listen on the machines of their back ends, and on the same port.
    pub endpoints_sharing_port: BTreeSet<Name>,
    /// By the pool that hosts them, the addresses for Services of type `LoadBalancer`.
    pub service_addresses: BTreeMap<Name, BTreeSet<Ipv4Addr>>,
}

#[derive(Clone, Debug, Default)]
pub struct PoolOffer {
    /// How many machines the pool has, if the provider's spec decides that: those listed, or its `count`.
    pub size: Option<usize>,
    pub rollout: RolloutPolicy,
}

/// A stable address in front of machines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: String,
    pub port: u16,
    pub backend_port: u16,
    pub backend_pools: BTreeSet<Name>,
}

/// What a provider found.
#[derive(Clone, Debug, Default)]
pub struct MachineInventory {
    /// The machines in the order of the spec, or oldest first. Those of a pool that left the spec are left out.
    pub machines: Vec<Arc<Machine>>,
    /// The node addresses of the machines that are left out because their pool left the spec.
    pub orphans: Vec<IpAddr>,
    /// An endpoint that the provider has yet to create is missing.
    pub endpoints: BTreeMap<Name, Endpoint>,
    /// The back ends of load balancers that run on no host of ours, such as a cloud's.
    pub routed: BTreeSet<Name>,
    /// The provider has machines of another orb of this name. This is checked only while the state is blank.
    pub has_other_orb_of_same_name: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// Unique in the orb.
    pub name: Name,
    pub pool: PoolRef,
    pub ssh: SshAccess,
    pub node_address: Option<IpAddr>,
    pub node_network: Option<IpNet>,
    /// The tree's `host`, merged from provider, pool and machine.
    pub desired: Arc<DesiredHost>,
    pub flags: Flags,
    pub requests: MaintenanceRequests,
    pub power: Power,
    /// The provider created the machine and deletes it once it is released, so nothing on it needs cleaning up.
    pub disposable: bool,
    pub instance: Option<CloudInstance>,
}

/// How a cloud's controllers know a machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CloudInstance {
    /// The Node's `spec.providerID`.
    pub provider_id: String,
    /// The name that the Node needs, if the controllers look machines up by it.
    pub node_name: Option<String>,
    /// The Node's well-known labels, such as its zone.
    pub labels: BTreeMap<String, String>,
}

impl Machine {
    /// A running machine that no provider has made, and of which nothing is asked.
    pub fn new(name: Name, pool: PoolRef, ssh: SshAccess) -> Self {
        let (node_address, node_network, desired, flags, requests, instance) = Default::default();
        let (power, disposable) = (Power::On, false);
        Self { name, pool, ssh, node_address, node_network, desired, flags, requests, power, disposable, instance }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    On,
    /// The machine has just started, so it is no error yet that it does not answer.
    Booting,
    /// Known to be off, and not probed.
    Off,
}

/// The flags that any tree entry or listed machine takes. A child inherits its parent's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub paused: bool,
    pub destroy: bool,
    /// Remove Orbiter's marks, and leave the thing running.
    pub detach: bool,
    /// Take over what bears another owner's mark.
    pub adopt: bool,
}

impl Flags {
    /// Between `destroy` and `detach`, the child decides.
    pub fn or(self, child: Self) -> Self {
        Self {
            paused: self.paused || child.paused,
            destroy: child.destroy || (self.destroy && !child.detach),
            detach: child.detach || (self.detach && !child.destroy),
            adopt: self.adopt || child.adopt,
        }
    }
}

/// How to log in. What is not set comes from ssh_config and the agent, as with `ssh ADDRESS`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SshAccess {
    /// An IP address, a host name or an ssh_config alias.
    pub address: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    /// Private keys, tried in order.
    pub keys: Vec<Secret>,
    pub key_file: Option<PathBuf>,
    /// The host's key in OpenSSH's one-line form. It takes precedence over a pinned key.
    pub host_key: Option<String>,
    /// The password, if sudo asks the user for one.
    pub sudo_password: Option<Secret>,
    /// The last hop before this host.
    pub jump: Option<Arc<SshAccess>>,
}
