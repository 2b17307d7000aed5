//! Runs one action of a reboot or an OS upgrade, under the host's lock and only in the boot that it was planned for.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use orbiter_engine::model::{Machine, MaintenanceRecord};
use orbiter_engine::plan::{StepContext, StepResult};
use orbiter_engine::shell::{ShellCommand, last_lines};
use serde_json::to_string;

use super::{BATCH_DEADLINE, CHECK_DEADLINE, HostJob, script};
use crate::plan::maintenance::{MaintenanceAction, MaintenanceKind};
use crate::records;
use crate::script_text::call;

impl HostJob {
    pub async fn maintain(self, action: MaintenanceAction, machine: Arc<Machine>, context: StepContext) -> StepResult {
        let MaintenanceAction { kind, record, boot } = action;
        let id = self.machine.as_ref().context("the machine has no mark; plan again")?;
        let guards = call("expect_mark", [id.as_str()]) + &call("expect_boot", [&boot]);
        let command = |calls: String| {
            let script = script::library() + include_str!("maintenance.sh") + &guards + &calls;
            ShellCommand::new(script).var("record_file", records::MAINTENANCE).exclusive()
        };
        let reboot_due = to_string(&MaintenanceRecord { boot: Some(boot), ordered: false, ..record.clone() })?;
        let record = to_string(&record)?;
        match kind {
            MaintenanceKind::Upgrade { pins } => {
                context.progress("upgrading packages");
                let pins = pins.iter().flat_map(|(name, version)| [name, version]);
                let calls = call("upgrade_packages", pins) + &call("finish_upgrade", [record, reboot_due]);
                let command = command(calls + include_str!("check.sh")).timeout(2 * BATCH_DEADLINE);
                let check = self.check.as_deref().unwrap_or("true");
                self.run(command.var("check", check).var("seconds", CHECK_DEADLINE.as_secs())).await
            }
            MaintenanceKind::Reboot => {
                note_reboot(&context, &machine, true).await?;
                match self.shell.exec(command(call("order_reboot", [record, reboot_due]))).await {
                    Ok(output) if output.status == 1 => {
                        note_reboot(&context, &machine, false).await?;
                        return Err(anyhow!(last_lines(&output.stderr)).into());
                    }
                    // The shutdown may cut the reply off. The host's record tells whether the command arrived.
                    Err(error) => tracing::debug!("{}: no answer to the order to reboot: {error:#}", machine.name),
                    Ok(_) => {}
                }
                Ok(())
            }
            MaintenanceKind::Confirm => {
                let calls = "await_startup\n".to_owned() + &call("set_record", [record]);
                self.run(command(calls).timeout(2 * CHECK_DEADLINE)).await?;
                Ok(note_reboot(&context, &machine, false).await?)
            }
        }
    }
}

async fn note_reboot(context: &StepContext, machine: &Arc<Machine>, is_under_way: bool) -> anyhow::Result<()> {
    let why = format!("{} the reboot of {}", if is_under_way { "Begin" } else { "End" }, machine.name);
    let machine = machine.clone();
    context.update_state(&why, move |state| state.note_reboot(&machine, is_under_way, Timestamp::now())).await
}
