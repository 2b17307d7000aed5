//! The files that each node of the hosting pool is to have, and whether each address is held.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Context;
use orbiter_engine::code::Code;
use orbiter_engine::model::{
    DesiredFile, DesiredHost, DesiredService, Facts, FactsRequest, Host, PoolDemand, ServiceAddress, ServiceHealthCheck,
};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Plan, Target};
use orbiter_engine::secret::Content;
use serde_json::json;

use super::spec::{ServiceAddresses, router_id};
use super::{CONFIG, KEY, RULES, SERVICE, UNIT};
use crate::balancer::config::{KEEPALIVED_CHECK, is_withdrawn, render};
use crate::balancer::health::HealthWait;
use crate::balancer::observe::{self, BalancerFiles, content};
use crate::site::Site;

const PACKAGES: [&str; 2] = ["keepalived", "nftables"];
const FILES: [&str; 3] = [CONFIG, RULES, UNIT];
/// kube-proxy's rules work on while it restarts, so a node keeps its addresses for this many failed checks.
const NODE_FAILURES: u8 = 30;
const POD_FAILURES: u8 = 2;

pub fn facts_request() -> FactsRequest {
    FactsRequest {
        packages: PACKAGES.map(str::to_owned).into(),
        files: FILES.map(str::to_owned).into(),
        services: [SERVICE.to_owned()].into(),
        ..FactsRequest::default()
    }
}

/// The machines to which the holder of an address sends its adverts.
struct Peers {
    all: BTreeMap<Name, IpAddr>,
    /// How many of them have left the pool and may still run keepalived, as one does whose line was deleted.
    former: usize,
}

impl ServiceAddresses {
    /// By machine. `None` while the cluster's Services are unknown, so that the hosts keep what they have.
    pub fn decide(&self, balancer: &TreePath, site: &Site<'_>, plan: &mut Plan) -> Option<BTreeMap<Name, DesiredHost>> {
        let services = match site.demand(&self.hosted_on) {
            PoolDemand::Cluster(need) => need.services.as_ref()?,
            PoolDemand::Frozen => return None,
            PoolDemand::Free => {
                let notice = format!("no cluster uses the pool {}, so no Service gets an address", self.hosted_on);
                plan.notice(balancer, Target::part(KEY), notice);
                return Some(BTreeMap::new());
            }
        };
        let staying: Vec<_> = site.pool(&self.hosted_on).filter(|host| !site.is_leaving(host)).collect();
        let can_fail_over = staying.iter().any(|host| !is_withdrawn(site, host));
        let hosts: Vec<_> = staying.into_iter().filter(|host| !can_fail_over || !is_withdrawn(site, host)).collect();
        let (peers, mut by_host, mut are_all_current) = (self.peers(site), BTreeMap::new(), true);
        for host in &hosts {
            let Some(facts) = host.facts() else { continue };
            let has = observe::files_among(facts, &FILES);
            let wants = files_of(host, facts, services, &peers)
                .inspect_err(|error| plan.error(balancer, host.name(), Code::BalancerInvalid, error));
            are_all_current &= wants.as_ref().is_ok_and(|wants| *wants == has);
            by_host.insert(host.name().clone(), desired(&wants.unwrap_or(has)));
        }
        // A host that does not answer may be the holder.
        if are_all_current && hosts.iter().all(|host| host.facts().is_some()) {
            services.iter().for_each(|service| check_holder(service, &hosts, balancer, plan));
        }
        Some(by_host)
    }

    /// A machine is a peer before it is a node, so the holders know it by the time it could take an address.
    fn peers(&self, site: &Site<'_>) -> Peers {
        let may_run = |host: &Host| host.facts().is_none_or(|facts| content(facts, CONFIG).is_some());
        let of_pool = || site.pool(&self.hosted_on);
        let recorded: BTreeMap<_, _> = of_pool().filter_map(Host::facts).flat_map(recorded_peers).collect();
        let located = |host: &Host| {
            Some((host.name().clone(), host.node_address().or_else(|| recorded.get(host.name()).copied())?))
        };
        let mut all: BTreeMap<_, _> =
            of_pool().filter(|host| !site.is_leaving(host) || may_run(host)).filter_map(located).collect();
        let is_former = |(name, address): &(Name, IpAddr)| {
            let mut same = site.hosts.iter().filter(|it| it.name() == name || it.node_address() == Some(*address));
            !all.contains_key(name) && !all.values().any(|it| it == address) && same.all(|it| may_run(it))
        };
        // A provider that makes its machines lists each one for as long as it exists.
        let are_listed = of_pool().all(|host| !host.machine.disposable);
        let former: Vec<_> = recorded.into_iter().filter(|peer| are_listed && is_former(peer)).collect();
        let count = former.len();
        all.extend(former);
        Peers { all, former: count }
    }
}

fn recorded_peers(facts: &Facts) -> impl Iterator<Item = (Name, IpAddr)> {
    content(facts, CONFIG).unwrap_or_default().lines().filter_map(|line| {
        let (name, address) = line.strip_prefix("# peer ")?.split_once(' ')?;
        Some((name.parse().ok()?, address.parse().ok()?))
    })
}

/// Only numbers and addresses of a Service go into the files.
fn files_of(host: &Host, facts: &Facts, services: &[ServiceAddress], peers: &Peers) -> anyhow::Result<BalancerFiles> {
    if services.is_empty() {
        return Ok(BalancerFiles::new());
    }
    let (own, interface) = observe::node_interface(host, facts).context(
        "it cannot hold Services' addresses, as no interface has its IPv4 node address; set `nodeAddress` or `nodeNetwork`",
    )?;
    let mut checks = BTreeMap::new();
    let mut listed = Vec::new();
    for ServiceAddress { address, ports, health_check, .. } in services {
        let (port, server, fall) = match *health_check {
            ServiceHealthCheck::Node(port) => (port, "127.0.0.1".to_owned(), NODE_FAILURES),
            ServiceHealthCheck::LocalPods(port) => (port, own.to_string(), POD_FAILURES),
        };
        let check = format!("port_{port}");
        checks.insert(check.clone(), json!({"url": format!("http://{server}:{port}/healthz"), "fall": fall}));
        listed.push(json!({
            "address": address,
            "router_id": router_id(*address),
            "interface": observe::interface_for(facts, *address).unwrap_or(interface),
            "check": check,
            "ports": ports,
        }));
    }
    let values = json!({
        "own": own,
        "interface": interface,
        "members": peers.all,
        "peers": peers.all.values().filter(|it| **it != own && it.is_ipv4()).collect::<Vec<_>>(),
        "former_peers": peers.former,
        "checks": checks,
        "addresses": listed,
    });
    let template = concat!(include_str!("keepalived.conf.j2"), include_str!("../vrrp-instances.conf.j2"));
    Ok(BalancerFiles::from([
        (CONFIG, render(template, &values)?),
        (RULES, render(include_str!("rules.nft.j2"), &values)?),
        (UNIT, include_str!("addresses.service").to_owned()),
    ]))
}

/// Without files, the service is stopped. The packages stay installed, so that a first Service need not wait for them.
fn desired(files: &BalancerFiles) -> DesiredHost {
    let packages = PACKAGES.map(|name| (name.to_owned(), None)).into();
    let mut desired = DesiredHost { packages, ..DesiredHost::default() };
    for (path, text) in files {
        let check = (*path == CONFIG).then(|| KEEPALIVED_CHECK.to_owned());
        desired.files.insert((*path).to_owned(), DesiredFile { check, ..DesiredFile::new(Content::plain(text)) });
    }
    if files.len() == FILES.len() {
        let reload_on = [CONFIG, RULES].map(str::to_owned).into();
        desired.services.insert(SERVICE.to_owned(), DesiredService { reload_on, graceful: true, ..Default::default() });
    }
    desired
}

fn check_holder(service: &ServiceAddress, hosts: &[&Host], balancer: &TreePath, plan: &mut Plan) {
    let address = service.address;
    let holds = |host: &&&Host| host.facts().is_some_and(|facts| observe::holds(facts, address));
    let holders: Vec<_> = hosts.iter().filter(holds).map(|host| host.name().clone()).collect();
    let reason = match holders.len() {
        0 if service.is_servable => {
            let hosts = hosts.iter().map(|host| host.name().clone()).collect();
            HealthWait::NoHolder { address, was_up: false, hosts, unit: SERVICE }
        }
        0 | 1 => return,
        _ => HealthWait::SeveralHolders { address, hosts: holders },
    };
    plan.wait(balancer, Target::part(KEY), &reason);
}
