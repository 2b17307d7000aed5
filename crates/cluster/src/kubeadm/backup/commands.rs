//! The entry points of `orbiter backup` and `orbiter restore`, which run before any step is planned.

use std::fs::File;
use std::io::Seek;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use async_trait::async_trait;
use orbiter_engine::kind::{BackupLine, Backups, Cluster, Env, RestoreRequest};

use super::archive;
use super::plan::RestoreParams;
use super::task::{BackupTask, Restore};
use crate::kubeadm::KubernetesCluster;
use crate::kubeadm::backup_store::last::LastBackup;
use crate::kubeadm::backup_store::name::{BackupName, Series};
use crate::kubeadm::backup_store::policy::BackupPolicy;
use crate::kubeadm::cluster_record::{ClusterRecord, Restoration};
use crate::kubeadm::pki::ClusterKeys;

impl KubernetesCluster {
    fn policy(&self) -> anyhow::Result<&BackupPolicy> {
        self.config.backup.as_deref().context("the cluster's spec has `backup: false`; remove that")
    }

    fn series(&self, env: &Env) -> anyhow::Result<Option<Series>> {
        let path = &self.config.path;
        let record = ClusterRecord::recorded(&env.stored, path)?;
        Ok(ClusterKeys::stored(&env.stored, path)?.map(|keys| Series::of(path, record.as_ref(), &keys)))
    }

    fn with_command(&self, command: BackupTask) -> anyhow::Result<Arc<dyn Cluster>> {
        // A detach takes precedence over a command, so it would run in the command's place.
        ensure!(!self.config.detach, "it has `detach: true`; remove that");
        Ok(Arc::new(Self { config: self.config.clone(), caches: self.caches.clone(), command: Some(command) }))
    }

    async fn fetch(&self, env: &Env, from: Option<String>) -> anyhow::Result<(String, File)> {
        const NEXT: &str = "pass --from a name that `orbiter backup --list` shows, or a path with a slash";
        if let Some(path) = from.as_ref().filter(|from| from.contains('/')) {
            let file = File::open(path).map_err(|error| anyhow!("cannot read {path}: {error}; {NEXT}"))?;
            return Ok((path.clone(), file));
        }
        let name = match from {
            Some(from) => from,
            None => {
                let newest = self.list(env).await?.into_iter().rfind(|line| line.own);
                // The default folder is each account's own, so the daemon may have newer backups than this one lists.
                if let Some(last) = LastBackup::recorded(&env.stored, &self.config.path)
                    && let Some(place) = last.place.as_ref()
                    && self.policy()?.place.as_ref() != Some(place)
                    && last.name().is_some_and(|name| newest.as_ref().is_none_or(|it| it.taken_at < name.taken))
                {
                    bail!("the newest backup, {}, is in {place}; {NEXT}", last.name);
                }
                newest.with_context(|| format!("the store has no backup of this cluster; {NEXT}"))?.name
            }
        };
        let parsed = BackupName::parse(&name).with_context(|| format!("{name:?} is not a backup's name; {NEXT}"))?;
        Ok((name, self.policy()?.store.get(&parsed, &env.cache_dir).await?))
    }
}

#[async_trait]
impl Backups for KubernetesCluster {
    async fn list(&self, env: &Env) -> anyhow::Result<Vec<BackupLine>> {
        let (listing, series) = (self.policy()?.store.list(self.config.path.name()).await?, self.series(env)?);
        let line = |(name, bytes): (BackupName, u64)| BackupLine {
            name: name.to_string(),
            taken_at: name.taken,
            bytes,
            own: Some(name.series) == series,
        };
        Ok(listing.into_iter().map(line).collect())
    }

    fn backing_up(&self, env: &Env) -> anyhow::Result<Arc<dyn Cluster>> {
        self.policy()?;
        let series = self.series(env)?.context("the cluster is not made yet; run `orbiter takeoff`")?;
        self.with_command(BackupTask::BackUp { name: series.at(env.now), is_done: Arc::default() })
    }

    async fn restoring(&self, env: &Env, request: RestoreRequest) -> anyhow::Result<(String, Arc<dyn Cluster>)> {
        let RestoreRequest { from, gone, cipher } = request;
        let (name, mut encrypted) = self.fetch(env, from).await?;
        let last = ClusterRecord::recorded(&env.stored, &self.config.path)?.and_then(|record| record.restore);
        let id = Restoration::next_id(last.as_ref(), env.now);
        let restore = tokio::task::spawn_blocking(move || {
            encrypted.rewind()?;
            let contents = archive::read(&*cipher, &mut encrypted, |_| Ok(()));
            let contents = contents.with_context(|| format!("cannot restore {name}"))?;
            let params = RestoreParams { id, version: contents.version, fixed: contents.record.fixed.clone(), gone };
            anyhow::Ok(Restore { name, encrypted, cipher, contents, params })
        });
        let restore = restore.await??;
        Ok((restore.name.clone(), self.with_command(BackupTask::Restore(Arc::new(restore)))?))
    }
}
