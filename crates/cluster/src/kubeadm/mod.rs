//! `KubernetesCluster`: a kubeadm cluster on the machines of providers' pools.
//!
//! `spec` is checked into a `config` once per commit. In each round, `query` and `observe` then turn the probes and
//! the API into a `state`, and `mode` chooses between `detach`, `backup`, `adopt` and the ordinary planner. `ensure`
//! turns the planner's tasks into steps, which run the `scripts` with files from `render`. `observation` joins these.
//! Two modules lie below `config`, which holds their types: `hardening` has what Orbiter sets beyond kubeadm's
//! defaults, and `backup_store` has where backups are kept and for how long.
//!
//! The planner does no I/O. Its files under `plan/` decide in this order:
//!
//! 1. `members`: which Node and which etcd member belong to each machine.
//! 2. `membership_plan`: which machines should join and which should leave.
//! 3. `init`: `kubeadm init` on the first control plane. Until that is complete, 4 to 8 and 10 are skipped.
//! 4. `rollout`: undos and repairs.
//! 5. `membership`: resets, removals and joins.
//! 6. `rollout` again: upgrades, new settings and certificates, and the settings that are published in the cluster.
//!    It asks `versions` where an upgrade goes next, and `support` what the machines can run.
//! 7. `nodes` and `routes`: the pod network, labels, cordons, readiness and add-ons.
//! 8. `drains`: the notices about coming drains. 5 to 7 ask it what a drain would lose.
//! 9. `needs` and `status`: what the providers and the engine are told.
//! 10. `credentials`: the next phase of a rotation, or of a move of the endpoint.
//!
//! `plan/hardening` and `plan/coredns` then decide from the result. Beside the planner, `controllers` serve `access`,
//! volume claims and Services of type `LoadBalancer`.
//!
//! With the goal `Absent`, `teardown` runs in place of 2 to 10. The results are the types in `task` and `reason`.

pub mod adopt;
mod backup;
mod backup_store;
mod changes;
mod checks;
mod cluster_record;
mod config;
mod controllers;
mod corefile;
mod credentials;
mod desired_host;
mod detach;
mod digest;
mod dns;
mod download;
mod ensure;
mod hardening;
mod image_tags;
mod key_file;
mod known_keys;
mod managed_file;
mod mode;
mod observation;
mod observe;
mod other_firewalls;
mod pki;
mod plan;
mod pod_network;
mod probe;
mod query;
mod ranges;
mod registries;
mod render;
mod requested_drain;
mod review;
mod runtime;
mod settings;
mod spec;
mod state;
#[cfg(test)]
mod tests;
mod version_report;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use orbiter_engine::kind::{
    Backups, Cluster, ClusterVersions, DownloadRequest, Downloads, Env, ObservedCluster, SecretRequest, WorkloadRules,
};
use orbiter_engine::model::{FactsRequest, Fleet, OpenPort};
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::secret::Secret;
use orbiter_engine::tree::Adapt;
pub use spec::Spec;

use self::backup::task::BackupTask;
use self::cluster_record::ClusterRecord;
use self::config::{API_PORT, ClusterConfig};
use self::observation::KubeadmObservation;
use self::observe::RoundContext;
use self::pki::ClusterKeys;
use self::query::ClusterCaches;

/// kubeadm binds this group to cluster-admin. Unlike `system:masters`, it can be unbound.
const ADMINS: &str = "kubeadm:cluster-admins";

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Cluster>> {
    let config = Arc::new(ClusterConfig::adapt(adapt)?);
    Some(Arc::new(KubernetesCluster { config, caches: Arc::default(), command: None }))
}

struct KubernetesCluster {
    config: Arc<ClusterConfig>,
    caches: Arc<ClusterCaches>,
    /// Set by `orbiter backup` and `orbiter restore`.
    command: Option<BackupTask>,
}

impl KubernetesCluster {
    /// Fails unless the init is complete.
    fn keys_and_record(&self, env: &Env) -> anyhow::Result<(ClusterKeys, ClusterRecord)> {
        let path = &self.config.path;
        let record = ClusterRecord::recorded(&env.stored, path)?.filter(|record| record.complete);
        let made = ClusterKeys::stored(&env.stored, path)?.zip(record);
        made.with_context(|| format!("{path} is not made yet; run `orbiter takeoff`"))
    }
}

#[async_trait]
impl Cluster for KubernetesCluster {
    fn pools(&self) -> BTreeSet<PoolRef> {
        self.config.pools.iter().map(|pool| pool.reference.clone()).collect()
    }

    fn addresses(&self) -> Vec<String> {
        self.config.addresses()
    }

    fn public_ports(&self) -> Vec<OpenPort> {
        vec![OpenPort::Ports { first: API_PORT, last: API_PORT }]
    }

    fn workload_rules(&self) -> WorkloadRules {
        let is_bridge = self.config.network == spec::Network::Bridge;
        WorkloadRules {
            refuses_network_policies: is_bridge && !self.config.ignore_network_policies,
            exempts_pod_network: true,
        }
    }

    fn facts_request(&self) -> FactsRequest {
        const PROBE: &str = concat!(
            include_str!("scripts/egress.sh"),
            include_str!("scripts/kube-proxy.sh"),
            include_str!("scripts/probe.sh")
        );
        let mut scripts = BTreeMap::from([(probe::SCRIPT_NAME.to_owned(), PROBE.to_owned())]);
        if self.config.adopt {
            scripts.extend([adopt::script()]);
        }
        FactsRequest { scripts, ..desired_host::facts_request(&self.config) }
    }

    fn configure(&self) -> Vec<SecretRequest> {
        // A restore may bring the CAs, and an adopted cluster has its own.
        if self.command.is_some() || self.config.adopt || self.config.detach { Vec::new() } else { pki::requests() }
    }

    async fn query(&self, env: &Env, fleet: &Fleet) -> anyhow::Result<Arc<dyn ObservedCluster>> {
        let command = self.command.clone();
        let config =
            image_tags::load(&self.config, env, fleet, command.as_ref().and_then(BackupTask::restored_version));
        let config = Arc::new(config.hardened(&env.stored)?);
        let keys = ClusterKeys::stored(&env.stored, &config.path)?;
        let record = ClusterRecord::recorded(&env.stored, &config.path)?;
        let round = RoundContext { config: &config, env, fleet, keys: keys.as_ref(), record: record.as_ref() };
        let backups = backup::observe::list_if_scheduled(&round, command.as_ref()).await;
        let adoption = adopt::ObservedAdoption::query(&round).await;
        let (answer, controllers) = self.caches.read_api(&round, command.as_ref()).await?;
        let mut observation = KubeadmObservation {
            config: config.clone(),
            command,
            answer,
            controllers,
            backups,
            adoption,
            missing_version: None,
        };
        self.caches.read_on_demand(&round, &mut observation).await?;
        Ok(Arc::new(observation))
    }

    async fn versions(&self, env: &Env, fleet: &Fleet) -> anyhow::Result<Option<ClusterVersions>> {
        let round = RoundContext { config: &self.config, env, fleet, keys: None, record: None };
        Ok(Some(version_report::of(&round).await))
    }

    async fn download(&self, request: &DownloadRequest<'_>) -> anyhow::Result<Option<Downloads>> {
        download::all(&self.config, request).await.map(Some)
    }

    fn draining(&self, machine: &Name) -> Option<Arc<dyn Cluster>> {
        let config =
            Arc::new(ClusterConfig { requested_drain: Some(machine.clone()), ..ClusterConfig::clone(&self.config) });
        Some(Arc::new(Self { config, caches: self.caches.clone(), command: None }))
    }

    fn backups(&self) -> Option<&dyn Backups> {
        Some(self)
    }

    async fn changed(&self) {
        self.caches.controllers.changed().await;
    }

    async fn user_kubeconfig(
        &self,
        env: &Env,
        fleet: &Fleet,
        user: &str,
        lifetime: Duration,
    ) -> anyhow::Result<Secret> {
        let (config, path) = (&*self.config, &self.config.path);
        let (keys, record) = self.keys_and_record(env)?;
        let round = RoundContext { config, env, fleet, keys: Some(&keys), record: Some(&record) };
        let entry = controllers::access::user_kubeconfig(&round, self.caches.connect(&round), user, lifetime).await?;
        keys.kubeconfig(&format!("{}-{}-{user}", env.owner.name, path.name()), &record.server(), &entry)
    }

    fn kubeconfig(&self, env: &Env, _: &Fleet, lifetime: Duration) -> anyhow::Result<Secret> {
        let path = &self.config.path;
        let (keys, record) = self.keys_and_record(env)?;
        let client = keys.issue("orbiter-admin", ADMINS, lifetime)?;
        keys.kubeconfig(&format!("{}-{}", env.owner.name, path.name()), &record.server(), &client.kubeconfig_user())
    }
}
