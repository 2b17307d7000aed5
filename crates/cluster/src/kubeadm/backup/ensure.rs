//! Carries out backups and restores. A snapshot passes through the bastion's memory in chunks, and reaches its disk
//! only encrypted.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use orbiter_artifacts::{Artifact, ArtifactCache, FetchProgress};
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{StepContext, StepResult};
use orbiter_engine::secret::{Content, Secret};
use orbiter_engine::shell::{ShellCommand, ShellInput};
use orbiter_engine::state::StoredState;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::archive::{self, CHUNK, Contents};
use super::task::Restore;
use crate::kubeadm::backup_store::last::LastBackup;
use crate::kubeadm::backup_store::name::BackupName;
use crate::kubeadm::backup_store::policy::BackupPolicy;
use crate::kubeadm::backup_store::spool;
use crate::kubeadm::cluster_record::{ClusterRecord, Restoration};
use crate::kubeadm::ensure::machine::{FileUpload, TargetMachine};
use crate::kubeadm::observe::RequiredArtifacts;
use crate::kubeadm::pki::ClusterKeys;
use crate::kubeadm::ranges::bracketed;
use crate::kubeadm::state::MemberIdentity;

const SNAPSHOT: &str = "etcd-backup.db";
const TIMEOUT: Duration = Duration::from_mins(15);

fn transfer(machine: &TargetMachine, verb: &str) -> ShellCommand {
    let command = machine.command(include_str!("../scripts/transfer.sh"));
    command.var("verb", verb).var("file", SNAPSHOT).timeout(TIMEOUT)
}

/// Puts the program that restores a backup into the cache, so that its lack shows now and not in a disaster.
pub async fn require_etcdutl(
    cache: &ArtifactCache,
    etcdutl: &Artifact,
    progress: FetchProgress<'_>,
) -> anyhow::Result<()> {
    cache.fetch(etcdutl, progress).await.map(drop).context("no backup is taken, as it could not be restored")
}

/// All that is needed to take one backup.
pub struct BackupRun {
    pub machine: TargetMachine,
    pub etcdutl: Artifact,
    pub cluster: TreePath,
    pub name: BackupName,
    /// See [`LastBackup::before`].
    pub before: Option<String>,
    pub contents: Contents,
    pub policy: Arc<BackupPolicy>,
    pub cache_dir: PathBuf,
}

impl BackupRun {
    pub async fn run(self, context: &StepContext) -> anyhow::Result<()> {
        let Self { machine, etcdutl, cluster, name, before, contents, policy, cache_dir } = self;
        require_etcdutl(&machine.cache, &etcdutl, &|text| context.progress(text)).await?;
        let _only_one = policy.taking.lock().await;
        let taking = async {
            save_proven_snapshot(&machine, &etcdutl, context).await?;
            fetch_snapshot(&machine, name.to_string(), contents, &cache_dir, context).await
        };
        let encrypted = taking.await;
        let removed = machine.shell.run(transfer(&machine, "remove")).await;
        let encrypted = encrypted?;
        removed.context("cannot delete the snapshot")?;

        context.progress(format!("writing to {}", policy.store));
        let written = policy.store.put(&name, encrypted).await;
        policy.listings.forget();
        written?;
        let (last, why) =
            (LastBackup { name: name.to_string(), place: policy.place.clone(), before }, format!("Back {cluster} up"));
        context.update_state(&why, move |stored| last.store(stored, &cluster)).await?;
        policy.prune(&name.series, name.taken).await
    }
}

/// The snapshot's checksum, which is verified on its way to the store, then ties the backup to this proof.
async fn save_proven_snapshot(
    machine: &TargetMachine,
    etcdutl: &Artifact,
    context: &StepContext,
) -> anyhow::Result<()> {
    context.progress("saving a snapshot of etcd");
    machine.snapshot(SNAPSHOT).await?;
    let has_program = machine.command(r#"[ -x "$programs/etcdutl" ] && [ -e "$programs/ids/$id" ]"#);
    if machine.shell.exec(has_program.var("id", etcdutl.id())).await?.status != 0 {
        machine.send(etcdutl, Some("etcdutl".to_owned()), context).await?;
    }
    context.progress("restoring the snapshot into a scratch folder");
    let prove = machine.command(include_str!("../scripts/prove.sh")).var("file", SNAPSHOT).timeout(TIMEOUT);
    machine.shell.run(prove).await.map(drop).context("no backup is kept, as its snapshot could not be restored")
}

/// Returns the whole backup, encrypted.
async fn fetch_snapshot(
    machine: &TargetMachine,
    name: String,
    contents: Contents,
    cache_dir: &Path,
    context: &StepContext,
) -> anyhow::Result<File> {
    let (cipher, file) = (context.cipher()?, spool(cache_dir)?);
    let size: u64 = String::from_utf8_lossy(&machine.shell.run(transfer(machine, "size")).await?).trim().parse()?;

    let (sender, chunks) = mpsc::channel(1);
    let encrypting = spawn_blocking(move || {
        let mut snapshot = Chunks { chunks, current: Cursor::default() };
        archive::write(&*cipher, &mut BufWriter::new(&file), &name, &contents, (&mut snapshot, size))?;
        anyhow::Ok(file)
    });
    let fetching = async move {
        for index in 0..size.div_ceil(CHUNK) {
            context.progress(format!(
                "fetching the snapshot: {} of {} MiB",
                (index * CHUNK) >> 20,
                size.div_ceil(1 << 20)
            ));
            let chunk = machine.shell.run(transfer(machine, "read").var("chunk", CHUNK).var("index", index)).await?;
            if sender.send(chunk).await.is_err() {
                break;
            }
        }
        anyhow::Ok(())
    };
    fetching.await.context("cannot fetch the snapshot")?;
    encrypting.await?.context("cannot write the backup")
}

struct Chunks {
    chunks: mpsc::Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(self.chunks.blocking_recv().unwrap_or_default());
        }
        self.current.read(buffer)
    }
}

/// Stores the backup's record and CAs unless the cluster has a record, and adds its encryption keys in any case.
pub async fn store_record(contents: &Contents, cluster: TreePath, context: &StepContext) -> anyhow::Result<()> {
    let (secrets, record) = (contents.keys.secrets(), serde_json::to_value(&contents.record)?);
    let (encryption, why) = (contents.encryption.clone(), format!("Store the keys of {cluster} from a backup"));
    let store = move |stored: &mut StoredState| {
        if !stored.records.contains_key(&cluster) {
            stored.records.insert(cluster.clone(), record.clone());
            stored.secrets.entry(cluster.clone()).or_default().extend(secrets.clone());
        }
        encryption.iter().for_each(|keys| keys.add_to(stored, &cluster));
    };
    context.update_state(&why, store).await
}

pub struct Staging {
    pub machine: TargetMachine,
    pub artifacts: RequiredArtifacts,
    pub etcdutl: Artifact,
    pub cluster: TreePath,
    pub identity: MemberIdentity,
    /// What the control plane will be started from.
    pub upload: FileUpload,
}

impl Staging {
    pub async fn run(self, restore: Arc<Restore>, context: &StepContext) -> StepResult {
        let Self { machine, artifacts, etcdutl, cluster, identity, upload } = self;
        machine.deliver(&artifacts, context).await?;
        machine.check(artifacts.version, &upload).await?;
        machine.send(&etcdutl, Some("etcdutl".to_owned()), context).await?;
        context.progress("sending the snapshot");
        send_snapshot(&machine, restore.clone()).await?;

        let command = machine.command(include_str!("../scripts/stage.sh")).var("file", SNAPSHOT);
        let command = command.var("restore", restore.params.id).var("node", &identity.node);
        let command = command.var("address", bracketed(identity.address));
        let bump = revision_bump(restore.contents.taken, machine.now);
        machine.shell.run(command.var("bump", bump).timeout(TIMEOUT).exclusive()).await?;

        let why = format!("Restore {cluster} from {}", restore.name.escape_debug());
        let begun = Restoration { id: restore.params.id, init_machine: identity.machine };
        let (restored, now) = (restore.contents.record.credentials.clone(), machine.now);
        let begin = move |stored: &mut StoredState| {
            let Ok(Some(mut record)) = ClusterRecord::recorded(stored, &cluster) else { return };
            record.restore = Some(begun.clone());
            if restored.are_replaced_in(&record.credentials) {
                record.credentials.repeat_rotation(now);
            }
            stored.records.insert(cluster.clone(), json!(record));
        };
        Ok(context.update_state(&why, begin).await?)
    }
}

/// One revision per microsecond since the backup, which is more than etcd can have written. A fixed bump would
/// hand out revisions a second time when one backup is restored twice.
fn revision_bump(taken: Timestamp, now: Timestamp) -> u128 {
    now.duration_since(taken).unsigned_abs().max(Duration::from_secs(1)).as_micros()
}

async fn send_snapshot(machine: &TargetMachine, restore: Arc<Restore>) -> anyhow::Result<()> {
    machine.shell.run(transfer(machine, "remove")).await?;
    let (sender, mut chunks) = mpsc::channel(1);
    let opening = spawn_blocking(move || {
        let mut encrypted = &restore.encrypted;
        encrypted.rewind()?;
        archive::read(&*restore.cipher, &mut encrypted, |chunk| Ok(sender.blocking_send(Secret::derived(chunk))?))
    });
    while let Some(chunk) = chunks.recv().await {
        machine.shell.run(transfer(machine, "append").input(ShellInput::Bytes(Content::Secret(chunk)))).await?;
    }
    opening.await?.map(drop)
}

pub async fn stop(machine: &TargetMachine) -> anyhow::Result<()> {
    let command = machine.command(include_str!("../scripts/stop.sh"));
    machine.shell.run(command.timeout(TIMEOUT).exclusive()).await.map(drop)
}

/// `keys` are the stored ones. The control plane trusts no others, and the backup's may have been rotated since.
pub async fn start(machine: &TargetMachine, restore: &Restore, keys: &ClusterKeys, upload: FileUpload) -> StepResult {
    let admin = keys.issue("orbiter", "system:masters", Duration::from_hours(1))?;
    let mut upload = upload.with_content("admin.pem", Content::Secret(admin.pem()));
    if keys.id() != restore.contents.keys.id() {
        upload = upload.with("rotated", "");
    }
    machine.apply(include_str!("../scripts/restore.sh"), restore.params.version, &upload).await
}
