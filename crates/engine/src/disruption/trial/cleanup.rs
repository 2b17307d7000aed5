//! Keeps the record of trials current: drops the failures and proofs that no longer apply, and stores last good values.

use super::evaluate::latest_retries;
use super::{TrialEvaluator, Trials};
use crate::disruption::Change;
use crate::names::TreePath;
use crate::plan::Target;
use crate::wait::EngineWait;

impl TrialEvaluator<'_> {
    pub(super) fn forget_obsolete(&mut self) {
        let retries = latest_retries(self.plan, self.availability);
        let is_unwanted = |change: &Change| self.is_plan_whole && !retries.contains_key(change.id.as_str());
        let Trials { attempts, proven, failed, .. } = &mut self.trials;
        let before = failed.len();
        failed.retain(|failed| {
            if attempts.get(&failed.machine).is_some_and(|attempt| attempt.id == failed.id) {
                // The attempt is still being undone.
                return true;
            }
            let machine = self.availability.machines.get(&failed.machine);
            let was_planned = machine.is_none_or(|it| it.is_observed && !it.is_busy)
                && !self.plan.errors.iter().any(|error| error.target.machine() == Some(&failed.machine));
            let is_edited = failed.commit != self.commit && was_planned && failed.changes.iter().any(is_unwanted);
            let own = machine.and_then(|machine| machine.retry_after);
            let latest_retry = |change: &Change| retries.get(change.id.as_str()).copied().flatten().max(own);
            let is_retried = failed.changes.iter().any(|change| latest_retry(change) > change.retry_after);
            if is_retried {
                proven.retain(|id, _| failed.changes.iter().all(|change| change.id != *id));
            }
            !is_edited && !is_retried
        });
        let is_tried = |id: &String| attempts.values().any(|attempt| attempt.has_change(id));
        proven.retain(|id, proof| proof.commit == self.commit || is_tried(id) || !is_unwanted(&proof.change));
        // The planners left the failed changes out of this round.
        if failed.len() < before {
            self.ask_for_another_round();
        }
    }

    /// Returns whether a value has changed.
    pub(super) fn store_last_good(&mut self) -> bool {
        let mut has_changed = false;
        for (path, subject, value) in std::mem::take(&mut self.plan.last_good) {
            let has_subject = |change: &Change| change.subject == subject;
            let is_open = self.trials.has_attempt_at(&path, &subject);
            let has_failed =
                self.trials.failed.iter().any(|it| path.contains(&it.path) && it.changes.iter().any(has_subject));
            if !is_open && !has_failed {
                let old = self.trials.last_good.entry(path).or_default().insert(subject, value.clone());
                has_changed |= old != Some(value);
            }
        }
        has_changed
    }

    pub(super) fn ask_for_another_round(&mut self) {
        self.plan.wait(&TreePath::root(), Target::whole(), &EngineWait::Stale);
    }
}
