//! What a kind adapts its spec into: a blueprint, and perhaps a pilot.

use std::any::Any;
use std::sync::Arc;

use orbiter_engine::kind::Workload;
use orbiter_engine::model::Blueprint;

use crate::pilot::Pilot;

pub fn workload(summary: String, blueprint: Blueprint) -> Arc<dyn Workload> {
    Arc::new(Declared { summary, blueprint, pilot: None })
}

/// A workload whose objects depend on what is live. The blueprint holds those that are known offline.
pub fn piloted(summary: String, blueprint: Blueprint, pilot: Arc<dyn Pilot>) -> Arc<dyn Workload> {
    Arc::new(Declared { summary, blueprint, pilot: Some(pilot) })
}

pub fn pilot_of(workload: &dyn Workload) -> Option<Arc<dyn Pilot>> {
    (workload as &dyn Any).downcast_ref::<Declared>()?.pilot.clone()
}

struct Declared {
    summary: String,
    blueprint: Blueprint,
    pilot: Option<Arc<dyn Pilot>>,
}

impl Workload for Declared {
    fn summary(&self) -> String {
        self.summary.clone()
    }

    fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }
}
