//! Undoes a failed attempt: the host runs its journal, and the inventory drops what the attempt recorded.

use orbiter_engine::plan::StepResult;
use orbiter_engine::rollback;
use orbiter_engine::shell::ShellCommand;
use serde::{Deserialize, Serialize};

use super::{BATCH_DEADLINE, HostJob, script};
use crate::applied::HostResource;
use crate::records::HostInventory;
use crate::script_text::call;

/// The inventory's entries for a batch's resources before the batch. A journal's file `records` has one on each line.
///
/// The inventory is not put back whole, since plain files go on changing while an attempt is judged.
#[derive(Serialize, Deserialize)]
pub struct EarlierRecords {
    pub resources: Vec<HostResource>,
    pub inventory: HostInventory,
}

impl HostJob {
    pub async fn delete_journal(self, journal: String) -> StepResult {
        let command = ShellCommand::new(rollback::functions() + r#"[ ! -d "$folder" ] || delete_journal "$folder""#);
        self.run(command.var("folder", format!("{}/{journal}", rollback::FOLDER)).exclusive()).await
    }

    pub async fn undo(self, journal: String, mut inventory: HostInventory) -> StepResult {
        let folder = format!("{}/{journal}", rollback::FOLDER);
        let read = ShellCommand::new(r#"[ ! -e "$records" ] || cat "$records""#);
        let lines = self.shell.run(read.var("records", format!("{folder}/records"))).await?;
        // A line that a full disk has cut off belongs to a batch that changed nothing.
        let batches = lines.rsplit(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        for EarlierRecords { resources, inventory: earlier } in batches {
            resources.iter().for_each(|resource| inventory.copy_entry(resource, &earlier));
        }
        let calls = [
            self.expect_mark(),
            call("undo_attempt", [&journal]),
            call("set_inventory", [serde_json::to_string(&inventory)?]),
            call("delete_journal", [&folder]),
        ];
        self.run(script::command(script::library() + &calls.concat()).timeout(BATCH_DEADLINE)).await
    }
}
