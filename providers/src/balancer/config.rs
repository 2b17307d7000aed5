//! Renders a host's HAProxy and keepalived files. All lists are sorted, so equal input gives equal bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, bail};
use ipnet::IpNet;
use minijinja::value::Serde;
use orbiter_engine::disruption::Change;
use orbiter_engine::model::{BALANCER_MEMBERS, DesiredFile, DesiredHost, DesiredService, Facts, Host, PoolDemand};
use orbiter_engine::names::Name;
use orbiter_engine::secret::Content;
use serde_json::json;

use super::observe::{self, Addresses, BalancerFiles, SOCAT};
use super::revision::EndpointsRevision;
use super::{Frontend, HAPROXY, HAPROXY_CONFIG, HAPROXY_UNIT, KEEPALIVED, KEEPALIVED_CONFIG, KEEPALIVED_UNIT};
use crate::site::{Site, cluster_networks};

const STATS_SOCKET: &str = "  stats socket ";
pub(super) const KEEPALIVED_CHECK: &str = r#"keepalived --config-test --use-file="$1""#;

/// What the machines of one hosting pool have in common.
pub(super) struct PoolConfig {
    hosts: BTreeSet<IpAddr>,
    /// See [`former_hosts`].
    former_hosts: BTreeSet<IpAddr>,
    /// The router id of each virtual address.
    virtual_addresses: BTreeMap<Ipv4Addr, u8>,
    /// The interface of each address whose endpoint names one.
    interfaces: BTreeMap<Ipv4Addr, String>,
    files: BalancerFiles,
}

/// Whether the host's cluster, or the tree, wants no traffic on it.
pub(super) fn is_withdrawn(site: &Site<'_>, host: &Host) -> bool {
    match site.demand(&host.machine.pool.pool) {
        PoolDemand::Cluster(need) => need.withdrawn.contains(host.name()) || need.released.contains(host.name()),
        _ => host.machine.flags.destroy,
    }
}

/// Machines that are no longer hosts of the pool, and may still run keepalived for its addresses, as one does whose
/// line was deleted from the tree. Each would take the addresses if the hosts stopped sending it their adverts.
fn former_hosts(
    site: &Site<'_>,
    pool: &Name,
    hosts: &BTreeMap<Name, IpAddr>,
    may_claim: impl Fn(&Host) -> bool,
) -> BTreeMap<Name, IpAddr> {
    // A provider that makes its machines lists each one for as long as it exists.
    let listed = site.pool(pool).filter(|host| !host.machine.disposable && hosts.contains_key(host.name()));
    let known = listed.filter_map(Host::facts).flat_map(observe::peers);
    let is_former = |(name, address): &(Name, IpAddr)| {
        let mut same = site.hosts.iter().filter(|host| host.name() == name || host.node_address() == Some(*address));
        !hosts.contains_key(name) && !hosts.values().any(|it| it == address) && same.all(|it| may_claim(it))
    };
    known.filter(is_former).collect()
}

impl PoolConfig {
    pub fn new(site: &Site<'_>, pool: &Name, revision: &EndpointsRevision) -> anyhow::Result<Self> {
        let (addresses, frontends) = (Addresses::of(site), &revision.endpoints);
        let located = |host: &Host| Some((host.name().clone(), addresses.get(host)?));
        let may_claim = |host: &Host| frontends.values().any(|it| observe::may_claim(host, it.address.value.into()));
        let has_left = |host: &Host| site.is_leaving(host) && !may_claim(host);
        let hosts: BTreeMap<_, _> = site.pool(pool).filter(|host| !has_left(host)).filter_map(located).collect();
        let former_hosts = former_hosts(site, pool, &hosts, may_claim);
        let mut members: BTreeSet<_> = hosts.iter().map(|(name, ip)| format!("host {name} {ip}\n")).collect();
        members.extend(former_hosts.iter().map(|(name, ip)| format!("former-host {name} {ip}\n")));
        members.insert(format!("spec {}\n", revision.digest));
        let mut listeners = Vec::new();
        for (name, frontend) in frontends {
            let machines = frontend.backend_pools.iter().flat_map(|pool| site.pool(pool));
            let backends: BTreeMap<_, _> = machines.filter(|it| !is_withdrawn(site, it)).filter_map(located).collect();
            members.extend(backends.iter().map(|(name, ip)| format!("backend {name} {ip}\n")));
            let own = hosts.values().chain(backends.values()).copied().chain([frontend.address.value.into()]);
            let servers = backends.iter().map(|(name, ip)| (name, SocketAddr::new(*ip, frontend.backend_port)));
            listeners.push(json!({
                "name": name,
                "address": frontend.address.value,
                "port": frontend.port,
                "allow": allowed(site, frontend, own),
                "check": frontend.health_check,
                "proxy_protocol": frontend.proxy_protocol,
                "servers": servers.collect::<BTreeMap<_, _>>(),
            }));
        }
        let files = [
            (BALANCER_MEMBERS, members.into_iter().collect()),
            (HAPROXY_CONFIG, render(include_str!("haproxy.cfg.j2"), &json!({"listeners": listeners}))?),
            (HAPROXY_UNIT, include_str!("haproxy.service").to_owned()),
            (KEEPALIVED_UNIT, include_str!("keepalived.service").to_owned()),
        ];
        let virtual_addresses = frontends.values().map(|it| (it.address.value, it.router_id)).collect();
        let interfaces = frontends.values().filter_map(|it| Some((it.address.value, it.interface.clone()?))).collect();
        let (hosts, former_hosts) = (hosts.into_values().collect(), former_hosts.into_values().collect());
        Ok(Self { hosts, former_hosts, virtual_addresses, interfaces, files: files.into() })
    }

    pub fn files_of(&self, host: &Host, facts: &Facts) -> anyhow::Result<BalancerFiles> {
        let (own, interface) = observe::node_interface(host, facts).context(
            "it cannot host the balancer, as no interface has its IPv4 node address; set `nodeAddress` or `nodeNetwork`",
        )?;
        if let Some(name) = self.interfaces.values().find(|name| !observe::has_interface(facts, name)) {
            bail!("it cannot host the balancer, as it has no interface {name}; correct the endpoint's `interface`");
        }
        let virtual_address = |(address, router_id): (&Ipv4Addr, &u8)| {
            let named = self.interfaces.get(address).map(String::as_str);
            let interface = named.or_else(|| observe::interface_for(facts, *address)).unwrap_or(interface);
            json!({"address": address, "router_id": router_id, "interface": interface, "check": "haproxy"})
        };
        let values = json!({
            "own": own,
            "red_hat": facts.is_red_hat(),
            "interface": interface,
            "peers": self.hosts.union(&self.former_hosts).filter(|it| **it != own && it.is_ipv4()).collect::<Vec<_>>(),
            "former_peers": self.former_hosts.len(),
            "addresses": self.virtual_addresses.iter().map(virtual_address).collect::<Vec<_>>(),
        });
        let template = concat!(include_str!("keepalived.conf.j2"), include_str!("vrrp-instances.conf.j2"));
        let mut files = self.files.clone();
        files.insert(KEEPALIVED_CONFIG, render(template, &values)?);
        if facts.is_red_hat() {
            files.entry(HAPROXY_UNIT).or_default().push_str(include_str!("haproxy-selinux.conf"));
        }
        Ok(files)
    }
}

/// The allow-list, extended by the hosts, the back ends and their clusters' networks.
fn allowed(site: &Site<'_>, frontend: &Frontend, own: impl Iterator<Item = IpAddr>) -> Option<Vec<IpNet>> {
    let mut networks = frontend.allow.clone()?;
    networks.extend(own.map(IpNet::from));
    for pool in &frontend.backend_pools {
        let PoolDemand::Cluster(need) = site.demand(pool) else { continue };
        networks.extend(cluster_networks(need));
    }
    Some(IpNet::aggregate(&networks))
}

pub(super) fn render(template: &str, values: &serde_json::Value) -> anyhow::Result<String> {
    Ok(minijinja::Environment::new().render_str(template, Serde(values))?)
}

/// The files without the lines that only Orbiter needs, and that have no effect on traffic.
pub(super) fn without_bookkeeping(files: &BalancerFiles) -> BalancerFiles {
    let has_effect = |line: &&str| !line.starts_with("spec ") && !line.starts_with(STATS_SOCKET);
    files.iter().map(|(path, text)| (*path, text.split_inclusive('\n').filter(has_effect).collect())).collect()
}

pub(super) fn lists_without_stats(files: &BalancerFiles, endpoint: &Name) -> bool {
    let listener = format!("listen {endpoint}");
    let config = files.get(HAPROXY_CONFIG).filter(|config| !config.contains(STATS_SOCKET));
    config.is_some_and(|config| config.lines().any(|line| line == listener))
}

/// Asks for exactly these files, and for each service whose unit is among them. The flags say which services run.
pub(super) fn desired(
    host: &Host,
    files: &BalancerFiles,
    haproxy: bool,
    keepalived: bool,
    change: Option<Change>,
) -> DesiredHost {
    let packages = observe::packages(host.facts()).map(|name| (name.to_owned(), None)).into();
    let mut desired = DesiredHost { packages, ..DesiredHost::default() };
    if files.get(HAPROXY_CONFIG).is_some_and(|config| config.contains(STATS_SOCKET)) {
        desired.packages.insert(SOCAT.to_owned(), None);
    }
    for (path, text) in files {
        let check = match *path {
            HAPROXY_CONFIG => Some(include_str!("check-haproxy.sh")),
            KEEPALIVED_CONFIG => Some(KEEPALIVED_CHECK),
            _ => None,
        };
        let file = DesiredFile { check: check.map(str::to_owned), ..DesiredFile::new(Content::plain(text)) };
        desired.files.insert((*path).to_owned(), file);
    }
    let services = [
        (HAPROXY, HAPROXY_UNIT, HAPROXY_CONFIG, haproxy),
        (KEEPALIVED, KEEPALIVED_UNIT, KEEPALIVED_CONFIG, keepalived),
    ];
    for (name, unit, config, running) in services {
        if files.contains_key(unit) && files.contains_key(config) {
            // The list of members says what HAProxy runs with, so it must not be written before the reload is admitted.
            let has_members = name == HAPROXY && files.contains_key(BALANCER_MEMBERS);
            let reload_on = if has_members { vec![BALANCER_MEMBERS, config] } else { vec![config] };
            let service = DesiredService {
                enabled: running,
                running,
                reload_on: reload_on.into_iter().map(str::to_owned).collect(),
                graceful: true,
                change: change.clone(),
                ..DesiredService::default()
            };
            desired.services.insert(name.to_owned(), service);
        }
    }
    desired
}
