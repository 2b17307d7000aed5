//! Files each occurrence under its cause, and makes one entry of each cause.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use orbiter_engine::code::Code;
use orbiter_engine::report::{Report, State};
use orbiter_repo::CommitSummary;

use super::blame::{self, Candidate, Commits};
use super::message::{RecordedAction, RecordedStep, StepKind};
use super::scan::{Occurrence, Origin, Scan};
use super::{EntryKind, HistoryEntry, HistoryEvent, Outcome};

/// The daemon's rate limit can delay the record of an error by this much.
const LONGEST_RECORDING_DELAY: SignedDuration = SignedDuration::from_mins(11);

#[derive(Default)]
struct EntryParts {
    commit: Option<CommitSummary>,
    by: Option<String>,
    occurrences: Vec<Occurrence>,
}

/// Returns the entries, newest first.
pub fn build(mut scan: Scan, commits: &mut impl Commits) -> anyhow::Result<Vec<HistoryEntry>> {
    let mut by_cause: BTreeMap<(EntryKind, String), EntryParts> = BTreeMap::new();
    let mut occurrences = with_causes(std::mem::take(&mut scan.occurrences));
    occurrences.sort_by_key(|occurrence| (occurrence.last, occurrence.position));
    for occurrence in occurrences {
        let shares = match &occurrence.origin {
            Origin::Person { kind, by, state_commit } => {
                let parts = by_cause.entry((*kind, state_commit.clone())).or_default();
                parts.by.clone_from(by);
                parts.occurrences.push(occurrence);
                continue;
            }
            Origin::Refusal(id) => vec![(Some(commits.summary(id)), occurrence)],
            Origin::Tree { in_force, settled_at } => {
                split_by_commit(&occurrence, &commits.candidates(settled_at.as_deref(), in_force)?)
            }
        };
        for (commit, share) in shares {
            let cause = commit.as_ref().map_or_else(|| unasked_cause(&share), |it| (EntryKind::Commit, it.id.clone()));
            let parts = by_cause.entry(cause).or_default();
            parts.commit = commit;
            parts.occurrences.push(share);
        }
    }

    let mut entries = Vec::new();
    for (id, at, position) in &scan.applied {
        if !by_cause.contains_key(&(EntryKind::Commit, id.clone())) {
            let (kind, commit) = (EntryKind::Commit, Some(commits.summary(id)));
            let outcome = scan.statuses.get(id).map_or(Outcome::Done, |status| status.state.into());
            entries
                .push(((*position, 0), HistoryEntry { kind, at: *at, outcome, commit, by: None, events: Vec::new() }));
        }
    }
    for ((kind, _), EntryParts { commit, by, occurrences }) in by_cause {
        let Some(newest) = occurrences.last() else { continue };
        let status = match &newest.origin {
            Origin::Tree { in_force, .. } if kind == EntryKind::Commit => scan.statuses.get(in_force),
            _ => None,
        };
        let outcome = outcome(&occurrences, status.map(|status| &**status));
        let events = events(&occurrences, kind);
        entries.push((newest.position, HistoryEntry { kind, at: newest.last, outcome, commit, by, events }));
    }
    entries.sort_by_key(|(position, entry)| std::cmp::Reverse((entry.at, *position)));
    Ok(entries.into_iter().map(|(_, entry)| entry).collect())
}

/// Drops each error that only tells why a step or a trial failed, and makes it the cause of that one.
fn with_causes(all: Vec<Occurrence>) -> Vec<Occurrence> {
    let (mut errors, mut others): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.step.kind == StepKind::Error);
    for failed in others.iter_mut().filter(|it| it.step.outcome == Outcome::Failed) {
        let (step, first) = (&failed.step, failed.first);
        let latest = failed.last.checked_add(LONGEST_RECORDING_DELAY).unwrap_or(Timestamp::MAX);
        // The error of a step is "summary: cause", and the summary starts with the step's first action.
        let start = step.actions.first().map_or("", |action| &action.text);
        let is_about_it = |error: &RecordedStep| match step.kind {
            StepKind::Trial => error.code == Code::TrialFailed.as_ref(),
            _ => error.cause.as_ref().is_some_and(|cause| cause.starts_with(start)),
        };
        let explains = |error: &mut Occurrence| {
            (&error.step.path, &error.step.target) == (&step.path, &step.target)
                && error.last >= first
                && error.first <= latest
                && is_about_it(&error.step)
        };
        let newest = errors.extract_if(.., explains).max_by_key(|error| error.position);
        let message = newest.and_then(|error| error.step.cause);
        let cause = message.and_then(|message| Some(message.split_once(": ")?.1.to_owned()));
        failed.step.cause = cause.or(failed.step.cause.take());
    }
    others.append(&mut errors);
    others
}

/// One step can carry out several commits. An action that no commit explains goes with the step's others.
fn split_by_commit(whole: &Occurrence, candidates: &[Candidate]) -> Vec<(Option<CommitSummary>, Occurrence)> {
    let step = &whole.step;
    if step.actions.is_empty() {
        let no_action = RecordedAction { text: String::new(), differed: None };
        return vec![(blame::choose(candidates, step, &no_action).cloned(), whole.clone())];
    }
    let chosen: Vec<_> = step.actions.iter().map(|action| blame::choose(candidates, step, action)).collect();
    let usual = chosen.iter().copied().flatten().next();
    let mut shares: Vec<(Option<CommitSummary>, Occurrence)> = Vec::new();
    for (action, commit) in step.actions.iter().zip(&chosen) {
        let commit = commit.or(usual.filter(|_| action.differed.is_none() && !action.is_repair()));
        match shares.iter_mut().find(|(other, _)| other.as_ref() == commit) {
            Some((_, share)) => share.step.actions.push(action.clone()),
            None => {
                let mut share = whole.clone();
                share.step.actions = vec![action.clone()];
                share.step.unlisted = if shares.is_empty() { step.unlisted } else { 0 };
                shares.push((commit.cloned(), share));
            }
        }
    }
    shares
}

/// The kind of an occurrence that no commit asked for, and what it shares with the others of its entry.
fn unasked_cause(occurrence: &Occurrence) -> (EntryKind, String) {
    let step = &occurrence.step;
    let kind = match step.kind {
        StepKind::Error => EntryKind::Error,
        _ if step.actions.iter().any(|action| action.differed.is_some() || action.is_repair()) => EntryKind::Drift,
        _ => EntryKind::Automatic,
    };
    let in_force = if let Origin::Tree { in_force, .. } = &occurrence.origin { in_force.as_str() } else { "" };
    let cause = step.cause.as_ref().filter(|_| kind == EntryKind::Error);
    (kind, format!("{in_force} {:?} {cause:?}", step.actions))
}

/// `occurrences` come oldest first. `status` is that of the commit under which the newest of them happened.
fn outcome(occurrences: &[Occurrence], status: Option<&Report>) -> Outcome {
    if occurrences.iter().any(|it| matches!(it.origin, Origin::Refusal(_))) {
        return Outcome::Refused;
    }
    let paths: BTreeSet<_> = occurrences.iter().map(|it| it.step.path.as_str()).collect();
    let lines = status.iter().flat_map(|status| &status.entries).filter(|line| paths.contains(line.path.as_str()));
    let state = lines.map(|line| line.state).max();
    // The last word on a target counts. The undo of a failed trial is a step that succeeds, so trials count apart.
    let last = occurrences.iter().map(|it| ((it.step.kind, &it.step.path, &it.step.target), it.step.outcome));
    let last: BTreeMap<_, _> = last.collect();
    let has = |outcome| last.values().any(|own| *own == outcome);
    let has_failed_trial = last.iter().any(|((kind, ..), own)| *kind == StepKind::Trial && *own == Outcome::Failed);
    match state {
        _ if has(Outcome::Running) => Outcome::Running,
        Some(State::Converged) if !has_failed_trial => Outcome::Converged,
        _ if has(Outcome::Failed) => Outcome::Failed,
        _ if has(Outcome::Unfinished) => Outcome::Unfinished,
        _ => state.map_or(Outcome::Done, Outcome::from),
    }
}

/// Targets on which the same happened share an event.
fn events(occurrences: &[Occurrence], kind: EntryKind) -> Vec<HistoryEvent> {
    let (mut events, mut indexes) = (Vec::<HistoryEvent>::new(), BTreeMap::new());
    for Occurrence { step, first, last, times, .. } in occurrences {
        let text = |action: &RecordedAction| match (step.kind, &action.differed) {
            (StepKind::Trial, _) => format!("try {}", action.text),
            (_, Some(fields)) if kind == EntryKind::Drift => format!("{} ({fields})", action.text),
            _ => action.text.clone(),
        };
        let more = (step.unlisted > 0).then(|| format!("{} more", step.unlisted));
        let actions: Vec<_> = step.actions.iter().map(text).chain(more).collect();
        let index = *indexes.entry((&step.path, step.outcome, actions.clone(), &step.cause)).or_insert(events.len());
        if index == events.len() {
            let (path, cause, outcome) = (step.path.clone(), step.cause.clone(), step.outcome);
            events.push(HistoryEvent {
                path,
                targets: Vec::new(),
                outcome,
                actions,
                cause,
                first: *first,
                last: *last,
                times: 0,
            });
        }
        let event = &mut events[index];
        let is_repeat = event.targets.contains(&step.target) || step.target.is_empty();
        event.times = if is_repeat { event.times + times } else { event.times.max(*times) };
        event.targets.extend((!is_repeat).then(|| step.target.clone()));
        (event.first, event.last) = (event.first.min(*first), event.last.max(*last));
    }
    events
}
