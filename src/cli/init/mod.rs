//! `orbiter init`

use std::path::{Path, PathBuf};

use orbiter_artifacts::Version;
use orbiter_repo::{Identity, Recipients};
use serde_json::json;

use super::naming::name_after;
use super::{Exit, Global};
use crate::output::print_result;
use crate::{kinds, schema};

/// The newest Kubernetes that conda-forge is known to have.
const CONDA_VERSION: &str = "1.34.3";

#[derive(clap::Args)]
pub struct Args {
    /// The folder to make the repository in. The orb is named after it
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,

    /// Where the machines come from
    #[arg(long, default_value = "local")]
    provider: ProviderChoice,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ProviderChoice {
    /// Machines in Linux namespaces on this computer
    Local,
    /// Your own machines, reached by SSH
    Static,
}

pub fn run(args: &Args, global: &Global) -> anyhow::Result<Exit> {
    let name = name_after(&std::path::absolute(&args.folder)?);
    let (template, next) = match args.provider {
        ProviderChoice::Local => (include_str!("local.yml"), "run `orbiter plan`, then `orbiter takeoff` as root"),
        ProviderChoice::Static => {
            (include_str!("static.yml"), "put your machines in orb.yml, run `orbiter plan`, and commit")
        }
    };
    let (source, version) = if matches!(args.provider, ProviderChoice::Local) && is_on_path("micromamba") {
        ("conda-forge", CONDA_VERSION.to_owned())
    } else {
        ("upstream", Version::NEWEST_KNOWN.to_string())
    };
    let tree = template.replace("{{ name }}", &yaml_text(&name)).replace("{{ source }}", source);
    let tree = tree.replace("{{ version }}", &version);
    let tree = format!("# yaml-language-server: $schema={}\n{tree}", schema::FILE);
    let json = format!("{:#}\n", kinds::schema());

    let identity_path = global.identity_path()?;
    let (identity, is_new) = Identity::load_or_create(&identity_path)?;
    let recipients = recipients_of(&identity);
    let files =
        [("orb.yml", tree.as_bytes()), (schema::FILE, json.as_bytes()), (Recipients::FILE, recipients.as_bytes())];
    let commit = orbiter_repo::init(&args.folder, &files, &format!("Start the orb {name}"))?;

    let (origin, identity) = (if is_new { "Made" } else { "Using" }, identity_path.display().to_string());
    let nested = checkout_around(&args.folder).map(|outer| {
        format!(
            "It is a git repository of its own, inside the checkout {}. To make it a folder of that checkout, delete \
             {} and commit the files there.\n",
            outer.display(),
            args.folder.join(".git").display()
        )
    });
    let nested = nested.unwrap_or_default();
    let text = format!(
        "Made the orb {name} in {}.\n\
         {nested}\
         {origin} the identity {identity}. Keep a copy: only it opens the orb's secrets.\n\
         Next, in that folder: {next}.",
        args.folder.display()
    );
    print_result(global.json, &json!({"name": name, "commit": commit, "identity": identity}), text)?;
    Ok(Exit::Done)
}

/// The root of the nearest checkout above `folder`.
fn checkout_around(folder: &Path) -> Option<PathBuf> {
    folder.canonicalize().ok()?.ancestors().skip(1).find(|above| above.join(".git").exists()).map(Path::to_owned)
}

pub fn recipients_of(identity: &Identity) -> String {
    format!("# Who can read the secrets. After a change, run `orbiter secret rekey`.\n{}\n", identity.public_key())
}

/// Quotes `null`, the only name that YAML would not read back as text.
fn yaml_text(name: &str) -> String {
    if name == "null" { format!("{name:?}") } else { name.to_owned() }
}

fn is_on_path(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}
