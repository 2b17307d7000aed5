//! `orbiter bundle`

use std::path::{Path, PathBuf};

use anyhow::Context;
use indicatif::HumanBytes;
use orbiter_artifacts::bundle::{self, BundleItem};
use orbiter_artifacts::{Architecture, Version};
use orbiter_engine::kind::DownloadRequest;
use serde_json::json;

use super::{Exit, Global};
use crate::bastion::{Bastion, LoadedTree};
use crate::error::CommandResult;
use crate::output::{print_result, printable, table};

#[derive(clap::Args)]
pub struct Args {
    /// The archive to write, or with --load to read
    file: PathBuf,

    /// Verify the archive and put its files into the cache; needs no repository
    #[arg(long, conflicts_with_all = ["arch", "upgrade_from"])]
    load: bool,

    /// The machines' architecture, amd64 or arm64; may be repeated [default: this computer's]
    #[arg(long, value_parser = Architecture::from_uname)]
    arch: Vec<Architecture>,

    /// Also take the Kubernetes versions that an upgrade from this one goes through
    #[arg(long, value_name = "VERSION")]
    upgrade_from: Option<Version>,
}

pub async fn run(args: &Args, global: &Global) -> CommandResult<Exit> {
    if args.load {
        let items = bundle::load(&args.file, &global.cache_dir()?).await?;
        show(&args.file, &items, None, &[], global.json)?;
        return Ok(Exit::Done);
    }
    let bastion = Bastion::open(global)?;
    let LoadedTree { orb, workloads, .. } = bastion.load(&bastion.working_files().await?).await?;
    let own = || vec![std::env::consts::ARCH.to_owned()];
    let request = DownloadRequest {
        cache_dir: &bastion.cache_dir,
        architectures: if args.arch.is_empty() { own() } else { args.arch.iter().map(ToString::to_string).collect() },
        upgrade_from: args.upgrade_from.map(|version| version.to_string()),
    };
    let (mut files, mut notices) = (Vec::new(), Vec::new());
    for (name, cluster) in orb.clusters.iter().filter(|(_, it)| !it.flags.destroy && !it.flags.detach) {
        let downloads = cluster.adapted.download(&request).await.with_context(|| cluster.path.clone())?;
        files.extend(downloads.iter().flat_map(|downloads| downloads.files.clone()));

        let fetched =
            orbiter_workloads::WorkloadStage::default().fetch_charts(&workloads.of(name), &bastion.cache_dir).await?;
        files.extend(fetched.charts);
        notices.extend(fetched.notices);
        let next_step = if downloads.is_none() { "bring it there yourself" } else { "list it in `artifacts.images`" };
        let is_included = |image: &str| downloads.as_ref().is_some_and(|downloads| (downloads.has_image)(image));
        let left_out = fetched.images.iter().filter(|(_, image)| !is_included(image));
        notices.extend(left_out.map(|(path, image)| format!("{path} runs {image}, which is left out; {next_step}")));
    }
    let (items, digest) = bundle::write(&bastion.cache_dir, files, &args.file).await?;
    show(&args.file, &items, Some(digest.hex()), &notices, global.json)?;
    Ok(Exit::Done)
}

fn show(file: &Path, items: &[BundleItem], sha256: Option<&str>, notices: &[String], json: bool) -> anyhow::Result<()> {
    let row = |item: &BundleItem| [item.name.clone(), HumanBytes(item.size).to_string()];
    let mut lines = vec![table(["ITEM", "SIZE"], items.iter().map(row))];
    lines.extend(notices.iter().map(|notice| printable(notice)));
    if let Some(sha256) = sha256 {
        lines.push(format!("{sha256}  {}", file.display()));
    }
    let object = json!({"file": file.to_string_lossy(), "sha256": sha256, "items": items, "notices": notices});
    print_result(json, &object, lines.join("\n"))
}
