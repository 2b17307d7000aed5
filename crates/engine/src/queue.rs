//! A queue runs the steps of one target, in order. The executor keeps the queues, and rounds read them.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::disruption::Disruption;
use crate::disruption::trial::StepOutcome;
use crate::names::{Name, TreePath};
use crate::plan::{Target, TargetError};
use crate::report::StepLine;

/// A logical clock that advances whenever a queue ends. It orders steps against queries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(u64);

impl Tick {
    pub fn advance(&mut self) {
        self.0 += 1;
    }
}

/// A target, made unique in the orb.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QueueId {
    Machine(Name),
    Part(TreePath, String),
}

impl QueueId {
    pub fn of(path: &TreePath, target: &Target) -> Self {
        match target {
            Target::Machine(name) => Self::Machine(name.clone()),
            Target::Part(part) => Self::Part(path.clone(), part.clone()),
        }
    }

    pub fn target(&self) -> Target {
        match self {
            Self::Machine(name) => name.into(),
            Self::Part(_, part) => Target::part(part),
        }
    }
}

pub type StepQueues = BTreeMap<QueueId, StepQueue>;

#[derive(Clone)]
pub struct StepQueue {
    /// The tree entry whose step ran last.
    pub path: TreePath,
    pub ended: Tick,
    /// The step under way.
    pub running: Option<Vec<StepLine>>,
    /// The largest disruption among the steps of the current or last run.
    pub disrupts: Disruption,
    pub failure: Option<StepFailure>,
    /// What the last run found out about the attempt with this id.
    pub outcome: Option<(String, StepOutcome)>,
    /// A script that prints the log of the last step, if that step failed and named one.
    pub log: Option<String>,
    /// The service that failed the last step by not staying running.
    pub service: Option<String>,
}

impl StepQueue {
    pub fn was_busy_since(&self, tick: Tick) -> bool {
        self.running.is_some() || self.ended > tick
    }
}

#[derive(Clone)]
pub struct StepFailure {
    pub error: TargetError,
    pub disrupts: Disruption,
    pub attempts: u32,
    pub retry_at: Instant,
    /// Whether `retry_at` had come when the queues were read.
    pub is_due: bool,
}
