//! A daemon's heartbeat. The status is only written when it changes, so only the heartbeat tells an orb that is still
//! converged from one whose daemon has stopped.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use orbiter_engine::names::OrbId;
use orbiter_engine::process::host_name;
use serde::{Deserialize, Serialize};

use super::lease::boot_id;

const PERIOD: Duration = Duration::from_mins(5);
/// Where the server forbids force-pushes, each heartbeat stays in the log.
const APPEND_ONLY_PERIOD: Duration = Duration::from_hours(1);
/// Allows for a slow round, a restart and clocks that differ.
const SLACK: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    /// The daemon's host name, for messages.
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
    /// The next heartbeat is due after `period`, and is written by the first round after that, up to `interval` later.
    pub fn new(period: Duration, interval: Duration) -> Self {
        let at = Timestamp::now();
        let silent_after = at.checked_add(period + interval + SLACK).unwrap_or(Timestamp::MAX);
        Self { host: host_name(), at, silent_after, place: place() }
    }

    /// A time in the future counts too, so that a wrong clock cannot put the next heartbeat off.
    pub fn is_older_than(&self, period: Duration) -> bool {
        Timestamp::now().duration_since(self.at).unsigned_abs() >= period
    }

    /// Whether the daemon has stopped. Its own machine knows that at once, others once the next heartbeat is overdue.
    pub fn is_silent(&self, orb: &OrbId) -> bool {
        let is_here = self.place.is_some() && self.place == place();
        let connect = || UnixDatagram::unbound()?.connect_addr(&address(orb)?);
        Timestamp::now() > self.silent_after
            || (is_here && connect().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused))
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
    Some(format!("{} {}", boot_id()?, fs::read_link("/proc/self/ns/net").ok()?.display()))
}
