//! The state of an orb as `--json`, `/status` and the state branch show it. All text in it is scrubbed.

use serde::{Deserialize, Serialize};

use crate::names::NodePath;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Converged,
    #[default]
    Pending,
    Blocked,
    Failed,
}

/// On a machine, anything but `Safe` must pass the gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Impact {
    Safe,
    /// Takes something out of service for a while.
    Disruptive,
    /// Removes something for good. The gate counts quorum as it will be without the machine.
    Destructive,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub commit: String,
    pub state: State,
    pub steps: Vec<StepLine>,
    pub waiting: Vec<WaitingLine>,
    pub errors: Vec<MessageLine>,
    pub notices: Vec<MessageLine>,
    pub nodes: Vec<NodeLine>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepLine {
    pub node: NodePath,
    pub target: String,
    pub action: String,
    pub impact: Impact,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingLine {
    pub node: NodePath,
    pub target: String,
    pub reason: String,
    pub blocked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageLine {
    pub node: NodePath,
    pub target: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeLine {
    pub node: NodePath,
    pub kind: String,
    pub state: State,
    pub summary: String,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Converged => "converged",
            Self::Pending => "pending",
            Self::Blocked => "blocked",
            Self::Failed => "failed",
        }
    }
}
