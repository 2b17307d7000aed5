//! What is wrong with a host. The engine judges a change by the problems that appear with it.

use orbiter_engine::disruption::{Disruption, Problem, Severity};
use orbiter_engine::rollback;

use super::{HostPlanner, Operation};
use crate::script_text::call;

/// The command that prints the end of the unit's log.
pub fn service_log(unit: &str) -> String {
    call("journalctl", ["-q", "--no-pager", "-o", "cat", "-n", "20", "-u", unit])
}

impl HostPlanner<'_> {
    pub(super) fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        if let Some(check) = self.observed.check.as_ref().filter(|check| !check.passes) {
            let command = call("timeout", ["-k", "1", "10", "sh", "-c", &check.script]);
            let log = format!("{} 2>&1 | tail -n 20", command.trim_end());
            problems.push(Problem::new(Severity::Failing, "the pool's check", "the pool's check fails").with_log(log));
        }
        if self.observed.saved.has_timer() {
            let text = "a change is not yet confirmed by a new SSH connection";
            problems.push(Problem::new(Severity::Unknown, "revert timer", text));
        }
        for (unit, _) in self.desired.services.iter().filter(|(_, service)| service.value.running) {
            let Some((severity, text)) = self.service_problem(unit) else { continue };
            let problem = Problem::new(severity, format!("service {unit}"), format!("{unit} {text}"));
            problems.push(problem.with_log(service_log(unit)));
        }
        problems
    }

    /// The services that are being repaired after a failed start, and those that systemd keeps restarting.
    pub(super) fn dying_services(&self, operations: &[Operation]) -> Vec<String> {
        let repaired = operations.iter().filter_map(|operation| match operation {
            Operation::Service { unit, disrupts: Disruption::Repair, .. } => Some(unit),
            _ => None,
        });
        let keeps_dying = |unit: &&String| self.observed.units.get(*unit).is_some_and(|state| state.keeps_dying);
        let failed = repaired.filter(|unit| self.observed.notes.has_failed_to_start(unit) && !keeps_dying(unit));
        failed.chain(self.desired.services.keys().filter(keeps_dying)).cloned().collect()
    }

    pub(super) fn has_crashed(&self, unit: &str) -> bool {
        self.service_problem(unit).is_some_and(|(severity, _)| severity == Severity::Fatal)
    }

    fn service_problem(&self, unit: &str) -> Option<(Severity, &'static str)> {
        let (observed, state) = (self.observed, self.observed.units.get(unit)?);
        let journal = self.input.state.trials.open_attempt(self.input.machine).map(rollback::journal);
        // The attempt has started or reloaded the service, and has set its count of restarts to zero.
        let is_on_trial = journal.is_some_and(|journal| observed.saved.has_controlled(&journal, unit));
        let has_stopped = !state.running && observed.inventory.services.contains_key(unit);
        if observed.notes.is_stale(unit) {
            Some((Severity::Failing, "has not taken its new files"))
        } else if is_on_trial && (state.restarts > 0 || (has_stopped && state.idle)) {
            Some((Severity::Fatal, "does not stay running"))
        } else {
            has_stopped.then_some((Severity::Failing, "is not running"))
        }
    }
}
