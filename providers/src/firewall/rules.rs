//! The text of a host's table. Only numbers and addresses go into it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use orbiter_engine::model::{Demand, Opening};
use orbiter_engine::names::Name;

use super::Firewall;
use crate::balancer::{Addresses, Balancer};
use crate::site::Site;

/// The rules that the machines of a pool have in common.
pub(super) struct PoolRules(Vec<String>);

impl PoolRules {
    pub fn new(firewall: &Firewall, balancer: Option<&Balancer>, site: &Site<'_>, pool: &Name) -> Self {
        let mut rules = Vec::new();
        for rule in firewall.rules.iter().filter(|rule| rule.pools.as_ref().is_none_or(|pools| pools.contains(pool))) {
            rules.extend(accept(
                rule.from.as_deref(),
                &ports(rule.ports.protocol.name(), rule.ports.first, rule.ports.last),
            ));
        }
        if let Demand::Cluster(need) = site.demand(pool) {
            let mut trusted = Vec::new();
            for opening in &need.openings {
                match *opening {
                    Opening::From(network) => trusted.push(network),
                    Opening::Ports { first, last } => {
                        rules.extend(["tcp", "udp"].iter().flat_map(|it| accept(None, &ports(it, first, last))));
                    }
                }
            }
            rules.extend(accept(Some(&trusted), ""));
        }
        let addresses = Addresses::of(site);
        for frontend in balancer.iter().filter(|it| !it.destroy).flat_map(|balancer| balancer.frontends.values()) {
            let hosts = site.pool(&frontend.hosted_on).filter_map(|host| addresses.get(host));
            let hosts: Vec<_> = hosts.chain([IpAddr::V4(frontend.address.value)]).map(IpNet::from).collect();
            if frontend.hosted_on == *pool {
                rules.extend(accept(None, &format!("ip daddr {} tcp dport {} ", frontend.address, frontend.port)));
                // VRRP, by number: a minimal host has no /etc/protocols.
                rules.extend(accept(Some(&hosts), "meta l4proto 112 "));
            }
            if frontend.backend_pools.contains(pool) {
                rules.extend(accept(Some(&hosts), &ports("tcp", frontend.backend_port, frontend.backend_port)));
            }
        }
        Self(rules)
    }

    pub fn table(&self, firewall: &Firewall, ssh_ports: impl IntoIterator<Item = u16>) -> String {
        let ssh =
            ssh_ports.into_iter().flat_map(|port| accept(firewall.ssh_from.as_deref(), &ports("tcp", port, port)));
        // Every rule accepts, so their order means nothing, and sorting keeps the text stable.
        let rules: BTreeSet<_> = ssh.chain(self.0.iter().cloned()).collect();
        include_str!("table.nft").replace("RULES\n", &rules.into_iter().collect::<String>())
    }
}

fn ports(protocol: &str, first: u16, last: u16) -> String {
    if first == last { format!("{protocol} dport {first} ") } else { format!("{protocol} dport {first}-{last} ") }
}

/// One rule for anyone, or one for each address family among the sources.
fn accept(sources: Option<&[IpNet]>, traffic: &str) -> Vec<String> {
    let Some(sources) = sources else { return vec![format!("    {traffic}accept\n")] };
    // nft refuses a set whose ranges overlap.
    let (v4, v6): (Vec<_>, Vec<_>) =
        IpNet::aggregate(&sources.to_vec()).into_iter().partition(|it| it.addr().is_ipv4());
    let rule = |(family, networks): (&str, Vec<IpNet>)| {
        let set = networks.iter().map(IpNet::to_string).collect::<Vec<_>>().join(", ");
        (!set.is_empty()).then(|| format!("    {family} saddr {{ {set} }} {traffic}accept\n"))
    };
    [("ip", v4), ("ip6", v6)].into_iter().filter_map(rule).collect()
}
