//! A cluster of three control planes is broken in one way after another, and keeps its data.

mod restore;

use orbiter_testkit::cluster::{Cluster, spec, targets};
use orbiter_testkit::poller::Poller;
use serde_json::json;

const CONTROL_PLANES: [&str; 3] = ["lab-cp-1", "lab-cp-2", "lab-cp-3"];
/// Cuts a machine off. If it were powered off, its provider would power it on again.
pub const UNPLUG: &str = "ip route save default >/run/route; ip link set eth0 down";
pub const PLUG_IN: &str = "ip link set eth0 up; ip route restore </run/route";
const STOP: &str = "systemctl stop kubelet
    for id in $(ctr -n k8s.io tasks list -q); do ctr -n k8s.io tasks kill -a -s KILL $id 2>/dev/null || true; done";
/// Reissues every certificate of a control plane with a life of one second, and takes the kubelet's away.
const EXPIRE: &str =
    "{ cat /var/lib/orbiter/kubernetes/cluster.yaml; echo certificateValidityPeriod: 1s; } >/run/short.yaml
    /opt/orbiter/kubernetes/current/kubeadm certs renew all --config /run/short.yaml >/dev/null
    cat /etc/kubernetes/pki/apiserver-kubelet-client.crt /etc/kubernetes/pki/apiserver-kubelet-client.key \
      >/var/lib/kubelet/pki/kubelet-client-current.pem";

fn three_control_planes(workers: usize) -> (Cluster, serde_json::Value) {
    let cluster = Cluster::local();
    let tree = cluster.tree("1.34.3", 3, workers);
    cluster.change("three control planes", &tree);
    cluster.kubectl("create configmap kept");
    (cluster, tree)
}

fn recover(cluster: &Cluster, api: &Poller, what: &str) -> Vec<String> {
    let mut steps = cluster.converge(what);
    // kube-proxy 1.34 may leave a chain empty whenever an endpoint comes back.
    steps.retain(|step| !step.contains("restore kube-proxy's rules"));
    cluster.note(&format!("longest API gap: {:.1?}", api.longest_gap()));
    assert_eq!(targets(&steps, "kubeadm init"), [""; 0]);
    cluster.kubectl("get configmap kept");
    steps
}

#[test]
fn a_wiped_and_a_dead_machine_are_replaced() {
    let (cluster, mut tree) = three_control_planes(1);
    let (machines, api) = (&cluster.machines, Poller::of_api(&cluster.endpoint()));
    let (old_members, etcd_id) = cluster.etcd_members("lab-cp-2");

    machines.wipe("lab-cp-1");
    let steps = recover(&cluster, &api, "the first control plane was wiped");
    assert_eq!(targets(&steps, "join the control plane"), ["lab-cp-1"]);
    let (members, same_id) = cluster.etcd_members("lab-cp-1");
    assert_eq!((members.len(), same_id), (3, etcd_id));
    assert_eq!(members.iter().filter(|member| old_members.contains(member)).count(), 2);

    // The kubelet stays stopped: an etcd that is started blank sometimes catches up by itself, and then stays.
    machines.run("lab-cp-3", &format!("{STOP}\nrm -r /var/lib/etcd/member"));
    let steps = recover(&cluster, &api, "a control plane lost its etcd data");
    assert_eq!(targets(&steps, "remove the etcd member"), ["lab-cp-3"]);

    machines.run("lab-cp-2", "rm /etc/kubernetes/manifests/kube-scheduler.yaml");
    let steps = recover(&cluster, &api, "a manifest was lost");
    assert_eq!(steps, ["lab-cp-2: restore /etc/kubernetes/manifests/kube-scheduler.yaml"]);

    // The worker is cut off rather than powered off, because its provider would power it on again.
    machines.run("lab-w-1", "systemctl stop kubelet; ip link set eth0 down");
    cluster.kubectl("wait node/lab-w-1 --for=condition=Ready=Unknown --timeout=120s --request-timeout=120s");
    spec(&mut tree)["replaceUnhealthyAfter"] = json!("1s");
    cluster.project.commit_tree(&tree.to_string());
    recover(&cluster, &api, "a worker died");
    assert_eq!(cluster.ready_nodes(), ["lab-cp-1", "lab-cp-2", "lab-cp-4", "lab-w-2"]);
    cluster.assert_settled();

    let branch = format!("orbiter/state/{}", machines.orb_name());
    let state = cluster.project.git(&["rev-parse", &branch]);
    cluster.project.git(&["branch", "-D", &branch]);
    assert_eq!(cluster.takeoff().exits(3).says("the state branch is missing").steps(), [""; 0]);
    cluster.project.git(&["branch", "-f", &branch, &state]);
    std::fs::remove_dir_all(cluster.project.cache_dir()).unwrap();
    assert_eq!(recover(&cluster, &api, "the state branch is back, and the cache is lost"), [""; 0]);
}

#[test]
fn stopped_control_planes_and_expired_certificates_come_back_and_blank_ones_do_not() {
    let (cluster, _) = three_control_planes(0);
    let (machines, api) = (&cluster.machines, Poller::of_api(&cluster.endpoint()));

    CONTROL_PLANES.iter().for_each(|name| drop(machines.run(name, STOP)));
    let steps = recover(&cluster, &api, "all three were stopped");
    assert_eq!(targets(&steps, "start containerd and the kubelet").len(), 3);

    CONTROL_PLANES.iter().for_each(|name| drop(machines.run(name, EXPIRE)));
    std::thread::sleep(std::time::Duration::from_secs(2));
    let steps = recover(&cluster, &api, "all certificates had expired");
    assert_eq!(targets(&steps, "renew the certificates").len(), 3);
    for name in CONTROL_PLANES {
        cluster.kubectl(&format!("--server https://{}:6443 get nodes", machines.address(name)));
    }
    assert_eq!(cluster.ready_nodes(), CONTROL_PLANES);
    cluster.assert_settled();

    CONTROL_PLANES.iter().for_each(|name| machines.wipe(name));
    let blocked = cluster.takeoff().exits(3).says("the cluster once existed");
    assert_eq!(targets(&blocked.steps(), "kubeadm init"), [""; 0]);
}
