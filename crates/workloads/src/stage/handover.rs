//! Adopts and detaches workloads. Only marks are touched, so no object is made anew and no pod restarts.
//!
//! The marks change in a round of their own, before the inventory does: an adopted object is recorded only once it is
//! ours, and a detached one is forgotten only once it is not.

use orbiter_engine::plan::Action;
use serde_json::{Value, json};

use super::compare::{ObjectState, WorkloadState};
use super::inventory::WorkloadRecord;
use super::plan::{NextStep, WorkloadPlanner};
use super::reason::WorkloadWait;
use super::step::{WorkloadStep, WorkloadTask};
use crate::helm::observe::address;
use crate::helm::ownership;
use crate::helm::plan::ReleaseId;
use crate::object::{ObjectKey, ObjectRole, marks, owners};
use crate::rollout;

impl WorkloadPlanner<'_> {
    /// Takes over the parts of the workload that have another owner. Until then the workload gets no other step.
    pub fn adoption_step(&self, workload: &WorkloadState) -> NextStep {
        let (orb, record) = (&self.env.owner.id, self.records.get(workload.name()));
        let release = workload.release.as_ref().map(|release| &release.id);
        let mut step = WorkloadStep::new(workload.name(), WorkloadRecord::default());
        self.adopt_from_flux(workload, &mut step);
        let foreign = workload.items.iter().filter(|item| item.is_foreign && item.object.role != ObjectRole::Hook);
        for ObjectState { object, change, .. } in foreign {
            let key = &object.key;
            let Some(live) = self.live.get(key) else { continue };
            let owner = match (marks::other_owner(live, orb), owners::tool(live, &object.body)) {
                (None, None) => continue,
                // Without this, two orbs that both say `adopt` would take the object from each other for ever.
                (Some(_), _) if record.is_some_and(|record| record.objects.contains(key)) => {
                    return Err(WorkloadWait::AdoptedAway(key.to_string()));
                }
                (Some(_), _) => "another orb",
                (None, Some(tool)) if workload.entry.flags.adopt => tool,
                (None, Some(tool)) => return Err(WorkloadWait::Foreign { key: key.clone(), tool }),
            };
            let mut patch = owners::adoption(live, &object.body, orb);
            // Helm refuses an existing object that lacks these marks.
            if object.role == ObjectRole::Chart
                && let Some(id) = release
            {
                ownership::mark(&mut patch, id);
                owners::pass_fields_to_helm(&mut patch, live);
            }
            // The action shows the diff of the next round's apply, which a plan could not show otherwise.
            let diff = change.as_ref().and_then(|change| change.action.diff.clone());
            let action = Action { diff, ..Action::safe(format!("adopt {key} from {owner}")) };
            self.patch(&mut step, action, (key, live), patch)?;
        }
        let Some(id) = release else { return Ok(step.unless_empty()) };
        let history = &self.installed(id)?.history;
        if history.other_owner(orb).is_some()
            && let Some(latest) = history.latest()
        {
            if record.is_some_and(|record| record.releases.contains_key(id)) {
                return Err(WorkloadWait::AdoptedAway(format!("the release {id}")));
            }
            let action = Action::safe(format!("adopt the release {id} from another orb"));
            step.push(action, set_owner(id, latest.number, Some(orb.as_str())));
        }
        Ok(step.unless_empty())
    }

    /// Takes the marks off the workload's objects, and once that is done drops its record.
    pub fn detach_step(&self, name: &str, record: &WorkloadRecord) -> Result<WorkloadStep, WorkloadWait> {
        // Only the inventory knows which routes lead to the new revision, and how to undo that.
        if rollout::is_under_way(&record.strategy_state) {
            return Err(WorkloadWait::DetachedMidRollout);
        }
        let (orb, mut step) = (&self.env.owner.id, WorkloadStep::new(name, WorkloadRecord::default()));
        // An object that another workload has in the tree belongs to that workload now.
        for key in record.objects.iter().filter(|key| !self.desired.contains_key(key)) {
            if self.live.unknown.contains_key(&key.kind) {
                return Err(WorkloadWait::Uncertain(key.kind.clone()));
            }
            if let Some(live) = self.live.get(key).filter(|live| marks::is_ours(live, orb)) {
                self.patch(&mut step, Action::safe(format!("detach {key}")), (key, live), owners::detachment(live))?;
            }
        }
        for id in record.releases.keys().filter(|id| self.owner_of(id).is_none()) {
            let ours = self.installed(id)?.history.0.values().filter(|it| it.owner.as_deref() == Some(orb.as_str()));
            let patches: Vec<_> = ours.map(|revision| set_owner(id, revision.number, None)).collect();
            if !patches.is_empty() {
                step.actions.push(Action::safe(format!("detach the release {id}")));
                step.tasks.extend(patches);
            }
        }
        if step.actions.is_empty() {
            step.tasks.push(self.drop_originals(record, &WorkloadRecord::default()));
            step.push(Action::safe("drop the inventory"), WorkloadTask::Record);
        }
        Ok(step)
    }

    /// The patch holds the observed list of field managers, so it applies only to the observed version of the object.
    fn patch(
        &self,
        step: &mut WorkloadStep,
        action: Action,
        (key, live): (&ObjectKey, &Value),
        patch: Value,
    ) -> Result<(), WorkloadWait> {
        if marks::is_paused(live) {
            return Err(WorkloadWait::PausedObject(key.clone()));
        }
        if let Some(address) = self.live.address(key) {
            let version = json!({"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}});
            step.push(action, WorkloadTask::PatchUnchanged(address, version, patch));
        }
        Ok(())
    }
}

fn set_owner(id: &ReleaseId, revision: u64, orb: Option<&str>) -> WorkloadTask {
    WorkloadTask::Patch(address(id, revision), json!({"metadata": {"labels": {marks::ORB: orb}}}))
}
