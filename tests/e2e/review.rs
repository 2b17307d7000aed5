//! `plan --offline`, as a pull request's check runs it: with no identity, in a namespace that has no network.

use std::process::Command;

use orbiter_testkit::project::{Project, Run, finish};

use crate::docs::root;
use crate::examples::copy;

fn example(name: &str) -> Project {
    copy(&root().join("examples").join(name))
}

fn offline(project: &Project, arguments: &[&str]) -> Run {
    let orbiter = project.command(&[&["plan", "--offline", "--identity", "/nonexistent"], arguments].concat());
    let mut command = Command::new("unshare");
    command.arg("--net").arg(orbiter.get_program()).args(orbiter.get_args()).current_dir(project.dir());
    command.env_clear().env("HOME", project.home()).env("PATH", std::env::var_os("PATH").unwrap_or_default());
    finish(&mut command, b"")
}

/// The steps of an offline plan, each as `IMPACT NAME TARGET: ACTION`.
fn steps(project: &Project, arguments: &[&str]) -> Vec<String> {
    let report = offline(project, &[arguments, &["--json"]].concat()).exits(0).json();
    let line = |step: &serde_json::Value| {
        let [impact, path, target, action] =
            ["impact", "node", "target", "action"].map(|key| step[key].as_str().unwrap_or_default());
        format!("{}: {action}", [impact, path.rsplit('/').next().unwrap_or_default(), target].join(" ").trim_end())
    };
    report["steps"].as_array().into_iter().flatten().map(line).collect()
}

fn edit(project: &Project, path: &str, old: &str, new: &str) {
    let text = project.read(path);
    assert!(text.contains(old), "{path} has no {old:?}");
    project.write(path, text.replace(old, new));
}

#[test]
fn a_promotion_shows_its_objects_impact_and_quota_and_writes_nothing() {
    let project = example("environments");
    let production = ["--dir", "production", "--base", "main"];
    offline(&project, &[&production[..], &["--check"]].concat()).exits(0).says("no changes");
    project.git(&["switch", "--quiet", "--create", "promote"]);
    edit(&project, "production/orb.yml", "1.36.6", "1.37.3");
    edit(&project, "production/orb.yml", "2.4.1, replicas: 3", "2.5.0, replicas: 4");
    project.commit("Promote");
    let refs = project.refs();

    let expected = [
        "disruptive main: drain and upgrade each node",
        "safe shop: update Deployment team-a/shop, which replaces its pods",
    ];
    assert_eq!(steps(&project, &production), expected);
    assert_eq!(steps(&project, &["--dir", "staging", "--base", "main"]), [""; 0]);
    for form in ["--check", "--markdown"] {
        let run = offline(&project, &[&production[..], &[form]].concat()).exits(if form == "--check" { 3 } else { 0 });
        let run = run.says("+ spec.template.spec.containers.shop.image: registry.example.org/shop:2.5.0");
        run.says("- version: 1.36.6").says("requests.cpu: 1500m of 4 → 2 of 4").says("2 steps, 1 disruptive");
    }
    assert_eq!((project.refs(), project.git(&["status", "--porcelain"])), (refs, String::new()));
    assert!(!project.cache_dir().exists());

    edit(&project, "production/orb.yml", "replicas: 4", "replicas: 9");
    let comment = offline(&project, &[&production[..], &["--markdown"]].concat()).exits(2).stdout;
    assert!(comment.starts_with("### The tree has 1 mistake") && comment.contains("more than its quota"), "{comment}");
}

#[test]
fn a_variable_shows_as_the_files_and_reloads_that_it_causes() {
    let project = example("hosts");
    edit(&project, "orb.yml", "domain: www.", "domain: shop.");
    edit(&project, "orb.yml", "            - {name: web2, address: 203.0.113.32}\n", "");
    let found = steps(&project, &[]);
    assert_eq!(found[1..3], ["safe dc web1: write /etc/nginx/conf.d/site.conf", "disruptive dc web1: reload nginx"]);
    assert!(found.len() == 4 && found[3].contains("web2: leaves the tree, and is left running"), "{found:#?}");
    offline(&project, &["--markdown"]).exits(0).says("- **disruptive:** `reload nginx`").says("shop.example.org");
}

#[test]
fn a_new_secret_shows_where_it_goes_and_never_what_it_is() {
    let tree = include_str!("fixtures/review-secrets.yml");
    let project = Project::new(tree);
    ["kubeconfig", "token"].iter().for_each(|name| project.set_secret(name, "value-one"));
    project.commit("Add the secrets");
    project.set_secret("token", "value-two");
    edit(&project, "orb.yml", "plain-one", "plain-two");
    let expected = [
        "safe orb secrets: change or rekey the secret token",
        "safe dc pool web: write /etc/token, if its secret has a new value",
        "safe shop: update Secret default/a and restart the pods that use it, if its secret has a new value",
        "safe shop: update Secret default/b",
    ];
    assert_eq!(steps(&project, &[]), expected);
    offline(&project, &[]).exits(0).says("+ data.key: (a new value)").never_says("-two");
}

#[test]
fn what_is_removed_is_destructive_unless_it_would_stay() {
    let project = example("workloads");
    edit(&project, "orb.yml", "Closed on Sundays", "Open");
    edit(&project, "orb.yml", "      version: 1.37.3\n", "      version: 1.37.3\n      podCidr: 10.9.0.0/16\n");
    edit(&project, "orb.yml", "pool: workers, nodes: 1}", "pool: workers, nodes: 0}");
    let tree = project.read("orb.yml");
    let (start, end) = (tree.find("      team-a:").unwrap(), tree.find("      pages:").unwrap());
    project.write("orb.yml", [&tree[..start], &tree[end..]].concat());
    let found = steps(&project, &[]).join("\n");
    for step in [
        "destructive main: resize, which may remove machines",
        "safe team-a: Namespace team-a leaves the tree, but only `destroy: true` deletes it",
        "destructive team-a: delete ResourceQuota team-a/",
        "safe banner: update ConfigMap team-a/banner",
    ] {
        assert!(found.contains(step), "no {step:?} in:\n{found}");
    }
    offline(&project, &[]).says("`podCidr` cannot change in a running cluster").says("→ no limit");
}

#[test]
fn a_new_build_of_a_worker_deletes_no_old_one() {
    let tree = include_str!("fixtures/review-worker.yml");
    let project = Project::new(tree);
    project.set_secret("kubeconfig", "value-one");
    project.commit("Add the secret");
    edit(&project, "orb.yml", "orders:1.4", "orders:1.5");
    let found = steps(&project, &[]).join("\n");
    assert!(found.contains("stays while open workflows may need it") && !found.contains("destructive"), "{found}");
    edit(&project, "orb.yml", "kind: TemporalWorker", "kind: TemporalWorker\n        destroy: true");
    assert!(steps(&project, &[]).join("\n").contains("destructive orders: delete Deployment"));
}

#[test]
fn a_base_that_is_unknown_broken_or_without_the_orb_is_told_apart() {
    let project = example("hosts");
    offline(&project, &["--base", "origin/absent"]).exits(2).says("fetch it");
    offline(&project, &["--markdown", "--json"]).exits(2);
    project.run(&["plan", "--base", "HEAD"]).exits(2);
    let tree = project.read("orb.yml");
    project.commit_tree("broken: [");
    project.write("orb.yml", tree);
    offline(&project, &[]).exits(0).says("the base is not valid").says("install nginx");
    assert!(steps(&project, &[])[0].starts_with("destructive orb: remove what is left out"));
    project.write("other/orb.yml", "kind: Orb\nname: other\n");
    offline(&project, &["--dir", "other"]).exits(0).says("the orb is new");
}

#[test]
fn going_back_a_minor_is_blocked_and_a_default_that_is_spelt_out_is_no_change() {
    let project = example("workloads");
    let defaults = "podCidr: [10.244.0.0/16]\n      serviceCidr: 10.96.0.0/12\n      dnsDomain: cluster.local";
    edit(&project, "orb.yml", "version: 1.37.3\n", &format!("version: 1.37.3\n      {defaults}\n"));
    offline(&project, &["--check"]).exits(0);
    edit(&project, "orb.yml", "1.37.3", "1.36.6");
    assert_eq!(offline(&project, &["--json"]).says("cannot go back a minor").json()["state"], "blocked");
}

#[test]
fn a_pull_request_shows_the_blocks_of_providers_clusters_and_hosts() {
    let tree = include_str!("fixtures/review-entries.yml");
    let project = Project::new(tree);
    for (old, new, block) in [
        (", mode: '0600'", "", "`mode` of /etc/app.conf is gone"),
        ("sshFrom: [192.0.2.0/24], ", "", "`sshFrom` is gone"),
        (", from: [192.0.2.0/24]", "", "`from` of 30080/tcp is gone"),
        ("firewall:", "#", "discard: [firewall dc]"),
        (", allow: [10.0.0.0/8]", "", "`allow` of the endpoint web is gone"),
        ("workers:", "#", "dc/b has left `workers`"),
        ("kubeadm:", "#", "`kubelet-certificate-authority` is gone"),
        ("kubelet:", "#", "`kubelet.seccompDefault` is gone"),
        (", usernameClaim: sub", "", "`oidc.usernameClaim` is gone"),
        (", groupsClaim: roles", "", "`oidc.groupsClaim` is gone"),
        (", namespaces: [shop]", "", "access of ben"),
        ("keep: 30, ", "", "set `backup.keep`"),
        ("private: true", "", "`network.private` is gone"),
        ("eu-west-1a", "eu-west-2a", "the provider was set up in eu-west-1"),
        ("{shop:", "{store:", "discard: [address shop]"),
        ("t3.small", "t3.large", "discard: [machine sky-c-NUMBER]"),
        ("count: 2", "count: 1", "delete 1 machine of the pool c"),
    ] {
        project.write("orb.yml", tree.replace(old, new));
        assert_eq!(offline(&project, &["--json"]).says(block).json()["state"], "blocked");
    }
    project.write("orb.yml", tree.replace("port: 8443", "port: 9443"));
    offline(&project, &[]).says("move the API, and restart each node");
}

#[test]
fn a_pool_with_a_count_is_reshaped_with_consent_for_each_machine() {
    let tree = include_str!("fixtures/review-entries.yml");
    let project = Project::new(tree);
    for (old, new, state) in [
        ("kind: Ec2Provider", "kind: Ec2Provider\n    discard: [machine sky-c-4]", "blocked"),
        ("kind: Ec2Provider", "kind: Ec2Provider\n    discard: [machine sky-c-4, machine sky-c-5]", "pending"),
        ("count: 2", "count: 2, replaceAfter: 2020-01-01T00:00:00Z", "pending"),
    ] {
        project.write("orb.yml", tree.replace("t3.small", "t3.large").replace(old, new));
        assert_eq!(offline(&project, &["--json"]).json()["state"], state, "{new}");
    }
}

#[test]
fn a_default_that_is_written_out_widens_access_without_a_block() {
    let project = Project::new(include_str!("fixtures/review-entries.yml"));
    edit(&project, "orb.yml", "sub, groupsClaim: roles", "email, groupsClaim: groups");
    edit(&project, "orb.yml", "seccompDefault: true", "seccompDefault: false");
    assert_eq!(offline(&project, &["--json"]).json()["state"], "pending");
    project.commit("Write the defaults out");
    edit(&project, "orb.yml", ", usernameClaim: email, groupsClaim: groups", "");
    assert_eq!(offline(&project, &["--json"]).json()["state"], "pending");
}

#[test]
fn each_edit_of_backups_has_its_own_effect() {
    let tree = include_str!("fixtures/review-entries.yml");
    let project = Project::new(tree);
    for (new, step) in [
        ("false", "disruptive main: take no more backups"),
        ("{keep: 30}", "disruptive main: put new backups only in the bastion's default folder"),
        ("{keep: 30, directory: /srv/backups}", "safe main: put new backups in another place"),
        ("{keep: 20, directory: /var/backups/demo}", "destructive main: keep fewer backups"),
        ("{keep: 40, directory: /var/backups/demo}", "safe main: change settings"),
    ] {
        project.write("orb.yml", tree.replace("{keep: 30, directory: /var/backups/demo}", new));
        assert_eq!(steps(&project, &[]), [step]);
    }
}
