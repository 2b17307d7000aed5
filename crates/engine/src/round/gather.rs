//! Queries that run side by side and may outlive a round, so that a slow or dead target delays only itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, debug_span};

use super::EngineWait;
use crate::code::Code;
use crate::guard::guarded;
use crate::names::{Name, TreePath};
use crate::plan::{Plan, Target};
use crate::queue::Tick;

/// How long a round waits for the first answer of a stage, and then for each next one.
const FIRST_ANSWER: Duration = Duration::from_secs(1);
const NEXT_ANSWER: Duration = Duration::from_millis(300);
/// How long an answer may be used in place of a late one.
const FRESH_FOR: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_mins(5);
const MAX_PAUSE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueryWait {
    /// The round goes on without the answers that are late.
    Briefly,
    ForAll,
}

/// By the name of the provider, machine or cluster. A name that is missing is late or was not queried.
pub type Answers<V> = BTreeMap<Name, QueryAnswer<V>>;

#[derive(Clone)]
pub struct QueryAnswer<V> {
    /// Steps that ended after this may be missing from the answer.
    pub began: Tick,
    /// The answer was true at this time or later.
    pub asked: Timestamp,
    pub outcome: Result<V, String>,
    received: Instant,
    took: Duration,
}

impl<V> QueryAnswer<V> {
    pub fn ok(&self) -> Option<&V> {
        self.outcome.as_ref().ok()
    }
}

/// The value of an entry's query. If the query is late or has failed, `plan` gains a wait or an error instead.
pub fn value_or_report<'a, V>(
    answer: Option<&'a QueryAnswer<V>>,
    path: &TreePath,
    code: Code,
    plan: &mut Plan,
) -> Option<&'a V> {
    match answer.map(|answer| &answer.outcome) {
        Some(Ok(value)) => return Some(value),
        Some(Err(error)) => plan.error(path, Target::whole(), code, error),
        None => plan.wait(path, Target::whole(), &EngineWait::Late),
    }
    None
}

pub struct QueryRequest<V> {
    /// The name of the provider, machine or cluster.
    key: Name,
    path: TreePath,
    /// When a step last ended on the target. A failure from before that is out of date.
    pub last_step: Tick,
    /// The caller has an answer to reuse, so no query starts.
    pub is_answered: bool,
    /// This future is dropped unpolled if an earlier query is still running.
    query: BoxFuture<'static, Result<V>>,
}

impl<V> QueryRequest<V> {
    pub fn new(key: &Name, path: TreePath, query: impl Future<Output = Result<V>> + Send + 'static) -> Self {
        Self { key: key.clone(), path, last_step: Tick::default(), is_answered: false, query: query.boxed() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Providers,
    Hosts,
    Clusters,
    Workloads,
}

struct RunningQuery<V> {
    began: Tick,
    answer: watch::Receiver<Option<QueryAnswer<V>>>,
    /// Set if a round had to go on without this answer.
    missed: Arc<AtomicBool>,
    task: AbortHandle,
}

impl<V> Drop for RunningQuery<V> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct QuerySlot<V> {
    running: Option<RunningQuery<V>>,
    last: Option<QueryAnswer<V>>,
    failing_since: Option<Instant>,
}

impl<V: Clone> QuerySlot<V> {
    fn collect(&mut self) -> bool {
        let Some(answer) = self.running.as_ref().and_then(|running| running.answer.borrow().clone()) else {
            return false;
        };
        self.failing_since = answer.outcome.is_err().then(|| self.failing_since.unwrap_or(answer.received));
        (self.running, self.last) = (None, Some(answer));
        true
    }

    /// A failure stays usable until there is a newer answer, so that the status of a dead host does not flap.
    fn usable(&self) -> Option<&QueryAnswer<V>> {
        self.last.as_ref().filter(|last| last.outcome.is_err() || last.received.elapsed() < FRESH_FOR)
    }

    /// A slow target is not waited for: it will be late again, and there is an earlier answer to use.
    fn is_slow(&self) -> bool {
        self.usable().is_some_and(|last| last.took > FIRST_ANSWER)
    }

    /// A failing target is left alone for a quarter of the time for which it has failed, up to [`MAX_PAUSE`].
    fn is_backing_off(&self) -> bool {
        let (Some(since), Some(last)) = (self.failing_since, &self.last) else { return false };
        last.received.elapsed() < ((last.received - since) / 4).min(MAX_PAUSE)
    }
}

/// The queries of one stage.
pub struct Queries<V> {
    stage: Stage,
    slots: BTreeMap<Name, QuerySlot<V>>,
    wake: Arc<Notify>,
}

impl<V: Clone + Send + Sync + 'static> Queries<V> {
    pub fn new(stage: Stage, wake: &Arc<Notify>) -> Self {
        Self { stage, slots: BTreeMap::new(), wake: wake.clone() }
    }

    pub fn forget(&mut self) {
        self.slots.clear();
    }

    /// A request without an answer is late. Its query goes on, and wakes the loop when it ends.
    pub async fn gather(
        &mut self,
        requests: Vec<QueryRequest<V>>,
        now: (Tick, Timestamp),
        wait: QueryWait,
    ) -> Answers<V> {
        let (start, mut before) = (Instant::now(), std::mem::take(&mut self.slots));
        let mut awaited = FuturesUnordered::new();
        for QueryRequest { key, path, last_step, is_answered, query } in requests {
            let blank = || QuerySlot { running: None, last: None, failing_since: None };
            let mut slot = before.remove(&key).unwrap_or_else(blank);
            let was_missed = slot.running.as_ref().is_some_and(|running| running.missed.load(Ordering::SeqCst));
            let just_arrived =
                slot.collect() && was_missed && slot.usable().is_some_and(|last| last.began >= last_step);
            if slot.running.as_ref().is_some_and(|running| running.began < last_step) {
                slot.running = None;
            }
            if slot.last.as_ref().is_some_and(|last| last.outcome.is_err() && last.began < last_step) {
                slot = QuerySlot { running: slot.running, ..blank() };
            }
            let is_new = slot.running.is_none() && !is_answered && !just_arrived && !slot.is_backing_off();
            if is_new {
                let machine = (self.stage == Stage::Hosts).then_some(key.as_str());
                let span = debug_span!("query", stage = ?self.stage, node = %path, machine);
                slot.running = Some(span.in_scope(|| self.start(query, now)));
            }
            if let Some(running) = &slot.running
                && (wait == QueryWait::ForAll || (is_new && !slot.is_slow()))
            {
                let mut answer = running.answer.clone();
                awaited.push(async move { answer.wait_for(Option::is_some).await.is_ok() }.boxed());
            }
            self.slots.insert(key, slot);
        }
        drop(before);

        let (mut limit, next_limit) = match wait {
            QueryWait::Briefly => (FIRST_ANSWER, NEXT_ANSWER),
            QueryWait::ForAll => (Duration::MAX, Duration::MAX),
        };
        while let Ok(Some(_)) = timeout(limit, awaited.next()).await {
            limit = next_limit;
        }
        self.answers(start)
    }

    /// An answer that has arrived since `start` is used, however long the others took.
    fn answers(&mut self, start: Instant) -> Answers<V> {
        let mut answers = BTreeMap::new();
        for (key, slot) in &mut self.slots {
            // The flag is set before the last check for an answer, so that one which arrives in between is not lost.
            if let Some(running) = slot.running.as_ref().filter(|running| running.answer.borrow().is_none()) {
                running.missed.fetch_or(slot.usable().is_none(), Ordering::SeqCst);
            }
            slot.collect();
            let answer = slot.last.as_ref().filter(|last| last.received >= start).or(slot.usable());
            answers.extend(answer.map(|answer| (key.clone(), answer.clone())));
        }
        answers
    }

    fn start(&self, query: BoxFuture<'static, Result<V>>, (began, asked): (Tick, Timestamp)) -> RunningQuery<V> {
        let (sender, answer) = watch::channel(None);
        let missed = Arc::new(AtomicBool::new(false));
        let (wake, was_missed) = (self.wake.clone(), missed.clone());
        let run = async move {
            let start = Instant::now();
            let outcome = guarded(query, DEADLINE).await;
            let (received, took) = (Instant::now(), start.elapsed());
            sender.send_replace(Some(QueryAnswer { began, asked, outcome, received, took }));
            if was_missed.load(Ordering::SeqCst) {
                wake.notify_one();
            }
        };
        RunningQuery { began, answer, missed, task: tokio::spawn(run.in_current_span()).abort_handle() }
    }
}
