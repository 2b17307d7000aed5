//! A cloud's resources other than machines (networks, rules, load balancers), and how they reach the desired state.
//!
//! A resource is created once those it refers to are ready, and deleted once none of a higher rank can refer to it.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::Tagged;
use super::journal::{RecentRequests, RequestVerb};

/// The name of a resource of which a provider has only one.
pub const MAIN: &str = "main";

/// One type of resource of one cloud.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceKind {
    /// A resource refers only to resources of a lower rank.
    pub rank: u8,
    pub noun: &'static str,
    pub tier: Tier,
    /// The type's name or path in the cloud's API.
    pub api: &'static str,
    /// The fields that are updated in place. Any other field that may change is in `fixed`, or in the name.
    pub watched: &'static [&'static str],
    /// To change one of these fields, the resource is deleted and recreated, as the cloud would not hold two at once.
    pub fixed: &'static [&'static str],
}

impl ResourceKind {
    pub const fn new(rank: u8, noun: &'static str, tier: Tier, api: &'static str) -> Self {
        Self { rank, noun, tier, api, watched: &[], fixed: &[] }
    }

    pub const fn watching(self, watched: &'static [&'static str]) -> Self {
        Self { watched, ..self }
    }

    pub const fn with_fixed(self, fixed: &'static [&'static str]) -> Self {
        Self { fixed, ..self }
    }

    /// The `watched` fields of `body`.
    pub fn watched_in(&self, body: &Value) -> Value {
        self.watched.iter().map(|field| (*field, body[field].clone())).collect()
    }

    pub fn key(&'static self, name: impl Into<String>) -> ResourceKey {
        ResourceKey { kind: self, name: name.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Must exist before a machine is created.
    Network,
    Rule,
    /// Holds the public address of endpoints, and is named after their `addressName`.
    Address,
    Balancer,
    /// Sends traffic to one machine. Named `BACKEND/MACHINE`, the latter as the cloud knows it.
    Member,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceKey {
    pub kind: &'static ResourceKind,
    pub name: String,
}

impl fmt::Display for ResourceKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.noun, self.name)
    }
}

/// A resource as the cloud lists it.
#[derive(Clone, Debug)]
pub struct CloudResource {
    pub key: ResourceKey,
    /// The value by which other resources refer to this one.
    pub id: String,
    /// The fields, in the form that requests use.
    pub body: Value,
    /// The cloud is still creating, updating or deleting the resource.
    pub is_changing: bool,
    /// The public IP address or DNS name.
    pub address: Option<String>,
    /// Only a [`Tier::Member`] has it.
    pub health: Option<TargetHealth>,
    /// `None` for a resource whose tags cannot be changed.
    pub tagged: Option<Tagged>,
    /// Why the cloud has given up creating the resource. Such a one counts as absent.
    pub fault: Option<String>,
}

/// What a load balancer says of one of its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetHealth {
    Healthy,
    /// The member fails its checks, or has not passed enough of them yet.
    Unhealthy,
    /// The member was deleted, and its connections have time to end. New ones may arrive for a while too.
    Draining,
}

impl CloudResource {
    pub fn new(key: ResourceKey, id: impl Into<String>, body: Value) -> Self {
        Self { key, id: id.into(), body, is_changing: false, address: None, health: None, tagged: None, fault: None }
    }

    pub fn is_healthy(&self) -> bool {
        self.health == Some(TargetHealth::Healthy)
    }

    pub fn is_draining(&self) -> bool {
        self.health == Some(TargetHealth::Draining)
    }
}

pub type CloudResources = BTreeMap<ResourceKey, CloudResource>;
pub type ResourceChanges = BTreeMap<ResourceKey, ResourceChange>;

struct DesiredResource {
    body: Value,
    /// The first dependency that is not ready.
    lacks: Option<ResourceKey>,
}

/// The desired resources, beside the listed ones.
pub struct Layout<'a> {
    found: &'a CloudResources,
    desired: BTreeMap<ResourceKey, DesiredResource>,
}

/// Looks up the resources that a body refers to, and records the first that is not ready.
pub struct References<'a> {
    found: &'a CloudResources,
    lacks: Option<ResourceKey>,
}

impl References<'_> {
    pub fn id(&mut self, key: &ResourceKey) -> String {
        self.after(key);
        self.found.get(key).map(|resource| resource.id.clone()).unwrap_or_default()
    }

    pub fn after_all(&mut self, keys: &[ResourceKey]) {
        for key in keys {
            self.after(key);
        }
    }

    pub fn after(&mut self, key: &ResourceKey) {
        if self.found.get(key).is_none_or(|resource| resource.is_changing) {
            self.lacks.get_or_insert_with(|| key.clone());
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ResourceChange {
    Create(Value),
    Update(Value),
    Delete,
    Wait(ResourceWait),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResourceWait {
    #[error("waits for the {0}")]
    Lacks(ResourceKey),
    #[error("to be deleted after the work on the {0}")]
    StillUsed(ResourceKey),
    #[error("the cloud is at work on it")]
    Changing,
    #[error("the load balancer drains its connections")]
    Draining,
    #[error("was asked for, and the cloud does not list it yet")]
    NotListedYet,
    #[error("is made again, as it has failed: {0}")]
    Failed(String),
    #[error("was deleted, and the cloud still lists it")]
    StillListed,
    #[error("to be recreated once all machines are listed, and no cluster is paused, orphaned or not observed")]
    Kept,
}

impl<'a> Layout<'a> {
    pub fn new(found: &'a CloudResources) -> Self {
        Self { found, desired: BTreeMap::new() }
    }

    pub fn found(&self) -> &'a CloudResources {
        self.found
    }

    pub fn add(&mut self, key: ResourceKey, body: impl FnOnce(&mut References<'_>) -> Value) -> ResourceKey {
        let mut refs = References { found: self.found, lacks: None };
        let body = body(&mut refs);
        self.desired.insert(key.clone(), DesiredResource { body, lacks: refs.lacks });
        key
    }

    /// Whether all resources that machines need are ready.
    pub fn has_network(&self) -> bool {
        let mut needed = self.desired.keys().filter(|key| key.kind.tier == Tier::Network);
        needed.all(|key| self.found.get(key).is_some_and(|resource| !resource.is_changing))
    }

    /// A listed resource that is not desired is deleted, and one with another fixed field is recreated, unless
    /// `keeps` returns true for it.
    pub fn changes(self, recent: &RecentRequests, keeps: impl Fn(&ResourceKey) -> bool) -> ResourceChanges {
        let was_asked = |key: &ResourceKey, verb| recent.get(&key.to_string()) == Some(&verb);
        let mut changes = BTreeMap::new();
        for (key, DesiredResource { body, lacks }) in &self.desired {
            let agrees = |it: &CloudResource, fields: &[&str]| fields.iter().all(|at| covers(&it.body[at], &body[at]));
            let change = match (self.found.get(key), lacks) {
                (Some(found), _) if found.is_draining() => ResourceChange::Wait(ResourceWait::Draining),
                (Some(_), _) if was_asked(key, RequestVerb::Delete) => ResourceChange::Wait(ResourceWait::StillListed),
                (Some(found), _) if found.is_changing => ResourceChange::Wait(ResourceWait::Changing),
                (None, _) if was_asked(key, RequestVerb::Create) => ResourceChange::Wait(ResourceWait::NotListedYet),
                (Some(found), _) if agrees(found, key.kind.fixed) && agrees(found, key.kind.watched) => continue,
                (_, Some(dependency)) => ResourceChange::Wait(ResourceWait::Lacks(dependency.clone())),
                (None, None) => ResourceChange::Create(body.clone()),
                (Some(found), None) if agrees(found, key.kind.fixed) => ResourceChange::Update(body.clone()),
                (Some(_), None) if !keeps(key) => ResourceChange::Delete,
                (Some(found), None) if agrees(found, key.kind.watched) => ResourceChange::Wait(ResourceWait::Kept),
                (Some(_), None) => ResourceChange::Update(body.clone()),
            };
            changes.insert(key.clone(), change);
        }
        // Go from the highest rank down, so that all possible users of a resource are known before it is looked at.
        let mut user: Option<&ResourceKey> = None;
        for (key, resource) in self.found.iter().rev() {
            if !self.desired.contains_key(key) && !keeps(key) {
                let change = match user.filter(|user| user.kind.rank > key.kind.rank) {
                    _ if resource.is_draining() => ResourceChange::Wait(ResourceWait::Draining),
                    _ if was_asked(key, RequestVerb::Delete) => ResourceChange::Wait(ResourceWait::StillListed),
                    _ if resource.is_changing => ResourceChange::Wait(ResourceWait::Changing),
                    Some(user) => ResourceChange::Wait(ResourceWait::StillUsed(user.clone())),
                    None => ResourceChange::Delete,
                };
                changes.insert(key.clone(), change);
            }
            if changes.contains_key(key) {
                user.get_or_insert(key);
            }
        }
        changes
    }
}

/// Whether `found` has every field of `desired`. Lists compare as sets, and a missing list is empty.
fn covers(found: &Value, desired: &Value) -> bool {
    match desired {
        Value::Object(fields) => fields.iter().all(|(name, field)| covers(&found[name], field)),
        Value::Array(items) => {
            let has = found.as_array().map(Vec::as_slice).unwrap_or_default();
            has.len() == items.len() && items.iter().all(|item| has.iter().any(|own| covers(own, item)))
        }
        _ => found == desired,
    }
}
