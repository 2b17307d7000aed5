//! Decides which machines should join, and which members should leave.
//!
//! A healthy member leaves only after its replacement has joined; a dead one leaves first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use orbiter_artifacts::NodeRole;
use orbiter_engine::model::MachineHealth;
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::plan::Target;

use super::members::{Member, MemberStatus};
use super::{ClusterPlanner, ClusterWait};
use crate::kubeadm::config::NodePool;
use crate::kubeadm::state::Unfit;

#[derive(Default)]
pub struct MembershipPlan<'a> {
    pub joiners: Vec<(&'a Member<'a>, &'a NodePool)>,
    /// The members that may leave now, the most expendable first.
    pub leavers: Vec<&'a Member<'a>>,
    /// How many machines each pool needs.
    pub sizes: BTreeMap<&'a PoolRef, usize>,
}

impl MembershipPlan<'_> {
    pub fn joins(&self, member: &Member<'_>) -> bool {
        self.joiners.iter().any(|(joiner, _)| joiner.name() == member.name())
    }

    pub fn leaves(&self, member: &Member<'_>) -> bool {
        self.leavers.iter().any(|leaver| leaver.name() == member.name())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MemberGoal {
    Stays,
    /// The member still works, but the tree no longer wants it.
    Outgoing,
    Dead,
}

impl<'a> ClusterPlanner<'a> {
    pub(super) fn plan_membership(&mut self) -> MembershipPlan<'a> {
        let mut membership = MembershipPlan::default();
        let to_replace = self.overdue_member();
        for pool in self.config.pools.iter().filter(|pool| self.state.pools.get(&pool.reference) == Some(&true)) {
            self.plan_pool(pool, to_replace, &mut membership);
        }
        let has_no_pool = |member: &&Member<'_>| {
            let pool = self.config.pool(&member.machine.pool);
            member.status == MemberStatus::Member(NodeRole::Worker)
                && pool.is_none_or(|pool| pool.role != NodeRole::Worker)
        };
        // Workers without a pool stay until the new workers have joined, as their pods need somewhere to go.
        let awaits_workers = |reason: &ClusterWait| match reason {
            ClusterWait::Machines { pool, .. } => *pool != self.config.control_plane().reference,
            _ => false,
        };
        let is_growing = membership.joiners.iter().any(|(_, pool)| pool.role == NodeRole::Worker)
            || self.out.waiting.iter().any(|(_, reason)| awaits_workers(reason));
        for member in self.members.all.iter().filter(has_no_pool) {
            if self.config.pool(&member.machine.pool).is_none() && !member.machine.destroy {
                self.wait(Target::whole(), ClusterWait::PoolDropped(member.machine.pool.clone()));
            } else if is_growing {
                self.wait(member.name(), ClusterWait::Replacement);
            } else {
                membership.leavers.push(member);
            }
        }
        self.out.leavers = membership.leavers.iter().map(|member| member.name().clone()).collect();
        membership
    }

    fn plan_pool(&mut self, pool: &'a NodePool, to_replace: Option<&Name>, membership: &mut MembershipPlan<'a>) {
        let own: Vec<_> = self.members.all.iter().filter(|member| member.machine.pool == pool.reference).collect();
        let mut members: Vec<_> = match pool.role {
            NodeRole::ControlPlane => self.members.control_planes().collect(),
            NodeRole::Worker => own.iter().copied().filter(|it| it.status == MemberStatus::Member(pool.role)).collect(),
        };
        members.reverse();
        members.sort_by_key(|member| (member.machine.paused, Reverse((is_broken(member), member.absence()))));
        let dropped =
            own.iter().filter(|member| pool.takes_all && member.machine.destroy && !member.machine.disposable);
        let wanted = pool.nodes.saturating_sub(dropped.count());
        let [staying, outgoing, dead] = [MemberGoal::Stays, MemberGoal::Outgoing, MemberGoal::Dead].map(|goal| {
            members.iter().copied().filter(|member| self.goal(member, pool, to_replace) == goal).collect::<Vec<_>>()
        });

        // A lone control plane and its replacement are two members, and only one of them stays.
        let size = if members.len() > 2 { members.len() } else { staying.len() };
        if let Some(refusal) = ClusterWait::nodes_omitted(pool, size) {
            membership.sizes.insert(&pool.reference, own.len());
            return self.wait(Target::whole(), refusal);
        }
        let missing = wanted.saturating_sub(staying.len());
        let room = missing.min((wanted + usize::from(!outgoing.is_empty())).saturating_sub(members.len()));
        let (spares, unfit) = self.spares(&own, pool);
        let joiners = &spares[..room.min(spares.len())];
        let joins = |member: &&&Member<'_>| joiners.iter().any(|joiner| joiner.name() == member.name());
        membership.joiners.extend(own.iter().filter(joins).map(|member| (*member, pool)));
        let listed = members.iter().filter(|member| member.machine.pool == pool.reference).count();
        membership.sizes.insert(&pool.reference, listed + room);

        let can_be_replaced =
            |member: &Member<'_>| missing == 0 || member.machine.disposable || spares.len() > joiners.len();
        let (going, irreplaceable): (Vec<_>, Vec<&Member<'_>>) =
            dead.iter().partition(|member| Some(member.name()) != to_replace || can_be_replaced(member));
        membership.leavers.extend(going);
        let excess = (staying.len() + outgoing.len()).saturating_sub(wanted);
        let (surplus, kept) = staying.split_at(staying.len().saturating_sub(wanted));
        // A broken member leaves before any healthy one, which etcd may need.
        let (broken, mut spare): (Vec<_>, Vec<&Member<'_>>) = surplus.iter().partition(|member| is_broken(member));
        membership.leavers.extend(broken);
        let are_healthy = kept.iter().all(|member| !is_broken(member));
        for (index, member) in outgoing.into_iter().enumerate().rev() {
            let may_go = index < excess && (are_healthy || member.absence().is_some());
            if may_go { spare.insert(0, member) } else { self.wait(member.name(), ClusterWait::Replacement) }
        }
        // A drained member has spent the budget, so no other could leave before it.
        spare.sort_by_key(|member| Reverse(member.absence()));
        membership.leavers.extend(spare);

        let missing = room - joiners.len() + irreplaceable.len();
        if missing > 0 {
            for (member, why) in unfit {
                self.wait(member.name(), ClusterWait::Unfit(why));
            }
            let is_freed =
                |it: &&Member<'_>| ![MemberStatus::Outsider, MemberStatus::Member(pool.role)].contains(&it.status);
            let are_coming = pool.elastic || own.len() < pool.nodes || own.iter().any(is_freed);
            let (pool, version) = (pool.reference.clone(), self.config.version);
            let reason = if are_coming {
                ClusterWait::Machines { pool, missing, version }
            } else {
                ClusterWait::NoSpare { pool, missing }
            };
            self.wait(Target::whole(), reason);
        }
    }

    fn goal(&self, member: &Member<'_>, pool: &NodePool, to_replace: Option<&Name>) -> MemberGoal {
        let machine = member.machine;
        let claimed = machine.host().map_or_else(|| member.node?.notes.claimed, |host| host.claimed);
        let is_replaced =
            machine.replace_after.zip(claimed).is_some_and(|(at, since)| since < at && at <= self.state.now);
        let is_unwanted = machine.is_unwanted() || is_replaced || machine.pool != pool.reference;
        let lost_data =
            machine.install().is_some_and(|install| install.lost_etcd_data && install.etcd != MachineHealth::Healthy);
        let has_lost_etcd = member.is_control_plane() && member.etcd_health() == MachineHealth::Down;
        let is_down = has_lost_etcd || (is_broken(member) && member.is_lost());
        if lost_data || Some(member.name()) == to_replace || (is_unwanted && is_down) {
            return MemberGoal::Dead;
        }
        if is_unwanted { MemberGoal::Outgoing } else { MemberGoal::Stays }
    }

    /// The member that `replaceUnhealthyAfter` replaces. `None` if so many are dead that the fault is likely shared.
    fn overdue_member(&mut self) -> Option<&'a Name> {
        let (timeout, members) = (self.config.replace_unhealthy_after?, self.members);
        let dead: Vec<_> =
            members.active().filter_map(|member| Some((member.node?.not_ready.as_ref()?.0, member))).collect();
        let overdue = dead.iter().filter(|(since, member)| {
            let age = Duration::try_from(self.state.now.duration_since(*since));
            // A member that has just joined, restarted or been told to reboot is not Ready because of Orbiter.
            let is_starting =
                member.machine.rebooting || member.machine.install().is_some_and(|install| !install.settled);
            !member.machine.paused && !is_starting && age.is_ok_and(|age| timeout <= age)
        });
        let (_, first) = overdue.min_by_key(|(since, member)| (!member.is_control_plane(), *since))?;
        let nodes = members.active().count();
        if dead.len() > 1 && dead.len() * 5 > nodes * 2 {
            self.wait(Target::whole(), ClusterWait::TooManyDead { dead: dead.len(), nodes });
            return None;
        }
        let is_joining_or_leaving = |member: &Member<'_>| match member.status {
            MemberStatus::Member(_) => false,
            MemberStatus::Outsider => member.machine.is_claimed() && member.machine.pool == first.machine.pool,
            MemberStatus::Former | MemberStatus::Released => true,
        };
        // A dead control plane cannot wait for its replacement, which may not join while etcd has a dead member.
        (first.is_control_plane() || !members.all.iter().any(is_joining_or_leaving)).then_some(first.name())
    }

    /// The machines that could join, starting with those that have begun to, and the machines that could not.
    fn spares(&self, own: &[&'a Member<'a>], pool: &NodePool) -> (Vec<&'a Member<'a>>, Vec<(&'a Member<'a>, Unfit)>) {
        let (mut spares, mut unfit) = (Vec::new(), Vec::new());
        let is_spare = |it: &&Member<'_>| it.status == MemberStatus::Outsider && !it.machine.is_unwanted();
        for member in own.iter().copied().filter(is_spare) {
            match self.unfit(member) {
                // Another machine from the same provider would be no better, so an unfit one keeps its place.
                _ if pool.elastic => spares.push(member),
                Some(why) => unfit.push((member, why)),
                None if member.is_lost() => {}
                None => spares.push(member),
            }
        }
        spares.sort_by_key(|it| (it.machine.paused, it.machine.install().is_none(), !it.machine.is_claimed()));
        (spares, unfit)
    }

    pub(super) fn unfit(&self, member: &Member<'_>) -> Option<Unfit> {
        let host = member.machine.host()?;
        host.unfit.clone().or_else(|| Some(Unfit::Cloned(self.original_of(member)?.to_string())))
    }

    /// The machine that keeps the system id which this unclaimed one shares: a claimed one, or else the first.
    fn original_of(&self, member: &Member<'_>) -> Option<&'a Name> {
        let id = member.machine.host().filter(|host| host.claimed.is_none())?.system_id.as_ref()?;
        let shares_id = |other: &&Member<'_>| other.machine.host().and_then(|it| it.system_id.as_ref()) == Some(id);
        let original = self.members.all.iter().filter(shares_id).min_by_key(|other| !other.machine.is_claimed())?;
        (original.name() != member.name()).then_some(original.name())
    }
}

fn is_broken(member: &Member<'_>) -> bool {
    member.node.is_none_or(|node| !node.is_ready())
        || (member.is_control_plane() && member.etcd_health() == MachineHealth::Down)
}
