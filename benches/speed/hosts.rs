//! Takeoffs, daemon rounds and pushes against `ssh HOST true`.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use orbiter_testkit::project::Project;

use crate::daemon::{Daemon, Repo};
use crate::figures::{Figure, FigureTarget, medians, timed, with_peak_memory};
use crate::fleet::{BenchFleet, files};

const WEBHOOK_SECRET: &str = "a-secret-for-benchmarks";
/// Longer than the least time between two of the daemon's fetches.
pub const REST: Duration = Duration::from_millis(700);
const TICKS_PER_SECOND: f64 = 100.0;

pub fn few() -> Vec<Figure> {
    let fleet = BenchFleet::start(20);
    let tree = |revision| fleet.tree(&fleet.hosts, &files(20, revision)).to_string();
    let [ssh_before_first, first] = medians(7, |_| {
        fleet.wipe();
        let times = [fleet.ssh_true(&fleet.hosts), takeoff(&Repo::new(&tree(0)))];
        fleet.assert_done(20, &files(20, 0));
        times
    });

    fleet.wipe();
    let repo = Repo::new(&tree(0));
    takeoff(&repo);
    let [ssh, converged] = medians(15, |_| [fleet.ssh_true(&fleet.hosts), converged_takeoff(&repo)]);

    let daemon = start_daemon(&repo);
    let [ssh_before_push, push] = medians(15, |run| {
        let commit = repo.commit_tree(&tree(run + 1));
        sleep(REST);
        let ssh = fleet.ssh_true(&fleet.hosts);
        let start = SystemTime::UNIX_EPOCH.elapsed().expect("a clock").as_secs_f64();
        repo.git(&["push", "--quiet"]);
        post_webhook(&daemon);
        sleep(REST);
        daemon.wait_for_state("converged", &commit);
        fleet.assert_done(20, &files(20, run + 1));
        [ssh, fleet.last_change() - start]
    });
    daemon.stop();
    vec![
        Figure::ratio("converged takeoff on 20 hosts / ssh true", converged, ssh, FigureTarget::AtMost(1.1)),
        Figure::ratio("first takeoff on 20 hosts / ssh true", first, ssh_before_first, FigureTarget::None),
        Figure::ratio("push until changed on 20 hosts / ssh true", push, ssh_before_push, FigureTarget::AtMost(1.0)),
    ]
}

pub fn many() -> Vec<Figure> {
    let fleet = BenchFleet::start(220);
    let (many, few) = fleet.hosts.split_at(200);
    let [large, small] = [many, few].map(|hosts| Repo::new(&fleet.tree(hosts, &files(20, 0)).to_string()));
    takeoff(&large);
    takeoff(&small);
    fleet.assert_done(220, &files(20, 0));
    let [on_few, on_many] = medians(5, |_| [converged_takeoff(&small), converged_takeoff(&large)]);
    let (memory, _) = with_peak_memory(&large.command(&["takeoff"]));

    let daemon = start_daemon(&large);
    let [ssh, round, own] = medians(5, |_| {
        let ssh = fleet.ssh_true(many);
        sleep(REST);
        let (own, all) = (processor_seconds(&daemon), busy_seconds());
        let round = round(&daemon);
        // A round goes on without hosts that are late, but their work must count.
        sleep(REST);
        [ssh, round.max(busy_seconds() - all), processor_seconds(&daemon) - own]
    });
    daemon.stop();
    vec![
        Figure::ratio("converged takeoff on 200 hosts / on 20", on_many, on_few, FigureTarget::AtMost(11.0)),
        Figure::plain("its peak memory in MB", memory, FigureTarget::AtMost(60.0)),
        Figure::ratio("converged daemon round on 200 hosts / ssh true", round, ssh, FigureTarget::AtMost(0.25)),
        Figure::plain(
            "the daemon's own processor time per host and round, in ms",
            own * 1e3 / 200.0,
            FigureTarget::None,
        ),
    ]
}

pub fn takeoff(project: &Project) -> f64 {
    timed(&mut project.command(&["takeoff", "--json"])).0
}

#[track_caller]
pub fn converged_takeoff(project: &Project) -> f64 {
    let (seconds, run) = timed(&mut project.command(&["takeoff", "--json"]));
    assert!(run.steps().is_empty() && run.json()["state"] == "converged", "{}", run.output());
    seconds
}

/// Starts a daemon that runs a round only after a webhook.
pub fn start_daemon(repo: &Repo) -> Daemon {
    let settings = [("ORBITER_INTERVAL", "1h"), ("ORBITER_WEBHOOK_SECRET", WEBHOOK_SECRET)];
    repo.launch_converged(repo.prepare("bastion").envs(settings))
}

pub fn post_webhook(daemon: &Daemon) {
    assert_eq!(daemon.webhook(&[("X-Gitlab-Token", WEBHOOK_SECRET)], ""), 202);
}

/// How long one round takes by the daemon's own clock, its fetch included. It must have heard from every host.
pub fn round(daemon: &Daemon) -> f64 {
    let spent = || daemon.metric("orbiter_round_duration_seconds_sum");
    sleep(REST);
    let (rounds, before) = (daemon.rounds(), spent());
    post_webhook(daemon);
    daemon.wait_for("a round", || {
        sleep(REST);
        daemon.rounds() > rounds
    });
    assert_eq!((daemon.rounds(), &daemon.status()["state"]), (rounds + 1.0, &"converged".into()));
    spent() - before
}

/// The time that this computer's processors have worked, on average.
pub fn busy_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").expect("Linux");
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).map_while(|ticks| ticks.parse().ok()).collect();
    let [user, nice, system, _idle, _waiting, interrupts, soft_interrupts, ..] = ticks[..] else { panic!("{stat}") };
    let processors = stat.lines().skip(1).take_while(|line| line.starts_with("cpu")).count();
    (user + nice + system + interrupts + soft_interrupts) / TICKS_PER_SECOND / processors as f64
}

fn processor_seconds(daemon: &Daemon) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", daemon.process.id())).expect("a live daemon");
    let user_and_system = stat.rsplit_once(") ").expect("a name").1.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().expect("a number")).sum::<f64>() / TICKS_PER_SECOND
}
