//! The state of an orb as `--json`, `/status` and the state branch show it. All text in it is scrubbed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::code::Code;
use crate::evidence::Finding;
use crate::names::TreePath;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Converged,
    #[default]
    Pending,
    Blocked,
    /// Something that once worked has stopped working.
    Degraded,
    Failed,
}

/// How a step is shown to the reader of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Impact {
    Safe,
    /// Takes something out of service for a while.
    Disruptive,
    /// Removes something for good.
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
    #[serde(rename = "nodes")]
    pub entries: Vec<EntryLine>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<TrialLine>,
    /// What the waits and errors come down to. See [`Self::find_causes`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<RootCause>,
}

impl Report {
    /// The report as the state branch may have it. Evidence quotes logs, which may hold anything, and the branch is
    /// kept for ever. Findings change from one round to the next, and would flood its history.
    pub fn without_evidence(mut self) -> Self {
        self.causes.clear();
        for line in &mut self.waiting {
            (line.step, line.evidence, line.because) = Default::default();
        }
        for line in self.errors.iter_mut().chain(&mut self.notices) {
            (line.evidence, line.because) = Default::default();
        }
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepLine {
    #[serde(rename = "node")]
    pub path: TreePath,
    pub target: String,
    pub action: String,
    pub impact: Impact,
    /// The copies of a step for many machines share it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingLine {
    #[serde(rename = "node")]
    pub path: TreePath,
    pub target: String,
    pub reason: String,
    pub blocked: bool,
    /// The kind of reason, such as `window-closed`.
    #[serde(default)]
    pub code: String,
    /// The machines and tree entries that the target waits on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on: Vec<String>,
    /// Something that once worked has stopped working.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub degraded: bool,
    /// The service of the target that does not stay running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// The summary of the step that is held, if one is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// See [`MessageLine::evidence`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub because: Vec<Finding>,
}

impl WaitingLine {
    pub fn new(path: TreePath, target: impl Into<String>, code: &str, reason: String, blocked: bool) -> Self {
        let (target, code) = (target.into(), code.to_owned());
        let (on, degraded, service, step, evidence, because) = Default::default();
        Self { path, target, reason, blocked, code, on, degraded, service, step, evidence, because }
    }

    pub fn state(&self) -> State {
        match (self.degraded, self.blocked) {
            (true, _) => State::Degraded,
            (false, true) => State::Blocked,
            (false, false) => State::Pending,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageLine {
    #[serde(rename = "node")]
    pub path: TreePath,
    pub target: String,
    pub message: String,
    /// Every error has a code, and no notice has.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub code: String,
    /// The service that failed a step by not staying running. The wait that names it too explains the error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// The last lines of a log. They never go to the state branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub because: Vec<Finding>,
}

impl MessageLine {
    pub fn new(path: TreePath, target: impl Into<String>, message: impl Into<String>) -> Self {
        let (code, service, evidence, because) = Default::default();
        Self { path, target: target.into(), message: message.into(), code, service, evidence, because }
    }

    pub fn error(path: TreePath, target: impl Into<String>, code: Code, message: impl Into<String>) -> Self {
        Self { code: code.as_ref().to_owned(), ..Self::new(path, target, message) }
    }
}

/// A wait, an error or a finding that nothing else in the report explains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RootCause {
    #[serde(flatten)]
    pub fault: Fault,
    /// The worst state among all that it affects.
    pub state: State,
    /// The longest path that leads here, from the outermost symptom inwards. It does not include the cause itself.
    pub chain: Vec<Fault>,
    /// The place of every wait and error that leads here, including the cause's own.
    pub affects: Vec<AffectedPlace>,
}

/// A wait, an error or a finding, as one link in a chain of causes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    #[serde(rename = "node")]
    pub path: TreePath,
    /// The machines, the object or the tree entry that it is about.
    pub subject: String,
    pub code: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_step: Option<String>,
    /// It may quote a log, so it must not go into a notification or a commit status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AffectedPlace {
    #[serde(rename = "node")]
    pub path: TreePath,
    /// Empty for the entry as a whole.
    pub target: String,
}

/// The progress of one change through the machines that are to get it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialLine {
    #[serde(rename = "node")]
    pub path: TreePath,
    /// What changes, such as `/etc/sudoers.d/ops`.
    pub change: String,
    pub state: TrialState,
    /// The machine on which it will be, is being or was tried.
    pub machine: String,
    /// The other machines that still lack it, in the order in which they will get it.
    pub then: Vec<String>,
    /// In a sentence, what proves the change or how its trial ended.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrialState {
    Planned,
    Trying,
    Proven,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryLine {
    #[serde(rename = "node")]
    pub path: TreePath,
    pub kind: String,
    pub state: State,
    pub summary: String,
}

impl State {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The state of one cluster's backups, for the metrics.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupStatus {
    pub path: TreePath,
    /// When the newest was taken.
    pub last: Option<jiff::Timestamp>,
    pub is_overdue: bool,
    pub is_only_on_bastion: bool,
}
