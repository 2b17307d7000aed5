//! Decides which commit is in force: the branch's tip if it is trusted and valid, else the last one that was.
//! The daemon never goes back behind a commit that another writer has put in force.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use orbiter_engine::code::Code;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Target, TargetError};
use orbiter_engine::report::{MessageLine, Report, State};
use orbiter_engine::run::{Engine, Event, EventSink, RoundOutcome, RunMode, RunRequest};
use orbiter_engine::secret::scrub;
use orbiter_engine::state::StateStore;
use orbiter_repo::{Commit, StateBranch};
use tracing::info;

use super::board::StatusBoard;
use crate::bastion::{Bastion, LoadedTree, Predecessors};
use crate::error::{CommandError, CommandResult};
use crate::history::COMMIT_TARGET;
use crate::output::shorten;

/// A refused commit is tried again, since the cause may be temporary, such as a chart server that is down. The delay is
/// this multiple of the time that the last try took, so that retries take little of the loop's time.
const RETRY_DELAY_FACTOR: u32 = 50;
const LONGEST_RETRY_DELAY: Duration = Duration::from_mins(10);
const MOST_MISTAKES: usize = 10;
const LONGEST_MISTAKE: usize = 1000;

pub struct BranchFollower<'a> {
    bastion: &'a Bastion,
    board: StatusBoard,
    event_sink: EventSink,
    interval: Duration,
    active: Option<ActiveCommit>,
    /// The error that kept the last fetch from accepting or refusing the tip.
    failure: Option<TargetError>,
    refusal: Option<RefusedCommit>,
    retry_at: Instant,
}

/// The commit in force. The engine, with its connections, is handed on from one commit to the next.
pub struct ActiveCommit {
    pub state: StateBranch,
    pub engine: Engine,
    request: RunRequest,
    subject: String,
    is_superseded: bool,
}

/// A tip that cannot be put in force.
pub struct RefusedCommit {
    pub commit: String,
    pub error: TargetError,
}

/// What notifications need to know beside the report.
pub struct NotificationContext<'a> {
    pub orb: Option<&'a Name>,
    pub subject: &'a str,
    /// `None` if the state branch is unreadable or missing. A notification must not create a lost branch again.
    pub state: Option<&'a StateBranch>,
    pub refusal: Option<&'a RefusedCommit>,
}

pub fn repository_error(error: impl std::fmt::Display) -> TargetError {
    TargetError::new(&TreePath::root(), Target::repository(), Code::RepositoryFailed, error)
}

pub fn state_error(error: impl std::fmt::Display) -> TargetError {
    TargetError::new(&TreePath::root(), Target::part("state branch"), Code::StateBranchFailed, error)
}

pub fn refusal_error(tip: &Commit, error: &CommandError) -> TargetError {
    let (target, text) =
        (Target::part(format!("{COMMIT_TARGET}{:.7}", tip.id)), format!("not applied: {}", abridge(error)));
    TargetError::new(&TreePath::root(), target, Code::CommitRefused, text)
}

/// Limits the size of an error, because the history of the state branch keeps it for ever.
fn abridge(error: &CommandError) -> String {
    let text = scrub(&error.to_string());
    let mut lines: Vec<_> = text.lines().take(MOST_MISTAKES).map(|line| shorten(line, LONGEST_MISTAKE)).collect();
    let more = text.lines().count() - lines.len();
    if more > 0 {
        lines.push(format!("and {more} more; run `orbiter validate`"));
    }
    lines.join("\n")
}

impl<'a> BranchFollower<'a> {
    pub fn new(bastion: &'a Bastion, board: StatusBoard, interval: Duration) -> Self {
        let (event_sink, retry_at) = (board.event_sink(), Instant::now());
        Self { bastion, event_sink, board, interval, active: None, failure: None, refusal: None, retry_at }
    }

    pub fn active(&mut self) -> Option<&mut ActiveCommit> {
        self.active.as_mut()
    }

    /// The active commit, unless another writer has superseded it.
    fn current(&self) -> Option<&ActiveCommit> {
        self.active.as_ref().filter(|active| !active.is_superseded)
    }

    pub fn commit_in_force(&self) -> Option<String> {
        self.active.as_ref().map(|active| active.request.commit.clone())
    }

    pub fn engine(&self) -> Option<&Engine> {
        self.active.as_ref().map(|active| &active.engine)
    }

    pub fn holder(&self) -> Option<String> {
        self.active.as_ref()?.state.holder()
    }

    pub fn context(&self) -> NotificationContext<'_> {
        let active = self.active.as_ref();
        NotificationContext {
            orb: active.map(|active| &active.request.orb.name),
            subject: active.map_or("", |active| &active.subject),
            state: active.filter(|it| it.engine.has_read_state() && it.state.exists()).map(|active| &active.state),
            refusal: self.refusal.as_ref(),
        }
    }

    pub async fn fetch(&mut self) {
        self.failure = None;
        let opened = match &self.active {
            Some(active) => Some((active.request.orb.name.clone(), active.state.clone())),
            None => self.open_state().await,
        };
        // Fetch after reading the state, so that the tip is no older than the commit that the state names.
        let tip = self.fetch_tip().await;
        let Some((orb, state)) = opened else { return };

        let is_backing_off = |tip: &Commit| {
            self.refusal.as_ref().is_some_and(|it| it.commit == tip.id && Instant::now() < self.retry_at)
                && self.active.as_ref().is_none_or(|active| !active.is_superseded)
        };
        if let Some(tip) = tip.filter(|tip| !is_backing_off(tip)) {
            let start = Instant::now();
            match self.follow(&tip, &orb, &state).await {
                Ok(()) => return self.refusal = None,
                Err(error) => self.refuse(&tip, &error),
            }
            self.retry_at = Instant::now() + (start.elapsed() * RETRY_DELAY_FACTOR).min(LONGEST_RETRY_DELAY);
        }
        if self.current().is_none()
            && let Err(error) = self.fall_back(&orb, &state).await
        {
            self.stop(Duration::ZERO).await;
            self.active = None;
            self.board.put_in_force(None);
            self.failure.get_or_insert_with(|| repository_error(error));
        }
    }

    async fn fetch_tip(&mut self) -> Option<Commit> {
        let fetched = self.bastion.repository.fetch().await;
        let tip = fetched.map_err(|error| self.failure = Some(repository_error(error))).ok()?;
        self.board.fetched(&tip, self.bastion.repository.branch());
        Some(tip)
    }

    /// Opens the remote's state branch. If that is unreachable or untrusted, opens the last accepted state.
    async fn open_state(&mut self) -> Option<(Name, StateBranch)> {
        let (bastion, repository) = (self.bastion, &self.bastion.repository);
        let name = match repository.fetch().await {
            Ok(tip) => bastion.orb_name(&tip).await.map_err(|error| self.refuse(&tip, &error)).ok()?,
            Err(error) => {
                let recorded = bastion.recorded_orb().await;
                self.failure = recorded.is_none().then(|| repository_error(error));
                recorded?
            }
        };
        let opened = async {
            let options = bastion.state_options()?;
            match StateBranch::open(repository, &name, options.clone()).await {
                Err(error) => StateBranch::open_cached(repository, &name, options).await.map_err(|_| error),
                opened => opened,
            }
        };
        let state = opened.await.map_err(|error| self.failure = Some(state_error(error))).ok()?;
        state.serve_daemon(self.interval);
        Some((name, state))
    }

    fn refuse(&mut self, tip: &Commit, error: &CommandError) {
        let error = refusal_error(tip, error);
        self.refusal = Some(RefusedCommit { commit: tip.id.clone(), error });
    }

    async fn fall_back(&mut self, orb: &Name, state: &StateBranch) -> anyhow::Result<()> {
        let Some(applied) = state.stored().applied.clone() else { return Ok(()) };
        let unusable = || format!("nothing is in force, as the last commit applied, {applied:.7}, is unusable");
        let loaded = self.bastion.load_last_applied(&applied).await;
        let (commit, loaded) = loaded.map_err(|error| anyhow!("{error}")).with_context(unusable)?;
        self.put_in_force(&commit, loaded, orb, state).await.with_context(unusable)
    }

    async fn follow(&mut self, commit: &Commit, orb: &Name, state: &StateBranch) -> CommandResult<()> {
        let (current, stored) = (self.current().map(|active| &active.request.commit), state.stored());
        if current == Some(&commit.id) {
            return Ok(());
        }
        // The current commit may not be recorded yet, and is no older than the recorded one.
        let applied = current.or(stored.applied.as_ref()).cloned();
        // The engine rebuilds destroyed entries at any commit but the last one applied, even at an older one.
        let is_applied = stored.applied.as_ref() == Some(&commit.id);
        let destroyed = if is_applied { BTreeMap::new() } else { stored.destroyed.clone() };
        let loaded = self.bastion.load_commit(commit, Predecessors { applied, destroyed }).await?;
        Ok(self.put_in_force(commit, loaded, orb, state).await?)
    }

    async fn put_in_force(
        &mut self,
        commit: &Commit,
        loaded: LoadedTree,
        orb: &Name,
        state: &StateBranch,
    ) -> anyhow::Result<()> {
        let name = &loaded.orb.name;
        self.bastion.refuse_new_name(name).await?;
        ensure!(name == orb, "the orb is now called {name}; change the name back, or restart the daemon");
        self.bastion.activate(state, &loaded)?;

        let (request, subject) = (loaded.request(commit, RunMode::Daemon), commit.subject.clone());
        let engine = match self.active.take() {
            Some(active) => active.engine,
            None => self.bastion.engine(state, self.event_sink.clone()),
        };
        info!("commit {:.7} is in force: {subject}", commit.id);
        self.board.put_in_force(Some((name, commit)));
        self.active = Some(ActiveCommit { state: state.clone(), engine, request, subject, is_superseded: false });
        Ok(())
    }

    /// After a round that is `superseded`, call `fetch` before the next round.
    pub async fn run_round(&mut self, probes_all: bool) -> RoundOutcome {
        let errors = self.refusal.iter().map(|refusal| &refusal.error).chain(&self.failure);
        let Some(active) = &mut self.active else {
            let errors: Vec<_> = errors.map(MessageLine::from).collect();
            let report = Report { state: State::Failed, errors, ..Report::default() };
            (self.event_sink)(Event::Round(report.clone()));
            return RoundOutcome { report, is_complete: true, is_at_rest: true, ..RoundOutcome::default() };
        };
        active.engine.set_caller_errors(errors.cloned().collect());
        let round = match probes_all {
            true => active.engine.run_round(&active.request).await,
            false => active.engine.run_round_reusing_probes(&active.request).await,
        };
        active.is_superseded = round.superseded;
        round
    }

    pub async fn stop(&mut self, grace: Duration) {
        if let Some(active) = &mut self.active {
            active.engine.stop(grace).await;
        }
    }
}
