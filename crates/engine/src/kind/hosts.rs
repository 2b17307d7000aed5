//! The hosts stage: it probes each machine once, and is the only code that applies a `DesiredHost`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;

use super::Env;
use crate::disruption::Problem;
use crate::model::{DesiredHost, Facts, FactsRequest, Fleet, Host, Machine, PoolDemand};
use crate::names::{Name, TreePath};
use crate::plan::{Goal, Plan};
use crate::shell::Shell;

pub type Probed = anyhow::Result<Arc<dyn ObservedHost>>;

#[async_trait]
pub trait Hosts: Send + Sync {
    /// Does no I/O. The same machine with the same access gets the same connection.
    fn shell(&self, env: &Env, machine: &Machine) -> Arc<dyn Shell>;

    /// Closes the connections of all other machines.
    fn retain(&self, machines: &BTreeSet<Name>);

    /// Reads the marks, the machine's desired resources, the requested facts and the pool's check. Changes nothing.
    async fn probe(&self, env: &Env, machine: &Machine, request: &FactsRequest, check: Option<&str>) -> Probed;
}

pub trait ObservedHost: Send + Sync {
    fn facts(&self) -> Arc<Facts>;

    fn plan(&self, input: &HostInput<'_>) -> HostPlan;

    /// The last good values on this host, in the stage's own format, for a new host of its pool to copy.
    fn last_good(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    /// Changes who owns a marked host, and nothing else on it.
    fn hand_over(&self, _input: &HostInput<'_>, _handover: Handover) -> Plan {
        Plan::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    /// From another orb to this one.
    Adopt,
    /// From this orb to nobody.
    Detach,
}

pub struct HostInput<'a> {
    pub env: &'a Env,
    /// The machine's provider, under which steps are shown.
    pub path: &'a TreePath,
    pub host: &'a Host,
    pub fleet: &'a Fleet,
    /// `Absent` only once no cluster needs the machine: take our files and marks off it.
    pub goal: Goal,
    /// What clusters demand of the machine's pool.
    pub demand: &'a PoolDemand,
    /// By the tree entry that asks for it; the tree's own `host` is the provider's. An entry that asks for nothing has
    /// an empty value. A missing entry is unknown, paused or orphaned, and what it once asked for stays.
    pub desired: BTreeMap<&'a TreePath, &'a DesiredHost>,
    /// The provider's hosts that have answered, including this one.
    pub probed: &'a [(&'a Host, &'a dyn ObservedHost)],
}

pub struct HostPlan {
    pub plan: Plan,
    /// Examples are a failing check of the pool, or a service that should run and does not. A healthy host has none.
    pub problems: Vec<Problem>,
}
