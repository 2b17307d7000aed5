//! What holds a daemon back: a pause, a destroy, a closed window, a failed batch.

use jiff::{SignedDuration, Timestamp};
use orbiter_testkit::Machines;
use serde_json::{Value, json};

use super::support::{EMPTY, Site, app, has, motd, tree};

#[test]
fn a_pause_shows_and_holds_until_it_is_lifted() {
    let machines = Machines::boot(2);
    let site = Site::new(&tree(&machines, motd("one")));
    let daemon = site.daemon();
    daemon.wait_for_state("converged", &site.push());

    site.run(&["pause"]).exits(0);
    daemon.wait_for_words("notices", "is paused by");
    let second = site.push_tree(&tree(&machines, motd("two")));
    daemon.wait_for_state("blocked", &second);
    daemon.pass_rounds(2);
    assert!(has(&machines, "m1", "/etc/motd", "one") && has(&machines, "m2", "/etc/motd", "one"));

    machines.write("m2", "/etc/orbiter/paused", "");
    site.run(&["resume"]).exits(0);
    daemon.wait_for("m1", || has(&machines, "m1", "/etc/motd", "two"));
    daemon.wait_for_words("waiting", "/etc/orbiter/paused");
    assert!(has(&machines, "m2", "/etc/motd", "one"));
    machines.run("m2", "rm /etc/orbiter/paused");
    daemon.wait_for_state("converged", &second);
}

#[test]
fn after_destroy_nothing_is_rebuilt_until_a_newer_commit() {
    let machines = Machines::boot(1);
    let site = Site::new(&tree(&machines, motd("managed")));
    let daemon = site.daemon();
    daemon.wait_for_state("converged", &site.push());

    site.run(&["destroy", "--yes", "--timeout", "20s"]).exits(0);
    daemon.wait_for_words("waiting", "was destroyed at this commit");
    daemon.stop();
    site.push_tree("broken");
    let daemon = site.daemon();
    daemon.wait_for_words("waiting", "was destroyed at this commit");
    daemon.pass_rounds(2);
    assert!(machines.succeeds("m1", "! test -e /var/lib/orbiter && ! grep -s managed /etc/motd"));

    daemon.wait_for_state("converged", &site.push_tree(&tree(&machines, motd("managed"))));
    assert!(has(&machines, "m1", "/etc/motd", "managed"));
}

#[test]
fn a_push_of_an_older_commit_does_not_end_the_brake_of_destroy() {
    let site = Site::new(EMPTY);
    let (older, destroyed_at) = (site.push(), site.push_tree(EMPTY));
    let daemon = site.daemon();
    daemon.wait_for_state("converged", &destroyed_at);
    site.run(&["destroy", "--yes"]).exits(0);

    site.git(&["reset", "--hard", &older]);
    daemon.pass_rounds(1);
    site.push();
    assert_eq!(daemon.wait_for_words("errors", "at which orb was destroyed")["commit"], destroyed_at);
    assert!(site.remote(&["show", "orbiter/state/test:destroyed.json"]).contains(&destroyed_at));
    site.commit("Begin again");
    daemon.wait_for_state("converged", &site.push());
}

/// Two hours long, from this many hours after now, in a zone far from UTC.
fn window(hours: i64) -> Value {
    let at = |hours| {
        (Timestamp::now() + SignedDuration::from_hours(hours))
            .in_tz("Asia/Tokyo")
            .unwrap()
            .strftime("%H:%M")
            .to_string()
    };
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
    let site = Site::new(&with_window("true", -1));
    let daemon = site.daemon();
    daemon.wait_for_state("converged", &site.push());

    site.push_tree(&with_window("exit 1", 3));
    daemon.wait_for_words("waiting", "maintenance window");
    machines.write("m1", "/etc/motd", "drift");
    daemon.wait_for("the repair", || has(&machines, "m1", "/etc/motd", "managed"));
    assert_eq!(count("exit 1"), 0);

    site.push_tree(&with_window("exit 1", -1));
    daemon.wait_for_words("errors", "it was undone");
    assert!(daemon.wait_for_words("errors", "Started app.service")["errors"][0]["evidence"].is_string());
    assert_eq!((count("exit 1"), daemon.metric(r#"orbiter_trials_failed{node="providers/dc"}"#)), (0, 1.0));
    let history = || site.remote(&["log", "--patch", "orbiter/state/test"]);
    daemon.wait_for("the record", || site.run(&["status"]).output().contains("app does not stay running"));
    assert!(!history().contains("Started app.service"), "a log line is on the state branch");
}
