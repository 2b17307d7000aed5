//! The lease under which a command runs. A host refuses a command whose lease is older than one that it has seen.
//!
//! The host keeps that number in `/run`, and so forgets it at a reboot. That is safe: a command needs a new connection
//! then, and Orbiter checks its own lease after the host has the command and before it lets it start.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use futures::FutureExt;
use orbiter_engine::names::OrbId;
use orbiter_engine::state::StateStore;

/// Gives the transport the current lease.
pub struct LeaseSource {
    pub store: Arc<dyn StateStore>,
    pub term: Duration,
}

/// The lease as it is sent to a host with a command.
#[derive(Clone, PartialEq, Eq)]
pub struct FencingToken {
    /// Each orb numbers its own leases, so a host that another orb adopts starts afresh.
    pub orb: OrbId,
    pub number: u64,
    /// How long a host keeps its lock for a holder that has gone silent.
    pub term: Duration,
}

impl LeaseSource {
    /// `None` outside a lease, as for a query or `orbiter node exec`. A lease that was lost is an error.
    pub fn token(&self) -> anyhow::Result<Option<FencingToken>> {
        let number = self.store.lease_number();
        if let Some(cause) = self.store.lease_lost().now_or_never() {
            bail!(cause);
        }
        Ok(number.map(|number| FencingToken { orb: self.store.stored().orb_id.clone(), number, term: self.term }))
    }

    pub fn require_current(&self, token: &FencingToken) -> anyhow::Result<()> {
        let is_current = self.token()?.as_ref() == Some(token);
        ensure!(is_current, "the lease ended before the command could start; run this again");
        Ok(())
    }
}
