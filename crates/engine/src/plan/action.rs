//! One thing that a step does: how it reads, what it disrupts, which changes it carries and what it would lose.

use std::time::Duration;

use super::{WaitKind, WaitReason};
use crate::change::{Change, Disruption};
use crate::names::TreePath;
use crate::report::Impact;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Action {
    /// A verb phrase: `write /etc/motd`.
    pub text: String,
    /// The impact is only for display. Nothing is decided by it.
    pub impact: Impact,
    /// Lines that start with `-`, `+` or a space. A diff is never made from a secret.
    pub diff: Option<String>,
    /// The names of the fields that differ from the tree, without their values. History shows them for a repair of drift.
    pub differing: Vec<String>,
    /// What the action does to the machine that it targets. Admission decides by this when it may start.
    pub disrupts: Disruption,
    /// The changes that the action brings to its machine. A repair of drift brings none.
    pub changes: Vec<Change>,
    /// What no revert would bring back. The action is held until `discard` names each of them.
    pub losses: Vec<Loss>,
    /// The losses belong to others, so `destroy` on the step's own entry is no consent to them.
    pub needs_discard: bool,
}

/// Data that an action would delete for good.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    /// The entry of `discard` that consents to it, such as `PersistentVolumeClaim shop/db-1`.
    pub name: String,
    /// Tells this thing from a later one of the same name. For a Kubernetes object, it is the UID.
    pub id: String,
}

/// Why a step with losses is blocked.
#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum MissingConsent {
    #[error("would lose data for good; to consent, add to {path}: discard: [{}]", .entries.join(", "))]
    NoConsent { entries: Vec<String>, path: TreePath },
    #[error("`discard` consented to an earlier {0}; to lose this one too, remove that entry, commit, and add it again")]
    ConsentUsedUp(String),
}

impl WaitReason for MissingConsent {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Blocked
    }
}

impl Action {
    /// A disruptive action restarts its machine and a destructive one removes it, unless [`Self::disrupting`] differs.
    pub fn new(impact: Impact, text: impl Into<String>) -> Self {
        let disrupts = match impact {
            Impact::Safe => Disruption::None,
            Impact::Disruptive => Disruption::Restart,
            Impact::Destructive => Disruption::Remove,
        };
        let (text, changes, losses) = (text.into(), Vec::new(), Vec::new());
        Self { text, impact, diff: None, differing: Vec::new(), disrupts, changes, losses, needs_discard: false }
    }

    pub fn safe(text: impl Into<String>) -> Self {
        Self::new(Impact::Safe, text)
    }

    pub fn disrupting(self, disrupts: Disruption) -> Self {
        Self { disrupts, ..self }
    }

    pub fn differing_in(self, fields: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { differing: fields.into_iter().map(Into::into).collect(), ..self }
    }

    /// An action that carries a change is at least [`Disruption::InPlace`].
    pub fn carrying(mut self, changes: impl IntoIterator<Item = Change>) -> Self {
        self.changes.extend(changes);
        if !self.changes.is_empty() {
            self.disrupts = self.disrupts.max(Disruption::InPlace);
        }
        self
    }

    pub fn losing(mut self, losses: impl IntoIterator<Item = Loss>) -> Self {
        self.losses.extend(losses);
        self
    }

    /// Adds the lines in which `old` and `new` differ.
    pub fn with_diff(self, old: &str, new: &str) -> Self {
        let diff = similar::TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(old, new);
        let changed = diff.iter_all_changes().filter(|change| change.tag() != similar::ChangeTag::Equal);
        let lines: Vec<_> = changed.map(|change| format!("{} {}", change.tag(), change.value().trim_end())).collect();
        Self { diff: (!lines.is_empty()).then(|| lines.join("\n")), ..self }
    }
}
