//! `validate` and `render`, which use no cluster and no network, and decrypt nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures::{StreamExt, stream};
use orbiter_engine::mistake::Mistake;
use orbiter_engine::words::table;
use orbiter_kube::Discovery;
use serde::Serialize;
use serde_json::Value;

use super::render::{self, GeneratedWorkload, RenderedObjects, release_of};
use super::{WorkloadStage, order};
use crate::blueprint::{Chart, SettingOrigin};
use crate::declared::{AdaptedWorkloads, WorkloadEntry};
use crate::error::{ErrorKind, WorkloadError};
use crate::helm::cache;
use crate::helm::program::ReleaseTarget;
use crate::object::{Json, Object, marks};
use crate::quota;

/// Each rendering may be a process of helm or kustomize, with tens of megabytes.
const MOST_RENDERED_AT_ONCE: usize = 16;

#[derive(Default)]
pub struct Validation {
    pub mistakes: Vec<Mistake>,
    pub notices: Vec<String>,
    /// How many workloads could not be rendered offline.
    pub unchecked: usize,
}

#[derive(Serialize)]
pub struct RenderedWorkload {
    pub objects: Vec<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub origins: Vec<SettingOrigin>,
}

impl RenderedWorkload {
    /// The origins are comments, so that the text can still be applied.
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        let mut rows = vec![["setting", "layer", "place", "value"].map(str::to_owned)];
        rows.extend(self.origins.iter().map(|SettingOrigin { setting, value, layer, place }| {
            [setting, layer, &format!("{}:{}", place.file, place.line), value]
                .map(|it| it.replace(char::is_control, " "))
        }));
        let mut text = if self.origins.is_empty() { String::new() } else { table("# ", &rows) + "\n" };
        for mut object in self.objects.iter().cloned() {
            text += "---\n";
            if object["kind"] == "Secret" {
                text += "# The resourceVersion keeps these placeholders from being applied over the real values.\n";
                object.put(&["metadata", "resourceVersion"], "1");
            }
            text += &serde_saphyr::to_string(&object)?;
        }
        Ok(text)
    }
}

impl WorkloadStage {
    /// Finds what is wrong across workloads, with no cluster. Notices say what could not be checked.
    pub async fn validate(&self, set: &AdaptedWorkloads, cache_dir: &Path) -> Validation {
        let mut found = Validation::default();
        let managed = order::managed(set);
        let rendered = self.render_offline(&managed, cache_dir).await;
        let mut objects = Vec::new();
        for entry in managed {
            let name = entry.path.name();
            found.notices.extend(entry.adapted.blueprint.warnings.iter().cloned());
            match &rendered[name] {
                Ok(own) => objects.extend(own.iter().map(|object| (name, object))),
                Err(error) if is_mistake(entry, error) => found.mistakes.push(Mistake::from_error(&entry.place, error)),
                Err(cause) => {
                    found.unchecked += 1;
                    found.notices.push(format!("{} is unchecked: {cause}", entry.path));
                }
            }
        }
        found.mistakes.extend(order::mistakes(set, &objects).into_iter().map(|(_, mistake)| mistake));
        quota::check_offline(&objects, &mut found.mistakes, &mut found.notices);
        found.mistakes = found.mistakes.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
        found
    }

    /// The objects of one of the set's workloads.
    pub async fn render(
        &self,
        set: &AdaptedWorkloads,
        entry: &WorkloadEntry,
        cache_dir: &Path,
    ) -> anyhow::Result<RenderedWorkload> {
        // Other workloads may define its kinds, but that is not worth running helm or kustomize for.
        let is_of_use =
            |other: &&WorkloadEntry| other.path == entry.path || other.adapted.blueprint.generator.is_none();
        let entries: Vec<_> = set.entries.iter().filter(is_of_use).collect();
        let objects = self.render_offline(&entries, cache_dir).await.remove(entry.path.name());
        let objects = objects.context("the workload is not in its cluster")??;
        Ok(RenderedWorkload { objects: objects.iter().map(without_secrets).collect(), origins: Vec::new() })
    }

    /// The objects of each of these workloads that renders, by its name.
    pub async fn render_all(&self, entries: &[&WorkloadEntry], cache_dir: &Path) -> BTreeMap<String, Vec<Value>> {
        let rendered = self.render_offline(entries, cache_dir).await.into_iter();
        rendered.filter_map(|(name, it)| Some((name, it.ok()?.iter().map(without_secrets).collect()))).collect()
    }

    pub(super) async fn render_offline(&self, entries: &[&WorkloadEntry], cache_dir: &Path) -> RenderedObjects {
        let renders: Vec<_> = entries.iter().map(|entry| self.generate_offline(entry, cache_dir)).collect();
        render::objects(stream::iter(renders).buffered(MOST_RENDERED_AT_ONCE).collect().await, &Discovery::default())
    }

    async fn generate_offline<'a>(&self, entry: &'a WorkloadEntry, cache_dir: &Path) -> GeneratedWorkload<'a> {
        let Some((id, release)) = release_of(&entry.adapted.blueprint) else {
            return (entry, self.renderer.kustomize(&entry.adapted.blueprint).await);
        };
        if matches!(&release.chart, Chart::Remote(remote) if cache::read(remote, cache_dir).is_none()) {
            let message =
                "its chart is not in the cache yet; `orbiter plan` fetches and checks it, and a takeoff keeps it";
            return (entry, Err(ErrorKind::Other.with(message)));
        }
        let generated = self.renderer.chart(&ReleaseTarget { id: &id, release, cache_dir }, None).await;
        (entry, generated)
    }
}

/// Whether a failure to render offline proves a mistake. A chart may need its cluster, or its secrets' real values.
fn is_mistake(entry: &WorkloadEntry, error: &WorkloadError) -> bool {
    let needs_cluster = |(name, bytes): (&String, &Vec<u8>)| {
        let text = String::from_utf8_lossy(bytes);
        name.ends_with(".tgz") || ["lookup", ".Capabilities", "kubeVersion"].iter().any(|word| text.contains(word))
    };
    match (error.kind, release_of(&entry.adapted.blueprint)) {
        (ErrorKind::ProgramMissing, _) => false,
        (ErrorKind::TemplateSyntax, _) | (_, None) => true,
        (_, Some((_, release))) if release.values.is_secret() => false,
        (_, Some((_, release))) => matches!(&release.chart, Chart::Folder(files) if !files.iter().any(needs_cluster)),
    }
}

fn without_secrets(object: &Object) -> Value {
    let mut body = object.placed();
    if body.take_at(&["metadata", "annotations", marks::DEFINITION]).is_some()
        && body["metadata"]["annotations"].pairs().next().is_none()
    {
        body.take_at(&["metadata", "annotations"]);
    }
    if object.key.kind == "Secret" {
        for (key, value) in body.take_at(&["data"]).unwrap_or_default().pairs() {
            let text = BASE64_STANDARD.decode(value.text()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            let placeholder =
                text.filter(|text| text.starts_with("<secret ") && text.find('>') == Some(text.len() - 1));
            body.put(&["stringData", key], placeholder.unwrap_or_else(|| "<secret>".to_owned()));
        }
    }
    body
}
