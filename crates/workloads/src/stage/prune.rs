//! Removes what the inventory lists and the tree no longer has. It acts only when all that is involved is known.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use orbiter_engine::code::Code;
use orbiter_engine::plan::{Action, Target};
use orbiter_kube::ObjectAddress;
use serde_json::Value;

use super::inventory::WorkloadRecord;
use super::leaving::{PruneDecision, PrunedRecord};
use super::order;
use super::original::key_of_release;
use super::plan::WorkloadPlanner;
use super::reason::WorkloadWait;
use super::step::{WorkloadStep, WorkloadTask};
use crate::error::WorkloadError;
use crate::object::{ObjectKey, pod_spec};
use crate::strategy::Teardown;

/// The decisions on one record.
#[derive(Default)]
struct Removals {
    step: WorkloadStep,
    deleted: Vec<(ObjectAddress, String)>,
    /// Each may have to wait for consent, which must not hold up the others, so each gets a step of its own.
    lossy: Vec<(Target, Action, WorkloadTask)>,
    waits: Vec<WorkloadWait>,
    notices: Vec<String>,
}

impl Removals {
    fn add(&mut self, name: String, decision: PruneDecision) {
        use PruneDecision::*;
        match decision {
            Keep | Forget => {}
            KeepWithNotice(text) => self.notices.push(text),
            Wait(reason) => self.waits.push(reason),
            Remove(action, task) if !action.losses.is_empty() => self.lossy.push((Target::part(name), action, task)),
            Remove(action, WorkloadTask::Delete(objects)) => {
                self.step.actions.push(action);
                self.deleted.extend(objects);
            }
            Remove(action, task) | Restore(action, task) => self.step.push(action, task),
        }
    }
}

impl<'a> WorkloadPlanner<'a> {
    /// `idle` are the workloads that are fully applied and have no step, whose records are free to change.
    pub fn prune(&mut self, idle: &BTreeSet<&str>) {
        let has_step = |name: &str| self.plan.steps.iter().any(|step| step.path.name() == name);
        let is_applying = self.workloads.keys().any(|name| !self.is_paused(name) && has_step(name));
        for (workload, record) in self.records {
            match order::entry(self.set, workload) {
                Some(entry) if entry.flags.detach => match self.detach_step(workload, record) {
                    Ok(step) => self.step(&entry.path, Target::whole(), step),
                    Err(reason) => self.wait(&entry.path, &reason),
                },
                Some(entry) if !entry.flags.destroy && !idle.contains(workload.as_str()) => {}
                Some(_) => self.prune_record(workload, record, false),
                None => match self.pause_of_departed(workload) {
                    Some(reason) => self.plan.wait(&self.set.cluster, Target::part(workload), &reason),
                    None if self.has_successor(workload, record) => {}
                    None => self.prune_record(workload, record, is_applying),
                },
            }
        }
    }

    /// With `applies_first`, nothing is removed, since another workload's step may be about to take objects over.
    fn prune_record(&mut self, workload: &'a str, record: &'a WorkloadRecord, applies_first: bool) {
        let entry = order::entry(self.set, workload);
        let (path, target) =
            entry.map_or((&self.set.cluster, Target::part(workload)), |it| (&it.path, Target::whole()));
        // A workload that has left the tree no longer says what it depends on, so any other such one may be its operator.
        let is_peer = |(name, other): &(&String, &WorkloadRecord)| {
            let has_left = entry.is_none() && order::entry(self.set, name).is_none();
            *name == workload || has_left && !other.network && self.pause_of_departed(name).is_none()
        };
        let peers = self.records.range::<str, _>(match entry {
            Some(_) => (Included(workload), Included(workload)),
            None => (Unbounded, Unbounded),
        });
        let finalizing = peers.filter(is_peer).find_map(|(name, other)| self.first_finalizing(name, other));
        let destroy = entry.is_some_and(|entry| entry.flags.destroy);
        let source = PrunedRecord { workload, entry, record, destroy, finalizing };
        let teardown = match self.observed.teardowns.get(workload) {
            _ if !record.has_strategy || entry.is_some() && !destroy => Ok(None),
            Some(Ok(observed)) => observed.decide(&self.live.catalog).map(Some).map_err(WorkloadError::from),
            Some(Err(error)) => Err(error.clone()),
            None => return self.plan.wait(path, target, &WorkloadWait::NotObserved),
        };
        let Removals { mut step, deleted, lossy, waits, notices } = match teardown {
            Ok(teardown) => self.removals(&source, teardown),
            Err(error) => return self.plan.error(path, target, Code::WorkloadInvalid, error),
        };
        for (kind, cause) in
            self.live.unknown.iter().filter(|(it, _)| record.objects.iter().any(|key| key.kind == **it))
        {
            let message = format!("cannot list {kind}: {cause}; check the cluster and the kubeconfig's rights");
            self.plan.error(path, target.clone(), Code::ObjectsUnreadable, message);
        }
        notices.into_iter().for_each(|text| self.plan.notice(path, target.clone(), text));

        let removes = !step.actions.is_empty() || !lossy.is_empty();
        let record_changes = step.record != *record;
        let obstacle = match self.first_unknown_to_prune() {
            Some(what) if removes || record_changes => Some(WorkloadWait::Uncertain(what)),
            _ if !removes => None,
            _ if applies_first => Some(WorkloadWait::AppliesFirst),
            _ => self.destroy_obstacle(&source),
        };
        if let Some(reason) = obstacle {
            return self.plan.wait(path, target, &reason);
        }
        step.tasks.extend([WorkloadTask::Delete(deleted), self.drop_originals(record, &step.record)]);
        if record_changes {
            step.tasks.push(WorkloadTask::Record);
            if step.actions.is_empty() {
                step.actions.push(Action::safe("update the inventory"));
            }
        }
        match step.unless_empty() {
            Some(step) => self.step(path, target, step),
            None => waits.iter().for_each(|reason| self.plan.wait(path, target.clone(), reason)),
        }
        for (target, action, task) in lossy {
            let mut step = WorkloadStep::new(workload, record.clone());
            step.push(action, task);
            self.step(path, target, step);
        }
    }

    fn removals(&self, source: &PrunedRecord<'a>, teardown: Option<Teardown>) -> Removals {
        let record = source.record;
        let mut all = Removals { step: WorkloadStep::new(source.workload, record.clone()), ..Removals::default() };
        if let Some(teardown) = &teardown {
            all.step.push_strategy(&teardown.actions);
            all.waits.extend(teardown.wait.clone().map(WorkloadWait::Strategy));
            // Objects that outlive their tree entry still need the teardown, should the entry come back to be destroyed.
            if teardown.is_done() && (source.destroy || record.objects.is_empty()) {
                (all.step.record.has_strategy, all.step.record.strategy_state) = (false, Value::Null);
            }
        }
        for id in record.releases.keys() {
            match self.decide_release(source, id).unwrap_or_else(PruneDecision::Wait) {
                PruneDecision::Forget => drop(all.step.record.releases.remove(id)),
                decision => all.add(format!("release {id}"), decision),
            }
        }
        if teardown.is_some_and(|teardown| teardown.holds_objects) {
            return all;
        }
        for key in &record.objects {
            let decision = self.decide_object(source, key).unwrap_or_else(PruneDecision::Wait);
            if matches!(decision, PruneDecision::Forget | PruneDecision::Restore(..)) {
                all.step.record.objects.remove(key);
            }
            all.add(key.to_string(), decision);
        }
        all
    }

    /// Drops the originals that nobody needs once the record has gone from `old` to `new`.
    pub fn drop_originals(&self, old: &WorkloadRecord, new: &WorkloadRecord) -> WorkloadTask {
        let objects = old.objects.difference(&new.objects).filter(|key| !self.desired.contains_key(key));
        let releases = old.releases.keys().filter(|id| !new.releases.contains_key(id) && self.owner_of(id).is_none());
        WorkloadTask::DropOriginals(objects.cloned().chain(releases.map(key_of_release)).collect())
    }

    /// A workload is destroyed after those that depend on it, and the network after those that run pods.
    fn destroy_obstacle(&self, source: &PrunedRecord<'_>) -> Option<WorkloadWait> {
        let mut others = self.set.entries.iter().filter(|other| source.destroy && other.path.name() != source.workload);
        others.find_map(|other| {
            let (name, is_leaving) = (other.path.name(), other.flags.destroy && !other.flags.paused);
            let record = self.records.get(name)?;
            let has_pods = |key: &ObjectKey| pod_spec(&key.kind, &Value::Null).is_some();
            let runs_pods = !record.releases.is_empty() || record.objects.iter().any(has_pods);
            let uses_network = source.record.network
                && !record.network
                && is_leaving
                && runs_pods
                && !order::dependencies(self.set, source.workload).contains(name);
            // A workload that has only namespaces and definitions left is not waited for, since those go last.
            let has_more = !record.releases.is_empty()
                || record.has_strategy
                || record.objects.iter().any(|key| !key.has_contents());
            let depends =
                has_more && other.adapted.blueprint.depends_on.iter().any(|it| it.as_str() == source.workload);
            let (what, by) = (source.workload.to_owned(), name.to_owned());
            (depends || uses_network).then_some(WorkloadWait::StillNeeded { what, by, is_leaving })
        })
    }
}
