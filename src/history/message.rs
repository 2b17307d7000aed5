//! Parses the message of one state commit, as the engine's journal, `pause` and the trail write it.
//!
//! Release 0.1.0 wrote the same lines, without the indented ones. A line that is not understood is skipped.

use jiff::Timestamp;
use orbiter_engine::state::machine_of_pause;

use super::{EntryKind, Outcome};

#[derive(Debug, Default, PartialEq)]
pub struct StateMessage {
    /// Set if a person's command wrote the commit.
    pub command: Option<EntryKind>,
    pub by: Option<String>,
    /// The commit that was in force.
    pub commit: Option<String>,
    /// The lease was given up, so the message lists every step that has ended under it.
    pub is_stop: bool,
    /// Lines were left out to keep the message short.
    pub is_truncated: bool,
    pub steps: Vec<RecordedStep>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RecordedStep {
    pub kind: StepKind,
    /// A step that was only planned is `Unfinished`.
    pub outcome: Outcome,
    pub path: String,
    pub target: String,
    pub actions: Vec<RecordedAction>,
    /// How many further actions the step had.
    pub unlisted: usize,
    pub cause: Option<String>,
    /// The code of an error. It is empty for a step or a trial, and in the statuses of release 0.1.0.
    pub code: String,
    /// When the step ended, and the commit from which it was planned.
    pub ended: Option<(Timestamp, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepKind {
    Step,
    /// The end of a trial. Each action is the subject of a change.
    Trial,
    /// An error of a recorded status, which has a cause and no actions.
    Error,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordedAction {
    pub text: String,
    /// The fields that differed from the tree.
    pub differed: Option<String>,
}

impl RecordedStep {
    pub fn new(kind: StepKind, outcome: Outcome, path: &str, target: &str) -> Self {
        let (path, target) = (path.to_owned(), target.to_owned());
        Self {
            kind,
            outcome,
            path,
            target,
            actions: Vec::new(),
            unlisted: 0,
            cause: None,
            code: String::new(),
            ended: None,
        }
    }

    fn add_action(&mut self, text: &str) {
        self.actions.push(RecordedAction { text: text.to_owned(), differed: None });
    }

    /// Whether `text` is one more action of this step. Release 0.1.0 marked no ends, so a repeat starts a new step.
    fn continues_with(&self, next: &Self, text: &str) -> bool {
        (self.kind, self.outcome, &self.path, &self.target) == (next.kind, next.outcome, &next.path, &next.target)
            && self.ended.is_none()
            && self.cause.is_none()
            && self.actions.first().is_none_or(|first| first.text != text)
    }

    fn add_detail(&mut self, key: &str, value: &str) -> Option<()> {
        match key {
            "differed" => self.actions.last_mut()?.differed = Some(value.to_owned()),
            "more" => self.unlisted = value.parse().ok()?,
            "cause" => self.cause = Some(value.to_owned()),
            "ended" => {
                let (time, commit) = value.split_once(" under ")?;
                self.ended = Some((time.parse().ok()?, commit.to_owned()));
            }
            _ => {}
        }
        Some(())
    }
}

impl StateMessage {
    pub fn parse(text: &str) -> Self {
        let (subject, body) = text.split_once('\n').unwrap_or((text, ""));
        let mut message = Self { is_stop: subject.starts_with("Stop "), ..Self::default() };
        message.read_subject(subject);
        for line in body.lines() {
            message.read_line(line);
        }
        message
    }

    fn read_subject(&mut self, subject: &str) {
        let (verb, rest) = subject.split_once(' ').unwrap_or_default();
        let paused = machine_of_pause(rest).map_or((rest, ""), |machine| ("", machine));
        let (kind, step) = match verb {
            "Pause" => (EntryKind::Pause, Some((paused, "pause"))),
            "Resume" => (EntryKind::Resume, Some((paused, "resume"))),
            "Adopt" if rest.starts_with("the state ") => (EntryKind::Command, Some((("orb", ""), "adopt the state"))),
            "Start" | "Stop" if rest.starts_with("destroying ") => (EntryKind::Destroy, None),
            "Start" | "Stop" if rest.starts_with("a command on ") => (EntryKind::Command, None),
            _ => return,
        };
        self.command = Some(kind);
        if let Some(((path, target), action)) = step {
            let mut step = RecordedStep::new(StepKind::Step, Outcome::Done, path, target);
            step.add_action(action);
            self.steps.push(step);
        }
    }

    fn read_line(&mut self, line: &str) -> Option<()> {
        if let Some(by) = line.strip_prefix("By ") {
            self.by = Some(by.trim_end_matches('.').to_owned());
            return None;
        }
        self.is_truncated |= line.starts_with("and ") && line.ends_with(" more");
        let (key, value) = line.split_once(": ")?;
        if let Some(detail) = key.strip_prefix("  ") {
            return self.steps.last_mut()?.add_detail(detail, value);
        }
        let (kind, outcome) = match key {
            "Commit" => {
                self.commit = Some(value.to_owned());
                return None;
            }
            "accessed" => {
                self.command = Some(EntryKind::Access);
                (StepKind::Step, Outcome::Done)
            }
            "planned" => (StepKind::Step, Outcome::Unfinished),
            "done" => (StepKind::Step, Outcome::Done),
            "failed" => (StepKind::Step, Outcome::Failed),
            "proven" => (StepKind::Trial, Outcome::Proven),
            "rejected" => (StepKind::Trial, Outcome::Failed),
            _ => return None,
        };
        let (place, action) = value.split_once(": ")?;
        let (path, target) = place.split_once(' ').unwrap_or((place, ""));
        let step = RecordedStep::new(kind, outcome, path, target);
        if self.steps.last().is_none_or(|last| !last.continues_with(&step, action)) {
            self.steps.push(step);
        }
        self.steps.last_mut()?.add_action(action);
        Some(())
    }
}
