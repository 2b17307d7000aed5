//! Commands in a repository with large files that the tree never names, against the same repository without them.

use crate::daemon::Repo;
use crate::figures::{Figure, FigureTarget, medians, timed};
use crate::fleet::{BenchFleet, files};
use crate::hosts::{converged_takeoff, takeoff};

/// Each is small enough for a tree to name it.
const LARGE_FILES: usize = 6;
const LARGE_FILE_SIZE: usize = 8 << 20;

pub fn run() -> Vec<Figure> {
    let fleet = BenchFleet::start(2);
    let [plain, large] =
        [0, 1].map(|host| Repo::new(&fleet.tree(&fleet.hosts[host..=host], &files(20, 0)).to_string()));
    println!("adding {LARGE_FILES} files of {} MiB", LARGE_FILE_SIZE >> 20);
    large.git(&["config", "core.compression", "0"]);
    large.git(&["config", "pack.window", "0"]);
    for number in 0..LARGE_FILES {
        // The content does not compress, as with images and archives.
        let mut content = vec![0_u8; LARGE_FILE_SIZE];
        rand::fill(&mut content[..]);
        large.write(&format!("assets/{number}.bin"), content);
    }
    large.commit("Add large files");
    large.push();
    println!("the first takeoff took {:.1} s, and {:.1} s without them", takeoff(&large), takeoff(&plain));

    let [with, without] = medians(9, |_| [&large, &plain].map(|repo| converged_takeoff(repo)));
    let [status_with, status_without] = medians(9, |_| [&large, &plain].map(status));
    let [change_with, change_without] = medians(5, |run| {
        let times = [(&large, 1), (&plain, 0)].map(|(repo, host)| {
            repo.push_tree(&fleet.tree(&fleet.hosts[host..=host], &files(20, run + 1)).to_string());
            takeoff(repo)
        });
        fleet.assert_done(2, &files(20, run + 1));
        times
    });
    let target = FigureTarget::AtMost(1.5);
    vec![
        Figure::ratio("converged takeoff with 50 MB of unnamed files / without", with, without, target),
        Figure::ratio("takeoff of a new commit, the same", change_with, change_without, target),
        Figure::ratio("status, the same", status_with, status_without, target),
    ]
}

fn status(repo: &Repo) -> f64 {
    let (seconds, run) = timed(&mut repo.command(&["status", "--json"]));
    assert_eq!(run.json()["state"], "converged", "{}", run.output());
    seconds
}
