//! `orbiter validate`

use std::sync::Arc;

use orbiter_engine::files::Files;
use orbiter_engine::words::count;
use orbiter_repo::SecretFolder;
use serde_json::json;

use super::Exit;
use super::upgrade_steps::{self, UpgradeStep};
use crate::bastion::{Bastion, LoadedTree};
use crate::error::{CommandError, CommandResult, ensure};
use crate::output::{print, print_json, printable};

pub async fn run(bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let loaded = load_audited(bastion, &bastion.working_files().await?).await?;
    let orb = &loaded.orb;
    let is_old = upgrade_steps::is_from_first_release(&bastion.repository, &orb.name);
    let steps = if is_old { upgrade_steps::needed_by(orb) } else { Vec::new() };
    if json {
        let entries: Vec<_> = orb.outline.iter().map(|entry| json!({"node": entry.path, "kind": entry.kind})).collect();
        print_json(&json!({
            "name": orb.name, "nodes": entries, "mistakes": [], "unchecked": loaded.notices, "upgradeSteps": steps,
        }))?;
        return Ok(Exit::Done);
    }
    if is_old {
        print_upgrade_steps(&steps)?;
    }
    loaded.notices.iter().try_for_each(|notice| print(printable(notice)))?;
    let result = match loaded.unchecked {
        0 => "is valid".to_owned(),
        unchecked => format!("is only partly checked, as {} did not render", count(unchecked, "workload")),
    };
    let (providers, clusters) = (count(orb.providers.len(), "provider"), count(orb.clusters.len(), "cluster"));
    let workloads = count(orb.workloads.values().map(Vec::len).sum(), "workload");
    print(format!("{} {result}: {providers}, {clusters}, {workloads}", orb.name))?;
    Ok(Exit::Done)
}

fn print_upgrade_steps(steps: &[UpgradeStep]) -> anyhow::Result<()> {
    print("As of this checkout's last `git fetch`, Orbiter 0.1.0 runs this orb. Before you upgrade:\n")?;
    for UpgradeStep { paths, change, step } in steps {
        let paths: Vec<_> = paths.iter().map(ToString::to_string).collect();
        print(format!("{}: {change}.\n  {step}.\n", paths.join(", ")))?;
    }
    print("Read `orbiter plan`, and CHANGELOG.md for the steps that depend on machines and workloads.\n")
}

/// Loads the tree without decrypting, and also refuses a repository that leaks secrets.
pub async fn load_audited(bastion: &Bastion, files: &Arc<dyn Files>) -> CommandResult<LoadedTree> {
    let (loaded, leaks) = (bastion.load_sealed(files).await, SecretFolder::audit(&bastion.repository, &**files));
    if let Err(CommandError::InvalidTree(mistakes)) = &loaded {
        return Err(CommandError::InvalidTree([mistakes.clone(), leaks.unwrap_or_default()].concat()));
    }
    let (loaded, leaks) = (loaded?, leaks?);
    ensure!(leaks.is_empty(), CommandError::InvalidTree(leaks));
    Ok(loaded)
}
