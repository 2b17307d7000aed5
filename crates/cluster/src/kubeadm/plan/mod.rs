//! The planner: from the config and a [`ClusterState`] to tasks, waits and needs. It does no I/O and reads no clock.
//!
//! Every task that is due is proposed, and the engine decides which may start. The parent module's head has a map.

pub mod coredns;
mod credentials;
mod drains;
pub mod hardening;
mod init;
mod members;
mod membership;
mod membership_plan;
mod needs;
mod nodes;
mod reason;
mod rollout;
mod routes;
mod status;
mod support;
mod task;
mod teardown;
mod versions;

use std::collections::{BTreeMap, BTreeSet};

use orbiter_artifacts::{EtcdVersion, NodeRole, Version};
use orbiter_engine::disruption::{Change, ClusterStatus};
use orbiter_engine::model::PoolNeed;
use orbiter_engine::names::{Name, PoolRef, TreePath};
use orbiter_engine::plan::{Goal, Plan, Target, Wait, WaitSubject};
pub use reason::ClusterWait;
pub use task::*;

use self::members::{Member, Members};
use self::membership_plan::MembershipPlan;
use super::config::ClusterConfig;
use super::state::{ClusterState, ObservedApi};

#[derive(Debug, Default)]
pub struct ClusterDecisions {
    pub tasks: Vec<(Target, ClusterTask)>,
    pub waiting: Vec<(Target, ClusterWait)>,
    pub notices: Vec<(Target, String)>,
    pub pools: BTreeMap<PoolRef, PoolNeed>,
    /// The machines that are members or about to be, and so need the packages of a node.
    pub node_hosts: BTreeSet<Name>,
    /// The members that leave as soon as it is their turn.
    pub leavers: BTreeSet<Name>,
    pub status: ClusterStatus,
    pub summary: String,
    /// The changes that each member does not have, whether or not a task carries them.
    pub lacking: Vec<(Name, Change)>,
    /// By subject, the values that all members have.
    pub last_good: Vec<(&'static str, serde_json::Value)>,
    /// The entries of `waiting` for something that has stopped working without Orbiter having touched it.
    pub outages: Vec<(Target, ClusterWait)>,
    /// A drain or a removal is to come, so the query must read [`ObservedApi::local_data`].
    pub needs_local_data: bool,
    /// The load balancer of the control plane's provider, whether or not the tree has one.
    pub balancer: Option<TreePath>,
    /// Why the machine that `orbiter node drain` names cannot be drained.
    pub drain_refusal: Option<&'static str>,
}

impl ClusterDecisions {
    /// Adds the waits, the notices and the last good values to the plan.
    pub fn report(&self, cluster: &TreePath, plan: &mut Plan) {
        for entry @ (target, reason) in &self.waiting {
            let mut waiting = Wait::new(cluster, target.clone(), reason);
            waiting.is_outage |= self.outages.contains(entry);
            plan.waiting.push(waiting.waiting_on(self.awaited_by(reason, cluster)));
        }
        self.notices.iter().for_each(|(target, text)| plan.notice(cluster, target.clone(), text));
        self.last_good.iter().for_each(|(subject, value)| plan.last_good(cluster, *subject, value.clone()));
    }

    /// What a reason waits on, where its variant does not name that.
    fn awaited_by(&self, reason: &ClusterWait, cluster: &TreePath) -> Vec<WaitSubject> {
        let control_planes = self.status.control_planes.iter().cloned().map(WaitSubject::Machine);
        let balancer = self.balancer.clone().map(WaitSubject::Entry);
        match reason {
            ClusterWait::NoApi(_) => control_planes.chain(balancer).collect(),
            ClusterWait::ControlPlaneLost | ClusterWait::Membership => control_planes.collect(),
            ClusterWait::ControlPlane => control_planes.chain([WaitSubject::Entry(cluster.clone())]).collect(),
            ClusterWait::Endpoint | ClusterWait::Withdrawal => balancer.into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Every mode must call this, because the engine takes a machine to have each change that it is not said to lack.
    pub fn report_lacking(&self, cluster: &TreePath, plan: &mut Plan) {
        self.lacking.iter().for_each(|(machine, change)| plan.lacks(cluster, machine, change.clone()));
    }
}

pub fn decide(config: &ClusterConfig, state: &ClusterState, goal: Goal) -> ClusterDecisions {
    let members = Members::of(state);
    let mut planner =
        ClusterPlanner { config, state, members: &members, to_drain: Vec::new(), out: ClusterDecisions::default() };
    planner.out.balancer = Some(TreePath::provider(&config.control_plane().reference.provider).child("loadBalancer"));
    for (pool, _) in state.pools.iter().filter(|(_, is_listed)| !**is_listed) {
        planner.wait(Target::whole(), ClusterWait::Unlisted(pool.clone()));
    }
    match goal {
        Goal::Present => planner.converge(),
        Goal::Absent => planner.tear_down(),
    }
    if let Some(machine) = &config.requested_drain {
        planner.out.drain_refusal = planner.plan_only_drain(machine).err();
    }
    planner.out
}

struct ClusterPlanner<'a> {
    config: &'a ClusterConfig,
    state: &'a ClusterState,
    members: &'a Members<'a>,
    /// The members that are to be drained, now or later.
    to_drain: Vec<&'a Member<'a>>,
    out: ClusterDecisions,
}

impl<'a> ClusterPlanner<'a> {
    fn converge(&mut self) {
        // Without the API, a machine that does not answer may be a member, so none joins, leaves or is released.
        let is_known = !self.state.is_initialized() || self.api().is_some();
        let membership = if is_known { self.plan_membership() } else { MembershipPlan::default() };
        if !self.state.is_initialized() {
            self.plan_init(&membership);
        } else if self.has_lost_data() {
            self.wait(Target::whole(), ClusterWait::Lost);
        } else {
            self.check_immutable();
            self.repair(&membership);
            if is_known {
                self.change_members(&membership);
            }
            self.roll_out(&membership);
            self.restart_pods(&membership);
            self.reconcile_nodes(&membership);
            self.report_drains();
        }
        self.report_support();
        self.report_needs(is_known.then_some(&membership));
        self.report_status(is_known.then_some(&membership));
        if self.state.is_initialized() && !self.has_lost_data() {
            self.change_credentials();
        }
    }

    fn in_control_pool(&self, member: &Member<'_>) -> bool {
        member.machine.pool == self.config.control_plane().reference
    }

    fn api(&self) -> Option<&'a ObservedApi> {
        self.state.api.as_ref().ok()
    }

    fn published(&self) -> Option<Version> {
        Some(self.api()?.published?.version)
    }

    fn task(&mut self, target: impl Into<Target>, task: ClusterTask) {
        self.out.tasks.push((target.into(), task));
    }

    fn wait(&mut self, target: impl Into<Target>, reason: ClusterWait) {
        let target: Target = target.into();
        self.out.needs_local_data |= reason == ClusterWait::PodsUnread;
        let is_own = matches!(&reason, ClusterWait::Busy(name) if target == Target::from(name));
        let entry = (target, if is_own { ClusterWait::OwnWork } else { reason });
        if !self.out.waiting.contains(&entry) {
            self.out.waiting.push(entry);
        }
    }

    fn tasks_of(&self, member: &Member<'_>) -> impl Iterator<Item = &ClusterTask> {
        let own = Target::from(member.name());
        self.out.tasks.iter().filter(move |(target, _)| *target == own).map(|(_, task)| task)
    }

    /// Returns whether the machine has the version, and plans its delivery if not.
    fn deliver(&mut self, member: &Member<'_>, version: Version, etcd: Option<EtcdVersion>, role: NodeRole) -> bool {
        let sent_etcd = member.machine.host().and_then(|host| host.delivered_etcd.get(&version));
        let has_etcd = role == NodeRole::Worker
            || sent_etcd.is_none_or(|sent| *sent == self.config.artifacts.etcd_to_send(version, etcd));
        let has_it = member.machine.has(version) && has_etcd && member.machine.is_claimed();
        let task = ClusterTask::Deliver { version, etcd, role };
        if !has_it && !self.tasks_of(member).any(|planned| *planned == task) {
            self.task(member.name(), task);
        }
        has_it
    }

    /// Whether no machine can still have etcd's data.
    fn has_lost_data(&self) -> bool {
        let may_have_data = |member: &Member<'_>| match member.machine.host() {
            Some(_) => member.was_control_plane() && member.machine.install().is_some_and(|it| !it.lost_etcd_data),
            None => self.in_control_pool(member),
        };
        self.api().is_none() && self.state.are_all_listed() && !self.members.all.iter().any(may_have_data)
    }

    fn check_immutable(&mut self) {
        let (Some(record), Some(wanted)) = (&self.state.record, &self.state.fixed) else { return };
        for (key, was) in record.fixed.changes(wanted) {
            self.wait(Target::whole(), ClusterWait::Immutable { key, was });
        }
    }
}
