//! Runs steps: those of one target in order, targets side by side. It outlives the rounds, and wakes the loop.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tracing::{Instrument, debug, debug_span};

use super::{Event, EventSink};
use crate::code::Code;
use crate::disruption::trial::StepOutcome;
use crate::disruption::{Disruption, Trials};
use crate::guard::guarded;
use crate::names::Name;
use crate::plan::{Step, StepContext, StepError, TargetError, TargetMessage};
use crate::queue::{QueueId, StepFailure, StepQueue, StepQueues, Tick};
use crate::report::StepLine;
use crate::secret::scrub;
use crate::state::StateStore;

/// This deadline is a last resort: each step sets much shorter ones of its own.
const STEP_DEADLINE: Duration = Duration::from_hours(2);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(MAX_RETRY_DELAY)
    .without_max_times();
/// A step that succeeds and is planned again this often in a row is being undone by something else.
const MAX_REPEATS: u32 = 5;
/// A repair that keeps falling due is made this many times, and then once per `MAX_RETRY_DELAY`. Each repair costs two
/// commits on the state branch.
const REPAIR_BURST: u32 = 10;

#[derive(Default)]
struct ExecutorState {
    now: Tick,
    queues: StepQueues,
    tasks: BTreeMap<QueueId, AbortHandle>,
    /// By queue, the hash of the first step of its last run, and how often in a row that step has run.
    repeats: BTreeMap<QueueId, (u64, u32)>,
    /// By queue, a token bucket for each recent repair, stored as the time at which the bucket is full again.
    repairs: BTreeMap<QueueId, BTreeMap<String, Instant>>,
    /// Queues that started in an older generation stop after their current step.
    generation: u64,
    /// Signals a new generation to the steps that are in [`StepContext::wait_for`].
    outdated: watch::Sender<()>,
    finished: Vec<FinishedStep>,
}

impl ExecutorState {
    fn throttled_until(&self, id: &QueueId) -> Option<Instant> {
        let (now, full_at) = (Instant::now(), self.repairs.get(id)?.values().max()?);
        let delay = full_at.saturating_duration_since(now).checked_sub(MAX_RETRY_DELAY * (REPAIR_BURST - 1))?;
        (!delay.is_zero()).then(|| now + delay)
    }

    /// Once a repair's bucket is empty, its queue counts as failed whenever it has work too soon.
    fn count_repair(&mut self, id: &QueueId, repair: TargetMessage) {
        let (now, repairs) = (Instant::now(), self.repairs.entry(id.clone()).or_default());
        repairs.retain(|_, full_at| *full_at > now);
        *repairs.entry(repair.text.clone()).or_insert(now) += MAX_RETRY_DELAY;
        let Some((retry_at, queue)) = self.throttled_until(id).zip(self.queues.get_mut(id)) else { return };
        let text = format!("{}: keeps falling due, so it is done less often; look for what undoes it", repair.text);
        let error = TargetError::of_step(TargetMessage { text, ..repair }, Code::DriftRecurs, None);
        let throttled = StepFailure { error, disrupts: Disruption::None, attempts: 1, retry_at, is_due: false };
        queue.failure.get_or_insert(throttled).retry_at = retry_at;
    }
}

pub struct FinishedStep {
    pub lines: Vec<StepLine>,
    /// For each of the lines, the fields that differed from the tree.
    pub differing: Vec<Vec<String>>,
    /// The commit that was in force when the step was planned.
    pub commit: String,
    pub ended: Timestamp,
    pub error: Option<String>,
}

#[derive(Clone)]
pub struct Executor {
    shared: Arc<Mutex<ExecutorState>>,
    store: Arc<dyn StateStore>,
    observer: EventSink,
    wake: Arc<Notify>,
}

impl Executor {
    pub fn new(store: Arc<dyn StateStore>, observer: EventSink, wake: Arc<Notify>) -> Self {
        Self { shared: Arc::default(), store, observer, wake }
    }

    pub fn now(&self) -> Tick {
        self.shared.lock().now
    }

    pub fn queues(&self) -> StepQueues {
        let mut queues = self.shared.lock().queues.clone();
        for failure in queues.values_mut().filter_map(|queue| queue.failure.as_mut()) {
            failure.is_due = failure.retry_at <= Instant::now();
        }
        queues
    }

    pub fn is_idle(&self) -> bool {
        self.shared.lock().tasks.is_empty()
    }

    pub fn take_finished(&self) -> Vec<FinishedStep> {
        std::mem::take(&mut self.shared.lock().finished)
    }

    /// Clears the failures of queues that were observed with nothing left to do.
    pub fn settle(&self, settled: &[QueueId]) {
        let mut shared = self.shared.lock();
        for id in settled {
            shared.repeats.remove(id);
            if shared.throttled_until(id).is_none() {
                shared.queues.entry(id.clone()).and_modify(|queue| queue.failure = None);
            }
        }
    }

    /// Marks all plans as out of date: each queue stops at its next safe point, and may be retried at once.
    pub fn supersede(&self) {
        let mut shared = self.shared.lock();
        shared.generation += 1;
        shared.outdated.send_replace(());
        shared.repeats.clear();
        shared.repairs.clear();
        shared.queues.values_mut().for_each(|queue| queue.failure = None);
    }

    /// Cancels every running step at once.
    pub fn abort(&self) {
        let mut shared = self.shared.lock();
        shared.generation += 1;
        shared.tasks.values().for_each(AbortHandle::abort);
    }

    pub fn start(&self, steps: Vec<Step>, trials: &Trials, commit: &str) {
        let mut by_queue: BTreeMap<QueueId, Vec<Step>> = BTreeMap::new();
        for step in steps {
            by_queue.entry(QueueId::of(&step.path, &step.target)).or_default().push(step);
        }
        let mut shared = self.shared.lock();
        for (id, steps) in by_queue {
            let Some(first) = steps.first() else { continue };
            // A step that takes part in an attempt is never queued behind another, so it is the first of its queue.
            let takes_part = first.changes().next().is_some() || *first.disrupts() == Disruption::Restart;
            let attempt = match &id {
                QueueId::Machine(name) if takes_part => trials.open_attempt(name).map(str::to_owned),
                _ => None,
            };
            let earlier = shared.queues.remove(&id);
            let queue = StepQueue {
                path: first.path.clone(),
                ended: earlier.as_ref().map(|queue| queue.ended).unwrap_or_default(),
                running: Some(StepLine::all_of(first)),
                disrupts: steps.iter().map(Step::disrupts).max().cloned().unwrap_or_default(),
                failure: earlier.and_then(|queue| queue.failure),
                outcome: None,
                log: None,
                service: None,
            };
            shared.queues.insert(id.clone(), queue);
            let guard = QueueGuard { executor: self.clone(), id: id.clone(), commit: commit.to_owned() };
            let run = self.clone().run_queue(guard, steps, attempt, shared.generation, shared.outdated.subscribe());
            shared.tasks.insert(id, tokio::spawn(run.in_current_span()).abort_handle());
        }
    }

    async fn run_queue(
        self,
        guard: QueueGuard,
        steps: Vec<Step>,
        mut attempt: Option<String>,
        generation: u64,
        outdated: watch::Receiver<()>,
    ) {
        let id = &guard.id;
        let Some(repair) = steps.first().map(describe) else { return };
        let repeats = steps.first().map_or(0, |first| self.count_repeat(id, first));
        let mut failed = None;
        for (index, step) in steps.into_iter().enumerate() {
            if index > 0 && self.shared.lock().generation != generation {
                break;
            }
            let (about, disrupts) = (describe(&step), step.disrupts().clone());
            let machine = step.target.machine().map(Name::as_str);
            let span = debug_span!("step", node = %step.path, machine, action = %about.text);
            let run = self.run_step(&guard, step, &about, attempt.take(), outdated.clone());
            let (code, problem) = match run.instrument(span).await {
                // The step's change is recorded as failed, so the step is not planned again.
                Err(_) if self.shared.lock().queues.get(id).is_some_and(|queue| queue.outcome.is_some()) => break,
                Err(error) => (Code::StepFailed, error),
                Ok(()) if repeats < MAX_REPEATS => continue,
                Ok(()) => (
                    Code::DriftRecurs,
                    format!("done {repeats} times and still due; look for something else that undoes it"),
                ),
            };
            failed = Some((TargetMessage { text: format!("{}: {problem}", about.text), ..about }, code, disrupts));
            break;
        }
        let mut shared = self.shared.lock();
        if shared.generation != generation {
            return;
        }
        let Some(queue) = shared.queues.get_mut(id) else { return };
        let failures = queue.failure.as_ref().map_or(0, |failure| failure.attempts);
        let is_failed_retry = failed.is_some() && failures > 0;
        queue.failure = failed.map(|(message, code, disrupts)| {
            let error =
                TargetError { service: queue.service.take(), ..TargetError::of_step(message, code, queue.log.take()) };
            let delay = RETRY_BACKOFF.build().nth(failures as usize).unwrap_or(MAX_RETRY_DELAY);
            StepFailure { error, disrupts, attempts: failures + 1, retry_at: Instant::now() + delay, is_due: false }
        });
        // Failures in a row are slowed by the back-off, and do not count towards the limit on repairs.
        if !is_failed_retry {
            shared.count_repair(id, repair);
        }
    }

    fn count_repeat(&self, id: &QueueId, step: &Step) -> u32 {
        let mut hasher = DefaultHasher::new();
        step.actions.iter().for_each(|action| (&action.text, &action.diff).hash(&mut hasher));
        let mut shared = self.shared.lock();
        let has_failed = shared.queues.get(id).is_some_and(|queue| queue.failure.is_some());
        let (hash, count) = shared.repeats.entry(id.clone()).or_default();
        *count = if *hash == hasher.finish() { *count + u32::from(!has_failed) } else { 1 };
        *hash = hasher.finish();
        *count
    }

    async fn run_step(
        &self,
        QueueGuard { id, commit, .. }: &QueueGuard,
        step: Step,
        about: &TargetMessage,
        attempt: Option<String>,
        outdated: watch::Receiver<()>,
    ) -> Result<(), String> {
        let lines = StepLine::all_of(&step);
        let differing = step.actions.iter().map(|action| action.differing.clone()).collect();
        if let Some(queue) = self.shared.lock().queues.get_mut(id) {
            (queue.path, queue.running) = (step.path.clone(), Some(lines.clone()));
        }
        (self.observer)(Event::Started(about.clone()));
        let (observer, running) = (self.observer.clone(), about.clone());
        let progress = move |text: String| {
            let text = scrub(&text);
            debug!("{text}");
            observer(Event::Progress(running.clone(), text));
        };
        let start = Instant::now();
        let context = StepContext::new(self.store.clone(), progress).outdated_by(outdated).for_attempt(attempt);
        let work = async {
            let mut work = (step.work)(context.clone());
            // A process that wakes from suspension must send nothing more, even before the watchdog has run.
            let is_lease_lost = || self.store.lease_lost().now_or_never().is_some();
            let outcome = poll_fn(|waker| if is_lease_lost() { Poll::Pending } else { work.poll_unpin(waker) }).await;
            let failed = if let Err(StepError::ChangeFailed(failed)) = &outcome { Some(failed) } else { None };
            if let Some(queue) = self.shared.lock().queues.get_mut(id) {
                queue.log = failed.and_then(|failed| failed.log.clone());
                queue.service = failed.and_then(|failed| failed.service.clone());
            }
            if let Some((attempt, failed)) = context.attempt().zip(failed) {
                context.report(attempt.to_owned(), StepOutcome::Failed(failed.clone()));
            }
            outcome.map_err(anyhow::Error::msg)
        };
        let outcome = guarded(work, STEP_DEADLINE).await;
        if let Some((queue, reported)) = self.shared.lock().queues.get_mut(id).zip(context.take_outcome()) {
            queue.outcome = Some(reported);
        }
        let error = outcome.clone().err();
        (self.observer)(Event::Finished { step: about.clone(), took: start.elapsed(), error: error.clone() });
        let finished = FinishedStep { lines, differing, commit: commit.clone(), ended: Timestamp::now(), error };
        self.shared.lock().finished.push(finished);
        outcome
    }
}

fn describe(step: &Step) -> TargetMessage {
    TargetMessage::new(&step.path, step.target.clone(), scrub(&step.summary()))
}

/// Marks a queue as idle however its task ends, even if the task is aborted before it starts.
struct QueueGuard {
    executor: Executor,
    id: QueueId,
    /// The commit from which the queue's steps were planned.
    commit: String,
}

impl Drop for QueueGuard {
    fn drop(&mut self) {
        let mut shared = self.executor.shared.lock();
        shared.now.advance();
        let now = shared.now;
        shared.tasks.remove(&self.id);
        shared.queues.entry(self.id.clone()).and_modify(|queue| (queue.running, queue.ended) = (None, now));
        self.executor.wake.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_between_tries_doubles_up_to_10_minutes() {
        let delays: Vec<_> = RETRY_BACKOFF.build().take(12).map(|delay| delay.as_secs()).collect();
        assert_eq!(delays, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]);
    }
}
