//! `Manifests` workloads: order, drift, dependencies and kustomizations.

use serde_json::json;

use super::*;

/// Much of this is defaulted, dropped or rewritten by the server.
const MANY_KINDS: &str = include_str!("many-kinds.yml");

#[test]
fn applies_definitions_and_namespaces_first_and_then_writes_nothing() {
    let orb = Orb::without_namespace();
    orb.file("base/a.yml", &[WIDGET, MANY_KINDS].concat());
    orb.file("base/deep/z.yaml", WIDGETS);
    orb.file("base/namespace.json", r#"{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "NS"}}"#);
    orb.file("base/README.md", "Not a manifest.");
    orb.workloads(&[&folder("base")]);

    orb.plan().exits(0).says(&orb.fill("create Widget NS/one"));
    assert!(orb.requests().iter().all(|request| is_read(request)));
    orb.converge();
    assert_eq!(orb.get("widgets.NS.example.org/one")["spec"]["shape"]["sides"], 3);
    let pod = &orb.get("deployment/web")["spec"]["template"]["spec"];
    assert_eq!(pod["volumes"][0]["configMap"]["defaultMode"], 256);
    assert_eq!(pod["containers"][0]["resources"]["requests"], json!({"cpu": "500m", "memory": "1Gi"}));
    assert_eq!(pod["enableServiceLinks"], false);
    orb.stays_converged();

    orb.by_hand(r#"kubectl patch widgets.NS.example.org/one --type=merge -p {"spec":{"shape":{"sides":4}}}"#);
    orb.by_hand(r#"kubectl patch service/web -p {"spec":{"selector":{"extra":"x"}}}"#);
    orb.by_hand(r#"kubectl patch networkpolicy/closed --type=merge -p {"spec":{"ingress":[{}]}}"#);
    orb.by_hand(r#"kubectl patch deployment/web --type=json -p [{"op":"add","path":"/spec/template/spec/containers/0/args/-","value":"b"}]"#);
    let mut repairs = orb.converge();
    repairs.sort();
    let expected = ["Deployment NS/web", "NetworkPolicy NS/closed", "Service NS/web", "Widget NS/one"];
    assert_eq!(repairs, expected.map(|object| format!("repair {object}")));
    orb.stays_converged();
}

#[test]
fn the_requests_of_a_converged_round_do_not_grow_with_the_objects() {
    let orb = Orb::new();
    let requests = [2, 60].map(|count| {
        orb.file("base/all.yml", &(0..count).map(|n| config_map(&format!("map-{n}"), "a: b")).collect::<String>());
        orb.deploy(&[&folder("base")]);
        orb.stays_converged()
    });
    assert_eq!(requests[0], requests[1]);
}

#[test]
fn shows_and_repairs_the_fields_that_it_sets_and_leaves_the_others() {
    let orb = Orb::with_objects(&[&deployment("web", "", "env: [{name: A, value: one}, {name: B, value: two}]")]);
    orb.by_hand("kubectl scale deployment/web --replicas=3");
    orb.by_hand("kubectl set env deployment/web C=theirs");
    orb.stays_converged();

    orb.by_hand("kubectl set image deployment/web main=other");
    let image = "spec.template.spec.containers[main].image";
    orb.plan().says(&format!("- {image}: \"other\"")).says(&format!("+ {image}: \"web\""));
    orb.file("base/all.yml", &deployment("web", "", "env: [{name: A, value: one}]"));
    orb.commit("Drop a variable");
    let plan = orb.plan().says("- spec.template.spec.containers[main].env[B].value: \"two\"").output();
    assert!(!plan.contains("replicas") && !plan.contains("env[C]") && !plan.contains("dnsPolicy"), "{plan}");

    assert_eq!(orb.converge(), ["update Deployment NS/web"]);
    let spec = &orb.get("deployment/web")["spec"];
    let container = &spec["template"]["spec"]["containers"][0];
    assert_eq!((&spec["replicas"], &container["image"]), (&json!(3), &json!("web")));
    assert_eq!(container["env"], json!([{"name": "A", "value": "one"}, {"name": "C", "value": "theirs"}]));
}

#[test]
fn a_paused_object_is_neither_changed_nor_pruned() {
    let orb = Orb::with_objects(&[&config_map("a", "k: one"), &config_map("b", "k: one")]);
    orb.by_hand("kubectl annotate configmap a b orbiter/paused=true");
    orb.file("base/all.yml", &config_map("a", "k: two"));
    orb.commit("Change one and drop the other");
    assert_eq!(orb.takeoff().exits(3).steps(), [""; 0]);
    orb.plan().says("is paused, and differs from its manifest").says("is paused, so it stays");
    orb.by_hand("kubectl annotate configmap a b orbiter/paused-");
    assert_eq!(orb.converge()[..2], ["update ConfigMap NS/a", "delete ConfigMap NS/b"]);
}

#[test]
fn a_dependent_waits_until_its_dependency_is_ready_and_a_fix_overtakes_a_stuck_rollout() {
    let orb = Orb::new();
    orb.file("db/db.yml", &deployment("db", "", ""));
    orb.file("shop/a.yml", &config_map("shop", ""));
    orb.workloads(&[
        "db: {kind: Manifests, spec: {path: db, namespace: NS}}",
        "shop: {kind: Manifests, spec: {path: shop, namespace: NS, dependsOn: db}}",
    ]);
    orb.stop_takeoff_at("is not ready").exits(3).says("it depends on db");
    assert!(orb.get("configmap/shop").is_null());
    orb.file("db/db.yml", &deployment("db", "", "args: [fixed]"));
    orb.commit("Fix it");
    orb.converge_with_pods();
    orb.uid("configmap/shop");
}

#[test]
fn a_kustomization_is_built_from_the_commit_alone() {
    let orb = Orb::new();
    orb.file("bases/web/kustomization.yaml", "resources: [web.yml]");
    orb.file("bases/web/web.yml", &deployment("web", "", ""));
    let overlay =
        "resources: [../bases/web]\nnamePrefix: prod-\nconfigMapGenerator: [{name: settings, literals: [A=1]}]\n";
    orb.file("prod/kustomization.yaml", overlay);
    orb.deploy(&[&folder("prod")]);
    orb.uid("deployment/prod-web");
    orb.stays_converged();

    orb.file("prod/kustomization.yaml", &overlay.replace("A=1", "A=2"));
    orb.commit("Change a generated object");
    let actions = orb.converge();
    assert!(actions[0].starts_with("create ConfigMap") && actions[1].starts_with("delete ConfigMap"), "{actions:?}");

    orb.file("prod/kustomization.yaml", "resources: ['https://example.invalid/base']");
    orb.run(&["validate"]).exits(2).says("prod/kustomization.yaml:1:13").says("copy it into the repository");
    for (kustomization, cause) in [
        ("Resources: [../../outside]", "leads outside the repository"),
        ("resources: [\"x\\n/../../../outside\"]", "may not hold `/../`"),
        ("Resources: ['file:///outside']", "a remote resource"),
        ("configMapGenerator: [{name: a, files: ['a=https://example.invalid/a']}]", "a remote resource"),
    ] {
        orb.file("prod/kustomization.yaml", kustomization);
        orb.run(&["validate"]).exits(2).says(cause);
    }
}

#[test]
fn what_the_cluster_lacks_holds_the_whole_workload_back() {
    let orb = Orb::without_namespace();
    orb.file("base/a.yml", &[&config_map("a", ""), WIDGET].concat());
    orb.workloads(&[&folder("base")]);
    orb.takeoff().exits(3).says("does not exist; add a Workspace");
    orb.workloads(&[&folder("base"), "NS: {kind: Workspace}"]);
    orb.takeoff().exits(3).says("serves no Widget");
    assert!(orb.get("configmap/a").is_null());
    orb.file("kinds/widgets.yml", WIDGETS);
    orb.deploy(&[&folder("base"), &folder("kinds"), "NS: {kind: Workspace}"]);
    orb.uid("configmap/a");
}

#[test]
fn validate_reports_what_is_wrong_between_workloads() {
    let orb = Orb::without_namespace();
    orb.file("a/a.yml", &config_map("same", ""));
    let web = deployment("web", "", "resources: {requests: {stored: 1GB}}");
    orb.file("b/b.yml", &(config_map("same", "") + &web));
    orb.workloads(&[
        "a: {kind: Manifests, spec: {path: a, dependsOn: b}}",
        "b: {kind: Manifests, spec: {path: b, dependsOn: [a, nowhere]}}",
    ]);
    let run = orb.run(&["validate"]).exits(2).says("ConfigMap default/same is also in the workload a, at a/a.yml:2");
    run.says("a depends on itself").says("unknown workload `nowhere`").says("\"1GB\" is not a quantity");
    assert_eq!(orb.requests(), [""; 0]);
}
