//! The daemon's status, as the page, `/status` and the metrics serve it. All text is scrubbed, and the size is bounded.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::code::Code;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::TargetMessage;
use orbiter_engine::report::{MessageLine, Report, State};
use orbiter_engine::run::{Event, EventSink, MachineLine, RoundOutcome};
use orbiter_engine::secret::scrub;
use orbiter_repo::Commit;
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use serde::Serialize;
use tokio::time::Instant;

use super::pending::PendingChanges;
use crate::output::plain;

/// Longer than a pass in which the git server hangs.
pub const STALLED_AFTER: Duration = Duration::from_mins(5);

#[derive(Clone)]
pub struct StatusBoard(Arc<Mutex<StatusPage>>);

/// The status page is drawn from the JSON form of this type.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusPage {
    pub orb: Option<Name>,
    repository: String,
    branch: Option<String>,
    commit: Option<CommitLine>,
    tip: Option<CommitLine>,
    pub fetched_at: Option<Timestamp>,
    holder: Option<String>,
    pub report: Report,
    /// When a round last ended.
    pub checked_at: Option<Timestamp>,
    /// Since when the report has had its state.
    since: Option<Timestamp>,
    pub machines: Vec<MachineLine>,
    pub running: Vec<RunningStep>,
    pending: PendingChanges,
    /// The tip of the state branch. The page reads the history again when this changes.
    pub state_commit: Option<String>,
    #[serde(skip)]
    pub counters: Counters,
}

pub struct Counters {
    pub expiries: Vec<(MessageLine, Timestamp)>,
    pub backups: Vec<orbiter_engine::report::BackupStatus>,
    pub converged_at: Option<Timestamp>,
    /// Since when there has been a tip on which the orb has not converged.
    pub behind_since: Option<Instant>,
    alive_at: Instant,
    pub round_seconds: Histogram,
    pub steps_done: Counter,
    pub steps_failed: Counter,
    pub undelivered: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            expiries: Vec::new(),
            backups: Vec::new(),
            converged_at: None,
            behind_since: None,
            alive_at: Instant::now(),
            round_seconds: Histogram::new(exponential_buckets(0.025, 2.0, 12)),
            steps_done: Counter::default(),
            steps_failed: Counter::default(),
            undelivered: Counter::default(),
        }
    }
}

#[derive(Serialize)]
struct CommitLine {
    id: String,
    subject: String,
    time: Timestamp,
}

impl From<&Commit> for CommitLine {
    fn from(commit: &Commit) -> Self {
        Self { id: commit.id.clone(), subject: scrub(&commit.subject), time: commit.time }
    }
}

#[derive(Serialize)]
pub struct RunningStep {
    #[serde(rename = "node")]
    path: TreePath,
    target: String,
    text: String,
    progress: Option<String>,
    since: Timestamp,
}

impl RunningStep {
    fn is(&self, step: &TargetMessage) -> bool {
        self.path == step.path && self.target == step.target.to_string()
    }
}

impl StatusBoard {
    pub fn new(repository: String) -> Self {
        Self(Arc::new(Mutex::new(StatusPage { repository, ..StatusPage::default() })))
    }

    pub fn lock(&self) -> MutexGuard<'_, StatusPage> {
        self.0.lock()
    }

    /// The status to serve. If the loop is stalled, the last round is out of date and the state is shown as failed.
    pub fn current(&self) -> MutexGuard<'_, StatusPage> {
        let mut page = self.lock();
        let message = format!("the daemon's loop has not turned for over {}; restart it", HumanDuration(STALLED_AFTER));
        let error = MessageLine::error(TreePath::root(), "", Code::DaemonStalled, message);
        if page.is_stalled() && !page.report.errors.contains(&error) {
            page.report.errors.push(error);
            page.report.find_causes();
            page.report.entries.iter_mut().for_each(|line| line.state = line.state.max(State::Pending));
            (page.report.state, page.since) = (State::Failed, Some(Timestamp::now()));
        }
        page
    }

    /// A sink that updates the board and logs each event.
    pub fn event_sink(&self) -> EventSink {
        let (board, log) = (self.clone(), plain::event_sink());
        Arc::new(move |event| {
            board.lock().observe(&event);
            log(event);
        })
    }

    /// Notes that the loop runs. Without this for `STALLED_AFTER`, the daemon counts as stalled.
    pub fn mark_alive(&self) {
        self.lock().counters.alive_at = Instant::now();
    }

    pub fn count_round(&self, took: Duration) {
        let mut page = self.lock();
        page.counters.round_seconds.observe(took.as_secs_f64());
        (page.checked_at, page.counters.alive_at) = (Some(Timestamp::now()), Instant::now());
    }

    pub fn fetched(&self, tip: &Commit, branch: Option<String>) {
        let mut page = self.lock();
        if page.tip.as_ref().is_none_or(|before| before.id != tip.id) {
            page.counters.behind_since.get_or_insert_with(Instant::now);
        }
        (page.tip, page.branch, page.fetched_at) = (Some(tip.into()), branch, Some(Timestamp::now()));
    }

    pub fn put_in_force(&self, commit: Option<(&Name, &Commit)>) {
        let mut page = self.lock();
        page.commit = commit.map(|(_, commit)| commit.into());
        if let Some((orb, _)) = commit {
            page.orb = Some(orb.clone());
        }
    }

    pub fn set_state_commit(&self, tip: Option<String>) {
        self.lock().state_commit = tip;
    }

    pub fn show(&self, round: &RoundOutcome, holder: Option<String>) {
        let (mut page, report) = (self.lock(), &round.report);
        if page.since.is_none() || page.report.state != report.state {
            page.since = Some(Timestamp::now());
        }
        (page.report, page.machines) = (report.clone(), round.machines.clone());
        page.pending = PendingChanges::of(report.steps.iter().chain(&round.held));
        page.holder = holder.map(|holder| scrub(&holder));
        // Keep the expiries of a cluster that does not answer. It reports none, just when the alert is needed most.
        let is_silent = |path: &TreePath| {
            report.entries.iter().any(|line| line.path == *path && line.state != State::Converged)
                && round.expiries.iter().all(|(line, _)| line.path != *path)
        };
        let counters = &mut page.counters;
        counters.expiries.retain(|(line, _)| is_silent(&line.path));
        counters.expiries.extend(round.expiries.iter().cloned());
        counters.backups.retain(|old| is_silent(&old.path) && round.backups.iter().all(|new| new.path != old.path));
        counters.backups.extend(round.backups.iter().cloned());
        if report.state == State::Converged {
            (counters.converged_at, counters.behind_since) = (Some(Timestamp::now()), None);
        }
    }
}

impl StatusPage {
    pub fn is_stalled(&self) -> bool {
        self.counters.alive_at.elapsed() >= STALLED_AFTER
    }

    /// The commit in force, or else the branch's tip.
    pub fn head(&self) -> Option<String> {
        self.commit.as_ref().or(self.tip.as_ref()).map(|commit| commit.id.clone())
    }

    fn observe(&mut self, event: &Event) {
        match event {
            Event::Started(step) => {
                self.running.retain(|running| !running.is(step));
                let (path, target, text) = (step.path.clone(), step.target.to_string(), step.text.clone());
                self.running.push(RunningStep { path, target, text, progress: None, since: Timestamp::now() });
            }
            Event::Progress(step, text) => {
                if let Some(running) = self.running.iter_mut().find(|running| running.is(step)) {
                    running.progress = Some(text.clone());
                }
            }
            Event::Finished { step, error, .. } => {
                self.running.retain(|running| !running.is(step));
                if error.is_none() { &self.counters.steps_done } else { &self.counters.steps_failed }.inc();
            }
            // A step that is cancelled because the lease was lost sends no `Finished` event.
            Event::Round(report) => {
                self.running.retain(|running| report.steps.iter().any(|step| step.target == running.target));
            }
        }
    }
}
