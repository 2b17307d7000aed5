//! The last backup that an orb has taken of a cluster, as the state branch records it.
//!
//! The record outlives its cluster, so that the orb can tell the backups of one that it has destroyed from those of a
//! lost orb.

use orbiter_engine::names::TreePath;
use orbiter_engine::state::StoredState;
use serde::{Deserialize, Serialize};

use super::name::BackupName;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastBackup {
    pub name: String,
    /// The host and the path of the default folder, if the backup went there. Other bastions cannot list it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
    /// The change that the backup was taken ahead of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<String>,
}

impl LastBackup {
    /// A record that cannot be read only costs one more backup.
    pub fn recorded(stored: &StoredState, cluster: &TreePath) -> Option<Self> {
        stored.record(&cluster.child("backup")).ok().flatten()
    }

    pub fn store(&self, stored: &mut StoredState, cluster: &TreePath) {
        stored.records.insert(cluster.child("backup"), serde_json::json!(self));
    }

    pub fn name(&self) -> Option<BackupName> {
        BackupName::parse(&self.name)
    }
}
