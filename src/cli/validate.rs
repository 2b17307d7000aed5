//! `orbiter validate`

use serde_json::json;

use orbiter_engine::words::count;

use super::Exit;
use crate::bastion::Bastion;
use crate::view::{print, print_json, printable};

pub async fn run(bastion: &Bastion, json: bool) -> anyhow::Result<Exit> {
    let loaded = bastion.load_sealed(&bastion.draft().await?).await?;
    let orb = &loaded.orb;
    if json {
        let nodes: Vec<_> = orb.outline.iter().map(|entry| json!({"node": entry.path, "kind": entry.kind})).collect();
        print_json(&json!({"name": orb.name, "nodes": nodes, "mistakes": [], "unchecked": loaded.notices}))?;
        return Ok(Exit::Done);
    }
    loaded.notices.iter().try_for_each(|notice| print(printable(notice)))?;
    print(format!(
        "{} is valid: {}, {}, {}",
        orb.name,
        count(orb.providers.len(), "provider"),
        count(orb.clusters.len(), "cluster"),
        count(orb.workloads.values().map(Vec::len).sum(), "workload"),
    ))?;
    Ok(Exit::Done)
}
