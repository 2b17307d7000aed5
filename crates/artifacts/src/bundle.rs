//! Entries of the cache in one archive, for a bastion that reaches no registry.
//!
//! A bundle is a tar of `bundle.json`, which lists each file with its digest, and then those files in that order.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use orbiter_engine::stored;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::cache::ArtifactCache;
use crate::digest::Digest;
use crate::job::{FetchResult, blocking};

const INDEX: &str = "bundle.json";
const LARGEST_INDEX: u64 = 16 << 20;
const AGAIN: &str = "copy it again, or make it anew with `orbiter bundle`";

#[derive(Serialize, Deserialize)]
struct BundleIndex {
    format: u64,
    items: Vec<BundleItem>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BundleItem {
    /// Describes the file in messages.
    pub name: String,
    pub path: CachePath,
    pub size: u64,
    pub digest: Digest,
}

/// `artifacts/ENTRY/file` or `charts/FILE`, so that a bundle can write nowhere else.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CachePath(String);

impl TryFrom<String> for CachePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_plain = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
        };
        match text.split('/').collect::<Vec<_>>()[..] {
            ["artifacts", name, "file"] | ["charts", name] if is_plain(name) => Ok(Self(text)),
            _ => Err(format!("{text:?} is no entry of the cache")),
        }
    }
}

/// Writes these named files of the cache into `archive`, atomically. Returns its items and its digest.
pub async fn write(
    cache_dir: &Path,
    files: Vec<(String, PathBuf)>,
    archive: &Path,
) -> anyhow::Result<(Vec<BundleItem>, Digest)> {
    let (cache_dir, target) = (cache_dir.to_owned(), std::path::absolute(archive)?);
    let written = blocking(move || {
        let describe = |(name, file): (String, PathBuf)| {
            let path = file.strip_prefix(&cache_dir)?.display().to_string().try_into().map_err(anyhow::Error::msg)?;
            let (size, digest) = (fs::metadata(&file)?.len(), Digest::of_reader(File::open(&file)?)?);
            Ok(BundleItem { name, path, size, digest })
        };
        let mut items = files.into_iter().map(describe).collect::<anyhow::Result<Vec<_>>>()?;
        items.sort_by(|a, b| a.path.cmp(&b.path));
        items.dedup_by(|a, b| a.path == b.path);

        let index = serde_json::to_vec_pretty(&BundleIndex { format: 1, items: items.clone() })?;
        let mut tar = tar::Builder::new(NamedTempFile::new_in(target.parent().unwrap_or(&target))?);
        tar.append_data(&mut header(index.len() as u64), INDEX, &index[..])?;
        for BundleItem { path, size, .. } in &items {
            tar.append_data(&mut header(*size), &path.0, File::open(cache_dir.join(&path.0))?)?;
        }
        let part = tar.into_inner()?;
        part.as_file().sync_all()?;
        let digest = Digest::of_reader(part.reopen()?)?;
        part.persist(target).map_err(|failure| failure.error)?;
        anyhow::Ok((items, digest))
    })
    .await;
    let archive = archive.display();
    written.map_err(|error| anyhow!("cannot write {archive}: {error:#}; check its folder and the free space"))
}

fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_size(size);
    header
}

/// Fills the cache from `archive`, once every file in it has matched its digest.
pub async fn load(archive: &Path, cache_dir: &Path) -> anyhow::Result<Vec<BundleItem>> {
    let (cache, source, folder) = (ArtifactCache::new(cache_dir), archive.to_owned(), cache_dir.to_owned());
    let loaded = async {
        let source = File::open(source).map_err(|error| anyhow!("{error}; check the path"))?;
        let mut items = Vec::new();
        for (item, staged) in blocking(move || stage(source, &folder)).await? {
            let target = cache_dir.join(&item.path.0);
            match item.path.0.strip_suffix("/file").filter(|entry| entry.starts_with("artifacts/")) {
                Some(entry) => ArtifactCache::put(&cache_dir.join(entry), &staged, &item.digest).await?,
                None => fs::rename(&staged, target)?,
            }
            items.push(item);
        }
        FetchResult::Ok(items)
    };
    loaded.await.map_err(|error| cache.explain(error)).with_context(|| format!("cannot load {}", archive.display()))
}

/// Unpacks and verifies each file beside its place in the cache. Dropping a returned path removes its file.
fn stage(archive: File, cache_dir: &Path) -> FetchResult<Vec<(BundleItem, tempfile::TempPath)>> {
    let mut tar = tar::Archive::new(BufReader::new(archive));
    let mut entries = tar.entries()?;
    let mut next = |name: &str| entries.next()?.ok().filter(|entry| *entry.path_bytes() == *name.as_bytes());
    let mut index = Vec::new();
    let read = next(INDEX).and_then(|entry| entry.take(LARGEST_INDEX).read_to_end(&mut index).ok());
    read.with_context(|| format!("it is not a bundle; {AGAIN}"))?;
    let unpack = |item: BundleItem| {
        let entry = next(&item.path.0).with_context(|| format!("it lacks {}; {AGAIN}", item.name))?;
        let folder = cache_dir.join(item.path.0.split('/').next().unwrap_or_default());
        fs::create_dir_all(&folder)?;
        let mut part = NamedTempFile::new_in(folder)?;
        io::copy(&mut entry.take(item.size), &mut part)?;
        if Digest::of_reader(part.reopen()?)? != item.digest {
            return Err(anyhow!("its {} is damaged; {AGAIN}", item.name).into());
        }
        part.as_file().sync_all()?;
        FetchResult::Ok((item, part.into_temp_path()))
    };
    stored::read::<BundleIndex>(&index, "its list of files", AGAIN)?.items.into_iter().map(unpack).collect()
}
