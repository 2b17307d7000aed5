//! One round: query every stage (`query`), then plan ([`Planner::plan`]). Nothing here changes a machine or the state.

mod admit;
mod availability;
mod clusters;
mod consent;
mod fleet;
mod gather;
mod handover;
mod hosts;
mod input;
mod known_resources;
mod observation;
mod pins;
mod query;
mod reuse;
mod scope;
mod state_loss;
mod trials;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use crate::wait::EngineWait;
use admit::{Admitted, StepFilter};
pub use gather::QueryWait;
pub use input::RoundInput;
pub use observation::Observation;
pub use query::Querier;

use crate::disruption::trial::{self, TrialReport, TrialTimers};
use crate::disruption::{Admission, Availability, Trials};
use crate::evidence::EvidenceSource;
use crate::kind::ObservedWorkloads;
use crate::model::{Fleet, PoolDemand};
use crate::names::{Name, PoolRef, TreePath};
use crate::plan::{Plan, Step, Target};
use crate::queue::{QueueId, StepFailure, StepQueues};
use crate::report::StepLine;
use crate::request::RunMode;
use crate::state::KnownResources;

/// What clusters demand of each pool. A pool that is missing is free.
type PoolDemands = BTreeMap<PoolRef, PoolDemand>;

pub struct Round {
    /// The plan's steps are admitted, and their targets are idle.
    pub plan: Plan,
    /// See [`Admitted::deferred`].
    pub deferred: Vec<Step>,
    /// See [`Admitted::held`].
    pub held: Vec<StepLine>,
    pub availability: Availability,
    pub records: RoundRecords,
    /// This record must be on the state branch before the steps start.
    pub trials: Trials,
    pub trial_report: TrialReport,
    /// The last failure of each queue that still has work.
    pub failures: Vec<StepFailure>,
    /// The queues that have nothing left to do.
    pub settled: Vec<QueueId>,
    /// The hosts of which this round needed no new probe. See `reuse`.
    pub quiet: BTreeSet<Name>,
    /// No query was late.
    pub is_complete: bool,
    /// The state branch is or may be lost. Writing a new one would get in the way of restoring it.
    pub state_may_be_lost: bool,
    /// By cluster, the observations from which workloads are diagnosed.
    pub workloads: BTreeMap<Name, Arc<dyn ObservedWorkloads>>,
}

/// What every write of the state branch after a round brings up to date.
#[derive(Clone)]
pub struct RoundRecords {
    pub known_resources: KnownResources,
    /// The entries to remove from the pinned host keys.
    pub obsolete_pins: BTreeMap<String, String>,
}

/// Everything that the planning half of a round reads. Planning does no I/O.
pub struct Planner<'a> {
    pub input: &'a RoundInput<'a>,
    pub observed: &'a Observation,
    pub fleet: &'a Fleet,
    pub queues: &'a StepQueues,
}

impl Planner<'_> {
    pub fn plan(&self, timers: &mut TrialTimers, state_was_deleted: bool) -> Round {
        let Self { input, observed, fleet, .. } = *self;
        // Clusters are planned first, because providers and hosts are planned from their needs.
        let mut clusters = self.plan_clusters();
        let demands = clusters.demands(input);
        let hosts = self.plan_hosts(&clusters, &demands);

        let mut known_resources = self.next_known_resources(&clusters, &demands);
        let state_loss = self.check_for_state_loss(state_was_deleted);

        // The hosts' steps come first: on each machine, a cluster's steps rely on the host's packages.
        let mut proposed = hosts.plan;
        proposed.extend(std::mem::take(&mut clusters.plan));
        self.report_orphans(&known_resources, &mut proposed);
        input.bind_discards(&proposed.steps, &mut known_resources);

        let mut machines = self.pool_availability(&clusters, &demands, hosts.problems, &proposed);
        machines.control_planes = self.control_planes(&clusters, timers);
        let availability = &machines;
        let trials = self.evaluate_trials(&clusters, availability, timers, &mut proposed);
        self.narrow_to_scope(&mut proposed);
        let involved = self.hosts_involved_in(&proposed, &trials);

        let mut admission =
            Admission::new(availability, trials, &proposed.pending, &input.request.commit, input.env.now);
        let filter = StepFilter {
            planner: self,
            availability,
            known_resources: &known_resources,
            hold_all: state_loss.as_ref(),
        };
        let Admitted { mut plan, deferred, held, failures, mut settled } = filter.admit(&mut admission, proposed);
        if matches!(state_loss, Some(EngineWait::StateDeleted)) {
            plan.wait(&TreePath::root(), Target::whole(), &EngineWait::StateDeleted);
        }
        let (stored, trials) = (&input.state().trials, admission.trials);
        // The errors of a step whose change has failed must not delay its undo.
        let has_just_failed = |name: &&Name| trials.has_attempt(name) && trials.open_attempt(name).is_none();
        settled.extend(
            stored.open_attempts().map(|(name, _)| name).filter(has_just_failed).cloned().map(QueueId::Machine),
        );
        // A failed change elsewhere in the orb does not fail `destroy`, a backup or a restore.
        let trial_report = match input.request.mode {
            RunMode::Takeoff | RunMode::Daemon => trial::report(stored, &trials, availability, fleet, &mut plan),
            RunMode::Destroy(_) | RunMode::Command { .. } => TrialReport::default(),
        };

        name_logs_of_problems(&mut plan, availability);
        let quiet = self.quiet_hosts(involved, &plan, availability, &trials);
        let workloads =
            observed.workloads.iter().filter_map(|(name, it)| Some((name.clone(), it.ok()?.clone()))).collect();
        let (is_complete, state_may_be_lost) = (observed.is_complete, state_loss.is_some());
        let records = RoundRecords { obsolete_pins: self.obsolete_pins(&known_resources), known_resources };
        Round {
            plan,
            deferred,
            held,
            availability: machines,
            records,
            trials,
            trial_report,
            failures,
            settled,
            quiet,
            is_complete,
            state_may_be_lost,
            workloads,
        }
    }

    fn are_all_providers_listed(&self) -> bool {
        self.fleet.inventories.len() == self.input.orb().providers.len()
    }
}

/// Replaces each [`EvidenceSource::Problem`] with the script that it stands for.
fn name_logs_of_problems(plan: &mut Plan, availability: &Availability) {
    for wait in plan.waiting.iter_mut().filter(|wait| wait.source == Some(EvidenceSource::Problem)) {
        let machine = wait.message.target.machine().and_then(|name| availability.machines.get(name));
        if let Some(script) = machine.and_then(|machine| machine.problems().find_map(|problem| problem.log.clone())) {
            wait.source = Some(EvidenceSource::Script(script));
        }
    }
}
