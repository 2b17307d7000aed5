//! What probes and the API would show of the simulated cluster.

use orbiter_artifacts::NodeRole;
use orbiter_engine::model::MachineHealth;
use orbiter_engine::plan::Target;

use super::kinds::{HostState, Snapshot};
use super::{Fault, Setting, SimMachine, Simulator, YEAR};
use crate::kubeadm::changes::{SettingsChanges, SettingsGroups};
use crate::kubeadm::cluster_record::ImmutableSettings;
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::pki::Validity;
use crate::kubeadm::plan::{ClusterDecisions, decide};
use crate::kubeadm::state::*;
use crate::kubeadm::tests::pool;

impl Simulator {
    fn is_cut(&self, fault: Fault) -> bool {
        self.cut.0 == fault && self.cut.1 > 0
    }

    fn observe(&self, machine: &SimMachine, last_good: &ClusterConfig) -> ObservedMachine {
        let mut host = machine.host.clone();
        if let Some(install) = &mut host.install {
            let (runs, is_control_plane) = (machine.runs(self.now), install.is_control_plane());
            let serves = runs && self.is_voter(machine) && self.has_quorum() && self.election == 0;
            let differing = |config: &ClusterConfig| -> SettingsGroups {
                let groups = Setting::GROUPS.into_iter().filter(|(it, _)| is_control_plane || *it != Setting::Kubeadm);
                groups.filter(|(it, _)| machine.value(*it) != it.in_spec(config)).map(|(_, group)| group).collect()
            };
            install.differs = differing(&self.config);
            install.differs_from_last_good = &install.differs & &differing(last_good);
            install.saved_attempt = machine.saved.as_ref().map(|(attempt, ..)| attempt.clone());
            let unhealthy = if runs { "etcd" } else { "kubelet" };
            install.unhealthy = (!runs || (is_control_plane && !serves)).then_some((unhealthy, MachineHealth::Down));
            install.serves_api = serves;
            install.etcd = if serves { MachineHealth::Healthy } else { MachineHealth::Down };
            install.etcd_members = serves.then(|| self.etcd.clone());
            install.kubelet_certificate = Some(Validity { from: self.now, until: self.now + YEAR });
        }
        let answers = machine.is_reachable() && !self.is_cut(Fault::SshCut);
        ObservedMachine {
            name: machine.name.clone(),
            pool: pool(machine.pool),
            id: answers.then(|| machine.id.clone()),
            address: Some(machine.address),
            probe_result: if answers { HostProbe::Answered(Box::new(host)) } else { HostProbe::Lost },
            busy: self.running.iter().any(|step| step.target == Target::from(&machine.name)),
            rebooting: false,
            paused: machine.is_paused,
            destroy: machine.destroy,
            disposable: self.config.control_plane().elastic,
            replace_after: machine.replace_after,
            outdated: false,
            routed: None,
            instance: None,
        }
    }

    pub fn state(&self) -> ClusterState {
        let pods = self.api.nodes.iter().flat_map(|node| {
            let pod = |component: &str| SystemPod {
                name: component.to_owned(),
                component: component.to_owned(),
                node: Some(node.name.clone()),
                trouble: None,
                restarts: 0,
                attempt: None,
            };
            STATIC_PODS.into_iter().chain(["kube-proxy", "kube-dns"]).map(pod)
        });
        let answers = !self.is_cut(Fault::ApiCut) && self.has_quorum() && self.election == 0 && self.is_initialized();
        let changes = SettingsChanges::new(&self.config, &self.driver.stored(), self.now);
        let last_good = changes.rolled_back(&self.config, &changes.unproven());
        let in_force = changes.rolled_back(&self.config, &changes.failed());
        let settings_differ = self.published_value != Setting::Kubeadm.in_spec(&in_force);
        let published = self.api.published.map(|published| PublishedConfig { settings_differ, ..published });
        let local_data = Some(self.api.local_data.clone().unwrap_or_default());
        let api = ObservedApi { pods: pods.collect(), published, local_data, ..self.api.clone() };
        ClusterState {
            now: self.now,
            has_keys: self.has_keys,
            record: self.record.clone(),
            fixed: ImmutableSettings::of(&self.config, |_| None),
            pools: [NodeRole::ControlPlane, NodeRole::Worker].map(|role| (pool(role), true)).into(),
            machines: self.machines.iter().map(|machine| self.observe(machine, &last_good)).collect(),
            orphans: Vec::new(),
            api: if answers { Ok(api) } else { Err("down".to_owned()) },
            changes,
            missing_version: None,
        }
    }

    pub fn decide(&self) -> ClusterDecisions {
        decide(&self.config, &self.state(), self.goal)
    }

    pub fn snapshot(&self) -> Snapshot {
        let host = |machine: &SimMachine| HostState {
            setting: machine.value(Setting::Host).to_string(),
            saved_attempt: machine.saved_by_host.as_ref().map(|(attempt, _)| attempt.clone()),
            is_broken: machine.broken_by.contains_key(&Setting::Host),
            lag: machine.lag,
        };
        Snapshot { state: self.state(), hosts: self.machines.iter().map(|it| (it.name.clone(), host(it))).collect() }
    }
}
