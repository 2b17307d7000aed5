//! The calls that concern one worker deployment. Only Temporal's own "not found" reads as absent.

use http::Method;
use orbiter_engine::secret::Content;
use orbiter_kube::ApiConnection;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::replies::{Described, DescribedQueue, DescribedRun, DescribedVersion, Poller};
use super::state::{BuildId, TaskQueue, WorkerDeployment, WorkflowOutcome};
use super::transport::{ErrorReply, TemporalError, TemporalResult, TemporalTransport};
use crate::object::Json;

const DEPLOYMENTS: &str = "worker-deployments";
const VERSIONS: &str = "worker-deployment-versions";
const GATE_TIMEOUT: &str = "3600s";

pub struct TemporalClient<'a> {
    pub transport: &'a TemporalTransport,
    pub cluster: &'a ApiConnection,
    pub deployment: &'a str,
    pub identity: &'a str,
}

pub struct GateRun<'a> {
    pub id: &'a str,
    pub workflow: &'a str,
    pub queue: &'a str,
    pub build: &'a BuildId,
    pub input: Option<&'a Content>,
}

impl TemporalClient<'_> {
    pub async fn describe(&self) -> TemporalResult<Option<WorkerDeployment>> {
        Ok(self.get::<Described>(&[DEPLOYMENTS, self.deployment], &[]).await?.map(WorkerDeployment::from))
    }

    pub async fn queues(&self, build: &BuildId) -> TemporalResult<Vec<TaskQueue>> {
        let version: Option<DescribedVersion> = self.get(&[VERSIONS, self.deployment, &build.0], &[]).await?;
        Ok(version.unwrap_or_default().version_task_queues)
    }

    /// `None` for a queue that the HTTP API cannot address.
    pub async fn pollers(&self, queue: &TaskQueue) -> TemporalResult<Option<Vec<Poller>>> {
        if queue.name.contains('/') {
            return Ok(None);
        }
        let described: Option<DescribedQueue> =
            self.get(&["task-queues", &queue.name], &[("taskQueueType", &queue.r#type)]).await?;
        Ok(Some(described.unwrap_or_default().pollers))
    }

    pub async fn outcome(&self, id: &str) -> TemporalResult<Option<WorkflowOutcome>> {
        Ok(self.get::<DescribedRun>(&["workflows", id], &[]).await?.map(WorkflowOutcome::from))
    }

    pub async fn start(&self, run: GateRun<'_>) -> anyhow::Result<()> {
        let version = json!({"deploymentName": self.deployment, "buildId": run.build});
        let mut body = json!({
            "workflowType": {"name": run.workflow},
            "taskQueue": {"name": run.queue},
            "identity": self.identity,
            // Temporal treats a second request with the same id as a repetition of the first.
            "requestId": crate::memo::digest([run.id]),
            "workflowExecutionTimeout": GATE_TIMEOUT,
            "workflowIdReusePolicy": "WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE",
            "versioningOverride": {"pinned": {"behavior": "PINNED_OVERRIDE_BEHAVIOR_PINNED", "version": version}},
        });
        if let Some(input) = run.input {
            body["input"] = json!([serde_json::from_slice::<Value>(input.expose())?]);
        }
        self.transport.send(self.cluster, Method::POST, &["workflows", run.id], &[], Some(&body)).await?;
        Ok(())
    }

    /// With no build, new workflows go to the workers without a version.
    pub async fn set_current(&self, observed: &WorkerDeployment, build: Option<&BuildId>) -> anyhow::Result<()> {
        let body = json!({"buildId": build.map_or("", |build| &build.0)});
        self.write("set-current-version", &self.claim(observed).await?, body).await.map(drop)
    }

    pub async fn set_ramp(&self, observed: &WorkerDeployment, ramp: Option<(&BuildId, u8)>) -> anyhow::Result<()> {
        let (build, percentage) = ramp.map_or(("", 0), |(build, percentage)| (&build.0, percentage));
        let body = json!({"buildId": build, "percentage": percentage});
        self.write("set-ramping-version", &self.claim(observed).await?, body).await.map(drop)
    }

    pub async fn release(&self, observed: &WorkerDeployment) -> anyhow::Result<()> {
        self.write("set-manager", &observed.token, json!({"managerIdentity": ""})).await.map(drop)
    }

    pub async fn delete_version(&self, build: &BuildId) -> TemporalResult<()> {
        self.delete(&[VERSIONS, self.deployment, &build.0]).await
    }

    pub async fn delete_deployment(&self) -> anyhow::Result<()> {
        Ok(self.delete(&[DEPLOYMENTS, self.deployment]).await?)
    }

    /// Becomes the manager if there is none, and returns the token for the next write.
    async fn claim(&self, observed: &WorkerDeployment) -> anyhow::Result<String> {
        match observed.manager {
            Some(_) => Ok(observed.token.clone()),
            None => self.write("set-manager", &observed.token, json!({"self": true})).await,
        }
    }

    async fn write(&self, verb: &str, token: &str, mut body: Value) -> anyhow::Result<String> {
        (body["identity"], body["conflictToken"]) = (self.identity.into(), token.into());
        let path = [DEPLOYMENTS, self.deployment, verb];
        let reply = self.transport.send(self.cluster, Method::POST, &path, &[], Some(&body)).await?;
        Ok(reply["conflictToken"].text().to_owned())
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, &str)]) -> TemporalResult<Option<T>> {
        let reply = unless_absent(self.transport.send(self.cluster, Method::GET, path, query, None).await)?;
        reply.map(serde_json::from_value).transpose().map_err(|_| ErrorReply::unreadable().into())
    }

    async fn delete(&self, path: &[&str]) -> TemporalResult<()> {
        let query = [("identity", self.identity)];
        unless_absent(self.transport.send(self.cluster, Method::DELETE, path, &query, None).await).map(drop)
    }
}

fn unless_absent(reply: TemporalResult<Value>) -> TemporalResult<Option<Value>> {
    match reply {
        Err(TemporalError::Reply(error)) if error.is_absent => Ok(None),
        reply => reply.map(Some),
    }
}
