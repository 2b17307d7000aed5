//! Runs the tasks on a Helm release other than its upgrade.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use orbiter_kube::Discovery;
use serde_json::Value;

use super::ensure::{DEFINITION_TIMEOUT, WorkloadExecutor, known_to_scrubber};
use super::inventory::WorkloadRecord;
use super::step::ReleaseTask;
use crate::helm::apply_method::{ApplyMethod, MANAGER};
use crate::helm::observe::content;
use crate::helm::plan::ReleaseId;
use crate::helm::{edit, flux, ownership, program};
use crate::object::{CRD, Json, Object, defined_kind, marks};

impl WorkloadExecutor {
    pub async fn run_on_release(
        &self,
        task: ReleaseTask,
        workload: &str,
        record: &mut WorkloadRecord,
    ) -> anyhow::Result<()> {
        match task {
            ReleaseTask::AdoptFromFlux(id, found) => flux::adopt(&self.cluster, &id, &found, &self.orb).await,
            ReleaseTask::Define(id, definitions) => self.define(&id, &definitions).await,
            ReleaseTask::Disown(id, revisions, keys) => edit::disown(&self.cluster, &id, &revisions, &keys).await,
            ReleaseTask::Repair(id, objects, progress) => {
                self.repair(&id, &objects).await?;
                record.releases.insert(id, *progress);
                self.inventory.write(&self.cluster, workload, record).await
            }
            ReleaseTask::Rollback(id, to, timeout) => {
                self.roll_back_once(&id, to, timeout, record).await?;
                self.inventory.write(&self.cluster, workload, record).await
            }
        }
    }

    pub async fn uninstall(&self, id: &ReleaseId) -> anyhow::Result<()> {
        edit::replace_removed_apis(&self.cluster, id, None).await?;
        program::uninstall(id, &self.cluster).await
    }

    pub async fn roll_back(&self, id: &ReleaseId, to: u64, timeout: Duration) -> anyhow::Result<()> {
        edit::replace_removed_apis(&self.cluster, id, Some(to)).await?;
        let manifests = program::manifests_of(id, &content(&self.cluster, id, to).await?.1)?;
        let method = ApplyMethod::of(manifests.iter().map(|manifest| &*manifest.body));
        program::rollback(id, to, method, &self.cluster, timeout).await
    }

    /// A rollback that the cluster refuses is not repeated, since each try pushes a revision out of the history.
    async fn roll_back_once(
        &self,
        id: &ReleaseId,
        to: u64,
        timeout: Duration,
        record: &mut WorkloadRecord,
    ) -> anyhow::Result<()> {
        let before = self.latest(id).await?.map(|latest| latest.number);
        let outcome = self.roll_back(id, to, timeout).await;
        let latest = self.latest(id).await?.context("the release vanished during its rollback")?;
        let progress = record.releases.entry(id.clone()).or_default();
        match outcome {
            Ok(()) => progress.roll_back(latest.number),
            // Without a new revision nothing was changed, and the cause may be temporary.
            Err(error) if Some(latest.number) == before => return Err(error),
            Err(error) => {
                // Helm leaves the revision pending if a hook fails.
                edit::mark_interrupted(&self.cluster, id, latest.number).await?;
                progress.give_up_rollback(&format!("{error:#}"));
            }
        }
        Ok(())
    }

    async fn define(&self, id: &ReleaseId, definitions: &[Object]) -> anyhow::Result<()> {
        let catalog = self.cluster.catalog().await?;
        for definition in definitions {
            let mut body = definition.placed();
            // With this label, one request lists the definitions together with the other objects of charts.
            body.put(&ownership::MANAGED_BY, "Helm");
            body.put(&["metadata", "annotations", marks::DEFINED_BY], id.to_string());
            self.apply_as_helm(definition, &body, &catalog).await.map_err(|error| {
                let advice = "correct the chart, or annotate the live object orbiter/paused=true to leave it as it is";
                anyhow!("cannot apply {} of the chart's crds folder: {error:#}; {advice}", definition.key)
            })?;
        }
        let deadline = Instant::now() + DEFINITION_TIMEOUT;
        loop {
            let catalog = self.cluster.catalog().await?;
            let Some(Object { key, .. }) = definitions.iter().find(|it| !is_in_force(it, &catalog)) else {
                return Ok(());
            };
            ensure!(Instant::now() < deadline, "the cluster does not serve what {key} defines; check its conditions");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn repair(&self, id: &ReleaseId, objects: &[Object]) -> anyhow::Result<()> {
        let (catalog, mut outcome) = (self.cluster.catalog().await?, Ok(()));
        for object in objects {
            let mut body = object.placed();
            ownership::mark(&mut body, id);
            let repaired = self.apply_as_helm(object, &body, &catalog).await;
            let advice = "undo the change by hand, or make it in the chart's values too";
            outcome =
                outcome.and(repaired.map_err(|error| anyhow!("cannot repair {}: {error:#}; {advice}", object.key)));
        }
        outcome
    }

    /// Writes under Helm's own field manager, so that its next upgrade finds the fields as it left them.
    async fn apply_as_helm(&self, object: &Object, body: &Value, catalog: &Discovery) -> anyhow::Result<()> {
        let resource = catalog.resource(&object.key.kind, object.api_version()).context("its kind is not served")?;
        let address = object.key.at(resource);
        let _secrets = known_to_scrubber(&object.key, body);
        if ApplyMethod::of([body]) == ApplyMethod::ServerSide {
            self.cluster.apply(&address, MANAGER, body).await.map(drop)
        } else if let Some(live) = self.cluster.get(&address).await? {
            let is_patched = self.cluster.patch_unchanged(&address, MANAGER, &live, body.clone()).await?;
            ensure!(is_patched, "it changed while it was being repaired");
            Ok(())
        } else {
            self.cluster.create(&address, MANAGER, body).await
        }
    }
}

/// Whether discovery lists exactly those of the definition's versions that it serves.
fn is_in_force(Object { key, body, .. }: &Object, catalog: &Discovery) -> bool {
    let is_listed = |version: &Value| {
        let api_version = format!("{}/{}", body["spec"]["group"].text(), version["name"].text());
        catalog.resource(&defined_kind(body), &api_version).is_some()
    };
    key.kind != CRD || body["spec"]["versions"].items().iter().all(|it| is_listed(it) == (it["served"] == true))
}
