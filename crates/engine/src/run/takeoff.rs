//! Runs rounds until nothing more can be done.

use std::pin::pin;
use std::time::Duration;

use anyhow::anyhow;
use futures::FutureExt;
use futures::future::FusedFuture;

use super::{Engine, RunRequest};
use crate::code::Code;
use crate::names::TreePath;
use crate::report::{MessageLine, Report, State, StepLine, WaitingLine};
use crate::secret::scrub;

/// How long running steps get to finish once the time is up.
const GRACE: Duration = Duration::from_secs(2);
/// How long the remote then gets to accept the release of the lease and the status.
const LAST_WRITES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TakeoffEnd {
    /// Converged, or stuck for the reasons in the report.
    AtRest,
    /// The `stop` future ended first.
    Stopped,
    /// Another writer has put another commit in force.
    Superseded,
}

impl Engine {
    /// In the report, `steps` is what was done.
    pub async fn converge(&mut self, request: &RunRequest, stop: impl Future<Output = ()>) -> (Report, TakeoffEnd) {
        let mut report = Report { commit: request.commit.clone(), ..Report::default() };
        let (mut done, mut stop) = (Vec::new(), pin!(stop.fuse()));
        let rounds = async {
            loop {
                let outcome = self.run_round(request).await;
                done.extend(outcome.done);
                report = outcome.report;
                match outcome.again {
                    _ if outcome.superseded => return TakeoffEnd::Superseded,
                    None => return TakeoffEnd::AtRest,
                    again => self.woken(again).await,
                }
            }
        };
        let end = tokio::select! {
            end = rounds => end,
            () = &mut stop => TakeoffEnd::Stopped,
        };
        let out_of_time = async {
            if !stop.is_terminated() {
                (&mut stop).await;
            }
            tokio::time::sleep(GRACE + LAST_WRITES).await;
        };
        let recorded = tokio::select! {
            recorded = self.finish(end, &mut report, &mut done) => recorded,
            () = out_of_time => Err(anyhow!("the remote does not answer, so any lease will expire by itself; check the git server")),
        };
        if let Err(error) = recorded {
            let line = MessageLine::error(
                TreePath::root(),
                "state branch",
                Code::StateBranchFailed,
                scrub(&format!("{error:#}")),
            );
            if !report.errors.contains(&line) {
                report.errors.push(line);
            }
            report.state = State::Failed;
        }
        report.find_causes();
        let end = if stop.is_terminated() && end == TakeoffEnd::Superseded { TakeoffEnd::Stopped } else { end };
        (Report { steps: done, ..report }, end)
    }

    /// Ends the steps, gives up the lease and records the report.
    async fn finish(&mut self, end: TakeoffEnd, report: &mut Report, done: &mut Vec<StepLine>) -> anyhow::Result<()> {
        done.extend(self.stop(GRACE).await);
        for step in std::mem::take(&mut report.steps).into_iter().filter(|step| !done.contains(step)) {
            let reason = format!("{}: stopped before it had finished", step.action);
            report.waiting.push(WaitingLine::new(step.path, step.target, Code::Stopped.as_ref(), reason, false));
        }
        if end != TakeoffEnd::AtRest {
            report.state = report.state.max(State::Pending);
        }
        if end == TakeoffEnd::Superseded { Ok(()) } else { self.record(report).await }
    }
}
