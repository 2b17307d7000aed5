//! Which build gets new workflows. There is one routing change per pass, and taking a ramp away waits for nothing.

use std::time::Duration;

use jiff::Timestamp;

use super::{Change, Decision, Planner, Reason};
use crate::object::health::Health;
use crate::temporal::spec::Strategy;
use crate::temporal::state::{Outcome, Ramp, Register, State};
use crate::time::after;

/// A build that was current this recently has proven itself, so going back to it takes no gate and no steps.
const FAST_ROLLBACK: Duration = Duration::from_hours(1);
const TIME_TO_POLL: Duration = Duration::from_mins(10);

impl Planner<'_> {
    pub(super) fn route(&self, decision: &mut Decision) {
        let Some(register) = &self.seen.register else {
            decision.wait = self.check_target().err();
            return;
        };
        let holder = register.other_manager(self.identity).map(|manager| Reason::HeldBy(manager.to_owned()));
        let is_manual = self.policy.strategy == Strategy::Manual;
        // Temporal refuses a person's changes for as long as Orbiter is the manager.
        if is_manual && register.is_managed_by(self.identity) {
            decision.changes.push(Change::ReleaseManager);
        }
        let next = match register.state(&self.policy.target) {
            state if register.ramp.is_some() && state != State::Ramping && !is_manual => Ok(Some(Change::ClearRamp)),
            State::Current => self.check_pods().map(|()| None),
            _ => self.check_target().and_then(|()| self.advance(register, decision)),
        };
        match (next, holder) {
            (Ok(Some(_)) | Err(Reason::Pause { .. }), Some(held)) => decision.wait = Some(held),
            (next, held) => {
                decision.notices.extend(held.map(|held| held.to_string()));
                match next {
                    Ok(change) => decision.changes.extend(change),
                    Err(reason) => decision.wait = Some(reason),
                }
            }
        }
    }

    /// Whether all of the target's pods are there.
    fn check_pods(&self) -> Result<(), Reason> {
        let target = self.policy.target.clone();
        match self.seen.builds.get(&target).map(|build| build.health.clone()) {
            Some(Health::Ready) => Ok(()),
            Some(Health::Progressing(cause)) => Err(Reason::Unready(target, cause)),
            Some(Health::Failed(cause)) => Err(Reason::PodsFailed(target, cause)),
            None => Err(Reason::Unready(target, "it has no Deployment yet".to_owned())),
        }
    }

    /// Whether the target could work on what it is given.
    fn check_target(&self) -> Result<(), Reason> {
        let target = &self.policy.target;
        if self.seen.builds.get(target).is_none_or(|build| build.available.is_none()) {
            self.check_pods()?;
            return Err(Reason::Unready(target.clone(), "it has no available pod".to_owned()));
        }
        if self.seen.state(target) == State::NotRegistered || self.seen.candidate.queues.is_empty() {
            return Err(self.within_deadline(Reason::NotRegistered(target.clone())));
        }
        Ok(())
    }

    /// For a wait on the target's workers to poll.
    fn within_deadline(&self, reason: Reason) -> Reason {
        let available = self.seen.builds.get(&self.policy.target).and_then(|build| build.available);
        if available.is_some_and(|since| self.is_past(since, TIME_TO_POLL)) {
            Reason::Overdue(reason.into())
        } else {
            reason
        }
    }

    /// For a target that is fit and not current. None while its gate is being started.
    fn advance(&self, register: &Register, decision: &mut Decision) -> Result<Option<Change>, Reason> {
        let (target, strategy) = (&self.policy.target, self.policy.strategy);
        let replaced = register.versions.get(target).and_then(|version| version.replaced);
        let is_rollback = strategy != Strategy::Manual && replaced.is_some_and(|at| !self.is_past(at, FAST_ROLLBACK));
        if self.policy.has_gate && !is_rollback && !self.pass_gate(decision)? {
            return Ok(None);
        }
        let ramp = register.ramp.as_ref().filter(|_| register.state(target) == State::Ramping);
        let is_alone = register.current.is_none() && ramp.is_none() && !self.seen.candidate.has_unversioned_workers;
        match strategy {
            Strategy::Manual => Err(Reason::Manual(target.clone())),
            Strategy::Progressive if !is_rollback && !is_alone => self.next_step(ramp),
            _ => Ok(Some(Change::MakeCurrent(target.clone()))),
        }
    }

    /// False if it had runs to start.
    fn pass_gate(&self, decision: &mut Decision) -> Result<bool, Reason> {
        let (candidate, build) = (&self.seen.candidate, &self.policy.target);
        let runs: Vec<_> = candidate.workflow_queues().map(|queue| (queue, candidate.runs.get(queue))).collect();
        if runs.is_empty() {
            return Err(self.within_deadline(Reason::GateHasNoQueue(build.clone())));
        }
        let lacking: Vec<_> = runs.iter().filter(|(_, run)| run.is_none()).map(|(queue, _)| *queue).collect();
        if !lacking.is_empty() {
            candidate.lacks_input.clone().map(Reason::GateLacksInput).map_or(Ok(()), Err)?;
            let start = |queue: &String| Change::StartGate { build: build.clone(), queue: queue.clone() };
            decision.changes.extend(lacking.into_iter().map(start));
            return Ok(false);
        }
        let mut passed = Ok(true);
        for run in runs.into_iter().filter_map(|(_, run)| run) {
            match run.outcome {
                Outcome::Ended(how) => return Err(Reason::GateFailed { id: run.id.clone(), how }),
                Outcome::Open => passed = Err(Reason::GateRuns(run.id.clone())),
                Outcome::Completed => {}
            }
        }
        passed
    }

    fn next_step(&self, ramp: Option<&Ramp>) -> Result<Option<Change>, Reason> {
        let (build, steps) = (self.policy.target.clone(), &self.policy.steps);
        let index = ramp.map_or(0, |ramp| self.active_step(ramp));
        let Some(step) = steps.get(index) else { return Ok(None) };
        let Some(ramp) = ramp.filter(|ramp| ramp.percentage == f32::from(step.ramp)) else {
            return Ok(Some(Change::Ramp(build, step.ramp)));
        };
        match steps.get(index + 1) {
            _ if !self.is_past(ramp.since, step.pause.0) => {
                Err(Reason::Pause { build, percentage: step.ramp, until: after(ramp.since, step.pause.0) })
            }
            Some(next) => Ok(Some(Change::Ramp(build, next.ramp))),
            None => Ok(Some(Change::MakeCurrent(build))),
        }
    }

    fn active_step(&self, ramp: &Ramp) -> usize {
        self.policy.steps.iter().rposition(|step| f32::from(step.ramp) <= ramp.percentage).unwrap_or(0)
    }

    pub(super) fn is_past(&self, since: Timestamp, delay: Duration) -> bool {
        self.now > after(since, delay)
    }

    /// `step 1 of 2, a 90%, b 10%`
    pub fn progress(&self) -> Option<String> {
        let register = self.seen.register.as_ref()?;
        let name = |build: Option<_>| build.map_or("unversioned".to_owned(), ToString::to_string);
        let Some(ramp) = &register.ramp else {
            return register.current.as_ref().map(|current| format!("{current} is current"));
        };
        let (current, ramping) = (name(register.current.as_ref()), name(ramp.build.as_ref()));
        let shares = format!("{current} {}%, {ramping} {}%", 100.0 - ramp.percentage, ramp.percentage);
        if self.policy.strategy != Strategy::Progressive || register.state(&self.policy.target) != State::Ramping {
            return Some(shares);
        }
        Some(format!("step {} of {}, {shares}", self.active_step(ramp) + 1, self.policy.steps.len()))
    }
}
