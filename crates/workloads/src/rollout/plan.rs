//! Advances a rollout's record. No I/O and no clock.
//!
//! The record makes one transition a round, and only on what is observed. Objects and traffic follow from the record,
//! so whatever was interrupted is done again. The stable Deployment changes only while the copy has all traffic.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::duration::HumanDuration;
use serde_json::Value;

use self::Transition::{Changed, Idle, Start, Wait};
use super::check::{CheckResult, RolloutCheck};
use super::config::{RolloutConfig, StepAction};
use super::objects::{AppObjects, REVISION, job_of};
use super::outage::is_eviction;
use super::reason::RolloutWait::{self, Expecting, Until};
use super::record::RolloutPhase::{Draining, Promoting, Resizing, Restoring, Returning, Trial};
use super::record::{AppRevision, RolloutAttempt, RolloutFailure, RolloutRecord, StepProgress};
use super::route::{CanaryTraffic, RouteStatus};
use super::routing::Routing;
use crate::object::health::{ObjectHealth, health};
use crate::object::{DEPLOYMENT, Json, ObjectKey, fields, marks};
use crate::time::after;

/// Each outage starts its step over, so without this limit pods that keep crashing would never miss a deadline.
const FATAL_OUTAGES: u32 = 3;

pub struct ObservedRollout {
    pub config: Arc<RolloutConfig>,
    pub app: AppObjects,
    pub record: RolloutRecord,
    pub now: Timestamp,
    /// The live stable Deployment.
    pub stable: Option<Value>,
    /// The live Deployment of the new revision.
    pub copy: Option<Value>,
    /// The copy's pods. They are read only when it has just lost all available ones.
    pub pods: Option<Vec<Value>>,
    /// An object that has the copy's name and was not applied by Orbiter.
    pub taken: Option<ObjectKey>,
    pub routing: Routing,
    /// The result of the measurement that was due.
    pub measured: Option<CheckResult>,
}

/// What is observed of a rollout whose app has no `rollout` any more, has another name, or is leaving.
pub struct ObservedCleanup {
    pub record: RolloutRecord,
    pub now: Timestamp,
    /// `None` if no attempt is under way.
    pub routing: Option<Routing>,
    /// The live stable Deployment and the live copy of the attempt.
    pub stable: Option<Value>,
    pub copy: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub enum Transition {
    /// The stable Deployment has the tree's revision, or is about to.
    Idle,
    /// The copy has yet to be applied. No deadline runs while the quota or another workload holds it back.
    Start,
    /// The record has changed, as the text describes.
    Changed(String),
    Wait(RolloutWait),
}

/// What follows the step under way.
enum StepVerdict {
    Enter(usize),
    Promote,
    Fail(String),
    Stay(Transition),
}

/// Why a Deployment does not run `revision` in at least `replicas` ready pods.
fn unready(name: &str, live: Option<&Value>, revision: &AppRevision, replicas: u64) -> Option<String> {
    let cause = match live.filter(|live| live.annotation(REVISION) == Some(&revision.id)) {
        None => "it is not applied yet".to_owned(),
        Some(live) if live["spec"]["replicas"].as_u64().unwrap_or(1) < replicas => {
            format!("it is not scaled to {replicas} pods yet")
        }
        Some(live) if live["spec"]["paused"] == true => "it is paused".to_owned(),
        Some(live) => match health(DEPLOYMENT, live) {
            ObjectHealth::Ready => return None,
            ObjectHealth::Progressing(cause) | ObjectHealth::Failed(cause) => cause,
        },
    };
    Some(format!("the Deployment {name} is not ready: {cause}"))
}

pub fn has_pods(live: Option<&Value>) -> bool {
    live.is_some_and(|live| live["status"]["availableReplicas"].as_u64().unwrap_or(0) > 0)
}

/// Takes the traffic off the copy, and then ends the attempt.
pub fn unwind(record: &mut RolloutRecord, routing: &Routing, deadline: Duration, now: Timestamp) -> Transition {
    let Some(attempt) = &mut record.attempt else { return Idle };
    let (id, copy) = (attempt.revision.id.clone(), attempt.copy.name.clone());
    let until = after(attempt.since, attempt.delay);
    match (&attempt.phase, routing.status(&CanaryTraffic::NONE, &attempt.routes)) {
        (Returning, RouteStatus::InForce) => {
            attempt.enter(Draining, now);
            Changed(format!("record that {copy} gets no more traffic"))
        }
        (Returning, RouteStatus::Pending(cause) | RouteStatus::Refused(cause)) => {
            wait_in_rollback(cause, after(attempt.since, deadline), now)
        }
        (Draining, _) if now < until => Wait(Until { what: format!("{copy} stays for its last requests"), until }),
        (Draining, _) if !routing.autoscalers.resume().is_empty() => {
            Wait(Expecting("the autoscaler may not scale down yet".to_owned()))
        }
        (Draining, _) if routing.unwritten(&CanaryTraffic::NONE).is_none() => {
            record.attempt = None;
            Changed(format!("end the rollout of revision {id}"))
        }
        _ => {
            attempt.enter(Returning, now);
            Changed(format!("withdraw revision {id}"))
        }
    }
}

/// A rollback has nothing to fall back on, so a missed deadline only changes the reason.
fn wait_in_rollback(cause: String, deadline: Timestamp, now: Timestamp) -> Transition {
    Wait(if now > deadline { RolloutWait::Overdue(cause) } else { Expecting(cause) })
}

fn fail(record: &mut RolloutRecord, failure: RolloutFailure) -> Transition {
    let text = format!("roll back revision {}: {}", failure.revision, failure.cause);
    record.failure = Some(failure);
    Changed(text)
}

impl ObservedRollout {
    pub fn advance(&self, record: &mut RolloutRecord) -> Transition {
        let Some(attempt) = &mut record.attempt else { return self.begin(record) };
        let (name, id) = (&self.app.deployment.key.name, attempt.revision.id.clone());
        // A record of 0.1.0 has no `stable_replicas`. Once the trial is over, the copy has the size of the app.
        if attempt.stable_replicas == 0 && matches!(attempt.phase, Promoting | Restoring) {
            attempt.stable_replicas = attempt.replicas;
        }
        attempt.stable_replicas = attempt.stable_replicas.max(self.live_replicas().unwrap_or(0));
        let size = self.stable_size(attempt);
        let stable_lacks = |revision| unready(name, self.stable.as_ref(), revision, size);
        let deadline = after(attempt.since, self.config.deadline);
        // The copy has all traffic, also on a route that the spec has selected only since the trial.
        if matches!(attempt.phase, Promoting | Restoring) {
            attempt.routes.extend(self.routing.targets());
        }
        match attempt.phase.clone() {
            Trial(trial) if id != self.app.revision().id || attempt.copy != self.copy_key() => {
                self.withdraw(record, &trial);
                Changed(format!("withdraw revision {id}, as the tree has moved on"))
            }
            Trial(trial) => self.advance_trial(record, trial),
            // The revision has passed every step, so its promotion is finished even if the tree has moved on.
            Promoting => match stable_lacks(&attempt.revision) {
                None => {
                    record.stable = Some(attempt.revision.clone());
                    attempt.enter(Returning, self.now);
                    Changed(format!("record revision {id} as stable"))
                }
                Some(cause) if self.now > deadline => {
                    let failure = self.failure(attempt, format!("at the promotion, {}", self.missed(&cause)));
                    attempt.enter(Restoring, self.now);
                    fail(record, failure)
                }
                Some(cause) => Wait(Expecting(cause)),
            },
            Restoring => match record.stable.as_ref().and_then(stable_lacks) {
                Some(cause) => wait_in_rollback(cause, deadline, self.now),
                None => unwind(record, &self.routing, self.config.deadline, self.now),
            },
            Resizing => match record.stable.as_ref().and_then(stable_lacks) {
                Some(cause) if self.now <= deadline && self.copy_serves(attempt) => Wait(Expecting(cause)),
                _ => unwind(record, &self.routing, self.config.deadline, self.now),
            },
            Returning | Draining => unwind(record, &self.routing, self.config.deadline, self.now),
        }
    }

    pub fn copy_key(&self) -> ObjectKey {
        self.app.copy_key(self.config.style.track())
    }

    /// The number of pods that the app has outside a rollout.
    pub fn full_replicas(&self) -> u64 {
        let recorded = self.record.attempt.as_ref().map(|attempt| attempt.stable_replicas);
        self.declared_replicas().or(self.live_replicas().max(recorded)).unwrap_or(1)
    }

    fn declared_replicas(&self) -> Option<u64> {
        self.app.deployment.body["spec"]["replicas"].as_u64()
    }

    fn live_replicas(&self) -> Option<u64> {
        self.stable.as_ref()?["spec"]["replicas"].as_u64()
    }

    /// The number of pods that the stable Deployment needs before the traffic returns to it.
    fn stable_size(&self, attempt: &RolloutAttempt) -> u64 {
        let most = self.declared_replicas().unwrap_or(u64::MAX).min(self.routing.autoscalers.most_replicas());
        attempt.stable_replicas.min(most)
    }

    /// The size to give back to a stable Deployment that has shrunk.
    pub fn lost_size(&self, attempt: &RolloutAttempt) -> Option<u64> {
        let size = self.stable_size(attempt);
        (self.live_replicas()? < size).then_some(size)
    }

    /// Whether the copy gets requests and can answer them.
    fn copy_serves(&self, attempt: &RolloutAttempt) -> bool {
        let traffic = self.routing.current();
        traffic != CanaryTraffic::NONE
            && has_pods(self.copy.as_ref())
            && !matches!(self.routing.status(&traffic, &attempt.routes), RouteStatus::Refused(_))
    }

    fn begin(&self, record: &mut RolloutRecord) -> Transition {
        let target = self.app.revision();
        let Some(stable) = &record.stable else {
            record.stable = self.running(&target);
            return record.stable.as_ref().map_or(Idle, |it| Changed(format!("record revision {} as stable", it.id)));
        };
        if let Some(cause) = self.routing.unwritten(&CanaryTraffic::NONE) {
            return Wait(Expecting(cause));
        }
        if stable.id == target.id {
            let failure = record.failure.take();
            return failure.map_or(Idle, |it| Changed(format!("forget the failed revision {}", it.revision)));
        }
        let retry = self.config.retry_after.filter(|time| *time <= self.now);
        if let Some(failure) = &record.failure
            && (&failure.revision, &failure.strategy) == (&target.id, &self.config.digest)
            && (retry.is_none() || retry == failure.retry)
        {
            return Wait(RolloutWait::Failed { revision: target.id, cause: failure.cause.clone() });
        }
        if self.full_replicas() == 0 {
            let text = format!("record revision {} as stable, as the app has no pods", target.id);
            record.stable = Some(target);
            return Changed(text);
        }
        if let Some(key) = &self.taken {
            return Wait(RolloutWait::Taken(key.clone()));
        }
        if let Some(cause) = self.obstacle() {
            return Wait(RolloutWait::NoRoute(cause));
        }
        if self.copy.as_ref().is_none_or(|copy| copy.annotation(REVISION) != Some(&target.id)) {
            return Start;
        }
        let text = format!("begin the rollout of revision {}", target.id);
        record.failure = None;
        record.attempt = Some(RolloutAttempt {
            revision: target,
            copy: self.copy_key(),
            replicas: self.config.replicas(0, self.full_replicas()),
            stable_replicas: self.live_replicas().unwrap_or(0),
            routes: self.routing.targets(),
            delay: self.config.delay,
            retry,
            outages: 0,
            phase: Trial(self.progress_at(0)),
            since: self.now,
        });
        Changed(text)
    }

    /// Why the routes could not carry one of the steps.
    pub fn obstacle(&self) -> Option<String> {
        (1..=self.config.steps.len()).find_map(|count| self.routing.obstacle(&self.config.traffic(count)))
    }

    /// The revision that the stable Deployment serves, for a record that names none. Without one there is no rollout.
    fn running(&self, target: &AppRevision) -> Option<AppRevision> {
        let live = self.stable.as_ref()?;
        let differences = fields::differences(&self.app.deployment.body, live, marks::MANAGER);
        let is_of_pods = |path: &str| path.starts_with("spec.template.") && !path.ends_with(marks::SECRETS);
        let is_target = match live.annotation(REVISION) {
            Some(id) => id == target.id,
            None => !differences.iter().any(|it| is_of_pods(&it.path)),
        };
        if is_target {
            return (health(DEPLOYMENT, live) == ObjectHealth::Ready).then(|| target.clone());
        }
        let mut found = AppRevision::of(&fields::as_applied(live, "apps/v1", "Deployment", marks::MANAGER));
        // An image that someone else has set is no longer among our fields, and the pods cannot do without one.
        if found.template["spec"]["containers"][0]["image"].is_null() {
            found = AppRevision::of(live);
        }
        found.id = live.annotation(REVISION).map_or(found.id, str::to_owned);
        (has_pods(Some(live)) && live.annotation(marks::APPLIED).is_some()).then_some(found)
    }

    /// The progress of a trial that has just entered the step `index`.
    fn progress_at(&self, index: usize) -> StepProgress {
        let begun = self.config.steps.iter().take(index + 1).map(|step| step.digest.clone()).collect();
        StepProgress { begun, ..StepProgress::default() }
    }

    fn missed(&self, cause: &str) -> String {
        format!("after {}, {cause}", HumanDuration(self.config.deadline))
    }

    fn failure(&self, attempt: &RolloutAttempt, cause: String) -> RolloutFailure {
        RolloutFailure {
            revision: attempt.revision.id.clone(),
            strategy: self.config.digest.clone(),
            retry: attempt.retry,
            // The cause loses its advice, since the wait for a failed revision has advice of its own.
            cause: cause.split("; ").next().unwrap_or_default().to_owned(),
            job: self.config.due_check(attempt, self.now).is_some_and(RolloutCheck::is_job).then(|| job_of(attempt)),
        }
    }

    /// Ends the trial. A copy that never got past its first step has had no traffic, so it needs no rollback.
    fn withdraw(&self, record: &mut RolloutRecord, trial: &StepProgress) {
        if trial.begun.len() <= 1 {
            record.attempt = None;
        } else if let Some(attempt) = &mut record.attempt {
            let must_grow = self.lost_size(attempt).is_some() && self.copy_serves(attempt);
            attempt.enter(if must_grow { Resizing } else { Returning }, self.now);
        }
    }

    fn advance_trial(&self, record: &mut RolloutRecord, mut trial: StepProgress) -> Transition {
        let Some(attempt) = &mut record.attempt else { return Idle };
        attempt.routes.extend(self.routing.targets());
        attempt.delay = self.config.delay;
        let (id, index) = (attempt.revision.id.clone(), self.config.position(&trial));
        let result = match index {
            Some(index) => self.run_step(attempt, &mut trial, index),
            None => StepVerdict::Enter(self.config.unchanged(&trial)),
        };
        match result {
            StepVerdict::Stay(next) => {
                attempt.phase = Trial(trial);
                next
            }
            StepVerdict::Enter(index) if index < self.config.steps.len() => {
                attempt.enter(Trial(self.progress_at(index)), self.now);
                attempt.replicas = attempt.replicas.max(self.config.replicas(index, self.full_replicas()));
                Changed(format!("take revision {id} to {}", self.config.name_of(index)))
            }
            StepVerdict::Enter(_) | StepVerdict::Promote => {
                attempt.enter(Promoting, self.now);
                Changed(format!("promote revision {id}"))
            }
            StepVerdict::Fail(cause) => {
                let failure = self.failure(attempt, format!("at {}, {cause}", self.config.name_of(index.unwrap_or(0))));
                self.withdraw(record, &trial);
                fail(record, failure)
            }
        }
    }

    fn copy_lacks(&self, attempt: &RolloutAttempt) -> Option<String> {
        unready(&attempt.copy.name, self.copy.as_ref(), &attempt.revision, attempt.replicas)
    }

    /// Waits until the deadline, counted from `since`, and then fails.
    fn expect(&self, cause: String, since: Timestamp) -> StepVerdict {
        let is_late = self.now > after(since, self.config.deadline);
        if is_late { StepVerdict::Fail(self.missed(&cause)) } else { StepVerdict::Stay(Wait(Expecting(cause))) }
    }

    fn run_step(&self, attempt: &mut RolloutAttempt, trial: &mut StepProgress, index: usize) -> StepVerdict {
        use StepVerdict::*;
        let (routing, step, traffic) = (&self.routing, &self.config.steps[index], self.config.traffic(index + 1));
        attempt.replicas = attempt.replicas.max(self.config.replicas(index, self.full_replicas()));
        if let Some(cause) = routing.obstacle(&traffic) {
            return Fail(cause);
        }
        if index > 0 && !trial.is_down && !has_pods(self.copy.as_ref()) {
            let was_evicted = self.pods.as_ref().is_some_and(|pods| is_eviction(pods, attempt.since));
            attempt.outages += u32::from(!was_evicted);
            if attempt.outages >= FATAL_OUTAGES {
                return Fail(format!("{} has lost all its pods {FATAL_OUTAGES} times", attempt.copy.name));
            }
            (trial.is_down, attempt.since) = (true, self.now);
            return Stay(Changed(format!("record that {} has lost its pods", attempt.copy.name)));
        }
        match self.copy_lacks(attempt) {
            Some(cause) if trial.is_down || step.action.shifts_traffic() => return self.expect(cause, attempt.since),
            _ if trial.is_down => return Enter(index),
            _ => {}
        }
        let since = attempt.since;
        let wait = |what: &str, length, then| match after(since, length) {
            until if self.now < until => Stay(Wait(Until { what: what.to_owned(), until })),
            _ => then,
        };
        let result = match &step.action {
            StepAction::Check(check) => self.measure(check, attempt, trial, index),
            StepAction::Pause(length) => wait("it pauses", *length, Enter(index + 1)),
            StepAction::Linger => wait("the old version stays", self.config.delay, Promote),
            StepAction::Approval => self.approval(index, attempt).map_or(Enter(index + 1), |it| Stay(Wait(it))),
            _ => match routing.status(&traffic, &routing.targets()) {
                RouteStatus::InForce => Enter(index + 1),
                // Requests may be failing. At the start, the controller may just not have seen the copy's Service.
                RouteStatus::Refused(cause) if index > 0 => Fail(cause),
                RouteStatus::Pending(cause) | RouteStatus::Refused(cause) => self.expect(cause, since),
            },
        };
        match (result, routing.unwritten(&traffic)) {
            (Enter(_) | Promote, Some(cause)) => Stay(Wait(Expecting(cause))),
            (result, _) => result,
        }
    }

    fn approval(&self, index: usize, attempt: &RolloutAttempt) -> Option<RolloutWait> {
        let (revision, step) = (attempt.revision.id.clone(), self.config.steps[index].number?);
        let is_given = self.config.approval.as_ref().is_some_and(|it| it.revision == revision && it.step >= step);
        (!is_given).then_some(RolloutWait::Approval { revision, step })
    }

    fn measure(
        &self,
        check: &RolloutCheck,
        attempt: &mut RolloutAttempt,
        trial: &mut StepProgress,
        index: usize,
    ) -> StepVerdict {
        use StepVerdict::{Enter, Fail, Stay};
        let (due, number) = (check.next_measurement(attempt.since, trial.measured), trial.measured + 1);
        let which = format!("measurement {number} of {}", check.count);
        let outcome = match self.measured.clone() {
            None => return Stay(Wait(Until { what: format!("{which} is not due"), until: due })),
            Some(CheckResult::NoData(cause)) => return self.expect(cause, due),
            // A failed Job has used up `failures` already, as its `backoffLimit`.
            Some(CheckResult::Fail(cause)) if trial.failed >= check.failures || check.is_job() => return Fail(cause),
            _ if number >= check.count => return Enter(index + 1),
            Some(CheckResult::Fail(cause)) => {
                trial.failed += 1;
                format!("failed: {cause}")
            }
            Some(CheckResult::Pass) => "passed".to_owned(),
        };
        (trial.measured, attempt.since) = (number, self.now);
        Stay(Changed(format!("record {which} at {} as {outcome}", self.config.name_of(index))))
    }

    /// The traffic that the copy should get. A step's own share waits until the pods for it are ready.
    pub fn traffic(&self, attempt: &RolloutAttempt) -> CanaryTraffic {
        match &attempt.phase {
            _ if !has_pods(self.copy.as_ref()) => CanaryTraffic::NONE,
            Trial(trial) if !trial.is_down => {
                let index = self.config.position(trial).unwrap_or_default();
                self.config.traffic(index + usize::from(self.copy_lacks(attempt).is_none()))
            }
            Promoting | Restoring => CanaryTraffic::ALL,
            Resizing => self.routing.current(),
            _ => CanaryTraffic::NONE,
        }
    }
}
