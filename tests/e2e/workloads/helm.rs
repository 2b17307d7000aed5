use super::secrets::{MARKER, assert_hidden};
use super::*;

const TEMPLATES: &str = include_str!("chart-templates.txt");

pub fn write_chart(site: &Site, version: &str) {
    site.file("chart/Chart.yaml", &format!("{{apiVersion: v2, name: shop, version: {version}}}"));
    site.file("chart/values.yaml", "{color: red, replicas: 0}");
    site.file("chart/templates/all.yaml", TEMPLATES);
}

fn site_with_chart() -> Site {
    let site = Site::new();
    write_chart(&site, "1.0.0");
    site
}

fn release(site: &Site, spec: &str) {
    site.workloads(&[&format!("shop: {{kind: HelmRelease, spec: {{chart: chart, namespace: NS, {spec}}}}}")]);
}

fn history(site: &Site) -> Vec<String> {
    let revisions = site.by_hand("helm history shop --output=json").json();
    revisions.as_array().expect("a list").iter().map(|it| it["status"].as_str().expect("text").to_owned()).collect()
}

fn color(site: &Site) -> Value {
    site.get("configmap/shop")["data"]["color"].clone()
}

#[test]
fn a_release_is_upgraded_only_when_its_chart_values_or_live_objects_differ() {
    let site = site_with_chart();
    site.file("values.yml", "color: green\nsize: large");
    release(&site, "valuesFiles: [values.yml], values: {color: blue}");
    assert_eq!(site.converge()[0], "install the release NS/shop");
    site.by_hand("helm list").says("shop-1.0.0");
    site.uid("configmap/hook-ran");
    assert_eq!(site.get("configmap/shop")["data"], serde_json::json!({"color": "blue", "size": "large"}));
    let random = site.get("secret/random")["data"].clone();
    site.stays_converged();
    assert_eq!(site.get("secret/random")["data"], random);

    release(&site, "");
    site.plan().says("- data.color: \"blue\"").says("+ data.color: \"red\"");
    site.converge();
    write_chart(&site, "1.1.0");
    site.commit("A new chart");
    site.converge();
    site.by_hand(r#"kubectl patch configmap/shop -p {"data":{"color":"pink"}}"#);
    site.converge();
    assert_eq!((color(&site), history(&site).len()), ("red".into(), 4));
    site.by_hand("kubectl delete configmap/shop");
    site.takeoff().exits(3).says("is missing within 5m of the last repair");

    site.workloads_discarding("Secret NS/random", &[]);
    assert_eq!(site.converge()[0], "uninstall the release NS/shop");
    assert!(site.get("deployment/shop").is_null());
}

#[test]
fn takes_over_a_release_and_keeps_it_across_a_rename_but_not_from_another_orb() {
    let site = site_with_chart();
    site.by_hand(&format!(
        "helm install shop {} --server-side=false --set color=old",
        site.dir().join("chart").display()
    ));
    let uid = site.uid("configmap/shop");
    release(&site, "");
    assert_eq!(site.converge()[0], "upgrade the release NS/shop");
    site.workloads(&["renamed: {kind: HelmRelease, spec: {chart: chart, namespace: NS, releaseName: shop}}"]);
    site.converge();
    site.stays_converged();
    assert_eq!((site.uid("configmap/shop"), color(&site), history(&site).len()), (uid, "red".into(), 2));

    let other = site_with_chart();
    other.workloads(&[&site.fill("shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}")]);
    other.takeoff().exits(1).says("belongs to another orb");
}

#[test]
fn a_failed_upgrade_is_rolled_back_and_waits_for_new_inputs_or_a_retry() {
    let site = site_with_chart();
    release(&site, "");
    site.converge();
    release(&site, "values: {color: blue, replicas: -1}");
    site.takeoff().exits(3).says("revision 2 failed").says("set `retryAfter`");
    assert_eq!(
        (color(&site), history(&site)),
        ("red".into(), ["superseded", "failed", "deployed"].map(String::from).into())
    );
    site.takeoff().exits(3);
    assert_eq!(history(&site).len(), 3);

    release(&site, "values: {color: blue, replicas: -1}, retryAfter: 2020-01-01T00:00:00Z");
    site.takeoff().exits(3).says("revision 4 failed");
    release(&site, "");
    site.converge();
    assert_eq!(history(&site).len(), 5);
}

#[test]
fn an_upgrade_that_does_not_become_ready_is_rolled_back() {
    let site = site_with_chart();
    release(&site, "");
    site.converge();
    release(&site, "values: {color: blue, replicas: 1}, timeout: 3s");
    site.takeoff().exits(3).says("revision 2 did not become ready in time");
    assert_eq!(color(&site), "red");
}

#[test]
fn a_failed_install_is_not_uninstalled() {
    let site = site_with_chart();
    release(&site, "values: {replicas: -1, claim: true}");
    site.takeoff().exits(3).says("revision 1 failed");
    assert_eq!(history(&site), ["failed"]);
    release(&site, "values: {replicas: -1, claim: true}, secrets: {login: {A: corrected}}");
    site.takeoff().exits(3).says("revision 2 failed");
    site.uid("secret/login");
    let claim = site.uid("pvc/data");
    release(&site, "values: {claim: true}");
    site.converge();
    assert_eq!(site.uid("pvc/data"), claim);
}

#[test]
fn no_upgrade_rollback_or_uninstall_drops_data() {
    let site = site_with_chart();
    release(&site, "");
    site.converge();
    release(&site, "values: {claim: true, replicas: -1}");
    site.takeoff().exits(3).says(&site.fill("discard: [PersistentVolumeClaim NS/data]"));
    release(&site, "values: {claim: true}");
    site.converge();
    release(&site, "");
    site.takeoff().exits(3).says(&site.fill("discard: [PersistentVolumeClaim NS/data]"));
    release(&site, "values: {claimUnlessPresent: true}");
    site.run(&["takeoff", "--timeout", "4s"]).says("the upgrade would delete PersistentVolumeClaim");
    site.workloads(&[]);
    site.takeoff().exits(3).says(&site.fill("discard: [PersistentVolumeClaim NS/data, Secret NS/random]"));
    site.uid("pvc/data");

    site.workloads(&["shop: {kind: HelmRelease, destroy: true, spec: {chart: chart, namespace: NS}}"]);
    site.converge();
    site.wait_for("pvc/data", Value::is_null);
}

#[test]
fn recovers_a_release_that_a_crash_left_pending() {
    let site = site_with_chart();
    release(&site, "values: {slowHook: true}");
    let takeoff = site.start(&mut site.command(&["takeoff", "--lease-term", "2s"]));
    site.wait_for("job/slow", Value::is_object);
    drop(takeoff);
    assert_eq!(history(&site), ["pending-install"]);
    release(&site, "");
    assert_eq!(site.converge()[0], "mark the pending revision 1 of NS/shop as interrupted");
    assert_eq!(history(&site), ["superseded", "deployed"]);
}

#[test]
fn secret_values_reach_the_chart_and_no_output_and_a_changed_secret_restarts_its_pods() {
    let site = site_with_chart();
    site.set_secret("color", MARKER);
    site.set_secret("more", "size: hidden-size");
    site.set_secret("password", "the-first-one");
    release(
        &site,
        "values: {color: {secret: color}}, valuesFiles: [{secret: more}], secrets: {login: {A: {secret: password}}}",
    );
    assert_hidden(site.run(&["takeoff", "-vv"])).exits(0);
    assert_eq!(site.get("configmap/shop")["data"], serde_json::json!({"color": MARKER, "size": "hidden-size"}));
    assert_hidden(site.run(&["render", "shop"])).exits(0).says("<secret color>");

    site.set_secret("password", "the-second-one");
    site.commit("Change the password");
    assert_eq!(site.converge(), ["update Secret NS/login", "restart Deployment NS/shop"]);
    site.stays_converged();
    release(&site, "");
    assert_hidden(site.plan()).says("- data.color: <secret>");
}

#[test]
fn validate_refuses_a_broken_chart_and_a_version_that_would_lose_a_digit() {
    let site = Site::without_namespace();
    write_chart(&site, "1.0.0");
    site.file("values.yml", "image:\n  tag: 1.30");
    release(&site, "valuesFiles: [values.yml], values: {other: 2.10}");
    site.run(&["validate"]).exits(2).says("values.yml:2:8").says("other: read as a number").says("put it in quotes");
    site.file("chart/templates/all.yaml", "{{ if }}");
    release(&site, "");
    site.run(&["validate"]).exits(2).says("missing value for if");
}

#[test]
fn a_chart_that_needs_a_lookup_and_brings_its_own_kind_is_planned_without_a_write() {
    let site = site_with_chart();
    site.apply(&config_map("needed", ""));
    let guard = r#"{{ if not (lookup "v1" "ConfigMap" "NS" "needed") }}{{ fail "it is missing" }}{{ end }}"#;
    site.file("chart/templates/guard.yaml", guard);
    release(&site, "");
    assert!(
        !site
            .run(&["validate"])
            .exits(0)
            .says("is unchecked")
            .says("only partly checked")
            .output()
            .contains("is valid")
    );
    site.file("chart/templates/broken.yaml", "{{ if }}");
    site.run(&["validate"]).exits(2).says("missing value for if");
    site.file("chart/templates/broken.yaml", "");
    site.plan().exits(0).says(&site.fill("create Deployment NS/shop"));
    let requests = site.cluster.requests(&site.namespace);
    assert!(requests.iter().all(|request| is_read(request)), "{requests:#?}");

    site.file("chart/templates/guard.yaml", WIDGET);
    site.file("chart/crds/widgets.yaml", WIDGETS);
    site.commit("Bring a kind");
    site.converge();
    site.uid("widgets.NS.example.org/one");
    site.stays_converged();
}

#[test]
fn a_schema_may_name_no_file_and_its_errors_quote_no_secret() {
    let site = site_with_chart();
    site.file("chart/values.schema.json", r#"{"properties": {"color": {"$ref": "elsewhere.json"}}}"#);
    release(&site, "");
    site.plan().exits(2).says("refers to the file elsewhere.json");
    site.file("chart/values.schema.json", r#"{"properties": {"color": {"pattern": "^red$"}}}"#);
    site.set_secret("values", format!("color: {MARKER}"));
    release(&site, "valuesFiles: [{secret: values}]");
    assert_hidden(site.plan()).says("'<secret>' does not match");
}

#[test]
fn a_hook_that_holds_data_is_not_made_anew() {
    let site = site_with_chart();
    let hook =
        claim("kept").replace("name: kept", "name: kept, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}");
    site.file("chart/templates/hook.yaml", &hook);
    release(&site, "");
    site.converge();
    release(&site, "values: {color: blue}");
    site.takeoff().exits(3).says("a hook that holds data");
    site.uid("pvc/kept");
}

#[test]
fn only_the_largest_hook_of_this_run_counts_towards_the_quota() {
    let site = site_with_chart();
    let hook = |name: &str, event: &str, resources: &str| {
        let metadata = format!("{{name: {name}, annotations: {{helm.sh/hook: {event}}}}}");
        let spec = format!("{{containers: [{{name: main, image: job, resources: {{{resources}}}}}]}}");
        format!("---\n{{apiVersion: v1, kind: Pod, metadata: {metadata}, spec: {spec} }}\n")
    };
    let hooks = [hook("a", "pre-install", "limits: {cpu: 300m}"), hook("b", "post-install", "limits: {cpu: 200m}")];
    site.file("chart/templates/hooks.yaml", &(hooks.concat() + &hook("c", "pre-delete", "")));
    for (quota, expected) in [("800m", "from NS"), ("799m", "does not fit")] {
        let workspace = format!("NS: {{kind: Workspace, spec: {{quota: {{cpu: {quota}}}}}}}");
        site.workloads(&[
            &workspace,
            "shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS, values: {replicas: 5}}}",
        ]);
        site.plan().says(&site.fill(expected));
    }
}

#[test]
fn an_object_moves_out_of_a_release_only_once_helm_will_keep_it() {
    let site = site_with_chart();
    site.file("chart/templates/moving.yaml", &config_map("moving", ""));
    site.file("base/moving.yml", &config_map("moving", ""));
    release(&site, "");
    site.converge();
    let uid = site.uid("configmap/moving");
    site.workloads(&[&folder("base")]);
    site.takeoff().exits(3).says("which another workload wants").says("is still part of the release");
    let kept = config_map("moving, annotations: {helm.sh/resource-policy: keep} ", "");
    site.file("chart/templates/moving.yaml", &kept);
    release(&site, "");
    site.converge();
    site.workloads_discarding("Secret NS/random", &[&folder("base")]);
    site.converge();
    assert!(site.get("deployment/shop").is_null());
    assert_eq!(site.uid("configmap/moving"), uid);
}

#[test]
fn a_network_chart_goes_first_and_stays_when_it_leaves_the_tree() {
    let site = site_with_chart();
    let app = "app: {kind: App, spec: {namespace: NS, wait: false, runtime: {image: app}}}";
    site.workloads(&[app, "shop: {kind: HelmRelease, spec: {chart: chart, namespace: NS, network: true}}"]);
    site.plan().says("the pod network, shop, goes first").says("install the release");
    site.converge();
    site.workloads(&[app]);
    site.stays_converged();
    site.plan().says("is the pod network, so it stays");
}
