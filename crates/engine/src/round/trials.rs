//! The part of trials that needs the whole round: judging the attempts, and telling new machines from those in service.

use std::collections::BTreeMap;

use super::clusters::Clusters;
use super::{Intent, Observation};
use crate::disruption::trial::{Judge, Timers};
use crate::disruption::{Availability, DIGEST_KEY, Trials};
use crate::job::Mode;
use crate::lane::{Lane, LaneId};
use crate::model::Fleet;
use crate::names::NodePath;
use crate::plan::{Action, Outlook, Plan, Target};
use crate::secret::Secret;

pub struct TrialInputs<'a> {
    pub intent: &'a Intent<'a>,
    pub seen: &'a Observation,
    pub fleet: &'a Fleet,
    pub clusters: &'a Clusters,
    pub availability: &'a Availability,
    pub lanes: &'a BTreeMap<LaneId, Lane>,
}

impl TrialInputs<'_> {
    pub fn judge(&self, timers: Timers, plan: &mut Plan) -> (Trials, Timers) {
        let Self { intent, seen, fleet, .. } = self;
        let lanes = || {
            self.lanes.iter().filter_map(|(id, lane)| match id {
                LaneId::Machine(name) => Some((name, lane)),
                LaneId::Part(..) => None,
            })
        };
        let are_all_listed = fleet.inventories.len() == intent.orb().providers.len();
        let has_spoken = |name| self.clusters.needs.contains_key(name) || self.clusters.gone.contains(name);
        let judge = Judge {
            availability: self.availability,
            fleet,
            outcomes: lanes().filter_map(|(name, lane)| Some((name, lane.outcome.as_ref()?))).collect(),
            being_made: lanes()
                .filter(|(_, lane)| lane.was_busy_since(seen.since(&lane.node)))
                .map(|(name, _)| name)
                .collect(),
            commit: &intent.job.commit,
            is_plan_whole: matches!(intent.job.mode, Mode::Takeoff | Mode::Daemon)
                && seen.is_complete
                && are_all_listed
                && intent.orb().clusters.iter().all(|(name, entry)| entry.node.pools().is_empty() || has_spoken(name)),
            are_all_listed,
            now: intent.env.now,
            trials: self.with_new_machines(intent.env.memory.trials.clone(), plan),
            timers,
            plan,
        };
        let (trials, timers) = judge.run();
        request_digest_key(&trials, plan);
        (trials, timers)
    }

    /// A machine is new from when it is seen without a mark until the orb comes to rest, or another commit arrives.
    fn with_new_machines(&self, mut trials: Trials, plan: &Plan) -> Trials {
        let is_at_rest = plan.steps.is_empty()
            && plan.waiting.iter().all(|waiting| waiting.outlook != Outlook::Soon)
            && self.lanes.values().all(|lane| !lane.was_busy_since(self.seen.began))
            && self.fleet.hosts.values().all(|host| !host.busy);
        if is_at_rest || self.intent.env.memory.applied.as_ref() != Some(&self.intent.job.commit) {
            trials.new_machines.clear();
        }
        for (name, host) in self.fleet.hosts.iter().filter(|(name, _)| self.availability.machines.contains_key(*name)) {
            if host.facts().is_some_and(|facts| facts.mark.is_none()) {
                trials.new_machines.insert(name.clone());
            }
        }
        trials
    }
}

/// The key is generated when a machine in service first needs a secret value changed.
fn request_digest_key(trials: &Trials, plan: &mut Plan) {
    if plan.pending.iter().all(|(_, name, change)| !change.id.is_empty() || trials.new_machines.contains(name)) {
        return;
    }
    let (root, key) = (NodePath::root(), Secret::new(hex::encode(rand::random::<[u8; 32]>())));
    let action = Action::safe("generate the key that hides secret values in the record of trials");
    plan.step(&root.clone(), Target::part("secrets"), [action], |context| async move {
        let store = move |memory: &mut crate::memory::Memory| {
            memory.secrets.entry(root.clone()).or_default().entry(DIGEST_KEY.to_owned()).or_insert_with(|| key.clone());
        };
        context.remember("Store the digest key", store).await
    });
}
