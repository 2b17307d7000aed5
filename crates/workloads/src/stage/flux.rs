//! Finds the releases that the tree adopts from Flux, and plans their adoption. `helm::flux` says why that is no upgrade.

use futures::future::join_all;
use orbiter_engine::kind::Env;
use orbiter_engine::plan::Action;
use orbiter_kube::{ApiConnection, Discovery};

use super::WorkloadStage;
use super::compare::WorkloadState;
use super::plan::WorkloadPlanner;
use super::render::{RenderTarget, release_of};
use super::step::{ReleaseTask, WorkloadStep, WorkloadTask};
use crate::declared::WorkloadEntry;
use crate::error::WorkloadResult;
use crate::helm::flux;
use crate::helm::observe::{InstalledRelease, Releases};
use crate::helm::plan::ReadyRevision;
use crate::helm::program::{ReleaseTarget, inputs};
use crate::object::{Json, Object, ObjectRole, Scopes, marks};

impl WorkloadStage {
    /// Replaces each release that is to be adopted from Flux by what Flux has stored of it.
    pub(super) async fn find_flux_releases(
        &self,
        env: &Env,
        cluster: &ApiConnection,
        catalog: &Discovery,
        managed: &[&WorkloadEntry],
        releases: &mut Releases,
    ) {
        let mut searches = Vec::new();
        for entry in managed.iter().filter(|entry| entry.flags.adopt) {
            if let Some((id, release)) = release_of(&entry.adapted.blueprint)
                && let Some(Ok(own)) = releases.get(&id)
                && own.progress.attempt.is_none()
                && own.history.latest().is_none_or(|latest| latest.owner.is_none())
            {
                searches.push(async move {
                    let target = ReleaseTarget { id: &id, release, cache_dir: &env.cache_dir };
                    let found = self.flux_release(cluster, catalog, &target, own).await;
                    found.transpose().map(|found| (id, found))
                });
            }
        }
        let found = join_all(searches).await;
        releases.extend(found.into_iter().flatten());
    }

    async fn flux_release(
        &self,
        cluster: &ApiConnection,
        catalog: &Discovery,
        target: &ReleaseTarget<'_>,
        own: &InstalledRelease,
    ) -> WorkloadResult<Option<InstalledRelease>> {
        let ReleaseTarget { id, release, .. } = *target;
        let Some(found) = flux::find(cluster, id, &own.history, release).await? else { return Ok(None) };
        let (history, mut progress) = (&found.history, own.progress.clone());
        if found.difference.is_none()
            && let Some(latest) = history.latest()
        {
            progress.settled = Some(ReadyRevision { inputs: inputs(release), revision: latest.number });
            progress.sensitive |= release.values.is_secret();
            // Only a rendering tells which definitions are in use, and which objects hold what the chart looks up.
            let manifests = self.renderer.chart(target, Some(RenderTarget { cluster, catalog, history })).await?;
            let scopes = Scopes::new(catalog, manifests.iter());
            for object in manifests.iter().map(|manifest| Object::of_chart(manifest, &id.namespace, &scopes)) {
                if object.role == ObjectRole::Definition {
                    progress.definitions.extend(object.body.annotation(marks::DEFINITION).map(str::to_owned));
                } else if object.sensitive && !progress.sensitive && object.key.kind != "Secret" {
                    progress.looked_up.insert(object.key);
                }
            }
        }
        let installed = self.histories.load(cluster, catalog, id, &found.storage, history.clone(), progress).await?;
        Ok(Some(InstalledRelease { from_flux: Some(found), ..installed }))
    }
}

impl WorkloadPlanner<'_> {
    /// Adds the adoption of the workload's release to the step, if Flux still has it.
    pub fn adopt_from_flux(&self, workload: &WorkloadState, step: &mut WorkloadStep) {
        let Some(id) = workload.release.as_ref().map(|release| &release.id) else { return };
        let Ok(InstalledRelease { from_flux: Some(found), progress, .. }) = self.installed(id) else { return };
        let mut text = format!("adopt the release {id} from Flux");
        if found.storage != *id {
            text += &format!(", with its history in {}", found.storage.namespace);
        }
        match found.difference {
            Some(cause) => text += &format!("; an upgrade follows, since {cause}"),
            // The record comes first, since nothing shows afterwards that the release came from Flux.
            None => {
                step.record = self.records.get(workload.name()).cloned().unwrap_or_default();
                step.record.network = workload.entry.adapted.blueprint.network;
                step.record.releases.insert(id.clone(), progress.clone());
                step.tasks.push(WorkloadTask::Record);
            }
        }
        step.push(Action::safe(text), WorkloadTask::Release(ReleaseTask::AdoptFromFlux(id.clone(), found.clone())));
    }
}
