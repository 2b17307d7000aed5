//! Runs a program, to its end or in the background, and checks what it printed.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::holds_within;

/// How a run of a program ended.
#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Asserts the exit code, and shows all output if it is another.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n--- stdout\n{}\n--- stderr\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that standard output or standard error holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.output().contains(text), "no {text:?} in:\n{}", self.output());
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.output().contains(text), "{text:?} is in:\n{}", self.output());
        self
    }

    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in:\n{}", self.output()))
    }

    /// The steps of a `--json` report, each as `TARGET: ACTION`.
    #[track_caller]
    pub fn steps(&self) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let report = self.json();
        let steps = report["steps"].as_array().expect("a report has steps");
        steps.iter().map(|step| format!("{}: {}", text(&step["target"]), text(&step["action"]))).collect()
    }
}

/// A child process that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).expect("it is our child");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A program in the background whose output goes to a file. It is killed when this is dropped.
pub struct Background {
    pub(super) child: Process,
    pub(super) log: PathBuf,
}

impl Background {
    pub fn id(&self) -> u32 {
        self.child.0.id()
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("the log exists")).into_owned()
    }

    #[track_caller]
    pub fn wait_until_it_says(&self, text: &str, limit: Duration) {
        assert!(holds_within(limit, || self.log().contains(text)), "no {text:?} in:\n{}", self.log());
    }

    /// The exit code, once it has ended by itself.
    #[track_caller]
    pub fn wait(&mut self, limit: Duration) -> Option<i32> {
        let has_ended = holds_within(limit, || self.child.0.try_wait().expect("it is our child").is_some());
        assert!(has_ended, "still running:\n{}", self.log());
        self.child.0.wait().expect("it is our child").code()
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }
}

/// Runs a command to its end.
pub fn finish(command: &mut Command, input: &[u8]) -> Run {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
    let mut stdin = child.stdin.take().expect("it is piped");
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().expect("it is our child")
    });
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Run { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}
