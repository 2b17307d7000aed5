//! The artifact cache that all tests share.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Context;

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
