//! `CloudscaleProvider`: cloudscale.ch, through its REST API.
//!
//! Names are not unique there and requests carry no id, so a creation that may have arrived is never sent again.

mod api;
mod observe;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use orbiter_engine::kind::Provider;
use orbiter_engine::model::CloudInstance;
use orbiter_engine::tree::Adapt;
use reqwest::Method;
use serde_json::{Value, json};

use crate::cloud::http::CloudResult;
use crate::cloud::{
    self, CloudDriver, CloudNeeds, CloudProfile, CloudResource, CloudResources, CreateRequest, Layout, Listed, MAIN,
    Region, ResourceKey, ResourceKind, Server, TagChange, TagRules, TagScope, Tagged, Tags, Tier,
};

const PROFILE: CloudProfile = CloudProfile {
    name: "cloudscale",
    lacks: &["project", "private", "metadata", "profile", "diskType", "spot", "serviceAccount", "instanceProfile"],
    // A network lies in one zone, so the zone is the place that cannot change.
    region_of: |zone| zone.ends_with(|c: char| c.is_ascii_digit()).then_some(zone),
    region_label: |zone| zone.trim_end_matches(|c: char| c.is_ascii_digit()),
    example_zone: "lpg1",
    tags: TagRules {
        accepts: |key, value| !key.contains(char::is_control) && !value.contains(char::is_control),
        advice: "write it on one line",
    },
    unreported_drain: Some(&MEMBER),
    filters_on_hosts: true,
    drops_foreign_sources: false,
    driver: |region, credentials| Arc::new(Cloudscale { api: api::CloudscaleApi::new(&region, credentials), region }),
};

const LONGEST_NAME: usize = 63;

static NETWORK: ResourceKind = ResourceKind::new(0, "network", Tier::Network, "networks");
static SUBNET: ResourceKind = ResourceKind::new(1, "subnet", Tier::Network, "subnets");
static SERVER_GROUP: ResourceKind = ResourceKind::new(1, "server group", Tier::Network, "server-groups");
static BALANCER: ResourceKind = ResourceKind::new(2, "load balancer", Tier::Balancer, "load-balancers");
static ADDRESS: ResourceKind =
    ResourceKind::new(3, "floating IP", Tier::Address, "floating-ips").watching(&["load_balancer"]);
static POOL: ResourceKind = ResourceKind::new(4, "pool", Tier::Balancer, "load-balancers/pools");
static MONITOR: ResourceKind = ResourceKind::new(5, "health monitor", Tier::Balancer, "load-balancers/health-monitors");
static MEMBER: ResourceKind = ResourceKind::new(6, "back end", Tier::Member, "load-balancers/pools/POOL/members");
static LISTENER: ResourceKind = ResourceKind::new(7, "listener", Tier::Balancer, "load-balancers/listeners")
    .watching(&["allowed_cidrs"])
    .with_fixed(&["pool"]);

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Provider>> {
    cloud::adapt(adapt, &PROFILE)
}

struct Cloudscale {
    region: Arc<Region>,
    api: api::CloudscaleApi,
}

impl Cloudscale {
    fn with_user_tags(&self, tags: Tags) -> Tags {
        tags.into_iter().chain(self.region.tags.clone()).collect()
    }
}

/// The API path of the list that a resource is in.
fn collection(kind: &ResourceKind, body: &Value) -> String {
    kind.api.replace("POOL", body["pool"].as_str().unwrap_or_default())
}

#[async_trait]
impl CloudDriver for Cloudscale {
    fn lay_out(&self, _: &TagScope, needs: &CloudNeeds, layout: &mut Layout<'_>) {
        plan::lay_out(&self.region, needs, layout);
    }

    async fn servers(&self, scope: &TagScope, _: &BTreeMap<String, String>) -> CloudResult<Listed<Server>> {
        observe::servers(&self.api, scope).await.map(Listed::whole)
    }

    fn instance(&self, server: &Server) -> CloudInstance {
        CloudInstance { provider_id: format!("cloudscale://{}", server.id), ..CloudInstance::default() }
    }

    async fn host_keys(&self, server: &Server) -> CloudResult<String> {
        observe::host_keys(&self.api, server).await
    }

    async fn launch(
        &self,
        scope: &TagScope,
        request: &CreateRequest,
        found: &CloudResources,
    ) -> CloudResult<Option<String>> {
        let subnet = plan::existing_subnet(&self.region).or_else(|| Some(found.get(&SUBNET.key(MAIN))?.id.clone()));
        let group = plan::free_places(found, &request.tags.pool).nth(request.position);
        let group = group.context("the pool's server groups are full; run takeoff again")?;
        let body = json!({
            "name": request.tags.name,
            "zone": request.zone,
            "flavor": request.shape.size,
            "image": request.shape.image,
            "volume_size_gb": request.shape.disk_gb,
            "interfaces": [{"network": "public"}, {"addresses": [{"subnet": subnet}]}],
            "server_groups": [group.id],
            "use_ipv6": false,
            "ssh_keys": [request.public_key],
            "user_data": request.user_data(),
            "tags": self.with_user_tags(scope.machine_tags(&request.tags)),
        });
        self.api.create("servers", &body).await.map(|()| None)
    }

    async fn start(&self, server: &Server) -> CloudResult<()> {
        self.api.change(Method::POST, &format!("servers/{}/start", server.id), Some(&json!({}))).await
    }

    async fn terminate(&self, server: &Server) -> CloudResult<()> {
        self.api.change(Method::DELETE, &format!("servers/{}", server.id), None).await
    }

    async fn resources(&self, scope: &TagScope) -> CloudResult<Listed<CloudResource>> {
        observe::resources(&self.api, scope).await.map(Listed::whole)
    }

    async fn create(&self, scope: &TagScope, key: &ResourceKey, body: &Value) -> CloudResult<()> {
        let (path, mut body) = (collection(key.kind, body), body.clone());
        body["tags"] = json!(self.with_user_tags(scope.tags(&key.name)));
        if ![&SUBNET, &ADDRESS, &MONITOR].contains(&key.kind) {
            body["name"] = scope.name(&key.name, LONGEST_NAME).into();
        }
        if *key.kind == MEMBER
            && let Some(fields) = body.as_object_mut()
        {
            fields.remove("pool");
        }
        self.api.create(&path, &body).await
    }

    async fn update(&self, resource: &CloudResource, body: &Value) -> CloudResult<()> {
        let changed = resource.key.kind.watched_in(body);
        self.api.change(Method::PATCH, &format!("{}/{}", resource.key.kind.api, resource.id), Some(&changed)).await
    }

    async fn delete(&self, resource: &CloudResource) -> CloudResult<()> {
        let path = format!("{}/{}", collection(resource.key.kind, &resource.body), resource.id);
        self.api.change(Method::DELETE, &path, None).await
    }

    async fn retag(&self, tagged: &Tagged, change: &TagChange) -> CloudResult<()> {
        for path in &tagged.ids {
            self.api.change(Method::PATCH, path, Some(&json!({"tags": change.applied_to(&tagged.tags)}))).await?;
        }
        Ok(())
    }

    async fn leftovers(&self, _: &TagScope) -> CloudResult<Vec<String>> {
        observe::leftovers(&self.api, &self.region.name).await
    }
}
