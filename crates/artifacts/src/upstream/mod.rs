//! The official release binaries and images, or mirrors of them. Every byte is checked against a digest.

mod http;
mod registry;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use anyhow::Context;
use orbiter_engine::egress::Egress;
use url::Url;

use self::http::{Downloader, GetRequest, below};
pub use self::registry::{LARGEST_IMAGE, pull};
use crate::artifact::Artifact;
use crate::digest::Digest;
use crate::job::{FetchJob, FetchResult};
use crate::version::Version;

const RELEASES: &str = "https://dl.k8s.io";
const GITHUB: &str = "https://github.com";
pub const LARGEST_BINARY: u64 = 1 << 30;
const LARGEST_CHECKSUM: u64 = 16 << 10;

/// The addresses of a release's binary and of its checksum.
fn locate(artifact: &Artifact, tag: &str) -> anyhow::Result<(Url, Url)> {
    let base = artifact.mirror.clone().map_or_else(|| Url::parse(RELEASES), Ok)?;
    let path = format!("release/{tag}/bin/linux/{}/{}", artifact.architecture, artifact.name);
    Ok((below(&base, &path), below(&base, &format!("{path}.sha256"))))
}

pub async fn has_release(artifact: &Artifact, tag: &str, egress: &Egress) -> anyhow::Result<bool> {
    http::exists(&locate(artifact, tag)?.1, egress).await
}

/// Reads `stable-1.N.txt` for each minor from `oldest` on, up to the first unknown minor that the server lacks.
pub async fn newest_patches(mirror: Option<&Url>, oldest: u16, egress: &Egress) -> anyhow::Result<Vec<Version>> {
    let (base, mut newest) = (mirror.cloned().map_or_else(|| Url::parse(RELEASES), Ok)?, Vec::new());
    for minor in oldest..=u16::MAX {
        let text = http::short_text(&below(&base, &format!("release/stable-1.{minor}.txt")), egress).await?;
        match text.and_then(|text| Version::observed(&text)).filter(|version| version.minor() == minor) {
            Some(version) => newest.push(version),
            None if Version::stop_in(minor).is_unknown() => break,
            None => {}
        }
    }
    Ok(newest)
}

pub async fn release(job: &FetchJob<'_>, tag: &str) -> FetchResult {
    let (binary, checksum) = locate(job.artifact, tag)?;
    download(job, &binary, &checksum).await
}

pub async fn from_github(job: &FetchJob<'_>, path: &str, checksums: &str) -> FetchResult {
    let base = job.artifact.mirror.clone().map_or_else(|| Url::parse(GITHUB), Ok).map_err(anyhow::Error::new)?;
    download(job, &below(&base, path), &below(&base, checksums)).await
}

async fn download(job: &FetchJob<'_>, file: &Url, checksums: &Url) -> FetchResult {
    let http = Downloader::new(job)?;
    let listed = http.bytes(GetRequest::new(checksums, LARGEST_CHECKSUM)).await?.1;
    let digest = listed_digest(&String::from_utf8_lossy(&listed), file.path());
    let digest = digest.with_context(|| format!("{checksums} holds no SHA-256 digest; check the mirror's address"))?;
    http.file(GetRequest::new(file, LARGEST_BINARY), &digest, &job.output).await?;
    Ok(std::fs::set_permissions(&job.output, Permissions::from_mode(0o755))?)
}

/// The file's digest in the output of `sha256sum`, which may list other files, have a signature, or lack the name.
fn listed_digest(list: &str, path: &str) -> Option<Digest> {
    list.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let digest = Digest::from_hex(words.next()?)?;
        words.next().is_none_or(|name| name.rsplit(['/', '*']).next() == path.rsplit('/').next()).then_some(digest)
    })
}
