//! Decides what becomes of each build and of Temporal's routing. No I/O, no clock and no stored progress.

mod address;
mod builds;
mod reason;
mod routing;
mod teardown;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use orbiter_engine::plan::{Action, Impact};
pub use reason::WorkerWait;
pub use teardown::tear_down;

use super::spec::{Sunset, TemporalStep, TemporalStrategy};
use super::state::{BuildId, ObservedWorker};

/// The spec, as far as it concerns the planner.
pub struct WorkerPolicy {
    pub target: BuildId,
    pub replicas: Option<u16>,
    pub strategy: TemporalStrategy,
    pub steps: Vec<TemporalStep>,
    pub has_gate: bool,
    pub sunset: Sunset,
}

pub struct WorkerPlanner<'a> {
    pub policy: &'a WorkerPolicy,
    pub observed: &'a ObservedWorker,
    /// Orbiter's name as the manager.
    pub identity: &'a str,
    pub now: Timestamp,
}

#[derive(Default)]
pub struct WorkerDecision {
    /// A build that is not here is neither applied nor pruned.
    pub sizes: BTreeMap<BuildId, Size>,
    /// The old builds that do not get the tree's connection yet.
    pub keep_connection: BTreeSet<BuildId>,
    pub changes: Vec<TemporalChange>,
    pub wait: Option<WorkerWait>,
    pub notices: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Exactly(u16),
    /// Whatever the Deployment's manifest says, which may be nothing.
    AsWritten,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TemporalChange {
    StartGate {
        build: BuildId,
        queue: String,
    },
    Ramp(BuildId, u8),
    ClearRamp,
    MakeCurrent(BuildId),
    UnsetCurrent,
    ReleaseManager,
    /// Deletes the build's version in Temporal, as far as that is allowed, and then its Deployment.
    Remove(BuildId),
    Stop(BuildId),
    DeleteVersion(BuildId),
    DeleteWorkerDeployment,
}

impl TemporalChange {
    pub fn action(&self) -> Action {
        let destructive = |text: String| Action::new(Impact::Destructive, text);
        match self {
            Self::StartGate { build, queue } => Action::safe(format!("start the gate of {build} on the queue {queue}")),
            Self::Ramp(build, percentage) => Action::safe(format!("ramp {build} to {percentage}%")),
            Self::ClearRamp => Action::safe("clear the ramp"),
            Self::MakeCurrent(build) => Action::safe(format!("make {build} current")),
            Self::UnsetCurrent => Action::new(Impact::Disruptive, "give no build new workflows"),
            Self::ReleaseManager => Action::safe("give up the manager identity"),
            Self::Remove(build) => destructive(format!("delete the build {build}")),
            Self::Stop(build) => Action::new(Impact::Disruptive, format!("stop the workers of {build}")),
            Self::DeleteVersion(build) => destructive(format!("delete the version {build} in Temporal")),
            Self::DeleteWorkerDeployment => destructive("delete the worker deployment in Temporal".to_owned()),
        }
    }
}

impl WorkerPlanner<'_> {
    pub fn plan(&self) -> WorkerDecision {
        let mut decision = WorkerDecision::default();
        self.route(&mut decision);
        self.size_builds(&mut decision);
        self.hold_address(&mut decision);
        decision
    }
}
