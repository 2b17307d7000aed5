//! Packages as one tar file. micromamba and apt find the servers and verify what they download.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::egress::Egress;
use orbiter_engine::process;
use orbiter_engine::shell::last_lines;

use crate::artifact::{Architecture, Packages, strings};
use crate::job::{FetchJob, FetchResult, blocking};
use crate::oci::Tar;

const DEADLINE: Duration = Duration::from_mins(20);
const DEBIAN_SUITE: &str = "trixie";
/// The glibc version of that suite, whose C library all images get.
const GLIBC: &str = "2.41";
/// The keyring is named explicitly, because apt on another distribution does not trust it.
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub async fn unpack(job: &FetchJob<'_>, packages: &Packages) -> FetchResult {
    (job.progress)(format!("download {packages}"));
    match packages {
        Packages::Debian(names) => debian(job, DEBIAN_SUITE, names).await,
        Packages::OldDebian(names) => debian(job, "bookworm", names).await,
        Packages::Conda { specs, programs } => conda(job, specs, programs).await,
    }
}

async fn debian(job: &FetchJob<'_>, suite: &str, names: &BTreeSet<String>) -> FetchResult {
    if !Path::new(DEBIAN_KEYRING).exists() {
        return Err(anyhow!("{DEBIAN_KEYRING} is missing; install debian-archive-keyring").into());
    }
    let scratch = fs::canonicalize(job.scratch)?;
    let mut command = process::command("mmdebstrap");
    // Extracting runs no script of a package, so it needs neither root nor a chroot.
    command.args(["--variant=extract", "--mode=chrootless", "--skip=check/chrootless", "--format=tar"]);
    command.arg(format!("--keyring={DEBIAN_KEYRING}")).arg(format!("--architectures={}", job.artifact.architecture));
    command.arg(format!("--include={}", strings::<Vec<_>>(names).join(",")));
    command.arg(suite).arg(&job.output).env("TMPDIR", scratch).env("LC_ALL", "C");
    let no_keys = "the keys of this release of Debian are unknown here; install debian-archive-keyring 2023.3 or newer";
    let advice = [
        ("Unable to locate package", "this release of Debian lacks one of these packages; correct its name"),
        ("was not found", "this release of Debian lacks one of these versions; correct it, or leave it out"),
        ("NO_PUBKEY", no_keys),
        ("Failed to fetch", "Debian's archive cannot be reached; check the network, or set the Orb's `proxy`"),
    ];
    run(&mut command, job, "install it with `apt install mmdebstrap`", &advice).await
}

fn micromamba(verb: &str, architecture: Architecture) -> tokio::process::Command {
    let platform = match architecture {
        Architecture::Amd64 => "linux-64",
        Architecture::Arm64 => "linux-aarch64",
    };
    let mut command = process::command("micromamba");
    command.args([verb, "--override-channels", "--channel", "conda-forge", "--platform", platform]);
    command
}

/// The version of each build of a package on conda-forge.
pub async fn conda_versions(package: &str, architecture: Architecture, egress: &Egress) -> anyhow::Result<Vec<String>> {
    let (mut command, scratch) = (micromamba("search", architecture), tempfile::tempdir()?);
    egress.apply(command.args(["--json", package]), scratch.path())?;
    let reply: serde_json::Value = serde_json::from_slice(&process::run(&mut command, b"", DEADLINE).await?)?;
    let builds = reply["result"]["pkgs"].as_array().into_iter().flatten();
    Ok(strings(builds.filter_map(|build| build["version"].as_str())))
}

async fn conda(job: &FetchJob<'_>, specs: &BTreeSet<String>, programs: &BTreeSet<String>) -> FetchResult {
    let prefix = fs::canonicalize(job.scratch)?.join("prefix");
    let mut command = micromamba("create", job.artifact.architecture);
    command.args(["--yes", "--skip-run-link-scripts", "--no-pyc", "--relocate-prefix", "/usr/local"]);
    command.arg("--prefix").arg(&prefix).args(specs);
    command.env("CONDA_OVERRIDE_GLIBC", GLIBC);
    let advice = [
        ("Download error", "conda-forge cannot be reached; check the network, or set the Orb's `proxy`"),
        ("not loaded", "conda-forge cannot be reached; check the network, or set the Orb's `proxy`"),
        ("does not exist", "conda-forge lacks this package or version; list those it has with `micromamba search`"),
    ];
    run(&mut command, job, "install it, or use `source: upstream`", &advice).await?;
    let (programs, output) = (programs.clone(), job.output.clone());
    let mut unregister = process::command("micromamba");
    unregister.args(["env", "remove", "--yes", "--skip-run-link-scripts", "--prefix"]).arg(&prefix);
    let packed = blocking(move || pack_prefix(&prefix, &programs, &output)).await;
    // The scratch folder goes anyway; this only takes it off the user's list of environments.
    let _ = process::run(&mut unregister, b"", Duration::from_mins(1)).await;
    packed
}

/// Runs a package tool. `advice` pairs a phrase of its output with what to tell the user.
async fn run(
    command: &mut tokio::process::Command,
    job: &FetchJob<'_>,
    if_missing: &str,
    advice: &[(&str, &str)],
) -> FetchResult {
    let tool = command.as_std().get_program().to_string_lossy().into_owned();
    job.egress.apply(command, job.scratch)?;
    let output = tokio::time::timeout(DEADLINE, command.output()).await;
    let output = output.map_err(|_| anyhow!("{tool} ran for over {}; check the network", HumanDuration(DEADLINE)))?;
    let output = output.map_err(|error| anyhow!("cannot run {tool} ({error}); {if_missing}"))?;
    if output.status.success() {
        return Ok(());
    }
    let log = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&log);
    if text.contains("No space left on device") {
        return Err(std::io::Error::from(std::io::ErrorKind::StorageFull).into());
    }
    let known = advice.iter().find_map(|(phrase, next)| Some((text.lines().find(|line| line.contains(phrase))?, next)));
    let (evidence, next) = known.map_or((&*log, "mend that, and try again"), |(line, next)| (line.as_bytes(), next));
    Err(anyhow!("{tool} could not get {} ({}): {next}", job.artifact, last_lines(evidence)).into())
}

/// Keeps the programs and the shared libraries, under `/usr/local`.
fn pack_prefix(prefix: &Path, programs: &BTreeSet<String>, output: &Path) -> FetchResult {
    let in_lib = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let libraries = in_lib.filter_map(|file| file.file_name().into_string().ok()).filter(|name| name.contains(".so"));
    let programs = programs.iter().flat_map(|name| [format!("bin/{name}"), format!("sbin/{name}")]);
    let paths: BTreeSet<_> = libraries.map(|name| format!("lib/{name}")).chain(programs).collect();
    let (mut tar, mut packed) = (Tar::create(output)?, BTreeSet::new());
    for path in paths {
        let Ok(real) = fs::canonicalize(prefix.join(&path)) else { continue };
        let Some(inside) = real.strip_prefix(prefix).ok().and_then(Path::to_str) else { continue };
        if !real.is_file() {
            continue;
        }
        if packed.insert(inside.to_owned()) {
            let file = File::open(&real)?;
            tar.file(&format!("usr/local/{inside}"), 0o755, file.metadata()?.len(), file)?;
        }
        if inside != path {
            tar.link(&format!("usr/local/{path}"), &format!("/usr/local/{inside}"))?;
        }
    }
    Ok(tar.finish()?)
}
