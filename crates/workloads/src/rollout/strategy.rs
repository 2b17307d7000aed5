//! A rollout as the planner takes it. Canary and blue-green are both one list of steps.

use std::time::Duration;

use jiff::Timestamp;

use super::check::Check;
use super::route::{HeaderRoute, Selector, Traffic};
use super::spec::Approval;
use crate::object::Key;

pub const DEADLINE: Duration = Duration::from_mins(10);
pub const SCALE_DOWN_DELAY: Duration = Duration::from_secs(30);
const PREVIEW: &str = "preview";

pub struct Strategy {
    pub style: Style,
    pub route: Option<Selector>,
    /// They begin with `Start`, hold one `Switch` and end with `Linger`.
    pub steps: Vec<Step>,
    pub deadline: Duration,
    pub delay: Duration,
    pub approval: Option<Approval>,
    pub retry_after: Option<Timestamp>,
    /// Of `rollout` as it is written, without `approve` and `retryAfter`.
    pub digest: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Canary,
    BlueGreen { preview_replicas: Option<u64> },
}

impl Style {
    /// What the new revision's Deployment and Service have after the app's name, and their pods as a label.
    pub fn track(self) -> &'static str {
        match self {
            Self::Canary => "canary",
            Self::BlueGreen { .. } => PREVIEW,
        }
    }
}

/// The track that the app's Service is switched to. It goes by the copy, which outlasts a change of strategy.
pub fn switches_to(copy: &Key) -> Option<&'static str> {
    copy.name.ends_with(PREVIEW).then_some(PREVIEW)
}

pub struct Step {
    pub task: Task,
    /// From 1, among those that the tree lists.
    pub number: Option<usize>,
    pub digest: String,
}

pub enum Task {
    /// The first pods of the new revision become ready.
    Start,
    Weight(u8),
    /// No matches end the route of that name.
    Header(HeaderRoute),
    Check(Check),
    Pause(Duration),
    Approval,
    /// The new revision gets all traffic.
    Switch,
    /// The old version stays for the scale-down delay.
    Linger,
}

impl Task {
    /// Whether it is done once the pods are ready and the traffic is as it says.
    pub fn shifts(&self) -> bool {
        matches!(self, Self::Start | Self::Weight(_) | Self::Header(_) | Self::Switch)
    }
}

impl Strategy {
    /// Once the first `count` steps are in force.
    pub fn traffic(&self, count: usize) -> Traffic {
        let mut traffic = Traffic::default();
        for step in self.steps.iter().take(count) {
            match &step.task {
                Task::Weight(weight) => traffic.weight = *weight,
                Task::Switch => traffic = Traffic::ALL,
                Task::Header(route) => {
                    traffic.headers.retain(|earlier| earlier.name != route.name);
                    traffic.headers.extend((!route.matches.is_empty()).then(|| route.clone()));
                }
                _ => {}
            }
        }
        traffic
    }

    /// How many pods the new revision needs at a step, if the app has `full`.
    pub fn replicas(&self, step: usize, full: u64) -> u64 {
        let weight = u64::from(self.traffic(step + 1).weight);
        match self.style {
            Style::BlueGreen { preview_replicas } if weight == 0 => preview_replicas.unwrap_or(full),
            _ => (full * weight).div_ceil(100),
        }
        .max(1)
    }

    /// Such as `step 2 of 5`.
    pub fn name_of(&self, step: &Step) -> String {
        match (step.number, &step.task) {
            (Some(number), _) => {
                format!("step {number} of {}", self.steps.iter().filter(|it| it.number.is_some()).count())
            }
            (_, Task::Start) => "the start".to_owned(),
            (_, Task::Switch) => "the switch".to_owned(),
            _ => "the scale-down delay".to_owned(),
        }
    }
}
