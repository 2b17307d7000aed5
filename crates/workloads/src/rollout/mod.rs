//! `App.spec.rollout`: a new revision runs as a copy beside the stable Deployment, and gets its traffic step by step.
//!
//! `observe` reads. `plan` advances the stored `record`, and `decide` derives the objects and the route edits from it.

mod adapt;
mod autoscalers;
mod check;
mod cleanup;
mod config;
mod decide;
mod edit;
mod objects;
mod observe;
mod outage;
mod plan;
mod ports;
mod reason;
mod record;
pub mod route;
mod routing;
mod spec;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use adapt::strategy;
use anyhow::{Context, Result};
use async_trait::async_trait;
pub use config::RolloutConfig;
use objects::AppObjects;
pub(crate) use ports::PORT_NAME;
use record::RolloutRecord;
use serde_json::Value;
pub use spec::Spec;

use crate::object::{DEPLOYMENT, Object};
use crate::strategy::{ObservedStrategy, ObservedTeardown, Strategy, StrategyInput};

/// Whether a workload's stored strategy state is that of a rollout which has not ended.
pub fn is_under_way(state: &Value) -> bool {
    RolloutRecord::read(state).attempt.is_some()
}

#[async_trait]
impl Strategy for RolloutConfig {
    async fn observe(
        self: Arc<Self>,
        input: &StrategyInput<'_>,
        declared: &[Object],
    ) -> Result<Box<dyn ObservedStrategy>> {
        let mut record = RolloutRecord::read(input.state);
        let is_same_app = declared.iter().any(|object| record.app.as_ref() == Some(&object.key));
        if !is_same_app && record.attempt.is_some() {
            return Ok(Box::new(observe::cleanup(input).await?));
        } else if !is_same_app {
            record = RolloutRecord::default();
        }
        let find = |kind: &str| declared.iter().find(|object| object.key.kind == kind).cloned().context("not an app");
        let app = AppObjects { deployment: find(DEPLOYMENT)?, service: find("Service")? };
        Ok(Box::new(observe::rollout(input, self, app, record).await?))
    }

    async fn observe_teardown(self: Arc<Self>, input: &StrategyInput<'_>) -> Result<Box<dyn ObservedTeardown>> {
        Ok(Box::new(observe::cleanup(input).await?))
    }
}

/// The strategy of a workload that has lost its `rollout`, or has left the tree, in the middle of a rollout.
pub struct RolloutCleanup;

#[async_trait]
impl Strategy for RolloutCleanup {
    async fn observe(self: Arc<Self>, input: &StrategyInput<'_>, _: &[Object]) -> Result<Box<dyn ObservedStrategy>> {
        Ok(Box::new(observe::cleanup(input).await?))
    }

    async fn observe_teardown(self: Arc<Self>, input: &StrategyInput<'_>) -> Result<Box<dyn ObservedTeardown>> {
        Ok(Box::new(observe::cleanup(input).await?))
    }
}
