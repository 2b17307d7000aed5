//! The balancer's `endpoints`, as people write them and once they are checked.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use orbiter_engine::mistake::Place;
use orbiter_engine::model::{Endpoint, ProviderOffer};
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::spec::{Ip, IpNetwork, Port, UrlPath, keep_null, known_pools, sources};

pub const API_PORT: u16 = 6443;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct EndpointSpec {
    /// A free IPv4 address on the hosting machines' network. Endpoints with different ports can share one.
    address: At<Ip>,
    /// The pool whose machines run the balancer.
    hosted_on: At<Name>,
    /// The TCP port that clients connect to.
    port: At<Port>,
    /// Where connections go.
    backend: BackendSpec,
    /// Default: HTTPS on /readyz for back-end port 6443, else a TCP connection.
    health_check: Option<At<HealthCheck>>,
    /// The networks that may connect, beside the hosts, the back ends and their cluster. Default: all.
    #[serde(default, deserialize_with = "keep_null")]
    allow: Option<At<OneOrMany<IpNetwork>>>,
    /// Tells the back ends the client's address, in a PROXY protocol v1 header.
    #[serde(default)]
    proxy_protocol: bool,
    /// The VRRP router id, unique on the network. Default: the last byte of the address.
    router_id: Option<At<u8>>,
    /// The interface that gets the address. Default: the one in the address's network, else that of the node address.
    interface: Option<At<String>>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BackendSpec {
    /// Pools of this provider.
    pools: At<OneOrMany<At<Name>>>,
    /// The TCP port on their machines.
    pub port: Port,
}

impl BackendSpec {
    pub fn known_pools(&self, adapt: &mut Adapt<'_>, offer: Option<&ProviderOffer>) -> BTreeSet<Name> {
        let pools = known_pools(adapt, offer, &self.pools.0);
        if pools.is_empty() && adapt.is_whole() {
            adapt.mistake(&self.pools.place, "the endpoint has no back ends", "name a pool");
        }
        pools
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HealthCheck {
    /// Default: http. The certificate of https is not verified.
    #[serde(default)]
    pub protocol: Protocol,
    /// What to GET; a status from 200 to 399 is healthy. Default: /.
    path: Option<UrlPath>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Protocol {
    Tcp,
    #[default]
    Http,
    Https,
}

impl HealthCheck {
    pub fn or_default(adapt: &mut Adapt<'_>, given: Option<At<Self>>, backend_port: u16) -> Self {
        if let Some(check) = given.as_ref().filter(|it| it.protocol == Protocol::Tcp && it.path.is_some()) {
            adapt.mistake(&check.place, "a tcp check has no path", "remove `path`, or use http or https");
        }
        match (given, backend_port) {
            (Some(check), _) => check.value,
            (None, API_PORT) => Self { protocol: Protocol::Https, path: Some(UrlPath("/readyz".to_owned())) },
            (None, _) => Self { protocol: Protocol::Tcp, path: None },
        }
    }

    /// The path to GET, or `None` if the check only connects.
    pub fn path(&self) -> Option<&str> {
        (self.protocol != Protocol::Tcp).then(|| self.path.as_ref().map_or("/", |path| &path.0))
    }
}

/// One checked endpoint. The state branch keeps the last good ones in this form.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    #[serde(serialize_with = "serialize_address", deserialize_with = "deserialize_address")]
    pub address: At<Ipv4Addr>,
    pub port: u16,
    pub hosted_on: Name,
    pub backend_pools: BTreeSet<Name>,
    pub backend_port: u16,
    pub(super) health_check: HealthCheck,
    pub allow: Option<Vec<IpNet>>,
    pub(super) proxy_protocol: bool,
    pub(super) router_id: u8,
    pub(super) interface: Option<String>,
}

fn serialize_address<S: Serializer>(address: &At<Ipv4Addr>, serializer: S) -> Result<S::Ok, S::Error> {
    address.value.serialize(serializer)
}

fn deserialize_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<At<Ipv4Addr>, D::Error> {
    Ok(At { value: Ipv4Addr::deserialize(deserializer)?, place: Place::default() })
}

impl From<&Frontend> for Endpoint {
    fn from(frontend: &Frontend) -> Self {
        let Frontend { address, port, backend_port, backend_pools, .. } = frontend;
        let (port, backend_port) = (*port, *backend_port);
        Self { address: address.to_string(), port, backend_port, backend_pools: backend_pools.clone() }
    }
}

pub(super) fn check(adapt: &mut Adapt<'_>, spec: EndpointSpec, offer: Option<&ProviderOffer>) -> Option<Frontend> {
    let (port, backend_port) = (spec.port.0, spec.backend.port.0);
    known_pools(adapt, offer, std::slice::from_ref(&spec.hosted_on));
    let backend_pools = spec.backend.known_pools(adapt, offer);
    // Only an API server can be told to share its port.
    if port == 22 || (port == backend_port && port != API_PORT && backend_pools.contains(&spec.hosted_on.value)) {
        let user = if port == 22 { "sshd" } else { "the back end" };
        adapt.mistake(&spec.port.place, format!("{user} has port {port} on the hosting machines"), "use another port");
    }
    let health_check = HealthCheck::or_default(adapt, spec.health_check, backend_port);
    if let Some(id) = spec.router_id.as_ref().filter(|id| id.value == 0) {
        adapt.mistake(&id.place, "0 is not a router id", "use 1 to 255");
    }
    let allow = sources(adapt, spec.allow);
    if let Some(name) = spec.interface.as_ref().filter(|name| !is_interface(name)) {
        let message = format!("{:?} is not the name of an interface", name.value);
        adapt.mistake(&name.place, message, "write one such as eth1");
    }

    let place = spec.address.place;
    if offer.is_some_and(|offer| offer.networks.contains(&spec.address.value.0.into())) {
        adapt.mistake(&place, "this is the address of a machine", "use a free one, as it moves between machines");
    }
    let IpAddr::V4(address) = spec.address.value.0 else {
        adapt.mistake(&place, "an endpoint's address must be IPv4", "use an IPv4 address");
        return None;
    };
    Some(Frontend {
        address: At { value: address, place },
        port,
        hosted_on: spec.hosted_on.value,
        backend_pools,
        backend_port,
        health_check,
        allow,
        proxy_protocol: spec.proxy_protocol,
        router_id: spec.router_id.map_or(address.octets()[3].max(1), |id| id.value),
        interface: spec.interface.map(|name| name.value),
    })
}

pub(super) fn is_interface(name: &str) -> bool {
    (1..16).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

pub(super) fn clash(new: &Frontend, name: &Name, other: &Frontend) -> Option<(String, &'static str)> {
    let (same_pool, same_id) = (new.hosted_on == other.hosted_on, new.router_id == other.router_id);
    let (difference, suggestion) = match new.address == other.address {
        true if new.port == other.port => ("this address and port too", "change one of them"),
        true if !same_pool => ("this address on another pool", "give both the same `hostedOn`"),
        true if !same_id => ("this address with another router id", "give both the same `routerId`"),
        true if new.interface != other.interface => ("this address on another interface", "give both the same one"),
        false if same_pool && same_id => ("the same router id for another address", "set `routerId` on one of them"),
        _ => return None,
    };
    Some((format!("the endpoint {name} has {difference}"), suggestion))
}
