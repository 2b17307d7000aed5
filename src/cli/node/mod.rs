//! `orbiter node`

mod drain;
mod edit;
mod exec;
mod list;
mod logs;
mod output;
mod request;
mod select;
mod shell;

use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::error::CommandResult;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the machines with their role, version and health, and what is pending on them
    List,
    /// Run a command as root on a machine, a pool or all machines
    Exec(exec::Args),
    /// Open root's shell on a machine
    Shell { name: String },
    /// Print a machine's journal, with secrets masked
    Logs(logs::Args),
    /// Move the pods off a node and pause its machine, until `orbiter resume NAME`
    Drain(drain::Args),
    /// Ask for one reboot of a machine, by setting its `rebootAfter` in the work tree
    Reboot { name: String },
    /// Ask for a machine to be replaced, by setting its `replaceAfter` in the work tree
    Replace { name: String },
}

pub async fn run(command: Command, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let json = global.json;
    match command {
        Command::List => list::run(bastion, json).await,
        Command::Exec(args) => exec::run(&args, bastion, json).await,
        Command::Shell { name } => shell::run(&name, bastion, json).await,
        Command::Logs(args) => logs::run(&args, bastion, json).await,
        Command::Drain(args) => drain::run(&args, bastion, global).await,
        Command::Reboot { name } => request::run(bastion, &name, request::REBOOT, json).await,
        Command::Replace { name } => request::run(bastion, &name, request::REPLACE, json).await,
    }
}
