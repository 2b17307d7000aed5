//! Decides when a rotation of the keys, or a move of the API's endpoint, goes on to its next phase.

use std::collections::BTreeSet;

use orbiter_engine::model::MachineHealth;
use orbiter_engine::plan::Target;

use super::members::Member;
use super::membership_plan::MembershipPlan;
use super::{ClusterPlanner, ClusterTask, ClusterWait, PodRestart, hardening};
use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::cluster_record::{ClusterRecord, Rotation, RotationPhase};
use crate::kubeadm::credentials::{ApiLocation, CredentialsTask};
use crate::kubeadm::ranges::host_of;
use crate::kubeadm::state::{Install, InstallPhase, ObservedNode};

impl<'a> ClusterPlanner<'a> {
    /// Plans at most one transition, because each must reach every member before the next.
    pub(super) fn change_credentials(&mut self) {
        let Some(record) = &self.state.record else { return };
        let mut is_planned = false;
        for (queue, next) in [("endpoint", self.next_of_move(record)), ("rotation", self.next_of_rotation(record))] {
            match next {
                Ok(Some(task)) if !is_planned => {
                    let is_switch = matches!(task, CredentialsTask::SwitchEndpoint(_));
                    let answering = self.members.active().filter(|it| is_switch && it.machine.host().is_some());
                    let members = answering.map(|member| member.name().clone()).collect();
                    self.task(Target::part("credentials"), ClusterTask::Credentials { task, members });
                    is_planned = true;
                }
                Ok(_) => {}
                Err(reason) => self.wait(Target::part(queue), reason),
            }
        }
        if let Some(rotation) = &record.credentials.rotation {
            self.out.notices.push((Target::part("rotation"), format!("is in phase {}", rotation.phase)));
        }
    }

    /// A move needs no API until its end, as the old endpoint may be the very thing that is gone.
    fn next_of_move(&self, record: &ClusterRecord) -> Result<Option<CredentialsTask>, ClusterWait> {
        let wanted = self.state.fixed.as_ref().filter(|wanted| wanted.api_port == record.fixed.api_port);
        let Some(wanted) = wanted.filter(|wanted| wanted.endpoint != record.fixed.endpoint) else {
            if record.credentials.former_endpoints.is_empty() {
                return Ok(None);
            }
            return self.check_all_current(record).map(|()| Some(CredentialsTask::ReleaseEndpoints));
        };
        let server = record.server();
        let hosts = [Some(&server), wanted.endpoint.as_ref()].into_iter().flatten();
        let hosts: BTreeSet<_> = hosts.map(|server| host_of(server).to_owned()).collect();
        // A certificate always names the endpoint in force, so a change of the port alone needs no other.
        let is_named = wanted.endpoint.is_some() && hosts.len() == 1;
        if !is_named && !hosts.is_subset(&record.credentials.api_hosts) {
            return Ok(Some(CredentialsTask::NameHosts(hosts)));
        }
        let control_planes: Vec<_> = self.members.control_planes().collect();
        let has_certificate =
            |install: &Install| !install.unfinished && !install.differs.contains(&SettingsGroup::Kubeadm);
        let is_ready = |member: &Member<'_>| {
            member.machine.install().is_some_and(|it| it.serves_api && (is_named || has_certificate(it)))
        };
        if let Some(member) = control_planes.iter().find(|member| member.machine.busy || !is_ready(member)) {
            return Err(ClusterWait::NextPhase(member.name().clone()));
        }
        let location = match (&wanted.endpoint, &control_planes[..]) {
            (Some(endpoint), [_, ..]) => Some(ApiLocation::Endpoint(endpoint.clone())),
            (None, [only]) => only.address().map(ApiLocation::Machine),
            _ => None,
        };
        location
            .map(|location| Some(CredentialsTask::SwitchEndpoint(location)))
            .ok_or(ClusterWait::SeveralControlPlanes)
    }

    /// A rotation that has begun goes on to its end, whatever becomes of `rotateAfter`.
    fn next_of_rotation(&self, record: &ClusterRecord) -> Result<Option<CredentialsTask>, ClusterWait> {
        let is_due = |after: &_| *after <= self.state.now && !record.credentials.rotated_for.contains(after);
        let task = match (&record.credentials.rotation, self.config.rotate_after.filter(is_due)) {
            (None, None) => return Ok(None),
            (None, Some(after)) => CredentialsTask::BeginRotation(after),
            (Some(rotation), _) => match rotation.phase {
                RotationPhase::Trust => CredentialsTask::ContinueRotation(RotationPhase::Sign),
                RotationPhase::Sign => CredentialsTask::ContinueRotation(RotationPhase::RestartPods),
                RotationPhase::RestartPods => match self.members.active().find(|it| has_old_pods(it, rotation)) {
                    Some(member) => return Err(ClusterWait::NextPhase(member.name().clone())),
                    None => CredentialsTask::ContinueRotation(RotationPhase::Revoke),
                },
                RotationPhase::Revoke => CredentialsTask::FinishRotation(rotation.after),
            },
        };
        self.check_all_current(record)?;
        // The old key for Secrets may go only once none of them is encrypted with it.
        if hardening::next_task(self.config, self.state, &self.out) != Ok(None) {
            return Err(ClusterWait::NextPhaseAfterSettings);
        }
        Ok(Some(task))
    }

    /// Checks that every node works with the present generation, that no undo can take it back, and that a join gets it.
    fn check_all_current(&self, record: &ClusterRecord) -> Result<(), ClusterWait> {
        let api = self.state.api.as_ref().map_err(|why| ClusterWait::NoApi(why.clone()))?;
        let is_current = |install: &Install| {
            install.generation == record.credentials.generation
                && install.phase == InstallPhase::Joined
                && !install.unfinished
                && !install.differs.contains(&SettingsGroup::Kubeadm)
        };
        let is_behind = |member: &&Member<'_>| {
            member.health != MachineHealth::Healthy
                || self.state.changes.trials.has_attempt(member.name())
                || !member.machine.install().is_some_and(is_current)
        };
        let busy = || self.members.all.iter().find(|member| member.machine.busy);
        if let Some(member) = self.members.active().find(is_behind).or_else(busy) {
            return Err(ClusterWait::NextPhase(member.name().clone()));
        }
        if let Some(stale) = self.members.stale.iter().find(|stale| stale.node.is_some_and(ObservedNode::is_ready)) {
            return Err(ClusterWait::UnlistedNode(stale.name()));
        }
        let is_published = api.published.is_some_and(|published| !published.settings_differ);
        let is_settled = is_published && api.rolling.is_empty() && self.state.are_all_listed();
        if is_settled { Ok(()) } else { Err(ClusterWait::NextPhaseAfterSettings) }
    }

    pub(super) fn restart_pods(&mut self, membership: &MembershipPlan<'a>) {
        let rotation = self.state.record.as_ref().and_then(|record| record.credentials.rotation.as_ref());
        let Some(rotation) = rotation.filter(|rotation| rotation.phase == RotationPhase::RestartPods) else { return };
        let drain = self.members.active().count() > 1;
        for member in self.members.active().filter(|it| has_old_pods(it, rotation) && !membership.leaves(it)) {
            let Some(node) = member.node.filter(|_| member.can_be_drained()) else { continue };
            if drain {
                self.forecast_drain(member);
            }
            match if drain { self.check_drain(member, false) } else { Ok(Vec::new()) } {
                Ok(losses) => {
                    let restart = PodRestart { node: node.name.clone(), rotation: rotation.after, drain, losses };
                    self.task(member.name(), ClusterTask::RestartPods(restart));
                }
                Err(reason) => self.wait(member.name(), reason),
            }
        }
    }

    /// A control plane that joins takes its certificate's names from the published settings.
    pub(super) fn check_endpoint_for_join(&self) -> Result<(), ClusterWait> {
        let Some(record) = &self.state.record else { return Ok(()) };
        let is_unpublished = || self.api().and_then(|api| api.published).is_none_or(|it| it.settings_differ);
        match (&record.fixed.endpoint, &self.config.endpoint) {
            (None, None) => Err(ClusterWait::NoEndpoint),
            (None, Some(_)) => Err(ClusterWait::EndpointMove),
            _ if !record.credentials.former_endpoints.is_empty() && is_unpublished() => Err(ClusterWait::EndpointMove),
            _ => Ok(()),
        }
    }
}

fn has_old_pods(member: &Member<'_>, rotation: &Rotation) -> bool {
    member.node.is_none_or(|node| node.pods_restarted != Some(rotation.after))
}
