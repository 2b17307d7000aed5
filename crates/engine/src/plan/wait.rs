//! Why something that the tree asks for is not done yet, and what it waits on.

use std::fmt;

use super::{Remark, Target};
use crate::names::{Name, NodePath};

/// What will end a wait. `takeoff` goes on only while something is running or expected `Soon`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// Time alone: a boot, a pod becoming ready. The loop polls.
    Soon,
    /// Other work, which reports for itself if it is stuck.
    AfterOthers,
    /// A person, or a far-off time.
    Blocked,
}

/// Something that a wait can be on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Machine(Name),
    Node(NodePath),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Machine(name) => name.fmt(f),
            Self::Node(path) => path.fmt(f),
        }
    }
}

/// Why something is not done. Each planner has an enum of its own, and derives `AsRef<str>` for the variant's code.
pub trait Reason: fmt::Display + AsRef<str> {
    fn outlook(&self) -> Outlook;

    /// The machines and nodes of the tree, other than the wait's own target, whose state must change first.
    fn waits_on(&self) -> Vec<Subject> {
        Vec::new()
    }

    /// Whether something that once worked has stopped working. Such a wait makes the state `degraded`.
    fn is_outage(&self) -> bool {
        false
    }
}

/// A [`Reason`] at its place in the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Waiting {
    pub remark: Remark,
    /// The reason's variant in kebab case, such as `window-closed`.
    pub code: String,
    pub outlook: Outlook,
    pub on: Vec<Subject>,
    pub is_outage: bool,
}

impl Waiting {
    pub fn new(node: &NodePath, target: impl Into<Target>, reason: &impl Reason) -> Self {
        Self {
            remark: Remark::new(node, target, reason),
            code: reason.as_ref().to_owned(),
            outlook: reason.outlook(),
            on: reason.waits_on(),
            is_outage: reason.is_outage(),
        }
    }
}
