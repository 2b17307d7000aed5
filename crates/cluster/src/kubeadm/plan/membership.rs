//! Joins and removals. The engine admits one change of etcd's members at a time, and only if quorum holds after it.

use jiff::SignedDuration;
use orbiter_artifacts::{NodeRole, Version};
use orbiter_engine::model::MachineHealth;
use orbiter_engine::names::Name;
use orbiter_engine::plan::Target;

use super::members::{Member, MemberStatus, StaleMember};
use super::membership_plan::MembershipPlan;
use super::{ClusterPlanner, ClusterTask, ClusterWait, EtcdRemoval, Recheck, Removal};
use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::state::{Absence, EtcdMember, Install, InstallPhase, ObservedNode};

/// kubeadm gives a join up within this time.
const LONGEST_JOIN: SignedDuration = SignedDuration::from_mins(15);

impl<'a> ClusterPlanner<'a> {
    pub(super) fn change_members(&mut self, membership: &MembershipPlan<'a>) {
        self.reset_unused(membership);
        for stale in self.members.stale.iter().filter(|stale| stale.node.is_none_or(|node| node.machine.is_some())) {
            if let Err(reason) = self.clear_stale_member(stale) {
                self.wait(Target::part(stale.name()), reason);
            }
        }
        for member in &self.members.all {
            let outcome = match member.status {
                MemberStatus::Released => Err(ClusterWait::Deletion),
                MemberStatus::Former => self.remove(member),
                // A failed join has left a Node or an etcd member behind.
                MemberStatus::Outsider if member.node.is_some() || member.etcd.is_some() => self.remove(member),
                _ => Ok(()),
            };
            self.report(member, outcome);
        }
        for member in &membership.leavers {
            let outcome = self.retire(member, membership);
            self.report(member, outcome);
        }
        for (member, pool) in &membership.joiners {
            let outcome = self.join(member, pool.role);
            self.report(member, outcome);
        }
    }

    fn report(&mut self, member: &Member<'_>, outcome: Result<(), ClusterWait>) {
        if let Err(reason) = outcome {
            self.wait(member.name(), reason);
        }
    }

    /// Resets the machines that were claimed for a join and are no longer needed.
    pub(super) fn reset_unused(&mut self, membership: &MembershipPlan<'a>) {
        for member in self.members.all.iter().filter(|it| it.machine.is_claimed() && !membership.joins(it)) {
            let is_out = member.status == MemberStatus::Outsider && member.node.is_none() && member.etcd.is_none();
            // While etcd's members are unknown, a half-joined control plane may be a voter.
            let may_vote = member.was_control_plane() && self.state.is_initialized() && self.members.etcd.is_none();
            if is_out
                && !may_vote
                && member.machine.check_authority().is_ok()
                && let Ok(recheck) = self.recheck(member)
            {
                self.task(member.name(), ClusterTask::Reset { whole_cluster: false, recheck });
            }
        }
    }

    /// The check of etcd that must precede wiping the machine. `None` if it has never begun to join etcd.
    fn recheck(&self, member: &Member<'_>) -> Result<Option<Recheck>, ClusterWait> {
        let may_be_in_etcd = member.was_control_plane() && self.state.is_initialized();
        let (Some(address), true) = (member.address(), may_be_in_etcd) else { return Ok(None) };
        let peer = self.members.control_planes().find(|member| member.etcd_health() == MachineHealth::Healthy);
        Ok(Some(Recheck { through: peer.ok_or(ClusterWait::Membership)?.name().clone(), address }))
    }

    fn clear_stale_member(&mut self, stale: &StaleMember<'a>) -> Result<(), ClusterWait> {
        if !self.state.are_all_listed() {
            return Ok(());
        }
        let (name, members) = (stale.name(), &self.members.all);
        let successor = members.iter().filter(|member| member.machine.host().is_some()).find(|member| {
            stale.node.is_some_and(|node| node.machine == member.machine.id)
                || (member.address().is_some() && member.address() == stale.address())
        });
        let is_orphan = stale.address().is_some_and(|address| self.state.orphans.contains(&address));
        if is_orphan && stale.node.is_some_and(ObservedNode::is_ready) {
            let text =
                "its pool left the tree, and it runs on as a node; put the pool back, with `nodes: 0` to remove it";
            self.out.notices.push((Target::part(name), text.to_owned()));
            return Ok(());
        }
        if successor.is_none() && stale.node.is_some_and(|node| node.is_ready() && !node.notes.disposable) {
            let text = "its machine left the tree, and runs on as a node; list it with `destroy: true`, or turn it off";
            self.out.notices.push((Target::part(name), text.to_owned()));
            return Ok(());
        }
        // A machine whose address is not known yet may be this very member.
        let without_address = members.iter().find(|member| member.is_awaited() && member.address().is_none());
        if let Some(member) = successor.filter(|member| member.machine.busy).or(without_address) {
            return Err(ClusterWait::Busy(member.name().clone()));
        }
        if stale.node.is_some_and(ObservedNode::is_control_plane) && self.members.etcd.is_none() {
            return Err(ClusterWait::Membership);
        }
        let etcd = stale.etcd.map(|etcd| self.etcd_removal(etcd, stale.voter())).transpose()?;
        // The step goes into the peer's queue, so that the control plane counts as busy while it runs.
        let target = etcd.as_ref().map_or_else(|| Target::part(name), |etcd| Target::from(&etcd.through));
        let delete_node = stale.node.map(|node| node.name.clone());
        self.task(target, ClusterTask::Remove(Removal { etcd, delete_node, is_leftover: true, ..Removal::default() }));
        Ok(())
    }

    fn etcd_removal(&self, etcd: &EtcdMember, voter: String) -> Result<EtcdRemoval, ClusterWait> {
        let peer = self.peer_for(etcd)?;
        Ok(EtcdRemoval {
            id: etcd.id,
            voter,
            through: peer.name().clone(),
            through_address: peer.address().ok_or(ClusterWait::Membership)?,
            members: self.members.etcd.into_iter().flatten().map(|etcd| etcd.id).collect(),
        })
    }

    /// The healthy control plane through which to remove this etcd member.
    fn peer_for(&self, etcd: &EtcdMember) -> Result<&'a Member<'a>, ClusterWait> {
        let peers = self.members.control_planes().filter(|member| member.etcd_health() == MachineHealth::Healthy);
        let others = peers.filter(|member| member.etcd != Some(etcd));
        others.min_by_key(|member| member.machine.paused).ok_or(ClusterWait::Membership)
    }

    /// A control plane stays behind the load balancer until etcd can do without it.
    pub(super) fn is_withdrawn(&self, member: &Member<'_>, membership: &MembershipPlan<'_>) -> bool {
        let may_leave =
            || member.etcd.is_some() && self.members.quorum().after_removing(member.name().as_str()).holds();
        membership.leaves(member) && (!member.is_control_plane() || may_leave())
    }

    /// Fails if a machine that etcd is not known to list may be a voter, as an earlier run's join may just have ended.
    fn check_no_voter(&self, member: &Member<'_>) -> Result<(), ClusterWait> {
        let machine = member.machine;
        // A joining control plane's Node looks like a worker's, and only a probe would show that the join runs.
        let is_unseen = machine.host().is_none() && self.in_control_pool(member);
        let unmarked = member.node.filter(|node| is_unseen && node.notes.claimed.is_none());
        let may_be_joining = |node: &ObservedNode| {
            node.not_ready.as_ref().is_none_or(|(since, _)| self.state.now.duration_since(*since) < LONGEST_JOIN)
        };
        let has_just_joined =
            |install: &Install| install.is_control_plane() && install.phase == InstallPhase::Joined && !install.settled;
        match member.etcd {
            Some(_) => Ok(()),
            None if self.members.etcd.is_none() && (member.was_control_plane() || unmarked.is_some()) => {
                Err(ClusterWait::Membership)
            }
            None if unmarked.is_some_and(may_be_joining) && !machine.destroy => Err(ClusterWait::Unseen),
            None if machine.install().is_some_and(has_just_joined) => Err(ClusterWait::JustChanged),
            None => Ok(()),
        }
    }

    fn retire(&mut self, member: &'a Member<'a>, membership: &MembershipPlan<'a>) -> Result<(), ClusterWait> {
        self.check_no_voter(member)?;
        // A busy peer may be leaving without showing it yet. This member would then be one too many.
        let mut peers = self.members.active().filter(|other| other.machine.pool == member.machine.pool);
        if let Some(other) = peers.find(|other| other.machine.busy && !membership.leaves(other)) {
            return Err(ClusterWait::Busy(other.name().clone()));
        }
        if member.is_control_plane() {
            self.peer_for(member.etcd.ok_or(ClusterWait::Membership)?)?;
        }
        self.forecast_drain(member);
        // A member that etcd needs is not withdrawn. Its drain is still proposed, so that the plan says why it waits.
        let is_serving = member.health == MachineHealth::Healthy && member.absence().is_none();
        if member.machine.routed == Some(true) && is_serving && self.is_withdrawn(member, membership) {
            return Err(ClusterWait::Withdrawal);
        }
        let must_drain = member.can_be_drained() && member.absence() != Some(Absence::Drained);
        let (Some(node), true) = (member.node, must_drain) else { return self.remove(member) };
        let losses = self.check_drain(member, true)?;
        self.task(member.name(), ClusterTask::Drain { node: node.name.clone(), for_good: true, losses });
        Ok(())
    }

    fn remove(&mut self, member: &Member<'a>) -> Result<(), ClusterWait> {
        if member.is_awaited() {
            return Err(ClusterWait::Unseen);
        }
        if member.machine.busy {
            return Err(ClusterWait::Busy(member.name().clone()));
        }
        self.check_no_voter(member)?;
        member.machine.check_authority().map_err(ClusterWait::Unfit)?;
        let node = member.node.map(|node| node.name.clone());
        let has_served = member.status != MemberStatus::Outsider;
        let is_deleted = member.machine.disposable && has_served && node.is_some();
        let (release_node, delete_node) = if is_deleted { (node, None) } else { (None, node) };
        let removal = Removal {
            etcd: member.etcd.map(|etcd| self.etcd_removal(etcd, member.name().to_string())).transpose()?,
            reset: !is_deleted && has_served && member.machine.is_claimed(),
            release_node,
            delete_node,
            is_leftover: !matches!(member.status, MemberStatus::Member(_)),
            losses: if is_deleted { self.disk_losses(member)? } else { Vec::new() },
        };
        self.task(member.name(), ClusterTask::Remove(removal));
        Ok(())
    }

    fn join(&mut self, member: &Member<'a>, role: NodeRole) -> Result<(), ClusterWait> {
        let running = self.members.control_planes().filter_map(Member::version).min();
        // Once all of its members run a newer minor, etcd accepts no member of the older one.
        let is_current = |published: &Version| {
            role == NodeRole::Worker || running.is_none_or(|running| running.minor() <= published.minor())
        };
        let version = self.published().filter(is_current).or(running).unwrap_or(self.config.version);
        let settings = &self.state.changes;
        let oldest = self.members.active().filter_map(Member::version).min();
        let has_failed = |old: &Version| {
            role == NodeRole::Worker && settings.trials.has_failed(&settings.of_version(role, *old, version))
        };
        let last_good_version = oldest.filter(has_failed);
        let etcd = self.published_etcd().or(self.running_etcd().min());
        let Some(identity) = self.prepare(member, role, last_good_version.unwrap_or(version), etcd) else {
            return Ok(());
        };
        if self.published().ok_or(ClusterWait::ControlPlane)? != version
            || (role == NodeRole::ControlPlane && self.is_published_etcd_refused())
        {
            return Err(ClusterWait::Published(version));
        }
        if let Some(stale) = self.members.stale.iter().find(|stale| stale.address() == member.address()) {
            return Err(ClusterWait::Taken(stale.name()));
        }
        let is_named =
            self.api().is_some_and(|api| api.nodes.iter().any(|node| node.name == member.machine.node_name()));
        if is_named || member.node.is_some() || member.etcd.is_some() {
            // While the machine's join runs, the Node and the etcd member are its own and not an old member's.
            let taken = ClusterWait::Taken(member.name().to_string());
            return Err(if member.machine.busy { ClusterWait::OwnWork } else { taken });
        }
        if role == NodeRole::ControlPlane {
            self.may_add_member()?;
        }
        let recheck = self.recheck(member)?;
        let (version, last_good) = (last_good_version.unwrap_or(version), settings.unproven());
        self.check_last_good(&last_good)?;
        let has_egress_failed = settings.failed().contains(&SettingsGroup::Egress);
        let egress_from = has_egress_failed.then(|| self.keeper_of_last_good_egress(role)).transpose()?;
        self.task(member.name(), ClusterTask::Join { identity, version, etcd, recheck, last_good, egress_from });
        Ok(())
    }

    /// The state branch has no last good proxy and CAs, but each member that lacks the failed ones has a copy.
    fn keeper_of_last_good_egress(&self, role: NodeRole) -> Result<Name, ClusterWait> {
        let keepers = self.members.active().filter(|member| {
            // A worker must not decide which CAs a control plane trusts.
            (member.is_control_plane() || role == NodeRole::Worker)
                && member.health == MachineHealth::Healthy
                && !self.state.changes.trials.has_attempt(member.name())
                && member.machine.install().is_some_and(|install| install.differs.contains(&SettingsGroup::Egress))
        });
        let keeper = keepers.min_by_key(|member| (!member.is_control_plane(), member.machine.paused));
        keeper.map(|member| member.name().clone()).ok_or(ClusterWait::NoLastGood(SettingsGroup::Egress.subject()))
    }

    fn may_add_member(&self) -> Result<(), ClusterWait> {
        self.check_endpoint_for_join()?;
        if let Some(learner) = self.members.etcd.ok_or(ClusterWait::Membership)?.iter().find(|etcd| etcd.learner) {
            return Err(ClusterWait::Taken(format!("{:x}", learner.id)));
        }
        Ok(())
    }
}
