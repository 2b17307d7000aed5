//! The hosts stage does all the work on a listed machine, so little but the balancer and the firewall is planned here.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use orbiter_engine::kind::{ProviderInput, ProviderView};
use orbiter_engine::model::{Demand, Host, Inventory, Wishes};
use orbiter_engine::names::{Name, NodePath};
use orbiter_engine::plan::{Goal, Outlook, Plan, Reason};
use orbiter_engine::words;

use super::Listing;

impl ProviderView for Listing {
    fn inventory(&self) -> Inventory {
        Inventory { machines: self.machines.clone(), endpoints: self.offer.endpoints.clone(), ..Inventory::default() }
    }

    fn wishes(&self, input: &ProviderInput<'_>) -> BTreeMap<NodePath, BTreeMap<Name, Wishes>> {
        self.traffic.wishes(input)
    }

    fn plan(&self, input: &ProviderInput<'_>) -> Plan {
        let mut plan = self.traffic.plan(input);
        plan.summary(&self.node, words::count(self.machines.len(), "machine"));
        for host in self.machines.iter().filter_map(|machine| input.fleet.hosts.get(&machine.name)) {
            if let Some(reason) = Irreplaceable::of(host, input) {
                plan.wait(&self.node, host.name(), &reason);
            }
        }
        plan
    }
}

/// A `replaceAfter` has come for a machine that no cluster can swap for a spare. A new installation bears a new mark.
struct Irreplaceable(Timestamp);

impl Irreplaceable {
    fn of(host: &Host, input: &ProviderInput<'_>) -> Option<Self> {
        let is_free = input.demands.get(&host.machine.pool.pool).is_none_or(|demand| *demand == Demand::Free);
        let facts = host.facts().filter(|facts| is_free && facts.mark.is_some() && host.goal == Goal::Present)?;
        host.machine.requests.replace_after.due(facts.marked_at, input.env.now).map(Self)
    }
}

impl fmt::Display for Irreplaceable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = "has come, but nothing can take the place of a listed machine that is in no cluster";
        write!(f, "`replaceAfter: {}` {cause}; reinstall it, or remove the key", self.0)
    }
}

impl AsRef<str> for Irreplaceable {
    fn as_ref(&self) -> &str {
        "irreplaceable"
    }
}

impl Reason for Irreplaceable {
    fn outlook(&self) -> Outlook {
        Outlook::Blocked
    }
}
