//! Tests of the whole crate against real git, sshd, ssh-keygen and age.

mod checkouts;
mod files;
mod formats;
mod lease;
mod log;
mod remotes;
mod secrets;
mod servers;
mod state;
mod trust;

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use orbiter_engine::files::RepoPath;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::secret::Secret;
use orbiter_engine::state::{Acquired, PauseRecord, StateStore, StateUpdate, StoredState};
use orbiter_testkit::git::{Origin, SshKey, git};
use orbiter_testkit::project::eventually;
use tempfile::TempDir;

use crate::*;

const STATE: &str = "orbiter/state/prod";

/// A remote with one commit, and a folder for the caches and identities of bastions.
struct TestEnv {
    origin: Origin,
    scratch: TempDir,
}

impl TestEnv {
    fn new() -> Self {
        let env = Self { origin: Origin::empty(), scratch: TempDir::new().unwrap() };
        env.origin.commit_and_push("First", &[("orb.yml", "one")]);
        env
    }

    fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// A repository for the bastion `a` whose orb is in the folder `dir`.
    fn repository_in(&self, dir: &str) -> Result<Repository, RepoError> {
        Repository::open(RepositoryOptions { dir: Some(dir.into()), ..self.options("a", self.origin.bare()) })
    }

    /// Each bastion has a cache of its own.
    fn options(&self, bastion: &str, repo: impl AsRef<Path>) -> RepositoryOptions {
        let repo = Some(repo.as_ref().to_str().unwrap().to_owned());
        RepositoryOptions { repo, cache_dir: self.file(&format!("{bastion}-cache")), ..RepositoryOptions::default() }
    }

    fn repository(&self, bastion: &str) -> Repository {
        Repository::open(self.options(bastion, self.origin.bare())).unwrap()
    }

    fn identity(&self, name: &str) -> Identity {
        Identity::load_or_create(&self.file(&format!("{name}.key"))).unwrap().0
    }

    fn recipients(&self, names: &[&str]) -> Option<Recipients> {
        let text: String = names.iter().map(|name| format!("{}\n", self.identity(name).public_key())).collect();
        Some(Recipients::parse(Recipients::FILE, text.as_bytes()).unwrap())
    }

    fn as_identity(&self, name: &str) -> StateOptions {
        StateOptions { identity: Some(self.identity(name)), ..StateOptions::default() }
    }

    async fn try_state(&self, bastion: &str, options: StateOptions) -> anyhow::Result<StateBranch> {
        StateBranch::open(&self.repository(bastion), &prod(), options).await
    }

    /// Opens the state as the bastion of that name, with its identity as the only recipient.
    async fn state(&self, bastion: &str) -> StateBranch {
        let state = self.try_state(bastion, self.as_identity(bastion)).await.unwrap();
        state.set_recipients(self.recipients(&[bastion])).unwrap();
        state
    }

    fn git(&self, arguments: &[&str]) -> String {
        git(&self.origin.bare(), arguments)
    }

    /// Fetches more commits, one at a time, than a clone keeps packs for, and waits until it has been compacted.
    async fn fetch_until_compacted(&self, repository: &Repository) {
        for round in 0..55 {
            let next = self.git(&["commit-tree", "-p", "main", "-m", &round.to_string(), "main^{tree}"]);
            self.git(&["update-ref", "refs/heads/main", &next]);
            assert_eq!(repository.fetch().await.unwrap().id, next);
        }
        // A fetch skips the compaction while a child of another test still has the inherited lock.
        eventually("the clone is compacted", async || {
            repository.fetch().await.unwrap();
            let files = files_below(repository.remote().cache.open().unwrap().path());
            files.iter().filter(|file| file.extension() == Some("pack".as_ref())).count() < 10
        })
        .await;
    }

    fn state_tip(&self) -> String {
        self.git(&["rev-parse", STATE])
    }

    fn state_file(&self, name: &str) -> String {
        self.git(&["show", &format!("{STATE}:{name}")]) + "\n"
    }

    fn state_log(&self) -> Vec<String> {
        self.git(&["log", "--reverse", "--format=%s", STATE]).lines().map(str::to_owned).collect()
    }
}

fn orb_yml(commit: &Commit) -> Vec<u8> {
    commit.files.read(&path("orb.yml")).unwrap()
}

async fn fetch(options: RepositoryOptions) -> Result<Commit, RepoError> {
    Repository::open(options)?.fetch().await
}

fn prod() -> Name {
    "prod".parse().unwrap()
}

fn cluster() -> TreePath {
    TreePath::cluster(&"main".parse().unwrap())
}

fn path(text: &str) -> RepoPath {
    RepoPath::default().join(text).unwrap()
}

fn change(edit: impl Fn(&mut StoredState) + Send + Sync + 'static) -> StateUpdate {
    Box::new(edit)
}

fn nothing() -> StateUpdate {
    change(|_| {})
}

fn pin(host: &str, key: &str) -> StateUpdate {
    let (host, key) = (host.to_owned(), key.to_owned());
    change(move |stored| drop(stored.host_keys.insert(host.clone(), key.clone())))
}

fn pause() -> StateUpdate {
    change(|stored| drop(stored.pauses.insert("orb".into(), PauseRecord { by: "test".into(), until: None })))
}

fn store_ca(key: &'static str) -> StateUpdate {
    change(move |stored| drop(stored.secrets.entry(cluster()).or_default().insert("ca".into(), Secret::new(key))))
}

fn ca_of(state: &StateBranch) -> String {
    state.stored().secret(&cluster(), "ca").unwrap().expose_text().unwrap().to_owned()
}

#[track_caller]
fn refused<T>(result: Result<T, impl Display>, expected: &str) -> String {
    let Err(error) = result else { panic!("succeeded, rather than fail with {expected:?}") };
    let message = format!("{error:#}");
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    message
}

/// Every file below `folder`, sorted.
fn files_below(folder: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut all = Vec::from_iter(children.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }));
    all.sort();
    all
}

fn snapshot(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    files_below(folder).into_iter().map(|file| (file.clone(), fs::read(file).unwrap())).collect()
}
