//! Backups of etcd and the keys, and the restore of a cluster from one.
//!
//! The store's listing says whether a backup is due. A restore gets an id, which goes into the cluster's record and
//! onto every member that joins after it. A control plane from before the restore is thus known whenever it returns.

mod archive;
mod commands;
mod ensure;
pub mod observe;
mod plan;
mod reason;
pub mod review;
mod schedule;
pub mod steps;
pub mod task;
#[cfg(test)]
mod tests;
