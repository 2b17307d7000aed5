//! The revert timer: a change that can cut Orbiter off lasts only if a new SSH connection with sudo confirms it.

use std::time::Duration;

use backon::{ConstantBuilder, ExponentialBuilder, Retryable};
use tokio::time::{Instant, sleep};

use super::{functions, outcome};
use crate::disruption::ChangeFailed;
use crate::names::random_hex;
use crate::plan::{StepContext, StepError, StepResult};
use crate::shell::{Shell, ShellCommand};

/// How long the host may take to put everything back, which can include restarts.
const REVERT_DEADLINE: Duration = Duration::from_mins(5);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(4);

pub struct RevertTimer {
    token: String,
    length: Duration,
}

/// What a new connection finds.
enum Confirmation {
    Kept,
    Reverted,
    NeverArmed,
    /// No login succeeded, or the change was still running.
    Missing(anyhow::Error),
}

impl RevertTimer {
    pub const DEFAULT_LENGTH: Duration = Duration::from_secs(30);

    pub fn new(length: Duration) -> Self {
        Self { token: random_hex(), length }
    }

    /// The line that comes before a script's first change.
    pub fn arm(&self) -> String {
        format!("arm_timer {} {}\n", self.token, self.length.as_secs())
    }

    /// The script's last line.
    pub fn finish(&self) -> String {
        format!("await_confirmation {}\n", self.token)
    }

    /// Runs the script that arms this timer, and confirms its change. After an error the host has reverted, or will.
    pub async fn run(&self, shell: &dyn Shell, change: ShellCommand, context: &StepContext) -> StepResult {
        let lost = match shell.exec(change).await.map(|output| outcome(&output)) {
            Ok(Ok(())) => None,
            Ok(Err(error)) => {
                self.await_revert(shell, context).await;
                return Err(error);
            }
            Err(error) => Some(error),
        };
        context.progress("waiting for a new SSH connection to confirm the change");
        // The change may be what broke the connection. Only the host can tell, once it has reverted.
        let timeout = if lost.is_some() { self.length * 3 / 2 } else { self.length / 2 };
        let why = match (self.confirm(shell, timeout).await, lost) {
            (Confirmation::Kept, _) => return Ok(()),
            (Confirmation::NeverArmed | Confirmation::Missing(_), Some(lost)) => return Err(lost.into()),
            (Confirmation::Missing(error), None) => format!("{error:#}"),
            (Confirmation::Reverted | Confirmation::NeverArmed, _) => "none got through in time".to_owned(),
        };
        self.await_revert(shell, context).await;
        let cause = format!(
            "no new SSH connection confirmed the change, so the host reverted it ({why}); correct what shuts Orbiter out"
        );
        let log = Some(include_str!("login-log.sh").to_owned());
        Err(StepError::ChangeFailed(ChangeFailed { cause, log, service: None }))
    }

    /// A login is tried more than once, since sshd or the network may still be restarting.
    async fn confirm(&self, shell: &dyn Shell, timeout: Duration) -> Confirmation {
        let deadline = Instant::now() + timeout;
        let ask = || async {
            let command = ShellCommand::new(format!("{}confirm_change {}\n", functions(), self.token));
            match shell.run(command.new_connection().timeout(self.length)).await?.trim_ascii() {
                b"kept" => Ok(Confirmation::Kept),
                b"reverted" => Ok(Confirmation::Reverted),
                b"running" => Err(anyhow::anyhow!("the change has not ended")),
                _ => Ok(Confirmation::NeverArmed),
            }
        };
        let backoff =
            ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(MAX_PAUSE).without_max_times();
        let fits = |pause: &Duration| Instant::now() + *pause * 2 < deadline;
        ask.retry(backoff)
            .sleep(sleep)
            .adjust(|_, pause| pause.filter(fits))
            .await
            .unwrap_or_else(Confirmation::Missing)
    }

    /// The open connection can often start the revert early. If it cannot, the timer runs out meanwhile.
    async fn await_revert(&self, shell: &dyn Shell, context: &StepContext) {
        context.progress("waiting for the host to revert the change");
        let deadline = Instant::now() + self.length + 2 * MAX_PAUSE;
        let backoff = ConstantBuilder::new().with_delay(MAX_PAUSE / 2).without_max_times();
        let _ = (|| revert_now(shell)).retry(backoff).sleep(sleep).when(|_| Instant::now() < deadline).await;
    }
}

/// Lets any timer that is armed on the host revert its change, and waits until it has.
pub async fn revert_now(shell: &dyn Shell) -> anyhow::Result<()> {
    shell.run(ShellCommand::new(functions() + "revert_now\n").timeout(REVERT_DEADLINE)).await.map(drop)
}
