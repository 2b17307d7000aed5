//! Compares the lines of `access` with those on record: since when each has been there, and in which namespaces.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use orbiter_engine::kind::Env;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Plan, Target, WaitKind, WaitReason};
use orbiter_engine::state::StoredState;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::kubeadm::config::access::{AccessConfig, GrantScope};
use crate::kubeadm::digest::short_digest;

/// The subject of the record among the cluster's last good values.
const RECORD: &str = "access";

/// A line of `access` as it is in force.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdmittedGrant {
    pub since: Timestamp,
    pub role: String,
    /// `None` for the whole cluster.
    pub namespaces: Option<BTreeSet<String>>,
}

/// By the person's name, or `group:NAME`.
pub type AdmittedGrants = BTreeMap<String, AdmittedGrant>;

impl AdmittedGrant {
    pub fn account_of(&self, person: &str) -> String {
        format!("{person}-{}", short_digest(&self.since.to_string()))
    }
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "access-")]
pub enum AccessWait {
    #[error(
        "`namespaces` of {0} is gone, which would open the whole cluster; put it back, or write `namespaces: \"*\"`"
    )]
    NamespacesDropped(String),
    #[error("the ClusterRole {0} does not exist; correct `role`, or add a workload that defines it")]
    NoRole(String),
    #[error("the namespace {0} does not exist; correct `namespaces`, or add a Workspace for it")]
    NoNamespace(String),
}

impl WaitReason for AccessWait {
    fn wait_kind(&self) -> WaitKind {
        if matches!(self, Self::NamespacesDropped(_)) { WaitKind::Blocked } else { WaitKind::AfterOthers }
    }
}

pub fn target_of(subject: &str) -> Target {
    Target::part(format!("access of {subject}"))
}

pub(super) fn recorded(stored: &StoredState, cluster: &TreePath) -> Option<AdmittedGrants> {
    stored.trials.last_good(cluster, RECORD)
}

impl AccessConfig {
    /// An empty record counts too, because a restored backup may bring back the access of people who have left.
    pub fn was_ever_used(&self, stored: &StoredState, cluster: &TreePath) -> bool {
        !self.grants.is_empty() || recorded(stored, cluster).is_some()
    }
}

/// Returns the lines to put in force. The engine records them before any step of this plan starts.
pub fn admit(config: &AccessConfig, env: &Env, cluster: &TreePath, plan: &mut Plan) -> AdmittedGrants {
    let (earlier, mut admitted) = (recorded(&env.stored, cluster), AdmittedGrants::new());
    for (subject, grant) in &config.grants {
        let earlier = earlier.as_ref().and_then(|earlier| earlier.get(subject));
        let namespaces = match &grant.scope {
            GrantScope::Namespaces(namespaces) => Some(namespaces.clone()),
            GrantScope::WholeCluster => None,
            GrantScope::Unstated => earlier.and_then(|earlier| earlier.namespaces.clone()),
        };
        if grant.scope == GrantScope::Unstated && namespaces.is_some() {
            plan.wait(cluster, target_of(subject), &AccessWait::NamespacesDropped(subject.clone()));
        }
        let since = earlier.map_or(env.now, |earlier| earlier.since);
        admitted.insert(subject.clone(), AdmittedGrant { since, role: grant.role.clone(), namespaces });
    }
    if earlier.is_some() || !admitted.is_empty() {
        plan.last_good(cluster, RECORD, json!(admitted));
    }
    admitted
}
