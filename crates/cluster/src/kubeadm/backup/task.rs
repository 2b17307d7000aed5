//! What `orbiter backup` or `orbiter restore` has a cluster do in place of converging.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use orbiter_artifacts::Version;
use orbiter_engine::secret::Cipher;

use super::archive::Contents;
use super::plan::RestoreParams;
use crate::kubeadm::backup_store::name::BackupName;

#[derive(Clone)]
pub enum BackupTask {
    BackUp { name: BackupName, is_done: Arc<AtomicBool> },
    Restore(Arc<Restore>),
}

impl BackupTask {
    pub fn restored_version(&self) -> Option<Version> {
        if let Self::Restore(restore) = self { Some(restore.params.version) } else { None }
    }
}

/// A backup that has been read to its end without an error, and the parameters of its restore.
pub struct Restore {
    pub name: String,
    pub encrypted: File,
    pub cipher: Arc<dyn Cipher>,
    pub contents: Contents,
    pub params: RestoreParams,
}
