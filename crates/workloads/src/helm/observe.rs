//! A release's history, read from the Secrets in which Helm keeps it. A revision is fetched once per change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_kube::{ApiConnection, Detail, Discovery, ObjectAddress, ServedResource};
use serde_json::Value;

use super::flux_labels;
use super::plan::{ReleaseHistory, ReleaseId, ReleaseProgress, ReleaseRevision};
use super::program;
use crate::blueprint::Manifest;
use crate::error::WorkloadResult;
use crate::memo::{Memo, digest};
use crate::object::{Json, Object, ObjectKey, ObjectRole, Scopes, marks, packed, secret_address};

const LARGEST_RELEASE: u64 = 256 << 20;
/// A label on a revision: Orbiter has taken an object out of its manifest.
pub const INCOMPLETE: &str = "orbiter/incomplete";

/// Every release that the tree or the inventory names.
pub type Releases = BTreeMap<ReleaseId, WorkloadResult<InstalledRelease>>;

/// The releases that have each object among their parts.
pub type ReleaseParts<'a> = BTreeMap<&'a ObjectKey, BTreeSet<&'a ReleaseId>>;

pub fn parts_by_object(releases: &Releases) -> ReleaseParts<'_> {
    let mut parts = ReleaseParts::new();
    for (id, installed) in releases {
        for part in installed.iter().flat_map(InstalledRelease::parts) {
            parts.entry(&part.key).or_default().insert(id);
        }
    }
    parts
}

pub struct InstalledRelease {
    pub history: ReleaseHistory,
    pub progress: ReleaseProgress,
    /// By revision. The list is empty for a revision whose manifests were not loaded.
    pub objects: BTreeMap<u64, Vec<Object>>,
    /// It is set until the release has been adopted from Flux.
    pub from_flux: Option<FluxRelease>,
}

impl InstalledRelease {
    /// The objects and hooks of the revisions that are in effect.
    pub fn in_effect(&self) -> impl Iterator<Item = &Object> {
        self.history.in_effect().flat_map(|revision| &self.objects[&revision.number])
    }

    /// Like `in_effect`, without the hooks.
    pub fn parts(&self) -> impl Iterator<Item = &Object> {
        self.in_effect().filter(|object| object.role == ObjectRole::Chart)
    }

    /// The parts that a revision of the objects `next` would not have.
    pub fn dropped_by(&self, next: &[&Object]) -> Vec<ObjectKey> {
        let stays = |part: &Object| next.iter().any(|it| it.key == part.key && it.role == ObjectRole::Chart);
        self.parts().filter(|part| !stays(part)).map(|part| part.key.clone()).collect()
    }
}

/// A release whose latest revision helm-controller made.
#[derive(Clone)]
pub struct FluxRelease {
    /// Where the history is. Flux keeps it beside its HelmRelease, and the helm program in the release's namespace.
    pub storage: ReleaseId,
    pub history: ReleaseHistory,
    /// Why the release needs an upgrade to be what the tree asks for.
    pub difference: Option<&'static str>,
}

#[derive(Default)]
pub struct Histories(Memo<Vec<Manifest>>);

/// Reads the histories in one request, without their manifests.
pub async fn revisions(
    cluster: &ApiConnection,
    ids: &BTreeSet<ReleaseId>,
) -> anyhow::Result<BTreeMap<ReleaseId, ReleaseHistory>> {
    let mut found = of_same_names(cluster, ids).await?;
    Ok(ids.iter().map(|id| (id.clone(), found.remove(id).unwrap_or_default())).collect())
}

/// The histories that other namespaces hold under the release's name.
pub async fn namesakes(cluster: &ApiConnection, id: &ReleaseId) -> anyhow::Result<BTreeMap<ReleaseId, ReleaseHistory>> {
    let mut found = of_same_names(cluster, &[id.clone()].into()).await?;
    found.remove(id);
    Ok(found)
}

async fn of_same_names(
    cluster: &ApiConnection,
    ids: &BTreeSet<ReleaseId>,
) -> anyhow::Result<BTreeMap<ReleaseId, ReleaseHistory>> {
    let mut histories = BTreeMap::<_, ReleaseHistory>::new();
    if ids.is_empty() {
        return Ok(histories);
    }
    let selector =
        format!("owner=helm,name in ({})", ids.iter().map(|id| id.name.as_str()).collect::<Vec<_>>().join(","));
    for secret in cluster.list(&ServedResource::core("secrets"), "", &selector, Detail::Metadata).await? {
        let (metadata, label) = (&secret["metadata"], |name| secret.label(name).unwrap_or_default());
        let id = ReleaseId { namespace: metadata["namespace"].text().to_owned(), name: label("name").to_owned() };
        let Ok(number) = label("version").parse() else { continue };
        let revision = ReleaseRevision {
            number,
            status: label("status").to_owned(),
            owner: secret.label(marks::ORB).map(str::to_owned),
            created: metadata["creationTimestamp"].text().parse().unwrap_or_default(),
            uid: metadata["uid"].text().to_owned(),
            resource_version: metadata["resourceVersion"].text().to_owned(),
            is_incomplete: secret.label(INCOMPLETE) == Some("true"),
            manifests: Arc::default(),
        };
        histories.entry(id).or_default().0.insert(number, revision);
    }
    Ok(histories)
}

impl Histories {
    /// Loads the manifests of the revisions that an upgrade, a rollback or an uninstall would act on.
    pub async fn load(
        &self,
        cluster: &ApiConnection,
        catalog: &Discovery,
        id: &ReleaseId,
        storage: &ReleaseId,
        mut history: ReleaseHistory,
        progress: ReleaseProgress,
    ) -> WorkloadResult<InstalledRelease> {
        let numbers: BTreeSet<_> = history.in_effect().map(|it| it.number).chain(progress.fallback()).collect();
        for revision in history.0.values_mut().filter(|revision| numbers.contains(&revision.number)) {
            let load = async {
                let (_, mut release) = content(cluster, storage, revision.number).await?;
                flux_labels::strip_labels(&mut release);
                Ok(program::manifests_of(id, &release)?)
            };
            revision.manifests = self.0.get(digest([&revision.uid, &revision.resource_version]), load).await?;
        }
        let scopes = Scopes::new(catalog, std::iter::empty());
        let object = |manifest| Object::of_chart(manifest, &id.namespace, &scopes);
        let objects = history.0.values().map(|it| (it.number, it.manifests.iter().map(object).collect())).collect();
        Ok(InstalledRelease { history, progress, objects, from_flux: None })
    }
}

pub fn address(id: &ReleaseId, revision: u64) -> ObjectAddress {
    secret_address(&id.namespace, &format!("sh.helm.release.v1.{}.v{revision}", id.name))
}

/// A release is gzipped JSON, in base64 by Helm and again by Kubernetes.
pub fn release_in(secret: &Value) -> Option<Value> {
    packed::unpack(&BASE64_STANDARD.decode(secret["data"]["release"].text()).ok()?, LARGEST_RELEASE)
}

/// The Secret, and the release in it.
pub async fn content(cluster: &ApiConnection, id: &ReleaseId, revision: u64) -> anyhow::Result<(Value, Value)> {
    let secret = cluster.get(&address(id, revision)).await?.unwrap_or_default();
    let release = release_in(&secret)
        .with_context(|| format!("cannot read revision {revision} of the release {id}; check `helm history`"))?;
    Ok((secret, release))
}
