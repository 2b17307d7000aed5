//! The balancer's `services`, as people write it and once it is checked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4AddrRange};
use orbiter_engine::model::ProviderOffer;
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::balancer::Frontend;
use crate::spec::{IpNetwork, known_pools};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ServicesSpec {
    /// Free IPv4 addresses or ranges on the hosting machines' network, up to 254 in all.
    addresses: At<OneOrMany<At<IpNetwork>>>,
    /// The pool whose nodes hold the addresses. Its cluster's Services get them.
    hosted_on: At<Name>,
}

#[derive(Clone)]
pub struct ServiceAddresses {
    pub addresses: At<BTreeSet<Ipv4Addr>>,
    pub hosted_on: Name,
}

/// An address's VRRP router id.
pub(super) fn router_id(address: Ipv4Addr) -> u8 {
    address.octets()[3]
}

impl ServicesSpec {
    pub fn check(
        self,
        adapt: &mut Adapt<'_>,
        offer: Option<&ProviderOffer>,
        frontends: &BTreeMap<Name, Frontend>,
    ) -> ServiceAddresses {
        known_pools(adapt, offer, std::slice::from_ref(&self.hosted_on));
        let mut addresses = BTreeSet::new();
        for range in &self.addresses.0 {
            let network = match range.0 {
                IpNet::V4(network) if network.prefix_len() >= 24 && is_unicast(network.addr()) => network,
                other => {
                    let message = format!("{other} is not a range of up to 256 unicast IPv4 addresses");
                    adapt.mistake(&range.place, message, "write one such as 203.0.113.64/28");
                    continue;
                }
            };
            let usable = Ipv4AddrRange::new(network.network(), network.broadcast());
            let usable: Vec<_> = usable.filter(|address| ![0, 255].contains(&router_id(*address))).collect();
            let clash = usable.iter().find_map(|it| clash(*it, &self.hosted_on, &addresses, offer, frontends));
            if let Some((message, suggestion)) = clash {
                adapt.mistake(&range.place, message, suggestion);
            }
            addresses.extend(usable);
        }
        if addresses.is_empty() && adapt.is_whole() {
            adapt.mistake(&self.addresses.place, "there is no usable address", "list one, or remove `services`");
        }
        let addresses = At { value: addresses, place: self.addresses.place };
        ServiceAddresses { addresses, hosted_on: self.hosted_on.value }
    }
}

fn is_unicast(address: Ipv4Addr) -> bool {
    (1..224).contains(&address.octets()[0]) && !address.is_loopback() && !address.is_link_local()
}

fn clash(
    address: Ipv4Addr,
    pool: &Name,
    listed: &BTreeSet<Ipv4Addr>,
    offer: Option<&ProviderOffer>,
    frontends: &BTreeMap<Name, Frontend>,
) -> Option<(String, &'static str)> {
    if offer.is_some_and(|offer| offer.networks.contains(&IpAddr::V4(address).into())) {
        return Some((format!("{address} is the address of a machine"), "leave it out of the range"));
    }
    if let Some((name, _)) = frontends.iter().find(|(_, it)| it.address.value == address) {
        return Some((format!("{address} is the address of the endpoint {name}"), "leave it out of the range"));
    }
    let id = router_id(address);
    if let Some((name, _)) = frontends.iter().find(|(_, it)| it.hosted_on == *pool && it.router_id == id) {
        return Some((
            format!("{address} needs the router id {id}, which the endpoint {name} has"),
            "set its `routerId`",
        ));
    }
    let other = listed.iter().find(|other| **other != address && router_id(**other) == id)?;
    Some((format!("{address} and {other} would have the same router id, their last byte"), "leave one out"))
}
