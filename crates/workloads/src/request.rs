//! HTTP from the bastion, to a server outside the cluster or to a Service inside it.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::ensure;
use orbiter_engine::egress::{Egress, SharedEgress, read_reply};
use orbiter_engine::secret::scrub;
use orbiter_kube::{ApiConnection, ServicePort};
use reqwest::{Client, ClientBuilder, Request, redirect};
use url::Url;

const DEADLINE: Duration = Duration::from_secs(10);

pub struct Reply {
    pub status: http::StatusCode,
    pub body: Vec<u8>,
}

/// A request that was sent directly and got no reply.
#[derive(Debug, thiserror::Error)]
#[error("cannot ask {origin}: {cause}")]
pub struct SendError {
    origin: String,
    cause: String,
    /// Whether either side gave up the TLS handshake.
    pub is_tls: bool,
}

pub fn client(egress: &SharedEgress) -> ClientBuilder {
    egress.get().client().redirect(redirect::Policy::none()).timeout(DEADLINE)
}

/// A client that is built again only if the proxy or the CAs change, since building one loads the system's CAs.
#[derive(Default)]
pub struct KeptClient {
    egress: SharedEgress,
    built: Box<Mutex<Option<(Egress, Client)>>>,
}

impl KeptClient {
    pub fn new(egress: SharedEgress) -> Self {
        Self { egress, built: Box::default() }
    }

    pub fn get(&self) -> reqwest::Result<Client> {
        let (now, mut built) = (self.egress.get(), self.built.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some((_, kept)) = built.as_ref().filter(|(egress, _)| *egress == now) {
            return Ok(kept.clone());
        }
        // A connection that stays open would lead each request to the same pod.
        let new = client(&self.egress).pool_max_idle_per_host(0).build()?;
        *built = Some((now, new.clone()));
        Ok(new)
    }
}

pub fn is_service(url: &Url) -> bool {
    service(url, "").is_some()
}

/// The Service that the URL names. `NAME.NAMESPACE` could be a host outside the cluster, so it needs `.svc`.
pub fn service(url: &Url, namespace: &str) -> Option<ServicePort> {
    let (name, namespace) = match url.domain()?.split('.').collect::<Vec<_>>()[..] {
        ["localhost"] => return None,
        [name] => (name, namespace),
        [name, namespace, "svc"] | [name, namespace, "svc", "cluster", "local"] => (name, namespace),
        _ => return None,
    };
    let (port, tls) = (url.port_or_known_default()?, url.scheme() == "https");
    Some(ServicePort { namespace: namespace.to_owned(), name: name.to_owned(), port, tls })
}

/// Asks a Service through the API server, and any other host with `client`. An error status is still a reply.
pub async fn send(
    cluster: &ApiConnection,
    namespace: &str,
    client: &Client,
    request: Request,
) -> anyhow::Result<Reply> {
    let Some(service) = service(request.url(), namespace) else { return Ok(send_directly(client, request).await?) };
    ensure!(
        !request.headers().contains_key(http::header::AUTHORIZATION),
        "credentials cannot pass the API server on the way to the Service {}; name an address that the bastion reaches",
        service.name
    );
    let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default().to_vec();
    let path = &request.url()[url::Position::BeforePath..url::Position::AfterQuery];
    let mut proxied = http::Request::builder().method(request.method()).uri(path).body(body)?;
    proxied.headers_mut().clone_from(request.headers());
    let (head, body) = cluster.proxy_request(&service, proxied).await?.into_parts();
    Ok(Reply { status: head.status, body })
}

pub async fn send_directly(client: &Client, request: Request) -> Result<Reply, SendError> {
    let origin = request.url().origin().ascii_serialization();
    let failed = |error: anyhow::Error| {
        let cause = scrub(&error.root_cause().to_string());
        // reqwest does not tell TLS errors apart, so this goes by the words of rustls.
        let is_tls = ["certificate", "fatal alert", "corrupt message"].iter().any(|words| cause.contains(words));
        SendError { origin: origin.clone(), cause, is_tls }
    };
    let response = client.execute(request).await.map_err(|error| failed(error.without_url().into()))?;
    Ok(Reply { status: response.status(), body: read_reply(response).await.map_err(failed)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_name_or_one_below_svc_is_a_service() {
        let found = |url: &str| service(&url.parse().unwrap(), "own").map(|it| (it.namespace, it.name, it.port));
        assert_eq!(found("http://a:9090/x"), Some(("own".into(), "a".into(), 9090)));
        assert_eq!(found("https://a.b.svc"), Some(("b".into(), "a".into(), 443)));
        assert_eq!(found("http://a.b.svc.cluster.local"), Some(("b".into(), "a".into(), 80)));
        for outside in ["http://a.b", "http://localhost:1", "http://127.0.0.1", "http://[::1]", "http://a.b.svc.org"] {
            assert_eq!(found(outside), None, "{outside}");
        }
    }
}
