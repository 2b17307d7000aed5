//! A push that changes one machine, on a daemon with 200 hosts and on one with 20.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::daemon::{DEADLINE, Daemon, Repo};
use crate::figures::{Figure, FigureTarget, medians};
use crate::fleet::{BenchFleet, FOLDER, MACHINE, files};
use crate::hosts::{REST, post_webhook, start_daemon, takeoff};

/// A daemon on some of the fleet's hosts, of which the first is the one that changes.
struct Site<'a> {
    fleet: &'a BenchFleet,
    hosts: &'a [SocketAddr],
    /// The first host's number in the fleet, counted from 1.
    first: usize,
    repo: Repo,
    daemon: Daemon,
}

pub fn run() -> Vec<Figure> {
    let fleet = BenchFleet::start(220);
    let (many, few) = fleet.hosts.split_at(200);
    let sites = [Site::start(&fleet, many, 1), Site::start(&fleet, few, 201)];
    let [in_many, in_few] = medians(9, |run| sites.each_ref().map(|site| site.change(run + 1)));
    for site in sites {
        site.daemon.stop();
    }
    vec![Figure::ratio("one machine's change among 200 hosts / among 20", in_many, in_few, FigureTarget::AtMost(2.0))]
}

fn tree(fleet: &BenchFleet, hosts: &[SocketAddr], revision: usize) -> String {
    let mut tree = fleet.tree(hosts, &files(20, 0));
    let own = json!({"files": {format!("{FOLDER}/own.conf"): {"content": format!("revision {revision}")}}});
    tree["providers"]["dc"]["spec"]["pools"]["all"]["machines"][0]["host"] = own;
    tree.to_string()
}

impl<'a> Site<'a> {
    fn start(fleet: &'a BenchFleet, hosts: &'a [SocketAddr], first: usize) -> Self {
        let repo = Repo::new(&tree(fleet, hosts, 0));
        println!("the first takeoff on {} hosts took {:.1} s", hosts.len(), takeoff(&repo));
        let daemon = start_daemon(&repo);
        Self { fleet, hosts, first, repo, daemon }
    }

    /// The time from the webhook until the daemon has made the change and reports that the orb has converged.
    fn change(&self, revision: usize) -> f64 {
        let commit = self.repo.push_tree(&tree(self.fleet, self.hosts, revision));
        sleep(REST);
        let start = Instant::now();
        post_webhook(&self.daemon);
        let has_converged = || {
            let status = self.daemon.status();
            status["state"] == "converged" && status["commit"] == commit.as_str()
        };
        while !has_converged() {
            assert!(start.elapsed() < DEADLINE, "{}\n{}", self.daemon.status(), self.daemon.process.log());
            sleep(Duration::from_millis(10));
        }
        let seconds = start.elapsed().as_secs_f64();
        let content = self.fleet.machines.run(MACHINE, &format!("cat /opt/hosts/{}/app/own.conf", self.first));
        assert_eq!(content.trim(), format!("revision {revision}"));
        seconds
    }
}
