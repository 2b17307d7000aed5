//! Finds the pods that a drain cannot simply move, and the volumes that lie on nodes' own disks.
//!
//! That takes a list of every pod, so it is read only while a drain or a removal is to come.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use kube::api::{Api, ListParams};
use kube::{Client, ResourceExt};

use super::api::{STORAGE_LABEL, is_evicted, system_pod};
use crate::kubeadm::state::{self, LocalClaim, LocalData, Tie, TiedPod};

const HOSTNAME: &str = "kubernetes.io/hostname";

pub async fn read(client: Client) -> kube::Result<LocalData> {
    let all = ListParams::default();
    let (pods, volumes, nodes) = (Api::all(client.clone()), Api::all(client.clone()), Api::<Node>::all(client));
    let (pods, volumes, nodes) = tokio::try_join!(pods.list(&all), volumes.list(&all), nodes.list(&all))?;
    Ok(find(&pods.items, &volumes.items, &nodes.iter().map(super::api::node).collect::<Vec<_>>()))
}

pub fn has_no_controller(pod: &Pod) -> bool {
    !pod.owner_references().iter().any(|owner| owner.controller == Some(true))
}

pub fn find(pods: &[Pod], volumes: &[PersistentVolume], nodes: &[state::ObservedNode]) -> LocalData {
    let mut found = LocalData::default();
    // By `NAMESPACE/NAME`, the UIDs of the claims whose volume is on some node's disk.
    let (mut local, mut unplaced) = (BTreeMap::new(), Vec::new());
    for volume in volumes {
        let Some(spec) = &volume.spec else { continue };
        let Some(claim) = &spec.claim_ref else { continue };
        let name =
            format!("{}/{}", claim.namespace.as_deref().unwrap_or_default(), claim.name.as_deref().unwrap_or_default());
        let uid = claim.uid.clone().unwrap_or_default();
        let node = only_node_of(volume, nodes);
        if is_released_volume(volume) {
            let (name, uid) = (volume.name_any(), volume.uid().unwrap_or_default());
            found.released.extend(node.map(|node| LocalClaim { name, uid, node: node.to_owned() }));
            continue;
        }
        if let Some(node) = node {
            found.claims.push(LocalClaim { name: name.clone(), uid: uid.clone(), node: node.to_owned() });
        }
        if node.is_some() || spec.host_path.is_some() || spec.local.is_some() {
            if node.is_none() && volume.status.as_ref().is_none_or(|it| it.phase.as_deref() != Some("Released")) {
                unplaced.push((name.clone(), uid.clone()));
            }
            local.insert(name, uid);
        }
    }
    for pod in pods {
        let Some(spec) = &pod.spec else { continue };
        let Some(node) = &spec.node_name else { continue };
        let (namespace, volumes) = (pod.namespace().unwrap_or_default(), spec.volumes.as_deref().unwrap_or_default());
        let claims = volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        let claims: Vec<_> =
            claims.filter_map(|it| local.get_key_value(&format!("{namespace}/{}", it.claim_name))).collect();
        // A hostPath volume without an affinity has its data wherever its pod runs.
        for (name, uid) in &claims {
            if !found.claims.iter().any(|known| known.name == **name && known.node == *node) {
                found.claims.push(LocalClaim { name: (*name).clone(), uid: (*uid).clone(), node: node.clone() });
            }
        }
        let mounts = || spec.containers.iter().flat_map(|container| container.volume_mounts.iter().flatten());
        let is_written = |name: &String| mounts().any(|mount| mount.name == *name && mount.read_only != Some(true));
        let holds_data =
            |kind: &Option<String>| !matches!(kind.as_deref(), Some("Socket" | "CharDevice" | "BlockDevice"));
        let mut host_paths = volumes.iter().filter_map(|volume| Some((&volume.name, volume.host_path.as_ref()?)));
        let ties = [
            (Tie::NoController, has_no_controller(pod)),
            (Tie::NodeSelector, spec.node_selector.as_ref().is_some_and(|labels| labels.contains_key(HOSTNAME))),
            (Tie::LocalVolume, !claims.is_empty()),
            (Tie::HostPath, host_paths.any(|(name, path)| holds_data(&path.type_) && is_written(name))),
            (Tie::EmptyDir, volumes.iter().any(|volume| volume.empty_dir.is_some())),
        ];
        // The pods of a node that is down stay terminating, and what they have written is still on its disk.
        let is_terminating = pod.metadata.deletion_timestamp.is_some();
        let counts = |tie: Tie| is_evicted(pod) && (!is_terminating || tie == Tie::HostPath);
        let is_static = pod.annotations().contains_key("kubernetes.io/config.mirror") && system_pod(pod).is_none();
        let ties = ties.into_iter().filter(|(tie, applies)| *applies && counts(*tie)).map(|(tie, _)| tie);
        for tie in ties.chain(is_static.then_some(Tie::Static)) {
            let (name, uid) = (format!("{namespace}/{}", pod.name_any()), pod.uid().unwrap_or_default());
            found.pods.push(TiedPod { name, uid, node: node.clone(), tie });
        }
    }
    // The data of such a volume that no pod mounts may be on any node.
    unplaced.retain(|(name, _)| found.claims.iter().all(|known| known.name != *name));
    for (name, uid) in unplaced {
        let on =
            |node: &state::ObservedNode| LocalClaim { name: name.clone(), uid: uid.clone(), node: node.name.clone() };
        found.claims.extend(nodes.iter().map(on));
    }
    found
}

/// The one node that a volume's affinity names. A cloud disk names a zone or a region, and outlives its nodes.
fn only_node_of<'a>(volume: &PersistentVolume, nodes: &'a [state::ObservedNode]) -> Option<&'a str> {
    let terms = &volume.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref()?.node_selector_terms;
    let [term] = &terms[..] else { return None };
    let fields = term.match_fields.iter().flatten().filter(|it| it.operator == "In");
    let by_name =
        fields.filter_map(|it| it.values.as_ref()?.first()).find_map(|name| nodes.iter().find(|it| it.name == *name));
    let labels = term.match_expressions.iter().flatten().filter(|it| it.operator == "In");
    let mut labels = labels.filter(|it| !it.key.contains("zone") && !it.key.contains("region"));
    let by_label = || {
        labels.find_map(|requirement| {
            let [value] = &requirement.values.as_ref()?[..] else { return None };
            let mut matching = nodes.iter().filter(|node| node.labels.get(&requirement.key) == Some(value));
            matching.next().filter(|_| matching.next().is_none())
        })
    };
    by_name.or_else(by_label).map(|node| node.name.as_str())
}

/// Whether Orbiter made the volume, and its claim is gone.
fn is_released_volume(volume: &PersistentVolume) -> bool {
    volume.labels().contains_key(STORAGE_LABEL)
        && volume.status.as_ref().and_then(|it| it.phase.as_deref()) == Some("Released")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(name: &str, owner: Option<&str>, volumes: Value) -> Pod {
        let owner =
            owner.map(|kind| json!([{"apiVersion": "v1", "kind": kind, "name": "o", "uid": "o", "controller": true}]));
        let containers = json!([{"name": "main", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}]);
        let spec = json!({"nodeName": "w1", "containers": containers, "volumes": volumes});
        from_value(json!({"metadata": {"namespace": "shop", "name": name, "ownerReferences": owner}, "spec": spec}))
            .unwrap()
    }

    fn volume(claim: &str, mut spec: Value, affinity: Option<(&str, &str)>) -> PersistentVolume {
        spec["claimRef"] = json!({"namespace": "shop", "name": claim});
        if let Some((key, value)) = affinity {
            let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]});
            spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [term]}});
        }
        from_value(json!({"spec": spec})).unwrap()
    }

    #[test]
    fn finds_bare_pods_and_data_on_a_nodes_disk_and_not_a_daemon_or_a_clouds_disk() {
        let labels =
            [(HOSTNAME, "w1"), ("topology.kubernetes.io/zone", "a")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        let node = state::ObservedNode { name: "w1".to_owned(), labels: labels.into(), ..Default::default() };
        let host_path = || json!([{"name": "data", "hostPath": {"path": "/srv"}}]);
        let mut pods = [
            pod("debug", None, json!([])),
            pod("agent", Some("DaemonSet"), host_path()),
            pod("files", Some("ReplicaSet"), host_path()),
            pod("db", Some("StatefulSet"), json!([{"name": "data", "persistentVolumeClaim": {"claimName": "db"}}])),
        ];
        pods[2].metadata.deletion_timestamp = from_value(json!("2027-01-01T00:00:00Z")).unwrap();
        let volumes = [
            volume("scaled-to-zero", json!({"hostPath": {"path": "/c"}}), None),
            volume("idle", json!({"local": {"path": "/a"}}), Some((HOSTNAME, "w1"))),
            volume("db", json!({"hostPath": {"path": "/b"}}), None),
            volume("cloud", json!({}), Some(("topology.kubernetes.io/zone", "a"))),
        ];
        let found = find(&pods, &volumes, &[node]);
        let ties: Vec<_> = found.pods.iter().map(|pod| (pod.name.as_str(), pod.tie)).collect();
        let expected =
            [("shop/debug", Tie::NoController), ("shop/files", Tie::HostPath), ("shop/db", Tie::LocalVolume)];
        assert_eq!(ties, expected);
        assert_eq!(
            found.claims.iter().map(|claim| claim.name.as_str()).collect::<Vec<_>>(),
            ["shop/idle", "shop/db", "shop/scaled-to-zero"]
        );
    }
}
