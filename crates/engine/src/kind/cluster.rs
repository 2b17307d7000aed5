//! A cluster turns machines into an API.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{Backups, ClusterVersions, Env, Reviewable, WorkloadRules};
use crate::disruption::ClusterStatus;
use crate::model::{ApiAccess, FactsRequest, Fleet, Needs, OpenPort};
use crate::names::{Name, PoolRef};
use crate::plan::{Goal, Plan};
use crate::secret::Secret;

#[async_trait]
pub trait Cluster: Reviewable + Send + Sync {
    /// The pools that the spec lists.
    fn pools(&self) -> BTreeSet<PoolRef> {
        BTreeSet::new()
    }

    /// The ranges and names inside the cluster, which no proxy reaches.
    fn addresses(&self) -> Vec<String> {
        Vec::new()
    }

    /// The ports that the cluster opens to everyone unless a firewall's rule limits them.
    fn public_ports(&self) -> Vec<OpenPort> {
        Vec::new()
    }

    fn workload_rules(&self) -> WorkloadRules {
        WorkloadRules::default()
    }

    /// What to read on the machines of every pool that the cluster lists or is remembered to use.
    fn facts_request(&self) -> FactsRequest {
        FactsRequest::default()
    }

    /// The secrets to generate. The engine stores those that `StoredState::secrets` lacks, and replaces none.
    fn configure(&self) -> Vec<SecretRequest> {
        Vec::new()
    }

    /// Changes nothing. An API that does not answer is a result and not an error, because the hosts may still need
    /// steps.
    async fn query(&self, env: &Env, fleet: &Fleet) -> anyhow::Result<Arc<dyn ObservedCluster>>;

    /// Credentials for a person, valid for about `lifetime` where the cluster can issue them.
    fn kubeconfig(&self, env: &Env, fleet: &Fleet, lifetime: Duration) -> anyhow::Result<Secret>;

    /// Like [`Self::kubeconfig`], for a person or a group to whom the spec gives a role.
    async fn user_kubeconfig(&self, _: &Env, _: &Fleet, _user: &str, _lifetime: Duration) -> anyhow::Result<Secret> {
        anyhow::bail!("this kind of cluster has no `access`; leave `--user` out")
    }

    /// Returns once something has happened in the cluster that should not wait for the daemon's next round.
    async fn changed(&self) {
        std::future::pending().await
    }

    /// `None` for a cluster whose data is not Orbiter's to keep.
    fn backups(&self) -> Option<&dyn Backups> {
        None
    }

    /// A cluster whose plan only drains the machine's Node and then pauses the machine, for `orbiter node drain`.
    fn draining(&self, _machine: &Name) -> Option<Arc<dyn Cluster>> {
        None
    }

    /// What runs and what can be had. `None` for a cluster whose version is not Orbiter's to decide.
    async fn versions(&self, _env: &Env, _fleet: &Fleet) -> anyhow::Result<Option<ClusterVersions>> {
        Ok(None)
    }

    /// Downloads the cluster's binaries and images into the cache, for a bundle. `None` if it needs none.
    async fn download(&self, _request: &DownloadRequest<'_>) -> anyhow::Result<Option<Downloads>> {
        Ok(None)
    }
}

pub struct DownloadRequest<'a> {
    pub cache_dir: &'a Path,
    pub architectures: Vec<String>,
    /// The versions that an upgrade from this one goes through are downloaded too.
    pub upgrade_from: Option<String>,
}

pub struct Downloads {
    /// The name of each download, and its file in the cache.
    pub files: Vec<(String, PathBuf)>,
    pub has_image: Box<dyn Fn(&str) -> bool + Send>,
}

pub struct SecretRequest {
    pub name: String,
    pub generate: Box<dyn FnOnce() -> anyhow::Result<Secret> + Send>,
}

pub trait ObservedCluster: Send + Sync {
    /// `Some` as soon as the API answers.
    fn api(&self) -> Option<ApiAccess>;

    fn plan(&self, input: &ClusterInput<'_>) -> ClusterPlan;
}

pub struct ClusterInput<'a> {
    pub env: &'a Env,
    pub goal: Goal,
    /// This fleet may be newer than the one that the query was given.
    pub fleet: &'a Fleet,
}

#[derive(Default)]
pub struct ClusterPlan {
    pub plan: Plan,
    /// `None` if the cluster cannot say, as while it is being detached. Its pools and its hosts then stay as they are.
    pub needs: Option<Needs>,
    pub status: ClusterStatus,
    /// What identifies a cluster that Orbiter did not create. It is kept in `KnownResources::identities`.
    pub identity: Option<String>,
}
