//! Writes and removes the refs and other small files of the cached clone.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use git2::{Oid, Repository};

use crate::disk::folder_of;

/// Saves a commit from compaction, as `refs/NAME`.
pub fn keep_commit(clone: &Repository, name: &str, id: Oid) -> io::Result<()> {
    write_file(clone, &format!("refs/{name}"), &format!("{id}\n"))
}

/// Replaces a small file in the clone. Refs are written this way too, so that a killed process leaves no lock file.
pub fn write_file(clone: &Repository, name: &str, content: &str) -> io::Result<()> {
    let path = clone.path().join(name);
    if fs::read(&path).is_ok_and(|old| old == content.as_bytes()) {
        return Ok(());
    }
    fs::create_dir_all(folder_of(&path))?;
    let mut file = tempfile::NamedTempFile::new_in(clone.path())?;
    file.write_all(content.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
