//! A converged takeoff with 2,000 files on each of 20 hosts, against one with 200.

use crate::daemon::Repo;
use crate::figures::{Figure, FigureTarget, medians};
use crate::fleet::{BenchFleet, files};
use crate::hosts::{busy_seconds, converged_takeoff, takeoff};

pub fn run() -> Vec<Figure> {
    let fleet = BenchFleet::start(40);
    let (first, second) = fleet.hosts.split_at(20);
    let [large, small] = [(first, 2000), (second, 200)].map(|(hosts, count)| {
        let repo = Repo::new(&fleet.tree(hosts, &files(count, 0)).to_string());
        eprintln!("the first takeoff with {count} files took {:.1} s", takeoff(&repo));
        repo
    });
    fleet.assert_done(20, &files(2000, 0));
    // The hosts are on this computer, so their work counts too.
    let processor_time = |repo: &Repo| {
        let before = busy_seconds();
        converged_takeoff(repo);
        busy_seconds() - before
    };
    let [few, many] = medians(5, |_| [processor_time(&small), processor_time(&large)]);
    let work = "processor time of a converged takeoff, 2,000 files a host / 200";
    vec![Figure::ratio(work, many, few, FigureTarget::AtMost(10.0))]
}
