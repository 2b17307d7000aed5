//! Finds the commit that asked for an action, among those that came since its target last had nothing to do.
//!
//! Several commits may be put in force at once, or while an earlier one is still rolling out. So each is compared with
//! its parent as `plan --offline` would, and the newest of those that come closest to the action has asked for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use orbiter_repo::CommitSummary;
use serde::{Deserialize, Serialize};

use super::message::{RecordedAction, RecordedStep};

/// Words that two actions may share without being about the same thing.
const FILLERS: [&str; 12] = ["a", "and", "as", "from", "if", "it", "its", "of", "or", "the", "to", "user"];

/// One thing that a commit asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    #[serde(rename = "node")]
    pub path: String,
    /// A machine's name, `pool NAME`, or empty.
    pub target: String,
    pub action: String,
}

/// A commit, and what it asks for. That is unknown if it or its parent cannot be loaded.
#[derive(Clone)]
pub struct Candidate {
    pub commit: CommitSummary,
    pub requests: Option<Arc<Vec<Request>>>,
}

/// How close a request comes to an action.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Closeness {
    /// The request is for another machine or workload.
    Unrelated,
    /// The request is for another resource of the machine, which explains only an action that no drift explains.
    SameMachine,
    /// The request is for a secret or a setting of another entry, which can have effects anywhere.
    Indirect,
    SameEntry,
    SameResource,
}

impl Request {
    pub fn is_for_machine(&self, machine: &str) -> bool {
        // A provider names the machines that it makes PROVIDER-POOL-NUMBER.
        let provider = self.path.strip_prefix("providers/").unwrap_or_default();
        let is_of_pool = |pool| machine.rsplit_once('-').is_some_and(|(stem, _)| stem == format!("{provider}-{pool}"));
        self.target == machine || self.target.strip_prefix("pool ").is_some_and(is_of_pool)
    }

    fn closeness(&self, step: &RecordedStep, action: &RecordedAction) -> Closeness {
        let is_for_host = self.path.starts_with("providers/") && !self.target.is_empty();
        let changes_membership = ["joins the tree", "leaves the tree", "move to ", "destroy it", "make it anew"];
        if is_for_host && self.is_for_machine(&step.target) && !nouns(&self.action).is_disjoint(&nouns(&action.text)) {
            Closeness::SameResource
        } else if is_for_host && changes_membership.iter().any(|start| self.action.starts_with(start)) {
            if self.is_for_machine(&step.target) { Closeness::SameEntry } else { Closeness::Indirect }
        } else if is_for_host {
            if self.is_for_machine(&step.target) { Closeness::SameMachine } else { Closeness::Unrelated }
        } else if self.path == step.path || self.path.strip_suffix("/loadBalancer") == Some(&step.path) {
            Closeness::SameEntry
        } else if self.path.contains("/workloads/") {
            Closeness::Unrelated
        } else {
            Closeness::Indirect
        }
    }
}

/// The words of an action that name what it acts on.
fn nouns(action: &str) -> BTreeSet<&str> {
    let words = action.split([' ', ',']).skip(usize::from(action.contains(' ')));
    words.filter(|word| !word.is_empty() && !FILLERS.contains(word)).collect()
}

/// The commit that asked for `action`, of `candidates`, which come newest first. `None` if no commit did.
pub fn choose<'a>(
    candidates: &'a [Candidate],
    step: &RecordedStep,
    action: &RecordedAction,
) -> Option<&'a CommitSummary> {
    if action.is_repair() {
        return None;
    }
    let closeness = |candidate: &Candidate| match &candidate.requests {
        Some(requests) => requests.iter().map(|it| it.closeness(step, action)).max().unwrap_or(Closeness::Unrelated),
        None => Closeness::Indirect,
    };
    let least = if action.differed.is_some() { Closeness::Indirect } else { Closeness::SameMachine };
    // Of equal elements `max_by_key` returns the last, which is the newest here.
    let scored = candidates.iter().rev().map(|candidate| (closeness(candidate), &candidate.commit));
    scored.filter(|(closeness, _)| *closeness >= least).max_by_key(|(closeness, _)| *closeness).map(|(_, it)| it)
}

impl RecordedAction {
    /// Whether the action itself says that it repairs drift, as those on Kubernetes objects do.
    pub fn is_repair(&self) -> bool {
        self.text.starts_with("repair ")
    }
}

/// What is needed of the user's branch.
pub trait Commits {
    /// The commits after `settled_at` up to `in_force`, newest first.
    fn candidates(&mut self, settled_at: Option<&str>, in_force: &str) -> anyhow::Result<Vec<Candidate>>;

    /// Only the id is set for a commit that is no longer in the repository.
    fn summary(&self, id: &str) -> CommitSummary;
}
