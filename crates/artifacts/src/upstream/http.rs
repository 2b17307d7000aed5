//! Downloads with deadlines, retries and size limits. A redirect never leaves HTTPS.

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use backon::Retryable;
use orbiter_engine::egress::Egress;
use reqwest::header::{ACCEPT, HeaderMap, WWW_AUTHENTICATE};
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Response, StatusCode};
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use url::Url;

use crate::digest::Digest;
use crate::job::{FetchError, FetchJob};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_DELAYS: [Duration; 3] = [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(3)];
const MAX_REDIRECTS: usize = 10;
const REPORT_EVERY: u64 = 4_000_000;

pub struct Downloader<'a> {
    client: Client,
    job: &'a FetchJob<'a>,
}

#[derive(Clone, Copy)]
pub struct GetRequest<'a> {
    pub url: &'a Url,
    pub max_bytes: u64,
    pub accept: &'a str,
    pub token: Option<&'a str>,
}

impl<'a> GetRequest<'a> {
    pub fn new(url: &'a Url, max_bytes: u64) -> Self {
        Self { url, max_bytes, accept: "*/*", token: None }
    }
}

/// Why a download failed, and whether another try or a token could help.
pub struct DownloadError {
    cause: anyhow::Error,
    io_kind: Option<io::ErrorKind>,
    is_transient: bool,
    /// The `WWW-Authenticate` header of a 401, and the URL that sent it, which a redirect may have changed.
    pub challenge: Option<(String, Box<Url>)>,
}

type DownloadResult<T> = Result<T, DownloadError>;

impl<'a> Downloader<'a> {
    pub fn new(job: &'a FetchJob<'a>) -> anyhow::Result<Self> {
        Ok(Self { client: client(job.egress)?, job })
    }

    pub async fn bytes(&self, request: GetRequest<'_>) -> DownloadResult<(HeaderMap, Vec<u8>)> {
        let attempt = || async {
            let mut body = Vec::new();
            Ok::<_, DownloadError>((self.copy(request, &mut body).await?.0, body))
        };
        self.retry(attempt).await
    }

    pub async fn file(&self, request: GetRequest<'_>, expected: &Digest, path: &Path) -> DownloadResult<()> {
        let attempt = || async { self.copy(request, &mut tokio::fs::File::create(path).await?).await };
        Ok(expected.verify(&self.retry(attempt).await?.1, request.url)?)
    }

    async fn retry<T, F: Future<Output = DownloadResult<T>>>(&self, attempt: impl Fn() -> F) -> DownloadResult<T> {
        let may_retry = |error: &DownloadError| error.is_transient;
        let report = |error: &DownloadError, _: Duration| (self.job.progress)(format!("try again: {}", error.cause));
        attempt.retry(RETRY_DELAYS.into_iter()).when(may_retry).notify(report).await
    }

    async fn copy(
        &self,
        GetRequest { url, max_bytes, accept, token }: GetRequest<'_>,
        sink: &mut (impl AsyncWrite + Unpin),
    ) -> DownloadResult<(HeaderMap, Digest)> {
        let mut request = self.client.get(url.clone()).header(ACCEPT, accept);
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let mut response = request.send().await.map_err(|error| DownloadError::from_transport(url, &error))?;
        if response.status() != StatusCode::OK {
            return Err(DownloadError::from_response(url, &response));
        }
        let announced = response.content_length();
        let total = announced.map(|bytes| format!(" of {}", bytes / 1_000_000)).unwrap_or_default();
        let (mut hasher, mut size, mut reported) = (Sha256::new(), 0, 0);
        while let Some(chunk) = response.chunk().await.map_err(|error| DownloadError::from_transport(url, &error))? {
            size += chunk.len() as u64;
            if size.max(announced.unwrap_or(0)) > max_bytes {
                let cause = anyhow!("{url} is longer than the {max_bytes} bytes that it may have; check the server");
                return Err(cause.into());
            }
            hasher.update(&chunk);
            sink.write_all(&chunk).await?;
            if size >= reported + REPORT_EVERY {
                reported = size;
                (self.job.progress)(format!("download {}: {}{total} MB", self.job.artifact, size / 1_000_000));
            }
        }
        sink.flush().await?;
        Ok((response.headers().clone(), hasher.into()))
    }
}

fn client(egress: &Egress) -> anyhow::Result<Client> {
    let builder = egress.client().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT);
    let client = builder.redirect(Policy::custom(redirect)).referer(false).build();
    client.map_err(|error| anyhow!("{}; install ca-certificates", root_cause(&error)))
}

/// Asks once. `None` for 404, and any other reply but 200 is an error.
async fn get_once(url: &Url, egress: &Egress) -> anyhow::Result<Option<Response>> {
    let response = client(egress)?.get(url.clone()).send().await.map_err(|e| DownloadError::from_transport(url, &e))?;
    match response.status() {
        StatusCode::OK => Ok(Some(response)),
        StatusCode::NOT_FOUND => Ok(None),
        _ => Err(DownloadError::from_response(url, &response).into()),
    }
}

pub async fn exists(url: &Url, egress: &Egress) -> anyhow::Result<bool> {
    Ok(get_once(url, egress).await?.is_some())
}

/// The start of a file of one short line. `None` if there is no such file.
pub async fn short_text(url: &Url, egress: &Egress) -> anyhow::Result<Option<String>> {
    const LONGEST: usize = 256;
    let Some(mut response) = get_once(url, egress).await? else { return Ok(None) };
    let mut body = Vec::new();
    while body.len() < LONGEST
        && let Some(chunk) = response.chunk().await.map_err(|error| DownloadError::from_transport(url, &error))?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(Some(String::from_utf8_lossy(&body).into_owned()))
}

fn redirect(attempt: Attempt<'_>) -> reqwest::redirect::Action {
    match refusal(attempt.previous(), attempt.url()) {
        Some(cause) => attempt.error(cause),
        None => attempt.follow(),
    }
}

fn refusal(visited: &[Url], next: &Url) -> Option<&'static str> {
    if visited.iter().any(|earlier| is_downgrade(earlier, next)) {
        return Some("it redirects from HTTPS to plain HTTP");
    }
    (visited.len() > MAX_REDIRECTS).then_some("it redirects without end")
}

pub fn is_downgrade(from: &Url, to: &Url) -> bool {
    from.scheme() == "https" && to.scheme() != "https"
}

/// Appends `path` to `base`. Unlike `Url::join`, this keeps the last segment of a base that has no trailing slash.
pub fn below(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{path}", base.path().trim_end_matches('/')));
    url
}

/// The innermost error. The outer ones only repeat the URL, which after a redirect may hold a signature.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl DownloadError {
    fn from_transport(url: &Url, error: &reqwest::Error) -> Self {
        let next = "check the network, or set `mirrors` (plain HTTP must be written as http://)";
        let cause = anyhow!("cannot download {url} ({}); {next}", root_cause(error));
        Self { cause, io_kind: None, is_transient: !error.is_redirect() && !error.is_builder(), challenge: None }
    }

    fn from_response(url: &Url, response: &Response) -> Self {
        let status = response.status();
        let is_transient = status.is_server_error() || matches!(status.as_u16(), 408 | 429);
        let next = match status.as_u16() {
            404 => "check that this version exists, and that the mirror has it",
            401 | 403 => "check the name, and that it can be read without logging in",
            _ if is_transient => "try again later, or set `mirrors`",
            _ => "check the server's address",
        };
        let header = if status == StatusCode::UNAUTHORIZED { response.headers().get(WWW_AUTHENTICATE) } else { None };
        let challenge =
            header.and_then(|value| Some((value.to_str().ok()?.to_owned(), Box::new(response.url().clone()))));
        Self { cause: anyhow!("{url} answered {status}; {next}"), io_kind: None, is_transient, challenge }
    }
}

impl From<anyhow::Error> for DownloadError {
    fn from(cause: anyhow::Error) -> Self {
        Self { cause, io_kind: None, is_transient: false, challenge: None }
    }
}

impl From<io::Error> for DownloadError {
    fn from(error: io::Error) -> Self {
        Self { io_kind: Some(error.kind()), cause: error.into(), is_transient: false, challenge: None }
    }
}

impl From<DownloadError> for FetchError {
    fn from(error: DownloadError) -> Self {
        Self { cause: error.cause, io_kind: error.io_kind }
    }
}

impl From<DownloadError> for anyhow::Error {
    fn from(error: DownloadError) -> Self {
        error.cause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_never_leaves_https() {
        let [secure, plain] = ["https://example.org", "http://example.org"].map(|url| Url::parse(url).unwrap());
        assert_eq!(refusal(std::slice::from_ref(&plain), &secure), None);
        assert!(refusal(&[plain.clone(), secure], &plain).is_some());
    }
}
