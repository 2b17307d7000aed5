//! The changelog's upgrade steps that apply to a tree which release 0.1.0 was the last to apply.

use orbiter_engine::files::RepoPath;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::tree::Orb;
use orbiter_engine::yaml;
use orbiter_repo::Repository;
use serde::Serialize;
use serde_json::Value;

use crate::advice::without_links;

const CHANGELOG: &str = include_str!("../../CHANGELOG.md");
const CLUSTER: &str = "KubernetesCluster";

/// Whether an entry of this kind, with this spec, needs a step.
type Condition = fn(&str, &Value) -> bool;

/// The steps that a spec alone decides, each by the first words of its row in the changelog.
const CONDITIONS: [(&str, Condition); 12] = [
    ("A user's `keys:` with no entry", |_, spec| has_users_without_keys(spec)),
    ("`upgradeAfter` reboots", |_, spec| !find(spec, "upgradeAfter").is_empty()),
    ("NodePorts and host ports are closed", |kind, spec| is_cloud(kind) || spec.get("firewall").is_some()),
    ("An endpoint's `allow`", |kind, spec| kind == "LoadBalancer" && !find(spec, "allow").is_empty()),
    ("The cloud drivers make more calls", |kind, _| matches!(kind, "Ec2Provider" | "GceProvider")),
    ("Cloud nodes get HAProxy", |kind, _| is_cloud(kind)),
    ("A private EC2 network", |kind, spec| kind == "Ec2Provider" && spec["network"]["private"] == true),
    ("Clusters that Orbiter made get", |kind, spec| kind == CLUSTER && spec["hardening"].is_null()),
    ("Every cluster is backed up", |kind, spec| {
        kind == CLUSTER && spec["backup"] != false && spec["backup"]["every"].is_null()
    }),
    ("Orbiter ships", |kind, spec| kind == CLUSTER && spec["artifacts"]["source"] != "conda-forge"),
    ("A cluster that Orbiter made gets the StorageClass", |kind, spec| {
        kind == CLUSTER && spec["localStorage"].is_null()
    }),
    ("Deleting from an `ExternalCluster`", |kind, _| kind == "ExternalCluster"),
];

#[derive(Serialize)]
pub struct UpgradeStep {
    #[serde(rename = "nodes")]
    pub paths: Vec<TreePath>,
    pub change: String,
    pub step: String,
}

/// Whether the checkout's copy of the state branch has format 1. The first write of a later release raises it.
pub fn is_from_first_release(repository: &Repository, orb: &Name) -> bool {
    let format_on = |prefix: &str| {
        let commit = repository.revision(&format!("refs/{prefix}/orbiter/state/{orb}")).ok()?;
        let header = commit.files.read(&RepoPath::default().join("orb.json").ok()?).ok()?;
        serde_json::from_slice::<Value>(&header).ok()?["format"].as_u64()
    };
    ["remotes/origin", "heads"].into_iter().filter_map(format_on).max() == Some(1)
}

pub fn needed_by(orb: &Orb) -> Vec<UpgradeStep> {
    let spec =
        |path: &TreePath| orb.specs.get(path).and_then(|spec| yaml::decode::<Value>(spec, &mut Vec::new()).value);
    let entries: Vec<_> = orb.outline.iter().map(|it| (it, spec(&it.path).unwrap_or_default())).collect();
    let step = |(start, applies): (&str, Condition)| {
        let affected = entries.iter().filter(|(entry, spec)| applies(&entry.kind, spec));
        let paths: Vec<_> = affected.map(|(entry, _)| entry.path.clone()).collect();
        let (change, step) = row(start)?;
        (!paths.is_empty()).then_some(UpgradeStep { paths, change, step })
    };
    CONDITIONS.into_iter().filter_map(step).collect()
}

/// The two cells of a row: what changes, and what to do.
fn row(start: &str) -> Option<(String, String)> {
    let mut rows = CHANGELOG.lines().filter_map(|line| line.strip_prefix("| ")?.strip_suffix(" |")?.split_once(" | "));
    let (change, step) = rows.find(|(change, _)| change.starts_with(start))?;
    Some((without_links(change), without_links(step)))
}

fn is_cloud(kind: &str) -> bool {
    matches!(kind, "CloudscaleProvider" | "Ec2Provider" | "GceProvider")
}

fn has_users_without_keys(spec: &Value) -> bool {
    let mut users = find(spec, "users").into_iter().filter_map(Value::as_object).flat_map(|users| users.values());
    users.any(|user| user.get("keys").is_some_and(Value::is_null))
}

/// The values of `key` at any depth.
fn find<'a>(value: &'a Value, key: &str) -> Vec<&'a Value> {
    match value {
        Value::Object(map) => map.get(key).into_iter().chain(map.values().flat_map(|it| find(it, key))).collect(),
        Value::Array(list) => list.iter().flat_map(|it| find(it, key)).collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_condition_has_its_row_in_the_changelog() {
        for (start, _) in CONDITIONS {
            assert!(row(start).is_some(), "no row of CHANGELOG.md starts with {start:?}");
        }
    }
}
