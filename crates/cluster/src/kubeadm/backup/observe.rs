//! What a round finds out about backups, and about control planes from before the last restore.

use std::collections::BTreeSet;

use orbiter_engine::model::MachineHealth;
use orbiter_engine::names::{Name, TreePath};

use super::task::BackupTask;
use crate::kubeadm::backup_store::listings::ListedBackups;
use crate::kubeadm::backup_store::name::Series;
use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::pki::ClusterKeys;
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::state::ClusterState;

pub async fn list_if_scheduled(round: &RoundContext<'_>, command: Option<&BackupTask>) -> ListedBackups {
    let policy = round.config.backup.as_ref().filter(|_| command.is_none())?;
    policy.is_on_bastion.get_or_init(|| policy.store.is_on_bastion());
    policy.listings.of(&policy.store, round.config.path.name()).await
}

/// Why the API might answer with the data from before a restore. `None` if it cannot.
pub fn why_api_is_stale(round: &RoundContext<'_>, command: Option<&BackupTask>) -> Option<String> {
    if matches!(command, Some(BackupTask::Restore(_))) {
        return Some("the cluster is being restored".to_owned());
    }
    let serves = |probe: &NodeProbe<'_>| is_old(round, probe) && probe.health("kube-apiserver") != MachineHealth::Down;
    let (host, _) = round.control_planes().into_iter().find(|(_, probe)| serves(probe))?;
    Some(format!("{} may serve it with the data from before the restore", host.name()))
}

fn is_old(round: &RoundContext<'_>, probe: &NodeProbe<'_>) -> bool {
    let last = round.record.and_then(|record| record.restore.as_ref());
    last.is_some_and(|last| last.supersedes(probe.variable("member", "RESTORE")))
}

pub fn old_control_planes(round: &RoundContext<'_>) -> BTreeSet<Name> {
    let old = round.control_planes().into_iter().filter(|(_, probe)| is_old(round, probe));
    old.map(|(host, _)| host.name().clone()).collect()
}

/// The control planes that may still run with the data from before the last restore.
pub fn survivors(round: &RoundContext<'_>, state: &ClusterState) -> Vec<Name> {
    super::plan::survivors(state, &old_control_planes(round))
}

impl Series {
    pub fn of(cluster: &TreePath, record: Option<&ClusterRecord>, keys: &ClusterKeys) -> Self {
        Self { cluster: cluster.name().to_owned(), id: record.map_or_else(|| keys.id(), |record| record.id(keys)) }
    }
}
