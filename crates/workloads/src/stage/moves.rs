//! Objects that move into or out of a Helm release. They keep their UIDs.
//!
//! The workload that gets an object marks it as its own and takes it out of the old release's stored revisions. That is
//! a step of its own which waits for no dependency, because the old release waits for it before it changes.

use std::collections::BTreeMap;

use orbiter_engine::plan::Action;
use serde_json::{Value, json};

use super::compare::WorkloadState;
use super::order;
use super::plan::{NextStep, WorkloadPlanner};
use super::reason::WorkloadWait;
use super::step::{ReleaseTask, WorkloadStep, WorkloadTask};
use crate::helm::observe::InstalledRelease;
use crate::helm::plan::ReleaseId;
use crate::helm::{apply_method, ownership};
use crate::object::{Json, Object, ObjectKey, ObjectRole, managers, marks};

impl<'a> WorkloadPlanner<'a> {
    /// Whether the tree has the object anywhere but in the templates of this release.
    pub fn moves_out_of(&self, id: &ReleaseId, key: &ObjectKey) -> bool {
        let is_wanted = self.desired.get(key).is_some_and(|(_, object)| object.role != ObjectRole::Hook);
        is_wanted && !self.chart_has(id, key)
    }

    fn chart_has(&self, id: &ReleaseId, key: &ObjectKey) -> bool {
        let mut objects = self.owner_of(id).into_iter().flat_map(|name| self.workloads[name].objects());
        objects.any(|object| object.key == *key && object.role == ObjectRole::Chart)
    }

    pub fn move_step(&self, workload: &WorkloadState) -> NextStep {
        let own = workload.release.as_ref().map(|release| &release.id);
        let mut step =
            WorkloadStep::new(workload.name(), self.records.get(workload.name()).cloned().unwrap_or_default());
        let mut taken = BTreeMap::<&ReleaseId, Vec<ObjectKey>>::new();
        for object in workload.objects().filter(|object| object.role != ObjectRole::Hook) {
            let key = &object.key;
            let is_other = |id: &&ReleaseId| object.role != ObjectRole::Chart || Some(*id) != own;
            let source = self.release_parts.get(key).into_iter().flatten().copied().find(is_other);
            let (text, installed) = match source {
                Some(id) if self.chart_has(id, key) => continue,
                // A definition gives way to a manifest or a template of the same object.
                Some(_) if self.desired[key].1.role != object.role => continue,
                Some(id) if self.may_take_from(id) => {
                    taken.entry(id).or_default().push(key.clone());
                    (format!("move {key} here from the release {id}"), Some(self.installed(id)?))
                }
                Some(_) if object.role == ObjectRole::Definition => continue,
                Some(id) => return Err(WorkloadWait::StillInRelease { id: id.clone(), key: key.clone() }),
                None if self.joins_release(workload, object)? => (format!("move {key} into the release"), None),
                None => continue,
            };
            step.actions.push(Action::safe(text));
            if let Some((live, address)) = self.live.get(key).zip(self.live.address(key)) {
                if marks::is_paused(live) {
                    return Err(WorkloadWait::PausedObject(key.clone()));
                }
                step.tasks.push(WorkloadTask::Patch(address, self.new_marks(object, live, own, installed)));
            }
        }
        // The release is recorded first, so that it gives the objects back if the move is reverted before its install.
        if let Some(id) = own.filter(|id| !step.tasks.is_empty() && !step.record.releases.contains_key(*id)) {
            step.record.releases.insert(id.clone(), self.installed(id)?.progress.clone());
            step.tasks.insert(0, WorkloadTask::Record);
        }
        for (id, keys) in taken {
            let InstalledRelease { history, progress, .. } = self.installed(id)?;
            let fallback = progress.fallback().filter(|number| history.0.contains_key(number));
            let revisions = history.in_effect().map(|revision| revision.number).chain(fallback).collect();
            step.tasks.push(WorkloadTask::Release(ReleaseTask::Disown(id.clone(), revisions, keys)));
        }
        Ok(step.unless_empty())
    }

    /// An object that bears the marks of this release, and that the coming upgrade of another is to take back.
    pub fn returning_from(&self, id: &ReleaseId) -> Option<&'a ObjectKey> {
        let upgrading = self.workloads.values().copied().filter(|workload| workload.upgrades());
        let parts = upgrading.flat_map(WorkloadState::objects).filter(|object| object.role == ObjectRole::Chart);
        parts.map(|it| &it.key).find(|key| self.live.get(key).and_then(ownership::marked_release).as_ref() == Some(id))
    }

    /// Whether the release is this orb's to change, and it is known what the tree wants of it.
    fn may_take_from(&self, id: &ReleaseId) -> bool {
        let is_foreign = self.installed(id).is_ok_and(|it| it.history.other_owner(&self.env.owner.id).is_some());
        let recorded = self.records.iter().filter(|(_, record)| record.releases.contains_key(id));
        let mut holders = recorded.map(|(name, _)| name.as_str()).chain(self.owner_of(id));
        let is_known = self.owner_of(id).is_some() || self.first_unknown().is_none();
        is_known && !is_foreign && holders.all(|name| self.may_give(name))
    }

    fn may_give(&self, workload: &str) -> bool {
        match order::entry(self.set, workload) {
            Some(entry) if entry.flags.paused || entry.flags.detach => false,
            Some(entry) => entry.flags.destroy || self.workloads.contains_key(workload),
            None => self.pause_of_departed(workload).is_none(),
        }
    }

    /// Whether the coming upgrade has an object that Orbiter made outside of the release, and that Helm would refuse.
    fn joins_release(&self, workload: &WorkloadState, object: &Object) -> Result<bool, WorkloadWait> {
        let key = &object.key;
        if object.role != ObjectRole::Chart || !workload.upgrades() || self.desired[key].0 != workload.name() {
            return Ok(false);
        }
        let (Some(release), Some(live)) = (&workload.release, self.live.get(key)) else { return Ok(false) };
        let is_made_here = match ownership::marked_release(live) {
            Some(id) if id == release.id => return Ok(false),
            Some(id) => self.observed.releases.contains_key(&id) && self.may_take_from(&id),
            None if live.annotation(marks::DEFINITION).is_some() => true,
            None => marks::is_ours(live, &self.env.owner.id) && live.annotation(marks::FOUND).is_none(),
        };
        let mut holders = self.records.iter().filter(|(_, record)| record.objects.contains(key));
        if let Some((name, _)) = holders.find(|(name, _)| !self.may_give(name)) {
            return Err(WorkloadWait::Provider { workload: self.path_of(name), of: key.clone() });
        }
        Ok(is_made_here || workload.entry.flags.adopt && ownership::marked_release(live).is_none())
    }

    /// The merge patch that gives the object to its new owner. Its fields go along, so that the next apply removes
    /// those that the new manifest lacks.
    fn new_marks(
        &self,
        object: &Object,
        live: &Value,
        release: Option<&ReleaseId>,
        source: Option<&InstalledRelease>,
    ) -> Value {
        // With the version, the server refuses the patch if the field managers have changed since they were read.
        let mut patch = json!({"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}});
        match release.filter(|_| object.role == ObjectRole::Chart) {
            Some(id) => ownership::mark(&mut patch, id),
            None => ownership::unmark(&mut patch),
        }
        if let Some(id) = release.filter(|_| object.role == ObjectRole::Definition) {
            patch.put(&["metadata", "annotations", marks::DEFINED_BY], id.to_string());
        }
        let progress = source.map(|source| &source.progress);
        let was_found = progress.and_then(|it| it.found.as_ref()).is_some_and(|it| it.objects.contains(&object.key));
        if object.role == ObjectRole::Own && !was_found {
            patch.put(&["metadata", "labels", marks::ORB], self.env.owner.id.as_str());
        }
        if progress.is_some_and(|progress| progress.hides(&object.key)) {
            patch.put(&["metadata", "annotations", marks::SENSITIVE], "true");
        }
        let old = if object.role == ObjectRole::Own { apply_method::MANAGER } else { marks::MANAGER };
        if let Some(entries) = managers::transferred(live, old, object.manager()) {
            patch.put(&["metadata", "managedFields"], entries);
        } else {
            patch.take_at(&["metadata", "resourceVersion"]);
        }
        patch
    }
}
