//! Programs and images that are made on the bastion out of packages. Nothing from a package is run here.

mod elf;
mod layer;
mod packages;
mod tree;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, anyhow};
use flate2::read::MultiGzDecoder;
use serde_json::json;

pub use self::packages::{conda_versions, unpack};
use self::tree::{ArchiveSlice, FileTree};
use crate::artifact::{ImageRecipe, Packages, Recipe};
use crate::digest::Digest;
use crate::job::{FetchError, FetchJob, FetchResult, blocking};
use crate::oci::{self, Blobs, Descriptor, ImageDocument};
use crate::reference::ImageReference;
use crate::upstream::{LARGEST_BINARY, LARGEST_IMAGE};

pub async fn image(job: &FetchJob<'_>, recipe: &ImageRecipe) -> FetchResult {
    let mut inputs = Vec::new();
    for packages in &recipe.packages {
        inputs.push(job.input(packages, Recipe::Unpack(packages.clone())).await?);
    }
    (job.progress)(format!("assemble {}", job.artifact));
    let (artifact, recipe) = (job.artifact.clone(), recipe.clone());
    let (scratch, output) = (job.scratch.to_owned(), job.output.clone());
    blocking(move || {
        let path = scratch.join("layer");
        layer::write(&FileTree::open(&inputs)?, &recipe, artifact.architecture, &path)?;
        let (digest, size) = (Digest::of_reader(File::open(&path)?)?, fs::metadata(&path)?.len());
        let mut blobs = Blobs::new(&scratch);
        fs::rename(path, blobs.place(&digest))?;
        let config = json!({
            "architecture": artifact.architecture.to_string(),
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin"], "Entrypoint": recipe.entrypoint, "Cmd": recipe.command},
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": oci::MANIFEST,
            "config": blobs.add(oci::CONFIG, &oci::canonical(config))?,
            "layers": [Descriptor { media_type: oci::PLAIN_LAYER.to_owned(), digest, size, platform: None }],
        });
        let manifest = blobs.add(oci::MANIFEST, &oci::canonical(manifest))?;
        Ok(blobs.write_archive(&artifact.name, &manifest, &output)?)
    })
    .await
}

pub async fn program_of_packages(job: &FetchJob<'_>, packages: &Packages) -> FetchResult {
    let input = job.input(packages, Recipe::Unpack(packages.clone())).await?;
    let (name, output) = (job.artifact.name.clone(), job.output.clone());
    blocking(move || copy_program(&FileTree::open(&[input])?, &name, &output)).await
}

pub async fn program_of_archive(job: &FetchJob<'_>, archive: &Recipe, path: &str) -> FetchResult {
    let (name, is_compressed) = match archive {
        Recipe::Download { path, .. } => (path.rsplit('/').next().unwrap_or(path).to_owned(), true),
        Recipe::Unpack(packages) => (packages.to_string(), false),
        _ => {
            let fault = anyhow!("{} comes from no archive; this is a fault of Orbiter, please report it", job.artifact);
            return Err(fault.into());
        }
    };
    let mut input = job.input(&name, archive.clone()).await?;
    let (path, plain, output) = (path.to_owned(), job.scratch.join("plain"), job.output.clone());
    blocking(move || {
        if is_compressed {
            io::copy(&mut MultiGzDecoder::new(File::open(&input)?).take(LARGEST_BINARY), &mut File::create(&plain)?)?;
            input = plain;
        }
        let tree = FileTree::open(&[input])?;
        write_program(tree.find(&path).with_context(|| format!("{name} lacks {path}; check its source"))?, &output)
    })
    .await
}

pub async fn program_of_image(job: &FetchJob<'_>, image: &ImageReference) -> FetchResult {
    let input = job.input(image, Recipe::Pull(image.clone())).await?;
    let (name, scratch, output) = (job.artifact.name.clone(), job.scratch.to_owned(), job.output.clone());
    let extracted = blocking(move || {
        let archive = FileTree::open(&[input])?;
        let open = |path: &str| archive.find(path).with_context(|| format!("the archive lacks {path}"))?.open();
        let document = |path: &str| anyhow::Ok(serde_json::from_reader::<_, ImageDocument>(open(path)?)?);
        let manifest = document("index.json")?.manifests.pop().context("the archive is empty")?;
        let mut layers = Vec::new();
        for layer in document(&oci::blob_path(&manifest.digest))?.layers.iter().rev() {
            let (packed, path) = (open(&oci::blob_path(&layer.digest))?, scratch.join(layer.digest.hex()));
            let plain: Box<dyn Read> = if layer.media_type.ends_with("gzip") {
                Box::new(MultiGzDecoder::new(packed))
            } else {
                Box::new(packed)
            };
            io::copy(&mut plain.take(LARGEST_IMAGE), &mut File::create(&path)?)?;
            layers.push(path);
        }
        copy_program(&FileTree::open(&layers)?, &name, &output)
    });
    extracted
        .await
        .map_err(|FetchError { cause, io_kind }| FetchError { cause: cause.context(format!("in {image}")), io_kind })
}

fn copy_program(tree: &FileTree, name: &str, output: &Path) -> FetchResult {
    let program = tree.program(name).with_context(|| format!("there is no program {name}; use another version"))?;
    write_program(program, output)
}

fn write_program(program: &ArchiveSlice, output: &Path) -> FetchResult {
    io::copy(&mut program.open()?, &mut File::create(output)?)?;
    Ok(fs::set_permissions(output, fs::Permissions::from_mode(0o755))?)
}
