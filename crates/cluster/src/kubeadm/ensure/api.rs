//! The cluster's own writes to its API.

use std::collections::BTreeMap;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{self as core, ConfigMap, Node, Pod, Taint};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Client, ResourceExt};
use orbiter_artifacts::Version;
use orbiter_engine::plan::StepResult;
use orbiter_engine::secret::Secret;
use orbiter_kube::explain;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::kubeadm::observe::api::{self, NOTES, PUBLISHED, SYSTEM};
use crate::kubeadm::plan::NodeMetadata;

/// A bootstrap token for one join.
pub struct BootstrapToken {
    id: String,
    whole: Secret,
}

impl BootstrapToken {
    pub fn new() -> Self {
        let id = hex::encode(rand::random::<[u8; 3]>());
        let character = |_| char::from_digit(rand::random_range(0..36), 36).unwrap_or('0');
        Self { whole: Secret::new(format!("{id}.{}", (0..16).map(character).collect::<String>())), id }
    }

    pub fn text(&self) -> &str {
        self.whole.expose_text().unwrap_or_default()
    }

    /// Makes the token valid while `work` runs. If Orbiter dies meanwhile, it expires by itself.
    pub async fn valid_during(&self, client: Client, work: impl Future<Output = StepResult>) -> StepResult {
        let (secrets, name) = (Api::<core::Secret>::namespaced(client, SYSTEM), format!("bootstrap-token-{}", self.id));
        let secret = serde_json::from_value(json!({
            "metadata": {"name": name},
            "type": "bootstrap.kubernetes.io/token",
            "stringData": {
                "token-id": self.id,
                "token-secret": self.text().split_once('.').map(|(_, secret)| secret),
                "expiration": format!("{:.0}", Timestamp::now() + Duration::from_mins(15)),
                "usage-bootstrap-authentication": "true",
                "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
            },
        }))?;
        secrets.create(&PostParams::default(), &secret).await.map_err(explain)?;
        let outcome = work.await;
        if let Err(error) = secrets.delete_opt(&name, &DeleteParams::default()).await {
            tracing::debug!("the join token stays until it expires: {}", explain(error));
        }
        outcome
    }
}

pub async fn record_published(client: Client, version: Version, settings: String) -> anyhow::Result<()> {
    let data = json!({"version": version.to_string(), "settings": settings});
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": PUBLISHED}, "data": data});
    let maps = Api::<ConfigMap>::namespaced(client, SYSTEM);
    maps.patch(PUBLISHED, &PatchParams::apply("orbiter").force(), &Patch::Apply(map)).await.map(drop).map_err(explain)
}

/// kube-proxy reads its settings only at its start. In a trial, each new pod must stay up a while before the next.
pub async fn restart_kube_proxy(client: Client, settings: &str, attempt: Option<&str>) -> anyhow::Result<()> {
    let annotations = json!({"orbiter/settings": hex::encode(Sha256::digest(settings)), api::ATTEMPT: attempt});
    let (seconds, template) =
        (if attempt.is_some() { 10 } else { 0 }, json!({"metadata": {"annotations": annotations}}));
    let patch = Patch::Merge(json!({"spec": {"minReadySeconds": seconds, "template": template}}));
    match Api::<DaemonSet>::namespaced(client, SYSTEM).patch("kube-proxy", &PatchParams::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop).map_err(explain),
    }
}

pub async fn edit_corefile(client: Client, edit: impl Fn(&str) -> String) -> anyhow::Result<()> {
    let maps = Api::<ConfigMap>::namespaced(client.clone(), SYSTEM);
    let mut map = maps.get("coredns").await.map_err(explain)?;
    if let Some(corefile) = map.data.as_mut().and_then(|data| data.get_mut("Corefile")) {
        *corefile = edit(corefile);
    }
    maps.replace("coredns", &PostParams::default(), &map).await.map_err(explain)?;
    // A pod gets the new file only after a minute, so failing pods are deleted. A ready pod reloads it by itself.
    let pods = Api::<Pod>::namespaced(client, SYSTEM);
    let listed = pods.list(&ListParams::default().labels("k8s-app=kube-dns")).await.map_err(explain)?;
    for pod in listed.iter().filter_map(api::system_pod).filter(|pod| pod.node.is_some() && pod.trouble.is_some()) {
        pods.delete_opt(&pod.name, &DeleteParams::default().grace_period(1)).await.map_err(explain)?;
    }
    Ok(())
}

/// Applies the merge patch that `change` makes from the Node. Tries again if another writer came between.
pub async fn edit_node(client: Client, name: &str, change: impl Fn(&Node) -> Value) -> anyhow::Result<()> {
    let nodes = Api::<Node>::all(client);
    let edit = || async {
        let Some(node) = nodes.get_opt(name).await? else { return Ok(()) };
        let mut patch = change(&node);
        patch["metadata"]["resourceVersion"] = node.resource_version().into();
        nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    };
    let backoff = ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(8);
    let is_conflict = |error: &kube::Error| matches!(error, kube::Error::Api(status) if status.is_conflict());
    edit.retry(backoff).sleep(tokio::time::sleep).when(is_conflict).await.map_err(explain)
}

pub async fn label(client: Client, name: &str, wanted: &NodeMetadata) -> anyhow::Result<()> {
    edit_node(client, name, |node| label_patch(node, wanted)).await
}

fn label_patch(node: &Node, wanted: &NodeMetadata) -> Value {
    let before = api::node(node).notes;
    let mut labels: BTreeMap<_, _> = before.labels.iter().map(|key| (key, None)).collect();
    labels.extend(wanted.labels.iter().map(|(key, value)| (key, Some(value))));
    let mut taints = node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
    taints.retain(|taint| {
        let key = (taint.key.clone(), taint.effect.clone());
        !before.taints.contains(&key) && !wanted.taints.contains_key(&key)
    });
    taints.extend(wanted.taints.clone().into_iter().map(|((key, effect), value)| Taint {
        key,
        effect,
        value: Some(value).filter(|value| !value.is_empty()),
        time_added: None,
    }));
    let annotations = json!({NOTES: json!(wanted.notes).to_string()});
    let mut spec = json!({"taints": taints});
    if let Some(id) = wanted.provider_id.as_deref().filter(|_| !api::node(node).has_provider_id) {
        spec["providerID"] = id.into();
    }
    json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec})
}

pub async fn delete_node(client: Client, name: &str) -> anyhow::Result<()> {
    Api::<Node>::all(client).delete_opt(name, &DeleteParams::default()).await.map(drop).map_err(explain)
}
