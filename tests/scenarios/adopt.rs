//! A cluster that was made by hand is refused, imported, taken over, recovered, upgraded and grown.

mod by_hand;

use std::collections::BTreeMap;

use orbiter_testkit::Machines;
use orbiter_testkit::cluster::{Cluster, spec, targets};
use orbiter_testkit::project::{Project, Run};
use serde_json::{Value, json};

use self::by_hand::WORKER;

const NODES: [&str; 2] = ["m1", "m2"];

/// All that a restart would change: each pod's UID, containers and restart counts, and the services' processes.
fn processes(cluster: &Cluster) -> BTreeMap<String, String> {
    let pod = |pod: Value| {
        let containers = pod["status"]["containerStatuses"].as_array().unwrap().iter();
        let containers: Vec<_> = containers.map(|it| json!([it["containerID"], it["restartCount"]])).collect();
        (pod["metadata"]["name"].to_string(), json!([pod["metadata"]["uid"], containers]).to_string())
    };
    let services =
        |name: &str| (name.to_owned(), cluster.machines.run(name, "systemctl show -p MainPID containerd kubelet"));
    cluster.list("pods -A").into_iter().map(pod).chain(NODES.map(services)).collect()
}

fn import(cluster: &Cluster) -> Run {
    let (login, key) = (format!("root@{}", cluster.machines.address("m1")), cluster.machines.key_file());
    cluster.project.run(&["import", "cluster", &login, "--key-file", key.to_str().unwrap()])
}

#[track_caller]
fn assert_all_safe(run: &Run) {
    let steps = run.json()["steps"].as_array().unwrap().clone();
    assert!(!steps.is_empty() && steps.iter().all(|step| step["impact"] == "safe"), "{}", run.output());
}

fn take_over(cluster: &Cluster) {
    let Cluster { project, machines, .. } = cluster;
    project.commit("Import the cluster");
    assert_all_safe(&project.run(&["plan", "--json"]).exits(0).says("store the cluster's CAs"));
    let run = cluster.takeoff().exits(0);
    assert_all_safe(&run);
    cluster.note(&format!("taken over\n    {}", run.steps().join("\n    ")));
    cluster.assert_settled();

    let key = machines.run("m1", "sed -n 2p /etc/kubernetes/pki/ca.key");
    let history = project.git(&["log", "--all", "--patch"]);
    assert!(history.contains("secrets.age") && !history.contains(key.trim()) && !run.output().contains(key.trim()));
}

fn recover(cluster: &Cluster) {
    let project = &cluster.project;
    let records = || {
        let all: Value = serde_json::from_str(&project.git(&["show", "orbiter/state/demo:records.json"])).unwrap();
        all["clusters/main"].as_object().unwrap().clone()
    };
    let before = records();
    project.git(&["branch", "-D", "orbiter/state/demo"]);
    cluster.takeoff().exits(3).says("state branch is missing");
    import(cluster).exits(0).says("Stored the CAs");
    assert_eq!(project.git(&["status", "--porcelain"]), "");
    assert_eq!(targets(&cluster.converge("a lost state branch"), "record the cluster again"), [""]);
    assert_eq!(records(), before);
    import(cluster).exits(0).says("nothing to import");
    cluster.assert_settled();
}

#[test]
fn a_cluster_made_by_hand_is_taken_over_without_a_restart_and_then_upgraded() {
    let project = Project::blank().with_shared_artifacts();
    project.run(&["init", "--provider", "static"]).exits(0);
    let cluster = Cluster::new(project, Machines::boot(3));
    let Cluster { project, machines, .. } = &cluster;
    by_hand::build(&cluster);
    cluster.note("made by hand");
    let containerd = || NODES.map(|name| machines.run(name, "cat /etc/containerd/config.toml"));
    let (before, containerd_before) = (processes(&cluster), containerd());

    import(&cluster).exits(0).says("Kubernetes 1.33.4 on 2 machines");
    let (text, mut tree) = (project.read("orb.yml"), project.read_tree());
    cluster.note(&format!("imported\n{text}"));
    let found = spec(&mut tree).clone();
    let network = json!([found["podCidr"], found["serviceCidr"], found["network"]]);
    assert_eq!(network, json!(["10.32.0.0/16", "10.64.0.0/20", "none"]));
    assert_eq!(json!([found["kubelet"]["maxPods"], found["workers"][0]["labels"]]), json!([77, {"tier": "batch"}]));

    tree["clusters"]["main"]["adopt"] = json!(false);
    project.write("orb.yml", tree.to_string());
    let refused = project.run(&["plan", "--json"]).says("belongs to a cluster that Orbiter did not make").steps();
    assert_eq!(targets(&refused, "reset").len() + targets(&refused, "Kubernetes").len(), 0, "{refused:?}");

    project.write("orb.yml", text);
    take_over(&cluster);
    assert_eq!(processes(&cluster), before);
    // After the takeover, the tree no longer needs `adopt`.
    project.commit_tree(&tree.to_string());
    recover(&cluster);
    assert_eq!(processes(&cluster), before);

    let tools = json!([{"name": "localhost/tools:1", "packages": ["busybox"]}]);
    spec(&mut tree)["artifacts"]["images"] = tools;
    spec(&mut tree)["controlPlane"]["taints"] = json!([]);
    spec(&mut tree)["version"] = json!("1.34.3");
    crate::shorten_trials(&mut tree);
    assert_eq!(targets(&cluster.change("1.34.3", &tree), "upgrade to 1.34.3"), NODES);
    assert_eq!(cluster.ready_nodes(), ["m1", WORKER]);
    // The worker's own configuration was edited by hand.
    for (node, pods) in cluster.list("nodes").iter().zip(["77", "66"]) {
        let status = &node["status"];
        assert_eq!(json!([status["nodeInfo"]["kubeletVersion"], status["capacity"]["pods"]]), json!(["v1.34.3", pods]));
    }
    let kubelets = NODES.map(|name| machines.run(name, "pgrep -ax kubelet"));
    let is_ours = |line: &String| line.contains(" /opt/orbiter/") && line.contains("--node-status-max-images=7");
    assert!(kubelets.iter().all(is_ours), "{kubelets:?}");
    assert!(kubelets[0].contains(" --v=1") && kubelets[1].contains("--max-open-files=7777"), "{kubelets:?}");
    let api = machines.run("m1", "cat /etc/kubernetes/manifests/kube-apiserver.yaml");
    assert!(api.contains("--event-ttl=2h") && api.contains("kube-apiserver:v1.34.3"), "{api}");
    assert_eq!(containerd(), containerd_before);
    for name in NODES {
        let program = machines.run(name, "readlink /proc/$(systemctl show --value -p MainPID containerd)/exe");
        assert_eq!(program, "/opt/orbiter/kubernetes/v1.34.3/containerd\n");
    }
    cluster.assert_pods_reach("m1", WORKER);

    // The site's pod network knows two nodes, so the third gets as far as the plugin's configuration.
    let plugin = json!({"cniVersion": "0.4.0", "name": "site", "plugins": [{"type": "loopback"}]});
    machines.write("m3", "/etc/cni/net.d/10-site.conflist", plugin.to_string());
    let workers = &mut tree["providers"]["dc"]["spec"]["pools"]["workers"]["machines"];
    workers.as_array_mut().unwrap().push(json!({"name": "m3", "address": machines.address("m3")}));
    assert_eq!(targets(&cluster.change("a third node", &tree), "join"), ["m3"]);
    cluster.assert_settled();
}
