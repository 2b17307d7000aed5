//! What happened to the orb and why, from the logs of the state branch and of the user's branch.
//!
//! `message` parses one state commit, and `scan` folds many into occurrences. `compare` tells what each commit asks for,
//! `blame` finds the one that asked for an occurrence, and `entries` groups them by that cause.

mod blame;
mod compare;
mod entries;
mod message;
mod scan;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use compare::CommitComparer;
use jiff::Timestamp;
use orbiter_engine::report::State;
use orbiter_repo::CommitSummary;
use scan::Scan;
use serde::Serialize;

use crate::bastion::Bastion;

pub const DEFAULT_LIMIT: usize = 20;
/// In a status, the target of a refusal is this and the abbreviated id of the commit.
pub const COMMIT_TARGET: &str = "commit ";

#[derive(Clone)]
pub struct Query {
    /// A machine's name, or a tree entry's path or name. `None` is the whole orb.
    pub subject: Option<String>,
    /// The most entries to return.
    pub limit: usize,
    /// Read back to this time, however many state commits that takes.
    pub since: Option<Timestamp>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// Newest first.
    pub entries: Vec<HistoryEntry>,
    /// There are no older entries.
    pub is_complete: bool,
    /// The commit that last changed the query's subject, whether or not that has led to a step.
    pub last_change: Option<CommitSummary>,
    /// The tree entries and machines that the part of the log which was read names.
    #[serde(skip)]
    pub names: BTreeSet<String>,
}

/// One cause, and all that came of it.
#[derive(Debug, Serialize)]
pub struct HistoryEntry {
    pub kind: EntryKind,
    /// The time of the newest event.
    pub at: Timestamp,
    pub outcome: Outcome,
    pub commit: Option<CommitSummary>,
    /// Who ran the command, as `USER@HOST`.
    pub by: Option<String>,
    /// Oldest first.
    pub events: Vec<HistoryEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    Commit,
    /// Something had come to differ from the tree, and was repaired.
    Drift,
    /// Work that fell due by itself, such as a daily backup.
    Automatic,
    /// An error that no commit explains.
    Error,
    /// A backup, a restore, a drain or `state adopt`.
    Command,
    Destroy,
    Pause,
    Resume,
    /// A person was given a secret, a kubeconfig or a shell.
    Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Done,
    /// A trial has passed.
    Proven,
    Running,
    /// The step was started, and no end was recorded.
    Unfinished,
    Failed,
    /// The commit was never put in force.
    Refused,
    Converged,
    Pending,
    Blocked,
    Degraded,
}

impl From<State> for Outcome {
    fn from(state: State) -> Self {
        match state {
            State::Converged => Self::Converged,
            State::Pending => Self::Pending,
            State::Blocked => Self::Blocked,
            State::Degraded => Self::Degraded,
            State::Failed => Self::Failed,
        }
    }
}

/// The same actions with the same outcome, on some targets of one tree entry.
#[derive(Debug, Serialize)]
pub struct HistoryEvent {
    /// Empty for the pause of a machine.
    #[serde(rename = "node")]
    pub path: String,
    pub targets: Vec<String>,
    pub outcome: Outcome,
    /// A repair of drift names the fields that had drifted, in parentheses.
    pub actions: Vec<String>,
    /// Why it failed.
    pub cause: Option<String>,
    pub first: Timestamp,
    pub last: Timestamp,
    /// How often it happened on one target.
    pub times: usize,
}

impl Query {
    pub fn of(subject: Option<&str>) -> Self {
        let subject =
            subject.map(|subject| subject.trim_end_matches('/').to_owned()).filter(|subject| subject != "orb");
        Self { subject, limit: DEFAULT_LIMIT, since: None }
    }

    /// Whether the subject is this target, this tree entry or one above it.
    pub fn concerns(&self, path: &str, target: &str) -> bool {
        let Some(subject) = self.subject.as_deref() else { return true };
        // In a path such as `clusters/main/workloads/shop`, every second segment is a name.
        let mut names = path.split('/').skip(1).step_by(2);
        let is_above = path.strip_prefix(subject).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        subject == target || is_above || names.any(|name| name == subject)
    }
}

/// Reads only the cache. `state_tip` is that of `StateBranch::tip`, and `head` is the newest commit of the user's branch
/// that can count as the last change.
pub async fn read(bastion: &Bastion, state_tip: Option<String>, head: String, query: Query) -> anyhow::Result<History> {
    let bastion = bastion.clone();
    let read = move || {
        let log = state_tip.map(|tip| bastion.repository.state_log(&tip)).transpose()?;
        let mut scan = Scan::run(log.into_iter().flatten(), &query)?;
        let (names, is_complete) = (std::mem::take(&mut scan.names), scan.is_complete);
        let mut comparer = CommitComparer::new(&bastion);
        let mut entries = entries::build(scan, &mut comparer)?;
        let last_with_steps = entries.iter().find_map(|entry| entry.commit.as_ref());
        let last_change = match query.subject {
            Some(_) => comparer.last_change(&head, &query, last_with_steps)?,
            None => None,
        };
        let is_complete = is_complete && entries.len() <= query.limit;
        entries.truncate(query.limit);
        Ok(History { entries, is_complete, last_change, names })
    };
    tokio::task::spawn_blocking(read).await?
}
