//! How many pods each build has, and when it goes. A build that may have open workflows always has a pod.

use jiff::Timestamp;

use super::{Size, TemporalChange, WorkerDecision, WorkerPlanner, WorkerWait};
use crate::temporal::spec::Sunset;
use crate::temporal::state::VersionState::{self, *};
use crate::temporal::state::{Build, BuildId};
use crate::time::after;

impl Sunset {
    /// When an old build in this state is due to be deleted.
    pub fn deletion(&self, state: VersionState) -> Option<Timestamp> {
        match state {
            Drained { since } => Some(after(since, self.scaledown_delay.0 + self.delete_delay.0)),
            Inactive { since } => Some(after(since, self.delete_delay.0)),
            _ => None,
        }
    }
}

impl WorkerPlanner<'_> {
    pub(super) fn size_builds(&self, decision: &mut WorkerDecision) {
        let target = &self.policy.target;
        let old = || self.observed.builds.iter().filter(|(id, _)| *id != target);
        let mut is_shrinking = false;
        for (id, build) in old() {
            if build.is_paused {
                decision.notices.push(WorkerWait::PausedBuild(id.clone()).to_string());
            } else if self.is_due(id, build) {
                decision.changes.push(TemporalChange::Remove(id.clone()));
            } else {
                let size = self.old_size(id, build);
                is_shrinking |= size == Size::Exactly(0) && build.replicas > 0;
                decision.sizes.insert(id.clone(), size);
                decision.notices.extend(self.notice(id, build));
            }
        }
        let is_spent = |id, build: &Build| matches!(self.observed.state(id), Drained { .. }) && build.is_stopped();
        let lingering = old().filter(|(id, build)| !is_spent(*id, build)).count();
        let (own, state) = (self.observed.builds.get(target), self.observed.state(target));
        // Temporal limits the number of versions, so a version that it has already may always get its pods back.
        if own.is_none() && state == NotRegistered && lingering >= self.policy.sunset.max_versions.get().into() {
            decision.wait = Some(WorkerWait::TooManyVersions(lingering));
        } else if !is_shrinking {
            // Objects are applied all or none, so a target over the quota would hold up the scale-down that makes room.
            let is_autoscaled_away = self.policy.replicas.is_none() && state == Current;
            let size = if is_autoscaled_away { Size::AsWritten } else { own.map_or(Size::AsWritten, above_zero) };
            decision.sizes.insert(target.clone(), self.policy.replicas.map_or(size, Size::Exactly));
        }
    }

    fn is_due(&self, id: &BuildId, build: &Build) -> bool {
        match self.observed.state(id) {
            // A wrong server or a lost database knows no build at all, so a build goes only if its deployment is known.
            NotRegistered => self.observed.deployment.is_some() && !self.observed.at_former_address.contains(id),
            state => {
                let is_late = self.policy.sunset.deletion(state).is_some_and(|time| self.now > time);
                is_late && build.is_stopped() && !self.observed.polled.contains(id)
            }
        }
    }

    fn old_size(&self, id: &BuildId, build: &Build) -> Size {
        match self.observed.state(id) {
            Current | Ramping => self.policy.replicas.map_or(above_zero(build), Size::Exactly),
            Draining => above_zero(build),
            Drained { since } if !self.is_past(since, self.policy.sunset.scaledown_delay.0) => Size::AsWritten,
            NotRegistered if build.available.is_some() => Size::AsWritten,
            Drained { .. } | Inactive { .. } | NotRegistered => Size::Exactly(0),
        }
    }

    fn notice(&self, id: &BuildId, build: &Build) -> Option<String> {
        let (sunset, state) = (&self.policy.sunset, self.observed.state(id));
        Some(match state {
            Draining => format!("{id} is draining"),
            NotRegistered if self.observed.at_former_address.contains(id) => format!(
                "{id} keeps its former address, as this Temporal does not know it; delete it once its workflows have ended"
            ),
            NotRegistered => format!("{id} is kept while Temporal knows none of the builds"),
            Drained { since } if build.replicas > 0 => {
                format!("{id} is drained, and is stopped after {:.0}", after(since, sunset.scaledown_delay.0))
            }
            _ if self.observed.polled.contains(id) => WorkerWait::StillPolled(id.clone()).to_string(),
            _ => format!("{id} is unused, and is deleted after {:.0}", sunset.deletion(state)?),
        })
    }
}

fn above_zero(build: &Build) -> Size {
    if build.replicas == 0 { Size::Exactly(1) } else { Size::AsWritten }
}
