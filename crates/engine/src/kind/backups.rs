//! The backup and restore commands. Each replaces the cluster with one that plans only that task, so that the task runs
//! as ordinary steps, which the lease, pauses and admission apply to.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::Serialize;

use super::{Cluster, Env};
use crate::names::Name;
use crate::secret::Cipher;

#[async_trait]
pub trait Backups: Send + Sync {
    /// Lists the backups, oldest first.
    async fn list(&self, env: &Env) -> anyhow::Result<Vec<BackupLine>>;

    /// Returns a cluster whose plan takes one backup.
    fn backing_up(&self, env: &Env) -> anyhow::Result<Arc<dyn Cluster>>;

    /// Reads and verifies a whole backup, and changes nothing. Returns its name, and a cluster whose plan restores it.
    async fn restoring(&self, env: &Env, request: RestoreRequest) -> anyhow::Result<(String, Arc<dyn Cluster>)>;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupLine {
    pub name: String,
    pub taken_at: Timestamp,
    pub bytes: u64,
    /// False for a backup of another cluster of the same name.
    pub own: bool,
}

pub struct RestoreRequest {
    /// A backup's name, or a file's path. Default: the cluster's newest.
    pub from: Option<String>,
    /// Machines that do not answer, and that the user declares to be down.
    pub gone: BTreeSet<Name>,
    pub cipher: Arc<dyn Cipher>,
}
