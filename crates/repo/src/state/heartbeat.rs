//! A daemon's sign of life. A status is only rewritten when it changes, so without this nobody could tell an orb that
//! is still converged from one that is no longer looked after.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use orbiter_engine::names::OrbId;
use serde::{Deserialize, Serialize};

use crate::git::host_name;

const PERIOD: Duration = Duration::from_mins(5);
/// Where the server forbids force-pushes, each heartbeat stays in the log.
const APPEND_ONLY_PERIOD: Duration = Duration::from_hours(1);
/// Allows for a slow round, a restart and clocks that differ.
const SLACK: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    /// For people.
    pub host: String,
    pub at: Timestamp,
    silent_after: Timestamp,
    /// The boot and the network namespace in which the daemon ran.
    place: Option<String>,
}

pub fn period(is_append_only: bool) -> Duration {
    if is_append_only { APPEND_ONLY_PERIOD } else { PERIOD }
}

impl Heartbeat {
    /// The next one is due after `period`, and comes with the first round after that, up to `interval` later.
    pub fn new(period: Duration, interval: Duration) -> Self {
        let at = Timestamp::now();
        let silent_after = at.checked_add(period + interval + SLACK).unwrap_or(Timestamp::MAX);
        Self { host: host_name(), at, silent_after, place: place() }
    }

    /// A time in the future counts too, so that a wrong clock cannot put the next heartbeat off.
    pub fn is_older_than(&self, period: Duration) -> bool {
        Timestamp::now().duration_since(self.at).unsigned_abs() >= period
    }

    /// On the daemon's own machine this is known at once, and elsewhere once the next heartbeat is overdue.
    pub fn is_silent(&self, orb: &OrbId) -> bool {
        let is_here = self.place.is_some() && self.place == place();
        let knock = || UnixDatagram::unbound()?.connect_addr(&address(orb)?);
        Timestamp::now() > self.silent_after
            || (is_here && knock().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused))
    }
}

/// Shows this machine that a daemon of the orb runs, for as long as the socket is open. Nothing is ever read from it.
pub fn announce(orb: &OrbId) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&address(orb)?)
}

fn address(orb: &OrbId) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("orbiter-daemon-{orb}"))
}

fn place() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/net").ok()?.display()))
}
