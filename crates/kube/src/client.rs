//! Clients that are kept from round to round. Every request has a deadline, none is retried, and replies that
//! report an error are scrubbed. Replies are read whole, except those of `watch`.

use std::collections::VecDeque;
use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::FutureExt;
use http::{Method, Request, Response};
use hyper::body::Body as _;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::{Body, ConfigExt};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::model::ApiAccess;
use orbiter_engine::secret::{Secret, scrub};
use orbiter_engine::shell::Shell;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::runtime;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tower::{BoxError, ServiceBuilder, service_fn};

use crate::Kubeconfig;
use crate::forward::with_loopback_port;
use crate::route::{ApiRoute, RoutedStream};

pub(crate) const JSON: &str = "application/json";
const CACHE_SIZE: usize = 64;
/// Each request in flight takes a connection, which may be an SSH channel.
const MOST_IN_FLIGHT: usize = 16;
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// Admission webhooks may take 30 seconds.
const WRITE_TIMEOUT: Duration = Duration::from_secs(40);
const BODY_TIMEOUT: Duration = Duration::from_mins(1);
/// A page of a list may hold hundreds of Secrets of a mebibyte each.
const LARGEST_REPLY: usize = 512 << 20;

/// Cached connections, the most recently used last. A client works only on the runtime that made it.
static CACHE: Mutex<VecDeque<(runtime::Id, Secret, ApiConnection)>> = Mutex::new(VecDeque::new());

#[derive(Clone)]
pub struct ApiConnection {
    client: kube::Client,
    transport: Arc<ApiTransport>,
}

/// Does no I/O. Callers with the same kubeconfig share connections, which use the tunnels of the latest call.
pub fn connect(access: &ApiAccess) -> anyhow::Result<ApiConnection> {
    let runtime = runtime::Handle::current().id();
    let mut cache = CACHE.lock();
    let found = cache.iter().position(|(id, kubeconfig, _)| *id == runtime && *kubeconfig == access.kubeconfig);
    let connection = match found.and_then(|index| cache.remove(index)) {
        Some((_, _, connection)) => connection,
        None => ApiConnection::new(Kubeconfig::parse(&access.kubeconfig)?)?,
    };
    connection.transport.route.set_tunnels(&access.tunnels);
    if cache.len() == CACHE_SIZE {
        cache.pop_front();
    }
    cache.push_back((runtime, access.kubeconfig.clone(), connection.clone()));
    Ok(connection)
}

impl ApiConnection {
    fn new(kubeconfig: Kubeconfig) -> anyhow::Result<Self> {
        let route = Arc::new(ApiRoute::new(kubeconfig.host(), kubeconfig.port()));
        let pool = Mutex::new(pool(&kubeconfig, &route)?);
        let transport = Arc::new(ApiTransport { kubeconfig, route, pool, slots: Semaphore::new(MOST_IN_FLIGHT) });
        let shared = transport.clone();
        let client = kube::Client::new(service_fn(move |request| shared.clone().exchange(request)), "default");
        Ok(Self { client, transport })
    }

    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// A client whose replies come in pieces and have no deadline.
    pub(crate) fn streaming_client(&self) -> kube::Client {
        self.transport.pool.lock().clone()
    }

    pub(crate) fn tunnels(&self) -> Vec<Arc<dyn Shell>> {
        self.transport.route.tunnels()
    }

    /// Runs `work` with a kubeconfig for another program. Where there are tunnels, it names a loopback port that
    /// leads to the server for as long as `work` runs; TLS still ends at the server.
    pub async fn with_kubeconfig<T, F>(&self, work: impl FnOnce(Secret) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let ApiTransport { kubeconfig, route, .. } = &*self.transport;
        if route.tunnels().is_empty() {
            return work(kubeconfig.direct()).await;
        }
        let open = || {
            let route = route.clone();
            async move { route.open().await }
        };
        with_loopback_port("the API server", open, |near| work(kubeconfig.through_loopback(near.port()))).await
    }
}

struct ApiTransport {
    kubeconfig: Kubeconfig,
    route: Arc<ApiRoute>,
    pool: Mutex<kube::Client>,
    slots: Semaphore,
}

impl ApiTransport {
    async fn exchange(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let _slot = self.slots.acquire().await?;
        let deadline = if request.method() == Method::GET { READ_TIMEOUT } else { WRITE_TIMEOUT };
        let pool = self.pool.lock().clone();
        let (head, body) = self.within(deadline, pool.send(request)).await?.into_parts();
        let bytes = self.within(BODY_TIMEOUT, collect(body)).await?;
        let body = if head.status.is_success() { Body::from(bytes) } else { Body::from(scrubbed(&bytes)) };
        Ok(Response::from_parts(head, body))
    }

    async fn within<T>(&self, deadline: Duration, work: impl Future<Output = kube::Result<T>>) -> Result<T, BoxError> {
        let failure: BoxError = match timeout(deadline, work).await {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(error)) => error.into(),
            Err(_) => {
                self.route.prefer_next();
                format!("{} did not answer within {}", self.kubeconfig.server(), HumanDuration(deadline)).into()
            }
        };
        // The idle connections most likely use the same broken route, so they are dropped.
        *self.pool.lock() = pool(&self.kubeconfig, &self.route)?;
        Err(failure)
    }
}

async fn collect(mut body: Body) -> kube::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {
        let chunk = frame?.into_data().unwrap_or_default();
        if bytes.len() + chunk.len() > LARGEST_REPLY {
            return Err(kube::Error::Service(format!("the reply is over {} MiB", LARGEST_REPLY >> 20).into()));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn pool(kubeconfig: &Kubeconfig, route: &Arc<ApiRoute>) -> anyhow::Result<kube::Client> {
    let unusable = |error| anyhow!("the kubeconfig's credentials are not usable: {error}; check it with kubectl");
    let (config, route) = (kubeconfig.config()?, route.clone());
    let connector = service_fn(move |_: http::Uri| {
        let route = route.clone();
        async move { Ok::<_, BoxError>(RoutedStream(TokioIo::new(route.open().await?))) }.boxed()
    });
    let http = hyper_util::client::legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(MOST_IN_FLIGHT)
        .build::<_, Body>(config.rustls_https_connector_with_connector(connector).map_err(unusable)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer().map_err(unusable)?)
        .layer(config.extra_headers_layer().map_err(unusable)?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, "default"))
}

/// Inside JSON a quoted secret is escaped once more, so strings are scrubbed after decoding.
fn scrubbed(reply: &[u8]) -> Vec<u8> {
    fn walk(value: &mut Value) {
        match value {
            Value::String(text) => *text = scrub(text),
            Value::Array(items) => items.iter_mut().for_each(walk),
            Value::Object(entries) => entries.values_mut().for_each(walk),
            _ => {}
        }
    }
    let Ok(mut value) = serde_json::from_slice(reply) else { return scrub(&String::from_utf8_lossy(reply)).into() };
    walk(&mut value);
    value.to_string().into()
}

/// A client's error as one short line for people.
pub fn explain(error: kube::Error) -> anyhow::Error {
    const LONGEST: usize = 800;
    let text = match &error {
        kube::Error::Api(status) if status.code == 401 => "the API server refuses the credentials".to_owned(),
        kube::Error::Api(status) => format!("the API server says: {}", status.message),
        kube::Error::SerdeError(_) => "the reply is not that of a Kubernetes API server".to_owned(),
        _ => {
            let causes = std::iter::successors(Some::<&(dyn Error + 'static)>(&error), |&error| error.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            // rustls words this for programmers, with a link to its manual.
            if cause.contains("close_notify") {
                "the connection was closed before the reply ended".to_owned()
            } else {
                cause
            }
        }
    };
    let text: Vec<char> = scrub(&text).split_whitespace().collect::<Vec<_>>().join(" ").chars().collect();
    if text.len() <= LONGEST {
        return anyhow!(String::from_iter(text));
    }
    // The server quotes an invalid value in full, and gives the cause after it.
    let (start, end) = (&text[..LONGEST * 3 / 4], &text[text.len() - LONGEST / 4..]);
    anyhow!("{} ... {}", String::from_iter(start), String::from_iter(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_connection_is_explained_without_a_link() {
        let cause = "peer closed connection without sending TLS close_notify: https://docs.rs/rustls";
        let explained = explain(kube::Error::Service(cause.into()));
        assert_eq!(explained.to_string(), "the connection was closed before the reply ended");
    }
}
