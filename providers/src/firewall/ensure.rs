//! Loads rules under the host's revert timer, and removes them.

use std::time::Duration;

use anyhow::Result;
use orbiter_engine::plan::{StepContext, StepResult};
use orbiter_engine::rollback::{self, RevertTimer, UndoOrder};
use orbiter_engine::secret::Content;
use orbiter_engine::shell::{Shell, ShellCommand, ShellInput};

use super::PLACES;

const FILES: &str = r#""$rules" "$listed" "$unit" "$link""#;

pub(super) async fn load(shell: &dyn Shell, table: &str, revert_after: Duration, context: &StepContext) -> StepResult {
    let timer = RevertTimer::new(revert_after);
    let script = [
        rollback::library("firewall", &[PLACES, include_str!("load.sh")].concat()),
        "table=$(cat)\ncheck_rules \"$table\"\n".to_owned(),
        timer.arm(),
        rollback::use_journal(context.attempt()),
        rollback::save(UndoOrder::Files, "firewall", &format!("save_files {FILES}"), &format!("restore_files {FILES}")),
        rollback::save(UndoOrder::Reload, "firewall", ":", "restore_rules"),
        "load_rules \"$table\" \"$unit_text\"\n".to_owned(),
        timer.finish(),
    ];
    let command = ShellCommand::new(script.concat()).var("unit_text", include_str!("firewall.service").trim_end());
    timer.run(shell, command.input(ShellInput::Bytes(Content::plain(table))).exclusive(), context).await
}

pub(super) async fn remove(shell: &dyn Shell) -> Result<()> {
    shell.run(ShellCommand::new([PLACES, include_str!("remove.sh")].concat()).exclusive()).await.map(drop)
}
