//! Calls to a cloud, with deadlines and retries. A call that may have taken effect is repeated only if idempotent.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::anyhow;
use backon::{ExponentialBuilder, Retryable};
use orbiter_engine::egress::{SharedEgress, is_loopback, read_reply};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, StatusCode};
use url::Url;

use self::CloudErrorKind::{Busy, Duplicate, Missing, NoCapacity, Refused, Unsure};
use super::Region;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Google holds a wait for an operation for up to two minutes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(150);
const MAX_RETRIES: usize = 10;
const MAX_UNSURE_TRIES: usize = 3;
const LONGEST_MESSAGE: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloudErrorKind {
    /// The request had no effect and is worth another try: it was throttled, or a resource is still changing.
    Busy,
    /// The request may or may not have been carried out.
    Unsure,
    Missing,
    Refused,
    /// EC2 refuses a firewall rule, as it has the same one already.
    Duplicate,
    /// The zone cannot run such a machine now, and nothing was created.
    NoCapacity,
}

impl CloudErrorKind {
    pub fn error(self, message: String) -> CloudError {
        CloudError::Call { kind: self, message }
    }

    fn explain(self, message: &str) -> String {
        // Scrub before truncating, as half a secret would not be recognised.
        let message: String = orbiter_engine::secret::scrub(message).chars().take(LONGEST_MESSAGE).collect();
        let next_step = match self {
            Busy | Unsure => "if it lasts, check the cloud's status and the bastion's way to it",
            NoCapacity => "no zone of the pool has room, so add a zone or choose another size",
            Missing | Refused | Duplicate => "check the spec, the credentials' rights and the account's quota",
        };
        format!("{}; {next_step}", message.trim().trim_end_matches('.'))
    }
}

impl From<StatusCode> for CloudErrorKind {
    fn from(status: StatusCode) -> Self {
        match status {
            StatusCode::TOO_MANY_REQUESTS => Self::Busy,
            StatusCode::NOT_FOUND => Self::Missing,
            _ if status.is_server_error() => Self::Unsure,
            _ => Self::Refused,
        }
    }
}

pub type CloudResult<T> = Result<T, CloudError>;

#[derive(Debug, thiserror::Error)]
pub enum CloudError {
    #[error("{}", .kind.explain(.message))]
    Call { kind: CloudErrorKind, message: String },
    /// Puts words ahead of an error, and keeps its kind.
    #[error("{0}")]
    Context(&'static str, #[source] Box<CloudError>),
    /// This has no kind, so a function whose caller reads the kind must return a [`CloudResult`].
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl CloudError {
    pub fn kind(&self) -> Option<CloudErrorKind> {
        match self {
            Self::Call { kind, .. } => Some(*kind),
            Self::Context(_, cause) => cause.kind(),
            Self::Other(_) => None,
        }
    }
}

/// Turns "not found" into `None`.
pub fn if_found<T>(outcome: CloudResult<T>) -> CloudResult<Option<T>> {
    match outcome {
        Err(error) if error.kind() == Some(Missing) => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    Idempotent,
    /// A second call would create a second resource, so only a call that certainly had no effect is repeated.
    Never,
}

/// Reads the kind and the message out of a cloud's error reply.
pub type ErrorParser = fn(StatusCode, &str) -> Option<(CloudErrorKind, String)>;

pub struct CloudHttp {
    client: OnceLock<Client>,
    parse_error: ErrorParser,
    egress: SharedEgress,
    /// Whether to bypass the proxy.
    direct: bool,
}

impl CloudHttp {
    pub fn new(parse_error: ErrorParser, egress: &SharedEgress, direct: bool) -> Self {
        Self { client: OnceLock::new(), parse_error, egress: egress.clone(), direct }
    }

    /// The client for a cloud's API. An `api.url` on the loopback address is reached without the proxy.
    pub fn for_api(parse_error: ErrorParser, region: &Region) -> Self {
        Self::new(parse_error, &region.egress, region.api_url.as_ref().is_some_and(is_loopback))
    }

    /// The client is built on first use, since loading a tree must not depend on the system's certificates.
    fn client(&self) -> anyhow::Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let builder = self.egress.get().client();
        let builder = builder.connect_timeout(CONNECT_TIMEOUT).timeout(REPLY_TIMEOUT).redirect(Policy::none());
        let client = if self.direct { builder.no_proxy() } else { builder }.build();
        let client = client.map_err(|error| anyhow!("{:#}; install ca-certificates", anyhow!(error)))?;
        Ok(self.client.get_or_init(|| client))
    }

    /// The body of a successful reply. `build` runs for each try.
    pub async fn send(
        &self,
        policy: RetryPolicy,
        build: impl Fn(&Client) -> anyhow::Result<RequestBuilder>,
    ) -> CloudResult<String> {
        let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_jitter();
        let delays = delays.with_max_delay(Duration::from_secs(15)).with_max_times(MAX_RETRIES);
        let (client, build, mut unsure_tries) = (self.client()?, &build, 0_usize);
        let send = move || async move { self.send_once(build(client)?).await };
        let should_retry = |error: &CloudError| {
            let kind = error.kind();
            unsure_tries += usize::from(kind == Some(Unsure));
            let may_repeat = policy == RetryPolicy::Idempotent && unsure_tries < MAX_UNSURE_TRIES;
            kind == Some(Busy) || (kind == Some(Unsure) && may_repeat)
        };
        let outcome = send.retry(delays).when(should_retry).await;
        outcome.map_err(|error| match error {
            // An earlier try may have been carried out, whatever the reply to the last one.
            CloudError::Call { kind, message } if unsure_tries > 0 && kind != Missing => Unsure.error(message),
            error => error,
        })
    }

    async fn send_once(&self, request: RequestBuilder) -> CloudResult<String> {
        let no_reply = |url: Option<&Url>, error: anyhow::Error| {
            let host = url.and_then(Url::host_str).unwrap_or("the cloud");
            Unsure.error(format!("no reply from {host}: {}", error.root_cause()))
        };
        let response = request.send().await.map_err(|error| no_reply(error.url().cloned().as_ref(), error.into()))?;
        let (status, url) = (response.status(), response.url().clone());
        let body = read_reply(response).await.map_err(|error| no_reply(Some(&url), error))?;
        let body = String::from_utf8_lossy(&body).into_owned();
        if status.is_success() {
            return Ok(body);
        }
        let bare = || (status.into(), format!("the cloud answers {status}"));
        let (kind, message) = (self.parse_error)(status, &body).unwrap_or_else(bare);
        Err(kind.error(message))
    }
}

/// All pages of a list. `fetch` is given the token of a page, and returns its items and the next token.
pub async fn paged<T, F>(fetch: impl Fn(Option<String>) -> F) -> CloudResult<Vec<T>>
where
    F: Future<Output = CloudResult<(Vec<T>, Option<String>)>>,
{
    let (mut all, mut token, mut tokens) = (Vec::new(), None, BTreeSet::new());
    loop {
        let (items, next) = fetch(token).await?;
        all.extend(items);
        let Some(next) = next.filter(|next| !next.is_empty()) else { return Ok(all) };
        if !tokens.insert(next.clone()) {
            return Err(anyhow!("the cloud's list repeats a page; try again later").into());
        }
        token = Some(next);
    }
}

/// The error for a reply that does not match the API. Such a reply must never be read as an empty list.
pub fn garbled(what: &str) -> CloudError {
    Unsure.error(format!("the cloud's reply about {what} is cut short or garbled"))
}

/// A random UUID, by which a cloud recognises a repeated request.
pub fn request_id() -> String {
    let digits = hex::encode(rand::random::<[u8; 16]>());
    format!("{}-{}-4{}-8{}-{}", &digits[..8], &digits[8..12], &digits[13..16], &digits[17..20], &digits[20..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_its_kind_under_a_context_and_shows_each_cause_once() {
        let missing = CloudError::Context("no role", Box::new(Missing.error("404.".to_owned())));
        assert_eq!(missing.kind(), Some(Missing));
        let shown = "no role: 404; check the spec, the credentials' rights and the account's quota";
        assert_eq!(format!("{:#}", anyhow!(missing)), shown);
        let other = CloudError::from(anyhow!("inner").context("outer"));
        assert_eq!(other.kind(), None);
        assert_eq!(format!("{:#}", anyhow!(other)), "outer: inner");
    }
}
