//! Keeps each error and outage in the report until a complete round no longer has it.
//!
//! A round does not wait for late answers, and a dead machine is late in most rounds. Without this, its fault would
//! come and go, and no alert would ever be pending for long enough to fire.

use std::time::Duration;

use orbiter_engine::names::TreePath;
use orbiter_engine::report::{MessageLine, Report, State, WaitingLine};
use tokio::time::Instant;

/// Faults expire, because with two dead machines no round may ever be complete. This is longer than a probe may take.
const KEPT_FOR: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct RecentFaults {
    commit: String,
    errors: Vec<(Instant, MessageLine)>,
    outages: Vec<(Instant, WaitingLine)>,
}

impl RecentFaults {
    /// Notes the faults of `report`, and if the round was not complete, adds the recent ones that it lacks.
    pub fn carry_into(&mut self, report: &mut Report, is_complete: bool) {
        // A new commit may fix an error, but does not end an outage.
        if is_complete || self.commit != report.commit {
            self.commit.clone_from(&report.commit);
            self.errors.clear();
        }
        if is_complete {
            self.outages.clear();
        }
        // The orb's own errors do not come from a query.
        let errors = report.errors.iter().filter(|line| !line.path.is_root());
        let errors = renew(&mut self.errors, errors, |line| (&line.path, &line.target));
        let outages = report.waiting.iter().filter(|line| line.degraded);
        let outages = renew(&mut self.outages, outages, |line| (&line.path, &line.target));

        let states = errors.iter().map(|line| (&line.path, State::Failed));
        for (path, state) in states.chain(outages.iter().map(|line| (&line.path, State::Degraded))) {
            report.state = report.state.max(state);
            for line in report.entries.iter_mut().filter(|line| line.path == *path) {
                line.state = line.state.max(state);
            }
        }
        report.errors.extend(errors);
        report.waiting.extend(outages);
    }
}

/// Adds `reported` to `kept`, and returns the recent lines about other places.
fn renew<'a, T: Clone + 'a>(
    kept: &mut Vec<(Instant, T)>,
    reported: impl Iterator<Item = &'a T> + Clone,
    place: fn(&T) -> (&TreePath, &String),
) -> Vec<T> {
    kept.retain(|(at, old)| at.elapsed() < KEPT_FOR && reported.clone().all(|new| place(new) != place(old)));
    let missing = kept.iter().map(|(_, line)| line.clone()).collect();
    kept.extend(reported.map(|line| (Instant::now(), line.clone())));
    missing
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_late_answer_ends_no_fault_but_a_complete_round_or_time_does() {
        let mut faults = RecentFaults::default();
        let mut state_after = |commit: &str, has_faults: bool, is_complete| {
            let (mut report, path) = (Report::default(), TreePath::provider(&"dc".parse().unwrap()));
            commit.clone_into(&mut report.commit);
            if has_faults {
                report.errors.push(MessageLine::new(path.clone(), "m1", "unreachable"));
                let line = WaitingLine::new(path, "m2", "", "down".into(), true);
                report.waiting.push(WaitingLine { degraded: true, ..line });
            }
            faults.carry_into(&mut report, is_complete);
            (report.state, report.errors.len() + report.waiting.len())
        };
        state_after("a", true, true);
        assert_eq!(state_after("a", true, false).1, 2);
        assert_eq!(state_after("a", false, false), (State::Failed, 2));
        assert_eq!(state_after("b", false, false), (State::Degraded, 1));
        assert_eq!(state_after("b", false, true), (State::Pending, 0));
        state_after("b", true, false);
        tokio::time::advance(KEPT_FOR).await;
        assert_eq!(state_after("b", false, false), (State::Pending, 0));
    }
}
