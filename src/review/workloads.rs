//! The objects that a cluster gets, rendered from both trees, and what they ask of its quotas.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Action, Impact};
use orbiter_workloads::{
    Chart, Generator, LimitUsage, ObjectKey, TreeWorkloads, WorkloadEntry, WorkloadStage, kind_of, pod_spec, usage,
};
use serde_json::{Value, json};

use super::fields::{self, FieldDifference, Fields, SpecFields};
use super::{Review, changed, is_leaving, pairs};

/// The use of each quota, by namespace and resource.
type QuotaUsage = BTreeMap<(String, String), LimitUsage>;

/// The workloads of one cluster in one of the two trees.
#[derive(Default)]
struct ClusterWorkloads<'a> {
    entries: BTreeMap<&'a TreePath, &'a WorkloadEntry>,
    objects: BTreeMap<ObjectKey, ReviewedObject<'a>>,
    unrendered: BTreeSet<&'a TreePath>,
}

struct ReviewedObject<'a> {
    entry: &'a WorkloadEntry,
    /// A Secret's values are masked.
    body: Value,
    /// For a Secret that the tree spells out, its manifest.
    secret: Option<&'a Value>,
}

impl<'a> ClusterWorkloads<'a> {
    async fn render(stage: &WorkloadStage, tree: Option<&'a TreeWorkloads>, cluster: &Name, cache_dir: &Path) -> Self {
        let mut workloads = Self::default();
        let entries = tree.map(|tree| tree.entries(cluster)).unwrap_or_default();
        workloads.entries = entries.iter().map(|entry| (&entry.path, entry)).collect();
        let staying: Vec<_> = entries.iter().filter(|entry| !is_leaving(entry.flags)).collect();
        let mut rendered = stage.render_all(&staying, cache_dir).await;
        for entry in staying {
            let Some(objects) = rendered.remove(entry.path.name()) else {
                workloads.unrendered.insert(&entry.path);
                continue;
            };
            let manifests = entry.adapted.blueprint.manifests.iter().map(|manifest| &*manifest.body);
            let secrets = manifests.filter(|body| body["kind"] == "Secret");
            let secrets: BTreeMap<_, _> = secrets
                .map(|body| ((body["metadata"]["namespace"].as_str(), body["metadata"]["name"].as_str()), body))
                .collect();
            for body in objects {
                let key = ObjectKey::listed(&kind_of(&body), &body);
                let named = |namespace| secrets.get(&(namespace, Some(key.name.as_str()))).copied();
                let secret = named(Some(key.namespace.as_str())).or(named(None)).filter(|_| key.kind == "Secret");
                workloads.objects.insert(key, ReviewedObject { entry, body, secret });
            }
        }
        workloads
    }

    fn usage(&self) -> QuotaUsage {
        usage(&self.objects.iter().map(|(key, object)| (key, &object.body)).collect())
    }
}

impl ReviewedObject<'_> {
    /// The values of a Secret that the tree spells out, which the body masks.
    fn secret_values(&self) -> Fields {
        let values = |own: &Value| fields::of_json(&json!({"data": own["data"], "stringData": own["stringData"]}));
        self.secret.map(values).unwrap_or_default()
    }
}

impl Review<'_> {
    pub(super) async fn workloads(
        &mut self,
        stage: &WorkloadStage,
        old: Option<&TreeWorkloads>,
        new: &TreeWorkloads,
        cache_dir: &Path,
    ) {
        // A cluster that leaves the tree is orphaned with all that runs in it.
        for (cluster, entry) in &self.new.clusters {
            let old = ClusterWorkloads::render(stage, old, cluster, cache_dir).await;
            let new = ClusterWorkloads::render(stage, Some(new), cluster, cache_dir).await;
            let unknown = &old.unrendered | &new.unrendered;
            let mut held = self.renames(&old, &new);
            for (key, object) in &new.objects {
                if let Some(reason) = WorkloadStage::refusal_by_cluster(entry.adapted.workload_rules(), key)
                    && held.insert(object.entry.path.clone())
                {
                    self.block(&object.entry.path, reason);
                }
            }
            let steps = self.report.steps.len();
            for (key, before, after) in pairs(&old.objects, &new.objects) {
                match (before, after) {
                    _ if after.or(before).is_some_and(|object| held.contains(&object.entry.path)) => {}
                    (_, Some(after)) if !unknown.contains(&after.entry.path) => self.apply(key, before, after),
                    (Some(before), None) if !unknown.contains(&before.entry.path) => {
                        let (path, object) = (&before.entry.path, (key, &before.body));
                        let removal =
                            stage.removal(object, before.entry, new.entries.get(path).copied(), cache_dir).await;
                        removal.into_iter().for_each(|action| self.step(path, "", action));
                    }
                    _ => {}
                }
            }
            let shown: BTreeSet<_> = self.report.steps[steps..].iter().map(|step| step.path.clone()).collect();
            for (path, before, after) in pairs(&old.entries, &new.entries) {
                if !held.contains(path) && (unknown.contains(path) || !shown.contains(*path)) {
                    self.spec_step(path, before.copied(), after.copied(), unknown.contains(path));
                }
            }
            self.quota(&TreePath::cluster(cluster), &old.usage(), &new.usage());
        }
    }

    /// Adds a step for each workload that is in both trees and is rendered from different input.
    pub(super) fn workload_inputs(&mut self, old: &TreeWorkloads, new: &TreeWorkloads) {
        let bodies =
            |it: &WorkloadEntry| Vec::from_iter(it.adapted.blueprint.manifests.iter().map(|it| it.body.clone()));
        for cluster in self.new.clusters.keys() {
            let before: BTreeMap<_, _> = old.entries(cluster).iter().map(|entry| (&entry.path, entry)).collect();
            for after in new.entries(cluster) {
                let (path, Some(before)) = (&after.path, before.get(&after.path)) else { continue };
                let is_same = SpecFields::of(self.old, path).values == SpecFields::of(Some(self.new), path).values
                    && bodies(before) == bodies(after)
                    && has_same_input(before, after);
                if !is_same {
                    self.step(path, "", Action::safe("change its input"));
                }
            }
        }
    }

    /// Blocks each workload that a takeoff would refuse as a renamed one. Returns the old and the new paths.
    fn renames(&mut self, old: &ClusterWorkloads<'_>, new: &ClusterWorkloads<'_>) -> BTreeSet<TreePath> {
        let mut held = BTreeSet::new();
        for left in old.entries.values().filter(|entry| !new.entries.contains_key(&entry.path)) {
            for joined in new.entries.values().filter(|entry| !old.entries.contains_key(&entry.path)) {
                if let Some(reason) = WorkloadStage::refusal_of_rename(left, joined) {
                    self.block(&joined.path, reason);
                    held.extend([left.path.clone(), joined.path.clone()]);
                }
            }
        }
        held
    }

    fn apply(&mut self, key: &ObjectKey, old: Option<&ReviewedObject<'_>>, new: &ReviewedObject<'_>) {
        let (before, after) =
            (old.map(|old| fields::of_json(&old.body)).unwrap_or_default(), fields::of_json(&new.body));
        let mut differences = fields::differences(&before, &after);
        differences.retain(|it| old.is_some() || !is_identity(it.path));
        let old_values = old.map(ReviewedObject::secret_values).unwrap_or_default();
        let new_values = new.secret_values();
        for secret in fields::differences(&old_values, &new_values) {
            if secret.old.is_some() && secret.new.is_some() {
                differences.push(FieldDifference { path: secret.path, old: None, new: Some("(a new value)") });
            }
        }
        let pods = |object: &'_ ReviewedObject<'_>| {
            pod_spec(&key.kind, &object.body).map(|_| object.body["spec"]["template"].clone())
        };
        let text = match old {
            None => format!("create {key}"),
            Some(old) if pods(old) != pods(new) => format!("update {key}, which replaces its pods"),
            Some(_) if !differences.is_empty() || old_values != new_values => format!("update {key}"),
            Some(_) if self.uses_changed_secret(new.body.to_string().as_bytes()) => {
                format!("update {key} and restart the pods that use it, if its secret has a new value")
            }
            Some(_) => return,
        };
        let losses = old.map(|old| WorkloadStage::losses_of_update(key, &old.body, &new.body)).unwrap_or_default();
        let action = Action { diff: fields::diff(&differences), ..Action::safe(text).losing(losses) };
        self.step(&new.entry.path, "", action);
    }

    /// Shows the difference of the specs, for a workload that did not render or whose objects show no change.
    fn spec_step(&mut self, path: &TreePath, old: Option<&WorkloadEntry>, new: Option<&WorkloadEntry>, unknown: bool) {
        let (before, after) = (SpecFields::of(self.old, path), SpecFields::of(Some(self.new), path));
        let mut differences = fields::differences(&before.values, &after.values);
        let (Some(new), has_changed) = (new, !differences.is_empty()) else {
            if unknown {
                self.step(path, "", Action::new(Impact::Destructive, "delete its objects"));
            }
            return;
        };
        differences.retain(|difference| difference.path.first().is_none_or(|key| key != "secrets"));
        let may_change = helm_values(new).is_some_and(|values| self.uses_changed_secret(values));
        let has_changed = has_changed || may_change || old.is_some_and(|old| !has_same_input(old, new));
        if has_changed && !is_leaving(new.flags) {
            let (impact, text) = match unknown {
                true => (Impact::Disruptive, "change objects that cannot be rendered offline, which may disrupt"),
                false => (Impact::Safe, "change its input, with no effect on the objects shown"),
            };
            self.step(path, "", Action { diff: before.diff(&after, &differences), ..Action::new(impact, text) });
        }
    }

    fn quota(&mut self, cluster: &TreePath, old: &QuotaUsage, new: &QuotaUsage) {
        let text = |usage: Option<&LimitUsage>| {
            usage.map_or("no limit".to_owned(), |it| format!("{} of {}", it.needed, it.limit))
        };
        for ((namespace, resource), old, new) in changed(old, new) {
            let message = format!("{resource}: {} → {}", text(old), text(new));
            self.notice(cluster, &format!("quota of {namespace}"), message);
        }
    }
}

/// Whether a field only names the object, which the step's text already does.
fn is_identity(path: &[String]) -> bool {
    ["apiVersion", "kind", "metadata.name", "metadata.namespace"].contains(&path.join(".").as_str())
}

fn helm_values(entry: &WorkloadEntry) -> Option<&[u8]> {
    match &entry.adapted.blueprint.generator {
        Some(Generator::Helm(release)) => Some(release.values.expose()),
        _ => None,
    }
}

/// Whether helm or kustomize gets the same input for both.
fn has_same_input(old: &WorkloadEntry, new: &WorkloadEntry) -> bool {
    match (&old.adapted.blueprint.generator, &new.adapted.blueprint.generator) {
        (Some(Generator::Kustomize { files: old, .. }), Some(Generator::Kustomize { files: new, .. })) => old == new,
        (Some(Generator::Helm(old)), Some(Generator::Helm(new))) => {
            let is_same_chart = match (&old.chart, &new.chart) {
                (Chart::Folder(old), Chart::Folder(new)) => old == new,
                (Chart::Archive(old), Chart::Archive(new)) => old == new,
                // A change to a remote chart shows in the spec.
                _ => true,
            };
            is_same_chart && old.values == new.values
        }
        _ => true,
    }
}
