//! `orbiter node drain`

use std::sync::Arc;

use orbiter_engine::run::RunMode;
use tracing::info;

use super::select::Machines;
use crate::bastion::Bastion;
use crate::cli::run::{PreparedRun, RunArgs, command_run};
use crate::cli::{Exit, Global};
use crate::error::{CommandResult, Usage};

#[derive(clap::Args)]
pub struct Args {
    name: String,

    #[command(flatten)]
    run: RunArgs,
}

/// The drain is a step like any other, so the lease, the pool's budget and window, quorum and `discard` apply to it.
pub async fn run(Args { name, run }: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let prepared = PreparedRun::prepare(bastion, run).await?;
    let takeoff = prepared.request(RunMode::Takeoff);
    let machines = Machines::list(&mut bastion.engine(&prepared.state, Arc::new(drop)), takeoff.clone()).await;
    let machine = &machines.named(name)?.machine;
    let cluster = takeoff.orb.clusters.values().find(|cluster| cluster.adapted.pools().contains(&machine.pool));
    let draining = cluster.and_then(|cluster| Some((&cluster.path, cluster.adapted.draining(&machine.name)?)));
    let in_none =
        || Usage(format!("{name} is in no cluster, so it runs no pods; to leave it alone, run `orbiter pause {name}`"));
    let (path, draining) = draining.ok_or_else(in_none)?;
    let exit = prepared.execute(&command_run(&takeoff, path, draining, Vec::new()), run, global).await?;
    if exit == Exit::Done {
        info!("{name} is drained and paused. After `orbiter resume {name}`, the daemon or a takeoff uncordons it.");
    }
    Ok(exit)
}
