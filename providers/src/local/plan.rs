//! Plans a lab: first the SSH key, the switch and the base system, then the machines, and last the clean-up.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::kind::{ObservedProvider, ProviderInput};
use orbiter_engine::model::{DesiredHost, Machine, MachineInventory, SshAccess};
use orbiter_engine::names::{Name, PoolRef, TreePath};
use orbiter_engine::plan::{Action, Goal, Impact, Plan, Target, WaitKind, WaitReason};
use orbiter_engine::words;

use super::lab::LabMachine;
use super::observe::ObservedLab;
use super::{ensure, lab};
use crate::pools::{self, Instance, PoolChange, PoolDriver};

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum LocalWait {
    #[error("to be {} once the lab is set up", if matches!(.0, PoolChange::Start) { "started" } else { "created" })]
    LabNotReady(PoolChange),
    #[error("the machines have addresses in {has}; set `network` to that, or destroy the provider first")]
    NetworkInUse { has: String },
    #[error("the state has no SSH key for the machines; restore it, or destroy them")]
    KeyLost,
}

impl WaitReason for LocalWait {
    fn wait_kind(&self) -> WaitKind {
        if matches!(self, Self::LabNotReady(_)) { WaitKind::AfterOthers } else { WaitKind::Blocked }
    }
}

impl ObservedProvider for ObservedLab {
    fn inventory(&self) -> MachineInventory {
        let machines = self.machines.iter().filter_map(|found| self.machine(found)).collect();
        let endpoints = self.spec.offer.endpoints.clone();
        let orphans = self.machines.iter().filter(|found| !self.spec.pools.contains_key(&found.pool));
        MachineInventory {
            machines,
            orphans: orphans.map(|found| found.detail.address.into()).collect(),
            endpoints,
            has_other_orb_of_same_name: self.has_other_orb_of_same_name,
            ..MachineInventory::default()
        }
    }

    fn desired(&self, input: &ProviderInput<'_>) -> BTreeMap<TreePath, BTreeMap<Name, DesiredHost>> {
        self.spec.traffic.desired(input)
    }

    fn plan(&self, input: &ProviderInput<'_>) -> Plan {
        let (path, mut plan) = (&self.spec.path, Plan::default());
        let mut decision = pools::decide(&self.spec.name, &self.spec.pools, &self.machines, input);
        let place = self.network.map(|network| format!(" in {network}")).unwrap_or_default();
        plan.summary(path, format!("{}{place}", words::count(self.machines.len(), "machine")));

        let boots = |(_, change): &(_, PoolChange)| !matches!(change, PoolChange::Delete { .. });
        if input.goal == Goal::Absent {
            self.remove_lab(&mut plan);
        } else if let Some(blocker) = self.blocker() {
            plan.wait(path, Target::whole(), &blocker);
            decision.changes.retain(|change| !boots(change));
        } else if decision.changes.iter().any(boots) {
            let creates = decision.changes.iter().any(|(_, change)| matches!(change, PoolChange::Create { .. }));
            self.set_up_lab(&mut plan, input, creates);
            if !plan.steps.is_empty() {
                for (machine, change) in decision.changes.extract_if(.., |change| boots(change)) {
                    plan.wait(path, &machine, &LocalWait::LabNotReady(change));
                }
            }
        }
        let driver: Arc<dyn PoolDriver> =
            Arc::new(ensure::LabDriver { lab: self.lab.clone(), image: self.spec.image, key: self.key.clone() });
        pools::add_steps(&mut plan, path, &driver, decision);
        plan.extend(self.spec.traffic.plan(input));
        plan
    }
}

impl ObservedLab {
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
            desired: self.spec.pools.get(&found.pool)?.desired.clone(),
            flags: self.spec.flags,
            requests: self.requests.get(&found.name)?.clone(),
            power: found.power,
            disposable: true,
            instance: None,
        }))
    }

    fn is_on_another_network(&self) -> bool {
        self.spec.network.is_some_and(|wanted| self.network != Some(wanted))
    }

    fn blocker(&self) -> Option<LocalWait> {
        match self.network {
            _ if self.machines.is_empty() => None,
            Some(has) if self.is_on_another_network() => Some(LocalWait::NetworkInUse { has: has.to_string() }),
            Some(_) if self.key.is_none() => Some(LocalWait::KeyLost),
            _ => None,
        }
    }

    /// Adds no step if machines can boot.
    fn set_up_lab(&self, plan: &mut Plan, input: &ProviderInput<'_>, creates: bool) {
        let path = &self.spec.path;
        if self.key.is_none() {
            let own = path.clone();
            let action = Action::safe("generate the machines' SSH key");
            plan.step(path, Target::whole(), [action], async move |context| ensure::store_key(own, &context).await);
        }
        if !self.is_up || self.is_on_another_network() {
            let (lab, orb, network) = (self.lab.clone(), input.env.owner.name.clone(), self.spec.network);
            plan.step(path, Target::whole(), [Action::safe("start the machines' network")], async move |_| {
                lab.reserve(&orb, network).await?;
                lab.start_switch().await
            });
        }
        if creates && !self.has_base {
            let (image, egress) = (self.spec.image, self.spec.egress.get());
            plan.step(path, Target::whole(), [Action::safe("build the machines' base system")], async move |context| {
                lab::build_base(image, &egress, |text| context.progress(text)).await
            });
        }
    }

    fn remove_lab(&self, plan: &mut Plan) {
        if self.machines.is_empty() && (self.exists || self.key.is_some()) {
            let (lab, path) = (self.lab.clone(), self.spec.path.clone());
            let action = Action::new(Impact::Destructive, "remove the machines' network");
            plan.step(&self.spec.path, Target::whole(), [action], async move |context| {
                ensure::remove_lab(&lab, path, &context).await
            });
        }
    }
}
