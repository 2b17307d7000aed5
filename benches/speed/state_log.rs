//! Commands after 100,000 state commits, against the same after 100. The orb has no machines.

use std::fmt::Write as _;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use orbiter_testkit::project::{Run, finish};
use serde_json::Value;

use crate::daemon::{DEADLINE, EMPTY, Repo, request};
use crate::figures::{Figure, FigureTarget, medians, timed};

const BRANCH: &str = "refs/heads/orbiter/state/test";
const MACHINES: usize = 20;

type Check = fn(&Run) -> bool;

pub fn run() -> Vec<Figure> {
    let repos = [100_000, 100].map(with_state_commits);
    let is_converged: Check = |run| run.json()["state"] == "converged";
    let has_repairs: Check = |run| run.stdout.contains("write /etc/file-");
    let commands =
        [("status", is_converged), ("why", is_converged), ("history", has_repairs), ("history w1", has_repairs)];
    let figure = |work: &str, [long, short]: [f64; 2]| {
        Figure::ratio(
            &format!("{work} after 100,000 state commits / after 100"),
            long,
            short,
            FigureTarget::AtMost(2.0),
        )
    };
    let mut figures = Vec::new();
    for (words, is_right) in commands {
        figures.push(figure(words, medians(15, |_| repos.each_ref().map(|repo| time(repo, words, is_right)))));
    }
    figures.push(figure("a daemon's start", medians(9, |_| repos.each_ref().map(start_daemon))));
    figures
}

/// A converged orb whose state branch tells of repairs, and a cache that has fetched it.
fn with_state_commits(count: usize) -> Repo {
    let repo = Repo::new(EMPTY);
    repo.takeoff().exits(0);
    let mut import = Command::new("git");
    import.args(["fast-import", "--quiet"]).current_dir(repo.origin.bare());
    finish(&mut import, repairs(&repo, count).as_bytes()).exits(0);
    let total: usize = repo.remote(&["rev-list", "--count", BRANCH]).parse().expect("a number");
    assert!(total > count, "the branch has only {total} commits");
    println!("the first fetch of {count} commits took {:.1} s", timed(&mut repo.command(&["status"])).0);
    repo
}

/// The input for `git fast-import`. Each repair takes the lease in one commit, and gives it up in the next.
fn repairs(repo: &Repo, count: usize) -> String {
    let head = repo.git(&["rev-parse", "HEAD"]);
    let mut header: Value = serde_json::from_str(&repo.remote(&["show", &format!("{BRANCH}:orb.json")])).expect("JSON");
    let first_second = SystemTime::UNIX_EPOCH.elapsed().expect("a clock").as_secs() as usize - count;
    let data = |text: String| format!("data {}\n{text}\n", text.len());
    let mut input = String::new();
    for number in 0..count {
        let (repair, is_start) = (number / 2, number.is_multiple_of(2));
        let (verb, outcome) = if is_start { ("Start", "planned") } else { ("Stop", "done") };
        let step = format!("{outcome}: providers/dc w{}: write /etc/file-{repair}", repair % MACHINES);
        let _ =
            writeln!(input, "commit {BRANCH}\ncommitter Orbiter <orbiter@example.org> {} +0000", first_second + number);
        input += &data(format!("{verb} applying {head:.7}\n\n{step}\n\nCommit: {head}\n"));
        if number == 0 {
            let _ = writeln!(input, "from {BRANCH}^0");
        }
        if is_start {
            header["serial"] = (10 + number).into();
            let _ = write!(input, "M 100644 inline orb.json\n{}", data(header.to_string()));
            let _ = write!(input, "M 100644 inline lease.json\n{}", data(format!("{{\"beat\": \"{number}\"}}")));
        } else {
            input += "D lease.json\n";
        }
    }
    input
}

fn time(repo: &Repo, words: &str, is_right: Check) -> f64 {
    let arguments: Vec<_> = words.split(' ').chain(["--json"]).collect();
    let (seconds, run) = timed(&mut repo.command(&arguments));
    assert!(is_right(&run), "{}", run.output());
    seconds
}

/// The time until a new daemon has converged. The waits of the tests' helpers are too coarse for that.
fn start_daemon(repo: &Repo) -> f64 {
    let mut command = repo.command(&["daemon", "--listen", "127.0.0.1:0"]);
    let start = Instant::now();
    let mut process = repo.start(&mut command);
    let wait = |is_over: &dyn Fn() -> bool| {
        while !is_over() {
            assert!(start.elapsed() < DEADLINE, "{}", process.log());
            sleep(Duration::from_millis(1));
        }
    };
    let address = || Some(process.log().split_once("listening on http://")?.1.split_once('\n')?.0.to_owned());
    wait(&|| address().is_some());
    let url = format!("http://{}/status", address().expect("it listens"));
    wait(&|| request("GET", &url, &[], Vec::new()).json()["state"] == "converged");
    let seconds = start.elapsed().as_secs_f64();
    // A daemon that is killed while it writes to the state branch could keep the next one waiting.
    process.terminate();
    assert_eq!(process.wait(DEADLINE), Some(0), "{}", process.log());
    seconds
}
