//! Advances each attempt by the health of its machine: to a proof, or to a failure and its undo.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::steps;
use super::timers::{AttemptTimers, TrialTimers, TrialTiming};
use crate::change::StepOutcome;
use crate::disruption::{Availability, Change, ChangeFailed, Disruption, MachineState, Problem, Severity};
use crate::duration::HumanDuration;
use crate::evidence::EvidenceSource;
use crate::model::{Fleet, Host};
use crate::names::Name;
use crate::plan::{Plan, Target, WaitKind, WaitReason};
use crate::trials::{Attempt, AttemptKind, AttemptPhase, FailedAttempt, Proof, Trials};
use crate::words::list;

/// In a baseline, this marks a machine that was no member of a cluster. Its Node's problems are then ignored.
pub(super) const NOT_A_NODE: &str = "not a node";
/// A late failure shows first on the machines that have had the change longest, so only those are watched.
const MAX_RECIPIENTS: usize = 20;

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "trial-")]
enum TrialWait {
    #[error("is trying {subjects}, and must stay healthy for {settle_time}")]
    Settling { subjects: String, settle_time: HumanDuration },
    #[error("has {subjects}, and is not healthy with it yet: {problem}")]
    NotHealthyYet { subjects: String, problem: String },
    #[error("is back at its last good state, and is not healthy yet: {0}")]
    Recovering(String),
    #[error("is probed again, to see whether its last change works")]
    Unobserved,
}

impl WaitReason for TrialWait {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Soon
    }

    fn evidence(&self) -> Option<EvidenceSource> {
        matches!(self, Self::NotHealthyYet { .. } | Self::Recovering(_)).then_some(EvidenceSource::Problem)
    }
}

/// The machine's problems that it did not have before.
pub(super) fn new_problems<'a>(
    machine: &'a MachineState,
    baseline: &'a BTreeSet<String>,
) -> impl Iterator<Item = &'a Problem> {
    let node = if baseline.contains(NOT_A_NODE) { None } else { machine.node.as_ref() };
    let of_node = node.into_iter().flat_map(|node| &node.problems);
    let all = machine.host_problems.iter().chain(&machine.other_problems).chain(of_node);
    all.filter(|problem| !baseline.contains(&problem.check))
}

pub struct TrialEvaluator<'a> {
    pub availability: &'a Availability,
    pub fleet: &'a Fleet,
    /// The outcome of each machine's last step, with the id of its attempt.
    pub outcomes: BTreeMap<&'a Name, &'a (String, StepOutcome)>,
    /// The machines that a provider is creating, or may have created since it was listed.
    pub being_created: BTreeSet<&'a Name>,
    pub commit: &'a str,
    /// Every planner has said what its machines lack, so a change that none lacks is no longer wanted.
    pub is_plan_whole: bool,
    pub are_all_listed: bool,
    pub now: Timestamp,
    pub trials: Trials,
    pub timers: &'a mut TrialTimers,
    /// What the planners propose. It gains the steps and waits of trials.
    pub plan: &'a mut Plan,
}

impl TrialEvaluator<'_> {
    pub fn run(mut self) -> Trials {
        let attempts_before = self.trials.attempts.len();
        for (name, attempt) in std::mem::take(&mut self.trials.attempts) {
            let name = self.new_name(&name, &attempt).unwrap_or(name);
            if let Some(attempt) = self.advance(&name, attempt) {
                self.trials.attempts.insert(name, attempt);
            }
        }
        let open: BTreeSet<_> = self.trials.attempts.values().map(|attempt| &attempt.id).collect();
        self.timers.attempts.retain(|id, _| open.contains(id));
        self.forget_obsolete();
        let has_changed = self.store_last_good() || self.trials.attempts.len() < attempts_before;
        // The planners have read the old record in this round, and one of them may be waiting for the new.
        if has_changed && self.plan.has_wait(WaitKind::AfterOthers) {
            self.ask_for_another_round();
        }
        self.trials
    }

    /// An attempt follows its machine if that is renamed in the tree.
    fn new_name(&self, name: &Name, attempt: &Attempt) -> Option<Name> {
        if self.availability.machines.contains_key(name) {
            return None;
        }
        let id = attempt.machine_id.as_ref()?;
        let renamed = self.availability.machines.iter().find(|(_, machine)| machine.id.as_ref() == Some(id));
        renamed.map(|(name, _)| name.clone())
    }

    /// `None` once the attempt is over.
    fn advance(&mut self, name: &Name, attempt: Attempt) -> Option<Attempt> {
        let outcome = self.outcomes.get(name).filter(|(id, _)| *id == attempt.id).map(|(_, outcome)| outcome);
        match (&attempt.phase, outcome) {
            (AttemptPhase::Applying, Some(StepOutcome::Failed(failed))) => {
                return Some(self.fail(name, attempt, failed));
            }
            (AttemptPhase::Applying, Some(StepOutcome::LoginConfirmed)) => {
                self.succeed(name, &attempt);
                return None;
            }
            (AttemptPhase::SavingLog(_), Some(StepOutcome::LogSaved)) => {
                return self.wait(name, Attempt { phase: AttemptPhase::Undoing, ..attempt }, TrialWait::Unobserved);
            }
            _ => {}
        }
        let Some(machine) = self.availability.machines.get(name) else { return self.await_listing(name, attempt) };
        if machine.busy_with > Disruption::Repair {
            return self.reset_timers(attempt);
        }
        match &attempt.phase {
            AttemptPhase::Applying => self.watch(name, machine, attempt),
            AttemptPhase::SavingLog(script) if machine.is_observed => {
                let host = self.fleet.hosts.get(name)?;
                steps::save_log(self.plan, &attempt, host, script.clone());
                Some(attempt)
            }
            // A machine that was created for the attempt is replaced by its provider, so there is nothing to undo.
            _ if attempt.kind == AttemptKind::Create => None,
            AttemptPhase::SavingLog(_) => Some(attempt),
            AttemptPhase::Undoing => self.await_recovery(name, machine, attempt),
        }
    }

    /// Advances an attempt whose machine is not among those that are meant to serve.
    fn await_listing(&mut self, name: &Name, attempt: Attempt) -> Option<Attempt> {
        if !self.are_all_listed || self.being_created.contains(name) {
            return Some(attempt);
        }
        // A cloud lists a new machine only once it has published its host key.
        let is_wanted = self.plan.pending.iter().any(|(.., change)| attempt.has_change(&change.id));
        let is_awaited = attempt.kind == AttemptKind::Create && attempt.phase == AttemptPhase::Applying;
        if !is_awaited || !is_wanted || self.fleet.hosts.contains_key(name) {
            // A machine that has not answered yet may be this one under a new name.
            let may_be_renamed = attempt.machine_id.is_some() && !self.fleet.hosts.contains_key(name);
            return (may_be_renamed && self.fleet.hosts.values().any(Host::is_awaited)).then_some(attempt);
        }
        let deadline = TrialTiming::of(self.availability, name, attempt.kind).deadline;
        if self.is_overdue(&attempt, deadline, None) {
            let cause = format!("the machine did not come up within {}", HumanDuration(deadline));
            return Some(self.fail(name, attempt, &ChangeFailed { cause, log: None, service: None }));
        }
        Some(attempt)
    }

    fn watch(&mut self, name: &Name, machine: &MachineState, attempt: Attempt) -> Option<Attempt> {
        let timing = TrialTiming::of(self.availability, name, attempt.kind);
        let subjects = subjects(&attempt.changes);
        // A late probe ends in an answer or in an error, and says nothing until then.
        if machine.is_busy && !machine.is_observed {
            return self.wait(name, attempt, TrialWait::Unobserved);
        }
        // If no machine answers, the bastion is cut off, and the change is not to blame.
        if self.fleet.hosts.len() > 1 && self.fleet.hosts.values().all(|host| host.facts().is_none()) {
            return self.reset_timers(attempt);
        }
        if let Some(problem) = self.worst_problem(name, machine, &attempt) {
            let timers = self.timers_of(&attempt);
            timers.healthy_since = None;
            // A machine that is healthy only now and then would never run out of time otherwise.
            let give_up_at = timers.first_healthy.map(|at| at + timing.settle_time + timing.deadline);
            let is_flapping =
                problem.severity > Severity::Unknown && give_up_at.is_some_and(|at| at <= machine.observed_at);
            let is_late = self.is_overdue(&attempt, timing.deadline, Some(machine)) || is_flapping;
            if is_late && problem.severity == Severity::Unknown && !attempt.is_trial {
                return None;
            }
            if is_late || problem.severity == Severity::Fatal {
                let after = if is_late { format!(" after {}", HumanDuration(timing.deadline)) } else { String::new() };
                let failed = ChangeFailed { cause: problem.text + &after, log: problem.log, service: None };
                return Some(self.fail(name, attempt, &failed));
            }
            return self.wait(name, attempt, TrialWait::NotHealthyYet { subjects, problem: problem.text });
        }
        if attempt.changes.iter().any(|change| self.lacks(name, change)) {
            return if self.is_untouched(name, machine, &attempt) { None } else { self.reset_timers(attempt) };
        }
        // A step that disrupts nothing may be running. The timers go on, but its work may have been observed half done.
        if machine.is_busy || !machine.is_observed {
            return self.wait(name, attempt, TrialWait::Unobserved);
        }
        if !attempt.is_trial {
            self.succeed(name, &attempt);
            return None;
        }
        let (now, timers) = (self.now, self.timers_of(&attempt));
        timers.unhealthy_since = None;
        timers.first_healthy.get_or_insert(now);
        if machine.observed_at < *timers.healthy_since.get_or_insert(now) + timing.settle_time {
            let settle_time = HumanDuration(timing.settle_time);
            return self.wait(name, attempt, TrialWait::Settling { subjects, settle_time });
        }
        steps::confirm_login(self.plan, &attempt, self.fleet.hosts.get(name)?, &subjects);
        Some(attempt)
    }

    /// Whether a healthy Node's step ended before its restart, as when a drain times out. It must be admitted anew.
    fn is_untouched(&self, name: &Name, machine: &MachineState, attempt: &Attempt) -> bool {
        let is_by_cluster = self.availability.control_planes.contains_key(&attempt.path);
        let is_idle = machine.is_observed && !machine.is_busy && !machine.is_drained() && machine.is_healthy();
        is_by_cluster
            && attempt.kind == AttemptKind::Restart
            && is_idle
            && attempt.changes.iter().all(|change| self.lacks(name, change))
    }

    fn worst_problem(&self, name: &Name, machine: &MachineState, attempt: &Attempt) -> Option<Problem> {
        let mut problems: Vec<_> = new_problems(machine, &attempt.baseline).cloned().collect();
        // A restart can break a broken machine in a way that shows no new problem, so only health proves it.
        if attempt.is_trial && attempt.kind == AttemptKind::Restart {
            let old = machine.problems().filter(|it| attempt.baseline.contains(&it.check));
            let lasting = old.filter(|problem| problem.severity > Severity::Unknown);
            problems.extend(lasting.map(|problem| Problem { severity: Severity::Failing, ..problem.clone() }));
        }
        let is_for_a_cluster = self.availability.pool_of(name).is_some_and(|pool| pool.cluster.is_some());
        if attempt.kind == AttemptKind::Create && is_for_a_cluster && machine.node.is_none() {
            problems.push(Problem::new(Severity::Failing, NOT_A_NODE, "it has not joined its cluster"));
        }
        // Of equally severe problems, the first is the cause of the others.
        problems.into_iter().rev().max_by_key(|problem| problem.severity)
    }

    fn await_recovery(&mut self, name: &Name, machine: &MachineState, attempt: Attempt) -> Option<Attempt> {
        let own = Target::from(name);
        let is_due = self.plan.steps.iter().any(|step| step.target == own && *step.disrupts() == Disruption::Undo);
        if is_due || !machine.is_observed || machine.is_busy {
            return self.reset_timers(attempt);
        }
        let problem = new_problems(machine, &attempt.baseline).next()?;
        let deadline = TrialTiming::of(self.availability, name, attempt.kind).deadline;
        let is_irreversible = attempt.changes.iter().any(|change| change.irreversible.is_some());
        if is_irreversible || self.is_overdue(&attempt, deadline, Some(machine)) {
            return None;
        }
        let reason = TrialWait::Recovering(problem.text.clone());
        self.wait(name, attempt, reason)
    }

    fn succeed(&mut self, name: &Name, attempt: &Attempt) {
        for change in &attempt.changes {
            // After a revert the machine lacks the change no longer, although it may never have had it.
            let is_pending = self.plan.pending.iter().any(|(.., pending)| pending.id == change.id);
            if attempt.is_trial {
                self.trials.previous.extend(change.replaces.clone().map(|old| (change.subject.clone(), old)));
            }
            if attempt.is_trial && (is_pending || attempt.commit == self.commit) {
                self.trials.proven.entry(change.id.clone()).or_insert_with(|| Proof {
                    path: attempt.path.clone(),
                    change: change.clone(),
                    machine: name.clone(),
                    commit: self.commit.to_owned(),
                    recipients: BTreeMap::new(),
                });
            }
            let proof = self.trials.proven.get_mut(&change.id);
            if let Some(proof) = proof.filter(|proof| proof.recipients.len() < MAX_RECIPIENTS) {
                proof.recipients.insert(name.clone(), attempt.baseline.clone());
            }
        }
    }

    fn fail(&mut self, name: &Name, attempt: Attempt, failed: &ChangeFailed) -> Attempt {
        // In a trial, only the unproven changes are recorded as failed.
        let is_suspect = |change: &&Change| !attempt.is_trial || !self.trials.is_proven(change);
        let mut changes: Vec<_> = attempt.changes.iter().filter(is_suspect).cloned().collect();
        if changes.is_empty() {
            changes.clone_from(&attempt.changes);
        }
        // A `retryAfter` that has come by now, on whichever machine, is used up.
        let own = self.availability.machines.get(name).and_then(|machine| machine.retry_after);
        let retries = latest_retries(self.plan, self.availability);
        for change in &mut changes {
            change.retry_after = retries.get(change.id.as_str()).copied().flatten().max(own).max(change.retry_after);
        }
        self.trials.failed.push(FailedAttempt {
            id: attempt.id.clone(),
            path: attempt.path.clone(),
            machine: name.clone(),
            changes,
            cause: crate::secret::scrub(&failed.cause),
            commit: attempt.commit.clone(),
            at: self.now,
        });
        self.timers.attempts.remove(&attempt.id);
        self.plan.wait(&attempt.path, name, &TrialWait::Unobserved);
        Attempt { phase: failed.log.clone().map_or(AttemptPhase::Undoing, AttemptPhase::SavingLog), ..attempt }
    }

    fn lacks(&self, name: &Name, change: &Change) -> bool {
        self.plan.pending.iter().any(|(_, machine, pending)| machine == name && pending.id == change.id)
    }

    /// Whether the machine has been unhealthy for `deadline`. The first call starts that clock.
    fn is_overdue(&mut self, attempt: &Attempt, deadline: Duration, machine: Option<&MachineState>) -> bool {
        let now = self.now;
        let since = *self.timers_of(attempt).unhealthy_since.get_or_insert(now);
        since + deadline <= machine.filter(|machine| machine.is_observed).map_or(now, |machine| machine.observed_at)
    }

    fn timers_of(&mut self, attempt: &Attempt) -> &mut AttemptTimers {
        self.timers.attempts.entry(attempt.id.clone()).or_default()
    }

    /// Keeps the attempt, and starts its timers anew.
    fn reset_timers(&mut self, attempt: Attempt) -> Option<Attempt> {
        self.timers.attempts.remove(&attempt.id);
        Some(attempt)
    }

    /// Keeps the attempt, and reports what it waits for.
    fn wait(&mut self, name: &Name, attempt: Attempt, reason: TrialWait) -> Option<Attempt> {
        self.plan.wait(&attempt.path, name, &reason);
        Some(attempt)
    }
}

/// What the changes are about, for a message.
pub(super) fn subjects(changes: &[Change]) -> String {
    let distinct: BTreeSet<_> = changes.iter().map(|change| &change.subject).collect();
    list(&Vec::from_iter(distinct))
}

/// By the id of each change that a machine lacks, the latest `retryAfter` of the change and of those machines.
pub(super) fn latest_retries<'a>(plan: &'a Plan, availability: &Availability) -> BTreeMap<&'a str, Option<Timestamp>> {
    let mut retries: BTreeMap<&str, Option<Timestamp>> = BTreeMap::new();
    for (_, name, change) in &plan.pending {
        let own = availability.machines.get(name).and_then(|machine| machine.retry_after);
        let latest = retries.entry(&change.id).or_default();
        *latest = own.max(change.retry_after).max(*latest);
    }
    retries
}
