//! Bad changes to plain hosts: each stops at one machine, is undone there, and is remembered.

use std::time::Duration;

use jiff::Timestamp;
use orbiter_testkit::Machines;
use orbiter_testkit::project::{Project, holds_within};
use serde_json::{Value, json};

use crate::hosts::tree;

const LIMIT: Duration = Duration::from_mins(1);

/// A service that logs each of its starts in /starts, and reads the file `config`.
fn app(config: &str, script: &str) -> Value {
    let unit = format!("[Service]\nExecStartPre=/bin/sh -c 'echo >>/starts'\nExecStart=/bin/sh {config}\n");
    let unit_file = "/etc/systemd/system/app.service";
    json!({
        "files": {unit_file: {"content": unit}, config: {"content": script, "check": "sh -n '%s'"}},
        "services": {"app": {"restartOn": [config, unit_file]}},
    })
}

/// How often the service has started on each host, the most first.
fn starts(machines: &Machines) -> Vec<usize> {
    let mut counts: Vec<_> = machines.on_all("cat /starts").iter().map(String::len).collect();
    counts.sort_by(|a, b| b.cmp(a));
    counts
}

#[test]
fn a_bad_config_stops_at_one_host_is_undone_there_and_is_tried_again_only_on_request() {
    let machines = Machines::boot(3);
    let all_run = |path: &str, script: &str| {
        assert_eq!(machines.on_all(&format!("systemctl is-active -q app; cat {path}")), [script; 3]);
    };
    let project = Project::converged(&tree(&machines, &app("/etc/app.sh", "exec sleep 1d").to_string()));

    let mut bad = app("/etc/app.sh", "echo no such option; exit 1");
    let failed = project.apply_tree(&tree(&machines, &bad.to_string())).exits(1);
    let failed = failed.says("app does not stay running").says("undo the failed change");
    let output = failed.says("no such option").output();
    all_run("/etc/app.sh", "exec sleep 1d");
    assert_eq!(starts(&machines), [3, 1, 1], "{output}");

    bad["files"]["/etc/motd"] = json!({"content": "unrelated"});
    let unrelated = tree(&machines, &bad.to_string());
    let mut steps = project.apply_tree(&unrelated).exits(1).says("app does not stay running").steps();
    steps.retain(|step| step.starts_with('m'));
    steps.sort();
    assert_eq!(steps, ["m1: write /etc/motd", "m2: write /etc/motd", "m3: write /etc/motd"]);

    let retried = format!("retryAfter: {}\n          host:", Timestamp::now());
    project.apply_tree(&unrelated.replace("host:", &retried)).exits(1).says("undo the failed change");
    assert_eq!(starts(&machines).iter().sum::<usize>(), 7);

    project.commit_tree(&tree(&machines, &app("/etc/app.sh", "if then").to_string()));
    project.takeoff().exits(1).says("the new /etc/app.sh fails its check");
    project.apply_tree(&tree(&machines, &app("/etc/app.sh", "exec sleep 1d").to_string())).exits(0);
    assert_eq!(starts(&machines).iter().sum::<usize>(), 7, "a refused file and a revert restart nothing");

    project.apply_tree(&tree(&machines, &app("/etc/renamed.sh", "exec sleep 2d").to_string())).exits(0);
    all_run("/etc/renamed.sh; ! test -e /etc/app.sh", "exec sleep 2d");
}

#[test]
fn a_host_that_joins_while_a_change_has_failed_gets_the_last_good_file() {
    let machines = Machines::boot(2);
    let both = |script: &str| tree(&machines, &app("/etc/app.sh", script).to_string());
    let first = |script: &str| both(script).replace("- {name: m2,", "# {name: m2,");
    let project = Project::converged(&first("exec sleep 1d"));
    project.apply_tree(&first("exit 1")).exits(1);

    project.apply_tree(&both("exit 1")).exits(1).says("failed here");
    assert_eq!(machines.run("m2", "systemctl is-active -q app; cat /etc/app.sh /starts"), "exec sleep 1d\n");
    machines.run("m2", "echo drift >/etc/app.sh");
    project.takeoff().exits(1);
    assert_eq!(machines.on_all("cat /etc/app.sh"), ["exec sleep 1d"; 2]);
}

#[test]
fn a_rotated_secret_that_a_service_reads_does_not_stay_on_the_host() {
    let machines = Machines::boot(1);
    let mut host = app("/etc/app.sh", "");
    host["files"]["/etc/app.sh"] = json!({"content": {"secret": "script"}});
    let project = Project::new(&tree(&machines, &host.to_string()));
    for value in ["exec sleep 1d # marker-first", "exec sleep 1d # marker-second"] {
        project.set_secret("script", value);
        project.commit("Set the script");
        project.takeoff().exits(0);
    }
    assert_eq!(machines.run("m1", "grep -rl marker-first /etc/app.sh /var/lib/orbiter || :"), "");
    assert_eq!(machines.run("m1", "find /var/lib/orbiter/host -type f -size +0 -perm /077"), "");
}

#[test]
fn a_sudo_rule_that_shuts_orbiter_out_is_reverted_by_the_host_although_orbiter_is_killed() {
    const RULE: &str = "ops ALL=(ALL) NOPASSWD: ALL\n";
    let machines = Machines::boot(2);
    machines.on_all("useradd -m -p '*' ops; cp -r /root/.ssh /home/ops; chown -R ops /home/ops");
    machines.on_all(&format!("printf '{RULE}' >/etc/sudoers.d/ops"));
    let with_rule = |rule: &str| {
        let host = json!({"files": {"/etc/sudoers.d/ops": {"content": rule, "mode": "0440"}}});
        tree(&machines, &host.to_string()).replace("user: root", "user: ops")
    };
    let intact = || machines.on_all("cat /etc/sudoers.d/ops").iter().filter(|rule| *rule == RULE).count();
    let project = Project::converged(&with_rule(RULE));

    project.commit_tree(&with_rule("ops ALL=(ALL) NOPASSWD: /usr/bin/apt-get\n"));
    let takeoff = project.start(&mut project.command(&["takeoff"]));
    assert!(holds_within(LIMIT, || intact() == 1), "{}", takeoff.log());
    drop(takeoff);
    let is_reverted = || {
        // The revert waits for a timer, and each look starts programs on both hosts.
        std::thread::sleep(Duration::from_millis(500));
        intact() == 2
    };
    assert!(holds_within(LIMIT, is_reverted), "the host brings the old rule back");

    project.apply_tree(&with_rule(RULE)).exits(0);
    assert_eq!(intact(), 2);
}
