//! `orbiter status`

use std::time::Duration;

use console::style;
use jiff::Timestamp;
use orbiter_engine::code::Code;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::names::TreePath;
use orbiter_engine::report::{MessageLine, Report, State, WaitingLine};
use orbiter_engine::state::StateStore;
use orbiter_repo::StateOptions;
use serde_json::json;

use super::Exit;
use crate::bastion::Bastion;
use crate::error::CommandResult;
use crate::output::page::recorded;
use crate::output::{print_result, printable};

pub async fn run(bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (tip, name, state) = bastion.fetch_with_state(StateOptions::default()).await?;
    let stored = state.stored();
    let mut report = stored.status.as_ref().map(|status| status.report.clone()).unwrap_or_default();

    let heartbeat = state.heartbeat();
    if let Some(last) = heartbeat.as_ref().filter(|last| last.is_silent(&stored.orb_id)) {
        report_silence(&mut report, &last.host, last.at);
    }
    let recorded_at = stored.status.as_ref().map(|status| status.at);
    let confirmed_at = recorded_at.map(|at| heartbeat.map_or(at, |last| last.at.max(at)));

    let notes = [
        (report.commit != tip.id).then(|| format!("commit {:.7} has not been applied", tip.id)),
        state.holder().map(|holder| format!("{holder} holds the lease")),
    ];
    let note = |message| MessageLine::new(TreePath::root(), "", message);
    report.notices.extend(notes.into_iter().flatten().map(note).chain(stored.pause_notices(Timestamp::now())));

    let mut object = json!(report);
    object["recordedAt"] = json!(recorded_at);
    object["confirmedAt"] = json!(confirmed_at);
    let (name, commit) = (style(&name).bold(), &report.commit);
    let heading = match recorded_at.zip(confirmed_at) {
        Some((since, confirmed)) => format!("{name} @ {commit:.7}  since {since:.0}, confirmed {} ago", age(confirmed)),
        None => format!("{name}  nothing is recorded yet; run `orbiter takeoff`"),
    };
    print_result(json, &object, recorded(heading, &report))?;
    Ok(Exit::Done)
}

/// Marks the orb as degraded: an entry that was converged in the daemon's last round may not be any more.
pub(super) fn report_silence(report: &mut Report, host: &str, last_seen: Timestamp) {
    let reason = format!(
        "the daemon on {} has gone silent, and was last heard of {} ago; start it, or run `orbiter takeoff`",
        printable(host),
        age(last_seen)
    );
    let line = WaitingLine::new(TreePath::root(), "", Code::DaemonSilent.as_ref(), reason, true);
    report.waiting.push(WaitingLine { degraded: true, ..line });
    report.entries.iter_mut().for_each(|line| line.state = line.state.max(State::Pending));
    report.state = report.state.max(State::Degraded);
}

fn age(time: Timestamp) -> HumanDuration {
    HumanDuration(Duration::from_secs(Timestamp::now().duration_since(time).as_secs().try_into().unwrap_or(0)))
}
