//! `GceProvider`: Google Compute Engine, through its REST API.
//!
//! Not every resource takes labels, so Orbiter's tags are in each resource's description, as JSON.

mod api;
mod auth;
mod leftovers;
mod observe;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;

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

pub(crate) const PROFILE: CloudProfile = CloudProfile {
    name: "GCE",
    lacks: &["instanceProfile", "profile", "revertAfter"],
    region_of: |zone| zone.rsplit_once('-').filter(|(_, letter)| letter.len() == 1).map(|(region, _)| region),
    region_label: |region| region,
    example_zone: "europe-west6-a",
    tags: TagRules {
        accepts: |key, value| {
            let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '_';
            key.starts_with(|c: char| c.is_ascii_lowercase())
                && [key, value].iter().all(|text| text.len() <= LONGEST_NAME && text.chars().all(is_plain))
        },
        advice: "use up to 63 small letters, digits, - and _, and start a key with a letter",
    },
    unreported_drain: None,
    filters_on_hosts: false,
    drops_foreign_sources: true,
    driver: |region, credentials| Arc::new(Gce { api: api::GceApi::new(&region, credentials), region }),
};

const LONGEST_NAME: usize = 63;

static NETWORK: ResourceKind = ResourceKind::new(0, "network", Tier::Network, "global/networks");
static SUBNET: ResourceKind = ResourceKind::new(1, "subnet", Tier::Network, "regions/REGION/subnetworks");
static NAT_ADDRESS: ResourceKind = ResourceKind::new(1, "NAT address", Tier::Network, "regions/REGION/addresses");
static ROUTER: ResourceKind = ResourceKind::new(2, "router", Tier::Network, "regions/REGION/routers");
static ADDRESS: ResourceKind = ResourceKind::new(3, "address", Tier::Address, "global/addresses");
static CHECK: ResourceKind = ResourceKind::new(3, "health check", Tier::Balancer, "global/healthChecks");
static POLICY: ResourceKind =
    ResourceKind::new(3, "security policy", Tier::Balancer, "global/securityPolicies").watching(&["rules"]);
static GROUP: ResourceKind = ResourceKind::new(3, "endpoint group", Tier::Balancer, "aggregated/networkEndpointGroups");
static MEMBER: ResourceKind = ResourceKind::new(4, "back end", Tier::Member, "NetworkEndpoints");
static SERVICE: ResourceKind = ResourceKind::new(5, "backend service", Tier::Balancer, "global/backendServices")
    .watching(&["backends", "connectionDraining"]);
/// The link from a backend service to its security policy, which only a separate call can set.
static GUARD: ResourceKind =
    ResourceKind::new(6, "allow list", Tier::Balancer, "setSecurityPolicy").watching(&["securityPolicy"]);
static PROXY: ResourceKind = ResourceKind::new(7, "proxy", Tier::Balancer, "global/targetTcpProxies");
static FORWARD: ResourceKind =
    ResourceKind::new(8, "forwarding rule", Tier::Balancer, "global/forwardingRules").watching(&["target"]);
static FIREWALL: ResourceKind = ResourceKind::new(9, "firewall rule", Tier::Rule, "global/firewalls").watching(&[
    "allowed",
    "sourceRanges",
    "targetTags",
]);

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Provider>> {
    cloud::adapt(adapt, &PROFILE)
}

struct Gce {
    region: Arc<Region>,
    api: api::GceApi,
}

impl Gce {
    /// A resource's path in the API, which is also how other resources refer to it.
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

    /// Calls a method of the resource that the body's field `on` names.
    async fn call_method(&self, method: &str, body: &Value) -> CloudResult<()> {
        let mut body = body.clone();
        let on = body.as_object_mut().and_then(|fields| fields.remove("on")).unwrap_or_default();
        self.api.change(Method::POST, &format!("{}/{method}", on.as_str().unwrap_or_default()), Some(&body)).await
    }

    /// A rule's priority is a digest of its ranges. New rules are added first, so no source that stays is shut out.
    async fn replace_rules(&self, policy: &CloudResource, body: &Value) -> CloudResult<()> {
        let [old, new] = [&policy.body, body].map(|it| it["rules"].as_array().map(Vec::as_slice).unwrap_or_default());
        let find = |rules: &[Value], rule: &Value| rules.iter().any(|it| it["priority"] == rule["priority"]);
        for rule in new.iter().filter(|rule| !find(old, rule)) {
            self.api.change_rules(&format!("{}/addRule", policy.id), None, Some(rule)).await?;
        }
        for rule in old.iter().filter(|rule| !find(new, rule)) {
            self.api.change_rules(&format!("{}/removeRule", policy.id), Some(&rule["priority"]), None).await?;
        }
        let is_edited = |rule: &&Value| {
            let is_same = |it: &Value| it["action"] == rule["action"] && it["match"] == rule["match"];
            old.iter().any(|it| it["priority"] == rule["priority"] && !is_same(it))
        };
        for rule in new.iter().filter(is_edited) {
            self.api.change_rules(&format!("{}/patchRule", policy.id), Some(&rule["priority"]), Some(rule)).await?;
        }
        Ok(())
    }
}

/// The cloud controller aims its firewall rules at a network tag that the instance's name starts with.
fn provider_tag(scope: &TagScope) -> String {
    scope.prefix().trim_end_matches('-').to_owned()
}

/// The network tag by which firewall rules find a pool's machines.
fn pool_tag(scope: &TagScope, pool: &orbiter_engine::names::Name) -> String {
    scope.name(pool.as_str(), LONGEST_NAME)
}

#[async_trait]
impl CloudDriver for Gce {
    fn lay_out(&self, scope: &TagScope, needs: &CloudNeeds, layout: &mut Layout<'_>) {
        plan::lay_out(self, scope, needs, layout);
    }

    async fn servers(&self, scope: &TagScope, known: &BTreeMap<String, String>) -> CloudResult<Listed<Server>> {
        observe::servers(self, scope, known).await
    }

    /// Google's cloud controller finds the instances of a load balancer by their Nodes' names.
    fn instance(&self, server: &Server) -> CloudInstance {
        let provider_id = format!("gce://{}/{}/{}", self.region.project, server.zone, server.handle);
        CloudInstance { provider_id, node_name: Some(server.handle.clone()), ..CloudInstance::default() }
    }

    async fn host_keys(&self, server: &Server) -> CloudResult<String> {
        observe::host_keys(self, server).await
    }

    async fn launch(
        &self,
        scope: &TagScope,
        request: &CreateRequest,
        found: &CloudResources,
    ) -> CloudResult<Option<String>> {
        let CreateRequest { tags: machine, zone, shape, user, public_key, .. } = request;
        let subnet = self.existing_subnet(zone).or_else(|| Some(found.get(&SUBNET.key(MAIN))?.id.clone()));
        let tags = scope.machine_tags(machine);
        // The labels serve only the console and the bill. A label's value takes no dot.
        let labels = tags.iter().map(|(key, value)| (key.clone(), value.replace('.', "_")));
        let labels: Tags = labels.chain(self.region.tags.clone()).collect();
        let metadata = [
            ("ssh-keys", format!("{user}:{public_key}")),
            ("enable-guest-attributes", "TRUE".to_owned()),
            // With OS Login, the guest agent would ignore the key.
            ("enable-oslogin", "FALSE".to_owned()),
            // The guest agent would give root to every SSH key in the project's metadata.
            ("block-project-ssh-keys", "TRUE".to_owned()),
        ];
        let disk = json!({
            "sourceImage": shape.image,
            "diskSizeGb": shape.disk_gb.to_string(),
            "diskType": format!("zones/{zone}/diskTypes/{}", shape.disk_type.as_deref().unwrap_or("pd-balanced")),
            "labels": labels,
        });
        let account = |email| json!({"email": email, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]});
        let public = (!shape.is_private).then(|| json!({"type": "ONE_TO_ONE_NAT"}));
        let mut body = json!({
            "name": scope.name(machine.name.as_str(), LONGEST_NAME),
            "description": json!(tags).to_string(),
            "labels": labels,
            "machineType": format!("zones/{zone}/machineTypes/{}", shape.size),
            "tags": {"items": [pool_tag(scope, &machine.pool), provider_tag(scope)]},
            "metadata": {"items": metadata.map(|(key, value)| json!({"key": key, "value": value}))},
            "disks": [{"boot": true, "autoDelete": true, "initializeParams": disk}],
            "networkInterfaces": [{"subnetwork": subnet, "accessConfigs": public.as_slice()}],
            "serviceAccounts": shape.identity.as_ref().map(account).as_slice(),
        });
        if shape.spot {
            body["scheduling"] = json!({"provisioningModel": "SPOT", "instanceTerminationAction": "STOP"});
        }
        self.api.change(Method::POST, &self.link(&format!("zones/{zone}/instances")), Some(&body)).await?;
        Ok(None)
    }

    async fn start(&self, server: &Server) -> CloudResult<()> {
        let path = self.path_of(server);
        let is_suspended = self.api.call(Method::GET, &path, &[], None).await?["status"] == "SUSPENDED";
        self.api.change(Method::POST, &format!("{path}/{}", if is_suspended { "resume" } else { "start" }), None).await
    }

    async fn terminate(&self, server: &Server) -> CloudResult<()> {
        self.api.change(Method::DELETE, &self.path_of(server), None).await
    }

    async fn resources(&self, scope: &TagScope) -> CloudResult<Listed<CloudResource>> {
        observe::resources(self, scope).await
    }

    async fn create(&self, scope: &TagScope, key: &ResourceKey, body: &Value) -> CloudResult<()> {
        let collection = match key.name.rsplit_once('/') {
            _ if *key.kind == MEMBER => return self.call_method(&format!("attach{}", MEMBER.api), body).await,
            _ if *key.kind == GUARD => return self.call_method(GUARD.api, body).await,
            Some((_, zone)) if *key.kind == GROUP => GROUP.api.replace("aggregated", &format!("zones/{zone}")),
            _ => key.kind.api.to_owned(),
        };
        let mut body = body.clone();
        body["name"] = scope.name(&key.name, LONGEST_NAME).into();
        body["description"] = json!(scope.tags(&key.name)).to_string().into();
        self.api.change(Method::POST, &self.link(&collection), Some(&body)).await
    }

    async fn update(&self, resource: &CloudResource, body: &Value) -> CloudResult<()> {
        let kind = resource.key.kind;
        let mut changed = kind.watched_in(body);
        if *kind == GUARD {
            return self.call_method(GUARD.api, body).await;
        } else if *kind == POLICY {
            return self.replace_rules(resource, body).await;
        } else if *kind == FORWARD {
            return self.api.change(Method::POST, &format!("{}/setTarget", resource.id), Some(&changed)).await;
        }
        if *kind == FIREWALL {
            changed["name"] = resource.body["name"].clone();
        }
        if let Some(fingerprint) = resource.body.get("fingerprint") {
            changed["fingerprint"] = fingerprint.clone();
        }
        self.api.change(Method::PATCH, &resource.id, Some(&changed)).await
    }

    async fn delete(&self, resource: &CloudResource) -> CloudResult<()> {
        let (method, body) = match resource.key.kind {
            kind if *kind == MEMBER => (format!("detach{}", MEMBER.api), resource.body.clone()),
            kind if *kind == GUARD => (GUARD.api.to_owned(), json!({})),
            _ => return self.api.change(Method::DELETE, &resource.id, None).await,
        };
        self.api.change(Method::POST, &format!("{}/{method}", resource.id), Some(&body)).await
    }

    async fn retag(&self, tagged: &Tagged, change: &TagChange) -> CloudResult<()> {
        for path in &tagged.ids {
            let present = self.api.call(Method::GET, path, &[], None).await?;
            let labels = change.applied_to(&observe::labels_of(&present));
            let body = json!({"labels": labels, "labelFingerprint": present["labelFingerprint"]});
            self.api.change(Method::POST, &format!("{path}/setLabels"), Some(&body)).await?;
        }
        Ok(())
    }

    async fn leftovers(&self, scope: &TagScope) -> CloudResult<Vec<String>> {
        leftovers::list(self, scope).await
    }
}
