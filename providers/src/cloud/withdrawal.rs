//! Takes a leaving machine out of the load balancers: after its replacement is healthy there, and before it is deleted.

use std::collections::BTreeSet;

use orbiter_engine::disruption::{Disruption, Problem, Severity};
use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::PoolDemand;
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Action, Impact, Plan, WaitKind, WaitReason, WaitSubject};

use super::observed::ObservedCloud;
use super::{CloudResource, Listener, ResourceKey, Server};
use crate::balancer::API_PORT;
use crate::pools::PoolsDecision;

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum WithdrawalWait {
    #[error("serves on until the endpoint {endpoint} finds {machine} healthy; if that lasts, check what listens there")]
    TargetNotHealthy { machine: Name, endpoint: Name, may_be_starting: bool },
    #[error("to be deleted once the load balancer has drained its connections")]
    Draining,
}

impl WaitReason for WithdrawalWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            Self::TargetNotHealthy { may_be_starting: false, .. } => WaitKind::Blocked,
            _ => WaitKind::Soon,
        }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        match self {
            Self::TargetNotHealthy { machine, .. } => vec![WaitSubject::Machine(machine.clone())],
            Self::Draining => Vec::new(),
        }
    }
}

impl ObservedCloud {
    /// Removes the deletions from `decision` that must wait. Returns the members that no other step may delete.
    pub(super) fn plan_withdrawals(
        &self,
        listeners: &[Listener],
        decision: &mut PoolsDecision,
        input: &ProviderInput<'_>,
        plan: &mut Plan,
    ) -> BTreeSet<ResourceKey> {
        let mut kept = BTreeSet::new();
        for server in self.live() {
            let name = &server.tags.name;
            let is_free = match input.demands.get(&server.tags.pool) {
                None | Some(PoolDemand::Free) if decision.deletes(name) => true,
                // A cluster itself waits until the machine is no longer routed to, and releases it only then.
                Some(PoolDemand::Cluster(need)) if need.withdrawn.contains(name) && !decision.deletes(name) => false,
                _ => continue,
            };
            let is_in_use = |it: &&CloudResource| listeners.iter().any(|listener| listener.has_member(&it.key));
            let members: Vec<_> = self.members_of(server).filter(is_in_use).collect();
            let is_held = listeners.iter().any(|listener| self.awaits_successor(server, listener, is_free, plan));
            if is_held || is_free {
                kept.extend(members.iter().map(|member| member.key.clone()));
            }
            if is_free && !members.is_empty() {
                decision.changes.retain(|(other, _)| other != name);
                if !is_held {
                    self.withdraw(name, &members, decision, plan);
                }
            }
        }
        kept
    }

    fn members_of(&self, server: &Server) -> impl Iterator<Item = &CloudResource> {
        self.listing.resources.values().filter(move |resource| server.is_target_of(&resource.key))
    }

    /// Whether `leaving` is healthy behind the listener, and a machine that is to take over there is not.
    fn awaits_successor(&self, leaving: &Server, listener: &Listener, is_free: bool, plan: &mut Plan) -> bool {
        let member = |server| self.members_of(server).find(|member| listener.has_member(&member.key));
        if !member(leaving).is_some_and(CloudResource::is_healthy) {
            return false;
        }
        // A worker may pass a check only once the old one's pods have moved to it, so it is awaited only while new.
        let must_pass = (is_free || listener.backend_port == API_PORT) && self.is_outdated(leaving);
        for (server, _) in listener.members.iter().filter(|(server, _)| !self.listing.is_unreachable(&server.zone)) {
            let (member, machine) = (member(server), server.tags.name.clone());
            let may_be_starting = member.is_none_or(|member| self.is_new_member(&member.key));
            let is_successor = must_pass && server.tags.pool == leaving.tags.pool && !self.is_outdated(server);
            if member.is_some_and(CloudResource::is_healthy) || !(may_be_starting || is_successor) {
                continue;
            }
            let endpoint = listener.endpoint.clone();
            if is_successor {
                // This fails the trial of a machine template whose machines never pass the check.
                let text = format!("the endpoint {endpoint} does not find it healthy");
                plan.problem(&machine, Problem::new(Severity::Failing, format!("endpoint {endpoint}"), text));
            }
            let reason = WithdrawalWait::TargetNotHealthy { machine, endpoint, may_be_starting };
            plan.wait(&self.cloud().path, &leaving.tags.name, &reason);
            return true;
        }
        false
    }

    /// The step needs the same disruption budget and consent as the deletion, so a machine that stays serves on.
    fn withdraw(&self, machine: &Name, members: &[&CloudResource], decision: &PoolsDecision, plan: &mut Plan) {
        let serving: Vec<_> = members.iter().copied().filter(|it| !self.is_being_deleted(it)).cloned().collect();
        if serving.is_empty() {
            plan.wait(&self.cloud().path, machine, &WithdrawalWait::Draining);
            return;
        }
        let action = Action::new(Impact::Disruptive, "take it out of the load balancer, to delete it");
        let action = action.disrupting(Disruption::Remove).losing(decision.losses.get(machine).cloned());
        let executor = self.executor.clone();
        plan.step(&self.cloud().path, machine, [action], async move |context| {
            for member in &serving {
                executor.delete(&context, member).await?;
            }
            Ok(())
        });
    }
}
