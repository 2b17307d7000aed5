//! Loopback stand-ins for the official servers, and the artifact cache that all tests share.

mod mirror;
mod registry;
mod server;
mod upstream;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Context;
use sha2::{Digest, Sha256};

pub use self::mirror::Mirror;
pub use self::registry::{Format, Registry, gzip};
pub use self::server::Server;
pub use self::upstream::{Additions, Upstream, read_image};

/// Makes a fresh `--cache-dir` keep its artifacts in the shared cache.
pub fn share_cache(cache_dir: &Path) -> anyhow::Result<()> {
    let shared = shared_cache_dir()?.join("artifacts");
    fs::create_dir_all(&shared)?;
    fs::create_dir_all(cache_dir)?;
    Ok(std::os::unix::fs::symlink(shared, cache_dir.join("artifacts"))?)
}

/// The folder whose `artifacts` is the shared cache.
pub fn shared_cache_dir() -> anyhow::Result<PathBuf> {
    let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
    Ok(caches.context("HOME is not set")?.join("orbiter-tools"))
}

/// This machine's architecture, as Go and OCI name it.
pub fn architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
