//! The daemon on real machines. Needs root, and prints what it measures.
//!
//!     cargo bench --bench daemon -- latency [PUSHES]
//!     cargo bench --bench daemon -- flatness [ROUNDS]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/e2e/daemon/support.rs"]
mod support;

use std::fs;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use orbiter_testkit::Machines;
use support::{Repo, motd, tree};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let size = |default| arguments.get(1).map_or(default, |size| size.parse().expect("a number"));
    let holds = match arguments.first().map(String::as_str) {
        Some("latency") => latency(size(20)),
        Some("flatness") => flatness(size(10_000)),
        None => latency(20) & flatness(10_000),
        Some(other) => panic!("there is no benchmark {other}; choose latency or flatness"),
    };
    ExitCode::from(u8::from(!holds))
}

/// From the end of `git push` to the last write on ten hosts. They share our clock, so their files tell the time.
fn latency(pushes: u32) -> bool {
    const INTERVAL: Duration = Duration::from_secs(1);
    let machines = Machines::boot(10);
    let repo = Repo::new(&tree(&machines, motd("start")));
    let daemon = repo.launch_converged(repo.prepare("bastion").env("ORBITER_INTERVAL", "1s"));

    let measure = |number: u32| {
        repo.commit_tree(&tree(&machines, motd(&format!("push-{number}"))));
        // The delay spreads the pushes evenly over the fetch interval.
        sleep(INTERVAL + INTERVAL * number / pushes);
        let commit = repo.push();
        let pushed = SystemTime::UNIX_EPOCH.elapsed().expect("a clock").as_secs_f64();
        daemon.wait_for_state("converged", &commit);
        let script = format!("grep -qx push-{number} /etc/motd; stat -c %.3Z /etc/motd");
        let written = |name: &String| machines.run(name, &script).trim().parse().expect("a time");
        machines.names().iter().map(written).fold(0.0, f64::max) - pushed
    };
    let mut seconds: Vec<_> = (0..pushes).map(measure).collect();
    seconds.sort_by(f64::total_cmp);
    let [least, median, most] = [0, seconds.len() / 2, seconds.len() - 1].map(|index| seconds[index]);
    println!(
        "{pushes} pushes to 10 hosts: least {least:.2} s, median {median:.2} s, most {most:.2} s; the goal is 2 s"
    );
    most <= INTERVAL.as_secs_f64() + 1.0
}

/// Rounds back to back, each with a fetch and a probe over SSH, and a push that changes the host every 250.
fn flatness(rounds: u32) -> bool {
    let machines = Machines::boot(1);
    let repo = Repo::new(&tree(&machines, motd("start")));
    let daemon = repo.launch(repo.prepare("bastion").env("ORBITER_INTERVAL", "1ms"));
    let (process, start) = (format!("/proc/{}", daemon.process.id()), Instant::now());
    let sample = || {
        let status = fs::read_to_string(format!("{process}/status")).expect("a live daemon");
        let field = |name: &str| {
            status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        };
        let descriptors = fs::read_dir(format!("{process}/fd")).expect("a live daemon").count();
        [field("VmRSS:").expect("its memory"), field("Threads:").expect("its threads"), descriptors]
    };

    println!("{:>7} {:>8} {:>8} {:>8} {:>12}", "rounds", "seconds", "RSS KiB", "threads", "descriptors");
    let mut samples = Vec::new();
    for goal in (250..=rounds).step_by(250) {
        daemon.wait_for_state("converged", &repo.push_tree(&tree(&machines, motd(&goal.to_string()))));
        daemon.wait_for("more rounds", || daemon.rounds() >= f64::from(goal));
        if goal % 1000 == 0 {
            let [memory, threads, descriptors] = sample();
            println!("{goal:>7} {:>8} {memory:>8} {threads:>8} {descriptors:>12}", start.elapsed().as_secs());
            samples.push([memory, threads, descriptors]);
        }
    }
    // A sample may catch a fetch or a request under way.
    let (first, last) = samples.first().zip(samples.last()).expect("at least 1000 rounds");
    last[0] <= first[0] * 11 / 10 && last[1] <= first[1] + 3 && last[2] <= first[2] + 5
}
