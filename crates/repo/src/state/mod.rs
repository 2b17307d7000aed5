//! The branch `orbiter/state/NAME`, as the engine's [`StateStore`].
//!
//! Every write is a compare-and-swap on the branch's tip. `format` defines the files of a commit, `seal` their
//! signature, `lease` who may act and `heartbeat` whether a daemon runs. `history` reads and pushes commits,
//! `last_seen` detects a rewound branch, and `session` combines them all. `log` reads the past commits.

pub(crate) mod format;
mod heartbeat;
mod history;
mod last_seen;
mod lease;
mod log;
mod seal;
mod session;

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use orbiter_engine::names::{Name, OrbId};
use orbiter_engine::secret::Cipher;
use orbiter_engine::state::{Acquired, StateStore, StateUpdate, StoredState};

use heartbeat::Heartbeat;
use lease::{LeaseStatus, LocalTime};
pub use log::{StateCommit, StateLog};
pub use session::StateOptions;
use session::StateSession;

use crate::git::off_thread;
use crate::repository::Repository;
use crate::secrets::Recipients;

/// Cheap to clone. The lease is no longer renewed once the last clone is dropped.
#[derive(Clone)]
pub struct StateBranch(Arc<StateSession>);

impl StateBranch {
    /// Reads the state of the orb `name` from the remote, and writes nothing there.
    pub async fn open(repository: &Repository, name: &Name, options: StateOptions) -> anyhow::Result<Self> {
        Self::start(repository, name, options, OrbId::random(), StateSession::open).await
    }

    /// The state that was last accepted with this cache, for when [`Self::open`] fails. Uses no network.
    pub async fn open_cached(repository: &Repository, name: &Name, options: StateOptions) -> anyhow::Result<Self> {
        repository.branch().context("the repository has never been fetched with this cache; make it reachable")?;
        Self::start(repository, name, options, OrbId::random(), StateSession::open_cached).await
    }

    /// Accepts the state branch as it is now: binds it to this branch and folder, seals it with this identity alone,
    /// and forgets any newer state that this cache has seen. A lease stays as it is.
    pub async fn adopt(repository: &Repository, name: &Name, options: StateOptions) -> anyhow::Result<Self> {
        Self::start(repository, name, options, OrbId::random(), StateSession::adopt).await
    }

    /// Like [`Self::open`], but creates a missing branch anew, with the `id` that the orb's machines are marked with.
    pub async fn open_or_recreate(
        repository: &Repository,
        name: &Name,
        options: StateOptions,
        id: OrbId,
    ) -> anyhow::Result<Self> {
        Self::start(repository, name, options, id, StateSession::open_or_recreate).await
    }

    async fn start(
        repository: &Repository,
        name: &Name,
        options: StateOptions,
        fresh_id: OrbId,
        first: fn(&StateSession) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let this = Self(Arc::new(StateSession::new(repository.clone(), name, options, fresh_id)?));
        this.run(first).await?;
        Ok(this)
    }

    /// Whether the branch has been written to.
    pub fn exists(&self) -> bool {
        self.0.current().tip.is_some()
    }

    /// The id of the branch's newest commit, as of the last `refresh` or write.
    pub fn tip(&self) -> Option<String> {
        self.0.current().tip.map(|tip| tip.to_string())
    }

    /// Who holds the lease, as of the last `refresh`.
    pub fn holder(&self) -> Option<String> {
        self.0.current().state.lease.as_ref().map(|lease| lease.holder.clone())
    }

    /// Whether another writer holds a lease that has not ended, as of the last `refresh`.
    pub fn has_other_holder(&self) -> bool {
        self.0.other_holder().is_some()
    }

    /// Whether there are generated secrets and no identity to decrypt them. `stored` then lacks them, so do not plan.
    pub fn is_locked(&self) -> bool {
        self.0.current().state.is_locked
    }

    /// Sets the recipients of generated secrets. Call this for each commit that is put in force.
    pub fn set_recipients(&self, recipients: Option<Recipients>) -> anyhow::Result<()> {
        self.0.set_recipients(recipients)
    }

    /// Whether the generated secrets are encrypted to other recipients. Any `change`, even an empty one, re-encrypts.
    pub fn reencryption_due(&self) -> bool {
        self.0.reencryption_due()
    }

    /// Makes this process the orb's daemon, with rounds at most `interval` apart. Its writes now carry a heartbeat.
    pub fn serve_daemon(&self, interval: Duration) {
        self.0.serve_daemon(interval);
    }

    /// Writes the daemon's heartbeat if it is due.
    pub async fn write_heartbeat(&self) -> anyhow::Result<()> {
        if self.0.is_heartbeat_due() { self.run(StateSession::write_heartbeat).await } else { Ok(()) }
    }

    /// The last heartbeat of any daemon, as of the last `refresh`.
    pub fn heartbeat(&self) -> Option<Heartbeat> {
        self.0.current().state.heartbeat.clone()
    }

    /// Removes the heartbeat of a daemon that has gone silent, so that no daemon is expected until one runs again.
    pub async fn forget_silent_daemon(&self) -> anyhow::Result<()> {
        self.run(StateSession::forget_silent_daemon).await
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&StateSession) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let session = self.0.clone();
        off_thread(move || work(&session)).await
    }
}

#[async_trait]
impl StateStore for StateBranch {
    fn stored(&self) -> Arc<StoredState> {
        self.0.current().state.stored.clone()
    }

    fn was_deleted(&self) -> bool {
        self.0.current().was_deleted
    }

    async fn refresh(&self) -> anyhow::Result<bool> {
        self.run(StateSession::refresh).await
    }

    async fn acquire(&self, why: &str, change: StateUpdate) -> anyhow::Result<Acquired> {
        let (why, started) = (why.to_owned(), LocalTime::now());
        let (acquired, number) = self.run(move |session| session.acquire(&why, &change)).await?;
        // Renewal starts only after the await, so the lease expires if the caller has dropped this future.
        if acquired == Acquired::Held {
            let (session, term) = (Arc::downgrade(&self.0), self.0.term());
            self.0.lease_status.send_replace(LeaseStatus::Held { number, renewed: started });
            let renewer = std::thread::Builder::new().name("lease".into());
            renewer.spawn(move || keep_renewing(&session, number, term)).context("cannot start a thread")?;
        }
        Ok(acquired)
    }

    async fn change(&self, why: &str, change: StateUpdate) -> anyhow::Result<()> {
        let (why, lease) = (why.to_owned(), self.lease_number());
        if let Some(cause) = self.0.loss() {
            anyhow::bail!(cause);
        }
        self.run(move |session| session.change(why, change, lease)).await
    }

    async fn release(&self, why: &str, change: StateUpdate) -> anyhow::Result<()> {
        let (why, lease_status) = (why.to_owned(), self.0.lease_status.send_replace(LeaseStatus::None));
        self.run(move |session| session.release(&why, &change, !matches!(lease_status, LeaseStatus::None))).await
    }

    fn lease_number(&self) -> Option<u64> {
        self.0.lease_status.borrow().number()
    }

    fn cipher(&self) -> anyhow::Result<Arc<dyn Cipher>> {
        Ok(Arc::new(self.0.cipher()?))
    }

    async fn lease_lost(&self) -> String {
        let mut lease_status = self.0.lease_status.subscribe();
        loop {
            let is_held = lease_status.borrow_and_update().number().is_some();
            if let Some(cause) = self.0.loss() {
                return cause;
            }
            // Poll, because a timer would not count the time that the machine was suspended.
            tokio::select! {
                _ = lease_status.changed() => {}
                () = tokio::time::sleep(lease::poll_interval(self.0.term())), if is_held => {}
            }
        }
    }
}

/// Renews the lease `number` until it ends. This runs on its own thread, so that a busy runtime cannot delay it.
fn keep_renewing(session: &Weak<StateSession>, number: u64, term: Duration) {
    loop {
        std::thread::sleep(lease::poll_interval(term));
        let Some(session) = session.upgrade() else { return };
        let lease_status = session.lease_status.borrow().clone();
        match lease_status {
            LeaseStatus::Held { number: current, renewed } if current == number && session.loss().is_none() => {
                if renewed.elapsed() >= lease::renew_after(term) {
                    session.renew(number);
                }
            }
            _ => return,
        }
    }
}
