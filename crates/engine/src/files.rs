//! Read access to one version of a repository: a commit or a work tree.

use std::collections::BTreeMap;
use std::fmt;

/// The largest file that a repository may hand to Orbiter.
pub const LARGEST_FILE: u64 = 64 << 20;
/// The largest value of a secret. Armored, it still fits in a file.
pub const LARGEST_SECRET: u64 = LARGEST_FILE / 2;

/// A path from the repository's root, without `.` or `..`. The root itself is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RepoPath(String);

impl RepoPath {
    /// Follows `path` from this folder, or from the root if it starts with `/`.
    pub fn join(&self, path: &str) -> Result<Self, FileError> {
        let start = if path.starts_with('/') { "" } else { &self.0 };
        let mut parts = Vec::new();
        for part in start.split('/').chain(path.split('/')) {
            match part {
                "" | "." => {}
                ".." if parts.pop().is_some() => {}
                ".." | ".git" => return Err(FileError::Outside(path.to_owned())),
                _ => parts.push(part),
            }
        }
        Ok(Self(parts.join("/")))
    }

    pub fn parent(&self) -> Self {
        Self(self.0.rsplit_once('/').map_or("", |(parent, _)| parent).to_owned())
    }

    /// This path as seen from `folder`, if it lies below it.
    pub fn below(&self, folder: &Self) -> Option<&str> {
        if folder.0.is_empty() {
            return Some(&self.0);
        }
        self.0.strip_prefix(&folder.0)?.strip_prefix('/')
    }

    /// What a person may have meant: the other ending of YAML files, or `/` for the `\` of Windows.
    pub(crate) fn other_spellings(&self) -> impl Iterator<Item = Self> {
        let swaps = [(".yml", ".yaml"), (".yaml", ".yml"), ("\\", "/")].into_iter();
        let spellings = swaps.filter(|(written, _)| self.0.contains(written));
        spellings.filter_map(|(written, meant)| Self::default().join(&self.0.replace(written, meant)).ok())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RepoPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if self.0.is_empty() { "." } else { &self.0 })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("{0} does not exist; create and commit it, or correct the path")]
    Missing(RepoPath),
    #[error("{0} is a folder; name a file")]
    Folder(RepoPath),
    #[error("{0} leads outside the repository; keep the file inside it")]
    Outside(String),
    #[error("{0} is larger than {size} MiB; keep large files out of the repository", size = LARGEST_FILE >> 20)]
    TooLarge(RepoPath),
    #[error(
        "{0} is kept in Git LFS, so a commit holds only a pointer to it; commit the file itself, without the LFS filter"
    )]
    InLfs(RepoPath),
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: RepoPath, cause: String },
}

/// Symbolic links are followed as long as they stay inside the repository.
pub trait Files: Send + Sync {
    fn read(&self, path: &RepoPath) -> Result<Vec<u8>, FileError>;

    /// Every file at or below `path`, sorted. A path that does not exist is [`FileError::Missing`], never empty.
    fn list(&self, path: &RepoPath) -> Result<Vec<RepoPath>, FileError>;
}

/// A repository held in memory, for trees that are not on disk yet and for tests.
#[derive(Clone, Debug, Default)]
pub struct MemoryFiles(BTreeMap<RepoPath, Vec<u8>>);

impl MemoryFiles {
    pub fn with(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.0.insert(RepoPath(path.to_owned()), content.into());
        self
    }
}

impl Files for MemoryFiles {
    fn read(&self, path: &RepoPath) -> Result<Vec<u8>, FileError> {
        if let Some(content) = self.0.get(path) {
            return Ok(content.clone());
        }
        self.list(path)?;
        Err(FileError::Folder(path.clone()))
    }

    fn list(&self, path: &RepoPath) -> Result<Vec<RepoPath>, FileError> {
        let found: Vec<_> = self.0.keys().filter(|file| *file == path || file.below(path).is_some()).cloned().collect();
        if found.is_empty() { Err(FileError::Missing(path.clone())) } else { Ok(found) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_reach_anywhere_inside_the_repository_and_nowhere_else() {
        let prod = RepoPath::default().join("orbs/prod").unwrap();
        assert_eq!(prod.join("../../common/./a.yml").unwrap().as_str(), "common/a.yml");
        assert_eq!(prod.join("/etc/passwd").unwrap().as_str(), "etc/passwd");
        assert!(prod.join("../../../a").is_err());
        assert!(prod.join("/.git/config").is_err());
    }
}
