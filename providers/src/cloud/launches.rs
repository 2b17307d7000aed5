//! Machines that die before they publish a host key. Each is tried three times, and then waits for a change of the tree.

use orbiter_engine::names::Name;
use orbiter_engine::plan::{Action, Plan, Target, WaitKind, WaitReason};

use super::failures::FailedLaunch;
use super::journal::{self, RequestVerb};
use super::observed::ObservedCloud;
use super::{Server, ServerState};
use crate::pools::{PoolChange, PoolsDecision};

pub const MAX_LAUNCHES: usize = 3;

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum LaunchWait {
    #[error("is made again, as it died at launch: {0}")]
    DiedAtLaunch(String),
    #[error("died at launch {MAX_LAUNCHES} times: {0}; mend the cause, then {1}")]
    KeepsDying(String, &'static str),
    #[error("does not run: {0}; mend it in the cloud's console, or delete it there to have it replaced")]
    InstanceBroken(String),
}

impl WaitReason for LaunchWait {
    fn wait_kind(&self) -> WaitKind {
        if matches!(self, Self::DiedAtLaunch(_)) { WaitKind::Soon } else { WaitKind::Blocked }
    }
}

impl ObservedCloud {
    /// The failures of a machine with this shape since its pool's `retryAfter`, oldest first.
    pub(super) fn failed_launches(&self, machine: &Name, pool: &Name, shape: &str) -> Vec<&FailedLaunch> {
        let retry_after = self.cloud().pools.get(pool).and_then(|pool| pool.requests.retry_after(self.executor.now()));
        let all = self.journal.failed_launches.get(machine).into_iter().flatten();
        all.filter(|it| it.shape == shape && retry_after.is_none_or(|retry| retry < it.at)).collect()
    }

    /// The digest of the shape that the pool's new machines get.
    pub(super) fn new_shape(&self, pool: &Name) -> String {
        self.templates.get(pool).map(|template| template.shape().digest()).unwrap_or_default()
    }

    /// Records new deaths, and removes the launches from `decision` that must wait. Returns the machines reported on.
    pub(super) fn plan_launches(&self, decision: &mut PoolsDecision, plan: &mut Plan) -> Vec<Name> {
        let (path, mut reported) = (&self.cloud().path, Vec::new());
        for server in self.listing.terminated.iter().filter(|server| self.is_new_death(server)) {
            let (executor, name) = (self.executor.clone(), server.tags.name.clone());
            let failure = FailedLaunch::of(server, executor.now());
            let action = Action::safe(format!("note that it died at launch: {}", failure.reason));
            reported.push(name.clone());
            plan.step(path, Target::part(journal::machine(&name)), [action], async move |context| {
                executor.note_failure(&context, &name, failure).await
            });
        }
        for (name, change) in &decision.changes {
            let failures = match (change, self.live().find(|server| server.tags.name == *name)) {
                (PoolChange::Create { pool }, _) => self.failed_launches(name, pool, &self.new_shape(pool)),
                (PoolChange::Start, Some(server)) => self.failed_launches(name, &server.tags.pool, &server.tags.shape),
                _ => continue,
            };
            let deaths: Vec<_> = failures.into_iter().filter(|failure| failure.id.is_some()).collect();
            let is_requested = self.recent.get(&journal::machine(name)) == Some(&RequestVerb::Create);
            let reason = match deaths.last() {
                Some(last) if deaths.len() >= MAX_LAUNCHES => {
                    LaunchWait::KeepsDying(last.reason.clone(), "change the pool or set its `retryAfter`")
                }
                Some(last) if is_requested && *change != PoolChange::Start => {
                    LaunchWait::DiedAtLaunch(last.reason.clone())
                }
                _ => continue,
            };
            plan.wait(path, name, &reason);
            reported.push(name.clone());
        }
        for server in self.live().filter(|it| it.state == ServerState::Changing && !decision.deletes(&it.tags.name)) {
            let Some(fault) = &server.fault else { continue };
            plan.wait(path, &server.tags.name, &LaunchWait::InstanceBroken(fault.clone()));
            reported.push(server.tags.name.clone());
        }
        decision.changes.retain(|(name, it)| matches!(it, PoolChange::Delete { .. }) || !reported.contains(name));
        reported
    }

    fn is_new_death(&self, server: &Server) -> bool {
        let name = &server.tags.name;
        let mut noted = self.journal.failed_launches.get(name).into_iter().flatten();
        matches!(self.journal.asked.get(&journal::machine(name)), Some((RequestVerb::Create, _)))
            && !self.is_offered(server)
            && self.live().all(|live| live.tags.name != *name)
            && !noted.any(|failure| failure.id.as_ref() == Some(&server.id))
    }
}
