//! The cache on the bastion. A file is handed out only if it matches the digest that was recorded when it was made.
//!
//! An entry is a folder with the `file`, its `sha256`, a `lock` for whoever checks or makes the file, and `work`.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use backon::Retryable;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::egress::Egress;
use parking_lot::Mutex;

use crate::artifact::{Artifact, Recipe};
use crate::digest::Digest;
use crate::job::{FetchError, FetchFuture, FetchJob, FetchProgress, FetchResult, InputFetcher, blocking};
use crate::{assemble, image_tags, upstream};

const DEADLINE: Duration = Duration::from_hours(1);
const LOCK_POLL: Duration = Duration::from_millis(25);
/// How long a file that shows no sign of change is trusted without hashing it again.
const VERIFY_AGAIN_AFTER: Duration = Duration::from_mins(30);

/// The last lookup of each entry in this process, so that all machines share one hash or one failure.
static LOOKUPS: Mutex<BTreeMap<PathBuf, (Instant, CacheLookup)>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
enum CacheLookup {
    Verified(FileStamp, Fetched),
    Failed(String),
}

/// Inode, size and change time: any write to a file alters one of them.
type FileStamp = (u64, u64, i64, i64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetched {
    pub path: PathBuf,
    /// In hexadecimal, as `sha256sum` prints it.
    pub sha256: String,
    pub size: u64,
}

#[derive(Clone, Debug)]
pub struct ArtifactCache {
    folder: PathBuf,
    pub(crate) egress: Egress,
}

impl InputFetcher for ArtifactCache {
    fn path_of<'a>(&'a self, artifact: &'a Artifact, progress: FetchProgress<'a>) -> FetchFuture<'a> {
        Box::pin(async move { Ok(self.fetch_entry(artifact, progress).await?.path) })
    }
}

impl ArtifactCache {
    /// Does no I/O.
    pub fn new(cache_dir: &Path) -> Self {
        Self { folder: cache_dir.join("artifacts"), egress: Egress::default() }
    }

    /// Downloads with this proxy and these CAs.
    pub fn through(self, egress: Egress) -> Self {
        Self { egress, ..self }
    }

    /// Only steps may call this, because it writes. Any number of tasks and processes may call it at once, and the
    /// future may be dropped at any point.
    pub async fn fetch(&self, artifact: &Artifact, progress: FetchProgress<'_>) -> anyhow::Result<Fetched> {
        let fetched = tokio::time::timeout(DEADLINE, self.fetch_entry(artifact, progress)).await;
        let timed_out =
            |_| Err(anyhow!("it took over {}; check the network, or use a nearer mirror", HumanDuration(DEADLINE)));
        let failed = || format!("cannot fetch {artifact} ({})", artifact.architecture);
        fetched.unwrap_or_else(timed_out).with_context(failed)
    }

    /// Whether the entry has a file. Only a fetch verifies it.
    pub(crate) fn has(&self, artifact: &Artifact) -> bool {
        self.entry(artifact).join("file").is_file()
    }

    /// The text of a small file, if the cache has an undamaged copy. Writes nothing.
    pub(crate) fn read(&self, artifact: &Artifact) -> Option<String> {
        let [text, recorded] = ["file", "sha256"].map(|name| fs::read_to_string(self.entry(artifact).join(name)).ok());
        text.filter(|text| Some(Digest::of(text).hex()) == recorded.as_deref())
    }

    async fn fetch_entry(&self, artifact: &Artifact, progress: FetchProgress<'_>) -> anyhow::Result<Fetched> {
        let (asked, entry) = (Instant::now(), self.entry(artifact));
        let _lock = lock(&entry, || progress(format!("wait for {artifact}"))).await.map_err(|e| self.explain(e))?;
        let lookup = LOOKUPS.lock().get(&entry).cloned();
        match lookup {
            Some((at, CacheLookup::Failed(cause))) if at > asked => bail!(cause),
            Some((at, CacheLookup::Verified(then, fetched)))
                if at.elapsed() < VERIFY_AGAIN_AFTER && stamp(&fetched.path).is_ok_and(|now| now == then) =>
            {
                return Ok(fetched);
            }
            _ => {}
        }
        let outcome = self.check_or_make(&entry, artifact, progress).await.map_err(|error| self.explain(error));
        let lookup = match &outcome {
            Ok(fetched) => CacheLookup::Verified(stamp(&fetched.path)?, fetched.clone()),
            Err(error) => CacheLookup::Failed(format!("{error:#}")),
        };
        LOOKUPS.lock().insert(entry, (Instant::now(), lookup));
        outcome
    }

    /// Each mirror has entries of its own, so that one orb's mirror cannot supply another orb.
    fn entry(&self, artifact: &Artifact) -> PathBuf {
        let mirror = artifact.mirror.as_ref().map_or("", |url| url.as_str());
        let key = Digest::of(artifact.id() + mirror);
        let words = artifact.name.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
        let label = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        self.folder.join(format!("{label:.60}-{}", key.short()))
    }

    async fn check_or_make(
        &self,
        entry: &Path,
        artifact: &Artifact,
        progress: FetchProgress<'_>,
    ) -> FetchResult<Fetched> {
        let (file, record, work) = (entry.join("file"), entry.join("sha256"), entry.join("work"));
        if let (Ok(recorded), Ok(found)) = (fs::read_to_string(&record), hash_file(&file).await) {
            if recorded == found.sha256 {
                return Ok(found);
            }
            progress(format!("replace the damaged copy of {artifact}"));
        }
        // A thread of a dropped attempt may still be writing, so each attempt has a folder of its own.
        let _ = tokio::fs::remove_dir_all(&work).await;
        fs::create_dir_all(&work)?;
        let scratch = tempfile::tempdir_in(&work)?;
        let output = scratch.path().join("output");
        let job = FetchJob { artifact, scratch: scratch.path(), output, progress, inputs: self, egress: &self.egress };
        match &artifact.recipe {
            Recipe::Release(tag) => upstream::release(&job, tag).await?,
            Recipe::Download { path, checksums } => upstream::from_github(&job, path, checksums).await?,
            Recipe::InArchive { archive, path } => assemble::program_of_archive(&job, archive, path).await?,
            Recipe::Pull(image) => upstream::pull(&job, image).await?,
            Recipe::InImage(image) => assemble::program_of_image(&job, image).await?,
            Recipe::InPackages(packages) => assemble::program_of_packages(&job, packages).await?,
            Recipe::Assemble(recipe) => assemble::image(&job, recipe).await?,
            Recipe::Unpack(packages) => assemble::unpack(&job, packages).await?,
            Recipe::ImageList { tag, kubeadm } => image_tags::ask_kubeadm(&job, tag, kubeadm).await?,
        }
        let made = hash_file(&job.output).await?;
        fs::write(&record, &made.sha256)?;
        fs::rename(&job.output, &file)?;
        Ok(Fetched { path: file, ..made })
    }

    /// Moves a verified file into an entry.
    pub(crate) async fn put(entry: &Path, file: &Path, digest: &Digest) -> FetchResult {
        let _lock = lock(entry, || ()).await?;
        fs::write(entry.join("sha256"), digest.hex())?;
        Ok(fs::rename(file, entry.join("file"))?)
    }

    /// Adds a next step to the error of a full or unwritable disk.
    pub(crate) fn explain(&self, FetchError { cause, io_kind }: FetchError) -> anyhow::Error {
        use io::ErrorKind::*;
        let folder = self.folder.display();
        match io_kind {
            Some(StorageFull | QuotaExceeded) => {
                anyhow!("the disk of {folder} is full; free some space, or choose another --cache-dir")
            }
            Some(PermissionDenied | ReadOnlyFilesystem | NotADirectory | AlreadyExists) => {
                anyhow!("cannot write in {folder} ({cause:#}); mend that, or choose another --cache-dir")
            }
            _ => cause,
        }
    }
}

/// Locks an entry, and calls `on_wait` once if it must wait. Closing the file or a crash releases the lock.
async fn lock(entry: &Path, on_wait: impl FnOnce()) -> FetchResult<File> {
    fs::create_dir_all(entry)?;
    let file = File::create(entry.join("lock"))?;
    let mut on_wait = Some(on_wait);
    let report_once = |_: &TryLockError, _: Duration| {
        if let Some(report) = on_wait.take() {
            report();
        }
    };
    let is_busy = |error: &TryLockError| matches!(error, TryLockError::WouldBlock);
    let attempt = || std::future::ready(file.try_lock());
    attempt.retry(std::iter::repeat(LOCK_POLL)).when(is_busy).notify(report_once).await.map_err(io::Error::from)?;
    Ok(file)
}

fn stamp(path: &Path) -> io::Result<FileStamp> {
    fs::metadata(path).map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

async fn hash_file(path: &Path) -> FetchResult<Fetched> {
    let path = path.to_owned();
    blocking(move || {
        let file = File::open(&path)?;
        Ok(Fetched { size: file.metadata()?.len(), sha256: Digest::of_reader(file)?.hex().to_owned(), path })
    })
    .await
}
