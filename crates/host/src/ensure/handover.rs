//! Changes who owns a host. Nothing but the mark and the records is touched.

use jiff::Timestamp;
use orbiter_engine::kind::Handover;
use orbiter_engine::model::OwnerMark;
use orbiter_engine::plan::StepResult;

use super::{HostJob, script};
use crate::records::{MarkRecord, key};
use crate::script_text::call;

impl HostJob {
    /// `old` is the mark that the plan was made for. An adopted machine keeps its id, so its former orb knows it.
    pub async fn hand_over(self, handover: Handover, old: OwnerMark, files: Vec<String>) -> StepResult {
        let guards = call("expect_mark", [old.owner.id.as_str()]) + &call("expect_mark", [old.machine.as_str()]);
        let change = match handover {
            Handover::Detach => "remove_mark\n".to_owned(),
            Handover::Adopt => {
                let mark = MarkRecord { owner: self.owner.clone(), machine: old.machine, since: Timestamp::now() };
                call("take_mark", [serde_json::to_string(&mark)?])
            }
        };
        let kept: String = files.iter().map(|path| call("keep_original", [&key(path), path])).collect();
        self.run(script::command(script::library() + &guards + &kept + &change)).await
    }
}
