//! Taking, renewing, losing and giving up the lease.

use anyhow::ensure;
use orbiter_engine::state::{Acquired, StateUpdate};

use super::StateSession;
use crate::error::one_line;
use crate::state::format::StateSnapshot;
use crate::state::history::{MAX_CONFLICTS, RENEWAL};
use crate::state::lease::{self, Lease, LeaseChange, LeaseStatus, LocalTime};

impl StateSession {
    pub(super) fn is_ours(&self, state: &StateSnapshot) -> bool {
        state.lease.as_ref().is_some_and(|lease| lease.writer == self.writer)
    }

    /// The holder of a lease that is not ours and has not ended.
    pub fn other_holder(&self) -> Option<String> {
        let current = self.current();
        let lease = current.state.lease.as_ref().filter(|lease| lease.writer != self.writer)?;
        (!lease.has_ended(current.lease_since.elapsed())).then(|| one_line(&lease.holder))
    }

    pub(super) fn lose(&self, cause: String) {
        self.lease_status.send_if_modified(|status| {
            let is_held = status.number().is_some();
            if is_held {
                *status = LeaseStatus::Lost(format!("the lease is lost: {cause}"));
            }
            is_held
        });
    }

    /// Why the lease that we took is no longer safe to act on. A loss is final, even if a renewal succeeds later.
    pub fn loss(&self) -> Option<String> {
        let limit = lease::safe_for(self.term());
        if matches!(*self.lease_status.borrow(), LeaseStatus::Held { renewed, .. } if renewed.elapsed() >= limit) {
            let failure = self.last_failure.lock().clone();
            let failure = failure.unwrap_or_else(|| "the remote did not answer in time; check it".into());
            self.lose(format!("it could not be renewed: {failure}"));
        }
        match &*self.lease_status.borrow() {
            LeaseStatus::Lost(cause) => Some(cause.clone()),
            _ => None,
        }
    }

    /// Tries to take the lease. Also returns the number of the newest lease, which is ours if the outcome is `Held`.
    pub fn acquire(&self, why: &str, change: &StateUpdate) -> anyhow::Result<(Acquired, u64)> {
        let mut sync = self.sync.lock();
        self.require_unlocked()?;
        // A race that is lost to a note leaves the state as it was, so the lease can still be taken.
        for _ in 0..MAX_CONFLICTS {
            if self.other_holder().is_some() || !sync.was_free || sync.unreported {
                break;
            }
            let files = self.next_files(change, LeaseChange::Take)?;
            if self.push(&mut sync, files, why)? {
                *self.last_failure.lock() = None;
                return Ok((Acquired::Held, self.current().state.files.lease_number()));
            }
        }
        Ok((self.other_holder().map_or(Acquired::Stale, Acquired::Taken), self.current().state.files.lease_number()))
    }

    pub fn renew(&self, number: u64) {
        let started = LocalTime::now();
        let written = self.write(RENEWAL, &|state| {
            let is_current = self.lease_status.borrow().number() == Some(number);
            ensure!(is_current && self.is_ours(state), "the lease is no longer ours");
            let mut files = state.files.clone();
            files.set_lease(Some(Lease::new(&self.writer, self.term())))?;
            Ok(files)
        });
        *self.last_failure.lock() = written.as_ref().err().map(|error| format!("{error:#}"));
        if written.is_ok() {
            self.note_renewal(number, started);
        }
    }

    /// Extends the lease `number` from the time at which the push of its renewal started, unless it is lost.
    pub(super) fn note_renewal(&self, number: u64, started: LocalTime) {
        if self.loss().is_none() {
            self.lease_status.send_modify(|status| {
                if status.number() == Some(number) {
                    *status = LeaseStatus::Held { number, renewed: started };
                }
            });
        }
    }

    pub fn release(&self, why: &str, change: &StateUpdate, took_lease: bool) -> anyhow::Result<()> {
        self.write(why, &|state| {
            let is_ours = self.is_ours(state);
            ensure!(is_ours || !took_lease, "the lease is lost: another writer has taken it; run this again");
            self.next_files(change, if is_ours { LeaseChange::Release } else { LeaseChange::Keep })
        })
    }
}
