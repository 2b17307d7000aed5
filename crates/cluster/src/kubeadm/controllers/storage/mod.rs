//! Local storage: a StorageClass whose claims get a folder on the node that the scheduler has picked.
//!
//! Orbiter is the class's external provisioner. It makes the folder over SSH, and then a `local` PersistentVolume that
//! is bound to the claim. A volume whose claim is gone stays until `discard` names it.

mod decide;
mod ensure;
mod observe;
#[cfg(test)]
mod tests;

pub use ensure::{delete_class, plan};
pub use observe::{ObservedStorage, StorageWatches};

use crate::kubeadm::config::controllers::StorageConfig;
use crate::kubeadm::observe::RoundContext;

const CLASS: &str = "orbiter-local";
const PROVISIONER: &str = "orbiter/local";
/// The annotation with a volume's node.
const NODE: &str = "orbiter/node";
const IS_DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// It is outside Orbiter's own folder, which is deleted when a machine leaves the orb.
const FOLDER: &str = "/var/lib/orbiter-volumes";

impl StorageConfig {
    pub fn wants_class(&self, round: &RoundContext<'_>) -> bool {
        self.is_enabled.unwrap_or_else(|| round.record.is_some_and(|record| !record.is_imported()))
    }
}
