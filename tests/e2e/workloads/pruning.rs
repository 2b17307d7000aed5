//! What is deleted when it leaves the tree, and what stays.

use super::*;

fn inventory(orb: &Orb, orb_id: &Value) -> usize {
    let selector = format!("--selector=orbiter/inventory={}", orb_id.as_str().expect("an id"));
    let arguments = ["get", "secrets", "--namespace=kube-system", "--output=name", &selector];
    orb.cluster.run("kubectl", &arguments, "").exits(0).stdout.lines().count()
}

#[test]
fn deletes_what_left_the_tree_but_no_copy_of_it_and_no_data_until_it_is_destroyed() {
    let orb = Orb::with_objects(&[&config_map("a", ""), &claim("data"), WIDGETS]);
    let orb_id = orb.get("configmap/a")["metadata"]["labels"]["orbiter/orb"].clone();
    orb.apply(&config_map(&format!("copy, labels: {{orbiter/orb: {orb_id}}}"), ""));
    assert_eq!(orb.deploy(&[])[0], "delete ConfigMap NS/a");
    orb.plan().says(&orb.fill("PersistentVolumeClaim NS/data left the tree but may hold data"));
    orb.stays_converged();
    for kept in ["configmap/copy", "pvc/data", "crd/widgets.NS.example.org"] {
        orb.uid(kept);
    }

    assert_eq!(inventory(&orb, &orb_id), 1);
    orb.deploy(&["base: {kind: Manifests, destroy: true, spec: {path: base, namespace: NS}}"]);
    assert!(orb.get("pvc/data").is_null() && orb.get("crd/widgets.NS.example.org").is_null());
    assert_eq!(inventory(&orb, &orb_id), 0);
    orb.stays_converged();
}

#[test]
fn a_failure_to_fetch_decrypt_render_or_list_deletes_nothing() {
    let orb = Orb::with_objects(&[&config_map("a", "")]);
    let before = orb.requests().len();
    orb.workloads(&[]);
    let gone = orb.scratch("no-such-repository");
    assert_ne!(orb.run(&["takeoff", "--repo", gone.to_str().unwrap()]).code, Some(0));

    let sealed = orb.read("secrets/kubeconfig.age");
    orb.write("secrets/kubeconfig.age", sealed.replacen("YWdl", "AAAA", 1));
    orb.commit("Damage a secret");
    orb.takeoff().exits(1).says("cannot decrypt");
    orb.write("secrets/kubeconfig.age", sealed);

    orb.file("chart/Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0}");
    let template = r#"{{ if not (lookup "v1" "Secret" "NS" "absent") }}{{ fail "it is broken" }}{{ end }}"#;
    orb.file("chart/templates/a.yaml", template);
    orb.workloads(&["other: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}"]);
    orb.takeoff().exits(1).says("it is broken").says("nothing is removed while other is unknown");

    // This account may read all that a round needs but ConfigMaps.
    orb.apply(
        "{apiVersion: v1, kind: ServiceAccount, metadata: {name: narrow}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: NS},
  rules: [{apiGroups: [''], resources: [secrets, namespaces], verbs: ['*']}, {apiGroups: [''], resources: [configmaps], verbs: [delete]}]}",
    );
    orb.by_hand("kubectl create clusterrolebinding NS --clusterrole=NS --serviceaccount=NS:narrow");
    let mut kubeconfig = orb.cluster.kubeconfig(&orb.namespace);
    kubeconfig["users"][0]["user"]["as"] = orb.fill("system:serviceaccount:NS:narrow").into();
    orb.set_secret("kubeconfig", kubeconfig.to_string());
    orb.workloads(&[]);
    orb.takeoff().exits(1).says("cannot list ConfigMap");

    assert!(orb.requests()[before..].iter().all(|request| is_read(request)));
    orb.uid("configmap/a");
}

#[test]
fn what_was_there_before_survives_even_a_destroy() {
    let orb = Orb::new();
    orb.apply(&[claim("theirs"), config_map("shared", "theirs: kept")].concat());
    orb.file("base/all.yml", &[config_map("shared", "ours: added"), config_map("made", "")].concat());
    assert!(orb.deploy(&["NS: {kind: Workspace}", &folder("base")]).contains(&"take over Namespace NS".to_owned()));
    assert_eq!(orb.deploy(&[&folder("base")]), ["let go of Namespace NS, which was there before Orbiter"]);
    orb.run(&["destroy", "--yes"]).exits(0);
    assert!(orb.get("configmap/made").is_null());
    for kept in ["namespace/NS", "pvc/theirs", "configmap/shared"] {
        orb.uid(kept);
        assert!(orb.get(kept)["metadata"]["labels"]["orbiter/orb"].is_null());
    }
}

#[test]
fn renaming_a_workload_and_moving_its_files_replaces_nothing() {
    let orb = Orb::with_objects(&[&config_map("a", ""), &deployment("web", "", "")]);
    let uids = || ["configmap/a", "deployment/web"].map(|object| orb.uid(object));
    let before = uids();
    orb.git(&["mv", "base", "renamed"]);
    assert_eq!(orb.deploy(&[&folder("renamed")]), ["update the inventory"; 2]);
    assert_eq!(uids(), before);
    assert!(orb.deploy(&[]).contains(&"delete Deployment NS/web".to_owned()));
}

#[test]
fn another_orbs_object_is_refused_and_not_pruned() {
    let first = Orb::with_objects(&[&config_map("a", "from: first")]);
    let second = Orb::another();
    second.file("base/all.yml", &[config_map("a", "from: second"), config_map("b", "")].concat());
    second.workloads(&[&first.fill(&folder("base"))]);
    second.takeoff().exits(1).says("belongs to another orb");
    second.deploy(&[]);
    assert_eq!(first.get("configmap/a")["data"]["from"], "first");
    assert!(first.get("configmap/b").is_null());
}

#[test]
fn a_paused_workload_and_the_pod_network_lose_nothing() {
    let orb = Orb::new();
    orb.file("base/all.yml", &[config_map("a", ""), config_map("b", ""), deployment("web", "", "")].concat());
    orb.file("net/all.yml", &deployment("net", "", ""));
    let network = "net: {kind: Manifests, spec: {path: net, namespace: NS, network: true, wait: false}}";
    assert_eq!(orb.deploy(&[&folder("base"), network])[0], "create Deployment NS/net");
    orb.file("base/all.yml", &config_map("a", ""));
    orb.workloads(&["base: {kind: Manifests, paused: true, spec: {path: base, namespace: NS}}"]);
    orb.takeoff().exits(3).says("paused");
    orb.plan().says("is part of the pod network");
    orb.uid("configmap/b");
    orb.uid("deployment/net");
}

#[test]
fn a_namespace_is_destroyed_last_and_never_under_a_workload_that_stays() {
    let orb = Orb::without_namespace();
    orb.file("base/all.yml", &config_map("a", ""));
    orb.deploy(&["NS: {kind: Workspace}", &folder("base")]);
    orb.workloads(&["NS: {kind: Workspace, destroy: true}", &folder("base")]);
    orb.takeoff().exits(3).says(&orb.fill("is still needed by ConfigMap NS/a of base"));
    orb.uid("namespace/NS");
    orb.run(&["destroy", "--yes"]).exits(0);
    assert!(orb.get("namespace/NS").is_null());
}

#[test]
fn an_operator_outlives_the_custom_resources_that_it_has_to_clean_up_after() {
    let widget = WIDGET.replace("name: one", "name: one, finalizers: [example.org/operator]");
    let orb = Orb::with_objects(&[WIDGETS, &widget, &deployment("operator", "", "")]);
    orb.workloads(&["base: {kind: Manifests, destroy: true, spec: {path: base, namespace: NS}}"]);
    orb.stop_takeoff_at("is still being deleted").exits(3);
    orb.uid("deployment/operator");
    orb.by_hand(r#"kubectl patch widgets.NS.example.org/one --type=merge -p {"metadata":{"finalizers":null}}"#);
    orb.converge();
    assert!(orb.get("deployment/operator").is_null());
}
