//! Reads from the cluster that Flux runs in. It uses kubectl, so that the user's kubeconfig may log in by any plugin.

use std::path::PathBuf;
use std::time::Duration;

use orbiter_engine::process;
use orbiter_workloads::helm::chart_version;
use orbiter_workloads::{Json, ObjectKey};
use serde_json::Value;

use crate::error::{CommandResult, Usage};

/// Without a kubeconfig, it finds nothing.
pub struct RunningCluster {
    kubeconfig: Option<PathBuf>,
}

impl RunningCluster {
    pub fn new(kubeconfig: Option<PathBuf>) -> Self {
        Self { kubeconfig }
    }

    pub fn is_known(&self) -> bool {
        self.kubeconfig.is_some()
    }

    /// Null if there is no such object.
    pub async fn get(&self, key: &ObjectKey) -> CommandResult<Value> {
        self.kubectl_get(&key.namespace, &["--", &key.kind, &key.name]).await
    }

    /// The chart's version in the release's deployed revision.
    pub async fn running_version(&self, storage_namespace: &str, release: &str) -> CommandResult<Option<String>> {
        let selector = format!("--selector=owner=helm,status=deployed,name={release}");
        let secrets = self.kubectl_get(storage_namespace, &[&selector, "secrets"]).await?;
        let number = |secret: &&Value| secret.label("version").and_then(|it| it.parse::<u64>().ok());
        Ok(secrets["items"].items().iter().max_by_key(number).and_then(chart_version))
    }

    async fn kubectl_get(&self, namespace: &str, arguments: &[&str]) -> CommandResult<Value> {
        let Some(kubeconfig) = &self.kubeconfig else { return Ok(Value::Null) };
        let mut command = process::command("kubectl");
        command.arg("--kubeconfig").arg(kubeconfig).args(["get", "--output=json", "--ignore-not-found"]);
        command.arg(format!("--namespace={namespace}")).args(arguments);
        let output = process::run(&mut command, &[], Duration::from_mins(1)).await;
        let output =
            output.map_err(|error| Usage(format!("cannot read the cluster: {error:#}; check --kubeconfig")))?;
        Ok(serde_json::from_slice(&output).unwrap_or_default())
    }
}
