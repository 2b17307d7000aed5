//! A thousand objects on a real API server, against `kubectl apply --server-side`.

use orbiter_testkit::control_plane::ControlPlane;
use orbiter_testkit::project::Project;
use serde_json::{Value, json};

use crate::figures::{Figure, FigureTarget, medians, seconds};
use crate::hosts::{converged_takeoff, takeoff};

const COUNT: usize = 1000;

pub fn run() -> Vec<Figure> {
    let cluster = ControlPlane::shared();
    let [kubectl_first, kubectl_again, first, again] = medians(5, |run| {
        let (theirs, ours) = (format!("kubectl-{run}"), format!("orbiter-{run}"));
        let project = project(&json!({"kind": "Orb", "name": "test"}), &ours, COUNT);
        let file = project.dir().join("objects.yml").display().to_string();
        cluster.run("kubectl", &["create", "namespace", &theirs], "").exits(0);
        let apply = ["apply", "--server-side", "--namespace", &theirs, "--filename", &file];
        let kubectl = || seconds(|| drop(cluster.run("kubectl", &apply, "").exits(0)));
        // The controllers work on after a first apply, which would count against whatever is timed next.
        let settled = |seconds: f64, namespace: &str| {
            let wait = ["wait", "deployments", "--all", "--for=condition=Available", "--timeout=2m", "-n", namespace];
            cluster.run("kubectl", &wait, "").exits(0);
            seconds
        };
        let times =
            [settled(kubectl(), &theirs), kubectl(), settled(takeoff(&project), &ours), converged_takeoff(&project)];
        for namespace in [theirs, ours] {
            let list = format!("get configmaps,serviceaccounts,services,deployments -n {namespace} -l app -o name");
            let list = cluster.run("kubectl", &list.split(' ').collect::<Vec<_>>(), "").exits(0);
            assert_eq!(list.stdout.lines().count(), COUNT);
        }
        times
    });
    vec![
        Figure::ratio("kubectl / converged takeoff, 1,000 objects", kubectl_again, again, FigureTarget::AtLeast(10.0)),
        Figure::ratio("kubectl / first takeoff, 1,000 objects", kubectl_first, first, FigureTarget::AtLeast(2.0)),
    ]
}

/// A checkout of `tree`, with a cluster added that has `count` objects in a new namespace.
pub fn project(tree: &Value, namespace: &str, count: usize) -> Project {
    let (cluster, project) = (ControlPlane::shared(), Project::new("kind: Orb\nname: test\n"));
    cluster.run("kubectl", &["create", "namespace", namespace], "").exits(0);
    project.set_secret("kubeconfig", cluster.kubeconfig("admin").to_string());
    let document = |number| format!("---\n{}", serde_saphyr::to_string(&object(number)).expect("plain data"));
    project.write("objects.yml", (0..count).map(document).collect::<String>());
    // kubectl does not wait for objects to become ready either.
    let workload = json!({"kind": "Manifests", "spec": {"path": "objects.yml", "namespace": namespace, "wait": false}});
    let spec = json!({"kubeconfig": {"secret": "kubeconfig"}});
    let mut tree = tree.clone();
    tree["clusters"] = json!({"main": {"kind": "ExternalCluster", "spec": spec, "workloads": {"all": workload}}});
    project.commit_tree(&format!("{tree:#}"));
    project
}

/// Of every ten, one each is a Deployment, a Service and a ServiceAccount, and the rest are ConfigMaps.
fn object(number: usize) -> Value {
    let labels = json!({"app": format!("app-{}", number / 10)});
    let metadata = json!({"name": format!("object-{number}"), "labels": labels});
    match number % 10 {
        0 => {
            let container = json!({"name": "web", "image": "localhost/web:1", "ports": [{"containerPort": 8080}]});
            let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
            // There is no kubelet to run pods.
            let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": template});
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})
        }
        1 => {
            let spec = json!({"selector": labels, "ports": [{"port": 8080}]});
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
        }
        2 => json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        _ => {
            let data = json!({"mode": "production", "settings": format!("setting = {number}\n").repeat(10)});
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
        }
    }
}
