//! Has the strategies of a cluster's workloads observe and decide, side by side.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use orbiter_engine::kind::Env;
use orbiter_kube::{ApiConnection, Discovery};
use serde_json::Value;

use super::inventory::Records;
use super::order;
use super::render::RenderedObjects;
use crate::declared::AdaptedWorkloads;
use crate::error::{WorkloadError, WorkloadResult};
use crate::object::Object;
use crate::rollout::{self, RolloutCleanup};
use crate::strategy::{ObservedTeardown, Strategy, StrategyDecision, StrategyInput};

/// By workload. The objects of each are taken out of it.
pub type Decisions = BTreeMap<String, StrategyDecision>;
pub type ObservedTeardowns = BTreeMap<String, WorkloadResult<Box<dyn ObservedTeardown>>>;

pub struct StrategyObserver<'a> {
    pub env: &'a Env,
    pub cluster: &'a ApiConnection,
    pub catalog: &'a Discovery,
    pub set: &'a AdaptedWorkloads,
    pub records: &'a Records,
}

impl StrategyObserver<'_> {
    fn input(&self, name: &str) -> StrategyInput<'_> {
        StrategyInput {
            cluster: self.cluster,
            catalog: self.catalog,
            orb: &self.env.owner.id,
            now: self.env.now,
            namespace: order::entry(self.set, name).map_or("", |entry| &entry.adapted.blueprint.namespace),
            state: self.records.get(name).map_or(&Value::Null, |record| &record.strategy_state),
        }
    }

    /// Gives each workload that has a strategy the objects that it should have now, or else the strategy's error.
    pub async fn decide(&self, rendered: &mut RenderedObjects) -> Decisions {
        let reads: Vec<_> = rendered.iter_mut().map(|(name, objects)| self.decide_one(name, objects)).collect();
        join_all(reads).await.into_iter().flatten().collect()
    }

    async fn decide_one(
        &self,
        name: &str,
        objects: &mut WorkloadResult<Vec<Object>>,
    ) -> Option<(String, StrategyDecision)> {
        let (entry, input) = (order::entry(self.set, name)?, self.input(name));
        let strategy: Arc<dyn Strategy> = match entry.adapted.strategy.clone() {
            Some(strategy) => strategy,
            None if rollout::is_under_way(input.state) => Arc::new(RolloutCleanup),
            None => return None,
        };
        let declared = std::mem::take(objects.as_mut().ok()?);
        let decided = strategy.observe(&input, &declared).await.and_then(|it| it.decide(declared, self.catalog));
        let mut decision = decided.map_err(|error| *objects = Err(error.into())).ok()?;
        *objects = Ok(std::mem::take(&mut decision.objects));
        Some((name.to_owned(), decision))
    }

    /// Observes each workload that had a strategy, and is to be destroyed or has left the tree.
    pub async fn teardowns(&self) -> ObservedTeardowns {
        let mut reads = Vec::new();
        for (name, record) in self.records {
            let entry = order::entry(self.set, name);
            if record.has_strategy && entry.is_none_or(|entry| entry.flags.destroy) {
                let strategy =
                    entry.and_then(|it| it.adapted.strategy.clone()).unwrap_or_else(|| Arc::new(RolloutCleanup));
                reads.push(async move {
                    let input = self.input(name);
                    let observed = strategy.observe_teardown(&input).await;
                    (name.clone(), observed.map_err(WorkloadError::from))
                });
            }
        }
        join_all(reads).await.into_iter().collect()
    }
}
