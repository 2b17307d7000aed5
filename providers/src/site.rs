//! One provider's hosts and their clusters' demands, as the load balancer and the firewall see a round.

use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::{Demand, Host};
use orbiter_engine::names::Name;
use orbiter_engine::plan::Goal;

pub struct Site<'a> {
    pub input: &'a ProviderInput<'a>,
    /// In the provider's order.
    pub hosts: Vec<&'a Host>,
}

impl Site<'_> {
    pub fn demand(&self, pool: &Name) -> &Demand {
        self.input.demands.get(pool).unwrap_or(&Demand::Free)
    }

    /// Whether all that is left to do is to delete the machine, or to take our files off it.
    pub fn is_leaving(&self, host: &Host) -> bool {
        let demand = self.demand(&host.machine.pool.pool);
        let is_unwanted = host.goal == Goal::Absent || (host.machine.disposable && *demand != Demand::Free);
        is_unwanted && demand.lets_go(host.name())
    }

    pub fn pool(&self, pool: &Name) -> impl Iterator<Item = &Host> {
        self.hosts.iter().copied().filter(move |host| host.machine.pool.pool == *pool)
    }
}
