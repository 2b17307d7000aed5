//! Workloads that were renamed. A pause, a rollout and a release stay with the objects.

use orbiter_engine::plan::Action;

use super::compare::WorkloadState;
use super::inventory::WorkloadRecord;
use super::order;
use super::plan::{NextStep, WorkloadPlanner};
use super::reason::WorkloadWait;
use super::step::{WorkloadStep, WorkloadTask};
use crate::helm::plan::ReleaseId;
use crate::object::{DEPLOYMENT, ObjectKey, kind_of};

/// Whether the two releases differ only in the name that each has from its workload.
pub fn is_same_but_for_name((old, old_id): (&str, &ReleaseId), (new, new_id): (&str, &ReleaseId)) -> bool {
    old_id.name == old && new_id.name == new && old_id.namespace == new_id.namespace
}

impl WorkloadPlanner<'_> {
    /// `orbiter pause` names a path, and holds that workload's objects also after the path has left the tree.
    pub fn pause_of_departed(&self, name: &str) -> Option<WorkloadWait> {
        let path = self.path_of(name);
        let hold = self.env.stored.pauses.get(path.as_str())?;
        hold.until.is_none_or(|end| self.env.now < end).then_some(WorkloadWait::PausedAsBefore(path))
    }

    /// Takes over the inventory of a workload that has left the tree and that this one continues.
    pub fn rename_step(&self, workload: &WorkloadState) -> NextStep {
        for (old, record) in self.records.iter().filter(|(name, _)| order::entry(self.set, name).is_none()) {
            let shares = workload.objects().any(|object| record.objects.contains(&object.key))
                || workload.release.as_ref().is_some_and(|release| record.releases.contains_key(&release.id));
            let continues_rollout = self.continues_rollout(workload, record);
            if shares || continues_rollout {
                self.pause_of_departed(old).map_or(Ok(()), Err)?;
            }
            if let Some(id) = record.releases.keys().find(|id| self.would_replace(workload, old, id)) {
                return Err(WorkloadWait::ReleaseRenamed(id.clone()));
            }
            if continues_rollout {
                let mut step = WorkloadStep::new(workload.name(), record.clone());
                step.push(Action::safe(format!("take over the inventory of {old}")), WorkloadTask::Record);
                step.tasks.push(WorkloadTask::DropRecord(old.clone()));
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    /// Whether a workload of the tree is about to get this departed one's inventory, or has its release in effect.
    pub fn has_successor(&self, name: &str, record: &WorkloadRecord) -> bool {
        self.workloads.values().any(|workload| {
            self.continues_rollout(workload, record)
                || record.releases.keys().any(|id| self.would_replace(workload, name, id))
        })
    }

    /// The strategy's stored state says how far a rollout has come and which revision has failed, so it must move too.
    fn continues_rollout(&self, workload: &WorkloadState, record: &WorkloadRecord) -> bool {
        let blueprint = &workload.entry.adapted.blueprint;
        let deployments = blueprint.manifests.iter().filter(|it| kind_of(&it.body) == DEPLOYMENT);
        let mut keys = deployments
            .map(|it| ObjectKey { namespace: blueprint.namespace.clone(), ..ObjectKey::listed(DEPLOYMENT, &it.body) });
        workload.decision.is_some()
            && !record.strategy_state.is_null()
            && self.records.get(workload.name()).is_none_or(|own| own == record)
            && keys.any(|key| record.objects.contains(&key))
    }

    /// Whether the workload would install a copy of the departed workload's release, with new passwords and volumes.
    fn would_replace(&self, workload: &WorkloadState, old: &str, id: &ReleaseId) -> bool {
        let installed = |id: &ReleaseId| self.installed(id).ok().filter(|it| it.history.latest().is_some());
        let (Some(new), Some(running)) = (&workload.release, installed(id)) else { return false };
        // The chart's version or its values may have changed along with the name.
        let is_rendered = |key: &ObjectKey| {
            let names = [key.name.replacen(old, &new.id.name, 1), key.name.replace(old, &new.id.name)];
            workload.objects().any(|it| it.key.kind == key.kind && names.contains(&it.key.name))
        };
        let has_same_objects = || running.parts().next().is_some() && running.parts().all(|it| is_rendered(&it.key));
        is_same_but_for_name((old, id), (workload.name(), &new.id))
            && installed(&new.id).is_none()
            && self.owner_of(id).is_none()
            && (running.progress.runs(&new.inputs, &running.history) || has_same_objects())
    }
}
