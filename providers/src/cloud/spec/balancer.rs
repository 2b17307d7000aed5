//! A cloud provider's `LoadBalancer`: endpoints whose addresses the cloud hands out and serves.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;
use orbiter_engine::model::{Endpoint, ProviderOffer};
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CloudProfile, ipv4_only};
use crate::balancer::{self, BackendSpec, HealthCheck};
use crate::spec::{IpNetwork, Port, keep_null, sources};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CloudBalancerSpec {
    /// By name.
    endpoints: BTreeMap<Name, CloudEndpointSpec>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct CloudEndpointSpec {
    /// Endpoints with the same name here share one public address. Default: the endpoint's name.
    address_name: Option<Name>,
    /// The TCP port that clients connect to.
    port: At<Port>,
    /// Where connections go.
    backend: BackendSpec,
    /// Default: HTTPS on /readyz for back-end port 6443, else a TCP connection.
    health_check: Option<At<HealthCheck>>,
    /// The networks that may connect, beside the provider's machines. Default: all.
    #[serde(default, deserialize_with = "keep_null")]
    allow: Option<At<OneOrMany<IpNetwork>>>,
    /// GCE and cloudscale: tells the back ends the client's address, in a PROXY protocol v1 header.
    proxy_protocol: Option<At<bool>>,
}

/// One checked endpoint.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CloudFrontend {
    pub address: Name,
    pub port: u16,
    pub backend_pools: BTreeSet<Name>,
    pub backend_port: u16,
    pub check: HealthCheck,
    pub allow: Option<Vec<Ipv4Net>>,
    pub proxy_protocol: bool,
}

pub type Frontends = BTreeMap<Name, CloudFrontend>;

impl CloudFrontend {
    pub fn at(&self, address: String) -> Endpoint {
        let backend_pools = self.backend_pools.clone();
        Endpoint { address, port: self.port, backend_port: self.backend_port, backend_pools }
    }
}

/// Returns the endpoints, and whether the balancer is to be destroyed.
pub fn read(adapt: &mut Adapt<'_>, profile: &CloudProfile, offer: &ProviderOffer) -> (Frontends, bool) {
    let (offer, provider_stays) = (adapt.is_whole().then_some(offer), !adapt.flags().destroy);
    let frontends = adapt.child(balancer::KEY, "LoadBalancer", |child| {
        let frontends = check(child, profile, offer)?;
        // A cluster that is destroyed along with the provider still names its endpoint.
        let destroy = child.flags().destroy;
        Some((if destroy && provider_stays { BTreeMap::new() } else { frontends }, destroy))
    });
    frontends.unwrap_or_default()
}

fn check(adapt: &mut Adapt<'_>, profile: &CloudProfile, offer: Option<&ProviderOffer>) -> Option<Frontends> {
    let mut frontends = Frontends::new();
    for (name, spec) in adapt.spec::<CloudBalancerSpec>()?.endpoints {
        let (address, port) = (spec.address_name.unwrap_or_else(|| name.clone()), spec.port.0);
        if let Some((other, _)) = frontends.iter().find(|(_, other)| other.address == address && other.port == port) {
            adapt.mistake(&spec.port.place, format!("the endpoint {other} has this address and port"), "change one");
        }
        let place = spec.allow.as_ref().map(|allow| allow.place.clone()).unwrap_or_default();
        let frontend = CloudFrontend {
            address,
            port,
            backend_pools: spec.backend.known_pools(adapt, offer),
            backend_port: spec.backend.port.0,
            check: HealthCheck::or_default(adapt, spec.health_check, spec.backend.port.0),
            allow: sources(adapt, spec.allow).map(|allow| ipv4_only(adapt, &place, &allow)),
            proxy_protocol: profile.optional(adapt, "proxyProtocol", spec.proxy_protocol).unwrap_or(false),
        };
        frontends.insert(name, frontend);
    }
    Some(frontends)
}
