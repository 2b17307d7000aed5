//! examples/inside: the daemon runs from its image in the cluster that it manages, which a bundle has brought up.

use std::fs;
use std::process::Command;
use std::time::Duration;

use orbiter_testkit::Machines;
use orbiter_testkit::artifacts::Registry;
use orbiter_testkit::cluster::{Cluster, spec};
use orbiter_testkit::git::{Origin, SshServer, git};
use orbiter_testkit::project::{Project, finish, holds_within};
use serde_json::{Value, json};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const EXAMPLE: &str = include_str!("../../examples/inside/orb.yml");
const MACHINES: [&str; 2] = ["m1", "m2"];

fn publish_image(project: &Project, registry: &Registry) {
    let (archive, mut build) = (project.scratch("image.tar"), Command::new(format!("{ROOT}/scripts/image")));
    finish(build.arg(&archive).env("ORBITER_BINARY", env!("CARGO_BIN_EXE_orbiter")), b"").exits(0);
    let image = EXAMPLE.split('"').find_map(|text| text.strip_prefix("registry.example.org/")).unwrap();
    let target = format!("{}/{image}", registry.url().replace("http:", "docker:"));
    let mut copy = Command::new("skopeo");
    copy.args(["copy", "--dest-tls-verify=false", &format!("oci-archive:{}", archive.display()), &target]);
    finish(copy.env("NO_PROXY", "127.0.0.1"), b"").exits(0);
}

/// The example's tree, with this test's addresses in place of its own.
fn example(Cluster { project, machines, .. }: &Cluster, registry: &Registry, server: &SshServer) -> Value {
    project.write("orb.yml", EXAMPLE);
    let mut tree = project.read_tree();
    for (pool, name) in ["masters", "workers"].into_iter().zip(MACHINES) {
        tree["providers"]["dc"]["spec"]["pools"][pool]["machines"][0]["address"] = json!(machines.address(name));
    }
    spec(&mut tree)["version"] = json!("1.34.3");
    // This test has no bucket.
    spec(&mut tree).as_object_mut().unwrap().remove("backup");
    let artifacts = &mut spec(&mut tree)["artifacts"];
    artifacts["source"] = json!("conda-forge");
    artifacts["mirrors"] = json!({"registries": {"registry.example.org": registry.url()}});
    tree["clusters"]["main"]["workloads"]["orbiter"]["spec"]["secrets"]["settings"] = json!({"ORBITER_REPO": server.url(), "ORBITER_STATUS_TOKEN": {"secret": "status-token"}, "ORBITER_INTERVAL": "3s"});
    tree
}

#[test]
fn the_daemon_applies_a_push_and_reboots_the_nodes_that_it_runs_on() {
    let (project, registry, origin) = (Project::new("kind: Orb\nname: prod\n"), Registry::start(), Origin::empty());
    publish_image(&project, &registry);
    let cluster = Cluster::new(project, Machines::boot(2));
    let Cluster { project, machines, .. } = &cluster;
    let server = SshServer::serve_at(&origin.bare(), machines.bastion_address());
    let mut tree = example(&cluster, &registry, &server);
    project.write("daemon.yml", include_str!("../../examples/inside/daemon.yml"));
    project.set_secret("status-token", "a-token-for-the-page");
    for (name, file) in [
        ("ssh-key", machines.key_file()),
        ("identity", project.identity_file()),
        ("deploy-key", server.key_file()),
        ("git-known-hosts", server.known_hosts()),
    ] {
        project.set_secret(name, fs::read(file).unwrap());
    }
    project.git(&["remote", "add", "origin", origin.bare().to_str().unwrap()]);
    let push = |tree: &Value| {
        let commit = project.commit_tree(&format!("{tree:#}"));
        project.git(&["push", "--quiet", "--set-upstream", "origin", "main"]);
        commit
    };
    push(&tree);

    // The takeoff has an empty cache, no registry, and neither micromamba nor mmdebstrap.
    let (bundle, connected) = (project.scratch("bundle.tar"), Project::blank().with_shared_artifacts());
    finish(project.command(&["bundle"]).arg(&bundle).env("ORBITER_CACHE_DIR", connected.cache_dir()), b"").exits(0);
    drop(registry);
    finish(project.command(&["bundle", "--load"]).arg(&bundle), b"").exits(0);
    let programs = project.scratch("programs");
    fs::create_dir(&programs).unwrap();
    std::os::unix::fs::symlink("/usr/bin/ssh", programs.join("ssh")).unwrap();
    finish(project.command(&["takeoff", "--timeout", cluster.timeout()]).env("PATH", programs), b"").exits(0);
    assert_eq!(cluster.converge("up from a bundle"), [""; 0]);

    let daemon_applies = |what: &str, tree: &Value| {
        let (commit, log) = (push(tree), || git(&origin.bare(), &["log", "--format=%B", "orbiter/state/prod"]));
        let logs = || cluster.try_kubectl("logs -n orbiter -l app=orbiter --prefix --tail=40", "").output();
        let is_recorded = || {
            std::thread::sleep(Duration::from_secs(1));
            let status = project.run(&["status", "--json"]).json();
            status["commit"] == commit && status["state"] == "converged"
        };
        assert!(holds_within(Duration::from_mins(5), is_recorded), "{}\n{}", log(), logs());
        cluster.note(what);
    };
    tree["providers"]["dc"]["spec"]["host"] = json!({"files": {"/etc/motd": {"content": "from inside"}}});
    daemon_applies("a file written", &tree);
    assert_eq!(MACHINES.map(|name| machines.run(name, "cat /etc/motd")), ["from inside"; 2]);

    let boot_ids = || MACHINES.map(|name| machines.run(name, "cat /proc/sys/kernel/random/boot_id"));
    let before = boot_ids();
    tree["providers"]["dc"]["spec"]["rebootAfter"] = json!(jiff::Timestamp::now());
    daemon_applies("both nodes rebooted", &tree);
    assert!(boot_ids().iter().all(|id| !before.contains(id)));
    assert_eq!(cluster.ready_nodes(), ["cp1", "w1"]);
    cluster.kubectl("rollout status -n orbiter deployment/orbiter --timeout=60s");
}
