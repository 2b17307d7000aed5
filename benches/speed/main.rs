//! Orbiter beside its peers, each figure a ratio of medians from one run. `scripts/bench` installs the peers and starts it.

mod build;
mod chart;
mod cluster;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/e2e/daemon/support.rs"]
mod daemon;
mod delay;
mod figures;
mod fleet;
mod hosts;
mod many_files;
mod objects;
mod offline;
mod one_machine;
mod peers;
mod releases;
mod scale;
mod state_log;
mod transfers;
mod unnamed_files;

use std::process::ExitCode;

use figures::Figure;

type Benchmark = fn() -> Vec<Figure>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("hosts", hosts::few),
    ("fleet", hosts::many),
    ("files", many_files::run),
    ("transfers", transfers::run),
    ("delay", delay::run),
    ("objects", objects::run),
    ("scale", scale::run),
    ("releases", releases::run),
    ("offline", offline::run),
    ("one-machine", one_machine::run),
    ("unnamed-files", unnamed_files::run),
    ("state-log", state_log::run),
    ("cluster", cluster::run),
    ("upgrade", cluster::upgrade::run),
    ("peers", peers::pyinfra),
    ("ansible", peers::ansible),
    ("build", build::run),
];

fn main() -> ExitCode {
    if let Some(checkout) = std::env::var_os(scale::PLANNER) {
        scale::plan(checkout.as_ref());
        return ExitCode::SUCCESS;
    }
    let names: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let known = BENCHMARKS.iter().map(|(name, _)| *name).collect::<Vec<_>>();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("There is no benchmark '{unknown}'. Choose from: {}", known.join(" "));
        return ExitCode::from(2);
    }
    let mut all_hold = true;
    for (name, run) in BENCHMARKS.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|it| it == name)) {
        println!("== {name}");
        // A panic has printed its cause, and has removed the benchmark's machines on its way out.
        let Ok(figures) = std::panic::catch_unwind(*run) else {
            println!("{name}: FAILED");
            all_hold = false;
            continue;
        };
        for figure in figures {
            println!("{figure}");
            all_hold &= figure.holds();
        }
    }
    ExitCode::from(u8::from(!all_hold))
}
