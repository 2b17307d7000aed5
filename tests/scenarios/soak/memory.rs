//! What a daemon holds after each event, and whether that grows.

use std::{fmt, fs};

/// The allocator keeps some of what a busy round has freed.
const SLACK_KIB: usize = 4 << 10;

#[derive(Clone, Copy, Debug)]
pub struct ProcessUsage {
    /// This leaves out the pages of the program, which the kernel reads and drops as it likes.
    anonymous_kib: usize,
    descriptors: usize,
}

impl ProcessUsage {
    pub fn of(process: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let size = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap().count();
        Self { anonymous_kib: size.expect("the daemon has ended").parse().unwrap(), descriptors }
    }

    /// A sample may catch a round under way, and a leak raises even the lowest one.
    fn lowest(samples: &[Self]) -> Self {
        let lowest = |value: fn(&Self) -> usize| samples.iter().map(value).min().unwrap();
        Self { anonymous_kib: lowest(|it| it.anonymous_kib), descriptors: lowest(|it| it.descriptors) }
    }
}

impl fmt::Display for ProcessUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} KiB and {} descriptors", self.anonymous_kib, self.descriptors)
    }
}

/// Compares the last third of the samples with the second. Caches fill during the first.
pub fn assert_flat(samples: &[ProcessUsage]) {
    let third = samples.len() / 3;
    let (early, late) = (ProcessUsage::lowest(&samples[third..2 * third]), ProcessUsage::lowest(&samples[2 * third..]));
    eprintln!("The standby went from {early} to {late}.");
    assert!(late.anonymous_kib <= early.anonymous_kib * 5 / 4 + SLACK_KIB, "its memory grows: {samples:?}");
    assert!(late.descriptors <= early.descriptors + 5, "it leaks descriptors: {samples:?}");
}
