//! Edits stored revisions, for which Helm has no command.
//!
//! Helm deletes whatever the last revision lists and the next does not, and refuses to work on a revision that names an
//! API version which the cluster no longer serves.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_kube::{ApiConnection, Discovery};
use serde_json::{Value, json};

use super::observe::{INCOMPLETE, address, content, revisions};
use super::plan::ReleaseId;
use super::program::manifests;
use crate::object::{Json, Object, ObjectKey, Scopes, marks, packed};

pub enum Edit {
    Keep,
    SetApiVersion(String),
    Remove,
}

/// Takes objects out of revisions, so that no upgrade, rollback or uninstall touches them.
pub async fn disown(
    cluster: &ApiConnection,
    id: &ReleaseId,
    numbers: &BTreeSet<u64>,
    keys: &[ObjectKey],
) -> anyhow::Result<()> {
    let decide = |object: &Object| if keys.contains(&object.key) { Edit::Remove } else { Edit::Keep };
    edit(cluster, &cluster.catalog().await?, id, numbers, decide).await
}

/// Makes the revisions in effect, and the `target` of a rollback, name only API versions that the cluster serves.
pub async fn replace_removed_apis(cluster: &ApiConnection, id: &ReleaseId, target: Option<u64>) -> anyhow::Result<()> {
    let history = revisions(cluster, &[id.clone()].into()).await?.remove(id).unwrap_or_default();
    let numbers: BTreeSet<_> = history.in_effect().map(|revision| revision.number).chain(target).collect();
    if numbers.is_empty() {
        return Ok(());
    }
    let catalog = cluster.catalog().await?;
    let decide = |object: &Object| {
        let kind = &object.key.kind;
        if catalog.is_stale(kind) || catalog.resource(kind, object.api_version()).is_some() {
            return Edit::Keep;
        }
        // The objects of a kind that has no version left are gone with it.
        catalog.versions(kind).first().map_or(Edit::Remove, |served| Edit::SetApiVersion(served.api_version.clone()))
    };
    edit(cluster, &catalog, id, &numbers, decide).await
}

async fn edit(
    cluster: &ApiConnection,
    catalog: &Discovery,
    id: &ReleaseId,
    numbers: &BTreeSet<u64>,
    decide: impl Fn(&Object) -> Edit,
) -> anyhow::Result<()> {
    for &number in numbers {
        let (secret, stored) = content(cluster, id, number).await?;
        let mut release = stored.clone();
        let (manifest, lost_a_part) = edit_manifest(id, stored["manifest"].text(), catalog, &decide)?;
        if manifest != stored["manifest"].text() {
            release.put(&["manifest"], manifest);
        }
        if let Some(hooks) = release.get_mut("hooks").and_then(Value::as_array_mut) {
            for mut hook in std::mem::take(hooks) {
                let (manifest, is_removed) = edit_manifest(id, hook["manifest"].text(), catalog, &decide)?;
                hook.put(&["manifest"], manifest);
                if !is_removed {
                    hooks.push(hook);
                }
            }
        }
        if release != stored {
            let labels = if lost_a_part { json!({INCOMPLETE: "true"}) } else { json!({}) };
            store(cluster, id, number, &secret, &release, labels).await?;
        }
    }
    Ok(())
}

/// Returns the new text, and whether an object was removed. A document that needs no edit keeps its text.
pub fn edit_manifest(
    id: &ReleaseId,
    text: &str,
    catalog: &Discovery,
    decide: &impl Fn(&Object) -> Edit,
) -> anyhow::Result<(String, bool)> {
    const SEPARATOR: &str = "\n---\n";
    let (scopes, mut documents, mut has_removed) = (Scopes::new(catalog, std::iter::empty()), Vec::new(), false);
    for document in text.split(SEPARATOR) {
        let parsed = manifests(id, format!("{document}\n").as_bytes())?;
        let objects: Vec<_> = parsed.iter().map(|it| Object::of_chart(it, &id.namespace, &scopes)).collect();
        if objects.iter().all(|object| matches!(decide(object), Edit::Keep)) {
            documents.push(document.to_owned());
            continue;
        }
        for object in objects {
            let mut body = Value::clone(&object.body);
            match decide(&object) {
                Edit::Keep => {}
                Edit::SetApiVersion(version) => body.put(&["apiVersion"], version),
                Edit::Remove => {
                    has_removed = true;
                    continue;
                }
            }
            // Without the comment, Helm would read a manifest that starts with this document as a stream of JSON.
            documents.push(format!("# Edited by Orbiter\n{body}"));
        }
    }
    let mut edited = documents.join(SEPARATOR);
    // The final line break may be part of a block scalar.
    if text.ends_with('\n') && !edited.ends_with('\n') {
        edited.push('\n');
    }
    Ok((edited, has_removed))
}

/// Marks as failed a revision that a killed helm left pending.
pub async fn mark_interrupted(cluster: &ApiConnection, id: &ReleaseId, revision: u64) -> anyhow::Result<()> {
    let (secret, mut release) = content(cluster, id, revision).await?;
    if matches!(secret.label("status"), Some("deployed" | "failed" | "superseded")) {
        return Ok(());
    }
    release.put(&["info", "status"], "failed");
    release.put(&["info", "description"], "Interrupted");
    store(cluster, id, revision, &secret, &release, json!({"status": "failed"})).await
}

/// Writes a revision back, unless its Secret has changed since it was read.
pub async fn store(
    cluster: &ApiConnection,
    id: &ReleaseId,
    revision: u64,
    secret: &Value,
    release: &Value,
    labels: Value,
) -> anyhow::Result<()> {
    let patch = json!({
        "metadata": {"resourceVersion": secret["metadata"]["resourceVersion"], "labels": labels},
        "data": {"release": BASE64_STANDARD.encode(packed::pack(release)?)},
    });
    cluster.patch(&address(id, revision), marks::MANAGER, &patch).await
}
