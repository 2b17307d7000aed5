//! Plans `kubeadm init` on the first control plane, but only while no init is complete and no machine has joined.

use orbiter_artifacts::{EtcdVersion, NodeRole, Version};
use orbiter_engine::plan::Target;

use super::members::Member;
use super::membership_plan::MembershipPlan;
use super::{ClusterPlanner, ClusterTask, ClusterWait};
use crate::kubeadm::state::{HostProbe, InstallPhase, MemberIdentity};

impl<'a> ClusterPlanner<'a> {
    pub(super) fn plan_init(&mut self, membership: &MembershipPlan<'a>) {
        let begun = self.state.record.as_ref().map(|record| &record.init_machine);
        let is_init_machine = |member: &Member<'_>| begun.is_some() && member.machine.id.as_ref() == begun;
        let has_joined =
            |member: &Member<'_>| member.machine.install().is_some_and(|install| install.phase == InstallPhase::Joined);
        let mut candidates = Vec::new();
        // The init needs only a control plane's artifacts, so the workers get theirs while it runs.
        let has_artifacts =
            |member: &Member<'_>| self.in_control_pool(member) && member.machine.has(self.config.version);
        let is_workers_turn = self.members.all.iter().any(has_artifacts);
        for (member, pool) in &membership.joiners {
            let is_fit = member.machine.host().is_some() && self.unfit(member).is_none();
            if pool.role == NodeRole::Worker && is_fit && !is_workers_turn {
                continue;
            }
            let identity = self.prepare(member, pool.role, self.config.version, None);
            if pool.role == NodeRole::ControlPlane {
                candidates.push((*member, identity));
            }
        }
        self.reset_unused(membership);

        let installed = self.members.all.iter().find(|member| member.is_control_plane() || has_joined(member));
        let chosen = candidates.into_iter().min_by_key(|(member, _)| !is_init_machine(member));
        let init_machine = installed.or(chosen.as_ref().map(|(member, _)| *member)).map(Member::name);
        for (member, _) in membership.joiners.iter().filter(|(member, _)| Some(member.name()) != init_machine) {
            self.wait(member.name(), ClusterWait::ControlPlane);
        }
        if let Some(member) = installed {
            let identity = member.machine.new_identity(NodeRole::ControlPlane);
            return match (is_init_machine(member), has_joined(member), identity) {
                (true, true, _) => self.task(member.name(), ClusterTask::CompleteInit),
                (true, false, Some(identity)) => self.init(member, identity),
                _ => self.wait(member.name(), ClusterWait::NoRecord),
            };
        }
        // An earlier init may still be running, or may have ended on a machine that does not answer.
        let in_doubt = self.members.all.iter().find(|member| {
            let (machine, in_pool) = (member.machine, self.in_control_pool(member));
            let may_have_begun = member.is_lost() || machine.host().is_some_and(|host| !host.delivered.is_empty());
            match machine.host() {
                _ if machine.busy && in_pool && may_have_begun => true,
                Some(_) => is_init_machine(member) && machine.busy,
                None if member.is_lost() && machine.destroy => false,
                None => is_init_machine(member) || (begun.is_some() && machine.id.is_none() && in_pool),
            }
        });
        match (chosen, in_doubt) {
            (_, Some(member)) => self.wait(Target::whole(), ClusterWait::Busy(member.name().clone())),
            (Some((member, Some(identity))), None) => self.init(member, identity),
            (Some((member, None)), None) => self.wait(member.name(), ClusterWait::Init),
            (None, None) => {}
        }
    }

    fn init(&mut self, member: &Member<'_>, identity: MemberIdentity) {
        let Some(fixed) = self.state.fixed.clone().filter(|_| member.machine.routed != Some(false)) else {
            return self.wait(member.name(), ClusterWait::Endpoint);
        };
        if !self.deliver(member, self.config.version, None, NodeRole::ControlPlane) || !self.state.has_keys {
            return self.wait(member.name(), ClusterWait::Init);
        }
        let record = self.state.new_record(identity.machine.clone(), identity.address, fixed);
        self.task(
            member.name(),
            ClusterTask::Init { record: Box::new(record), identity, version: self.config.version },
        );
    }

    /// Plans what a machine needs before it can join. Returns its identity once it is ready.
    pub(super) fn prepare(
        &mut self,
        member: &Member<'_>,
        role: NodeRole,
        version: Version,
        etcd: Option<EtcdVersion>,
    ) -> Option<MemberIdentity> {
        match (&member.machine.probe_result, self.unfit(member)) {
            (HostProbe::Awaited, _) => self.wait(member.name(), ClusterWait::Unseen),
            (HostProbe::Lost, _) => {}
            (_, Some(why)) => self.wait(member.name(), ClusterWait::Unfit(why)),
            _ => {
                // The check is not among those of `Unfit`, as it depends on the version that the machine is to get.
                if let Err(reason) = self.check_runtime(member, version) {
                    self.wait(member.name(), reason);
                } else if self.deliver(member, version, etcd, role) {
                    return member.machine.new_identity(role);
                }
            }
        }
        None
    }
}
