//! Folds the state commits, newest first, into occurrences: steps, trials and errors, each with its repeats.
//!
//! An occurrence is *open* until the scan reaches an older status in which its target had nothing left to do. That
//! status names the last commit that cannot have asked for it. Repeats that come while it is open are its retries.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use orbiter_engine::code::Code;
use orbiter_engine::report::{MessageLine, Report, State};
use orbiter_repo::StateCommit;

use super::message::{RecordedStep, StateMessage, StepKind};
use super::{COMMIT_TARGET, EntryKind, Outcome, Query};

/// The scan reads this many state commits for each entry that is asked for, and no fewer than `LEAST_READ`. So its
/// cost does not depend on the length of the log.
const READ_PER_ENTRY: usize = 15;
const LEAST_READ: usize = 300;

#[derive(Clone, Debug)]
pub struct Occurrence {
    pub step: RecordedStep,
    pub origin: Origin,
    pub first: Timestamp,
    pub last: Timestamp,
    pub times: usize,
    /// The higher, the later it was first written, which for a step is when it was planned. It orders the occurrences
    /// of one second, as timestamps have no fractions.
    pub position: (isize, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// Orbiter acted on the commit `in_force`. The target was last seen with nothing to do at the commit `settled_at`.
    Tree {
        in_force: String,
        settled_at: Option<String>,
    },
    /// The daemon refused the commit with this abbreviated id.
    Refusal(String),
    Person {
        kind: EntryKind,
        by: Option<String>,
        state_commit: String,
    },
}

/// What repeats of one occurrence have in common.
type RepeatKey = (StepKind, Outcome, String, String, String);

#[derive(Default)]
pub struct Scan {
    pub occurrences: Vec<Occurrence>,
    /// For each commit, a status in which it had converged, or else its newest.
    pub statuses: BTreeMap<String, Arc<Report>>,
    /// The commits whose first status was read, with its time and position.
    pub applied: Vec<(String, Timestamp, isize)>,
    /// The tree entries and machines that the log names.
    pub names: BTreeSet<String>,
    /// The scan has reached the first state commit.
    pub is_complete: bool,
    open: BTreeMap<RepeatKey, Occurrence>,
    /// The index in `occurrences` of those that no new commit came before.
    recurring: BTreeMap<(RepeatKey, String), usize>,
    /// One value for each entry that the occurrences will make.
    entries: BTreeSet<String>,
    /// The last Stop commit that was read.
    stop: Option<StopCommit>,
    /// The oldest status read so far, as its commit, time and position.
    oldest_status: Option<(String, Timestamp, isize)>,
}

struct StopCommit {
    position: isize,
    /// The tree entries and targets whose steps have ended. `None` if the list is incomplete.
    ended: Option<BTreeSet<(String, String)>>,
}

impl Scan {
    pub fn run<E>(log: impl Iterator<Item = Result<StateCommit, E>>, query: &Query) -> Result<Self, E> {
        let (mut scan, mut is_running) = (Self { is_complete: true, ..Self::default() }, None);
        let most_read = query.limit.saturating_mul(READ_PER_ENTRY).max(LEAST_READ);
        let mut end = if query.since.is_some() { usize::MAX } else { most_read };
        for (index, commit) in log.enumerate() {
            let commit = commit?;
            if scan.entries.len() > query.limit || query.since.is_some_and(|since| commit.at < since) {
                scan.is_complete = false;
                end = end.min(index + LEAST_READ);
            }
            if index >= end || (!scan.is_complete && scan.open.is_empty()) {
                scan.is_complete = false;
                break;
            }
            let is_running = *is_running.get_or_insert(commit.has_lease);
            let position = 0_isize.saturating_sub_unsigned(index);
            if let Some(status) = &commit.status {
                scan.settle(&commit, status);
                scan.add_status(&commit, status, position, query);
            }
            if scan.is_complete {
                scan.add_message(&commit, position, is_running, query);
            }
        }
        if scan.is_complete && query.subject.is_none() {
            scan.applied.extend(scan.oldest_status.take());
        }
        scan.occurrences.extend(std::mem::take(&mut scan.open).into_values());
        Ok(scan)
    }

    /// Closes the open occurrences whose target had nothing to do in this status.
    fn settle(&mut self, commit: &StateCommit, status: &Report) {
        // A status lists no running steps, so it proves nothing while the lease is held.
        if commit.has_lease || self.open.is_empty() {
            return;
        }
        let states: BTreeMap<_, _> = status.entries.iter().map(|line| (line.path.as_str(), line.state)).collect();
        let waits = status.waiting.iter().map(|line| (line.path.as_str(), line.target.as_str()));
        let lines = waits.chain(status.errors.iter().map(|line| (line.path.as_str(), line.target.as_str())));
        let lines: BTreeSet<_> = lines.collect();
        let is_settled = |RecordedStep { path, target, .. }: &RecordedStep| {
            let is_unmentioned = !lines.contains(&(path.as_str(), target.as_str()));
            match states.get(path.as_str()) {
                None | Some(State::Converged) => is_unmentioned,
                Some(State::Pending) => false,
                // One broken machine does not keep the others of its provider from being settled.
                Some(_) => {
                    commit.is_status_new
                        && !target.is_empty()
                        && is_unmentioned
                        && !lines.contains(&(path.as_str(), ""))
                }
            }
        };
        let settled: Vec<_> = self.open.extract_if(.., |_, occurrence| is_settled(&occurrence.step)).collect();
        for (key, mut occurrence) in settled {
            let Origin::Tree { in_force, settled_at } = &mut occurrence.origin else {
                self.occurrences.push(occurrence);
                continue;
            };
            *settled_at = Some(status.commit.clone());
            if *in_force != status.commit {
                self.entries.insert(in_force.clone());
                self.occurrences.push(occurrence);
                continue;
            }
            self.entries.insert(format!("{in_force} {}", key.4));
            match self.recurring.entry((key, in_force.clone())) {
                Entry::Occupied(index) => self.occurrences[*index.get()].add_earlier(&occurrence),
                Entry::Vacant(slot) => {
                    slot.insert(self.occurrences.len());
                    self.occurrences.push(occurrence);
                }
            }
        }
    }

    fn add_status(&mut self, commit: &StateCommit, status: &Arc<Report>, position: isize, query: &Query) {
        if status.state == State::Converged || !self.statuses.contains_key(&status.commit) {
            self.statuses.insert(status.commit.clone(), status.clone());
        }
        if !self.is_complete {
            return;
        }
        if self.names.is_empty() {
            self.names.extend(status.entries.iter().map(|line| line.path.to_string()));
        }
        let newer = self.oldest_status.replace((status.commit.clone(), commit.at, position));
        if let Some(applied) = newer.filter(|(newer, ..)| *newer != status.commit && query.subject.is_none()) {
            self.entries.insert(applied.0.clone());
            self.applied.push(applied);
        }
        for error in status.errors.iter().filter(|_| commit.is_status_new) {
            let step = RecordedStep::new(StepKind::Error, Outcome::Failed, error.path.as_str(), &error.target);
            let origin = match refused_commit(error) {
                Some(refused) => Origin::Refusal(refused.to_owned()),
                None => Origin::Tree { in_force: status.commit.clone(), settled_at: None },
            };
            let step = RecordedStep { cause: Some(error.message.clone()), code: error.code.clone(), ..step };
            self.add(Occurrence::new(step, origin, commit.at, (position, usize::MAX)), query);
        }
    }

    fn add_message(&mut self, commit: &StateCommit, position: isize, is_running: bool, query: &Query) {
        let message = StateMessage::parse(&commit.message);
        let place = |step: &RecordedStep| (step.path.clone(), step.target.clone());
        if message.is_stop {
            let ended = (!message.is_truncated).then(|| message.steps.iter().map(place).collect());
            self.stop = Some(StopCommit { position, ended });
        }
        for (index, mut step) in message.steps.into_iter().enumerate().rev() {
            if step.outcome == Outcome::Unfinished {
                match &self.stop {
                    Some(stop) if stop.ended.as_ref().is_none_or(|ended| ended.contains(&place(&step))) => {
                        self.move_to_plan(&step, stop.position, (position, index + 1));
                        continue;
                    }
                    None if is_running => step.outcome = Outcome::Running,
                    _ => {}
                }
            }
            let (at, planned_from) = step.ended.clone().unzip();
            let origin = match (message.command, planned_from.or_else(|| message.commit.clone())) {
                (Some(kind), _) => Origin::Person { kind, by: message.by.clone(), state_commit: commit.id.clone() },
                (None, Some(in_force)) => Origin::Tree { in_force, settled_at: None },
                (None, None) => continue,
            };
            self.add(Occurrence::new(step, origin, at.unwrap_or(commit.at), (position, index + 1)), query);
        }
    }

    /// A Stop commit lists its steps after the trials that ended between them, so each takes the position of its plan.
    fn move_to_plan(&mut self, planned: &RecordedStep, stop: isize, position: (isize, usize)) {
        let Some(action) = planned.actions.first() else { return };
        for outcome in [Outcome::Done, Outcome::Failed] {
            let from = (planned.kind, outcome, planned.path.clone(), planned.target.clone(), action.text.clone());
            let same_start = self.open.range_mut(from..).map(|(_, it)| it).take_while(|Occurrence { step, .. }| {
                (step.outcome, &step.path, &step.target) == (outcome, &planned.path, &planned.target)
                    && step.actions.first().is_some_and(|first| first.text == action.text)
            });
            same_start.filter(|it| it.position.0 == stop).for_each(|it| it.position = position);
        }
    }

    fn add(&mut self, occurrence: Occurrence, query: &Query) {
        let step = &occurrence.step;
        self.names.extend([step.path.clone(), step.target.clone()]);
        // A pause of the whole orb holds every tree entry and machine.
        let is_pause = matches!(occurrence.origin, Origin::Person { kind: EntryKind::Pause | EntryKind::Resume, .. });
        if !(query.concerns(&step.path, &step.target) || (is_pause && step.path == "orb")) {
            return;
        }
        let mut text = step.actions.iter().map(|action| action.text.as_str()).collect::<Vec<_>>().join("\n");
        // The numbers in an error, such as ports and durations, differ from one try to the next.
        text.extend(step.cause.iter().flat_map(|cause| cause.chars()).filter(|c| !c.is_ascii_digit()));
        if let Origin::Person { state_commit, .. } = &occurrence.origin {
            self.entries.insert(state_commit.clone());
            text += state_commit;
        }
        let key = (step.kind, step.outcome, step.path.clone(), step.target.clone(), text);
        match self.open.entry(key) {
            // A step that is done under two commits was asked for twice, whereas a failed one is only retried.
            Entry::Occupied(mut later)
                if step.outcome != Outcome::Failed && later.get().origin != occurrence.origin =>
            {
                let mut later = later.insert(occurrence.clone());
                if let (Origin::Tree { settled_at, .. }, Origin::Tree { in_force, .. }) =
                    (&mut later.origin, occurrence.origin)
                {
                    *settled_at = Some(in_force);
                }
                self.occurrences.push(later);
            }
            Entry::Occupied(later) => later.into_mut().add_earlier(&occurrence),
            Entry::Vacant(slot) => drop(slot.insert(occurrence)),
        }
    }
}

impl Occurrence {
    fn new(step: RecordedStep, origin: Origin, at: Timestamp, position: (isize, usize)) -> Self {
        Self { step, origin, first: at, last: at, times: 1, position }
    }

    /// The first try decides which commit asked for it.
    fn add_earlier(&mut self, earlier: &Self) {
        (self.first, self.times, self.origin) = (earlier.first, self.times + earlier.times, earlier.origin.clone());
    }
}

/// The abbreviated id of the commit whose refusal the error reports. Release 0.1.0 stored no codes.
fn refused_commit(error: &MessageLine) -> Option<&str> {
    let may_be_refusal =
        if error.code.is_empty() { error.path.is_root() } else { error.code == Code::CommitRefused.as_ref() };
    error.target.strip_prefix(COMMIT_TARGET).filter(|_| may_be_refusal)
}
