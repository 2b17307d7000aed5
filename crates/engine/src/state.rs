//! The little that Orbiter remembers between runs, and the store that keeps it and admits one writer at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::change::{Change, DIGEST_KEY};
use crate::names::{MachineId, Name, OrbId, PoolRef, TreePath};
use crate::report::{MessageLine, Report};
use crate::secret::{Cipher, Secret};
use crate::trials::Trials;

#[derive(Clone, Debug, PartialEq)]
pub struct StoredState {
    pub orb_id: OrbId,
    /// Pinned host keys in OpenSSH's one-line form, by the route to the host and by [`machine_pin`].
    pub host_keys: BTreeMap<String, String>,
    /// Generated secrets, such as a cluster's CAs.
    pub secrets: BTreeMap<TreePath, BTreeMap<String, Secret>>,
    /// What a kind cannot observe, in a format of its own, such as the settings that a cluster was created with.
    pub records: BTreeMap<TreePath, serde_json::Value>,
    pub known_resources: KnownResources,
    pub trials: Trials,
    /// Each `orbiter pause`, by tree path or [`machine_pause_key`]. Pauses are written without the lease.
    pub pauses: BTreeMap<String, PauseRecord>,
    /// The commit at which `destroy` was run on an entry. The daemon leaves the entry alone while that commit is in
    /// force.
    pub destroyed: BTreeMap<TreePath, String>,
    /// The last commit that was put in force.
    pub applied: Option<String>,
    pub status: Option<RecordedStatus>,
}

impl StoredState {
    /// A damaged record is an error, never an empty one.
    pub fn record<T: DeserializeOwned>(&self, path: &TreePath) -> anyhow::Result<Option<T>> {
        let record = self.records.get(path).map(T::deserialize).transpose();
        record.with_context(|| format!("the record of {path} is damaged; restore the state branch from its history"))
    }

    pub fn new(orb_id: OrbId) -> Self {
        Self {
            orb_id,
            host_keys: BTreeMap::new(),
            secrets: BTreeMap::new(),
            records: BTreeMap::new(),
            known_resources: KnownResources::default(),
            trials: Trials::default(),
            pauses: BTreeMap::new(),
            destroyed: BTreeMap::new(),
            applied: None,
            status: None,
        }
    }

    /// No commit was ever in force: this is the orb's first run, or its state branch is lost.
    pub fn is_blank(&self) -> bool {
        self.status.is_none() && self.applied.is_none()
    }

    pub fn secret(&self, path: &TreePath, name: &str) -> Option<&Secret> {
        self.secrets.get(path)?.get(name)
    }

    /// A notice for each pause that is on at `now`.
    pub fn pause_notices(&self, now: Timestamp) -> impl Iterator<Item = MessageLine> {
        let messages = self.pauses.keys().filter_map(move |key| self.describe_pause(key, now));
        messages.map(|message| MessageLine::new(TreePath::root(), "", message))
    }

    pub(crate) fn describe_pause(&self, key: &str, now: Timestamp) -> Option<String> {
        let pause = self.pauses.get(key).filter(|pause| pause.until.is_none_or(|end| now < end))?;
        let until = pause.until.map(|end| format!(" until {end:.0}")).unwrap_or_default();
        let word = machine_of_pause(key).unwrap_or(key);
        let argument = if key == TreePath::ROOT { String::new() } else { format!(" {word}") };
        Some(format!("{key} is paused by {}{until}; run `orbiter resume{argument}`", pause.by))
    }
}

/// The key of the pause of a machine called `orb`, since that name is also the path of the whole orb.
const MACHINE_CALLED_ORB: &str = "machine orb";

/// A machine's key in [`StoredState::pauses`]. Every path but the root's has a slash, which no name has.
pub fn machine_pause_key(name: &str) -> &str {
    if name == TreePath::ROOT { MACHINE_CALLED_ORB } else { name }
}

/// The reverse of [`machine_pause_key`]. `None` for a tree path.
pub fn machine_of_pause(key: &str) -> Option<&str> {
    match key {
        MACHINE_CALLED_ORB => Some(TreePath::ROOT),
        _ if key == TreePath::ROOT || key.contains('/') => None,
        _ => Some(key),
    }
}

const MACHINE_PIN: &str = "machine ";

/// The entry of [`StoredState::host_keys`] that holds a listed machine's key, whatever its address. No route looks like it.
pub fn machine_pin(name: &Name) -> String {
    format!("{MACHINE_PIN}{name}")
}

/// The reverse of [`machine_pin`]. `None` for a route.
pub(crate) fn pinned_machine(pin: &str) -> Option<Name> {
    pin.strip_prefix(MACHINE_PIN)?.parse().ok()
}

/// What the tree has held, so that what vanishes from it can be reported and protected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct KnownResources {
    pub providers: BTreeSet<Name>,
    /// Each cluster, with the pools in which it has or wants machines.
    pub clusters: BTreeMap<Name, BTreeSet<PoolRef>>,
    /// Only listed machines are kept here. A provider finds the machines that it created by their tags.
    pub machines: BTreeMap<MachineId, KnownMachine>,
    /// What identifies each external cluster.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub identities: BTreeMap<Name, String>,
    /// For each entry of `discard`, the id of the thing that it consented to. It covers no later thing of that name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub discarded: BTreeMap<String, String>,
}

impl KnownResources {
    /// The id in the mark that the listed machine of this name was last seen with.
    pub fn id_of(&self, name: &Name) -> Option<&MachineId> {
        self.machines.iter().find(|(_, known)| known.name == *name).map(|(id, _)| id)
    }

    /// Whether all that the tree has held was destroyed or detached.
    pub fn is_empty(&self) -> bool {
        self.providers.is_empty() && self.clusters.is_empty() && self.machines.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownMachine {
    pub name: Name,
    #[serde(flatten)]
    pub pool: PoolRef,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PauseRecord {
    pub by: String,
    pub until: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedStatus {
    pub at: Timestamp,
    pub report: Report,
}

/// An update is run again on the newer state if another writer came first.
pub type StateUpdate = Box<dyn Fn(&mut StoredState) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Acquired {
    Held,
    /// Another writer changed the state since the last `refresh`. Query again.
    Stale,
    /// The text names the holder of the lease.
    Taken(String),
}

/// The state branch.
#[async_trait]
pub trait StateStore: Send + Sync {
    /// The state as of the last `refresh`, with our own changes since. Before a branch exists it is blank,
    /// with a fresh orb id that the first write keeps.
    fn stored(&self) -> Arc<StoredState>;

    /// Whether there is no state, though this bastion has seen one that still had machines or clusters.
    fn was_deleted(&self) -> bool {
        false
    }

    /// Reads the remote and writes nothing. True if another writer changed the state since the last `refresh`.
    async fn refresh(&self) -> anyhow::Result<bool>;

    /// Takes the lease and makes `change`, in one compare-and-swap against the state of the last `refresh`.
    /// The store renews the lease until `release`.
    async fn acquire(&self, why: &str, change: StateUpdate) -> anyhow::Result<Acquired>;

    /// Writes unless `change` changes nothing. Needs no lease, but fails if we took one and lost it.
    async fn change(&self, why: &str, change: StateUpdate) -> anyhow::Result<()>;

    /// Gives the lease up and makes `change`, in one commit. Afterwards the lease is not renewed, even on failure.
    async fn release(&self, why: &str, change: StateUpdate) -> anyhow::Result<()>;

    /// Returns the cause once our lease is no longer safe to act on, which is before any contender may take it. Never
    /// returns while we hold no lease.
    async fn lease_lost(&self) -> String;

    /// The number of the lease that we hold. Each taking of the lease has a higher one than all before it.
    fn lease_number(&self) -> Option<u64> {
        None
    }

    /// The cipher for data that is stored elsewhere and is as secret as the state's secrets.
    fn cipher(&self) -> anyhow::Result<Arc<dyn Cipher>> {
        anyhow::bail!("this store has no keys")
    }
}

impl Change {
    /// Call this last, for a secret value. Ids go to the state branch, where a plain digest would confirm a guess.
    pub fn of_secret(self, state: &StoredState) -> Self {
        let key = state.secret(&TreePath::root(), DIGEST_KEY);
        let keyed = |id: &str| {
            let mac = Hmac::<Sha256>::new_from_slice(key?.expose()).ok()?.chain_update(id);
            Some(hex::encode(&mac.finalize().into_bytes()[..8]))
        };
        Self { id: keyed(&self.id).unwrap_or_default(), replaces: self.replaces.as_deref().and_then(keyed), ..self }
    }
}
