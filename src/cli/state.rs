//! `orbiter state`

use orbiter_repo::{Identity, StateBranch};
use serde_json::json;

use super::{Exit, Global};
use crate::bastion::Bastion;
use crate::error::CommandResult;
use crate::output::{print, print_result};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Accept the state branch as it is now, for this branch, folder and identity. Read its log first
    Adopt,
    /// Print the allowed-signers line that makes another bastion trust the state which this identity writes
    Key,
}

pub async fn run(command: Command, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    match command {
        Command::Adopt => {
            let name = bastion.orb_name(&bastion.repository.fetch().await?).await?;
            StateBranch::adopt(&bastion.repository, &name, bastion.state_options()?).await?;
            let branch = format!("orbiter/state/{name}");
            print_result(global.json, &json!({"adopted": branch}), format!("adopted {branch}"))?;
        }
        // The line is meant for a file, so it is never JSON.
        Command::Key => print(Identity::load(&global.identity_path()?)?.signer_line()?)?,
    }
    Ok(Exit::Done)
}
