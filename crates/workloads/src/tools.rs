//! What helm and kustomize both need: a temporary folder for their input, and a type for their failures.

use std::fs;
use std::time::Duration;

use orbiter_engine::process::{self, ProgramError};
use tempfile::TempDir;
use tokio::process::Command;

use crate::error::{ErrorKind, WorkloadResult};

/// Runs the program and returns its standard output.
pub async fn run(command: &mut Command, input: &[u8], timeout: Duration) -> WorkloadResult<Vec<u8>> {
    process::run(command, input, timeout).await.map_err(|error| match error {
        ProgramError::Missing(_) => ErrorKind::ProgramMissing.with(error.to_string()),
        ProgramError::Failed { .. } => ErrorKind::ProgramFailed.with(error.to_string()),
        ProgramError::Other(error) => ErrorKind::Other.with(format!("{error:#}")),
    })
}

/// Writes the files into a temporary folder, which is removed when it is dropped.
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
