//! Lists the provider's instances, also while a zone is disrupted, and reads their host keys.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::observe::{describe, tags_of, text};
use super::*;
use crate::cloud::ServerState;
use crate::cloud::http::{CloudError, if_found};

/// The reasons for a stop that are no fault of the instance.
const ORDINARY_ENDS: [&str; 4] = [
    "Client.UserInitiatedShutdown",
    "Client.UserInitiatedHibernate",
    "Server.SpotInstanceShutdown",
    "Server.SpotInstanceTermination",
];

/// While any zone of the region is disrupted, AWS answers only a request that names instances of other zones.
pub async fn list(api: &Ec2Api, scope: &TagScope, known: &BTreeMap<String, String>) -> CloudResult<Listed<Server>> {
    let error = match describe(api, scope, "DescribeInstances", "reservationSet").await {
        Ok(reservations) => return Ok(Listed::whole(servers(scope, &reservations)?)),
        Err(error) if is_unanswered(&error) => error,
        Err(error) => return Err(error),
    };
    let mut by_zone = BTreeMap::<_, Vec<_>>::new();
    for (id, zone) in known {
        by_zone.entry(zone).or_default().push(id.as_str());
    }
    let replies = join_all(by_zone.values().map(|ids| existing(api, ids))).await;
    let (mut reservations, mut unreachable) = (Vec::new(), BTreeSet::new());
    for (&zone, reply) in by_zone.keys().zip(replies) {
        match reply {
            Ok(found) => reservations.extend(found),
            Err(error) if is_unanswered(&error) => drop(unreachable.insert(zone.clone())),
            Err(error) => return Err(error),
        }
    }
    if unreachable.len() == by_zone.len() {
        return Err(error);
    }
    Ok(Listed { items: servers(scope, &reservations)?, outage: Some(unreachable) })
}

fn is_unanswered(error: &CloudError) -> bool {
    error.kind() == Some(CloudErrorKind::Unsure)
}

/// One id that AWS has forgotten fails the whole call, so the instances are then asked for one by one.
async fn existing(api: &Ec2Api, ids: &[&str]) -> CloudResult<Vec<Value>> {
    if let Some(all) = by_id(api, ids).await? {
        return Ok(all);
    }
    let mut found = Vec::new();
    for id in ids {
        found.extend(by_id(api, &[*id]).await?.unwrap_or_default());
    }
    Ok(found)
}

async fn by_id(api: &Ec2Api, ids: &[&str]) -> CloudResult<Option<Vec<Value>>> {
    if_found(api.list(AwsService::Ec2, "DescribeInstances", json!({"InstanceId": ids}), "reservationSet").await)
}

fn servers(scope: &TagScope, reservations: &[Value]) -> CloudResult<Vec<Server>> {
    let mut servers = Vec::new();
    for instance in reservations.iter().flat_map(|reservation| items(&reservation["instancesSet"])) {
        let reason = &instance["stateReason"];
        let is_fault = reason["code"].as_str().is_some_and(|code| !code.is_empty() && !ORDINARY_ENDS.contains(&code));
        let state = match text(&instance["instanceState"], "name")? {
            "terminated" if is_fault => ServerState::Terminated,
            "terminated" => continue,
            "running" => ServerState::Running,
            "stopped" => ServerState::Stopped,
            "shutting-down" => ServerState::Deleting,
            _ => ServerState::Changing,
        };
        let all_tags = tags_of(&instance["tagSet"]);
        let Some(tags) = scope.owned_machine(&all_tags)? else { continue };
        let (id, address) = (text(instance, "instanceId")?, |field: &str| instance[field].as_str()?.parse().ok());
        let disks = items(&instance["blockDeviceMapping"]).iter();
        let boot_disk =
            disks.filter(|it| it["deviceName"] == instance["rootDeviceName"]).map(|it| &it["ebs"]["volumeId"]);
        let ids = [id].into_iter().chain(boot_disk.filter_map(Value::as_str)).map(str::to_owned).collect();
        let has_fault = is_fault && matches!(state, ServerState::Terminated | ServerState::Stopped);
        servers.push(Server {
            tags,
            id: id.to_owned(),
            handle: id.to_owned(),
            zone: text(&instance["placement"], "availabilityZone")?.to_owned(),
            size: text(instance, "instanceType")?.to_owned(),
            state,
            fault: reason["message"].as_str().filter(|_| has_fault).map(|message| format!("AWS: {message}")),
            private_address: address("privateIpAddress"),
            public_address: address("ipAddress"),
            tagged: Some(Tagged { ids, tags: all_tags }),
        });
    }
    Ok(servers)
}

/// cloud-init prints the host keys on the console at the first boot.
pub async fn host_keys(api: &Ec2Api, server: &Server) -> CloudResult<String> {
    match keys_on_console(api, json!({"InstanceId": server.id, "Latest": true})).await {
        Ok(keys) if !keys.is_empty() => Ok(keys),
        Err(error) if error.kind() != Some(CloudErrorKind::Refused) => Err(error),
        // Only Nitro instances have the latest output. All have a copy that is posted minutes after the boot.
        _ => keys_on_console(api, json!({"InstanceId": server.id})).await,
    }
}

async fn keys_on_console(api: &Ec2Api, parameters: Value) -> CloudResult<String> {
    let reply = if_found(api.call(AwsService::Ec2, "GetConsoleOutput", &parameters).await)?;
    let encoded: String = reply.iter().filter_map(|it| it["output"].as_str()).flat_map(str::split_whitespace).collect();
    let console = String::from_utf8_lossy(&STANDARD.decode(encoded).unwrap_or_default()).into_owned();
    let rest = console.split_once("-----BEGIN SSH HOST KEY KEYS-----").unwrap_or_default().1;
    Ok(rest.split_once("-----END SSH HOST KEY KEYS-----").unwrap_or_default().0.to_owned())
}
