//! What an edit of `spec.backup` does, for `plan --offline`.

use orbiter_engine::kind::{ChangedKey, EditEffect};
use orbiter_engine::plan::{Impact, Plan};

use super::reason::BackupWait;
use super::steps::queue;
use crate::kubeadm::backup_store::policy::{BackupPolicy, KEPT};
use crate::kubeadm::config::ClusterConfig;

/// `kept` is how many backups the old tree keeps. The store is taken to be full.
pub fn check_edit(config: &ClusterConfig, kept: usize, review: &mut Plan) {
    if config.backup.as_ref().is_some_and(|policy| policy.schedule.is_over_default(kept)) {
        review.wait(&config.path, queue(), &BackupWait::KeepOmitted);
    }
}

/// `policy` is that of the new tree.
pub fn effect_of(policy: Option<&BackupPolicy>, changed: &ChangedKey<'_>) -> EditEffect {
    let Some(policy) = policy else { return EditEffect(Impact::Disruptive, "take no more backups") };
    match changed.path[..] {
        [_, "keep"] if policy.schedule.keep < changed.old.and_then(|old| old.parse().ok()).unwrap_or(KEPT) => {
            EditEffect(Impact::Destructive, "keep fewer backups")
        }
        [_, "directory" | "s3", ..] if policy.place.is_some() && changed.old.is_some() => {
            EditEffect(Impact::Disruptive, "put new backups only in the bastion's default folder")
        }
        [_, "directory"] | [_, "s3", "endpoint" | "bucket" | "prefix"] => {
            EditEffect(Impact::Safe, "put new backups in another place")
        }
        _ => EditEffect::HARMLESS,
    }
}
