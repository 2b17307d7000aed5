//! Workloads whose objects depend on what is live: Apps with a `rollout`, and TemporalWorkers.
//!
//! The query calls [`Strategy::observe`], which only reads, and then [`ObservedStrategy::decide`], which is pure. A
//! decision may serve several rounds, and holds for the time of its observation.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::BoxFuture;
use jiff::Timestamp;
use orbiter_engine::names::OrbId;
use orbiter_engine::plan::{Action, WaitKind, WaitReason};
use orbiter_kube::{ApiConnection, Detail, Discovery, ObjectAddress};
use serde_json::Value;

use crate::object::{Object, ObjectKey};

#[async_trait]
pub trait Strategy: Send + Sync {
    /// `declared` are the workload's rendered objects. After an error, nothing in the cluster is pruned.
    async fn observe(
        self: Arc<Self>,
        input: &StrategyInput<'_>,
        declared: &[Object],
    ) -> Result<Box<dyn ObservedStrategy>>;

    /// Called for a workload that is leaving until its teardown is done, even once the objects are gone.
    async fn observe_teardown(self: Arc<Self>, input: &StrategyInput<'_>) -> Result<Box<dyn ObservedTeardown>>;
}

pub trait ObservedStrategy: Send + Sync {
    fn decide(&self, declared: Vec<Object>, catalog: &Discovery) -> Result<StrategyDecision>;
}

pub trait ObservedTeardown: Send + Sync {
    fn decide(&self, catalog: &Discovery) -> Result<Teardown>;
}

pub struct StrategyInput<'a> {
    pub cluster: &'a ApiConnection,
    pub catalog: &'a Discovery,
    pub orb: &'a OrbId,
    pub now: Timestamp,
    /// The workload's namespace, or empty if the workload has left the tree.
    pub namespace: &'a str,
    /// The last stored [`StrategyDecision::state`]. It is null at first, and if the inventory was lost.
    pub state: &'a Value,
}

impl StrategyInput<'_> {
    pub async fn get(&self, key: &ObjectKey) -> Result<Option<Value>> {
        self.cluster.get(&address(key, self.catalog)?).await.with_context(|| format!("cannot read {key}"))
    }

    pub async fn list(&self, kind: &str, namespace: &str, selector: &str) -> Result<Vec<Value>> {
        let resource = self.catalog.versions(kind).first().with_context(|| not_served(kind))?;
        let listed = self.cluster.list(resource, namespace, selector, Detail::Whole).await;
        listed.with_context(|| format!("cannot list {kind}"))
    }

    /// `None` if the account may not list the kind.
    pub async fn list_if_allowed(&self, kind: &str, namespace: &str) -> Result<Option<Vec<Value>>> {
        let resource = self.catalog.versions(kind).first().with_context(|| not_served(kind))?;
        self.cluster.list_if_allowed(resource, namespace).await.with_context(|| format!("cannot list {kind}"))
    }
}

pub fn address(key: &ObjectKey, catalog: &Discovery) -> Result<ObjectAddress> {
    key.address(catalog).with_context(|| not_served(&key.kind))
}

pub fn not_served(kind: &str) -> String {
    format!("the cluster serves no {kind}; add its definition")
}

#[derive(Clone, Default)]
pub struct StrategyDecision {
    /// All objects that the workload should have now. Those that are neither here nor retained are pruned.
    pub objects: Vec<Object>,
    /// The forms that some objects will take later, stage by stage. The quota must have room for each stage.
    pub later_stages: Vec<Vec<Object>>,
    /// Objects that are not pruned.
    pub retained: BTreeSet<ObjectKey>,
    /// These run before the objects are applied, and also while those are held back, so they cannot rely on them.
    pub actions: Vec<StrategyAction>,
    /// Replaces the health of the objects.
    pub wait: Option<StrategyWait>,
    /// A few words for the workload's summary.
    pub progress: Option<String>,
    pub notices: Vec<String>,
    /// Stored in the inventory before anything else is done.
    pub state: Value,
    /// The text of the action that stores a changed `state`.
    pub state_change: Option<String>,
}

#[derive(Default)]
pub struct Teardown {
    pub actions: Vec<StrategyAction>,
    pub wait: Option<StrategyWait>,
    /// Whether the workload's objects have to stay for now.
    pub holds_objects: bool,
}

impl Teardown {
    pub fn is_done(&self) -> bool {
        self.actions.is_empty() && self.wait.is_none() && !self.holds_objects
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct StrategyWait {
    pub text: String,
    /// The code of the strategy's own reason.
    pub code: String,
    pub wait_kind: WaitKind,
    pub is_outage: bool,
}

impl StrategyWait {
    pub fn of(reason: &impl WaitReason) -> Self {
        Self {
            text: reason.to_string(),
            code: reason.as_ref().to_owned(),
            wait_kind: reason.wait_kind(),
            is_outage: reason.is_outage(),
        }
    }
}

impl AsRef<str> for StrategyWait {
    fn as_ref(&self) -> &str {
        &self.code
    }
}

/// A change other than applying the workload's objects. It must be safe to repeat.
#[derive(Clone)]
pub struct StrategyAction {
    pub action: Action,
    work: Arc<dyn Fn(ApiConnection) -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

impl StrategyAction {
    pub fn new<F>(action: Action, work: impl Fn(ApiConnection) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self { action, work: Arc::new(move |cluster| Box::pin(work(cluster))) }
    }

    pub async fn run(&self, cluster: &ApiConnection) -> Result<()> {
        (self.work)(cluster.clone()).await
    }
}
