//! TemporalWorker against a real Temporal server, real workers of its Python SDK and a real Kubernetes control plane.
//! Only the kubelet is a fake: it runs each pod as a process, with the variables that Orbiter gave it.

mod orb;
mod server;

use std::process::Command;
use std::time::Duration;

use orbiter_testkit::project::{finish, holds_within};

use self::orb::{Orb, TIMEOUT};

const GATE: &str = "gate: {workflow: Smoke, input: {word: right}}";
const NO_DELAYS: &str = "sunset: {scaledownDelay: 0s, deleteDelay: 0s}";

#[test]
fn a_failing_gate_blocks_until_it_is_retried_or_mended() {
    let orb = Orb::new();
    let gated = |more: &str| {
        let gate = format!("{{workflow: Smoke, inputFrom: {{secretKeyRef: {{name: gate, key: input}}}}, {more}}}");
        format!("secrets: {{gate: {{input: {{secret: input}}}}}}, rollout: {{gate: {gate}}}")
    };
    orb.set_secret("input", r#"{"word": "right"}"#);
    orb.deploy("1", &gated(""));
    assert!(orb.converge().contains("start the gate of 1-"));
    orb.deploy("bad", &gated(""));
    orb.takeoff().exits(3).says("has failed; commit a fix, or set the gate's `retryAfter`");
    orb.all_orders_go_to("1");
    assert_eq!(orb.takeoff().exits(3).steps(), [""; 0]);

    orb.set_secret("input", r#"{"word": "wrong"}"#);
    orb.deploy("bad", &gated("retryAfter: 2020-01-01T00:00:00Z"));
    assert!(orb.converge().contains("make bad-"));
    orb.all_orders_go_to("bad");
}

#[test]
fn a_ramp_splits_workflows_and_a_revert_clears_it() {
    let orb = Orb::new();
    let rollout = format!("rollout: {{{GATE}, steps: [{{ramp: 25, pause: 1h}}, {{ramp: 50, pause: 1h}}]}}");
    orb.deploy("1", &rollout);
    orb.converge();
    orb.deploy("2", &rollout);
    orb.take_off_until("stays at 25% of new workflows until");
    let (counts, ids) = (orb.run_orders(200), orb.versions());
    println!("a ramp of 25% split 200 workflows {counts:?}");
    // Four standard deviations.
    assert!((26..=74).contains(&counts["2"]) && counts.len() == 2, "{counts:?}");
    for command in ["plan", "status"] {
        let progress = format!("step 1 of 2, {} 75%, {} 25%", ids["1"], ids["2"]);
        orb.run(&[command]).says(&progress).says("stays at 25%");
    }

    orb.deploy("2", &format!("wait: false, {rollout}"));
    orb.stays_converged();

    orb.deploy("1", &rollout);
    assert!(orb.converge().contains("clear the ramp"));
    assert!(orb.routing()["rampingDeploymentVersion"].is_null());
    orb.all_orders_go_to("1");
    orb.stays_converged();
}

#[test]
fn a_pinned_workflow_ends_on_its_old_build_which_then_goes() {
    let mut orb = Orb::new();
    orb.workspace = "{quota: {cpu: 2}, defaultRequests: {cpu: 1}}";
    let spec = format!("replicas: 1, rollout: {{steps: [{{ramp: 50, pause: 30s}}]}}, {NO_DELAYS}");
    let volumes = "volumes: [{name: a, emptyDir: {}}, {name: b, secret: {secretName: old}}]";
    let only_first = format!("{volumes}, secrets: {{old: {{a: b}}}}, resources: {{limits: {{memory: 0.5Gi}}}}");
    orb.deploy("1", &format!("{spec}, {only_first}"));
    orb.converge();
    let (order, old_pod) = (orb.open_order(), orb.pods().remove(0));
    orb.deploy("2", &spec);
    orb.take_off_until("stays at 50%");
    let steps = orb.converge();
    assert!(steps.contains("make 2-") && !steps.contains("ramp"), "{steps}");
    orb.all_orders_go_to("2");
    orb.run(&["plan"]).says("is draining");
    orb.stays_converged();

    // The draining build uses the quota that a third one needs.
    orb.deploy("3", NO_DELAYS);
    orb.takeoff().exits(3).says("requests.cpu");
    assert_eq!(orb.builds(), ["1=1", "2=1"]);
    orb.deploy("2", &spec);

    assert!(orb.pods().contains(&old_pod) && orb.list("secrets").len() == 1);
    orb.server.release(&order);
    assert_eq!(orb.server.result(&order), orb.versions()["1"]);
    orb.take_off_until_builds_are(&["2=1"]);
    assert_eq!(orb.versions().into_keys().collect::<Vec<_>>(), ["2"]);
    assert!(orb.list("secrets").is_empty());
}

#[test]
fn a_person_takes_over_and_hands_back() {
    let orb = Orb::new();
    let name = format!("--deployment-name {}", orb.name_in_temporal());
    orb.deploy("1", "");
    orb.converge();
    assert!(orb.info()["managerIdentity"].as_str().is_some_and(|it| it.starts_with("orbiter-")));
    orb.server.by_hand(&format!("manager-identity set --self {name}"));
    orb.deploy("2", "");
    orb.takeoff().exits(3).says("the routing is held by ada");
    orb.all_orders_go_to("1");
    orb.server.by_hand(&format!("manager-identity unset {name}"));
    orb.converge();
    orb.all_orders_go_to("2");

    orb.deploy("1", "rollout: {strategy: Manual}");
    orb.takeoff().exits(3).says("the strategy is Manual");
    orb.server.by_hand(&format!("set-current-version {name} --build-id {}", orb.versions()["1"]));
    orb.converge();
    orb.all_orders_go_to("1");

    // Going back within the hour takes no steps, and no gate, which here would fail.
    orb.deploy("2", "rollout: {gate: {workflow: Smoke, input: {word: other}}, steps: [{ramp: 1, pause: 1h}]}");
    orb.converge();
    orb.all_orders_go_to("2");
}

#[test]
fn builds_outlive_their_entry_and_a_destroy_waits_for_open_workflows() {
    let orb = Orb::new();
    orb.deploy("1", "");
    orb.converge();
    let (order, id) = (orb.open_order(), orb.versions()["1"].clone());
    orb.commit_workload("");
    orb.converge();
    orb.run(&["plan"]).says("open workflows may need it, so it stays");
    orb.deploy("1", "name: other");
    orb.run(&["plan"]).says("works under a former name or namespace");

    orb.commit_workload(&orb.worker("1", "").replace("kind:", "destroy: true, kind:"));
    orb.take_off_until("is draining");
    assert_eq!(orb.builds(), ["1=1"]);
    orb.server.release(&order);
    assert_eq!(orb.server.result(&order), id);
    assert!(orb.converge().contains("delete the worker deployment in Temporal"));
    assert!(orb.builds().is_empty() && orb.info().is_null());
    orb.stays_converged();
}

#[test]
fn certificates_and_the_api_key_come_from_secrets_and_change_on_every_build() {
    let mut orb = Orb::new();
    let server = orb.server;
    orb.deploy("1", "");
    orb.converge();
    let order = orb.open_order();

    for (secret, file) in [("ca", "ca.crt"), ("cert", "client.crt"), ("key", "client.key")] {
        orb.set_secret(secret, server.read(file));
    }
    let secured = |client: &str| {
        let addresses =
            format!("address: '127.0.0.1:{}', http: 'https://127.0.0.1:{}'", server.grpc_tls, server.http_tls);
        let tls = format!("{{serverName: temporal.test, ca: {{secret: ca}}, {client}}}");
        format!("{{{addresses}, apiKey: {{secret: api-key}}, tls: {tls}}}")
    };
    let before = orb.pods();
    let pair = "cert: {secret: cert}, key: {secret: key}";
    for (client, key, code, refusal) in [
        ("cert: {secret: cert}, key: {secret: ca}", "first-api-key", 2, "are not a certificate and its key"),
        ("", "first-api-key", 3, "CertificateRequired"),
        (pair, "no-api-key", 3, "403 Forbidden"),
    ] {
        orb.connection = secured(client);
        orb.set_secret("api-key", key);
        orb.deploy("2", "");
        orb.takeoff().exits(code).says(refusal);
        assert_eq!(orb.pods(), before);
    }

    let replace_key = |key: &str| {
        orb.set_secret("api-key", format!("\u{feff}{key}\r\n"));
        orb.deploy("2", "");
        let (before, shown) = (orb.pods(), orb.run(&["plan"]).output() + &orb.takeoff().exits(0).output());
        assert!(!shown.contains(key) && !shown.contains("PRIVATE KEY"), "{shown}");
        assert!(holds_within(TIMEOUT, || orb.pods().iter().all(|pod| !before.contains(pod))));
        assert_eq!(orb.builds(), ["1=1", "2=1"]);
        orb.all_orders_go_to("2");
    };
    replace_key("first-api-key");
    replace_key("second-api-key");
    let through_proxy = format!("127.0.0.1:{}", server.grpc_tls);
    assert!(orb.list("pods").iter().all(|pod| pod["spec"]["containers"][0]["env"][0]["value"] == through_proxy));
    server.release(&order);
    assert_eq!(server.result(&order), orb.versions()["1"]);
    orb.stays_converged();
}

#[test]
fn a_new_address_reaches_an_old_build_only_once_it_works() {
    let mut orb = Orb::new();
    let server = orb.server;
    orb.deploy("1", "");
    orb.converge();
    let order = orb.open_order();
    orb.deploy("2", "");
    orb.converge();
    let addresses = |orb: &Orb| -> Vec<_> {
        let deployments = orb.list("deployments");
        deployments
            .iter()
            .map(|it| it["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"].clone())
            .collect()
    };
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (first, wrong) = (format!("127.0.0.1:{}", server.grpc), silent.local_addr().unwrap().to_string());
    orb.connection = orb.connection.replace(&format!("'{first}'"), &format!("'{wrong}'"));
    orb.deploy("2", "");
    orb.take_off_until("the old builds keep their address");
    orb.run(&["takeoff", "--timeout", "3s"]).exits(3).says("the old builds keep their address");
    assert_eq!(addresses(&orb), [first.as_str(), wrong.as_str()]);

    let right = format!("localhost:{}", server.grpc);
    orb.connection = orb.connection.replace(&format!("'{wrong}'"), &format!("'{right}'"));
    orb.deploy("2", "");
    orb.converge();
    assert_eq!(addresses(&orb), [right.as_str(); 2]);
    server.release(&order);
    assert_eq!(server.result(&order), orb.versions()["1"]);
}

#[test]
fn the_first_build_ramps_up_beside_unversioned_workers() {
    let orb = Orb::new();
    let mut worker = Command::new(server::python());
    worker.arg(format!("{}/worker.py", server::FILES)).env_clear().env("QUEUE", &orb.namespace);
    worker.env("TEMPORAL_ADDRESS", format!("127.0.0.1:{}", orb.server.grpc)).env("TEMPORAL_WORKER_BUILD_ID", "none");
    let _worker = orb.start(&mut worker);
    orb.all_orders_go_to("none");
    orb.deploy("1", "rollout: {steps: [{ramp: 50, pause: 1h}]}");
    std::thread::scope(|scope| {
        let takeoff = scope.spawn(|| orb.take_off_until("stays at 50%"));
        // This server forgets an idle worker within seconds.
        while !takeoff.is_finished() {
            orb.run_orders(1);
            std::thread::sleep(Duration::from_millis(500));
        }
    });
    assert_eq!(orb.run_orders(40).into_keys().collect::<Vec<_>>(), ["1", "none"]);
}

/// The API server forwards to no loopback address, so this test runs itself again in a network of its own.
#[test]
fn a_server_in_the_cluster_is_reached_through_the_api_server() {
    let Ok(address) = std::env::var("OWN_ADDRESS") else {
        let script = r#"ip link set lo up && ip address add "$OWN_ADDRESS/32" dev lo && exec "$@""#;
        let mut again = Command::new("unshare");
        again.args(["--net", "sh", "-c", script, "sh"]).arg(std::env::current_exe().expect("it has a path"));
        again.args(["--exact", "temporal::a_server_in_the_cluster_is_reached_through_the_api_server"]);
        finish(again.env("OWN_ADDRESS", "192.0.2.10"), b"").exits(0).says("1 passed");
        return;
    };
    let mut orb = Orb::new();
    orb.server.offer_as_service(&address);
    orb.connection = format!("{{address: '127.0.0.1:{}', http: 'http://frontend.default.svc:7243'}}", orb.server.grpc);
    let worker = orb.worker("1", &format!("rollout: {{{GATE}}}"));
    orb.commit_workload(&worker);
    orb.converge();
    orb.all_orders_go_to("1");
    orb.commit_workload(&worker.replace("kind:", "destroy: true, kind:"));
    assert!(orb.converge().contains("delete the version 1-"));
    assert!(orb.info().is_null());
}
