//! Decides what the class, each waiting claim and each released volume need. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::names::Name;
use orbiter_engine::plan::{Target, WaitKind, WaitReason, WaitSubject};

use super::CLASS;
use super::observe::{LocalVolume, ObservedStorage, PendingClaim};
use crate::kubeadm::config::controllers::StorageConfig;
use crate::kubeadm::state::{ClusterState, ObservedMachine, ObservedNode};

/// More released volumes than this are only counted, which keeps the status small.
const MOST_NOTICES: usize = 20;

#[derive(Debug, PartialEq, Eq)]
pub enum StorageTask {
    SetClass {
        is_default: bool,
    },
    DeleteClass,
    /// `hostname` is the Node's label, by which the volume names it.
    Provision {
        claim: PendingClaim,
        machine: Name,
        hostname: String,
    },
    /// Makes the scheduler pick again, because the claim's node is gone.
    Reschedule(PendingClaim),
    /// Without a machine, the node has left the cluster, and only the object is left to delete.
    Delete {
        volume: LocalVolume,
        machine: Option<Name>,
    },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "volume-host-")]
pub enum StorageWait {
    #[error("waits for {0} to answer")]
    Unseen(Name),
    #[error("waits until {0} is no longer paused")]
    Paused(Name),
    #[error("waits for the machines to be listed")]
    Unlisted,
}

impl WaitReason for StorageWait {
    fn wait_kind(&self) -> WaitKind {
        if matches!(self, Self::Paused(_)) { WaitKind::Blocked } else { WaitKind::AfterOthers }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        match self {
            Self::Unseen(name) | Self::Paused(name) => vec![WaitSubject::Machine(name.clone())],
            Self::Unlisted => Vec::new(),
        }
    }
}

#[derive(Debug, Default)]
pub struct StorageDecisions {
    pub tasks: Vec<(Target, StorageTask)>,
    pub waiting: Vec<(Target, StorageWait)>,
    pub notices: Vec<String>,
}

pub(super) fn storage_target() -> Target {
    Target::part("storage")
}

pub(super) fn discard_entry(volume: &LocalVolume) -> String {
    format!("PersistentVolume {}", volume.name)
}

pub fn decide(
    config: &StorageConfig,
    wants_class: bool,
    state: &ClusterState,
    observed: &ObservedStorage,
) -> StorageDecisions {
    let mut decisions = StorageDecisions::default();
    decisions.decide_class(config, wants_class, observed);
    let Ok(api) = &state.api else { return decisions };
    let nodes = api.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    let hosts = VolumeHosts { state, nodes };
    let made: BTreeSet<_> = observed.volumes.iter().map(|volume| &volume.name).collect();
    for claim in observed.claims.iter().filter(|claim| !made.contains(&claim.volume_name())) {
        decisions.decide_claim(claim, &hosts);
    }
    let released = observed.volumes.iter().filter(|volume| volume.is_released);
    let (discarded, kept): (Vec<_>, Vec<_>) = released.partition(|it| config.discards.contains(&discard_entry(it)));
    for volume in discarded {
        let target = Target::part(format!("volume {}", volume.name));
        match hosts.machine_of(&volume.node) {
            Ok(machine) => decisions.tasks.push((target, StorageTask::Delete { volume: volume.clone(), machine })),
            Err(reason) => decisions.waiting.push((target, reason)),
        }
    }
    for volume in kept.iter().take(MOST_NOTICES) {
        let (claim, node, entry) = (&volume.claim, &volume.node, discard_entry(volume));
        let kept = format!("the data of the deleted claim {claim} is kept on {node}");
        decisions.notices.push(format!("{kept}; to delete it, add to the cluster: discard: [{entry}]"));
    }
    if kept.len() > MOST_NOTICES {
        decisions.notices.push(format!("{} more volumes are kept; see `kubectl get pv`", kept.len() - MOST_NOTICES));
    }
    decisions
}

impl StorageDecisions {
    fn decide_class(&mut self, config: &StorageConfig, wants_class: bool, observed: &ObservedStorage) {
        let existing = observed.classes.iter().find(|class| class.name == CLASS);
        if existing.is_some_and(|class| !class.is_ours) {
            return;
        }
        if config.is_enabled == Some(false) || (!wants_class && existing.is_none()) {
            return self.tasks.extend(existing.map(|_| (storage_target(), StorageTask::DeleteClass)));
        }
        // A claim without a class would no longer bind to a volume without one, and would get an empty folder instead.
        let classless = observed.classless_volume.as_ref().filter(|_| config.is_enabled.is_none());
        if let Some(volume) = classless {
            let cause = format!("{CLASS} is not the default StorageClass, as the volume {volume} has no class");
            self.notices.push(format!("{cause}; set `localStorage` to true or false"));
        }
        let is_default = classless.is_none() && !observed.classes.iter().any(|it| it.is_default && !it.is_ours);
        if existing.is_none_or(|class| class.is_default != is_default) {
            self.tasks.push((storage_target(), StorageTask::SetClass { is_default }));
        }
    }

    fn decide_claim(&mut self, claim: &PendingClaim, hosts: &VolumeHosts<'_>) {
        let name = format!("{}/{}", claim.namespace, claim.name);
        let target = Target::part(format!("claim {name}"));
        if let Some(what) = claim.unsupported() {
            let notice =
                format!("the claim {name} asks for {what}, which a local folder is not; give it another class");
            return self.notices.push(notice);
        }
        let Some(node) = hosts.nodes.get(claim.node.as_str()) else {
            return self.tasks.push((target, StorageTask::Reschedule(claim.clone())));
        };
        match hosts.machine_of(&node.name) {
            Ok(Some(machine)) => {
                let hostname = node.labels.get("kubernetes.io/hostname").unwrap_or(&node.name).clone();
                self.tasks.push((target, StorageTask::Provision { claim: claim.clone(), machine, hostname }));
            }
            Ok(None) => self.notices.push(format!(
                "the claim {name} gets no folder on {}, which is not in the tree; list that machine, or remove its Node",
                node.name
            )),
            Err(reason) => self.waiting.push((target, reason)),
        }
    }
}

struct VolumeHosts<'a> {
    state: &'a ClusterState,
    nodes: BTreeMap<&'a str, &'a ObservedNode>,
}

impl VolumeHosts<'_> {
    /// The machine that is this node, once a command can run on it. `None` if the cluster has no such machine.
    fn machine_of(&self, node: &str) -> Result<Option<Name>, StorageWait> {
        let id = self.nodes.get(node).and_then(|node| node.machine.as_ref());
        // A machine that does not answer, or has left the cluster with its disks, is known only by its id or name.
        let is_the_node = |machine: &&ObservedMachine| match machine.install() {
            Some(install) => install.identity.node == node,
            None => machine.name.as_str() == node || (id.is_some() && machine.id.as_ref() == id),
        };
        let Some(machine) = self.state.machines.iter().find(is_the_node) else {
            return if self.state.are_all_listed() { Ok(None) } else { Err(StorageWait::Unlisted) };
        };
        match (machine.host(), machine.paused) {
            (None, _) => Err(StorageWait::Unseen(machine.name.clone())),
            (_, true) => Err(StorageWait::Paused(machine.name.clone())),
            _ => Ok(Some(machine.name.clone())),
        }
    }
}
