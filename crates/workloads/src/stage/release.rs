//! Adds what a Helm release needs next to its workload's step, with what that would lose.

use jiff::Timestamp;
use orbiter_engine::plan::{Action, Impact};
use serde_json::Value;

use super::compare::{ReleaseState, WorkloadState};
use super::loss::Losses;
use super::original::key_of_release;
use super::plan::WorkloadPlanner;
use super::reason::WorkloadWait;
use super::step::{ReleaseTask, ReleaseUpgrade, WorkloadStep, WorkloadTask};
use crate::helm::apply_method::ApplyMethod;
use crate::helm::observe::{InstalledRelease, address};
use crate::helm::plan::{AdoptedRevision, ReleaseDecision, ReleaseId, ReleaseProgress};
use crate::object::{CRD, Json, Object, ObjectKey, ObjectRole, marks};

pub fn is_kept_by_helm(body: &Value) -> bool {
    body.annotation("helm.sh/resource-policy") == Some("keep")
}

impl<'a> WorkloadPlanner<'a> {
    /// Whether a rollback will follow if the release does not become ready.
    pub fn is_on_trial(&self, workload: &WorkloadState) -> bool {
        let installed = workload.release.as_ref().and_then(|release| self.installed(&release.id).ok());
        installed.is_some_and(|it| it.progress.fallback().is_some())
    }

    /// The parts of the release that exist, each with its live state.
    pub fn live_objects(&self, installed: &'a InstalledRelease) -> Vec<(&'a Object, &'a Value)> {
        installed.parts().filter_map(|object| Some((object, self.live.get(&object.key)?))).collect()
    }

    /// Helm deletes the object of a hook before it runs the hook again, whatever the object holds.
    pub fn guard_hooks<'o>(&self, verb: &str, objects: impl Iterator<Item = &'o Object>) -> Result<(), WorkloadWait> {
        let is_at_risk = |it: &&Object| it.runs_on(verb) && it.key.holds_data() && it.key.kind != CRD;
        let existing = objects.filter(is_at_risk).find(|hook| self.live.has(&hook.key));
        existing.map_or(Ok(()), |hook| Err(WorkloadWait::HookHoldsData(hook.key.clone())))
    }

    pub fn plan_release(&self, workload: &WorkloadState, step: &mut WorkloadStep) -> Result<(), WorkloadWait> {
        let Some(state @ ReleaseState { id, release, next, .. }) = &workload.release else { return Ok(()) };
        let installed = self.installed(id)?;
        let mut progress = installed.progress.clone();
        let has_own_changes = workload.changes().any(|(object, _)| object.role == ObjectRole::Own);
        match next {
            ReleaseDecision::Nothing => {}
            ReleaseDecision::Busy(revision) => return Err(WorkloadWait::ReleaseBusy(*revision)),
            // The workload's own Secrets are inputs too, and a wrong one may have been the cause.
            ReleaseDecision::Failed(_) if has_own_changes => progress.set_failure(None),
            ReleaseDecision::DriftedAgain(_) if workload.has_changes() => {}
            ReleaseDecision::Failed(cause) => return Err(WorkloadWait::RevisionFailed(cause.clone())),
            ReleaseDecision::DriftedAgain(drift) => return Err(WorkloadWait::DriftedAgain(drift.clone())),
            ReleaseDecision::Record(changed, text) => {
                progress = changed.clone();
                step.actions.push(Action::safe(text));
            }
            ReleaseDecision::Recover(revision) => {
                let action = Action::safe(format!("mark the pending revision {revision} of {id} as interrupted"));
                step.push(action, WorkloadTask::Recover(id.clone(), *revision));
            }
            ReleaseDecision::Rollback(to) => self.plan_rollback(state, *to, step)?,
            ReleaseDecision::Repair(repaired) => {
                let objects = changing(workload, ObjectRole::Chart);
                let task = ReleaseTask::Repair(id.clone(), objects, Box::new(repaired.clone()));
                step.tasks.push(WorkloadTask::Release(task));
            }
            ReleaseDecision::Upgrade(begun) => {
                progress = begun.clone();
                progress.sensitive |= release.values.is_secret();
                if !progress.sensitive {
                    let hidden = workload.objects().filter(|it| it.role != ObjectRole::Own && it.sensitive);
                    progress.looked_up.extend(hidden.map(|it| it.key.clone()).filter(|key| key.kind != "Secret"));
                }
                let definitions = workload.objects().filter_map(|object| object.body.annotation(marks::DEFINITION));
                progress.definitions = definitions.map(str::to_owned).collect();
                if !workload.entry.flags.adopt
                    && let Some(found) = installed_by_hand(installed)
                {
                    step.tasks.push(WorkloadTask::SaveOriginal(key_of_release(id), address(id, found.revision)));
                    progress.found = Some(found);
                }
                self.plan_upgrade(workload, state, step)?;
            }
        }
        // A rollback, a recovery or a change of the record is a step of its own, which applies nothing.
        let definitions = changing(workload, ObjectRole::Definition);
        if !definitions.is_empty() && (workload.upgrades() || step.actions.is_empty()) {
            step.tasks.insert(0, WorkloadTask::Release(ReleaseTask::Define(id.clone(), definitions)));
        }
        step.record.releases.insert(id.clone(), progress);
        Ok(())
    }

    fn plan_rollback(
        &self,
        ReleaseState { id, release, .. }: &ReleaseState,
        to: u64,
        step: &mut WorkloadStep,
    ) -> Result<(), WorkloadWait> {
        let installed = self.installed(id)?;
        let mut staying: Vec<_> = installed.objects[&to].iter().collect();
        // An object that is older than the failed revisions has moved here, so undoing those must not delete it.
        let first_failed = installed.history.0.range(to + 1..).next().map(|(_, revision)| revision.created);
        let mut received = Vec::new();
        for (object, live) in self.live_objects(installed) {
            let created = live["metadata"]["creationTimestamp"].text().parse::<Timestamp>().ok();
            if created < first_failed && !staying.iter().any(|it| it.key == object.key) {
                received.push(object.key.clone());
                staying.push(object);
            }
        }
        if !received.is_empty() {
            let failed = installed.history.in_effect().map(|revision| revision.number).filter(|it| *it != to);
            step.tasks.push(WorkloadTask::Release(ReleaseTask::Disown(id.clone(), failed.collect(), received)));
        }
        // A Secret that only the failed revision has generated is no loss.
        let losses = self.effect("rollback", id, &staying)?.losses;
        let action = losses.attach(Action::safe(format!("roll the release {id} back to revision {to}")), false);
        step.push(action, WorkloadTask::Release(ReleaseTask::Rollback(id.clone(), to, release.timeout)));
        Ok(())
    }

    fn plan_upgrade(
        &self,
        workload: &WorkloadState,
        ReleaseState { id, release, .. }: &ReleaseState,
        step: &mut WorkloadStep,
    ) -> Result<(), WorkloadWait> {
        let installed = self.installed(id)?;
        let verb = installed.history.verb();
        let objects: Vec<_> = workload.objects().filter(|object| object.role != ObjectRole::Own).collect();
        let ReleaseEffect { protected, dropped, mut losses } = self.effect(verb, id, &objects)?;
        if let Some(key) = workload.held.iter().find(|key| self.desired[key].1.role == ObjectRole::Chart) {
            return Err(WorkloadWait::PausedObject(key.clone()));
        }
        losses.add_generated_secrets(installed, &dropped, self.live);
        // A chart can read a live Secret back with `lookup`, so an equal rendering proves nothing about that Secret.
        let may_be_reproducible =
            |key: &ObjectKey| installed.progress.reproducible.contains(key) || !self.live.has(key);
        let method = ApplyMethod::of(objects.iter().map(|object| &*object.body));
        let secrets = objects.into_iter().filter(|it| it.role == ObjectRole::Chart && it.key.kind == "Secret");
        let secrets = secrets.filter(|it| may_be_reproducible(&it.key)).cloned().collect();
        let task = WorkloadTask::Upgrade(ReleaseUpgrade {
            id: id.clone(),
            release: release.clone(),
            method,
            protected,
            secrets,
        });
        step.push(losses.attach(Action::safe(format!("{verb} the release {id}")), false), task);
        step.actions.extend(dropped.iter().map(|key| Action::new(Impact::Destructive, format!("delete {key}"))));
        Ok(())
    }

    /// What helm does to the release's objects when it runs `verb` to arrive at `next`.
    fn effect(&self, verb: &str, id: &ReleaseId, next: &[&Object]) -> Result<ReleaseEffect<'a>, WorkloadWait> {
        let installed = self.installed(id)?;
        if let Some(unknown) = installed.parts().map(|it| &it.key.kind).find(|it| self.live.unknown.contains_key(*it)) {
            return Err(WorkloadWait::Uncertain(unknown.clone()));
        }
        self.guard_hooks(verb, next.iter().copied())?;
        let (mut protected, mut dropped) = (Vec::new(), Vec::new());
        for (Object { key, .. }, live) in self.live_objects(installed) {
            if is_kept_by_helm(live) {
                continue;
            } else if next.iter().any(|object| object.key == *key && object.role == ObjectRole::Chart) {
                if key.holds_data() {
                    protected.push(key.clone());
                }
            } else if marks::is_paused(live) {
                return Err(WorkloadWait::PausedObject(key.clone()));
            } else if self.moves_out_of(id, key) {
                return Err(WorkloadWait::Moving(key.clone()));
            } else if !dropped.contains(&key) {
                dropped.push(key);
            }
        }
        let mut losses = self.losses_of_deleting(&dropped)?;
        for object in next.iter().filter(|object| object.role == ObjectRole::Chart) {
            self.add_losses_of_applying(object, &mut losses)?;
        }
        Ok(ReleaseEffect { protected, dropped, losses })
    }
}

fn changing(workload: &WorkloadState, role: ObjectRole) -> Vec<Object> {
    workload.changes().map(|(object, _)| object).filter(|object| object.role == role).cloned().collect()
}

struct ReleaseEffect<'a> {
    /// The objects that hold data and stay in the release.
    protected: Vec<ObjectKey>,
    /// The objects that helm deletes.
    dropped: Vec<&'a ObjectKey>,
    losses: Losses<'a>,
}

/// The revision to go back to, if someone installed the release by hand and Orbiter has not changed it yet.
fn installed_by_hand(installed: &InstalledRelease) -> Option<AdoptedRevision> {
    let InstalledRelease { history, progress, .. } = installed;
    let revision = history.deployed()?.number;
    let is_new =
        *progress == ReleaseProgress::default() || progress.found.as_ref().is_some_and(|it| it.revision == revision);
    let parts = installed.objects[&revision].iter().filter(|object| object.role == ObjectRole::Chart);
    (is_new && history.latest()?.owner.is_none())
        .then(|| AdoptedRevision { revision, objects: parts.map(|it| it.key.clone()).collect() })
}
