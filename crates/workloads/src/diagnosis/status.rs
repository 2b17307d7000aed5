//! What is wrong with a pod, by its status alone.

use serde_json::Value;

use super::nodes::Nodes;
use crate::object::health::{condition, has_pod_ended};
use crate::object::{Json, is_terminating};

const PULL_FAILURES: [&str; 5] =
    ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError"];
/// A container waits for these reasons while nothing is known to be wrong with it.
const STARTING: [&str; 2] = ["ContainerCreating", "PodInitializing"];

/// A `container` is the entry for that container in the pod's status.
#[derive(Debug, PartialEq)]
pub enum PodTrouble<'a> {
    /// The Node of this name is not Ready, so the pod's status may be out of date.
    NodeDown(&'a str),
    /// With the scheduler's message, which is empty until it has tried.
    Unscheduled(&'a str),
    PullFailed {
        container: &'a Value,
    },
    /// The kubelet cannot create or start the container.
    Refused {
        container: &'a Value,
    },
    /// `end` is the `terminated` state of its last run.
    Exited {
        container: &'a Value,
        end: &'a Value,
    },
    Unready {
        container: &'a Value,
    },
    NotStarted,
}

impl<'a> PodTrouble<'a> {
    pub fn of(pod: &'a Value, nodes: &Nodes) -> Option<Self> {
        let (status, node) = (&pod["status"], pod["spec"]["nodeName"].text());
        if !has_pod_ended(pod) && nodes.is_down(node) {
            return Some(Self::NodeDown(node));
        }
        if status["phase"] == "Succeeded" || is_terminating(pod) || condition(pod, "Ready", "True").is_some() {
            return None;
        }
        if node.is_empty() {
            return Some(Self::Unscheduled(
                condition(pod, "PodScheduled", "False").map_or("", |it| it["message"].text()),
            ));
        }
        // Init containers run first, and the others wait for them.
        let containers = status["initContainerStatuses"].items().iter().chain(status["containerStatuses"].items());
        let troubles: Vec<_> = containers.filter(|it| it["ready"] != true).filter_map(Self::of_container).collect();
        let first_broken = troubles.into_iter().min_by_key(|trouble| matches!(trouble, Self::Unready { .. }));
        Some(first_broken.unwrap_or(Self::NotStarted))
    }

    fn of_container(container: &'a Value) -> Option<Self> {
        let (state, earlier) = (&container["state"], container["lastState"].get("terminated"));
        match (state["waiting"]["reason"].as_str(), state.get("terminated"), earlier) {
            (Some(reason), ..) if PULL_FAILURES.contains(&reason) => Some(Self::PullFailed { container }),
            (Some("CrashLoopBackOff"), _, Some(end)) => Some(Self::Exited { container, end }),
            (Some(reason), ..) => (!STARTING.contains(&reason)).then_some(Self::Refused { container }),
            (None, Some(end), None) if end["exitCode"] == 0 => None,
            (None, Some(end), _) => Some(Self::Exited { container, end }),
            (None, None, Some(end)) if was_short(end) => Some(Self::Exited { container, end }),
            (None, None, _) => Some(Self::Unready { container }),
        }
    }

    /// Pods whose troubles are of the same kind are likely to have the same cause.
    pub fn kind(&self) -> (&'static str, &'a str) {
        match *self {
            Self::NodeDown(node) => ("node down", node),
            Self::Unscheduled(message) => ("unscheduled", message),
            Self::PullFailed { container } => ("pull failed", container["image"].text()),
            Self::Refused { container } => ("refused", container["name"].text()),
            Self::Exited { container, .. } => ("exited", container["name"].text()),
            Self::Unready { container } => ("unready", container["name"].text()),
            Self::NotStarted => ("not started", ""),
        }
    }
}

/// Whether a run was part of a crash loop. The kubelet forgets its back-off once a container has run for ten minutes.
fn was_short(end: &Value) -> bool {
    let [started, finished] = ["startedAt", "finishedAt"].map(|key| end[key].text().parse::<jiff::Timestamp>().ok());
    started.zip(finished).is_none_or(|(started, finished)| finished.duration_since(started).as_mins() < 10)
}
