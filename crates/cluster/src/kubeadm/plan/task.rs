//! The tasks that the planner produces. Each has enough detail that carrying it out needs no further decision.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use orbiter_artifacts::{EtcdVersion, NodeRole, Version};
use orbiter_engine::disruption::{Change, Disruption};
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Action, Impact, Loss, Target};

use crate::kubeadm::changes::SettingsGroups;
use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::credentials::CredentialsTask;
use crate::kubeadm::state::{MemberIdentity, NodeAnnotations, Routes};

/// Where a task has `last_good`, those groups are rendered from their last good values and not from the spec.
/// Where it has `etcd`, a control plane gets that version, or without one that of a new cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClusterTask {
    /// Asks the kubeadm of a release that Orbiter does not know for its images.
    AskKubeadm(Version),
    /// Claims the machine if need be, and sends it programs and images. What runs is not touched.
    Deliver { version: Version, etcd: Option<EtcdVersion>, role: NodeRole },
    /// Runs `kubeadm init` on the first control plane.
    Init { record: Box<ClusterRecord>, identity: MemberIdentity, version: Version },
    /// Records an init that ended while Orbiter was not watching.
    CompleteInit,
    /// Runs `kubeadm join`.
    Join {
        identity: MemberIdentity,
        version: Version,
        etcd: Option<EtcdVersion>,
        recheck: Option<Recheck>,
        last_good: SettingsGroups,
        /// The member whose proxy and CAs the node gets, because those of the tree have failed.
        egress_from: Option<Name>,
    },
    /// Stores the settings in the cluster, and installs the add-ons. `change` is that of kube-proxy's settings.
    Publish {
        identity: MemberIdentity,
        version: Version,
        etcd: Option<EtcdVersion>,
        is_first: bool,
        change: Option<Change>,
        last_good: SettingsGroups,
    },
    /// Comments out the lines of the Corefile that CoreDNS would refuse.
    FitCorefile { has_resolver: bool },
    /// Sets up the built-in pod network.
    Route(Routes),
    /// Sets the Node's labels and taints.
    Label { node: String, wanted: NodeMetadata },
    /// Puts back what is lost and starts what has stopped.
    Repair {
        identity: MemberIdentity,
        version: Version,
        etcd: Option<EtcdVersion>,
        what: String,
        kubelet_credentials: bool,
        last_good: SettingsGroups,
    },
    /// Restarts a member with new programs, settings or certificates.
    Update(MemberUpdate),
    /// Puts back the state from before a failed attempt.
    Undo { attempt: String, version: Version },
    /// Cordons and evicts, ahead of a reboot or a removal.
    Drain { node: String, for_good: bool, losses: Vec<Loss> },
    /// Takes a rotation or a move of the endpoint to its next phase. `members` are asked to try a new endpoint.
    Credentials { task: CredentialsTask, members: Vec<Name> },
    /// Replaces a node's pods during a rotation.
    RestartPods(PodRestart),
    /// Lets pods back on a node that Orbiter has drained.
    Uncordon { node: String },
    /// Takes a member out of etcd and the API.
    Remove(Removal),
    /// Takes the cluster off a machine that is no member.
    Reset { whole_cluster: bool, recheck: Option<Recheck> },
    /// Deletes the cluster's record and CAs from the state branch.
    ForgetCluster,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberUpdate {
    pub identity: MemberIdentity,
    pub to: Version,
    pub etcd: Option<EtcdVersion>,
    pub cause: UpdateCause,
    pub drain: bool,
    pub snapshot: bool,
    pub kubelet_credentials: bool,
    pub changes: Vec<Change>,
    /// False for a control plane that goes to another minor version, and for a half-done restart that saved nothing.
    pub is_reversible: bool,
    pub last_good: SettingsGroups,
    pub losses: Vec<Loss>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRestart {
    pub node: String,
    /// The value of `rotateAfter` that started the rotation.
    pub rotation: Timestamp,
    pub drain: bool,
    pub losses: Vec<Loss>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateCause {
    Version,
    NodeSettings,
    EtcdVersion,
    Credentials,
    ControlSettings,
    Certificates,
    Unfinished,
}

/// The parts of the removal handshake that follow the drain, in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Removal {
    pub etcd: Option<EtcdRemoval>,
    pub reset: bool,
    pub delete_node: Option<String>,
    /// A machine that its provider deletes keeps its Node until then, as the record of its release.
    pub release_node: Option<String>,
    /// The member no longer serves, so its removal counts against no budget.
    pub is_leftover: bool,
    pub losses: Vec<Loss>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdRemoval {
    pub id: u64,
    /// The member's name in the cluster's quorum.
    pub voter: String,
    /// A healthy member that stays. It makes the change, and takes the leadership if need be.
    pub through: Name,
    pub through_address: IpAddr,
    /// The membership that the decision was made for. If it has changed since, nothing is done.
    pub members: Vec<u64>,
}

/// A last look at etcd before a half-joined control plane is wiped. Its join may have made it a voter after the
/// members were listed for the plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recheck {
    /// The healthy member that is asked.
    pub through: Name,
    /// The machine's address. If an etcd member has it, nothing is done.
    pub address: IpAddr,
}

/// A Node's labels and taints, of which `notes` names Orbiter's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeMetadata {
    pub labels: BTreeMap<String, String>,
    pub taints: BTreeMap<(String, String), String>,
    pub notes: NodeAnnotations,
    /// Set only for a Node that has none yet.
    pub provider_id: Option<String>,
}

impl ClusterTask {
    /// The queue of [`Self::AskKubeadm`], so that a source that does not answer holds up no machine.
    pub fn images_queue() -> Target {
        Target::part("images")
    }

    pub fn etcd(&self) -> Option<EtcdVersion> {
        match self {
            Self::Deliver { etcd, .. }
            | Self::Join { etcd, .. }
            | Self::Publish { etcd, .. }
            | Self::Repair { etcd, .. }
            | Self::Update(MemberUpdate { etcd, .. }) => *etcd,
            _ => None,
        }
    }

    /// Names the change that a backup must precede: a rotation, or an upgrade of a healthy etcd member.
    pub fn change_after_backup(&self) -> Option<String> {
        match self {
            Self::Credentials { task: CredentialsTask::BeginRotation(after), .. } => {
                return Some(format!("the rotation after {after}"));
            }
            // The newest backup must have the new CAs, in case the state branch is lost too.
            Self::Credentials { task: CredentialsTask::FinishRotation(after), .. } => {
                return Some(format!("the end of the rotation after {after}"));
            }
            _ => {}
        }
        let Self::Update(MemberUpdate { snapshot: true, to, etcd, .. }) = self else { return None };
        Some(format!("Kubernetes {to} with etcd {}", etcd.map(|etcd| etcd.to_string()).unwrap_or_default()))
    }

    /// The action that says what the task disrupts, carries and would lose.
    pub fn action(&self, text: impl Into<String>) -> Action {
        let action = Action::new(self.impact(), text).disrupting(self.disrupts());
        match self {
            Self::Update(update) => action.carrying(update.changes.clone()).losing(update.losses.clone()),
            Self::Publish { change, .. } => action.carrying(change.clone()),
            Self::Drain { losses, .. }
            | Self::Remove(Removal { losses, .. })
            | Self::RestartPods(PodRestart { losses, .. }) => action.losing(losses.clone()),
            _ => action,
        }
    }

    fn disrupts(&self) -> Disruption {
        match self {
            Self::Repair { .. } => Disruption::Repair,
            Self::Undo { .. } => Disruption::Undo,
            Self::Publish { is_first: false, .. } => Disruption::ClusterWide,
            Self::Join { identity, .. } if identity.role == NodeRole::ControlPlane => Disruption::AddEtcdMember,
            Self::Remove(Removal { is_leftover: true, etcd: Some(etcd), .. }) => {
                Disruption::RemoveEtcdMember(etcd.voter.clone())
            }
            Self::Update(_) | Self::RestartPods(_) => Disruption::Restart,
            Self::Drain { for_good: false, .. } => Disruption::Maintenance,
            Self::Remove(Removal { is_leftover: false, .. })
            | Self::Drain { for_good: true, .. }
            | Self::Reset { whole_cluster: true, .. } => Disruption::Remove,
            _ => Disruption::None,
        }
    }

    pub fn impact(&self) -> Impact {
        match self {
            Self::Credentials { task, .. } if task.leads_to_restarts() => Impact::Disruptive,
            Self::RestartPods(_) => Impact::Disruptive,
            Self::Update(_) | Self::Undo { .. } | Self::Drain { for_good: false, .. } => Impact::Disruptive,
            Self::Remove(Removal { is_leftover: false, .. })
            | Self::Drain { for_good: true, .. }
            | Self::Reset { whole_cluster: true, .. }
            | Self::ForgetCluster => Impact::Destructive,
            _ => Impact::Safe,
        }
    }
}
