//! `orbiter backup`, and what it shares with `restore`.

use std::sync::Arc;

use anyhow::Context;
use indicatif::HumanBytes;
use orbiter_engine::kind::{BackupLine, Backups, Cluster};
use orbiter_engine::names::NodePath;
use orbiter_engine::run::{Job, Mode};
use orbiter_engine::tree::{Entry, Orb};

use super::exit::Usage;
use super::flight::{self, Flight};
use super::kubeconfig::find_cluster;
use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::view::table::table;
use crate::view::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's name or path [default: the only one]
    cluster: Option<String>,

    /// List the backups in the store, and take none
    #[arg(long)]
    list: bool,

    #[command(flatten)]
    flight: flight::Args,
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> anyhow::Result<Exit> {
    if args.list {
        return list(args, bastion, global).await;
    }
    let flight = Flight::prepare(bastion).await?;
    let job = flight.loaded.job(&flight.tip, Mode::Takeoff);
    let (cluster, backups) = find_backups(&job.orb, args.cluster.as_deref())?;
    let env = bastion.engine(&flight.state, Arc::new(drop)).env(&job);
    let stand_in = backups.backing_up(&env).with_context(|| cluster.path.clone())?;
    flight.fly(&errand(&job, &cluster.path, stand_in, Vec::new()), &args.flight, global).await
}

async fn list(args: &Args, bastion: &Bastion, global: &Global) -> anyhow::Result<Exit> {
    let (engine, job) = bastion.in_force().await?;
    let (cluster, backups) = find_backups(&job.orb, args.cluster.as_deref())?;
    let lines = backups.list(&engine.env(&job)).await.with_context(|| cluster.path.clone())?;
    let row = |line: BackupLine| {
        let whose = if line.own { "this one" } else { "another" };
        [line.name, line.taken_at.to_string(), HumanBytes(line.bytes).to_string(), whose.to_owned()]
    };
    if global.json {
        print_json(&lines)?;
    } else {
        print(table(["BACKUP", "TAKEN", "SIZE", "CLUSTER"], lines.into_iter().map(row)))?;
    }
    Ok(Exit::Done)
}

type Found<'a> = (&'a Entry<Arc<dyn Cluster>>, &'a dyn Backups);

pub fn find_backups<'a>(orb: &'a Orb, name: Option<&str>) -> Result<Found<'a>, Usage> {
    let cluster = find_cluster(orb, name)?;
    match cluster.node.backups() {
        None => Err(Usage(format!("{} is not run by Orbiter; use the backups of whoever runs it", cluster.path))),
        Some(_) if cluster.flags.destroy => Err(Usage(format!("{} has `destroy: true`; remove that", cluster.path))),
        Some(backups) => Ok((cluster, backups)),
    }
}

/// `job`, with `stand_in` in the cluster's place.
pub fn errand(job: &Job, cluster: &NodePath, stand_in: Arc<dyn Cluster>, providers: Vec<NodePath>) -> Job {
    let mut orb = Orb::clone(&job.orb);
    if let Some(entry) = orb.clusters.get_mut(cluster.name()) {
        entry.node = stand_in;
    }
    Job { orb: Arc::new(orb), commit: job.commit.clone(), mode: Mode::Errand { cluster: cluster.clone(), providers } }
}
