//! Providers: where machines come from. `spec`, `pools`, `traffic` and `cloud` are what they share; each kind has a folder.

mod balancer;
mod cloud;
pub mod cloudscale;
pub mod ec2;
mod firewall;
pub mod gce;
mod keys;
pub mod local;
mod pools;
mod spec;
pub mod static_provider;
mod traffic;

pub use balancer::BalancerSpec;
pub use cloud::{CloudBalancerSpec, CloudSpec};

#[cfg(test)]
mod tests;
