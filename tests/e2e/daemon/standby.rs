//! Two writers, one lease.

use orbiter_testkit::Machines;

use super::remotes::Server;
use super::support::{BROKEN, Daemon, Site, app, has, motd, tree};

/// Leaves `holder` in the middle of a rollout, in a restart that waits for /run/hold to go from m1.
fn start_a_long_step(site: &Site, machines: &Machines, holder: &Daemon) -> String {
    holder.wait_for_state("converged", &site.push());
    machines.write("m1", "/run/hold", "");
    let commit = site.push_tree(&tree(machines, app("echo new")));
    holder.wait_for("the restart", || machines.run("m1", "systemctl show -P SubState app") == "start-pre\n");
    commit
}

fn finish_the_rollout(machines: &Machines, daemon: &Daemon, commit: &str) {
    machines.run("m1", "rm /run/hold");
    daemon.wait_for_state("converged", commit);
    assert!(has(machines, "m2", "/etc/app.sh", "echo new"));
}

#[test]
fn the_standby_keeps_still_while_the_holder_lives_and_carries_on_when_it_is_killed() {
    let machines = Machines::boot(2);
    let site = Site::new(&tree(&machines, app("true")));
    let holder = site.daemon();
    let commit = start_a_long_step(&site, &machines, &holder);

    let standby = site.launch(&mut site.prepare("standby"));
    standby.pass_rounds(3);
    assert!(
        standby.get("/page.json", &[]).json()["view"]["holder"].to_string().contains(&holder.process.id().to_string())
    );
    assert!(!site.audit_trail().contains(&format!("Record {commit:.7}")), "the standby spoke for the holder");
    assert_eq!(standby.metric("orbiter_steps_done_total"), 0.0);

    drop(holder);
    finish_the_rollout(&machines, &standby, &commit);
}

#[test]
fn a_holder_that_is_cut_off_stops_before_the_standby_starts() {
    let machines = Machines::boot(2);
    let site = Site::new(&tree(&machines, app("true")));
    let server = Server::https(&site);
    let holder = site.launch(server.prepare(&site).env("ORBITER_LEASE_TERM", "8s"));
    let commit = start_a_long_step(&site, &machines, &holder);
    let standby = site.launch(&mut site.prepare("standby"));
    standby.pass_rounds(1);

    server.set_running(false);
    // A round that read the state before the cut may still repair what it finds, as the lease holds for a while.
    holder.pass_rounds(1);
    machines.write("m2", "/etc/motd", "drift");
    standby.wait_until_it_says("m2: write /etc/motd\n");
    assert!(holder.process.log().contains("stopping all steps"), "{}", holder.process.log());
    holder.wait_for("its step to be dropped", || holder.metric("orbiter_steps_running") == 0.0);
    let done = holder.metric("orbiter_steps_done_total");
    finish_the_rollout(&machines, &standby, &commit);

    server.set_running(true);
    holder.wait_for_state("converged", &commit);
    assert_eq!(holder.metric("orbiter_steps_done_total"), done);
}

#[test]
fn sigterm_in_the_middle_of_a_step_exits_0_and_frees_the_lease() {
    let machines = Machines::boot(1);
    let site = Site::new(&tree(&machines, app("true")));
    let holder = site.daemon();
    start_a_long_step(&site, &machines, &holder);
    let is_leased = || site.remote(&["ls-tree", "--name-only", "orbiter/state/test"]).contains("lease.json");
    assert!(is_leased());
    holder.stop();
    assert!(!is_leased());
}

#[test]
fn it_does_not_undo_what_a_takeoff_applied_between_two_fetches() {
    let machines = Machines::boot(1);
    let site = Site::new(&tree(&machines, motd("one")));
    let daemon = site.launch(site.prepare("bastion").env("ORBITER_INTERVAL", "1h"));
    daemon.wait_for_state("converged", &site.push());

    let applied = site.push_tree(&tree(&machines, motd("two")));
    site.takeoff().exits(0);
    site.push_tree(BROKEN);
    let pid = rustix::process::Pid::from_raw(daemon.process.id().try_into().unwrap()).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::HUP).unwrap();
    assert_eq!(daemon.wait_for_words("errors", "providres")["commit"], applied);
    assert!(has(&machines, "m1", "/etc/motd", "two"));
}
