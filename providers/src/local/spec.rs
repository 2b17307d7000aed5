//! The spec of a `LocalProvider`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use orbiter_engine::model::MaintenanceRequests;
use orbiter_engine::moment::Moment;
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::At;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Local;
use super::lab::{BENCHMARK_NETWORKS, LocalImage, MACHINE_HOSTS, SPARE_HOSTS, host_in};
use crate::firewall::FirewallSpec;
use crate::pools::{self, PoolSpec};
use crate::spec::{HostSpec, IpNetwork, add_requests};
use crate::traffic::Traffic;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LocalSpec {
    /// The machines' network, a private /24. Default: a free one in 198.18.0.0/15.
    network: Option<At<IpNetwork>>,
    /// The system of new machines. Default: debian-12.
    #[serde(default)]
    image: LocalImage,
    /// What every machine should have.
    host: Option<HostSpec>,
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
    pools: BTreeMap<At<Name>, PoolSpec>,
}

pub(super) fn read(adapt: &mut Adapt<'_>) -> Option<Local> {
    let spec: LocalSpec = adapt.spec()?;
    let network = spec.network.as_ref().and_then(|network| check_network(adapt, network));
    let times = [spec.reboot_after, spec.upgrade_after, spec.replace_after, spec.retry_after];
    let requests = add_requests(&MaintenanceRequests::default(), times);
    let pools = pools::read(adapt, spec.host, &requests, spec.pools);
    let count: usize = pools.values().filter_map(|pool| pool.offer.size).sum();
    if count > MACHINE_HOSTS.len() {
        let message = format!("the pools count {count} machines, and a lab holds {}", MACHINE_HOSTS.len());
        adapt.mistake(&adapt.place(), message, "lower a `count`");
    }
    let mut offer = pools::offer(&pools, network.unwrap_or(BENCHMARK_NETWORKS));
    let traffic = Traffic::read(adapt, spec.firewall, &mut offer)?;
    if network.is_some() || (spec.network.is_none() && adapt.is_whole()) {
        for frontend in traffic.balancer.iter().flat_map(|balancer| balancer.frontends.values()) {
            check_endpoint(adapt, network, &frontend.address);
        }
        if let Some(services) = traffic.services() {
            let At { value: addresses, place } = &services.addresses;
            let is_spare = |address: &&Ipv4Addr| {
                network.is_some_and(|it| it.contains(*address)) && SPARE_HOSTS.contains(&address.octets()[3])
            };
            if let Some(address) = addresses.iter().find(|address| !is_spare(address)) {
                check_endpoint(adapt, network, &At { value: *address, place: place.clone() });
            }
        }
    }
    let (name, path) = (adapt.name()?, adapt.path().clone());
    Some(Local {
        name,
        path,
        flags: adapt.flags(),
        discards: adapt.discards(),
        network,
        image: spec.image,
        pools,
        offer,
        traffic,
        egress: adapt.bastion_egress(),
    })
}

fn check_endpoint(adapt: &mut Adapt<'_>, network: Option<Ipv4Net>, address: &At<Ipv4Addr>) {
    let Some(network) = network else {
        let suggestion = format!("set the provider's `network` to {}", Ipv4Net::new_assert(address.value, 24).trunc());
        return adapt.mistake(&address.place, "an endpoint needs the machines' network to be fixed", suggestion);
    };
    let (first, last) = (host_in(network, *SPARE_HOSTS.start()), host_in(network, *SPARE_HOSTS.end()));
    if !(first..=last).contains(&address.value) {
        adapt.mistake(&address.place, format!("{address} is not free in {network}"), format!("use {first} to {last}"));
    }
}

/// The bastion gets a route to the network, so a public range would hide a part of the internet.
fn check_network(adapt: &mut Adapt<'_>, network: &At<IpNetwork>) -> Option<Ipv4Net> {
    let is_private =
        |net: Ipv4Net| net.addr().is_private() || net.addr().is_documentation() || BENCHMARK_NETWORKS.contains(&net);
    match network.0 {
        IpNet::V4(net) if net.prefix_len() == 24 && is_private(net) => Some(net),
        other => {
            let message = format!("{other} is not a private IPv4 /24");
            adapt.mistake(&network.place, message, "use one such as 198.18.0.0/24, or leave `network` out");
            None
        }
    }
}
