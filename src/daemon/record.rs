//! Keeps the status on the state branch up to date, without letting a flapping host flood that branch's history.

use orbiter_engine::report::{MessageLine, Report, State};
use orbiter_engine::state::StateStore;
use tracing::warn;

use super::follow::{ActiveCommit, state_error};
use super::limiter::FlapLimiter;

#[derive(Default)]
pub struct StatusRecorder {
    limiter: FlapLimiter,
    /// The commit in force and the refused commit, as of the last write. Only a push changes them.
    commits: Option<(String, Option<String>)>,
    failure: Option<MessageLine>,
}

impl StatusRecorder {
    /// `refused` is the id of the branch's tip, if the daemon refuses that commit.
    pub async fn record(&mut self, active: &mut ActiveCommit, report: &Report, refused: Option<&str>) {
        // A round that could not read the state reports that error itself.
        if !active.engine.has_read_state() {
            return self.failure = None;
        }
        let line = |error| MessageLine::from(&state_error(error));
        let failure = self.write(active, report, refused).await.err().map(line);
        if let Some(new) = &failure
            && failure != self.failure
        {
            warn!("cannot record the status: {}", new.message);
        }
        self.failure = failure;
    }

    async fn write(&mut self, active: &mut ActiveCommit, report: &Report, refused: Option<&str>) -> anyhow::Result<()> {
        let stored = active.state.stored();
        let recorded = stored.status.as_ref().map(|status| &status.report);
        let has_changed = recorded.is_none_or(|old| stable_part(old) != stable_part(report));
        let commits = Some((report.commit.clone(), refused.map(str::to_owned)));
        // The result of a push bypasses the limiter, but only once: two daemons that disagree must not write in turn.
        if stored.applied.as_ref() != Some(&report.commit) || (has_changed && commits != self.commits) {
            active.engine.record(report).await?;
        } else if has_changed && recorded.is_none_or(|old| self.limiter.admits(old.state, report.state)) {
            active.engine.record(report).await?;
            self.limiter.spend();
        }
        self.commits = commits;
        if active.state.reencryption_due() {
            active.state.change("Encrypt the generated secrets to the new recipients", Box::new(|_| ())).await?;
        }
        active.state.write_heartbeat().await
    }

    pub fn add_failure_to(&self, report: &mut Report) {
        if let Some(failure) = self.failure.as_ref().filter(|failure| !report.errors.contains(failure)) {
            report.errors.push(failure.clone());
            report.state = State::Failed;
        }
    }
}

/// A report without the wording that differs from one try, or one bastion, to the next.
fn stable_part(report: &Report) -> Report {
    let mut stable = Report { steps: Vec::new(), ..report.clone().without_evidence() };
    stable.notices.retain(|line| !line.path.is_root());
    stable.errors.iter_mut().for_each(|line| line.message.clear());
    stable.trials.iter_mut().for_each(|line| line.detail.clear());
    for line in &mut stable.waiting {
        line.reason.retain(|c| line.blocked && !c.is_ascii_digit());
    }
    stable
}
