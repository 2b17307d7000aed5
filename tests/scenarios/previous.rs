//! What release 0.1.0 promised its users still holds, and today's binary takes over all that it made.

mod commands;
mod daemon;
mod interface;
mod notifications;
mod replies;
mod takeover;

use std::path::PathBuf;
use std::process::Command;

use orbiter_testkit::project::{Project, Run, finish};

const EMPTY: &str = "kind: Orb\nname: demo\n";

#[derive(Clone, Copy, Debug)]
enum Release {
    Previous,
    Current,
}

/// The previous release's source, in which `scripts/lib/previous.sh` has built it.
fn previous_source() -> PathBuf {
    std::env::var_os("PREVIOUS_RELEASE").expect("scripts/test sets PREVIOUS_RELEASE").into()
}

impl Release {
    /// `line` holds the arguments, separated by spaces.
    fn command(self, project: &Project, line: &str) -> Command {
        let arguments: Vec<_> = line.split_whitespace().collect();
        match self {
            Self::Previous => project.command_of(&previous_source().join("target/debug/orbiter"), &arguments),
            Self::Current => project.command(&arguments),
        }
    }

    fn run(self, project: &Project, line: &str) -> Run {
        finish(&mut self.command(project, line), b"")
    }

    /// Encrypts a secret into the work tree.
    #[track_caller]
    fn set_secret(self, project: &Project, name: &str, value: &str) {
        finish(&mut self.command(project, &format!("secret set {name}")), value.as_bytes()).exits(0);
    }
}
