//! The part of trials that needs the whole round: evaluating attempts, and telling new machines from those in service.

use std::collections::{BTreeMap, BTreeSet};

use super::Planner;
use super::clusters::ClusterPlans;
use crate::disruption::trial::{TrialEvaluator, TrialTimers};
use crate::disruption::{Availability, DIGEST_KEY, Trials};
use crate::names::TreePath;
use crate::plan::{Action, Plan, Target, WaitKind};
use crate::queue::QueueId;
use crate::request::RunMode;
use crate::secret::Secret;
use crate::state::StoredState;

impl Planner<'_> {
    pub(super) fn evaluate_trials(
        &self,
        clusters: &ClusterPlans,
        availability: &Availability,
        timers: &mut TrialTimers,
        plan: &mut Plan,
    ) -> Trials {
        let Self { input, observed, fleet, queues } = *self;
        let (mut outcomes, mut being_created) = (BTreeMap::new(), BTreeSet::new());
        for (id, queue) in queues {
            let QueueId::Machine(name) = id else { continue };
            outcomes.extend(queue.outcome.as_ref().map(|outcome| (name, outcome)));
            if queue.was_busy_since(observed.since(&queue.path)) {
                being_created.insert(name);
            }
        }
        let are_all_listed = self.are_all_providers_listed();
        let is_planned = |name| clusters.needs.contains_key(name) || clusters.gone.contains(name);
        let is_plan_whole = matches!(input.request.mode, RunMode::Takeoff | RunMode::Daemon)
            && observed.is_complete
            && are_all_listed
            && input.orb().clusters.iter().all(|(name, entry)| entry.adapted.pools().is_empty() || is_planned(name));
        let evaluator = TrialEvaluator {
            availability,
            fleet,
            outcomes,
            being_created,
            commit: &input.request.commit,
            is_plan_whole,
            are_all_listed,
            now: input.env.now,
            trials: self.trials_with_new_machines(availability, plan),
            timers,
            plan,
        };
        let trials = evaluator.run();
        plan_digest_key(&trials, plan);
        trials
    }

    /// A machine is new from when it is observed without a mark until the orb is idle, or another commit arrives.
    fn trials_with_new_machines(&self, availability: &Availability, plan: &Plan) -> Trials {
        let Self { input, observed, fleet, queues } = *self;
        let mut trials = input.state().trials.clone();
        let is_idle = plan.steps.is_empty()
            && !plan.has_wait(WaitKind::Soon)
            && queues.values().all(|queue| !queue.was_busy_since(observed.began))
            && fleet.hosts.values().all(|host| !host.busy);
        if is_idle || input.state().applied.as_ref() != Some(&input.request.commit) {
            trials.new_machines.clear();
        }
        for (name, host) in &fleet.hosts {
            if availability.machines.contains_key(name) && host.facts().is_some_and(|facts| facts.mark.is_none()) {
                trials.new_machines.insert(name.clone());
            }
        }
        trials
    }
}

/// The digest key is generated when a machine in service first needs a secret value changed.
fn plan_digest_key(trials: &Trials, plan: &mut Plan) {
    if plan.pending.iter().all(|(_, name, change)| !change.id.is_empty() || trials.is_new(name)) {
        return;
    }
    let (root, key) = (TreePath::root(), Secret::new(hex::encode(rand::random::<[u8; 32]>())));
    let action = Action::safe("generate the key that hides secret values in the record of trials");
    plan.step(&root.clone(), Target::part("secrets"), [action], |context| async move {
        let store = move |state: &mut StoredState| {
            state.secrets.entry(root.clone()).or_default().entry(DIGEST_KEY.to_owned()).or_insert_with(|| key.clone());
        };
        context.update_state("Store the digest key", store).await
    });
}
