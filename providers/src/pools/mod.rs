//! Pools whose machines the provider creates: one pure planner, and a small driver for each provider.
//!
//! A machine is deleted only if no cluster holds it, and its name is never given to another.

mod ensure;
mod plan;
mod requests;
mod review;
mod spec;

use std::collections::BTreeMap;

use async_trait::async_trait;
use jiff::Timestamp;
use orbiter_engine::model::Power;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::StepContext;
use orbiter_engine::state::StoredState;
use serde::{Deserialize, Serialize};

pub use ensure::add_steps;
pub use plan::{PoolChange, PoolsDecision, decide, serves};
pub use requests::PerMachine;
pub use review::CountedPools;
pub use spec::{Pool, PoolSpec, offer, read};

/// Each call is safe to repeat and to interrupt.
#[async_trait]
pub trait PoolDriver: Send + Sync {
    /// Creates and boots the machine. If a machine of that name exists, that one is used.
    async fn create(&self, name: &Name, pool: &Name, context: &StepContext) -> anyhow::Result<()>;

    async fn start(&self, name: &Name, context: &StepContext) -> anyhow::Result<()>;

    async fn delete(&self, name: &Name, context: &StepContext) -> anyhow::Result<()>;
}

/// A machine that a driver found.
#[derive(Clone, Debug)]
pub struct Instance<D> {
    pub name: Name,
    pub pool: Name,
    pub power: Power,
    /// The machine is to be replaced, as its template has changed or a `replaceAfter` has come.
    pub outdated: bool,
    /// The provider's own data about the machine.
    pub detail: D,
}

impl<D> Instance<D> {
    /// The number at the end of the name. Younger machines have higher ones.
    pub fn serial(&self) -> u32 {
        serial_of(&self.name).unwrap_or(0)
    }
}

/// The provider's record in the state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolsRecord {
    /// By pool, the highest serial of a machine that was deleted.
    retired: BTreeMap<Name, u32>,
    /// When each machine's creation was requested, by the bastion's clock.
    made: BTreeMap<Name, Timestamp>,
}

impl PoolsRecord {
    /// Takes a damaged record for an empty one. Only planners and steps call this, after the query has checked it.
    pub fn of(state: &StoredState, path: &TreePath) -> Self {
        state.records.get(path).and_then(|record| Self::deserialize(record).ok()).unwrap_or_default()
    }
}

fn machine_name(provider: &Name, pool: &Name, serial: u32) -> Option<Name> {
    format!("{provider}-{pool}-{serial}").parse().ok()
}

fn serial_of(machine: &Name) -> Option<u32> {
    machine.as_str().rsplit('-').next()?.parse().ok()
}
