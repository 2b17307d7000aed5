//! What stops a daemon from acting: a pause, a destroy, a closed window, a failed change.

use jiff::{SignedDuration, Timestamp};
use orbiter_testkit::Machines;
use serde_json::{Value, json};

use super::support::{EMPTY, Repo, SLOW, app, has, motd, tree};

#[test]
fn a_pause_shows_and_holds_until_it_is_lifted() {
    let (machines, repo) = Repo::on_machines(2, motd("one"));
    let daemon = repo.converged_daemon();

    repo.run(&["pause"]).exits(0);
    daemon.wait_for_words("notices", "is paused by");
    let second = repo.push_tree(&tree(&machines, motd("two")));
    daemon.wait_for_state("blocked", &second);
    daemon.pass_rounds(2);
    assert!(has(&machines, "m1", "/etc/motd", "one") && has(&machines, "m2", "/etc/motd", "one"));

    machines.write("m2", "/etc/orbiter/paused", "");
    repo.run(&["resume"]).exits(0);
    daemon.wait_for("m1", || has(&machines, "m1", "/etc/motd", "two"));
    daemon.wait_for_words("waiting", "/etc/orbiter/paused");
    assert!(has(&machines, "m2", "/etc/motd", "one"));
    machines.run("m2", "rm /etc/orbiter/paused");
    daemon.wait_for_state("converged", &second);
}

#[test]
fn after_destroy_nothing_is_rebuilt_until_a_newer_commit() {
    let (machines, repo) = Repo::on_machines(1, motd("managed"));
    let daemon = repo.converged_daemon();

    repo.run(&["destroy", "--yes", "--timeout", "20s"]).exits(0);
    daemon.wait_for_words("waiting", "was destroyed at this commit");
    daemon.stop();
    repo.push_tree("broken");
    let daemon = repo.daemon();
    daemon.wait_for_words("waiting", "was destroyed at this commit");
    daemon.pass_rounds(2);
    assert!(machines.succeeds("m1", "! test -e /var/lib/orbiter && ! grep -s managed /etc/motd"));

    daemon.wait_for_state("converged", &repo.push_tree(&tree(&machines, motd("managed"))));
    assert!(has(&machines, "m1", "/etc/motd", "managed"));
}

#[test]
fn a_push_of_an_older_commit_rebuilds_nothing_after_destroy() {
    let repo = Repo::new(EMPTY);
    let (older, destroyed_at) = (repo.push(), repo.push_tree(EMPTY));
    let daemon = repo.daemon();
    daemon.wait_for_state("converged", &destroyed_at);
    repo.run(&["destroy", "--yes"]).exits(0);

    repo.git(&["reset", "--hard", &older]);
    daemon.pass_rounds(1);
    repo.push();
    assert_eq!(daemon.wait_for_words("errors", "at which orb was destroyed")["commit"], destroyed_at);
    assert!(repo.remote(&["show", "orbiter/state/test:destroyed.json"]).contains(&destroyed_at));
    repo.commit("Begin again");
    daemon.wait_for_state("converged", &repo.push());
}

/// A two-hour window that opens this many hours from now, in a zone far from UTC.
fn window(hours: i64) -> Value {
    let now = Timestamp::now().in_tz("Asia/Tokyo").unwrap();
    let at = |hours| (&now + SignedDuration::from_hours(hours)).strftime("%H:%M").to_string();
    json!({"from": at(hours), "to": at(hours + 2), "timeZone": "Asia/Tokyo"})
}

#[test]
fn a_closed_window_holds_restarts_but_not_repairs_and_a_bad_change_stops_at_the_first_machine() {
    let machines = Machines::boot(3);
    let with_window = |script: &str, hours| {
        let mut pool = app(script);
        pool["maintenance"] = window(hours);
        pool["rollout"]["maxUnavailable"] = json!("67%");
        tree(&machines, pool)
    };
    let count = |text: &str| machines.names().iter().filter(|name| has(&machines, name, "/etc/app.sh", text)).count();
    let repo = Repo::new(&with_window("true", -1));
    let daemon = repo.launch_converged(repo.prepare("bastion").envs(SLOW));

    repo.push_tree(&with_window("exit 1", 3));
    daemon.wait_for_words("waiting", "maintenance window");
    machines.write("m1", "/etc/motd", "drift");
    daemon.wait_for("the repair", || has(&machines, "m1", "/etc/motd", "managed"));
    assert_eq!(count("exit 1"), 0);

    repo.push_tree(&with_window("exit 1", -1));
    daemon.wait_for_words("errors", "it was undone");
    assert!(daemon.wait_for_words("errors", "Started app.service")["errors"][0]["evidence"].is_string());
    assert_eq!((count("exit 1"), daemon.metric(r#"orbiter_trials_failed{node="providers/dc"}"#)), (0, 1.0));
    let history = || repo.remote(&["log", "--patch", "orbiter/state/test"]);
    daemon.wait_for("the record", || repo.run(&["status"]).output().contains("app does not stay running"));
    assert!(!history().contains("Started app.service"), "a log line is on the state branch");
}
