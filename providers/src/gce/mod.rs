//! `GceProvider`: Google Compute Engine, through its REST API.
//!
//! Not every resource takes labels, so our tags are in each one's description, as JSON.

mod api;
mod auth;
mod ensure;
mod observe;
mod plan;

use std::sync::Arc;

use async_trait::async_trait;
use orbiter_engine::kind::Provider;
use orbiter_engine::tree::Adapt;
use serde_json::Value;

use crate::cloud::{self, Dialect, Driver, Key, Kind, Layout, Needs, Order, Part, Parts, Region, Scope, Server, Tier};

pub(crate) const DIALECT: Dialect = Dialect {
    name: "GCE",
    lacks: &["instanceProfile", "revertAfter"],
    region_of: |zone| zone.rsplit_once('-').filter(|(_, letter)| letter.len() == 1).map(|(region, _)| region),
    example_zone: "europe-west6-a",
    filters_on_hosts: false,
    driver: |region, credentials| Arc::new(Gce { api: api::Api::new(&region, credentials), region }),
};

const LONGEST_NAME: usize = 63;

static NETWORK: Kind = Kind::new(0, "network", Tier::Network, "global/networks");
static SUBNET: Kind = Kind::new(1, "subnet", Tier::Network, "regions/REGION/subnetworks");
static NAT_ADDRESS: Kind = Kind::new(1, "NAT address", Tier::Network, "regions/REGION/addresses");
static ROUTER: Kind = Kind::new(2, "router", Tier::Network, "regions/REGION/routers");
static ADDRESS: Kind = Kind::new(3, "address", Tier::Address, "global/addresses");
static CHECK: Kind = Kind::new(3, "health check", Tier::Balancer, "global/healthChecks");
static POLICY: Kind = Kind::new(3, "security policy", Tier::Balancer, "global/securityPolicies");
static GROUP: Kind = Kind::new(3, "endpoint group", Tier::Balancer, "aggregated/networkEndpointGroups");
static MEMBER: Kind = Kind::new(4, "back end", Tier::Member, "NetworkEndpoints");
static SERVICE: Kind =
    Kind::new(5, "backend service", Tier::Balancer, "global/backendServices").watching(&["backends"]);
/// That a backend service has a policy, which only a call of its own can set.
static GUARD: Kind = Kind::new(6, "allow list", Tier::Balancer, "setSecurityPolicy").watching(&["securityPolicy"]);
static PROXY: Kind = Kind::new(7, "proxy", Tier::Balancer, "global/targetTcpProxies");
static FORWARD: Kind = Kind::new(8, "forwarding rule", Tier::Balancer, "global/forwardingRules").watching(&["target"]);
static FIREWALL: Kind =
    Kind::new(9, "firewall rule", Tier::Rule, "global/firewalls").watching(&["allowed", "sourceRanges", "targetTags"]);

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Provider>> {
    cloud::adapt(adapt, &DIALECT)
}

struct Gce {
    region: Arc<Region>,
    api: api::Api,
}

impl Gce {
    /// How resources refer to one another, which is also their path in the API.
    fn link(&self, path: &str) -> String {
        format!("projects/{}/{}", self.region.project, path.replace("REGION", &self.region.name))
    }

    fn path_of(&self, server: &Server) -> String {
        self.link(&format!("zones/{}/instances/{}", server.zone, server.handle))
    }

    fn existing_network(&self) -> Option<String> {
        self.region.existing.as_ref().map(|network| self.link(&format!("global/networks/{}", network.id)))
    }

    fn existing_subnet(&self, zone: &str) -> Option<String> {
        let subnet = self.region.existing.as_ref()?.subnets.get(zone)?;
        Some(self.link(&format!("regions/REGION/subnetworks/{subnet}")))
    }
}

/// The network tag by which firewall rules find a pool's machines.
fn pool_tag(scope: &Scope, pool: &orbiter_engine::names::Name) -> String {
    scope.name(pool.as_str(), LONGEST_NAME)
}

#[async_trait]
impl Driver for Gce {
    fn lay_out(&self, scope: &Scope, needs: &Needs, layout: &mut Layout<'_>) {
        plan::lay_out(self, scope, needs, layout);
    }

    async fn servers(&self, scope: &Scope) -> anyhow::Result<Vec<Server>> {
        observe::servers(self, scope).await
    }

    async fn host_keys(&self, server: &Server) -> anyhow::Result<String> {
        observe::host_keys(self, server).await
    }

    async fn launch(&self, scope: &Scope, order: &Order, parts: &Parts) -> anyhow::Result<()> {
        ensure::launch(self, scope, order, parts).await
    }

    async fn start(&self, server: &Server) -> anyhow::Result<()> {
        ensure::start(self, server).await
    }

    async fn terminate(&self, server: &Server) -> anyhow::Result<()> {
        self.api.change(reqwest::Method::DELETE, &self.path_of(server), None).await
    }

    async fn parts(&self, scope: &Scope) -> anyhow::Result<Vec<Part>> {
        observe::parts(self, scope).await
    }

    async fn create(&self, scope: &Scope, key: &Key, body: &Value) -> anyhow::Result<()> {
        ensure::create(self, scope, key, body).await
    }

    async fn update(&self, part: &Part, body: &Value) -> anyhow::Result<()> {
        ensure::update(self, part, body).await
    }

    async fn delete(&self, part: &Part) -> anyhow::Result<()> {
        ensure::delete(self, part).await
    }
}
