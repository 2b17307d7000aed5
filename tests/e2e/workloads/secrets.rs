//! Secrets in workloads reach the cluster, restart their pods, and show in no output.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine as _};

use super::*;

pub const MARKER: &str = "marker-7f3a-91c2";

#[track_caller]
pub fn assert_hidden(run: Run) -> Run {
    run.never_says(MARKER).never_says(&BASE64_STANDARD_NO_PAD.encode(MARKER)[..20])
}

fn secret(entries: &str) -> String {
    format!("{{apiVersion: v1, kind: Secret, metadata: {{name: login}}, stringData: {{{entries}}}}}")
}

#[test]
fn an_invalid_secret_shows_none_of_its_values() {
    let orb = Orb::without_namespace();
    orb.file("base/a.yml", &secret(&format!("password: {MARKER}, pin: 4711")));
    orb.workloads(&[&folder("base")]);
    for command in ["validate", "plan", "takeoff"] {
        assert_hidden(orb.run(&[command, "-vv"])).exits(2).says("pin: expected text");
    }
}

#[test]
fn a_refusal_that_quotes_a_secret_is_scrubbed() {
    let orb = Orb::new();
    orb.apply(
        "apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: NS}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: NS}}
    resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [secrets]}]
  validations: [{expression: 'false', messageExpression: \"'refused ' + string(object.data.password)\"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: NS}
spec: {policyName: NS, validationActions: [Deny]}",
    );
    let manifest = secret(&format!("password: {MARKER}"));
    let arguments = ["create", "--dry-run=server", "--validate=false", "--namespace", &orb.namespace, "-f", "-"];
    assert!(holds_within(TIMEOUT, || orb.cluster.run("kubectl", &arguments, &manifest).stderr.contains("refused ")));
    orb.file("base/a.yml", &manifest);
    orb.workloads(&[&folder("base")]);
    assert_hidden(orb.run(&["takeoff", "-vv", "--timeout", "40s"])).says("refused <secret>");
    assert_hidden(orb.run(&["status"])).says("refused <secret>");
}

#[test]
fn a_key_that_leaves_string_data_is_shown_redacted_and_removed() {
    let orb = Orb::with_objects(&[&secret(&format!("user: someone, password: {MARKER}"))]);
    assert_hidden(orb.run(&["render", "base"])).exits(0).says("password: <secret>");
    orb.file("base/all.yml", &secret("user: someone"));
    orb.commit("Drop the password");
    assert_hidden(orb.plan()).says("- data.password: <secret>");
    orb.converge();
    assert_eq!(orb.get("secret/login")["data"], serde_json::json!({"user": "c29tZW9uZQ=="}));
}

#[test]
fn pods_restart_when_a_secret_that_they_use_changes() {
    let orb = Orb::new();
    let uses = "envFrom: [{secretRef: {name: login}}]";
    orb.file("base/a.yml", &[deployment("user", "", uses), deployment("bystander", "", "")].concat());
    orb.file("other/a.yml", &deployment("far-user", "", uses));
    orb.set_secret("password", "the-first-one");
    let base = "base: {kind: Manifests, spec: {path: base, namespace: NS, wait: false, secrets: {login: {PASSWORD: {secret: password}}}}}";
    orb.deploy(&[base, &folder("other")]);
    orb.stays_converged();
    let rendered = orb.run(&["render", "base"]).exits(0).says("PASSWORD: <secret password>").stdout;
    let secrets = rendered.split("---\n").filter(|object| object.contains("kind: Secret")).collect::<Vec<_>>();
    ControlPlane::shared().run("kubectl", &["apply", "-f", "-"], &secrets.join("---\n")).exits(1).says("Conflict");

    orb.set_secret("password", MARKER);
    orb.commit("Change the password");
    assert_hidden(orb.plan()).says("+ data.PASSWORD: <secret>");
    let actions = ["update Secret NS/login", "restart Deployment NS/user", "restart Deployment NS/far-user"];
    assert_eq!(orb.converge(), actions);
    assert_eq!(orb.get("deployment/user")["metadata"]["generation"], 2);
    orb.stays_converged();
}

#[test]
fn a_template_that_used_a_secret_shows_no_value_even_after_it_stops() {
    let orb = Orb::new();
    orb.set_secret("password", MARKER);
    let template = |url: &str| format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: a}}\ndata:\n  url: {url}\n");
    orb.file("base/a.yml.j2", &template("db://{{ secret('password') }}@db"));
    orb.deploy(&[&folder("base")]);
    assert_eq!(orb.get("configmap/a")["data"]["url"], format!("db://{MARKER}@db"));
    orb.file("base/a.yml.j2", &template("db://db"));
    assert_hidden(orb.plan()).says("- data.url: <secret>");
}
