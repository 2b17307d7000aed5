//! The tree that `takeoff` keeps up to date on a terminal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use console::{Term, truncate_str};
use indicatif::{ProgressBar, ProgressStyle};
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::TargetMessage;
use orbiter_engine::report::Report;
use orbiter_engine::run::{Event, EventSink};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::log;
use super::tree::{RowSymbol, TreePrinter};

const FRAME: Duration = Duration::from_millis(100);
const SPINNER: [char; 8] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠇'];

#[derive(Default)]
struct Screen {
    report: Report,
    /// Each target's latest step.
    steps: BTreeMap<(TreePath, String), Activity>,
}

enum Activity {
    Running { text: String, since: Instant },
    Done(String),
}

/// Its lines are removed from the terminal when it is dropped.
pub struct LiveDisplay {
    screen: Arc<Mutex<Screen>>,
    bar: ProgressBar,
    painter: JoinHandle<()>,
}

impl LiveDisplay {
    pub fn start() -> Self {
        let screen = Arc::new(Mutex::new(Screen::default()));
        let style = ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_spinner());
        let bar = ProgressBar::no_length().with_style(style);
        log::write_above(Some(bar.clone()));
        let (shown, canvas) = (screen.clone(), bar.clone());
        let painter = tokio::spawn(async move {
            for frame in SPINNER.into_iter().cycle() {
                canvas.set_message(shown.lock().paint(frame));
                tokio::time::sleep(FRAME).await;
            }
        });
        Self { screen, bar, painter }
    }

    pub fn event_sink(&self) -> EventSink {
        let screen = self.screen.clone();
        Arc::new(move |event| screen.lock().update(event))
    }
}

impl Drop for LiveDisplay {
    fn drop(&mut self) {
        self.painter.abort();
        self.bar.finish_and_clear();
        log::write_above(None);
    }
}

impl Screen {
    fn update(&mut self, event: Event) {
        let key = |step: &TargetMessage| (step.path.clone(), step.target.to_string());
        match event {
            Event::Round(report) => self.report = report,
            Event::Started(step) => {
                self.steps.insert(key(&step), Activity::Running { text: step.text, since: Instant::now() });
            }
            Event::Progress(step, progress) => {
                if let Some(Activity::Running { text, .. }) = self.steps.get_mut(&key(&step)) {
                    *text = format!("{progress} · {}", step.text);
                }
            }
            Event::Finished { step, error: Some(_), .. } => drop(self.steps.remove(&key(&step))),
            Event::Finished { step, error: None, .. } => drop(self.steps.insert(key(&step), Activity::Done(step.text))),
        }
    }

    fn paint(&self, frame: char) -> String {
        let mut tree = TreePrinter::new(&self.report);
        for ((path, target), activity) in &self.steps {
            match activity {
                Activity::Done(text) => tree.add(path, target, RowSymbol::Done, text),
                Activity::Running { text, since } => {
                    let text = format!("{}s {text}", since.elapsed().as_secs());
                    tree.add(path, target, RowSymbol::Running(frame), &text);
                }
            }
        }
        tree.add_messages(&self.report);

        let (height, width) = Term::stderr().size();
        let (mut lines, room) = (tree.lines(), usize::from(height).saturating_sub(2));
        if lines.len() > room {
            let hidden = lines.drain(room..).len();
            lines.push(format!("   and {hidden} more lines"));
        }
        let fitted = lines.iter().map(|line| truncate_str(line, usize::from(width).saturating_sub(1), "…"));
        fitted.collect::<Vec<_>>().join("\n")
    }
}
