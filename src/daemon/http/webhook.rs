//! `POST /webhook`. A delivery is only a hint to fetch: its body is hashed as it comes, and never parsed.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures::StreamExt;
use hmac::{Hmac, KeyInit, Mac};
use orbiter_engine::secret::Secret;
use sha2::Sha256;

use super::access::is_same;
use crate::daemon::fetch_requests::FetchRequests;

/// The most that GitHub sends.
const LARGEST_BODY: usize = 25 << 20;
/// Each forge names the ref that was pushed within this many bytes of the body.
const START_OF_BODY: usize = 512;
const STATE_REF: &str = "\"refs/heads/orbiter/state/";

type WebhookReply = (StatusCode, &'static str);
const UNAUTHORIZED: WebhookReply =
    (StatusCode::UNAUTHORIZED, "the signature or token is missing or wrong; give the webhook the daemon's secret\n");

#[derive(Clone)]
pub struct Webhook {
    pub secret: Option<Secret>,
    pub fetch_now: Arc<FetchRequests>,
}

enum WebhookAuth {
    /// The request has GitLab's secret token, and it is correct.
    Token,
    /// The body must still be fed to `mac`. One of `tags` must match the result.
    Signed { mac: Box<Hmac<Sha256>>, tags: Vec<Vec<u8>> },
}

pub async fn receive(State(webhook): State<Webhook>, headers: HeaderMap, body: Body) -> WebhookReply {
    let Some(secret) = &webhook.secret else {
        return (StatusCode::FORBIDDEN, "webhooks are off; start the daemon with ORBITER_WEBHOOK_SECRET\n");
    };
    let Some(mut auth) = authenticate(&headers, secret) else { return UNAUTHORIZED };
    let (mut chunks, mut size, mut start) = (body.into_data_stream(), 0, Vec::<u8>::new());
    while let Some(chunk) = chunks.next().await {
        let Ok(chunk) = chunk else { return (StatusCode::BAD_REQUEST, "the body broke off; send it again\n") };
        start.extend(chunk.iter().take(START_OF_BODY - start.len()));
        size += chunk.len();
        if size > LARGEST_BODY {
            return (StatusCode::PAYLOAD_TOO_LARGE, "the body is over 25 MiB; send less\n");
        }
        if let WebhookAuth::Signed { mac, .. } = &mut auth {
            mac.update(&chunk);
        }
    }
    if let WebhookAuth::Signed { mac, tags } = auth
        && !tags.iter().any(|tag| Hmac::clone(&mac).verify_slice(tag).is_ok())
    {
        return UNAUTHORIZED;
    }
    // Each write of the state causes a delivery, which is no reason to probe every host.
    webhook.fetch_now.add(!String::from_utf8_lossy(&start).contains(STATE_REF));
    (StatusCode::ACCEPTED, "fetching\n")
}

fn authenticate(headers: &HeaderMap, secret: &Secret) -> Option<WebhookAuth> {
    let header = |name: &str| headers.get(name).map(HeaderValue::as_bytes);
    let keyed = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).ok().map(Box::new);

    // GitLab's signing token, which follows the Standard Webhooks specification.
    if let Some((signatures, key)) = header("webhook-signature").zip(secret.expose().strip_prefix(b"whsec_")) {
        let mut mac = keyed(&STANDARD.decode(key).ok()?)?;
        [header("webhook-id")?, b".", header("webhook-timestamp")?, b"."].iter().for_each(|part| mac.update(part));
        let tags =
            signatures.split(|byte| *byte == b' ').filter_map(|tag| STANDARD.decode(tag.strip_prefix(b"v1,")?).ok());
        return Some(WebhookAuth::Signed { mac, tags: tags.collect() });
    }
    if let Some(token) = header("x-gitlab-token") {
        return is_same(secret, token).then_some(WebhookAuth::Token);
    }
    let of_github = || header("x-hub-signature-256")?.strip_prefix(b"sha256=");
    let tag = header("x-gitea-signature").or_else(|| header("x-forgejo-signature")).or_else(of_github)?;
    Some(WebhookAuth::Signed { mac: keyed(secret.expose())?, tags: vec![hex::decode(tag).ok()?] })
}
