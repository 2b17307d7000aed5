//! What other clusters run controller pods for, and Orbiter does from the bastion: people's `access`, local `storage`,
//! and the addresses of `services`.
//!
//! Each reads its own objects beside the cluster's query, and plans steps on targets of its own, so that none waits for
//! the work on a machine. Claims, volumes and Services are watched, which starts a round when one needs serving.

pub mod access;
mod services;
mod storage;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use orbiter_engine::kind::ClusterPlan;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Plan, Target, WaitKind, WaitReason};
use orbiter_kube::{ApiConnection, ObjectAddress, ServedResource};
use tokio::sync::Notify;

use self::access::ObservedAccess;
use self::services::{ObservedServices, ServicesWatch};
use self::storage::{ObservedStorage, StorageWatches};
use super::observe::RoundContext;
use super::state::ClusterState;

/// The field manager of every write, but for that of a Service's address.
const MANAGER: &str = "orbiter-cluster";

/// What is kept from one query to the next.
pub struct ControllerCaches {
    changed: Arc<Notify>,
    storage: StorageWatches,
    services: ServicesWatch,
    issuer: access::oidc::IssuerCheck,
}

impl Default for ControllerCaches {
    fn default() -> Self {
        let changed = Arc::default();
        let (storage, services) = (StorageWatches::new(&changed), ServicesWatch::new(&changed));
        Self { changed, storage, services, issuer: Default::default() }
    }
}

/// `None` for what was not read, because the API does not answer or the cluster has never used it.
#[derive(Clone, Default)]
pub struct ControllerObjects {
    connection: Option<ApiConnection>,
    access: Option<Result<ObservedAccess, String>>,
    storage: Option<Result<ObservedStorage, String>>,
    services: Option<Result<ObservedServices, String>>,
    /// Why the control plane cannot use the OIDC issuer.
    issuer_fault: Option<String>,
}

impl ControllerCaches {
    /// Returns once a watched object has changed in a way that may need a step.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub async fn read(&self, round: &RoundContext<'_>, connection: &ApiConnection) -> ControllerObjects {
        let (config, stored, path) = (&round.config.controllers, &round.env.stored, &round.config.path);
        let (access, storage, services, issuer_fault) = tokio::join!(
            read_if(config.access.was_ever_used(stored, path), ObservedAccess::read(connection, &config.access)),
            read_if(true, self.storage.read(connection, config.storage.wants_class(round))),
            read_if(config.services.was_ever_used(stored, path), self.services.read(connection)),
            self.issuer.fault(round),
        );
        ControllerObjects { connection: Some(connection.clone()), access, storage, services, issuer_fault }
    }
}

async fn read_if<T>(is_needed: bool, read: impl Future<Output = anyhow::Result<T>>) -> Option<Result<T, String>> {
    if is_needed { Some(read.await.map_err(|error| format!("{error:#}"))) } else { None }
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum ControllerWait<'a> {
    #[error("its objects cannot be read: {0}")]
    ObjectsUnread(&'a str),
    #[error("nobody can log in, as {0}; correct `oidc.issuer`, or let the control planes reach it")]
    IssuerUnusable(&'a str),
}

impl WaitReason for ControllerWait<'_> {
    fn wait_kind(&self) -> WaitKind {
        if matches!(self, Self::ObjectsUnread(_)) { WaitKind::Soon } else { WaitKind::Blocked }
    }
}

impl ControllerObjects {
    pub fn plan(&self, round: &RoundContext<'_>, state: &ClusterState, planned: &mut ClusterPlan) {
        let (config, path, plan) = (&round.config.controllers, &round.config.path, &mut planned.plan);
        // A deleted line is recorded even while the API is down, so that it counts if the name is back by then.
        let admitted = access::admit(&config.access, round.env, path, plan);
        let Some(connection) = &self.connection else { return };
        if let Some(observed) = read_or_wait(&self.access, path, "access", plan) {
            access::plan(&admitted, observed, connection, path, plan);
        }
        if let Some(fault) = &self.issuer_fault {
            plan.wait(path, Target::part("oidc"), &ControllerWait::IssuerUnusable(fault));
        }
        if let Some(observed) = read_or_wait(&self.storage, path, "storage", plan) {
            storage::plan(round, state, observed, connection, plan);
        }
        if let Some(observed) = read_or_wait(&self.services, path, "services", plan) {
            services::plan(round, state, observed, connection, planned);
        }
    }
}

fn read_or_wait<'a, T>(
    read: &'a Option<Result<T, String>>,
    cluster: &TreePath,
    part: &str,
    plan: &mut Plan,
) -> Option<&'a T> {
    let outcome = read.as_ref()?.as_ref();
    outcome.inspect_err(|why| plan.wait(cluster, Target::part(part), &ControllerWait::ObjectsUnread(why))).ok()
}

/// For a detached cluster. People keep their access. The StorageClass goes, as nobody would serve its claims.
pub async fn unmark(connection: &ApiConnection) -> anyhow::Result<()> {
    access::unmark(connection).await?;
    storage::delete_class(connection).await
}

fn resource(api_version: &str, plural: &str, namespaced: bool) -> ServedResource {
    ServedResource { api_version: api_version.to_owned(), plural: plural.to_owned(), namespaced }
}

fn address(resource: ServedResource, namespace: &str, name: &str) -> ObjectAddress {
    ObjectAddress { resource, namespace: namespace.to_owned(), name: name.to_owned() }
}
