//! One request to Temporal's HTTP API, with TLS and the API key. Replies that report an error are scrubbed.

use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::anyhow;
use http::Method;
use orbiter_engine::secret::scrub;
use orbiter_kube::ApiConnection;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Client};
use serde_json::Value;
use url::Url;

use super::connection::{API_KEY, CA, TemporalConnection, identity};
use crate::object::Json;
use crate::request::{self, Reply, SendError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_MESSAGE: usize = 300;

/// A reply that reports an error, or that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ErrorReply {
    message: String,
    /// Whether Temporal itself says that the thing is absent, unlike in a 404 for a path or a namespace.
    pub is_absent: bool,
    /// Asking again will not help.
    pub is_final: bool,
}

impl ErrorReply {
    pub fn new(Reply { status, body }: &Reply) -> Self {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let is_absent = body["details"].items().iter().any(|it| it["@type"].text().ends_with(".NotFoundFailure"));
        let message = match body["message"].as_str() {
            Some(text) => {
                let text: String = scrub(text).chars().take(LONGEST_MESSAGE).collect();
                format!("Temporal says: {}", text.trim_end_matches('.'))
            }
            None => format!("the answer is {status}"),
        };
        let is_final = !status.is_server_error() && *status != http::StatusCode::TOO_MANY_REQUESTS;
        Self { message, is_absent: is_absent && *status == http::StatusCode::NOT_FOUND, is_final }
    }

    pub fn unreadable() -> Self {
        Self { message: "the answer is not that of Temporal's HTTP API".to_owned(), is_absent: false, is_final: true }
    }
}

pub type TemporalResult<T> = Result<T, TemporalError>;

/// Why a request to Temporal failed. The message includes all causes.
#[derive(Debug, thiserror::Error)]
pub enum TemporalError {
    #[error(transparent)]
    Reply(#[from] ErrorReply),
    #[error(transparent)]
    NoReply(#[from] SendError),
    #[error("cannot use the certificates: {0:#}")]
    UnusableCertificates(anyhow::Error),
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl TemporalError {
    /// Whether trying again cannot help: after a refusal, a failed TLS handshake, or with unusable certificates.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Reply(reply) => reply.is_final,
            Self::NoReply(error) => error.is_tls,
            Self::UnusableCertificates(_) => true,
            Self::Other(_) => false,
        }
    }
}

impl From<anyhow::Error> for TemporalError {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

pub struct TemporalTransport {
    pub connection: TemporalConnection,
    /// The Kubernetes namespace in which a bare host name is a Service.
    service_namespace: String,
    /// Made at the first request, since reading a tree must not depend on the system's certificates.
    client: OnceLock<Client>,
}

impl TemporalTransport {
    pub fn new(connection: TemporalConnection, namespace: &str) -> Self {
        Self { connection, service_namespace: namespace.to_owned(), client: OnceLock::new() }
    }

    /// `path` is below the namespace.
    pub async fn send(
        &self,
        cluster: &ApiConnection,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> TemporalResult<Value> {
        let TemporalConnection { http, namespace, server_name, credentials, .. } = &self.connection;
        let (client, mut url) = (self.client()?, http.clone());
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["api", "v1", "namespaces", namespace]).extend(path);
        }
        if let Some(name) = server_name {
            url.set_host(Some(name)).map_err(anyhow::Error::from)?;
        }
        let build = |url: Url| {
            let mut request = client.request(method, url).query(query);
            if let Some(key) = credentials.get(API_KEY) {
                request = request.bearer_auth(key.expose_text()?);
            }
            anyhow::Ok(if let Some(body) = body { request.json(body) } else { request }.build()?)
        };
        let reply = match request::service(http, &self.service_namespace) {
            None => request::send_directly(client, build(url)?).await?,
            // The API server's proxy would end TLS and drop the key.
            Some(service) if service.tls => {
                let through = |near: std::net::SocketAddr| async move {
                    url.set_port(Some(near.port())).map_err(|()| anyhow!("the URL takes no port"))?;
                    anyhow::Ok(request::send_directly(client, build(url)?).await)
                };
                cluster.with_service_port(&service, through).await??
            }
            Some(_) => request::send(cluster, &self.service_namespace, client, build(url)?).await?,
        };
        if !reply.status.is_success() {
            return Err(ErrorReply::new(&reply).into());
        }
        serde_json::from_slice(&reply.body).map_err(|_| ErrorReply::unreadable().into())
    }

    fn client(&self) -> TemporalResult<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let TemporalConnection { http, server_name, credentials, .. } = &self.connection;
        let mut builder = request::client(&self.connection.egress).connect_timeout(CONNECT_TIMEOUT);
        if let Some(ca) = credentials.get(CA) {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(ca.expose()).map_err(anyhow::Error::from)?);
        }
        if let Some(identity) = identity(credentials) {
            builder = builder.identity(identity.map_err(anyhow::Error::from)?);
        }
        if request::is_service(http) {
            let near = OneHost(Ipv4Addr::LOCALHOST.to_string());
            builder = builder.no_proxy().pool_max_idle_per_host(0).dns_resolver(Arc::new(near));
        } else if server_name.is_some() {
            let host = http.host_str().unwrap_or_default().trim_matches(['[', ']']);
            builder = builder.no_proxy().dns_resolver(Arc::new(OneHost(host.to_owned())));
        }
        let client = builder.build().map_err(|error| TemporalError::UnusableCertificates(error.into()))?;
        Ok(self.client.get_or_init(|| client))
    }
}

/// Resolves every name to one host, so that the URL can bear the name that the certificate has.
struct OneHost(String);

impl Resolve for OneHost {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}
