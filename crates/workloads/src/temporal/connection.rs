//! Temporal's address and credentials, for the workers and for Orbiter alike.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_engine::egress::SharedEgress;
use orbiter_engine::secret::{Secret, SecretRef};
use orbiter_engine::text;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::At;
use reqwest::{Certificate, Identity};
use serde_json::{Value, json};
use url::{Host, Url};

use super::spec::Temporal;

const HTTP_PORT: u16 = 7243;

pub const ADDRESS: &str = "TEMPORAL_ADDRESS";
const TLS: &str = "TEMPORAL_TLS";
const SERVER_NAME: &str = "TEMPORAL_TLS_SERVER_NAME";
pub const API_KEY: &str = "TEMPORAL_API_KEY";
pub const CA: &str = "TEMPORAL_TLS_SERVER_CA_CERT_DATA";
pub const CERT: &str = "TEMPORAL_TLS_CLIENT_CERT_DATA";
pub const KEY: &str = "TEMPORAL_TLS_CLIENT_KEY_DATA";
/// The variables that Temporal's SDKs read. A change to them is applied in place to every build.
pub const VARIABLES: [&str; 7] = [ADDRESS, TLS, SERVER_NAME, API_KEY, CA, CERT, KEY];

pub struct TemporalConnection {
    pub address: String,
    pub http: Url,
    pub namespace: String,
    pub has_tls: bool,
    pub server_name: Option<String>,
    /// By variable.
    pub credentials: BTreeMap<&'static str, Secret>,
    pub egress: SharedEgress,
}

impl TemporalConnection {
    pub fn adapt(adapt: &mut Adapt<'_>, spec: &Temporal) -> Option<Self> {
        let tls = spec.tls.as_ref();
        let has_tls = tls.is_some() || spec.api_key.is_some();
        if let Some(tls) = tls.filter(|tls| tls.cert.is_some() != tls.key.is_some() && adapt.is_whole()) {
            adapt.mistake(&tls.place, "`cert` and `key` work only together", "set both, or neither");
        }
        let server_name = tls.and_then(|tls| tls.server_name.as_ref());
        if let Some(name) = server_name.filter(|name| !matches!(Host::parse(name), Ok(Host::Domain(_)))) {
            adapt.mistake(&name.place, "not a host name", "write a DNS name of the server's certificate");
        }
        let namespace = spec.namespace.as_ref();
        if let Some(name) = namespace.filter(|it| matches!(it.as_str(), "" | "." | "..") || it.contains('/')) {
            adapt.mistake(&name.place, "Temporal's HTTP API cannot name this namespace", "use a name without `/`");
        }
        let mut references = vec![(API_KEY, &spec.api_key)];
        references.extend(tls.into_iter().flat_map(|tls| [(CA, &tls.ca), (CERT, &tls.cert), (KEY, &tls.key)]));
        let opened = |(variable, reference): (_, &Option<SecretRef>)| {
            Some((variable, credential(adapt, variable, reference.as_ref()?)?))
        };
        let credentials: BTreeMap<_, _> = references.into_iter().filter_map(opened).collect();
        if let (Some(tls), Some(Err(_)), false) = (tls, identity(&credentials), adapt.is_offline()) {
            adapt.mistake(&tls.place, "`cert` and `key` are not a certificate and its key", "set both secrets in PEM");
        }
        Some(Self {
            egress: adapt.bastion_egress(),
            http: http_url(adapt, spec, has_tls)?,
            address: spec.address.value.clone(),
            namespace: namespace.map_or("default", |name| name).to_owned(),
            has_tls,
            server_name: server_name.map(|name| name.value.clone()),
            credentials,
        })
    }

    /// The Kubernetes Secret from which the pods get the credentials.
    pub fn secret(&self, worker: &str) -> Option<Value> {
        let encoded = self.credentials.iter().map(|(name, secret)| (name, BASE64_STANDARD.encode(secret.expose())));
        let (metadata, data) = (json!({"name": secret_name(worker)}), encoded.collect::<BTreeMap<_, _>>());
        let body = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "Opaque", "data": data});
        (!data.is_empty()).then_some(body)
    }

    pub fn variables(&self, worker: &str) -> Vec<Value> {
        let plain = [
            (ADDRESS, Some(&*self.address)),
            (TLS, self.has_tls.then_some("true")),
            (SERVER_NAME, self.server_name.as_deref()),
        ];
        let plain = plain.into_iter().filter_map(|(name, value)| Some(json!({"name": name, "value": value?})));
        let secret =
            |name| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name(worker), "key": name}}});
        plain.chain(self.credentials.keys().map(secret)).collect()
    }
}

fn secret_name(worker: &str) -> String {
    format!("{worker}-temporal")
}

/// `None` without a client certificate.
pub fn identity(credentials: &BTreeMap<&str, Secret>) -> Option<reqwest::Result<Identity>> {
    let both = Secret::derived([credentials.get(CERT)?.expose(), b"\n", credentials.get(KEY)?.expose()].concat());
    Some(Identity::from_pem(both.expose()))
}

fn credential(adapt: &mut Adapt<'_>, variable: &str, reference: &SecretRef) -> Option<Secret> {
    let saved = adapt.secret(reference)?;
    // PEM works with any line ends, and other bytes in the workers' Secret would restart them.
    let saved = if text::needs_decoding(saved.expose()) { saved.decoded() } else { saved };
    // `echo KEY | orbiter secret set` leaves a line break, which no header can hold.
    let secret = Secret::new(saved.expose().trim_ascii());
    let bytes = secret.expose();
    let lack = match variable {
        _ if adapt.is_offline() => None,
        API_KEY if bytes.is_empty() || !bytes.iter().all(u8::is_ascii_graphic) => Some("is not an API key of one word"),
        CA if !Certificate::from_pem_bundle(bytes).is_ok_and(|all| !all.is_empty()) => {
            Some("holds no certificate in PEM")
        }
        _ => None,
    };
    if let Some(lack) = lack {
        let name = &reference.secret;
        adapt.mistake(&name.place, format!("the secret {name} {lack}"), format!("run `orbiter secret set {name}`"));
    }
    Some(secret)
}

fn http_url(adapt: &mut Adapt<'_>, spec: &Temporal, has_tls: bool) -> Option<Url> {
    let parts = spec.address.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok_and(|port| port > 0));
    let Some(host) = parts.and_then(|(host, _)| Host::parse(host).ok()) else {
        adapt.mistake(&spec.address.place, "not a host and a port", "write it like temporal.example.org:7233");
        return None;
    };
    let scheme = if has_tls { "https" } else { "http" };
    let implied = At { value: format!("{scheme}://{host}:{HTTP_PORT}"), place: spec.address.place.clone() };
    let given = spec.http.as_ref().unwrap_or(&implied);
    let is_plain = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    let (message, suggestion) = match given.parse::<Url>().ok().filter(is_plain) {
        Some(url) if url.scheme() == "https" || url.scheme() == scheme => return Some(url),
        Some(url) if url.scheme() == "http" => ("with `tls` or `apiKey` nothing is sent in clear", "use an https URL"),
        _ => ("not an HTTP URL, or one with a login or a query", "write it like https://temporal.example.org:7243"),
    };
    adapt.mistake(&given.place, message, suggestion);
    None
}
