//! `LoadBalancer`: HAProxy on each machine of a hosting pool, behind addresses that keepalived moves among them.
//!
//! The balancer has no steps. It asks the hosts stage for files and services, and says which of them carry a new spec.

mod config;
mod health;
mod observe;
mod plan;
mod pool;
mod refusal;
mod revision;
pub mod services;
mod spec;

use std::collections::BTreeMap;

use orbiter_engine::model::ProviderOffer;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::tree::Adapt;
use schemars::JsonSchema;
use serde::Deserialize;

pub use observe::{Addresses, facts_request};
pub use plan::BalancerDecision;
pub use refusal::{RefusedEdit, api_endpoints};
pub use revision::{Revisions, dropped_allow_list};
pub use spec::{API_PORT, BackendSpec, Frontend, HealthCheck};

use self::services::{ServiceAddresses, ServicesSpec};
use self::spec::{EndpointSpec, check, clash};

/// The provider's key for this child.
pub const KEY: &str = "loadBalancer";

const HAPROXY: &str = "orbiter-haproxy";
const KEEPALIVED: &str = "orbiter-keepalived";
const HAPROXY_CONFIG: &str = "/etc/orbiter/balancer/haproxy.cfg";
const KEEPALIVED_CONFIG: &str = "/etc/orbiter/balancer/keepalived.conf";
const HAPROXY_UNIT: &str = "/etc/systemd/system/orbiter-haproxy.service";
const KEEPALIVED_UNIT: &str = "/etc/systemd/system/orbiter-keepalived.service";

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BalancerSpec {
    /// By name.
    #[serde(default)]
    endpoints: BTreeMap<Name, EndpointSpec>,
    /// Addresses for a cluster's Services of type LoadBalancer.
    services: Option<ServicesSpec>,
}

/// The checked spec.
pub struct Balancer {
    path: TreePath,
    pub destroy: bool,
    pub frontends: BTreeMap<Name, Frontend>,
    pub services: Option<ServiceAddresses>,
}

/// `offer` is `None` if the provider's spec has too many mistakes to check against.
pub fn adapt(adapt: &mut Adapt<'_>, offer: Option<&ProviderOffer>) -> Option<Balancer> {
    let spec: BalancerSpec = adapt.spec()?;
    let mut frontends = BTreeMap::new();
    for (name, endpoint) in spec.endpoints {
        let Some(frontend) = check(adapt, endpoint, offer) else { continue };
        if let Some((message, suggestion)) = frontends.iter().find_map(|(name, other)| clash(&frontend, name, other)) {
            adapt.mistake(&frontend.address.place, message, suggestion);
        }
        frontends.insert(name, frontend);
    }
    let services = spec.services.map(|services| services.check(adapt, offer, &frontends));
    Some(Balancer { path: adapt.path().clone(), destroy: adapt.flags().destroy, frontends, services })
}
