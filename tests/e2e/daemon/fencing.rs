//! A holder that freezes with its connections open, while another writer takes over.

use orbiter_testkit::Machines;
use orbiter_testkit::project::holds_within;
use rustix::process::Signal;
use serde_json::json;

use super::support::{DEADLINE, Repo, tree};

/// Waits until no command of Orbiter's holds the host's lock.
const AWAIT_LOCKS: &str =
    "for lock in /run/orbiter.lock.*; do while [ -e /proc/${lock##*.}/fd/9 ]; do sleep 0.1; done; done";

/// The holder freezes as each machine's step starts, and while a host has its lock. It then wakes up, or never does.
#[test]
fn no_host_goes_back_to_the_commit_of_a_holder_that_was_suspended() {
    let machines = Machines::boot(2);
    let version = |text: &str| {
        tree(&machines, json!({"host": {"files": {"/srv/a": {"content": text}, "/srv/large": {"file": "large"}}}}))
    };
    let repo = Repo::new(&tree(&machines, json!({})));
    repo.takeoff().exits(0);

    for (moment, wakes) in [("m1: write", true), ("m2: write", true), ("locked", true), ("locked", false)] {
        let (old, new) = (format!("old {moment} {wakes}"), format!("new {moment} {wakes}"));
        repo.write("large", old.repeat(400_000));
        repo.push_tree(&version(&old));
        let mut holder = repo.start(&mut repo.command(&["takeoff", "--lease-term", "3s", "--timeout", "2m"]));
        let has_come = || {
            holder.log().contains(if moment == "locked" { "converged" } else { moment })
                || machines.succeeds("m1", "ls /run/orbiter.lock.*") && moment == "locked"
        };
        assert!(holds_within(3 * DEADLINE, has_come), "{}", holder.log());
        holder.signal(Signal::STOP);

        repo.write("large", &new);
        repo.push_tree(&version(&new));
        repo.takeoff().exits(0);
        holder.signal(if wakes { Signal::CONT } else { Signal::KILL });
        holder.wait(3 * DEADLINE);
        machines.on_all(AWAIT_LOCKS);
        assert_eq!(machines.on_all("cat /srv/a /srv/large"), [new.repeat(2), new.repeat(2)], "{}", holder.log());
    }
}
