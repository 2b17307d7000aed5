//! What the cluster's API says about Nodes, pods and volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use orbiter_artifacts::{EtcdVersion, Version};
use orbiter_engine::names::MachineId;

use crate::kubeadm::config::CONTROL_PLANE_ROLE;

pub const STATIC_PODS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

#[derive(Clone, Debug, Default)]
pub struct ObservedApi {
    pub nodes: Vec<ObservedNode>,
    pub published: Option<PublishedConfig>,
    /// The Corefile has lines that this CoreDNS would refuse, or lacks ones that it would now take.
    pub corefile_needs_edit: bool,
    /// CoreDNS's Deployment may use any node, and makes the scheduler spread its pods.
    pub is_dns_spread_by_scheduler: bool,
    /// The name of the key with which all Secrets were last written again.
    pub secrets_encrypted_with: Option<String>,
    /// kubeadm's own pods.
    pub pods: Vec<SystemPod>,
    /// Add-ons whose pods are not all of their latest revision.
    pub rolling: Vec<String>,
    /// By Node: a disruption budget that allows no eviction although all of its pods are healthy.
    pub stuck_budgets: BTreeMap<String, String>,
    /// Objects that are written through an API which the spec's version no longer has.
    pub removed_apis: Vec<RemovedApi>,
    /// Read only while a drain or a removal is to come.
    pub local_data: Option<LocalData>,
}

/// What ties pods and data to nodes.
#[derive(Clone, Debug, Default)]
pub struct LocalData {
    pub pods: Vec<TiedPod>,
    pub claims: Vec<LocalClaim>,
    /// The volumes of Orbiter's StorageClass whose claims are gone, each with its own name and UID.
    pub released: Vec<LocalClaim>,
}

#[derive(Clone, Debug)]
pub struct TiedPod {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub uid: String,
    pub node: String,
    pub tie: Tie,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tie {
    NoController,
    /// A static pod that is not one of kubeadm's.
    Static,
    NodeSelector,
    LocalVolume,
    HostPath,
    EmptyDir,
}

/// A claim whose volume lies on a node's own disk.
#[derive(Clone, Debug)]
pub struct LocalClaim {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub uid: String,
    pub node: String,
}

/// The version and the settings in the cluster, from which joining machines are set up.
#[derive(Clone, Copy, Debug)]
pub struct PublishedConfig {
    pub version: Version,
    pub etcd: Option<EtcdVersion>,
    /// The settings differ from the spec with its failed groups at their last good values.
    pub settings_differ: bool,
    /// kube-proxy's settings differ from the spec as it is.
    pub kube_proxy_differs: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemovedApi {
    pub object: String,
    pub api_version: &'static str,
    pub removed_in: u16,
}

#[derive(Clone, Debug)]
pub struct SystemPod {
    pub name: String,
    /// `kube-proxy`, `kube-dns`, `etcd`, `kube-apiserver` and so on.
    pub component: String,
    pub node: Option<String>,
    /// Why the pod is not ready. `None` if it is.
    pub trouble: Option<String>,
    pub restarts: i32,
    /// The id of the attempt for which the pod was made.
    pub attempt: Option<String>,
}

impl ObservedApi {
    /// Whether this is a CoreDNS pod that is ending, which takes it 5 s, while others serve on two nodes.
    ///
    /// If those share a node, one may have to move once this pod is gone.
    pub fn is_replaced_dns(&self, pod: &SystemPod) -> bool {
        let serving = self.pods.iter().filter(|it| it.component == "kube-dns" && it.trouble.is_none());
        pod.component == "kube-dns"
            && pod.trouble.as_deref() == Some(SystemPod::TERMINATING)
            && serving.map(|it| &it.node).collect::<BTreeSet<_>>().len() >= 2
    }
}

impl SystemPod {
    pub const TERMINATING: &str = "terminating";
}

#[derive(Clone, Debug, Default)]
pub struct ObservedNode {
    pub name: String,
    /// `None` for a Node that Orbiter did not join.
    pub machine: Option<MachineId>,
    pub address: Option<IpAddr>,
    pub second_address: Option<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub version: Option<Version>,
    pub boot_id: String,
    pub has_provider_id: bool,
    /// Since when the Node is not Ready, and the message of that condition.
    pub not_ready: Option<(Timestamp, String)>,
    /// The conditions other than `Ready` that hold, such as `DiskPressure`.
    pub pressures: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// Values by key and effect.
    pub taints: BTreeMap<(String, String), String>,
    pub notes: NodeAnnotations,
    /// How far Orbiter has taken the Node out of service.
    pub absence: Option<Absence>,
    /// The last rotation for which the node's pods were replaced.
    pub pods_restarted: Option<Timestamp>,
}

/// What Orbiter keeps on a Node, for when its machine cannot be asked.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct NodeAnnotations {
    pub claimed: Option<Timestamp>,
    pub disposable: bool,
    /// The labels and taints that Orbiter set, and so may remove.
    pub labels: BTreeSet<String>,
    pub taints: BTreeSet<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Absence {
    Draining,
    Drained,
    /// The member has left etcd too, so the provider may delete the machine.
    Released,
}

impl ObservedNode {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.address.into_iter().chain(self.second_address)
    }

    /// Each pod CIDR of the Node, with the Node's own address of the same family.
    pub fn routes(&self) -> impl Iterator<Item = (IpNet, IpAddr)> {
        self.pod_ranges.iter().filter_map(|range| {
            Some((*range, self.addresses().find(|address| address.is_ipv4() == range.addr().is_ipv4())?))
        })
    }

    pub fn is_ready(&self) -> bool {
        self.not_ready.is_none()
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key(CONTROL_PLANE_ROLE)
    }
}
