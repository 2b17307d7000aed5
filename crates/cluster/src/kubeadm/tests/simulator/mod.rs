//! A fake of machines, etcd and the API, which the real engine and the real planner drive round by round.
//!
//! This file has the true state and the edits that tests make to it. `observe` shows the planner what could be
//! observed, `rounds` lets time pass, and `effects` checks and applies each step. `driver` runs the engine on `kinds`.

mod driver;
mod effects;
pub mod kinds;
mod observe;
mod rounds;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use jiff::Timestamp;
use orbiter_artifacts::{EtcdVersion, ImageTags, NodeRole, Version};
use orbiter_engine::model::RolloutPolicy;
use orbiter_engine::names::{MachineId, Name};
use orbiter_engine::plan::{Goal, Target};
use orbiter_engine::report::Report;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::driver::Driver;
use self::kinds::{Started, Work};
use super::{config, name, pool};
use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::plan::ClusterTask;
use crate::kubeadm::state::*;

const TICK: Duration = Duration::from_secs(10);
pub const YEAR: Duration = Duration::from_hours(365 * 24);

/// What a commit can change. Each value is a number that no other change has, and 0 at first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setting {
    Host,
    Containerd,
    Kubelet,
    Kubeadm,
}

impl Setting {
    pub const GROUPS: [(Self, SettingsGroup); 3] = [
        (Self::Containerd, SettingsGroup::Containerd),
        (Self::Kubelet, SettingsGroup::Kubelet),
        (Self::Kubeadm, SettingsGroup::Kubeadm),
    ];

    pub fn in_spec(self, config: &ClusterConfig) -> u32 {
        let settings = match self {
            Self::Containerd => &config.containerd,
            Self::Kubelet => &config.kubelet,
            _ => &config.kubeadm,
        };
        settings.get("value").map_or(0, |value| value.as_u64().unwrap() as u32)
    }
}

/// What a bad value does to a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breaks {
    /// The value breaks the machine at once, and the step that brings it fails.
    TheStep,
    After(Duration),
}

/// Each value that a machine has, and since when.
pub type Values = BTreeMap<Setting, (u32, Timestamp)>;

#[derive(Clone, Debug)]
pub struct SimMachine {
    pub name: Name,
    pub pool: NodeRole,
    pub id: MachineId,
    pub address: IpAddr,
    pub is_on: bool,
    pub has_ssh: bool,
    pub destroy: bool,
    pub replace_after: Option<Timestamp>,
    /// Rounds until what was started is healthy.
    pub warm_up: u32,
    pub silent_for: u32,
    /// Rounds until the machine answers after a reboot.
    pub boots_for: u32,
    pub is_paused: bool,
    /// How long the machine's probe takes.
    pub lag: Duration,
    /// The health in this is filled in when the machine is observed.
    pub host: ProbedHost,
    pub values: Values,
    /// The id of an attempt, and the values and the installation from before it, as the cluster saves them.
    pub saved: Option<(String, Values, Install)>,
    /// The id of an attempt and the value from before it, as the hosts stage saves them.
    pub saved_by_host: Option<(String, u32)>,
    /// The settings whose values have broken the machine, and since when.
    pub broken_by: BTreeMap<Setting, Timestamp>,
}

pub struct Simulator {
    pub config: ClusterConfig,
    pub goal: Goal,
    pub rollout: RolloutPolicy,
    pub host_value: u32,
    pub unrelated_commits: u32,
    pub faults: BTreeMap<u32, Breaks>,
    /// Every machine that has ever had each value.
    pub recipients: BTreeMap<u32, BTreeSet<Name>>,
    pub random: StdRng,
    pub now: Timestamp,
    pub has_keys: bool,
    pub record: Option<ClusterRecord>,
    pub machines: Vec<SimMachine>,
    pub etcd: Vec<EtcdMember>,
    pub api: ObservedApi,
    /// The value of `Setting::Kubeadm` that joining machines get.
    pub published_value: u32,
    pub running: Vec<Started>,
    pub driver: Driver,
    /// The report of the last round.
    pub report: Report,
    leader: Option<IpAddr>,
    /// Rounds until etcd has a leader again. Until then, every member reads as down.
    election: u32,
    /// Each step that was admitted, as `target: Task`.
    pub log: Vec<String>,
    pub serial: u32,
    pub steps_ended: usize,
    /// The crash that is still to come.
    pub crash: Option<Crash>,
    /// What is cut, and for how many more rounds.
    cut: (Fault, u32),
}

#[derive(Clone, Copy)]
pub struct Crash {
    /// The number of the step, as `steps_ended` counts.
    pub step: usize,
    pub parts: usize,
    pub fault: Fault,
}

/// Each fault also cuts all other running steps short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill,
    SshCut,
    ApiCut,
}

impl SimMachine {
    pub fn value(&self, setting: Setting) -> u32 {
        self.values.get(&setting).map_or(0, |(value, _)| *value)
    }

    pub fn install(&mut self) -> &mut Install {
        self.host.install.as_mut().unwrap()
    }

    fn is_reachable(&self) -> bool {
        self.is_on && self.has_ssh && self.boots_for == 0
    }

    /// Whether the kubelet and the static pods run.
    pub fn runs(&self, now: Timestamp) -> bool {
        let works = |install: &Install| !install.stopped && install.certificates.values().all(|own| own.until > now);
        let is_broken = self.broken_by.keys().any(|setting| *setting != Setting::Host);
        let is_up = self.is_on && self.boots_for == 0 && self.warm_up == 0;
        is_up && !is_broken && self.host.install.as_ref().is_some_and(works)
    }
}

impl Simulator {
    /// Pools that are not elastic get two spare machines each.
    pub fn new(seed: u64, control_planes: usize, workers: usize, elastic: bool) -> Self {
        let mut this = Self {
            config: config(control_planes, workers, elastic),
            goal: Goal::Present,
            rollout: RolloutPolicy { settle_time: Some(TICK), ..RolloutPolicy::default() },
            host_value: 0,
            unrelated_commits: 0,
            faults: BTreeMap::new(),
            recipients: BTreeMap::new(),
            random: StdRng::seed_from_u64(seed),
            now: "2027-01-01T00:00:00Z".parse().unwrap(),
            has_keys: true,
            record: None,
            machines: Vec::new(),
            etcd: Vec::new(),
            api: ObservedApi::default(),
            published_value: 0,
            running: Vec::new(),
            driver: Driver::new(),
            report: Report::default(),
            leader: None,
            election: 0,
            log: Vec::new(),
            serial: 0,
            steps_ended: 0,
            crash: None,
            cut: (Fault::Kill, 0),
        };
        for (role, count) in [(NodeRole::ControlPlane, control_planes), (NodeRole::Worker, workers)] {
            (0..if elastic { 0 } else { count + 2 }).for_each(|_| this.add(role));
        }
        this
    }

    /// A cluster that has converged.
    pub fn running(control_planes: usize, workers: usize, elastic: bool) -> Self {
        let mut this = Self::new(0, control_planes, workers, elastic);
        this.converge();
        this
    }

    /// A copy with other random numbers, whose engine starts afresh. It does not learn how the running steps end.
    pub fn fork(&self, seed: u64) -> Self {
        let copy = |step: &Started| Started {
            target: step.target.clone(),
            work: step.work.clone(),
            attempt: step.attempt.clone(),
            end: tokio::sync::oneshot::channel().0,
        };
        Self {
            config: self.config.clone(),
            goal: self.goal,
            rollout: self.rollout.clone(),
            host_value: self.host_value,
            unrelated_commits: self.unrelated_commits,
            faults: self.faults.clone(),
            recipients: self.recipients.clone(),
            random: StdRng::seed_from_u64(seed),
            now: self.now,
            has_keys: self.has_keys,
            record: self.record.clone(),
            machines: self.machines.clone(),
            etcd: self.etcd.clone(),
            api: self.api.clone(),
            published_value: self.published_value,
            running: self.running.iter().map(copy).collect(),
            driver: self.driver.fork(),
            report: self.report.clone(),
            leader: self.leader,
            election: self.election,
            log: self.log.clone(),
            serial: self.serial,
            steps_ended: self.steps_ended,
            crash: self.crash,
            cut: self.cut,
        }
    }

    /// All that the end of a step can change, as text to compare.
    pub fn describe(&self) -> String {
        let cluster = (&self.record, self.has_keys, &self.etcd, &self.api, self.published_value);
        format!("{:?}", (cluster, &self.machines, &self.recipients, self.config.artifacts.asked_tags.len()))
    }

    /// What the kubeadm of a release that Orbiter does not know says.
    pub fn answer_for(&mut self, version: Version) {
        if self.config.artifacts.needs_asking(version) {
            let etcd = EtcdVersion::observed("3.8.1").unwrap();
            let tags = ImageTags { etcd, coredns: "v1.15.0".to_owned(), pause: "3.11".to_owned() };
            self.config.artifacts.asked_tags.insert(version, tags);
        }
    }

    pub fn next(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub fn add(&mut self, role: NodeRole) {
        let serial = self.next();
        self.machines.push(SimMachine {
            name: name(&format!("{}{serial}", pool(role).pool)),
            pool: role,
            id: format!("id{serial}").parse().unwrap(),
            address: Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + serial).into(),
            is_on: true,
            has_ssh: true,
            destroy: false,
            replace_after: None,
            warm_up: 0,
            silent_for: 0,
            boots_for: 0,
            is_paused: false,
            lag: Duration::ZERO,
            host: ProbedHost::default(),
            values: Values::new(),
            saved: None,
            saved_by_host: None,
            broken_by: BTreeMap::new(),
        });
    }

    pub fn machine(&mut self, name: &str) -> &mut SimMachine {
        self.machines.iter_mut().find(|machine| machine.name.as_str() == name).unwrap()
    }

    pub fn wipe(&mut self, name: &str) {
        let id = format!("id{}", self.next()).parse().unwrap();
        let machine = self.machine(name);
        (machine.id, machine.host) = (id, ProbedHost::default());
        (machine.values, machine.saved, machine.saved_by_host) = Default::default();
        self.running.retain(|step| step.target.to_string() != name);
    }

    pub fn value(&self, setting: Setting) -> u32 {
        if setting == Setting::Host { self.host_value } else { setting.in_spec(&self.config) }
    }

    pub fn set(&mut self, setting: Setting, value: u32) {
        self.log.push(format!("-- {setting:?} is set to {value}, which breaks {:?}", self.faults.get(&value)));
        let settings = match setting {
            Setting::Host => return self.host_value = value,
            Setting::Containerd => &mut self.config.containerd,
            Setting::Kubelet => &mut self.config.kubelet,
            Setting::Kubeadm => &mut self.config.kubeadm,
        };
        *settings = (value != 0).then(|| ("value".to_owned(), value.into())).into_iter().collect();
    }

    /// Commits a new value, and returns it.
    pub fn change(&mut self, setting: Setting, breaks: Option<Breaks>) -> u32 {
        // The number of the value's digits decides whether a host restarts for it.
        let value = self.next() + [1_000, 10_000][self.random.random_range(0..2)];
        self.faults.extend(breaks.map(|breaks| (value, breaks)));
        self.set(setting, value);
        value
    }

    pub fn machines_with(&self, setting: Setting, value: u32) -> Vec<&Name> {
        self.machines.iter().filter(|machine| machine.value(setting) == value).map(|machine| &machine.name).collect()
    }

    /// The cluster's steps that are running.
    pub fn tasks(&self) -> impl Iterator<Item = (&Target, &ClusterTask)> {
        self.running
            .iter()
            .filter_map(|step| if let Work::Cluster(task) = &step.work { Some((&step.target, &**task)) } else { None })
    }

    /// Orbiter dies, and each step that it was running gets only so far.
    pub fn kill(&mut self) {
        self.log.push("-- Orbiter is killed".to_owned());
        for step in std::mem::take(&mut self.running) {
            let parts = self.random.random_range(0..5);
            drop(self.carry_out(&step.target, step.work, step.attempt, parts));
        }
        self.driver.kill();
    }

    fn is_initialized(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.complete)
    }

    pub fn is_voter(&self, machine: &SimMachine) -> bool {
        let has_data = machine.host.install.as_ref().is_some_and(Install::is_control_plane);
        has_data && self.etcd.iter().any(|member| member.address == Some(machine.address) && !member.learner)
    }

    pub fn voters(&self) -> usize {
        self.etcd.iter().filter(|member| !member.learner).count()
    }

    pub fn live_voters(&self) -> impl Iterator<Item = &SimMachine> {
        self.machines.iter().filter(|machine| self.is_voter(machine) && machine.runs(self.now))
    }

    pub fn has_quorum(&self) -> bool {
        self.live_voters().count() > self.voters() / 2
    }

    pub fn members(&self, role: NodeRole) -> Vec<&str> {
        let plays = |machine: &&SimMachine| machine.host.install.as_ref().is_some_and(|own| own.identity.role == role);
        self.machines.iter().filter(plays).map(|machine| machine.name.as_str()).collect()
    }

    pub fn versions(&self, role: NodeRole) -> BTreeSet<Version> {
        let members = self.machines.iter().filter(|machine| role == NodeRole::Worker || self.is_voter(machine));
        let installs = members.filter_map(|machine| machine.host.install.as_ref());
        let joined = installs.filter(|it| it.identity.role == role && it.phase == InstallPhase::Joined);
        joined.filter_map(|install| install.version).collect()
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let lines = self.log.iter().filter(|line| !line.contains(": Route") && !line.contains(": Label"));
            let lines: Vec<_> = lines.map(|line| line.chars().take(150).collect::<String>()).collect();
            eprintln!("{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
