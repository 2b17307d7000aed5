//! The command line. Each command has a module of its own.

mod backup;
mod bundle;
mod completions;
mod daemon;
mod destroy;
mod exit;
mod history;
mod import;
mod init;
mod kubeconfig;
mod naming;
mod node;
mod pause;
mod plan;
mod rekey;
mod render;
mod restore;
mod run;
mod secret;
mod state;
mod status;
mod takeoff;
mod trail;
mod upgrade_steps;
mod validate;
mod versions;
mod why;

use clap::{Parser, Subcommand};
pub use exit::{Exit, report_error};

use crate::bastion::Bastion;
use crate::error::CommandResult;
use crate::global::Global;
use crate::kinds;
use crate::output::print_json;

const EXIT_CODES: &str =
    "Exit codes: 0 done, 1 failed, 2 bad usage or an invalid tree, 3 pending, blocked or degraded.";

#[derive(Parser)]
#[command(version, about, after_help = EXIT_CODES, max_term_width = 120)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    pub global: Global,
}

impl Args {
    pub fn is_daemon(&self) -> bool {
        matches!(self.command, Command::Daemon(_))
    }
}

#[derive(Subcommand)]
enum Command {
    /// Make a new repository with a first commit, and an age identity if there is none
    Init(init::Args),
    /// Report every mistake in the tree, offline
    Validate,
    /// Show what would change, and change nothing
    Plan(plan::Args),
    /// Converge once, then exit
    Takeoff(run::RunArgs),
    /// Converge for ever, and serve a status page
    Daemon(Box<daemon::Args>),
    /// Show the last recorded state, from git alone
    Status,
    /// Follow what is wrong or waits down to its causes, with their evidence
    Why(why::Args),
    /// Show which commit, by whom, did what and how it ended, from git alone
    History(history::Args),
    /// Show the versions that the clusters run and can get, and when their support ends
    Versions,
    /// Stop all changes to the orb, an entry or a machine; needs no commit
    Pause(pause::PauseArgs),
    /// End a pause
    Resume(pause::ResumeArgs),
    /// Tear the orb or one entry down, children first
    Destroy(destroy::Args),
    /// Manage the encrypted files in secrets/
    #[command(subcommand)]
    Secret(secret::Command),
    /// Look at machines, run commands on them, and ask for a reboot or a replacement
    #[command(subcommand)]
    Node(node::Command),
    /// Print a kubeconfig
    Kubeconfig(kubeconfig::Args),
    /// Print a workload's final objects, offline, with placeholders for secrets
    Render(render::Args),
    /// Move in from another tool
    #[command(subcommand)]
    Import(import::Command),
    /// Back a cluster's etcd and keys up now, or list its backups
    Backup(backup::Args),
    /// Take a cluster back to a backup
    Restore(restore::Args),
    /// Write the binaries, images and charts that the tree needs into one archive, or load one
    Bundle(bundle::Args),
    /// Manage trust in the state branch
    #[command(subcommand)]
    State(state::Command),
    /// Print the JSON Schema of orb.yml, for editors
    Schema,
    /// Print the script that completes commands and options in a shell
    Completions(completions::Args),
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: std::path::PathBuf },
}

pub async fn run(Args { command, global }: Args) -> CommandResult<Exit> {
    let bastion = || Bastion::open(&global);
    match command {
        Command::Init(args) => Ok(init::run(&args, &global)?),
        Command::Validate => validate::run(&bastion()?, global.json).await,
        Command::Plan(args) => plan::run(&args, &bastion()?, global.json).await,
        Command::Takeoff(args) => takeoff::run(&args, &bastion()?, &global).await,
        Command::Daemon(args) => daemon::run(*args, &bastion()?).await,
        Command::Status => status::run(&bastion()?, global.json).await,
        Command::Why(args) => why::run(&args, &bastion()?, global.json).await,
        Command::History(args) => history::run(args, &bastion()?, global.json).await,
        Command::Versions => versions::run(&bastion()?, global.json).await,
        Command::Pause(args) => pause::pause(args, &bastion()?, global.json).await,
        Command::Resume(args) => pause::resume(args, &bastion()?, global.json).await,
        Command::Destroy(args) => destroy::run(&args, &bastion()?, &global).await,
        Command::Secret(command) => secret::run(command, &bastion()?, &global).await,
        Command::Node(command) => node::run(command, &bastion()?, &global).await,
        Command::Kubeconfig(args) => kubeconfig::run(&args, &bastion()?).await,
        Command::Render(args) => render::run(&args, &bastion()?, global.json).await,
        Command::Import(command) => import::run(command, &bastion()?, &global).await,
        Command::Backup(args) => backup::run(&args, &bastion()?, &global).await,
        Command::Restore(args) => restore::run(&args, &bastion()?, &global).await,
        Command::Bundle(args) => bundle::run(&args, &global).await,
        Command::State(command) => state::run(command, &bastion()?, &global).await,
        Command::Schema => Ok(print_json(&kinds::schema()).map(|()| Exit::Done)?),
        Command::Completions(args) => Ok(completions::run(&args)?),
        Command::ManPages { folder } => Ok(completions::write_man_pages(&folder)?),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_command_line_is_consistent() {
        <super::Args as clap::CommandFactory>::command().debug_assert();
    }
}
