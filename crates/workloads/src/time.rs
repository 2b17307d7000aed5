//! Deadlines that cannot overflow.

use std::time::Duration;

use jiff::Timestamp;

pub fn after(since: Timestamp, length: Duration) -> Timestamp {
    since.checked_add(length).unwrap_or(Timestamp::MAX)
}
