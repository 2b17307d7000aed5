//! The traits that kinds and stages implement.
//!
//! Each follows one pattern: `query` does the I/O and returns an `Observed…` value, whose `plan` is pure.

mod backups;
mod cluster;
mod hosts;
mod orb;
mod provider;
mod review;
mod versions;
mod workload;

use std::path::PathBuf;
use std::sync::Arc;

pub use backups::*;
pub use cluster::*;
pub use hosts::*;
pub use orb::*;
pub use provider::*;
pub use review::*;
pub use versions::*;
pub use workload::*;

use crate::mistake::Place;
use crate::model::Flags;
use crate::names::{Owner, TreePath};
use crate::state::StoredState;

/// What every query and plan is given.
#[derive(Clone)]
pub struct Env {
    pub owner: Owner,
    pub stored: Arc<StoredState>,
    /// The cache may be lost at any time, and never holds a secret. Only steps write to it.
    pub cache_dir: PathBuf,
    pub now: jiff::Timestamp,
}

/// One entry of the tree: a provider, a cluster, a workload, or a child of one.
#[derive(Clone)]
pub struct Entry<T> {
    pub path: TreePath,
    pub kind: String,
    pub place: Place,
    /// The entry's own flags, merged with those that it inherits.
    pub flags: Flags,
    /// What the entry's kind has made of its spec.
    pub adapted: T,
}

impl<T> Entry<T> {
    /// The same tree entry with another value.
    pub fn with<U>(&self, adapted: U) -> Entry<U> {
        Entry {
            path: self.path.clone(),
            kind: self.kind.clone(),
            place: self.place.clone(),
            flags: self.flags,
            adapted,
        }
    }
}
