//! Decides whether an object or a release that has left the tree is deleted, restored, kept or forgotten.

use orbiter_engine::plan::{Action, Impact};
use serde_json::Value;

use super::dependents::why_it_stays;
use super::inventory::WorkloadRecord;
use super::order;
use super::plan::WorkloadPlanner;
use super::reason::WorkloadWait;
use super::release::is_kept_by_helm;
use super::step::WorkloadTask;
use crate::blueprint::Blueprint;
use crate::declared::WorkloadEntry;
use crate::helm::observe::InstalledRelease;
use crate::helm::plan::{AdoptedRevision, ReleaseId};
use crate::object::{CRD, Json, Object, ObjectKey, ObjectRole, defined_kind, kind_of, marks, uid};

/// What becomes of one object or release of a record.
pub enum PruneDecision {
    Keep,
    KeepWithNotice(String),
    Wait(WorkloadWait),
    Forget,
    /// Take our marks off it, and put back what it was if that is saved.
    Restore(Action, WorkloadTask),
    Remove(Action, WorkloadTask),
}

/// The record that is being pruned.
pub struct PrunedRecord<'a> {
    pub workload: &'a str,
    /// `None` if the workload has left the tree.
    pub entry: Option<&'a WorkloadEntry>,
    pub record: &'a WorkloadRecord,
    pub destroy: bool,
    /// A custom resource that is leaving and has a finalizer.
    pub finalizing: Option<&'a ObjectKey>,
}

impl<'a> WorkloadPlanner<'a> {
    /// A custom resource of the record that is to be deleted, and whose finalizer needs its operator.
    pub fn first_finalizing(&self, workload: &str, record: &'a WorkloadRecord) -> Option<&'a ObjectKey> {
        let entry = order::entry(self.set, workload);
        let goes = |key: &ObjectKey| {
            self.live.get(key).is_some_and(|live| {
                live.annotation(marks::FOUND).is_none() && why_it_stays(key, live, record.network, entry).is_none()
            })
        };
        let own = record.objects.iter().find(|key| self.is_finalized(key) && goes(key));
        let leaving = record.releases.keys().filter(|id| self.owner_of(id).is_none());
        let mut parts = leaving.filter_map(|id| self.installed(id).ok()).flat_map(|release| release.parts());
        let is_uninstalled = record.releases.values().all(|progress| progress.found.is_none());
        let is_deleted =
            |part: &&Object| is_uninstalled && !is_kept_by_helm(&part.body) && self.is_finalized(&part.key);
        own.or_else(|| parts.find(is_deleted).map(|part| &part.key))
    }

    /// Whether the object is a custom resource that no workload wants, and that has a finalizer.
    fn is_finalized(&self, key: &ObjectKey) -> bool {
        let has_finalizer = |live: &Value| !live["metadata"]["finalizers"][0].is_null() && !marks::is_paused(live);
        key.is_custom() && !self.desired.contains_key(key) && self.live.get(key).is_some_and(has_finalizer)
    }

    pub fn decide_object(&self, source: &PrunedRecord<'_>, key: &'a ObjectKey) -> Result<PruneDecision, WorkloadWait> {
        let workload = source.workload;
        if let Some(&(owner, object)) = self.desired.get(key) {
            let is_recorded = self.records.get(owner).is_some_and(|it| it.objects.contains(key));
            let has_moved = match object.role {
                ObjectRole::Own => owner != workload && is_recorded,
                ObjectRole::Chart | ObjectRole::Hook | ObjectRole::Definition => self.workloads[owner].is_applied(),
            };
            return Ok(if has_moved { PruneDecision::Forget } else { PruneDecision::Keep });
        }
        let ours = self.live.get(key).filter(|live| marks::is_ours(live, &self.env.owner.id));
        let Some((live, address)) = ours.zip(self.live.address(key)) else { return Ok(PruneDecision::Forget) };
        if self.workloads.values().filter_map(|it| it.decision.as_ref()).any(|it| it.retained.contains(key)) {
            return Ok(PruneDecision::Keep);
        }
        if marks::is_paused(live) && source.destroy {
            return Err(WorkloadWait::PausedObject(key.clone()));
        } else if marks::is_paused(live) {
            return Ok(PruneDecision::KeepWithNotice(format!("{key} is paused, so it stays")));
        }
        if let Some(found) = live.annotation(marks::FOUND) {
            let mut action = Action::safe(format!("let go of {key}, which was there before Orbiter"));
            if found != marks::SAVED {
                return Ok(PruneDecision::Restore(action, WorkloadTask::Patch(address, marks::unmarking())));
            }
            action.diff = Some("  what Orbiter has changed in it goes back to what it was".to_owned());
            return Ok(PruneDecision::Restore(action, WorkloadTask::RestoreObject(key.clone(), address)));
        }
        if self.live.is_terminating(key) {
            return Err(WorkloadWait::Terminating(key.clone()));
        }
        if let Some(why) = why_it_stays(key, live, source.record.network, source.entry) {
            let next = match source.entry {
                Some(_) => format!("delete it by hand, or destroy {workload}"),
                None => format!("put {workload} back with `destroy: true`"),
            };
            return Ok(PruneDecision::KeepWithNotice(format!("{key} left the tree but {why}, so it stays; {next}")));
        }
        self.user_of(key, None).map_or(Ok(()), Err)?;
        // An operator has to outlive the custom resources that wait for it to clean up after them.
        if !key.is_custom()
            && let Some(by) = source.finalizing
        {
            return Err(WorkloadWait::StillNeeded { what: key.to_string(), by: by.to_string(), is_leaving: true });
        }
        if let Some(pods) = self.observed.old_pods.get(key).filter(|_| !source.destroy) {
            let wait = WorkloadWait::SuccessorUnready { key: key.clone(), successor: pods.deployment.to_string() };
            return if pods.are_awaited { Err(wait) } else { Ok(PruneDecision::KeepWithNotice(wait.to_string())) };
        }
        if !source.destroy
            && let Some(successor) = self.unready_successor(workload, key, live)
        {
            return Err(WorkloadWait::SuccessorUnready { key: key.clone(), successor: successor.to_string() });
        }
        let mut losses = self.losses_of_deleting(&[key])?;
        losses.named = Some(key);
        let action = losses.attach(Action::new(Impact::Destructive, format!("delete {key}")), source.destroy);
        Ok(PruneDecision::Remove(action, WorkloadTask::Delete(vec![(address, uid(live).to_owned())])))
    }

    /// The wait for a workload, other than `except`, that still uses this Namespace or CustomResourceDefinition.
    fn user_of(&self, key: &ObjectKey, except: Option<&str>) -> Option<WorkloadWait> {
        let needed = |by: String, is_leaving| WorkloadWait::StillNeeded { what: key.to_string(), by, is_leaving };
        if !key.has_contents() {
            return None;
        }
        let defined = self.live.get(key).map(defined_kind).unwrap_or_default();
        let is_inside =
            |other: &ObjectKey| if key.kind == CRD { other.kind == defined } else { other.namespace == key.name };
        if let Some((other, (owner, _))) = self.desired.iter().find(|(other, _)| is_inside(other)) {
            return Some(needed(format!("{other} of {owner}"), false));
        }
        // A detached workload has no inventory, so its objects are taken from the tree.
        let uses = |blueprint: &Blueprint| {
            let mut keys = blueprint.manifests.iter().map(|it| ObjectKey::listed(&kind_of(&it.body), &it.body));
            (key.kind != CRD && blueprint.namespace == key.name) || keys.any(|other| is_inside(&other))
        };
        if let Some(entry) = self.set.entries.iter().find(|entry| entry.flags.detach && uses(&entry.adapted.blueprint))
        {
            return Some(needed(format!("the detached workload {}", entry.path.name()), false));
        }
        self.records.iter().filter(|(name, _)| Some(name.as_str()) != except).find_map(|(name, record)| {
            let is_leaving = order::entry(self.set, name).is_some_and(|it| it.flags.destroy && !it.flags.paused);
            let has_part_inside =
                |it: &InstalledRelease| it.parts().any(|it| is_inside(&it.key) && self.live.has(&it.key));
            let is_user = |id: &&ReleaseId| {
                self.installed(id).is_ok_and(|it| key.kind != CRD && id.namespace == key.name || has_part_inside(it))
            };
            let user = match record.objects.iter().find(|other| is_inside(other) && self.live.has(other)) {
                Some(object) => object.to_string(),
                None => format!("the release {}", record.releases.keys().find(is_user)?),
            };
            Some(needed(format!("{user} of {name}"), is_leaving))
        })
    }

    pub fn decide_release(&self, source: &PrunedRecord<'_>, id: &ReleaseId) -> Result<PruneDecision, WorkloadWait> {
        let (workload, destroy) = (source.workload, source.destroy);
        if let Some(owner) = self.owner_of(id) {
            let has_moved = owner != workload && self.records.get(owner).is_some_and(|it| it.releases.contains_key(id));
            return Ok(if has_moved { PruneDecision::Forget } else { PruneDecision::Keep });
        }
        let installed = self.installed(id)?;
        let is_ours = installed.history.latest().is_some_and(|latest| match latest.owner.as_deref() {
            Some(owner) => latest.status != "uninstalled" && owner == self.env.owner.id.as_str(),
            // An unfinished rollback to the revision from before Orbiter has that revision's labels.
            None => installed.progress.found.is_some() && matches!(&*latest.status, "pending-rollback" | "failed"),
        });
        if installed.history.latest().is_none()
            && let Some(key) = self.returning_from(id)
        {
            return Err(WorkloadWait::Moving(key.clone()));
        }
        if !is_ours {
            return Ok(PruneDecision::Forget);
        }
        if source.record.network && !destroy {
            let text =
                format!("the release {id} left the tree but is the pod network, so it stays; destroy {workload}");
            return Ok(PruneDecision::KeepWithNotice(text));
        }
        let found = if destroy { None } else { installed.progress.found.as_ref() };
        let mut deleted = Vec::new();
        for (Object { key, body, .. }, live) in self.live_objects(installed) {
            // On an uninstall Helm goes by the annotation in the chart, and on a rollback by that on the live object.
            if is_kept_by_helm(if found.is_some() { live } else { body }) {
                continue;
            }
            if marks::is_paused(live) {
                return Err(WorkloadWait::PausedObject(key.clone()));
            }
            if self.moves_out_of(id, key) {
                return Err(WorkloadWait::Moving(key.clone()));
            }
            if !found.is_some_and(|found| found.objects.contains(key)) {
                self.user_of(key, Some(workload)).map_or(Ok(()), Err)?;
                deleted.push(key);
            }
        }
        if !destroy && found.is_none() {
            self.guard_hooks("delete", installed.in_effect())?;
        }
        let (text, task) = match found {
            Some(AdoptedRevision { revision, .. }) => (
                format!("roll the release {id} back to revision {revision}, which was there before Orbiter"),
                WorkloadTask::RestoreRelease(id.clone(), *revision),
            ),
            None => (format!("uninstall the release {id}"), WorkloadTask::Uninstall(id.clone())),
        };
        let mut losses = self.losses_of_deleting(&deleted)?;
        losses.add_generated_secrets(installed, &deleted, self.live);
        // Helm would delete an operator together with the custom resources that it has yet to finalize.
        let finalized: Vec<_> = deleted.iter().filter(|key| found.is_none() && self.is_finalized(key)).collect();
        let (text, task) = match (finalized.iter().find(|key| !self.live.is_terminating(key)), source.finalizing) {
            (Some(_), _) => {
                let target = |key: &&&ObjectKey| Some((self.live.address(key)?, uid(self.live.get(key)?).to_owned()));
                let text = format!("delete the custom resources of the release {id}, before it is uninstalled");
                (text, WorkloadTask::Delete(finalized.iter().filter_map(target).collect()))
            }
            (None, _) if !finalized.is_empty() => return Err(WorkloadWait::Terminating((*finalized[0]).clone())),
            (None, Some(by)) => {
                let what = format!("the release {id}");
                return Err(WorkloadWait::StillNeeded { what, by: by.to_string(), is_leaving: true });
            }
            (None, None) => (text, task),
        };
        Ok(PruneDecision::Remove(losses.attach(Action::new(Impact::Destructive, text), destroy), task))
    }
}
