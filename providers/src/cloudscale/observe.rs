//! Lists the provider's servers and resources. A token sees a whole project, so the tags of each are checked here.

use futures::future::try_join_all;
use serde::Deserialize;

use super::api::CloudscaleApi;
use super::*;
use crate::cloud::http::{garbled, if_found};
use crate::cloud::{ServerState, TargetHealth};

fn tags_of(resource: &Value) -> CloudResult<Tags> {
    Tags::deserialize(&resource["tags"]).map_err(|_| garbled("tags"))
}

pub async fn servers(api: &CloudscaleApi, scope: &TagScope) -> CloudResult<Vec<Server>> {
    let mut servers = Vec::new();
    for server in api.list(scope, "servers").await? {
        let all_tags = tags_of(&server)?;
        let Some(tags) = scope.owned_machine(&all_tags)? else { continue };
        let address = |kind: &str| {
            let interfaces = server["interfaces"].as_array()?.iter().filter(|interface| interface["type"] == kind);
            let mut addresses = interfaces.filter_map(|interface| interface["addresses"].as_array()).flatten();
            addresses.find_map(|address| address["address"].as_str()?.parse().ok())
        };
        let read = || {
            let id = server["uuid"].as_str()?.to_owned();
            let state = match server["status"].as_str()? {
                "running" => ServerState::Running,
                "stopped" => ServerState::Stopped,
                _ => ServerState::Changing,
            };
            let (zone, handle) = (server["zone"]["slug"].as_str()?.to_owned(), id.clone());
            let (private_address, public_address) = (address("private"), address("public"));
            let size = server["flavor"]["slug"].as_str()?.to_owned();
            let fault = (server["status"] == "error").then(|| "cloudscale gives its status as error".to_owned());
            let tagged = Some(Tagged { ids: vec![format!("servers/{id}")], tags: all_tags });
            Some(Server { tags, id, handle, zone, size, state, fault, private_address, public_address, tagged })
        };
        servers.push(read().ok_or_else(|| garbled("servers"))?);
    }
    Ok(servers)
}

pub async fn host_keys(api: &CloudscaleApi, server: &Server) -> CloudResult<String> {
    let reply = if_found(api.get(&format!("servers/{}", server.id)).await)?.unwrap_or_default();
    let keys = reply["ssh_host_keys"].as_array().into_iter().flatten().filter_map(Value::as_str);
    Ok(keys.collect::<Vec<_>>().join("\n"))
}

pub async fn resources(api: &CloudscaleApi, scope: &TagScope) -> CloudResult<Vec<CloudResource>> {
    let kinds = [&NETWORK, &SUBNET, &SERVER_GROUP, &BALANCER, &ADDRESS, &POOL, &MONITOR, &LISTENER];
    let mut resources = try_join_all(kinds.map(|kind| list(api, scope, kind, kind.api.to_owned()))).await?.concat();
    let members = resources.iter().filter(|resource| *resource.key.kind == POOL).map(|pool| async move {
        let path = collection(&MEMBER, &json!({"pool": pool.id}));
        CloudResult::Ok(if_found(list(api, scope, &MEMBER, path).await)?.unwrap_or_default())
    });
    let members = try_join_all(members).await?.concat();
    resources.extend(members);
    Ok(resources)
}

async fn list(
    api: &CloudscaleApi,
    scope: &TagScope,
    kind: &'static ResourceKind,
    path: String,
) -> CloudResult<Vec<CloudResource>> {
    let mut resources = Vec::new();
    for mut body in api.list(scope, &path).await? {
        let tags = tags_of(&body)?;
        let Some(key) = scope.owned(&tags).map(|name| kind.key(name)) else { continue };
        // A floating IP has no uuid: its address is its id.
        let range = if *kind == ADDRESS { body["network"].as_str() } else { None };
        let address = range.and_then(|range| range.split('/').next()).map(str::to_owned);
        let id = address.clone().or_else(|| Some(body["uuid"].as_str()?.to_owned())).ok_or_else(|| garbled(&path))?;
        // Requests name another resource by its uuid, and replies by a stub of it.
        for field in body.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()) {
            if let Some(uuid) = field.get("uuid") {
                *field = uuid.clone();
            }
        }
        let health = if body["monitor_status"] == "up" { TargetHealth::Healthy } else { TargetHealth::Unhealthy };
        let health = (*kind == MEMBER).then_some(health);
        let (tagged, is_changing) =
            (Some(Tagged { ids: vec![format!("{path}/{id}")], tags }), body["status"] == "changing");
        resources.push(CloudResource { key, id, is_changing, address, body, health, tagged, fault: None });
    }
    Ok(resources)
}

/// cloudscale's controllers set no tags, so their volumes and load balancers are known by name and by being unused.
pub async fn leftovers(api: &CloudscaleApi, zone: &str) -> CloudResult<Vec<String>> {
    let (volumes, balancers) = futures::try_join!(api.list_all("volumes"), api.list_all(BALANCER.api))?;
    let name_of = |it: &Value, prefix: &str| {
        it["name"].as_str().filter(|name| name.starts_with(prefix) && it["zone"]["slug"] == zone).map(str::to_owned)
    };
    let unattached = volumes.iter().filter(|volume| volume["server_uuids"][0].is_null());
    let mut names: Vec<_> =
        unattached.filter_map(|it| Some(format!("the unattached volume {}", name_of(it, "pvc-")?))).collect();
    let balancers: Vec<_> =
        balancers.iter().filter_map(|it| Some((name_of(it, "k8s-service-")?, &it["uuid"]))).collect();
    let pools = if balancers.is_empty() { Vec::new() } else { api.list_all(POOL.api).await? };
    for (name, id) in balancers {
        let mut is_used = false;
        for pool in pools.iter().filter(|pool| pool["load_balancer"]["uuid"] == *id) {
            let members = api.list_all(&collection(&MEMBER, &json!({"pool": pool["uuid"]}))).await?;
            is_used |= members.iter().any(|member| member["monitor_status"] == "up");
        }
        names.extend((!is_used).then(|| format!("the load balancer {name} without a healthy member")));
    }
    Ok(names)
}
