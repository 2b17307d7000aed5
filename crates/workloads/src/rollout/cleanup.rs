//! An app that has lost its `rollout` gets its traffic back only once its stable Deployment has its size. No I/O.

use serde_json::json;

use super::config::DEADLINE;
use super::edit::RolloutEdit;
use super::plan::{ObservedCleanup, Transition, has_pods};
use super::reason::RolloutWait;
use super::record::{RolloutPhase, RolloutRecord};
use super::route::CanaryTraffic;
use super::routing::Routing;
use crate::object::{Object, ObjectKey, marks};
use crate::time::after;

pub fn scale_back(key: ObjectKey, size: u64) -> RolloutEdit {
    let text = format!("scale {key} back to {size} pods");
    RolloutEdit::Patch { key, text, patch: json!({"spec": {"replicas": size}}) }
}

impl ObservedCleanup {
    /// The next transition, and the edit that restores the size. `None` if the traffic may return, or has to.
    pub(super) fn await_stable(
        &self,
        record: &mut RolloutRecord,
        routing: &Routing,
        declared: &[Object],
    ) -> Option<(Transition, Option<RolloutEdit>)> {
        let own = declared.iter().find(|object| record.app.as_ref() == Some(&object.key))?;
        let (attempt, live) = (record.attempt.as_mut()?, self.stable.as_ref()?);
        let most = own.body["spec"]["replicas"].as_u64().unwrap_or(u64::MAX).min(routing.autoscalers.most_replicas());
        let size = attempt.stable_replicas.min(most);
        let replicas = live["spec"]["replicas"].as_u64().unwrap_or(1);
        let available = live["status"]["availableReplicas"].as_u64().unwrap_or(0).min(replicas);
        if available >= size || routing.current() == CanaryTraffic::NONE || !has_pods(self.copy.as_ref()) {
            return None;
        }
        let next = match attempt.phase {
            RolloutPhase::Returning | RolloutPhase::Draining => return None,
            RolloutPhase::Resizing if self.now > after(attempt.since, DEADLINE) => return None,
            RolloutPhase::Resizing => {
                let cause =
                    format!("the Deployment {} is not ready: {available} of {size} pods are available", own.key.name);
                Transition::Wait(RolloutWait::Expecting(cause))
            }
            _ => {
                attempt.enter(RolloutPhase::Resizing, self.now);
                Transition::Changed(format!("withdraw revision {} once {} has its size", attempt.revision.id, own.key))
            }
        };
        Some((next, (replicas < size && !marks::is_paused(live)).then(|| scale_back(own.key.clone(), size))))
    }
}
