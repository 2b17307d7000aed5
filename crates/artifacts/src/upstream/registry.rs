//! Pulls one platform of an image by the OCI distribution API. Its manifest and layers are kept byte for byte.

use std::collections::BTreeSet;
use std::mem;

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use url::Url;

use super::http::{DownloadError, Downloader, GetRequest, below, is_downgrade};
use crate::artifact::Architecture;
use crate::digest::Digest;
use crate::job::{FetchJob, FetchResult, blocking};
use crate::oci::{self, Blobs, Descriptor, ImageDocument, Platform};
use crate::reference::{DOCKER_HUB, ImageReference, TagOrDigest};

pub const LARGEST_IMAGE: u64 = 32 << 30;
const LARGEST_DOCUMENT: u64 = 4 << 20;
const DEEPEST_INDEX: usize = 4;
const DOCUMENTS: [&str; 4] = [
    oci::INDEX,
    oci::MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

pub async fn pull(job: &FetchJob<'_>, image: &ImageReference) -> FetchResult {
    (job.progress)(format!("download {image}"));
    let architecture = job.artifact.architecture;
    let url = repository_url(image, job.artifact.mirror.as_ref())?;
    let mut repository = ImageRepository { http: Downloader::new(job)?, url, token: None };
    let (bytes, document) = repository.manifest(image.pin.clone(), architecture).await?;
    let config = document.config.context("the registry serves no OCI or Docker v2 image; push it with a newer tool")?;
    let size = document.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
    if size > LARGEST_IMAGE || config.size > LARGEST_DOCUMENT {
        let limit = LARGEST_IMAGE >> 30;
        return Err(anyhow!("the image is over the limit of {limit} GiB; let the nodes pull it themselves").into());
    }

    let mut blobs = Blobs::new(job.scratch);
    let path = blobs.place(&config.digest);
    repository.blob(&config, &path).await?;
    let platform: Platform = serde_json::from_slice(&std::fs::read(path)?).context("this is not a container image")?;
    if !platform.is(architecture) {
        return Err(anyhow!("the image is for {}; {}", describe(&platform), needed(architecture)).into());
    }
    let mut fetched = BTreeSet::new();
    for layer in &document.layers {
        if fetched.insert(&layer.digest) {
            repository.blob(layer, &blobs.place(&layer.digest)).await?;
        }
    }
    let manifest = blobs.add(document.media_type.as_deref().unwrap_or(oci::MANIFEST), &bytes)?;
    let (name, output) = (image.to_string(), job.output.clone());
    blocking(move || Ok(blobs.write_archive(&name, &manifest, &output)?)).await
}

fn describe(platform: &Platform) -> String {
    format!("{:.20}/{:.20}", platform.os, platform.architecture).escape_debug().to_string()
}

fn needed(architecture: Architecture) -> String {
    format!("use one that is built for linux/{architecture}")
}

fn repository_url(image: &ImageReference, mirror: Option<&Url>) -> anyhow::Result<Url> {
    let host = if image.registry == DOCKER_HUB { "registry-1.docker.io" } else { &image.registry };
    let mut url = mirror.cloned().map_or_else(|| Url::parse(&format!("https://{host}")), Ok)?;
    url.set_path(&format!("/v2{}", url.path()));
    Ok(below(&url, &image.repository))
}

struct ImageRepository<'a> {
    http: Downloader<'a>,
    url: Url,
    token: Option<String>,
}

impl ImageRepository<'_> {
    /// Follows indexes down to the manifest of the architecture.
    async fn manifest(
        &mut self,
        mut pin: TagOrDigest,
        architecture: Architecture,
    ) -> anyhow::Result<(Vec<u8>, ImageDocument)> {
        for _ in 0..DEEPEST_INDEX {
            let (bytes, document) = self.document(&pin).await?;
            if document.manifests.is_empty() {
                return Ok((bytes, document));
            }
            let fits = |entry: &&Descriptor| entry.platform.as_ref().is_some_and(|platform| platform.is(architecture));
            let unlabelled = || document.manifests.iter().find(|entry| entry.platform.is_none());
            let Some(entry) = document.manifests.iter().find(fits).or_else(unlabelled) else {
                let offered: BTreeSet<_> = document.manifests.iter().flat_map(|e| &e.platform).map(describe).collect();
                bail!("the image is for {}; {}", Vec::from_iter(offered).join(", "), needed(architecture));
            };
            pin = TagOrDigest::Digest(entry.digest.clone());
        }
        bail!("the image's indexes are nested over {DEEPEST_INDEX} deep; check the registry")
    }

    async fn document(&mut self, pin: &TagOrDigest) -> anyhow::Result<(Vec<u8>, ImageDocument)> {
        let (accept, mut may_log_in) = (DOCUMENTS.join(", "), true);
        let (url, (headers, bytes)) = loop {
            let url = below(&self.url, &format!("manifests/{pin}"));
            match self.http.bytes(GetRequest { accept: &accept, ..self.request(&url, LARGEST_DOCUMENT) }).await {
                Err(error) if mem::take(&mut may_log_in) => self.log_in(error).await?,
                reply => break (url, reply?),
            }
        };
        let announced = headers.get("docker-content-digest");
        let expected = match pin {
            TagOrDigest::Digest(digest) => Some(digest.clone()),
            TagOrDigest::Tag(_) => announced.and_then(|value| value.to_str().ok()?.to_owned().try_into().ok()),
        };
        if let Some(expected) = expected {
            expected.verify(&Digest::of(&bytes), &url)?;
        }
        let invalid = || format!("{url} is not an image's manifest; check the registry's address");
        let document = serde_json::from_slice(&bytes).ok().with_context(invalid)?;
        Ok((bytes, document))
    }

    async fn blob(&mut self, blob: &Descriptor, path: &std::path::Path) -> FetchResult {
        // A token can expire during a long pull.
        let mut may_log_in = true;
        let url = loop {
            let url = below(&self.url, &format!("blobs/{}", blob.digest));
            match self.http.file(self.request(&url, blob.size), &blob.digest, path).await {
                Err(error) if error.challenge.is_some() && mem::take(&mut may_log_in) => self.log_in(error).await?,
                outcome => break outcome.map(|()| url)?,
            }
        };
        let (size, listed) = (std::fs::metadata(path)?.len(), blob.size);
        if size != listed {
            let cause = anyhow!("{url} has {size} bytes, not the {listed} of its manifest; push the image again");
            return Err(cause.into());
        }
        Ok(())
    }

    fn request<'a>(&'a self, url: &'a Url, max_bytes: u64) -> GetRequest<'a> {
        GetRequest { token: self.token.as_deref(), ..GetRequest::new(url, max_bytes) }
    }

    /// Gets an anonymous token if that is what `refusal` asks for. Any other error is handed back.
    async fn log_in(&mut self, refusal: DownloadError) -> anyhow::Result<()> {
        #[derive(Deserialize)]
        struct RegistryToken {
            token: Option<String>,
            access_token: Option<String>,
        }

        let Some((challenge, challenger)) = refusal.challenge.clone() else { return Err(refusal.into()) };
        let Some(url) = token_url(&challenge) else { return Err(refusal.into()) };
        ensure!(!is_downgrade(&self.url, &url), "the registry hands out tokens by plain HTTP; give it HTTPS for those");
        let (_, body) = self.http.bytes(GetRequest::new(&url, LARGEST_DOCUMENT)).await?;
        let token =
            serde_json::from_slice::<RegistryToken>(&body).ok().and_then(|grant| grant.token.or(grant.access_token));
        self.token = Some(token.with_context(|| format!("{url} gave no token; check the registry"))?);
        // A token does not follow a redirect to another host, so go straight to the host that asked for it.
        if challenger.origin() != self.url.origin()
            && let Some((repository, _)) =
                ["/manifests/", "/blobs/"].iter().find_map(|kind| challenger.as_str().rsplit_once(kind))
        {
            self.url = repository.parse()?;
        }
        Ok(())
    }
}

/// The token's URL, from a challenge such as `Bearer realm="https://example.org/token",service="a",scope="b"`.
fn token_url(challenge: &str) -> Option<Url> {
    let (_, mut rest) = challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let (mut realm, mut query) = (None, Vec::new());
    while let Some((key, after)) = rest.split_once('=') {
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        match key.trim_matches([',', ' ']) {
            "realm" => realm = Some(value),
            key @ ("service" | "scope") => query.push((key, value)),
            _ => {}
        }
    }
    Url::parse_with_params(realm?, query).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirrors_path_goes_before_the_images_own() {
        let url = |image: &str, mirror: Option<&str>| {
            let mirror = mirror.map(|mirror| mirror.parse().unwrap());
            repository_url(&image.to_owned().try_into().unwrap(), mirror.as_ref()).unwrap().to_string()
        };
        assert_eq!(url("registry.k8s.io/coredns/coredns:1", None), "https://registry.k8s.io/v2/coredns/coredns");
        assert_eq!(url("nginx:1", None), "https://registry-1.docker.io/v2/library/nginx");
        assert_eq!(url("registry.k8s.io/pause:1", Some("http://example.org/k8s")), "http://example.org/v2/k8s/pause");
    }

    #[test]
    fn reads_a_challenge_with_commas_inside_its_values() {
        let url = token_url(r#"Bearer realm="https://example.org/t?a=b", service=s,scope="repository:x:pull,push""#);
        assert_eq!(url.unwrap().as_str(), "https://example.org/t?a=b&service=s&scope=repository%3Ax%3Apull%2Cpush");
        assert_eq!(token_url(r#"Basic realm="https://example.org""#), None);
    }
}
