//! What the balancer asks of the hosts' probe, and how it reads the result.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use orbiter_engine::model::{BALANCER_MEMBERS, Endpoint, Facts, FactsRequest, Host, ServiceFacts};
use orbiter_engine::names::Name;

use super::spec::is_interface;
use super::{HAPROXY, HAPROXY_CONFIG, HAPROXY_UNIT, KEEPALIVED, KEEPALIVED_CONFIG, KEEPALIVED_UNIT};
use crate::site::Site;

const DEBIAN_PACKAGES: [&str; 3] = ["haproxy", "iproute2", "keepalived"];
const RED_HAT_PACKAGES: [&str; 3] = ["haproxy", "iproute", "keepalived"];
/// Reads HAProxy's stats socket.
pub(super) const SOCAT: &str = "socat";
const FILES: [&str; 5] = [BALANCER_MEMBERS, HAPROXY_CONFIG, HAPROXY_UNIT, KEEPALIVED_CONFIG, KEEPALIVED_UNIT];
const INTERFACES: &str = "interfaces";
const BACKENDS: &str = "balancer-back-ends";

/// By path.
pub(super) type BalancerFiles = BTreeMap<&'static str, String>;

pub fn facts_request() -> FactsRequest {
    FactsRequest {
        packages: DEBIAN_PACKAGES.into_iter().chain(RED_HAT_PACKAGES).chain([SOCAT]).map(str::to_owned).collect(),
        files: FILES.map(str::to_owned).into(),
        services: [HAPROXY, KEEPALIVED].map(str::to_owned).into(),
        addresses: true,
        scripts: [
            (INTERFACES.to_owned(), include_str!("interfaces.sh").to_owned()),
            (BACKENDS.to_owned(), include_str!("back-ends.sh").to_owned()),
        ]
        .into(),
        ..FactsRequest::default()
    }
}

/// The balancer's packages, as the host's distribution names them.
pub(super) fn packages(facts: Option<&Facts>) -> [&'static str; 3] {
    if facts.is_some_and(Facts::is_red_hat) { RED_HAT_PACKAGES } else { DEBIAN_PACKAGES }
}

pub(super) fn content<'a>(facts: &'a Facts, path: &str) -> Option<&'a str> {
    facts.files.get(path)?.as_ref()?.content.as_deref()
}

/// The balancer's files that the host has.
pub(super) fn files(facts: &Facts) -> BalancerFiles {
    files_among(facts, &FILES)
}

pub(super) fn files_among(facts: &Facts, paths: &[&'static str]) -> BalancerFiles {
    paths.iter().filter_map(|path| Some((*path, content(facts, path)?.to_owned()))).collect()
}

pub(super) fn holds(facts: &Facts, address: Ipv4Addr) -> bool {
    facts.addresses.iter().any(|own| own.addr() == address)
}

/// The digest of the spec that the host's files were made from, if they record it.
pub(super) fn spec_digest(facts: &Facts) -> Option<&str> {
    content(facts, BALANCER_MEMBERS)?.lines().find_map(|line| line.strip_prefix("spec "))
}

/// The peers in the host's list of members, including former ones and the host itself.
pub(super) fn peers(facts: &Facts) -> impl Iterator<Item = (Name, IpAddr)> {
    let lines = content(facts, BALANCER_MEMBERS).unwrap_or_default().lines();
    lines.filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        ["host" | "former-host", name, address] => Some((name.parse().ok()?, address.parse().ok()?)),
        _ => None,
    })
}

pub(super) fn binds(host: &Host, endpoint: &Endpoint) -> bool {
    let config = host.facts().and_then(|facts| content(facts, HAPROXY_CONFIG));
    config.is_some_and(|config| config.contains(&format!("  bind {}:{} ", endpoint.address, endpoint.port)))
}

/// Whether the host's keepalived could take the address. That must be assumed of a host that did not answer.
pub(super) fn may_claim(host: &Host, address: IpAddr) -> bool {
    let Some(facts) = host.facts() else { return true };
    let keepalived = service(host, KEEPALIVED);
    let config = content(facts, KEEPALIVED_CONFIG).unwrap_or_default();
    (keepalived.running || keepalived.enabled) && config.contains(&format!(" {address}/32 "))
}

/// A back end as one host's HAProxy sees it.
pub(super) struct Backend {
    pub machine: Name,
    pub is_healthy: bool,
    pub seconds_in_state: u64,
}

/// Empty if the host's HAProxy does not run, or has no such endpoint.
pub(super) fn backends(facts: &Facts, endpoint: &Name) -> Vec<Backend> {
    let backend = |line: &str| match line.split(',').collect::<Vec<_>>()[..] {
        [name, machine, state, seconds, check] if name == endpoint.as_str() => Some(Backend {
            machine: machine.parse().ok()?,
            // After a reload, HAProxy calls a back end up until its first check has ended.
            is_healthy: state.starts_with("UP") && !check.ends_with("INI") && !check.is_empty(),
            seconds_in_state: seconds.parse().ok()?,
        }),
        _ => None,
    };
    facts.scripts.get(BACKENDS).into_iter().flat_map(|listed| listed.lines()).filter_map(backend).collect()
}

pub(super) fn service(host: &Host, name: &str) -> ServiceFacts {
    host.facts().and_then(|facts| facts.services.get(name)?.clone()).unwrap_or_default()
}

/// The first interface with an address that `fits`.
fn interface(facts: &Facts, fits: impl Fn(IpNet) -> bool) -> Option<&str> {
    facts.scripts.get(INTERFACES)?.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, name, "inet", address, ..] if is_interface(name) && address.parse().is_ok_and(&fits) => Some(name),
        _ => None,
    })
}

/// The host's IPv4 node address, and the interface that has it.
pub(super) fn node_interface<'a>(host: &Host, facts: &'a Facts) -> Option<(IpAddr, &'a str)> {
    let own = host.node_address().filter(IpAddr::is_ipv4)?;
    Some((own, interface(facts, |address| address.addr() == own)?))
}

/// The first interface whose network contains the virtual address. The /32 that keepalived adds does not count.
pub(super) fn interface_for(facts: &Facts, address: Ipv4Addr) -> Option<&str> {
    interface(facts, |network| network.prefix_len() < 32 && network.contains(&IpAddr::V4(address)))
}

pub(super) fn has_interface(facts: &Facts, name: &str) -> bool {
    facts.scripts.get(INTERFACES).is_some_and(|listed| listed.lines().any(|line| line == name))
}

/// The machines' node addresses. For a machine that does not answer, the hosts' lists of members have the address.
pub struct Addresses<'a>(BTreeMap<&'a str, IpAddr>);

impl<'a> Addresses<'a> {
    pub fn of(site: &Site<'a>) -> Self {
        let lists = site.hosts.iter().filter_map(|host| content(host.facts()?, BALANCER_MEMBERS));
        let member = |line: &'a str| {
            let (name, address) = line.split_once(' ')?.1.split_once(' ')?;
            Some((name, address.parse().ok()?))
        };
        Self(lists.flat_map(str::lines).filter_map(member).collect())
    }

    pub fn get(&self, host: &Host) -> Option<IpAddr> {
        host.node_address().or_else(|| self.0.get(host.name().as_str()).copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_have_the_names_of_the_distribution_and_are_probed() {
        let systems =
            [("rocky", "rhel centos fedora", "iproute"), ("fedora", "", "iproute"), ("ubuntu", "debian", "iproute2")];
        for (id, like, name) in systems {
            let os = [("ID", id), ("ID_LIKE", like)].map(|(key, value)| (key.to_owned(), value.to_owned())).into();
            assert!(packages(Some(&Facts { os, ..Facts::default() })).contains(&name), "{id}");
            assert!(facts_request().packages.contains(name));
        }
    }
}
