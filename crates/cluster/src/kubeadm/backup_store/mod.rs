//! Where backups are kept. A store gets them only encrypted, and lists each either complete or not at all.

pub mod folder;
pub mod last;
pub mod listings;
pub mod name;
pub mod policy;
mod s3;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::Context;
pub use s3::Bucket;
use tokio::task::spawn_blocking;

use self::name::BackupName;

/// The size of each backup, in bytes.
pub type BackupListing = BTreeMap<BackupName, u64>;

#[derive(Clone)]
pub enum BackupStore {
    Folder(PathBuf),
    Bucket(Bucket),
}

impl fmt::Display for BackupStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket(bucket) => write!(f, "{}{}", bucket.url, bucket.prefix),
        }
    }
}

impl BackupStore {
    /// Whether the backups would be lost with the bastion.
    pub fn is_on_bastion(&self) -> bool {
        let Self::Folder(path) = self else { return false };
        !folder::is_on_network(path, &std::fs::read_to_string("/proc/self/mounts").unwrap_or_default())
    }

    /// The backups of every cluster that had this name.
    pub async fn list(&self, cluster: &str) -> anyhow::Result<BackupListing> {
        let files = match self {
            Self::Folder(path) => folder::list(path).await,
            Self::Bucket(bucket) => bucket.list(&format!("{cluster}-")).await,
        };
        let files = files.with_context(|| format!("cannot list the backups in {self}"))?;
        let backups = files.into_iter().filter_map(|(file, size)| Some((BackupName::parse(&file)?, size)));
        Ok(backups.filter(|(name, _)| name.series.cluster == cluster).collect())
    }

    pub async fn put(&self, name: &BackupName, mut encrypted: File) -> anyhow::Result<()> {
        encrypted.rewind()?;
        let outcome = match self {
            Self::Folder(path) => {
                let (path, name) = (path.clone(), name.clone());
                spawn_blocking(move || folder::put(&path, &name, encrypted)).await?
            }
            Self::Bucket(bucket) => bucket.put(&name.to_string(), encrypted).await,
        };
        outcome.with_context(|| format!("cannot write to {self}"))
    }

    pub async fn get(&self, name: &BackupName, cache_dir: &Path) -> anyhow::Result<File> {
        let outcome = match self {
            Self::Folder(path) => File::open(path.join(name.to_string())).map_err(folder::explain),
            Self::Bucket(bucket) => bucket.get(&name.to_string(), spool(cache_dir)?).await,
        };
        outcome.with_context(|| format!("cannot read {name} from {self}"))
    }

    pub async fn delete(&self, name: &BackupName) -> anyhow::Result<()> {
        let outcome = match self {
            Self::Folder(path) => tokio::fs::remove_file(path.join(name.to_string())).await.map_err(folder::explain),
            Self::Bucket(bucket) => bucket.delete(&name.to_string()).await,
        };
        outcome.with_context(|| format!("cannot delete {name} from {self}"))
    }
}

/// A temporary file without a name, for a backup in transit. It is deleted however this process ends.
pub fn spool(cache_dir: &Path) -> anyhow::Result<File> {
    let file = std::fs::create_dir_all(cache_dir).and_then(|()| tempfile::tempfile_in(cache_dir));
    file.map_err(|error| anyhow::anyhow!("cannot write in {}: {error}; use another --cache-dir", cache_dir.display()))
}
