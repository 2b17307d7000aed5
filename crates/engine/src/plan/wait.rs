//! Why something that the tree asks for is not done yet, and what it waits on.

use std::fmt;

use super::{Target, TargetMessage};
use crate::evidence::{Diagnosis, EvidenceSource};
use crate::names::{Name, TreePath};

/// What will end a wait. `takeoff` goes on only while something is running or expected `Soon`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    /// Time ends the wait, as with a boot or a pod that becomes ready. The loop polls.
    Soon,
    /// Other work ends the wait. That work is reported separately if it is stuck.
    AfterOthers,
    /// The wait needs a person, or a time that is far off.
    Blocked,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum WaitSubject {
    #[strum(transparent)]
    Machine(Name),
    #[strum(transparent)]
    Entry(TreePath),
}

/// Why something is not done. Each planner has an enum of its own, and derives `AsRef<str>` for the variant's code.
/// A code never changes, and a test requires an entry for it in `docs/guides/troubleshooting.md`.
pub trait WaitReason: fmt::Display + AsRef<str> {
    fn wait_kind(&self) -> WaitKind;

    /// The machines and tree entries, other than the wait's own target, whose state must change first.
    fn waits_on(&self) -> Vec<WaitSubject> {
        Vec::new()
    }

    /// Whether something that once worked has stopped working. Such a wait makes the state `degraded`.
    fn is_outage(&self) -> bool {
        false
    }

    /// The service of the target that does not stay running, if that is the reason.
    fn service(&self) -> Option<&str> {
        None
    }

    /// Where to look for the cause, if something is unhealthy.
    fn evidence(&self) -> Option<EvidenceSource> {
        None
    }
}

/// A [`WaitReason`] at its place in the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub message: TargetMessage,
    /// The reason's variant in kebab case, such as `window-closed`.
    pub code: String,
    pub wait_kind: WaitKind,
    pub on: Vec<WaitSubject>,
    pub is_outage: bool,
    pub service: Option<String>,
    /// The summary of the step that is held, if one is.
    pub step: Option<String>,
    pub source: Option<EvidenceSource>,
    /// The engine fills this in from `source`, once the round is planned.
    pub diagnosis: Diagnosis,
}

impl Wait {
    pub fn new(path: &TreePath, target: impl Into<Target>, reason: &impl WaitReason) -> Self {
        Self {
            message: TargetMessage::new(path, target, reason),
            code: reason.as_ref().to_owned(),
            wait_kind: reason.wait_kind(),
            on: reason.waits_on(),
            is_outage: reason.is_outage(),
            service: reason.service().map(str::to_owned),
            step: None,
            source: reason.evidence(),
            diagnosis: Diagnosis::default(),
        }
    }

    /// Adds what only the planner knows the wait to depend on.
    pub fn waiting_on(mut self, subjects: impl IntoIterator<Item = WaitSubject>) -> Self {
        self.on.extend(subjects);
        self
    }
}
