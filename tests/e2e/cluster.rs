//! The README's demo on a real cluster, from its creation to its destruction.

use std::process::Command;

use orbiter_testkit::artifacts::Mirror;
use orbiter_testkit::cluster::Cluster;
use orbiter_testkit::ports::closed_port;
use orbiter_testkit::project::{Project, finish};
use serde_json::json;

#[test]
fn the_demo_comes_up_stays_put_and_leaves_nothing() {
    let cluster = Cluster::local();
    let Cluster { project, machines, .. } = &cluster;
    let tree = project.read("orb.yml").replace("name: demo", &format!("name: {}", machines.orb_name()));
    project.commit_tree(&tree);

    let refs = project.refs();
    project.run(&["plan", "--check"]).exits(3);
    assert_eq!((project.refs(), machines.labs().len()), (refs, 0));

    let steps = cluster.converge("three nodes");
    assert_eq!(steps.iter().filter(|step| step.contains("kubeadm init")).count(), 1);
    let status = project.run(&["status"]).exits(0).says("serves http://").stdout;
    let address = status.split_whitespace().find(|word| word.starts_with("http://")).unwrap();
    // kube-proxy learns of a ready pod a moment after the Deployment does.
    let retries = ["--retry", "20", "--retry-delay", "1", "--retry-all-errors", "--max-time", "3"];
    finish(Command::new("curl").args(["-sS", "--noproxy", "*", address]).args(retries), b"").says("Hello from hello-");
    assert_eq!(cluster.ready_nodes(), ["local-masters-1", "local-workers-1", "local-workers-2"]);
    cluster.assert_pods_reach("local-workers-1", "local-workers-2");
    let keys = machines.run("local-workers-1", "cat /proc/keys");
    assert!(keys.contains(" _ses:") && !keys.contains(" _ses."), "containers use up the quota of keys:\n{keys}");

    let written = || {
        let files = "find /etc /opt /var/lib/orbiter -type f -printf '%p %T@\\n'; systemctl show -p MainPID kubelet";
        machines.names().iter().map(|name| machines.run(name, files)).collect::<String>()
    };
    let before = written();
    cluster.assert_settled();
    project.run(&["plan", "--check"]).exits(0);
    assert_eq!(written(), before);

    machines.run("local-workers-1", "systemctl stop kubelet; ip route flush proto 111");
    let repairs = ["local-workers-1: route the pod network", "local-workers-1: start containerd and the kubelet"];
    assert_eq!(cluster.converge("a stopped kubelet and lost routes"), repairs);

    a_node_is_drained_until_it_is_resumed(&cluster);

    let bastion = machines.bastion_address();
    let close = format!("iptables -I INPUT -p tcp -s {bastion} --dport 6443 -j REJECT --reject-with tcp-reset");
    machines.run("local-masters-1", &close);
    assert_ne!(cluster.try_kubectl("get --raw /version", "").code, Some(0));
    project.write("chart/Chart.yaml", "{apiVersion: v2, name: note, version: 1.0.0}");
    project.write("chart/templates/note.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: note}}");
    project.commit_tree(&format!("{tree}      note: {{kind: HelmRelease, spec: {{chart: chart}}}}\n"));
    let steps = cluster.converge("a chart, with the API in reach through SSH only");
    assert_eq!(steps.last().unwrap(), ": record revision 1 as good");

    // Another account has a default folder of its own, which lacks the newest backup.
    let mut restore = project.command(&["restore", "--yes"]);
    finish(restore.env("XDG_STATE_HOME", project.scratch("other")), b"").exits(1).says("the newest backup, ");

    let lab = machines.labs().remove(0);
    project.run(&["destroy", "--yes"]).exits(0);
    cluster.note("destroyed");
    assert!(!lab.exists());
    let links = std::fs::read_to_string("/proc/net/dev").unwrap();
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
    let cgroups = std::fs::read_dir("/proc").unwrap().flatten().map(|process| process.path().join("cgroup"));
    let cgroups: String = cgroups.filter_map(|path| std::fs::read_to_string(path).ok()).collect();
    // A process that has ended shows its cgroup as deleted until init reaps it.
    let is_the_labs =
        |line: &&str| (line.contains(&lab.link()) || line.contains(lab.id())) && !line.ends_with("(deleted)");
    assert_eq!([links, mounts, cgroups].concat().lines().filter(is_the_labs).collect::<Vec<_>>(), [""; 0]);
    project.run(&["kubeconfig"]).exits(1).says("not made yet");
}

fn a_node_is_drained_until_it_is_resumed(cluster: &Cluster) {
    let (project, node) = (&cluster.project, "local-workers-2");
    let drain = |name| project.run(&["node", "drain", name, "--timeout", "1m", "--json"]);
    let is_cordoned = || cluster.kubectl(&format!("get node {node} -o jsonpath={{.spec.unschedulable}}")) == "true";
    assert_eq!(drain(node).exits(0).steps(), [format!("{node}: drain"), format!("{node}: pause")]);
    assert!(is_cordoned() && drain(node).exits(0).steps().is_empty());
    project.run(&["plan"]).says(&format!("orbiter resume {node}"));

    let listed = project.run(&["node", "list", "--json"]).exits(0).json();
    let row = |index: usize| json!(["role", "drained", "pending"].map(|key| &listed["machines"][index][key]));
    assert_eq!([row(0), row(2)], [json!(["control-plane", false, []]), json!(["worker", true, ["uncordon"]])]);
    assert!(listed["machines"][1]["version"].as_str().expect("a version").starts_with("1."), "{listed}");
    drain("local-workers-1").exits(3).says(node);

    project.run(&["resume", node]).exits(0);
    assert!(cluster.converge("a drained node").contains(&format!("{node}: uncordon")) && !is_cordoned());
    project.run(&["history", "main"]).exits(0).says("drain, pause").says("issue an admin's kubeconfig for 12h");
}

#[test]
fn every_mistake_in_a_clusters_spec_is_reported_at_once() {
    let tree = include_str!("fixtures/cluster-mistakes.yml");
    let causes = [
        "a control plane cannot have 2 nodes",
        "unknown endpoint `api`",
        "2 nodes are wanted, but the pool dc/workers has 1 machines",
        "which Orbiter keeps for itself",
        "\"a b\" is not a valid value",
        "did you mean `workers`?",
        "podCidr 10.96.0.0/24 overlaps serviceCidr 10.96.0.0/12",
        "has a /24 for 1 nodes, and 4 are wanted",
        "`networking` is decided by Orbiter",
    ];
    let project = Project::new(tree);
    causes.into_iter().fold(project.run(&["validate"]).exits(2), |run, cause| run.says(cause));
}

#[test]
fn a_minor_that_is_newer_than_orbiter_is_listed_and_its_kubeadm_is_asked_once() {
    let (mirror, (_socket, port)) = (Mirror::start(), closed_port());
    let kubeadm = "#!/bin/sh\nprintf 'registry.k8s.io/%s\\n' coredns/coredns:v9.0.0 pause:9.0 etcd:3.9.0-0";
    mirror.release("1.99.1", "kubeadm", kubeadm.as_bytes());
    let tree = format!(
        "kind: Orb
name: prod
providers:
  dc:
    kind: StaticProvider
    spec: {{ssh: {{port: {port}}}, pools: {{cp: {{machines: [{{name: a, address: 127.0.0.1}}]}}}}}}
clusters:
  main:
    kind: KubernetesCluster
    spec: {{version: 1.99.1, controlPlane: {{provider: dc, pool: cp}}, artifacts: {{mirrors: {{binaries: '{}'}}}}}}
",
        mirror.url()
    );
    // An orb that has no state yet would wait for its machine.
    let project = Project::new("kind: Orb\nname: prod\n");
    project.takeoff().exits(0);
    project.commit_tree(&tree);
    project.run(&["versions"]).exits(0).says("the tree asks for Kubernetes 1.99.1").says("untested");
    let shown = project.run(&["versions", "--json"]).exits(0).json();
    let release = json!({"minor": "1.99", "available": null, "endOfLife": null, "supported": null});
    assert_eq!(shown["clusters"]["main"]["releases"], json!([release]));

    let step = "ask kubeadm 1.99.1 for its images";
    project.run(&["plan"]).says(step);
    project.takeoff().says(step);
    std::fs::remove_dir_all(project.cache_dir().join("artifacts")).unwrap();
    project.run(&["plan"]).never_says(step).says("1.99 is newer than this Orbiter, and untested");
}
