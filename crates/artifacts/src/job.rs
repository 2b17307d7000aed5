//! The context in which one file of the cache is downloaded or assembled.

use std::io;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use orbiter_engine::egress::Egress;

use crate::artifact::{Artifact, Recipe};

/// Receives messages about what a fetch is doing or waiting for.
pub type FetchProgress<'a> = &'a (dyn Fn(String) + Send + Sync);

/// Boxed, because an input may have inputs in turn.
pub(crate) type FetchFuture<'a> = Pin<Box<dyn Future<Output = anyhow::Result<PathBuf>> + Send + 'a>>;

pub(crate) type FetchResult<T = ()> = Result<T, FetchError>;

/// Why a file could not be put in the cache.
pub(crate) struct FetchError {
    pub cause: anyhow::Error,
    /// Set if an operation on a file failed, which may mean that the disk is full or not writable.
    pub io_kind: Option<io::ErrorKind>,
}

impl From<io::Error> for FetchError {
    fn from(error: io::Error) -> Self {
        Self { io_kind: Some(error.kind()), cause: error.into() }
    }
}

impl From<anyhow::Error> for FetchError {
    fn from(cause: anyhow::Error) -> Self {
        Self { cause, io_kind: None }
    }
}

pub(crate) struct FetchJob<'a> {
    pub artifact: &'a Artifact,
    /// An empty folder that is removed afterwards.
    pub scratch: &'a Path,
    /// The file to write.
    pub output: PathBuf,
    pub progress: FetchProgress<'a>,
    pub inputs: &'a dyn InputFetcher,
    pub egress: &'a Egress,
}

/// Fetches the artifacts that a job builds its own from.
pub(crate) trait InputFetcher: Sync {
    fn path_of<'a>(&'a self, artifact: &'a Artifact, progress: FetchProgress<'a>) -> FetchFuture<'a>;
}

impl FetchJob<'_> {
    pub async fn input(&self, name: impl ToString, recipe: Recipe) -> anyhow::Result<PathBuf> {
        let input = Artifact::new(name, self.artifact.architecture, recipe);
        let mirror = self.artifact.mirror.clone();
        self.inputs.path_of(&Artifact { mirror, ..input }, self.progress).await
    }
}

pub(crate) async fn blocking<T: Send + 'static, E: From<anyhow::Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::new)?
}
