//! Decides which of the planned steps may start now. Each other step becomes a wait, or an error if it keeps failing.

use std::collections::{BTreeMap, BTreeSet};

use super::{EngineWait, Planner};
use crate::disruption::{Admission, Availability, Disruption};
use crate::model::Power;
use crate::names::TreePath;
use crate::plan::{Goal, Plan, Step, Wait, WaitKind, WaitReason, WaitSubject};
use crate::queue::{QueueId, StepFailure, StepQueue};
use crate::report::StepLine;
use crate::state::KnownResources;

pub struct Admitted {
    pub plan: Plan,
    /// Steps that are admitted, but behind another step of their machine. They are planned again once that has ended.
    pub deferred: Vec<Step>,
    /// The actions of the steps that are due and may not start now.
    pub held: Vec<StepLine>,
    pub failures: Vec<StepFailure>,
    pub settled: Vec<QueueId>,
}

/// Holds the steps of busy, failing and paused targets and those without consent, and offers the rest to admission.
pub struct StepFilter<'a> {
    pub planner: &'a Planner<'a>,
    pub availability: &'a Availability,
    pub known_resources: &'a KnownResources,
    /// A reason to hold every step.
    pub hold_all: Option<&'a EngineWait>,
}

impl StepFilter<'_> {
    pub fn admit(&self, admission: &mut Admission<'_>, mut plan: Plan) -> Admitted {
        let Planner { input, observed, queues, .. } = *self.planner;
        let (mut with_work, mut failures, mut deferred) = (BTreeSet::new(), BTreeMap::new(), Vec::new());
        // The queues with a step that starts now, and those with a deferred step.
        let (mut starting, mut deferring) = (BTreeSet::new(), BTreeSet::new());
        // By queue and tree entry, the smallest disruption among the held steps.
        let (mut held, mut held_lines) = (BTreeMap::new(), Vec::new());

        for mut step in ranked(std::mem::take(&mut plan.steps), admission) {
            let id = QueueId::of(&step.path, &step.target);
            with_work.insert(id.clone());
            if self.is_busy(&step.path, &id) {
                continue;
            }
            if let Some(failure) = queues.get(&id).and_then(|queue| queue.failure.as_ref()) {
                failures.insert(id.clone(), failure.clone());
                if !failure.is_due || !input.request.mode.retries(failure) {
                    held_lines.extend(StepLine::all_of(&step));
                    continue;
                }
            }
            let is_deferred = deferring.contains(&id) || (starting.contains(&id) && admission.needs_turn(&step));
            // A step that keeps the machine in service does not depend on a restart, which may wait for a window.
            let may_overtake = |earlier: &Disruption| {
                *earlier >= Disruption::Restart && (Disruption::Repair..=Disruption::Reload).contains(step.disrupts())
            };
            let is_behind_a_held_step = held.get(&(id.clone(), step.path.clone())).is_some_and(|it| !may_overtake(it));
            let decision = match self.obstacle(&step, is_behind_a_held_step) {
                Some(wait) => Err(wait),
                None if self.is_teardown(&step) => Ok(None),
                None => admission.admit(&step, !is_deferred).map_err(|reason| wait_of(&step, &reason)),
            };
            match decision {
                Ok(note) => {
                    step.note = step.note.or(note);
                    let (steps, ids) =
                        if is_deferred { (&mut deferred, &mut deferring) } else { (&mut plan.steps, &mut starting) };
                    steps.push(step);
                    ids.insert(id);
                }
                Err(wait) => {
                    let least = held.entry((id, step.path.clone())).or_insert(Disruption::Remove);
                    *least = step.disrupts().min(least).clone();
                    plan.waiting.push(*wait);
                    held_lines.extend(StepLine::all_of(&step));
                }
            }
        }
        plan.errors.extend(failures.values().map(|failure| failure.error.clone()));

        let mut settled = Vec::new();
        for (id, queue) in queues.iter().filter(|(_, queue)| queue.running.is_none()) {
            if self.is_busy(&queue.path, id) {
                plan.wait(&queue.path, id.target(), &EngineWait::Stale);
            } else if !with_work.contains(id) && observed.is_complete && !self.is_left_down(id) {
                settled.push(id.clone());
            }
        }
        Admitted { plan, deferred, held: held_lines, failures: failures.into_values().collect(), settled }
    }

    /// A step that succeeded and left its machine down has nothing to retry, and still counts as failed.
    fn is_left_down(&self, id: &QueueId) -> bool {
        let QueueId::Machine(name) = id else { return false };
        self.availability.machines.get(name).is_some_and(|machine| machine.has_failed() && machine.is_host_down())
    }

    fn obstacle(&self, step: &Step, is_behind_a_held_step: bool) -> Option<Box<Wait>> {
        if let Some(wait) = self.pause(step).as_ref().or(self.hold_all) {
            return Some(wait_of(step, wait));
        }
        if self.awaits_probe(step) {
            return Some(wait_of(step, &EngineWait::Late));
        }
        if is_behind_a_held_step {
            return Some(wait_of(step, &EngineWait::EarlierStep));
        }
        self.planner.input.check_consent(step, self.known_resources).err().map(|missing| wait_of(step, &missing))
    }

    fn is_busy(&self, path: &TreePath, id: &QueueId) -> bool {
        let Planner { observed, fleet, queues, .. } = *self.planner;
        let was_busy = |queue: &StepQueue| queue.was_busy_since(observed.since(path));
        let QueueId::Machine(name) = id else { return queues.get(id).is_some_and(was_busy) };
        if let Some(host) = fleet.hosts.get(name) {
            return host.busy;
        }
        // A machine that is being created is not listed yet, and must not be created again under another name.
        let is_unlisted = |id: &QueueId| matches!(id, QueueId::Machine(name) if !fleet.hosts.contains_key(name));
        queues
            .iter()
            .any(|(other, queue)| (other == id || (is_unlisted(other) && queue.path == *path)) && was_busy(queue))
    }

    /// A late probe may yet say that the host is paused or locked.
    fn awaits_probe(&self, step: &Step) -> bool {
        let host = step.target.machine().and_then(|name| self.planner.fleet.hosts.get(name));
        *step.disrupts() > Disruption::Repair
            && host.is_some_and(|host| host.machine.power == Power::On && host.is_awaited())
    }

    fn pause(&self, step: &Step) -> Option<EngineWait> {
        let Planner { input, fleet, .. } = *self.planner;
        input.pause(&step.path).or_else(|| {
            let host = fleet.hosts.get(step.target.machine()?).filter(|host| host.paused)?;
            let by_file = "paused by /etc/orbiter/paused on the host; remove that file";
            Some(input.machine_pause(&host.machine).unwrap_or_else(|| EngineWait::Paused(by_file.to_owned())))
        })
    }

    /// A cluster that is being destroyed has no availability left to protect.
    fn is_teardown(&self, step: &Step) -> bool {
        let input = self.planner.input;
        let is_by_cluster = input.orb().clusters.values().any(|entry| entry.path.contains(&step.path));
        is_by_cluster && input.goal(&step.path) == Goal::Absent
    }
}

/// Sorts the steps by their admission rank. The steps of one target keep their order.
fn ranked(steps: Vec<Step>, admission: &Admission<'_>) -> Vec<Step> {
    let mut ranks = BTreeMap::new();
    let rank = |step: Step| {
        let rank = ranks.entry(QueueId::of(&step.path, &step.target)).or_default();
        *rank = admission.rank(&step).max(*rank);
        (*rank, step)
    };
    let mut steps: Vec<_> = steps.into_iter().map(rank).collect();
    steps.sort_by_key(|(rank, _)| *rank);
    steps.into_iter().map(|(_, step)| step).collect()
}

fn wait_of(step: &Step, reason: &impl WaitReason) -> Box<Wait> {
    let mut wait = Wait::new(&step.path, step.target.clone(), reason);
    wait.message.text = format!("{}: {reason}", step.summary());
    wait.step = Some(step.summary());
    if wait.wait_kind == WaitKind::AfterOthers && wait.on.is_empty() {
        wait.on.extend(step.target.machine().cloned().map(WaitSubject::Machine));
    }
    Box::new(wait)
}
