//! What `packaging/` holds, against the real systemd and the real promtool.

use std::fs;
use std::process::Command;

use orbiter_testkit::Machines;
use orbiter_testkit::project::{finish, holds_within};

use super::support::{DEADLINE, EMPTY, Repo, has, motd, tree};

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");

fn promtool(arguments: &[&str], input: &str) {
    finish(Command::new("promtool").args(arguments).current_dir(PACKAGING), input.as_bytes()).exits(0);
}

#[test]
fn the_alert_rules_pass_their_tests_and_use_metrics_that_exist() {
    promtool(&["check", "rules", "--lint-fatal", "alerts.yml"], "");
    promtool(&["test", "rules", "alerts.test.yml"], "");

    let (_machines, repo) = Repo::on_machines(1, motd("one"));
    let daemon = repo.converged_daemon();
    assert_eq!(daemon.metric(r#"orbiter_node_state{node="providers/dc",state="converged"}"#), 1.0);
    assert_eq!(daemon.metric(r#"orbiter_machine_up{machine="m1",provider="dc"}"#), 1.0);
    assert!(daemon.metric("orbiter_last_success_timestamp_seconds") > 0.0);

    let (metrics, rules) =
        (daemon.get("/metrics", &[]).body, fs::read_to_string(format!("{PACKAGING}/alerts.yml")).unwrap());
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    // Only a cluster has certificates and backups, and only a fault has causes. Unit tests cover their samples.
    let has_samples = |name: &&str| !["certificate", "backup", "cause"].iter().any(|part| name.contains(part));
    for name in words.filter(|word| word.starts_with("orbiter_")).filter(has_samples) {
        assert!(metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "no {name} in:\n{metrics}");
    }
}

#[test]
fn logs_are_json_on_request() {
    let repo = Repo::new(EMPTY);
    let daemon = repo.launch(repo.prepare("bastion").args(["--log-format", "json"]));
    repo.push_tree("kind: Orb\nname: test\na: 1\nb: 2\n");
    daemon.wait_until_it_says("not applied");
    for line in daemon.stop().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].is_string(), "{line}");
    }
}

/// m1 is the bastion, and manages m2.
#[test]
fn from_the_package_it_gets_ready_feeds_the_watchdog_converges_and_stops_cleanly() {
    let machines = Machines::boot(2);
    let mut orb: serde_json::Value = serde_json::from_str(&tree(&machines, motd("by the unit"))).unwrap();
    let spec = &mut orb["providers"]["dc"]["spec"];
    spec["ssh"] = serde_json::json!({"user": "root", "key": {"secret": "ssh-key"}});
    spec["pools"]["all"]["machines"].as_array_mut().unwrap().retain(|machine| machine["name"] == "m2");
    let repo = Repo::new(EMPTY);
    repo.set_secret("ssh-key", fs::read(machines.key_file()).unwrap());
    repo.push_tree(&orb.to_string());

    let mut package = Command::new(format!("{PACKAGING}/../scripts/package"));
    let binary = env!("CARGO_BIN_EXE_orbiter");
    // A debug build is large, so it would be slow to compress.
    package.env("ORBITER_BINARY", binary).env("DPKG_DEB_COMPRESSOR_LEVEL", "0");
    finish(package.arg(repo.scratch("package")), b"").exits(0);
    let package = repo.scratch("package").read_dir().unwrap().next().unwrap().unwrap().path();
    machines.write("m1", "/root/orbiter.deb", fs::read(package).unwrap());

    // The machine's libraries may be older than those that the binary was linked with, so these come along.
    let libraries = finish(Command::new("ldd").arg(binary), b"").exits(0).stdout;
    let libraries: Vec<_> = libraries.split_whitespace().filter(|word| word.starts_with('/')).collect();
    let name = |path: &str| format!("/opt/orbiter/{}", path.rsplit('/').next().unwrap());
    libraries.iter().for_each(|path| machines.write("m1", &name(path), fs::read(path).unwrap()));
    let loader = name(libraries.iter().find(|path| path.contains("/ld-")).unwrap());
    let wrapper = format!("#!/bin/sh\nexec {loader} --library-path /opt/orbiter /usr/bin/orbiter \"$@\"\n");
    machines.write("m1", "/usr/local/bin/orbiter", wrapper);

    let archive = Command::new("tar").arg("-cC").arg(repo.origin.bare()).arg(".").output().unwrap().stdout;
    machines.write("m1", "/root/fleet.tar", archive);
    machines.write("m1", "/etc/orbiter/identity.txt", fs::read(repo.identity_file()).unwrap());
    let settings = "ORBITER_REPO=/var/lib/orbiter-daemon/fleet.git\nORBITER_INTERVAL=1h\n";
    machines.write("m1", "/etc/orbiter/orbiter.env", settings);
    machines.write("m1", "/etc/systemd/system/orbiter.service.d/test.conf", "[Service]\nWatchdogSec=1min\n");
    assert_eq!(machines.run("m1", include_str!("install.sh")), "");

    let show =
        |property: &str| machines.run("m1", &format!("systemctl show orbiter --value -p {property}")).trim().to_owned();
    let journal = || machines.run("m1", "journalctl -u orbiter");
    assert!(holds_within(DEADLINE, || show("StatusText").starts_with("converged")), "{}", journal());
    assert!(has(&machines, "m2", "/etc/motd", "by the unit"));
    assert_eq!([show("LimitCORE"), show("MemorySwapMax")], ["0", "0"]);
    let fed = show("WatchdogTimestampMonotonic");
    assert!(holds_within(DEADLINE, || show("WatchdogTimestampMonotonic") != fed), "{}", journal());
    machines.run("m1", "systemctl stop orbiter");
    assert_eq!([show("Result"), show("NRestarts")], ["success", "0"], "{}", journal());

    machines.run("m1", "zgrep -q timeout /usr/share/man/man1/orbiter-takeoff.1.gz");
    machines.run("m1", "grep -q takeoff /usr/share/bash-completion/completions/orbiter");
    machines.run("m1", "systemctl start orbiter; dpkg --purge orbiter");
    assert!(!machines.succeeds("m1", "pgrep -u orbiter"));
    machines.run("m1", "test -s /etc/orbiter/identity.txt");
}
