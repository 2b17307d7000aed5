//! Putting a host back as it was: on Orbiter's order after a failed attempt, or by a timer of the host's own.
//!
//! A script saves each thing with [`save`] just before it changes it. `rollback.sh` is the host's side.

mod timer;

use anyhow::anyhow;
use sha2::{Digest, Sha256};

pub use self::timer::{RevertTimer, revert_now};
use crate::disruption::ChangeFailed;
use crate::plan::{StepError, StepResult};
use crate::shell::{ShellOutput, last_lines, quote};

/// Holds a journal `attempt.KEY` for the last attempt, and a journal `timer.TOKEN` while a revert timer is armed.
pub const FOLDER: &str = "/var/lib/orbiter/rollback";

/// The exit status of the shell function `reject`.
const REJECTED: i32 = 65;
const REJECTION_LOG: &str = "tail -n 40 /run/orbiter-rejected.log";

/// When a saved thing is put back, relative to the others.
#[derive(Clone, Copy, Debug)]
pub enum UndoOrder {
    /// Services that did not run are stopped while their unit files still exist.
    Stop,
    Packages,
    Users,
    Files,
    Folders,
    /// The kernel and the daemons are told of the restored files.
    Reload,
    Start,
}

/// The functions of `rollback.sh` alone, for a script that saves nothing.
pub fn functions() -> String {
    format!("rollback_folder={FOLDER}\n{}", include_str!("rollback.sh"))
}

/// The start of a script that saves state. `text` defines the caller's own functions, which restore scripts may use.
pub fn library(name: &str, text: &str) -> String {
    let variables = [
        ("rollback_folder", FOLDER),
        ("rollback_text", include_str!("rollback.sh")),
        ("boot_unit_text", include_str!("revert.service")),
        ("library_name", name),
        ("library_text", text),
    ];
    let assignments = variables.map(|(name, value)| format!("{name}={}\n", quote(value))).concat();
    assignments + "eval \"$rollback_text\"\neval \"$library_text\"\n"
}

fn key(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..12])
}

/// The name of the attempt's journal in [`FOLDER`].
pub fn journal(attempt: &str) -> String {
    format!("attempt.{}", key(attempt))
}

/// The line after which things are saved under the attempt. Without an attempt it is empty.
pub fn use_journal(attempt: Option<&str>) -> String {
    attempt.map(|attempt| format!("use_journal {}\n", journal(attempt))).unwrap_or_default()
}

/// The name that a thing has in a journal.
pub fn item(order: UndoOrder, thing: &str) -> String {
    format!("{}-{}", order as u8, key(thing))
}

/// The line that saves a thing unless it is saved already. Both scripts find their file in `$data`.
pub fn save(order: UndoOrder, thing: &str, save: &str, restore: &str) -> String {
    format!("save {} {} {}\n", item(order, thing), quote(save), quote(restore))
}

/// The line that saves files with their mode and owner, or the fact that they are absent.
pub fn save_files<P: AsRef<str>>(paths: &[P]) -> String {
    let words = paths.iter().map(|path| quote(path.as_ref())).collect::<Vec<_>>().join(" ");
    save(UndoOrder::Files, &words, &format!("save_files {words}"), &format!("restore_files {words}"))
}

/// The error of a script that failed. It is a [`ChangeFailed`] if the script called `reject`.
pub fn outcome(output: &ShellOutput) -> StepResult {
    match (output.status, last_lines(&output.stderr)) {
        (0, _) => Ok(()),
        (REJECTED, _) => {
            let last = output.stderr.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
            let log = Some(REJECTION_LOG.to_owned());
            Err(StepError::ChangeFailed(ChangeFailed { cause: last_lines(last), log, service: None }))
        }
        (status, stderr) if stderr.is_empty() => Err(anyhow!("exit status {status}").into()),
        (_, stderr) => Err(anyhow!(stderr).into()),
    }
}
