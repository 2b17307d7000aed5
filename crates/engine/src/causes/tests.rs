use serde_json::{Value, json};

use super::*;

const CLUSTER: &str = "clusters/main";
const PROVIDER: &str = "providers/dc";
const SHOP: &str = "clusters/main/workloads/shop";

fn wait(path: &str, target: &str, code: &str, on: &[&str]) -> Value {
    json!({"node": path, "target": target, "code": code, "reason": format!("{code}; mend it"), "blocked": true, "on": on})
}

fn with(mut line: Value, key: &str, value: Value) -> Value {
    line[key] = value;
    line
}

fn held(path: &str, target: &str, code: &str, on: &[&str]) -> Value {
    let line = with(wait(path, target, code, on), "step", json!(format!("restart {target}")));
    with(line, "reason", json!(format!("restart {target}: {code}")))
}

fn finding(code: &str, subject: &str, on: &[&str], because: &[Value]) -> Value {
    json!({"code": code, "subject": subject, "message": code, "on": on, "because": because})
}

fn report(waiting: Vec<Value>, errors: Vec<Value>) -> Report {
    serde_json::from_value(json!({"waiting": waiting, "errors": errors})).unwrap()
}

/// Each cause as `SYMPTOM > … > CAUSE of SUBJECT (PLACES)`.
fn outline(causes: &[RootCause]) -> Vec<String> {
    let line = |cause: &RootCause| {
        let codes: Vec<_> = cause.chain.iter().chain([&cause.fault]).map(|fault| fault.code.as_str()).collect();
        format!("{} of {} ({})", codes.join(" > "), cause.fault.subject, cause.affects.len())
    };
    causes.iter().map(line).collect()
}

fn all_causes(waiting: Vec<Value>, errors: Vec<Value>) -> Vec<String> {
    outline(&root_causes(&report(waiting, errors), |_, _| true))
}

#[test]
fn twenty_apps_lead_through_a_node_to_its_full_disk_and_not_to_a_service_that_is_broken_there() {
    let app = |number| {
        let node = finding("node-unavailable", "Node w2", &["w2"], &[]);
        let pod = finding("pod-unschedulable", &format!("pod {number}"), &[], &[node]);
        with(wait(&format!("{SHOP}{number}"), "", "workload-unready", &[]), "because", json!([pod]))
    };
    let mut waiting: Vec<_> = (0..20).map(app).collect();
    let disk = json!([finding("disk-full", "w2", &[], &[])]);
    waiting.push(with(wait(CLUSTER, "w2", "node-not-ready", &[]), "because", disk));
    waiting.push(with(wait(PROVIDER, "w2", "service-dies", &[]), "degraded", json!(true)));
    let chain = "workload-unready > pod-unschedulable > node-unavailable > node-not-ready > disk-full of w2 (21)";
    assert_eq!(all_causes(waiting.clone(), Vec::new()), ["service-dies of w2 (1)", chain]);

    let causes = root_causes(&report(waiting, Vec::new()), |path, _| path.name() == "shop7");
    assert_eq!(outline(&causes), [chain]);
    let first = &causes[0].chain[0];
    assert_eq!((first.path.name(), first.next_step.as_deref()), ("shop7", Some("mend it")));
}

#[test]
fn a_machine_that_does_not_answer_explains_all_that_waits_on_it() {
    let error = json!({"node": PROVIDER, "target": "cp1", "code": "host-unreachable", "message": "timed out"});
    let waiting = vec![
        wait(SHOP, "", "no-api", &[CLUSTER]),
        wait(CLUSTER, "", "api-down", &["cp1", "providers/dc/loadBalancer"]),
        wait(CLUSTER, "cp1", "machine-unseen", &[]),
        wait("providers/dc/loadBalancer", "web", "no-healthy-backend", &["w1"]),
    ];
    let expected = ["no-api > api-down > host-unreachable of cp1 (4)", "no-healthy-backend of web (1)"];
    assert_eq!(all_causes(waiting, vec![error]), expected);
}

#[test]
fn a_failed_start_and_the_service_that_dies_are_one_cause() {
    let dies = with(wait(PROVIDER, "w1", "service-dies", &[]), "degraded", json!(true));
    let error = json!({"node": PROVIDER, "target": "w1", "code": "step-failed", "message": "it has failed"});
    let causes = |waits_for: Value, failed_by: Value| {
        all_causes(vec![with(dies.clone(), "service", waits_for)], vec![with(error.clone(), "service", failed_by)])
    };
    assert_eq!(causes(json!("app"), json!("app")), ["step-failed > service-dies of w1 (1)"]);
    for (waits_for, failed_by) in [(json!("app"), json!("db")), (json!("app"), Value::Null), (Value::Null, Value::Null)]
    {
        assert_eq!(causes(waits_for, failed_by), ["step-failed of w1 (1)", "service-dies of w1 (1)"]);
    }
}

#[test]
fn a_service_of_the_host_does_not_hide_the_cluster_behind_a_load_balancer() {
    let waiting = vec![
        wait("providers/dc/loadBalancer", "api", "no-healthy-backend", &["cp1"]),
        wait(PROVIDER, "cp1", "service-dies", &[]),
        wait(CLUSTER, "cp1", "component-unhealthy", &[]),
    ];
    let expected =
        ["component-unhealthy", "service-dies"].map(|code| format!("no-healthy-backend > {code} of cp1 (2)"));
    assert_eq!(all_causes(waiting, Vec::new()), expected);
}

#[test]
fn steps_that_are_held_for_one_reason_are_one_cause() {
    let waiting = ["a", "b", "c"].map(|machine| held(PROVIDER, machine, "paused", &[]));
    assert_eq!(all_causes(waiting.into(), Vec::new()), ["paused of a, b, c (3)"]);
    let waiting = vec![held(CLUSTER, "a", "budget-spent", &["b"]), wait(PROVIDER, "b", "check-fails", &[])];
    assert_eq!(all_causes(waiting, Vec::new()), ["budget-spent > check-fails of b (2)"]);
}

#[test]
fn a_finding_is_shared_within_a_cluster_only() {
    let secret = json!([finding("secret-missing", "Secret shop/db", &[], &[])]);
    let paths = [SHOP, "clusters/main/workloads/jobs", "clusters/test/workloads/shop"];
    let waiting = paths.map(|path| with(wait(path, "", "unready", &[]), "because", secret.clone()));
    let expected = [2, 1].map(|places| format!("unready > secret-missing of Secret shop/db ({places})"));
    assert_eq!(all_causes(waiting.into(), Vec::new()), expected);
}

#[test]
fn waits_that_form_a_circle_or_lead_nowhere_are_not_lost() {
    let waiting = vec![
        held(PROVIDER, "tail", "third", &["a"]),
        held(PROVIDER, "a", "first", &["b"]),
        held(PROVIDER, "b", "second", &["a"]),
        held(PROVIDER, "c", "alone", &["c", "gone"]),
    ];
    assert_eq!(all_causes(waiting, Vec::new()), ["second > first of a (3)", "alone of c (1)"]);
}
