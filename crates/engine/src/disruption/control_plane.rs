//! Control planes change one at a time, before their workers, and only if etcd keeps its quorum.

use super::trial::AttemptKind;
use super::{Admission, CandidateStep, ControlPlaneState, Disruption, DisruptionWait, HealthyMembers};
use crate::model::MachineHealth;
use crate::names::Name;

impl Admission<'_> {
    /// Returns how quorum holds, for a step that stops or removes a member.
    pub(super) fn check_control_plane(&self, candidate: &CandidateStep<'_>) -> Result<Option<String>, DisruptionWait> {
        let Some(control_plane) = self.availability.control_plane_of(candidate.name) else {
            return self.check_control_planes_are_done(candidate).map(|()| None);
        };
        let (member, quorum) = (candidate.name.as_str(), &control_plane.quorum);
        let is_member_down = quorum.0.get(member) == Some(&MachineHealth::Down);
        match candidate.disrupts {
            Disruption::None | Disruption::Repair | Disruption::Reload | Disruption::Create => Ok(None),
            Disruption::Undo => {
                // Undoing a restart is a restart. A member that still votes must wait while etcd needs it.
                if self.is_restarting(candidate.name) && quorum.0.get(member) == Some(&MachineHealth::Healthy) {
                    self.check_others(candidate, control_plane, |other| self.is_busy(other))?;
                    return check_stop(control_plane, member);
                }
                Ok(None)
            }
            Disruption::InPlace => {
                self.check_others(candidate, control_plane, |other| self.trials.open_attempt(other).is_some())?;
                Ok(None)
            }
            Disruption::ClusterWide | Disruption::AddEtcdMember => {
                if self.is_restarting(candidate.name) && !self.continues_attempt(candidate.step, candidate.name) {
                    return Err(DisruptionWait::LastChangeUnconfirmed);
                }
                self.check_others(candidate, control_plane, |other| self.is_busy(other) || self.is_restarting(other))?;
                match (candidate.disrupts, quorum.unhealthy().next()) {
                    (Disruption::AddEtcdMember, Some(member)) => {
                        Err(DisruptionWait::UnhealthyMember(member.to_owned()))
                    }
                    _ => Ok(None),
                }
            }
            Disruption::RemoveEtcdMember(stale_member) => {
                self.check_others(candidate, control_plane, |other| self.is_busy(other))?;
                check_quorum(control_plane, quorum.after_removing(stale_member))
            }
            Disruption::Restart | Disruption::Maintenance | Disruption::Remove => {
                // The others may be waiting for a broken member to return, so that member waits only for running work.
                let is_broken =
                    control_plane.broken_members.contains(member) || (candidate.is_broken && !is_member_down);
                self.check_others(candidate, control_plane, |other| {
                    let is_returning = self.trials.has_attempt(other)
                        || (self.is_drained(other) && !self.is_drained(candidate.name) && !self.is_paused(other));
                    self.is_busy(other) || (is_returning && !is_broken)
                })?;
                if !quorum.0.contains_key(member) {
                    return Ok(None);
                }
                if *candidate.disrupts == Disruption::Remove {
                    return check_quorum(control_plane, quorum.after_removing(member));
                }
                if control_plane.broken_members.contains(member) {
                    return Ok(None);
                }
                // When a leader stops, the other members read as down until they have voted.
                check_stop(control_plane, member)
                    .map_err(|wait| if is_member_down { DisruptionWait::Electing } else { wait })
            }
        }
    }

    fn check_others(
        &self,
        candidate: &CandidateStep<'_>,
        control_plane: &ControlPlaneState,
        is_blocking: impl Fn(&Name) -> bool,
    ) -> Result<(), DisruptionWait> {
        let first = control_plane.machines.iter().find(|other| *other != candidate.name && is_blocking(other));
        first.map_or(Ok(()), |first| Err(DisruptionWait::OneControlPlaneAtATime(first.clone())))
    }

    /// A drain needs the API, and a setting that breaks the control planes should not have reached a worker.
    fn check_control_planes_are_done(&self, candidate: &CandidateStep<'_>) -> Result<(), DisruptionWait> {
        let cluster = &candidate.step.path;
        if !self.is_workers_restart(candidate.step, candidate.name) || candidate.is_broken || candidate.is_under_way {
            return Ok(());
        }
        let Some(control_plane) = self.availability.control_planes.get(cluster) else { return Ok(()) };
        let is_changing = |name: &&Name| {
            let has_failed = self.availability.machines.get(*name).is_some_and(|machine| machine.has_failed());
            !self.is_paused(name) && (self.is_busy(name) || self.is_restarting(name) || has_failed)
        };
        let first = control_plane.machines.iter().find(is_changing).or(self.waiting_control_planes.get(cluster));
        first.map_or(Ok(()), |first| Err(DisruptionWait::ControlPlanesFirst(first.clone())))
    }

    pub(super) fn note_waiting_control_plane(&mut self, candidate: &CandidateStep<'_>) {
        if !matches!(candidate.disrupts, Disruption::Restart | Disruption::Maintenance) {
            return;
        }
        for (cluster, control_plane) in &self.availability.control_planes {
            if control_plane.machines.contains(candidate.name) {
                self.waiting_control_planes.entry(cluster.clone()).or_insert_with(|| candidate.name.clone());
            }
        }
    }

    fn is_restarting(&self, name: &Name) -> bool {
        self.trials.attempts.get(name).is_some_and(|attempt| attempt.kind == AttemptKind::Restart)
    }

    fn is_paused(&self, name: &Name) -> bool {
        self.availability.machines.get(name).is_some_and(|machine| machine.is_paused)
    }
}

fn check_stop(control_plane: &ControlPlaneState, member: &str) -> Result<Option<String>, DisruptionWait> {
    if control_plane.quorum.0.len() == 1 {
        return Ok(Some("the only control plane: the API is down meanwhile".to_owned()));
    }
    check_quorum(control_plane, control_plane.quorum.while_stopped(member))
}

fn check_quorum(control_plane: &ControlPlaneState, members: HealthyMembers) -> Result<Option<String>, DisruptionWait> {
    if !members.holds() {
        let unhealthy = control_plane.quorum.unhealthy().map(str::to_owned).collect();
        return Err(DisruptionWait::WouldLoseQuorum { healthy: members.healthy, needed: members.needed(), unhealthy });
    }
    Ok(Some(format!("quorum holds: {} of {} stay up", members.healthy, members.size)))
}
