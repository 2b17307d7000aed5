//! Carries out the planner's changes. A routing change bears the observed token, so it never undoes a person's.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use orbiter_engine::secret::Content;
use orbiter_kube::{ApiConnection, ObjectAddress};
use serde_json::json;

use super::TemporalWorker;
use super::client::{GateRun, TemporalClient};
use super::plan::TemporalChange;
use super::state::VersionState::{Drained, Inactive, NotRegistered};
use super::state::{BuildId, WorkerDeployment};
use super::transport::TemporalError;
use crate::object::marks;
use crate::strategy::StrategyAction;

pub struct TemporalExecutor {
    pub worker: Arc<TemporalWorker>,
    pub identity: String,
    pub deployment: WorkerDeployment,
    /// Each build's Deployment, with its uid.
    pub builds: BTreeMap<BuildId, (ObjectAddress, String)>,
    pub gate_input: Option<Content>,
    pub now: Timestamp,
}

impl TemporalExecutor {
    pub fn actions(self, changes: Vec<TemporalChange>) -> Vec<StrategyAction> {
        let this = Arc::new(self);
        let to_action = |change: TemporalChange| {
            let this = this.clone();
            StrategyAction::new(change.action(), move |cluster| {
                let (this, change) = (this.clone(), change.clone());
                async move {
                    this.run(&cluster, &change).await.map_err(|error| {
                        let (action, name) = (change.action().text, &this.worker.names.in_temporal);
                        anyhow!("cannot {action}: {error:#}; see `temporal worker deployment describe --name {name}`")
                    })
                }
            })
        };
        changes.into_iter().map(to_action).collect()
    }

    async fn run(&self, cluster: &ApiConnection, change: &TemporalChange) -> anyhow::Result<()> {
        let (client, observed) = (self.worker.client(cluster, &self.identity), &self.deployment);
        match change {
            TemporalChange::StartGate { build, queue } => {
                let gate = self.worker.gate.as_ref().context("there is no gate")?;
                let id = &gate.run_id(client.deployment, build, queue, self.now);
                let input = self.gate_input.as_ref();
                client.start(GateRun { id, workflow: &gate.workflow, queue, build, input }).await
            }
            TemporalChange::Ramp(build, percentage) => client.set_ramp(observed, Some((build, *percentage))).await,
            TemporalChange::ClearRamp => client.set_ramp(observed, None).await,
            TemporalChange::MakeCurrent(build) => client.set_current(observed, Some(build)).await,
            TemporalChange::UnsetCurrent => client.set_current(observed, None).await,
            TemporalChange::ReleaseManager => client.release(observed).await,
            TemporalChange::DeleteVersion(build) => Ok(client.delete_version(build).await?),
            TemporalChange::DeleteWorkerDeployment => client.delete_deployment().await,
            TemporalChange::Stop(build) => {
                let (address, uid) = self.address(build)?;
                let patch = json!({"metadata": {"uid": uid}, "spec": {"replicas": 0}});
                cluster.patch(address, marks::MANAGER, &patch).await
            }
            TemporalChange::Remove(build) => {
                let (address, uid) = self.address(build)?;
                if self.try_delete_version(&client, build).await? {
                    cluster.delete(address, Some(uid)).await
                } else {
                    Ok(())
                }
            }
        }
    }

    /// Deletes the version where Temporal allows it. False if the build has come back into use.
    async fn try_delete_version(&self, client: &TemporalClient<'_>, build: &BuildId) -> anyhow::Result<bool> {
        match client.delete_version(build).await {
            // A version that cannot be deleted must not stop later rollouts. Temporal drops the oldest when it needs
            // room.
            Err(TemporalError::Reply(reply)) if reply.is_final => {
                let state = client.describe().await?.map(|deployment| deployment.state(build));
                Ok(matches!(state, Some(Drained { .. } | Inactive { .. } | NotRegistered)))
            }
            Err(error) => Err(error.into()),
            Ok(()) => Ok(true),
        }
    }

    fn address(&self, build: &BuildId) -> anyhow::Result<&(ObjectAddress, String)> {
        self.builds.get(build).context("it has no Deployment")
    }
}
