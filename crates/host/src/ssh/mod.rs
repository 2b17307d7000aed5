//! The SSH transport. From the bottom up: `wire`, `driver`, `login`, `hop`, `terminal`, `remote`.
//!
//! A hop asks `config` where to connect and as whom, and `trust` which host key to accept.

mod config;
mod driver;
mod hop;
mod login;
mod remote;
mod terminal;
mod trust;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use hop::Network;
pub use login::Login;
pub use remote::Remote;
pub use terminal::compact;

/// What our mutexes guard is whole after every single change, so a panic elsewhere does not spoil it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
