//! `orbiter import flux`, and the takeoff that follows it. Flux does not run here: kubectl and helm leave the objects and
//! releases as its controllers do.

use std::process::Command;

use orbiter_testkit::artifacts::Registry;
use orbiter_testkit::project::finish;
use serde_json::json;

use super::*;

const TREE: &str = "kind: Orb
name: demo
clusters:
  main: # the one cluster
    kind: ExternalCluster
    spec: {kubeconfig: {secret: kubeconfig}}
";
const IMPORT: [&str; 4] = ["import", "flux", "../fleet/clusters/prod", "--age-key=../age.key"];

/// Runs a shell command beside the checkout.
#[track_caller]
fn shell(project: &Project, line: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", line]).current_dir(project.scratch("")).env("HOME", project.home());
    finish(&mut command, b"").exits(0).stdout
}

fn write_fleet(project: &Project, namespace: &str, registry: &str) {
    let text = include_str!("flux/fleet.txt").replace("NS", namespace).replace("REGISTRY", registry);
    for (path, content) in text.split("== ").filter_map(|file| file.split_once('\n')) {
        project.write(&format!("../fleet/{path}"), content);
    }
}

fn encrypt_and_track(project: &Project) {
    shell(project, include_str!("flux/encrypt.sh"));
}

/// helm-controller has its own field manager, labels every object, and adds a digest to the version of a chart from
/// a registry. It applied client-side until it moved to Helm 4.
fn install_as_flux(orb: &Orb, release: &str, chart: &str, values: Value, is_server_side: bool) {
    let plugins = format!("HELM_PLUGINS={}", orb.scratch("plugins").display());
    let (chart, method) = (orb.scratch(chart).display().to_string(), format!("--server-side={is_server_side}"));
    let install = [&plugins, "helm", "install", release, &chart, "--post-renderer=origin", "--values=-", &method];
    orb.cluster.run("env", &[&install[..], &["--namespace", &orb.namespace]].concat(), &values.to_string()).exits(0);
    let rename = r#"[{"op":"test","path":"/metadata/managedFields/0/manager","value":"helm"},{"op":"replace","path":"/metadata/managedFields/0/manager","value":"helm-controller"}]"#;
    orb.by_hand(&format!("kubectl patch deployment/{release} --type=json --patch={rename}"));
}

#[test]
fn the_first_takeoff_after_an_import_restarts_nothing() {
    let (orb, registry) = (Orb::new(), Registry::start());
    let (host, db) = (registry.url().trim_start_matches("http://"), orb.fill("NS-db"));
    orb.commit_tree(TREE);
    write_fleet(&orb, &orb.namespace, host);
    shell(&orb, &format!("helm package fleet/server && helm push server-1.2.0.tgz oci://{host}/charts --plain-http"));
    shell(&orb, "helm package fleet/server --version 1.2.0+0123456789ab");

    let env = json!({"MODE": "{{ fast }}", "USER": "hidden-user", "TOKEN": "hidden-token"});
    install_as_flux(&orb, &db, "server-1.2.0+0123456789ab.tgz", json!({"env": env}), false);
    install_as_flux(&orb, "cache", "fleet/server", json!({"env": {"OLD": "yes"}}), true);
    // With `targetNamespace`, the history stays in the namespace of the HelmRelease.
    let mut stored = orb.get("secret/sh.helm.release.v1.NS-db.v1");
    stored["metadata"] = json!({"name": stored["metadata"]["name"], "labels": stored["metadata"]["labels"]});
    orb.apply("{apiVersion: v1, kind: Namespace, metadata: {name: NS-flux}}");
    orb.cluster.apply(&orb.fill("NS-flux"), &stored.to_string());
    orb.by_hand("kubectl delete secret/sh.helm.release.v1.NS-db.v1");
    let objects = shell(&orb, "kubectl kustomize applied").replace("$${", "${").replace("${REPLICAS}", "0");
    let apply = ["apply", "--server-side", "--field-manager=kustomize-controller", "--filename=-"];
    orb.cluster.run("kubectl", &apply, &objects.replace("${DOMAIN}", "hidden.example.org")).exits(0);

    let running = || {
        let objects = orb.get("deployments,secrets")["items"].as_array().expect("a list").clone();
        let own = objects.into_iter().filter(|it| it["type"] != "helm.sh/release.v1");
        own.map(|it| json!([it["metadata"]["name"], it["metadata"]["uid"], it["spec"], it["data"]])).collect::<Vec<_>>()
    };
    let before = running();
    encrypt_and_track(&orb);
    orb.write("../kubeconfig", orb.cluster.kubeconfig(&orb.namespace).to_string());
    orb.run(&[&IMPORT[..], &["--kubeconfig=../kubeconfig"]].concat()).exits(0).never_says("hidden");
    orb.commit("Import");
    let plan = orb.plan().never_says("hidden").never_says("upgrade");
    plan.says(&orb.fill("adopt the release NS/NS-db from Flux, with its history in NS-flux"));
    orb.converge();
    assert_eq!((before.len(), running()), (5, before));
    assert!(!orb.get("deployments,secrets").to_string().contains("fluxcd"));
    assert!(orb.cluster.get(&orb.fill("NS-flux"), &orb.fill("secret/sh.helm.release.v1.NS-db.v1")).is_null());
    let history = orb.by_hand("helm list --output=json").json();
    assert_eq!((&history[0]["revision"], &history[1]["revision"]), (&"1".into(), &"1".into()));
    orb.by_hand("helm get manifest NS-db").never_says("fluxcd");
    orb.commit_tree(&orb.read("orb.yml").replace("adopt: true", "adopt: false"));
    orb.stays_converged();

    // What helm-controller set goes when the chart no longer has it.
    orb.write("workloads/main/cache/values.yml", "env: {NEW: a}");
    orb.write("workloads/main/db/values.yml.j2", "env: {MODE: null, USER: null, NEW: a}");
    orb.commit("Change the values");
    orb.converge();
    for name in ["deployment/cache", "deployment/NS-db"] {
        let container = &orb.get(name)["spec"]["template"]["spec"]["containers"][0];
        assert!(!container.to_string().contains("OLD") && !container.to_string().contains("TOKEN"), "{container}");
    }
}

#[test]
fn an_import_lists_what_it_leaves_out_and_replaces_nothing_without_force() {
    let project = Project::new(TREE);
    project.set_secret("kubeconfig", "unused");
    project.commit("Add the kubeconfig");
    write_fleet(&project, "shop", "registry.example.org");
    encrypt_and_track(&project);
    project.run(&IMPORT[..3]).exits(2).says("no key opens it; pass --age-key");
    project.run(&["import", "flux", "../fleet"]).exits(2).says("name one of clusters/prod");
    project.write("left.key", "AGE-SECRET-KEY-1");
    project.run(&[&IMPORT[..3], &["--age-key=left.key"]].concat()).exits(2).says("left.key is in the checkout");
    project.git(&["clean", "--force", "left.key"]);
    project.write("../old/a.yaml", "# Old line ends\r---\r{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}\r");
    shell(&project, "cd old && git init -q && git add .");
    project.run(&["import", "flux", "../old"]).exits(2).says("a.yaml, whose lines end with CR");
    assert_eq!(project.git(&["status", "--porcelain"]), "");

    let notes = [
        "Alert shop-flux/chat: is left out",
        "HelmRelease shop-flux/db: `1.x` is no exact version",
        "HelmRelease shop/cache: `test.enable` is not carried over",
        "Kustomization shop-flux/team: is left out, since its files are in GitRepository shop-flux/team; pass --source",
        "Secret shop-flux/variables: is left out, since only Flux reads it",
    ];
    notes.iter().fold(project.run(&IMPORT).exits(0), |run, note| run.says(note));
    project.run(&["validate"]).exits(0);
    let workloads = project.read_tree()["clusters"]["main"]["workloads"].clone();
    let depends_on = ["apps", "cache", "db"].map(|name| workloads[name]["spec"]["dependsOn"].clone());
    assert_eq!(depends_on, [json!(["cache", "db"]), json!(["db"]), Value::Null]);
    assert!(project.read("orb.yml").starts_with(TREE));
    project.commit("Import");
    assert!(!project.git(&["log", "--patch"]).contains("hidden"));

    project.write("../team/a.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: a, namespace: shop}}");
    project.run(&[&IMPORT[..], &["--source=team=../team"]].concat()).exits(0).says("Added 4 workloads");
    project.write("workloads/main/apps/own.yml", "mine");
    project.run(&IMPORT).exits(2).says("would replace workloads/main/apps/own.yml; pass --force");
    project.run(&[&IMPORT[..], &["--force"]].concat()).exits(0);
    assert_eq!(project.git(&["status", "--porcelain"]).lines().count(), 2);

    let releases = project.read("../fleet/releases/all.yaml").replace("env.TOKEN", "'users[1].token'");
    project.write("../fleet/releases/all.yaml", releases);
    let forced = project.run(&[&IMPORT[..], &["--force"]].concat()).exits(0);
    forced.says("db: is paused, since the `targetPath` users[1].token may be in a list");
}
