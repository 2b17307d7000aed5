//! First what machines need (a key, the base system, the switch), then the pool planner's changes, last the clean-up.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use orbiter_engine::kind::{ProviderInput, ProviderView};
use orbiter_engine::model::{Inventory, Machine, SshAccess, Wishes};
use orbiter_engine::names::{Name, NodePath, PoolRef};
use orbiter_engine::plan::{Action, Goal, Impact, Outlook, Plan, Reason, Target};
use orbiter_engine::words;

use super::lab::LabMachine;
use super::observe::LocalView;
use super::{ensure, lab};
use crate::pools::{self, Change, Driver, Instance};

#[derive(strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum Waiting {
    LabNotReady(Change),
    NetworkInUse { has: String },
    KeyLost,
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LabNotReady(Change::Start) => f.write_str("to be started once the lab is set up"),
            Self::LabNotReady(_) => f.write_str("to be created once the lab is set up"),
            Self::NetworkInUse { has } => {
                write!(f, "the machines have addresses in {has}; set `network` to that, or destroy the provider first")
            }
            Self::KeyLost => f.write_str("the state has no SSH key for the machines; restore it, or destroy them"),
        }
    }
}

impl Reason for Waiting {
    fn outlook(&self) -> Outlook {
        if matches!(self, Self::LabNotReady(_)) { Outlook::AfterOthers } else { Outlook::Blocked }
    }
}

impl ProviderView for LocalView {
    fn inventory(&self) -> Inventory {
        let machines = self.machines.iter().filter_map(|found| self.machine(found)).collect();
        let endpoints = self.spec.offer.endpoints.clone();
        Inventory { machines, endpoints, has_namesake: self.has_namesake, ..Inventory::default() }
    }

    fn wishes(&self, input: &ProviderInput<'_>) -> BTreeMap<NodePath, BTreeMap<Name, Wishes>> {
        self.spec.traffic.wishes(input)
    }

    fn plan(&self, input: &ProviderInput<'_>) -> Plan {
        let (node, mut plan) = (&self.spec.node, Plan::default());
        let mut decision = pools::decide(&self.spec.name, &self.spec.pools, &self.machines, input);
        let place = self.network.map(|network| format!(" in {network}")).unwrap_or_default();
        plan.summary(node, format!("{}{place}", words::count(self.machines.len(), "machine")));

        let boots = |(_, change): &(_, Change)| !matches!(change, Change::Delete { .. });
        if input.goal == Goal::Absent {
            self.remove_lab(&mut plan);
        } else if let Some(obstacle) = self.obstacle() {
            plan.wait(node, Target::whole(), &obstacle);
            decision.changes.retain(|change| !boots(change));
        } else if decision.changes.iter().any(boots) {
            let creates = decision.changes.iter().any(|(_, change)| matches!(change, Change::Create { .. }));
            self.set_up_lab(&mut plan, input, creates);
            if !plan.steps.is_empty() {
                for (machine, change) in decision.changes.extract_if(.., |change| boots(change)) {
                    plan.wait(node, &machine, &Waiting::LabNotReady(change));
                }
            }
        }
        let driver: Arc<dyn Driver> = Arc::new(ensure::LabDriver { lab: self.lab.clone(), key: self.key.clone() });
        pools::add_steps(&mut plan, node, &driver, decision);
        plan.extend(self.spec.traffic.plan(input));
        plan
    }
}

impl LocalView {
    fn machine(&self, found: &Instance<LabMachine>) -> Option<Arc<Machine>> {
        Some(Arc::new(Machine {
            name: found.name.clone(),
            pool: PoolRef { provider: self.spec.name.clone(), pool: found.pool.clone() },
            ssh: SshAccess {
                address: found.detail.address.to_string(),
                port: Some(22),
                user: Some("root".to_owned()),
                keys: self.key.iter().cloned().collect(),
                host_key: Some(found.detail.host_key.clone()),
                ..SshAccess::default()
            },
            node_address: Some(found.detail.address.into()),
            node_network: None,
            wishes: self.spec.pools.get(&found.pool)?.wishes.clone(),
            flags: self.spec.flags,
            requests: self.requests.get(&found.name)?.clone(),
            power: found.power,
            disposable: true,
        }))
    }

    fn is_on_another_network(&self) -> bool {
        self.spec.network.is_some_and(|wanted| self.network != Some(wanted))
    }

    fn obstacle(&self) -> Option<Waiting> {
        match self.network.filter(|_| !self.machines.is_empty()) {
            Some(has) if self.is_on_another_network() => Some(Waiting::NetworkInUse { has: has.to_string() }),
            Some(_) if self.key.is_none() => Some(Waiting::KeyLost),
            _ => None,
        }
    }

    /// Adds no step if machines can boot.
    fn set_up_lab(&self, plan: &mut Plan, input: &ProviderInput<'_>, creates: bool) {
        let node = &self.spec.node;
        if self.key.is_none() {
            let own = node.clone();
            let action = Action::safe("generate the machines' SSH key");
            plan.step(node, Target::whole(), [action], async move |context| ensure::store_key(own, &context).await);
        }
        if !self.is_up || self.is_on_another_network() {
            let (lab, orb, network) = (self.lab.clone(), input.env.owner.name.clone(), self.spec.network);
            plan.step(node, Target::whole(), [Action::safe("start the machines' network")], async move |_| {
                lab.reserve(&orb, network).await?;
                lab.start_switch().await
            });
        }
        if creates && !self.has_base {
            plan.step(node, Target::whole(), [Action::safe("build the machines' base system")], async |context| {
                lab::build_base(|text| context.progress(text)).await
            });
        }
    }

    fn remove_lab(&self, plan: &mut Plan) {
        if self.machines.is_empty() && (self.exists || self.key.is_some()) {
            let (lab, node) = (self.lab.clone(), self.spec.node.clone());
            let action = Action::new(Impact::Destructive, "remove the machines' network");
            plan.step(&self.spec.node, Target::whole(), [action], async move |context| {
                ensure::remove_lab(&lab, node, &context).await
            });
        }
    }
}
