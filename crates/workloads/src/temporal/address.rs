//! Finds out whether the target's pods reach Temporal at the tree's address. Orbiter's own calls go to `http`.

use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::Value;

use super::TemporalWorker;
use super::client::TemporalClient;
use super::objects::{BUILD_LABEL, WORKER_LABEL, temporal_address};
use super::replies::Poller;
use super::state::AddressTrial;
use super::transport::TemporalResult;
use crate::object::health::{ObjectHealth, condition, health};
use crate::object::{DEPLOYMENT, Json};
use crate::strategy::StrategyInput;
use crate::time::after;

/// Temporal also notes the end of a poll, which lasts up to a minute.
const LONGEST_POLL_SECONDS: u64 = 70;

impl TemporalWorker {
    pub(super) fn has_address(&self, pod: &Value) -> bool {
        temporal_address(pod) == Some(self.transport.connection.address.as_str())
    }

    /// `live` is the target's Deployment.
    pub(super) async fn read_address_trial(
        &self,
        input: &StrategyInput<'_>,
        client: &TemporalClient<'_>,
        live: &Value,
    ) -> TemporalResult<AddressTrial> {
        let (target, template) = (&self.policy.target, &live["spec"]["template"]);
        let is_ready = self.has_address(template)
            && health(DEPLOYMENT, live) == ObjectHealth::Ready
            && live["status"]["availableReplicas"].as_u64() > Some(0);
        let progress = condition(live, "Progressing", "True").filter(|_| is_ready);
        let Some(since) = progress.and_then(|it| it["lastUpdateTime"].text().parse::<Timestamp>().ok()) else {
            return Ok(AddressTrial::default());
        };
        let grace = template["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
        let old_polls_end = after(since, Duration::from_secs(grace.saturating_add(LONGEST_POLL_SECONDS)));

        // An account that may not list pods still has the proof by time.
        let selector = format!("{WORKER_LABEL}={},{BUILD_LABEL}={target}", self.names.worker);
        let pods = input.list("Pod", input.namespace, &selector).await.unwrap_or_default();
        let names: Vec<_> =
            pods.iter().filter(|pod| self.has_address(pod)).map(|pod| pod["metadata"]["name"].text()).collect();
        let queues = client.queues(target).await?;
        let by_queue = try_join_all(queues.iter().map(|queue| client.pollers(queue))).await?;
        let is_proven = if !by_queue.is_empty() && by_queue.iter().all(Option::is_none) {
            // The HTTP API can address none of the queues, so pods that stay ready are all that can be seen.
            input.now > old_polls_end
        } else {
            let is_own = |poller: &&Poller| poller.version() == Some((client.deployment, target.0.as_str()));
            by_queue.iter().flatten().flatten().filter(is_own).any(|poller| is_new(poller, &names, old_polls_end))
        };
        Ok(AddressTrial { ready_since: Some(since), is_proven })
    }
}

/// Whether the poller runs in one of `pods`, and not in a replaced one that Temporal still remembers. The SDKs'
/// default identity has the pod's name. A worker with another identity is known by the time of its poll.
fn is_new(poller: &Poller, pods: &[&str], old_polls_end: Timestamp) -> bool {
    pods.iter().any(|pod| poller.identity.contains(*pod)) || poller.last_access_time > Some(old_polls_end)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_poller_of_a_replaced_pod_proves_nothing() {
        let proves = |identity: &str, time: &str| {
            let poller = json!({"identity": identity, "lastAccessTime": format!("2030-01-01T{time}:00.5Z")});
            is_new(&serde_json::from_value(poller).unwrap(), &["orders-new"], "2030-01-01T12:00:00Z".parse().unwrap())
        };
        assert!(proves("1@orders-new", "11:59") && proves("custom", "12:01"));
        assert!(!proves("1@orders-old", "11:59") && !proves("custom", "11:59"));
    }
}
