//! Runs the scripts on a machine. Files and keys travel on standard input, never on a command line.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use orbiter_artifacts::{Artifact, ArtifactCache, Version};
use orbiter_engine::disruption::ChangeFailed;
use orbiter_engine::plan::{StepContext, StepError, StepResult};
use orbiter_engine::secret::{Content, Secret};
use orbiter_engine::shell::{Shell, ShellCommand, ShellInput, last_lines};
use serde_json::json;

use crate::kubeadm::managed_file::ManagedFile;
use crate::kubeadm::observe::RequiredArtifacts;
use crate::kubeadm::pki::ClusterKeys;
use crate::kubeadm::probe::KUBELET_LOG;
use crate::kubeadm::ranges::Ranges;

pub const LIBRARY: &str = concat!(
    include_str!("../scripts/egress.sh"),
    include_str!("../scripts/kube-proxy.sh"),
    include_str!("../scripts/lib.sh"),
    include_str!("../scripts/runtime.sh"),
    include_str!("../scripts/inherited.sh"),
    include_str!("../scripts/previous.sh")
);
/// This many transfers keep the link full while the machine unpacks an image.
const PARALLEL_TRANSFERS: usize = 3;
const TRANSFER_TIMEOUT: Duration = Duration::from_mins(30);
/// kubeadm gives up by itself after about four minutes per wait.
const CHANGE_TIMEOUT: Duration = Duration::from_mins(15);

/// Files for one script.
#[derive(Clone, Default)]
pub struct FileUpload(Vec<(String, Content)>);

impl FileUpload {
    pub fn with(self, name: &str, text: impl AsRef<[u8]>) -> Self {
        self.with_content(name, Content::plain(text))
    }

    pub fn with_files(self, files: impl IntoIterator<Item = ManagedFile>) -> Self {
        files.into_iter().fold(self, |upload, file| upload.with(file.name, file.text))
    }

    pub fn with_content(mut self, name: &str, content: Content) -> Self {
        self.0.push((name.to_owned(), content));
        self
    }

    pub fn with_kubelet_credentials(self, keys: &ClusterKeys, node: &str, server: &str) -> anyhow::Result<Self> {
        const PATH: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
        let client = keys.issue(&format!("system:node:{node}"), "system:nodes", Duration::from_hours(365 * 24))?;
        let kubeconfig =
            keys.kubeconfig("default", server, &json!({"client-certificate": PATH, "client-key": PATH}))?;
        let upload = self.with_content("kubelet.pem", Content::Secret(client.pem()));
        Ok(upload.with_content("kubelet.conf", Content::Secret(kubeconfig)))
    }

    fn pack(&self) -> anyhow::Result<ShellInput> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in &self.0 {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.expose().len() as u64);
            header.set_mode(0o600);
            archive.append_data(&mut header, name, content.expose())?;
        }
        Ok(ShellInput::Bytes(Content::Secret(Secret::derived(archive.into_inner()?))))
    }
}

pub struct TargetMachine {
    pub shell: Arc<dyn Shell>,
    pub cluster: String,
    pub cache: Arc<ArtifactCache>,
    pub now: Timestamp,
    /// `None` while the cluster is not on record.
    pub pod_cidr: Option<Ranges>,
}

impl TargetMachine {
    pub fn command(&self, script: &str) -> ShellCommand {
        let command = ShellCommand::new(format!("{LIBRARY}{script}")).var("cluster", &self.cluster);
        command.var("containerd_unit", include_str!("../files/containerd.service"))
    }

    /// Claims the machine and sends it what it lacks.
    pub async fn deliver(&self, artifacts: &RequiredArtifacts, context: &StepContext) -> anyhow::Result<()> {
        let version = artifacts.version;
        let claim = self.command(include_str!("../scripts/claim.sh")).var("version", version).var("now", self.now);
        let ids: Vec<_> = artifacts.runtime.iter().map(|it| format!("{} {}", it.id(), it.name())).collect();
        let present = self.shell.run(claim.var("runtime", ids.join("\n"))).await?;
        let present = String::from_utf8_lossy(&present).into_owned();
        // Images go into a running containerd, so the runtime comes first. A program that is there is never replaced.
        let missing = artifacts.runtime.iter().filter(|program| !present.lines().any(|name| name == program.name()));
        let transfers: Vec<_> = missing
            .map(|program| self.send(program, Some(format!("v{version}/{}", program.name())), context))
            .collect();
        stream::iter(transfers).buffer_unordered(PARALLEL_TRANSFERS).try_collect::<()>().await?;
        let start = self.command(include_str!("../scripts/inventory.sh")).var("version", version);
        let present = self.shell.run(start.var("has_runtime", !artifacts.runtime.is_empty())).await?;
        let present = String::from_utf8_lossy(&present).into_owned();
        let programs =
            artifacts.programs.iter().map(|program| (program, Some(format!("v{version}/{}", program.name()))));
        let all = artifacts.images.iter().map(|image| (image, None)).chain(programs);
        let missing = all.filter(|(artifact, _)| !present.lines().any(|id| id == artifact.id()));
        let transfers: Vec<_> = missing.map(|(artifact, path)| self.send(artifact, path, context)).collect();
        stream::iter(transfers).buffer_unordered(PARALLEL_TRANSFERS).try_collect::<()>().await?;
        let images = artifacts.images.iter().map(Artifact::name).collect::<Vec<_>>().join("\n");
        let done = self.command(include_str!("../scripts/delivered.sh")).var("version", version);
        self.shell.run(done.var("id", artifacts.id()).var("images", images)).await.map(drop)
    }

    /// Sends a program to `path`, or an image if there is no path.
    pub async fn send(&self, artifact: &Artifact, path: Option<String>, context: &StepContext) -> anyhow::Result<()> {
        let fetched = self.cache.fetch(artifact, &|text| context.progress(text)).await?;
        context.progress(format!("sending {}", artifact.name()));
        let size = path.as_ref().map(|_| fetched.size.to_string()).unwrap_or_default();
        let name = path.unwrap_or_else(|| artifact.name().to_owned());
        let command = self.command(include_str!("../scripts/receive.sh")).var("id", artifact.id());
        let command = command.var("name", name).var("size", size).input(ShellInput::File(fetched.path));
        let sent = self.shell.run(command.timeout(TRANSFER_TIMEOUT)).await;
        sent.map(drop).with_context(|| format!("cannot send {}", artifact.name()))
    }

    pub async fn check(&self, version: Version, upload: &FileUpload) -> StepResult {
        let command = self.command(include_str!("../scripts/check.sh")).var("version", version);
        self.run_with_settings(command.input(upload.pack()?)).await
    }

    /// Runs the script under the machine's lock. It runs to its end even if Orbiter dies.
    pub async fn apply(&self, script: &str, version: Version, upload: &FileUpload) -> StepResult {
        let command = self.command(script).var("version", version).input(upload.pack()?);
        self.run_with_settings(command.timeout(CHANGE_TIMEOUT).exclusive()).await
    }

    /// Like [`Self::apply`], for a script that saves or restores the state from before an attempt.
    pub async fn apply_in_attempt(
        &self,
        attempt: Option<&str>,
        script: &str,
        version: Version,
        upload: &FileUpload,
    ) -> StepResult {
        self.apply(&ShellCommand::new(script).var("attempt", attempt.unwrap_or_default()).script, version, upload).await
    }

    /// Returns `ChangeFailed` if the script refuses its settings, and a plain error if it fails for another reason.
    async fn run_with_settings(&self, command: ShellCommand) -> StepResult {
        let output = self.shell.exec(command).await?;
        let cause = last_lines(&output.stderr);
        // 65 to 67 are the exit statuses of `refuse` in `lib.sh`.
        let log = match output.status {
            0 => return Ok(()),
            65 => None,
            66 => Some("journalctl --quiet --no-pager --output cat --unit containerd --lines 40".to_owned()),
            67 => Some(KUBELET_LOG.to_owned()),
            status => return Err(anyhow::anyhow!("exit status {status}: {cause}").into()),
        };
        Err(StepError::ChangeFailed(ChangeFailed { cause, log, service: None }))
    }

    pub async fn route(&self, upload: &FileUpload) -> anyhow::Result<()> {
        self.shell.run(self.command(include_str!("../scripts/network.sh")).input(upload.pack()?)).await.map(drop)
    }

    pub async fn snapshot(&self, file: &str) -> anyhow::Result<()> {
        let command = self.command(include_str!("../scripts/snapshot.sh")).var("file", file).timeout(CHANGE_TIMEOUT);
        self.shell.run(command).await.map(drop).context("cannot save a snapshot of etcd")
    }

    pub async fn reset(&self) -> anyhow::Result<()> {
        let pods = self.pod_cidr.map(|ranges| ranges.to_string().replace(',', " ")).unwrap_or_default();
        let command = self.command(include_str!("../scripts/reset.sh")).var("pods", pods).timeout(CHANGE_TIMEOUT);
        self.shell.run(command.exclusive()).await.map(drop)
    }

    pub async fn unclaim(&self) -> anyhow::Result<()> {
        self.shell.run(self.command(include_str!("../scripts/unclaim.sh")).exclusive()).await.map(drop)
    }

    /// The member's copy of the proxy and the CAs. The proxy's URL may hold a password.
    pub async fn egress(&self) -> anyhow::Result<Content> {
        let copy = self.shell.run(self.command("print_egress\n")).await;
        Ok(Content::Secret(Secret::derived(copy.context("cannot read a member's proxy and CAs")?)))
    }

    /// One call to the JSON gateway of this machine's etcd.
    pub async fn etcd(&self, call: &str, body: &serde_json::Value) -> anyhow::Result<Vec<u8>> {
        let command = self.command(include_str!("../scripts/etcd.sh")).var("call", call).var("body", body);
        let output = self.shell.exec(command).await?;
        let said = || last_lines(&[&output.stdout[..], &output.stderr].concat());
        anyhow::ensure!(output.status == 0, "etcd refuses {call}: {}", said());
        Ok(output.stdout)
    }
}
