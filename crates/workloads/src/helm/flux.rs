//! Takes a release over from Flux's helm-controller.
//!
//! An upgrade would often restart pods although chart and values are the same: Flux adds a digest to the chart's
//! version, which many charts put into their pods' labels, and other charts render random values. So a release that
//! already has the tree's chart and values is recorded as it runs, and helm is not started.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_engine::names::OrbId;
use orbiter_engine::yaml;
use orbiter_kube::ApiConnection;
use serde_json::{Value, json};

use super::edit::store;
use super::flux_labels::{is_by_flux, strip_labels};
use super::observe::{FluxRelease, address, content, namesakes, release_in};
use super::plan::{ReleaseHistory, ReleaseId};
use super::schema::{LARGEST_UNPACKED, unpack};
use super::spec::merge;
use crate::blueprint::{Chart, HelmRelease};
use crate::object::{Json, marks, read};

/// Looks for the release in its own namespace, which has the history `own`, and in all others.
pub async fn find(
    cluster: &ApiConnection,
    id: &ReleaseId,
    own: &ReleaseHistory,
    wanted: &HelmRelease,
) -> anyhow::Result<Option<FluxRelease>> {
    let own_latest = match own.latest() {
        Some(latest) => Some(content(cluster, id, latest.number).await?.1),
        None => None,
    };
    if own_latest.as_ref().is_some_and(|stored| !is_by_flux(stored)) {
        return Ok(None);
    }
    for (storage, history) in namesakes(cluster, id).await? {
        let Some(latest) = history.latest().filter(|it| it.owner.is_none() && it.status != "uninstalled") else {
            continue;
        };
        let stored = content(cluster, &storage, latest.number).await?.1;
        // A move that was interrupted leaves the latest revision in both namespaces.
        let is_same = own_latest.as_ref().is_none_or(|own| *own == stored);
        if is_same && is_by_flux(&stored) && stored["namespace"] == id.namespace {
            return Ok(Some(FluxRelease { storage, history, difference: difference(&stored, wanted) }));
        }
    }
    let in_place =
        |stored| FluxRelease { storage: id.clone(), history: own.clone(), difference: difference(&stored, wanted) };
    Ok(own_latest.map(in_place))
}

/// Moves the history into the release's namespace, and takes Flux's labels out of it, so that no rollback brings them
/// back. The orb's label on the latest revision is written last, and marks the end.
pub async fn adopt(cluster: &ApiConnection, id: &ReleaseId, found: &FluxRelease, orb: &OrbId) -> anyhow::Result<()> {
    let FluxRelease { storage, history, .. } = found;
    if storage != id {
        for &number in history.0.keys().rev() {
            let (secret, to) = (content(cluster, storage, number).await?.0, address(id, number));
            let metadata = json!({"name": to.name, "labels": secret["metadata"]["labels"]});
            let (kind, data) = (&secret["type"], &secret["data"]);
            let copy = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "data": data});
            cluster.apply(&to, marks::MANAGER, &copy).await?;
        }
        for revision in history.0.values() {
            cluster.delete(&address(storage, revision.number), Some(&revision.uid)).await?;
        }
    }
    for revision in history.in_effect() {
        let (secret, mut stored) = content(cluster, id, revision.number).await?;
        strip_labels(&mut stored);
        let is_latest = history.latest().is_some_and(|latest| latest.number == revision.number);
        let labels = if is_latest { json!({marks::ORB: orb}) } else { json!({}) };
        store(cluster, id, revision.number, &secret, &stored, labels).await?;
    }
    Ok(())
}

/// The chart's version in one of Helm's Secrets.
pub fn chart_version(secret: &Value) -> Option<String> {
    release_in(secret)?["chart"]["metadata"]["version"].as_str().map(str::to_owned)
}

/// Flux drops a version's `v` and replaces its build metadata.
pub fn is_same_version(one: &str, other: &str) -> bool {
    one.trim_start_matches('v').split('+').next() == other.trim_start_matches('v').split('+').next()
}

fn difference(stored: &Value, wanted: &HelmRelease) -> Option<&'static str> {
    let chart = &stored["chart"];
    let mut defaults = json!({});
    let is_same_chart = match &wanted.chart {
        Chart::Remote(remote) => {
            let version = chart["metadata"]["version"].text();
            // Only a chart from a registry gets a digest. Elsewhere, build metadata tells charts apart.
            let is_exact = version.trim_start_matches('v') == remote.version.trim_start_matches('v');
            let has_digest = remote.repository.starts_with("oci://") && is_same_version(version, &remote.version);
            has_digest || is_exact && chart["metadata"]["name"] == remote.name
        }
        Chart::Folder(files) => has_files(chart, files, &mut defaults),
        Chart::Archive(archive) => {
            let mut room = LARGEST_UNPACKED;
            let files = unpack(archive, &mut room).unwrap_or_default().into_iter();
            let files = files.filter_map(|(name, bytes)| Some((name.split_once('/')?.1.to_owned(), bytes)));
            has_files(chart, &files.collect(), &mut defaults)
        }
    };
    let own = serde_json::from_slice(wanted.values.expose()).unwrap_or_default();
    let (running, next) = (merged([&chart["values"], &stored["config"]]), merged([&chart["values"], &defaults, &own]));
    match (stored["info"]["status"] == "deployed", is_same_chart, running == next) {
        (false, ..) => Some("its last revision did not succeed"),
        (_, false, _) => Some("the tree has another chart"),
        (_, _, false) => Some("the tree has other values"),
        _ => None,
    }
}

/// Whether the stored chart was made of these files, whose values.yaml goes into `defaults`. Helm stores no subcharts.
fn has_files(chart: &Value, files: &BTreeMap<String, Vec<u8>>, defaults: &mut Value) -> bool {
    let parse = |name: &str| {
        let documents = yaml::parse_leniently(name, files.get(name).map_or(&[], Vec::as_slice)).unwrap_or_default();
        documents.first().map(|root| read::json(root, &mut Vec::new())).unwrap_or_default()
    };
    *defaults = parse("values.yaml");
    let (own, stored) = (parse("Chart.yaml"), &chart["metadata"]);
    let is_same_file = |file: &Value| {
        files.get(file["name"].text()).is_some_and(|bytes| BASE64_STANDARD.encode(bytes) == file["data"].text())
    };
    let is_stored = |name: &String| chart["templates"].items().iter().any(|file| file["name"] == *name);
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    ["name", "appVersion"].iter().all(|key| word(&own[key]) == word(&stored[key]))
        && is_same_version(&word(&own["version"]), stored["version"].text())
        && chart["templates"].items().iter().chain(chart["files"].items()).all(is_same_file)
        && files.keys().filter(|name| name.starts_with("templates/")).all(is_stored)
}

/// The values as the templates get them.
fn merged<const N: usize>(layers: [&Value; N]) -> Value {
    fn drop_nulls(value: &mut Value) {
        if let Value::Object(entries) = value {
            entries.retain(|_, value| !value.is_null());
            entries.values_mut().for_each(drop_nulls);
        }
    }
    let mut values = json!({});
    layers.into_iter().filter(|layer| layer.is_object()).for_each(|layer| merge(&mut values, layer.clone()));
    drop_nulls(&mut values);
    values
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use orbiter_engine::secret::Content;

    use super::*;

    fn difference_to(stored: &Value, changed: (&str, &str), values: &str) -> Option<&'static str> {
        let files = [
            ("Chart.yaml", "name: shop\nversion: v1.0.0\n"),
            ("values.yaml", "size: 1\nunset:\n"),
            ("templates/a.yaml", "a"),
            changed,
        ];
        let chart = Chart::Folder(Arc::new(files.map(|(name, text)| (name.to_owned(), text.into())).into()));
        let (name, values, secret_texts) = ("shop".to_owned(), Content::plain(values), Vec::new());
        let timeout = Duration::ZERO;
        difference(stored, &HelmRelease { name, chart, values, secret_texts, timeout, retry_after: None })
    }

    #[test]
    fn a_release_stays_as_it_runs_only_with_the_same_chart_and_values() {
        let mut stored = json!({
            "info": {"status": "deployed"},
            "config": {"color": "red"},
            "chart": {
                "metadata": {"name": "shop", "version": "1.0.0+0123456789ab"},
                "templates": [{"name": "templates/a.yaml", "data": "YQ=="}],
                "values": {"size": 1},
            },
        });
        let (same, red) = (("README.md", "ignored"), r#"{"color": "red"}"#);
        assert_eq!(difference_to(&stored, same, red), None);
        assert_eq!(difference_to(&stored, same, r#"{"color": "red", "size": 1}"#), None);
        for (changed, values) in
            [(same, "{}"), (same, r#"{"color": "red", "size": null}"#), (("values.yaml", "size: 2"), red)]
        {
            assert_eq!(difference_to(&stored, changed, values), Some("the tree has other values"), "{values}");
        }
        for changed in
            [("templates/a.yaml", "b"), ("templates/b.yaml", "b"), ("Chart.yaml", "name: shop\nversion: 1.0.1")]
        {
            assert_eq!(difference_to(&stored, changed, red), Some("the tree has another chart"), "{changed:?}");
        }
        stored["info"]["status"] = "failed".into();
        assert_eq!(difference_to(&stored, same, red), Some("its last revision did not succeed"));
    }
}
