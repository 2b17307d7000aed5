//! What one look at a cluster has found.

use std::collections::BTreeMap;

use orbiter_engine::kind::Env;
use serde_json::Value;

use super::compare::WorkloadState;
use super::dependents::Dependents;
use super::inventory::Records;
use super::live::LiveObjects;
use super::old_pods::OldPods;
use super::strategies::ObservedTeardowns;
use crate::error::WorkloadResult;
use crate::helm::observe::Releases;
use crate::object::ObjectKey;
use crate::quota::QuotaState;

pub struct ObservedObjects {
    /// The environment of the query. The round that plans may have a later time.
    pub env: Env,
    pub live: LiveObjects,
    pub records: Records,
    pub releases: Releases,
    /// By name, the managed workloads.
    pub compared: BTreeMap<String, WorkloadResult<WorkloadState>>,
    pub teardowns: ObservedTeardowns,
    /// Read only if a plan could apply something.
    pub quota: WorkloadResult<QuotaState>,
    /// Read only if a plan could delete something.
    pub dependents: WorkloadResult<Dependents>,
    /// By leaving ConfigMap or Secret, the old pods that still need it.
    pub old_pods: BTreeMap<ObjectKey, OldPods>,
    /// Read only if the address of a node port is to be reported.
    pub nodes: Vec<Value>,
    /// What a dry run has refused, if one was made.
    pub refusals: BTreeMap<ObjectKey, String>,
}
