//! What the planner hands to the executor: one step of one workload, as plain data.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use orbiter_engine::plan::Action;
use orbiter_kube::{Discovery, ObjectAddress};
use serde_json::Value;

use super::inventory::WorkloadRecord;
use crate::blueprint::HelmRelease;
use crate::helm::apply_method::ApplyMethod;
use crate::helm::observe::FluxRelease;
use crate::helm::plan::{ReleaseId, ReleaseProgress};
use crate::object::{Object, ObjectKey};
use crate::strategy::StrategyAction;

/// One step: the actions that the plan shows, and the tasks that carry them out, in order.
#[derive(Default)]
pub struct WorkloadStep {
    pub workload: String,
    pub record: WorkloadRecord,
    pub actions: Vec<Action>,
    pub tasks: Vec<WorkloadTask>,
}

impl WorkloadStep {
    pub fn new(workload: &str, record: WorkloadRecord) -> Self {
        Self { workload: workload.to_owned(), record, ..Self::default() }
    }

    pub fn push(&mut self, action: Action, task: WorkloadTask) {
        self.actions.push(action);
        self.tasks.push(task);
    }

    pub fn push_strategy(&mut self, actions: &[StrategyAction]) {
        for it in actions {
            self.push(it.action.clone(), WorkloadTask::Strategy(it.clone()));
        }
    }

    pub fn unless_empty(self) -> Option<Self> {
        (!self.actions.is_empty()).then_some(self)
    }
}

pub enum WorkloadTask {
    /// Writes the step's record.
    Record,
    /// Removes the record of a workload's former name.
    DropRecord(String),
    /// Saves the object at the address as the key's original.
    SaveOriginal(ObjectKey, ObjectAddress),
    RestoreObject(ObjectKey, ObjectAddress),
    RestoreRelease(ReleaseId, u64),
    DropOriginals(Vec<ObjectKey>),
    /// Edits the field managers, so that the apply which follows removes and keeps the right fields.
    PrepareManagers {
        object: Object,
        address: ObjectAddress,
        is_autoscaled: bool,
    },
    /// Stops the step if the server would refuse this body, which stands in for the object.
    DryRun(Object, ObjectAddress, Value),
    /// Each object with the body to send.
    Apply(Vec<(Object, Value)>, Discovery),
    Patch(ObjectAddress, Value),
    /// The patch holds only for the object's version that the metadata names. After a change it is planned anew.
    PatchUnchanged(ObjectAddress, Value, Value),
    Strategy(StrategyAction),
    /// Each object with its uid.
    Delete(Vec<(ObjectAddress, String)>),
    Upgrade(ReleaseUpgrade),
    Release(ReleaseTask),
    Recover(ReleaseId, u64),
    Uninstall(ReleaseId),
}

pub enum ReleaseTask {
    AdoptFromFlux(ReleaseId, FluxRelease),
    /// Applies objects of the chart's `crds` folders.
    Define(ReleaseId, Vec<Object>),
    /// Applies objects of the stored release, then records this progress.
    Repair(ReleaseId, Vec<Object>, Box<ReleaseProgress>),
    /// Takes objects out of these revisions.
    Disown(ReleaseId, BTreeSet<u64>, Vec<ObjectKey>),
    /// To this revision, within this time.
    Rollback(ReleaseId, u64, Duration),
}

pub struct ReleaseUpgrade {
    pub id: ReleaseId,
    pub release: Arc<HelmRelease>,
    pub method: ApplyMethod,
    /// These objects hold data, and must still be in the release afterwards.
    pub protected: Vec<ObjectKey>,
    /// The chart's Secrets, as the plan rendered them.
    pub secrets: Vec<Object>,
}
