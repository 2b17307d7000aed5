//! `HelmRelease` workloads, with the real Helm.

use super::secrets::{MARKER, assert_hidden};
use super::*;

const TEMPLATES: &str = include_str!("chart-templates.txt");

pub fn write_chart(orb: &Orb, version: &str) {
    orb.file("chart/Chart.yaml", &format!("{{apiVersion: v2, name: shop, version: {version}}}"));
    orb.file("chart/values.yaml", "{color: red, replicas: 0}");
    orb.file("chart/templates/all.yaml", TEMPLATES);
}

fn orb_with_chart() -> Orb {
    let orb = Orb::new();
    write_chart(&orb, "1.0.0");
    orb
}

fn release(orb: &Orb, spec: &str) {
    orb.workloads(&[&format!("shop: {{kind: HelmRelease, spec: {{chart: chart, namespace: NS, {spec}}}}}")]);
}

/// Commits the release with these keys in its spec, and converges.
#[track_caller]
fn deploy(orb: &Orb, spec: &str) -> Vec<String> {
    release(orb, spec);
    orb.converge()
}

fn history(orb: &Orb) -> Vec<String> {
    let revisions = orb.by_hand("helm history shop --output=json").json();
    revisions.as_array().expect("a list").iter().map(|it| it["status"].as_str().expect("text").to_owned()).collect()
}

fn color(orb: &Orb) -> Value {
    orb.get("configmap/shop")["data"]["color"].clone()
}

#[test]
fn a_release_is_upgraded_only_for_new_inputs_and_repaired_as_it_is_stored() {
    let orb = orb_with_chart();
    orb.file("values.yml", "color: green\nsize: large");
    assert_eq!(deploy(&orb, "valuesFiles: [values.yml], values: {color: blue}")[0], "install the release NS/shop");
    orb.by_hand("helm list").says("shop-1.0.0");
    orb.uid("configmap/hook-ran");
    assert_eq!(orb.get("configmap/shop")["data"], serde_json::json!({"color": "blue", "size": "large"}));
    let random = orb.get("secret/random")["data"].clone();
    orb.stays_converged();
    assert_eq!(orb.get("secret/random")["data"], random);

    release(&orb, "values: {size: large}");
    orb.plan().says("- data.color: \"blue\"").says("+ data.color: \"red\"");
    orb.converge();
    write_chart(&orb, "1.1.0");
    orb.commit("A new chart");
    orb.converge();
    let random = orb.get("secret/random")["data"].clone();
    orb.by_hand(r#"kubectl patch configmap/shop -p {"data":{"color":"pink"}}"#);
    assert_eq!(orb.converge(), ["repair ConfigMap NS/shop"]);
    orb.by_hand("kubectl delete secret/random");
    assert_eq!(orb.converge(), ["create Secret NS/random"]);
    assert_eq!((color(&orb), history(&orb).len(), &orb.get("secret/random")["data"]), ("red".into(), 3, &random));
    for repairs in [1, 0] {
        orb.by_hand(r#"kubectl patch configmap/shop --field-manager=operator -p {"data":{"size":"tiny"}}"#);
        assert_eq!(orb.converge().len(), repairs);
    }
    orb.plan().says("data.size of ConfigMap").says("is left to it");
    orb.by_hand("kubectl delete configmap/shop");
    orb.converge();
    orb.by_hand("kubectl delete configmap/shop");
    orb.takeoff().exits(3).says("is missing within 5m of the last repair");

    orb.workloads_discarding("Secret NS/random", &[]);
    assert_eq!(orb.converge()[0], "uninstall the release NS/shop");
    assert!(orb.get("deployment/shop").is_null());
}

#[test]
fn takes_over_a_release_and_keeps_it_across_a_rename_but_not_from_another_orb() {
    let orb = orb_with_chart();
    let chart = orb.dir().join("chart");
    orb.by_hand(&format!("helm install shop {} --server-side=false --set color=old", chart.display()));
    let uid = orb.uid("configmap/shop");
    assert_eq!(deploy(&orb, "")[0], "upgrade the release NS/shop");
    orb.deploy(&["renamed: {kind: HelmRelease, spec: {chart: chart, namespace: NS, releaseName: shop}}"]);
    orb.stays_converged();
    assert_eq!((orb.uid("configmap/shop"), color(&orb), history(&orb).len()), (uid, "red".into(), 2));

    let other = orb_with_chart();
    other.workloads(&[&orb.fill("shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}")]);
    other.takeoff().exits(1).says("belongs to another orb");
}

#[test]
fn a_failed_upgrade_is_rolled_back_and_waits_for_new_inputs_or_a_retry() {
    let orb = orb_with_chart();
    deploy(&orb, "");
    release(&orb, "values: {color: blue, replicas: -1}");
    orb.takeoff().exits(3).says("revision 2 failed").says("set `retryAfter`");
    assert_eq!(color(&orb), "red");
    assert_eq!(history(&orb), ["superseded", "failed", "deployed"]);
    orb.takeoff().exits(3);
    assert_eq!(history(&orb).len(), 3);

    release(&orb, "values: {color: blue, replicas: -1}, retryAfter: 2020-01-01T00:00:00Z");
    orb.takeoff().exits(3).says("revision 4 failed");
    deploy(&orb, "");
    assert_eq!(history(&orb).len(), 5);
}

#[test]
fn an_upgrade_that_does_not_become_ready_is_rolled_back() {
    let orb = orb_with_chart();
    deploy(&orb, "");
    release(&orb, "values: {color: blue, replicas: 1}, timeout: 3s");
    orb.takeoff().exits(3).says("revision 2 did not become ready in time");
    assert_eq!(color(&orb), "red");
}

#[test]
fn a_rollback_that_the_cluster_refuses_is_tried_once() {
    let orb = orb_with_chart();
    let sealed = "{apiVersion: v1, kind: ConfigMap, metadata: {name: sealed}, immutable: {{ .Values.seal }} }";
    orb.file("chart/templates/sealed.yaml", sealed);
    deploy(&orb, "values: {seal: false}");
    release(&orb, "values: {seal: true, replicas: -1}");
    orb.takeoff().exits(3).says("revision 2 failed").says("the rollback to revision 1 failed too").says("immutable");
    assert_eq!(orb.takeoff().exits(3).steps(), [""; 0]);
    deploy(&orb, "values: {seal: true}");
    assert_eq!(history(&orb).len(), 4);
}

#[test]
fn a_chart_that_repeats_a_variable_is_installed_upgraded_and_repaired() {
    let orb = orb_with_chart();
    let env = "env: [{name: COLOR, value: none}, {name: COLOR, value: {{ .Values.color }} }]";
    orb.file("chart/templates/twice.yaml", &deployment("twice", "replicas: 0, paused: false", env));
    let expected = serde_json::json!([{"name": "COLOR", "value": "none"}, {"name": "COLOR", "value": "blue"}]);
    let env = || orb.get("deployment/twice")["spec"]["template"]["spec"]["containers"][0]["env"].clone();
    deploy(&orb, "");
    deploy(&orb, "values: {color: blue}");
    assert_eq!(env(), expected);
    orb.by_hand("kubectl delete deployment/twice");
    assert_eq!(orb.converge(), ["create Deployment NS/twice"]);
    assert_eq!(env(), expected);
}

#[test]
fn a_failed_install_is_not_uninstalled() {
    let orb = orb_with_chart();
    orb.apply(STORAGE_CLASS);
    release(&orb, "values: {replicas: -1, claim: true}");
    orb.takeoff().exits(3).says("revision 1 failed");
    assert_eq!(history(&orb), ["failed"]);
    release(&orb, "values: {replicas: -1, claim: true}, secrets: {login: {A: corrected}}");
    orb.takeoff().exits(3).says("revision 2 failed");
    orb.uid("secret/login");
    let claim = orb.uid("pvc/data");
    deploy(&orb, "values: {claim: true}");
    assert_eq!(orb.uid("pvc/data"), claim);
}

#[test]
fn no_upgrade_rollback_or_uninstall_drops_data() {
    let orb = orb_with_chart();
    orb.apply(STORAGE_CLASS);
    deploy(&orb, "");
    release(&orb, "values: {claim: true, replicas: -1}");
    orb.takeoff().exits(3).says(&orb.fill("discard: [PersistentVolumeClaim NS/data]"));
    deploy(&orb, "values: {claim: true}");
    release(&orb, "");
    orb.takeoff().exits(3).says(&orb.fill("discard: [PersistentVolumeClaim NS/data]"));
    release(&orb, "values: {claimUnlessPresent: true}");
    orb.plan().says(&orb.fill("discard: [PersistentVolumeClaim NS/data]"));
    orb.workloads(&[]);
    orb.takeoff().exits(3).says(&orb.fill("discard: [PersistentVolumeClaim NS/data, Secret NS/random]"));
    orb.uid("pvc/data");

    orb.deploy(&["shop: {kind: HelmRelease, destroy: true, spec: {chart: chart, namespace: NS}}"]);
    orb.wait_for("pvc/data", Value::is_null);
}

#[test]
fn recovers_a_release_that_a_crash_left_pending() {
    let orb = orb_with_chart();
    release(&orb, "values: {slowHook: true}");
    let takeoff = orb.start(&mut orb.command(&["takeoff", "--lease-term", "2s"]));
    orb.wait_for("job/slow", Value::is_object);
    drop(takeoff);
    assert_eq!(history(&orb), ["pending-install"]);
    assert_eq!(deploy(&orb, "")[0], "mark the pending revision 1 of NS/shop as interrupted");
    assert_eq!(history(&orb), ["superseded", "deployed"]);
}

#[test]
fn secret_values_reach_the_chart_and_no_output_and_a_changed_secret_restarts_its_pods() {
    let orb = orb_with_chart();
    orb.set_secret("color", MARKER);
    orb.set_secret("more", "size: hidden-size");
    orb.set_secret("password", "the-first-one");
    let values = "values: {color: {secret: color}}, valuesFiles: [{secret: more}]";
    release(&orb, &format!("{values}, secrets: {{login: {{A: {{secret: password}}}}}}"));
    assert_hidden(orb.run(&["takeoff", "-vv"])).exits(0);
    assert_eq!(orb.get("configmap/shop")["data"], serde_json::json!({"color": MARKER, "size": "hidden-size"}));
    assert_hidden(orb.run(&["render", "shop"])).exits(0).says("<secret color>");

    orb.set_secret("password", "the-second-one");
    orb.commit("Change the password");
    assert_eq!(orb.converge(), ["update Secret NS/login", "restart Deployment NS/shop"]);
    orb.stays_converged();
    release(&orb, "");
    assert_hidden(orb.plan()).says("- data.color: <secret>");
}

#[test]
fn validate_refuses_a_broken_chart_and_a_version_that_would_lose_a_digit() {
    let orb = Orb::without_namespace();
    write_chart(&orb, "1.0.0");
    orb.file("values.yml", "image:\n  tag: 1.30");
    release(&orb, "valuesFiles: [values.yml], values: {other: 2.10}");
    orb.run(&["validate"]).exits(2).says("values.yml:2:8").says("other: read as a number").says("put it in quotes");
    orb.file("chart/templates/all.yaml", "{{ if }}");
    release(&orb, "");
    orb.run(&["validate"]).exits(2).says("missing value for if");

    // A run that could not render the chart must not spare the next one the check.
    std::fs::create_dir_all(orb.cache_dir()).expect("a new folder");
    let mut without_helm = orb.command(&["plan"]);
    orbiter_testkit::project::finish(without_helm.env("PATH", "/nonexistent"), b"").never_says("missing value for if");
    orb.run(&["plan"]).exits(2).says("missing value for if");
}

#[test]
fn a_plan_looks_up_in_the_cluster_without_a_write_and_shows_no_value_that_it_found() {
    let orb = orb_with_chart();
    orb.apply(&config_map("needed", ""));
    let guard = r#"{{ if not (lookup "v1" "ConfigMap" "NS" "needed") }}{{ fail "it is missing" }}{{ end }}"#;
    orb.file("chart/templates/guard.yaml", guard);
    release(&orb, "");
    orb.run(&["validate"]).exits(0).says("is unchecked").says("only partly checked").never_says("is valid");
    orb.file("chart/templates/broken.yaml", "{{ if }}");
    orb.run(&["validate"]).exits(2).says("missing value for if");
    orb.file("chart/templates/broken.yaml", "");
    orb.plan().exits(0).says(&orb.fill("create Deployment NS/shop"));
    let requests = orb.requests();
    assert!(requests.iter().all(|request| is_read(request)), "{requests:#?}");

    let kept = r#"{{ $old := lookup "v1" "Secret" "NS" "kept" }}{{ $key := dig "data" "key" (randAlphaNum 9 | b64enc) $old }}
{apiVersion: v1, kind: Secret, metadata: {name: kept}, data: {key: {{ $key | quote }} } }
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: copy}, data: { {{ .Values.color }}: {{ $key | quote }} } }"#;
    orb.file("chart/templates/guard.yaml", kept);
    deploy(&orb, "");
    release(&orb, "values: {color: blue}");
    let key = orb.get("secret/kept")["data"]["key"].as_str().expect("text").to_owned();
    orb.plan().says("+ data.color: \"blue\"").never_says(&orb.fill("Secret NS/kept")).never_says(&key);
    release(&orb, "");
    orb.by_hand("kubectl patch configmap/copy --type=json -p [{\"op\":\"remove\",\"path\":\"/data\"}]");
    orb.plan().says("+ data.red: <secret>").never_says(&key);
}

#[test]
fn definitions_are_upgraded_before_the_chart_even_past_its_old_version_and_are_never_deleted() {
    let orb = orb_with_chart();
    let (file, definition) = ("chart/charts/kinds/crds/widgets.yaml", "crd/widgets.NS.example.org");
    orb.file("chart/charts/kinds/Chart.yaml", "{apiVersion: v2, name: kinds, version: 1.0.0}");
    orb.file(file, WIDGETS);
    orb.file("chart/templates/widget.yaml", WIDGET);
    deploy(&orb, "");
    let uid = orb.uid("widgets.NS.example.org/one");

    let (_, v1) = WIDGETS.split_once("  versions:\n").expect("a version");
    let retired = v1.replace("served: true", "served: false").replace("storage: true", "storage: false");
    orb.file(file, &(WIDGETS.replace("name: v1", "name: v2") + &retired));
    orb.file("chart/templates/widget.yaml", &WIDGET.replace("/v1", "/v2"));
    assert!(deploy(&orb, "").contains(&"update CustomResourceDefinition widgets.NS.example.org".to_owned()));
    assert_eq!(orb.uid("widgets.v2.NS.example.org/one"), uid);
    orb.stays_converged();

    orb.by_hand(&format!("kubectl delete {definition}"));
    orb.converge();
    orb.uid("widgets.v2.NS.example.org/one");
    let rewrite = r#"--type=json -p [{"op":"replace","path":"/spec/versions/1/served","value":true}]"#;
    for repairs in [1, 0] {
        orb.by_hand(&format!("kubectl patch {definition} --field-manager=operator {rewrite}"));
        assert_eq!(orb.converge().len(), repairs);
    }
    orb.deploy(&["shop: {kind: HelmRelease, destroy: true, spec: {chart: chart, namespace: NS}}"]);
    orb.uid(definition);
}

#[test]
fn a_definition_is_not_replaced_by_a_release_that_only_has_a_copy() {
    let orb = Orb::new();
    let chart = |name: &str, copy: &str| {
        orb.file(&format!("{name}/Chart.yaml"), &format!("{{apiVersion: v2, name: {name}, version: 1.0.0}}"));
        let definition = WIDGETS.replace("plural: widgets", &format!("plural: widgets, categories: [{copy}]"));
        orb.file(&format!("{name}/crds/widgets.yaml"), &definition);
    };
    let entry = |name: &str, flag: &str, values: &str| {
        format!("{name}: {{kind: HelmRelease, {flag} spec: {{chart: {name}, namespace: NS, values: {{{values}}}}}}}")
    };
    let live = || orb.get("crd/widgets.NS.example.org")["spec"]["names"]["categories"][0].clone();
    chart("a", "first");
    chart("b", "older");
    orb.workloads(&[&entry("a", "", ""), &entry("b", "", "")]);
    orb.plan().says(&orb.fill("it needs CustomResourceDefinition widgets.NS.example.org from a"));

    chart("theirs", "theirs");
    orb.by_hand(&format!("helm install theirs {}", orb.dir().join("theirs").display()));
    for copy in ["first", "second"] {
        chart("a", copy);
        orb.deploy(&[&entry("a", "", "")]);
        assert_eq!(live(), "theirs");
    }
    orb.plan().says("set `adopt: true`");
    orb.deploy(&[&entry("a", "adopt: true,", "")]);
    assert_eq!(live(), "second");

    let both = [entry("a", "", ""), entry("b", "", "")];
    orb.deploy(&[&both[0], &both[1]]);
    chart("a", "third");
    assert_eq!(orb.deploy(&[&both[0], &both[1]]).iter().filter(|it| it.starts_with("update Custom")).count(), 1);
    orb.deploy(&[&entry("b", "", "changed: true")]);
    assert_eq!(live(), "third");
    orb.stays_converged();
}

#[test]
fn a_schema_may_name_no_file_and_its_errors_quote_no_secret() {
    let orb = orb_with_chart();
    orb.file("chart/values.schema.json", r#"{"properties": {"color": {"$ref": "elsewhere.json"}}}"#);
    release(&orb, "");
    orb.plan().exits(2).says("refers to the file elsewhere.json");
    orb.file("chart/values.schema.json", r#"{"properties": {"color": {"pattern": "^red$"}}}"#);
    orb.set_secret("values", format!("color: {MARKER}"));
    release(&orb, "valuesFiles: [{secret: values}]");
    assert_hidden(orb.plan()).says("'<secret>' does not match");
}

#[test]
fn a_hook_that_holds_data_is_not_made_anew() {
    let orb = orb_with_chart();
    let hook =
        claim("kept").replace("name: kept", "name: kept, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}");
    orb.file("chart/templates/hook.yaml", &hook);
    deploy(&orb, "");
    release(&orb, "values: {color: blue}");
    orb.takeoff().exits(3).says("a hook that holds data");
    orb.uid("pvc/kept");
}

#[test]
fn only_the_largest_hook_of_this_run_counts_towards_the_quota() {
    let orb = orb_with_chart();
    let hook = |name: &str, event: &str, resources: &str| {
        let metadata = format!("{{name: {name}, annotations: {{helm.sh/hook: {event}}}}}");
        let spec = format!("{{containers: [{{name: main, image: job, resources: {{{resources}}}}}]}}");
        format!("---\n{{apiVersion: v1, kind: Pod, metadata: {metadata}, spec: {spec} }}\n")
    };
    let hooks = [hook("a", "pre-install", "limits: {cpu: 300m}"), hook("b", "post-install", "limits: {cpu: 200m}")];
    orb.file("chart/templates/hooks.yaml", &(hooks.concat() + &hook("c", "pre-delete", "")));
    for (quota, expected) in [("800m", "from NS"), ("799m", "does not fit")] {
        let workspace = format!("NS: {{kind: Workspace, spec: {{quota: {{cpu: {quota}}}}}}}");
        let shop = "shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS, values: {replicas: 5}}}";
        orb.workloads(&[&workspace, shop]);
        orb.plan().says(&orb.fill(expected));
    }
}

#[test]
fn an_object_moves_between_manifests_and_releases_in_one_commit_each() {
    let orb = orb_with_chart();
    let shop = "shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}";
    let other = |values: &str| {
        format!("other: {{kind: HelmRelease, spec: {{chart: other, namespace: NS, dependsOn: [shop], {values}}}}}")
    };
    orb.file("other/Chart.yaml", "{apiVersion: v2, name: other, version: 1.0.0}");
    orb.file("base/moving.yml", &config_map("moving", "base: a"));
    orb.deploy(&[&folder("base")]);
    let uid = orb.uid("configmap/moving");
    let holds_only = |key: &str| {
        let live = orb.get("configmap/moving");
        assert_eq!((&live["metadata"]["uid"], &live["data"]), (&uid.as_str().into(), &serde_json::json!({key: "a"})));
    };

    orb.file("chart/templates/moving.yaml", &config_map("moving", "shop: a"));
    orb.deploy(&[shop, &other("")]);
    holds_only("shop");

    // A move to a release that is never installed can be reverted.
    orb.file("chart/templates/moving.yaml", "");
    orb.file("third/Chart.yaml", "{apiVersion: v2, name: third, version: 1.0.0}");
    orb.file("third/templates/moving.yaml", &(config_map("moving", "third: a") + WIDGET));
    orb.workloads(&[shop, &other(""), "third: {kind: HelmRelease, spec: {chart: third, namespace: NS}}"]);
    orb.takeoff().exits(3).says("here from the release");
    orb.file("chart/templates/moving.yaml", &config_map("moving", "shop: a"));
    orb.deploy(&[shop, &other("")]);
    holds_only("shop");

    // The rollback of the release that has received the object leaves it.
    orb.file("chart/templates/moving.yaml", "");
    orb.file("other/templates/moving.yaml", &config_map("moving", "other: a"));
    orb.file("other/templates/web.yaml", &deployment("web", "replicas: {{ .Values.replicas }} ", ""));
    orb.workloads(&[shop, &other("values: {replicas: -1}")]);
    orb.takeoff().exits(3).says("here from the release").says("back to revision 1");
    orb.deploy(&[shop, &other("values: {replicas: 0}")]);
    holds_only("other");

    orb.deploy(&[shop, &folder("base")]);
    holds_only("base");
    assert!(orb.get("deployment/web").is_null());
    orb.stays_converged();
    orb.deploy(&[shop]);
    assert!(orb.get("configmap/moving").is_null());
}

#[test]
fn a_release_changes_its_namespace_and_keeps_its_cluster_wide_objects() {
    let orb = Orb::new();
    orb.apply("{apiVersion: v1, kind: Namespace, metadata: {name: NS-new}}");
    let role = "---\n{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: NS-reader}}\n";
    orb.file("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}");
    orb.file("chart/templates/all.yaml", &(config_map("shop", "color: red") + role));
    deploy(&orb, "");
    let uid = orb.uid("clusterrole/NS-reader");

    orb.deploy(&["shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS-new}}"]);
    assert_eq!(orb.cluster.get(&orb.fill("NS-new"), "configmap/shop")["data"]["color"], "red");
    assert_eq!((orb.uid("clusterrole/NS-reader"), color(&orb)), (uid, Value::Null));
    orb.by_hand("helm list").never_says("shop");
    orb.stays_converged();
}

#[test]
fn a_network_chart_goes_first_and_stays_when_it_leaves_the_tree() {
    let orb = orb_with_chart();
    let app = "app: {kind: App, spec: {namespace: NS, wait: false, runtime: {image: app}}}";
    orb.workloads(&[app, "shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS, network: true}}"]);
    orb.plan().says("the pod network, shop, goes first").says("install the release");
    orb.converge();
    orb.workloads(&[app]);
    orb.stays_converged();
    orb.plan().says("is the pod network, so it stays");
}
