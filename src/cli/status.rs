//! `orbiter status`

use console::style;
use jiff::Timestamp;
use orbiter_engine::memory::Store;
use orbiter_engine::names::NodePath;
use orbiter_engine::report::MessageLine;
use orbiter_repo::{StateBranch, StateOptions};
use serde_json::json;

use super::Exit;
use crate::bastion::Bastion;
use crate::view::page::recorded;
use crate::view::{print, print_json};

pub async fn run(bastion: &Bastion, json: bool) -> anyhow::Result<Exit> {
    let tip = bastion.repository.fetch().await?;
    let name = bastion.orb_name(&tip).await?;
    let state = StateBranch::open(&bastion.repository, &name, StateOptions::default()).await?;
    let memory = state.memory();
    let mut report = memory.status.as_ref().map(|status| status.report.clone()).unwrap_or_default();

    let notes = [
        (report.commit != tip.id).then(|| format!("commit {:.7} has not been applied", tip.id)),
        state.holder().map(|holder| format!("{holder} holds the lease")),
    ];
    let note = |message| MessageLine::new(NodePath::root(), "", message);
    report.notices.extend(notes.into_iter().flatten().map(note).chain(memory.hold_notices(Timestamp::now())));

    if json {
        let mut object = json!(report);
        object["recordedAt"] = json!(memory.status.as_ref().map(|status| status.at));
        print_json(&object)?;
    } else {
        let heading = match &memory.status {
            Some(status) => format!("{} @ {:.7}  since {:.0}", style(&name).bold(), report.commit, status.at),
            None => format!("{}  nothing is recorded yet; run `orbiter takeoff`", style(&name).bold()),
        };
        print(recorded(heading, &report))?;
    }
    Ok(Exit::Done)
}
