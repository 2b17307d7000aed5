//! A real cluster under test: a checkout, its machines, and the real kubectl.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::Machines;
use crate::project::{Project, Run, finish, holds_within};

const TIMEOUT: Duration = Duration::from_secs(90);

/// Prints what its machines logged if the test fails.
pub struct Cluster {
    pub project: Project,
    pub machines: Machines,
    /// False for a cluster in a real cloud account.
    pub is_in_lab: bool,
    /// The time limit of each takeoff. `TAKEOFF_TIMEOUT` overrides it, which helps to debug a hang.
    timeout: String,
    began: Instant,
}

impl Cluster {
    pub fn new(project: Project, machines: Machines) -> Self {
        let timeout = std::env::var("TAKEOFF_TIMEOUT").unwrap_or_else(|_| "10m".to_owned());
        Self { project, machines, is_in_lab: true, timeout, began: Instant::now() }
    }

    /// A new checkout and no machines yet. [`Self::tree`] gives a tree for it.
    pub fn local() -> Self {
        let project = Project::blank().with_shared_artifacts();
        project.run(&["init"]).exits(0);
        Self::new(project, Machines::for_orb())
    }

    /// The virtual address and port of the API in [`Self::tree`].
    pub fn endpoint(&self) -> String {
        format!("{}:8443", self.machines.unused_address(0))
    }

    /// A cluster on the pools `cp` and `w` of the LocalProvider `lab`, behind a load balancer. It is JSON, to be edited.
    pub fn tree(&self, version: &str, control_planes: usize, workers: usize) -> Value {
        let backend = json!({"pools": ["cp"], "port": 6443});
        let api =
            json!({"address": self.machines.unused_address(0), "port": 8443, "hostedOn": "cp", "backend": backend});
        let provider = json!({
            "kind": "LocalProvider",
            "spec": {"network": self.machines.network().to_string(), "pools": {"cp": {}, "w": {}}},
            "loadBalancer": {"kind": "LoadBalancer", "spec": {"endpoints": {"api": api}}},
        });
        let spec = json!({
            "version": version,
            "controlPlane": {"provider": "lab", "pool": "cp", "nodes": control_planes, "endpoint": "api"},
            "workers": [{"provider": "lab", "pool": "w", "nodes": workers}],
            "artifacts": {"source": "conda-forge", "images": [{"name": "localhost/tools:1", "packages": ["busybox"]}]},
        });
        let cluster = json!({"kind": "KubernetesCluster", "spec": spec});
        json!({"kind": "Orb", "name": self.machines.orb_name(), "providers": {"lab": provider}, "clusters": {"main": cluster}})
    }

    /// The ids of etcd's members as that machine lists them, and the cluster's own.
    #[track_caller]
    pub fn etcd_members(&self, machine: &str) -> (Vec<String>, String) {
        let list = "cd /etc/kubernetes/pki/etcd
            curl -sf --cacert ca.crt --cert peer.crt --key peer.key -d {} https://127.0.0.1:2379/v3/cluster/member/list";
        let reply: Value = serde_json::from_str(&self.machines.run(machine, list)).expect("JSON");
        let members = reply["members"].as_array().expect("a list").iter().map(|member| member["ID"].to_string());
        (members.collect(), reply["header"]["cluster_id"].to_string())
    }

    /// Shows the progress of a scenario.
    pub fn note(&self, text: &str) {
        eprintln!("[{:4} s] {text}", self.began.elapsed().as_secs());
    }

    pub fn timeout(&self) -> &str {
        &self.timeout
    }

    pub fn takeoff(&self) -> Run {
        self.project.run(&["takeoff", "--json", "--timeout", &self.timeout])
    }

    /// Takes off, and returns the steps that it took.
    #[track_caller]
    pub fn converge(&self, what: &str) -> Vec<String> {
        let run = self.takeoff();
        let kubeconfig = self.project.run(&["kubeconfig"]);
        if kubeconfig.code == Some(0) {
            std::fs::write(self.project.scratch("kubeconfig"), kubeconfig.stdout).expect("a writable folder");
        }
        assert_eq!(run.code, Some(0), "{what}:\n{}\n{:#}", run.stderr, run.json()["waiting"]);
        let done: Vec<_> =
            run.stderr.lines().filter(|line| line.contains("done in") || line.contains("exit status")).collect();
        self.note(&format!("{what}\n    {}", done.join("\n    ")));
        run.steps()
    }

    #[track_caller]
    pub fn change(&self, what: &str, tree: &Value) -> Vec<String> {
        self.project.commit_tree(&format!("{tree:#}"));
        self.converge(what)
    }

    /// Commits `tree` and takes off, for a change that may fail.
    pub fn try_change(&self, tree: &Value) -> Run {
        self.project.commit_tree(&tree.to_string());
        self.takeoff()
    }

    pub fn try_kubectl(&self, arguments: &str, input: &str) -> Run {
        let is_gone = self.is_in_lab && self.machines.labs().is_empty();
        assert!(!is_gone, "the lab is gone, so its addresses would lead out of this computer");
        let mut kubectl = Command::new("kubectl");
        // As a flag, a missing file is an error. As a variable, it would make kubectl try a default server.
        kubectl.env("HOME", self.project.home()).arg("--kubeconfig").arg(self.project.scratch("kubeconfig"));
        finish(kubectl.arg("--request-timeout=20s").args(arguments.split(' ')), input.as_bytes())
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments, "").exits(0).stdout
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.try_kubectl("apply -f -", &object.to_string()).exits(0);
    }

    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).expect("JSON");
        list["items"].as_array().expect("a list").clone()
    }

    /// Returns the nodes' names, after asserting that all nodes and system pods are Ready and no node is cordoned.
    #[track_caller]
    pub fn ready_nodes(&self) -> Vec<String> {
        let nodes = self.list("nodes");
        // Kubernetes collects the pods of a deleted node only after a minute.
        let is_orphan = |pod: &Value| {
            pod["spec"].get("nodeName").is_some_and(|name| nodes.iter().all(|node| node["metadata"]["name"] != *name))
        };
        // A takeoff does not wait for the end of a CoreDNS pod that has been replaced.
        let stays = |pod: &&Value| !is_orphan(pod) && pod["metadata"]["deletionTimestamp"].is_null();
        for object in nodes.iter().chain(self.list("pods -n kube-system").iter().filter(stays)) {
            let conditions = object["status"]["conditions"].as_array().expect("conditions");
            let is_ready = conditions.iter().any(|found| found["type"] == "Ready" && found["status"] == "True");
            assert!(is_ready && object["spec"]["unschedulable"] != true, "not ready: {object}");
        }
        nodes.iter().map(|node| node["metadata"]["name"].as_str().expect("a name").to_owned()).collect()
    }

    /// A Deployment and a Service named `name`, whose pods answer with their node's name. `pod` adds to their spec.
    #[track_caller]
    pub fn deploy_web(&self, name: &str, replicas: usize, pod: Value) {
        self.apply_web(name, replicas, pod);
        self.kubectl(&format!("rollout status deployment/{name} --timeout=90s"));
    }

    #[track_caller]
    fn apply_web(&self, name: &str, replicas: usize, mut pod: Value) {
        pod["terminationGracePeriodSeconds"] = json!(2);
        pod["containers"] = json!([{
            "name": "web",
            "image": "localhost/tools:1",
            "command": ["sh", "-c", "echo $NODE >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"],
            "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5},
        }]);
        let (metadata, labels) = (json!({"name": name}), json!({"app": name}));
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let deployment = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
        self.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment}));
        let service = json!({"type": "NodePort", "selector": labels, "ports": [{"port": 8080}]});
        self.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}));
    }

    /// A pod on one node must reach a Service on the other by its DNS name.
    #[track_caller]
    pub fn assert_pods_reach(&self, from: &str, to: &str) {
        self.apply_web("client", 1, json!({"nodeName": from}));
        self.deploy_web("server", 1, json!({"nodeName": to}));
        self.kubectl("rollout status deployment/client --timeout=90s");
        let fetch = "exec deployment/client -- wget -qO- -T 3 http://server.default.svc.cluster.local:8080";
        let answers = || self.try_kubectl(fetch, "").stdout.trim() == to;
        assert!(holds_within(TIMEOUT, answers), "{}", self.try_kubectl(fetch, "").output());
    }

    /// Asserts that another takeoff takes no step and moves no ref.
    #[track_caller]
    pub fn assert_settled(&self) {
        let refs = self.project.refs();
        assert_eq!(self.project.takeoff().exits(0).steps(), [""; 0]);
        assert_eq!(self.project.refs(), refs);
    }
}

/// An orb with `provider` as `dc`, and the KubernetesCluster `main` with this spec.
pub fn orb(name: &str, provider: Value, spec: Value) -> Value {
    let clusters = json!({"main": {"kind": "KubernetesCluster", "spec": spec}});
    json!({"kind": "Orb", "name": name, "providers": {"dc": provider}, "clusters": clusters})
}

/// The part of a pod's spec that keeps the replicas of `app` on different nodes.
pub fn one_per_node(app: &str) -> Value {
    let terms = json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}}]);
    json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
}

/// The cluster's spec in a tree from [`Cluster::tree`].
pub fn spec(tree: &mut Value) -> &mut Value {
    &mut tree["clusters"]["main"]["spec"]
}

/// The targets of the steps whose action holds `text`, in order.
pub fn targets<'a>(steps: &'a [String], text: &str) -> Vec<&'a str> {
    let parts = steps.iter().filter_map(|step| step.split_once(": "));
    parts.filter(|(_, action)| action.contains(text)).map(|(target, _)| target).collect()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        const LOGS: &str = "journalctl -q --no-pager -o cat -u kubelet | grep -v '^I' | tail -n 4 | cut -c-700
            for pod in /var/log/pods/kube-system*/*; do
              echo \"-- $pod: $(ls $pod | xargs)\"; cat $pod/* | grep -iE 'error|fatal|unknown' | tail -n 1 | cut -c-300
            done";
        if !std::thread::panicking() || self.machines.labs().is_empty() {
            return;
        }
        eprintln!("{}", self.try_kubectl("get nodes,pods -A -o wide --request-timeout=3s", "").output());
        for name in self.machines.names().iter().filter(|name| self.machines.is_running(name)) {
            eprintln!("=== {name}\n{}", String::from_utf8_lossy(&self.machines.exec(name, LOGS, &[]).stdout));
        }
    }
}
