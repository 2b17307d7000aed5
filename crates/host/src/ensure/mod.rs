//! Carries a batch out: one locked command that changes the host, then waits for its services and the pool's check.

mod handover;
mod maintenance;
mod render;
mod save;
mod script;
mod undo;

use std::sync::Arc;
use std::time::Duration;

use orbiter_engine::disruption::{ChangeFailed, Disruption};
use orbiter_engine::names::{MachineId, Owner};
use orbiter_engine::plan::{StepContext, StepError, StepResult};
use orbiter_engine::rollback::{self, RevertTimer};
use orbiter_engine::shell::{Shell, ShellCommand};

use crate::plan::{Batch, Operation, service_log};
use crate::records;
use crate::script_text::call;

const BATCH_DEADLINE: Duration = Duration::from_mins(30);
const CHECK_DEADLINE: Duration = Duration::from_mins(1);
const SETTLE_SECONDS: &str = "1";
/// A start that disrupts nothing is only watched for an immediate failure, as no other step waits for it.
const SAFE_SETTLE_SECONDS: &str = "0.3";

pub struct HostJob {
    pub shell: Arc<dyn Shell>,
    pub owner: Owner,
    /// The id in the machine's mark when it was probed.
    pub machine: Option<MachineId>,
    pub check: Option<String>,
}

impl HostJob {
    pub async fn apply(self, batch: Batch, context: StepContext) -> StepResult {
        let has = |predicate: fn(&Operation) -> bool| batch.operations.iter().any(predicate);
        if has(Operation::is_install) {
            context.progress("installing packages");
        }
        let timer = batch.needs_timer.then(|| RevertTimer::new(RevertTimer::DEFAULT_LENGTH));
        let command = render::batch(&batch, &self, context.attempt(), timer.as_ref())?.timeout(BATCH_DEADLINE);
        match &timer {
            Some(timer) => timer.run(&*self.shell, command, &context).await?,
            None => self.run(command).await?,
        }

        let disrupts = has(|operation| operation.disrupts() == Disruption::Restart);
        let started = batch.operations.iter().filter_map(|operation| match operation {
            Operation::Service { unit, verb, .. } if verb.leaves_running() => Some(unit.as_str()),
            _ => None,
        });
        let units = started.collect::<Vec<_>>().join(" ");
        if !units.is_empty() {
            context.progress(format!("watching that {units} stays up"));
            let seconds = if disrupts { SETTLE_SECONDS } else { SAFE_SETTLE_SECONDS };
            let command = ShellCommand::new(include_str!("settle.sh")).var("notes", records::NOTES);
            let dead = self.shell.run(command.var("units", units).var("seconds", seconds)).await?;
            if let Some(unit) = String::from_utf8_lossy(&dead).lines().next() {
                let cause = format!("{unit} does not stay running; read `journalctl -u {unit}` on the host");
                let (log, service) = (Some(service_log(unit)), Some(unit.to_owned()));
                return Err(StepError::ChangeFailed(ChangeFailed { cause, log, service }));
            }
        }
        // During an attempt the engine watches the check, and knows whether it passed before.
        let awaits_check = disrupts && context.attempt().is_none() && !has(|it| matches!(it, Operation::Unmark));
        if let Some(check) = self.check.as_ref().filter(|_| awaits_check) {
            context.progress("waiting for the pool's check to pass");
            let command = ShellCommand::new(include_str!("check.sh")).var("check", check);
            let command = command.var("seconds", CHECK_DEADLINE.as_secs()).timeout(2 * CHECK_DEADLINE);
            rollback::outcome(&context.wait_for(self.shell.exec(command)).await?)?;
        }
        Ok(())
    }

    fn expect_mark(&self) -> String {
        call("expect_mark", [self.machine.as_ref().map_or(self.owner.id.as_str(), MachineId::as_str)])
    }

    async fn run(&self, command: ShellCommand) -> StepResult {
        rollback::outcome(&self.shell.exec(command).await?)
    }
}
