//! Records what a cloud's lists cannot tell: recent requests, failed launches, the host keys that machines published at
//! boot, and the machines themselves in case their zone stops answering.
//!
//! A creation is recorded before it is requested, so neither a crash nor a lagging list creates a resource twice.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::state::StoredState;
use serde::{Deserialize, Serialize};

use super::Server;
use super::failures::{FailedLaunch, FailedResource};

/// How long after a start a machine that does not answer is taken to be booting.
pub const BOOT_TIME: Duration = Duration::from_mins(10);
/// Entries are kept for this long.
pub const LONGEST_LAG: Duration = Duration::from_hours(1);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Journal {
    /// The project, region and network in which the resources were created.
    pub place: Option<String>,
    /// A random name for the account, set while resources are known to be in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    /// A digest of the key and the id of one resource in that account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anchor: Option<String>,
    /// By server id.
    pub host_keys: BTreeMap<String, String>,
    /// The machines that have a host key, by id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub servers: BTreeMap<String, Server>,
    /// The zone of each machine that was launched during an outage, by id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub launched: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failed_launches: BTreeMap<Name, Vec<FailedLaunch>>,
    /// By the key of the resource, oldest first.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failed_resources: BTreeMap<String, Vec<FailedResource>>,
    /// The last request for each subject, which is a [`machine`] or the key of a resource.
    pub asked: BTreeMap<String, (RequestVerb, Timestamp)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RequestVerb {
    Create,
    Start,
    Update,
    Delete,
}

pub fn machine(name: &Name) -> String {
    format!("machine {name}")
}

pub fn machine_of(subject: &str) -> Option<Name> {
    subject.strip_prefix("machine ")?.parse().ok()
}

/// The journal has a path of its own, as the pool planner's record is at the provider's path.
pub fn record_path(provider: &TreePath) -> TreePath {
    provider.child("cloud")
}

impl Journal {
    /// Takes a damaged record for an empty one. Only planners and steps call this, after the query has checked it.
    pub fn of(state: &StoredState, provider: &TreePath) -> Self {
        state.records.get(&record_path(provider)).and_then(|it| Self::deserialize(it).ok()).unwrap_or_default()
    }

    pub fn edit(state: &mut StoredState, provider: &TreePath, change: impl FnOnce(&mut Self)) {
        let mut journal = Self::of(state, provider);
        change(&mut journal);
        state.records.insert(record_path(provider), serde_json::json!(journal));
    }

    /// The zone of each machine that is known to have existed, by id.
    pub fn zones_by_id(&self) -> BTreeMap<String, String> {
        let recorded = self.servers.iter().map(|(id, server)| (id.clone(), server.zone.clone()));
        recorded.chain(self.launched.clone()).collect()
    }

    pub fn record(&mut self, subject: &str, verb: RequestVerb, now: Timestamp) {
        self.asked = self.recent(now, LONGEST_LAG).map(|(subject, entry)| (subject.clone(), *entry)).collect();
        self.asked.insert(subject.to_owned(), (verb, now));
    }

    fn recent(&self, now: Timestamp, span: Duration) -> impl Iterator<Item = (&String, &(RequestVerb, Timestamp))> {
        // A step may end after a round has read the clock.
        self.asked.iter().filter(move |(_, (_, at))| now.duration_since(*at).unsigned_abs() < span)
    }

    pub fn within(&self, now: Timestamp, span: Duration) -> RecentRequests {
        self.recent(now, span).map(|(subject, (verb, _))| (subject.clone(), *verb)).collect()
    }
}

/// Requests that a list may not show yet.
pub type RecentRequests = BTreeMap<String, RequestVerb>;
