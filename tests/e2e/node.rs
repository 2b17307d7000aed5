//! The commands of `orbiter node` that work on machines.

use std::process::Command;
use std::time::Duration;

use orbiter_testkit::Machines;
use orbiter_testkit::project::{Project, finish};
use serde_json::json;

use crate::hosts::tree;

const DEADLINE: Duration = Duration::from_secs(20);

#[test]
fn commands_shells_and_logs_reach_the_machines_and_show_no_secret() {
    let machines = Machines::boot(2);
    let project = Project::new(&tree(&machines, "{}"));
    project.set_secret("token", "very-secret-value");
    project.commit_tree(&tree(&machines, "{files: {/etc/token: {content: {secret: token}}}}"));
    let listed = project.run(&["node", "list", "--json"]).exits(0).json();
    assert!(listed["machines"][1]["pending"].as_array().unwrap().contains(&json!("write /etc/token")), "{listed}");
    project.takeoff().exits(0);
    project.run(&["node", "list"]).exits(0).says("HEALTH").says("healthy");

    let slowly = "printf 'it is very-sec'; until [ -e /go ]; do sleep 0.05; done; echo ret-value; exit 7";
    let mut running = project.start(&mut project.command(&["node", "exec", "m1", "--", slowly]));
    running.wait_until_it_says("it is ", DEADLINE);
    machines.write("m1", "/go", "");
    assert_eq!((running.wait(DEADLINE), running.log().as_str()), (Some(7), "it is <secret>\n"));

    let script = r"cat /etc/token; printf '\n\033[2J'; test -e /go";
    let on_all = project.run(&["node", "exec", "--all", "--", script]).exits(1).says("failed on 1 of 2 machines: m2");
    assert_eq!(on_all.stdout, "m1: <secret>\nm1: \u{fffd}[2J\nm2: <secret>\nm2: \u{fffd}[2J\n");
    let on_pool = project.run(&["node", "exec", "--pool=dc/all", "--parallel=2", "--json", "--", "echo", "a b"]);
    let result = |name| json!({"name": name, "status": 0, "stdout": "a b\n", "stderr": ""});
    assert_eq!(on_pool.exits(0).json(), json!({"machines": [result("m1"), result("m2")]}));
    project.run(&["node", "exec", "--pool", "web", "--", "true"]).exits(2).says("dc/all");
    project.run(&["node", "exec", "--", "true"]).exits(2);
    project.run(&["node", "exec", "m1", "--all", "--", "true"]).exits(2);
    project.run(&["node", "drain", "m1"]).exits(2).says("m1 is in no cluster");

    let following = project.start(&mut project.command(&["node", "logs", "m1", "probe", "--follow", "--since=1m"]));
    // The token is printed after systemd's own line about the start, so that it is the unit's last entry.
    let print = "until [ -e /print ]; do sleep 0.05; done; cat /etc/token; echo; sleep 60";
    machines.run("m1", &format!("systemd-run --quiet --unit=probe sh -c '{print}'; journalctl --sync; touch /print"));
    following.wait_until_it_says(": <secret>", DEADLINE);
    assert_eq!(project.run(&["node", "logs", "m1", "probe", "-n1", "--json"]).exits(0).json()["message"], "<secret>");

    project.run(&["node", "shell", "m1"]).exits(2).says("no terminal");
    let orbiter = project.command(&["node", "shell", "m2"]);
    let mut in_terminal = Command::new("python3");
    in_terminal
        .args(["-c", include_str!("fixtures/node-terminal.py")])
        .arg(orbiter.get_program())
        .args(orbiter.get_args());
    in_terminal.current_dir(project.dir()).envs(orbiter.get_envs().filter_map(|(name, value)| Some((name, value?))));
    finish(&mut in_terminal, b"").exits(0);
    project.run(&["history", "m2"]).says("open a shell").says("run cat");
}
