//! The lease, which lets one writer act at a time. No two clocks are ever compared: the holder counts from before its
//! last write began, a contender from after it first read that write, and the holder stops after three quarters of the
//! term.

use std::fs;
use std::time::{Duration, Instant, SystemTime};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

/// Bounds the wait that a damaged file can cause.
const LONGEST_TERM: Duration = Duration::from_mins(10);

pub fn renew_after(term: Duration) -> Duration {
    term / 4
}

pub fn safe_for(term: Duration) -> Duration {
    term * 3 / 4
}

/// How often the holder checks the age of its lease.
pub fn poll_interval(term: Duration) -> Duration {
    term / 60
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    /// Describes the holder in messages.
    pub holder: String,
    /// A random id that is the same in all leases of one session.
    pub writer: String,
    /// A random value that changes with each renewal.
    beat: String,
    term_ms: u64,
    process: Option<HolderProcess>,
}

impl Lease {
    pub fn new(writer: &str, term: Duration) -> Self {
        Self {
            holder: orbiter_engine::process::identity(),
            writer: writer.to_owned(),
            beat: random_id(),
            term_ms: term.as_millis().try_into().unwrap_or(u64::MAX),
            process: HolderProcess::this(),
        }
    }

    /// Whether a contender that has seen the lease unchanged for `unchanged` may take it.
    pub fn has_ended(&self, unchanged: Duration) -> bool {
        unchanged >= Duration::from_millis(self.term_ms).min(LONGEST_TERM)
            || self.process.as_ref().is_some_and(HolderProcess::is_gone)
    }
}

/// The number of the lease that follows the one numbered `last`. It is never below the time in milliseconds, so it
/// also grows past the numbers that a branch which was restored from an older copy has forgotten.
pub fn next_number(last: u64) -> u64 {
    let now = jiff::Timestamp::now().as_millisecond().try_into().unwrap_or(0);
    last.saturating_add(1).max(now)
}

pub fn random_id() -> String {
    hex::encode(rand::random::<[u8; 8]>())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HolderProcess {
    boot_id: String,
    pid_namespace: String,
    pid: u32,
    /// The start time in clock ticks since boot, which tells the process from a later one with the same pid.
    started: u64,
}

impl HolderProcess {
    fn this() -> Option<Self> {
        let pid = std::process::id();
        // A /proc of another pid namespace would describe other processes under the same pids.
        fs::read_link("/proc/self").ok().filter(|own| *own == *pid.to_string())?;
        Some(Self {
            boot_id: boot_id()?,
            pid_namespace: fs::read_link("/proc/self/ns/pid").ok()?.to_str()?.to_owned(),
            pid,
            started: stat(pid)?.1,
        })
    }

    /// True only if the process has certainly ended.
    fn is_gone(&self) -> bool {
        let is_here = |us: Self| us.boot_id == self.boot_id && us.pid_namespace == self.pid_namespace;
        Self::this().is_some_and(is_here)
            && match stat(self.pid) {
                Some((is_zombie, started)) => is_zombie || started != self.started,
                // /proc may hide other users' processes; signal 0 finds them all the same.
                None => (self.pid.try_into().ok().and_then(Pid::from_raw))
                    .is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)),
            }
    }
}

pub fn boot_id() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

/// Whether the process is a zombie, and when it started: fields 3 and 22 in proc_pid_stat(5).
fn stat(pid: u32) -> Option<(bool, u64)> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = text.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()? == "Z", fields.nth(18)?.parse().ok()?))
}

/// Whether this process holds the lease.
#[derive(Clone, Debug)]
pub enum LeaseStatus {
    None,
    /// `number` is the fencing token. `renewed` is from before the last write of the lease began.
    Held {
        number: u64,
        renewed: LocalTime,
    },
    Lost(String),
}

impl LeaseStatus {
    /// The number of the lease, while it is held.
    pub fn number(&self) -> Option<u64> {
        match self {
            Self::Held { number, .. } => Some(*number),
            Self::None | Self::Lost(_) => None,
        }
    }
}

/// What a write does to the lease.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseChange {
    Keep,
    Take,
    Release,
}

/// A time on this machine. The monotonic clock stops during a suspend, so the wall clock counts too.
#[derive(Clone, Copy, Debug)]
pub struct LocalTime(Instant, SystemTime);

impl LocalTime {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    pub fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}
