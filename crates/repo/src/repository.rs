//! The repository that a command works on: a remote, one branch of it and the orb's folder, perhaps with a checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use git2::Oid;
use orbiter_engine::egress::SharedEgress;
use orbiter_engine::files::RepoPath;
use parking_lot::Mutex;

use crate::checkout::{Checkout, UpstreamBranch};
use crate::commit::{Commit, CommitSource};
use crate::disk::xdg_folder;
use crate::error::{RepoError, unusable};
use crate::files::WorkTree;
use crate::git::{
    self, Branches, DiskDeadline, GitAddress, GitCache, GitCredentials, GitRemote, HEADS, STATE_PREFIX, off_thread,
};
use crate::secrets::SecretFolder;
use crate::signers::AllowedSigners;

/// The file in the clone that names the remote's default branch, for when the remote cannot be asked.
const DEFAULT_BRANCH_FILE: &str = "default-branch";
/// Opening reads only a few small files.
const OPEN_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct RepositoryOptions {
    /// A URL or a path. Without one, the checkout around the current folder.
    pub repo: Option<String>,
    pub branch: Option<String>,
    pub dir: Option<String>,
    pub cache_dir: PathBuf,
    pub credentials: GitCredentials,
}

pub fn default_cache_dir() -> Result<PathBuf> {
    xdg_folder("XDG_CACHE_HOME", ".cache").context("there is no home folder to keep a cache in; pass --cache-dir")
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Repository(Arc<RepositoryInner>);

struct RepositoryInner {
    remote: Arc<GitRemote>,
    checkout: Option<Checkout>,
    checkout_disk: DiskDeadline,
    dir: RepoPath,
    given_branch: Option<String>,
    /// Set once, so that a process stays on its branch when the default branch of the remote changes.
    branch: OnceLock<String>,
    last_fetch: Mutex<Option<(Instant, Branches)>>,
}

impl CommitSource for Repository {
    fn cache(&self) -> &GitCache {
        &self.0.remote.cache
    }

    fn fetch_again(&self) -> Result<(), RepoError> {
        self.fetch_tip().map(drop)
    }
}

impl Repository {
    /// Writes nothing and uses no network.
    pub fn open(options: RepositoryOptions) -> Result<Self, RepoError> {
        git::prepare();
        let shown = options.repo.as_deref().filter(|repo| !repo.contains('@'));
        let place = PathBuf::from(shown.unwrap_or("the repository"));
        DiskDeadline::default().run(OPEN_DEADLINE, &place, move |_| Self::locate(options))
    }

    fn locate(options: RepositoryOptions) -> Result<Self, RepoError> {
        let RepositoryOptions { repo, branch: given_branch, dir, cache_dir, credentials } = options;
        let repo = repo.as_deref().unwrap_or(".");
        let address = GitAddress::parse(repo, &std::env::current_dir().unwrap_or_default())?;
        let checkout = match &address {
            GitAddress::Path(path) if !repo.starts_with("file://") && path.exists() => Checkout::around(path)?,
            _ => None,
        };
        if let Some(branch) = &given_branch
            && (branch.starts_with(STATE_PREFIX) || !git2::Reference::is_valid_name(&format!("{HEADS}{branch}")))
        {
            return Err(unusable!("--branch cannot be {branch:?}; name the branch with orb.yml"));
        }
        let UpstreamBranch { address, branch } = match &checkout {
            Some(checkout) => checkout.upstream(given_branch.as_deref())?,
            None => UpstreamBranch { address, branch: given_branch.clone() },
        };
        let dir = match checkout.as_ref().and_then(|checkout| checkout.orb_folder(dir.as_deref())) {
            Some(found) => found,
            None => (RepoPath::default().join(dir.as_deref().unwrap_or_default()))
                .map_err(|error| unusable!("--dir {error}"))?,
        };
        Ok(Self(Arc::new(RepositoryInner {
            remote: Arc::new(GitRemote::new(address, credentials, &cache_dir)),
            checkout,
            checkout_disk: DiskDeadline::default(),
            dir,
            given_branch,
            branch: branch.map_or_else(OnceLock::new, OnceLock::from),
            last_fetch: Mutex::default(),
        })))
    }

    /// The proxy and CAs with which the git server is reached. They can be set at any time.
    pub fn egress(&self) -> &SharedEgress {
        &self.0.remote.egress
    }

    /// The orb's folder.
    pub fn dir(&self) -> &RepoPath {
        &self.0.dir
    }

    /// The remote's URL or path, safe to show.
    pub fn address(&self) -> String {
        self.0.remote.address.to_string()
    }

    /// The branch that is followed. A default branch is known once it has been fetched, in this run or an earlier one.
    pub fn branch(&self) -> Option<String> {
        let recorded = || fs::read_to_string(self.0.remote.cache.open().ok()?.path().join(DEFAULT_BRANCH_FILE)).ok();
        self.0.branch.get().cloned().or_else(recorded)
    }

    /// `None` unless this is a checkout.
    pub fn work_tree(&self) -> Option<&WorkTree> {
        self.0.checkout.as_ref().map(|checkout| &checkout.tree)
    }

    /// The orb's `secrets/` in the work tree.
    pub fn secrets(&self) -> Result<SecretFolder> {
        let tree = self.work_tree().with_context(|| {
            format!("{} has no work tree to keep secrets in; clone it and run this in the clone", self.address())
        })?;
        Ok(SecretFolder::new(tree.clone(), self.dir().clone()))
    }

    /// Refuses a checkout whose HEAD is not `tip`, the upstream's.
    pub async fn require_head_at(&self, tip: &Commit) -> Result<(), RepoError> {
        if self.0.checkout.is_none() {
            return Ok(());
        }
        let upstream = format!("{} of {}", self.branch().unwrap_or_default(), self.address());
        let (this, tip, given) = (self.clone(), tip.clone(), self.0.given_branch.clone());
        let require = move |checkout: &Checkout| checkout.require_at(&tip, given.as_deref(), &upstream);
        off_thread(move || this.in_checkout(require)).await
    }

    /// Whether a checkout's HEAD is another commit, on whichever branch.
    pub async fn is_head_away_from(&self, tip: &Commit) -> bool {
        let (this, tip) = (self.clone(), tip.clone());
        let require = move |checkout: &Checkout| checkout.require_at(&tip, None, "");
        self.0.checkout.is_some() && off_thread(move || this.in_checkout(require)).await.is_err()
    }

    /// The paths in the checkout that differ from HEAD.
    pub async fn uncommitted(&self) -> Result<Vec<String>, RepoError> {
        let this = self.clone();
        if this.0.checkout.is_none() {
            return Ok(Vec::new());
        }
        off_thread(move || this.in_checkout(Checkout::uncommitted)).await
    }

    /// Fetches the branch's tip. The state branches come over the same connection, for a `refresh` that follows at
    /// once.
    pub async fn fetch(&self) -> Result<Commit, RepoError> {
        let this = self.clone();
        off_thread(move || Commit::load(this.clone(), this.fetch_tip()?)).await
    }

    pub(crate) fn fetch_tip(&self) -> Result<Oid, RepoError> {
        let started = Instant::now();
        let followed = |branches: &Branches| self.0.branch.get().cloned().or(branches.default_branch().map(Into::into));
        let wanted = |branches: &Branches, name: &str| {
            name.starts_with(STATE_PREFIX) || followed(branches).as_deref() == Some(name)
        };
        let branches = self.0.remote.fetch(&wanted)?;
        let (remote, known) = (self.address(), branches.user_branches().join(", "));
        if known.is_empty() {
            return Err(RepoError::Empty { remote });
        }
        let Some(branch) = followed(&branches) else { return Err(RepoError::NoDefaultBranch { remote, known }) };
        let Some(&tip) = branches.tips.get(&branch) else {
            return Err(RepoError::MissingBranch { remote, branch, known });
        };
        if self.0.branch.set(branch.clone()).is_ok() {
            self.0.remote.cache.with(|clone| Ok(git::write_file(clone, DEFAULT_BRANCH_FILE, &branch)?))?;
        }
        *self.0.last_fetch.lock() = Some((started, branches));
        Ok(tip)
    }

    /// An earlier commit, from the cache alone. It stays there even after a force-push has dropped it.
    pub async fn commit(&self, id: &str) -> Result<Commit, RepoError> {
        let (this, id) = (self.clone(), id.to_owned());
        off_thread(move || {
            let loaded = Oid::from_str(&id).ok().and_then(|oid| Commit::load(this, oid).ok());
            loaded.ok_or_else(|| unusable!("commit {id:.7} is not in the cache; push a good commit to take its place"))
        })
        .await
    }

    /// A commit of the checkout, by any revision that `git rev-parse` accepts. Uses no network.
    pub fn revision(&self, revision: &str) -> Result<Commit, RepoError> {
        let revision = revision.to_owned();
        self.in_checkout(move |checkout| checkout.revision(&revision))
    }

    /// Runs git calls on the checkout, under the deadline.
    pub(crate) fn in_checkout<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Checkout) -> Result<T, RepoError> + Send + 'static,
    ) -> Result<T, RepoError> {
        let (this, limit) = (self.clone(), *self.0.remote.deadline.lock());
        self.0.checkout_disk.run(limit, self.checkout()?.tree.root(), move |_| work(this.checkout()?))
    }

    pub(crate) fn checkout(&self) -> Result<&Checkout, RepoError> {
        let missing = || unusable!("{} is no checkout; clone it and run this there", self.address());
        self.0.checkout.as_ref().ok_or_else(missing)
    }

    /// Refuses a commit that none of `signers` signed, or that is neither `applied` nor a descendant of it.
    /// Returns the signer's principals.
    pub async fn admit(&self, commit: &Commit, signers: &AllowedSigners, applied: Option<&str>) -> Result<String> {
        let (remote, commit, signers) = (self.0.remote.clone(), commit.clone(), signers.clone());
        let applied = applied.filter(|applied| *applied != commit.id).map(str::to_owned);
        off_thread(move || {
            let signer = signers.check_commit(&remote.cache.open()?, &commit)?;
            let Some(applied) = applied else { return Ok(signer) };
            // The cache has the commit's whole history, so a commit that it lacks is not an ancestor.
            let descends = remote.cache.with(|clone| match Oid::from_str(&applied) {
                Ok(old) if clone.odb()?.exists(old) => Ok(clone.graph_descendant_of(commit.oid, old)?),
                _ => Ok(false),
            })?;
            ensure!(
                descends,
                "commit {:.7} is not a descendant of {applied:.7}, the last one applied; push a signed commit that is, \
                 such as the result of `git merge -S -s ours {applied:.7}`",
                commit.id
            );
            Ok(signer)
        })
        .await
    }

    /// Whether `commit` is an ancestor of `later`. False if the cache lacks `later`.
    pub async fn precedes(&self, commit: &Commit, later: &str) -> Result<bool, RepoError> {
        let (remote, earlier, later) = (self.0.remote.clone(), commit.oid, Oid::from_str(later));
        off_thread(move || {
            remote.cache.with(|clone| match &later {
                Ok(later) if clone.odb()?.exists(*later) => Ok(clone.graph_descendant_of(*later, earlier)?),
                _ => Ok(false),
            })
        })
        .await
    }

    pub(crate) fn remote(&self) -> &GitRemote {
        &self.0.remote
    }

    /// The start time and the branches of a fetch that has just ended. Only the first caller gets them.
    pub(crate) fn just_fetched(&self) -> Option<(Instant, Branches)> {
        const FRESH_FOR: Duration = Duration::from_secs(2);
        self.0.last_fetch.lock().take().filter(|(started, _)| started.elapsed() < FRESH_FOR)
    }

    /// The checkout's root, if the checkout has a local `branch` and its upstream is another repository.
    pub(crate) fn checkout_with_branch(&self, branch: &str) -> Result<Option<&Path>, RepoError> {
        let Some(tree) = self.work_tree() else { return Ok(None) };
        let (address, branch) = (self.address(), branch.to_owned());
        let has_own_copy = self.in_checkout(move |checkout| {
            Ok(GitAddress::path(checkout.tree.root()).to_string() != address && checkout.has_branch(&branch))
        })?;
        Ok(has_own_copy.then_some(tree.root()))
    }
}
