//! What labs need of the bastion: root, a few programs, a free range of ids, files and locks.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::process;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::process::Command;

use super::ROOT;

/// The bastion's id for a machine's root. It lies above the ranges that useradd and systemd give out.
pub const FIRST_ID: u32 = 0x7140_0000;
pub const IDS: u32 = 65536;
pub const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// The limit for operations that take only moments on an idle bastion.
pub const TIMEOUT: Duration = Duration::from_mins(2);

/// The programs that a lab needs, each with its Debian package.
const PROGRAMS: [(&str, &str); 7] = [
    ("hostname", "hostname"),
    ("ip", "iproute2"),
    ("mount", "mount"),
    ("nsenter", "util-linux"),
    ("pivot_root", "util-linux"),
    ("setsid", "util-linux"),
    ("unshare", "util-linux"),
];

pub fn check_root() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "local machines need root to set up their namespaces and cgroups; run this command again with sudo"
    );
    Ok(())
}

/// Fails with the next step if this bastion cannot run a lab.
pub fn check_bastion() -> Result<()> {
    check_root()?;
    for (program, package) in PROGRAMS {
        let found = std::env::split_paths(SYSTEM_PATH).any(|folder| folder.join(program).exists());
        ensure!(found, "local machines need the program {program}; install the package {package}");
    }
    for file in ["/etc/passwd", "/etc/group", "/etc/subuid", "/etc/subgid"] {
        let text = String::from_utf8_lossy(&read_optional(Path::new(file))?.unwrap_or_default()).into_owned();
        if let Some(name) = owner_of_lab_ids(&text, file.contains("sub")) {
            let last = FIRST_ID + IDS - 1;
            bail!("local machines use the ids {FIRST_ID} to {last}, but {file} gives one to {name}; free that range");
        }
    }
    Ok(())
}

/// Reads `name:x:id:...` lines, or `name:first:count` lines if `ranges`.
fn owner_of_lab_ids(text: &str, ranges: bool) -> Option<&str> {
    text.lines().find_map(|line| {
        let fields: Vec<_> = line.split(':').collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let (first, count) = if ranges { (number(1)?, number(2)?) } else { (number(2)?, 1) };
        (first < u64::from(FIRST_ID + IDS) && first.saturating_add(count) > u64::from(FIRST_ID)).then_some(fields[0])
    })
}

/// A system program that dies with Orbiter and sees none of its environment, which may hold credentials.
pub fn program(name: &str) -> Command {
    let mut command = process::command(name);
    command.env_clear().env("PATH", SYSTEM_PATH).current_dir("/");
    command
}

pub async fn run(command: &mut Command) -> Result<Vec<u8>> {
    Ok(process::run(command, &[], TIMEOUT).await?)
}

/// Polls `check` until it returns a value. An error ends the wait at once.
pub async fn until<T>(what: &str, timeout: Duration, mut check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = tokio::time::Instant::now() + timeout;
    loop {
        if let Some(answer) = check()? {
            return Ok(answer);
        }
        ensure!(tokio::time::Instant::now() < deadline, "waited {} in vain for {what}", HumanDuration(timeout));
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Held while networks and addresses are given out and while processes start or end. A forked child holds it until
/// it has joined its cgroup, so a clean-up never misses one.
pub async fn lock_labs() -> Result<File> {
    let file = lock_file("labs.lock")?;
    until("another process to finish its work on a lab", TIMEOUT, || Ok(try_lock(&file)?.then_some(()))).await?;
    Ok(file)
}

pub fn lock_file(name: &str) -> Result<File> {
    make_folder(Path::new(ROOT), 0o755)?;
    let path = Path::new(ROOT).join(name);
    let opened = File::options().create(true).append(true).mode(0o600).open(&path);
    opened.with_context(|| format!("cannot open {}", path.display()))
}

pub fn try_lock(file: &File) -> Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock a file in {ROOT}")),
    }
}

/// Creates a folder with exactly this mode, whatever the umask.
pub fn make_folder(path: &Path, mode: u32) -> Result<()> {
    let made = fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)));
    made.with_context(|| format!("cannot make {}", path.display()))
}

/// Makes a machine's root the owner.
pub fn hand_over(path: &Path) -> Result<()> {
    let changed = std::os::unix::fs::lchown(path, Some(FIRST_ID), Some(FIRST_ID));
    changed.with_context(|| format!("cannot give {} to the id {FIRST_ID}", path.display()))
}

/// Removes a folder, if it exists, without following links.
pub async fn remove_folder(path: &Path) -> Result<()> {
    optional(tokio::fs::remove_dir_all(path).await).with_context(|| format!("cannot remove {}", path.display()))?;
    Ok(())
}

/// The sorted names of the folders in `path`. The list is empty if `path` does not exist.
pub fn folders_in(path: &Path) -> Result<Vec<String>> {
    let list = || {
        let mut names = Vec::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                names.push(entry.file_name().to_string_lossy().into_owned());
            }
        }
        names.sort();
        Ok(names)
    };
    Ok(optional(list()).with_context(|| format!("cannot list {}", path.display()))?.unwrap_or_default())
}

pub fn optional<T>(outcome: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match outcome {
        // A cgroup that is removed while it is read answers with ENODEV.
        Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        other => other.map(Some),
    }
}

pub fn read_optional(path: &Path) -> Result<Option<Vec<u8>>> {
    optional(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parsed = read_optional(path)?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
    parsed.with_context(|| format!("{} is damaged", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_file(path, &serde_json::to_vec_pretty(value)?, 0o644)
}

/// Replaces the file atomically.
pub fn write_file(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let staged: PathBuf = path.with_added_extension("new");
    let write = || {
        let mut file = File::options().create(true).write(true).truncate(true).mode(mode).open(&staged)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_data()?;
        fs::rename(&staged, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a kernel setting in /proc or a cgroup.
pub fn set(path: impl AsRef<Path>, value: impl AsRef<[u8]>) -> Result<()> {
    let written = File::options().write(true).open(&path).and_then(|mut file| file.write_all(value.as_ref()));
    written.with_context(|| format!("cannot write {}", path.as_ref().display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_real_user_or_range_among_the_machines_ids() {
        let passwd = format!("root:x:0:0::/root:/bin/sh\nbuild:x:{}:100::/:/bin/sh\n", FIRST_ID + 7);
        assert_eq!(owner_of_lab_ids(&passwd, false), Some("build"));
        assert_eq!(owner_of_lab_ids(&format!("next:x:{}:", FIRST_ID + IDS), false), None);
        assert_eq!(owner_of_lab_ids(&format!("below:{}:10", FIRST_ID - 10), true), None);
        assert_eq!(owner_of_lab_ids(&format!("into:{}:11", FIRST_ID - 10), true), Some("into"));
    }
}
