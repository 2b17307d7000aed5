//! A cluster loses its control planes and comes back from a backup, with what was written before it.

use std::path::PathBuf;
use std::time::Duration;

use orbiter_testkit::cluster::{Cluster, spec, targets};
use orbiter_testkit::poller::Poller;
use orbiter_testkit::project::{Run, holds_within};
use serde_json::{Value, json};

use super::{PLUG_IN, UNPLUG};

const TIMEOUT: Duration = Duration::from_mins(3);

/// The ConfigMap `before` is in its last backup, and `after` is not.
fn backed_up(control_planes: usize, workers: usize) -> (Cluster, Vec<String>) {
    let cluster = Cluster::local();
    let mut tree = cluster.tree("1.34.3", control_planes, workers);
    spec(&mut tree)["backup"] = json!({"every": "1h", "keep": 1, "directory": cluster.project.scratch("backups")});
    let steps = cluster.change("a cluster with backups", &tree);
    cluster.kubectl("create configmap before");
    cluster.project.run(&["backup", "--timeout", cluster.timeout()]).exits(0).says("save main-");
    cluster.kubectl("create configmap after");
    (cluster, steps)
}

fn only_backup(cluster: &Cluster) -> PathBuf {
    let listed = cluster.project.run(&["backup", "--list", "--json"]).exits(0).json();
    assert_eq!(listed.as_array().expect("a list").len(), 1);
    cluster.project.scratch("backups").join(listed[0]["name"].as_str().expect("a name"))
}

fn restore(cluster: &Cluster, options: &[&str]) -> Run {
    let run = cluster.project.run(&[&["restore", "--json", "--timeout", cluster.timeout()], options].concat());
    cluster.note(&format!("restore {}\n{}", options.join(" "), run.stderr));
    run
}

fn revision(cluster: &Cluster) -> u64 {
    let list: Value = serde_json::from_str(&cluster.kubectl("get --raw /api/v1/namespaces")).expect("JSON");
    list["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok()).expect("a number")
}

#[track_caller]
fn assert_is_back(cluster: &Cluster, what: &str) -> Vec<String> {
    let steps = cluster.converge(what);
    assert_eq!(targets(&steps, "kubeadm init"), [""; 0]);
    cluster.kubectl("get configmap before");
    cluster.try_kubectl("get configmap after", "").exits(1).says("NotFound");
    steps
}

#[test]
fn a_cluster_whose_every_control_plane_is_wiped_is_restored() {
    let (cluster, steps) = backed_up(1, 1);
    assert_eq!(targets(&steps, "save a backup"), ["backup"]);
    let (file, last_revision) = (only_backup(&cluster), revision(&cluster));
    let api = Poller::of_api(&cluster.endpoint());
    cluster.machines.wipe("lab-cp-1");

    let (refs, cut) = (cluster.project.refs(), cluster.project.scratch("cut"));
    let whole = std::fs::read(file).unwrap();
    std::fs::write(&cut, &whole[..whole.len() - 1]).unwrap();
    restore(&cluster, &["--yes", "--from", cut.to_str().unwrap()]).exits(1).says("damaged");
    restore(&cluster, &[]).exits(1).says("type the cluster's name").says("nothing was changed");
    assert_eq!(cluster.project.refs(), refs);

    let first = cluster.project.start(&mut cluster.project.command(&["restore", "--yes", "--lease-term", "5s"]));
    let is_starting = || cluster.machines.succeeds("lab-cp-1", "test -e /etc/kubernetes/manifests/etcd.yaml");
    assert!(holds_within(TIMEOUT, is_starting), "{}", first.log());
    drop(first);
    restore(&cluster, &["--yes"]).exits(0);

    assert_is_back(&cluster, "restored at the second go");
    cluster.note(&format!("longest API gap: {:.1?}", api.longest_gap()));
    assert!(revision(&cluster) > last_revision + 1_000_000);
    let watch = format!("get --raw /api/v1/namespaces?watch=1&timeoutSeconds=2&resourceVersion={last_revision}");
    cluster.try_kubectl(&watch, "").says("too old resource version");
    cluster.deploy_web("web", 1, json!({"nodeName": "lab-w-1"}));
    cluster.converge("the worker takes pods");
    assert_eq!(cluster.ready_nodes(), ["lab-cp-1", "lab-w-1"]);
    cluster.assert_settled();
}

#[test]
fn a_running_cluster_is_taken_back_and_its_services_answer() {
    let (cluster, _) = backed_up(1, 0);
    cluster.kubectl("delete configmap before");
    let mut tree = cluster.project.read_tree();
    spec(&mut tree)["controlPlane"]["kubelet"] = json!({"containerLogMaxSize": "12345Ki"});
    cluster.project.commit_tree(&tree.to_string());
    restore(&cluster, &["--yes"]).exits(0);
    let kubelet = cluster.machines.run("lab-cp-1", "cat /etc/kubernetes/kubelet.d/50-orbiter.conf");
    assert!(kubelet.contains("12345Ki"), "the restored kubelet lacks its pool's settings:\n{kubelet}");

    let address = cluster.kubectl("get service kubernetes -o jsonpath={.spec.clusterIP}");
    let ask = format!("curl -fsk --max-time 2 https://{}/livez", address.trim());
    assert!(holds_within(TIMEOUT, || cluster.machines.succeeds("lab-cp-1", &ask)), "the API's Service is dead");
    assert_is_back(&cluster, "taken back");
    cluster.assert_settled();
}

#[test]
fn a_cluster_without_quorum_is_restored_and_an_old_member_that_returns_is_stopped() {
    const STOP: &str = "stop the control plane from before the restore";
    let (cluster, _) = backed_up(3, 0);
    let (machines, (_, old_id)) = (&cluster.machines, cluster.etcd_members("lab-cp-1"));
    let api = Poller::of_api(&cluster.endpoint());
    machines.kill("lab-cp-1");
    machines.run("lab-cp-3", UNPLUG);

    restore(&cluster, &["--yes"]).exits(1).says("lab-cp-3: it does not answer").says("nothing was changed");
    let steps = restore(&cluster, &["--yes", "--gone", "lab-cp-1", "--gone", "lab-cp-3"]).exits(0).steps();
    cluster.note(&format!("longest API gap: {:.1?}", api.longest_gap()));
    assert!(!machines.names().contains(&"lab-cp-1".to_owned()), "its provider would have started it again");
    assert_eq!(targets(&steps, STOP), ["lab-cp-2"]);
    machines.run("lab-cp-2", "test -s /var/lib/orbiter/kubernetes/etcd-before-restore/first/snap/db");

    machines.run("lab-cp-3", PLUG_IN);
    let steps = assert_is_back(&cluster, "the others joined");
    assert_eq!(targets(&steps, STOP), ["lab-cp-3"]);
    assert_eq!(targets(&steps, "join the control plane").len(), 2);
    let (members, new_id) = cluster.etcd_members("lab-cp-2");
    assert!(members.len() == 3 && new_id != old_id);
    assert_eq!(cluster.ready_nodes().len(), 3);
}

#[test]
fn a_cluster_of_which_only_a_backup_is_left_is_restored_with_its_cas() {
    let (cluster, _) = backed_up(1, 0);
    let file = only_backup(&cluster);
    cluster.project.run(&["destroy", "clusters/main", "--yes", "--timeout", cluster.timeout()]).exits(0);
    restore(&cluster, &["--yes"]).exits(1).says("no backup of this cluster");
    restore(&cluster, &["--yes", "--from", file.file_name().unwrap().to_str().unwrap()]).exits(0);
    assert_is_back(&cluster, "restored on a new machine");
    assert_eq!(cluster.project.run(&["backup", "--list", "--json"]).json()[0]["own"], true);
}
