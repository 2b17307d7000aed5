//! Lets a few changes through at once, and from then on one now and then, so that a flapping host floods nothing.

use std::time::Duration;

use tokio::time::Instant;

pub struct Damper {
    /// When the whole burst is available again.
    full_at: Instant,
}

impl Default for Damper {
    fn default() -> Self {
        Self { full_at: Instant::now() }
    }
}

impl Damper {
    const BURST: u32 = 4;
    const REFILL: Duration = Duration::from_mins(10);

    pub fn is_open(&self) -> bool {
        self.full_at <= Instant::now() + Self::REFILL * (Self::BURST - 1)
    }

    pub fn spend(&mut self) {
        self.full_at = self.full_at.max(Instant::now()) + Self::REFILL;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_hour_of_flapping_gets_ten_changes_through() {
        let (mut damper, mut passed) = (Damper::default(), 0);
        advance(Duration::from_hours(24)).await;
        for _ in 0..=3600 {
            if damper.is_open() {
                damper.spend();
                passed += 1;
            }
            advance(Duration::from_secs(1)).await;
        }
        assert_eq!(passed, 10);
    }
}
