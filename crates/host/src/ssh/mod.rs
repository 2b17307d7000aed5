//! The SSH transport. From the bottom up: `socket`, `driver`, `login`, `hop`, `terminal`, `remote`.
//!
//! A hop asks `config` where to connect and as whom, and `host_key` and `trust` which key to accept.
//! `identity` reads the keys that `login` offers.
//! `jumps` finds the logins with which a machine serves others as a jump host.
//! `openssh` takes the place of `socket` and `driver` for a command with a large input.
//! `pty` is the counterpart of `terminal` for a person's interactive shell.
//! `fencing` gives each command the number of the lease that it runs under.

mod config;
mod driver;
mod fencing;
mod hop;
mod host_key;
mod identity;
mod jumps;
mod login;
mod openssh;
mod pty;
mod remote;
mod socket;
mod terminal;
mod trust;

pub use fencing::LeaseSource;
pub use hop::SshContext;
pub use jumps::JumpLogins;
pub use login::SshLogin;
pub use remote::RemoteShell;
