//! Where Orbiter keeps its records on a host.

use orbiter_engine::rollback;

pub const MARK: &str = "/var/lib/orbiter/mark";
/// Holds the inventory, the maintenance record, the `stage` folder that batches work in, and the notes. A note is a file
/// that marks a fact or keeps a copy: `original.KEY`, `copy.KEY`, `secret.KEY`, `sysctl.KEY`, `folder.KEY`,
/// `mount.KEY`, `restart.UNIT`, `reload.UNIT`, `failed.UNIT`, `daemon-reload`, `apt-removes` and `apt-update` (also
/// used for dnf).
pub const NOTES: &str = "/var/lib/orbiter/host";
/// The notes that a managed file can have, each named `NOTE.KEY`.
pub const FILE_NOTES: [&str; 5] = ["original", "secret", "copy", "sysctl", "mount"];
pub const INVENTORY: &str = "/var/lib/orbiter/host/inventory";
pub const MAINTENANCE: &str = "/var/lib/orbiter/host/upkeep";

/// Holds the claim of the cluster that the machine belongs to.
pub const CLUSTER_FOLDER: &str = "/var/lib/orbiter/kubernetes";

pub fn is_record(path: &str) -> bool {
    path == MARK || [NOTES, rollback::FOLDER].iter().any(|folder| std::path::Path::new(path).starts_with(folder))
}
