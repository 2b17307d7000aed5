//! Reads the last good content of a file from another host of the pool.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use orbiter_engine::kind::HostInput;
use orbiter_engine::names::Name;
use orbiter_engine::secret::{Content, Secret};
use orbiter_engine::shell::{Shell, ShellCommand};

use crate::applied::{AppliedValue, HostResource};
use crate::digests::sha256;
use crate::plan::{Batch, FileEdit, Operation};
use crate::records;

/// The peers whose copies of files a host needs, by path.
#[derive(Clone)]
pub struct PeerCopies(BTreeMap<String, (Name, Arc<dyn Shell>)>);

impl PeerCopies {
    pub fn new(sources: &BTreeMap<String, Name>, input: &HostInput<'_>) -> Self {
        let with_shell = |name: &Name| Some((name.clone(), input.fleet.hosts.get(name)?.shell.clone()));
        Self(sources.iter().filter_map(|(path, name)| Some((path.clone(), with_shell(name)?))).collect())
    }

    /// Reads the contents that the batch writes or records. They pass through the bastion's memory only.
    pub async fn fill_in(&self, batch: &mut Batch) -> anyhow::Result<()> {
        for operation in &mut batch.operations {
            match operation {
                Operation::File { path, edit, .. } => {
                    let FileEdit::WriteCopy(file, digest) = edit else { continue };
                    if self.replace(path, digest, &mut file.content).await? {
                        *edit = FileEdit::Write(file.clone());
                    }
                }
                Operation::Record { resource: HostResource::File(path), value, copy: Some(copy) } => {
                    let Some(AppliedValue::File(file)) = value else { continue };
                    self.replace(path, &file.sha256, copy).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns whether the file is one of those that a peer keeps.
    async fn replace(&self, path: &str, digest: &str, content: &mut Content) -> anyhow::Result<bool> {
        let Some((peer, shell)) = self.0.get(path) else { return Ok(false) };
        let copy = format!("{}/copy.{}", records::NOTES, records::key(path));
        let read = shell.run(ShellCommand::new(r#"cat "$copy""#).var("copy", copy)).await;
        let bytes = read.with_context(|| format!("cannot read the last good {path} from {peer}"))?;
        ensure!(
            sha256(&bytes) == digest,
            "{peer}'s copy of the last good {path} is damaged; revert or correct the failed change"
        );
        *content = if content.is_secret() { Content::Secret(Secret::new(bytes)) } else { Content::plain(bytes) };
        Ok(true)
    }
}
