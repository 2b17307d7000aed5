//! What a host should have, in no order. The tree and the kinds describe it, and only the hosts stage applies it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::secret::Content;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DesiredHost {
    /// By name, with the pinned version if there is one.
    pub packages: BTreeMap<String, Option<String>>,
    /// By absolute path.
    pub files: BTreeMap<String, DesiredFile>,
    /// By unit name; `.service` may be left out.
    pub services: BTreeMap<String, DesiredService>,
    pub sysctl: BTreeMap<String, String>,
    /// By name.
    pub users: BTreeMap<String, DesiredUser>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DesiredUser {
    /// Every key that may log in, as `TYPE BASE64`, with its comment. `None` leaves authorized_keys alone.
    pub keys: Option<BTreeMap<String, String>>,
    /// The user is added to these groups, and stays in any others.
    pub groups: BTreeSet<String>,
    pub shell: Option<String>,
    /// The user may run anything as root, without a password.
    pub sudo: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DesiredFile {
    pub content: Content,
    pub mode: u32,
    /// A name or a number.
    pub owner: String,
    pub group: String,
    /// An `sh` command that must accept the new content, given as the file `$1`, before any file of the batch changes.
    pub check: Option<String>,
    /// A new content goes through a trial although no managed service reads the file, as with a registry's mirrors.
    pub needs_trial: bool,
    pub inherits: InheritedAttributes,
}

/// The attributes that a file keeps from the file that it replaces. The desired ones apply if there was no file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InheritedAttributes {
    pub mode: bool,
    pub owner: bool,
    pub group: bool,
}

impl DesiredFile {
    /// Owned by root, and readable by all unless it holds a secret.
    pub fn new(content: Content) -> Self {
        let mode = if content.is_secret() { 0o600 } else { 0o644 };
        let (owner, group, inherits) = ("root".to_owned(), "root".to_owned(), InheritedAttributes::default());
        Self { content, mode, owner, group, check: None, needs_trial: false, inherits }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DesiredService {
    pub enabled: bool,
    pub running: bool,
    /// Managed files whose change restarts the service.
    pub restart_on: BTreeSet<String>,
    /// Managed files whose change reloads it.
    pub reload_on: BTreeSet<String>,
    /// Reloading or stopping the service causes no outage while the pool's other machines run it.
    pub graceful: bool,
    /// For a graceful service, the change that its new files carry. They carry none while only its peers or back ends
    /// differ. The entry that wants the service calls `Plan::lacks`, and asks for the last good files after a failure.
    pub change: Option<Change>,
}

impl Default for DesiredService {
    fn default() -> Self {
        let (restart_on, reload_on) = (BTreeSet::new(), BTreeSet::new());
        Self { enabled: true, running: true, restart_on, reload_on, graceful: false, change: None }
    }
}
