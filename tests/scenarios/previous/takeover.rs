//! The previous release makes an orb and stops in the middle of a rollout. Today's takes it over, and loses nothing.

use std::fs;
use std::time::Duration;

use orbiter_testkit::Machines;
use orbiter_testkit::cluster::{Cluster, spec, targets};
use orbiter_testkit::project::{Project, Run, holds_within};
use serde_json::{Value, json};

use super::Release::{self, Current, Previous};
use super::daemon::Daemon;
use super::replies::Replies;

const TIMEOUT: Duration = Duration::from_secs(90);
const WORKER: &str = "lab-w-1";
const PASSWORD: &str = "sealed-by-the-old-release";
/// A file that the worker had before the tree named it.
const FILE: &str = "/etc/site.conf";
const ORIGINAL: &str = "written by hand";
const MANAGED: &str = "written by the tree";
const TOO_NEW: &str = "it has format 2, and this Orbiter reads up to 1; upgrade Orbiter";
const UNIT: &str = "[Service]\nExecStart=/bin/sleep 1d\n[Install]\nWantedBy=multi-user.target\n";
/// The random value shows each run of Helm.
const CHART_TEMPLATE: &str = "apiVersion: v1
kind: ConfigMap
metadata: {name: banner}
data:
  text: {{ .Values.text | quote }}
  random: {{ randAlphaNum 16 | quote }}
";

struct Orb {
    cluster: Cluster,
    tree: Value,
    /// The value of `approve` that the previous release asked for.
    approval: String,
}

#[test]
fn an_orb_of_the_previous_release_is_taken_over_in_place() {
    let mut orb = Orb::made_by_previous_release();
    let backup = orb.back_up();
    orb.assert_bundle_loads();
    orb.take_over_without_hardening();
    orb.harden();
    orb.restore(&backup);
    orb.finish_rollout_and_remove_old_entries();

    let Cluster { project, machines, .. } = &orb.cluster;
    Current.run(project, "destroy clusters/main/workloads/banner --yes --timeout 2m").exits(0);
    assert_eq!(orb.cluster.kubectl("get cm/banner cm/kept --ignore-not-found -o name"), "configmap/kept\n");
    Current.run(project, &format!("destroy --yes --timeout {}", orb.cluster.timeout())).exits(0);
    assert!(machines.labs().is_empty(), "{:?} are left", machines.names());
}

fn shop(version: &str) -> Value {
    let serve = format!("echo {version} $PASSWORD >/tmp/index.html; trap exit TERM; httpd -f -p 8080 -h /tmp & wait");
    let runtime = json!({
        "image": "localhost/tools:1",
        "command": ["sh", "-c", serve],
        "port": 8080,
        "envFrom": [{"secretRef": {"name": "login"}}],
    });
    let rollout = json!({"blueGreen": {"before": [{"pause": "manual"}]}, "scaleDownDelay": "1s"});
    let secrets = json!({"login": {"PASSWORD": {"secret": "password"}}});
    json!({"kind": "App", "spec": {"replicas": 1, "runtime": runtime, "secrets": secrets, "rollout": rollout}})
}

fn write_config_map(project: &Project, name: &str) {
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"by": "tree"}});
    project.write(&format!("settings/{name}.json"), object.to_string());
}

/// The value of `approve` in a takeoff that has ended at the rollout's pause, with nothing else to wait for.
#[track_caller]
fn approval(takeoff: &Run) -> String {
    let report = takeoff.json();
    assert_eq!(report["waiting"].as_array().unwrap().len(), 1, "{report:#}");
    let reason = report["waiting"][0]["reason"].as_str().unwrap();
    reason.split('`').find_map(|part| part.strip_prefix("approve: ")).expect(reason).to_owned()
}

impl Orb {
    fn made_by_previous_release() -> Self {
        let project = Project::blank().with_shared_artifacts();
        Previous.run(&project, "init").exits(0);
        Previous.set_secret(&project, "password", PASSWORD);
        write_config_map(&project, "kept");
        write_config_map(&project, "pruned");
        project.write("chart/Chart.yaml", "{apiVersion: v2, name: banner, version: 1.0.0}\n");
        project.write("chart/templates/banner.yaml", CHART_TEMPLATE);

        let cluster = Cluster::new(project, Machines::for_orb());
        let mut tree = cluster.tree("1.34.3", 1, 1);
        tree["providers"]["lab"]["spec"]["firewall"] = json!({});
        spec(&mut tree)["backup"] = json!({"directory": cluster.project.scratch("backups")});
        tree["clusters"]["main"]["workloads"] = json!({
            "settings": {"kind": "Manifests", "spec": {"path": "settings"}},
            "banner": {"kind": "HelmRelease", "spec": {"chart": "chart", "values": {"text": "old"}}},
            "shop": shop("v1"),
        });
        let mut this = Self { cluster, tree, approval: String::new() };
        this.apply(Previous, "0.1.0 has made a cluster", 0);
        let Cluster { project, machines, .. } = &this.cluster;
        fs::write(project.scratch("kubeconfig"), Previous.run(project, "kubeconfig").exits(0).stdout).unwrap();

        machines.run(WORKER, &format!("printf '{ORIGINAL}' >{FILE}; chown daemon {FILE}; chmod 640 {FILE}"));
        this.cluster.kubectl("create configmap found");
        write_config_map(project, "found");
        this.tree["providers"]["lab"]["spec"]["pools"]["w"]["host"] = json!({
            "files": {
                FILE: {"content": MANAGED},
                "/etc/app.token": {"content": {"secret": "password"}, "mode": "0600"},
                "/etc/systemd/system/app.service": {"content": UNIT},
            },
            "services": {"app": {"restartOn": "/etc/app.token"}},
            "users": {"ana": {"keys": [machines.host_key(WORKER).trim()]}},
            "sysctl": {"net.ipv4.tcp_fin_timeout": 31},
        });
        *this.workload("shop") = shop("v2");
        this.approval = approval(&this.apply(Previous, "0.1.0 has paused a rollout", 3));
        this.assert_rollout_is_paused();
        this
    }

    fn workload(&mut self, name: &str) -> &mut Value {
        &mut self.tree["clusters"]["main"]["workloads"][name]
    }

    fn commit(&self) {
        self.cluster.project.commit_tree(&format!("{:#}\n", self.tree));
    }

    #[track_caller]
    fn take_off(&self, release: Release, what: &str, code: i32) -> Run {
        let line = format!("takeoff --json --timeout {}", self.cluster.timeout());
        let run = release.run(&self.cluster.project, &line).exits(code);
        self.cluster.note(&format!("{what}\n    {}", run.steps().join("\n    ")));
        run
    }

    #[track_caller]
    fn apply(&self, release: Release, what: &str, code: i32) -> Run {
        self.commit();
        self.take_off(release, what, code)
    }

    #[track_caller]
    fn assert_serves(&self, service: &str, version: &str) {
        let request = format!("get --raw /api/v1/namespaces/default/services/{service}:http/proxy/");
        let ask = || self.cluster.try_kubectl(&request, "");
        let answers = || ask().stdout.trim() == format!("{version} {PASSWORD}");
        assert!(holds_within(TIMEOUT, answers), "{service} does not serve {version}: {}", ask().output());
    }

    #[track_caller]
    fn assert_rollout_is_paused(&self) {
        self.assert_serves("shop", "v1");
        self.assert_serves("shop-preview", "v2");
    }

    /// What the tree has put on the worker and into the cluster.
    fn contents(&self) -> String {
        let host = format!(
            "stat -c '%n %a %U' {FILE} /etc/app.token; cat {FILE} /etc/app.token ~ana/.ssh/authorized_keys
            systemctl show --property MainPID app; sysctl net.ipv4.tcp_fin_timeout"
        );
        let columns = "NAME:.metadata.name,UID:.metadata.uid,DATA:.data";
        let objects = format!("get cm/kept cm/pruned cm/found cm/banner secret/login -o custom-columns={columns}");
        let revisions = self.cluster.kubectl("get secrets -l owner=helm -o name");
        self.cluster.machines.run(WORKER, &host) + &self.cluster.kubectl(&objects) + &revisions
    }

    /// A text that changes when a pod, a kubelet or a containerd restarts.
    fn processes(&self) -> String {
        let columns = "NAME:.metadata.name,UID:.metadata.uid,RESTARTS:.status.containerStatuses[*].restartCount";
        let units = self.cluster.machines.on_all("systemctl show --property MainPID kubelet containerd");
        self.cluster.kubectl(&format!("get pods -A -o custom-columns={columns}")) + &units.concat()
    }

    /// Returns the name of a backup that has the ConfigMap `before`, and lacks `after`.
    fn back_up(&self) -> String {
        self.cluster.kubectl("create configmap before");
        Previous.run(&self.cluster.project, "backup").exits(0);
        self.cluster.kubectl("create configmap after");
        let listed = Previous.run(&self.cluster.project, "backup --list --json").exits(0).json();
        listed[0]["name"].as_str().unwrap().to_owned()
    }

    fn assert_bundle_loads(&self) {
        let project = &self.cluster.project;
        let (file, cache) = (project.scratch("bundle.tar"), project.scratch("loaded"));
        let made = Previous.run(project, &format!("bundle --json {}", file.display())).exits(0).json();
        let load = format!("bundle --json --load {} --cache-dir {}", file.display(), cache.display());
        let loaded = Current.run(project, &load).exits(0).json();
        assert_eq!(loaded["items"], made["items"]);
        assert!(made["items"].to_string().contains("kubelet"), "{made:#}");
        for item in made["items"].as_array().unwrap() {
            let found = fs::metadata(cache.join(item["path"].as_str().unwrap())).unwrap();
            assert_eq!(item["size"], found.len());
        }
        fs::remove_file(file).and_then(|()| fs::remove_dir_all(cache)).unwrap();
        self.cluster.note("the old bundle has loaded");
    }

    /// Puts the hardening off in the way that the changelog gives, while the old daemon is left running.
    fn take_over_without_hardening(&mut self) {
        let old_replies = Replies::of(Previous, &self.cluster, MANAGED);
        let old_daemon = Daemon::start(Previous, &self.cluster.project);
        let served = old_daemon.served();
        let (contents, processes) = (self.contents(), self.processes());

        Previous.run(&self.cluster.project, "pause").exits(0);
        Current.run(&self.cluster.project, "validate").exits(0).says("commit `hardening: false`");
        Current.run(&self.cluster.project, "status").exits(0).says("paused");
        spec(&mut self.tree)["hardening"] = json!(false);
        for pool in ["cp", "w"] {
            self.tree["providers"]["lab"]["spec"]["pools"][pool]["rollout"] = json!({"settleTime": "5s"});
        }
        self.commit();
        let project = &self.cluster.project;
        Current.run(project, "resume").exits(0);
        assert_eq!(approval(&self.take_off(Current, "taken over", 3)), self.approval);
        self.assert_is_harmless(old_daemon);

        Replies::of(Current, &self.cluster, MANAGED).assert_has_fields_of(&old_replies);
        assert_eq!(Current.run(project, "secret get password").exits(0).stdout, PASSWORD);
        Current.run(project, "kubeconfig main --for 1h").exits(0).says("client-key-data");
        Current.run(project, "history --json --since 1d").exits(0).says("write /etc/app.token");
        let daemon = Daemon::start(Current, project);
        daemon.assert_serves_all_of(&served);
        daemon.stop();
        self.assert_rollout_is_paused();
        assert_eq!(self.contents(), contents);
        assert_eq!(self.processes(), processes);
        self.cluster.note("the replies have their fields, and nothing has restarted");
    }

    /// The old daemon would repair the drift if it still acted.
    fn assert_is_harmless(&self, old_daemon: Daemon) {
        let Cluster { project, machines, .. } = &self.cluster;
        old_daemon.wait_for_error(TOO_NEW);
        let refs = project.refs();
        machines.write(WORKER, FILE, "drift");
        old_daemon.pass_rounds();
        old_daemon.stop();
        for command in ["status", "pause"] {
            Previous.run(project, command).exits(1).says(TOO_NEW);
        }
        assert_eq!(machines.read(WORKER, FILE).as_deref(), Some("drift"));
        assert_eq!(project.refs(), refs);
        assert_eq!(targets(&self.take_off(Current, "the drift is repaired", 3).steps(), FILE), [WORKER]);
    }

    fn harden(&mut self) {
        let contents = self.contents();
        spec(&mut self.tree).as_object_mut().unwrap().remove("hardening");
        let takeoff = self.apply(Current, "hardened in the middle of the rollout", 3);
        assert_eq!(approval(&takeoff), self.approval);
        let steps = takeoff.steps();
        assert_eq!(targets(&steps, "encrypt the existing Secrets"), ["hardening"], "{steps:#?}");
        assert_eq!(targets(&steps, "drain").iter().filter(|target| **target == WORKER).count(), 1, "{steps:#?}");
        self.assert_rollout_is_paused();
        assert_eq!(self.contents(), contents);
        // Nodes keep the system's containerd until their next version.
        let runtimes =
            self.cluster.machines.on_all("readlink /proc/$(systemctl show -p MainPID --value containerd)/exe");
        assert_eq!(runtimes, ["/usr/bin/containerd\n"; 2]);
    }

    /// The backup has no key for Secrets, and is from before the hardening.
    fn restore(&self, backup: &str) {
        let project = &self.cluster.project;
        Current.run(project, "backup main --timeout 3m").exits(0);
        Current.run(project, &format!("restore main --yes --from {backup} --gone nobody")).exits(2).says("nobody");
        let listed = Current.run(project, "backup --list --json").exits(0).json();
        let is_listed = listed.as_array().unwrap().iter().any(|line| line["name"] == backup && line["own"] == true);
        assert!(is_listed, "{backup} is not in {listed:#}");
        Current.run(project, &format!("restore --yes --from {backup} --timeout {}", self.cluster.timeout())).exits(0);
        self.cluster.note("the old backup is restored");
    }

    /// Each change here needs a record that the previous release wrote.
    fn finish_rollout_and_remove_old_entries(&mut self) {
        self.workload("shop")["spec"]["rollout"]["approve"] = json!(self.approval);
        self.workload("banner")["spec"]["values"]["text"] = json!("new");
        let host = &mut self.tree["providers"]["lab"]["spec"]["pools"]["w"]["host"];
        host["files"].as_object_mut().unwrap().remove(FILE);
        host.as_object_mut().unwrap().remove("users");
        let cluster = &self.cluster;
        cluster.project.git(&["rm", "--quiet", "settings/pruned.json", "settings/found.json"]);
        self.apply(Current, "the rollout has ended", 0);

        self.assert_serves("shop", "v2");
        assert_eq!(cluster.kubectl("get deployments -o name"), "deployment.apps/shop\n");
        let names = cluster.kubectl("get configmaps -o jsonpath={.items[*].metadata.name}");
        assert_eq!(names, "banner before found kept kube-root-ca.crt");
        assert_eq!(cluster.kubectl("get configmap banner -o jsonpath={.data.text}"), "new");
        assert_eq!(cluster.kubectl("get secrets -l owner=helm -o jsonpath={.items[*].metadata.labels.version}"), "1 2");
        let file = cluster.machines.run(WORKER, &format!("stat -c '%a %U' {FILE}; cat {FILE}"));
        assert_eq!(file, format!("640 daemon\n{ORIGINAL}"));
        assert!(!cluster.machines.succeeds(WORKER, "grep -q ssh- ~ana/.ssh/authorized_keys"), "ana keeps her key");
        assert_eq!(cluster.ready_nodes(), ["lab-cp-1", WORKER]);
        cluster.assert_settled();
    }
}
