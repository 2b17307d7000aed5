//! Keeps each member's routes, labels, taints and cordon as they should be, and reports what is not ready.

use std::collections::BTreeMap;

use orbiter_engine::plan::Target;

use super::members::Member;
use super::membership_plan::MembershipPlan;
use super::{ClusterPlanner, ClusterTask, ClusterWait, NodeMetadata};
use crate::kubeadm::config::{CONTROL_PLANE_ROLE, POOL_LABEL};
use crate::kubeadm::spec::{Network, Taint};
use crate::kubeadm::state::{Absence, Install, NodeAnnotations, ObservedApi, ObservedNode, STATIC_PODS};

impl<'a> ClusterPlanner<'a> {
    pub(super) fn reconcile_nodes(&mut self, membership: &MembershipPlan<'a>) {
        let machines = self.machines_by_address();
        for member in self.members.active().filter(|member| !membership.leaves(member)) {
            self.check_identity(member);
            if let (Some(_), Some(node)) = (self.api(), member.node) {
                self.route(&machines, member, node);
                self.label(member, node);
                self.cordon(member, node);
                for pressure in node.pressures.iter().filter(|condition| condition.ends_with("Pressure")) {
                    self.wait(member.name(), ClusterWait::NodePressure(pressure.clone()));
                }
            }
            if let Err(reason) = self.readiness(member) {
                let has_stopped = match &reason {
                    ClusterWait::Unhealthy(_) | ClusterWait::NotReady(_) | ClusterWait::NoNode => true,
                    ClusterWait::Pod { trouble, .. } => trouble == "CrashLoopBackOff",
                    _ => false,
                };
                if has_stopped && self.was_left_alone(member) {
                    self.out.outages.push((member.name().into(), reason.clone()));
                }
                self.wait(member.name(), reason);
            }
        }
        let are_all_lost =
            self.members.control_planes().all(Member::is_lost) && !self.members.all.iter().any(Member::is_awaited);
        match &self.state.api {
            Ok(api) => self.reconcile_addons(api),
            Err(_) if are_all_lost => self.wait(Target::whole(), ClusterWait::ControlPlaneLost),
            Err(why) => {
                if self.members.control_planes().all(|member| self.was_left_alone(member)) {
                    self.out.outages.push((Target::whole(), ClusterWait::NoApi(why.clone())));
                }
                self.wait(Target::whole(), ClusterWait::NoApi(why.clone()));
            }
        }
    }

    /// Whether no recent work of Orbiter's explains what is wrong with the member.
    fn was_left_alone(&self, member: &Member<'_>) -> bool {
        let machine = member.machine;
        !machine.busy && !machine.rebooting && machine.install().is_none_or(|install| install.settled)
    }

    pub(super) fn network(&self) -> Network {
        self.state.record.as_ref().map_or(self.config.network, |record| record.fixed.network)
    }

    fn check_identity(&mut self, member: &Member<'_>) {
        let Some(Install { identity, .. }) = member.machine.install() else { return };
        if identity.node != member.machine.node_name() {
            let text = format!("its Node keeps the name {} until the machine is replaced", identity.node);
            self.out.notices.push((member.name().into(), text));
        }
        if member.machine.address.is_some_and(|address| address != identity.address) {
            self.wait(member.name(), ClusterWait::Moved { was: identity.address });
        }
        if let Some(why) = member.machine.host().and_then(|host| host.unfit.clone()) {
            self.wait(member.name(), ClusterWait::Unfit(why));
        }
    }

    /// Puts the task ahead of the machine's others, which may be held for long. It is dropped while an undo is due.
    pub(super) fn task_first(&mut self, member: &Member<'_>, task: ClusterTask) {
        if !self.is_to_be_undone(member) {
            self.out.tasks.insert(0, (member.name().into(), task));
        }
    }

    fn label(&mut self, member: &Member<'_>, node: &ObservedNode) {
        let machine = member.machine;
        // A spec without workers takes the taint off the control planes, which must wait until the workers have left.
        let is_dropped =
            |other: &Member<'_>| !other.is_control_plane() && self.config.pool(&other.machine.pool).is_none();
        if member.is_control_plane() && node.notes.claimed.is_some() && self.members.active().any(is_dropped) {
            return;
        }
        let pool =
            if member.is_control_plane() { Some(self.config.control_plane()) } else { self.config.pool(&machine.pool) };
        let (Some(pool), Some(host)) = (pool, machine.host()) else { return };
        let mut labels = machine.instance.as_ref().map(|instance| instance.labels.clone()).unwrap_or_default();
        labels.extend(pool.labels.clone());
        labels.insert(POOL_LABEL.to_owned(), machine.pool.pool.to_string());
        if member.is_control_plane() {
            labels.insert(CONTROL_PLANE_ROLE.to_owned(), String::new());
        }
        let entry = |taint: &Taint| ((taint.key.0.clone(), taint.effect.to_string()), taint.value.0.clone());
        let taints: BTreeMap<_, _> = pool.taints.iter().map(entry).collect();
        let notes = NodeAnnotations {
            claimed: host.claimed,
            disposable: machine.disposable,
            labels: labels.keys().cloned().collect(),
            taints: taints.keys().cloned().collect(),
        };
        // The API refuses to change a providerID once it is set.
        let provider_id = machine.instance.as_ref().filter(|_| !node.has_provider_id).map(|it| it.provider_id.clone());
        let is_marked = node.notes == notes
            && provider_id.is_none()
            && labels.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && taints.iter().all(|(key, value)| node.taints.get(key) == Some(value));
        if !is_marked {
            let wanted = NodeMetadata { labels, taints, notes, provider_id };
            self.task_first(member, ClusterTask::Label { node: node.name.clone(), wanted });
        }
    }

    /// Drains a node that the hosts stage waits to take down, and uncordons a node that is back.
    fn cordon(&mut self, member: &'a Member<'a>, node: &ObservedNode) {
        let (Some(host), Some(install)) = (member.machine.host(), member.machine.install()) else { return };
        let restarts = |task: &ClusterTask| {
            matches!(task, ClusterTask::Update(_) | ClusterTask::Undo { .. } | ClusterTask::RestartPods(_))
        };
        if install.unfinished || self.tasks_of(member).any(restarts) {
            return;
        }
        if host.maintenance_due {
            self.forecast_restart(member, !self.may_go_down(member));
            if self.may_go_down(member) {
                return;
            }
            let node = node.name.clone();
            match self.check_drain(member, false) {
                Ok(losses) => return self.task(member.name(), ClusterTask::Drain { node, for_good: false, losses }),
                Err(reason) => self.wait(member.name(), reason),
            }
        }
        if node.absence.is_some() && node.is_ready() && member.has_reported() && install.unhealthy.is_none() {
            self.task(member.name(), ClusterTask::Uncordon { node: node.name.clone() });
        }
    }

    /// Whether a reboot would stop no pod that a drain could have moved.
    pub(super) fn may_go_down(&self, member: &Member<'_>) -> bool {
        let is_alone = self.members.active().count() == 1;
        member.node.is_some_and(|node| node.absence == Some(Absence::Drained) || !member.can_be_drained() || is_alone)
    }

    fn readiness(&self, member: &Member<'_>) -> Result<(), ClusterWait> {
        let Some(install) = member.machine.install() else {
            return if member.is_lost() { Ok(()) } else { Err(ClusterWait::Unseen) };
        };
        if let Some((program, _)) = install.unhealthy {
            return Err(ClusterWait::Unhealthy(program));
        }
        let Some(api) = self.api() else { return Ok(()) };
        let node = member.node.ok_or(ClusterWait::NoNode)?;
        let lacks_plugin = |why: &str| self.network() == Network::None && why.contains("NetworkPluginNotReady");
        match &node.not_ready {
            Some((_, why)) if lacks_plugin(why) => return Err(ClusterWait::NoNetwork),
            Some((_, why)) => return Err(ClusterWait::NotReady(why.clone())),
            None if !member.has_reported() => return Err(ClusterWait::Restarting),
            None => {}
        }
        let pods: Vec<_> = api.pods.iter().filter(|pod| pod.node.as_ref() == Some(&node.name)).collect();
        let static_pods = STATIC_PODS.into_iter().filter(|_| member.is_control_plane());
        let mut expected = static_pods.chain((!self.config.disables("proxy")).then_some("kube-proxy"));
        if let Some(component) = expected.find(|component| !pods.iter().any(|pod| pod.component == *component)) {
            return Err(ClusterWait::Pod { pod: component.to_owned(), trouble: "not listed yet".to_owned() });
        }
        let mut needed = pods.iter().filter(|pod| !api.is_replaced_dns(pod));
        let troubled =
            needed.find_map(|pod| Some(ClusterWait::Pod { pod: pod.name.clone(), trouble: pod.trouble.clone()? }));
        troubled.map_or(Ok(()), Err)
    }

    fn reconcile_addons(&mut self, api: &ObservedApi) {
        if api.corefile_needs_edit {
            let has_resolver = self.state.hosts().any(|host| host.has_resolver);
            self.task(Target::part("coredns"), ClusterTask::FitCorefile { has_resolver });
        }
        // A rollout cannot end while a node is dead, and that node has a wait of its own.
        if api.nodes.iter().all(ObservedNode::is_ready) {
            for addon in &api.rolling {
                self.wait(Target::part(addon), ClusterWait::Addon(addon.clone()));
            }
            let expects_dns = api.published.is_some() && api.rolling.is_empty() && !self.config.disables("dns");
            if expects_dns && !api.pods.iter().any(|pod| pod.component == "kube-dns") {
                self.wait(Target::part("coredns"), ClusterWait::NoDns);
            }
            for pod in api.pods.iter().filter(|pod| pod.node.is_none()) {
                let trouble = pod.trouble.clone().unwrap_or_default();
                self.wait(Target::whole(), ClusterWait::Pod { pod: pod.name.clone(), trouble });
            }
        }
    }
}
