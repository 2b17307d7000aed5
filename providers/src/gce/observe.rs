//! Lists the provider's instances and resources. GCE filters each list by name, and the tags decide ownership.

use std::collections::BTreeSet;

use futures::future::{join_all, try_join_all};
use serde::Deserialize;

use super::*;
use crate::cloud::http::{CloudErrorKind, garbled, if_found};
use crate::cloud::{ServerState, TargetHealth};

fn tags_of(resource: &Value) -> Tags {
    resource["description"].as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

pub fn labels_of(resource: &Value) -> Tags {
    Tags::deserialize(&resource["labels"]).unwrap_or_default()
}

pub fn last_segment(link: &Value) -> Option<String> {
    link.as_str()?.rsplit('/').next().map(str::to_owned)
}

/// Returns the items, and the zones that did not answer.
async fn list(gce: &Gce, scope: &TagScope, collection: &str) -> CloudResult<(Vec<Value>, BTreeSet<String>)> {
    gce.api.list_reachable(&gce.link(collection), Some(format!("name eq {}", scope.name_filter())), None).await
}

pub async fn servers(gce: &Gce, scope: &TagScope, known: &BTreeMap<String, String>) -> CloudResult<Listed<Server>> {
    let (instances, mut unreachable) = list(gce, scope, "aggregated/instances").await?;
    unreachable.retain(|zone| gce.region.zones.contains(zone) || known.values().any(|known| known == zone));
    let mut servers = Vec::new();
    for instance in instances {
        let Some(tags) = scope.owned_machine(&tags_of(&instance))? else { continue };
        let interface = &instance["networkInterfaces"][0];
        let address = |field: &Value| field.as_str()?.parse().ok();
        let disks = instance["disks"].as_array().into_iter().flatten();
        let paths =
            disks.filter(|disk| disk["boot"] == true).map(|disk| &disk["source"]).chain([&instance["selfLink"]]);
        let ids = paths.filter_map(Value::as_str).map(str::to_owned).collect();
        let read = || {
            Some(Server {
                tags,
                id: instance["id"].as_str()?.to_owned(),
                handle: instance["name"].as_str()?.to_owned(),
                zone: last_segment(&instance["zone"])?,
                size: last_segment(&instance["machineType"])?,
                fault: instance["statusMessage"]
                    .as_str()
                    .filter(|_| instance["status"] == "TERMINATED")
                    .map(|it| format!("GCE: {it}")),
                tagged: Some(Tagged { ids, tags: labels_of(&instance) }),
                state: match instance["status"].as_str()? {
                    "RUNNING" => ServerState::Running,
                    "TERMINATED" | "STOPPED" | "SUSPENDED" => ServerState::Stopped,
                    _ => ServerState::Changing,
                },
                private_address: address(&interface["networkIP"]),
                public_address: address(&interface["accessConfigs"][0]["natIP"]),
            })
        };
        servers.push(read().ok_or_else(|| garbled("instances"))?);
    }
    Ok(Listed { items: servers, outage: (!unreachable.is_empty()).then_some(unreachable) })
}

/// The guest agent publishes the host keys as guest attributes, one for each key type.
pub async fn host_keys(gce: &Gce, server: &Server) -> CloudResult<String> {
    let path = format!("{}/getGuestAttributes", gce.path_of(server));
    let reply = if_found(gce.api.call(Method::GET, &path, &[("queryPath", "hostkeys/".to_owned())], None).await)?;
    let items = reply.iter().filter_map(|reply| reply["queryValue"]["items"].as_array()).flatten();
    Ok(items.filter_map(|item| Some(format!("{} {}\n", item["key"].as_str()?, item["value"].as_str()?))).collect())
}

pub async fn resources(gce: &Gce, scope: &TagScope) -> CloudResult<Listed<CloudResource>> {
    let network = [&NETWORK, &SUBNET, &NAT_ADDRESS, &ROUTER];
    let traffic = [&ADDRESS, &CHECK, &POLICY, &GROUP, &SERVICE, &PROXY, &FORWARD, &FIREWALL];
    let lists: Vec<_> = network.into_iter().chain(traffic).map(|kind| of_kind(gce, scope, kind)).collect();
    let (lists, gaps): (Vec<_>, Vec<_>) = try_join_all(lists).await?.into_iter().unzip();
    let (mut resources, mut unreachable) = (lists.concat(), BTreeSet::from_iter(gaps.into_iter().flatten()));
    let groups: Vec<_> = resources.iter().filter(|resource| *resource.key.kind == GROUP).collect();
    let mut inner = Vec::new();
    for (group, listed) in groups.iter().zip(join_all(groups.iter().map(|group| members(gce, group))).await) {
        match (listed, group.key.name.split_once('/')) {
            (Ok(members), _) => inner.extend(members),
            (Err(error), Some((_, zone))) if error.kind() == Some(CloudErrorKind::Unsure) => {
                unreachable.insert(zone.to_owned());
            }
            (Err(error), _) => return Err(error),
        }
    }
    inner.extend(unreachable_groups(&resources, &unreachable));
    unreachable.retain(|zone| gce.region.zones.contains(zone));
    let guarded = resources.iter().filter(|it| *it.key.kind == SERVICE && it.body["securityPolicy"].is_string());
    let guard = |it: &CloudResource| CloudResource::new(GUARD.key(&it.key.name), &it.id, it.body.clone());
    // A policy that someone else set stays.
    let is_ours = |guard: &CloudResource| resources.iter().any(|it| guard.body["securityPolicy"] == it.id);
    let guards: Vec<_> = guarded.map(guard).filter(is_ours).collect();
    resources.extend(inner.into_iter().chain(guards));
    Ok(Listed { items: resources, outage: (!unreachable.is_empty()).then_some(unreachable) })
}

/// The endpoint groups in zones that do not answer. The backend services that use them show that they exist.
fn unreachable_groups(resources: &[CloudResource], zones: &BTreeSet<String>) -> Vec<CloudResource> {
    let mut groups = Vec::new();
    for service in resources.iter().filter(|it| *it.key.kind == SERVICE) {
        for link in service.body["backends"].as_array().into_iter().flatten().filter_map(|it| it["group"].as_str()) {
            let zone = zones.iter().find(|zone| link.contains(&format!("/zones/{zone}/")));
            let key = zone.map(|zone| GROUP.key(format!("{}/{zone}", service.key.name)));
            groups.extend(key.map(|key| CloudResource::new(key, link, Value::Null)));
        }
    }
    groups
}

async fn of_kind(
    gce: &Gce,
    scope: &TagScope,
    kind: &'static ResourceKind,
) -> CloudResult<(Vec<CloudResource>, BTreeSet<String>)> {
    let (mut resources, (items, unreachable)) = (Vec::new(), list(gce, scope, kind.api).await?);
    for body in items {
        let Some(key) = scope.owned(&tags_of(&body)).map(|name| kind.key(name)) else { continue };
        let id = body["selfLink"].as_str().ok_or_else(|| garbled(kind.api))?.to_owned();
        let address = body["address"].as_str().map(str::to_owned);
        let is_changing = body["status"] == "RESERVING";
        resources.push(CloudResource { is_changing, address, ..CloudResource::new(key, id, body) });
    }
    Ok((resources, unreachable))
}

async fn members(gce: &Gce, group: &CloudResource) -> CloudResult<Vec<CloudResource>> {
    let (backend, _zone) = group.key.name.split_once('/').unwrap_or_default();
    let path = format!("{}/list{}", group.id, MEMBER.api);
    let with_health = json!({"healthStatus": "SHOW"});
    let items = if_found(gce.api.list(&path, None, Some(&with_health)).await)?.unwrap_or_default();
    let member = |item: &Value| {
        let endpoint = &item["networkEndpoint"];
        let instance = last_segment(&endpoint["instance"]).ok_or_else(|| garbled("network endpoints"))?;
        let key = MEMBER.key(format!("{backend}/{instance}"));
        // A group has one backend service, and no health until a forwarding rule uses that.
        let health = Some(match item["healths"][0]["healthState"].as_str() {
            Some("HEALTHY") => TargetHealth::Healthy,
            Some("DRAINING") => TargetHealth::Draining,
            _ => TargetHealth::Unhealthy,
        });
        Ok(CloudResource { health, ..CloudResource::new(key, &group.id, json!({"networkEndpoints": [endpoint]})) })
    };
    items.iter().map(member).collect()
}
