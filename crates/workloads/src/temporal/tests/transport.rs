//! TLS and the API key, against a fake that asks for a client certificate and keeps the requests that it gets.

use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use orbiter_engine::secret::Secret;
use orbiter_engine::shell::{Shell, ShellCommand, ShellOutput, ShellStream};
use orbiter_testkit::control_plane::ControlPlane;
use parking_lot::Mutex;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::object::Json;
use crate::stage::tests::connect;
use crate::temporal::connection::{API_KEY, CA, CERT, KEY, TemporalConnection};
use crate::temporal::transport::{TemporalError, TemporalResult, TemporalTransport};

const NAME: &str = "temporal.test";

struct FakeTlsServer {
    port: u16,
    /// Self-signed, and used by both sides.
    pair: rcgen::CertifiedKey<rcgen::KeyPair>,
    lines: Arc<Mutex<Vec<String>>>,
}

impl FakeTlsServer {
    async fn start() -> Self {
        #[allow(deprecated, reason = "ring is the one TLS provider of the workspace")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let pair = rcgen::generate_simple_self_signed([NAME.to_owned()]).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(pair.cert.der().clone()).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
        let key = PrivatePkcs8KeyDer::from(pair.signing_key.serialize_der()).into();
        let config =
            rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let config = config.with_client_cert_verifier(verifier);
        let config = config.with_single_cert(vec![pair.cert.der().clone()], key).unwrap();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let this = Self { port: listener.local_addr().unwrap().port(), pair, lines: Arc::default() };
        let kept = this.lines.clone();
        tokio::spawn(async move {
            loop {
                let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await else { continue };
                let mut lines = BufReader::new(stream).lines();
                while let Some(line) = lines.next_line().await.unwrap().filter(|line| !line.is_empty()) {
                    kept.lock().push(line);
                }
                let mut stream = lines.into_inner();
                stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}").await.unwrap();
                let _ = stream.shutdown().await;
            }
        });
        this
    }

    fn connection(&self, http: &str) -> TemporalConnection {
        let (cert, key) = (self.pair.cert.pem(), self.pair.signing_key.serialize_pem());
        let credentials = [(CA, cert.clone()), (CERT, cert), (KEY, key), (API_KEY, "open-sesame".to_owned())];
        TemporalConnection {
            namespace: "a b".to_owned(),
            has_tls: true,
            server_name: Some(NAME.to_owned()),
            credentials: credentials.map(|(name, value)| (name, Secret::derived(value))).into(),
            ..super::connection(http)
        }
    }

    fn has_seen_the_request(&self) -> bool {
        let lines = self.lines.lock();
        let expected = ["GET /api/v1/namespaces/a%20b/x HTTP/1.1", "authorization: Bearer open-sesame"];
        expected.iter().all(|it| lines.iter().any(|line| line == it))
    }
}

/// A fake machine on which one cluster IP leads to a port of loopback.
struct FakeMachine(String, u16);

#[async_trait]
impl Shell for FakeMachine {
    async fn exec(&self, _: ShellCommand) -> anyhow::Result<ShellOutput> {
        unreachable!()
    }

    async fn open_tcp(&self, host: &str, port: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        anyhow::ensure!((host, port) == (&self.0, 7243), "no route");
        Ok(Box::new(TcpStream::connect(("127.0.0.1", self.1)).await?))
    }
}

async fn ask(connection: TemporalConnection, tunnels: Vec<Arc<dyn Shell>>) -> TemporalResult<()> {
    let cluster = connect(tunnels);
    TemporalTransport::new(connection, "default").send(&cluster, Method::GET, &["x"], &[], None).await.map(drop)
}

#[tokio::test]
async fn the_key_goes_only_to_a_server_with_the_right_certificate() {
    let (fake, other) = (FakeTlsServer::start().await, FakeTlsServer::start().await);
    let url = format!("https://127.0.0.1:{}", fake.port);
    for wrong in [other.connection(&url), TemporalConnection { server_name: None, ..fake.connection(&url) }] {
        let error = ask(wrong, Vec::new()).await.unwrap_err();
        assert!(error.is_final() && fake.lines.lock().is_empty(), "{error:#}");
    }
    ask(fake.connection(&url), Vec::new()).await.unwrap();
    assert!(fake.has_seen_the_request());
}

#[tokio::test]
async fn a_service_with_tls_is_reached_through_a_machine() {
    let (fake, plane) = (FakeTlsServer::start().await, ControlPlane::shared());
    plane
        .apply("default", "{apiVersion: v1, kind: Service, metadata: {name: frontend}, spec: {ports: [{port: 7243}]}}");
    let machine =
        FakeMachine(plane.get("default", "service/frontend")["spec"]["clusterIP"].text().to_owned(), fake.port);
    let error = ask(fake.connection("https://frontend:7243"), Vec::new()).await.unwrap_err();
    assert!(error.to_string().contains("name an address outside the cluster"), "{error:#}");
    ask(fake.connection("https://frontend:7243"), vec![Arc::new(machine)]).await.unwrap();
    assert!(fake.has_seen_the_request());
}

#[test]
fn a_message_names_each_cause_once() {
    let error = || TemporalError::from(anyhow::anyhow!("inner").context("outer"));
    assert_eq!(error().to_string(), "outer: inner");
    assert_eq!(format!("{:#}", anyhow::Error::from(error())), "outer: inner");
}
