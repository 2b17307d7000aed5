//! Renders a host's nftables table. Only numbers and addresses go into it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use orbiter_engine::model::{OpenPort, PoolDemand};
use orbiter_engine::names::Name;

use super::policy::FirewallPolicy;
use super::spec::IpProtocol::{self, Tcp, Udp};
use crate::balancer::Addresses;
use crate::site::{Site, cluster_networks};

/// The rules that the machines of a pool have in common. Their order means nothing, and sorting keeps the text stable.
#[derive(Default)]
pub(super) struct PoolRules {
    /// What is let in.
    listed: BTreeSet<String>,
    /// The matches of the traffic that is dropped unless it is listed. An empty match stands for all traffic.
    filtered: BTreeSet<String>,
    /// The rule that lets the traffic of Services' addresses reach kube-proxy, or nothing. It is not in the input
    /// chain, so it opens none of the host's own ports.
    services: String,
}

impl PoolRules {
    pub fn new(policy: &FirewallPolicy, site: &Site<'_>, pool: &Name) -> Self {
        let mut all = Self::default();
        for rule in policy.rules.iter().filter(|rule| rule.pools.as_ref().is_none_or(|pools| pools.contains(pool))) {
            let ports = ports(rule.ports.protocol, rule.ports.first, rule.ports.last);
            all.listed.extend(accept(rule.from.as_deref(), &ports));
        }
        for protocol in [Tcp, Udp] {
            all.listed.extend(accept(Some(&policy.trusted), &ports(protocol, 1, u16::MAX)));
        }
        if let PoolDemand::Cluster(need) = site.demand(pool) {
            all.listed.extend(accept(Some(&cluster_networks(need)), ""));
            for opening in need.openings.iter().filter(|opening| !policy.limits(opening, pool)) {
                let OpenPort::Ports { first, last } = *opening else { continue };
                all.listed.extend(accept(None, &ports(Tcp, first, last)));
            }
        }
        let addresses = Addresses::of(site);
        let machines_of = |pool| site.pool(pool).filter_map(|host| addresses.get(host)).map(IpNet::from);
        for endpoint in &policy.endpoints {
            let hosts: Vec<_> = machines_of(&endpoint.hosted_on).chain([IpAddr::V4(endpoint.address).into()]).collect();
            if endpoint.hosted_on == *pool {
                all.listed.extend(accept(None, &format!("ip daddr {} tcp dport {} ", endpoint.address, endpoint.port)));
                // VRRP is named by number, as a minimal host has no /etc/protocols.
                all.listed.extend(accept(Some(&hosts), "meta l4proto 112 "));
            }
            if endpoint.backend_pools.contains(pool) {
                all.listed.extend(accept(Some(&hosts), &ports(Tcp, endpoint.backend_port, endpoint.backend_port)));
            }
        }
        if let Some(offered) = policy.service_addresses.get(pool) {
            let networks: Vec<_> = offered.iter().map(|address| IpNet::from(IpAddr::V4(*address))).collect();
            let set: Vec<_> = IpNet::aggregate(&networks).iter().map(IpNet::to_string).collect();
            all.services = format!("    ip daddr {{ {} }} accept\n", set.join(", "));
        }
        if !policy.is_partial {
            all.filtered.insert(String::new());
            return all;
        }
        for endpoint in policy.guarded().filter(|endpoint| endpoint.backend_pools.contains(pool)) {
            // Whoever may use the endpoint may also connect directly, as before the endpoint had `allow`.
            let backends = endpoint.backend_pools.iter().flat_map(&machines_of);
            let sources: Vec<_> = backends.chain(endpoint.allow.iter().flatten().copied()).collect();
            let backend = ports(Tcp, endpoint.backend_port, endpoint.backend_port);
            all.listed.extend(accept(Some(&sources), &backend));
            all.filtered.insert(backend);
        }
        all
    }

    pub fn table(&self, policy: &FirewallPolicy, ssh_ports: impl IntoIterator<Item = u16>) -> String {
        let ssh = ssh_ports.into_iter().flat_map(|port| accept(policy.ssh_from.as_deref(), &ports(Tcp, port, port)));
        let listed: BTreeSet<_> = ssh.chain(self.listed.iter().cloned()).collect();
        let filtered = self.filtered.iter().map(|ports| format!("    {ports}fib daddr type local jump only_listed\n"));
        include_str!("table.nft")
            .replace("POLICY", &policy.digest())
            .replace("INPUT\n", if policy.is_partial { "" } else { include_str!("input.nft") })
            .replace("FILTERED\n", &[self.services.clone()].into_iter().chain(filtered).collect::<String>())
            .replace("RULES\n", &listed.into_iter().collect::<String>())
    }
}

fn ports(protocol: IpProtocol, first: u16, last: u16) -> String {
    if first == last { format!("{protocol} dport {first} ") } else { format!("{protocol} dport {first}-{last} ") }
}

/// One rule for anyone, or one for each address family among the sources.
fn accept(sources: Option<&[IpNet]>, traffic: &str) -> Vec<String> {
    let Some(sources) = sources else { return vec![format!("    {traffic}accept\n")] };
    // nft refuses a set whose ranges overlap.
    let (v4, v6) = IpNet::aggregate(&sources.to_vec()).into_iter().partition::<Vec<_>, _>(|it| it.addr().is_ipv4());
    let rule = |(family, networks): (&str, Vec<IpNet>)| {
        let set = networks.iter().map(IpNet::to_string).collect::<Vec<_>>().join(", ");
        (!set.is_empty()).then(|| format!("    {family} saddr {{ {set} }} {traffic}accept\n"))
    };
    [("ip", v4), ("ip6", v6)].into_iter().filter_map(rule).collect()
}
