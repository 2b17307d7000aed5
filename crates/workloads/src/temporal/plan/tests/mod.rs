//! In each case, `new` is the target.

mod builds;
mod gate;
mod routing;
mod teardown;

use std::time::Duration;

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::plan::{WaitKind, WaitReason as _};

use super::TemporalChange::*;
use super::*;
use crate::object::health::ObjectHealth;
use crate::temporal::state::VersionState::{Draining, NotRegistered};
use crate::temporal::state::{Build, Ramp, TaskQueue, VersionState};
use crate::temporal::state::{WorkerDeployment, WorkerVersion, WorkflowOutcome, WorkflowRun};

const ME: &str = "orbiter";
const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn id(text: &str) -> BuildId {
    BuildId(text.to_owned())
}

fn ago(span: &str) -> Timestamp {
    NOW - span.parse::<HumanDuration>().unwrap().0
}

fn drained(span: &str) -> VersionState {
    VersionState::Drained { since: ago(span) }
}

fn inactive(span: &str) -> VersionState {
    VersionState::Inactive { since: ago(span) }
}

struct Case {
    policy: WorkerPolicy,
    observed: ObservedWorker,
}

/// Three replicas, steps of 10% and 50% for a minute each, and a worker deployment with no version.
fn empty() -> Case {
    let steps = [10, 50].map(|ramp| TemporalStep { ramp, pause: HumanDuration(Duration::from_mins(1)) }).into();
    let (strategy, sunset) = (TemporalStrategy::Progressive, Sunset::default());
    let policy = WorkerPolicy { target: id("new"), replicas: Some(3), strategy, steps, has_gate: false, sunset };
    Case {
        policy,
        observed: ObservedWorker { deployment: Some(WorkerDeployment::default()), ..ObservedWorker::default() },
    }
    .queue("orders")
}

/// `old` is current, and `new` is ready and registered.
fn rollout() -> Case {
    empty().build("old", 3, Draining).current("old").build("new", 3, inactive("1m"))
}

/// `new` is current.
fn settled() -> Case {
    empty().build("new", 3, Draining).current("new")
}

impl Case {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn deployment(&mut self) -> &mut WorkerDeployment {
        self.observed.deployment.as_mut().unwrap()
    }

    fn build_mut(&mut self, name: &str) -> &mut Build {
        self.observed.builds.get_mut(&id(name)).unwrap()
    }

    fn build(mut self, name: &str, replicas: u64, state: VersionState) -> Self {
        let available = (replicas > 0).then_some(NOW);
        let build = Build { replicas, pods: replicas, available, health: ObjectHealth::Ready, is_paused: false };
        self.observed.builds.insert(id(name), build);
        match state {
            NotRegistered => self.deployment().versions.remove(&id(name)),
            state => self.deployment().versions.insert(id(name), WorkerVersion { state, replaced: None }),
        };
        self
    }

    fn unready(self, name: &str) -> Self {
        self.with(|it| {
            it.build_mut(name).available = None;
            it.build_mut(name).health = ObjectHealth::Progressing("no pods".into());
        })
    }

    fn current(self, name: &str) -> Self {
        self.with(|it| it.deployment().current = Some(id(name)))
    }

    fn ramp(self, name: &str, percentage: f32, since: &str) -> Self {
        self.with(|it| it.deployment().ramp = Some(Ramp { build: Some(id(name)), percentage, since: ago(since) }))
    }

    fn manager(self, name: &str) -> Self {
        self.with(|it| it.deployment().manager = Some(name.into()))
    }

    fn strategy(self, strategy: TemporalStrategy) -> Self {
        self.with(|it| it.policy.strategy = strategy)
    }

    fn queue(self, name: &str) -> Self {
        let queue = TaskQueue { name: name.into(), r#type: TaskQueue::WORKFLOW.into() };
        self.with(|it| it.observed.candidate.queues.push(queue))
    }

    fn gated(self) -> Self {
        self.with(|it| it.policy.has_gate = true)
    }

    fn run(mut self, queue: &str, outcome: WorkflowOutcome) -> Self {
        self.observed.candidate.runs.insert(queue.into(), WorkflowRun { id: format!("test-{queue}"), outcome });
        self.gated()
    }

    fn planner(&self) -> WorkerPlanner<'_> {
        WorkerPlanner { policy: &self.policy, observed: &self.observed, identity: ME, now: NOW }
    }

    fn plan(&self) -> WorkerDecision {
        self.planner().plan()
    }

    fn changes(&self) -> Vec<TemporalChange> {
        self.plan().changes
    }

    fn size(&self, name: &str) -> Option<Size> {
        self.plan().sizes.get(&id(name)).copied()
    }

    /// Asserts that the plan changes nothing, and returns its wait.
    #[track_caller]
    fn wait(&self) -> WorkerWait {
        assert_eq!(self.changes(), []);
        self.plan().wait.expect("it waits")
    }
}
