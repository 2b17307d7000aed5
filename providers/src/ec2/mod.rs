//! `Ec2Provider`: Amazon EC2 and its network load balancers, through their query APIs.
//!
//! Tags are set by the call that creates a resource, so no resource is ever without them.

mod api;
mod auth;
mod controllers;
mod instances;
mod observe;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use orbiter_engine::kind::Provider;
use orbiter_engine::model::CloudInstance;
use orbiter_engine::tree::Adapt;
use serde_json::{Value, json};

use self::api::{AwsService, Ec2Api, items};
use crate::cloud::http::{CloudErrorKind, CloudResult, request_id};
use crate::cloud::{
    self, CloudDriver, CloudNeeds, CloudProfile, CloudResource, CloudResources, CreateRequest, Layout, Listed, MAIN,
    Region, ResourceKey, ResourceKind, Server, TagChange, TagRules, TagScope, Tagged, Tags, Tier,
};

const PROFILE: CloudProfile = CloudProfile {
    name: "EC2",
    lacks: &["project", "serviceAccount", "proxyProtocol", "revertAfter"],
    region_of: |zone| zone.strip_suffix(plan::ZONE_LETTERS).filter(|it| it.ends_with(|c: char| c.is_ascii_digit())),
    region_label: |region| region,
    example_zone: "eu-central-1a",
    tags: TagRules {
        accepts: |key, value| {
            let is_plain = |text: &str| text.chars().all(|c| c.is_alphanumeric() || " +-=._:/@".contains(c));
            let fits = |text: &str, longest| is_plain(text) && text.trim() == text && text.chars().count() <= longest;
            fits(key, 128) && fits(value, 256) && !key.to_lowercase().starts_with("aws:")
        },
        advice: "use letters, digits, inner spaces and +-=._:/@, up to 128 in a key and 256 in a value, and no aws: prefix",
    },
    unreported_drain: None,
    filters_on_hosts: false,
    drops_foreign_sources: true,
    driver: |region, credentials| Arc::new(Ec2 { api: Ec2Api::new(region.clone(), credentials), region }),
};

static VPC: ResourceKind = ResourceKind::new(0, "VPC", Tier::Network, "Vpc");
static GATEWAY: ResourceKind = ResourceKind::new(1, "internet gateway", Tier::Network, "InternetGateway");
static SUBNET: ResourceKind = ResourceKind::new(1, "subnet", Tier::Network, "Subnet");
static TABLE: ResourceKind = ResourceKind::new(1, "route table", Tier::Network, "RouteTable");
static GROUP: ResourceKind = ResourceKind::new(1, "security group", Tier::Network, "SecurityGroup");
static NAT_ADDRESS: ResourceKind = ResourceKind::new(2, "NAT address", Tier::Network, "Address");
static ATTACHMENT: ResourceKind = ResourceKind::new(3, "gateway attachment", Tier::Network, "InternetGateway");
static NAT: ResourceKind = ResourceKind::new(4, "NAT gateway", Tier::Network, "NatGateway");
static ROUTE: ResourceKind = ResourceKind::new(5, "default route", Tier::Network, "Route").watching(&["NatGatewayId"]);
static ASSOCIATION: ResourceKind =
    ResourceKind::new(6, "route association", Tier::Network, "RouteTable").watching(&["RouteTableId"]);
static BALANCER: ResourceKind =
    ResourceKind::new(6, "load balancer", Tier::Address, "LoadBalancer").watching(&["Subnets"]);
static TARGETS: ResourceKind = ResourceKind::new(6, "target group", Tier::Balancer, "TargetGroup");
/// Stands for a load balancer's attribute, and exists while that is on.
static CROSS_ZONE: ResourceKind =
    ResourceKind::new(7, "cross-zone balancing", Tier::Balancer, "LoadBalancerAttributes");
static MEMBER: ResourceKind = ResourceKind::new(7, "back end", Tier::Member, "Targets");
static LISTENER: ResourceKind =
    ResourceKind::new(8, "listener", Tier::Balancer, "Listener").watching(&["DefaultActions"]);
static RULE: ResourceKind = ResourceKind::new(9, "firewall rule", Tier::Rule, "SecurityGroupIngress");

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<dyn Provider>> {
    cloud::adapt(adapt, &PROFILE)
}

struct Ec2 {
    region: Arc<Region>,
    api: Ec2Api,
}

/// The key includes every field of the rule, so a rule is replaced and never updated. `-1` is all protocols.
fn rule_key(group: &str, protocol: &str, ports: Option<(&str, &str)>, source: &str) -> ResourceKey {
    match ports {
        Some((first, last)) if protocol != "-1" => RULE.key(format!("{group} {protocol} {first}-{last} from {source}")),
        _ => RULE.key(format!("{group} {} from {source}", protocol.replace("-1", "all"))),
    }
}

#[async_trait]
impl CloudDriver for Ec2 {
    fn lay_out(&self, scope: &TagScope, needs: &CloudNeeds, layout: &mut Layout<'_>) {
        plan::lay_out(&self.region, scope, needs, layout);
    }

    async fn servers(&self, scope: &TagScope, known: &BTreeMap<String, String>) -> CloudResult<Listed<Server>> {
        instances::list(&self.api, scope, known).await
    }

    fn instance(&self, server: &Server) -> CloudInstance {
        CloudInstance { provider_id: format!("aws:///{}/{}", server.zone, server.id), ..CloudInstance::default() }
    }

    async fn host_keys(&self, server: &Server) -> CloudResult<String> {
        instances::host_keys(&self.api, server).await
    }

    async fn launch(
        &self,
        scope: &TagScope,
        request: &CreateRequest,
        found: &CloudResources,
    ) -> CloudResult<Option<String>> {
        let CreateRequest { tags: machine, zone, shape, .. } = request;
        let images = self.api.call(AwsService::Ec2, "DescribeImages", &json!({"ImageId": [shape.image]})).await;
        // Drop the error's kind, so that the journal does not take this failure for a machine that may exist.
        let images = images.map_err(|error| anyhow!("{:#}", anyhow!(error)))?;
        let device = items(&images["imagesSet"]).first().and_then(|image| image["rootDeviceName"].as_str());
        let device =
            device.with_context(|| format!("there is no image {}; name an AMI of this region", shape.image))?;

        let id = |key: ResourceKey| found.get(&key).map(|resource| &resource.id);
        let existing = self.region.existing.as_ref().and_then(|network| network.subnets.get(zone));
        let interface = json!({
            "DeviceIndex": 0,
            "SubnetId": existing.or_else(|| id(plan::subnet_key(zone, shape.is_private))),
            "SecurityGroupId": [id(plan::pool_group(&machine.pool))],
            "AssociatePublicIpAddress": !shape.is_private,
        });
        let disk = json!({
            "VolumeSize": shape.disk_gb,
            "VolumeType": shape.disk_type.as_deref().unwrap_or("gp3"),
            "DeleteOnTermination": true,
            "Encrypted": true,
        });
        let tags = self.new_tags(scope, None, machine.name.as_str(), scope.machine_tags(machine));
        let profile = |name: &String| json!({if name.starts_with("arn:") { "Arn" } else { "Name" }: name});
        let parameters = json!({
            "ClientToken": request_id(),
            "MinCount": 1,
            "MaxCount": 1,
            "ImageId": shape.image,
            "InstanceType": shape.size,
            "NetworkInterface": [interface],
            "BlockDeviceMapping": [{"DeviceName": device, "Ebs": disk}],
            "UserData": STANDARD.encode(request.user_data()),
            // Some images default to two hops, with which any pod gets the instance profile's credentials.
            "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
            "IamInstanceProfile": shape.identity.as_ref().map(profile),
            "InstanceMarketOptions": shape.spot.then(|| json!({"MarketType": "spot"})),
            "TagSpecification": (["instance", "volume"].map(|kind| json!({"ResourceType": kind, "Tag": tags}))),
        });
        let reply = self.api.call(AwsService::Ec2, "RunInstances", &parameters).await?;
        Ok(reply["instancesSet"][0]["instanceId"].as_str().map(str::to_owned))
    }

    async fn start(&self, server: &Server) -> CloudResult<()> {
        self.api.call(AwsService::Ec2, "StartInstances", &json!({"InstanceId": [server.id]})).await.map(drop)
    }

    async fn terminate(&self, server: &Server) -> CloudResult<()> {
        self.api.call(AwsService::Ec2, "TerminateInstances", &json!({"InstanceId": [server.id]})).await.map(drop)
    }

    async fn resources(&self, scope: &TagScope) -> CloudResult<Listed<CloudResource>> {
        let (network, balancers) =
            futures::try_join!(observe::network(&self.api, scope), observe::balancers(&self.api, scope))?;
        Ok(Listed::whole([network, balancers].concat()))
    }

    async fn create(&self, scope: &TagScope, key: &ResourceKey, body: &Value) -> CloudResult<()> {
        let ((verb, _, resource_type), mut body) = (verbs(key.kind), body.clone());
        let tags = self.new_tags(scope, Some(key), &key.name, scope.tags(&key.name));
        if let Some(resource_type) = resource_type {
            body["TagSpecification"] = json!([{"ResourceType": resource_type, "Tag": tags}]);
        } else if [&BALANCER, &TARGETS, &LISTENER].contains(&key.kind) {
            body["Tags"] = tags;
        }
        let Err(error) = self.api.call(service(key.kind), &format!("{verb}{}", key.kind.api), &body).await else {
            return Ok(());
        };
        // AWS takes two rules that differ only in their description for the same.
        if error.kind() == Some(CloudErrorKind::Duplicate) {
            let mark = plan::RULE_MARK;
            return Err(anyhow!("someone else has made the same rule; delete it, or describe it as `{mark}`").into());
        }
        Err(error)
    }

    async fn update(&self, resource: &CloudResource, body: &Value) -> CloudResult<()> {
        let (kind, mut parameters) = (resource.key.kind, resource.body.clone());
        for field in kind.watched {
            parameters[field] = body[field].clone();
        }
        let (action, parameters) = match kind {
            _ if *kind == BALANCER => ("SetSubnets", &parameters),
            _ if *kind == LISTENER => ("ModifyListener", &parameters),
            _ if *kind == ASSOCIATION => ("ReplaceRouteTableAssociation", &parameters),
            _ => ("ReplaceRoute", body),
        };
        self.api.call(service(kind), action, parameters).await.map(drop)
    }

    async fn delete(&self, resource: &CloudResource) -> CloudResult<()> {
        let (kind, mut parameters) = (resource.key.kind, resource.body.clone());
        for field in kind.watched {
            parameters[field] = Value::Null;
        }
        let action = format!("{}{}", verbs(kind).1, kind.api);
        let Err(error) = self.api.call(service(kind), &action, &parameters).await else { return Ok(()) };
        let filters = [(&VPC, "vpc-id"), (&SUBNET, "subnet-id"), (&GROUP, "group-id")];
        if error.kind() == Some(CloudErrorKind::Busy)
            && let Some((_, by)) = filters.into_iter().find(|(other, _)| *other == kind)
            && let Ok(occupants) = observe::occupants(&self.api, by, &resource.id).await
            && !occupants.is_empty()
        {
            let occupants = occupants.join(", ");
            let next_step = "delete what a cloud controller or someone else has left there";
            return Err(anyhow!("it is used by {occupants}; {next_step}").into());
        }
        Err(error)
    }

    fn controller_tags(&self, scope: &TagScope, key: Option<&ResourceKey>, present: &Tags) -> Tags {
        controllers::tags(scope, key, present)
    }

    async fn retag(&self, tagged: &Tagged, change: &TagChange) -> CloudResult<()> {
        let (ids, tags) = (&tagged.ids, tag_list(&change.set));
        let (service, set, remove) = if ids.iter().any(|id| id.starts_with("arn:")) {
            let remove = ("RemoveTags", json!({"ResourceArns": ids, "TagKeys": change.remove}));
            (AwsService::Balancing, ("AddTags", json!({"ResourceArns": ids, "Tags": tags})), remove)
        } else {
            let keys: Value = change.remove.iter().map(|key| json!({"Key": key})).collect();
            let remove = ("DeleteTags", json!({"ResourceId": ids, "Tag": keys}));
            (AwsService::Ec2, ("CreateTags", json!({"ResourceId": ids, "Tag": tags})), remove)
        };
        // Without any key, DeleteTags would delete all tags.
        if !change.remove.is_empty() {
            self.api.call(service, remove.0, &remove.1).await?;
        }
        if !change.set.is_empty() {
            self.api.call(service, set.0, &set.1).await?;
        }
        Ok(())
    }

    async fn leftovers(&self, scope: &TagScope) -> CloudResult<Vec<String>> {
        controllers::leftovers(&self.api, scope, &self.region.tags).await
    }
}

impl Ec2 {
    /// All tags of a new resource, or of a new machine if `key` is `None`.
    fn new_tags(&self, scope: &TagScope, key: Option<&ResourceKey>, name: &str, mut tags: Tags) -> Value {
        tags.extend(self.region.tags.clone());
        tags.extend(controllers::tags(scope, key, &tags));
        tags.insert("Name".to_owned(), format!("{} {name}", scope.owner.name));
        tag_list(&tags)
    }
}

fn tag_list(tags: &Tags) -> Value {
    tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect()
}

fn service(kind: &ResourceKind) -> AwsService {
    if kind.tier >= Tier::Address { AwsService::Balancing } else { AwsService::Ec2 }
}

/// The API's verbs to create and delete a kind, and its resource type if the call takes a `TagSpecification`.
fn verbs(kind: &ResourceKind) -> (&'static str, &'static str, Option<&'static str>) {
    let tagged = |name| ("Create", "Delete", Some(name));
    let special: [(&ResourceKind, _); 12] = [
        (&VPC, tagged("vpc")),
        (&GATEWAY, tagged("internet-gateway")),
        (&SUBNET, tagged("subnet")),
        (&TABLE, tagged("route-table")),
        (&GROUP, tagged("security-group")),
        (&NAT, tagged("natgateway")),
        (&NAT_ADDRESS, ("Allocate", "Release", Some("elastic-ip"))),
        (&ATTACHMENT, ("Attach", "Detach", None)),
        (&ASSOCIATION, ("Associate", "Disassociate", None)),
        (&CROSS_ZONE, ("Modify", "Modify", None)),
        (&MEMBER, ("Register", "Deregister", None)),
        (&RULE, ("Authorize", "Revoke", None)),
    ];
    special.into_iter().find(|(other, _)| *other == kind).map_or(("Create", "Delete", None), |(_, verbs)| verbs)
}
