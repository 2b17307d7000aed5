//! A real cluster's whole life, with a fault before, during and after its steps. `SEED` chooses which fault comes where.

mod fencing;
mod harness;

use orbiter_testkit::cluster::spec;
use serde_json::{Value, json};

use self::harness::{FILE, Harness, file_of};

fn app(version: &str) -> Value {
    let serve = format!("echo {version} >/tmp/index.html; exec httpd -f -p 8080 -h /tmp");
    let runtime = json!({"image": "localhost/tools:1", "port": 8080, "command": ["sh", "-c", serve]});
    let rollout = json!({"blueGreen": {"before": [{"pause": "2s"}]}, "scaleDownDelay": "2s"});
    json!({"kind": "App", "spec": {"runtime": runtime, "rollout": rollout}})
}

#[test]
fn a_cluster_is_made_changed_upgraded_and_destroyed_through_kills_and_cuts() {
    let mut harness = Harness::new();
    let mut tree = harness.cluster.tree("1.33.4", 3, 1);
    crate::shorten_trials(&mut tree);
    let set_file = |tree: &mut Value, version| {
        tree["providers"]["lab"]["spec"]["host"] = json!({"files": {FILE: {"content": file_of(version)}}});
    };
    set_file(&mut tree, 1);
    tree["clusters"]["main"]["workloads"] = json!({"shop": app("one")});
    harness.change("creation", &tree);
    harness.assert_has(["lab-cp-1", "lab-cp-2", "lab-cp-3", "lab-w-1"]);

    set_file(&mut tree, 2);
    harness.change("a change of hosts", &tree);
    let machines = &harness.cluster.machines;
    assert!(machines.names().iter().all(|name| machines.read(name, FILE) == Some(file_of(2))));

    tree["clusters"]["main"]["workloads"]["shop"] = app("two");
    harness.change("a rollout", &tree);
    assert_eq!(harness.cluster.kubectl("get deployments -o name"), "deployment.apps/shop\n");
    let address = harness.cluster.kubectl("get service shop -o jsonpath={.spec.clusterIP}");
    let fetch = format!("curl -sS --retry 5 --retry-all-errors --max-time 3 http://{address}:8080");
    assert_eq!(harness.cluster.machines.run("lab-w-1", &fetch), "two\n");

    spec(&mut tree)["version"] = json!("1.34.3");
    harness.change("an upgrade", &tree);
    harness.assert_has(["lab-cp-1", "lab-cp-2", "lab-cp-3", "lab-w-1"]);
    assert!(harness.cluster.list("nodes").iter().all(|node| node["status"]["nodeInfo"]["kubeletVersion"] == "v1.34.3"));

    tree["providers"]["lab"]["spec"]["pools"]["cp"]["perMachine"] =
        json!({"lab-cp-1": {"replaceAfter": jiff::Timestamp::now()}});
    harness.change("a replacement", &tree);
    harness.assert_has(["lab-cp-2", "lab-cp-3", "lab-cp-4", "lab-w-1"]);
    assert_eq!(Vec::from_iter(&harness.released), ["clusters/main lab-cp-1"]);

    harness.destroy();
    assert_eq!(harness.cluster.machines.labs().len(), 0);
}
