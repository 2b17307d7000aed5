//! Reads what the planner needs from the API: a fixed number of requests, however many nodes there are.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{Api, ListParams};
use kube::core::Selector;
use kube::{Client, ResourceExt};
use orbiter_artifacts::Version;
use orbiter_engine::model::ApiAccess;
use serde::de::DeserializeOwned;

use super::removed;
use crate::kubeadm::state::{self, ObservedNode, STATIC_PODS, SystemPod};

pub const SYSTEM: &str = "kube-system";
/// The ConfigMap that says what was last published.
pub const PUBLISHED: &str = "orbiter-cluster";
/// The entry of that ConfigMap which names the key that all Secrets are encrypted with.
pub const ENCRYPTED_WITH: &str = "secretsEncryptedWith";
pub const MACHINE_LABEL: &str = "orbiter/machine";
/// The label of the StorageClass and the volumes that Orbiter made.
pub const STORAGE_LABEL: &str = "orbiter/storage";
pub const NOTES: &str = "orbiter/notes";
pub const ABSENCE: &str = "orbiter/absence";
/// The annotation on a Node whose pods a rotation has replaced. Its value is that `rotateAfter`.
pub const PODS_RESTARTED: &str = "orbiter/pods-restarted";

/// The annotation with an attempt's id, on the pods that the attempt at kube-proxy's settings has made.
pub const ATTEMPT: &str = "orbiter/attempt";

/// What the API said. `published` and `corefile` are compared with the spec when a plan is made.
#[derive(Clone)]
pub struct ApiReading {
    pub api: state::ObservedApi,
    pub published: Option<(Version, String)>,
    pub corefile: Option<String>,
}

pub type ApiAnswer = (ApiAccess, ApiReading);

pub async fn read(client: Client, target: Version) -> kube::Result<ApiReading> {
    let all = ListParams::default();
    let nodes: Api<core::Node> = Api::all(client.clone());
    let pods: Api<core::Pod> = Api::namespaced(client.clone(), SYSTEM);
    let maps: Api<core::ConfigMap> = Api::namespaced(client.clone(), SYSTEM);
    // The published settings are read first, then the add-ons, then their pods, so that no rollout is missed.
    let published = maps.get_opt(PUBLISHED).await?;
    let Addons { mut rolling, wants_dns, is_dns_spread_by_scheduler } = addons(&client).await?;
    let (nodes, pods, coredns, stuck_budgets) =
        tokio::try_join!(nodes.list(&all), pods.list(&all), maps.get_opt("coredns"), stuck_budgets(&client))?;
    let entry = |map: &Option<core::ConfigMap>, key: &str| map.as_ref()?.data.as_ref()?.get(key).cloned();
    let version = entry(&published, "version").and_then(|version| Version::observed(&version));
    let pods: Vec<_> = pods.iter().filter_map(system_pod).collect();
    // A Deployment's status still counts pods that are gone for as long as the controller manager has no leader.
    if wants_dns && !pods.iter().any(|pod| pod.component == "kube-dns") && !rolling.iter().any(|it| it == "coredns") {
        rolling.push("coredns".to_owned());
    }
    let api = state::ObservedApi {
        nodes: nodes.iter().map(node).collect(),
        pods,
        rolling,
        is_dns_spread_by_scheduler,
        secrets_encrypted_with: entry(&published, ENCRYPTED_WITH),
        stuck_budgets,
        removed_apis: removed::find(&client, version.unwrap_or(target), target).await?,
        ..state::ObservedApi::default()
    };
    Ok(ApiReading { api, published: version.zip(entry(&published, "settings")), corefile: entry(&coredns, "Corefile") })
}

fn annotation<T: DeserializeOwned>(node: &core::Node, key: &str) -> Option<T> {
    serde_json::from_str(node.annotations().get(key)?).ok()
}

pub fn node(node: &core::Node) -> ObservedNode {
    let (spec, status) = (node.spec.as_ref(), node.status.as_ref());
    let addresses = status.and_then(|status| status.addresses.as_ref()).into_iter().flatten();
    let mut addresses =
        addresses.filter(|it| it.type_ == "InternalIP").filter_map(|it| it.address.parse::<IpAddr>().ok());
    let address = addresses.next();
    let pod_ranges = spec.and_then(|spec| spec.pod_cidrs.as_ref()).into_iter().flatten();
    let conditions = status.and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let ready = conditions.iter().find(|condition| condition.type_ == "Ready");
    let is_bad = |kind: &str| kind.ends_with("Pressure") || kind == "NetworkUnavailable";
    let pressures = conditions.iter().filter(|condition| condition.status == "True" && is_bad(&condition.type_));
    let info = status.and_then(|status| status.node_info.as_ref());
    let taints = spec.and_then(|spec| spec.taints.clone()).into_iter().flatten();
    let not_ready = || {
        let since = ready.and_then(|ready| ready.last_transition_time.clone()).or(node.creation_timestamp());
        let why = ready.and_then(|ready| ready.message.clone());
        (since.map(|since| since.0).unwrap_or_default(), why.unwrap_or_default())
    };
    ObservedNode {
        name: node.name_any(),
        machine: node.labels().get(MACHINE_LABEL).and_then(|id| id.parse().ok()),
        address,
        second_address: addresses.find(|other| Some(other.is_ipv4()) != address.map(|first| first.is_ipv4())),
        pod_ranges: pod_ranges.filter_map(|range| range.parse().ok()).collect(),
        version: info.and_then(|info| Version::observed(&info.kubelet_version)),
        boot_id: info.map(|info| info.boot_id.clone()).unwrap_or_default(),
        has_provider_id: spec.is_some_and(|spec| spec.provider_id.is_some()),
        not_ready: ready.is_none_or(|ready| ready.status != "True").then(not_ready),
        pressures: pressures.map(|condition| condition.type_.clone()).collect(),
        labels: node.labels().clone(),
        taints: taints.map(|taint| ((taint.key, taint.effect), taint.value.unwrap_or_default())).collect(),
        notes: annotation(node, NOTES).unwrap_or_default(),
        absence: annotation(node, ABSENCE),
        pods_restarted: annotation(node, PODS_RESTARTED),
    }
}

pub fn has_ended(pod: &core::Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

pub fn system_pod(pod: &core::Pod) -> Option<SystemPod> {
    let addon = pod.labels().get("k8s-app").filter(|app| ["kube-proxy", "kube-dns"].contains(&app.as_str()));
    let component = addon.or(pod.labels().get("component").filter(|name| STATIC_PODS.contains(&name.as_str())))?;
    let status = pod.status.clone().unwrap_or_default();
    let conditions = status.conditions.unwrap_or_default();
    let is_ready = conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True");
    let restarts = status.container_statuses.iter().flatten().map(|container| container.restart_count).sum();
    let mut containers = status.container_statuses.into_iter().flatten();
    let waiting = containers.find_map(|container| container.state?.waiting?.reason);
    let unscheduled = conditions.into_iter().find(|condition| condition.type_ == "PodScheduled");
    let trouble = match pod.metadata.deletion_timestamp {
        Some(_) => Some(SystemPod::TERMINATING.to_owned()),
        None if has_ended(pod) => return None,
        None if is_ready => None,
        None => waiting.or_else(|| unscheduled?.message).or_else(|| Some("starting".to_owned())),
    };
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    let attempt = pod.annotations().get(ATTEMPT).cloned();
    Some(SystemPod { name: pod.name_any(), component: component.clone(), node, trouble, restarts, attempt })
}

fn is_spread_by_scheduler(pod: &core::PodSpec) -> bool {
    let mut constraints = pod.topology_spread_constraints.iter().flatten();
    constraints.any(|it| it.topology_key == "kubernetes.io/hostname" && it.when_unsatisfiable == "DoNotSchedule")
        && pod.affinity.as_ref().is_none_or(|affinity| affinity.node_affinity.is_none())
        && pod.node_selector.iter().flatten().all(|(label, _)| label == "kubernetes.io/os")
}

struct Addons {
    /// The names of those that are rolling out.
    rolling: Vec<String>,
    /// CoreDNS's Deployment asks for at least one pod.
    wants_dns: bool,
    is_dns_spread_by_scheduler: bool,
}

async fn addons(client: &Client) -> kube::Result<Addons> {
    let sets: Api<DaemonSet> = Api::namespaced(client.clone(), SYSTEM);
    let deployments: Api<Deployment> = Api::namespaced(client.clone(), SYSTEM);
    let (proxy, dns) = tokio::try_join!(sets.get_opt("kube-proxy"), deployments.get_opt("coredns"))?;
    let wants_dns = dns.as_ref().and_then(|dns| dns.spec.as_ref()).is_some_and(|spec| spec.replicas != Some(0));
    let is_dns_spread_by_scheduler =
        dns.as_ref().and_then(|dns| dns.spec.as_ref()?.template.spec.as_ref()).is_some_and(is_spread_by_scheduler);
    let proxy = proxy.filter(|set| {
        let status = set.status.clone().unwrap_or_default();
        status.observed_generation < set.metadata.generation
            || status.updated_number_scheduled.unwrap_or(0) < status.desired_number_scheduled
    });
    let dns = dns.filter(|deployment| {
        let status = deployment.status.clone().unwrap_or_default();
        let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
        status.observed_generation < deployment.metadata.generation
            || [status.updated_replicas, status.replicas].iter().any(|count| count.unwrap_or(0) != wanted)
    });
    let rolling = proxy.map(|set| set.name_any()).into_iter().chain(dns.map(|deployment| deployment.name_any()));
    Ok(Addons { rolling: rolling.collect(), wants_dns, is_dns_spread_by_scheduler })
}

/// Whether a drain evicts the pod. Static pods and those of DaemonSets would only come back.
pub fn is_evicted(pod: &core::Pod) -> bool {
    let stays = pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet" || owner.kind == "Node");
    !stays && !has_ended(pod)
}

/// Whether the budget will never allow an eviction. An operator that owns one, as a database's does for its primary,
/// makes way once the node is cordoned.
fn is_stuck(budget: &PodDisruptionBudget) -> bool {
    let Some(status) = &budget.status else { return false };
    status.observed_generation == budget.metadata.generation
        && status.expected_pods > 0
        && status.current_healthy >= status.expected_pods
        && status.desired_healthy >= status.current_healthy
        && !budget.owner_references().iter().any(|owner| owner.controller == Some(true))
}

async fn stuck_budgets(client: &Client) -> kube::Result<BTreeMap<String, String>> {
    let mut by_node = BTreeMap::new();
    for budget in Api::<PodDisruptionBudget>::all(client.clone()).list(&ListParams::default()).await? {
        let selector = budget.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()?).ok());
        let (true, Some(selector), Some(namespace)) = (is_stuck(&budget), selector, budget.namespace()) else {
            continue;
        };
        let pods: Api<core::Pod> = Api::namespaced(client.clone(), &namespace);
        let pods = pods.list(&ListParams::default().labels_from(&selector)).await?;
        let nodes = pods.into_iter().filter(is_evicted).filter_map(|pod| pod.spec?.node_name);
        by_node.extend(nodes.map(|node| (node, format!("{namespace}/{}", budget.name_any()))));
    }
    Ok(by_node)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    #[test]
    fn a_budget_without_room_is_stuck_unless_an_operator_owns_it() {
        let status = json!({"expectedPods": 1, "currentHealthy": 1, "desiredHealthy": 1, "disruptionsAllowed": 0});
        let is_stuck =
            |metadata: Value| super::is_stuck(&from_value(json!({"metadata": metadata, "status": status})).unwrap());
        let owner =
            json!({"apiVersion": "example.org/v1", "kind": "Cluster", "name": "db", "uid": "1", "controller": true});
        assert!(is_stuck(json!({})) && !is_stuck(json!({"ownerReferences": [owner]})));
    }
}
