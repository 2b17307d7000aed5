//! A patch upgrade of three control planes and three workers, trials included, against the documented kubeadm commands.
//!
//! Making the cluster takes minutes, and conda-forge has only two patches of a minor. So the script takes the cluster
//! that Orbiter has upgraded back to the first patch, which for kubeadm is the same work.

use orbiter_artifacts::NodeRole;
use orbiter_testkit::cluster::{Cluster, orb, spec};
use serde_json::{Value, json};

use super::{blank, script, take_off};
use crate::figures::{Figure, FigureTarget, medians};

const OLD: &str = "1.34.0";
const NEW: &str = "1.34.3";
const NODES: [&str; 6] = ["m1", "m2", "m3", "m4", "m5", "m6"];

pub fn run() -> Vec<Figure> {
    let [orbiter, plain] = medians(1, |_| {
        let cluster = blank(NODES.len());
        script::fetch_all(&cluster, OLD);
        script::fetch_all(&cluster, NEW);
        let mut tree = first_tree(&cluster);
        take_off(&cluster, &tree);
        spec(&mut tree)["version"] = NEW.into();
        let orbiter = take_off(&cluster, &tree);
        assert_runs(&cluster, NEW);

        remove_old_images(&cluster);
        let nodes = NODES.map(|name| format!("{name}={}", cluster.machines.address(name)));
        let plain = script::time(&cluster, include_str!("upgrade.sh"), OLD, &nodes);
        assert_runs(&cluster, OLD);
        [orbiter, plain]
    });
    vec![Figure::ratio(
        "a patch upgrade of six nodes by takeoff / by kubeadm",
        orbiter,
        plain,
        FigureTarget::AtMost(0.8),
    )]
}

fn first_tree(Cluster { machines, .. }: &Cluster) -> Value {
    let pools =
        json!({"cp": {"machines": machines.listed(&NODES[..3])}, "w": {"machines": machines.listed(&NODES[3..])}});
    let backend = json!({"pools": ["cp"], "port": 6443});
    let api = json!({"address": machines.unused_address(0), "port": 8443, "hostedOn": "cp", "backend": backend});
    let mut provider = machines.static_provider(pools);
    provider["loadBalancer"] = json!({"kind": "LoadBalancer", "spec": {"endpoints": {"api": api}}});
    let cluster = json!({
        "version": OLD,
        "controlPlane": {"provider": "dc", "pool": "cp", "nodes": 3, "endpoint": "api"},
        "workers": [{"provider": "dc", "pool": "w"}],
        "artifacts": {"source": "conda-forge"},
    });
    orb("test", provider, cluster)
}

/// Orbiter keeps them for an undo, which would spare the script their import.
fn remove_old_images(cluster: &Cluster) {
    let images = script::catalog(OLD).images(NodeRole::ControlPlane);
    let names: Vec<_> = images.iter().map(|image| image.name().to_owned()).filter(|name| name.ends_with(OLD)).collect();
    let remove = format!("/opt/orbiter/kubernetes/current/ctr -n k8s.io images remove --sync {}", names.join(" "));
    for node in NODES {
        cluster.machines.run(node, &remove);
    }
}

/// Asserts that all is Ready, and that each kubelet, kube-proxy and control plane has this version.
fn assert_runs(cluster: &Cluster, version: &str) {
    assert_eq!(cluster.ready_nodes(), NODES);
    let kubelets = cluster.kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}");
    assert_eq!(kubelets.matches(version).count(), NODES.len(), "{kubelets}");
    let images = cluster.kubectl("get pods -n kube-system -o jsonpath={.items[*].spec.containers[*].image}");
    assert_eq!(images.matches(version).count(), 3 * 3 + NODES.len(), "{images}");
}
