//! Reads a worker's Deployments, and asks Temporal only what this round's decision can need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use futures::future::try_join_all;
use jiff::Timestamp;
use orbiter_engine::secret::Content;
use serde_json::Value;

use super::TemporalWorker;
use super::client::TemporalClient;
use super::objects::{self, BUILD_LABEL, WORKER_LABEL, WORKLOAD};
use super::state::{Build, BuildId, ObservedWorker, TargetVersion, VersionState, WorkflowRun};
use super::transport::TemporalResult;
use crate::object::health::{condition, health};
use crate::object::{DEPLOYMENT, Json, Object, ObjectKey, is_terminating, marks};
use crate::strategy::{ObservedStrategy, ObservedTeardown, Strategy, StrategyInput};

pub struct WorkerObservation {
    pub worker: Arc<TemporalWorker>,
    pub identity: String,
    pub now: Timestamp,
    /// The live Deployments.
    pub builds: BTreeMap<BuildId, Value>,
    /// Deployments made under another name or for another namespace, about which Temporal's answers say nothing.
    pub strays: Vec<Value>,
    /// An error if Temporal could not be read.
    pub state: TemporalResult<ObservedWorker>,
    /// Read only while the gate has a run to start.
    pub gate_input: Option<Content>,
}

#[async_trait]
impl Strategy for TemporalWorker {
    async fn observe(
        self: Arc<Self>,
        input: &StrategyInput<'_>,
        declared: &[Object],
    ) -> Result<Box<dyn ObservedStrategy>> {
        let mut observed = self.clone().read_builds(input).await?;
        observed.state = self.read_rollout(input, &observed.identity, &observed.builds).await;
        if let Ok(state) = &mut observed.state {
            observed.gate_input = self.read_gate_input(input, declared, &mut state.candidate).await?;
        }
        Ok(Box::new(observed))
    }

    async fn observe_teardown(self: Arc<Self>, input: &StrategyInput<'_>) -> Result<Box<dyn ObservedTeardown>> {
        let mut observed = self.clone().read_builds(input).await?;
        if !observed.builds.is_empty() {
            let client = self.client(input.cluster, &observed.identity);
            observed.state = read_versions(&client, &observed.builds, |_, _| true).await;
        }
        if let Ok(state) = &mut observed.state {
            state.strays = observed.strays.iter().map(|live| ObjectKey::listed(DEPLOYMENT, live)).collect();
        }
        Ok(Box::new(observed))
    }
}

impl TemporalWorker {
    /// Reads the cluster alone.
    async fn read_builds(self: Arc<Self>, input: &StrategyInput<'_>) -> Result<WorkerObservation> {
        let (mut builds, mut strays) = (BTreeMap::new(), Vec::new());
        for live in input.list(DEPLOYMENT, "", &format!("{}={},{BUILD_LABEL}", marks::ORB, input.orb)).await? {
            let is_here = live["metadata"]["namespace"] == input.namespace
                && live.label(WORKER_LABEL) == Some(&self.names.worker)
                && objects::temporal_namespace(&live) == Some(&self.transport.connection.namespace);
            // Anyone can copy labels, but only what Orbiter applied has this mark.
            if live.annotation(marks::APPLIED).is_none() || is_terminating(&live) {
                continue;
            } else if is_here {
                builds.insert(BuildId(live.label(BUILD_LABEL).unwrap_or_default().to_owned()), live);
            } else if live.annotation(WORKLOAD) == Some(&self.names.workload) {
                strays.push(live);
            }
        }
        let (identity, state) = (self.identity(input.orb), Ok(ObservedWorker::default()));
        Ok(WorkerObservation { worker: self, identity, now: input.now, builds, strays, state, gate_input: None })
    }

    async fn read_rollout(
        &self,
        input: &StrategyInput<'_>,
        identity: &str,
        builds: &BTreeMap<BuildId, Value>,
    ) -> TemporalResult<ObservedWorker> {
        let (client, target) = (self.client(input.cluster, identity), &self.policy.target);
        let is_due = |id: &BuildId, state: VersionState| {
            id != target && self.policy.sunset.deletion(state).is_some_and(|time| input.now > time)
        };
        let mut observed = read_versions(&client, builds, is_due).await?;
        let former = builds.iter().filter(|(id, live)| *id != target && !self.has_address(&live["spec"]["template"]));
        observed.at_former_address = former.map(|(id, _)| id.clone()).collect();
        if observed.at_former_address.iter().any(|id| observed.state(id) != VersionState::NotRegistered)
            && let Some(live) = builds.get(target)
        {
            observed.address = self.read_address_trial(input, &client, live).await?;
        }
        if matches!(observed.state(target), VersionState::Current | VersionState::NotRegistered) {
            return Ok(observed);
        }
        let mut candidate = TargetVersion { queues: client.queues(target).await?, ..TargetVersion::default() };
        if observed.deployment.as_ref().is_some_and(|deployment| deployment.current.is_none()) {
            let pollers = try_join_all(candidate.queues.iter().map(|queue| client.pollers(queue))).await?;
            // A queue whose pollers cannot be read counts as having such workers, since a ramp is the safer choice.
            candidate.has_unversioned_workers =
                pollers.iter().flatten().all(|pollers| pollers.iter().any(|poller| poller.version().is_none()));
        }
        if let Some(gate) = &self.gate {
            for queue in candidate.workflow_queues().cloned().collect::<Vec<_>>() {
                let id = gate.run_id(client.deployment, target, &queue, input.now);
                if let Some(outcome) = client.outcome(&id).await? {
                    candidate.runs.insert(queue, WorkflowRun { id, outcome });
                }
            }
        }
        Ok(ObservedWorker { candidate, ..observed })
    }

    async fn read_gate_input(
        &self,
        input: &StrategyInput<'_>,
        declared: &[Object],
        candidate: &mut TargetVersion,
    ) -> Result<Option<Content>> {
        let lacks_run = candidate.workflow_queues().any(|queue| !candidate.runs.contains_key(queue));
        let (Some(gate), true) = (&self.gate, lacks_run) else { return Ok(None) };
        let source = match gate.input.source().map(|key| (key, declared.iter().find(|it| it.key == *key))) {
            // The gate starts before the workload's own Secret is applied.
            Some((_, Some(own))) => Some(Value::clone(&own.body)),
            Some((key, None)) => input.get(key).await?,
            None => None,
        };
        let resolved = gate.input.resolve(source.as_ref());
        candidate.lacks_input = resolved.as_ref().err().cloned();
        Ok(resolved.unwrap_or_default())
    }
}

/// `is_due` says which builds are about to be deleted. Only their pollers are read.
async fn read_versions(
    client: &TemporalClient<'_>,
    builds: &BTreeMap<BuildId, Value>,
    is_due: impl Fn(&BuildId, VersionState) -> bool,
) -> TemporalResult<ObservedWorker> {
    let builds = builds.iter().map(|(id, live)| (id.clone(), build(live))).collect();
    let observed = ObservedWorker { builds, deployment: client.describe().await?, ..ObservedWorker::default() };
    let mut polled = BTreeSet::new();
    for (id, build) in &observed.builds {
        let state = observed.state(id);
        let may_go = build.is_stopped() && state != VersionState::NotRegistered && is_due(id, state);
        if may_go && is_polled(client, id).await? {
            polled.insert(id.clone());
        }
    }
    Ok(ObservedWorker { polled, ..observed })
}

async fn is_polled(client: &TemporalClient<'_>, id: &BuildId) -> TemporalResult<bool> {
    let queues = client.queues(id).await?;
    let pollers = try_join_all(queues.iter().map(|queue| client.pollers(queue))).await?;
    Ok(pollers.iter().flatten().flatten().any(|poller| poller.version() == Some((client.deployment, &id.0))))
}

pub fn build(live: &Value) -> Build {
    let count = |key: &str| live["status"][key].as_u64().unwrap_or(0);
    let is_observed = Some(count("observedGeneration")) >= live["metadata"]["generation"].as_u64();
    // Kubernetes also calls a Deployment of no pods available.
    let has_pods = is_observed && count("availableReplicas") > 0;
    let available = if has_pods { condition(live, "Available", "True") } else { None };
    Build {
        replicas: live["spec"]["replicas"].as_u64().unwrap_or(1),
        pods: count("replicas"),
        available: available.map(|it| it["lastTransitionTime"].text().parse().unwrap_or_default()),
        health: health(DEPLOYMENT, live),
        is_paused: marks::is_paused(live),
    }
}
