use jiff::Timestamp;
use orbiter_engine::files::MemoryFiles;
use serde_json::{Value, json};

use crate::object::{Json, ObjectKey};
use crate::stage::tests::load;
use crate::temporal::gate::GateInput;
use crate::temporal::objects::{BUILD_LABEL, WorkerNames, with_connection};
use crate::temporal::state::BuildId;

const PLAIN: &str = "temporal: {address: 'temporal.example.org:7233'}";
const SECRET: &str = "-----BEGIN AGE ENCRYPTED FILE-----\n";

fn manifests(spec: &str) -> Result<Vec<Value>, String> {
    let orb = "{templates: {small: {resources: {requests: {cpu: 100m}}}}}";
    let workload = format!("orders: {{kind: TemporalWorker, spec: {{namespace: shop, {spec}}}}}");
    let set = load(orb, &workload, MemoryFiles::default().with("secrets/s.age", SECRET))?;
    Ok(set.entries[0].adapted.blueprint.manifests.iter().map(|it| Value::clone(&it.body)).collect())
}

fn deployment(spec: &str) -> Value {
    manifests(spec).unwrap().pop().unwrap()
}

fn build_id(spec: &str) -> String {
    deployment(spec).label(BUILD_LABEL).unwrap().to_owned()
}

#[test]
fn a_build_is_a_deployment_on_the_templates_of_apps() {
    let body =
        deployment(&format!("{PLAIN}, template: small, runtime: {{image: 'w:1.4', env: [{{name: A, value: b}}]}}"));
    let (id, container) = (body.label(BUILD_LABEL).unwrap(), &body["spec"]["template"]["spec"]["containers"][0]);
    assert_eq!(body["metadata"]["name"], format!("orders-{}", id.replace('.', "-")));
    assert_eq!(body["spec"]["selector"]["matchLabels"], json!({"app.kubernetes.io/name": "orders", BUILD_LABEL: id}));
    assert_eq!(container["resources"]["requests"]["cpu"], "100m");
    let variables = container["env"].items().iter().map(|it| format!("{}={}", it["name"].text(), it["value"].text()));
    let expected = "TEMPORAL_ADDRESS=temporal.example.org:7233 TEMPORAL_NAMESPACE=default \
        TEMPORAL_DEPLOYMENT_NAME=shop_orders TEMPORAL_WORKER_BUILD_ID=ID A=b";
    assert_eq!(variables.collect::<Vec<_>>().join(" "), expected.replace("=ID", &format!("={id}")));
}

#[test]
fn the_id_starts_with_the_tag_or_the_digest_or_the_repository() {
    let long = format!("w:_{}", "X".repeat(120));
    for (image, start) in [
        ("registry:5000/a/w:V1.4_rc", "V1.4_rc"),
        ("w:2@sha256:0123456789abcdef", "2"),
        ("w@sha256:0123456789abcdef", "0123456789ab"),
        ("registry:5000/a/worker", "worker"),
        (&long, &"X".repeat(51)),
    ] {
        let body = deployment(&format!("{PLAIN}, runtime: {{image: '{image}'}}"));
        let id = BuildId::try_from(body.label(BUILD_LABEL).unwrap().to_owned()).unwrap();
        assert_eq!(id.0.rsplit_once('-').map(|(start, hash)| (start, hash.len())), Some((start, 10)));
        crate::common::DnsLabel::try_from(body["metadata"]["name"].text().to_owned()).unwrap();
    }
}

#[test]
fn only_the_pods_and_temporals_namespace_make_a_new_build() {
    let pods = "runtime: {image: 'w:1'}, nodeSelector: {a: b, c: d}";
    let id = build_id(&format!("{PLAIN}, {pods}"));
    for same in [
        format!("nodeSelector: {{c: d, a: b}}, runtime: {{image: 'w:1'}}, {PLAIN}"),
        format!("{PLAIN}, {pods}, replicas: 5, rollout: {{strategy: Manual}}"),
        format!("temporal: {{address: 'other.example.org:1', apiKey: {{secret: s}}}}, {pods}"),
    ] {
        assert_eq!(build_id(&same), id, "{same}");
    }
    assert_ne!(build_id(&format!("temporal: {{address: 'a.example.org:1', namespace: b}}, {pods}")), id);
    // A hash of 10,000 values would give some of these the same id.
    let ids = (0..500).map(|it| build_id(&format!("{PLAIN}, runtime: {{image: 'w:1', args: ['{it}']}}")));
    assert_eq!(ids.collect::<std::collections::BTreeSet<_>>().len(), 500);
}

#[test]
fn an_id_of_ones_own_keeps_the_deployment_when_the_pods_change() {
    let named =
        |id: &str, image: &str| deployment(&format!("{PLAIN}, unsafeBuildId: '{id}', runtime: {{image: {image}}}"));
    assert_eq!(named("1.0", "a").label(BUILD_LABEL), Some("1.0"));
    assert_eq!(named("1.0", "a")["metadata"]["name"], named("1.0", "b")["metadata"]["name"]);
    assert_ne!(named("1.0", "a")["metadata"]["name"], named("1-0", "a")["metadata"]["name"]);
}

#[test]
fn credentials_reach_the_pods_through_a_secret() {
    let tls = "tls: {ca: {secret: s}, cert: {secret: s}, key: {secret: s}, serverName: inner.example.org}";
    let spec = format!("temporal: {{address: 'a.example.org:1', apiKey: {{secret: s}}, {tls}}}, runtime: {{image: w}}");
    let [secret, deployment] = &manifests(&spec).unwrap()[..] else { panic!("not two objects") };
    let variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"].items();
    let references = variables.iter().map(|it| &it["valueFrom"]["secretKeyRef"]).filter(|it| !it.is_null());
    let is_there =
        |it: &&Value| it["name"] == secret["metadata"]["name"] && secret["data"][it["key"].text()].is_string();
    assert_eq!(references.filter(is_there).count(), 4);
    assert!(variables.contains(&json!({"name": "TEMPORAL_TLS", "value": "true"})));
}

#[test]
fn an_old_build_gets_a_changed_connection_in_place() {
    let pods = "runtime: {image: 'w:1', env: [{name: A, value: b}]}";
    let old = deployment(&format!("temporal: {{address: 'old.example.org:1', apiKey: {{secret: s}}}}, {pods}"));
    let names = WorkerNames { worker: "orders".into(), in_temporal: "shop_orders".into(), workload: String::new() };
    let connection = super::connection("http://temporal.example.org:7243");
    assert_eq!(with_connection(old, &names, &connection), deployment(&format!("{PLAIN}, {pods}")));
}

#[test]
fn mistakes_are_found_offline() {
    let steps = |list: &str| format!("{PLAIN}, rollout: {{steps: [{list}]}}");
    let gate = |keys: &str| format!("{PLAIN}, rollout: {{gate: {{workflow: Smoke, {keys}}}}}");
    let temporal = |keys: &str| format!("temporal: {{address: 'a.example.org:1', {keys}}}");
    let many: Vec<_> = (1..=21).map(|ramp| format!("{{ramp: {ramp}, pause: 1m}}")).collect();
    for (spec, expected) in [
        (format!("{PLAIN}, rollout: {{strategy: Progressive}}"), "Progressive needs steps"),
        (format!("{PLAIN}, rollout: {{strategy: AllAtOnce, steps: [{}]}}", many[0]), "AllAtOnce takes no steps"),
        (steps("{ramp: 10, pause: 1m}, {ramp: 10, pause: 1m}"), "does not rise from 10"),
        (steps("{ramp: 0, pause: 1m}"), "from 1 to 99"),
        (steps("{ramp: 100, pause: 1m}"), "from 1 to 99"),
        (steps("{ramp: 10, pause: 29s}"), "the pause is too short"),
        (steps(&many.join(", ")), "more than 20 steps"),
        (gate("input: 1, inputFrom: {secretKeyRef: {name: a, key: b}}"), "needs one source"),
        (gate("inputFrom: {secretKeyRef: {name: a, key: b}, configMapKeyRef: {name: a, key: b}}"), "needs one source"),
        (gate("inputFrom: {}"), "needs one source"),
        (format!("{PLAIN}, unsafeBuildId: a/b"), "not a valid build id"),
        ("temporal: {address: 'https://a.example.org:7233'}".into(), "not a host and a port"),
        ("temporal: {address: a.example.org}".into(), "not a host and a port"),
        (temporal("apiKey: {secret: s}, http: 'http://a.example.org'"), "nothing is sent in clear"),
        (temporal("http: 'https://me:word@a.example.org'"), "one with a login"),
        (temporal("tls: {cert: {secret: s}}"), "work only together"),
        (temporal("tls: {serverName: 'a b'}"), "not a host name"),
        (temporal("namespace: a/b"), "cannot name this namespace"),
        ("replicas: 1".into(), "temporal"),
    ] {
        let error = manifests(&format!("runtime: {{image: w}}, {spec}")).unwrap_err();
        assert!(error.contains(expected), "{spec}: {error}");
    }
    let error = manifests(&format!("{PLAIN}, runtime: {{image: w, env: [{{name: TEMPORAL_ADDRESS, value: a}}]}}"));
    assert!(error.unwrap_err().contains("Orbiter sets this variable"));
}

#[test]
fn a_gate_gets_a_new_run_when_it_changes_or_its_retry_is_due() {
    let (now, hour) = (Timestamp::UNIX_EPOCH, jiff::SignedDuration::from_hours(1));
    let id = |workflow: &str, input, retry_after, queue| {
        let gate = crate::temporal::gate::GateWorkflow { workflow: workflow.into(), input, retry_after };
        gate.run_id("shop_orders", &BuildId("1-a".into()), queue, now)
    };
    let first = id("Smoke", GateInput::None, None, "a/b");
    assert!(first.starts_with("test-shop_orders:1-a-a-b-"), "{first}");
    assert_eq!(id("Smoke", GateInput::None, Some(now + hour), "a/b"), first);
    assert_ne!(id("Smoke", GateInput::None, Some(now - hour), "a/b"), first);
    assert_ne!(id("Other", GateInput::None, None, "a/b"), first);
    assert_ne!(id("Smoke", GateInput::Given(1.into()), None, "a/b"), first);
    assert_ne!(id("Smoke", GateInput::None, None, "a-b"), first);
}

#[test]
fn a_gates_input_is_json_from_a_config_map_or_a_secret() {
    let from = |kind, value: Option<&str>| {
        let input = GateInput::From { object: ObjectKey::new(kind, "shop", "a"), key: "k".into() };
        let found = input.resolve(value.map(|value| json!({"data": {"k": value}})).as_ref());
        found.map(|content| content.map(|it| (it.expose().to_vec(), it.is_secret())).unwrap())
    };
    assert_eq!(from("ConfigMap", Some("[1]")), Ok((b"[1]".into(), false)));
    assert_eq!(from("Secret", Some("WzFd")), Ok((b"[1]".into(), true)));
    assert_eq!(from("ConfigMap", Some("word")), Err("the key k of ConfigMap shop/a is not JSON".into()));
    assert_eq!(from("Secret", None), Err("there is no Secret shop/a".into()));
}
