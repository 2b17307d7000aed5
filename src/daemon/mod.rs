//! The daemon's loop: fetch, run a round, publish the result, wait. Only a signal ends it.
//!
//! `follow` picks the commit in force, `debounce` decides whether a round's result is published, `record` writes it to
//! the state branch, `notify` sends notifications, and `http` serves the status that `board` holds.

mod board;
mod debounce;
mod faults;
mod fetch_requests;
mod follow;
mod http;
mod limiter;
mod notify;
mod pending;
mod record;

use std::future::pending;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use board::StatusBoard;
use debounce::{Publish, StatusDebouncer};
use faults::RecentFaults;
use fetch_requests::FetchRequests;
use follow::BranchFollower;
pub use follow::{refusal_error, repository_error, state_error};
use notify::Notifier;
pub use notify::{Forge, ForgeKind, Slack};
use orbiter_engine::secret::Secret;
use record::StatusRecorder;
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};
use url::Url;

use crate::advice::add_next_steps;
use crate::bastion::Bastion;
use crate::memory::release_free_pages;
use crate::signals::stop_requested;

/// After a signal, the current pass gets this long to end, because it may be taking the lease.
const PASS_GRACE: Duration = Duration::from_secs(3);
/// Running steps then get this long, and releasing the lease gets `RELEASE_GRACE`.
const STEP_GRACE: Duration = Duration::from_secs(5);
const RELEASE_GRACE: Duration = Duration::from_secs(10);
/// However many webhooks come, fetches are at least this far apart.
const SHORTEST_GAP: Duration = Duration::from_millis(500);
/// Between passes, the loop tells systemd's watchdog and `/healthz` at least this often that it runs.
const WATCHDOG_PERIOD: Duration = Duration::from_secs(5);

pub struct DaemonSettings {
    pub interval: Duration,
    pub listen: SocketAddr,
    pub status_token: Option<Secret>,
    pub webhook_secret: Option<Secret>,
    pub slack: Option<Slack>,
    pub forge: Option<Forge>,
    pub page_url: Option<Url>,
}

pub async fn run(bastion: &Bastion, settings: DaemonSettings) -> anyhow::Result<()> {
    let signalled = stop_requested()?;
    let mut hangup = signal(SignalKind::hangup())?;
    let listener = TcpListener::bind(settings.listen).await.map_err(|error| {
        anyhow!("cannot listen on {}: {error}; choose another address with --listen", settings.listen)
    })?;
    info!("listening on http://{}", listener.local_addr()?);

    let (board, fetch_now) = (StatusBoard::new(bastion.repository.address()), Arc::new(FetchRequests::default()));
    tokio::spawn(http::serve(listener, http::router(&settings, bastion, board.clone(), fetch_now.clone())));
    let on_hangup = fetch_now.clone();
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            on_hangup.add(true);
        }
    });
    let egress = bastion.repository.egress().clone();
    let mut daemon = Daemon {
        follower: BranchFollower::new(bastion, board.clone(), settings.interval),
        faults: RecentFaults::default(),
        debouncer: StatusDebouncer::default(),
        recorder: StatusRecorder::default(),
        notifier: Notifier::start(settings.slack, settings.forge, settings.page_url, &board, &egress)?,
        board,
        fetch_now,
        interval: settings.interval,
        watchdog_period: sd_notify::watchdog_enabled().map_or(WATCHDOG_PERIOD, |limit| WATCHDOG_PERIOD.min(limit / 4)),
        fetched_at: Instant::now(),
        next_fetch: Instant::now(),
        next_probe_of_all: Instant::now(),
    };
    notify_systemd(&[NotifyState::Ready]);

    let (stop, stopped) = watch::channel(false);
    {
        let mut running = pin!(daemon.run_until(stopped));
        tokio::select! {
            () = &mut running => {}
            _ = signalled => {}
        }
        info!("stopping");
        notify_systemd(&[NotifyState::Stopping]);
        stop.send_replace(true);
        let _ = timeout(PASS_GRACE, running).await;
    }
    if timeout(STEP_GRACE + RELEASE_GRACE, daemon.follower.stop(STEP_GRACE)).await.is_err() {
        warn!("the remote does not answer, so the lease will expire by itself");
    }
    daemon.notifier.flush().await;
    Ok(())
}

struct Daemon<'a> {
    follower: BranchFollower<'a>,
    faults: RecentFaults,
    debouncer: StatusDebouncer,
    recorder: StatusRecorder,
    notifier: Notifier,
    board: StatusBoard,
    fetch_now: Arc<FetchRequests>,
    interval: Duration,
    watchdog_period: Duration,
    fetched_at: Instant,
    next_fetch: Instant,
    /// Pushes do not put this off, so drift is found within an interval however many of them come.
    next_probe_of_all: Instant,
}

impl Daemon<'_> {
    async fn run_until(&mut self, mut stopped: watch::Receiver<bool>) {
        loop {
            let again = self.pass().await;
            if again.is_none() {
                release_free_pages();
            }
            tokio::select! {
                biased;
                _ = stopped.wait_for(|stopped| *stopped) => return,
                () = self.wait(again) => {}
            }
        }
    }

    /// Fetches if that is due, runs one round and publishes its result. Returns the time of the next round.
    async fn pass(&mut self) -> Option<Instant> {
        let (start, mut probes_all) = (Instant::now(), false);
        if start >= self.next_fetch {
            let (before, is_asked) = (self.follower.commit_in_force(), self.fetch_now.take_probes_all());
            self.follower.fetch().await;
            probes_all = start >= self.next_probe_of_all || (is_asked && self.follower.commit_in_force() == before);
            if probes_all {
                // The jitter only shortens the interval, which is documented as the longest time between two fetches.
                self.next_probe_of_all = start + self.interval.mul_f64(rand::random_range(0.8..=1.0));
            }
            (self.fetched_at, self.next_fetch) = (start, self.next_probe_of_all);
        }
        let mut round = self.follower.run_round(probes_all).await;
        self.board.count_round(start.elapsed());
        if round.superseded {
            self.next_fetch = Instant::now();
            return None;
        }

        self.faults.carry_into(&mut round.report, round.is_complete);
        let is_standby = self.follower.active().is_some_and(|active| active.state.has_other_holder());
        let refused = self.follower.context().refusal.map(|refusal| refusal.commit.clone());
        let publish = self.debouncer.decide(&round, is_standby);
        let is_settled = publish == Publish::Everywhere;
        if let Some(active) = self.follower.active() {
            if is_settled {
                self.recorder.record(active, &round.report, refused.as_deref()).await;
            }
            // A manual takeoff can hold the lease for longer than the daemon may go without a heartbeat.
            if is_standby && let Err(error) = active.state.write_heartbeat().await {
                warn!("cannot write the heartbeat: {error:#}");
            }
            self.board.set_state_commit(active.state.tip());
        }
        self.recorder.add_failure_to(&mut round.report);
        round.report.find_causes();
        add_next_steps(&mut round.report.causes);
        if publish != Publish::Nowhere {
            // The name of a dead holder stays on the branch until somebody needs the lease, so it is hidden at rest.
            let holder = if is_standby || !round.is_at_rest { self.follower.holder() } else { None };
            self.board.show(&round, holder);
            let status = format!("{} {:.7}", round.report.state.as_str(), round.report.commit);
            notify_systemd(&[NotifyState::Status(status.trim_end())]);
        }
        self.notifier.consider(&self.follower.context(), &round.report, is_settled).await;
        round.again.map(|again| again.max(Instant::now() + self.debouncer.poll_delay()))
    }

    /// Waits until the next pass is due. Only this function feeds the watchdog, so a pass that hangs is noticed.
    async fn wait(&mut self, again: Option<Instant>) {
        // This future is made once, because dropping it could lose a wake-up that it has already consumed.
        let mut woken = pin!(async {
            match self.follower.engine() {
                Some(engine) => engine.woken(again).await,
                None => pending().await,
            }
        });
        loop {
            self.board.mark_alive();
            notify_systemd(&[NotifyState::Watchdog]);
            tokio::select! {
                biased;
                () = self.fetch_now.arrived() => {}
                () = sleep_until(self.next_fetch) => return,
                () = &mut woken => return,
                () = sleep(self.watchdog_period) => continue,
            }
            self.next_fetch = self.next_fetch.min(self.fetched_at + SHORTEST_GAP);
            if self.next_fetch <= Instant::now() {
                return;
            }
        }
    }
}

fn notify_systemd(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::debug!("cannot reach systemd: {error}");
    }
}
