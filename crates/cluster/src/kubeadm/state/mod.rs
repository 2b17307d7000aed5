//! All that the planner knows, as plain data. `observe` makes it from probes and the API; a simulator can too.

mod api;
mod machine;
mod unfit;

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use orbiter_engine::disruption::{ClusterStatus, MemberState};
use orbiter_engine::model::MachineHealth;
use orbiter_engine::names::{MachineId, PoolRef};

pub use self::api::*;
pub use self::machine::*;
pub use self::unfit::Unfit;
use super::changes::SettingsChanges;
use super::cluster_record::{ClusterRecord, CredentialsRecord, ImmutableSettings};

#[derive(Clone, Debug)]
pub struct ClusterState {
    pub now: Timestamp,
    pub has_keys: bool,
    pub record: Option<ClusterRecord>,
    /// The values that the spec asks for. `None` while the provider has not made the endpoint.
    pub fixed: Option<ImmutableSettings>,
    /// Every pool that the cluster lists or has used, and whether its provider could be listed.
    pub pools: BTreeMap<PoolRef, bool>,
    /// The machines of those pools, in their providers' order.
    pub machines: Vec<ObservedMachine>,
    /// The addresses of machines that still exist, although their provider no longer has their pool.
    pub orphans: Vec<IpAddr>,
    /// The error says why the API does not answer.
    pub api: Result<ObservedApi, String>,
    pub changes: SettingsChanges,
    /// Why the spec's version, or one on the way to it, is not available.
    pub missing_version: Option<String>,
}

impl ClusterState {
    pub fn is_initialized(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.complete)
    }

    pub fn are_all_listed(&self) -> bool {
        self.pools.values().all(|is_listed| *is_listed)
    }

    /// The machines that have answered.
    pub fn hosts(&self) -> impl Iterator<Item = &ProbedHost> {
        self.machines.iter().filter_map(ObservedMachine::host)
    }

    /// The recorded immutable settings, or before an init those of the spec.
    pub fn fixed_in_force(&self) -> Option<&ImmutableSettings> {
        self.record.as_ref().map(|record| &record.fixed).or(self.fixed.as_ref())
    }

    /// The record of an init that is not complete yet.
    pub fn new_record(&self, init_machine: MachineId, init_address: IpAddr, fixed: ImmutableSettings) -> ClusterRecord {
        ClusterRecord {
            init_machine,
            init_address,
            complete: false,
            user_namespace: self.hosts().any(|host| host.user_namespace),
            fixed,
            restore: None,
            without_pod_cidr: false,
            detaching: false,
            credentials: CredentialsRecord::default(),
            hardened: None,
        }
    }

    /// The status for a mode that does not find out who is a member: every machine may be one, in any state.
    pub fn unknown_status(&self) -> ClusterStatus {
        let unknown = || MemberState::with_health(MachineHealth::Unknown);
        let nodes = self.machines.iter().map(|machine| (machine.name.clone(), unknown())).collect();
        ClusterStatus { nodes, ..ClusterStatus::default() }
    }
}
