//! The tags of the images that do not share Kubernetes' version, and asking a release's kubeadm for them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow};
use backon::Retryable;
use orbiter_engine::process;
use orbiter_engine::shell::last_lines;
use serde::{Deserialize, Serialize};

use crate::artifact::{Architecture, Artifact, Recipe};
use crate::etcd::EtcdVersion;
use crate::job::{FetchJob, FetchResult};
use crate::reference::{ImageReference, TagOrDigest};

const DEADLINE: Duration = Duration::from_secs(30);
const BUSY_POLL: Duration = Duration::from_millis(25);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageTags {
    pub etcd: EtcdVersion,
    pub coredns: String,
    pub pause: String,
}

impl ImageTags {
    /// Reads the output of `kubeadm config images list`.
    pub fn parse(list: &str) -> Option<Self> {
        let tag = |repository: &str| {
            let mut images = list.lines().filter_map(|line| ImageReference::try_from(line.to_owned()).ok());
            match images.find(|image| image.repository == repository)?.pin {
                TagOrDigest::Tag(tag) => Some(tag),
                TagOrDigest::Digest(_) => None,
            }
        };
        let etcd = EtcdVersion::observed(&tag("etcd")?)?;
        Some(Self { etcd, coredns: tag("coredns/coredns")?, pause: tag("pause")? })
    }
}

/// Runs the release's kubeadm on the bastion, and writes its list of images.
pub(crate) async fn ask_kubeadm(job: &FetchJob<'_>, tag: &str, kubeadm: &Recipe) -> FetchResult {
    let architecture = Architecture::from_uname(std::env::consts::ARCH)?;
    let kubeadm =
        Artifact { mirror: job.artifact.mirror.clone(), ..Artifact::new("kubeadm", architecture, kubeadm.clone()) };
    let program = job.inputs.path_of(&kubeadm, job.progress).await?;
    // A file that came in a bundle is not executable.
    fs::set_permissions(&program, Permissions::from_mode(0o755))?;
    let mut command = process::command(&program);
    // Without the version, kubeadm would ask the internet for one.
    command.args(["config", "images", "list", "--kubernetes-version", tag]);
    let output = tokio::time::timeout(DEADLINE, run_new_program(command.env_clear())).await;
    let output = output.context("kubeadm does not end; run again")?;
    let output = output.map_err(|error| anyhow!("cannot run kubeadm ({error}); let programs run from --cache-dir"))?;
    if !output.status.success() {
        return Err(anyhow!("kubeadm fails: {}; upgrade Orbiter", last_lines(&output.stderr)).into());
    }
    let tags = ImageTags::parse(&String::from_utf8_lossy(&output.stdout));
    tags.context("kubeadm does not name a release of etcd, CoreDNS and pause; upgrade Orbiter")?;
    Ok(fs::write(&job.output, output.stdout)?)
}

/// The kernel runs no file that is open for writing. A child that another thread forked during the download keeps the
/// file open until it starts its own program, so this waits for that.
async fn run_new_program(command: &mut tokio::process::Command) -> io::Result<Output> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let start = || std::future::ready(command.spawn());
    let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ExecutableFileBusy;
    let child = start.retry(std::iter::repeat(BUSY_POLL)).when(is_busy).await?;
    child.wait_with_output().await
}
