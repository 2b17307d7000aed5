//! Runs a kind's code so that neither a panic nor a hang can take the loop with it.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;

use crate::secret::scrub;
use crate::span::Span;

/// Its error is scrubbed.
pub async fn guarded<T>(work: impl Future<Output = anyhow::Result<T>>, deadline: Duration) -> Result<T, String> {
    match tokio::time::timeout(deadline, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(outcome)) => outcome.map_err(|error| scrub(&format!("{error:#}"))),
        Ok(Err(_)) => Err("Orbiter has a bug here; please report it with the log".to_owned()),
        Err(_) => Err(format!("did not end within {}", Span(deadline))),
    }
}
