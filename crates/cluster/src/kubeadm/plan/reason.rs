//! Why something that the spec asks for is not done yet.

use std::net::IpAddr;

use orbiter_artifacts::{Artifacts, ContainerdVersion, EtcdVersion, NodeRole, Version};
use orbiter_engine::evidence::EvidenceSource;
use orbiter_engine::names::{Name, PoolRef, TreePath};
use orbiter_engine::plan::{WaitKind, WaitReason, WaitSubject};
use orbiter_engine::shell::quote;

use crate::kubeadm::config::NodePool;
use crate::kubeadm::probe::KUBELET_LOG;
use crate::kubeadm::state::Unfit;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum ClusterWait {
    #[error("waits for the machines of {0} to be listed")]
    #[strum(serialize = "pool-unlisted")]
    Unlisted(PoolRef),
    #[error("waits for {missing} more of {pool}'s machines, to run Kubernetes {version}")]
    #[strum(serialize = "awaits-machines")]
    Machines { pool: PoolRef, missing: usize, version: Version },
    #[error("{pool} is {missing} short of usable spare machines; add or repair one, or lower `nodes`")]
    NoSpare { pool: PoolRef, missing: usize },
    #[error("cannot be a node: {0}")]
    #[strum(serialize = "machine-unfit")]
    Unfit(Unfit),
    #[error("waits for the machine to answer")]
    #[strum(serialize = "machine-unseen")]
    Unseen,
    #[error("waits for the work on {0} to end")]
    #[strum(serialize = "machine-busy")]
    Busy(Name),
    #[error("waits for the work on it to end")]
    OwnWork,
    #[error("runs kubeadm init once the machine is ready and the CAs are stored")]
    #[strum(serialize = "awaits-init")]
    Init,
    #[error("waits for the load balancer to be set up")]
    #[strum(serialize = "awaits-endpoint")]
    Endpoint,
    #[error("waits for the load balancer to stop sending it traffic")]
    #[strum(serialize = "awaits-withdrawal")]
    Withdrawal,
    #[error("joins once the control plane is up")]
    #[strum(serialize = "awaits-control-plane")]
    ControlPlane,
    #[error("joins once the old member {0} is removed")]
    #[strum(serialize = "member-name-taken")]
    Taken(String),
    #[error("the API does not answer: {0}")]
    #[strum(serialize = "api-down")]
    NoApi(String),
    #[error("no control plane answers; bring one back, or run `orbiter restore`")]
    ControlPlaneLost,
    #[error("the cluster once existed, and no control plane has its data; run `orbiter restore` or `orbiter destroy`")]
    #[strum(serialize = "cluster-data-lost")]
    Lost,
    #[error("it is a member of a cluster that is not on record; restore the state branch from its history")]
    NoRecord,
    #[error("`{key}` cannot change in a running cluster; set it back to {was}")]
    Immutable { key: &'static str, was: String },
    #[error(
        "the cluster has {0} control planes, and `controlPlane.nodes` is not set; set it to the number that you want"
    )]
    NodesOmitted(usize),
    #[error("{0} has left `workers` and still has nodes, which stay; to remove them, list it with `nodes: 0`")]
    PoolDropped(PoolRef),
    #[error("`{0}` is gone, which would widen access to the cluster; put it back, or give it the value that you mean")]
    GuardDropped(&'static str),
    #[error(
        "CoreDNS has no pod, so no name in the cluster resolves; scale its Deployment up, or set `kubeadm.dns.disabled`"
    )]
    NoDns,
    #[error("the API is at the only control plane's own address, so no other can join; set `controlPlane.endpoint`")]
    NoEndpoint,
    #[error("joins once the API has moved to its endpoint")]
    EndpointMove,
    #[error("the API moves to its machine's own address once there is only one control plane")]
    SeveralControlPlanes,
    #[error("goes on once {0} is healthy and has finished the present phase")]
    NextPhase(Name),
    #[error("goes on once the cluster's settings, add-ons and Secrets are up to date")]
    NextPhaseAfterSettings,
    #[error("would cut off the Node {0}, whose machine is not in the tree; list that machine, or shut it down")]
    UnlistedNode(String),
    #[error("it joined with the address {was}, which cannot change; set `nodeAddress` back, or replace the machine")]
    #[strum(serialize = "address-changed")]
    Moved { was: IpAddr },
    #[error("the cluster runs {running}, and Kubernetes cannot go back a minor to {wanted}; set `version` back")]
    Downgrade { running: Version, wanted: Version },
    #[error("the cluster runs etcd {running}, which is never lowered to {pinned}; raise or remove `artifacts.etcd`")]
    EtcdDowngrade { running: EtcdVersion, pinned: EtcdVersion },
    #[error("it runs etcd {running}, and the source has only {only}; use another `artifacts.source`")]
    OlderEtcdSource { running: EtcdVersion, only: EtcdVersion },
    #[error("etcd goes to its next minor once {0} answers, and shows which patch it runs")]
    EtcdUnseen(Name),
    #[error("waits for kubeadm {0} to name its images")]
    #[strum(serialize = "awaits-images")]
    Images(Version),
    #[error(
        "it uses cgroup v1, which Kubernetes {0} refuses; boot with cgroup v2, or set `kubelet.failCgroupV1` to false"
    )]
    CgroupV1(Version),
    #[error(
        "the containerd {offered} of this source cannot run Kubernetes {version}; set `artifacts.source` to upstream"
    )]
    OldContainerd { offered: ContainerdVersion, version: Version },
    #[error("{object} is written as {api_version}, which 1.{minor} removes; apply it with a current API version first")]
    RemovedApi { object: String, api_version: &'static str, minor: u16 },
    #[error("no healthy etcd member says who the members are, or they disagree")]
    #[strum(serialize = "etcd-members-unknown")]
    Membership,
    #[error("etcd does not list it, but it has just changed; it is removed if that still holds in a minute")]
    JustChanged,
    #[error("leaves once its replacement is healthy")]
    #[strum(serialize = "awaits-replacement")]
    Replacement,
    #[error("{dead} of {nodes} nodes look dead, which points at a shared fault; none is replaced until that is found")]
    TooManyDead { dead: usize, nodes: usize },
    #[error("the cluster's stored settings follow once {0} is current and healthy")]
    NotCurrent(Name),
    #[error("{0} have failed, and no earlier value is on record; correct or revert them")]
    NoLastGood(&'static str),
    #[error("{0}")]
    NoSuchVersion(String),
    #[error("waits for the list of the pods that its drain would move")]
    PodsUnread,
    #[error("waits for the control plane to be at {0}")]
    #[strum(serialize = "awaits-version")]
    Published(Version),
    #[error("goes on to {wanted} once every node is at {stop}")]
    #[strum(serialize = "upgrade-stop")]
    Stop { stop: Version, wanted: Version },
    #[error("the drain will block: budget {0} allows 0 disruptions; loosen it or add replicas")]
    #[strum(serialize = "drain-blocked")]
    Budget(String),
    #[error("{0} is not healthy yet")]
    #[strum(serialize = "component-unhealthy")]
    Unhealthy(&'static str),
    #[error("its Node has not registered yet")]
    NoNode,
    #[error("its Node is not Ready: {0}")]
    #[strum(serialize = "node-not-ready")]
    NotReady(String),
    #[error("its Node is not Ready until a network plugin runs, as `network` is none; add one to the workloads")]
    #[strum(serialize = "no-network-plugin")]
    NoNetwork,
    #[error("its Node has {0}, so the kubelet evicts pods and takes no new ones; free that resource")]
    NodePressure(String),
    #[error("its Node has not reported since the restart")]
    Restarting,
    #[error("the pod {pod} is not ready: {trouble}")]
    #[strum(serialize = "system-pod-unready")]
    Pod { pod: String, trouble: String },
    #[error("waits for {0} to roll out")]
    #[strum(serialize = "addon-rolling-out")]
    Addon(String),
    #[error("waits for its provider to delete it")]
    #[strum(serialize = "awaits-deletion")]
    Deletion,
    #[error("it cannot be reset while it does not answer; bring it back, or take it out of the tree")]
    CannotReset,
}

impl ClusterWait {
    pub fn downgrade(running: Version, wanted: Version) -> Option<Self> {
        (wanted.minor() < running.minor()).then_some(Self::Downgrade { running, wanted })
    }

    pub fn lower_etcd(running: EtcdVersion, artifacts: &Artifacts) -> Option<Self> {
        artifacts.pinned_etcd.filter(|pinned| *pinned < running).map(|pinned| Self::EtcdDowngrade { running, pinned })
    }

    /// The default of `nodes` is for a new cluster. It must not shrink a control plane that has `members` nodes.
    pub fn nodes_omitted(control_plane: &NodePool, members: usize) -> Option<Self> {
        (control_plane.role == NodeRole::ControlPlane && control_plane.is_size_default && members > control_plane.nodes)
            .then_some(Self::NodesOmitted(members))
    }
}

impl WaitReason for ClusterWait {
    fn wait_kind(&self) -> WaitKind {
        use ClusterWait::*;
        match self {
            Unseen | NoApi(_) | Membership | Unhealthy(_) | NoNode | NotReady(_) | NoNetwork | Restarting => {
                WaitKind::Soon
            }
            Pod { .. } | Addon(_) | JustChanged | PodsUnread => WaitKind::Soon,
            Unlisted(_) | Machines { .. } | Busy(_) | Init | Endpoint | Withdrawal => WaitKind::AfterOthers,
            ControlPlane | Taken(_) | Replacement | NotCurrent(_) | Published(_) | Stop { .. } => WaitKind::AfterOthers,
            EndpointMove | SeveralControlPlanes | NextPhase(_) | NextPhaseAfterSettings => WaitKind::AfterOthers,
            UnlistedNode(_) => WaitKind::Blocked,
            OwnWork | Deletion | Images(_) | EtcdUnseen(_) => WaitKind::AfterOthers,
            EtcdDowngrade { .. } | OlderEtcdSource { .. } | CgroupV1(_) | OldContainerd { .. } => WaitKind::Blocked,
            NoSpare { .. } | Unfit(_) | Lost | NoRecord | Immutable { .. } | NoEndpoint => WaitKind::Blocked,
            NodesOmitted(_) | PoolDropped(_) | GuardDropped(_) | NoDns => WaitKind::Blocked,
            Downgrade { .. } | RemovedApi { .. } | NoLastGood(_) | NoSuchVersion(_) => WaitKind::Blocked,
            NodePressure(_) => WaitKind::Blocked,
            Moved { .. } | TooManyDead { .. } | Budget(_) | CannotReset | ControlPlaneLost => WaitKind::Blocked,
        }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        match self {
            Self::Busy(machine) | Self::NotCurrent(machine) | Self::EtcdUnseen(machine) | Self::NextPhase(machine) => {
                vec![WaitSubject::Machine(machine.clone())]
            }
            Self::Unlisted(pool) | Self::Machines { pool, .. } | Self::NoSpare { pool, .. } => {
                vec![WaitSubject::Entry(TreePath::provider(&pool.provider))]
            }
            _ => Vec::new(),
        }
    }

    fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Lost | Self::ControlPlaneLost | Self::TooManyDead { .. } | Self::NoDns | Self::NodePressure(_)
        )
    }

    fn evidence(&self) -> Option<EvidenceSource> {
        let script = match self {
            Self::Unhealthy(program) => log_of(program),
            Self::NoNode | Self::NotReady(_) | Self::NodePressure(_) => log_of("kubelet"),
            Self::Pod { pod, .. } => format!("pod={}\n{}", quote(pod), include_str!("../scripts/system-pod-log.sh")),
            _ => return None,
        };
        Some(EvidenceSource::Script(script))
    }
}

/// A script that prints the log of the newest container of a pod in kube-system, or else the kubelet's.
pub(super) fn log_of(program: &str) -> String {
    if program == "kubelet" {
        return KUBELET_LOG.to_owned();
    }
    format!("container={}\n{} || {KUBELET_LOG}", quote(program), include_str!("../scripts/container-log.sh").trim_end())
}
