//! From blueprints to objects: runs kustomize and helm, each once per input, and settles namespaces.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_kube::{ApiConnection, Discovery};
use serde_json::Value;

use crate::blueprint::{Blueprint, Chart, Generator, HelmRelease, Manifest};
use crate::declared::WorkloadEntry;
use crate::error::{ErrorKind, WorkloadResult};
use crate::helm::observe::InstalledRelease;
use crate::helm::plan::{ReleaseHistory, ReleaseId};
use crate::helm::program::{Capabilities, Helm, ReleaseTarget, chart_digest, inputs};
use crate::manifests::kustomize;
use crate::memo::{Memo, digest};
use crate::object::{Json, Object, ObjectRole, Scopes, marks};

pub type Generated = WorkloadResult<Arc<Vec<Manifest>>>;
/// A workload, and what its generator made.
pub type GeneratedWorkload<'a> = (&'a WorkloadEntry, Generated);
/// Each workload's objects by its name.
pub type RenderedObjects = BTreeMap<String, WorkloadResult<Vec<Object>>>;

#[derive(Default)]
pub struct WorkloadRenderer {
    pub helm: Arc<Helm>,
    rendered: Memo<Vec<Manifest>>,
}

/// The cluster that a chart is rendered for.
pub struct RenderTarget<'a> {
    pub cluster: &'a ApiConnection,
    pub catalog: &'a Discovery,
    pub history: &'a ReleaseHistory,
}

impl WorkloadRenderer {
    /// Returns no manifest for a blueprint without a kustomization.
    pub async fn kustomize(&self, blueprint: &Blueprint) -> Generated {
        let Some(Generator::Kustomize { root, files }) = &blueprint.generator else { return Ok(Arc::default()) };
        let parts = files.iter().flat_map(|(name, bytes)| [name.as_bytes(), bytes]);
        self.rendered.get(digest(parts.chain([root.as_str().as_bytes()])), kustomize::build(root, files)).await
    }

    pub async fn chart(&self, target: &ReleaseTarget<'_>, cluster: Option<RenderTarget<'_>>) -> Generated {
        let mut input = vec![inputs(target.release), target.id.to_string()];
        let Some(RenderTarget { cluster, catalog, history }) = cluster else {
            let render = async { self.mark_definitions(target, self.helm.template(target, None, false).await?).await };
            return self.rendered.get(digest(input), render).await;
        };
        let known = Capabilities { version: cluster.server_version().await?, apis: catalog.capabilities() };
        let is_upgrade = history.verb() == "upgrade";
        input.extend([known.version.clone(), is_upgrade.to_string(), digest(&known.apis)]);
        let looks_up = may_look_up(target.release);
        if looks_up {
            // What a chart looks up is most often what its last revision made.
            input.extend(history.latest().map(|latest| latest.uid.clone()));
        }
        let render = async {
            let offline = self.helm.template(target, Some(&known), is_upgrade);
            if !looks_up {
                return self.mark_definitions(target, offline.await?).await;
            }
            let manifests = match futures::join!(offline, self.helm.template_against(target, cluster, is_upgrade)) {
                (offline, Ok(manifests)) => hide_looked_up(manifests, &offline.unwrap_or_default()),
                // Against a cluster, helm refuses the kinds that the chart or another workload has yet to define.
                (offline, Err(_)) => offline?,
            };
            self.mark_definitions(target, manifests).await
        };
        self.rendered.get(digest(input), render).await
    }

    /// The manifests of a release that runs with the tree's inputs. They are not rendered, so random values stay.
    pub async fn stored(&self, target: &ReleaseTarget<'_>, installed: &InstalledRelease) -> Generated {
        let manifests = installed.history.latest().map(|latest| latest.manifests.clone()).unwrap_or_default();
        let in_use = &installed.progress.definitions;
        if in_use.is_empty() {
            return Ok(manifests);
        }
        // Helm does not store the files of subcharts with a release, so the definitions come from the chart.
        let definitions = match self.definitions(target).await {
            // A repository that is down must stop neither the release's repairs nor the cluster's pruning.
            Err(error) if error.kind == ErrorKind::ChartUnavailable => return Ok(manifests),
            definitions => definitions?,
        };
        let is_in_use = |it: &&Manifest| it.body.annotation(marks::DEFINITION).is_some_and(|it| in_use.contains(it));
        Ok(Arc::new(definitions.iter().filter(is_in_use).chain(manifests.iter()).cloned().collect()))
    }

    /// The objects of all `crds` folders, also those of disabled subcharts, each annotated with its digest.
    async fn definitions(&self, target: &ReleaseTarget<'_>) -> Generated {
        let read = async {
            let mut manifests = self.helm.definitions(target).await?;
            for manifest in &mut manifests {
                let mark = digest([manifest.body.to_string()]);
                Arc::make_mut(&mut manifest.body).put(&["metadata", "annotations", marks::DEFINITION], mark);
            }
            Ok(manifests)
        };
        self.rendered.get(digest(["definitions", &chart_digest(&target.release.chart)]), read).await
    }

    /// Helm prints definitions and templates as one stream.
    async fn mark_definitions(
        &self,
        target: &ReleaseTarget<'_>,
        mut manifests: Vec<Manifest>,
    ) -> WorkloadResult<Vec<Manifest>> {
        if !may_have_file(&target.release.chart, |name, _| name.contains("crds/")) {
            return Ok(manifests);
        }
        let definitions = self.definitions(target).await?;
        for manifest in &mut manifests {
            let mark = digest([manifest.body.to_string()]);
            if let Some(definition) = definitions.iter().find(|it| it.body.annotation(marks::DEFINITION) == Some(&mark))
            {
                *manifest = definition.clone();
            }
        }
        Ok(manifests)
    }
}

/// An archive is not opened, and may have any file.
fn may_have_file(chart: &Chart, fits: impl Fn(&str, &[u8]) -> bool) -> bool {
    let Chart::Folder(files) = chart else { return true };
    files.iter().any(|(name, bytes)| name.ends_with(".tgz") || fits(name, bytes))
}

/// Values count too, since a chart can pass them to `tpl`.
fn may_look_up(release: &HelmRelease) -> bool {
    let mentions = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains("lookup");
    mentions(release.values.expose()) || may_have_file(&release.chart, |_, bytes| mentions(bytes))
}

/// What a chart has looked up may be a Secret's data, so an object that renders otherwise offline shows no values.
fn hide_looked_up(mut manifests: Vec<Manifest>, offline: &[Manifest]) -> Vec<Manifest> {
    for manifest in &mut manifests {
        manifest.sensitive |= !offline.iter().any(|other| is_same_but_for_checksums(&manifest.body, &other.body));
    }
    manifests
}

/// Charts annotate their pods with the SHA-256 of a Secret, which gives nothing away.
fn is_same_but_for_checksums(one: &Value, other: &Value) -> bool {
    let is_checksum = |text: &str| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_same_entry = |(key, value): (&String, &Value)| {
        key.contains("checksum") && is_checksum(value.text()) || is_same_but_for_checksums(value, &other[key])
    };
    match one {
        Value::Object(entries) => other.is_object() && entries.iter().all(is_same_entry),
        _ => one == other,
    }
}

pub fn release_of(blueprint: &Blueprint) -> Option<(ReleaseId, &Arc<HelmRelease>)> {
    let Some(Generator::Helm(release)) = &blueprint.generator else { return None };
    Some((ReleaseId { namespace: blueprint.namespace.clone(), name: release.name.clone() }, release))
}

/// Gives each manifest its namespace. A definition in one workload can tell the scope of a kind in another.
pub fn objects(workloads: Vec<GeneratedWorkload<'_>>, catalog: &Discovery) -> RenderedObjects {
    let own = workloads.iter().flat_map(|(entry, _)| &entry.adapted.blueprint.manifests);
    let generated = workloads.iter().flat_map(|(_, it)| it.iter().flat_map(|it| it.iter()));
    let scopes = Scopes::new(catalog, own.chain(generated));
    let objects = |entry: &WorkloadEntry, generated: &[Manifest]| -> Vec<Object> {
        let blueprint = &entry.adapted.blueprint;
        let own = |manifest: &Manifest| Object::new(manifest, ObjectRole::Own, &blueprint.namespace, &scopes);
        let generated = generated.iter().map(|manifest| match release_of(blueprint) {
            None => Object { place: entry.place.clone(), ..own(manifest) },
            Some((_, release)) => {
                let object = Object::of_chart(manifest, &blueprint.namespace, &scopes);
                let sensitive = object.sensitive || release.values.is_secret();
                Object { place: entry.place.clone(), sensitive, ..object }
            }
        });
        blueprint.manifests.iter().map(own).chain(generated).collect()
    };
    workloads.into_iter().map(|(entry, it)| (entry.path.name().to_owned(), it.map(|it| objects(entry, &it)))).collect()
}
