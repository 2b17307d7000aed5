//! Bad commits on a real cluster. Each must stop at one machine and be undone there, while clients notice nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use orbiter_testkit::cluster::{Cluster, one_per_node, spec, targets};
use orbiter_testkit::poller::Poller;
use serde_json::{Value, json};

pub const NODES: [&str; 5] = ["lab-cp-1", "lab-cp-2", "lab-cp-3", "lab-w-1", "lab-w-2"];
const LONGEST_GAP: Duration = Duration::from_secs(5);
/// Where a bad value would be found if it had stayed.
pub const SETTINGS: &str = "cat /etc/kubernetes/manifests/* /etc/kubernetes/kubelet.d/* /etc/containerd/config.toml \
                            /etc/ssh/sshd_config.d/* /etc/agent.sh 2>/dev/null || true";

pub struct BadChange {
    pub what: &'static str,
    pub edit: fn(&mut Value),
    /// Text that appears in the settings of a machine that has the change.
    pub trace: &'static str,
    /// Text that appears in the error or its log.
    pub cause: &'static str,
    /// Orbiter is killed when it says each of these.
    kills: &'static [&'static str],
}

fn workers_host(tree: &mut Value) -> &mut Value {
    &mut tree["providers"]["lab"]["spec"]["pools"]["w"]["host"]
}

/// The tree that the bad changes edit. Its workers run a service.
pub fn five_nodes(cluster: &Cluster) -> Value {
    let mut tree = cluster.tree("1.34.3", 3, 2);
    let unit = "[Service]\nExecStart=/bin/sh /etc/agent.sh\n[Install]\nWantedBy=multi-user.target\n";
    *workers_host(&mut tree) = json!({
        "files": {"/etc/systemd/system/agent.service": {"content": unit}, "/etc/agent.sh": {"content": "exec sleep 9d"}},
        "services": {"agent": {"restartOn": "/etc/agent.sh"}},
    });
    tree
}

pub const BAD_CHANGES: [BadChange; 7] = [
    BadChange {
        what: "an API server flag that names a missing file",
        edit: |tree| {
            let flag = json!({"name": "audit-policy-file", "value": "/missing.yml"});
            spec(tree)["kubeadm"] = json!({"apiServer": {"extraArgs": [flag]}});
        },
        trace: "missing.yml",
        cause: "missing.yml",
        kills: &["restarting", "is not healthy with it yet", "undo the failed change"],
    },
    BadChange {
        what: "a kubelet that does not start",
        edit: |tree| spec(tree)["kubelet"] = json!({"maxPods": -1}),
        trace: "maxPods",
        cause: "maxPods",
        kills: &[],
    },
    BadChange {
        what: "a kubelet that answers its health check, and then exits",
        edit: |tree| spec(tree)["kubelet"] = json!({"evictionHard": {"memory.available": "900Ti"}}),
        trace: "900Ti",
        cause: "invalid Node Allocatable",
        kills: &[],
    },
    BadChange {
        what: "a containerd without its default runtime",
        edit: |tree| {
            let cri = json!({"containerd": {"default_runtime_name": "missing"}});
            spec(tree)["containerd"] = json!({"plugins": {"io.containerd.grpc.v1.cri": cri}});
        },
        trace: "default_runtime_name",
        cause: "does not start",
        kills: &[],
    },
    BadChange {
        what: "an etcd flag that does not exist",
        edit: |tree| {
            let flag = json!({"name": "no-such-flag", "value": "1"});
            spec(tree)["kubeadm"] = json!({"etcd": {"local": {"extraArgs": [flag]}}});
        },
        trace: "no-such-flag",
        cause: "etcd keeps crashing",
        kills: &[],
    },
    BadChange {
        what: "an sshd that admits nobody",
        edit: |tree| {
            workers_host(tree)["files"]["/etc/ssh/sshd_config.d/hard.conf"] = json!({"content": "AllowUsers nobody\n"});
        },
        trace: "AllowUsers",
        cause: "hard.conf",
        kills: &[],
    },
    BadChange {
        what: "a service that dies after a while",
        edit: |tree| {
            workers_host(tree)["files"]["/etc/agent.sh"]["content"] = json!("sleep 15; echo out of luck; exit 1")
        },
        trace: "out of luck",
        cause: "out of luck",
        kills: &["must stay healthy"],
    },
];

/// The machines for which a step with a change was started since the state branch was at `since`.
pub fn machines_changed(cluster: &Cluster, branch: &str, since: &str) -> BTreeSet<String> {
    let log = cluster.project.git(&["log", "--format=%B", &format!("{since}..{branch}")]);
    let steps = log.lines().filter_map(|line| line.strip_prefix("planned: ")?.split_once(": "));
    let changes = steps.filter(|(_, action)| action.starts_with("restart") || action.starts_with("write /etc/"));
    changes.map(|(target, _)| target.rsplit(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn bad_changes_stop_at_one_machine_and_are_undone_there() {
    let cluster = Cluster::local();
    let (project, machines) = (&cluster.project, &cluster.machines);
    let mut good = five_nodes(&cluster);
    cluster.change("five nodes", &good);
    cluster.deploy_web("shop", 2, one_per_node("shop"));
    let port = cluster.kubectl("get service shop -o jsonpath={.spec.ports[0].nodePort}");
    let shop = Poller::start(format!("http://{}:{port}/", machines.address("lab-w-2")));
    let api = Poller::of_api(&cluster.endpoint());
    let branch = format!("orbiter/state/{}", machines.orb_name());
    let check_gaps = |what: &str| {
        let gaps = [api.longest_gap(), shop.longest_gap()];
        cluster.note(&format!("{what}: longest gaps of the API and the app: {gaps:.1?}"));
        assert!(gaps.iter().all(|gap| *gap < LONGEST_GAP), "{what}");
    };

    let mut tree = good.clone();
    for BadChange { what, edit, trace, cause, kills } in BAD_CHANGES {
        let before = project.git(&["rev-parse", &branch]);
        tree = good.clone();
        edit(&mut tree);
        project.commit_tree(&tree.to_string());
        for message in kills {
            project.start(&mut project.command(&["takeoff"])).wait_until_it_says(message, Duration::from_mins(4));
        }
        let run = cluster.takeoff();
        let errors = run.json()["errors"].to_string();
        cluster.note(&format!("{what}:\n{}{errors}", run.stderr));
        assert!(run.code == Some(1) && errors.contains(cause) && errors.contains("is healthy again"), "{what}");
        assert_eq!(machines_changed(&cluster, &branch, &before).len(), 1, "{what}");
        assert!(!machines.on_all(SETTINGS).concat().contains(trace), "{what} has stayed");
        check_gaps(what);
    }
    assert_eq!(cluster.ready_nodes(), NODES);

    // The failure outlasts an unrelated commit, a hiccup and a join, and the newcomer gets the last good settings.
    spec(&mut tree)["kubelet"] = json!({"maxPods": -1});
    cluster.try_change(&tree).exits(1);
    machines.run("lab-cp-3", "kill $(pidof kube-scheduler)");
    spec(&mut tree)["workers"][0]["nodes"] = json!(3);
    let steps = cluster.try_change(&tree).exits(1).says("maxPods").steps();
    assert_eq!((targets(&steps, "join as a worker"), targets(&steps, "restart")), (vec!["lab-w-3"], vec![]));
    assert_eq!(cluster.ready_nodes().len(), 6);
    assert_eq!(machines.read("lab-w-3", "/etc/agent.sh").as_deref(), Some("exec sleep 9d"));
    project.run(&["status"]).says("failed here");
    assert!(!project.git(&["log", "-p", &branch]).contains("out of luck"), "a log is on the state branch");
    check_gaps("a join while two changes have failed");

    spec(&mut good)["workers"][0]["nodes"] = json!(3);
    assert_eq!(targets(&cluster.change("the revert", &good), "restart"), [""; 0]);
    cluster.assert_settled();
}

#[test]
fn a_lone_control_plane_comes_back_from_bad_settings_and_takes_good_ones() {
    let cluster = Cluster::local();
    let good = cluster.tree("1.34.3", 1, 1);
    cluster.change("two nodes", &good);
    let with = |key: &str, value: Value| {
        let mut tree = good.clone();
        spec(&mut tree)[key] = value;
        cluster.project.commit_tree(&tree.to_string());
    };

    with("version", json!("1.34.99"));
    let plan = cluster.project.run(&["plan", "--json"]).says("1.34.99");
    assert_eq!((plan.json()["state"].as_str(), plan.steps()), (Some("blocked"), vec![]));

    with("kubeadm", json!({"apiServer": {"extraArgs": [{"name": "no-such-flag", "value": "1"}]}}));
    cluster.project.run(&["plan"]).says("will be tried on lab-cp-1").says("the API goes down");
    cluster.takeoff().exits(1).says("unknown flag: --no-such-flag").says("is healthy again");
    cluster.note("a bad flag is undone without the API");

    with("kubeProxy", json!({"nftables": {"masqueradeBit": 99}}));
    cluster.takeoff().exits(1).says("kube-proxy keeps crashing").says("is healthy again");
    assert!(!cluster.kubectl("get configmap kube-proxy -n kube-system -o yaml").contains("masqueradeBit: 99"));
    cluster.note("kube-proxy has its old settings back");

    let overrides = json!({"spec": {"terminationGracePeriodSeconds": 1}});
    cluster.kubectl(&format!("run debug --image localhost/tools:1 --overrides={overrides} -- sleep 9d"));
    cluster.kubectl("wait pod/debug --for=condition=Ready --timeout=20s");
    let mut tree = good.clone();
    spec(&mut tree)["kubelet"] = json!({"maxPods": 42});
    crate::shorten_trials(&mut tree);
    cluster.project.commit_tree(&tree.to_string());
    cluster.project.run(&["plan"]).says("drained in this order: lab-cp-1, lab-w-1").says("no controller");
    cluster.takeoff().exits(3).says("discard: [Pod default/debug]");
    tree["clusters"]["main"]["discard"] = json!(["Pod default/debug"]);
    cluster.change("a good setting, with consent to lose a pod", &tree);
    assert!(cluster.list("nodes").iter().all(|node| node["status"]["capacity"]["pods"] == "42"));
    cluster.assert_settled();
}
