//! The engine's own steps in a trial: the new login that ends it, and saving the log of one that failed. Each goes
//! ahead of the machine's other steps, so that none of those can hold it.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::FutureExt;

use super::StepOutcome;
use crate::disruption::ChangeFailed;
use crate::model::Host;
use crate::plan::{Action, Plan, Step};
use crate::shell::ShellCommand;
use crate::trials::{Attempt, Trials};

/// The attempt's id follows. The file is among the host's records, so it is deleted with the machine's mark.
const LOG_PREFIX: &str = "/var/lib/orbiter/host/trial-log.";

pub(super) fn confirm_login(plan: &mut Plan, attempt: &Attempt, host: &Host, subjects: &str) {
    let (shell, id) = (host.shell.clone(), attempt.id.clone());
    let action = Action::safe(format!("confirm the trial of {subjects}"));
    let step = Step::new(&attempt.path, host.name(), [action], |context| async move {
        let log_in = || shell.run(ShellCommand::new(":").new_connection().timeout(Duration::from_secs(20)));
        // A link that is cut for a moment is not the change's fault.
        let backoff = ConstantBuilder::new().with_delay(Duration::from_secs(3)).with_max_times(10);
        let login = context.wait_for(log_in.retry(backoff).sleep(tokio::time::sleep).map(Ok)).await?;
        let failed =
            |error| ChangeFailed { cause: format!("a new SSH login fails: {error:#}"), log: None, service: None };
        context.report(id, login.err().map(failed).map_or(StepOutcome::LoginConfirmed, StepOutcome::Failed));
        Ok(())
    });
    plan.steps.insert(0, step);
}

/// The log stays on its machine, as the state branch has more readers than the machine has administrators.
pub(super) fn save_log(plan: &mut Plan, attempt: &Attempt, host: &Host, script: String) {
    let (shell, id) = (host.shell.clone(), attempt.id.clone());
    let action = Action::safe("save the log of the failed change");
    let step = Step::new(&attempt.path, host.name(), [action], |context| async move {
        let command = ShellCommand::new(include_str!("save-log.sh")).var("script", script).var("prefix", LOG_PREFIX);
        // The undo must not wait for a log that cannot be saved.
        if let Err(error) = shell.run(command.var("id", &id).timeout(Duration::from_secs(20))).await {
            tracing::warn!("cannot save the log of the failed change: {error:#}");
        }
        context.report(id, StepOutcome::LogSaved);
        Ok(())
    });
    plan.steps.insert(0, step);
}

/// The probe scripts that print the saved log of each failed attempt, by the names that [`script_name`] gives.
pub fn log_scripts(trials: &Trials) -> impl Iterator<Item = (String, String)> {
    trials.failed.iter().map(|failed| {
        let path = crate::shell::quote(&format!("{LOG_PREFIX}{}", failed.id));
        (script_name(&failed.id), format!("[ ! -f {path} ] || cat {path}"))
    })
}

pub(super) fn script_name(attempt: &str) -> String {
    format!("trial {attempt}")
}
