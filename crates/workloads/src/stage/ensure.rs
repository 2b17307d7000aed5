//! Runs one step. Each task is safe to repeat, and none waits for pods.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures::{StreamExt, stream};
use orbiter_engine::names::OrbId;
use orbiter_engine::plan::StepContext;
use orbiter_engine::secret::Secret;
use orbiter_kube::{ApiConnection, Discovery, ObjectAddress};
use parking_lot::Mutex;
use serde_json::Value;

use super::drift;
use super::inventory::{WorkloadInventory, WorkloadRecord};
use super::step::{ReleaseUpgrade, WorkloadStep, WorkloadTask};
use crate::helm::edit::{mark_interrupted, replace_removed_apis};
use crate::helm::observe::{INCOMPLETE, revisions};
use crate::helm::plan::{ReleaseId, ReleaseRevision};
use crate::helm::program::{Helm, ReleaseTarget};
use crate::object::{CRD, Json, Object, ObjectKey, ObjectRole, Scopes, managers, marks, pod_spec, secret_address};
use crate::rollout::route;

/// Fewer requests than the client allows at once, which leaves room for queries.
const AT_ONCE: usize = 12;
const MOST_CONFLICTS: usize = 20;
pub const DEFINITION_TIMEOUT: Duration = Duration::from_secs(30);

pub struct WorkloadExecutor {
    pub cluster: ApiConnection,
    pub inventory: WorkloadInventory,
    pub helm: Arc<Helm>,
    pub cache_dir: PathBuf,
    pub orb: OrbId,
}

impl WorkloadExecutor {
    pub async fn run(&self, step: WorkloadStep, context: &StepContext) -> anyhow::Result<()> {
        use WorkloadTask::*;
        let (WorkloadStep { workload, mut record, tasks, .. }, cluster) = (step, &self.cluster);
        for task in tasks {
            match task {
                Record => self.inventory.write(cluster, &workload, &record).await?,
                DropRecord(name) => self.inventory.write(cluster, &name, &WorkloadRecord::default()).await?,
                SaveOriginal(key, address) => self.save_original(&key, &address).await?,
                RestoreObject(key, address) => self.restore_object(&key, address).await?,
                RestoreRelease(id, revision) => self.restore_release(&id, revision).await?,
                DropOriginals(keys) => self.drop_originals(&keys).await?,
                PrepareManagers { object, address, is_autoscaled } => {
                    self.prepare_managers(&object, &address, is_autoscaled).await?;
                }
                DryRun(object, address, body) => {
                    if let Some(error) = cluster.dry_run_refusal(&address, marks::MANAGER, &body).await {
                        bail!(explain_refusal(&object, &error));
                    }
                }
                Apply(objects, catalog) => self.apply(objects, catalog, context).await?,
                Patch(address, patch) => cluster.patch(&address, marks::MANAGER, &patch).await?,
                PatchUnchanged(address, metadata, patch) => {
                    cluster.patch_unchanged(&address, marks::MANAGER, &metadata, patch).await?;
                }
                Strategy(action) => action.run(cluster).await?,
                Delete(objects) => {
                    all(objects.iter().map(|(address, uid)| self.delete(address, uid)).collect()).await?
                }
                Recover(id, revision) => mark_interrupted(cluster, &id, revision).await?,
                Uninstall(id) => self.uninstall(&id).await?,
                Upgrade(upgrade) => self.upgrade(&upgrade, &workload, &mut record, context).await?,
                Release(task) => self.run_on_release(task, &workload, &mut record).await?,
            }
        }
        Ok(())
    }

    async fn upgrade(
        &self,
        ReleaseUpgrade { id, release, method, protected, secrets }: &ReleaseUpgrade,
        workload: &str,
        record: &mut WorkloadRecord,
        context: &StepContext,
    ) -> anyhow::Result<()> {
        let target = ReleaseTarget { id, release, cache_dir: &self.cache_dir };
        replace_removed_apis(&self.cluster, id, None).await?;
        self.check_protected(&target, protected).await?;
        let mut labels = vec![(marks::ORB, self.orb.as_str())];
        if self.latest(id).await?.is_some_and(|latest| latest.is_incomplete) {
            labels.push((INCOMPLETE, "null"));
        }
        context.progress("helm is applying the chart and running its hooks");
        let upgraded = self.helm.upgrade(&target, *method, &self.cluster, &labels).await;
        let progress = record.releases.entry(id.clone()).or_default();
        if let Err(error) = upgraded {
            // Without a failed revision nothing was changed, and the cause may be temporary.
            let failed = self.latest(id).await?.filter(|latest| latest.status == "failed").map(|it| it.number);
            let Some(number) = failed.filter(|it| progress.attempt.as_ref().is_some_and(|at| at.revision == *it))
            else {
                bail!("{error:#}; correct the chart, its values or the objects in its way");
            };
            progress.set_failure(Some(format!("revision {number} failed: {error:#}")));
        } else {
            let reproducible = self.reproducible(secrets).await?;
            if reproducible == progress.reproducible {
                return Ok(());
            }
            progress.reproducible = reproducible;
        }
        self.inventory.write(&self.cluster, workload, record).await
    }

    async fn delete(&self, address: &ObjectAddress, uid: &str) -> anyhow::Result<()> {
        let deleted = self.cluster.delete(address, Some(uid)).await;
        deleted.with_context(|| format!("cannot delete {}/{}", address.resource.plural, address.name))
    }

    /// The Secrets that came out of Helm's own rendering as they did out of the plan's, and so hold nothing random.
    async fn reproducible(&self, secrets: &[Object]) -> anyhow::Result<BTreeSet<ObjectKey>> {
        let mut keys = BTreeSet::new();
        for Object { key, body, .. } in secrets {
            let live = self.cluster.get(&secret_address(&key.namespace, &key.name)).await?;
            if live.is_some_and(|live| body["data"].pairs().all(|(name, value)| live["data"][name] == *value)) {
                keys.insert(key.clone());
            }
        }
        Ok(keys)
    }

    pub async fn latest(&self, id: &ReleaseId) -> anyhow::Result<Option<ReleaseRevision>> {
        Ok(revisions(&self.cluster, &[id.clone()].into()).await?.get(id).and_then(|history| history.latest().cloned()))
    }

    /// A chart that uses `lookup` may render differently now than it did for the plan.
    async fn check_protected(&self, target: &ReleaseTarget<'_>, protected: &[ObjectKey]) -> anyhow::Result<()> {
        if protected.is_empty() {
            return Ok(());
        }
        let (manifests, catalog) = (self.helm.dry_run(target, &self.cluster).await?, Discovery::default());
        let scopes = Scopes::new(&catalog, std::iter::empty());
        let objects = manifests.iter().map(|manifest| Object::of_chart(manifest, &target.id.namespace, &scopes));
        let keys: Vec<_> = objects.filter(|object| object.role == ObjectRole::Chart).map(|object| object.key).collect();
        if let Some(key) = protected.iter().find(|key| !keys.contains(key)) {
            let advice = "annotate it helm.sh/resource-policy=keep, or delete it by hand";
            bail!("the upgrade would delete {key}, which holds data; {advice}");
        }
        Ok(())
    }

    async fn prepare_managers(
        &self,
        object: &Object,
        address: &ObjectAddress,
        is_autoscaled: bool,
    ) -> anyhow::Result<()> {
        for _ in 0..MOST_CONFLICTS {
            let Some(live) = self.cluster.get(address).await? else { return Ok(()) };
            let Some(patch) = managers::preparation(object, &live, is_autoscaled) else { return Ok(()) };
            let patched = self.cluster.patch_unchanged(address, marks::MANAGER, &live, patch).await;
            if patched.map_err(|error| anyhow!(explain_refusal(object, &error)))? {
                return Ok(());
            }
        }
        bail!("{} keeps changing; look for what else writes to it", object.key)
    }

    /// A wave follows only if those before it were applied. The exception is an object for which a webhook did not
    /// answer, since a later wave may be what repairs that webhook.
    async fn apply(
        &self,
        objects: Vec<(Object, Value)>,
        mut catalog: Discovery,
        context: &StepContext,
    ) -> anyhow::Result<()> {
        let mut waves = BTreeMap::<_, Vec<_>>::new();
        objects.into_iter().for_each(|it| waves.entry(wave(&it.0.key)).or_default().push(it));
        let unanswered = Mutex::new(None);
        for objects in waves.into_values() {
            let deadline = Instant::now() + DEFINITION_TIMEOUT;
            while let Some((new, _)) =
                objects.iter().find(|(it, _)| catalog.resource(&it.key.kind, it.api_version()).is_none())
            {
                let kind = &new.key.kind;
                let is_in_time = Instant::now() < deadline;
                ensure!(is_in_time, "the cluster does not serve {kind}; check its definition's conditions");
                context.progress(format!("waiting for the cluster to serve {kind}"));
                tokio::time::sleep(Duration::from_millis(50)).await;
                catalog = self.cluster.catalog().await?;
            }
            all(objects.iter().map(|(object, body)| self.apply_one(object, body, &catalog, &unanswered)).collect())
                .await?;
        }
        unanswered.into_inner().map_or(Ok(()), |refusal| Err(anyhow!(refusal)))
    }

    async fn apply_one(
        &self,
        object: &Object,
        body: &Value,
        catalog: &Discovery,
        unanswered: &Mutex<Option<String>>,
    ) -> anyhow::Result<()> {
        let key = &object.key;
        let resource = catalog.resource(&key.kind, object.api_version()).context("its kind is not served")?;
        let _secrets = known_to_scrubber(key, body);
        let live = match route::write::apply(&self.cluster, (key, &key.at(resource)), body).await {
            Ok(live) => live,
            Err(error) if server_says(&error, &["failed calling webhook", "conversion webhook for"]) => {
                *unanswered.lock() = Some(explain_refusal(object, &error));
                return Ok(());
            }
            Err(error) => bail!(explain_refusal(object, &error)),
        };
        // Without this record, every round would take what admission has changed for drift.
        if let Some(patch) = drift::admission_patch(body, &live) {
            let patched = self.cluster.patch(&key.at(resource), marks::MANAGER, &patch).await;
            patched.map_err(|error| anyhow!(explain_refusal(object, &error)))?;
        }
        Ok(())
    }
}

/// The server's error may quote a Secret of a manifest. The scrubber knows its values while the result lives.
pub fn known_to_scrubber(key: &ObjectKey, body: &Value) -> Vec<Secret> {
    let texts = body["data"].pairs().filter(|_| key.kind == "Secret").map(|(_, value)| value.text());
    texts.map(|text| Secret::new(BASE64_STANDARD.decode(text).unwrap_or(text.into()))).collect()
}

/// The API server tells these causes apart only by its words.
pub fn server_says(error: &anyhow::Error, phrases: &[&str]) -> bool {
    let text = format!("{error:#}");
    phrases.iter().any(|phrase| text.contains(phrase))
}

pub fn explain_refusal(Object { key, place, .. }: &Object, error: &anyhow::Error) -> String {
    let next_step = if server_says(error, &["is immutable", "updates to statefulset spec", "cannot change roleRef"]) {
        format!("set it back at {place}, or give the object a new name, which replaces it")
    } else {
        format!("see {place}")
    };
    format!("cannot apply {key}: {error:#}; {next_step}")
}

/// What others need comes first, and webhooks last, since they refuse all that they guard until their pods run.
fn wave(key: &ObjectKey) -> u8 {
    match key.kind.as_str() {
        "Namespace" | CRD => 0,
        "APIService.apiregistration.k8s.io" => 4,
        kind if kind.ends_with(".admissionregistration.k8s.io") => 4,
        kind if key.is_custom() || pod_spec(kind, &Value::Null).is_some() => 3,
        // A binding is refused while its role is missing, unless its maker may bind anything.
        kind if kind.contains("Binding.") => 2,
        _ => 1,
    }
}

/// Runs all of the work, also after a failure, and reports the first failure.
async fn all(work: Vec<impl Future<Output = anyhow::Result<()>>>) -> anyhow::Result<()> {
    let outcomes: Vec<_> = stream::iter(work).buffer_unordered(AT_ONCE).collect().await;
    let mut failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    failures.sort();
    match &failures[..] {
        [] => Ok(()),
        [only] => bail!("{only}"),
        [first, rest @ ..] => bail!("{first} (and {} more failed)", rest.len()),
    }
}
