//! Turns until nothing more can be done.

use std::time::Duration;

use super::{Engine, Job};
use crate::names::NodePath;
use crate::report::{MessageLine, Report, State, WaitingLine};

/// How long running steps get to finish once the time is up.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Converged, or stuck for the reasons in the report.
    AtRest,
    /// `stop` came first.
    Stopped,
    /// Another writer has put another commit in force.
    Superseded,
}

impl Engine {
    /// In the report, `steps` is what was done.
    pub async fn converge(&mut self, job: &Job, stop: impl Future<Output = ()>) -> (Report, Ending) {
        let mut report = Report { commit: job.commit.clone(), ..Report::default() };
        let mut done = Vec::new();
        let turns = async {
            loop {
                let turn = self.turn(job).await;
                done.extend(turn.done);
                report = turn.report;
                match turn.again {
                    _ if turn.superseded => return Ending::Superseded,
                    None => return Ending::AtRest,
                    again => self.woken(again).await,
                }
            }
        };
        let ending = tokio::select! {
            ending = turns => ending,
            () = stop => Ending::Stopped,
        };
        done.extend(self.stop(GRACE).await);

        for cut in std::mem::take(&mut report.steps).into_iter().filter(|step| !done.contains(step)) {
            let reason = format!("{}: stopped before it had finished", cut.action);
            report.waiting.push(WaitingLine::new(cut.node, cut.target, "stopped", reason, false));
        }
        if ending != Ending::AtRest {
            report.state = report.state.max(State::Pending);
        }
        if ending != Ending::Superseded
            && let Err(error) = self.record(&report).await
        {
            let line = MessageLine::new(NodePath::root(), "state branch", crate::secret::scrub(&format!("{error:#}")));
            report.errors.extend((!report.errors.contains(&line)).then_some(line));
            report.state = State::Failed;
        }
        (Report { steps: done, ..report }, ending)
    }
}
