//! What leaves stays as long as something needs it, and what is down holds up nothing else.

use super::*;

#[test]
fn old_pods_and_their_configuration_stay_until_their_successors_are_ready() {
    let (orb, base) = (Orb::new(), "base: {kind: Manifests, spec: {path: base, namespace: NS}}");
    let account = "---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: old}}\n";
    orb.file("base/all.yml", &(config_map("old", "") + &deployment("old", "", "") + account));
    orb.workloads(&[base]);
    orb.converge_with_pods();

    orb.file("base/all.yml", &(config_map("new", "") + &deployment("new", "", "")));
    orb.workloads(&[base]);
    orb.stop_takeoff_at("stays until Deployment NS/new is ready").exits(3);
    assert!(orb.get("serviceaccount/old").is_null());
    assert!(!orb.get("configmap/old").is_null() && !orb.get("deployment/old").is_null());
    orb.converge_with_pods();
    assert!(orb.get("configmap/old").is_null() && orb.get("deployment/old").is_null());
}

#[test]
fn an_operator_outlives_the_finalizer_of_a_release_that_leaves_with_it() {
    let orb = Orb::new();
    orb.define("widgets.NS.example.org", WIDGETS);
    orb.file("operator/all.yml", &deployment("operator", "replicas: 0", ""));
    orb.file("chart/Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0}");
    orb.file("chart/templates/all.yaml", &WIDGET.replace("name: one", "name: one, finalizers: [example.org/clean]"));
    orb.deploy(&[&folder("operator"), "widgets: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}"]);

    orb.workloads(&[]);
    orb.stop_takeoff_at("is still being deleted").exits(3);
    orb.uid("deployment/operator");
    orb.by_hand(r#"kubectl patch widgets.NS.example.org/one --type=merge -p {"metadata":{"finalizers":null}}"#);
    orb.converge();
    assert!(orb.get("deployment/operator").is_null());
}

#[test]
fn a_webhook_that_is_down_does_not_hold_up_its_own_repair() {
    let webhook = |policy: &str| {
        format!(
            "---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{name: NS}}
webhooks:
  - name: guard.example.org
    failurePolicy: {policy}
    sideEffects: None
    admissionReviewVersions: [v1]
    clientConfig: {{service: {{name: absent, namespace: NS}}}}
    namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: NS}}}}
    rules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}}]
"
        )
    };
    let orb = Orb::with_objects(&[&webhook("Fail")]);
    let create = ["create", "configmap", "probe", "--dry-run=server", "--namespace", &orb.namespace];
    assert!(holds_within(TIMEOUT, || orb.cluster.run("kubectl", &create, "").code != Some(0)));
    orb.file("base/all.yml", &(webhook("Ignore") + &config_map("guarded", "")));
    orb.deploy(&[&folder("base")]);
    orb.uid("configmap/guarded");
}

#[test]
fn a_claim_or_an_ingress_is_unready_only_if_something_shows_that_it_is_not_served() {
    let orb = Orb::new();
    let ingress = |name: &str| {
        let spec = "{ingressClassName: NS, defaultBackend: {service: {name: a, port: {number: 80}}}}";
        format!("---\n{{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {{name: {name}}}, spec: {spec}}}\n")
    };
    orb.file("data/all.yml", &claim("a").replace("accessModes", "storageClassName: NS, accessModes"));
    orb.file("web/all.yml", &(ingress("a") + &ingress("b")));
    orb.deploy(&[&folder("data"), &folder("web")]);
    orb.workloads(&["data", "web"].map(|it| folder(it).replace("false", "true")).each_ref().map(String::as_str));
    orb.plan().says(&orb.fill("there is no StorageClass NS")).says(&orb.fill("there is no IngressClass NS"));
    for (dependency, is_held) in [("data", true), ("web", false)] {
        orb.file("later/all.yml", &config_map("later", ""));
        let later =
            format!("later: {{kind: Manifests, spec: {{path: later, namespace: NS, dependsOn: {dependency}}}}}");
        let [data, web] = ["data", "web"].map(|it| folder(it).replace("false", "true"));
        orb.workloads(&[&data, &web, &later]);
        assert_eq!(orb.plan().output().contains("it depends on"), is_held, "{dependency}");
    }

    orb.apply(STORAGE_CLASS);
    orb.apply(
        "{apiVersion: networking.k8s.io/v1, kind: IngressClass, metadata: {name: NS}, spec: {controller: a.org/a}}",
    );
    orb.plan().never_says("is not ready");
    let status = r#"{"status":{"loadBalancer":{"ingress":[{"hostname":"a.example.org"}]}}}"#;
    orb.by_hand(&format!("kubectl patch ingress/a --subresource=status -p {status}"));
    orb.plan().says(&orb.fill("Ingress NS/b is not ready: it has no address"));
}

#[test]
fn a_conversion_webhook_that_is_down_holds_up_neither_a_commit_nor_the_repair_of_a_chart() {
    let orb = Orb::new();
    // The kind has no namespace and its preferred version needs no conversion, so other tests can still list all.
    let (_, version) = WIDGETS.split_once("  versions:\n").expect("a version");
    let first = WIDGETS.replace("Namespaced", "Cluster").replace("storage: true", "storage: false");
    orb.define("widgets.NS.example.org", &(first + &version.replace("v1", "v2")));
    orb.file("base/all.yml", WIDGET);
    orb.file("chart/Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0}");
    orb.file("chart/templates/all.yaml", &(config_map("charted", "") + &WIDGET.replace("one", "two")));
    orb.deploy(&[&folder("base"), "chart: {kind: HelmRelease, spec: {chart: chart, namespace: NS}}"]);

    let webhook =
        r#"{"conversionReviewVersions":["v1"],"clientConfig":{"service":{"name":"absent","namespace":"NS"}}}"#;
    let patch = format!(r#"{{"spec":{{"conversion":{{"strategy":"Webhook","webhook":{webhook}}}}}}}"#);
    orb.by_hand(&format!("kubectl patch crd/widgets.NS.example.org --type=merge -p {patch}"));
    orb.by_hand("kubectl delete configmap/charted");
    orb.file("base/all.yml", &(config_map("mended", "") + WIDGET));
    orb.commit("Mend the operator");
    orb.takeoff().exits(1).says("cannot read Widget");
    orb.uid("configmap/mended");
    orb.uid("configmap/charted");
}

/// The class is only planned, as a default class would change the claims of other tests.
#[test]
fn a_new_default_storage_class_goes_before_claims() {
    let orb = Orb::new();
    let metadata = "{name: NS, annotations: {storageclass.kubernetes.io/is-default-class: 'true'}}";
    let class = format!("{{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {metadata}, provisioner: a}}");
    orb.file("csi/all.yml", &class);
    orb.file("db/all.yml", &claim("data"));
    orb.workloads(&[&folder("csi"), &folder("db")]);
    orb.plan().says(&orb.fill("it needs StorageClass NS from csi"));
}
