//! `orbiter secret`

use std::io::{IsTerminal, Read};

use orbiter_engine::files::LARGEST_SECRET;
use orbiter_engine::names::{SecretName, TreePath};
use orbiter_engine::secret::Secret;
use orbiter_engine::tree;
use orbiter_repo::{Identity, SecretFolder, WrittenSecret};
use rustix::fs::{FileType, fstat};
use serde_json::json;
use tracing::info;

use super::{Exit, Global, rekey, trail};
use crate::bastion::Bastion;
use crate::error::{CommandResult, Usage, ensure};
use crate::output::secret::print_secret;
use crate::output::{print, print_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Encrypt standard input into secrets/NAME.age in the work tree
    Set {
        name: SecretName,
        /// Keep the newline that ends a single line which is typed or piped in
        #[arg(long)]
        raw: bool,
    },
    /// Print a secret
    Get { name: SecretName },
    /// List the names
    List,
    /// Delete a secret from the work tree
    Remove { name: SecretName },
    /// Encrypt every secret to the present secrets/recipients.txt, and tell what former readers still know
    Rekey,
}

pub async fn run(command: Command, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let repository = &bastion.repository;
    let identity = || Identity::load(&global.identity_path()?);
    let (names, text) = match command {
        Command::Get { name } => {
            let files = bastion.working_files().await?;
            let secret = SecretFolder::get_in(&*files, repository.dir(), &name, &identity()?)?;
            let orb = match tree::orb_name(&bastion.source(&files, None)) {
                Ok(orb) => Some(orb),
                Err(_) => bastion.recorded_orb().await,
            };
            if let Some(orb) = orb {
                trail::record(bastion, &orb, &format!("read the secret {name}"), [(TreePath::root(), None)]).await;
            }
            print_secret(secret.expose())?;
            return Ok(Exit::Done);
        }
        Command::List => {
            let names = SecretFolder::list_in(&*bastion.working_files().await?, repository.dir())?;
            let lines = names.iter().map(SecretName::as_str).collect::<Vec<_>>().join("\n");
            (names, lines)
        }
        Command::Set { name, raw } => {
            let folder = repository.secrets()?;
            let path = folder.path(&name)?;
            let text = match folder.set(&name, &read_value(raw)?, bastion.identity()?.as_ref())? {
                WrittenSecret::Unchanged => format!("{path} has this value already"),
                WrittenSecret::Created | WrittenSecret::Replaced => format!("wrote {path}; commit it"),
            };
            (vec![name], text)
        }
        Command::Remove { name } => {
            let folder = repository.secrets()?;
            folder.remove(&name)?;
            let text = format!("removed {}; commit that, and mind that git's history keeps it", folder.path(&name)?);
            (vec![name], text)
        }
        Command::Rekey => return Ok(rekey::run(bastion, &identity()?, global.json).await?),
    };
    if global.json {
        print_json(&json!({"secrets": names}))?;
    } else if !text.is_empty() {
        print(text)?;
    }
    Ok(Exit::Done)
}

fn read_value(raw: bool) -> CommandResult<Secret> {
    let stdin = std::io::stdin();
    if stdin.is_terminal() {
        info!("Type or paste the value, then press Ctrl-D. It shows as you type.");
    }
    let is_file = fstat(&stdin).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::RegularFile);
    let mut value = Vec::new();
    stdin.take(LARGEST_SECRET + 1).read_to_end(&mut value)?;
    let too_large = format!("the value is over {} MiB; keep it elsewhere", LARGEST_SECRET >> 20);
    ensure!(value.len() as u64 <= LARGEST_SECRET, Usage(too_large));
    match single_line(&value).map(str::len) {
        _ if raw => {}
        Some(_) if is_file => info!("The file is stored whole, with the newline that ends its only line."),
        Some(length) => value.truncate(length),
        None => {}
    }
    // Most likely the command before the pipe failed, and the old value would be lost.
    ensure!(!value.is_empty(), Usage("standard input is empty; pipe the value in".to_owned()));
    Ok(Secret::new(value))
}

/// The text before the newline, if the value is one line of text that ends in one. A binary key is not.
fn single_line(value: &[u8]) -> Option<&str> {
    let line = str::from_utf8(value).ok()?.strip_suffix('\n')?;
    let line = line.strip_suffix('\r').unwrap_or(line);
    (!line.contains(|c: char| c.is_control() && c != '\t')).then_some(line)
}
