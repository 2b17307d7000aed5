//! Runs the real engine on the simulator, one round per tick of a paused clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::names::OrbId;
use orbiter_engine::report::Report;
use orbiter_engine::run::{Engine, EngineParts, RunMode, RunRequest};
use orbiter_engine::state::StoredState;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use super::kinds::{Link, Shared, Snapshot, Started, Tree};

/// A probe that lags may be answered from a snapshot this many rounds old.
const KEPT_SNAPSHOTS: usize = 16;

pub struct Driver {
    pub link: Link,
    clock: Arc<Mutex<Timestamp>>,
    /// A kill drops the engine with all its steps, queries and timers.
    process: Option<(Engine, Runtime)>,
    request: Option<RunRequest>,
}

impl Driver {
    pub fn new() -> Self {
        Self::with(Arc::new(StoredState::new(OrbId::random())), BTreeMap::new())
    }

    /// A driver with a copy of the state branch, and no engine yet.
    pub fn fork(&self) -> Self {
        let shared = self.link.0.lock();
        Self::with(shared.stored.clone(), shared.snapshots.clone())
    }

    fn with(stored: Arc<StoredState>, snapshots: BTreeMap<u32, Arc<Snapshot>>) -> Self {
        let shared = Shared { snapshots, stored, started: Vec::new(), needs: None };
        Self { link: Link(Arc::new(Mutex::new(shared))), clock: Arc::default(), process: None, request: None }
    }

    pub fn stored(&self) -> Arc<StoredState> {
        self.link.0.lock().stored.clone()
    }

    pub fn kill(&mut self) {
        self.process = None;
        self.link.0.lock().started.clear();
    }

    /// Puts another commit in force, unless `commit` is the one that is.
    pub fn follow(&mut self, commit: String, tree: impl FnOnce(Link) -> Tree) {
        if self.request.as_ref().is_none_or(|request| request.commit != commit) {
            self.request =
                Some(RunRequest { orb: Arc::new(tree(self.link.clone()).orb()), commit, mode: RunMode::Daemon });
        }
    }

    /// Lets `tick` pass and runs a round. Returns its report, and the steps that have started since the last one.
    pub fn run_round(&mut self, tick: Duration, snapshot: Snapshot) -> (Report, Vec<Started>) {
        *self.clock.lock() = snapshot.state.now;
        {
            let snapshots = &mut self.link.0.lock().snapshots;
            snapshots.insert(snapshots.last_key_value().map_or(0, |(last, _)| last + 1), Arc::new(snapshot));
            if snapshots.len() > KEPT_SNAPSHOTS {
                snapshots.pop_first();
            }
        }
        let (link, clock) = (Arc::new(self.link.clone()), self.clock.clone());
        let (engine, runtime) = self.process.get_or_insert_with(|| {
            let (cache_dir, observer) = (Default::default(), Arc::new(drop));
            let parts = EngineParts { hosts: link.clone(), store: link, cache_dir, observer };
            let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            (Engine::new(parts).with_clock(move || *clock.lock()), runtime)
        });
        let report = runtime.block_on(async {
            tokio::time::sleep(tick).await;
            let round = engine.run_round(self.request.as_ref().unwrap()).await;
            // The clock moves on only once every step has gone as far as it can.
            tokio::time::sleep(Duration::from_millis(1)).await;
            round.report
        });
        (report, std::mem::take(&mut self.link.0.lock().started))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // Steps and snapshots hold the link, and the link holds them.
        self.kill();
    }
}
