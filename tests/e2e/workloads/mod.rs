//! Workloads on an ExternalCluster that is a real API server, etcd and controller manager.

mod apps;
mod charts;
mod external;
mod fencing;
mod fields;
mod flux;
mod handover;
mod helm;
mod losses;
mod manifests;
mod order;
mod pruning;
mod quota;
mod random_edits;
mod reverts;
mod rollouts;
mod secrets;

use std::ops::Deref;
use std::time::Duration;

use orbiter_testkit::control_plane::ControlPlane;
use orbiter_testkit::project::{Project, Run, holds_within};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(40);

/// An orb on the shared cluster, with its own checkout and namespace. In all text given to it, `NS` is the namespace.
struct Orb {
    project: Project,
    cluster: &'static ControlPlane,
    /// The namespace, which is also the name of the user in the orb's kubeconfig.
    namespace: String,
}

impl Deref for Orb {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Orb {
    fn new() -> Self {
        let orb = Self::without_namespace();
        orb.cluster.add_namespace(&orb.namespace);
        orb
    }

    /// An orb that has converged on the workload `base`, which holds these objects.
    fn with_objects(objects: &[&str]) -> Self {
        let orb = Self::new();
        orb.file("base/all.yml", &objects.concat());
        orb.deploy(&[&folder("base")]);
        orb
    }

    fn without_namespace() -> Self {
        Self::of(Project::empty())
    }

    /// A second orb for a test. It has no namespace, and an identity of its own.
    fn another() -> Self {
        Self::of(Project::new(Project::EMPTY))
    }

    fn of(project: Project) -> Self {
        let cluster = ControlPlane::shared();
        let orb = Self { project, cluster, namespace: cluster.new_user() };
        orb.set_secret("kubeconfig", cluster.kubeconfig(&orb.namespace).to_string());
        orb
    }

    fn fill(&self, text: &str) -> String {
        text.replace("NS", &self.namespace)
    }

    fn file(&self, path: &str, content: &str) {
        self.write(path, self.fill(content));
    }

    /// Commits a tree with these workloads, each a line of flow YAML.
    fn workloads(&self, workloads: &[&str]) {
        self.workloads_discarding("", workloads);
    }

    /// Like `workloads`, with these entries in the cluster's `discard`.
    fn workloads_discarding(&self, entries: &str, workloads: &[&str]) {
        let discard = if entries.is_empty() { String::new() } else { format!("discard: [{}], ", self.fill(entries)) };
        let cluster = format!("kind: ExternalCluster, {discard}spec: {{kubeconfig: {{secret: kubeconfig}}}}");
        let workloads = self.fill(&workloads.join(",\n      "));
        let main = format!("{{{cluster}, workloads: {{\n      {workloads}}}}}");
        self.commit_tree(&format!("kind: Orb\nname: demo\nclusters:\n  main: {main}\n"));
    }

    fn takeoff(&self) -> Run {
        self.run(&["takeoff", "--json", "--timeout", "40s"])
    }

    /// Stops a takeoff once it has logged `wait`, which it does when that has lasted 2 s.
    #[track_caller]
    fn stop_takeoff_at(&self, wait: &str) -> Run {
        let mut takeoff = self.start(&mut self.command(&["takeoff"]));
        takeoff.wait_until_it_says(&self.fill(wait), TIMEOUT);
        takeoff.terminate();
        Run { code: takeoff.wait(TIMEOUT), stdout: String::new(), stderr: takeoff.log() }
    }

    /// The actions of a takeoff that converges.
    #[track_caller]
    fn converge(&self) -> Vec<String> {
        let report = self.takeoff().exits(0).json();
        let steps = report["steps"].as_array().expect("a list");
        let actions = steps.iter().map(|step| step["action"].as_str().expect("text"));
        actions.map(|action| action.replace(&self.namespace, "NS")).collect()
    }

    /// Commits these workloads, and returns the actions of a takeoff that converges on them.
    #[track_caller]
    fn deploy(&self, workloads: &[&str]) -> Vec<String> {
        self.workloads(workloads);
        self.converge()
    }

    /// Every request of this orb so far, as `VERB URI`.
    fn requests(&self) -> Vec<String> {
        self.cluster.requests(&self.namespace)
    }

    fn plan(&self) -> Run {
        self.run(&["plan"])
    }

    /// Asserts that a takeoff converges without a write, and returns how many requests it made.
    #[track_caller]
    fn stays_converged(&self) -> usize {
        let before = self.requests().len();
        assert_eq!(self.converge(), [""; 0]);
        let requests = self.requests().split_off(before);
        assert!(!requests.is_empty() && requests.iter().all(|it| is_read(it)), "{requests:#?}");
        requests.len()
    }

    #[track_caller]
    fn apply(&self, manifests: &str) {
        self.cluster.apply(&self.namespace, &self.fill(manifests));
    }

    /// Applies a CustomResourceDefinition and waits until it is served. `kubectl wait` fails while it has no conditions.
    #[track_caller]
    fn define(&self, name: &str, definition: &str) {
        self.apply(definition);
        let path = self.fill(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}"));
        let conditions = || self.cluster.read(&path)["status"]["conditions"].as_array().cloned().unwrap_or_default();
        let is_established = || conditions().iter().any(|it| it["type"] == "Established" && it["status"] == "True");
        assert!(holds_within(TIMEOUT, is_established), "{name}: {:?}", conditions());
    }

    #[track_caller]
    fn get(&self, what: &str) -> Value {
        self.cluster.get(&self.namespace, &self.fill(what))
    }

    #[track_caller]
    fn uid(&self, what: &str) -> String {
        let object = self.get(what);
        assert!(object["metadata"]["deletionTimestamp"].is_null(), "{what} is being deleted");
        object["metadata"]["uid"].as_str().unwrap_or_else(|| panic!("there is no {what}")).to_owned()
    }

    /// The encoded value of `key` in each Secret of the namespace, in the order of their names.
    fn secret_values(&self, key: &str) -> Vec<String> {
        let secrets = self.get("secrets")["items"].as_array().cloned().unwrap_or_default();
        secrets.iter().filter_map(|secret| Some(secret["data"][key].as_str()?.to_owned())).collect()
    }

    /// Runs kubectl or helm in the namespace. The arguments must hold no space.
    #[track_caller]
    fn by_hand(&self, line: &str) -> Run {
        let line = self.fill(&format!("{line} --namespace NS"));
        let words: Vec<_> = line.split(' ').collect();
        self.cluster.run(words[0], &words[1..], "").exits(0)
    }

    /// Runs `orbiter` and marks its pods as ready meanwhile. `also` stands in for any other controller.
    fn run_with_pods(&self, arguments: &[&str], also: impl Fn()) -> Run {
        std::thread::scope(|scope| {
            let run = scope.spawn(|| self.run(arguments));
            while !run.is_finished() {
                self.cluster.make_pods_ready(&self.namespace);
                also();
                std::thread::sleep(Duration::from_millis(200));
            }
            run.join().expect("orbiter runs")
        })
    }

    /// The output of a takeoff that converges once its pods are ready.
    #[track_caller]
    fn converge_with_pods(&self) -> String {
        self.run_with_pods(&["takeoff", "--timeout", "40s"], || ()).exits(0).output()
    }

    #[track_caller]
    fn wait_for(&self, what: &str, condition: impl Fn(&Value) -> bool) {
        assert!(holds_within(TIMEOUT, || condition(&self.get(what))), "{}", self.get(what));
    }
}

fn is_read(request: &str) -> bool {
    request.starts_with("get ") || request.starts_with("list ") || request.contains("dryRun=All")
}

/// A `Manifests` workload for the folder of its name, which does not wait for pods.
fn folder(name: &str) -> String {
    format!("{name}: {{kind: Manifests, spec: {{path: {name}, namespace: NS, wait: false}}}}")
}

fn config_map(name: &str, data: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{{data}}}}}\n")
}

fn claim(name: &str) -> String {
    let spec = "{accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";
    format!("---\napiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {{name: {name}}}\nspec: {spec}\n")
}

/// `spec` and `container` are further entries, in flow YAML.
fn deployment(name: &str, spec: &str, container: &str) -> String {
    let labels = format!("{{app: {name}}}");
    let template =
        format!("{{metadata: {{labels: {labels}}}, spec: {{containers: [{{name: main, image: web, {container}}}]}}}}");
    let spec = format!("{{selector: {{matchLabels: {labels}}}, template: {template}, {spec}}}");
    format!("---\napiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: {name}}}\nspec: {spec}\n")
}

/// A class whose claims stay pending until a pod uses them.
const STORAGE_CLASS: &str = "
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: NS}
provisioner: example.org/disk
volumeBindingMode: WaitForFirstConsumer
";

/// Defines `Widget` in the group `NS.example.org`, with no schema.
const WIDGETS: &str = "---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.NS.example.org}
spec:
  group: NS.example.org
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";
const WIDGET: &str =
    "---\n{apiVersion: NS.example.org/v1, kind: Widget, metadata: {name: one}, spec: {shape: {sides: 3}}}\n";
