//! The spec of a `StaticProvider`, merged down to each machine.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use orbiter_engine::kind::Provider;
use orbiter_engine::mistake::Place;
use orbiter_engine::model::{Flags, Machine, MaintenanceRequests, PoolOffer, ProviderOffer, SshAccess, Window};
use orbiter_engine::moment::Moment;
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{ListedMachines, StaticProvider};
use crate::firewall::FirewallSpec;
use crate::spec::{
    Address, HostKey, HostLayer, HostReader, HostSpec, Ip, IpNetwork, RolloutSpec, SshLayer, SshSpec, add_requests,
};
use crate::traffic::Traffic;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StaticSpec {
    /// How to log in. A pool or a machine can override any of it.
    #[serde(default)]
    ssh: SshSpec,
    /// What every machine should have.
    host: Option<HostSpec>,
    /// Cluster traffic uses each machine's own address in this network.
    node_network: Option<IpNetwork>,
    /// The network drops packets that lack the sending machine's own address, as most clouds do. Pods then use VXLAN.
    #[serde(default)]
    drops_foreign_sources: bool,
    /// Filters what reaches the machines. Default: no firewall; `{}` is one with no ports of your own.
    firewall: Option<FirewallSpec>,
    /// Reboots every machine once, after this time.
    reboot_after: Option<Moment>,
    /// Upgrades the OS packages of every machine once, after this time.
    upgrade_after: Option<Moment>,
    /// Replaces every machine once, after this time.
    replace_after: Option<Moment>,
    /// Tries a change that has failed on any machine once more, after this time.
    retry_after: Option<Moment>,
    /// By name.
    pools: BTreeMap<Name, StaticPoolSpec>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "PoolSpec")]
struct StaticPoolSpec {
    /// A cluster takes them in this order.
    machines: Vec<MachineSpec>,
    /// Overrides the provider's.
    ssh: SshSpec,
    /// Merged over the provider's.
    host: Option<HostSpec>,
    /// How fast disruptive steps go through the pool.
    rollout: RolloutSpec,
    /// When disruptive steps may start. Default: at any time.
    maintenance: OneOrMany<Window>,
    /// Reboots each of its machines once, after this time.
    reboot_after: Option<Moment>,
    /// Upgrades the OS packages of each of its machines once, after this time.
    upgrade_after: Option<Moment>,
    /// Replaces each of its machines once, after this time.
    replace_after: Option<Moment>,
    /// Tries a change that has failed on any of its machines once more, after this time.
    retry_after: Option<Moment>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct MachineSpec {
    /// Unique in the orb, and the name of its Node.
    name: At<Name>,
    /// For SSH: an IP address, a host name or an ssh_config alias.
    address: At<Address>,
    /// For cluster traffic. Default: its address in `nodeNetwork`, else `address`.
    node_address: Option<At<Ip>>,
    /// Its public host key. Default: pinned on first contact.
    host_key: Option<HostKey>,
    /// Overrides the pool's.
    #[serde(default)]
    ssh: SshSpec,
    /// Merged over the pool's.
    host: Option<HostSpec>,
    /// Reboots this machine once, after this time.
    reboot_after: Option<Moment>,
    /// Upgrades the OS packages of this machine once, after this time.
    upgrade_after: Option<Moment>,
    /// Replaces this machine once, after this time.
    replace_after: Option<Moment>,
    /// Tries a change that has failed on this machine once more, after this time.
    retry_after: Option<Moment>,
    /// Only observe it.
    #[serde(default)]
    paused: bool,
    /// Take it out of its cluster, and take Orbiter's files and marks off it.
    #[serde(default)]
    destroy: bool,
    /// Take Orbiter's mark off it, and leave all else as it is.
    #[serde(default)]
    detach: bool,
    /// Take it over from another orb.
    #[serde(default)]
    adopt: bool,
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Provider>> {
    let spec: StaticSpec = adapt.spec()?;
    let (provider, mut reader, mut addresses) = (adapt.name()?, HostReader::default(), ClaimedAddresses::default());
    let ssh = SshLayer::default().narrowed(adapt, spec.ssh);
    let host = reader.narrow(adapt, &HostLayer::default(), spec.host);
    let node_network = spec.node_network.map(|network| network.0);
    let mut offer = ProviderOffer { networks: node_network.into_iter().collect(), ..ProviderOffer::default() };
    offer.drops_foreign_sources = spec.drops_foreign_sources;
    let times = [spec.reboot_after, spec.upgrade_after, spec.replace_after, spec.retry_after];
    let requests = add_requests(&MaintenanceRequests::default(), times);
    let mut machines = Vec::new();

    for (name, pool) in spec.pools {
        let rollout = pool.rollout.with(pool.maintenance);
        offer.pools.insert(name.clone(), PoolOffer { size: Some(pool.machines.len()), rollout });
        let (ssh, host) = (ssh.narrowed(adapt, pool.ssh), reader.narrow(adapt, &host, pool.host));
        let times = [pool.reboot_after, pool.upgrade_after, pool.replace_after, pool.retry_after];
        let requests = add_requests(&requests, times);
        let mut shared = None;
        for machine in pool.machines {
            adapt.claim_machine(&machine.name);
            let ssh = ssh.narrowed(adapt, machine.ssh).access(machine.address.value, machine.host_key);
            addresses.claim_route(adapt, &ssh, &machine.address.place);
            let node_address = machine.node_address.map(|address| addresses.claim_node_address(adapt, &address));
            offer.networks.extend(ssh.address.parse::<IpAddr>().into_iter().chain(node_address).map(IpNet::from));
            let desired = match machine.host {
                None => shared.get_or_insert_with(|| host.finish(adapt)).clone(),
                own => reader.narrow(adapt, &host, own).finish(adapt),
            };
            let MachineSpec { paused, destroy, detach, adopt, .. } = machine;
            let flags = adapt.narrow_flags(&machine.name.place, Flags { paused, destroy, detach, adopt });
            let times = [machine.reboot_after, machine.upgrade_after, machine.replace_after, machine.retry_after];
            let pool = PoolRef { provider: provider.clone(), pool: name.clone() };
            let plain = Machine::new(machine.name.value, pool, ssh);
            let requests = add_requests(&requests, times);
            machines.push(Arc::new(Machine { node_address, node_network, desired, flags, requests, ..plain }));
        }
    }
    let traffic = Traffic::read(adapt, spec.firewall, &mut offer)?;
    Some(Arc::new(StaticProvider(Arc::new(ListedMachines { path: adapt.path().clone(), offer, machines, traffic }))))
}

/// Where each address was first written.
#[derive(Default)]
struct ClaimedAddresses {
    routes: BTreeMap<Vec<(String, u16)>, Place>,
    nodes: BTreeMap<IpAddr, Place>,
}

impl ClaimedAddresses {
    /// One address may serve several machines, on other ports or behind other jump hosts.
    fn claim_route(&mut self, adapt: &mut Adapt<'_>, ssh: &SshAccess, place: &Place) {
        let spelling = |text: &str| text.parse::<IpAddr>().map_or_else(|_| text.to_lowercase(), |ip| ip.to_string());
        let hops = std::iter::successors(Some(ssh), |hop| hop.jump.as_deref());
        let route = hops.map(|hop| (spelling(&hop.address), hop.port.unwrap_or(22))).collect();
        if let Some(first) = self.routes.insert(route, place.clone()) {
            adapt.mistake(place, format!("{} is also the address at {first}", ssh.address), "list each machine once");
        }
    }

    fn claim_node_address(&mut self, adapt: &mut Adapt<'_>, address: &At<Ip>) -> IpAddr {
        if let Some(first) = self.nodes.insert(address.0, address.place.clone()) {
            let message = format!("{} is also the node address at {first}", address.0);
            adapt.mistake(&address.place, message, "give each machine its own");
        }
        address.0
    }
}
