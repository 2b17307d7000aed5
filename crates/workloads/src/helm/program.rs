//! Running helm. Credentials reach it through files in memory and values through its standard input; it sees none of
//! the bastion's own Helm or Kubernetes settings.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_engine::process;
use orbiter_engine::secret::Secret;
use orbiter_kube::ApiConnection;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::apply_method::ApplyMethod;
use super::plan::ReleaseId;
use super::{cache, schema};
use crate::blueprint::{Chart, HelmRelease, Manifest, RemoteChart};
use crate::error::{ErrorKind, WorkloadError, WorkloadResult};
use crate::memo::{Memo, digest};
use crate::object::{Json, read};
use crate::tools::{self, scratch_folder};

const QUICK: Duration = Duration::from_mins(2);
const PASSED_TO_DOWNLOADS: [&str; 8] =
    ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];
const TOO_OLD: &str = "the helm program is too old; install Helm 4";

/// What charts may ask about their cluster.
pub struct Capabilities {
    pub version: String,
    pub apis: BTreeSet<String>,
}

/// Identifies a chart without fetching it.
pub fn chart_digest(chart: &Chart) -> String {
    match chart {
        Chart::Folder(files) => digest(files.iter().flat_map(|(name, bytes)| [name.as_bytes(), bytes])),
        Chart::Archive(bytes) => digest([bytes]),
        Chart::Remote(remote) => cache::key(remote),
    }
}

pub fn inputs(release: &HelmRelease) -> String {
    digest([chart_digest(&release.chart).as_bytes(), release.values.expose()])
}

/// One run of helm, in a folder of its own.
struct HelmRun {
    command: Command,
    folder: TempDir,
    memory_files: Vec<File>,
    runs_hooks: bool,
}

impl HelmRun {
    fn new(folder: TempDir) -> Self {
        let mut command = process::renderer("helm");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", folder.path()).env("TMPDIR", folder.path()).current_dir(folder.path());
        command.env("KUBECONFIG", "/dev/null");
        Self { command, folder, memory_files: Vec::new(), runs_hooks: false }
    }

    fn secret_file(&mut self, option: &str, content: &[u8]) -> Result<()> {
        let mut file = File::from(memfd_create("helm", MemfdFlags::CLOEXEC).context("cannot make a file in memory")?);
        file.write_all(content)?;
        let descriptor = file.as_raw_fd();
        self.memory_files.push(file);
        self.command.arg(format!("--{option}=/dev/fd/{descriptor}"));
        // SAFETY: `memory_files` keeps the descriptor open as long as the command, and the closure makes one system call.
        unsafe {
            self.command.pre_exec(move || Ok(fcntl_setfd(BorrowedFd::borrow_raw(descriptor), FdFlags::empty())?));
        }
        Ok(())
    }

    async fn finish(&mut self, input: &[u8], timeout: Duration) -> WorkloadResult<Vec<u8>> {
        tools::run(&mut self.command, input, timeout).await.map_err(|error| match error.message {
            text if text.contains("unknown flag") => ErrorKind::Other.with(TOO_OLD),
            text if text.contains("Error: parse error at (") => ErrorKind::TemplateSyntax.with(text),
            text => error.kind.with(text),
        })
    }

    async fn against(mut self, cluster: &ApiConnection, input: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        let runs_hooks = self.runs_hooks;
        let run = |kubeconfig: Secret| async move {
            self.secret_file("kubeconfig", kubeconfig.expose())?;
            anyhow::Ok(self.finish(input, timeout).await.map_err(|error| without_logs(error, runs_hooks))?)
        };
        cluster.with_kubeconfig(run).await
    }

    /// Helm applies its timeout to each hook, so ours leaves room for several.
    async fn change(mut self, cluster: &ApiConnection, input: &[u8], timeout: Duration) -> Result<()> {
        self.command.arg(format!("--timeout={}ms", timeout.as_millis()));
        self.runs_hooks = true;
        self.against(cluster, input, timeout * 4 + QUICK).await.map(drop)
    }
}

/// A hook can ask helm to print its log ahead of the error. The error goes to the state branch, where no log may go.
/// Helm's error does not start a line if the log lacks its last newline. Without hooks it always does, so it stays
/// whole even if it quotes another error.
fn without_logs(error: WorkloadError, runs_hooks: bool) -> WorkloadError {
    match error.message.rsplit_once(if runs_hooks { "Error: " } else { " | Error: " }) {
        Some((_, cause)) => error.kind.with(format!("helm failed: Error: {cause}")),
        None => error,
    }
}

#[derive(Default)]
pub struct Helm {
    archives: Memo<Vec<u8>>,
}

/// A release, its id in the cluster, and the cache that may hold its chart.
pub struct ReleaseTarget<'a> {
    pub id: &'a ReleaseId,
    pub release: &'a HelmRelease,
    pub cache_dir: &'a Path,
}

impl Helm {
    /// The objects and hooks of a release, with no cluster to look things up in.
    pub async fn template(
        &self,
        target: &ReleaseTarget<'_>,
        known: Option<&Capabilities>,
        is_upgrade: bool,
    ) -> WorkloadResult<Vec<Manifest>> {
        let mut run = self.with_chart("template", target).await?;
        run.command.args(["--include-crds", "--skip-tests"]).args(is_upgrade.then_some("--is-upgrade"));
        if let Some(Capabilities { version, apis }) = known {
            run.command.arg(format!("--kube-version={version}"));
            run.command.args(apis.iter().map(|api| format!("--api-versions={api}")));
        }
        let output = run.finish(target.release.values.expose(), QUICK).await.map_err(|mut error| {
            if matches!(error.kind, ErrorKind::ProgramFailed | ErrorKind::TemplateSyntax) {
                error.message += "; correct the chart or its values";
            }
            error
        })?;
        Ok(manifests(target.id, &output)?)
    }

    /// Like `template`, with `lookup` answered by the cluster. It only reads, and ignores the stored release.
    pub async fn template_against(
        &self,
        target: &ReleaseTarget<'_>,
        cluster: &ApiConnection,
        is_upgrade: bool,
    ) -> Result<Vec<Manifest>> {
        let mut run = self.with_chart("template", target).await?;
        run.command.args(["--include-crds", "--skip-tests"]).args(is_upgrade.then_some("--is-upgrade"));
        run.command.args(["--dry-run=server", "--take-ownership", "--disable-openapi-validation"]);
        manifests(target.id, &run.against(cluster, target.release.values.expose(), QUICK).await?)
    }

    /// The objects in the `crds` folders of the chart and of all its subcharts.
    pub async fn definitions(&self, target: &ReleaseTarget<'_>) -> WorkloadResult<Vec<Manifest>> {
        let (mut run, chart) = self.beside_chart(target).await?;
        run.command.args(["show", "crds", chart]);
        Ok(manifests(target.id, &run.finish(&[], QUICK).await?)?)
    }

    /// The objects that an upgrade would leave in the release, as rendered against the cluster. Changes nothing.
    pub async fn dry_run(&self, target: &ReleaseTarget<'_>, cluster: &ApiConnection) -> Result<Vec<Manifest>> {
        let mut run = self.with_chart("upgrade", target).await?;
        run.command
            .args(["--install", "--reset-values", "--dry-run=server", "--output=json"])
            .args(ApplyMethod::ServerSide.flags());
        let output = run.against(cluster, target.release.values.expose(), QUICK).await?;
        let release: Value = serde_json::from_slice(&output).ok().context("helm printed no JSON; install Helm 4")?;
        manifests_of(target.id, &release)
    }

    /// A label with the value `null` is removed from those that the new revision inherits.
    pub async fn upgrade(
        &self,
        target: &ReleaseTarget<'_>,
        method: ApplyMethod,
        cluster: &ApiConnection,
        labels: &[(&str, &str)],
    ) -> Result<()> {
        let mut run = self.with_chart("upgrade", target).await?;
        if let Chart::Remote(remote) = &target.release.chart {
            self.cache(remote, target.cache_dir).await?;
        }
        run.command.args(["--install", "--reset-values", "--skip-crds"]).args(method.flags());
        run.command.args(labels.iter().map(|(name, value)| format!("--labels={name}={value}")));
        run.change(cluster, target.release.values.expose(), target.release.timeout).await
    }

    async fn with_chart(&self, verb: &str, target: &ReleaseTarget<'_>) -> WorkloadResult<HelmRun> {
        let (mut run, chart) = self.beside_chart(target).await?;
        run.command.args([verb, &target.id.name, chart, "--values=-", "--namespace", &target.id.namespace]);
        Ok(run)
    }

    /// A run whose folder holds the chart, and the chart's path in it.
    async fn beside_chart(&self, target: &ReleaseTarget<'_>) -> WorkloadResult<(HelmRun, &'static str)> {
        let ReleaseTarget { release, cache_dir, .. } = target;
        let archive = |bytes: &[u8]| anyhow::Ok((scratch_folder([("chart.tgz".to_owned(), bytes)])?, "./chart.tgz"));
        let (folder, chart) = match &release.chart {
            Chart::Folder(files) => {
                (scratch_folder(files.iter().map(|(name, bytes)| (format!("chart/{name}"), &bytes[..])))?, "./chart")
            }
            Chart::Archive(bytes) => archive(bytes)?,
            Chart::Remote(remote) => {
                let bytes = self.fetch(remote, cache_dir).await?;
                // The repository's own charts were checked with the tree.
                schema::check("chart.tgz", &bytes)?;
                archive(&bytes)?
            }
        };
        Ok((HelmRun::new(folder), chart))
    }

    /// Puts a chart into the cache, and returns its file.
    pub async fn cache(&self, remote: &RemoteChart, cache_dir: &Path) -> Result<PathBuf> {
        cache::write(remote, cache_dir, &self.fetch(remote, cache_dir).await?)
            .map_err(|error| anyhow!("cannot write to the cache: {error}; check --cache-dir and its free space"))
    }

    async fn fetch(&self, remote: &RemoteChart, cache_dir: &Path) -> WorkloadResult<Arc<Vec<u8>>> {
        let fetch = async {
            if let Some(bytes) = cache::read(remote, cache_dir) {
                return Ok(bytes);
            }
            let RemoteChart { repository, name, version, .. } = remote;
            let advice = "check `chart`, and that the bastion reaches the repository";
            pull(remote).await.map_err(|error| {
                let message = format!("cannot fetch {name} {version} from {repository}: {error:#}; {advice}");
                ErrorKind::ChartUnavailable.with(message)
            })
        };
        self.archives.get(cache::key(remote), fetch).await
    }
}

pub async fn rollback(
    id: &ReleaseId,
    to: u64,
    method: ApplyMethod,
    cluster: &ApiConnection,
    timeout: Duration,
) -> Result<()> {
    let mut run = HelmRun::new(scratch_folder([])?);
    run.command.args(["rollback", &id.name, &to.to_string(), "--namespace", &id.namespace]).args(method.flags());
    run.change(cluster, &[], timeout).await
}

pub async fn uninstall(id: &ReleaseId, cluster: &ApiConnection) -> Result<()> {
    let mut run = HelmRun::new(scratch_folder([])?);
    run.command.args(["uninstall", &id.name, "--ignore-not-found", "--namespace", &id.namespace]);
    run.change(cluster, &[], Duration::from_mins(5)).await
}

/// The objects and hooks of a release in Helm's JSON.
pub fn manifests_of(id: &ReleaseId, release: &Value) -> Result<Vec<Manifest>> {
    let parts: Vec<_> = [release].into_iter().chain(release["hooks"].items()).map(|it| it["manifest"].text()).collect();
    manifests(id, parts.join("\n---\n").as_bytes())
}

pub fn manifests(id: &ReleaseId, text: &[u8]) -> Result<Vec<Manifest>> {
    read::rendered(&format!("the release {id}"), text).map_err(|mistake| anyhow!("{mistake}"))
}

async fn pull(chart: &RemoteChart) -> Result<Vec<u8>> {
    let start = |folder| {
        let mut run = HelmRun::new(folder);
        run.command.envs(PASSED_TO_DOWNLOADS.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        chart.egress.get().apply(&mut run.command, run.folder.path()).map(|()| run)
    };
    let login =
        chart.login.as_ref().map(|(user, password)| (user, String::from_utf8_lossy(password.expose().trim_ascii())));
    let mut run = start(scratch_folder([])?)?;
    if let Some(path) = chart.repository.strip_prefix("oci://") {
        run.command.arg("pull").arg(format!("{}/{}", chart.repository, chart.name));
        run.command.args(chart.plain_http.then_some("--plain-http"));
        if let Some((user, password)) = login {
            let host = path.split('/').next().unwrap_or_default();
            let config = json!({"auths": {host: {"auth": BASE64_STANDARD.encode(format!("{user}:{password}"))}}});
            run.secret_file("registry-config", config.to_string().as_bytes())?;
        }
    } else {
        let (user, password) = login.unzip();
        let entry = json!({"name": "source", "url": chart.repository, "username": user, "password": password});
        let config = json!({"repositories": [entry]}).to_string();
        run.command.args(["repo", "update"]);
        run.secret_file("repository-config", config.as_bytes())?;
        run.finish(&[], QUICK).await?;
        run = start(run.folder)?;
        run.command.arg("pull").arg(format!("source/{}", chart.name));
        run.secret_file("repository-config", config.as_bytes())?;
    }
    let destination = run.folder.path().join("pulled");
    fs::create_dir(&destination)?;
    run.command.arg(format!("--version={}", chart.version)).arg("--destination").arg(&destination);
    run.finish(&[], QUICK).await?;
    Ok(fs::read(fs::read_dir(destination)?.next().context("helm fetched nothing")??.path())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hooks_log_is_cut_off_whether_or_not_it_ends_in_a_newline() {
        for output in ["Error: a log | Error: UPGRADE FAILED", "a logError: UPGRADE FAILED"] {
            let error = ErrorKind::ProgramFailed.with(format!("helm failed (exit status: 1): {output}"));
            assert_eq!(without_logs(error, true).message, "helm failed: Error: UPGRADE FAILED");
        }
    }

    #[test]
    fn the_error_of_a_dry_run_stays_whole_if_it_quotes_another() {
        let cause = "Error: execution error at (shop/templates/app.yaml:3:4): ValueError: no size";
        let error = ErrorKind::ProgramFailed.with(format!("helm failed (exit status: 1): a warning | {cause}"));
        assert_eq!(without_logs(error, false).message, format!("helm failed: {cause}"));
    }
}
