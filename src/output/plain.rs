//! Progress as log lines, for pipes, CI and the daemon. Each wait and error is logged once, not once per round.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use orbiter_engine::names::TreePath;
use orbiter_engine::plan::TargetMessage;
use orbiter_engine::report::Report;
use orbiter_engine::run::{Event, EventSink};
use parking_lot::Mutex;
use tracing::{info, warn};

/// A wait that ends sooner than this is not logged.
const QUIET_PERIOD: Duration = Duration::from_secs(2);

#[derive(Default)]
struct PrintedLines {
    /// When each wait and error of the last round was first seen, or `None` once it has been logged.
    messages: BTreeMap<String, Option<Instant>>,
    /// The last progress of each running step.
    progress: BTreeMap<String, (String, Instant)>,
}

pub fn event_sink() -> EventSink {
    let printed = Mutex::new(PrintedLines::default());
    Arc::new(move |event| printed.lock().log(event))
}

fn place(path: &TreePath, target: impl ToString) -> String {
    format!("{path} {}", target.to_string()).trim_end().to_owned()
}

fn place_of(step: &TargetMessage) -> String {
    place(&step.path, &step.target)
}

impl PrintedLines {
    fn log(&mut self, event: Event) {
        match event {
            Event::Started(step) => info!("{}: {}", place_of(&step), step.text),
            Event::Progress(step, text) => self.log_progress(place_of(&step), text),
            Event::Finished { step, took, error } => {
                let place = place_of(&step);
                self.progress.remove(&place);
                match error {
                    None => info!("{place}: done in {:.1}s: {}", took.as_secs_f32(), step.text),
                    Some(error) => {
                        let line = format!("{place}: {}: {error}", step.text);
                        warn!("{line}");
                        self.messages.insert(line, None);
                    }
                }
            }
            Event::Round(report) => self.log_messages(&report),
        }
    }

    /// Progress that differs only in its numbers is logged at most once per `QUIET_PERIOD`.
    fn log_progress(&mut self, place: String, text: String) {
        let words = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
        let is_repeat = |(last, at): &(String, Instant)| {
            *last == text || (words(last) == words(&text) && at.elapsed() < QUIET_PERIOD)
        };
        if !self.progress.get(&place).is_some_and(is_repeat) {
            info!("{place}: {text}");
            self.progress.insert(place, (text, Instant::now()));
        }
    }

    fn log_messages(&mut self, report: &Report) {
        let before = std::mem::take(&mut self.messages);
        for error in &report.errors {
            let line = format!("{}: {}", place(&error.path, &error.target), error.message);
            if !before.contains_key(&line) {
                warn!("{line}");
            }
            self.messages.insert(line, None);
        }
        for wait in &report.waiting {
            let line = format!("{}: {}", place(&wait.path, &wait.target), wait.reason);
            let since = before.get(&line).copied().unwrap_or(Some(Instant::now()));
            let is_due = since.is_some_and(|since| since.elapsed() >= QUIET_PERIOD);
            if is_due {
                info!("{line}");
            }
            self.messages.insert(line, if is_due { None } else { since });
        }
    }
}
