//! The input of the load balancer and the firewall: one provider's hosts, and their clusters' demands.

use ipnet::IpNet;
use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::{Host, OpenPort, PoolDemand, PoolNeed};
use orbiter_engine::names::Name;

pub struct Site<'a> {
    pub input: &'a ProviderInput<'a>,
    /// In the provider's order.
    pub hosts: Vec<&'a Host>,
}

impl Site<'_> {
    pub fn demand(&self, pool: &Name) -> &PoolDemand {
        self.input.demands.get(pool).unwrap_or(&PoolDemand::Free)
    }

    pub fn is_leaving(&self, host: &Host) -> bool {
        host.is_leaving(self.demand(&host.machine.pool.pool))
    }

    pub fn pool(&self, pool: &Name) -> impl Iterator<Item = &Host> {
        self.hosts.iter().copied().filter(move |host| host.machine.pool.pool == *pool)
    }
}

/// The networks from which a cluster needs all traffic to be let in.
pub fn cluster_networks(need: &PoolNeed) -> Vec<IpNet> {
    need.openings.iter().filter_map(|it| if let OpenPort::From(network) = it { Some(*network) } else { None }).collect()
}

/// Whether a pool's cluster is paused or unknown, so that it may need anything that is there.
pub fn has_frozen_pool(input: &ProviderInput<'_>) -> bool {
    input.demands.values().any(|demand| *demand == PoolDemand::Frozen)
}
