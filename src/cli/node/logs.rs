//! `orbiter node logs`

use std::io::{Write, stderr, stdout};
use std::time::Duration;

use anyhow::Context;
use console::style;
use jiff::Timestamp;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::secret::scrub;
use orbiter_engine::shell::ShellCommand;
use serde::Serialize;
use serde_json::{Value, json};

use super::output::{self, LineWriter};
use super::select::Machines;
use crate::bastion::Bastion;
use crate::cli::Exit;
use crate::error::CommandResult;
use crate::output::printable;

const DEADLINE: Duration = Duration::from_mins(10);
const FOLLOW_DEADLINE: Duration = Duration::from_hours(24 * 7);

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// Only these systemd units, such as kubelet [default: the whole journal]
    #[arg(value_name = "UNIT")]
    units: Vec<String>,
    /// Show the last N entries [default: 100, or all with --since]
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<u32>,
    /// Go back this far, such as 15m
    #[arg(long, value_name = "D")]
    since: Option<HumanDuration>,
    /// Keep printing new entries
    #[arg(short, long)]
    follow: bool,
}

#[derive(Debug, PartialEq, Serialize)]
struct JournalEntry {
    time: Timestamp,
    /// The program that wrote it.
    source: String,
    message: String,
}

pub async fn run(args: &Args, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let machines = Machines::in_force(bastion).await?;
    let host = machines.named(&args.name)?;
    let usual_lines = if args.since.is_some() { "all" } else { "100" };
    let command = ShellCommand::new(include_str!("logs.sh"))
        .var("units", args.units.join(" "))
        .var("lines", args.lines.map_or(usual_lines.to_owned(), |lines| lines.to_string()))
        .var("seconds", args.since.map(|span| span.0.as_secs().to_string()).unwrap_or_default())
        .var("follow", args.follow)
        .timeout(if args.follow { FOLLOW_DEADLINE } else { DEADLINE });
    let mut is_empty = true;
    let entries = LineWriter::new(|line| {
        let Some(entry) = JournalEntry::parse(line) else { return Ok(()) };
        is_empty = false;
        if json {
            return writeln!(stdout(), "{}", json!(entry));
        }
        let origin = style(printable(&format!("{:.0} {}:", entry.time, entry.source)).replace('\n', " ")).dim();
        writeln!(stdout(), "{origin} {}", printable(entry.message.trim_end()).replace('\n', "\n    "))
    });
    let errors = LineWriter::new(|line| writeln!(stderr(), "{}", printable(line)));
    let status = output::stream(host, command, entries, errors).await.with_context(|| args.name.clone())?;
    if is_empty && status == 0 {
        tracing::info!("the journal has no such entries; check the unit's name");
    }
    Ok(Exit::Remote(status))
}

impl JournalEntry {
    fn parse(line: &str) -> Option<Self> {
        let fields: Value = serde_json::from_str(line).ok()?;
        // journalctl prints a value with control characters as a list of bytes, in which no secret was masked yet.
        let text = |key: &str| match &fields[key] {
            Value::String(text) => Some(scrub(text)),
            bytes => Some(scrub(&String::from_utf8_lossy(&serde_json::from_value::<Vec<u8>>(bytes.clone()).ok()?))),
        };
        let microseconds = text("__REALTIME_TIMESTAMP").and_then(|time| time.parse().ok());
        Some(Self {
            time: microseconds.and_then(|it| Timestamp::from_microsecond(it).ok()).unwrap_or_default(),
            source: ["SYSLOG_IDENTIFIER", "_COMM"].into_iter().find_map(text).unwrap_or_default(),
            message: text("MESSAGE").unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use orbiter_engine::secret::Secret;

    use super::*;

    #[test]
    fn a_secret_in_a_message_with_control_characters_is_masked() {
        let _secret = Secret::new("journal-secret");
        let line = json!({"__REALTIME_TIMESTAMP": "1000000", "_COMM": "app", "MESSAGE": b"\x1b[1mjournal-secret"});
        let (time, message) = (Timestamp::from_second(1).unwrap(), "\x1b[1m<secret>".to_owned());
        assert_eq!(JournalEntry::parse(&line.to_string()), Some(JournalEntry { time, source: "app".into(), message }));
    }
}
