//! Measuring, and setting a result against its target.

use std::fmt;
use std::process::Command;
use std::time::Instant;

use orbiter_testkit::project::{Run, finish};

pub struct Figure {
    work: String,
    value: f64,
    /// What the value was worked out from.
    basis: String,
    target: FigureTarget,
}

#[derive(Clone, Copy)]
pub enum FigureTarget {
    AtMost(f64),
    AtLeast(f64),
    None,
}

impl Figure {
    pub fn plain(work: &str, value: f64, target: FigureTarget) -> Self {
        Self { work: work.to_owned(), value, basis: String::new(), target }
    }

    pub fn ratio(work: &str, seconds: f64, over: f64, target: FigureTarget) -> Self {
        Self { basis: format!(" ({seconds:.3} s / {over:.3} s)"), ..Self::plain(work, seconds / over, target) }
    }

    pub fn holds(&self) -> bool {
        match self.target {
            FigureTarget::AtMost(most) => self.value <= most,
            FigureTarget::AtLeast(least) => self.value >= least,
            FigureTarget::None => true,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:.2}{}", self.work, self.value, self.basis)?;
        let verdict = if self.holds() { "met" } else { "MISSED" };
        match self.target {
            FigureTarget::AtMost(most) => write!(f, "; at most {most}: {verdict}"),
            FigureTarget::AtLeast(least) => write!(f, "; at least {least}: {verdict}"),
            FigureTarget::None => Ok(()),
        }
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Times a command that must succeed.
#[track_caller]
pub fn timed(command: &mut Command) -> (f64, Run) {
    let start = Instant::now();
    let run = finish(command, b"");
    (start.elapsed().as_secs_f64(), run.exits(0))
}

/// The median of each of a run's values. All that is compared takes turns within a run, so that they share any noise.
pub fn medians<const N: usize>(runs: usize, run: impl FnMut(usize) -> [f64; N]) -> [f64; N] {
    let runs = std::env::var("RUNS").map_or(runs, |runs| runs.parse().expect("RUNS is a number"));
    let samples: Vec<_> = (0..runs).map(run).collect();
    std::array::from_fn(|index| {
        let mut values: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    })
}

/// Runs a command under GNU time, for the most megabytes that it had resident.
#[track_caller]
pub fn with_peak_memory(command: &Command) -> (f64, Run) {
    let mut time = Command::new("time");
    time.args(["--format", "%M"]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => time.env(name, value),
            None => time.env_remove(name),
        };
    }
    let run = finish(time.current_dir(command.get_current_dir().expect("it has a folder")), b"").exits(0);
    let kibibytes: f64 = run.stderr.lines().last().and_then(|line| line.parse().ok()).expect("GNU time's last line");
    (kibibytes * 1024.0 / 1e6, run)
}
