//! Keeps backups in a folder on the bastion.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use super::name::BackupName;

pub fn explain(error: io::Error) -> anyhow::Error {
    anyhow::anyhow!("{error}; check `backup.directory`, its permissions and its free space")
}

/// Whether the folder is on a network file system, by the kernel's table of mounts. The folder itself is not touched.
pub fn is_on_network(folder: &Path, mounts: &str) -> bool {
    const REMOTE: [&str; 9] =
        ["nfs", "nfs4", "cifs", "smb3", "ceph", "fuse.glusterfs", "fuse.sshfs", "fuse.s3fs", "fuse.rclone"];
    let mounts = mounts.lines().filter_map(|line| {
        let mut words = line.split(' ').skip(1);
        Some((words.next()?.replace("\\040", " "), words.next()?))
    });
    let innermost = mounts.filter(|(point, _)| folder.starts_with(point)).max_by_key(|(point, _)| point.len());
    innermost.is_some_and(|(_, kind)| REMOTE.contains(&kind))
}

/// A folder that is not made yet has no files.
pub async fn list(folder: &Path) -> anyhow::Result<Vec<(String, u64)>> {
    let mut entries = match tokio::fs::read_dir(folder).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        outcome => outcome.map_err(explain)?,
    };
    let mut files = Vec::new();
    while let Some(entry) = entries.next_entry().await.map_err(explain)? {
        match entry.metadata().await {
            Ok(found) if found.is_file() => files.push((entry.file_name().to_string_lossy().into_owned(), found.len())),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(explain(error)),
            _ => {}
        }
    }
    Ok(files)
}

pub fn put(folder: &Path, name: &BackupName, mut encrypted: File) -> anyhow::Result<()> {
    // Each cluster has one temporary file, so that the next backup replaces what a killed run left.
    let part = folder.join(format!(".{}-{}.part", name.series.cluster, name.series.id));
    let remove_part = || drop(fs::remove_file(&part));
    let mut write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        remove_part();
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&part)?;
        io::copy(&mut encrypted, &mut file)?;
        file.sync_all()?;
        fs::rename(&part, folder.join(name.to_string()))?;
        File::open(folder)?.sync_all()
    };
    write().inspect_err(|_| remove_part()).map_err(explain)
}
