//! Runs a step without the engine.

use std::sync::Arc;

use async_trait::async_trait;
use orbiter_engine::memory::{Acquired, Change, Memory, Store};
use orbiter_engine::plan::StepContext;

/// For a step that records nothing. One that does panics.
pub fn context() -> StepContext {
    StepContext::new(Arc::new(NoStore), drop)
}

struct NoStore;

#[async_trait]
impl Store for NoStore {
    fn memory(&self) -> Arc<Memory> {
        unreachable!()
    }

    async fn refresh(&self) -> anyhow::Result<bool> {
        unreachable!()
    }

    async fn acquire(&self, _: &str, _: Change) -> anyhow::Result<Acquired> {
        unreachable!()
    }

    async fn change(&self, _: &str, _: Change) -> anyhow::Result<()> {
        unreachable!()
    }

    async fn release(&self, _: &str, _: Change) -> anyhow::Result<()> {
        unreachable!()
    }

    async fn lease_lost(&self) -> String {
        unreachable!()
    }
}
