//! `orbiter import orbos`. Nothing is written until the whole file has been read and every secret has opened.

mod balancer;
mod cluster;
mod envelope;
mod field;
mod orb;
mod providers;
#[cfg(test)]
mod tests;
mod translation;

use std::fs;
use std::path::{Path, PathBuf};

use orbiter_engine::names::Name;
use orbiter_engine::text;
use orbiter_engine::yaml::{self, YamlNode};
use serde_json::json;

use self::envelope::MasterKey;
use super::checkout::ImportCheckout;
use super::layout;
use super::outcome::{mistakes_in, print_list};
use crate::bastion::Bastion;
use crate::cli::{Exit, Global};
use crate::error::{CommandError, CommandResult, Usage, bail, ensure};
use crate::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The orbiter.yml
    file: PathBuf,

    /// The orbconfig, often ~/.orb/config, whose master key opens the secrets
    #[arg(long, value_name = "FILE")]
    orbconfig: Option<PathBuf>,

    /// A file with the master key alone
    #[arg(long, value_name = "FILE", conflicts_with = "orbconfig")]
    master_key_file: Option<PathBuf>,

    /// The orb's name [default: that in the present orb.yml, else the folder's]
    #[arg(long)]
    name: Option<Name>,

    /// Replace an orb.yml with uncommitted changes, and secrets that have other values
    #[arg(long)]
    force: bool,
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let repository = &bastion.repository;
    let checkout = ImportCheckout::open(repository)?;
    let path = &checkout.tree_path;
    let name = args.name.clone().map_or_else(|| checkout.orb_name(), Ok)?;
    let source = parse(&args.file)?;
    let (tree, translation) = orb::translate(&source, &name, master_key(args)?)?;
    let text = layout::to_yaml(&tree)?;

    let (folder, identity) = (repository.secrets()?, bastion.identity()?);
    if !args.force {
        checkout.refuse_to_lose_edits(&text).await?;
        for name in folder.list()? {
            let Some(Some(value)) = translation.secrets.get(&name) else { continue };
            let is_same = identity.as_ref().is_some_and(|it| folder.get(&name, it).is_ok_and(|old| old == *value));
            ensure!(is_same, Usage(format!("the secret {name} has another value; remove it, or pass --force")));
        }
    }
    checkout.add_recipients(global)?;
    let (mut written, mut to_set, present) = (Vec::new(), Vec::new(), folder.list()?);
    for (name, value) in &translation.secrets {
        match value {
            Some(value) => written.push(folder.set(name, value, identity.as_ref()).map(|_| name.clone())?),
            None if present.contains(name) => {}
            None => to_set.push(name.clone()),
        }
    }
    checkout.write_tree(&text)?;

    let mistakes = mistakes_in(&text, translation.secrets.keys());
    let (tree, notes) = (path.as_str(), translation.notes);
    if global.json {
        let object =
            json!({"tree": tree, "secrets": written, "secretsToSet": to_set, "notes": notes, "mistakes": mistakes});
        print_json(&object)?;
    } else {
        print(format!("Wrote {path}. It has `paused: true`: stop ORBOS before you remove that."))?;
        print_list("Secrets written", written)?;
        print_list("Secrets to set", to_set.iter().map(|name| format!("orbiter secret set {name}")))?;
        print_list("Changed or not carried over", notes)?;
        print_list("To mend before `orbiter validate` passes", &mistakes)?;
    }
    Ok(if mistakes.is_empty() { Exit::Done } else { Exit::Invalid })
}

fn read(file: &Path) -> CommandResult<Vec<u8>> {
    fs::read(file).map_err(|error| Usage(format!("cannot read {}: {error}; check the path", file.display())).into())
}

fn parse(file: &Path) -> CommandResult<YamlNode> {
    let mut mistakes = Vec::new();
    match yaml::parse(&file.to_string_lossy(), &read(file)?, &mut mistakes) {
        Some(node) if mistakes.is_empty() => Ok(node),
        _ => bail!(CommandError::InvalidTree(mistakes)),
    }
}

fn master_key(args: &Args) -> CommandResult<Option<MasterKey>> {
    let key = match (&args.master_key_file, &args.orbconfig) {
        (Some(file), _) => {
            text::decode(&read(file)?).map_err(|error| Usage(format!("{}: {error}", file.display())))?.into_owned()
        }
        (None, Some(file)) => {
            let missing = || Usage(format!("{} has no `masterkey`; name the orbconfig of this orb", file.display()));
            parse(file)?.get("masterkey").and_then(YamlNode::text).ok_or_else(missing)?.to_owned()
        }
        (None, None) => return Ok(None),
    };
    Ok(Some(MasterKey::new(&key).ok_or_else(|| Usage("a master key has 1 to 32 bytes; check the file".to_owned()))?))
}
