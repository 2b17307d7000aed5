//! What the stage would do about a difference between two trees, with no cluster to ask.
//!
//! The cluster is assumed to match the old tree, so what controllers or people have added is unknown.

use std::path::Path;

use orbiter_engine::plan::{Action, Impact, Loss};
use serde_json::Value;

use super::WorkloadStage;
use super::dependents::why_it_stays;
use super::reason::WorkloadWait;
use super::release::is_kept_by_helm;
use super::rename::is_same_but_for_name;
use super::render::release_of;
use crate::blueprint::{Chart, HelmRelease, Manifest};
use crate::declared::WorkloadEntry;
use crate::helm::program::chart_digest;
use crate::object::{CRD, HOOK, Json, ObjectKey, marks, stateful_set};

impl WorkloadStage {
    /// What happens to an object of `old` that no workload has any more. `new` is its workload, if that stays.
    pub async fn removal(
        &self,
        (key, body): (&ObjectKey, &Value),
        old: &WorkloadEntry,
        new: Option<&WorkloadEntry>,
        cache_dir: &Path,
    ) -> Option<Action> {
        let blueprint = &old.adapted.blueprint;
        let is_it = |it: &Manifest| it.body["kind"] == body["kind"] && it.body["metadata"]["name"] == key.name;
        let release = release_of(blueprint).map(|(_, it)| it).filter(|_| !blueprint.manifests.iter().any(is_it));
        if new.is_some_and(|entry| entry.flags.detach) || release.is_some() && body.annotation(HOOK).is_some() {
            return None;
        }
        let is_destroyed = new.is_some_and(|entry| entry.flags.destroy);
        let stays = |why: &str| Some(Action::safe(format!("{key} leaves the tree, but {why}")));
        let needs_destroy = match (release, body.annotation(marks::NEEDS_DESTROY)) {
            (None, Some(why)) if !is_destroyed => return stays(&format!("stays while {why}")),
            (None, _) => why_it_stays(key, body, blueprint.network, new).is_some(),
            (Some(it), _) if is_kept_by_helm(body) || is_in_crds_folder(key, it) => return stays("Helm keeps it"),
            (Some(_), _) => blueprint.network && new.is_none(),
        };
        if needs_destroy {
            return stays("only `destroy: true` deletes it");
        }
        let mut lost = stateful_set::claims_deleted_with(key, body);
        if key.holds_data() || (release.is_some() && self.is_generated(key, old, cache_dir).await) {
            lost.push(key.clone());
        }
        Some(Action::new(Impact::Destructive, format!("delete {key}")).losing(losses(&lost)))
    }

    /// What is lost when `new` is applied over `old`.
    pub fn losses_of_update(key: &ObjectKey, old: &Value, new: &Value) -> Vec<Loss> {
        losses(&stateful_set::claims_scaled_away(key, old, new))
    }

    /// The reason why `new` is blocked, if it is the release of `old` under another name.
    pub fn refusal_of_rename(old: &WorkloadEntry, new: &WorkloadEntry) -> Option<String> {
        let ((old_id, before), (new_id, after)) =
            (release_of(&old.adapted.blueprint)?, release_of(&new.adapted.blueprint)?);
        let is_copy = is_same_but_for_name((old.path.name(), &old_id), (new.path.name(), &new_id))
            && match (&before.chart, &after.chart) {
                (Chart::Remote(before), Chart::Remote(after)) => before.name == after.name,
                (before, after) => chart_digest(before) == chart_digest(after),
            };
        is_copy.then(|| WorkloadWait::ReleaseRenamed(old_id).to_string())
    }

    /// Whether the chart gives this Secret other data each time that it is rendered.
    async fn is_generated(&self, key: &ObjectKey, entry: &WorkloadEntry, cache_dir: &Path) -> bool {
        if key.kind != "Secret" {
            return false;
        }
        let mut data = Vec::new();
        // A stage remembers what it has rendered, so the second rendering needs a new one.
        for stage in [self, &Self::default()] {
            let rendered = stage.render_offline(&[entry], cache_dir).await;
            let mut objects = rendered.into_values().flatten().flatten();
            data.push(objects.find(|object| object.key == *key).map(|object| object.body["data"].clone()));
        }
        data[0] != data[1]
    }
}

/// Helm never deletes a definition that came from a chart's `crds` folder.
fn is_in_crds_folder(key: &ObjectKey, release: &HelmRelease) -> bool {
    let defines = |(name, bytes): (&String, &Vec<u8>)| {
        name.split('/').any(|part| part == "crds")
            && !name.contains("templates/")
            && String::from_utf8_lossy(bytes).contains(&key.name)
    };
    key.kind == CRD && matches!(&release.chart, Chart::Folder(files) if files.iter().any(defines))
}

/// The UIDs are not known offline.
fn losses(keys: &[ObjectKey]) -> Vec<Loss> {
    keys.iter().map(|key| Loss { name: key.to_string(), id: String::new() }).collect()
}
