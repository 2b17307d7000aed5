//! Adopts a simulated cluster. The members are cp1 to cp3, w6 and w7, and the other machines are blank spares.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use orbiter_artifacts::{ArtifactSource, EtcdVersion, NodeRole};
use orbiter_engine::names::Name;
use orbiter_engine::plan::Goal;
use serde_json::json;

use super::readings;
use crate::kubeadm::adopt::found::FoundCluster;
use crate::kubeadm::adopt::inherited::adjust_install;
use crate::kubeadm::adopt::plan::{AdoptionInput, AdoptionPlan, AdoptionTask};
use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::plan::{ClusterTask, decide};
use crate::kubeadm::state::{Install, ProbedHost, PublishedConfig, Unfit};
use crate::kubeadm::tests::name;
use crate::kubeadm::tests::simulator::Simulator;

struct Case {
    sim: Simulator,
    found: FoundCluster,
    /// What a probe shows of each node once it is claimed.
    hidden: BTreeMap<Name, Install>,
    inherited: BTreeSet<Name>,
}

impl Case {
    fn new() -> Self {
        Self::of(Simulator::running(3, 2, false))
    }

    /// Removes every trace of Orbiter from a running cluster.
    fn of(mut sim: Simulator) -> Self {
        let mut hidden = BTreeMap::new();
        for machine in sim.machines.iter_mut().filter(|machine| machine.host.install.is_some()) {
            let foreign =
                ProbedHost { unfit: Some(Unfit::Foreign("kubelet.conf".to_owned())), ..ProbedHost::default() };
            hidden.insert(machine.name.clone(), std::mem::replace(&mut machine.host, foreign).install.unwrap());
        }
        sim.api.nodes.sort_by_key(|node| node.name.clone());
        sim.api.nodes.iter_mut().for_each(|node| node.machine = None);
        (sim.record, sim.has_keys, sim.api.published, sim.config.adopt) = (None, false, None, true);
        let nodes: Vec<_> = hidden.iter().map(|(name, own)| (name.as_str(), own.identity.address)).collect();
        Self { found: FoundCluster::of(readings(&nodes)).unwrap(), sim, hidden, inherited: BTreeSet::new() }
    }

    fn decide(&self) -> AdoptionPlan {
        let (config, state) = (&self.sim.config, self.sim.state());
        let answering = state.machines.iter().filter(|machine| config.adopt && machine.host().is_some());
        let answering = answering.filter(|machine| self.hidden.contains_key(&machine.name));
        let unclaimed: BTreeMap<_, _> =
            answering.map(|it| (it.name.clone(), self.hidden[&it.name].identity.node.clone())).collect();
        let found = (!unclaimed.is_empty()).then_some(Ok(&self.found));
        AdoptionInput { config, state: &state, found, unclaimed, inherited: self.inherited.clone(), from_member: None }
            .decide()
    }

    /// Carries out only the first task of a round, as if Orbiter were killed after each.
    fn advance(&mut self) -> Option<String> {
        let (target, next) = self.decide().tasks.into_iter().next()?;
        let done = format!("{target}:{}", format!("{next:?}").split([' ', '(']).next().unwrap());
        match next {
            AdoptionTask::Store(record) | AdoptionTask::RestoreRecord(record) => {
                (self.sim.record, self.sim.has_keys) = (Some(record), true)
            }
            AdoptionTask::Claim { identity, version } => {
                let (machine, now) = (name(&target.to_string()), self.sim.now);
                let install = self.hidden.remove(&machine).unwrap();
                assert_eq!((&install.identity, install.version), (&identity, Some(version)));
                self.sim.machine(machine.as_str()).host =
                    ProbedHost { claimed: Some(now), install: Some(install), ..ProbedHost::default() };
                self.inherited.insert(machine);
            }
            AdoptionTask::MarkNode { node, machine } => {
                self.sim.api.nodes.iter_mut().find(|own| own.name == node).unwrap().machine = Some(machine);
            }
            AdoptionTask::Upload { version, .. } => {
                self.sim.api.published =
                    Some(PublishedConfig { version, etcd: None, settings_differ: false, kube_proxy_differs: false })
            }
        }
        Some(done)
    }

    fn run(&mut self) -> String {
        std::iter::from_fn(|| self.advance()).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn assert_waits(&self, reason: &str) {
        let AdoptionPlan { tasks, waiting } = self.decide();
        let said: String = waiting.iter().map(|(target, reason)| format!("{target}: {reason}\n")).collect();
        assert!(tasks.is_empty() && said.contains(reason), "no {reason:?} in {said}{tasks:?}");
    }
}

#[test]
fn an_adoption_restarts_nothing_and_the_cluster_is_then_upgraded_like_any_other() {
    let mut case = Case::new();
    let each = |what: &str| ["cp1", "cp2", "cp3", "w6", "w7"].map(|name| format!("{name}:{what}")).join(" ");
    assert_eq!(case.run(), format!(":Store {} {} cp1:Upload", each("Claim"), each("MarkNode")));
    assert!(case.decide().is_empty());
    let steps = case.sim.converge();
    assert!(steps.iter().all(|step| step.contains(": Deliver") || step.contains(": Label")), "{steps:#?}");
    assert!(case.sim.machine("cp4").host.claimed.is_none());

    let next = "1.33.4".parse().unwrap();
    case.sim.config.version = next;
    case.sim.converge();
    let versions = [NodeRole::ControlPlane, NodeRole::Worker].map(|role| case.sim.versions(role));
    assert_eq!(versions, [[next].into(), [next].into()]);
    assert!(case.decide().is_empty());
}

#[test]
fn nothing_is_stored_while_the_tree_and_the_cluster_disagree() {
    type Spoil = (fn(&mut Case), &'static str);
    let cases: [Spoil; 12] = [
        (
            |it| it.sim.config.version = "1.33.4".parse().unwrap(),
            "`version` is not what the cluster runs with; set it to 1.32.3",
        ),
        (|it| it.sim.config.dns_domain = "other".to_owned(), "`dnsDomain` is not"),
        (|it| drop(it.sim.config.kubelet.insert("maxPods".to_owned(), json!(9))), "`kubelet` is not"),
        (|it| it.found.documents.kubeadm["apiServer"] = json!({"certSANs": ["a"]}), "set it to {\"apiServer\""),
        (
            |it| {
                (it.found.etcd_tag, it.sim.config.artifacts) =
                    ("3.5.21-0".to_owned(), ArtifactSource::CondaForge.into())
            },
            "runs etcd 3.5.21-0",
        ),
        (|it| it.found.etcd_tag = "latest".to_owned(), "its etcd has the tag \"latest\""),
        (
            |it| it.sim.config.artifacts.pinned_etcd = EtcdVersion::observed("3.5.32"),
            "`artifacts.etcd` is not what the cluster runs with; set it to 3.5.16",
        ),
        (|it| it.sim.machines.retain(|machine| machine.name != name("cp2")), "the Node cp2 at 198.18.0.2 is none"),
        (|it| it.sim.machine("w6").has_ssh = false, "w6: it is a node, and cannot be taken over"),
        (|it| it.sim.machine("w6").address = [198, 18, 0, 99].into(), "w6: it is the Node w6 at 198.18.0.6"),
        (|it| it.sim.machine("cp3").pool = NodeRole::Worker, "cp3: its pool is for another role"),
        (|it| it.sim.machine("w7").host.unfit = Some(Unfit::System("alpine".to_owned())), "w7: cannot be taken over"),
    ];
    let start = Simulator::running(3, 2, false);
    for (spoil, reason) in cases {
        let mut case = Case::of(start.fork(0));
        spoil(&mut case);
        case.assert_waits(reason);
    }
}

#[test]
fn with_nothing_to_adopt_no_cluster_is_initialized() {
    let mut case = Case::new();
    case.hidden.clear();
    case.assert_waits("runs a cluster to adopt");
}

#[test]
fn without_adopt_the_nodes_of_another_cluster_are_never_touched() {
    let mut case = Case::new();
    case.sim.config.adopt = false;
    assert!(case.decide().is_empty());
    let tasks = case.sim.decide().tasks;
    assert!(!tasks.iter().any(|(target, _)| case.hidden.contains_key(target.to_string().as_str())), "{tasks:?}");
}

#[test]
fn an_adoption_that_is_half_done_keeps_spares_from_joining() {
    let mut case = Case::new();
    case.advance();
    case.sim.machine("w7").has_ssh = false;
    case.run();
    case.assert_waits("w7: it is a node, and cannot be taken over");
    (case.sim.machine("w7").has_ssh, case.sim.config.adopt) = (true, false);
    case.assert_waits("w7: it is a node that has not been taken over yet");
    case.sim.config.adopt = true;
    assert_eq!(case.run(), "w7:Claim w7:MarkNode cp1:Upload");
}

#[test]
fn a_lost_record_is_stored_again_as_it_was() {
    let mut sim = Simulator::running(3, 2, false);
    let record = ClusterRecord { init_machine: "unknown".parse().unwrap(), ..sim.record.take().unwrap() };
    let state = sim.state();
    let from_member = Some(Case::new().found.immutable.clone());
    let (unclaimed, inherited) = Default::default();
    let input = AdoptionInput { config: &sim.config, state: &state, found: None, unclaimed, inherited, from_member };
    assert!(matches!(&input.decide().tasks[..], [(_, AdoptionTask::RestoreRecord(again))] if *again == record));
}

#[test]
fn an_inherited_member_restarts_only_for_new_settings_or_certificates_that_are_about_to_expire() {
    let restarts = |days_left: u64, has_same_settings| {
        let mut case = Case::new();
        case.run();
        let (sim, day) = (&mut case.sim, Duration::from_hours(24));
        sim.converge();
        let (now, mut state) = (sim.now, sim.state());
        let install = state.machines[0].host_mut().install.as_mut().unwrap();
        let certificate = install.certificates.get_mut("apiserver").unwrap();
        certificate.until = now + Duration::from_hours(24 * days_left);
        certificate.from = certificate.until - day * 365;
        install.missing = vec!["/opt/orbiter/kubernetes/current/kubelet".to_owned()];
        install.differs = [SettingsGroup::Containerd, SettingsGroup::Kubelet].into();
        let node = state.api.as_mut().unwrap().nodes.first_mut().unwrap();
        node.version = "1.32.1".parse().ok();
        adjust_install(install, Some(node), has_same_settings);
        let decisions = decide(&sim.config, &state, Goal::Present);
        assert!(decisions.waiting.is_empty(), "{decisions:?}");
        decisions.tasks.iter().any(|(_, task)| matches!(task, ClusterTask::Update(_) | ClusterTask::Repair { .. }))
    };
    assert_eq!([restarts(40, true), restarts(20, true), restarts(300, false)], [false, true, true]);
}
