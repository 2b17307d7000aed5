//! Plans a cloud provider: first the SSH key, then the network, then machines, rules and load balancers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use orbiter_engine::kind::{ObservedProvider, ProviderInput};
use orbiter_engine::model::{DesiredHost, MachineInventory, PoolDemand, Power};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Action, Goal, Impact, Loss, Plan, Target, WaitKind, WaitReason};
use orbiter_engine::words;

use super::ensure::CloudPoolDriver;
use super::ingress::Ingress;
use super::journal::{self, Journal};
use super::observed::ObservedCloud;
use super::resources::{ResourceChange, ResourceWait};
use super::{CloudNeeds, Layout, ResourceKey, Server, ServerState, Tier};
use crate::balancer;
use crate::pools::{self, Instance, PoolChange, PoolDriver, PoolsDecision};
use crate::site::has_frozen_pool;

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum CloudWait {
    /// A wait of one resource or machine for the cloud.
    #[error("{0}")]
    #[strum(serialize = "cloud-resource")]
    Resource(ResourceWait),
    #[error("to be created once its network and its SSH key are there")]
    NoNetwork,
    #[error("boots, and has not published its host key yet")]
    NoHostKey,
    #[error("has published no host key; check its console and its image, then delete it")]
    HostKeyOverdue,
    #[error("waits until the cloud lists all machines that were asked for")]
    OthersNotListed,
    #[error("the state has no SSH key for the machines; restore it, or destroy them")]
    KeyLost,
    #[error("is a second machine with the tags of {machine}, in {zone}; delete it, or remove its tags")]
    DuplicateInstance { machine: Name, zone: String },
    #[error("is listed again, as the trial of a machine template has ended")]
    TrialEnded,
}

impl WaitReason for CloudWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            Self::Resource(ResourceWait::Lacks(_) | ResourceWait::StillUsed(_) | ResourceWait::Kept)
            | Self::NoNetwork
            | Self::OthersNotListed => WaitKind::AfterOthers,
            Self::Resource(_) | Self::NoHostKey | Self::TrialEnded => WaitKind::Soon,
            Self::KeyLost | Self::HostKeyOverdue | Self::DuplicateInstance { .. } => WaitKind::Blocked,
        }
    }
}

pub fn address_loss(name: &str, id: String) -> Loss {
    Loss { name: format!("address {name}"), id }
}

impl ObservedProvider for ObservedCloud {
    fn inventory(&self) -> MachineInventory {
        let found = &self.listing.resources;
        let orphans = self.live().filter(|server| !self.cloud().pools.contains_key(&server.tags.pool));
        MachineInventory {
            orphans: orphans.filter_map(|server| server.private_address.map(Into::into)).collect(),
            machines: self.live().filter_map(|server| self.machine(server)).collect(),
            endpoints: self.endpoints(),
            has_other_orb_of_same_name: self.has_other_orb_of_same_name,
            routed: found.keys().filter_map(|key| Some(self.served_by(key)?.tags.name.clone())).collect(),
        }
    }

    fn desired(&self, input: &ProviderInput<'_>) -> BTreeMap<TreePath, BTreeMap<Name, DesiredHost>> {
        let mut desired = self.desired_on_nodes(input);
        desired.extend(self.cloud().host_firewall.iter().flat_map(|firewall| firewall.desired(input)));
        desired
    }

    fn plan(&self, input: &ProviderInput<'_>) -> Plan {
        let (cloud, mut plan) = (self.cloud(), Plan::default());
        let path = &cloud.path;
        plan.summary(path, format!("{} in {}", words::count(self.live().count(), "machine"), cloud.region.name));
        let mut decision = self.decide(input);

        let mut layout = Layout::new(&self.listing.resources);
        let (mut ingress, mut listeners) = (None, Vec::new());
        if input.goal == Goal::Present {
            ingress = Ingress::in_force(cloud, self.accepted.as_ref(), &self.listing.resources, input, &mut plan);
            self.plan_templates(input, &mut decision, &mut plan);
        }
        if let Some(ingress) = &ingress {
            let needs = self.needs(ingress, &decision, input);
            cloud.driver.lay_out(&self.executor.scope, &needs, &mut layout);
            listeners = needs.listeners;
            self.plan_keys(&mut plan);
            for (name, endpoint) in self.endpoints() {
                let address = format!("{}:{}", endpoint.address, endpoint.port);
                plan.notice(&path.child(balancer::KEY), Target::part(name.as_str()), address);
            }
        }
        let is_laid_out = ingress.is_some() || input.goal == Goal::Absent;
        let may_create = self.key.is_some() && is_laid_out && layout.has_network() && self.is_pinned();
        self.hold_machines(&mut plan, &mut decision, may_create, input.goal);
        let serving_on = self.plan_withdrawals(&listeners, &mut decision, input, &mut plan);
        let keeps = |key: &ResourceKey| !is_laid_out || serving_on.contains(key) || self.keeps(key, input);
        let changes = layout.changes(&self.recent, keeps);
        if ingress.is_some() {
            self.plan_account(&changes, &mut plan);
            self.plan_tags(&changes, input, &mut plan);
            self.forget_failures(&mut plan);
        }
        for (key, change) in changes {
            self.plan_resource(&mut plan, key, change, input.goal);
        }
        let driver: Arc<dyn PoolDriver> = Arc::new(CloudPoolDriver {
            executor: self.executor.clone(),
            listing: self.listing.clone(),
            key: self.key.clone(),
            shapes: self.templates.iter().map(|(pool, template)| (pool.clone(), template.shape())).collect(),
            zones: self.choose_zones(&decision),
            offered: self.journal.host_keys.keys().cloned().collect(),
            new_machines: decision.new_machines(),
        });
        pools::add_steps(&mut plan, path, &driver, decision);
        if ingress.is_some() {
            self.report_health(&listeners, input, &mut plan);
            if plan.is_converged() {
                self.report_spread(input, &mut plan);
            }
        }
        plan.extend(cloud.host_firewall.as_ref().map(|firewall| firewall.plan(input)).unwrap_or_default());
        if input.goal == Goal::Absent {
            self.plan_cleanup(&mut plan);
        }
        plan
    }
}

impl ObservedCloud {
    fn decide(&self, input: &ProviderInput<'_>) -> PoolsDecision {
        let mut demands = input.demands.clone();
        for (pool, demand) in &mut demands {
            // A cluster does not know the machines that have no host key, so the surplus of those is released here.
            let PoolDemand::Cluster(need) = demand else { continue };
            let members = self.live().filter(|it| it.tags.pool == *pool && !need.released.contains(&it.tags.name));
            let (offered, unknown): (Vec<_>, Vec<_>) = members.partition(|server| self.is_offered(server));
            let room = if input.goal == Goal::Present { need.size.saturating_sub(offered.len()) } else { 0 };
            let (outdated, current): (Vec<_>, Vec<_>) = unknown.into_iter().partition(|it| self.is_outdated(it));
            let unwanted = outdated.into_iter().chain(current.into_iter().skip(room));
            need.released.extend(unwanted.filter(|it| self.was_never_reached(it)).map(|it| it.tags.name.clone()));
        }
        let instance = |server: &Server| Instance {
            name: server.tags.name.clone(),
            pool: server.tags.pool.clone(),
            power: self.power(server),
            outdated: self.is_outdated(server),
            detail: (),
        };
        let found: Vec<_> = self.live().map(instance).collect();
        pools::decide(&self.cloud().name, &self.cloud().pools, &found, &ProviderInput { demands: &demands, ..*input })
    }

    fn needs(&self, ingress: &Ingress, decision: &PoolsDecision, input: &ProviderInput<'_>) -> CloudNeeds {
        // A machine keeps serving when the state has lost its host key.
        let may_serve = |server: &Server| self.is_offered(server) || server.is_routed(&self.listing.resources);
        let staying: Vec<_> = self.live().filter(|it| may_serve(it) && !decision.deletes(&it.tags.name)).collect();
        let new_machines = decision.new_machines().into_iter().map(|(pool, names)| (pool, names.len())).collect();
        CloudNeeds { new_machines, ..CloudNeeds::new(self.cloud(), ingress, &self.listing, &staying, input.demands) }
    }

    fn plan_templates(&self, input: &ProviderInput<'_>, decision: &mut PoolsDecision, plan: &mut Plan) {
        // A trial has ended since the query. Its templates would have a working machine deleted, not the failed one.
        if self.templates.values().any(|template| template.is_stale(input.env)) {
            decision.changes.clear();
            plan.wait(&self.cloud().path, Target::whole(), &CloudWait::TrialEnded);
        }
        for (pool, template) in &self.templates {
            let servers: Vec<_> = self.live().filter(|server| server.tags.pool == *pool).collect();
            let booted: Vec<_> = servers.iter().copied().filter(|server| self.is_offered(server)).collect();
            decision.carried.extend(template.carried(&booted).map(|change| (pool.clone(), change)));
            template.report(self.cloud(), &servers, |server| pools::serves(&server.tags.name, input), plan);
        }
    }

    /// Reports what machines wait for, and removes the changes from `decision` that are not safe yet.
    fn hold_machines(&self, plan: &mut Plan, decision: &mut PoolsDecision, may_create: bool, goal: Goal) {
        let path = &self.cloud().path;
        self.plan_outage(decision, plan);
        let reported = if goal == Goal::Present { self.plan_launches(decision, plan) } else { Vec::new() };
        for server in &self.listing.duplicates {
            let reason = CloudWait::DuplicateInstance { machine: server.tags.name.clone(), zone: server.zone.clone() };
            plan.wait(path, Target::part(&server.id), &reason);
        }
        let unlisted: BTreeSet<_> = self.unlisted().filter_map(|subject| journal::machine_of(subject)).collect();
        for name in unlisted.iter().filter(|name| !reported.contains(name)) {
            plan.wait(path, name, &CloudWait::Resource(ResourceWait::NotListedYet));
        }
        for server in &self.listing.servers {
            let reason = match server.state {
                _ if decision.changes.iter().any(|(name, _)| *name == server.tags.name) => continue,
                _ if reported.contains(&server.tags.name) => continue,
                _ if self.is_deleting(server) => CloudWait::Resource(ResourceWait::StillListed),
                ServerState::Running if self.is_offered(server) => continue,
                ServerState::Running if self.listing.new_host_keys.contains_key(&server.id) => continue,
                ServerState::Running if self.power(server) == Power::Booting => CloudWait::NoHostKey,
                ServerState::Running => CloudWait::HostKeyOverdue,
                _ if self.power(server) == Power::Off => continue,
                _ => CloudWait::Resource(ResourceWait::Changing),
            };
            plan.wait(path, &server.tags.name, &reason);
        }
        decision.changes.retain(|(name, change)| {
            let reason = match change {
                _ if unlisted.contains(name) => return false,
                PoolChange::Start => return true,
                _ if !unlisted.is_empty() => CloudWait::OthersNotListed,
                PoolChange::Create { .. } if !may_create => CloudWait::NoNetwork,
                _ => return true,
            };
            plan.wait(path, name, &reason);
            false
        });
    }

    /// Whether a resource that is no longer desired, or is to be recreated, must stay for now.
    fn keeps(&self, key: &ResourceKey, input: &ProviderInput<'_>) -> bool {
        let is_frozen = |demand: &PoolDemand| *demand == PoolDemand::Frozen;
        let has_unlisted = || self.unlisted().any(|subject| journal::machine_of(subject).is_some());
        match (input.goal, key.kind.tier) {
            (Goal::Absent, _) => {
                !self.listing.servers.is_empty() || self.listing.outage.is_some() || self.unlisted().next().is_some()
            }
            (_, Tier::Member) if !has_unlisted() => {
                self.served_by(key).and_then(|server| input.demands.get(&server.tags.pool)).is_some_and(is_frozen)
            }
            _ if has_frozen_pool(input) || has_unlisted() => true,
            (_, Tier::Network) => self.listing.servers.iter().any(|server| {
                let is_older = self.templates.get(&server.tags.pool).is_some_and(|it| !it.has_desired_shape(server));
                is_older || self.is_outdated(server) || self.is_deleting(server)
            }),
            _ => false,
        }
    }

    fn plan_keys(&self, plan: &mut Plan) {
        let (path, executor) = (&self.cloud().path, self.executor.clone());
        if self.key.is_none() && self.live().next().is_some() {
            plan.wait(path, Target::whole(), &CloudWait::KeyLost);
        } else if self.key.is_none() {
            let action = Action::safe("generate the machines' SSH key");
            plan.step(path, Target::whole(), [action], async move |context| executor.set_up(&context).await);
        } else {
            let action = |server: &Server| match &server.tags.name {
                name if self.listing.new_host_keys.contains_key(&server.id) => {
                    Some(format!("store the host key of {name}"))
                }
                _ if !self.is_offered(server) || server.state != ServerState::Running => None,
                _ if self.journal.servers.get(&server.id) == Some(&server.as_recorded()) => None,
                name => Some(format!("record the zone and addresses of {name}")),
            };
            let (actions, listing) = (Vec::from_iter(self.live().filter_map(action)), self.listing.clone());
            if !actions.is_empty() {
                let store = async move |context| executor.store_machines(&context, listing).await;
                plan.step(path, Target::whole(), actions.into_iter().map(Action::safe), store);
            }
        }
    }

    fn plan_resource(&self, plan: &mut Plan, key: ResourceKey, change: ResourceChange, goal: Goal) {
        let (provider, executor) = (&self.cloud().path, self.executor.clone());
        let tier = key.kind.tier;
        let path = &if tier >= Tier::Address { provider.child(balancer::KEY) } else { provider.clone() };
        let target = Target::part(key.to_string());
        let fault = self.listing.faults.get(&key).map(|fault| &fault.reason);
        match (change, self.listing.resources.get(&key).cloned()) {
            (ResourceChange::Wait(ResourceWait::NotListedYet), _) => {
                let reason = fault.cloned().map_or(ResourceWait::NotListedYet, ResourceWait::Failed);
                plan.wait(path, target, &CloudWait::Resource(reason));
            }
            (ResourceChange::Wait(reason), _) => plan.wait(path, target, &CloudWait::Resource(reason)),
            // The SSH key's step also stores the orb's id and the region, without which no resource is found again.
            (ResourceChange::Create(_), _) if self.key.is_none() => plan.wait(path, target, &CloudWait::NoNetwork),
            (ResourceChange::Create(body), _) => {
                if self.hold_failed(path, &key, plan) {
                    return;
                }
                let create = |context| async move { executor.create(&context, &key, &body).await };
                let again = fault.map(|fault| format!(" again, as it has failed: {fault}")).unwrap_or_default();
                plan.step(path, target, [Action::safe(format!("create it{again}"))], create);
            }
            (ResourceChange::Update(body), Some(resource)) => {
                let shown = |body: &serde_json::Value| -> String {
                    key.kind.watched.iter().map(|field| format!("{field}: {}\n", body[field])).collect()
                };
                let action = Action::safe("change it").with_diff(&shown(&resource.body), &shown(&body));
                plan.step(path, target, [action], async move |_| executor.update(&resource, &body).await);
            }
            (ResourceChange::Delete, Some(resource)) => {
                let impact = if matches!(tier, Tier::Rule | Tier::Member) { Impact::Safe } else { Impact::Destructive };
                // The cloud gives a released address to others, so no revert brings it back.
                let is_lost = tier == Tier::Address && goal == Goal::Present && !self.cloud().destroys_balancer;
                let loss = is_lost.then(|| address_loss(&key.name, resource.id.clone()));
                let (may_be_last, is_anchor) = (self.may_be_last(&resource), self.is_anchor(&resource));
                let delete = move |context| async move {
                    if may_be_last {
                        executor.unpin_account(&context).await?;
                    } else if is_anchor {
                        executor.forget_anchor(&context).await?;
                    }
                    executor.delete(&context, &resource).await
                };
                plan.step(path, target, [Action::new(impact, "delete it").losing(loss)], delete);
            }
            (ResourceChange::Update(_) | ResourceChange::Delete, None) => {}
        }
    }

    fn plan_cleanup(&self, plan: &mut Plan) {
        let (path, executor) = (&self.cloud().path, self.executor.clone());
        for subject in self.unlisted().filter(|subject| journal::machine_of(subject).is_none()) {
            plan.wait(path, Target::part(subject), &CloudWait::Resource(ResourceWait::NotListedYet));
        }
        for leftover in &self.listing.leftovers {
            plan.notice(
                path,
                Target::whole(),
                format!("a cluster's controllers have left {leftover}; delete it if it is not needed"),
            );
        }
        let is_empty = self.listing.servers.is_empty() && self.listing.resources.is_empty();
        // A deletion may write to the journal after the listing has shown it done, so the journal is checked too.
        if is_empty && plan.is_converged() && (self.key.is_some() || self.journal != Journal::default()) {
            let action = Action::new(Impact::Destructive, "forget the machines' SSH key");
            plan.step(path, Target::whole(), [action], async move |context| executor.forget(&context).await);
        }
    }
}
