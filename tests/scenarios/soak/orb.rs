//! The orb under test: five nodes, an app, and two daemons that follow the checkout.

use std::time::{Duration, Instant};

use orbiter_testkit::artifacts::share_cache;
use orbiter_testkit::cluster::Cluster;
use orbiter_testkit::ports::free_ports;
use orbiter_testkit::project::Project;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::records::Records;
use crate::limits::daemon::Daemon;
use crate::trials;

pub const LEDGER: &str = include_str!("ledger.yml");
/// A trial may take five minutes to fail, and its undo comes after that.
const STALLED_AFTER: Duration = Duration::from_mins(8);
const INTERVAL: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);
const LOG_LINES: usize = 300;

/// Prints `orbiter why` and the end of each daemon's log if the test fails.
pub struct Orb {
    pub records: Records,
    /// Events kill this one.
    pub daemon: Daemon,
    /// This one lives as long as the test, so a leak shows in it. It takes the lease whenever it finds work first.
    pub standby: Daemon,
    /// The last good tree.
    pub tree: Value,
    /// The lab is dropped last, since all of the above connect to it.
    pub cluster: Cluster,
}

/// `bastion` names the daemon's cache.
fn launch(project: &Project, bastion: &str) -> Daemon {
    let ([port], mut command) = (free_ports::<1>(), project.command(&["daemon"]));
    command.arg(format!("--listen=127.0.0.1:{port}")).arg(format!("--interval={}s", INTERVAL.as_secs()));
    let process = project.start(command.arg("--cache-dir").arg(project.scratch(bastion)));
    process.wait_until_it_says("is in force", STALLED_AFTER);
    Daemon { process, url: format!("http://127.0.0.1:{port}") }
}

impl Orb {
    pub fn start() -> Self {
        let cluster = Cluster::local();
        let mut tree = trials::five_nodes(&cluster);
        let provider = &mut tree["providers"]["lab"];
        provider["loadBalancer"]["spec"]["services"] =
            json!({"addresses": [cluster.machines.unused_address(10)], "hostedOn": "w"});
        provider["spec"]["host"] = json!({"files": {"/etc/motd": {"content": "first"}}});
        provider["spec"]["pools"]["cp"]["rollout"] = json!({"settleTime": "10s"});
        tree["clusters"]["main"]["workloads"] =
            json!({"ledger": {"kind": "Manifests", "spec": {"path": "ledger.yml"}}});
        cluster.project.write("ledger.yml", LEDGER);
        cluster.change("five nodes and the app", &tree);

        let [daemon, standby] = ["daemon", "standby"].map(|bastion| {
            share_cache(&cluster.project.scratch(bastion)).unwrap();
            launch(&cluster.project, bastion)
        });
        let orb = Self { records: Records::start(&cluster), daemon, standby, tree, cluster };
        orb.wait_until_converged();
        orb
    }

    /// Commits the work tree with the last good tree in it.
    pub fn commit(&self) {
        self.cluster.project.commit_tree(&self.tree.to_string());
    }

    pub fn statuses(&self) -> [Value; 2] {
        [self.daemon.status(), self.standby.status()]
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < STALLED_AFTER, "gave up waiting for {what}: {:#}", json!(self.statuses()));
            std::thread::sleep(POLL);
        }
    }

    /// Waits until the condition holds twice, so far apart that both daemons have had a round in between.
    #[track_caller]
    pub fn wait_for_lasting(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let mut first = None;
        self.wait_for(what, || condition() && first.get_or_insert_with(Instant::now).elapsed() > INTERVAL + 2 * POLL);
    }

    #[track_caller]
    pub fn wait_until_converged(&self) {
        let commit = self.cluster.project.git(&["rev-parse", "HEAD"]);
        self.wait_for_lasting("both daemons to converge, and both writers to get through", || {
            self.statuses().iter().all(|status| status["state"] == "converged" && status["commit"] == commit)
                && self.records.are_written() == [true; 2]
        });
    }

    pub fn restart_daemon(&mut self) {
        self.daemon = launch(&self.cluster.project, "daemon");
    }

    pub fn kill_daemon(&mut self) {
        self.daemon.process.signal(Signal::KILL);
        self.daemon.process.wait(STALLED_AFTER);
    }

    pub fn stop_daemons(&mut self) {
        for Daemon { process, .. } in [&mut self.daemon, &mut self.standby] {
            process.terminate();
            assert_eq!(process.wait(STALLED_AFTER), Some(0));
        }
    }
}

impl Drop for Orb {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for (name, daemon) in [("daemon", &self.daemon), ("standby", &self.standby)] {
            let log = daemon.process.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("=== the {name}'s log\n{}", lines[lines.len().saturating_sub(LOG_LINES)..].join("\n"));
        }
        eprintln!("=== the writers\n{}; getting through: {:?}", self.records.summary(), self.records.are_written());
        eprintln!("=== orbiter why\n{}", self.cluster.project.run(&["why"]).output());
    }
}
