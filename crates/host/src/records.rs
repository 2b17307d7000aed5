//! What Orbiter keeps on a host, so that its progress can be observed there and needs no memory on the bastion.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use orbiter_engine::names::{MachineId, Owner, TreePath};
use orbiter_engine::rollback::{self, UndoOrder};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::applied::{AppliedValue, HostResource};
pub use crate::record_paths::*;

/// The hash that represents a path in the name of a note.
pub fn key(path: &str) -> String {
    hex::encode(&Sha256::digest(path)[..12])
}

#[derive(Serialize, Deserialize)]
pub struct MarkRecord {
    pub owner: Owner,
    pub machine: MachineId,
    /// When the machine was marked, by the bastion's clock.
    #[serde(default)]
    pub since: Timestamp,
}

/// What Orbiter manages on a host. A file is listed after its original is saved and before it is first written.
/// The `tree_paths` of a file, user or service name the tree entries that ask for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct HostInventory {
    pub files: BTreeMap<String, FileEntry>,
    /// Services that should run, and that Orbiter has seen running.
    pub services: BTreeMap<String, ServiceEntry>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub users: BTreeMap<String, UserEntry>,
    /// The values of the resources that go through trials. A value is listed after it is in force.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub applied: BTreeMap<HostResource, AppliedValue>,
    /// The earlier state of the services that the tree has started, stopped, enabled or disabled.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub original_services: BTreeMap<String, OriginalService>,
}

impl HostInventory {
    /// Replaces this inventory's entries for the resource with those of `other`.
    pub fn copy_entry(&mut self, resource: &HostResource, other: &Self) {
        set_entry(&mut self.applied, resource, other.applied.get(resource));
        match (resource, resource.path()) {
            (HostResource::User(name), _) => set_entry(&mut self.users, name, other.users.get(name)),
            (HostResource::Service(unit), _) => {
                set_entry(&mut self.services, unit, other.services.get(unit));
                set_entry(&mut self.original_services, unit, other.original_services.get(unit));
            }
            (_, Some(path)) => set_entry(&mut self.files, &path, other.files.get(&path)),
            (_, None) => {}
        }
    }
}

/// Inserts the value, or removes the key if there is none.
pub fn set_entry<K: Ord + Clone, V: Clone>(map: &mut BTreeMap<K, V>, key: &K, value: Option<&V>) {
    match value {
        Some(value) => map.insert(key.clone(), value.clone()),
        None => map.remove(key),
    };
}

/// What Orbiter has given an account, and takes back when it leaves the tree. It is listed before it is given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct UserEntry {
    #[serde(rename = "nodes")]
    pub tree_paths: BTreeSet<TreePath>,
    /// Orbiter created the account.
    pub made: bool,
    pub keys: bool,
    pub groups: BTreeSet<String>,
    /// The lines that authorized_keys had before `keys` was set, except for keys that the tree has listed since.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub original_keys: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original_shell: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OriginalService {
    /// `None` for a unit that can be neither enabled nor disabled.
    pub enabled: Option<bool>,
    pub running: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct FileEntry {
    #[serde(rename = "nodes")]
    pub tree_paths: BTreeSet<TreePath>,
    /// The services that read the file, which also restart when it leaves the tree.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub readers: BTreeSet<String>,
    /// The attributes of the file that was there before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original: Option<Attributes>,
    /// The tree has had the file without `mode`, so deleting that key again is a revert.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub had_default_mode: bool,
    /// There was no file to inherit attributes from, so any original came with a package of the same step.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_absent: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: String,
    pub group: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceEntry {
    #[serde(rename = "nodes")]
    pub tree_paths: BTreeSet<TreePath>,
    pub graceful: bool,
}

/// The names of the notes that a host has in [`NOTES`].
#[derive(Clone, Debug, Default)]
pub struct NoteNames(pub BTreeSet<String>);

impl NoteNames {
    pub fn has_original(&self, path: &str) -> bool {
        self.0.contains(&format!("original.{}", key(path)))
    }

    pub fn has_made(&self, folder: &str) -> bool {
        self.0.contains(&format!("folder.{}", key(folder)))
    }

    pub fn has_copy(&self, path: &str) -> bool {
        self.0.contains(&format!("copy.{}", key(path)))
    }

    /// Whether the service did not stay up when Orbiter last started it.
    pub fn has_failed_to_start(&self, unit: &str) -> bool {
        self.0.contains(&format!("failed.{unit}"))
    }

    /// Whether a restart or a reload of the service is due.
    pub fn is_stale(&self, unit: &str) -> bool {
        self.restarts_due().chain(self.reloads_due()).any(|due| due == unit)
    }

    pub fn holds_secret(&self, path: &str) -> bool {
        self.0.contains(&format!("secret.{}", key(path)))
    }

    pub fn restarts_due(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|note| note.strip_prefix("restart."))
    }

    pub fn reloads_due(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|note| note.strip_prefix("reload."))
    }

    pub fn daemon_reload_due(&self) -> bool {
        self.0.contains("daemon-reload")
    }
}

/// The journals of `orbiter_engine::rollback` on a host, as `JOURNAL`, and their items, as `JOURNAL/ITEM.restore`.
#[derive(Clone, Debug, Default)]
pub struct SavedJournals(pub BTreeSet<String>);

impl SavedJournals {
    pub fn has_timer(&self) -> bool {
        self.0.iter().any(|name| name.starts_with("timer."))
    }

    pub fn has_journal(&self, journal: &str) -> bool {
        self.0.contains(journal)
    }

    /// The journal that holds an earlier secret, as `ensure::save::file` marks it.
    pub fn journal_with_secret(&self) -> Option<&str> {
        let ending = format!("/{}.restore", rollback::item(UndoOrder::Files, "secret"));
        self.0.iter().find_map(|name| name.strip_suffix(ending.as_str()))
    }

    /// Whether the service was started, stopped, restarted or reloaded, as `ensure::save::service` marks it.
    pub fn has_controlled(&self, journal: &str, unit: &str) -> bool {
        let item = rollback::item(UndoOrder::Start, &format!("run {unit}"));
        self.0.contains(&format!("{journal}/{item}.restore"))
    }
}
