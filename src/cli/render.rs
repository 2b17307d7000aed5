//! `orbiter render`

use anyhow::Context;

use super::Exit;
use crate::bastion::{Bastion, LoadedTree};
use crate::error::{CommandResult, Usage, bail, ensure};
use crate::output::{print_bytes, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// A workload's path, such as clusters/main/workloads/shop, or its name if no other has it
    #[arg(id = "node", value_name = "NODE")]
    path: String,
    /// For an App, also show which layer each value came from
    #[arg(long)]
    explain: bool,
}

pub async fn run(args: &Args, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    let LoadedTree { orb, workloads, .. } = bastion.load_sealed(&bastion.working_files().await?).await?;
    let all = || orb.clusters.keys().flat_map(|name| workloads.entries(name).iter().map(move |entry| (name, entry)));
    let wanted = args.path.trim_matches('/');
    let found: Vec<_> = all().filter(|(_, entry)| [entry.path.as_str(), entry.path.name()].contains(&wanted)).collect();
    let [(cluster, entry)] = found[..] else {
        let paths: Vec<_> = found.iter().map(|(_, entry)| entry.path.as_str()).collect();
        ensure!(paths.is_empty(), Usage(format!("several workloads have that name; use one of {}", paths.join(", "))));
        let known = all().map(|(_, entry)| if wanted.contains('/') { entry.path.as_str() } else { entry.path.name() });
        bail!(Usage::unknown("workload", wanted, known));
    };
    let set = workloads.of(cluster);
    let rendered = bastion.workload_stage.render(&set, entry, &bastion.cache_dir).await;
    let mut rendered = rendered.with_context(|| entry.path.to_string())?;
    if args.explain {
        rendered.origins = entry.adapted.blueprint.origins.clone();
        ensure!(!rendered.origins.is_empty(), Usage(format!("a {} has no layers; leave out --explain", entry.kind)));
    }
    if json { print_json(&rendered) } else { print_bytes(rendered.to_yaml()?.as_bytes()) }?;
    Ok(Exit::Done)
}
