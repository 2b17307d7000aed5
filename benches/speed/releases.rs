//! Thirty converged Helm releases on a real API server, against `helm upgrade --install` of each.

use orbiter_testkit::control_plane::ControlPlane;
use orbiter_testkit::project::Project;
use serde_json::{Map, json};

use crate::figures::{Figure, FigureTarget, medians, seconds, timed};
use crate::hosts::converged_takeoff;

const COUNT: usize = 30;
const THEIRS: &str = "releases-helm";
const OURS: &str = "releases-orbiter";

pub fn run() -> Vec<Figure> {
    let (cluster, project) = (ControlPlane::shared(), Project::new("kind: Orb\nname: releases\n"));
    let chart = project.dir().join("web").display().to_string();
    cluster.run("helm", &["create", &chart], "").exits(0);
    for namespace in [THEIRS, OURS] {
        cluster.run("kubectl", &["create", "namespace", namespace], "").exits(0);
    }
    project.set_secret("kubeconfig", cluster.kubeconfig("admin").to_string());
    let names: Vec<_> = (0..COUNT).map(|number| format!("release-{number}")).collect();
    // There is no kubelet to run pods.
    let spec = json!({"chart": "web", "namespace": OURS, "values": {"replicaCount": 0}});
    let workloads: Map<_, _> =
        names.iter().map(|name| (name.clone(), json!({"kind": "HelmRelease", "spec": spec}))).collect();
    let main =
        json!({"kind": "ExternalCluster", "spec": {"kubeconfig": {"secret": "kubeconfig"}}, "workloads": workloads});
    let tree = json!({"kind": "Orb", "name": "releases", "clusters": {"main": main}});
    let helm = || {
        for name in &names {
            let upgrade = ["upgrade", "--install", name, &chart, "--namespace", THEIRS, "--set", "replicaCount=0"];
            cluster.run("helm", &upgrade, "").exits(0).says("STATUS: deployed");
        }
    };

    eprintln!("installing {COUNT} releases with each tool");
    helm();
    project.apply_tree(&format!("{tree:#}")).exits(0);
    for namespace in [THEIRS, OURS] {
        let deployments = cluster.get(namespace, "deployments");
        assert_eq!(deployments["items"].as_array().map(Vec::len), Some(COUNT), "in {namespace}");
    }

    let [by_helm, edited, takeoff, plan] = medians(5, |run| {
        eprintln!("run {}", run + 1);
        project.commit_tree(&format!("# edit {run}\n{tree:#}"));
        [seconds(helm), converged_takeoff(&project), converged_takeoff(&project), converged_plan(&project)]
    });
    vec![
        Figure::ratio("helm / converged takeoff, 30 releases", by_helm, takeoff, FigureTarget::AtLeast(10.0)),
        Figure::ratio("helm / plan, 30 releases", by_helm, plan, FigureTarget::AtLeast(10.0)),
        Figure::ratio(
            "helm / the first takeoff after an edit that changes no release",
            by_helm,
            edited,
            FigureTarget::None,
        ),
    ]
}

fn converged_plan(project: &Project) -> f64 {
    let (seconds, run) = timed(&mut project.command(&["plan", "--check", "--json"]));
    assert!(run.steps().is_empty(), "{}", run.output());
    seconds
}
