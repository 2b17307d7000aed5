//! Fixtures for the workspace's tests and benchmarks. Most start a real program, which `scripts/test` installs.
//!
//! Read [`project`] first: it runs the binary in a user's checkout. [`Machines`] are real hosts, [`control_plane`] is an
//! API server without nodes, and [`cluster`] is a whole cluster. Most other modules start one server each.

pub mod artifacts;
pub mod authority;
mod cache;
pub mod cluster;
pub mod control_plane;
pub mod git;
pub mod hostile;
mod machines;
pub mod poller;
pub mod ports;
pub mod project;
pub mod proxy;
pub mod relay;
pub mod s3;
pub mod states;
pub mod steps;

pub use machines::Machines;
