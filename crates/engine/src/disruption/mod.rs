//! Decides which disruptive steps may start. Planners propose every step that is due, and [`Admission`] admits some.
//!
//! Read `crate::change` for what a step declares and `availability` for what is known of machines. The rules are in
//! `control_plane` (with `quorum`), `budget` and `trial`, and `wait` lists their reasons.

mod availability;
mod budget;
mod control_plane;
mod quorum;
#[cfg(test)]
mod tests;
pub(crate) mod trial;
mod wait;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use availability::{Availability, ControlPlaneState, MachineState, PoolState};
pub use availability::{ClusterStatus, MemberState};
use jiff::Timestamp;
pub use quorum::{HealthyMembers, Quorum};
pub(crate) use wait::DisruptionWait;

pub(crate) use crate::change::DIGEST_KEY;
pub use crate::change::{Change, ChangeFailed, Disruption, Problem, Severity};
use crate::names::{Name, TreePath};
use crate::plan::{Step, Target};
pub use crate::trials::Trials;

/// Admits the steps of one round. Each machine that it admits a step for counts as busy from then on.
pub(crate) struct Admission<'a> {
    availability: &'a Availability,
    /// The record gains an attempt for each admitted step that carries changes.
    pub trials: Trials,
    /// The ids of the unproven changes that a machine in service lacks or is trying.
    unproven: BTreeSet<String>,
    admitted: BTreeMap<Name, Disruption>,
    /// By cluster, a control plane whose disruptive step was held in this round.
    waiting_control_planes: BTreeMap<TreePath, Name>,
    commit: &'a str,
    now: Timestamp,
}

/// One step on one machine, as the rules see it.
struct CandidateStep<'a> {
    step: &'a Step,
    name: &'a Name,
    disrupts: &'a Disruption,
    /// The machine is known to be out of service, so the step cannot cost availability.
    is_broken: bool,
    /// The step carries a change that no machine has proven.
    is_unproven: bool,
    /// The step goes on with work that was admitted before: the machine is drained, or has begun this very change.
    is_under_way: bool,
}

impl CandidateStep<'_> {
    /// A broken machine gets priority only for what is known to work, and not for maintenance or an unproven change.
    fn is_repair(&self) -> bool {
        self.is_broken && !self.is_unproven && *self.disrupts != Disruption::Maintenance
    }
}

impl<'a> Admission<'a> {
    pub fn new(
        availability: &'a Availability,
        trials: Trials,
        pending: &[(TreePath, Name, Change)],
        commit: &'a str,
        now: Timestamp,
    ) -> Self {
        let missing = pending.iter().filter(|(_, name, _)| !trials.is_new(name)).map(|(.., it)| it);
        let tried = trials.attempts.values().flat_map(|attempt| &attempt.changes);
        let changes = missing.chain(tried).filter(|change| !trials.is_proven(change));
        let unproven = changes.map(|change| change.id.clone()).collect();
        let (admitted, waiting_control_planes) = (BTreeMap::new(), BTreeMap::new());
        Self { availability, trials, unproven, admitted, waiting_control_planes, commit, now }
    }

    /// Steps are offered in the order of their ranks. Control planes go before workers, and a trial goes to a healthy
    /// machine if possible, because only there does a failure show that the change is at fault.
    pub fn rank(&self, step: &Step) -> (bool, bool) {
        let Target::Machine(name) = &step.target else { return (false, false) };
        let is_poor_choice = !self.availability.is_healthy(name) || self.trials.is_new(name);
        let is_unproven = step.changes().any(|change| self.unproven.contains(&change.id));
        (self.is_workers_restart(step, name), is_poor_choice && is_unproven)
    }

    /// Whether the step's admission holds only for this moment, so that it must not queue behind another step.
    pub fn needs_turn(&self, step: &Step) -> bool {
        let Target::Machine(name) = &step.target else { return false };
        match step.disrupts() {
            Disruption::None | Disruption::Repair => false,
            Disruption::InPlace | Disruption::Create => step.changes().next().is_some() && !self.is_setup(step, name),
            _ => true,
        }
    }

    /// Returns a note for the plan, if there is one. A step that `starts_now` opens an attempt for its changes.
    pub fn admit(&mut self, step: &Step, starts_now: bool) -> Result<Option<String>, DisruptionWait> {
        let Target::Machine(name) = &step.target else { return Ok(None) };
        if step.changes().any(|change| self.trials.has_failed(change)) {
            return Err(DisruptionWait::JustFailed);
        }
        let mut note = None;
        if self.needs_turn(step) {
            let candidate = self.candidate(step, name);
            note = self.check(&candidate).inspect_err(|_| self.note_waiting_control_plane(&candidate))?;
            if starts_now {
                self.open_attempt(&candidate);
            }
        }
        let admitted = self.admitted.entry(name.clone()).or_default();
        *admitted = step.disrupts().max(admitted).clone();
        Ok(note)
    }

    fn check(&self, candidate: &CandidateStep<'_>) -> Result<Option<String>, DisruptionWait> {
        self.check_trials(candidate)?;
        let note = self.check_control_plane(candidate)?;
        self.check_budget(candidate)?;
        Ok(note)
    }

    fn candidate<'c>(&self, step: &'c Step, name: &'c Name) -> CandidateStep<'c> {
        let machine = self.availability.machines.get(name);
        // A host's check can fail while its pods serve, so that does not let its cluster drain it.
        let is_by_cluster = self.availability.control_planes.contains_key(&step.path);
        let is_broken = machine.is_some_and(|it| it.is_node_down() || (it.is_host_down() && !is_by_cluster));
        let is_known_good = |change: &Change| {
            self.trials.is_proven(change)
                || (is_broken && self.trials.previous.get(&change.subject) == Some(&change.id))
        };
        CandidateStep {
            step,
            name,
            disrupts: step.disrupts(),
            is_broken,
            is_unproven: !step.changes().all(is_known_good),
            is_under_way: machine.is_some_and(MachineState::is_drained) || self.continues_attempt(step, name),
        }
    }

    /// Whether the step only sets up a blank machine, or cleans one that leaves. A trial there would prove nothing.
    fn is_setup(&self, step: &Step, name: &Name) -> bool {
        let serves_nothing = self.trials.is_new(name) || !self.availability.machines.contains_key(name);
        *step.disrupts() == Disruption::InPlace
            && serves_nothing
            && !step.changes().any(|change| self.unproven.contains(&change.id))
    }

    fn is_workers_restart(&self, step: &Step, name: &Name) -> bool {
        matches!(step.disrupts(), Disruption::Restart | Disruption::Maintenance)
            && self.availability.control_planes.get(&step.path).is_some_and(|it| !it.machines.contains(name))
    }

    /// Whether a step runs on the machine or was admitted for it, or it is otherwise expected back by itself.
    fn is_busy(&self, name: &Name) -> bool {
        self.admitted.get(name).is_some_and(|admitted| *admitted != Disruption::None)
            || self.availability.machines.get(name).is_some_and(|machine| machine.is_busy)
    }

    fn is_drained(&self, name: &Name) -> bool {
        self.availability.machines.get(name).is_some_and(MachineState::is_drained)
    }
}
