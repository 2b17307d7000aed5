//! The bare clone in the cache, which several processes may share.
//!
//! Ordinary use only adds objects and replaces small files, under a shared lock. Rebuilding and compacting take an
//! exclusive lock. A damaged clone is deleted only once its replacement is complete.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use backon::BlockingRetryable;
use git2::{ObjectType, Oid, Repository, RepositoryInitOptions};
use orbiter_engine::files::LARGEST_FILE;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::address::GitAddress;
use super::branches::{Branches, HEADS, STATE_PREFIX};
use super::clone_files::{keep_commit, remove, write_file};
use super::packs;
use crate::disk::{folder_of, make_private_folder};
use crate::error::{RepoError, unusable};

/// Long enough for another process to clone a large repository.
const LOCK_WAIT: Duration = Duration::from_mins(5);
const LOCK_POLL: Duration = Duration::from_millis(10);
/// How many bytes of the user's files a fetch reads to find damage. A repository may hold gigabytes that no tree names.
const CHECKED_BYTES: usize = 256 * 1024;
/// Each file or folder counts as at least this many bytes.
const LEAST_ENTRY_SIZE: usize = 1024;
/// This file in the clone names a commit, of which the next fetch reads all files.
const SUSPECT_FILE: &str = "suspect";

type CacheJob<'a, T> = &'a dyn Fn(&Repository) -> Result<T, RepoError>;

pub struct GitCache {
    path: PathBuf,
    /// For each branch, the last tip whose objects this process has verified.
    verified: Mutex<BTreeMap<String, Oid>>,
}

impl GitCache {
    pub fn new(cache_dir: &Path, address: &GitAddress) -> Self {
        let name = hex::encode(&Sha256::digest(address.to_string())[..12]);
        Self { path: cache_dir.join("git").join(name), verified: Mutex::default() }
    }

    /// A file next to the clone, which outlives a rebuild.
    pub fn sibling(&self, extension: &str) -> PathBuf {
        self.path.with_extension(extension)
    }

    /// Opens the clone without a lock, for reading only. Compaction may remove unreferenced objects meanwhile.
    pub fn open(&self) -> Result<Repository, RepoError> {
        Ok(Repository::open_bare(&self.path)?)
    }

    pub fn with<T>(&self, job: impl FnOnce(&Repository) -> Result<T, RepoError>) -> Result<T, RepoError> {
        let _lock = self.lock(File::try_lock_shared)?;
        let done = self.open().and_then(|clone| job(&clone));
        if matches!(done, Err(RepoError::Cache(_))) {
            self.mark_unverified();
        }
        done
    }

    /// Makes the next fetch verify all branches again.
    pub fn mark_unverified(&self) {
        self.verified.lock().clear();
    }

    /// Makes the next fetch of any process read every file of this commit of the user's branch.
    pub fn mark_files_suspect(&self, commit: Oid) {
        self.mark_unverified();
        let _ = fs::write(self.path.join(SUSPECT_FILE), commit.to_string());
    }

    /// Runs a fetch, in a new clone if the present one is missing or damaged.
    pub fn fetch_or_rebuild<T>(&self, fetch: CacheJob<'_, T>) -> Result<T, RepoError> {
        let checked = |clone: &Repository| packs::check_undamaged(clone).and_then(|()| fetch(clone));
        let fetched = match self.with(checked) {
            Err(RepoError::Cache(_)) => self.rebuild(&checked),
            other => other,
        }?;
        if let Err(error) = self.compact() {
            tracing::warn!("cannot compact {}: {error}", self.path.display());
        }
        Ok(fetched)
    }

    fn rebuild<T>(&self, fetch: CacheJob<'_, T>) -> Result<T, RepoError> {
        let _lock = self.lock(File::try_lock)?;
        // Another process may have rebuilt the clone while this one waited for the lock.
        match self.open().and_then(|clone| fetch(&clone)) {
            Err(RepoError::Cache(cause)) if self.path.exists() => {
                tracing::warn!("the clone in {} is damaged ({cause}), so it is fetched again", self.path.display());
            }
            Err(RepoError::Cache(_)) => {}
            other => return other,
        }
        self.mark_unverified();
        let fresh = self.sibling("new");
        remove(&fresh)?;
        let clone = Repository::init_opts(&fresh, RepositoryInitOptions::new().bare(true).external_template(false))?;
        // A redirect to another host would be handed the token.
        clone.config()?.set_bool("http.followRedirects", false)?;
        let fetched = fetch(&clone);
        if fetched.is_ok() {
            packs::keep_if_large(&clone)?;
            remove(&self.path)?;
            fs::rename(&fresh, &self.path)?;
        }
        remove(&fresh)?;
        fetched
    }

    fn lock_file(&self) -> Result<File, RepoError> {
        let folder = folder_of(&self.path);
        make_private_folder(folder)
            .and_then(|()| File::create(self.sibling("lock")))
            .map_err(|error| unusable!("cannot write to {}: {error}; choose another --cache-dir", folder.display()))
    }

    fn lock(&self, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<File, RepoError> {
        let (file, start) = (self.lock_file()?, Instant::now());
        let may_wait = |error: &TryLockError| matches!(error, TryLockError::WouldBlock) && start.elapsed() < LOCK_WAIT;
        let attempt = || try_lock(&file);
        let locked = attempt.retry(std::iter::repeat(LOCK_POLL)).sleep(std::thread::sleep).when(may_wait).call();
        match locked {
            Ok(()) => Ok(file),
            Err(TryLockError::Error(error)) => Err(error.into()),
            Err(TryLockError::WouldBlock) => Err(unusable!(
                "another process keeps {} locked; end it, or choose another --cache-dir",
                self.path.display()
            )),
        }
    }

    /// Verifies the objects of a fetched branch, and writes its ref.
    pub fn record(&self, clone: &Repository, branch: &str, tip: Oid) -> Result<(), RepoError> {
        let (name, checked) = (format!("{HEADS}{branch}"), self.verified.lock().get(branch).copied());
        if checked != Some(tip) {
            // A state branch grows without end and only `history` reads its past, so what an earlier process has
            // verified is not read again.
            let is_state = branch.starts_with(STATE_PREFIX);
            let recorded = || clone.refname_to_id(&name).ok().filter(|_| is_state);
            check_history(clone, tip, checked.or_else(recorded))?;
            check_files(clone, tip, if is_state { usize::MAX } else { CHECKED_BYTES })?;
            if !is_state {
                check_suspect(clone)?;
            }
            self.verified.lock().insert(branch.to_owned(), tip);
        }
        // A commit that was force-pushed away may still be the last good one.
        if let Ok(old) = clone.refname_to_id(&name)
            && old != tip
            && !branch.starts_with(STATE_PREFIX)
            && !clone.graph_descendant_of(tip, old)?
        {
            keep_commit(clone, &format!("left/{old}"), old)?;
        }
        if !git2::Reference::is_valid_name(&name) {
            return Err(unusable!("{branch:?} is not a valid branch name; remove that branch"));
        }
        Ok(write_file(clone, &name, &format!("{tip}\n"))?)
    }

    /// Makes the next fetch of any process verify the whole history of the state branches.
    pub fn mark_state_history_unverified(&self) {
        self.mark_unverified();
        let _ = remove(&self.path.join(HEADS).join(STATE_PREFIX));
    }

    fn compact(&self) -> Result<(), RepoError> {
        if !packs::are_too_many(&self.path) {
            return Ok(());
        }
        let lock = self.lock_file()?;
        match lock.try_lock() {
            Ok(()) => packs::compact(&self.open()?),
            Err(TryLockError::WouldBlock) => Ok(()),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}

/// Reads the history since `checked`.
fn check_history(clone: &Repository, tip: Oid, checked: Option<Oid>) -> Result<(), git2::Error> {
    let mut walk = clone.revwalk()?;
    walk.push(tip)?;
    if let Some(checked) = checked.filter(|id| clone.find_commit(*id).is_ok()) {
        walk.hide(checked)?;
    }
    walk.try_for_each(|id| id.map(drop))
}

/// Reads all files of the commit that is marked as suspect, unless it has left the clone.
fn check_suspect(clone: &Repository) -> Result<(), git2::Error> {
    let mark = clone.path().join(SUSPECT_FILE);
    let Ok(id) = fs::read_to_string(&mark) else { return Ok(()) };
    if let Some(commit) = Oid::from_str(&id).ok().filter(|id| clone.find_commit(*id).is_ok()) {
        check_files(clone, commit, usize::MAX)?;
    }
    let _ = fs::remove_file(mark);
    Ok(())
}

/// Reads the files of `tip` that fit into `budget` bytes, from the top down. libgit2 compares each object with its hash
/// whenever it is read, so damage to another file is found when a tree names that file.
fn check_files(clone: &Repository, tip: Oid, mut budget: usize) -> Result<(), git2::Error> {
    let objects = clone.odb()?;
    let mut visited = BTreeSet::new();
    let mut folders = VecDeque::from([clone.find_commit(tip)?.tree_id()]);
    while let Some(folder) = folders.pop_front() {
        for entry in clone.find_tree(folder)?.iter().filter(|entry| visited.insert(entry.id())) {
            let Some(left) = budget.checked_sub(LEAST_ENTRY_SIZE) else { return Ok(()) };
            budget = left;
            match entry.kind() {
                Some(ObjectType::Tree) => folders.push_back(entry.id()),
                Some(ObjectType::Blob) => {
                    let (size, _) = objects.read_header(entry.id())?;
                    if size <= budget && size as u64 <= LARGEST_FILE {
                        objects.read(entry.id())?;
                        budget -= size.saturating_sub(LEAST_ENTRY_SIZE);
                    }
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Drops the refs of state branches that the remote no longer has.
pub fn prune_state_refs(clone: &Repository, branches: &Branches) -> Result<(), RepoError> {
    for reference in clone.references_glob(&format!("{HEADS}{STATE_PREFIX}*"))? {
        let name = String::from_utf8_lossy(reference?.name_bytes()).into_owned();
        if !name.strip_prefix(HEADS).is_some_and(|branch| branches.tips.contains_key(branch)) {
            remove(&clone.path().join(name))?;
        }
    }
    Ok(())
}
