//! What the state branch keeps of trials, so that a restart, a standby and an unrelated commit forget nothing.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::names::{MachineId, Name, TreePath};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Trials {
    /// By machine, the changes that it is getting and has not yet been seen healthy with.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) attempts: BTreeMap<Name, Attempt>,
    /// By id, the changes that have passed their trial.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) proven: BTreeMap<String, Proof>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) failed: Vec<FailedAttempt>,
    /// By subject, the id of the value that the last proven change replaced.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) previous: BTreeMap<String, String>,
    /// By tree entry and subject, the last value that all of the entry's machines were healthy with.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) last_good: BTreeMap<TreePath, BTreeMap<String, serde_json::Value>>,
    /// The blank machines that the commit in force is still setting up. They serve nothing, so they need no trial.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) new_machines: BTreeSet<Name>,
}

/// Changes on one machine, from the start of their step until the machine is healthy with them or without them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Attempt {
    /// Kinds keep the machine's earlier state under this id.
    pub id: String,
    #[serde(rename = "node")]
    pub path: TreePath,
    /// The id in the machine's mark.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine_id: Option<MachineId>,
    pub changes: Vec<Change>,
    /// One of the changes is unproven, so the machine must stay healthy for the settling time.
    pub is_trial: bool,
    pub kind: AttemptKind,
    /// The checks that did not pass before the attempt began. They are not held against its changes.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub baseline: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub began_without_quorum: bool,
    /// The commit in force when its last change was admitted.
    pub commit: String,
    pub phase: AttemptPhase,
}

impl Attempt {
    pub(crate) fn has_change(&self, id: &str) -> bool {
        self.changes.iter().any(|change| change.id == id)
    }

    pub(crate) fn has_subject_of(&self, change: &Change) -> bool {
        self.changes.iter().any(|own| own.subject == change.subject)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum AttemptKind {
    /// The machine stays in service.
    InPlace,
    /// The machine, or a service on it, restarts.
    Restart,
    /// The machine is made for the attempt.
    Create,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum AttemptPhase {
    Applying,
    /// The attempt has failed, and the output of this script is to be saved before the undo adds to the log.
    SavingLog(String),
    Undoing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Proof {
    #[serde(rename = "node")]
    pub path: TreePath,
    pub change: Change,
    /// The machine of the trial.
    pub machine: Name,
    /// The commit in force when the trial ended. The proof is kept for as long as that is, so that `status` shows it.
    pub commit: String,
    /// The first machines that got the change, each with its baseline. The change spreads only while they are healthy.
    pub recipients: BTreeMap<Name, BTreeSet<String>>,
}

/// Changes that failed together. They are tried again once the tree stops asking for one of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FailedAttempt {
    pub id: String,
    #[serde(rename = "node")]
    pub path: TreePath,
    pub machine: Name,
    pub changes: Vec<Change>,
    pub cause: String,
    /// The commit that asked for them.
    pub commit: String,
    pub at: Timestamp,
}

impl Trials {
    /// A planner leaves a failed change out of its steps, and repairs drift with the last good value.
    pub fn has_failed(&self, change: &Change) -> bool {
        self.failed.iter().flat_map(|failed| &failed.changes).any(|failed| failed.id == change.id)
    }

    pub fn is_proven(&self, change: &Change) -> bool {
        self.proven.contains_key(&change.id) && !self.has_failed(change)
    }

    /// The id of the attempt that is open on the machine and has not failed.
    pub fn open_attempt(&self, machine: &Name) -> Option<&str> {
        Some(&self.attempt_in(machine, &AttemptPhase::Applying)?.id)
    }

    pub(crate) fn attempt_in(&self, machine: &Name, phase: &AttemptPhase) -> Option<&Attempt> {
        self.attempts.get(machine).filter(|attempt| attempt.phase == *phase)
    }

    pub(crate) fn open_attempts(&self) -> impl Iterator<Item = (&Name, &Attempt)> {
        self.attempts.iter().filter(|(_, attempt)| attempt.phase == AttemptPhase::Applying)
    }

    /// Whether the machine's open attempt has brought it this change, or has begun to.
    pub fn is_trying(&self, machine: &Name, change: &Change) -> bool {
        self.attempt_in(machine, &AttemptPhase::Applying).is_some_and(|attempt| attempt.has_change(&change.id))
    }

    /// Whether the machine has an attempt, open or being undone.
    pub fn has_attempt(&self, machine: &Name) -> bool {
        self.attempts.contains_key(machine)
    }

    pub fn has_failed_on(&self, machine: &Name) -> bool {
        self.failed.iter().any(|attempt| attempt.machine == *machine)
    }

    /// The ids of the attempts that are open or being undone. State that was saved under another id can be deleted.
    pub fn attempt_ids(&self) -> impl Iterator<Item = &str> {
        self.attempts.values().map(|attempt| attempt.id.as_str())
    }

    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Whether the machine was blank, and is still being set up.
    pub fn is_new(&self, machine: &Name) -> bool {
        self.new_machines.contains(machine)
    }

    /// Whether some machine has an unfinished attempt at this subject of the tree entry, or of an entry below it.
    pub fn has_attempt_at(&self, path: &TreePath, subject: &str) -> bool {
        let attempts = self.attempts.values().filter(|attempt| path.contains(&attempt.path));
        attempts.flat_map(|attempt| &attempt.changes).any(|change| change.subject == subject)
    }

    /// The id of the machine's failed attempt. A kind that finds an earlier state kept under that id on the machine
    /// plans a step with `Disruption::Undo`, which puts that state back and then deletes it.
    pub fn undo_due(&self, machine: &Name) -> Option<&str> {
        Some(&self.attempt_in(machine, &AttemptPhase::Undoing)?.id)
    }

    /// The value that was last given to `Plan::last_good`.
    pub fn last_good<T: DeserializeOwned>(&self, path: &TreePath, subject: &str) -> Option<T> {
        T::deserialize(self.last_good.get(path)?.get(subject)?).ok()
    }
}
