//! What each task does to the simulated truth, and the rules that it must keep at the moment when it is admitted.

use orbiter_artifacts::{Role, Version};
use orbiter_engine::model::Health;
use orbiter_engine::names::MachineId;
use orbiter_engine::plan::{Goal, Impact, Target};

use super::simulator::{Computer, Simulator, YEAR};
use crate::kubeadm::pki::Validity;
use crate::kubeadm::plan::{Refresh, Removal, Task};
use crate::kubeadm::world::*;

fn changes_etcd(task: &Task) -> bool {
    match task {
        Task::Init { .. } | Task::Remove(Removal { etcd: Some(_), .. }) => true,
        Task::Join { member, .. } | Task::Refresh(Refresh { member, .. }) => member.role == Role::ControlPlane,
        _ => false,
    }
}

impl Simulator {
    pub fn check(&self, target: &Target, task: &Task) {
        let computer = self.computers.iter().find(|computer| Target::from(&computer.name) == *target);
        let others_up = |address| self.live_voters().filter(|other| Some(other.address) != address).count();
        assert!(
            !changes_etcd(task) || !self.running.iter().any(|(_, other)| changes_etcd(other)),
            "two changes at once"
        );
        match task {
            Task::Init { .. } => assert!(!self.birth.as_ref().is_some_and(|birth| birth.complete), "a second init"),
            Task::Join { member, version, .. } if member.role == Role::ControlPlane => {
                let oldest = self.versions(Role::ControlPlane).first().copied();
                assert!(oldest.is_none_or(|oldest| oldest.minor() <= version.minor()), "a join at an old minor");
                assert_eq!(self.live_voters().count(), self.etcd.len(), "a join while a member is down");
            }
            Task::Remove(Removal { etcd: Some(etcd), .. }) => {
                let member = self.etcd.iter().find(|member| member.id == etcd.id).unwrap();
                let left = self.voters() - usize::from(!member.learner);
                assert!(others_up(member.address) > left / 2, "the removal loses quorum");
            }
            Task::Refresh(Refresh { member, .. }) if self.has_quorum() && self.voters() > 1 => {
                assert!(others_up(Some(member.address)) > self.voters() / 2, "the restart loses quorum");
            }
            Task::Reset { .. } | Task::Remove(Removal { reset: true, .. }) if self.goal == Goal::Present => {
                let is_born = self.birth.as_ref().is_some_and(|birth| birth.complete);
                assert!(!is_born || !self.is_voter(computer.unwrap()), "a voter is reset");
            }
            _ => {}
        }
        let node_of = |id: &MachineId| self.api.nodes.iter().find(|node| node.machine.as_ref() == Some(id));
        let serves = |id: &MachineId| node_of(id).is_some_and(|node| node.is_ready() && node.absence.is_none());
        if let Some(own) = computer.filter(|own| own.pool == Role::Worker && own.runs(self.now) && serves(&own.id)) {
            let is_out = |other: &&Computer| {
                let is_disrupted = |(target, task): &(Target, Task)| {
                    *target == Target::from(&other.name) && task.impact() != Impact::Safe
                };
                let is_drained = node_of(&other.id)
                    .is_some_and(|node| matches!(node.absence, Some(Absence::Draining | Absence::Drained)));
                other.host.install.as_ref().is_some_and(|own| own.phase != Phase::Leaving)
                    && other.pool == Role::Worker
                    && other.name != own.name
                    && (is_drained || self.running.iter().any(is_disrupted))
            };
            let out = self.computers.iter().filter(is_out).count();
            assert!(self.goal == Goal::Absent || task.impact() == Impact::Safe || out == 0, "the budget is exceeded");
        }
    }

    fn install(&mut self, member: &Member, version: Version) {
        let validity = Validity { from: self.now, until: self.now + YEAR };
        let is_control_plane = member.role == Role::ControlPlane;
        let control_settings_differ =
            is_control_plane && self.api.published.is_some_and(|published| published.settings_differ);
        let computer = self.computers.iter_mut().find(|computer| computer.id == member.machine).unwrap();
        computer.warm_up = 2;
        computer.host.install = Some(Install {
            member: member.clone(),
            phase: Phase::Joining,
            version: Some(version),
            unfinished: true,
            node_settings_differ: false,
            control_settings_differ,
            missing: Vec::new(),
            stopped: false,
            lost_etcd_data: false,
            settled: true,
            certificates: is_control_plane.then(|| ("apiserver".to_owned(), validity)).into_iter().collect(),
            kubelet_certificate: None,
            ailing: None,
            serves_api: false,
            etcd: Health::Unknown,
            etcd_members: None,
            routes: None,
        });
    }

    fn register(&mut self, member: &Member) {
        if self.has_quorum() && !self.api.nodes.iter().any(|node| node.name == member.node.as_str()) {
            let (name, machine, address) =
                (member.node.to_string(), Some(member.machine.clone()), Some(member.address));
            self.api.nodes.push(Node {
                name,
                machine,
                address,
                not_ready: Some((self.now, String::new())),
                ..Node::default()
            });
        }
    }

    fn add_to_etcd(&mut self, member: &Member, learner: bool) {
        let id = self.next().into();
        self.etcd.push(EtcdMember { id, address: Some(member.address), learner });
    }

    fn finish(&mut self, name: &str) {
        let install = self.computer(name).host.install.as_mut().unwrap();
        (install.phase, install.unfinished) = (Phase::Joined, false);
    }

    fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        let has_quorum = self.has_quorum();
        self.api.nodes.iter_mut().find(|node| has_quorum && node.name == name).map(edit);
    }

    /// Does the task's first `parts`, of at most four.
    pub fn carry_out(&mut self, target: &Target, task: Task, parts: usize) {
        let (name, now) = (target.to_string(), self.now);
        let computer = self.computers.iter().find(|computer| computer.name.as_str() == name);
        let is_reached = computer.is_some_and(|computer| computer.is_on && computer.has_ssh);
        match task {
            _ if parts == 0 => {}
            Task::CompleteBirth => self.birth.as_mut().unwrap().complete = true,
            Task::ForgetBirth => (self.birth, self.has_keys) = (None, false),
            Task::Label { node, wanted } => self.edit_node(&node, |node| {
                (node.labels, node.taints, node.notes) = (wanted.labels, wanted.taints, wanted.notes);
            }),
            Task::Drain { node, .. } => {
                self.edit_node(&node, |node| {
                    node.absence = Some(if parts > 1 { Absence::Drained } else { Absence::Draining })
                });
            }
            Task::Uncordon { node } => self.edit_node(&node, |node| node.absence = None),
            Task::Remove(removal) => self.remove(&name, &removal, is_reached, parts),
            _ if !is_reached => {}
            Task::Deliver { version, .. } => {
                let host = &mut self.computer(&name).host;
                host.claimed.get_or_insert(now);
                host.delivered.extend((parts > 1).then_some(version));
            }
            Task::Init { birth, member, version } => {
                (self.birth, self.etcd, self.api) = (Some(birth), Vec::new(), Api::default());
                self.install(&member, version);
                if parts > 1 {
                    self.add_to_etcd(&member, false);
                    self.computer(&name).warm_up = 0;
                    self.register(&member);
                }
                if parts > 2 {
                    self.finish(&name);
                    self.birth.as_mut().unwrap().complete = parts > 3;
                }
            }
            Task::Join { member, version, .. } if self.has_quorum() => {
                self.install(&member, version);
                if parts > 1 {
                    self.register(&member);
                    self.computer(&name).warm_up = 0;
                }
                if parts > 1 && member.role == Role::ControlPlane {
                    self.add_to_etcd(&member, parts == 2);
                }
                if parts > 3 {
                    self.finish(&name);
                }
            }
            Task::Publish { version, .. } if self.has_quorum() => {
                self.api.published = Some(Published { version, settings_differ: false });
            }
            Task::Route(routes) => self.computer(&name).host.install.as_mut().unwrap().routes = Some(routes),
            Task::Repair { member, .. } => {
                self.computer(&name).host.install.as_mut().unwrap().stopped = false;
                self.register(&member);
            }
            Task::Refresh(refresh) => self.refresh(&name, &refresh, parts),
            Task::Reset { .. } => self.computer(&name).host = Host::default(),
            Task::Join { .. } | Task::Publish { .. } | Task::FitCorefile { .. } => {}
        }
    }

    fn refresh(&mut self, name: &str, refresh: &Refresh, parts: usize) {
        if refresh.drain {
            self.edit_node(refresh.member.node.as_str(), |node| node.absence = Some(Absence::Drained));
        }
        if parts > 1 && (self.has_quorum() || !refresh.drain) {
            let routes = self.computer(name).host.install.take().and_then(|install| install.routes);
            self.install(&refresh.member, refresh.to);
            let install = self.computer(name).host.install.as_mut().unwrap();
            (install.phase, install.routes, install.control_settings_differ) = (Phase::Joined, routes, false);
            (install.unfinished, install.stopped) = (parts == 2, parts == 2);
        }
        let (control_planes, workers) = (self.versions(Role::ControlPlane), self.versions(Role::Worker));
        if let Some((oldest, newest)) = control_planes.first().zip(control_planes.last()) {
            assert!(newest.minor() - oldest.minor() <= 1, "control planes are two minors apart");
            assert!(
                workers.iter().all(|worker| worker.minor() <= oldest.minor()),
                "a kubelet is newer than an API server"
            );
        }
    }

    fn remove(&mut self, name: &str, removal: &Removal, is_reached: bool, parts: usize) {
        if !self.has_quorum() {
            return;
        }
        self.etcd.retain(|member| removal.etcd.as_ref().is_none_or(|etcd| etcd.id != member.id));
        if parts == 1 || (removal.reset && !is_reached) {
            return;
        }
        if removal.reset && parts == 2 {
            let install = self.computer(name).host.install.as_mut();
            return install.into_iter().for_each(|install| (install.phase, install.stopped) = (Phase::Leaving, true));
        }
        if removal.reset {
            self.computer(name).host = Host::default();
        }
        if let Some(node) = &removal.release_node {
            self.edit_node(node, |node| node.absence = Some(Absence::Released));
        }
        self.api.nodes.retain(|node| parts == 3 || Some(&node.name) != removal.delete_node.as_ref());
    }
}
