//! Loads trees and builds the engine from the bastion's repository, identity and cache.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use orbiter_engine::files::Files;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::run::{Engine, EngineParts, EventSink, RunMode, RunRequest};
use orbiter_engine::secret::{Secret, Vault};
use orbiter_engine::state::StateStore;
use orbiter_engine::tree::{self, Orb, TreeSource};
use orbiter_repo::{
    AllowedSigners, Commit, GitCredentials, Identity, Recipients, Repository, RepositoryOptions, StateBranch,
    StateOptions,
};
use orbiter_workloads::{TreeWorkloads, WorkloadStage};

use crate::error::{CommandError, CommandResult, bail, ensure};
use crate::global::Global;
use crate::kinds;
use crate::validated::{DigestedFiles, ValidationRecord};

#[derive(Clone)]
pub struct Bastion {
    pub repository: Repository,
    pub cache_dir: PathBuf,
    /// How long opening the repository took. This time counts against `--timeout`.
    pub time_to_open: Duration,
    pub workload_stage: Arc<WorkloadStage>,
    options: Global,
}

/// A valid tree.
pub struct LoadedTree {
    pub orb: Arc<Orb>,
    pub workloads: Arc<TreeWorkloads>,
    pub recipients: Option<Recipients>,
    /// Descriptions of the parts that could not be checked. Only [`Bastion::load_sealed`] always finds them.
    pub notices: Vec<String>,
    /// How many workloads could not be rendered offline.
    pub unchecked: usize,
}

impl LoadedTree {
    pub fn request(&self, commit: &Commit, mode: RunMode) -> RunRequest {
        RunRequest { orb: self.orb.clone(), commit: commit.id.clone(), mode }
    }
}

/// The commits that must not be undone by the commit that is loaded.
#[derive(Default)]
pub struct Predecessors {
    /// The last commit applied. With `--allowed-signers`, only that commit and its descendants are accepted.
    pub applied: Option<String>,
    /// The commit at which each entry was destroyed. An older commit is refused even without `--allowed-signers`.
    pub destroyed: BTreeMap<TreePath, String>,
}

/// Replaces a missing identity file, so that only a tree with secrets needs one.
struct NoIdentity(PathBuf);

impl Vault for NoIdentity {
    fn open(&self, _: &[u8]) -> anyhow::Result<Secret> {
        bail!("there is no identity at {}; name one with --identity", self.0.display())
    }
}

impl Bastion {
    /// Uses no network.
    pub fn open(options: &Global) -> anyhow::Result<Self> {
        let (start, cache_dir) = (Instant::now(), options.cache_dir()?);
        let token = match &options.git_token_file {
            Some(file) => Some(orbiter_repo::token_from_file(file)?),
            None => std::env::var("ORBITER_GIT_TOKEN").ok().filter(|token| !token.is_empty()).map(Secret::new),
        };
        let credentials = GitCredentials {
            ssh_key: options.git_key.clone(),
            known_hosts: options.git_known_hosts.clone(),
            host_key: options.git_host_key.clone(),
            token,
            ca_file: options.git_ca_file.clone(),
        };
        let repository = Repository::open(RepositoryOptions {
            repo: options.repo.clone(),
            branch: options.branch.clone(),
            dir: options.dir.clone(),
            cache_dir: cache_dir.clone(),
            credentials,
        })?;
        let (time_to_open, workload_stage) = (start.elapsed(), Arc::default());
        let this = Self { repository, cache_dir, time_to_open, workload_stage, options: options.clone() };
        // The first fetch already needs the tree's proxy. Where commits must be signed, a work tree is not trusted.
        if let (Some(work_tree), None) = (this.repository.work_tree(), &options.allowed_signers) {
            let vault = this.identity().ok().flatten().map(|identity| Arc::new(identity) as Arc<dyn Vault>);
            let files: Arc<dyn Files> = Arc::new(work_tree.clone());
            if let Some(egress) = tree::egress(&this.source(&files, vault)) {
                this.repository.egress().set(&egress);
            }
        }
        Ok(this)
    }

    pub fn identity(&self) -> anyhow::Result<Option<Identity>> {
        Identity::load_if_present(&self.options.identity_path()?)
    }

    /// Reads the file on each call, so that a running daemon follows changes to it.
    fn signers(&self) -> anyhow::Result<Option<AllowedSigners>> {
        self.options.allowed_signers.as_deref().map(AllowedSigners::load).transpose()
    }

    /// With `--allowed-signers`, refuses a commit that is unsigned, or that is neither `ancestor` nor its descendant.
    pub async fn verify(&self, commit: &Commit, ancestor: Option<&str>) -> anyhow::Result<()> {
        if let Some(signers) = self.signers()? {
            self.repository.admit(commit, &signers, ancestor).await?;
        }
        Ok(())
    }

    /// Verifies a fetched commit and only then loads it, as loading decrypts secrets, renders templates and runs helm.
    pub async fn load_commit(&self, commit: &Commit, predecessors: Predecessors) -> CommandResult<LoadedTree> {
        self.verify(commit, predecessors.applied.as_deref()).await?;
        for (path, at) in &predecessors.destroyed {
            ensure!(
                !self.repository.precedes(commit, at).await?,
                "it is older than {at:.7}, at which {path} was destroyed; push a new commit, or run `orbiter takeoff`"
            );
            self.verify(commit, Some(at.as_str())).await?;
        }
        self.load(&commit.files).await
    }

    /// The fallback for a tip that is unreachable, refused or invalid. `applied` is the state's last commit applied.
    ///
    /// That commit has no predecessor to undo, but its signature is checked again, as its signer may have been removed.
    pub async fn load_last_applied(&self, applied: &str) -> CommandResult<(Commit, LoadedTree)> {
        let commit = self.repository.commit(applied).await?;
        let loaded = self.load_commit(&commit, Predecessors::default()).await?;
        Ok((commit, loaded))
    }

    /// The work tree in a checkout, so that people can try an edit. Elsewhere, the files of the verified tip.
    pub async fn working_files(&self) -> anyhow::Result<Arc<dyn Files>> {
        if let Some(work_tree) = self.repository.work_tree() {
            return Ok(Arc::new(work_tree.clone()));
        }
        let tip = self.repository.fetch().await?;
        self.verify(&tip, None).await?;
        Ok(tip.files)
    }

    pub fn source(&self, files: &Arc<dyn Files>, vault: Option<Arc<dyn Vault>>) -> TreeSource {
        TreeSource { files: files.clone(), dir: self.repository.dir().clone(), vault }
    }

    /// Decrypts nothing: each secret is a placeholder.
    pub async fn load_sealed(&self, files: &Arc<dyn Files>) -> CommandResult<LoadedTree> {
        self.validate(self.source(files, None)).await
    }

    pub async fn load(&self, files: &Arc<dyn Files>) -> CommandResult<LoadedTree> {
        let vault: Arc<dyn Vault> = match self.identity()? {
            Some(identity) => Arc::new(identity),
            None => Arc::new(NoIdentity(self.options.identity_path()?)),
        };
        let loaded = self.validate(self.source(files, Some(vault))).await;
        if matches!(loaded, Err(CommandError::Other(_))) {
            // Report mistakes in preference to a secret that does not open: they need fixing whoever holds the key.
            self.load_sealed(files).await?;
        }
        loaded
    }

    /// The only `CommandError::Other` is a secret that does not open.
    async fn validate(&self, source: TreeSource) -> CommandResult<LoadedTree> {
        let files = Arc::new(DigestedFiles::new(source.files));
        let source = TreeSource { files: files.clone(), ..source };
        let (recipients, mut mistakes) = match Recipients::read(&*source.files, &source.dir) {
            Ok(recipients) => (recipients, Vec::new()),
            Err(mistakes) => (None, mistakes),
        };
        let (orb, workloads) = match kinds::load(&source, &self.workload_stage) {
            Ok(tree) => tree,
            Err(CommandError::InvalidTree(found)) => return Err(CommandError::InvalidTree([found, mistakes].concat())),
            Err(sealed) => return Err(sealed),
        };
        let (mut notices, mut unchecked) = (Vec::new(), 0);
        let runs_programs = orb
            .workloads
            .keys()
            .any(|cluster| workloads.entries(cluster).iter().any(|entry| entry.adapted.blueprint.generator.is_some()));
        let is_sealed = source.vault.is_none();
        let record = (runs_programs && !is_sealed).then(|| files.record(&self.cache_dir, &orb.name));
        let has_passed = record.as_ref().is_some_and(ValidationRecord::exists);
        // `render` and the offline plan use the same renderings again. Those with real secrets are of no further use.
        let stage = if is_sealed { self.workload_stage.clone() } else { Arc::default() };
        if !has_passed {
            for cluster in orb.workloads.keys() {
                let validation = stage.validate(&workloads.of(cluster), &self.cache_dir).await;
                unchecked += validation.unchecked;
                mistakes.extend(validation.mistakes);
                notices.extend(validation.notices);
            }
        }
        if !mistakes.is_empty() {
            return Err(CommandError::InvalidTree(mistakes));
        }
        // A workload that could not be rendered may show its mistake once its chart is in the cache.
        if let Some(record) = record.filter(|_| !has_passed && unchecked == 0) {
            record.write();
        }
        Ok(LoadedTree { orb: Arc::new(orb), workloads, recipients, notices, unchecked })
    }

    /// The orb's name, even while the tree at `tip` is broken.
    pub async fn orb_name(&self, tip: &Commit) -> CommandResult<Name> {
        match self.repository.recorded_orbs().await?.as_slice() {
            [recorded] => Ok(recorded.clone()),
            _ => tree::orb_name(&self.source(&tip.files, None)).map_err(CommandError::from_load),
        }
    }

    /// The name of an orb that has a state branch in the cache, for when no tree can be read.
    pub async fn recorded_orb(&self) -> Option<Name> {
        self.repository.recorded_orbs().await.ok()?.into_iter().next()
    }

    pub fn state_options(&self) -> anyhow::Result<StateOptions> {
        Ok(StateOptions { identity: self.identity()?, trust: self.signers()?, lease_term: self.options.lease_term.0 })
    }

    /// Fetches the tip, and opens the state of its orb. The tree need not be valid.
    pub async fn fetch_with_state(&self, options: StateOptions) -> CommandResult<(Commit, Name, StateBranch)> {
        let tip = self.repository.fetch().await?;
        let name = self.orb_name(&tip).await?;
        let state = StateBranch::open(&self.repository, &name, options).await?;
        Ok((tip, name, state))
    }

    /// Opens the state of a tree that is about to be planned or applied. Call it after a fetch.
    pub async fn open_state(&self, loaded: &LoadedTree) -> anyhow::Result<StateBranch> {
        self.refuse_new_name(&loaded.orb.name).await?;
        let state = StateBranch::open(&self.repository, &loaded.orb.name, self.state_options()?).await?;
        self.activate(&state, loaded)?;
        Ok(state)
    }

    pub async fn refuse_new_name(&self, name: &Name) -> anyhow::Result<()> {
        let recorded = self.repository.recorded_orbs().await?;
        if let Some(old) = recorded.first()
            && !recorded.contains(name)
        {
            bail!(
                "the orb is now called {name}, but its state and its machines belong to {old}; change the name back, \
                 or destroy {old} and delete the branch orbiter/state/{old}"
            );
        }
        Ok(())
    }

    /// Makes `state` encrypt to the recipients of `loaded`, and makes git and notifications use that tree's proxy and CAs.
    pub fn activate(&self, state: &StateBranch, loaded: &LoadedTree) -> anyhow::Result<()> {
        ensure!(
            !state.is_locked(),
            "the state holds secrets, and there is no identity at {}; name one with --identity",
            self.options.identity_path()?.display()
        );
        state.set_recipients(loaded.recipients.clone())?;
        self.repository.egress().set(&loaded.orb.egress);
        Ok(())
    }

    pub fn engine(&self, state: &StateBranch, event_sink: EventSink) -> Engine {
        let hosts = orbiter_host::SshHosts::new(self.options.ssh_config.clone());
        Engine::new(EngineParts {
            hosts: Arc::new(hosts.fenced_by(Arc::new(state.clone()), self.options.lease_term.0)),
            store: Arc::new(state.clone()),
            cache_dir: self.cache_dir.clone(),
            observer: event_sink,
        })
    }

    /// For commands that only observe: a silent engine, and a request for the tip or else the last commit applied.
    pub async fn in_force(&self) -> CommandResult<(Engine, RunRequest)> {
        let (tip, _, state) = self.fetch_with_state(self.state_options()?).await?;
        let applied = state.stored().applied.clone();
        let at_tip = self.load_commit(&tip, Predecessors { applied: applied.clone(), ..Predecessors::default() }).await;
        let request = match (at_tip, applied.filter(|applied| *applied != tip.id)) {
            (Ok(loaded), _) => loaded.request(&tip, RunMode::Takeoff),
            (Err(error), None) => return Err(error),
            (Err(error), Some(applied)) => {
                tracing::warn!("using commit {applied:.7}, as the newest cannot be used: {error}");
                let (commit, loaded) = self.load_last_applied(&applied).await?;
                loaded.request(&commit, RunMode::Takeoff)
            }
        };
        self.repository.egress().set(&request.orb.egress);
        Ok((self.engine(&state, Arc::new(drop)), request))
    }
}
