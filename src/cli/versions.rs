//! `orbiter versions`

use anyhow::Context;
use orbiter_engine::kind::{ClusterVersions, MachineVersions, ReleaseLine};
use orbiter_engine::names::TreePath;
use serde_json::json;

use super::Exit;
use crate::bastion::Bastion;
use crate::error::CommandResult;
use crate::output::{print_result, printable, table};

pub async fn run(bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let (mut engine, request) = bastion.in_force().await?;
    let (_, fleet) = engine.preview(&request).await;
    let env = engine.env(&request);
    let (mut objects, mut sections) = (serde_json::Map::new(), Vec::new());
    for (name, cluster) in &request.orb.clusters {
        if let Some(versions) = cluster.adapted.versions(&env, &fleet).await.with_context(|| cluster.path.clone())? {
            sections.push(describe(&cluster.path, &versions));
            objects.insert(name.to_string(), json!(versions));
        }
    }
    if sections.is_empty() {
        sections.push("The tree has no cluster that Orbiter runs.".to_owned());
    }
    print_result(json, &json!({"clusters": objects}), sections.join("\n\n"))?;
    Ok(Exit::Done)
}

fn describe(path: &TreePath, versions: &ClusterVersions) -> String {
    let cell = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".to_owned());
    let machine =
        |it: &MachineVersions| [it.name.to_string(), cell(&it.kubernetes), cell(&it.etcd), cell(&it.containerd)];
    let release = |it: &ReleaseLine| {
        let support = match (it.end_of_life, it.supported) {
            (Some(end), Some(true)) => format!("until {end}"),
            (Some(end), _) => format!("ended on {end}"),
            (None, _) => "newer than this Orbiter, untested".to_owned(),
        };
        [it.minor.clone(), cell(&it.available), support]
    };
    let pin = versions.pinned_etcd.as_ref().map(|etcd| format!(" and etcd {etcd}")).unwrap_or_default();
    let mut parts = vec![format!("{path}: the tree asks for Kubernetes {}{pin}", versions.wanted)];
    if !versions.machines.is_empty() {
        parts.push(table(["MACHINE", "KUBERNETES", "ETCD", "CONTAINERD"], versions.machines.iter().map(machine)));
    }
    parts.push(table(["MINOR", "AVAILABLE", "SUPPORT"], versions.releases.iter().map(release)));
    parts
        .extend(versions.source_error.iter().map(|error| printable(&format!("What is available is unknown: {error}"))));
    parts.join("\n\n")
}
