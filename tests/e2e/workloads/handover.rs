use super::helm::write_chart;
use super::*;

const RELEASE: &str = "shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}";

fn with(switch: &str, workload: &str) -> String {
    workload.replacen("{kind:", &format!("{{{switch}: true, kind:"), 1)
}

/// Applies a manifest as another tool would.
fn apply_as(site: &Site, manager: &str, manifest: &str) {
    let arguments = ["apply", "--server-side", "--field-manager", manager, "--namespace", &site.namespace, "-f", "-"];
    site.cluster.run("kubectl", &arguments, manifest).exits(0);
}

fn marked(name: &str, metadata: &str) -> String {
    format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}, {metadata}}}, data: {{color: old}}}}")
}

#[test]
fn a_detached_workload_keeps_its_uids_and_takes_a_plain_kubectl_apply() {
    let site = Site::new();
    let manifests = |color: &str, replicas: u8| {
        config_map("settings", &format!("color: {color}")) + &deployment("web", &format!("replicas: {replicas}"), "")
    };
    site.file("shop/all.yml", &manifests("red", 0));
    site.workloads(&[&folder("shop")]);
    site.converge();
    let uids = || ["configmap/settings", "deployment/web"].map(|what| site.uid(what));
    let (before, template) = (uids(), site.get("deployment/web")["spec"].clone());

    site.file("shop/all.yml", &manifests("ignored", 0));
    site.workloads(&[&with("detach", &folder("shop"))]);
    assert!(site.converge().contains(&"detach Deployment NS/web".to_owned()));
    site.run(&["status"]).exits(0).says("detached");
    site.stays_converged();
    let both = site.by_hand("kubectl get configmap/settings deployment/web --show-managed-fields --output=yaml").stdout;
    assert!(!both.contains("orbiter") && both.contains("color: red"), "{both}");
    assert_eq!(site.get("deployment/web")["spec"], template);

    for (options, color, replicas) in [(&["--server-side"][..], "green", 1), (&[], "blue", 2)] {
        let arguments = [&["apply", "--namespace", &site.namespace, "-f", "-"], options].concat();
        site.cluster.run("kubectl", &arguments, &manifests(color, replicas)).exits(0);
        site.stays_converged();
        assert_eq!(site.get("configmap/settings")["data"]["color"], color);
    }
    site.run(&["destroy", "--yes"]).exits(0);
    site.workloads(&[]);
    site.stays_converged();
    assert_eq!(uids(), before);
}

#[test]
fn a_detached_release_stays_with_helm_and_keeps_its_namespace() {
    let site = Site::without_namespace();
    write_chart(&site, "1.0.0");
    let workspace = "NS: {kind: Workspace}";
    site.workloads(&[workspace, RELEASE]);
    site.converge();
    let uid = site.uid("deployment/shop");
    site.workloads(&[&with("destroy", workspace), &with("detach", RELEASE)]);
    site.takeoff().exits(3).says("detach the release").says("the detached workload shop");
    site.workloads(&[workspace]);
    site.converge();
    site.by_hand(&format!("helm upgrade shop {} --set color=green", site.dir().join("chart").display()));
    site.stays_converged();
    assert_eq!((site.uid("deployment/shop"), &site.get("configmap/shop")["data"]["color"]), (uid, &"green".into()));
}

#[test]
fn a_definition_stays_for_the_objects_of_a_detached_workload() {
    let site = Site::new();
    site.file("kinds/all.yml", WIDGETS);
    site.file("widgets/all.yml", WIDGET);
    site.workloads(&[&folder("kinds"), &folder("widgets")]);
    site.converge();
    let uid = site.uid("widgets.NS.example.org/one");
    site.workloads(&[&folder("kinds"), &with("detach", &folder("widgets"))]);
    site.converge();
    site.workloads(&[&with("destroy", &folder("kinds")), &with("detach", &folder("widgets"))]);
    site.takeoff().exits(3).says("the detached workload widgets");
    assert_eq!(site.uid("widgets.NS.example.org/one"), uid);
}

#[test]
fn an_app_is_detached_only_between_rollouts() {
    let site = Site::new();
    let app = |image: &str| {
        let rollout = "{scaleDownDelay: 0s, blueGreen: {before: [{pause: manual}]}}";
        let spec = format!("namespace: NS, runtime: {{image: {image}, port: 80}}, rollout: {rollout}");
        format!("shop: {{kind: App, spec: {{{spec}}}}}")
    };
    site.workloads(&[&app("v1")]);
    site.converge_with_pods();
    let uid = site.uid("deployment/shop");
    site.workloads(&[&app("v2")]);
    site.run_with_pods(&["takeoff", "--json", "--timeout", "40s"], || ()).exits(3).says("it is paused");

    site.workloads(&[&with("detach", &app("v2"))]);
    assert!(site.takeoff().exits(3).says("its rollout is under way").steps().is_empty());
    site.workloads(&[&app("v1")]);
    site.converge_with_pods();
    site.workloads(&[&with("detach", &app("v1"))]);
    assert!(site.converge().contains(&"detach Deployment NS/shop".to_owned()));
    site.workloads(&[]);
    site.stays_converged();
    assert_eq!(site.uid("deployment/shop"), uid);
}

#[test]
fn objects_of_flux_and_argo_cd_block_until_they_are_adopted() {
    let site = Site::new();
    let owned = [
        ("a", "Flux", "kustomize-controller", "labels: {kustomize.toolkit.fluxcd.io/name: apps}"),
        ("b", "Flux", "helm-controller", "labels: {helm.toolkit.fluxcd.io/name: apps}"),
        ("c", "Argo CD", "other", "annotations: {argocd.argoproj.io/tracking-id: 'apps:/ConfigMap:ns/c'}"),
        ("d", "Argo CD", "argocd-controller", "labels: {app.kubernetes.io/instance: apps}"),
    ];
    for (name, _, manager, metadata) in owned {
        apply_as(&site, manager, &marked(name, metadata));
        site.file(&format!("{name}/all.yml"), &(config_map(name, "color: new") + &config_map(&format!("{name}2"), "")));
    }
    let commit = |workloads: [String; 4]| site.workloads(&workloads.each_ref().map(String::as_str));
    let objects = || owned.map(|(name, ..)| site.get(&format!("configmap/{name}")));
    let before = objects();
    commit(owned.map(|(name, ..)| folder(name)));
    let run = site.takeoff().exits(3);
    assert!(run.steps().is_empty() && objects() == before);
    owned.iter().fold(run, |run, (name, tool, ..)| run.says(&format!("/{name} belongs to {tool}")));

    commit(owned.map(|(name, ..)| with("adopt", &folder(name))));
    assert!(site.converge().contains(&"adopt ConfigMap NS/a from Flux".to_owned()));
    for (old, new) in before.iter().zip(objects()) {
        assert_eq!((&new["metadata"]["uid"], &new["data"]["color"]), (&old["metadata"]["uid"], &"new".into()));
    }
    commit(owned.map(|(name, ..)| folder(name)));
    site.stays_converged();
}

#[test]
fn another_orb_adopts_objects_and_a_release_and_the_first_neither_fights_nor_prunes() {
    let first = Site::new();
    let second = Site { namespace: first.namespace.clone(), ..Site::without_namespace() };
    for site in [&first, &second] {
        write_chart(site, "1.0.0");
        site.file("own/all.yml", &config_map("own", "color: red"));
        site.workloads(&[&with("adopt", &folder("own")), &with("adopt", RELEASE)]);
    }
    // A chart that Argo CD rendered has no release.
    apply_as(&first, "argocd-controller", &marked("shop", "labels: {app.kubernetes.io/instance: apps}"));
    let uid = first.uid("configmap/shop");
    first.converge();
    assert!(second.converge().contains(&"adopt the release NS/shop from another orb".to_owned()));

    assert!(
        first
            .takeoff()
            .exits(3)
            .says("another orb has adopted ConfigMap")
            .says("adopted the release")
            .steps()
            .is_empty()
    );
    first.workloads(&[]);
    first.converge();
    assert_eq!(second.converge(), [""; 0]);
    assert_eq!(second.uid("configmap/shop"), uid);
}
