//! Fetches the evidence of a round's waits and errors. A round that has none asks nothing.
//!
//! A lookup runs beside the loop and its answer serves several rounds, so that a slow log delays no step.

mod machine;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Shared, join_all};
use futures::{FutureExt, TryFutureExt};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, debug_span};

use self::machine::{MachineLookup, mentions_full_disk};
use crate::evidence::{Diagnosis, EvidenceSource};
use crate::guard::guarded;
use crate::kind::ObservedWorkloads;
use crate::model::Fleet;
use crate::names::{Name, TreePath};
use crate::plan::{Target, WaitSubject};
use crate::round::Round;

const AT_ONCE: usize = 16;
const DEADLINE: Duration = Duration::from_secs(20);

/// How much a round depends on its evidence.
#[derive(Clone, Copy)]
pub enum Urgency {
    /// More rounds follow at once. A wait that ends within seconds needs no evidence.
    Later,
    /// No round follows soon, so this one's report is what people get to see.
    Soon,
    /// The round is the only one.
    Now,
}

struct Timing {
    /// How long a fault must have lasted.
    min_age: Duration,
    fresh_for: Duration,
    /// How long the round waits for its lookups.
    patience: Duration,
}

impl Urgency {
    fn timing(self) -> Timing {
        let (min_age, fresh_for, patience) = match self {
            Self::Later => (3, 10, 0),
            Self::Soon => (0, 1, 3),
            Self::Now => (0, 0, 60),
        };
        let [min_age, fresh_for, patience] = [min_age, fresh_for, patience].map(Duration::from_secs);
        Timing { min_age, fresh_for, patience }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum EvidenceLookup {
    Machine(MachineLookup),
    Workload(TreePath),
}

struct LookupSlot {
    first_wanted: Instant,
    started: Option<Instant>,
    running: Option<Shared<BoxFuture<'static, Diagnosis>>>,
    last: Diagnosis,
}

impl LookupSlot {
    fn collect(&mut self) {
        if let Some(diagnosis) = self.running.clone().and_then(FutureExt::now_or_never) {
            (self.running, self.last) = (None, diagnosis);
        }
    }
}

pub struct Diagnoser {
    slots: BTreeMap<EvidenceLookup, LookupSlot>,
    permits: Arc<Semaphore>,
}

impl Default for Diagnoser {
    fn default() -> Self {
        Self { slots: BTreeMap::new(), permits: Arc::new(Semaphore::new(AT_ONCE)) }
    }
}

impl Diagnoser {
    /// Drops all answers, because the tree has changed.
    pub fn forget(&mut self) {
        self.slots.clear();
    }

    /// Gives each wait and error of the round the newest diagnosis that there is.
    pub async fn diagnose(&mut self, round: &mut Round, fleet: &Fleet, urgency: Urgency) {
        let waits = round.plan.waiting.iter_mut().filter_map(|wait| {
            let (message, source) = (&wait.message, wait.source.as_ref()?);
            Some((
                lookup(source, (&message.path, &message.target, &message.text), &wait.on, fleet)?,
                &mut wait.diagnosis,
            ))
        });
        let errors = round.plan.errors.iter_mut().filter_map(|error| {
            let source = error.source.as_ref()?;
            Some((lookup(source, (&error.path, &error.target, &error.text), &[], fleet)?, &mut error.diagnosis))
        });
        let wanted: Vec<_> = waits.chain(errors).collect();
        let (timing, mut before) = (urgency.timing(), std::mem::take(&mut self.slots));
        for (lookup, _) in &wanted {
            let Some(mut slot) = before.remove(lookup).or_else(|| self.new_slot(lookup)) else { continue };
            slot.collect();
            let is_due = slot.first_wanted.elapsed() >= timing.min_age
                && slot.started.is_none_or(|started| started.elapsed() >= timing.fresh_for);
            if is_due && slot.running.is_none() {
                slot.running = self.start(lookup, fleet, &round.workloads);
                slot.started = slot.running.as_ref().map(|_| Instant::now());
            }
            self.slots.insert(lookup.clone(), slot);
        }
        let running: Vec<_> = self.slots.values().filter_map(|slot| slot.running.clone()).collect();
        if !running.is_empty() && !timing.patience.is_zero() {
            let _ = timeout(timing.patience, join_all(running)).await;
        }
        for (lookup, diagnosis) in wanted {
            if let Some(slot) = self.slots.get_mut(&lookup) {
                slot.collect();
                diagnosis.clone_from(&slot.last);
            }
        }
        // A fault that is missing from a round with late answers may still be there.
        if !round.is_complete {
            self.slots
                .extend(before.into_iter().filter(|(_, slot)| slot.started.is_none_or(|at| at.elapsed() < DEADLINE)));
        }
    }

    /// Returns `None` if another wait of this round has asked for the same lookup.
    fn new_slot(&self, lookup: &EvidenceLookup) -> Option<LookupSlot> {
        let slot =
            LookupSlot { first_wanted: Instant::now(), started: None, running: None, last: Diagnosis::default() };
        (!self.slots.contains_key(lookup)).then_some(slot)
    }

    /// Returns `None` if the lookup cannot be made now. A machine on which a step runs is left alone.
    fn start(
        &self,
        lookup: &EvidenceLookup,
        fleet: &Fleet,
        workloads: &BTreeMap<Name, Arc<dyn ObservedWorkloads>>,
    ) -> Option<Shared<BoxFuture<'static, Diagnosis>>> {
        let (work, span) = match lookup.clone() {
            EvidenceLookup::Machine(lookup) => {
                let shell = fleet.hosts.get(&lookup.machine).filter(|host| !host.busy)?.shell.clone();
                let span = debug_span!("evidence", machine = %lookup.machine);
                (async move { lookup.run(&*shell).await }.boxed(), span)
            }
            EvidenceLookup::Workload(path) => {
                let (_, cluster) = workloads.iter().find(|(name, _)| TreePath::cluster(name).contains(&path))?;
                let findings = cluster.diagnose(&path).map_ok(|because| Diagnosis { evidence: None, because });
                (findings.boxed(), debug_span!("evidence", node = %path))
            }
        };
        let permits = self.permits.clone();
        let run = async move {
            let _permit = permits.acquire().await;
            let unread =
                |error| Diagnosis { evidence: Some(format!("cannot read more: {error}")), because: Vec::new() };
            guarded(work, DEADLINE).await.unwrap_or_else(unread)
        };
        Some(tokio::spawn(run.instrument(span)).map(Result::unwrap_or_default).boxed().shared())
    }
}

fn lookup(
    source: &EvidenceSource,
    (path, target, text): (&TreePath, &Target, &String),
    on: &[WaitSubject],
    fleet: &Fleet,
) -> Option<EvidenceLookup> {
    let script = match source {
        EvidenceSource::Workload => return Some(EvidenceLookup::Workload(path.clone())),
        EvidenceSource::Script(script) => script.clone(),
        EvidenceSource::Problem => String::new(),
    };
    let awaited =
        on.iter().filter_map(|subject| if let WaitSubject::Machine(name) = subject { Some(name) } else { None });
    let has_answered = |name: &&Name| fleet.hosts.get(*name).is_some_and(|host| host.facts().is_some());
    let machine = target.machine().into_iter().chain(awaited).find(has_answered)?.clone();
    let (is_for_cluster, lacks_space) = (path.as_str().starts_with("clusters/"), mentions_full_disk(text));
    Some(EvidenceLookup::Machine(MachineLookup { machine, script, is_for_cluster, lacks_space }))
}
