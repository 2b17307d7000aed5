//! `orbiter backup`

use std::sync::Arc;

use anyhow::Context;
use indicatif::HumanBytes;
use orbiter_engine::kind::{BackupLine, Backups, Cluster};
use orbiter_engine::run::RunMode;
use orbiter_engine::tree::{Entry, Orb};

use super::kubeconfig::find_cluster;
use super::run::{PreparedRun, RunArgs, command_run, read_within};
use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::error::{CommandResult, Usage};
use crate::output::{print_result, table};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's name or path [default: the only one]
    cluster: Option<String>,

    /// List the backups in the store, and take none
    #[arg(long)]
    list: bool,

    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    if args.list {
        return list(args, bastion, global).await;
    }
    let prepared = PreparedRun::prepare(bastion, &args.run).await?;
    let request = prepared.request(RunMode::Takeoff);
    let (cluster, backups) = find_backups(&request.orb, args.cluster.as_deref())?;
    let env = bastion.engine(&prepared.state, Arc::new(drop)).env(&request);
    let replacement = backups.backing_up(&env).with_context(|| cluster.path.clone())?;
    Ok(prepared.execute(&command_run(&request, &cluster.path, replacement, Vec::new()), &args.run, global).await?)
}

async fn list(args: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let (engine, request) = read_within(bastion, args.run.timeout, Box::pin(bastion.in_force())).await?;
    let (cluster, backups) = find_backups(&request.orb, args.cluster.as_deref())?;
    let lines = backups.list(&engine.env(&request)).await.with_context(|| cluster.path.clone())?;
    let row = |line: &BackupLine| {
        let whose = if line.own { "this one" } else { "another" };
        [line.name.clone(), line.taken_at.to_string(), HumanBytes(line.bytes).to_string(), whose.to_owned()]
    };
    print_result(global.json, &lines, table(["BACKUP", "TAKEN", "SIZE", "CLUSTER"], lines.iter().map(row)))?;
    Ok(Exit::Done)
}

type ClusterBackups<'a> = (&'a Entry<Arc<dyn Cluster>>, &'a dyn Backups);

pub fn find_backups<'a>(orb: &'a Orb, name: Option<&str>) -> Result<ClusterBackups<'a>, Usage> {
    let cluster = find_cluster(orb, name)?;
    match cluster.adapted.backups() {
        None => Err(Usage(format!("{} is not run by Orbiter; use the backups of whoever runs it", cluster.path))),
        Some(_) if cluster.flags.destroy => Err(Usage(format!("{} has `destroy: true`; remove that", cluster.path))),
        Some(backups) => Ok((cluster, backups)),
    }
}
