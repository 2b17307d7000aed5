//! Fetch and push for a remote that is a path. libgit2's own local transport overwrites refs without comparing them.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use backon::BlockingRetryable;
use git2::{ErrorCode, Oid, Repository};

use super::branches::{BranchSelector, Branches, CompareAndSwap, HEADS};
use super::disk_deadline::DiskDeadline;
use super::ref_lock::{ABANDONED_AFTER, RefLock};
use crate::error::{RepoError, cause, unusable};

pub fn open_error(path: &Path, error: &git2::Error) -> RepoError {
    let remote = path.display().to_string();
    match error.code() {
        ErrorCode::NotFound if path.exists() => {
            unusable!("{remote} is not a git repository; run `git init` there and commit")
        }
        ErrorCode::Owner => unusable!(
            "{remote} belongs to another user; if you trust them, run `git config --global --add safe.directory {remote}`"
        ),
        _ => RepoError::Unreachable { remote, cause: cause(error) },
    }
}

fn open(path: &Path) -> Result<Repository, RepoError> {
    let origin = Repository::open(path).map_err(|error| open_error(path, &error))?;
    if origin.is_shallow() {
        return Err(unusable!("{} is a shallow clone; run `git fetch --unshallow` there", path.display()));
    }
    Ok(origin)
}

pub fn fetch(
    path: &Path,
    clone: &Repository,
    wanted: BranchSelector<'_>,
    disk: &DiskDeadline,
    limit: Duration,
) -> Result<Branches, RepoError> {
    let place = path.to_owned();
    let (origin, branches) = disk.run(limit, path, move |_| {
        let origin = open(&place)?;
        let branches = advertised(&origin).map_err(|error| open_error(&place, &error))?;
        Ok((origin, branches))
    })?;
    let objects = clone.odb()?;
    let tips = branches.tips.iter().filter(|(name, tip)| wanted(&branches, name) && !objects.exists(**tip));
    let missing: Vec<Oid> = tips.map(|(_, tip)| *tip).collect();
    if !missing.is_empty() {
        let known: Vec<Oid> = clone.references()?.filter_map(|reference| reference.ok()?.target()).collect();
        let place = path.to_owned();
        let pack = disk.run(limit, path, move |progress| {
            pack(&origin, &missing, &known, progress.clone()).map_err(|error| open_error(&place, &error))
        })?;
        let mut writer = objects.packwriter()?;
        writer.write_all(&pack)?;
        writer.commit()?;
    }
    Ok(branches)
}

fn advertised(origin: &Repository) -> Result<Branches, git2::Error> {
    let branch = |name: &[u8]| Some(str::from_utf8(name).ok()?.strip_prefix(HEADS)?.to_owned());
    let mut branches = Branches::default();
    for reference in origin.references()? {
        let reference = reference?;
        branches.tips.extend(branch(reference.name_bytes()).zip(reference.target()));
    }
    branches.head = origin.find_reference("HEAD")?.symbolic_target_bytes().and_then(branch);
    Ok(branches)
}

fn pack(origin: &Repository, tips: &[Oid], known: &[Oid], progress: Sender<()>) -> Result<Vec<u8>, git2::Error> {
    let mut walk = origin.revwalk()?;
    tips.iter().try_for_each(|tip| walk.push(*tip))?;
    known.iter().filter(|id| origin.find_commit(**id).is_ok()).try_for_each(|id| walk.hide(*id))?;
    let (mut builder, mut pack) = (origin.packbuilder()?, Vec::new());
    let on_progress = progress.clone();
    builder.set_progress_callback(move |_, _, _| on_progress.send(()).is_ok())?;
    builder.insert_walk(&mut walk)?;
    builder.foreach(|part| {
        pack.extend_from_slice(part);
        progress.send(()).is_ok()
    })?;
    Ok(pack)
}

/// The new commit may add files only at the top of its tree, and its parent must be in the remote.
pub fn swap(
    path: &Path,
    clone: &Repository,
    swap: &CompareAndSwap<'_>,
    disk: &DiskDeadline,
    limit: Duration,
) -> Result<bool, RepoError> {
    let (place, clone) = (path.to_owned(), Repository::open_bare(clone.path())?);
    let (branch, expected, new) = (swap.branch.to_owned(), swap.expected, swap.new);
    disk.run(limit, path, move |_| push(&place, &clone, &CompareAndSwap { branch: &branch, expected, new }))
}

fn push(path: &Path, clone: &Repository, swap: &CompareAndSwap<'_>) -> Result<bool, RepoError> {
    let origin = open(path)?;
    let branch = swap.branch;
    let rejected = |cause| RepoError::Rejected { remote: path.display().to_string(), branch: branch.into(), cause };
    let name = format!("{HEADS}{branch}");
    if origin.refname_to_id(&name).ok() != swap.expected {
        return Ok(false);
    }
    let tree = clone.find_commit(swap.new)?.tree()?;
    let (ours, theirs) = (clone.odb()?, origin.odb()?);
    for id in tree.iter().map(|entry| entry.id()).chain([tree.id(), swap.new]).filter(|id| !theirs.exists(*id)) {
        let object = ours.read(id)?;
        theirs.write(object.kind(), object.data()).map_err(|error| rejected(cause(&error)))?;
        let id = id.to_string();
        sync_and_chown(&origin, &format!("objects/{}/{}", &id[..2], &id[2..]))
            .map_err(|error| rejected(error.to_string()))?;
    }
    let moved = move_ref(&origin, &name, swap).map_err(|error| rejected(cause(&error)))?;
    for file in [format!("logs/{name}"), name] {
        sync_and_chown(&origin, &file).map_err(|error| rejected(error.to_string()))?;
    }
    Ok(moved)
}

fn move_ref(origin: &Repository, name: &str, swap: &CompareAndSwap<'_>) -> Result<bool, git2::Error> {
    let (mut lock, start) = (RefLock::of(origin, name), Instant::now());
    let expected = swap.expected.unwrap_or(Oid::ZERO_SHA1);
    let mut is_retry = false;
    let attempt = || {
        if std::mem::replace(&mut is_retry, true) {
            lock.remove_if_abandoned();
        }
        lock.as_writer(|| origin.reference_matching(name, swap.new, true, expected, "orbiter")).map(drop)
    };
    let may_wait = |error: &git2::Error| error.code() == ErrorCode::Locked && start.elapsed() < 2 * ABANDONED_AFTER;
    match attempt.retry(std::iter::repeat(Duration::from_millis(10))).sleep(std::thread::sleep).when(may_wait).call() {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.code(), ErrorCode::Modified | ErrorCode::NotFound) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Syncs a file if it exists, because a CA is used as soon as it counts as stored. As root, this also gives the file
/// and its folders to the repository's owner, who could not commit there otherwise.
fn sync_and_chown(origin: &Repository, file: &str) -> std::io::Result<()> {
    let Ok(written) = File::open(origin.commondir().join(file)) else { return Ok(()) };
    written.sync_all()?;
    let owner = origin.commondir().metadata()?;
    if rustix::process::geteuid().is_root() && (owner.uid(), owner.gid()) != (0, 0) {
        for part in Path::new(file).ancestors() {
            lchown(origin.commondir().join(part), Some(owner.uid()), Some(owner.gid()))?;
        }
    }
    Ok(())
}
