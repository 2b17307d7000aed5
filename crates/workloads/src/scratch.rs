//! Temporary folders for helm and kustomize.

use std::fs;

use tempfile::TempDir;

/// Lays files out for a program that reads only from disk. They are removed with the returned folder.
pub fn scratch_folder<'a>(files: impl IntoIterator<Item = (String, &'a [u8])>) -> anyhow::Result<TempDir> {
    let write = || {
        let folder = TempDir::with_prefix("orbiter-")?;
        for (name, bytes) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder.path()))?;
            fs::write(path, bytes)?;
        }
        std::io::Result::Ok(folder)
    };
    write().map_err(|error| anyhow::anyhow!("cannot fill a temporary folder: {error}; check TMPDIR and its free space"))
}
