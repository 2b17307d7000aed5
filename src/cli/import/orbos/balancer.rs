//! ORBOS's DynamicLoadBalancer, in its three versions.

use ipnet::Ipv4Net;
use serde_json::{Map, Value, json};

use super::field::Field;
use super::translation::{Translation, kind_of, version_of};
use crate::cli::naming::{first_free, name_for};

/// The transport that ORBOS takes for the cluster's API.
pub const API: &str = "kubeapi";

pub fn translate(translation: &mut Translation, entry: &Field<'_>, is_static: bool) -> Value {
    if !entry.is_present() {
        return Value::Null;
    }
    let version = version_of(entry);
    if kind_of(entry) != "DynamicLoadBalancer" || !["v0", "v1", "v2"].contains(&version) {
        entry.mistake("this is not a DynamicLoadBalancer of version v0, v1 or v2", "mend its kind or version");
        return Value::Null;
    }
    let mut endpoints = Map::new();
    for (pool, addresses) in entry.at("spec").entries() {
        for (index, address) in addresses.items().iter().enumerate() {
            if version == "v0" && index > 0 && address.at("whitelist").is_present() {
                translation
                    .note(&address.at("whitelist"), "is in force again: ORBOS lost it when it converted the file");
            }
            let mut first_name = None;
            for transport in address.at("transport").items() {
                let whitelist = if version == "v0" { address } else { &transport }.at("whitelist");
                let mut endpoint = endpoint(translation, &transport, &whitelist, version == "v2");
                if is_static && (endpoint["port"] == 22 || address.at("ip").text().is_empty()) {
                    translation
                        .note(&transport, "not carried over; an endpoint needs an `ip`, and a port other than 22");
                    continue;
                }
                let name = free_name(translation, &transport.at("name"), &endpoints);
                if is_static {
                    (endpoint["address"], endpoint["hostedOn"]) =
                        (address.at("ip").text().into(), name_for(pool).into());
                } else {
                    // ORBOS ignores it on a cloud too.
                    address.at("ip").mark_read();
                    endpoint["addressName"] = first_name.clone().into();
                    first_name.get_or_insert_with(|| name.clone());
                }
                endpoints.insert(name, endpoint);
            }
        }
    }
    if endpoints.is_empty() { Value::Null } else { json!({"kind": "LoadBalancer", "spec": {"endpoints": endpoints}}) }
}

/// ORBOS does not check that names differ.
fn free_name(translation: &mut Translation, field: &Field<'_>, taken: &Map<String, Value>) -> String {
    let id = field.required();
    let name = first_free(&name_for(id), |name| !taken.contains_key(name));
    if name != id {
        translation.note(field, format!("is now called {name}"));
    }
    name
}

fn endpoint(translation: &mut Translation, transport: &Field<'_>, whitelist: &Field<'_>, is_v2: bool) -> Value {
    let destinations = if is_v2 { Vec::new() } else { transport.at("destinations").items() };
    let (port, backend_port, check, pools) = match destinations.first() {
        Some(first) => {
            let pools = destinations.iter().map(|destination| destination.at("pool")).collect();
            (transport.at("sourceport"), first.at("port"), first.at("healthchecks"), pools)
        }
        None => {
            let pools: Vec<_> = transport.at("backendpools").items();
            (transport.at("frontendport"), transport.at("backendport"), transport.at("healthchecks"), pools)
        }
    };
    let settings = |it: &Field<'_>| {
        ["port", "healthchecks.protocol", "healthchecks.path", "healthchecks.code"]
            .map(|key| it.at(key).text().to_owned())
    };
    for other in destinations.iter().skip(1).filter(|other| settings(other) != settings(&destinations[0])) {
        translation.note(other, "gets the port and the health check of the first destination, as it did in ORBOS");
    }
    let pools: std::collections::BTreeSet<_> = pools.iter().map(|pool| name_for(pool.required())).collect();
    let allow: Vec<_> = whitelist.items().iter().filter_map(Field::range).collect();
    let is_api = transport.at("name").text() == API;
    let check = if is_api {
        check.mark_read();
        json!({"protocol": "https", "path": "/readyz"})
    } else {
        health_check(translation, &check)
    };
    json!({
        "port": port.number::<u16>(),
        "backend": {"pools": pools, "port": backend_port.number::<u16>()},
        "healthCheck": check,
        "allow": (!allow.is_empty() && !allow.contains(&Ipv4Net::default())).then_some(allow),
        // ORBOS has it on unless told otherwise.
        "proxyProtocol": (transport.at("proxyprotocol").flag().unwrap_or(true) && !is_api).then_some(true),
    })
}

fn health_check(translation: &mut Translation, check: &Field<'_>) -> Value {
    let (protocol, path, code) =
        (check.at("protocol").text(), check.at("path").text(), check.at("code").number::<u16>());
    let protocol = protocol.to_lowercase();
    if ["http", "https"].contains(&protocol.as_str()) && (code == 0 || (200..400).contains(&code)) {
        return json!({"protocol": protocol, "path": format!("/{}", path.trim_start_matches('/'))});
    }
    if protocol != "tcp" {
        translation.note(check, "is now a TCP check; Orbiter checks by http or https for a status from 200 to 399");
    }
    json!({"protocol": "tcp"})
}
