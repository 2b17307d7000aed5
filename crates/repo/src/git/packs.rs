//! Repacks the cached clone. Fetches and writes add files to it, and libgit2 never collects garbage.
//!
//! A large pack is *kept*: it gets git's `.keep` file and is never packed again, so the time that a repack holds the
//! cache's lock does not grow with the history. All that the refs under `refs/kept/` reach is in kept packs.

use std::fs;
use std::path::{Path, PathBuf};

use git2::{ErrorClass, Oid, Repository};

use super::clone_files::{keep_commit, remove};
use crate::error::{RepoError, cause};

const MAX_PACKS: usize = 50;
/// Loose objects spread evenly over 256 folders, so one folder is a fair sample.
const MAX_LOOSE_PER_FOLDER: usize = 8;
/// The size of the index of a pack with about 4,000 objects.
const LARGE_INDEX: u64 = 4000 * 28;
/// A pack of a few large files has a small index, and takes as long to pack again.
const LARGE_PACK: u64 = 16 << 20;
const KEPT_REFS: &str = "refs/kept/*";
/// This file in the clone holds the error with which a repack met a damaged object.
const DAMAGE_FILE: &str = "damage";

fn list(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The files of the packs that are not kept.
fn unkept_files(clone: &Path) -> Vec<PathBuf> {
    let mut files = list(&clone.join("objects/pack"));
    files.retain(|file| !file.with_extension("keep").exists());
    files
}

pub fn are_too_many(clone: &Path) -> bool {
    unkept_files(clone).len() > 2 * MAX_PACKS || list(&clone.join("objects/17")).len() > MAX_LOOSE_PER_FOLDER
}

/// Fails if a repack has met damage. A fetch does not read every file, so it may never meet that damage itself.
pub fn check_undamaged(clone: &Repository) -> Result<(), RepoError> {
    fs::read_to_string(clone.path().join(DAMAGE_FILE)).map_or(Ok(()), |cause| Err(RepoError::Cache(cause)))
}

/// Puts all that is reachable and in no kept pack into one pack, and deletes the rest. Needs the exclusive lock.
pub fn compact(clone: &Repository) -> Result<(), RepoError> {
    let objects = clone.path().join("objects");
    let note_damage = |error: &git2::Error| {
        // A full disk has another class, and a new clone would not help with it.
        if matches!(error.class(), ErrorClass::Zlib | ErrorClass::Odb | ErrorClass::Object) {
            let _ = fs::write(clone.path().join(DAMAGE_FILE), cause(error));
        }
    };
    let (mut walk, mut builder) = (clone.revwalk()?, clone.packbuilder()?);
    walk.push_glob("*")?;
    walk.hide_glob(KEPT_REFS)?;
    builder.insert_walk(&mut walk).inspect_err(note_damage)?;
    let mut obsolete = unkept_files(clone.path());
    if builder.object_count() > 0 {
        builder.write(&objects.join("pack"), 0).inspect_err(note_damage)?;
        let new = format!("pack-{}", builder.name()?.unwrap_or_default());
        obsolete.retain(|file| file.file_stem().is_some_and(|stem| *stem != *new));
    }
    let loose = list(&objects).into_iter().filter(|folder| folder.file_name().is_some_and(|name| name.len() == 2));
    obsolete.into_iter().chain(loose).try_for_each(|path| remove(&path))?;
    keep_if_large(clone)
}

/// Call this only while the clone has no loose objects, and no other process can use it.
pub fn keep_if_large(clone: &Repository) -> Result<(), RepoError> {
    let mut indexes = unkept_files(clone.path());
    indexes.retain(|file| file.extension().is_some_and(|extension| extension == "idx"));
    let size_of_all = |extension: &str| -> u64 {
        indexes.iter().filter_map(|index| Some(index.with_extension(extension).metadata().ok()?.len())).sum()
    };
    if size_of_all("idx") < LARGE_INDEX && size_of_all("pack") < LARGE_PACK {
        return Ok(());
    }
    // The `.keep` files come first. If the process dies in between, some objects are only packed twice.
    indexes.iter().try_for_each(|index| fs::write(index.with_extension("keep"), ""))?;
    let branches = clone.references_glob("refs/heads/*")?;
    let tips: Vec<Oid> = branches.filter_map(|reference| reference.ok()?.target()).collect();
    remove(&clone.path().join("refs/kept"))?;
    Ok(tips.iter().try_for_each(|tip| keep_commit(clone, &format!("kept/{tip}"), *tip))?)
}
