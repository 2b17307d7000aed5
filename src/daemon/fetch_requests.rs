//! Carries a webhook or a SIGHUP to the daemon's loop.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Notify;

#[derive(Default)]
pub struct FetchRequests {
    wake: Notify,
    probes_all: AtomicBool,
}

impl FetchRequests {
    /// With `probes_all`, every host is probed unless the fetch brings a commit.
    pub fn add(&self, probes_all: bool) {
        self.probes_all.fetch_or(probes_all, Ordering::SeqCst);
        self.wake.notify_one();
    }

    pub async fn arrived(&self) {
        self.wake.notified().await;
    }

    /// Whether a request since the last call had `probes_all`.
    pub fn take_probes_all(&self) -> bool {
        self.probes_all.swap(false, Ordering::SeqCst)
    }
}
