//! Exit codes, and the report of an error that ends a command.

use std::process::ExitCode;

use orbiter_engine::code::Code;
use orbiter_engine::names::TreePath;
use orbiter_engine::report::{MessageLine, Report, State};
use orbiter_engine::secret::scrub;
use orbiter_engine::words::count;
use serde_json::json;

use crate::error::CommandError;
use crate::output::print_json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done,
    Failed,
    Invalid,
    NotConverged,
    /// The status of a command that ran on a machine.
    Remote(i32),
}

impl From<State> for Exit {
    fn from(state: State) -> Self {
        match state {
            State::Converged => Self::Done,
            State::Pending | State::Blocked | State::Degraded => Self::NotConverged,
            State::Failed => Self::Failed,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(match exit {
            Exit::Done => 0,
            Exit::Failed => 1,
            Exit::Invalid => 2,
            Exit::NotConverged => 3,
            Exit::Remote(status) => u8::try_from(status).unwrap_or(1),
        })
    }
}

/// With `--json`, a failure is the same object as a result, so that callers parse one shape.
pub fn report_error(error: &CommandError, json: bool) -> Exit {
    let mistakes = match error {
        CommandError::InvalidTree(mistakes) => mistakes.as_slice(),
        _ => &[],
    };
    let mut messages: Vec<_> = mistakes.iter().map(ToString::to_string).collect();
    if mistakes.is_empty() {
        messages.push(error.to_string());
        tracing::error!("error: {error}");
    } else {
        messages.iter().for_each(|message| tracing::error!("{message}"));
        tracing::error!("error: the tree has {}", count(mistakes.len(), "mistake"));
    }
    let (code, exit) = match mistakes {
        [] if matches!(error, CommandError::Usage(_)) => (Code::BadUsage, Exit::Invalid),
        [] => (Code::CommandFailed, Exit::Failed),
        _ => (Code::InvalidTree, Exit::Invalid),
    };
    if json {
        let errors = messages.iter().map(|text| MessageLine::error(TreePath::root(), "", code, scrub(text))).collect();
        let mut object = json!(Report { state: State::Failed, errors, ..Report::default() });
        object["mistakes"] = serde_json::from_str(&scrub(&json!(mistakes).to_string())).unwrap_or_default();
        let _ = print_json(&object);
    }
    exit
}
