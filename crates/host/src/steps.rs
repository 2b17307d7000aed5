//! Turns the planner's decision for a host into the engine's steps, waits and errors.

use std::sync::Arc;

use orbiter_engine::code::Code;
use orbiter_engine::disruption::Disruption;
use orbiter_engine::kind::{Handover, HostInput, HostPlan, ObservedHost};
use orbiter_engine::model::Facts;
use orbiter_engine::plan::{Action, Plan};
use orbiter_engine::rollback;

use crate::last_good;
use crate::observe::HostObservation;
use crate::peer_copies::PeerCopies;
use crate::plan::{self, HostPlanInput, HostWait};
use crate::records::HostInventory;
use crate::{ensure, resource};

impl ObservedHost for HostObservation {
    fn facts(&self) -> Arc<Facts> {
        self.facts.clone()
    }

    fn last_good(&self) -> serde_json::Value {
        serde_json::json!(last_good::values_on(self))
    }

    fn plan(&self, input: &HostInput<'_>) -> HostPlan {
        let (provider, machine) = (input.path, input.host.name());
        let mut plan = Plan::default();
        let (state, goal, peers) = (&input.env.stored, input.goal, &last_good::peers(input));
        let planner_input = HostPlanInput { provider, machine, state, goal, desired: &input.desired, peers };
        let mut decision = plan::decide(self, &planner_input, input.host.machine.disposable);
        let maintenance = plan::maintenance::decide(self, input, &mut decision, &mut plan);
        for change in decision.lacking {
            plan.lacks(provider, machine, change);
        }
        for obstacle in &decision.obstacles {
            plan.error(provider, machine, Code::HostConflict, obstacle);
        }
        // A rollback changes what the other steps were planned from, so they wait for the next probe.
        if self.plan_rollback(input, &mut plan) {
            return HostPlan { plan, problems: decision.problems };
        }
        for reason in &decision.waiting {
            plan.wait(provider, machine, reason);
        }
        for reason in &decision.lockouts {
            plan.wait(provider, machine, reason);
        }
        self.plan_cleanup(input, decision.problems.is_empty(), &mut plan);
        for mut batch in decision.batches {
            let (job, copies) = (self.job(input), PeerCopies::new(&decision.from_peers, input));
            plan.change_step(provider, machine, std::mem::take(&mut batch.actions), |context| async move {
                copies.fill_in(&mut batch).await?;
                job.apply(batch, context).await
            });
        }
        if let Some(maintenance) = maintenance {
            let (job, target) = (self.job(input), input.host.machine.clone());
            let action = maintenance.action();
            plan.change_step(provider, machine, [action], |context| job.maintain(maintenance, target, context));
        }
        HostPlan { plan, problems: decision.problems }
    }

    fn hand_over(&self, input: &HostInput<'_>, handover: Handover) -> Plan {
        let mut plan = Plan::default();
        let Some(mark) = self.facts.mark.clone() else { return plan };
        if self.is_clustered {
            plan.wait(input.path, input.host.name(), &HostWait::Clustered(mark.owner.name));
            return plan;
        }
        let text = match handover {
            Handover::Adopt => format!("adopt the machine from the orb {}", mark.owner.name),
            Handover::Detach => "detach the machine".to_owned(),
        };
        let files = self.inventory.files.keys().filter(|path| resource::is_file(path) && self.notes.has_original(path));
        let (job, files) = (self.job(input), files.cloned().collect());
        let work = move |_| job.hand_over(handover, mark, files);
        plan.change_step(input.path, input.host.name(), [Action::safe(text)], work);
        plan
    }
}

impl HostObservation {
    /// Plans the revert of a change whose timer is still armed, or else the undo of a failed attempt.
    /// Returns whether all other work must wait.
    fn plan_rollback(&self, input: &HostInput<'_>, plan: &mut Plan) -> bool {
        let (provider, machine) = (input.path, input.host.name());
        let trials = &input.env.stored.trials;
        let failed = trials.undo_due(machine).map(rollback::journal);
        if self.saved.has_timer() {
            let action = Action::safe("revert the change that was not confirmed").disrupting(Disruption::Undo);
            let shell = input.host.shell.clone();
            plan.step(provider, machine, [action], async move |_| rollback::revert_now(&*shell).await);
        } else if let Some(journal) = failed.filter(|journal| self.saved.has_journal(journal)) {
            let action = Action::safe("undo the failed change").disrupting(Disruption::Undo);
            let (job, inventory) = (self.job(input), HostInventory::clone(&self.inventory));
            plan.change_step(provider, machine, [action], |_| job.undo(journal, inventory));
        } else {
            // The log of a failed attempt is still being saved. A repair would run the failed change once more.
            return trials.has_attempt(machine) && trials.open_attempt(machine).or(trials.undo_due(machine)).is_none();
        }
        true
    }

    /// Deletes a journal that holds a secret once its attempt has ended. Other journals stay until the next attempt.
    fn plan_cleanup(&self, input: &HostInput<'_>, is_healthy: bool, plan: &mut Plan) {
        let (provider, machine) = (input.path, input.host.name());
        let Some(journal) = self.saved.journal_with_secret().map(str::to_owned) else { return };
        if !input.env.stored.trials.attempt_ids().any(|id| rollback::journal(id) == journal) {
            let (job, action) = (self.job(input), Action::safe("delete the old secrets that were kept for an undo"));
            plan.change_step(provider, machine, [action], |_| job.delete_journal(journal));
        } else if is_healthy {
            plan.wait(provider, machine, &HostWait::KeepsOldSecrets);
        }
    }

    fn job(&self, input: &HostInput<'_>) -> ensure::HostJob {
        ensure::HostJob {
            shell: input.host.shell.clone(),
            owner: input.env.owner.clone(),
            machine: self.facts.mark.as_ref().map(|mark| mark.machine.clone()),
            check: self.check.as_ref().map(|check| check.script.clone()),
        }
    }
}
