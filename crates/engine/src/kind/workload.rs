//! The workloads stage, which applies and prunes all workloads of a cluster together. It holds their specs itself, so
//! the engine knows only their paths and flags.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::{Entry, Env};
use crate::evidence::Finding;
use crate::model::ApiAccess;
use crate::names::TreePath;
use crate::plan::Plan;

/// All workloads of one cluster. The engine has only a short description of each.
#[derive(Clone)]
pub struct WorkloadSet<W = String> {
    pub cluster: TreePath,
    /// The flags include those of the cluster, of `orbiter pause` and of the `destroy` command.
    pub entries: Vec<Entry<W>>,
    pub rules: WorkloadRules,
}

/// What a cluster's spec means for its workloads.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkloadRules {
    /// Nothing would enforce a NetworkPolicy, and the spec does not accept that.
    pub refuses_network_policies: bool,
    /// Pod Security is Orbiter's to set up, so the namespaces of the pod network's pods are labelled as privileged.
    pub exempts_pod_network: bool,
}

#[async_trait]
pub trait Workloads: Send + Sync {
    /// This is also called for a cluster without workloads, because former workloads may need pruning.
    async fn query(&self, env: &Env, api: &ApiAccess, set: &WorkloadSet) -> anyhow::Result<Arc<dyn ObservedWorkloads>>;
}

pub trait ObservedWorkloads: Send + Sync {
    /// A step goes under its workload's path, or under the cluster's if the workload has left the tree.
    fn plan(&self, env: &Env, set: &WorkloadSet) -> Plan;

    /// Finds out why a workload is not ready. The future only reads, and does not keep the observation alive.
    fn diagnose(&self, _workload: &TreePath) -> BoxFuture<'static, anyhow::Result<Vec<Finding>>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// Whether a workload is refused because its objects bear another orb's id.
    fn meets_another_orb(&self) -> bool {
        false
    }
}
