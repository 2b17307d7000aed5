//! What the engine itself writes to the state branch, and the commit messages that make its log an audit trail.
//!
//! `orbiter history` reads these messages, so a line that was ever written keeps its meaning.

use std::fmt::Write as _;
use std::sync::Arc;

use jiff::Timestamp;

use super::executor::FinishedStep;
use super::{RunMode, RunRequest};
use crate::disruption::{Change, Trials};
use crate::report::{Report, StepLine};
use crate::round::RoundRecords;
use crate::state::{RecordedStatus, StateUpdate, StoredState};
use crate::{process, words};

/// How many actions of one step a message lists.
const MAX_ACTIONS: usize = 30;
const MAX_LINES: usize = 5000;

/// What a round ran with, and the records that it produced.
#[derive(Clone)]
pub struct LastRound {
    pub request: RunRequest,
    pub state: Arc<StoredState>,
    pub records: RoundRecords,
}

/// Adds the round's record of trials to `update`, unless another writer changed it since `observed` was read.
pub fn with_trials(update: StateUpdate, observed: &StoredState, trials: Trials) -> StateUpdate {
    let known = observed.trials.clone();
    Box::new(move |state| {
        update(state);
        if state.trials == known {
            state.trials = trials.clone();
        }
    })
}

/// The update that puts the round's commit in force and, given a report, records it.
///
/// The update does nothing if another writer put another commit in force since the round read the state.
pub fn update(round: &LastRound, report: Option<&Report>) -> StateUpdate {
    let LastRound { request, state: observed, records } = round.clone();
    let status = report.map(|report| {
        // The Orb's own notices are the pauses, which `status` reads from the state itself.
        let notices = report.notices.iter().filter(|line| !line.path.is_root()).cloned().collect();
        RecordedStatus {
            at: Timestamp::now(),
            report: Report { steps: Vec::new(), notices, ..report.clone().without_evidence() },
        }
    });
    Box::new(move |state| {
        if state.applied != observed.applied && state.applied.as_ref() != Some(&request.commit) {
            return;
        }
        if state.known_resources == observed.known_resources {
            state.known_resources = records.known_resources.clone();
            state.host_keys.retain(|pin, key| records.obsolete_pins.get(pin) != Some(&*key));
        }
        match &request.mode {
            // A command observes too little of the orb to record its status.
            RunMode::Command { .. } => return,
            RunMode::Destroy(scope) => drop(state.destroyed.insert(scope.clone(), request.commit.clone())),
            RunMode::Takeoff => state.destroyed.clear(),
            RunMode::Daemon => {
                let remaining = state.destroyed.iter().filter(|(_, commit)| !request.is_newer_than(commit, state));
                state.destroyed = remaining.map(|(path, commit)| (path.clone(), commit.clone())).collect();
            }
        }
        if !matches!(request.mode, RunMode::Destroy(_)) {
            state.applied = Some(request.commit.clone());
        }
        if status.as_ref().is_some_and(|new| state.status.as_ref().is_none_or(|old| old.report != new.report)) {
            state.status.clone_from(&status);
        }
    })
}

fn subject(request: &RunRequest, verb: &str) -> String {
    let commit = request.short_commit();
    match &request.mode {
        RunMode::Destroy(scope) => format!("{verb} destroying {scope} at {commit}"),
        RunMode::Command { cluster, .. } => format!("{verb} a command on {cluster} at {commit}"),
        _ => format!("{verb} applying {commit}"),
    }
}

/// Also tells of the trials that have ended between the round's state and `trials`.
pub fn start_message(round: &LastRound, steps: &[StepLine], trials: &Trials) -> String {
    let request = &round.request;
    let subject = match steps {
        [] => format!("Record the trials of {}", request.short_commit()),
        _ => subject(request, "Start"),
    };
    let planned = steps.iter().map(|line| describe("planned", line));
    message(request, subject, ended_trials(&round.state.trials, trials).chain(planned).collect())
}

fn ended_trials<'a>(before: &'a Trials, after: &'a Trials) -> impl Iterator<Item = String> {
    let proven = after.proven.iter().filter(|(id, _)| !before.proven.contains_key(*id));
    let proven = proven.map(|(_, it)| format!("proven: {} {}: {}", it.path, it.machine, it.change.subject));
    let failed = after.failed.iter().filter(|failed| before.failed.iter().all(|known| known.id != failed.id));
    proven.chain(failed.flat_map(|failed| {
        let line = |change: &Change| format!("rejected: {} {}: {}", failed.path, failed.machine, change.subject);
        failed.changes.iter().map(line).chain([format!("  cause: {}", failed.cause)]).collect::<Vec<_>>()
    }))
}

pub fn stop_message(request: &RunRequest, finished: &[FinishedStep]) -> String {
    message(request, subject(request, "Stop"), finished.iter().flat_map(describe_finished).collect())
}

fn describe_finished(step: &FinishedStep) -> Vec<String> {
    let (outcome, mut lines) = (if step.error.is_some() { "failed" } else { "done" }, Vec::new());
    for (line, fields) in step.lines.iter().zip(&step.differing).take(MAX_ACTIONS) {
        lines.push(describe(outcome, line));
        if !fields.is_empty() {
            lines.push(format!("  differed: {}", words::list(fields)));
        }
    }
    if step.lines.len() > MAX_ACTIONS {
        lines.push(format!("  more: {}", step.lines.len() - MAX_ACTIONS));
    }
    lines.push(format!("  ended: {:.0} under {}", step.ended, step.commit));
    lines
}

pub fn status_message(request: &RunRequest, report: &Report) -> String {
    let commit = request.short_commit();
    let errors = report.errors.iter().map(|line| format!("error: {} {}: {}", line.path, line.target, line.message));
    message(request, format!("Record {commit} as {}", report.state.as_str()), errors.collect())
}

fn describe(outcome: &str, line: &StepLine) -> String {
    format!("{outcome}: {}: {}", format!("{} {}", line.path, line.target).trim_end(), line.action)
}

fn message(request: &RunRequest, subject: String, lines: Vec<String>) -> String {
    let mut message = subject + "\n\n";
    for line in lines.iter().take(MAX_LINES) {
        let _ = writeln!(message, "{}", line.replace(char::is_control, " "));
    }
    if lines.len() > MAX_LINES {
        let _ = writeln!(message, "and {} more", lines.len() - MAX_LINES);
    }
    if matches!(request.mode, RunMode::Destroy(_) | RunMode::Command { .. }) {
        let _ = writeln!(message, "By {}.", process::user());
    }
    format!("{}\n\nCommit: {}\n", message.trim_end(), request.commit)
}
