//! Reading the state from the remote. A state that is refused never replaces the current one.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow, bail, ensure};
use git2::Oid;
use orbiter_engine::state::KnownResources;

use super::{AcceptedState, StateSession, SyncState};
use crate::error::one_line;
use crate::state::format::{KNOWN_RESOURCES, StateFiles, StateSnapshot};
use crate::state::history::scope_of;
use crate::state::last_seen::LastSeenState;
use crate::state::seal;

impl StateSession {
    pub fn open(&self) -> anyhow::Result<()> {
        if self.options.trust.is_some() {
            let mut sync = self.sync.lock();
            sync.last_seen = self.last_seen_files()?.load()?;
            // A process that shares the cache may have saved a `last_seen` that is newer than any earlier fetch.
            sync.last_seen_read = sync.last_seen.is_some().then(Instant::now);
        }
        self.refresh().map(drop)
    }

    pub fn refresh(&self) -> anyhow::Result<bool> {
        let repository = &self.history.repository;
        scope_of(repository)?;
        // Fetch before taking the lock, so that a stalled read does not delay a renewal.
        let (started, tip) = match repository.just_fetched() {
            Some((started, branches)) => (started, branches.tips.get(&self.history.branch).copied()),
            None => (Instant::now(), self.history.fetch()?),
        };
        let mut sync = self.sync.lock();
        let tip = if Some(started) > sync.synced.max(sync.last_seen_read) { tip } else { self.history.fetch()? };
        self.follow(&mut sync, tip)?;
        // A holder that ended without releasing the lease may have changed machines until just now.
        let was_taken = !std::mem::replace(&mut sync.was_free, self.other_holder().is_none());
        let has_ended = was_taken && sync.was_free && self.current().state.lease.is_some();
        Ok(std::mem::take(&mut sync.unreported) || has_ended)
    }

    pub fn open_cached(&self) -> anyhow::Result<()> {
        let tip = self.history.accepted().with_context(|| {
            format!("{} has never been read with this cache; make the repository reachable", self.history.branch)
        })?;
        self.follow(&mut self.sync.lock(), Some(tip))
    }

    /// Makes another writer's `tip` the current state, unless that state is refused.
    pub(super) fn follow(&self, sync: &mut SyncState, tip: Option<Oid>) -> anyhow::Result<()> {
        let before = self.current();
        if tip == before.tip && sync.synced.is_some() {
            sync.synced = Some(Instant::now());
            return Ok(());
        }
        let files = tip.map(|tip| self.history.files(tip)).transpose()?;
        let state = self.validate(sync, files).map_err(|error| self.branch_error(&error));
        let state = state.inspect_err(|error| self.lose(error.to_string()))?;
        let writer = |state: &StateSnapshot| state.lease.as_ref().map(|lease| lease.writer.clone());
        let only_renewed = state.lease.is_some()
            && writer(&state) == writer(&before.state)
            && state.files.eq_ignoring_lease(&before.state.files);
        let only_noted = tip.is_some() && state.files == before.state.files;
        sync.unreported |= !only_renewed && !only_noted;
        if !self.is_ours(&state) {
            let holder = state.lease.as_ref().map(|lease| format!("{} has taken it", one_line(&lease.holder)));
            self.lose(holder.unwrap_or_else(|| format!("another writer removed it from {}", self.history.branch)));
        }
        self.accept(sync, tip, state)
    }

    fn validate(&self, sync: &SyncState, files: Option<StateFiles>) -> anyhow::Result<StateSnapshot> {
        let (repository, branch) = (&self.history.repository, &self.history.branch);
        let header = files.as_ref().map(StateFiles::header).transpose()?;
        let next = header.as_ref().and_then(LastSeenState::of);
        if let (Some(files), Some(_), Some(identity), Some(signers)) =
            (&files, &next, &self.options.identity, &self.options.trust)
        {
            seal::check(branch, files, identity, signers)?;
        }
        if let Some(last_seen) = &sync.last_seen {
            last_seen.check_successor(next.as_ref())?;
        }
        let Some((files, header)) = files.zip(header) else {
            if let Some(checkout) = repository.checkout_with_branch(branch)? {
                bail!("it is in {} but not in its upstream; push it there with `git push --all`", checkout.display());
            }
            return Ok(StateSnapshot::blank(self.fresh_id.clone()));
        };
        let (theirs, ours) = (header.scope, scope_of(repository)?);
        ensure!(
            theirs == ours,
            "it serves the folder {:?} of the branch {:?}, not {:?} of {:?}; pass those as --dir and --branch, give \
             this orb another name, or run `orbiter state adopt` if the orb has moved",
            theirs.dir,
            theirs.branch,
            ours.dir,
            ours.branch
        );
        self.decode(files)
    }

    pub(super) fn decode(&self, files: StateFiles) -> anyhow::Result<StateSnapshot> {
        StateSnapshot::decode(files, &self.fresh_id, self.options.identity.as_ref(), &self.current().state)
    }

    pub(super) fn branch_error(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("cannot use the state branch {}: {}", self.history.branch, one_line(&format!("{error:#}")))
    }

    /// Whether the state that was last accepted with this cache still had machines or clusters.
    fn cached_state_is_in_use(&self) -> bool {
        let files = self.history.accepted().and_then(|tip| self.history.files(tip).ok());
        let resources = files.and_then(|files| files.get::<KnownResources>(KNOWN_RESOURCES).ok());
        resources.is_some_and(|resources| !resources.is_empty())
    }

    /// Makes `state` the current one, and records it in the cache.
    pub(super) fn accept(&self, sync: &mut SyncState, tip: Option<Oid>, state: StateSnapshot) -> anyhow::Result<()> {
        let before = self.current();
        let lease_since = if state.lease == before.state.lease { before.lease_since } else { Instant::now() };
        let last_seen = state.files.header().ok().as_ref().and_then(LastSeenState::of);
        let was_deleted = last_seen.is_none() && self.cached_state_is_in_use();
        *self.current.lock() = Arc::new(AcceptedState { tip, state, was_deleted, lease_since });
        sync.synced = Some(Instant::now());
        let is_new = std::mem::replace(&mut sync.last_seen, last_seen.clone()) != last_seen;
        // A pause also creates a branch, and must not make the cache forget the one that was deleted.
        if !was_deleted && let Some(tip) = tip {
            self.history.accept(tip)?;
        }
        let must_save = is_new && self.options.trust.is_some();
        if must_save && let Some(last_seen) = last_seen {
            self.last_seen_files()?.save(&last_seen)?;
        }
        Ok(())
    }
}
