//! A cluster that someone else runs. Orbiter keeps its workloads and never touches the cluster itself.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use orbiter_engine::code::Code;
use orbiter_engine::kind::{
    ChangedKey, Cluster, ClusterInput, ClusterPlan, EditEffect, Env, ObservedCluster, Reviewable,
};
use orbiter_engine::mistake::Mistake;
use orbiter_engine::model::{ApiAccess, Fleet};
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Target, WaitKind, WaitReason};
use orbiter_engine::secret::{Secret, SecretRef};
use orbiter_engine::tree::Adapt;
use orbiter_kube::{ApiConnection, Kubeconfig, ObjectAddress, ServedResource};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "ExternalClusterSpec")]
pub struct Spec {
    /// A self-contained kubeconfig with a token or a client certificate. Its current context is used.
    pub kubeconfig: SecretRef,
    /// The UID of the cluster's `kube-system` namespace. Any other cluster is refused. Default: the first one seen.
    pub uid: Option<String>,
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Cluster>> {
    let spec: Spec = adapt.spec()?;
    let kubeconfig = adapt.secret(&spec.kubeconfig)?.decoded();
    if !adapt.is_offline()
        && let Err(error) = Kubeconfig::parse(&kubeconfig)
    {
        adapt.report(Mistake::from_error(&spec.kubeconfig.secret.place, error));
    }
    let access = ApiAccess { kubeconfig, tunnels: Vec::new() };
    Some(Arc::new(ExternalCluster { path: adapt.path().clone(), access, uid: spec.uid }))
}

#[derive(Clone)]
struct ExternalCluster {
    path: TreePath,
    access: ApiAccess,
    uid: Option<String>,
}

impl Reviewable for ExternalCluster {
    fn effect_of(&self, changed: &ChangedKey<'_>) -> Option<EditEffect> {
        Some(if changed.path.first() == Some(&"kubeconfig") { EditEffect::HARMLESS } else { EditEffect::MAY_DISRUPT })
    }
}

#[async_trait]
impl Cluster for ExternalCluster {
    async fn query(&self, env: &Env, _: &Fleet) -> anyhow::Result<Arc<dyn ObservedCluster>> {
        let connection = orbiter_kube::connect(&self.access)?;
        let answer = futures::try_join!(connection.server_version(), uid_of(&connection));
        let pinned = self.uid.as_ref().or(env.stored.known_resources.identities.get(self.path.name())).cloned();
        let answer = answer.map(|(version, uid)| ExternalApiAnswer { version, uid });
        Ok(Arc::new(ObservedExternal { cluster: self.clone(), answer, pinned }))
    }

    fn kubeconfig(&self, _: &Env, _: &Fleet, _: Duration) -> anyhow::Result<Secret> {
        Ok(self.access.kubeconfig.clone())
    }
}

/// `kube-system` cannot be deleted, so its UID lasts as long as the cluster, through new addresses and certificates.
async fn uid_of(connection: &ApiConnection) -> anyhow::Result<String> {
    let resource = ServedResource { namespaced: false, ..ServedResource::core("namespaces") };
    let namespace =
        connection.get(&ObjectAddress { resource, namespace: String::new(), name: "kube-system".to_owned() }).await?;
    let uid = namespace.as_ref().and_then(|it| it["metadata"]["uid"].as_str());
    uid.map(str::to_owned).context("the cluster has no namespace kube-system yet")
}

struct ExternalApiAnswer {
    version: String,
    uid: String,
}

struct ObservedExternal {
    cluster: ExternalCluster,
    answer: anyhow::Result<ExternalApiAnswer>,
    /// The UID that the cluster must have. `None` before the first takeoff.
    pinned: Option<String>,
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum ExternalWait {
    #[error(
        "the kubeconfig leads to another cluster: its kube-system has the UID {found}, not {pinned}; \
         store the right kubeconfig, or to move the workloads there, set `uid: {found}`"
    )]
    AnotherCluster { pinned: String, found: String },
}

impl WaitReason for ExternalWait {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Blocked
    }
}

impl ObservedExternal {
    fn mismatch(&self, answer: &ExternalApiAnswer) -> Option<ExternalWait> {
        let pinned = self.pinned.clone().filter(|pinned| *pinned != answer.uid)?;
        Some(ExternalWait::AnotherCluster { pinned, found: answer.uid.clone() })
    }
}

impl ObservedCluster for ObservedExternal {
    fn api(&self) -> Option<ApiAccess> {
        self.answer.as_ref().is_ok_and(|answer| self.mismatch(answer).is_none()).then(|| self.cluster.access.clone())
    }

    fn plan(&self, _: &ClusterInput<'_>) -> ClusterPlan {
        let (mut planned, path) = (ClusterPlan::default(), &self.cluster.path);
        match &self.answer {
            Ok(answer) => {
                planned.plan.summary(path, format!("external, {}", answer.version.trim_start_matches('v')));
                match self.mismatch(answer) {
                    Some(reason) => planned.plan.wait(path, Target::whole(), &reason),
                    None => planned.identity = Some(answer.uid.clone()),
                }
            }
            Err(error) => {
                planned.plan.error(
                    path,
                    Target::whole(),
                    Code::ClusterFailed,
                    format!("{error:#}; check the cluster and its kubeconfig"),
                );
            }
        }
        planned
    }
}
