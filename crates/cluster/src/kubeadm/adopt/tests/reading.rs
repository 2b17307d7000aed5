//! From a cluster's objects to its tree, or to the reasons why there is none.

use std::net::IpAddr;

use serde_json::json;

use super::{patch, readings};
use crate::kubeadm::adopt::found::{ClusterReadings, FoundCluster};
use crate::kubeadm::tests::name;

fn cluster() -> ClusterReadings {
    let address = |host| IpAddr::from([192, 0, 2, host]);
    readings(&[("cp.example.org", address(5)), ("w.a", address(6)), ("w.b", address(7)), ("gpu", address(8))])
}

fn add_flag(readings: &mut ClusterReadings, flag: &str) {
    readings.pods[0].spec.as_mut().unwrap().containers[0].command.as_mut().unwrap().push(flag.to_owned());
}

#[test]
fn the_tree_says_only_what_is_unusual_and_pools_the_workers_that_are_alike() {
    let mut readings = cluster();
    let api = json!({"extraArgs": [{"name": "audit-log-path", "value": "-"}]});
    patch(&mut readings.documents.kubeadm, json!({"apiServer": api, "imageRepository": "localhost:5000"}));
    add_flag(&mut readings, "--audit-log-path=-");
    add_flag(&mut readings, "--service-account-issuer=https://kubernetes.default.svc.cluster.local");
    let kubelet = json!({"maxPods": 50, "failSwapOn": false, "clusterDomain": "cluster.local"});
    patch(&mut readings.documents.kubelet, kubelet);
    patch(&mut readings.documents.kube_proxy, json!({"conntrack": {"maxPerCore": 0}, "clusterCIDR": "10.244.0.0/16"}));
    let taints = ["gpu", "node.kubernetes.io/unschedulable"].map(|key| json!({"key": key, "effect": "NoSchedule"}));
    let labels = json!({"tier": "batch", "kubernetes.io/hostname": "gpu"});
    patch(&mut readings.nodes[3], json!({"metadata": {"labels": labels}, "spec": {"taints": taints}}));
    readings.has_dns = false;

    let found = FoundCluster::of(readings).unwrap();
    assert_eq!(found.obstacles().next(), None);
    let draft = found.draft("dc", &name("main"));
    let names = |pool: &str| draft.pools[pool].iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" ");
    assert_eq!(["masters", "workers", "workers-2"].map(names), ["cp", "w-a w-b", "gpu"]);
    let spec = &draft.spec;
    assert_eq!(spec["kubeadm"], json!({"apiServer": api, "dns": {"disabled": true}}));
    assert_eq!(spec["kubelet"], json!({"maxPods": 50, "failSwapOn": false}));
    assert_eq!(spec["kubeProxy"], json!({"conntrack": {"maxPerCore": 0}}));
    assert_eq!(spec["controlPlane"]["endpoint"], json!({"address": "192.0.2.1", "port": 443}));
    assert_eq!(spec["controlPlane"]["taints"], json!([]));
    assert_eq!(spec["workers"][1]["labels"], json!({"tier": "batch"}));
    assert_eq!(spec["workers"][1]["taints"], json!([{"key": "gpu", "value": null, "effect": "NoSchedule"}]));
    assert!(matches!(&draft.notes[..], [note] if note.contains("imageRepository")), "{:?}", draft.notes);
}

#[test]
fn an_endpoint_at_one_control_planes_address_is_named_only_if_there_are_several() {
    let draft = |names: &[&str]| {
        let nodes: Vec<_> =
            names.iter().zip(5..).map(|(name, host)| (*name, IpAddr::from([192, 0, 2, host]))).collect();
        let mut readings = readings(&nodes);
        readings.documents.kubeadm["controlPlaneEndpoint"] = "192.0.2.5:6443".into();
        FoundCluster::of(readings).unwrap().draft("dc", &name("main"))
    };
    assert!(draft(&["cp1"]).spec["controlPlane"]["endpoint"].is_null());
    let three = draft(&["cp1", "cp2", "cp3"]);
    assert_eq!(three.spec["controlPlane"]["endpoint"], json!({"address": "192.0.2.5", "port": 6443}));
    assert!(matches!(&three.notes[..], [note] if note.contains("one machine's own address")), "{:?}", three.notes);
}

#[test]
fn only_a_system_that_cannot_be_a_node_gets_a_note() {
    let mut readings = cluster();
    for (node, system) in readings.nodes.iter_mut().zip(["Rocky Linux 9.6 (Blue Onyx)", "Alpine Linux v3.20"]) {
        patch(node, json!({"status": {"nodeInfo": {"osImage": system}}}));
    }
    let notes = FoundCluster::of(readings).unwrap().draft("dc", &name("main")).notes;
    assert!(matches!(&notes[..], [note] if note.starts_with("w.a runs Alpine")), "{notes:?}");
}

#[test]
fn what_orbiter_would_break_is_named() {
    type Case = (fn(&mut ClusterReadings), &'static str);
    let cases: [Case; 12] = [
        (
            |it| add_flag(it, "--encryption-provider-config=/etc/hidden"),
            "has its own --encryption-provider-config, which",
        ),
        (|it| add_flag(it, "--authorization-mode=Node,RBAC,Webhook"), "add it to apiServer.extraArgs"),
        (|it| patch(&mut it.pods[1], json!({"spec": {"volumes": [{"name": "wal"}]}})), "etcd.local.extraVolumes"),
        (|it| it.documents.kubelet["cgroupDriver"] = "cgroupfs".into(), "`cgroupDriver` is \"cgroupfs\""),
        (|it| it.documents.kubeadm["kubernetesVersion"] = "v1.29.2".into(), "does not know Kubernetes 1.29.2"),
        (|it| it.documents.kubeadm["kubernetesVersion"] = "v1.32.2".into(), "cp.example.org is not at the cluster's"),
        (|it| it.documents.kubeadm["networking"]["podSubnet"] = "10.0.0.0/16,10.1.0.0/16".into(), "cannot be read"),
        (|it| it.documents.kubeadm["controlPlaneEndpoint"] = "a b:6443".into(), "no address or DNS name"),
        (|it| it.documents.kubeadm = json!({}), "names no release"),
        (|it| it.api.set_port(7443), "listen on port 7443"),
        (|it| patch(&mut it.nodes[1], json!({"status": {"nodeInfo": {"kubeletVersion": "v1.31.0"}}})), "w.a is not at"),
        (
            |it| patch(&mut it.nodes[1], json!({"status": {"nodeInfo": {"containerRuntimeVersion": "cri-o://1"}}})),
            "cri-o",
        ),
    ];
    for (spoil, cause) in cases {
        let mut readings = cluster();
        spoil(&mut readings);
        let said =
            FoundCluster::of(readings).map_or_else(|error| error.to_string(), |it| it.obstacles().cloned().collect());
        assert!(said.contains(cause) && !said.contains("hidden"), "no {cause:?} in {said:?}");
    }
}
