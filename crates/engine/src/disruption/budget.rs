//! The rules for `maxUnavailable` and maintenance windows.

use super::trial::AttemptKind;
use super::{Admission, CandidateStep, Disruption, DisruptionWait, MachineState, PoolState};
use crate::names::Name;

impl Admission<'_> {
    pub(super) fn check_budget(&self, candidate: &CandidateStep<'_>) -> Result<(), DisruptionWait> {
        let Some(pool) = self.availability.pool_of(candidate.name) else { return Ok(()) };
        match candidate.disrupts {
            Disruption::InPlace => self.check_in_place(candidate, pool),
            Disruption::Reload => self.check_reload(candidate, pool),
            Disruption::Restart | Disruption::Maintenance | Disruption::Remove => self.check_outage(candidate, pool),
            _ => Ok(()),
        }
    }

    fn others<'s>(&'s self, own: &'s Name, pool: &'s PoolState) -> impl Iterator<Item = (&'s Name, &'s MachineState)> {
        let others = pool.machines.iter().filter(move |name| *name != own);
        others.filter_map(|name| self.availability.machines.get_key_value(name))
    }

    /// Neither a window nor a dead host may delay the removal of a key, so only other changes in place count.
    fn check_in_place(&self, candidate: &CandidateStep<'_>, pool: &PoolState) -> Result<(), DisruptionWait> {
        let changing = self.trials.open_attempts().filter(|(name, attempt)| {
            attempt.kind == AttemptKind::InPlace && *name != candidate.name && self.share_a_pool(name, candidate.name)
        });
        let busy: Vec<_> = changing.map(|(name, _)| name.clone()).collect();
        if busy.len() >= pool.max_unavailable && !candidate.is_under_way {
            return Err(DisruptionWait::WaitsItsTurn { busy, allowed: pool.max_unavailable });
        }
        Ok(())
    }

    fn check_reload(&self, candidate: &CandidateStep<'_>, pool: &PoolState) -> Result<(), DisruptionWait> {
        let own = self.availability.machines.get(candidate.name);
        let is_retry = own.is_some_and(|own| own.failed_at == Disruption::Reload);
        let carries_changes = candidate.step.changes().next().is_some();
        let first = self.others(candidate.name, pool).find(|(name, other)| {
            other.busy_with == Disruption::Reload
                || self.admitted.get(*name) == Some(&Disruption::Reload)
                || (other.failed_at == Disruption::Reload && !is_retry)
                || (carries_changes && !candidate.is_under_way && self.trials.open_attempt(name).is_some())
        });
        first.map_or(Ok(()), |(name, _)| Err(DisruptionWait::OneHostAtATime(name.clone())))
    }

    /// Checks a step that takes its machine out of service.
    fn check_outage(&self, candidate: &CandidateStep<'_>, pool: &PoolState) -> Result<(), DisruptionWait> {
        if let Some(cluster) = &pool.unknown_cluster {
            return Err(DisruptionWait::ClusterUnknown(cluster.clone()));
        }
        let Some(own) = self.availability.machines.get(candidate.name) else { return Ok(()) };
        // An attempt that has left its machine in service does not allow taking it out of service outside the window.
        let is_out_already = own.is_drained() || (candidate.is_under_way && self.has_new_problems(candidate.name));
        if is_out_already || (*candidate.disrupts == Disruption::Remove && own.is_node_down()) {
            return Ok(());
        }
        if !pool.window_is_open && !candidate.is_repair() {
            return Err(DisruptionWait::WindowClosed);
        }
        // Every machine of a pool can be reported down while all of them serve, so broken machines take turns too. They
        // do not wait for each other to recover, or no fix could reach them. Maintenance is no fix, so it does wait.
        let may_be_fixed = candidate.is_broken && *candidate.disrupts != Disruption::Maintenance;
        let (mut busy, mut unhealthy) = (Vec::new(), Vec::new());
        for (name, other) in self.others(candidate.name, pool) {
            let is_returning = self.trials.has_attempt(name) || (other.is_drained() && other.is_healthy());
            let is_blocking = if may_be_fixed { other.has_failed() && !own.has_failed() } else { !other.is_healthy() };
            if self.is_busy(name) || (is_returning && !candidate.is_broken) {
                busy.push(name.clone());
            } else if is_blocking {
                unhealthy.push(name.clone());
            }
        }
        let allowed = pool.max_unavailable;
        if unhealthy.len() >= allowed {
            return Err(DisruptionWait::BudgetSpent { unhealthy, allowed });
        }
        if unhealthy.len() + busy.len() >= allowed {
            return Err(DisruptionWait::WaitsItsTurn { busy, allowed });
        }
        Ok(())
    }

    pub(super) fn share_a_pool(&self, one: &Name, other: &Name) -> bool {
        let pool = |name| self.availability.machines.get(name).map(|machine| &machine.pool);
        pool(one).is_some() && pool(one) == pool(other)
    }
}
