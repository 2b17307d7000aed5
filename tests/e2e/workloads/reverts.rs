//! What Orbiter took over comes back when its line goes, and what a workload has survives a new name.

use serde_json::json;

use super::*;

fn originals(site: &Site) -> usize {
    let arguments = ["get", "secrets", "--namespace=kube-system", "--selector=orbiter/original", "--output=yaml"];
    site.cluster.run("kubectl", &arguments, "").exits(0).stdout.matches(&site.fill(" NS/")).count()
}

#[test]
fn an_object_made_by_hand_gets_its_values_back_and_keeps_what_others_changed_since() {
    let site = Site::new();
    site.by_hand(
        "kubectl create configmap shared --from-literal=a=theirs --from-literal=b=theirs --from-literal=c=theirs",
    );
    site.apply(&deployment("web", "replicas: 0", "env: [{name: A, value: theirs}]"));
    let spec = site.get("deployment/web")["spec"].clone();
    let web = deployment("web", "replicas: 0", "env: [{name: A, value: ours}, {name: B, value: ours}]");
    site.file("base/all.yml", &(config_map("shared", "a: ours, b: ours, d: ours") + &web));
    site.workloads(&[&folder("base")]);
    site.converge();
    site.by_hand(r#"kubectl patch configmap/shared -p {"data":{"c":"changed"}}"#);
    site.file("renamed/all.yml", &(config_map("shared", "a: newer, d: ours") + &web));
    site.workloads(&[&folder("renamed")]);
    site.converge();
    assert_eq!(originals(&site), 2);

    site.workloads(&[]);
    site.converge();
    let shared = site.get("configmap/shared");
    assert_eq!(shared["data"], json!({"a": "theirs", "b": "theirs", "c": "changed"}));
    assert!(!shared.to_string().contains("orbiter"), "{shared}");
    assert_eq!((&site.get("deployment/web")["spec"], originals(&site)), (&spec, 0));
}

#[test]
fn a_release_made_by_hand_comes_back_even_after_helm_has_forgotten_its_revision() {
    let site = Site::new();
    for name in ["theirs", "ours"] {
        site.file(&format!("{name}/Chart.yaml"), &format!("{{apiVersion: v2, name: {name}, version: 1.0.0}}"));
        site.file(&format!("{name}/templates/all.yaml"), &config_map(name, ""));
    }
    site.by_hand(&format!("helm install cache {}", site.dir().join("theirs").display()));
    site.workloads(&["cache: {kind: HelmRelease, spec: {chart: ours, namespace: NS}}"]);
    site.converge();
    site.by_hand("kubectl delete secret sh.helm.release.v1.cache.v1");

    site.workloads(&[]);
    assert_eq!(site.converge()[0], "roll the release NS/cache back to revision 1, which was there before Orbiter");
    site.uid("configmap/theirs");
    site.by_hand("helm list").says("theirs-1.0.0");
    assert!(site.get("configmap/ours").is_null() && originals(&site) == 0);
    site.stays_converged();
}

#[test]
fn a_pause_holds_a_workload_that_is_renamed_or_removed() {
    let site = Site::new();
    site.file("base/all.yml", &config_map("a", "color: red"));
    site.workloads(&[&folder("base")]);
    site.converge();
    site.run(&["pause", "clusters/main/workloads/base"]).exits(0);
    site.file("renamed/all.yml", &config_map("a", "color: blue"));
    for workloads in [&[][..], &[folder("renamed").as_str()]] {
        site.workloads(workloads);
        assert!(site.takeoff().exits(3).says("orbiter resume clusters/main/workloads/base").steps().is_empty());
    }
    site.run(&["resume", "clusters/main/workloads/base"]).exits(0);
    site.converge();
    assert_eq!(site.get("configmap/a")["data"]["color"], "blue");
}

#[test]
fn a_rollout_goes_on_under_a_new_name_and_pods_that_stop_are_an_outage() {
    let site = Site::new();
    let app = |name: &str, image: &str| {
        let rollout = "{scaleDownDelay: 0s, blueGreen: {before: [{pause: manual}]}}";
        let spec = format!("name: shop, namespace: NS, runtime: {{image: {image}, port: 80}}, rollout: {rollout}");
        format!("{name}: {{kind: App, spec: {{{spec}}}}}")
    };
    site.workloads(&[&app("shop", "v1")]);
    site.converge_with_pods();
    site.by_hand("kubectl delete pods --all --force");
    site.wait_for("deployment/shop", |it| it["status"]["availableReplicas"].is_null());
    assert_eq!(site.run(&["plan", "--json"]).says("it was ready, and now").json()["state"], "degraded");

    site.workloads(&[&app("shop", "v2")]);
    site.run_with_pods(&["takeoff", "--json", "--timeout", "40s"], || ()).exits(3).says("it is paused");
    site.workloads(&[&app("store", "v2")]);
    let steps = site.takeoff().exits(3).says("it is paused").steps();
    assert!(steps.len() == 1 && steps[0].ends_with("take over the inventory of shop"), "{steps:?}");
}
