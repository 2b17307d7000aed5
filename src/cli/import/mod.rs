//! `orbiter import`

mod checkout;
mod cluster;
mod layout;
mod orbos;
mod outcome;

use super::{Exit, Global};
use crate::bastion::Bastion;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write orb.yml and its secrets from the orbiter.yml of ORBOS
    Orbos(orbos::Args),
    /// Write orb.yml from a running kubeadm cluster, or recover a lost state branch from it
    Cluster(cluster::Args),
}

pub async fn run(command: Command, bastion: &Bastion, global: &Global) -> anyhow::Result<Exit> {
    match command {
        Command::Orbos(args) => orbos::run(&args, bastion, global).await,
        Command::Cluster(args) => cluster::run(&args, bastion, global).await,
    }
}
