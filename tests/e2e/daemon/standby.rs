//! Two daemons, or a daemon and a takeoff, compete for one lease.

use orbiter_testkit::Machines;

use super::remotes::Server;
use super::support::{BROKEN, Daemon, Repo, SLOW, app, has, motd, tree};

/// Leaves `holder` in the middle of a rollout, in a restart that waits for /run/hold to go from m1.
fn start_a_long_step(repo: &Repo, machines: &Machines, holder: &Daemon) -> String {
    holder.wait_for_state("converged", &repo.push());
    machines.write("m1", "/run/hold", "");
    let commit = repo.push_tree(&tree(machines, app("echo new")));
    holder.wait_for("the restart", || machines.run("m1", "systemctl show -P SubState app") == "start-pre\n");
    commit
}

fn finish_the_rollout(machines: &Machines, daemon: &Daemon, commit: &str) {
    machines.run("m1", "rm /run/hold");
    daemon.wait_for_state("converged", commit);
    assert!(has(machines, "m2", "/etc/app.sh", "echo new"));
}

#[test]
fn the_standby_takes_no_step_while_the_holder_lives_and_carries_on_when_it_is_killed() {
    let (machines, repo) = Repo::on_machines(2, app("true"));
    // The term outlasts every wait of this test, so the standby must notice that the holder is dead.
    let holder = repo.launch(repo.prepare("bastion").envs(SLOW).env("ORBITER_LEASE_TERM", "90s"));
    let commit = start_a_long_step(&repo, &machines, &holder);

    let standby = repo.launch(repo.prepare("standby").envs(SLOW));
    standby.pass_rounds(3);
    let shown = standby.get("/page.json", &[]).json()["view"]["holder"].to_string();
    assert!(shown.contains(&holder.process.id().to_string()), "{shown}");
    assert!(!repo.audit_trail().contains(&format!("Record {commit:.7}")), "the standby recorded a status");
    assert_eq!(standby.metric("orbiter_steps_done_total"), 0.0);

    drop(holder);
    finish_the_rollout(&machines, &standby, &commit);
}

#[test]
fn a_holder_that_is_cut_off_stops_before_the_standby_starts() {
    let (machines, repo) = Repo::on_machines(2, app("true"));
    let server = Server::https(&repo);
    let holder = repo.launch(server.prepare(&repo).envs(SLOW).env("ORBITER_LEASE_TERM", "8s"));
    let commit = start_a_long_step(&repo, &machines, &holder);
    let standby = repo.launch(repo.prepare("standby").envs(SLOW));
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
    let (machines, repo) = Repo::on_machines(1, app("true"));
    let holder = repo.launch(repo.prepare("bastion").envs(SLOW));
    start_a_long_step(&repo, &machines, &holder);
    let is_leased = || repo.remote(&["ls-tree", "--name-only", "orbiter/state/test"]).contains("lease.json");
    assert!(is_leased());
    let signalled = std::time::Instant::now();
    holder.stop();
    assert!(signalled.elapsed().as_secs() >= 5, "the step did not get its 5 s");
    assert!(!is_leased());
}

#[test]
fn it_does_not_undo_what_a_takeoff_applied_between_two_fetches() {
    let (machines, repo) = Repo::on_machines(1, motd("one"));
    let daemon = repo.launch_converged(repo.prepare("bastion").env("ORBITER_INTERVAL", "1h"));

    let applied = repo.push_tree(&tree(&machines, motd("two")));
    repo.takeoff().exits(0);
    repo.push_tree(BROKEN);
    daemon.process.signal(rustix::process::Signal::HUP);
    assert_eq!(daemon.wait_for_words("errors", "providres")["commit"], applied);
    assert!(has(&machines, "m1", "/etc/motd", "two"));
}
