//! The text of a host's files. It has no order but that of names and addresses, so equal input gives equal bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Context;
use ipnet::IpNet;
use minijinja::value::Serde;
use orbiter_engine::model::{BALANCER_MEMBERS, Demand, Facts, FileWish, Host, Opening, ServiceWish, Wishes};
use orbiter_engine::names::Name;
use orbiter_engine::secret::Content;
use serde_json::json;

use super::observe::{self, Addresses, Files, PACKAGES};
use super::{Frontend, HAPROXY, HAPROXY_CONFIG, HAPROXY_UNIT, KEEPALIVED, KEEPALIVED_CONFIG, KEEPALIVED_UNIT};
use crate::site::Site;

/// What the machines of one hosting pool have in common.
pub(super) struct PoolConfig {
    hosts: BTreeSet<IpAddr>,
    /// With each one's router id.
    pub virtual_addresses: BTreeMap<Ipv4Addr, u8>,
    /// Of the addresses whose endpoint names one.
    interfaces: BTreeMap<Ipv4Addr, String>,
    files: Files,
}

/// Whether its cluster, or the tree, wants no traffic on it.
pub(super) fn is_withdrawn(site: &Site<'_>, host: &Host) -> bool {
    match site.demand(&host.machine.pool.pool) {
        Demand::Cluster(need) => need.withdrawn.contains(host.name()) || need.released.contains(host.name()),
        _ => host.machine.flags.destroy,
    }
}

impl PoolConfig {
    pub fn new(site: &Site<'_>, pool: &Name, frontends: &[(&Name, &Frontend)]) -> anyhow::Result<Self> {
        let addresses = Addresses::of(site);
        let located = |host: &Host| Some((host.name().clone(), addresses.get(host)?));
        let hosts: BTreeMap<_, _> = site.pool(pool).filter_map(located).collect();
        let mut members: BTreeSet<_> = hosts.iter().map(|(name, ip)| format!("host {name} {ip}\n")).collect();
        let mut listeners = Vec::new();
        for (name, frontend) in frontends {
            let candidates = frontend.backend_pools.iter().flat_map(|pool| site.pool(pool));
            let backends: BTreeMap<_, _> =
                candidates.filter(|it| !is_withdrawn(site, it)).filter_map(located).collect();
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
        let virtual_addresses = frontends.iter().map(|(_, it)| (it.address.value, it.router_id)).collect();
        let interfaces =
            frontends.iter().filter_map(|(_, it)| Some((it.address.value, it.interface.clone()?))).collect();
        Ok(Self { hosts: hosts.into_values().collect(), virtual_addresses, interfaces, files: files.into() })
    }

    pub fn files_of(&self, host: &Host, facts: &Facts) -> anyhow::Result<Files> {
        let own = host.node_address().filter(IpAddr::is_ipv4);
        let found = own.zip(observe::interface(facts, |address| Some(address.addr()) == own));
        let (own, interface) = found.context(
            "it cannot host the balancer, as no interface has its IPv4 node address; set `nodeAddress` or `nodeNetwork`",
        )?;
        if let Some(name) = self.interfaces.values().find(|name| !observe::has_interface(facts, name)) {
            anyhow::bail!(
                "it cannot host the balancer, as it has no interface {name}; correct the endpoint's `interface`"
            );
        }
        let virtual_address = |(address, router_id): (&Ipv4Addr, &u8)| {
            let is_its_network = |net: IpNet| net.prefix_len() < 32 && net.contains(&IpAddr::V4(*address));
            let named = self.interfaces.get(address).map(String::as_str);
            let interface = named.or_else(|| observe::interface(facts, is_its_network)).unwrap_or(interface);
            json!({"address": address, "router_id": router_id, "interface": interface})
        };
        let values = json!({
            "own": own,
            "interface": interface,
            "peers": self.hosts.iter().filter(|peer| **peer != own && peer.is_ipv4()).collect::<Vec<_>>(),
            "addresses": self.virtual_addresses.iter().map(virtual_address).collect::<Vec<_>>(),
        });
        let mut files = self.files.clone();
        files.insert(KEEPALIVED_CONFIG, render(include_str!("keepalived.conf.j2"), &values)?);
        Ok(files)
    }
}

/// The allow-list, with those whom it must never shut out.
fn allowed(site: &Site<'_>, frontend: &Frontend, own: impl Iterator<Item = IpAddr>) -> Option<Vec<IpNet>> {
    let mut networks = frontend.allow.clone()?;
    networks.extend(own.map(IpNet::from));
    for pool in &frontend.backend_pools {
        let Demand::Cluster(need) = site.demand(pool) else { continue };
        networks.extend(need.openings.iter().filter_map(|opening| match opening {
            Opening::From(network) => Some(*network),
            Opening::Ports { .. } => None,
        }));
    }
    Some(IpNet::aggregate(&networks))
}

fn render(template: &str, values: &serde_json::Value) -> anyhow::Result<String> {
    Ok(minijinja::Environment::new().render_str(template, Serde(values))?)
}

/// Wishes for exactly these files, and for each service whose unit is among them.
pub(super) fn wishes(files: &Files, runs_haproxy: bool, runs_keepalived: bool) -> Wishes {
    let mut wishes = Wishes { packages: PACKAGES.map(|name| (name.to_owned(), None)).into(), ..Wishes::default() };
    for (path, text) in files {
        let check = match *path {
            HAPROXY_CONFIG => Some(include_str!("check-haproxy.sh")),
            KEEPALIVED_CONFIG => Some(r#"keepalived --config-test --use-file="$1""#),
            _ => None,
        };
        let file = FileWish { check: check.map(str::to_owned), ..FileWish::new(Content::plain(text)) };
        wishes.files.insert((*path).to_owned(), file);
    }
    let services = [
        (HAPROXY, HAPROXY_UNIT, HAPROXY_CONFIG, runs_haproxy),
        (KEEPALIVED, KEEPALIVED_UNIT, KEEPALIVED_CONFIG, runs_keepalived),
    ];
    for (name, unit, config, running) in services {
        if files.contains_key(unit) && files.contains_key(config) {
            let reload_on = [config.to_owned()].into();
            let service =
                ServiceWish { enabled: running, running, reload_on, graceful: true, ..ServiceWish::default() };
            wishes.services.insert(name.to_owned(), service);
        }
    }
    wishes
}
