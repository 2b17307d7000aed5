//! The kubeconfig and the pinned identity of an ExternalCluster.

use orbiter_testkit::ports::closed_port;
use serde_json::{Value, json};

use super::*;

fn with_kubeconfig(orb: &Orb, edit: impl FnOnce(&mut Value)) -> Run {
    let mut kubeconfig = orb.cluster.kubeconfig(&orb.namespace);
    edit(&mut kubeconfig);
    orb.set_secret("kubeconfig", kubeconfig.to_string());
    orb.workloads(&[]);
    orb.plan()
}

#[test]
fn a_kubeconfig_may_neither_run_a_program_nor_name_a_file() {
    let orb = Orb::without_namespace();
    let exec =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [orb.scratch("ran")]});
    with_kubeconfig(&orb, |it| it["users"][0]["user"]["exec"] = exec).exits(2).says("uses `exec`");
    assert!(!orb.scratch("ran").exists());
    with_kubeconfig(&orb, |it| it["users"][0]["user"]["client-key"] = "key.pem".into()).exits(2).says("--flatten");
    with_kubeconfig(&orb, |it| it["current-context"] = "other".into()).exits(2).says("no context named \"other\"");
}

#[test]
fn a_cluster_that_does_not_answer_or_refuses_us_is_an_error_with_the_cause() {
    let orb = Orb::without_namespace();
    let (_socket, port) = closed_port();
    let closed = format!("https://127.0.0.1:{port}");
    let unreachable = with_kubeconfig(&orb, |it| it["clusters"][0]["cluster"]["server"] = closed.into());
    unreachable.exits(1).says("cannot connect to 127.0.0.1");
    let refused = with_kubeconfig(&orb, |it| it["users"][0]["user"]["token"] = "stale-token".into());
    refused.exits(1).says("refuses the credentials").never_says("stale-token");
}

#[test]
fn a_kubeconfig_saved_on_windows_works_and_is_printed_back() {
    let orb = Orb::without_namespace();
    let text = format!("\u{feff}{:#}", orb.cluster.kubeconfig(&orb.namespace)).replace('\n', "\r\n");
    orb.set_secret("kubeconfig", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    orb.workloads(&[]);
    orb.plan().exits(0).says("external, 1.");
    orb.run(&["kubeconfig"]).exits(0).says("{\n  \"apiVersion\"");
}

#[test]
fn a_cluster_other_than_the_pinned_one_is_left_alone() {
    let orb = Orb::new();
    let uid = orb.uid("namespace/kube-system");
    orb.deploy(&[]);
    let state = orb.git(&["grep", "--count", &uid, "orbiter/state/demo"]);
    assert!(!state.is_empty());

    orb.file("base/all.yml", &config_map("a", ""));
    orb.workloads(&[&folder("base")]);
    orb.commit_tree(&orb.read("orb.yml").replace("{kubeconfig:", "{uid: another, kubeconfig:"));
    orb.takeoff().exits(3).says("leads to another cluster").says(&format!("set `uid: {uid}`"));
    assert!(orb.get("configmap/a").is_null());
    orb.run(&["kubeconfig", "--for", "5m"]).exits(2).says("issues no credentials");
}

#[test]
fn a_lost_state_branch_starts_no_second_orb_even_on_a_new_bastion() {
    let orb = Orb::new();
    orb.file("old/all.yml", &config_map("old", ""));
    orb.file("new/all.yml", &config_map("new", ""));
    orb.deploy(&[&folder("old")]);
    orb.git(&["branch", "-D", "orbiter/state/demo"]);
    std::fs::remove_dir_all(orb.cache_dir()).unwrap();
    orb.workloads(&[&folder("old"), &folder("new")]);
    orb.takeoff().exits(1).says("there is no state branch");
    assert!(orb.get("configmap/new").is_null());

    let (_socket, port) = closed_port();
    with_kubeconfig(&orb, |it| it["clusters"][0]["cluster"]["server"] = format!("https://127.0.0.1:{port}").into());
    orb.takeoff().exits(1);
    assert_eq!(orb.git(&["branch", "--list", "orbiter/state/demo"]), "");
}
