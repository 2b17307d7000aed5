//! What every kind adapts its spec into.

use std::fmt;
use std::sync::Arc;

use orbiter_engine::kind::{self, Entry};

use crate::blueprint::Blueprint;
use crate::strategy::Strategy;

pub type WorkloadEntry = Entry<Arc<Workload>>;
pub type AdaptedWorkloads = kind::WorkloadSet<Arc<Workload>>;

pub struct Workload {
    /// The spec in a few words, shown while there is no API to compare it with.
    pub summary: String,
    pub blueprint: Blueprint,
    /// It is set if the objects depend on what is live. The blueprint then holds those that are known offline.
    pub(crate) strategy: Option<Arc<dyn Strategy>>,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

pub fn workload(summary: String, blueprint: Blueprint) -> Arc<Workload> {
    Arc::new(Workload { summary, blueprint, strategy: None })
}

pub fn with_strategy(summary: String, blueprint: Blueprint, strategy: Arc<dyn Strategy>) -> Arc<Workload> {
    Arc::new(Workload { summary, blueprint, strategy: Some(strategy) })
}
