//! `orbiter import flux`. Nothing is written until the whole repository has been read and every secret has opened.
//!
//! `discovery` builds the Kustomizations as kustomize-controller does, `workloads` turns their objects into entries of
//! the tree and files, and `output` adds those to the checkout.

mod build;
mod chart;
mod cluster;
mod discovery;
mod document;
mod masks;
mod order;
mod output;
mod release;
mod resource;
mod sops;
mod sources;
mod substitute;
mod translation;
mod tree_edit;
mod values;
mod workloads;

use std::path::PathBuf;

use orbiter_engine::names::Name;
use orbiter_engine::words::count;
use serde_json::json;

use self::cluster::RunningCluster;
use self::discovery::FluxRepository;
use self::sops::Sops;
use super::checkout::ImportCheckout;
use super::outcome::print_list;
use crate::bastion::Bastion;
use crate::cli::{Exit, Global};
use crate::error::CommandResult;
use crate::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's folder in a checkout of the Flux repository, such as ../fleet/clusters/production
    path: PathBuf,

    /// Read from the running cluster what the repository leaves open: the versions within ranges, ConfigMaps and Secrets
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The age key for files that SOPS encrypted [default: the keys that sops finds itself]
    #[arg(long, value_name = "FILE")]
    age_key: Option<PathBuf>,

    /// A folder with the files of another GitRepository, OCIRepository or Bucket. Can be repeated
    #[arg(long, value_name = "[NAMESPACE/]NAME=FOLDER", value_parser = named_folder)]
    source: Vec<(String, PathBuf)>,

    /// The cluster that gets the workloads. A new one is an ExternalCluster [default: the tree's only one, else main]
    #[arg(long, value_name = "NAME")]
    cluster: Option<Name>,

    /// Replace workloads of the same names, their files, and secrets that have other values
    #[arg(long)]
    force: bool,
}

fn named_folder(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, folder) = text.split_once('=').ok_or("write NAME=FOLDER")?;
    Ok((name.to_owned(), folder.into()))
}

pub async fn run(args: &Args, bastion: &Bastion, global: &Global) -> CommandResult<Exit> {
    let checkout = ImportCheckout::open(&bastion.repository)?;
    let target = output::ImportTarget::choose(&checkout, args.cluster.clone())?;
    if let Some(key) = &args.age_key {
        sops::refuse_key_in_checkout(key, &checkout.work_tree.locate(bastion.repository.dir())?)?;
    }
    let (sops, cluster) = (Sops::new(args.age_key.as_deref())?, RunningCluster::new(args.kubeconfig.clone()));
    let mut flux = FluxRepository::open(&args.path, &args.source, sops, cluster)?;
    let kustomizations = flux.build_all().await?;
    let translation = workloads::translate(&mut flux, &kustomizations, &target.cluster).await?;
    target.write(&translation, &checkout, bastion, global, args.force)?;

    let to_set = target.secrets_to_set(bastion)?;
    let mistakes = output::mistakes(bastion, &to_set).await?;
    let (tree, notes) = (checkout.tree_path.as_str(), flux.notes());
    let (workloads, secrets): (Vec<_>, Vec<_>) =
        (translation.workloads.keys().collect(), translation.secrets.keys().collect());
    if global.json {
        print_json(&json!({
            "tree": tree, "workloads": workloads, "secrets": secrets, "secretsToSet": to_set,
            "notes": notes, "mistakes": mistakes,
        }))?;
    } else {
        print(format!("Added {} to clusters/{} in {tree}.", count(workloads.len(), "workload"), target.cluster))?;
        print("Read `orbiter plan`, and stop Flux's controllers before the first takeoff.")?;
        print_list("Secrets written", secrets)?;
        print_list("Secrets to set", to_set.iter().map(|name| format!("orbiter secret set {name}")))?;
        print_list("Changed or not carried over", notes)?;
        print_list("To mend before `orbiter validate` passes", &mistakes)?;
    }
    Ok(if mistakes.is_empty() { Exit::Done } else { Exit::Invalid })
}
