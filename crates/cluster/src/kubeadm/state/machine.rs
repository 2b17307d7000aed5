//! What the provider and the probe say about one machine.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use orbiter_artifacts::{ContainerdVersion, EtcdVersion, NodeRole, Version};
use orbiter_engine::model::{CloudInstance, MachineHealth};
use orbiter_engine::names::{MachineId, Name, PoolRef};

use super::unfit::Unfit;
use crate::kubeadm::changes::SettingsGroups;
use crate::kubeadm::pki::Validity;

#[derive(Clone, Debug)]
pub struct ObservedMachine {
    pub name: Name,
    pub pool: PoolRef,
    /// The id that is marked on the machine, or the last known one if the machine does not answer.
    pub id: Option<MachineId>,
    pub address: Option<IpAddr>,
    pub probe_result: HostProbe,
    pub busy: bool,
    /// The machine was told to reboot, and still has time to come back.
    pub rebooting: bool,
    pub paused: bool,
    pub destroy: bool,
    pub disposable: bool,
    pub replace_after: Option<Timestamp>,
    /// The provider would make the machine differently now.
    pub outdated: bool,
    /// Whether the provider's load balancer sends the machine traffic. `None` if none does, and none has to.
    pub routed: Option<bool>,
    pub instance: Option<CloudInstance>,
}

#[derive(Clone, Debug)]
pub enum HostProbe {
    Answered(Box<ProbedHost>),
    /// No answer has come yet, or the last one was cut short.
    Awaited,
    /// The machine is unreachable, or refuses the login.
    Lost,
}

#[derive(Clone, Debug, Default)]
pub struct ProbedHost {
    pub boot_id: String,
    pub user_namespace: bool,
    pub has_resolver: bool,
    pub has_cgroup_v1: bool,
    pub containerd: Option<ContainerdVersion>,
    /// `/etc/machine-id`, which machines share if they were cloned carelessly.
    pub system_id: Option<String>,
    /// The machine's addresses, with their prefix lengths.
    pub networks: Vec<IpNet>,
    /// The MTU of the interface that has a member's node address.
    pub link_mtu: Option<u32>,
    /// In a dual-stack cluster, the machine's address of the other family.
    pub second_address: Option<IpAddr>,
    /// Why the machine cannot join. A member is unfit only if its CA or its encryption key is not the stored one.
    pub unfit: Option<Unfit>,
    /// When this cluster took the machine, by the bastion's clock.
    pub claimed: Option<Timestamp>,
    /// The versions whose programs and images are all there.
    pub delivered: BTreeSet<Version>,
    /// On a control plane, the etcd that came with each version.
    pub delivered_etcd: BTreeMap<Version, EtcdVersion>,
    /// The hosts stage wants to reboot or patch the machine.
    pub maintenance_due: bool,
    pub install: Option<Install>,
}

/// What an init or a join has put on a machine.
#[derive(Clone, Debug)]
pub struct Install {
    pub identity: MemberIdentity,
    pub phase: InstallPhase,
    pub version: Option<Version>,
    /// The etcd that a control plane starts.
    pub etcd_version: Option<EtcdVersion>,
    /// The generation of the cluster's credentials that the machine was last updated to.
    pub generation: u64,
    /// A change was begun and not ended.
    pub unfinished: bool,
    /// The groups of settings in which the machine differs from the spec.
    pub differs: SettingsGroups,
    /// The groups in `differs` that have a last good value from which the machine differs too.
    pub differs_from_last_good: SettingsGroups,
    /// The id of the attempt for which the machine has saved its earlier state.
    pub saved_attempt: Option<String>,
    /// Missing files, and rules of kube-proxy, that can be put back without a restart of the node.
    pub missing: Vec<String>,
    /// containerd or the kubelet is stopped.
    pub stopped: bool,
    pub lost_etcd_data: bool,
    /// Orbiter has not changed the machine for a while, so what does not work by now will not start by itself.
    pub settled: bool,
    /// The certificates that only Orbiter renews: those of a control plane, and the kubelet's serving certificate.
    pub certificates: BTreeMap<String, Validity>,
    pub kubelet_certificate: Option<Validity>,
    /// Of the kubelet and the static pods, the first with the worst result of its health check on the machine itself.
    pub unhealthy: Option<(&'static str, MachineHealth)>,
    /// The unhealthy program has crashed several times since Orbiter last restarted the node.
    pub is_crash_looping: bool,
    pub serves_api: bool,
    pub etcd: MachineHealth,
    /// The members that the machine's etcd lists, if it is healthy.
    pub etcd_members: Option<Vec<EtcdMember>>,
    /// The built-in pod network, if all of it is in place.
    pub routes: Option<Routes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstallPhase {
    Joining,
    Joined,
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EtcdMember {
    pub id: u64,
    pub address: Option<IpAddr>,
    pub learner: bool,
}

/// Who a machine is in the cluster. The identity is written on the machine when it joins, and never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberIdentity {
    /// The Node's name. It is the machine's name, unless the Node was adopted with a domain name.
    pub node: String,
    pub machine: MachineId,
    pub role: NodeRole,
    pub address: IpAddr,
    /// In a dual-stack cluster, the address of the other family.
    pub second_address: Option<IpAddr>,
}

/// One node's part of the built-in pod network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routes {
    /// The node's own address, from which its tunnels start.
    pub address: IpAddr,
    pub own: Vec<IpNet>,
    /// The pod ranges that are routed directly, each with its node's address of the same family.
    pub direct: BTreeMap<IpNet, IpAddr>,
    /// The pod ranges that are reached through VXLAN, each with its node's first address.
    pub tunnels: BTreeMap<IpNet, IpAddr>,
    /// The MTU of new pods and of the tunnels.
    pub mtu: u32,
}

impl ObservedMachine {
    pub fn host(&self) -> Option<&ProbedHost> {
        match &self.probe_result {
            HostProbe::Answered(host) => Some(host),
            _ => None,
        }
    }

    pub fn install(&self) -> Option<&Install> {
        self.host()?.install.as_ref()
    }

    pub fn is_unwanted(&self) -> bool {
        self.destroy || self.outdated
    }

    /// A machine with another CA or encryption key may hold the only copy of it, so it is never reset.
    pub fn check_authority(&self) -> Result<(), Unfit> {
        let unfit = self.host().and_then(|host| host.unfit.clone());
        unfit.filter(|why| matches!(why, Unfit::OtherAuthority | Unfit::OtherEncryptionKey)).map_or(Ok(()), Err)
    }

    pub fn is_claimed(&self) -> bool {
        self.host().is_some_and(|host| host.claimed.is_some())
    }

    pub fn has(&self, version: Version) -> bool {
        self.host().is_some_and(|host| host.delivered.contains(&version))
    }

    /// The identity that the machine would join with. `None` until the hosts stage has marked the machine.
    pub fn new_identity(&self, role: NodeRole) -> Option<MemberIdentity> {
        let (address, second_address) = (self.address?, self.host().and_then(|host| host.second_address));
        Some(MemberIdentity {
            node: self.node_name().to_owned(),
            machine: self.id.clone()?,
            role,
            address,
            second_address,
        })
    }

    /// The name that the machine's Node gets when it joins.
    pub fn node_name(&self) -> &str {
        self.instance.as_ref().and_then(|it| it.node_name.as_deref()).unwrap_or(self.name.as_str())
    }

    #[cfg(test)]
    pub fn host_mut(&mut self) -> &mut ProbedHost {
        let HostProbe::Answered(host) = &mut self.probe_result else { panic!("{} has not answered", self.name) };
        host
    }
}

impl Install {
    /// A member that has just joined, with no results of health checks yet.
    #[cfg(test)]
    pub fn of(identity: MemberIdentity, version: Version) -> Self {
        Self {
            identity,
            phase: InstallPhase::Joined,
            version: Some(version),
            etcd_version: None,
            generation: 0,
            unfinished: false,
            differs: SettingsGroups::new(),
            differs_from_last_good: SettingsGroups::new(),
            saved_attempt: None,
            missing: Vec::new(),
            stopped: false,
            lost_etcd_data: false,
            settled: true,
            certificates: BTreeMap::new(),
            kubelet_certificate: None,
            unhealthy: None,
            is_crash_looping: false,
            serves_api: false,
            etcd: MachineHealth::Down,
            etcd_members: None,
            routes: None,
        }
    }

    pub fn is_control_plane(&self) -> bool {
        self.identity.role == NodeRole::ControlPlane
    }
}
