//! What the balancer asks of the hosts' probe, and how it reads the answer.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use orbiter_engine::model::{BALANCER_MEMBERS, Facts, Host, ServiceFacts, Survey};

use super::spec::is_interface;
use super::{HAPROXY, HAPROXY_CONFIG, HAPROXY_UNIT, KEEPALIVED, KEEPALIVED_CONFIG, KEEPALIVED_UNIT};
use crate::site::Site;

pub(super) const PACKAGES: [&str; 3] = ["haproxy", "iproute2", "keepalived"];
const FILES: [&str; 5] = [BALANCER_MEMBERS, HAPROXY_CONFIG, HAPROXY_UNIT, KEEPALIVED_CONFIG, KEEPALIVED_UNIT];
const INTERFACES: &str = "interfaces";

/// By path.
pub(super) type Files = BTreeMap<&'static str, String>;

pub fn survey() -> Survey {
    Survey {
        packages: PACKAGES.map(str::to_owned).into(),
        files: FILES.map(str::to_owned).into(),
        services: [HAPROXY, KEEPALIVED].map(str::to_owned).into(),
        addresses: true,
        scripts: [(INTERFACES.to_owned(), "ip -o -4 address show 2>/dev/null; ls /sys/class/net".to_owned())].into(),
        ..Survey::default()
    }
}

fn content<'a>(facts: &'a Facts, path: &str) -> Option<&'a str> {
    facts.files.get(path)?.as_ref()?.content.as_deref()
}

/// Those of the balancer's files that the host has.
pub(super) fn files(facts: &Facts) -> Files {
    FILES.into_iter().filter_map(|path| Some((path, content(facts, path)?.to_owned()))).collect()
}

pub(super) fn service(host: &Host, name: &str) -> ServiceFacts {
    host.facts().and_then(|facts| facts.services.get(name)?.clone()).unwrap_or_default()
}

/// The first interface with an address that `fits`.
pub(super) fn interface(facts: &Facts, fits: impl Fn(IpNet) -> bool) -> Option<&str> {
    facts.scripts.get(INTERFACES)?.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, name, "inet", address, ..] if is_interface(name) && address.parse().is_ok_and(&fits) => Some(name),
        _ => None,
    })
}

pub(super) fn has_interface(facts: &Facts, name: &str) -> bool {
    facts.scripts.get(INTERFACES).is_some_and(|listed| listed.lines().any(|line| line == name))
}

/// Machines' node addresses. One that does not answer keeps the address that the balancer has for it.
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
