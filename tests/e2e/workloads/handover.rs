//! `detach` and `adopt` on workloads.

use super::helm::write_chart;
use super::*;

const RELEASE: &str = "shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}";

fn with(switch: &str, workload: &str) -> String {
    workload.replacen("{kind:", &format!("{{{switch}: true, kind:"), 1)
}

/// Applies a manifest as another tool would.
fn apply_as(orb: &Orb, manager: &str, manifest: &str) {
    let arguments = ["apply", "--server-side", "--field-manager", manager, "--namespace", &orb.namespace, "-f", "-"];
    orb.cluster.run("kubectl", &arguments, manifest).exits(0);
}

fn marked(name: &str, metadata: &str) -> String {
    format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}, {metadata}}}, data: {{color: old}}}}")
}

#[test]
fn a_detached_workload_keeps_its_uids_and_takes_a_plain_kubectl_apply() {
    let manifests = |color: &str, replicas: u8| {
        config_map("settings", &format!("color: {color}")) + &deployment("web", &format!("replicas: {replicas}"), "")
    };
    let orb = Orb::with_objects(&[&manifests("red", 0)]);
    let uids = || ["configmap/settings", "deployment/web"].map(|what| orb.uid(what));
    let (before, template) = (uids(), orb.get("deployment/web")["spec"].clone());

    orb.file("base/all.yml", &manifests("ignored", 0));
    assert!(orb.deploy(&[&with("detach", &folder("base"))]).contains(&"detach Deployment NS/web".to_owned()));
    orb.run(&["status"]).exits(0).says("detached");
    orb.stays_converged();
    let both = orb.by_hand("kubectl get configmap/settings deployment/web --show-managed-fields --output=yaml").stdout;
    assert!(!both.contains("orbiter") && both.contains("color: red"), "{both}");
    assert_eq!(orb.get("deployment/web")["spec"], template);

    for (options, color, replicas) in [(&["--server-side"][..], "green", 1), (&[], "blue", 2)] {
        let arguments = [&["apply", "--namespace", &orb.namespace, "-f", "-"], options].concat();
        orb.cluster.run("kubectl", &arguments, &manifests(color, replicas)).exits(0);
        orb.stays_converged();
        assert_eq!(orb.get("configmap/settings")["data"]["color"], color);
    }
    orb.run(&["destroy", "--yes"]).exits(0);
    orb.workloads(&[]);
    orb.stays_converged();
    assert_eq!(uids(), before);
}

#[test]
fn a_detached_release_stays_with_helm_and_keeps_its_namespace() {
    let orb = Orb::without_namespace();
    write_chart(&orb, "1.0.0");
    let workspace = "NS: {kind: Workspace}";
    orb.deploy(&[workspace, RELEASE]);
    let uid = orb.uid("deployment/shop");
    orb.workloads(&[&with("destroy", workspace), &with("detach", RELEASE)]);
    orb.takeoff().exits(3).says("detach the release").says("the detached workload shop");
    orb.deploy(&[workspace]);
    orb.by_hand(&format!("helm upgrade shop {} --set color=green", orb.dir().join("chart").display()));
    orb.stays_converged();
    assert_eq!((orb.uid("deployment/shop"), &orb.get("configmap/shop")["data"]["color"]), (uid, &"green".into()));
}

#[test]
fn a_definition_stays_for_the_objects_of_a_detached_workload() {
    let orb = Orb::new();
    orb.file("kinds/all.yml", WIDGETS);
    orb.file("widgets/all.yml", WIDGET);
    orb.deploy(&[&folder("kinds"), &folder("widgets")]);
    let uid = orb.uid("widgets.NS.example.org/one");
    orb.deploy(&[&folder("kinds"), &with("detach", &folder("widgets"))]);
    orb.workloads(&[&with("destroy", &folder("kinds")), &with("detach", &folder("widgets"))]);
    orb.takeoff().exits(3).says("the detached workload widgets");
    assert_eq!(orb.uid("widgets.NS.example.org/one"), uid);
}

#[test]
fn an_app_is_detached_only_between_rollouts() {
    let orb = Orb::new();
    let app = |image: &str| {
        let rollout = "{scaleDownDelay: 0s, blueGreen: {before: [{pause: manual}]}}";
        let spec = format!("namespace: NS, runtime: {{image: {image}, port: 80}}, rollout: {rollout}");
        format!("shop: {{kind: App, spec: {{{spec}}}}}")
    };
    orb.workloads(&[&app("v1")]);
    orb.converge_with_pods();
    let uid = orb.uid("deployment/shop");
    orb.workloads(&[&app("v2")]);
    orb.run_with_pods(&["takeoff", "--json", "--timeout", "40s"], || ()).exits(3).says("it is paused");

    orb.workloads(&[&with("detach", &app("v2"))]);
    assert!(orb.takeoff().exits(3).says("its rollout is under way").steps().is_empty());
    orb.workloads(&[&app("v1")]);
    orb.converge_with_pods();
    assert!(orb.deploy(&[&with("detach", &app("v1"))]).contains(&"detach Deployment NS/shop".to_owned()));
    orb.workloads(&[]);
    orb.stays_converged();
    assert_eq!(orb.uid("deployment/shop"), uid);
}

#[test]
fn objects_of_flux_and_argo_cd_block_until_they_are_adopted() {
    let orb = Orb::new();
    let owned = [
        ("a", "Flux", "kustomize-controller", "labels: {kustomize.toolkit.fluxcd.io/name: apps}"),
        ("b", "Flux", "helm-controller", "labels: {helm.toolkit.fluxcd.io/name: apps}"),
        ("c", "Argo CD", "other", "annotations: {argocd.argoproj.io/tracking-id: 'apps:/ConfigMap:ns/c'}"),
        ("d", "Argo CD", "argocd-controller", "labels: {app.kubernetes.io/instance: apps}"),
    ];
    for (name, _, manager, metadata) in owned {
        apply_as(&orb, manager, &marked(name, metadata));
        orb.file(&format!("{name}/all.yml"), &(config_map(name, "color: new") + &config_map(&format!("{name}2"), "")));
    }
    let commit = |workloads: [String; 4]| orb.workloads(&workloads.each_ref().map(String::as_str));
    let objects = || owned.map(|(name, ..)| orb.get(&format!("configmap/{name}")));
    let before = objects();
    commit(owned.map(|(name, ..)| folder(name)));
    let run = orb.takeoff().exits(3);
    assert!(run.steps().is_empty() && objects() == before);
    owned.iter().fold(run, |run, (name, tool, ..)| run.says(&format!("/{name} belongs to {tool}")));

    commit(owned.map(|(name, ..)| with("adopt", &folder(name))));
    assert!(orb.converge().contains(&"adopt ConfigMap NS/a from Flux".to_owned()));
    for (old, new) in before.iter().zip(objects()) {
        assert_eq!((&new["metadata"]["uid"], &new["data"]["color"]), (&old["metadata"]["uid"], &"new".into()));
    }
    commit(owned.map(|(name, ..)| folder(name)));
    orb.stays_converged();
}

#[test]
fn another_orb_adopts_objects_and_a_release_and_the_first_neither_fights_nor_prunes() {
    let first = Orb::new();
    let second = Orb { namespace: first.namespace.clone(), ..Orb::another() };
    for orb in [&first, &second] {
        write_chart(orb, "1.0.0");
        orb.file("own/all.yml", &config_map("own", "color: red"));
        orb.workloads(&[&with("adopt", &folder("own")), &with("adopt", RELEASE)]);
    }
    // A chart that Argo CD rendered has no release.
    apply_as(&first, "argocd-controller", &marked("shop", "labels: {app.kubernetes.io/instance: apps}"));
    let uid = first.uid("configmap/shop");
    first.converge();
    assert!(second.converge().contains(&"adopt the release NS/shop from another orb".to_owned()));

    let refused = first.takeoff().exits(3).says("another orb has adopted ConfigMap").says("adopted the release");
    assert_eq!(refused.steps(), [""; 0]);
    first.deploy(&[]);
    assert_eq!(second.converge(), [""; 0]);
    assert_eq!(second.uid("configmap/shop"), uid);
}
