//! What each task does to the simulated cluster, and the invariants that must hold when it is admitted.

use std::time::Duration;

use orbiter_artifacts::{EtcdVersion, NodeRole, Version};
use orbiter_engine::disruption::ChangeFailed;
use orbiter_engine::names::MachineId;
use orbiter_engine::plan::{Goal, Impact, StepError, StepResult, Target};
use rand::RngExt;

use super::kinds::Work;
use super::{Breaks, Setting, SimMachine, Simulator, YEAR};
use crate::kubeadm::changes::{SettingsChanges, SettingsGroups};
use crate::kubeadm::cluster_record::RotationPhase;
use crate::kubeadm::credentials::CredentialsTask;
use crate::kubeadm::pki::Validity;
use crate::kubeadm::plan::{ClusterTask, MemberUpdate, Removal};
use crate::kubeadm::state::*;

fn changes_etcd(task: &ClusterTask) -> bool {
    match task {
        ClusterTask::Init { .. } | ClusterTask::Remove(Removal { etcd: Some(_), .. }) => true,
        ClusterTask::Join { identity, .. } | ClusterTask::Update(MemberUpdate { identity, .. }) => {
            identity.role == NodeRole::ControlPlane
        }
        _ => false,
    }
}

fn takes_out(task: &ClusterTask) -> bool {
    task.impact() != Impact::Safe && !matches!(task, ClusterTask::Undo { .. })
}

/// An answer may be this old when a step is admitted, so the engine cannot know of anything newer.
const STALE_FOR: Duration = Duration::from_secs(30);

impl Simulator {
    pub fn check(&self, target: &Target, work: &Work) {
        let machine = self.machines.iter().find(|machine| Target::from(&machine.name) == *target);
        match (work, machine) {
            (Work::Cluster(task), _) => self.check_task(target, task),
            (Work::Reboot, Some(machine)) => self.check_turn(machine),
            (Work::Set(value), Some(machine)) => self.check_spread(machine, Setting::Host, value.parse().unwrap()),
            _ => {}
        }
    }

    /// A control plane that works is not taken down while another is away because of Orbiter.
    fn check_turn(&self, own: &SimMachine) {
        if !self.is_voter(own) || !own.runs(self.now) || self.voters() == 1 {
            return;
        }
        let others = || self.machines.iter().filter(|other| other.name != own.name && self.is_voter(other));
        let reboots = |other: &SimMachine| {
            other.boots_for > 0
                || self.running.iter().any(|it| it.target == Target::from(&other.name) && it.work == Work::Reboot)
        };
        assert!(!others().any(reboots), "{} goes down while another control plane reboots", own.name);
        // A machine that broke a moment ago may still read as healthy.
        let seems_up = |other: &&SimMachine| {
            other.runs(self.now) || other.broken_by.values().any(|since| self.now < *since + STALE_FOR)
        };
        let keeps_quorum = others().filter(seems_up).count() > self.voters() / 2;
        assert!(!self.has_quorum() || keeps_quorum, "{} costs the quorum", own.name);
    }

    /// A value that has broken a machine for long enough to be seen reaches no other.
    fn check_spread(&self, own: &SimMachine, setting: Setting, value: u32) {
        let is_seen_broken = |other: &&SimMachine| {
            let since = other.broken_by.get(&setting).filter(|_| other.value(setting) == value);
            other.name != own.name && since.is_some_and(|since| *since + STALE_FOR < self.now)
        };
        let broken = self.machines.iter().find(is_seen_broken).filter(|_| own.value(setting) != value);
        assert!(broken.is_none(), "{} gets {value}, which has broken {}", own.name, broken.unwrap().name);
    }

    /// The value of each of the cluster's settings that a task renders.
    fn rendered(&self, last_good: &SettingsGroups) -> [(Setting, u32); 3] {
        let config =
            SettingsChanges::new(&self.config, &self.driver.stored(), self.now).rolled_back(&self.config, last_good);
        Setting::GROUPS.map(|(setting, _)| (setting, setting.in_spec(&config)))
    }

    fn give(&mut self, name: &str, setting: Setting, value: u32) {
        let now = self.now;
        let machine = self.machine(name);
        if machine.value(setting) != value && (setting != Setting::Kubeadm || machine.pool == NodeRole::ControlPlane) {
            machine.values.insert(setting, (value, now));
            let name = machine.name.clone();
            self.recipients.entry(value).or_default().insert(name);
        }
    }

    /// The rules of etcd's upgrade guides, for a member that starts with `new`.
    fn check_etcd(&self, own: &SimMachine, new: EtcdVersion) {
        let version_of = |machine: &SimMachine| machine.host.install.as_ref()?.etcd_version;
        let members: Vec<_> = self.machines.iter().filter(|it| self.is_voter(it)).filter_map(version_of).collect();
        assert!(!self.is_voter(own) || version_of(own) <= Some(new), "{}'s etcd is lowered to {new}", own.name);
        assert!(members.is_empty() || members.iter().any(|it| it.minor() <= new.minor()), "etcd {new} is refused");
        for other in members.into_iter().filter(|other| other.minor() != new.minor()) {
            let (older, newer) = (other.min(new), other.max(new));
            let required = match older.minor() {
                5 => EtcdVersion::observed("3.5.32"),
                6 => EtcdVersion::observed("3.6.11"),
                _ => None,
            };
            assert!(newer.minor() == older.minor() + 1 && Some(older) >= required, "etcd {newer} meets {older}");
        }
    }

    /// Only the credentials of neighbouring phases work together.
    fn check_next_phase(&self, task: &CredentialsTask) {
        if matches!(task, CredentialsTask::NameHosts(_) | CredentialsTask::SwitchEndpoint(_)) {
            return;
        }
        let credentials = &self.record.as_ref().unwrap().credentials;
        let installs = self.machines.iter().filter_map(|machine| machine.host.install.as_ref());
        for install in installs.filter(|install| install.phase == InstallPhase::Joined) {
            assert_eq!(install.generation, credentials.generation, "{task:?} leaves {} behind", install.identity.node);
        }
        if *task == CredentialsTask::ContinueRotation(RotationPhase::Revoke) {
            let after = credentials.rotation.as_ref().map(|rotation| rotation.after);
            assert!(self.api.nodes.iter().all(|node| node.pods_restarted == after), "pods have the old keys");
        }
    }

    fn check_task(&self, target: &Target, task: &ClusterTask) {
        let machine = self.machines.iter().find(|machine| Target::from(&machine.name) == *target);
        let others_up = |address| self.live_voters().filter(|other| Some(other.address) != address).count();
        assert!(!changes_etcd(task) || !self.tasks().any(|(_, other)| changes_etcd(other)), "two changes at once");
        if let Some((machine, etcd)) = machine.zip(task.etcd()).filter(|_| changes_etcd(task)) {
            self.check_etcd(machine, etcd);
        }
        match task {
            ClusterTask::Init { .. } => assert!(!self.is_initialized(), "a second init"),
            ClusterTask::Join { identity, version, .. } if identity.role == NodeRole::ControlPlane => {
                let oldest = self.versions(NodeRole::ControlPlane).first().copied();
                assert!(oldest.is_none_or(|oldest| oldest.minor() <= version.minor()), "a join at an old minor");
                assert_eq!(self.live_voters().count(), self.etcd.len(), "a join while a member is down");
            }
            ClusterTask::Remove(Removal { etcd: Some(etcd), .. }) => {
                let member = self.etcd.iter().find(|member| member.id == etcd.id).unwrap();
                let left = self.voters() - usize::from(!member.learner);
                assert!(others_up(member.address) > left / 2, "the removal loses quorum");
            }
            ClusterTask::Update(update) => {
                self.check_turn(machine.unwrap());
                let own = self.rendered(&update.last_good).into_iter();
                let own =
                    own.filter(|(it, _)| *it != Setting::Kubeadm || update.identity.role == NodeRole::ControlPlane);
                own.for_each(|(setting, value)| self.check_spread(machine.unwrap(), setting, value));
            }
            ClusterTask::Drain { for_good: false, .. } => self.check_turn(machine.unwrap()),
            ClusterTask::Credentials { task, .. } => self.check_next_phase(task),
            ClusterTask::Reset { .. } | ClusterTask::Remove(Removal { reset: true, .. })
                if self.goal == Goal::Present =>
            {
                assert!(!self.is_initialized() || !self.is_voter(machine.unwrap()), "a voter is reset");
            }
            _ => {}
        }
        let node_of = |id: &MachineId| self.api.nodes.iter().find(|node| node.machine.as_ref() == Some(id));
        let serves = |id: &MachineId| node_of(id).is_some_and(|node| node.is_ready() && node.absence.is_none());
        if let Some(own) = machine.filter(|own| own.pool == NodeRole::Worker && own.runs(self.now) && serves(&own.id)) {
            let is_out = |other: &&SimMachine| {
                let is_disrupted =
                    |(target, task): (&Target, &ClusterTask)| *target == Target::from(&other.name) && takes_out(task);
                let is_drained = node_of(&other.id)
                    .is_some_and(|node| matches!(node.absence, Some(Absence::Draining | Absence::Drained)));
                other.host.install.as_ref().is_some_and(|own| own.phase != InstallPhase::Leaving)
                    && other.pool == NodeRole::Worker
                    && other.name != own.name
                    && (is_drained || self.tasks().any(is_disrupted))
            };
            let out = self.machines.iter().filter(is_out).count();
            let allowed = self.rollout.max_unavailable.of(self.members(NodeRole::Worker).len());
            assert!(self.goal == Goal::Absent || !takes_out(task) || out < allowed, "the budget is exceeded");
        }
    }

    fn install(
        &mut self,
        identity: &MemberIdentity,
        version: Version,
        etcd: Option<EtcdVersion>,
        last_good: &SettingsGroups,
    ) {
        let etcd_version =
            (identity.role == NodeRole::ControlPlane).then(|| self.config.artifacts.etcd_to_send(version, etcd));
        let validity = Validity { from: self.now, until: self.now + YEAR };
        let certificates = (identity.role == NodeRole::ControlPlane).then(|| ("apiserver".to_owned(), validity));
        let machine = self.machines.iter_mut().find(|machine| machine.id == identity.machine).unwrap();
        machine.warm_up = 2;
        machine.host.install = Some(Install {
            phase: InstallPhase::Joining,
            unfinished: true,
            etcd_version,
            certificates: certificates.into_iter().collect(),
            ..Install::of(identity.clone(), version)
        });
        let name = machine.name.to_string();
        for (setting, value) in self.rendered(last_good) {
            self.give(&name, setting, value);
        }
    }

    fn register(&mut self, identity: &MemberIdentity) {
        if self.has_quorum() && !self.api.nodes.iter().any(|node| node.name == identity.node.as_str()) {
            let (name, machine) = (identity.node.clone(), Some(identity.machine.clone()));
            let (address, not_ready) = (Some(identity.address), Some((self.now, String::new())));
            self.api.nodes.push(ObservedNode { name, machine, address, not_ready, ..ObservedNode::default() });
        }
    }

    fn add_to_etcd(&mut self, identity: &MemberIdentity, learner: bool) {
        let id = self.next().into();
        self.etcd.push(EtcdMember { id, address: Some(identity.address), learner });
    }

    fn finish(&mut self, name: &str) {
        let install = self.machine(name).install();
        (install.phase, install.unfinished) = (InstallPhase::Joined, false);
    }

    fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut ObservedNode)) {
        if self.has_quorum()
            && let Some(node) = self.api.nodes.iter_mut().find(|node| node.name == name)
        {
            edit(node);
        }
    }

    /// Does the work's first `parts`, of at most four.
    pub fn carry_out(&mut self, target: &Target, work: Work, attempt: Option<String>, parts: usize) -> StepResult {
        let name = target.to_string();
        let machine = self.machines.iter().find(|machine| machine.name.as_str() == name);
        let is_reached = machine.is_some_and(SimMachine::is_reachable);
        let may_be_refused = attempt.is_some();
        match work {
            Work::Cluster(task) => self.run_task(&name, *task, attempt, is_reached, parts),
            _ if parts == 0 || !is_reached => {}
            Work::Reboot => {
                let (boot_id, boots_for) = (self.next().to_string(), self.random.random_range(2..6));
                let machine = self.machine(&name);
                (machine.host.boot_id, machine.host.maintenance_due) = (boot_id, false);
                (machine.boots_for, machine.warm_up) = (boots_for, 2);
            }
            Work::Set(value) => {
                let machine = self.machine(&name);
                if let Some(attempt) =
                    attempt.filter(|id| machine.saved_by_host.as_ref().is_none_or(|(own, _)| own != id))
                {
                    machine.saved_by_host = Some((attempt, machine.value(Setting::Host)));
                }
                self.give(&name, Setting::Host, value.parse().unwrap());
            }
            Work::UndoSet => {
                let (_, value) = self.machine(&name).saved_by_host.take().unwrap();
                self.give(&name, Setting::Host, value);
            }
        }
        self.let_values_break_machines();
        let mut values = self.machines.iter().filter(|it| it.name.as_str() == name).flat_map(|it| it.values.values());
        if may_be_refused && values.any(|(value, _)| self.faults.get(value) == Some(&Breaks::TheStep)) {
            return Err(StepError::ChangeFailed(ChangeFailed {
                cause: "it does not start".to_owned(),
                log: Some("cat log".to_owned()),
                service: None,
            }));
        }
        Ok(())
    }

    fn run_task(&mut self, name: &str, task: ClusterTask, attempt: Option<String>, is_reached: bool, parts: usize) {
        let (name, now) = (name.to_owned(), self.now);
        match task {
            _ if parts == 0 => {}
            ClusterTask::AskKubeadm(version) => self.answer_for(version),
            ClusterTask::CompleteInit => self.record.as_mut().unwrap().complete = true,
            ClusterTask::ForgetCluster => (self.record, self.has_keys) = (None, false),
            ClusterTask::Label { node, wanted } => self.edit_node(&node, |node| {
                (node.labels, node.taints, node.notes) = (wanted.labels, wanted.taints, wanted.notes);
            }),
            ClusterTask::Drain { node, .. } => {
                let absence = if parts > 1 { Absence::Drained } else { Absence::Draining };
                self.edit_node(&node, |node| node.absence = Some(absence));
            }
            ClusterTask::Uncordon { node } => self.edit_node(&node, |node| node.absence = None),
            ClusterTask::Credentials { task, .. } => task.apply(self.record.as_mut().unwrap()),
            ClusterTask::RestartPods(restart) => self.edit_node(&restart.node, |node| {
                node.absence = (parts == 1 && restart.drain).then_some(Absence::Drained);
                node.pods_restarted = if parts > 2 { Some(restart.rotation) } else { node.pods_restarted };
            }),
            ClusterTask::Remove(removal) => self.remove(&name, &removal, is_reached, parts),
            _ if !is_reached => {}
            ClusterTask::Deliver { version, etcd, .. } => {
                let etcd = self.config.artifacts.etcd_to_send(version, etcd);
                let host = &mut self.machine(&name).host;
                host.claimed.get_or_insert(now);
                if parts > 1 {
                    host.delivered.insert(version);
                    host.delivered_etcd.insert(version, etcd);
                }
            }
            ClusterTask::Init { record, identity, version } => {
                (self.record, self.etcd, self.api) = (Some(*record), Vec::new(), ObservedApi::default());
                self.install(&identity, version, None, &SettingsGroups::new());
                if parts > 1 {
                    self.add_to_etcd(&identity, false);
                    self.machine(&name).warm_up = 0;
                    self.register(&identity);
                }
                if parts > 2 {
                    self.finish(&name);
                    self.record.as_mut().unwrap().complete = parts > 3;
                }
            }
            ClusterTask::Join { identity, version, last_good, .. } if self.has_quorum() => {
                self.install(&identity, version, self.api.published.and_then(|it| it.etcd), &last_good);
                self.give(&name, Setting::Kubeadm, self.published_value);
                if parts > 1 {
                    self.register(&identity);
                    self.machine(&name).warm_up = 0;
                }
                if parts > 1 && identity.role == NodeRole::ControlPlane {
                    self.add_to_etcd(&identity, parts == 2);
                }
                if parts > 3 {
                    let credentials = &self.record.as_ref().unwrap().credentials;
                    let generation = if credentials.is_changing() { 0 } else { credentials.generation };
                    self.machine(&name).install().generation = generation;
                    self.finish(&name);
                }
            }
            ClusterTask::Publish { version, etcd, last_good, .. } if self.has_quorum() => {
                self.api.published =
                    Some(PublishedConfig { version, etcd, settings_differ: false, kube_proxy_differs: false });
                self.published_value = self.rendered(&last_good)[2].1;
            }
            ClusterTask::Route(routes) => self.machine(&name).install().routes = Some(routes),
            ClusterTask::Repair { identity, .. } => {
                self.machine(&name).install().stopped = false;
                self.register(&identity);
            }
            ClusterTask::Update(update) => self.update(&name, &update, attempt, parts),
            ClusterTask::Undo { .. } => {
                let machine = self.machine(&name);
                let (_, values, old) = machine.saved.take().unwrap();
                let install = machine.host.install.as_mut().unwrap();
                (install.version, install.etcd_version) = (old.version, old.etcd_version);
                install.generation = old.generation;
                (install.unfinished, install.stopped, machine.warm_up) = (false, false, 2);
                for (setting, _) in Setting::GROUPS {
                    self.give(&name, setting, values.get(&setting).map_or(0, |(value, _)| *value));
                }
            }
            ClusterTask::Reset { .. } => self.reset(&name),
            ClusterTask::Join { .. } | ClusterTask::Publish { .. } | ClusterTask::FitCorefile { .. } => {}
        }
    }

    fn reset(&mut self, name: &str) {
        let machine = self.machine(name);
        (machine.host, machine.saved) = Default::default();
        machine.values.retain(|setting, _| *setting == Setting::Host);
    }

    fn update(&mut self, name: &str, update: &MemberUpdate, attempt: Option<String>, parts: usize) {
        if update.drain {
            self.edit_node(update.identity.node.as_str(), |node| node.absence = Some(Absence::Drained));
        }
        if parts > 1 && (self.has_quorum() || !update.drain) {
            let machine = self.machine(name);
            let old = machine.host.install.take().unwrap();
            let attempt = attempt.filter(|_| update.is_reversible);
            if machine.saved.as_ref().map(|(own, ..)| own) != attempt.as_ref() {
                machine.saved = attempt.map(|attempt| (attempt, machine.values.clone(), old.clone()));
            }
            self.install(&update.identity, update.to, update.etcd, &update.last_good);
            let generation = self.record.as_ref().unwrap().credentials.generation;
            let install = self.machine(name).install();
            (install.phase, install.routes) = (InstallPhase::Joined, old.routes);
            install.generation = if parts == 2 { old.generation } else { generation };
            (install.unfinished, install.stopped) = (parts == 2, parts == 2);
        }
        let (control_planes, workers) = (self.versions(NodeRole::ControlPlane), self.versions(NodeRole::Worker));
        if let Some((oldest, newest)) = control_planes.first().zip(control_planes.last()) {
            assert!(newest.minor() - oldest.minor() <= 1, "control planes are two minors apart");
            let is_skew_allowed = workers.iter().all(|worker| worker.minor() <= oldest.minor());
            assert!(is_skew_allowed, "a kubelet is newer than an API server");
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
            if let Some(install) = &mut self.machine(name).host.install {
                (install.phase, install.stopped) = (InstallPhase::Leaving, true);
            }
            return;
        }
        if removal.reset {
            self.reset(name);
        }
        if let Some(node) = &removal.release_node {
            self.edit_node(node, |node| node.absence = Some(Absence::Released));
        }
        self.api.nodes.retain(|node| parts == 3 || Some(&node.name) != removal.delete_node.as_ref());
    }
}
