//! Waits for a condition, up to a time limit.

use std::time::{Duration, Instant};

/// Polls `condition` until it holds or the time is up.
///
/// After 5 s, a costly condition gets only a fifth of the time, so that a long wait leaves the processor to other tests.
pub fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if condition() {
            return true;
        } else if start.elapsed() > limit {
            return false;
        }
        let rest = if start.elapsed() > Duration::from_secs(5) { 4 * asked.elapsed() } else { Duration::ZERO };
        std::thread::sleep(rest.clamp(Duration::from_millis(25), Duration::from_millis(500)));
    }
}

/// Like [`holds_within`] a minute, in an async test that fails otherwise. A costly condition is asked less often.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_mins(1);
    let mut asked = Instant::now();
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep((3 * asked.elapsed()).clamp(Duration::from_millis(20), Duration::from_millis(250))).await;
        asked = Instant::now();
    }
}
