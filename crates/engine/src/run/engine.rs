//! One pass through the loop. Steps start only under the lease, and the lease is held only while steps run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{Instrument, instrument, warn};

use super::executor::{Executor, FinishedStep};
use super::journal::{self, LastRound};
use super::{EngineParts, Event, EventSink, RoundOutcome, RunMode, RunRequest, machines, summary};
use crate::code::Code;
use crate::diagnosis::{Diagnoser, Urgency};
use crate::disruption::Disruption;
use crate::disruption::trial::TrialTimers;
use crate::kind::Env;
use crate::model::Fleet;
use crate::names::{Owner, PoolRef, TreePath};
use crate::plan::{Target, TargetError, TargetMessage, Wait, WaitKind, WaitSubject};
use crate::queue::{QueueId, Tick};
use crate::report::{Report, StepLine};
use crate::round::{EngineWait, Planner, Querier, QueryWait, Round, RoundInput};
use crate::state::{Acquired, StateStore, StateUpdate, StoredState};

const POLL: Duration = Duration::from_millis(500);
const LONGEST_POLL: Duration = Duration::from_secs(2);
/// Steps that end at most this far apart share the round that follows.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// After this many dropped plans, a round probes every host.
const TRIES_WITH_REUSE: usize = 2;

pub struct Engine {
    store: Arc<dyn StateStore>,
    cache_dir: PathBuf,
    observer: EventSink,
    wake: Arc<Notify>,
    querier: Querier,
    diagnoser: Diagnoser,
    executor: Executor,
    planned_at: Tick,
    /// How long the queries of the last round took.
    query_time: Duration,
    lease: Option<HeldLease>,
    last: Option<LastRound>,
    may_record: bool,
    /// Steps that have succeeded and are not in any [`RoundOutcome`] yet.
    done: Vec<StepLine>,
    caller_errors: Vec<TargetError>,
    has_read_state: bool,
    is_state_fresh: bool,
    timers: TrialTimers,
    clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
}

struct HeldLease {
    /// The task that aborts all steps when the lease is lost.
    watchdog: AbortHandle,
    finished: Vec<FinishedStep>,
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        self.watchdog.abort();
    }
}

impl Engine {
    pub fn new(parts: EngineParts) -> Self {
        let EngineParts { hosts, store, cache_dir, observer } = parts;
        let wake = Arc::new(Notify::new());
        Self {
            querier: Querier::new(hosts, &wake),
            diagnoser: Diagnoser::default(),
            executor: Executor::new(store.clone(), observer.clone(), wake.clone()),
            store,
            cache_dir,
            observer,
            wake,
            query_time: Duration::ZERO,
            planned_at: Tick::default(),
            lease: None,
            last: None,
            may_record: false,
            done: Vec::new(),
            caller_errors: Vec::new(),
            has_read_state: false,
            is_state_fresh: false,
            timers: TrialTimers::default(),
            clock: Box::new(Timestamp::now),
        }
    }

    /// Replaces the clock, for a simulation in which time passes faster.
    pub fn with_clock(self, clock: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self { clock: Box::new(clock), ..self }
    }

    /// Runs only these pool checks. A check runs as root, so those of a tree that is not merged cannot be trusted.
    pub fn restrict_checks(&mut self, trusted: BTreeMap<PoolRef, String>) {
        self.querier.trusted_checks = Some(trusted);
    }

    /// Sets errors from outside the rounds, such as a refused commit, which every round reports. They hold no step
    /// back. An error on [`Target::repository`] replaces the engine's own error that the state branch cannot be read.
    pub fn set_caller_errors(&mut self, errors: Vec<TargetError>) {
        self.caller_errors = errors;
    }

    /// Lets the next round use the state as the store has just read it. If another writer has changed it since, taking
    /// the lease fails, and the round after reads it.
    pub fn skip_next_refresh(&mut self) {
        self.is_state_fresh = true;
    }

    /// Whether the last round could read the state branch.
    pub fn has_read_state(&self) -> bool {
        self.has_read_state
    }

    pub fn env(&self, request: &RunRequest) -> Env {
        let stored = self.store.stored();
        let owner = Owner { id: stored.orb_id.clone(), name: request.orb.name.clone() };
        Env { owner, stored, cache_dir: self.cache_dir.clone(), now: (self.clock)() }
    }

    /// The machines and how to reach each, without connecting to any, and the error of each provider that failed.
    #[instrument(name = "round", level = "debug", skip_all, fields(commit = request.short_commit()))]
    pub async fn machines(&mut self, request: &RunRequest) -> (Fleet, Vec<String>) {
        let input = RoundInput { request, env: &self.env(request) };
        let observed = self.querier.list_machines(&input, self.executor.now(), QueryWait::ForAll).await;
        let failed = observed.providers.iter().filter_map(|(name, it)| Some((name, it.outcome.as_ref().err()?)));
        let errors = failed.map(|(name, error)| format!("{}: {error}", TreePath::provider(name))).collect();
        (observed.fleet(&input, &self.executor.queues()), errors)
    }

    /// Runs one round that waits for every answer and starts nothing. It uses the state as the store last read it.
    #[instrument(name = "round", level = "debug", skip_all, fields(commit = request.short_commit()))]
    pub async fn preview(&mut self, request: &RunRequest) -> (RoundOutcome, Fleet) {
        let (env, mut round, fleet) = self.round(request, QueryWait::ForAll).await;
        round.plan.steps.append(&mut round.deferred);
        self.diagnoser.diagnose(&mut round, &fleet, Urgency::Now).await;
        (self.summarize(&RoundInput { request, env: &env }, &round, &fleet), fleet)
    }

    /// Like [`Self::preview`], with the caller's errors, and with the recorded failure of each step that is still due.
    #[instrument(name = "round", level = "debug", skip_all, fields(commit = request.short_commit()))]
    pub async fn explain(&mut self, request: &RunRequest) -> RoundOutcome {
        let (env, mut round, fleet) = self.round(request, QueryWait::ForAll).await;
        round.plan.steps.append(&mut round.deferred);
        round.plan.errors.extend(self.caller_errors.iter().cloned());
        let due: BTreeMap<_, _> =
            round.plan.steps.iter().map(|it| ((&it.path, it.target.to_string()), &it.target)).collect();
        let recorded = env.stored.status.iter().map(|status| &status.report).filter(|it| it.commit == request.commit);
        for line in recorded.flat_map(|report| &report.errors) {
            let code = [Code::StepFailed, Code::DriftRecurs].into_iter().find(|code| code.as_ref() == line.code);
            if let Some((code, target)) = code.zip(due.get(&(&line.path, line.target.clone()))) {
                let message = TargetMessage::new(&line.path, (*target).clone(), &line.message);
                let error = TargetError::of_step(message, code, None);
                round.plan.errors.push(TargetError { service: line.service.clone(), ..error });
            }
        }
        self.diagnoser.diagnose(&mut round, &fleet, Urgency::Now).await;
        self.summarize(&RoundInput { request, env: &env }, &round, &fleet)
    }

    /// Probes every host.
    async fn round(&mut self, request: &RunRequest, wait: QueryWait) -> (Env, Round, Fleet) {
        self.querier.reusable.clear();
        self.query_and_plan(request, wait).await.0
    }

    /// A plan that involves a host whose probe was reused is dropped, and made again with a new probe of that host.
    async fn round_reusing_probes(&mut self, request: &RunRequest) -> (Env, Round, Fleet) {
        for _ in 0..TRIES_WITH_REUSE {
            let timers = self.timers.clone();
            match self.query_and_plan(request, QueryWait::Briefly).await {
                (planned, true) => return planned,
                // The plan may have ended a trial, which drops its timers.
                (_, false) => self.timers = timers,
            }
        }
        self.round(request, QueryWait::Briefly).await
    }

    /// Also returns whether the plan involves none of the hosts whose probes were reused.
    async fn query_and_plan(&mut self, request: &RunRequest, wait: QueryWait) -> ((Env, Round, Fleet), bool) {
        let began = self.executor.now();
        let (env, was_deleted) = (self.env(request), self.store.was_deleted());
        let input = RoundInput { request, env: &env };
        let start = Instant::now();
        let observed = self.querier.query(&input, || self.executor.queues(), began, wait).await;
        (self.planned_at, self.query_time) = (self.executor.now(), start.elapsed());
        let queues = self.executor.queues();
        let fleet = observed.fleet(&input, &queues);
        let planner = Planner { input: &input, observed: &observed, fleet: &fleet, queues: &queues };
        let mut round = planner.plan(&mut self.timers, was_deleted);
        // During Orbiter's own step, a machine's lock is taken and its check may fail. Those waits are not reported.
        round.plan.waiting.retain(|Wait { message: wait, .. }| {
            let queue = wait.target.machine().and_then(|name| queues.get(&QueueId::Machine(name.clone())));
            queue.is_none_or(|queue| queue.running.is_none() || queue.path != wait.path)
        });
        self.querier.reusable.keep(&observed, &round.quiet);
        let is_sound = observed.reused.is_subset(&round.quiet);
        ((env, round, fleet), is_sound)
    }

    /// Reads the state, runs a round and starts its steps. While the state cannot be read, it only observes.
    pub async fn run_round(&mut self, request: &RunRequest) -> RoundOutcome {
        self.querier.reusable.clear();
        self.run_round_reusing_probes(request).await
    }

    /// Like [`Self::run_round`], but probes only the hosts that the tree's changes or the round's work involve. Drift
    /// on the others is not noticed, so call [`Self::run_round`] at intervals.
    #[instrument(name = "round", level = "debug", skip_all, fields(commit = request.short_commit()))]
    pub async fn run_round_reusing_probes(&mut self, request: &RunRequest) -> RoundOutcome {
        let (before, last_planned_at) = (self.store.stored(), self.planned_at);
        let refreshed = if std::mem::take(&mut self.is_state_fresh) { Ok(false) } else { self.store.refresh().await };
        let (old, new) = (self.last.as_ref().map_or(before, |last| last.state.clone()), self.store.stored());
        let last = self.last.as_ref().map(|last| &last.request);
        let is_new_request = last.is_none_or(|last| !Arc::ptr_eq(&last.orb, &request.orb) || last.mode != request.mode);
        if is_new_request || new.pauses != old.pauses {
            self.executor.supersede();
        }
        if is_new_request {
            self.diagnoser.forget();
            self.querier.forget_tree();
        }
        if matches!(refreshed, Ok(true)) {
            self.querier.forget();
        }
        let superseded = self.is_superseded(request, &old, &new);

        let (env, mut round, fleet) = self.round_reusing_probes(request).await;
        self.executor.settle(&round.settled);
        let last = LastRound { request: request.clone(), state: env.stored.clone(), records: round.records.clone() };
        self.last = Some(last.clone());
        self.may_record = !round.state_may_be_lost;
        self.has_read_state = refreshed.is_ok();
        let started = match refreshed {
            // The state branch is in the repository, so a failed fetch that the caller reports covers this error.
            Err(_) if self.caller_errors.iter().any(|error| error.target == Target::repository()) => Ok(None),
            Err(error) => Err(error),
            Ok(_) if superseded => Ok(None),
            Ok(_) => self.ensure(&last, &mut round).await,
        };
        round.plan.errors.extend(self.caller_errors.iter().cloned());
        match started {
            Ok(None) => {}
            Ok(Some(wait)) => round.plan.wait(&TreePath::root(), Target::whole(), &wait),
            Err(error) => {
                round.plan.error(&TreePath::root(), Target::part("state branch"), Code::StateBranchFailed, error)
            }
        }
        for step in std::mem::take(&mut round.plan.steps) {
            let wait = Wait::new(&step.path, step.target.clone(), &EngineWait::NoLease(step.summary()));
            let wait = Wait { step: Some(step.summary()), ..wait };
            round.plan.waiting.push(wait.waiting_on([WaitSubject::Entry(TreePath::root())]));
        }
        let is_last_for_now = self.executor.is_idle() && !round.plan.has_wait(WaitKind::Soon);
        self.diagnoser.diagnose(&mut round, &fleet, if is_last_for_now { Urgency::Soon } else { Urgency::Later }).await;

        let mut outcome = self.summarize(&RoundInput { request, env: &env }, &round, &fleet);
        // The lease is kept for one poll after a step: more steps often follow, and each acquisition is a commit.
        // A command keeps the lease to its end, so that no other writer comes between the steps of a restore.
        let is_command = matches!(request.mode, RunMode::Command { .. });
        let is_quiet = outcome.is_at_rest || (!is_command && self.executor.now() == last_planned_at);
        if self.executor.is_idle() && is_quiet {
            self.release(outcome.is_at_rest.then_some(&outcome.report)).await;
        }
        self.collect_finished();
        (outcome.done, outcome.superseded) = (std::mem::take(&mut self.done), superseded);
        (self.observer)(Event::Round(outcome.report.clone()));
        outcome
    }

    /// See [`RoundOutcome::superseded`].
    fn is_superseded(&self, request: &RunRequest, old: &StoredState, new: &StoredState) -> bool {
        let last_commit = self.last.as_ref().map(|last| &last.request.commit);
        let is_another_commit = |applied: &String| *applied != request.commit && Some(applied) != last_commit;
        let is_newly_destroyed = |(path, commit)| old.destroyed.get(path) != Some(commit);
        (new.applied != old.applied && new.applied.as_ref().is_some_and(is_another_commit))
            || (request.mode == RunMode::Daemon && new.destroyed.iter().any(is_newly_destroyed))
    }

    /// Starts the round's steps under the lease. If they cannot start, it leaves them in the plan and says why.
    async fn ensure(&mut self, last: &LastRound, round: &mut Round) -> anyhow::Result<Option<EngineWait>> {
        if self.has_lost_lease() {
            self.release(None).await;
            self.querier.forget();
            return Ok(Some(EngineWait::Stale));
        }
        let have_trials_changed = round.trials != last.state.trials && !last.state.is_blank();
        if round.plan.steps.is_empty() && !have_trials_changed {
            return Ok(None);
        }
        let lines: Vec<_> = round.plan.steps.iter().flat_map(StepLine::all_of).collect();
        let why = journal::start_message(last, &lines, &round.trials);
        let update = journal::with_trials(journal::update(last, None), &last.state, round.trials.clone());
        if self.lease.is_some() {
            // `orbiter pause` needs no lease, and may have been run during the round.
            let is_disruptive = round.plan.steps.iter().any(|step| *step.disrupts() > Disruption::Repair);
            if is_disruptive && self.store.refresh().await? {
                self.querier.forget();
                return Ok(Some(EngineWait::Stale));
            }
            self.store.change(&why, update).await?;
        } else if let Some(wait) = self.acquire(&why, update).await? {
            return Ok(Some(wait));
        }
        // Without its attempt on record, a change could reach a second machine after a crash.
        if self.store.stored().trials != round.trials {
            return Ok(Some(EngineWait::Stale));
        }
        self.executor.start(std::mem::take(&mut round.plan.steps), &round.trials, &last.request.commit);
        // If the lease was lost between the check above and the start, the watchdog found nothing to abort.
        if self.has_lost_lease() {
            self.executor.abort();
        }
        Ok(None)
    }

    fn has_lost_lease(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.watchdog.is_finished())
    }

    /// Takes the lease, or returns why it cannot be taken now.
    async fn acquire(&mut self, why: &str, update: StateUpdate) -> anyhow::Result<Option<EngineWait>> {
        match self.store.acquire(why, update).await? {
            Acquired::Stale => return Ok(Some(EngineWait::Stale)),
            Acquired::Taken(holder) => return Ok(Some(EngineWait::LeaseTaken(holder))),
            Acquired::Held => {}
        }
        let (store, executor, wake) = (self.store.clone(), self.executor.clone(), self.wake.clone());
        let watchdog = async move {
            let cause = store.lease_lost().await;
            warn!("stopping all steps, as the lease is lost: {cause}");
            executor.abort();
            wake.notify_one();
        };
        let watchdog = tokio::spawn(watchdog.in_current_span()).abort_handle();
        self.lease = Some(HeldLease { watchdog, finished: Vec::new() });
        Ok(None)
    }

    fn collect_finished(&mut self) {
        let finished = self.executor.take_finished();
        self.done.extend(finished.iter().filter(|step| step.error.is_none()).flat_map(|step| step.lines.clone()));
        if let Some(lease) = &mut self.lease {
            lease.finished.extend(finished);
        }
    }

    async fn release(&mut self, report: Option<&Report>) {
        self.collect_finished();
        let (Some(lease), Some(last)) = (self.lease.take(), &self.last) else { return };
        let why = journal::stop_message(&last.request, &lease.finished);
        if let Err(error) = self.store.release(&why, journal::update(last, report)).await {
            warn!("cannot give up the lease, so it will expire: {error:#}");
        }
    }

    /// Writes `report` to the state branch as the status, unless it says nothing new.
    pub async fn record(&mut self, report: &Report) -> anyhow::Result<()> {
        let (Some(last), true) = (&self.last, self.may_record) else { return Ok(()) };
        self.store.change(&journal::status_message(&last.request, report), journal::update(last, Some(report))).await
    }

    /// Returns when a step or a late query ends, when a cluster reports a change, or at `at`.
    pub async fn woken(&self, at: Option<Instant>) {
        tokio::select! {
            () = self.wake.notified() => self.debounce().await,
            // The delay lets changes that come together share a round, and limits the rounds that they can cause.
            () = self.cluster_changed() => sleep_until(at.into_iter().fold(Instant::now() + POLL, Instant::min)).await,
            () = sleep_until(at.unwrap_or_else(Instant::now)), if at.is_some() => {}
        }
    }

    async fn cluster_changed(&self) {
        let mut changes = vec![std::future::pending::<()>().boxed()];
        let clusters = self.last.iter().flat_map(|last| last.request.orb.clusters.values());
        changes.extend(clusters.map(|entry| entry.adapted.changed()));
        select_all(changes).await;
    }

    /// Waits briefly for more steps to end. A round may probe every machine, which would slow those steps down.
    async fn debounce(&self) {
        let latest = Instant::now() + POLL;
        while !self.executor.is_idle() && Instant::now() < latest {
            let Ok(()) = timeout(DEBOUNCE, self.wake.notified()).await else { return };
        }
    }

    /// Lets running steps finish for `grace`, drops the rest and gives up the lease. Returns the steps that succeeded.
    pub async fn stop(&mut self, grace: Duration) -> Vec<StepLine> {
        self.querier.forget();
        self.executor.supersede();
        if timeout(grace, self.idle()).await.is_err() {
            self.executor.abort();
            self.idle().await;
        }
        self.release(None).await;
        std::mem::take(&mut self.done)
    }

    async fn idle(&self) {
        while !self.executor.is_idle() {
            self.wake.notified().await;
        }
    }

    fn summarize(&self, input: &RoundInput<'_>, round: &Round, fleet: &Fleet) -> RoundOutcome {
        let plan = &round.plan;
        let running: Vec<_> =
            self.executor.queues().into_values().filter_map(|queue| queue.running).flatten().collect();
        // A step that ended after the plan was made is not running, and its effect has not been observed yet.
        let is_active = !running.is_empty() || self.executor.now() != self.planned_at || plan.has_wait(WaitKind::Soon);
        let retries = round.failures.iter().filter(|failure| !failure.is_due && input.request.mode.retries(failure));
        // Probes compete with the steps for the machines' processors, so slow ones are repeated less often.
        let poll = is_active.then(|| Instant::now() + (self.query_time * 4).clamp(POLL, LONGEST_POLL));
        let report = summary::report(input, plan, &round.trial_report, running, is_active);
        let held: Vec<_> = round.deferred.iter().flat_map(StepLine::all_of).chain(round.held.clone()).collect();
        RoundOutcome {
            backups: plan.backups.clone(),
            machines: machines::lines(fleet, round, report.steps.iter().chain(&held)),
            report,
            held,
            expiries: plan.expiries.iter().map(|(message, at)| (message.into(), *at)).collect(),
            is_complete: round.is_complete,
            is_at_rest: !is_active,
            again: retries.map(|failure| failure.retry_at).chain(poll).min(),
            ..RoundOutcome::default()
        }
    }
}
