//! Runs the engine until it converges or gives up, for `takeoff`, `destroy`, `backup`, `restore` and `node drain`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::kind::Cluster;
use orbiter_engine::names::TreePath;
use orbiter_engine::report::{Report, State};
use orbiter_engine::run::{RunMode, RunRequest, TakeoffEnd};
use orbiter_engine::state::StateStore;
use orbiter_engine::tree::Orb;
use orbiter_repo::{Commit, StateBranch};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Exit, Global};
use crate::bastion::{Bastion, LoadedTree, Predecessors};
use crate::error::CommandResult;
use crate::output::live::LiveDisplay;
use crate::output::log::LogFormat;
use crate::output::page::{Heading, finished, planned};
use crate::output::{plain, print_result};
use crate::signals::stop_requested;

#[derive(clap::Args)]
#[group(skip)]
pub struct RunArgs {
    /// Give up after this long, and exit with 3
    #[arg(long, value_name = "D", default_value = "1h")]
    pub timeout: HumanDuration,
}

/// However short `--timeout` is, the repository gets this long to answer.
const LEAST_FOR_GIT: Duration = Duration::from_secs(10);
/// A takeoff that starts this soon after its fetch does not connect to the remote again for the state.
const FETCH_IS_FRESH_FOR: Duration = Duration::from_secs(1);

/// Gives up a command's first read of the repository once its `--timeout` has passed.
pub async fn read_within<T>(
    bastion: &Bastion,
    limit: HumanDuration,
    read: impl Future<Output = CommandResult<T>>,
) -> CommandResult<T> {
    let limit = limit.0.max(LEAST_FOR_GIT);
    let outcome = timeout(limit.saturating_sub(bastion.time_to_open), read).await;
    let next_step = "check its server, or raise --timeout";
    outcome.map_err(|_| anyhow!("the repository was not read within {}; {next_step}", HumanDuration(limit)))?
}

/// A request that works only on the cluster at `path` and on `providers`, with `cluster` in its place.
pub fn command_run(
    base: &RunRequest,
    path: &TreePath,
    cluster: Arc<dyn Cluster>,
    providers: Vec<TreePath>,
) -> RunRequest {
    let mut orb = Orb::clone(&base.orb);
    if let Some(entry) = orb.clusters.get_mut(path.name()) {
        entry.adapted = cluster;
    }
    let mode = RunMode::Command { cluster: path.clone(), providers };
    RunRequest { orb: Arc::new(orb), commit: base.commit.clone(), mode }
}

/// The branch's tip, checked and ready to act on.
pub struct PreparedRun<'a> {
    bastion: &'a Bastion,
    tip: Commit,
    fetched_at: Instant,
    /// How much of `--timeout` has gone into reading the repository.
    spent: Duration,
    pub loaded: LoadedTree,
    pub state: StateBranch,
}

impl<'a> PreparedRun<'a> {
    pub async fn prepare(bastion: &'a Bastion, args: &RunArgs) -> CommandResult<Self> {
        read_within(bastion, args.timeout, Box::pin(Self::read(bastion))).await
    }

    async fn read(bastion: &'a Bastion) -> CommandResult<Self> {
        let start = Instant::now();
        let tip = bastion.repository.fetch().await?;
        let fetched_at = Instant::now();
        bastion.repository.require_head_at(&tip).await?;
        if let [first, rest @ ..] = bastion.repository.uncommitted().await?.as_slice() {
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            warn!("only commits count: the changes to {first}{more} are left out");
        }
        let loaded = bastion.load_commit(&tip, Predecessors::default()).await?;
        // The tree names its state branch, so the last commit applied is known only now.
        let state = bastion.open_state(&loaded).await?;
        bastion.verify(&tip, state.stored().applied.as_deref()).await?;
        Ok(Self { bastion, tip, fetched_at, spent: bastion.time_to_open + start.elapsed(), loaded, state })
    }

    pub fn request(&self, mode: RunMode) -> RunRequest {
        self.loaded.request(&self.tip, mode)
    }

    /// Shows a plan and a question, and returns whether the user then types `word`.
    pub fn confirm(&self, plan: &Report, question: &str, word: &str) -> anyhow::Result<bool> {
        info!("{}", console::strip_ansi_codes(&planned(&self.heading(), plan)));
        info!("{question}, {word}:");
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        Ok(answer.trim() == word)
    }

    pub async fn execute(&self, request: &RunRequest, args: &RunArgs, global: &Global) -> anyhow::Result<Exit> {
        let start = Instant::now();
        let is_watched = std::io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        let live = (is_watched && global.log_format == LogFormat::Text).then(LiveDisplay::start);
        let mut engine =
            self.bastion.engine(&self.state, live.as_ref().map_or_else(plain::event_sink, LiveDisplay::event_sink));
        if request.mode == RunMode::Takeoff && self.fetched_at.elapsed() < FETCH_IS_FRESH_FOR {
            engine.skip_next_refresh();
        }

        let (signalled, left) = (stop_requested()?, args.timeout.0.saturating_sub(self.spent));
        let mut stop = std::pin::pin!(async {
            tokio::select! {
                () = sleep(left) => warn!("stopping: the time limit of {} is reached", args.timeout),
                how = signalled => warn!("stopping: {how}"),
            }
        });
        let mut done = Vec::new();
        let mut report = loop {
            let (mut report, ending) = engine.converge(request, &mut stop).await;
            done.append(&mut report.steps);
            if ending != TakeoffEnd::Superseded {
                break report;
            }
            let fetched = tokio::select! {
                fetched = self.bastion.repository.fetch() => fetched,
                () = &mut stop => break report,
            };
            if !fetched.is_ok_and(|tip| tip.id == request.commit) {
                warn!("stopping: another Orbiter has put a newer commit in force; pull it");
                report.state = State::Blocked;
                break report;
            }
        };
        report.steps = done;
        drop(live);
        // After a converged takeoff the status is current again, so `status` need not report a silent daemon.
        if request.mode == RunMode::Takeoff && report.state == State::Converged {
            let forgotten = timeout(LEAST_FOR_GIT, self.state.forget_silent_daemon()).await;
            if !matches!(forgotten, Ok(Ok(()))) {
                warn!("cannot write the state branch, so `orbiter status` still reports the silent daemon");
            }
        }

        print_result(global.json, &report, finished(&self.heading(), &report, start.elapsed()))?;
        Ok(report.state.into())
    }

    fn heading(&self) -> Heading<'_> {
        Heading { name: &self.loaded.orb.name, commit: &self.tip, is_edited: false }
    }
}
