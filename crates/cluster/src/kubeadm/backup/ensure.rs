//! Carries backups and restores out. A snapshot passes through the bastion's memory in chunks, and meets its disk
//! only encrypted.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Seek};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use orbiter_artifacts::Artifact;
use orbiter_engine::memory::Memory;
use orbiter_engine::names::NodePath;
use orbiter_engine::plan::StepContext;
use orbiter_engine::secret::{Content, Secret};
use orbiter_engine::shell::{Command, Input};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::archive::{self, CHUNK, Contents};
use super::name::Series;
use super::store::spool;
use super::{Policy, Restore};
use crate::kubeadm::birth::Restoration;
use crate::kubeadm::ensure::machine::{Machine, Parcel};
use crate::kubeadm::observe::Delivery;
use crate::kubeadm::ranges::bracketed;
use crate::kubeadm::world::Member;

const SNAPSHOT: &str = "etcd-backup.db";
const TIMEOUT: Duration = Duration::from_mins(15);

fn transfer(machine: &Machine, verb: &str) -> Command {
    let command = machine.command(include_str!("../scripts/transfer.sh"));
    command.var("verb", verb).var("file", SNAPSHOT).timeout(TIMEOUT)
}

/// Takes a snapshot on the machine, and returns the whole backup, encrypted.
pub async fn seal(
    machine: &Machine,
    name: String,
    contents: Contents,
    cache_dir: &Path,
    context: &StepContext,
) -> anyhow::Result<File> {
    let (cipher, file) = (context.cipher()?, spool(cache_dir)?);
    context.progress("saving a snapshot of etcd");
    machine.snapshot(SNAPSHOT).await?;
    let size: u64 = String::from_utf8_lossy(&machine.shell.run(transfer(machine, "size")).await?).trim().parse()?;

    let (sender, chunks) = mpsc::channel(1);
    let sealing = spawn_blocking(move || {
        let mut snapshot = Chunks { chunks, current: Cursor::default() };
        archive::write(&*cipher, &mut BufWriter::new(&file), &name, &contents, (&mut snapshot, size))?;
        anyhow::Ok(file)
    });
    let fetching = async move {
        for index in 0..size.div_ceil(CHUNK) {
            context.progress(format!("fetching the snapshot: {} of {} MiB", (index * CHUNK) >> 20, size >> 20));
            let chunk = machine.shell.run(transfer(machine, "read").var("chunk", CHUNK).var("index", index)).await?;
            if sender.send(chunk).await.is_err() {
                break;
            }
        }
        anyhow::Ok(())
    };
    let fetched = fetching.await;
    let removed = machine.shell.run(transfer(machine, "remove")).await;
    fetched.and(removed).context("cannot fetch the snapshot")?;
    sealing.await?.context("cannot write the backup")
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

impl Policy {
    /// Goes by a listing of its own, never by the one that the plan saw.
    pub(super) async fn prune(&self, series: &Series, now: Timestamp) -> anyhow::Result<()> {
        let listing = self.store.list(&series.cluster).await?;
        for name in self.schedule.expired(&listing, series, now).into_iter().rev() {
            self.store.delete(name).await?;
        }
        self.listings.forget();
        Ok(())
    }
}

pub async fn adopt(contents: &Contents, cluster: NodePath, context: &StepContext) -> anyhow::Result<()> {
    let (secrets, birth) = (contents.keys.secrets(), serde_json::to_value(&contents.birth)?);
    let why = format!("Store the CAs of {cluster} from a backup");
    let store = move |memory: &mut Memory| {
        if !memory.records.contains_key(&cluster) {
            memory.records.insert(cluster.clone(), birth.clone());
            memory.secrets.entry(cluster.clone()).or_default().extend(secrets.clone());
        }
    };
    context.remember(&why, store).await
}

pub struct Staging {
    pub machine: Machine,
    pub delivery: Delivery,
    pub etcdutl: Artifact,
    pub cluster: NodePath,
    pub member: Member,
    /// What the control plane will be started from.
    pub parcel: Parcel,
}

impl Staging {
    pub async fn run(self, restore: Arc<Restore>, context: &StepContext) -> anyhow::Result<()> {
        let Self { machine, delivery, etcdutl, cluster, member, parcel } = self;
        machine.deliver(&delivery, context).await?;
        machine.check(delivery.version, &parcel).await?;
        machine.send(&etcdutl, Some("etcdutl".to_owned()), context).await?;
        context.progress("sending the snapshot");
        send_snapshot(&machine, restore.clone()).await?;

        let command = machine.command(include_str!("../scripts/stage.sh")).var("file", SNAPSHOT);
        let command = command
            .var("restore", restore.order.id)
            .var("node", &member.node)
            .var("address", bracketed(member.address));
        let bump = revision_bump(restore.contents.taken, machine.now);
        machine.shell.run(command.var("bump", bump).timeout(TIMEOUT).exclusive()).await?;

        let why = format!("Restore {cluster} from {}", restore.name.escape_debug());
        let begun = json!(Restoration { id: restore.order.id, founder: member.machine });
        let record = move |memory: &mut Memory| {
            if let Some(birth) = memory.records.get_mut(&cluster).and_then(|birth| birth.as_object_mut()) {
                birth.insert("restore".to_owned(), begun.clone());
            }
        };
        context.remember(&why, record).await
    }
}

/// One revision per microsecond since the backup, which is more than etcd can have written. A fixed bump would
/// hand out revisions a second time when one backup is restored twice.
fn revision_bump(taken: Timestamp, now: Timestamp) -> u128 {
    now.duration_since(taken).unsigned_abs().max(Duration::from_secs(1)).as_micros()
}

async fn send_snapshot(machine: &Machine, restore: Arc<Restore>) -> anyhow::Result<()> {
    machine.shell.run(transfer(machine, "remove")).await?;
    let (sender, mut chunks) = mpsc::channel(1);
    let opening = spawn_blocking(move || {
        let mut sealed = &restore.sealed;
        sealed.rewind()?;
        archive::read(&*restore.cipher, &mut sealed, |chunk| Ok(sender.blocking_send(Secret::derived(chunk))?))
    });
    while let Some(chunk) = chunks.recv().await {
        machine.shell.run(transfer(machine, "append").input(Input::Bytes(Content::Secret(chunk)))).await?;
    }
    opening.await?.map(drop)
}

pub async fn stop(machine: &Machine) -> anyhow::Result<()> {
    let command = machine.command(include_str!("../scripts/stop.sh"));
    machine.shell.run(command.timeout(TIMEOUT).exclusive()).await.map(drop)
}

pub async fn revive(machine: &Machine, restore: &Restore, parcel: Parcel) -> anyhow::Result<()> {
    let admin = restore.contents.keys.issue("orbiter", "system:masters", Duration::from_hours(1))?;
    let parcel = parcel.with_content("admin.pem", Content::Secret(admin.pem()));
    machine.apply(include_str!("../scripts/restore.sh"), restore.order.version, &parcel).await
}
