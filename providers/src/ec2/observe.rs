//! Lists the provider's resources. A resource that takes no tags belongs to the one that contains it.
//!
//! The body of a listed resource holds the parameters of the call that deletes it.

use futures::future::try_join_all;

use super::*;
use crate::cloud::TargetHealth;
use crate::cloud::http::{garbled, if_found};

pub const TAGGED_PER_CALL: usize = 20;

pub fn tags_of(list: &Value) -> Tags {
    let field = |tag: &Value, names: [&str; 2]| names.iter().find_map(|name| tag[name].as_str()).map(str::to_owned);
    items(list).iter().filter_map(|tag| field(tag, ["key", "Key"]).zip(field(tag, ["value", "Value"]))).collect()
}

pub fn text<'a>(item: &'a Value, field: &str) -> CloudResult<&'a str> {
    item[field].as_str().ok_or_else(|| garbled(field))
}

pub async fn describe(api: &Ec2Api, scope: &TagScope, action: &str, field: &str) -> CloudResult<Vec<Value>> {
    let (tag, value) = scope.filter();
    let filter = json!({"Filter": [{"Name": format!("tag:{tag}"), "Value": [value]}]});
    api.list(AwsService::Ec2, action, filter, field).await
}

pub async fn network(api: &Ec2Api, scope: &TagScope) -> CloudResult<Vec<CloudResource>> {
    let lists: [(&'static ResourceKind, _, _, _); 7] = [
        (&VPC, "DescribeVpcs", "vpcSet", "VpcId"),
        (&GATEWAY, "DescribeInternetGateways", "internetGatewaySet", "InternetGatewayId"),
        (&SUBNET, "DescribeSubnets", "subnetSet", "SubnetId"),
        (&TABLE, "DescribeRouteTables", "routeTableSet", "RouteTableId"),
        (&GROUP, "DescribeSecurityGroups", "securityGroupInfo", "GroupId"),
        (&NAT_ADDRESS, "DescribeAddresses", "addressesSet", "AllocationId"),
        (&NAT, "DescribeNatGateways", "natGatewaySet", "NatGatewayId"),
    ];
    let found = try_join_all(lists.map(|(_, action, field, _)| describe(api, scope, action, field))).await?;
    let mut resources = Vec::new();
    for ((kind, _, _, id_name), mut found) in lists.into_iter().zip(found) {
        // AWS lists a failed NAT gateway for about an hour. The reason of the last one listed is shown.
        found.sort_by_key(|item| item["createTime"].to_string());
        for item in found.iter().filter(|item| item["state"] != "deleted") {
            let reason = item["failureMessage"].as_str().unwrap_or("AWS gives no reason");
            let tags = tags_of(&item["tagSet"]);
            let Some(key) = scope.owned(&tags).map(|name| kind.key(name)) else { continue };
            let id = text(item, &format!("{}{}", id_name[..1].to_lowercase(), &id_name[1..]))?;
            let resource = CloudResource {
                is_changing: item["state"] == "pending" || item["state"] == "deleting",
                fault: (item["state"] == "failed").then(|| reason.to_owned()),
                address: item["publicIp"].as_str().map(str::to_owned),
                tagged: Some(Tagged { ids: vec![id.to_owned()], tags }),
                ..CloudResource::new(key, id, json!({id_name: id}))
            };
            resources.extend(inside(&resource, item, &resources)?);
            resources.push(resource);
        }
    }
    Ok(resources)
}

/// The resources that `outer` contains. `earlier` has the subnets by the time that route tables are read.
fn inside(outer: &CloudResource, item: &Value, earlier: &[CloudResource]) -> CloudResult<Vec<CloudResource>> {
    let (name, id, mut resources) = (&outer.key.name, &outer.id, Vec::new());
    for attachment in items(&item["attachmentSet"]) {
        let body = json!({"InternetGatewayId": id, "VpcId": attachment["vpcId"]});
        resources.push(CloudResource::new(ATTACHMENT.key(name), id, body));
    }
    for route in items(&item["routeSet"]).iter().filter(|route| route["destinationCidrBlock"] == plan::ANYWHERE) {
        let body =
            json!({"RouteTableId": id, "DestinationCidrBlock": plan::ANYWHERE, "NatGatewayId": route["natGatewayId"]});
        resources.push(CloudResource::new(ROUTE.key(name), id, body));
    }
    for link in items(&item["associationSet"]) {
        if let Some(subnet) = earlier.iter().find(|resource| link["subnetId"] == resource.id) {
            let link = text(link, "routeTableAssociationId")?;
            let body = json!({"AssociationId": link, "RouteTableId": id});
            resources.push(CloudResource::new(ASSOCIATION.key(&subnet.key.name), link, body));
        }
    }
    for rule in items(&item["ipPermissions"]) {
        let (protocol, ports) = (text(rule, "ipProtocol")?, rule["fromPort"].as_str().zip(rule["toPort"].as_str()));
        // Others, such as a cloud controller, may add rules of their own.
        for range in items(&rule["ipRanges"]).iter().filter(|range| range["description"] == plan::RULE_MARK) {
            let source = text(range, "cidrIp")?;
            let body = plan::permission(id, protocol, ports, source);
            resources.push(CloudResource::new(rule_key(name, protocol, ports, source), id, body));
        }
    }
    Ok(resources)
}

/// What others have made in a VPC, a subnet or a security group, and that keeps it from being deleted.
pub async fn occupants(api: &Ec2Api, by: &str, id: &str) -> CloudResult<Vec<String>> {
    let filter = json!({"Filter": [{"Name": by, "Value": [id]}]});
    let interfaces = api.list(AwsService::Ec2, "DescribeNetworkInterfaces", filter.clone(), "networkInterfaceSet");
    let mut found = Vec::new();
    for interface in interfaces.await? {
        // The description names a load balancer, and the attachment an instance.
        let owners = [&interface["description"], &interface["attachment"]["instanceId"]];
        let owner = owners.into_iter().filter_map(Value::as_str).find(|owner| !owner.is_empty());
        found.push(format!("{} ({})", text(&interface, "networkInterfaceId")?, owner.unwrap_or("unattached")));
    }
    if by == "vpc-id" {
        let groups = api.list(AwsService::Ec2, "DescribeSecurityGroups", filter, "securityGroupInfo").await?;
        for group in groups.iter().filter(|group| group["groupName"] != "default") {
            found.push(format!("{} ({})", text(group, "groupId")?, text(group, "groupName")?));
        }
    }
    Ok(found)
}

/// The provider's load balancers or target groups, each with the API's description of it.
async fn tagged(
    api: &Ec2Api,
    scope: &TagScope,
    kind: &'static ResourceKind,
) -> CloudResult<Vec<(CloudResource, Value)>> {
    let (field, arn) = (format!("{}s", kind.api), format!("{}Arn", kind.api));
    let mut found = api.list(AwsService::Balancing, &format!("Describe{field}"), json!({}), &field).await?;
    found.retain(|it| it[format!("{}Name", kind.api)].as_str().is_some_and(|name| name.starts_with(&scope.prefix())));
    let mut ours = Vec::new();
    for batch in found.chunks(TAGGED_PER_CALL) {
        let arns: Vec<_> = batch.iter().map(|item| &item[&arn]).collect();
        let reply = api.call(AwsService::Balancing, "DescribeTags", &json!({"ResourceArns": arns})).await?;
        for item in batch {
            let own = items(&reply["TagDescriptions"]).iter().find(|it| it["ResourceArn"] == item[&arn]);
            let tags = tags_of(&own.ok_or_else(|| garbled("tags"))?["Tags"]);
            let id = text(item, &arn)?;
            if let Some(key) = scope.owned(&tags).map(|name| kind.key(name)) {
                let tagged = Some(Tagged { ids: vec![id.to_owned()], tags });
                ours.push((CloudResource { tagged, ..CloudResource::new(key, id, json!({&arn: id})) }, item.clone()));
            }
        }
    }
    Ok(ours)
}

async fn within(api: &Ec2Api, outer: &CloudResource, action: &str, field: &str) -> CloudResult<Vec<Value>> {
    Ok(if_found(api.list(AwsService::Balancing, action, outer.body.clone(), field).await)?.unwrap_or_default())
}

pub async fn balancers(api: &Ec2Api, scope: &TagScope) -> CloudResult<Vec<CloudResource>> {
    let (balancers, groups) = futures::try_join!(tagged(api, scope, &BALANCER), tagged(api, scope, &TARGETS))?;
    let mut resources = Vec::new();
    for (mut balancer, item) in balancers {
        for listener in within(api, &balancer, "DescribeListeners", "Listeners").await? {
            let key = LISTENER.key(format!("{}-{}", balancer.key.name, text(&listener, "Port")?));
            let id = text(&listener, "ListenerArn")?;
            let body = json!({"ListenerArn": id, "DefaultActions": listener["DefaultActions"]});
            resources.push(CloudResource::new(key, id, body));
        }
        let attributes = within(api, &balancer, "DescribeLoadBalancerAttributes", "Attributes").await?;
        if attributes.iter().any(|it| it["Key"] == plan::CROSS_ZONE_KEY && it["Value"] == "true") {
            let turn_off = plan::cross_zone(&balancer.id, false);
            resources.push(CloudResource::new(CROSS_ZONE.key(&balancer.key.name), &balancer.id, turn_off));
        }
        balancer.body["Subnets"] = items(&item["AvailabilityZones"]).iter().map(|it| it["SubnetId"].clone()).collect();
        balancer.is_changing = item["State"]["Code"] == "provisioning";
        balancer.address = Some(text(&item, "DNSName")?.to_lowercase());
        resources.push(balancer);
    }
    for (group, _) in groups {
        let targets = within(api, &group, "DescribeTargetHealth", "TargetHealthDescriptions").await?;
        for target in &targets {
            let health = Some(match text(&target["TargetHealth"], "State")? {
                "healthy" => TargetHealth::Healthy,
                "draining" | "unhealthy.draining" => TargetHealth::Draining,
                _ => TargetHealth::Unhealthy,
            });
            let address = text(&target["Target"], "Id")?;
            let body = json!({"TargetGroupArn": group.id, "Targets": [{"Id": address}]});
            let key = MEMBER.key(format!("{}/{address}", group.key.name));
            resources.push(CloudResource { health, ..CloudResource::new(key, &group.id, body) });
        }
        resources.push(group);
    }
    Ok(resources)
}

#[cfg(test)]
mod tests {
    use orbiter_engine::secret::Secret;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::cloud::Credentials;

    const REPLIES: [&str; 2] = [
        "<DescribeNetworkInterfacesResponse><networkInterfaceSet>
           <item><networkInterfaceId>eni-1</networkInterfaceId><description>ELB net/k8s-shop</description></item>
           <item><networkInterfaceId>eni-2</networkInterfaceId><description/>
             <attachment><instanceId>i-1</instanceId></attachment></item>
         </networkInterfaceSet></DescribeNetworkInterfacesResponse>",
        "<DescribeSecurityGroupsResponse><securityGroupInfo>
           <item><groupId>sg-0</groupId><groupName>default</groupName></item>
           <item><groupId>sg-1</groupId><groupName>k8s-elb</groupName></item>
         </securityGroupInfo></DescribeSecurityGroupsResponse>",
    ];

    #[tokio::test]
    async fn names_what_keeps_a_vpc_from_being_deleted() {
        let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let region = Region {
            project: String::new(),
            name: "eu-central-1".to_owned(),
            zones: Default::default(),
            cidr: Default::default(),
            existing: None,
            is_private: false,
            tags: Tags::new(),
            api_url: format!("http://{}", socket.local_addr().unwrap()).parse().ok(),
            egress: Default::default(),
        };
        tokio::spawn(async move {
            for reply in REPLIES {
                let (mut stream, mut request) = (socket.accept().await.unwrap().0, Vec::new());
                while !String::from_utf8_lossy(&request).contains("=vpc-1") {
                    assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0);
                }
                let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", reply.len());
                stream.write_all((head + reply).as_bytes()).await.unwrap();
            }
        });
        let keys = Secret::new("aws_access_key_id = made-up-id\naws_secret_access_key = made-up-key");
        let api = Ec2Api::new(Arc::new(region), Credentials::Secret(keys));
        let found = occupants(&api, "vpc-id", "vpc-1").await.unwrap();
        assert_eq!(found, ["eni-1 (ELB net/k8s-shop)", "eni-2 (i-1)", "sg-1 (k8s-elb)"]);
    }
}
