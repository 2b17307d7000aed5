//! When a round says something. One with a late probe or a step under way is a moment, not yet a state.

use std::time::Duration;

use orbiter_engine::run::Turn;
use tokio::time::Instant;

/// Unrest that lasts this long is the state.
const LASTING: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    Nothing,
    /// On the page and in `/status`.
    Showing,
    /// Also on the state branch, in the metrics and in notifications.
    Recording,
}

#[derive(Default)]
pub struct Settler {
    commit: Option<String>,
    restless_since: Option<Instant>,
    /// When a step last succeeded, or the unrest began.
    progressed_at: Option<Instant>,
    had_steps: bool,
}

impl Settler {
    /// While another writer holds the lease, the state is that writer's to tell.
    pub fn judge(&mut self, turn: &Turn, is_standing_by: bool) -> Worth {
        let now = Instant::now();
        let is_new = self.commit.as_ref() != Some(&turn.report.commit);
        let has_steps = !turn.report.steps.is_empty();
        if is_new || (turn.is_at_rest && turn.is_complete) {
            *self = Self { commit: Some(turn.report.commit.clone()), ..Self::default() };
        }
        if turn.is_at_rest && turn.is_complete {
            return if is_standing_by { Worth::Showing } else { Worth::Recording };
        }
        if self.progressed_at.is_none() || !turn.done.is_empty() {
            self.progressed_at = Some(now);
        }
        let had_steps = std::mem::replace(&mut self.had_steps, has_steps);
        let is_lasting = now - *self.restless_since.get_or_insert(now) >= LASTING;
        if is_lasting && !is_standing_by {
            Worth::Recording
        } else if is_new || is_lasting || turn.is_complete || has_steps || had_steps {
            Worth::Showing
        } else {
            Worth::Nothing
        }
    }

    /// The longer nothing moves, the less often to poll: each round asks the git server and every machine.
    pub fn patience(&self) -> Duration {
        self.progressed_at.map_or(Duration::ZERO, |at| at.elapsed() / 20)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn turn(is_at_rest: bool, is_complete: bool) -> Turn {
        Turn { is_at_rest, is_complete, ..Turn::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_probe_changes_nothing_unless_it_lasts() {
        let mut settler = Settler::default();
        assert_eq!(settler.judge(&turn(true, true), false), Worth::Recording);
        assert_eq!(settler.judge(&turn(false, false), false), Worth::Nothing);
        assert_eq!(settler.judge(&turn(false, true), false), Worth::Showing);
        advance(LASTING).await;
        assert_eq!(settler.judge(&turn(false, false), true), Worth::Showing);
        assert_eq!(settler.judge(&turn(false, false), false), Worth::Recording);
        assert_eq!(settler.patience(), Duration::from_secs(3));

        settler.judge(&turn(true, true), false);
        assert_eq!(settler.judge(&turn(false, false), false), Worth::Nothing);
        assert_eq!(settler.patience(), Duration::ZERO);
    }
}
