//! `orbiter import`

mod checkout;
mod cluster;
mod flux;
mod layout;
mod orbos;
mod outcome;

use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::error::CommandResult;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write orb.yml and its secrets from the orbiter.yml of ORBOS
    Orbos(orbos::Args),
    /// Write orb.yml from a running kubeadm cluster, or recover a lost state branch from it
    Cluster(cluster::Args),
    /// Add the workloads of a Flux repository to orb.yml, with their files and secrets
    Flux(flux::Args),
}

pub async fn run(command: Command, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    match command {
        Command::Orbos(args) => orbos::run(&args, bastion, global).await,
        Command::Cluster(args) => cluster::run(&args, bastion, global).await,
        Command::Flux(args) => flux::run(&args, bastion, global).await,
    }
}
