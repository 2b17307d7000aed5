//! Upgrades and new settings, each by one commit.

use std::time::Duration;

use orbiter_testkit::cluster::{Cluster, one_per_node, spec, targets};
use orbiter_testkit::poller::Poller;
use serde_json::{Value, json};

fn budget(cluster: &Cluster, min_available: usize) {
    let spec = json!({"minAvailable": min_available, "selector": {"matchLabels": {"app": "shop"}}});
    let (kind, metadata) = ("PodDisruptionBudget", json!({"name": "shop"}));
    cluster.apply(&json!({"apiVersion": "policy/v1", "kind": kind, "metadata": metadata, "spec": spec}));
    cluster.kubectl(&format!("wait pdb/shop --for=jsonpath={{.status.desiredHealthy}}={min_available}"));
}

fn assert_runs(cluster: &Cluster, version: &str) {
    cluster.ready_nodes();
    assert!(cluster.list("nodes").iter().all(|node| node["status"]["nodeInfo"]["kubeletVersion"] == version));
    let image = |pod: &Value| pod["spec"]["containers"][0]["image"].to_string();
    let images: Vec<_> =
        cluster.list("pods -n kube-system").iter().map(image).filter(|image| image.contains("/kube-")).collect();
    assert!(images.len() >= 5 && images.iter().all(|image| image.contains(version)), "{images:?}");
}

#[test]
fn three_control_planes_and_a_worker_go_up_a_minor_under_a_running_app() {
    let cluster = Cluster::local();
    let mut tree = cluster.tree("1.33.4", 3, 1);
    crate::shorten_trials(&mut tree);
    spec(&mut tree)["controlPlane"]["taints"] = json!([]);
    cluster.change("1.33.4", &tree);
    cluster.deploy_web("shop", 2, one_per_node("shop"));
    budget(&cluster, 2);
    spec(&mut tree)["version"] = json!("1.34.3");
    cluster.project.write("orb.yml", tree.to_string());
    cluster.project.run(&["plan"]).says("the drain will block: budget default/shop").says("1.33.4 → 1.34.3");
    budget(&cluster, 1);
    cluster.kubectl("cordon lab-cp-2");

    let port = cluster.kubectl("get service shop -o jsonpath={.spec.ports[0].nodePort}");
    let shop = Poller::start(format!("http://{}:{port}/", cluster.machines.address("lab-w-1")));
    let api = Poller::of_api(&cluster.endpoint());
    let steps = cluster.change("1.34.3", &tree);
    let app_gap = shop.longest_gap();
    cluster.note(&format!("longest gaps: API {:.1?}, app {app_gap:.1?}", api.longest_gap()));
    assert!(app_gap < Duration::from_secs(5), "the app was down");
    assert_eq!(targets(&steps, "upgrade to 1.34.3"), ["lab-cp-1", "lab-cp-2", "lab-cp-3", "lab-w-1"]);
    assert!(cluster.machines.succeeds("lab-cp-1", "test -s /var/lib/orbiter/kubernetes/etcd-before-upgrade.db"));
    assert_eq!(cluster.kubectl("get nodes -o name --field-selector spec.unschedulable=true"), "node/lab-cp-2\n");
    cluster.kubectl("uncordon lab-cp-2");
    cluster.kubectl("rollout status deployment/shop --timeout=60s");
    assert_runs(&cluster, "v1.34.3");
    cluster.assert_settled();

    spec(&mut tree)["version"] = json!("1.33.4");
    assert_eq!(cluster.try_change(&tree).exits(3).says("cannot go back a minor").steps(), [""; 0]);
}

#[test]
fn a_small_cluster_goes_up_two_minors_though_orbiter_is_killed() {
    let cluster = Cluster::local();
    let (project, machines) = (&cluster.project, &cluster.machines);
    let mut tree = cluster.tree("1.32.3", 1, 1);
    crate::shorten_trials(&mut tree);
    let beta = json!({"name": "runtime-config", "value": "admissionregistration.k8s.io/v1beta1=true"});
    spec(&mut tree)["kubeadm"] = json!({"apiServer": {"extraArgs": [beta]}});
    cluster.change("1.32.3", &tree);
    let binding = json!({"policyName": "none", "validationActions": ["Warn"]});
    let (api_version, kind) = ("admissionregistration.k8s.io/v1beta1", "ValidatingAdmissionPolicyBinding");
    cluster.apply(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "old"}, "spec": binding}));

    spec(&mut tree)["version"] = json!("1.34.3");
    spec(&mut tree)["kubeadm"] = json!({"apiServer": {"certSANs": ["api.example.org"]}});
    spec(&mut tree)["kubelet"] = json!({"maxPods": 42});
    project.commit_tree(&tree.to_string());
    project.run(&["plan"]).says("ValidatingAdmissionPolicyBinding old is written as").says("+ maxPods: 42");
    cluster.kubectl("delete validatingadmissionpolicybinding old");

    let api = Poller::of_api(&cluster.endpoint());
    for message in ["restarting", "done in"] {
        let takeoff = project.start(&mut project.command(&["takeoff"]));
        takeoff.wait_until_it_says(message, Duration::from_mins(9));
        std::thread::sleep(Duration::from_secs(1));
    }
    let steps = cluster.converge("1.34.3");
    cluster.note(&format!("longest API gap: {:.1?}", api.longest_gap()));
    assert!(!targets(&steps, "upgrade to 1.33.4").contains(&"lab-cp-1"), "{steps:#?}");
    assert_eq!(targets(&steps, "upgrade to 1.34.3"), ["lab-cp-1", "lab-w-1"]);
    assert_runs(&cluster, "v1.34.3");
    cluster.kubectl("--tls-server-name api.example.org get nodes");
    assert!(cluster.list("nodes").iter().all(|node| node["status"]["capacity"]["pods"] == "42"));
    assert_eq!(machines.run("lab-w-1", "ls /opt/orbiter/kubernetes | xargs"), "current ids v1.33.4 v1.34.3\n");
    cluster.assert_pods_reach("lab-cp-1", "lab-w-1");
    cluster.kubectl("delete deployment client server");
    cluster.assert_settled();
}

#[test]
fn bad_settings_and_a_drain_that_cannot_end_leave_the_cluster_as_it_was() {
    let cluster = Cluster::local();
    let mut tree = cluster.tree("1.34.3", 1, 1);
    cluster.change("1.34.3", &tree);

    let mut misspelt = tree.clone();
    spec(&mut misspelt)["kubeadm"] = json!({"apiServer": {"certSAN": ["api.example.org"]}});
    cluster.try_change(&misspelt).exits(1).says("certSAN").says("correct spec.kubeadm");
    cluster.ready_nodes();

    let mut invalid = tree.clone();
    spec(&mut invalid)["kubelet"] = json!({"maxPods": -1});
    let run = cluster.try_change(&invalid).exits(1);
    run.says("the kubelet does not start with the new settings").says("is healthy again");
    let steps = cluster.change("the kubelet's settings corrected", &tree);
    assert!(!targets(&steps, "drain").contains(&"lab-w-1"), "{steps:#?}");

    // The second replica has nowhere to go, so the plan cannot know that the budget will never allow an eviction.
    cluster.deploy_web("shop", 1, one_per_node("shop"));
    cluster.kubectl("scale deployment/shop --replicas 2");
    budget(&cluster, 1);
    spec(&mut tree)["drainTimeout"] = json!("2s");
    spec(&mut tree)["workers"][0]["nodes"] = json!(0);
    let run = cluster.try_change(&tree).exits(1);
    run.says("the drain was undone").says("The disruption budget shop needs 1 healthy pods");
    // The drain has evicted a pod of CoreDNS, whose successor may not be ready yet.
    let schedulable = cluster.kubectl("get nodes -o name --field-selector spec.unschedulable=false");
    assert_eq!(schedulable, "node/lab-cp-1\nnode/lab-w-1\n");

    cluster.kubectl("label node lab-w-1 theirs=kept");
    cluster.kubectl("taint node lab-w-1 theirs:PreferNoSchedule");
    let fields = "{.metadata.labels.tier},{.metadata.labels.theirs},{.spec.taints[*].key}";
    let marks = || cluster.kubectl(&format!("get node lab-w-1 -o jsonpath={fields}"));
    let plain = json!({"provider": "lab", "pool": "w", "nodes": 1});
    spec(&mut tree)["workers"][0] = plain.clone();
    spec(&mut tree)["workers"][0]["labels"] = json!({"tier": "gold"});
    spec(&mut tree)["workers"][0]["taints"] = json!([{"key": "ours", "effect": "PreferNoSchedule"}]);
    cluster.change("labels and taints", &tree);
    assert_eq!(marks(), "gold,kept,theirs ours");
    spec(&mut tree)["workers"][0] = plain;
    cluster.change("no labels and taints", &tree);
    assert_eq!(marks(), ",kept,theirs");
    assert_eq!(cluster.ready_nodes(), ["lab-cp-1", "lab-w-1"]);
}
