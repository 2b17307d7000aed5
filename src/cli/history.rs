//! `orbiter history`

use std::fmt::Write as _;

use console::{Style, style};
use jiff::Timestamp;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::state::StateStore;
use orbiter_engine::words;
use orbiter_repo::{CommitSummary, StateOptions};
use serde::Serialize;
use serde_json::json;

use super::Exit;
use crate::bastion::Bastion;
use crate::error::{CommandResult, Usage};
use crate::history::{self, DEFAULT_LIMIT, EntryKind, History, HistoryEntry, HistoryEvent, Outcome, Query};
use crate::output::{print_result, printable, shorten};

const LONGEST_LINE: usize = 400;

#[derive(clap::Args)]
pub struct Args {
    /// An entry of the tree, by its path or its name, or a machine [default: the whole orb]
    #[arg(value_name = "NODE|MACHINE")]
    subject: Option<String>,

    /// Show at most this many entries [default: 20, or all with --since]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,

    /// Go back this far, such as 30d
    #[arg(long, value_name = "D")]
    since: Option<HumanDuration>,
}

pub async fn run(args: Args, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (tip, name, state) = bastion.fetch_with_state(StateOptions::default()).await?;
    let since = args.since.map(|span| Timestamp::now().checked_sub(span.0).unwrap_or(Timestamp::MIN));
    let usual_limit = if since.is_some() { usize::MAX } else { DEFAULT_LIMIT };
    let limit = args.limit.map_or(usual_limit, |limit| limit as usize);
    let query = Query { limit, since, ..Query::of(args.subject.as_deref()) };
    let history = history::read(bastion, state.tip(), tip.id, query.clone()).await?;

    let stored = state.stored();
    let machines = stored.known_resources.machines.values().map(|known| known.name.as_str());
    let names: Vec<_> = history.names.iter().map(String::as_str).chain(machines).filter(|it| !it.is_empty()).collect();
    let is_known = history.last_change.is_some() || names.iter().any(|name| query.concerns(name, name));
    // In a log that was read only in part, the name may be that of a machine which left long ago.
    if let Some(subject) = query.subject.as_ref().filter(|_| !is_known && history.is_complete && state.exists()) {
        return Err(Usage::unknown("node or machine", subject, names).into());
    }
    let heading = format!("{}  {}", style(name).bold(), printable(query.subject.as_deref().unwrap_or_default()));
    print_result(json, &history, page(heading.trim_end(), &history))?;
    Ok(Exit::Done)
}

fn page(heading: &str, history: &History) -> String {
    let mut text = heading.to_owned();
    if let Some(commit) = &history.last_change {
        let _ = write!(text, "  last changed by {}", describe_commit(commit));
    }
    for entry in &history.entries {
        let _ = write!(text, "\n\n{}", entry_line(entry));
        for event in &entry.events {
            let _ = write!(text, "\n  {}", event_line(event, entry.at));
        }
    }
    match (history.is_complete, history.entries.is_empty()) {
        (true, true) => text + "\n\nnothing is recorded",
        (true, false) => text,
        (false, _) => text + "\n\nthere may be older entries; go further back with --since, such as --since 90d",
    }
}

fn describe_commit(commit: &CommitSummary) -> String {
    let id = style(format!("{:.7}", printable(&commit.id))).yellow();
    match commit.time == Timestamp::default() {
        true => format!("{id}  (no longer in the repository)"),
        false => format!("{id}  {}  \"{}\"", printable(&commit.author), printable(&commit.subject)),
    }
}

/// The name that a variant has in JSON.
fn word(variant: impl Serialize) -> String {
    json!(variant).as_str().unwrap_or_default().to_owned()
}

fn sign_and_style(outcome: Outcome) -> (char, Style) {
    match outcome {
        Outcome::Done | Outcome::Proven | Outcome::Converged => ('✓', Style::new().green()),
        Outcome::Running | Outcome::Pending => ('…', Style::new().cyan()),
        Outcome::Unfinished | Outcome::Blocked => ('!', Style::new().yellow()),
        Outcome::Failed | Outcome::Refused | Outcome::Degraded => ('✗', Style::new().red()),
    }
}

fn entry_line(entry: &HistoryEntry) -> String {
    let cause = match (&entry.commit, &entry.by) {
        (Some(commit), _) => describe_commit(commit),
        (None, Some(by)) => format!("{} by {}", word(entry.kind), printable(by)),
        (None, None) => word(entry.kind),
    };
    let is_obvious = entry.kind == EntryKind::Error || (entry.outcome == Outcome::Done && entry.commit.is_none());
    let outcome = sign_and_style(entry.outcome).1.apply_to(word(entry.outcome));
    format!("{:.0}  {cause}{}", entry.at, if is_obvious { String::new() } else { format!("  {outcome}") })
}

fn event_line(event: &HistoryEvent, entry_at: Timestamp) -> String {
    let day = |time: Timestamp| time.strftime("%F").to_string();
    let time = |time: Timestamp| match day(time) == day(entry_at) {
        true => time.strftime("%T").to_string(),
        false => format!("{time:.0}"),
    };
    let place = format!("{} {}", event.path, words::list(&event.targets));
    let ending = match event.outcome {
        Outcome::Proven => Some("proven".to_owned()),
        Outcome::Unfinished => Some("no end was recorded".to_owned()),
        _ => event.cause.clone(),
    };
    let actions = Some(words::list(&event.actions)).filter(|actions| !actions.is_empty());
    let what = shorten(&actions.into_iter().chain(ending).collect::<Vec<_>>().join(": "), LONGEST_LINE);
    let repeats =
        if event.times > 1 { format!("  ({} times since {})", event.times, time(event.first)) } else { String::new() };
    let (sign, sign_style) = sign_and_style(event.outcome);
    let (at, sign) = (style(time(event.last)).dim(), sign_style.apply_to(sign));
    format!("{at} {sign} {}  {what}{repeats}", style(printable(place.trim())).bold())
}
