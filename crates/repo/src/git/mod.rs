//! A remote and its clone in the cache. All calls here block; [`off_thread`] keeps them off the async runtime.

mod access;
mod address;
mod branches;
mod cache;
mod clone_files;
mod credentials;
mod deadline;
mod disk_deadline;
mod known_hosts;
mod local;
mod network;
mod packs;
mod ref_lock;
mod socket;
mod system_cas;

use std::path::Path;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use git2::Signature;
use orbiter_engine::egress::SharedEgress;
use orbiter_engine::process::host_name;
use parking_lot::Mutex;

pub use address::GitAddress;
pub use branches::{BranchSelector, Branches, CompareAndSwap, HEADS, STATE_PREFIX};
pub use cache::GitCache;
pub use clone_files::{keep_commit, write_file};
pub use credentials::{GitCredentials, token_from_file};
pub use disk_deadline::DiskDeadline;
pub use local::open_error;
pub use system_cas::prepare_without_system_cas;

use crate::error::RepoError;

/// The time limit of one push or fetch. For a fetch it starts again with each mebibyte received.
const DEADLINE: Duration = Duration::from_mins(1);

/// Sets libgit2's sockets and time-out, which are global. `main` calls it through [`prepare_without_system_cas`], before
/// any thread starts: libgit2's start-up also sets environment variables. Later calls do nothing.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let silence = socket::LONGEST_SILENCE.as_millis().try_into().unwrap_or(i32::MAX);
        // SAFETY: this stores one integer for libssh2, and no connection of ours can be open before it has run.
        let _ = unsafe { git2::opts::set_server_timeout_in_milliseconds(silence) };
        // By default libgit2 caches no folder of over 4 kB, and so inflates, hashes and parses it for each of its files.
        // SAFETY: this stores one integer, before any thread starts.
        let _ = unsafe { git2::opts::set_cache_object_limit(git2::ObjectType::Tree, 16 << 20) };
        // SAFETY: this also stores one integer, before any thread starts.
        let _ = unsafe { git2::opts::set_cache_max_size(64 << 20) };
        socket::register();
    });
}

/// Runs `work` to its end, even if the future is dropped. This avoids tokio's blocking pool, whose threads the runtime
/// waits for at shutdown.
pub async fn off_thread<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<RepoError> + Send + 'static,
{
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let started = std::thread::Builder::new().name("git".into()).spawn(move || drop(sender.send(work())));
    started.map_err(RepoError::NoThread)?;
    receiver.await.map_err(|_| RepoError::Crashed)?
}

/// The author of our commits, whatever git is configured with.
pub fn author() -> Result<Signature<'static>, git2::Error> {
    Signature::now("Orbiter", &format!("orbiter@{}", host_name()))
}

pub struct GitRemote {
    pub address: GitAddress,
    pub cache: GitCache,
    pub deadline: Mutex<Duration>,
    /// Used only if the address is a path.
    pub disk: DiskDeadline,
    pub egress: SharedEgress,
    /// The last fetch succeeded only without the tree's proxy, so pushes avoid the proxy too.
    avoids_proxy: AtomicBool,
    credentials: GitCredentials,
}

impl GitRemote {
    pub fn new(address: GitAddress, credentials: GitCredentials, cache_dir: &Path) -> Self {
        let cache = GitCache::new(cache_dir, &address);
        let (disk, egress, avoids_proxy) = Default::default();
        Self { cache, address, deadline: Mutex::new(DEADLINE), disk, egress, avoids_proxy, credentials }
    }

    fn call<'a>(&'a self, server: &'a address::GitServer, avoids_proxy: bool) -> access::RemoteCall<'a> {
        access::RemoteCall::new(server, &self.credentials, self.egress.get(), avoids_proxy)
    }

    /// Fetches the wanted branches into the cache over one connection, force-pushed ones included.
    pub fn fetch(&self, wanted: BranchSelector<'_>) -> Result<Branches, RepoError> {
        let limit = *self.deadline.lock();
        self.cache.fetch_or_rebuild(&|clone| {
            let branches = match &self.address {
                GitAddress::Path(path) => local::fetch(path, clone, wanted, &self.disk, limit)?,
                GitAddress::Server(server) => {
                    let call = |avoids_proxy| self.call(server, avoids_proxy);
                    let (branches, avoided_proxy) = network::fetch(call, clone, wanted, limit)?;
                    self.avoids_proxy.store(avoided_proxy, Ordering::Relaxed);
                    branches
                }
            };
            for (name, tip) in branches.tips.iter().filter(|(name, _)| wanted(&branches, name)) {
                self.cache.record(clone, name, *tip)?;
            }
            cache::prune_state_refs(clone, &branches)?;
            Ok(branches)
        })
    }

    /// Returns false if the branch is not where it was expected. After an error the branch may or may not have moved.
    pub fn swap(&self, clone: &git2::Repository, swap: &CompareAndSwap<'_>) -> Result<bool, RepoError> {
        let limit = *self.deadline.lock();
        match &self.address {
            GitAddress::Path(path) => local::swap(path, clone, swap, &self.disk, limit),
            GitAddress::Server(server) => {
                let call = self.call(server, self.avoids_proxy.load(Ordering::Relaxed));
                deadline::within(limit, &server.url, || network::swap(&call, clone, swap))
            }
        }
    }
}
