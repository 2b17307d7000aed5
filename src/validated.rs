//! Remembers in the cache which files of an orb last passed validation, so that a run with the same files need not
//! start helm or kustomize for it.
//!
//! The record is a digest of files as git has them, so it tells nothing about a secret's value. A wrong record lets no
//! mistake be applied, since each round checks the rendered workloads again.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use orbiter_engine::files::{FileError, Files, RepoPath};
use orbiter_engine::names::Name;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// Hashes all that is read and listed through it.
pub struct DigestedFiles {
    files: Arc<dyn Files>,
    hash: Mutex<Sha256>,
}

impl DigestedFiles {
    pub fn new(files: Arc<dyn Files>) -> Self {
        Self { files, hash: Mutex::new(Sha256::new().chain_update(env!("CARGO_PKG_VERSION"))) }
    }

    /// The record for what has been read so far.
    pub fn record(&self, cache_dir: &Path, orb: &Name) -> ValidationRecord {
        let digest = hex::encode(self.hash.lock().clone().finalize());
        ValidationRecord { folder: cache_dir.join("validated"), orb: orb.clone(), digest }
    }

    fn add(&self, outcome: &str, path: &RepoPath, content: &[u8]) {
        let mut hash = self.hash.lock();
        for part in [outcome.as_bytes(), path.as_str().as_bytes(), content] {
            hash.update(part.len().to_be_bytes());
            hash.update(part);
        }
    }
}

impl Files for DigestedFiles {
    fn read(&self, path: &RepoPath) -> Result<Vec<u8>, FileError> {
        self.files.read(path).inspect(|bytes| self.add("read", path, bytes))
    }

    fn list(&self, path: &RepoPath) -> Result<Vec<RepoPath>, FileError> {
        self.files.list(path).inspect(|files| files.iter().for_each(|file| self.add("listed", file, &[])))
    }
}

pub struct ValidationRecord {
    folder: PathBuf,
    orb: Name,
    digest: String,
}

impl ValidationRecord {
    pub fn exists(&self) -> bool {
        fs::read_to_string(self.folder.join(self.orb.as_str())).is_ok_and(|stored| stored == self.digest)
    }

    /// Replaces the orb's record. A failure only makes the next run validate again.
    pub fn write(&self) {
        let _ = fs::create_dir(&self.folder);
        let _ = fs::write(self.folder.join(self.orb.as_str()), &self.digest);
    }
}

#[cfg(test)]
mod tests {
    use orbiter_engine::files::MemoryFiles;

    use super::*;

    #[test]
    fn a_record_holds_only_while_all_that_was_read_is_the_same() {
        let cache = tempfile::tempdir().unwrap();
        let record = |files: &MemoryFiles| {
            let files = DigestedFiles::new(Arc::new(files.clone()));
            let chart = files.list(&RepoPath::default().join("chart").unwrap()).unwrap();
            files.read(&chart[0]).unwrap();
            files.record(cache.path(), &"test".parse().unwrap())
        };
        let files = MemoryFiles::default().with("chart/a", "one");
        assert!(!record(&files).exists());
        record(&files).write();
        assert!(record(&files.clone().with("README.md", "unread")).exists());
        assert!(!record(&files.clone().with("chart/a", "two")).exists());
        assert!(!record(&files.with("chart/b", "")).exists());
    }
}
