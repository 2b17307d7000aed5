//! Chooses how each node reaches the pods of each other: by a plain route, or through VXLAN.
//!
//! Both nodes of a pair must choose alike, so the choice depends on what is known of both.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::members::Member;
use super::{ClusterPlanner, ClusterTask};
use crate::kubeadm::spec::Network;
use crate::kubeadm::state::{ObservedMachine, ObservedNode, Routes};

/// A larger MTU on a link says nothing about the path to another node, so pods get at most this.
const ETHERNET_MTU: u32 = 1500;
const LEAST_IPV6_MTU: u32 = 1280;

/// The cluster's machines and spares, by their node address.
pub(super) type MachinesByAddress<'a> = BTreeMap<IpAddr, &'a ObservedMachine>;

/// Whether the machine reaches the address without a router. `None` if its networks are not known.
fn is_on_link(machine: &ObservedMachine, address: IpAddr) -> Option<bool> {
    let networks = &machine.host().filter(|host| !host.networks.is_empty())?.networks;
    Some(networks.iter().any(|own| own.contains(&address)))
}

impl<'a> ClusterPlanner<'a> {
    pub(super) fn machines_by_address(&self) -> MachinesByAddress<'a> {
        self.members.all.iter().filter_map(|member| Some((member.address()?, member.machine))).collect()
    }

    pub(super) fn route(&mut self, machines: &MachinesByAddress<'_>, member: &Member<'_>, node: &ObservedNode) {
        let (Some(api), Some(install)) = (self.api(), member.machine.install()) else { return };
        if node.pod_ranges.is_empty() || self.network() != Network::Bridge {
            return;
        }
        let (own, address) = (member.machine, install.identity.address);
        let (mut direct, mut tunnels) = (BTreeMap::new(), BTreeMap::new());
        for other in api.nodes.iter().filter(|other| other.name != node.name) {
            let Some(peer) = other.address else { continue };
            let machine = machines.get(&peer).copied();
            let views = [
                other.addresses().map(|address| is_on_link(own, address)).min().flatten(),
                node.addresses().map(|address| is_on_link(machine?, address)).min().flatten(),
            ];
            // A machine that does not answer keeps its tunnel.
            let has_tunnel = install.routes.as_ref().is_some_and(|routes| {
                other.pod_ranges.first().is_some_and(|range| routes.tunnels.get(range) == Some(&peer))
            });
            let is_apart = views.contains(&Some(false)) || (has_tunnel && views.contains(&None));
            if is_apart || self.drops_foreign_sources(own) || machine.is_some_and(|it| self.drops_foreign_sources(it)) {
                tunnels.extend(other.pod_ranges.iter().map(|range| (*range, peer)));
            } else {
                direct.extend(other.routes());
            }
        }
        // A pod keeps its MTU for life, so room for VXLAN is left as soon as a machine that would need it is listed.
        let may_tunnel = !tunnels.is_empty()
            || self.config.pools.iter().any(|pool| pool.drops_foreign_sources)
            || machines.keys().any(|other| is_on_link(own, *other) == Some(false));
        let link = own.host().and_then(|host| host.link_mtu).unwrap_or(ETHERNET_MTU).min(ETHERNET_MTU);
        let headers = if address.is_ipv4() { 50 } else { 70 };
        let mut mtu = if may_tunnel { link.saturating_sub(headers) } else { link };
        if node.pod_ranges.iter().any(|range| range.addr().is_ipv6()) {
            mtu = mtu.max(LEAST_IPV6_MTU);
        }
        let routes = Routes { address, own: node.pod_ranges.clone(), direct, tunnels, mtu };
        if install.routes.as_ref() != Some(&routes) {
            self.task_first(member, ClusterTask::Route(routes));
        }
    }

    fn drops_foreign_sources(&self, machine: &ObservedMachine) -> bool {
        self.config.pool(&machine.pool).is_some_and(|pool| pool.drops_foreign_sources)
    }
}
