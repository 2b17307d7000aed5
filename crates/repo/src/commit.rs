//! One commit of the user's branch, read by its id from the cache or from a checkout.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use git2::{ErrorCode, FileMode, ObjectType, Oid};
use jiff::Timestamp;
use orbiter_engine::files::{FileError, Files, RepoPath};
use parking_lot::Mutex;

use crate::error::{RepoError, cause, one_line};
use crate::files::{self, RawTree, SUBMODULE, TreeEntry};
use crate::git::GitCache;

pub(crate) type ObjectDatabase = Arc<Mutex<git2::Repository>>;

/// The repository whose cached clone holds a commit, and which can repair that clone.
pub(crate) trait CommitSource: Send + Sync {
    fn cache(&self) -> &GitCache;
    fn fetch_again(&self) -> Result<(), RepoError>;
}

#[derive(Clone)]
pub struct Commit {
    /// The full hash.
    pub id: String,
    pub subject: String,
    /// The author's name.
    pub author: String,
    /// The full hashes of the parents.
    pub parents: Vec<String>,
    /// By the committer's clock.
    pub time: Timestamp,
    pub files: Arc<dyn Files>,
    pub(crate) oid: Oid,
}

impl Commit {
    pub(crate) fn load(source: impl CommitSource + 'static, oid: Oid) -> Result<Self, RepoError> {
        let objects = Arc::new(Mutex::new(source.cache().open()?));
        Self::read(&objects, Some(Box::new(source)), oid)
    }

    /// `cached` is the repository whose cached clone `objects` is, or `None` if `objects` is a checkout.
    pub(crate) fn read(
        objects: &ObjectDatabase,
        cached: Option<Box<dyn CommitSource>>,
        oid: Oid,
    ) -> Result<Self, RepoError> {
        let clone = objects.lock();
        let commit = clone.find_commit(oid)?;
        let subject = one_line(&String::from_utf8_lossy(commit.summary_bytes().unwrap_or_default()));
        let time = Timestamp::from_second(commit.time().seconds()).unwrap_or_default();
        let author = one_line(&String::from_utf8_lossy(commit.author().name_bytes()));
        let parents = commit.parent_ids().map(|id| id.to_string()).collect();
        let (root, has_refetched) = (commit.tree_id(), AtomicBool::new(false));
        let files = Arc::new(CommitFiles { cached, clone: objects.clone(), commit: oid, root, has_refetched });
        Ok(Self { id: oid.to_string(), subject, author, parents, time, files, oid })
    }
}

impl fmt::Debug for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.7} {:?}", self.id, self.subject)
    }
}

struct CommitFiles {
    cached: Option<Box<dyn CommitSource>>,
    clone: ObjectDatabase,
    commit: Oid,
    root: Oid,
    has_refetched: AtomicBool,
}

impl CommitFiles {
    /// Runs `read` on the id and mode of the object at `path`. Returns `None` if there is no such object.
    fn with_object<T>(
        &self,
        path: &RepoPath,
        read: impl Fn(&git2::Repository, Oid, i32) -> Result<T, git2::Error>,
    ) -> Result<Option<T>, String> {
        let descend = |clone: &git2::Repository| -> Result<Option<T>, git2::Error> {
            let mut found = (self.root, i32::from(FileMode::Tree));
            for part in Path::new(path.as_str()) {
                let folder = clone.find_tree(found.0)?;
                let Some(entry) = folder.get_name_bytes(part.as_encoded_bytes()) else { return Ok(None) };
                found = (entry.id(), entry.filemode());
            }
            read(clone, found.0, found.1).map(Some)
        };
        let mut clone = self.clone.lock();
        let mut outcome = descend(&clone);
        if outcome.is_err()
            && let Some(repaired) = self.refetch()
        {
            *clone = repaired;
            outcome = descend(&clone);
        }
        outcome.map_err(|error| {
            let what = if error.code() == ErrorCode::NotFound { "incomplete" } else { "damaged" };
            let Some(repository) = &self.cached else {
                return format!("the checkout is {what} ({}); clone it again, without --filter", cause(&error));
            };
            repository.cache().mark_files_suspect(self.commit);
            format!("the clone in the cache is {what} ({}); the next fetch repairs it", cause(&error))
        })
    }

    /// A fetch checks only some files, so the first read that meets damage has the clone fetched again.
    fn refetch(&self) -> Option<git2::Repository> {
        let repository = self.cached.as_ref().filter(|_| !self.has_refetched.swap(true, Ordering::Relaxed))?;
        let cache = repository.cache();
        cache.mark_files_suspect(self.commit);
        repository.fetch_again().and_then(|()| cache.open()).ok()
    }
}

impl RawTree for CommitFiles {
    fn entry(&self, path: &RepoPath) -> Result<Option<TreeEntry>, String> {
        const LONGEST_LINK: usize = 4096;
        let found = self.with_object(path, |clone, id, mode| {
            if mode == i32::from(FileMode::Commit) {
                return Ok(Err(SUBMODULE.to_owned()));
            }
            Ok(Ok(match clone.odb()?.read_header(id)? {
                (_, ObjectType::Tree) => TreeEntry::Folder,
                (size, _) if mode == i32::from(FileMode::Link) && size <= LONGEST_LINK => {
                    TreeEntry::Link(String::from_utf8_lossy(clone.find_blob(id)?.content()).into_owned())
                }
                (size, _) => TreeEntry::File { size: size as u64 },
            }))
        });
        found?.transpose()
    }

    fn children(&self, folder: &RepoPath) -> Result<Vec<Vec<u8>>, String> {
        let names = self.with_object(folder, |clone, id, _| {
            Ok(clone.find_tree(id)?.iter().map(|entry| entry.name_bytes().to_vec()).collect())
        });
        names.map(Option::unwrap_or_default)
    }

    fn content(&self, file: &RepoPath) -> Result<Vec<u8>, String> {
        let content = self.with_object(file, |clone, id, _| Ok(clone.find_blob(id)?.content().to_vec()));
        content.map(Option::unwrap_or_default)
    }
}

impl Files for CommitFiles {
    fn read(&self, path: &RepoPath) -> Result<Vec<u8>, FileError> {
        files::read(self, path)
    }

    fn list(&self, path: &RepoPath) -> Result<Vec<RepoPath>, FileError> {
        files::list(self, path)
    }
}
