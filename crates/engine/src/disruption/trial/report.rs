//! Tells where each change will be or is being tried, what proves it, and how its trial ended.

use std::collections::BTreeMap;

use super::evaluate::subjects;
use super::steps::script_name;
use super::timers::TrialTiming;
use crate::code::Code;
use crate::disruption::{Availability, Change};
use crate::duration::HumanDuration;
use crate::model::Fleet;
use crate::names::{Name, TreePath};
use crate::plan::{Plan, WaitKind, WaitReason, WaitSubject};
use crate::report::{MessageLine, TrialLine, TrialState};
use crate::secret::scrub;
use crate::trials::{AttemptKind, FailedAttempt, Trials};
use crate::words::list;

#[derive(Default)]
pub struct TrialReport {
    pub lines: Vec<TrialLine>,
    pub errors: Vec<MessageLine>,
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum WithheldChange {
    #[error("does not get {subjects}, which failed on {machine}")]
    FailedElsewhere { subjects: String, machine: Name },
}

impl WaitReason for WithheldChange {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Blocked
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        let Self::FailedElsewhere { machine, .. } = self;
        vec![WaitSubject::Machine(machine.clone())]
    }
}

/// `stored` is the record before this round, and `trials` the one after its admission. `plan` gains a wait for each
/// machine that a failed change is kept from.
pub fn report(
    stored: &Trials,
    trials: &Trials,
    availability: &Availability,
    fleet: &Fleet,
    plan: &mut Plan,
) -> TrialReport {
    let pending = std::mem::take(&mut plan.pending);
    let mut lacking: BTreeMap<&str, Vec<(&TreePath, &Name)>> = BTreeMap::new();
    let mut changes: BTreeMap<&str, (&TreePath, &Change)> = BTreeMap::new();
    for (path, name, change) in &pending {
        lacking.entry(&change.id).or_default().push((path, name));
        if !trials.is_new(name) {
            changes.entry(&change.id).or_insert((path, change));
        }
    }
    for machines in lacking.values_mut() {
        machines
            .sort_by_key(|(_, name)| (availability.control_plane_of(name).is_none(), !availability.is_healthy(name)));
    }
    for attempt in trials.attempts.values() {
        changes.extend(attempt.changes.iter().map(|change| (change.id.as_str(), (&attempt.path, change))));
    }
    changes.extend(trials.proven.iter().map(|(id, proof)| (id.as_str(), (&proof.path, &proof.change))));

    let mut report = TrialReport::default();
    for failed in &trials.failed {
        let (subjects, outcome) = (subjects(&failed.changes), outcome(failed, trials, availability));
        let lacking_it = failed.changes.iter().filter_map(|change| lacking.get(change.id.as_str())).flatten();
        let mut others = BTreeMap::from_iter(lacking_it.map(|(path, name)| (*name, *path)));
        others.remove(&failed.machine);
        let reason = WithheldChange::FailedElsewhere { subjects: subjects.clone(), machine: failed.machine.clone() };
        for (name, path) in &others {
            plan.wait(path, *name, &reason);
        }
        let message = format!(
            "the change of {subjects} failed here: {}; {outcome}; correct or revert it, or set `retryAfter` to try again",
            failed.cause
        );
        let facts = fleet.hosts.get(&failed.machine).and_then(|host| host.facts());
        let log = facts.and_then(|facts| facts.scripts.get(&script_name(&failed.id))).map(|log| scrub(log.trim()));
        let line = MessageLine::error(failed.path.clone(), failed.machine.as_str(), Code::TrialFailed, scrub(&message));
        report.errors.push(MessageLine { evidence: log.filter(|log| !log.is_empty()), ..line });
        report.lines.push(TrialLine {
            path: failed.path.clone(),
            change: scrub(&subjects),
            state: TrialState::Failed,
            machine: failed.machine.to_string(),
            then: others.keys().map(ToString::to_string).collect(),
            detail: scrub(&format!("failed at {:.0}, and {outcome}", failed.at)),
        });
    }

    // Changes with the same progress share a line.
    let mut groups: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for (id, (path, change)) in changes.into_iter().filter(|(_, (_, change))| !trials.has_failed(change)) {
        let mut names = lacking.get(id).into_iter().flatten().map(|(_, name)| *name);
        let attempt = trials.attempts.iter().find(|(_, it)| it.has_change(id));
        let (state, machine) = match (trials.proven.get(id), attempt) {
            (Some(proof), _) => (TrialState::Proven, &proof.machine),
            (None, Some((name, _))) if stored.attempts.contains_key(name) => (TrialState::Trying, name),
            (None, Some((name, _))) => (TrialState::Planned, name),
            (None, None) => match names.next() {
                Some(first) => (TrialState::Planned, first),
                None => continue,
            },
        };
        let then: Vec<_> = names.filter(|name| *name != machine).map(ToString::to_string).collect();
        let mut detail = match state {
            TrialState::Proven if then.is_empty() => "every machine has it".to_owned(),
            TrialState::Proven => "the others follow within their budget".to_owned(),
            _ => describe_proof(machine, availability),
        };
        if state != TrialState::Proven
            && let Some(why) = &change.irreversible
        {
            detail += &format!("; it cannot be undone, as {why}");
        }
        groups.entry((path, state, machine, then, detail)).or_default().push(&change.subject);
    }
    for ((path, state, machine, then, detail), mut subjects) in groups {
        subjects.sort_unstable();
        let (path, change, machine) = (path.clone(), scrub(&list(&subjects)), machine.to_string());
        report.lines.push(TrialLine { path, change, state, machine, then, detail });
    }
    report
}

fn describe_proof(machine: &Name, availability: &Availability) -> String {
    let is_node = availability.machines.get(machine).is_some_and(|machine| machine.node.is_some());
    let of_cluster = match (availability.control_plane_of(machine), is_node) {
        (Some(_), _) => ", a Ready Node, ready static pods, a whole etcd",
        (None, true) => ", a Ready Node",
        (None, false) => "",
    };
    let settle_time = HumanDuration(TrialTiming::of(availability, machine, AttemptKind::Restart).settle_time);
    format!("proven by {settle_time} of running services, a passing check{of_cluster} and then a new SSH login")
}

fn outcome(failed: &FailedAttempt, trials: &Trials, availability: &Availability) -> String {
    let name = &failed.machine;
    if let Some(why) = failed.changes.iter().find_map(|change| change.irreversible.as_ref()) {
        return format!("it cannot be undone, as {why}");
    }
    let Some(machine) = availability.machines.get(name) else { return format!("{name} has left") };
    if trials.attempts.get(name).is_some_and(|attempt| attempt.id == failed.id) {
        let when = if machine.is_observed { "is being undone" } else { "is undone once the machine answers" };
        return format!("it {when}");
    }
    match machine.problems().next() {
        None => format!("it was undone, and {name} is healthy again"),
        Some(problem) => format!("it was undone, but {}", problem.text),
    }
}
