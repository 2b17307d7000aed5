//! ORBOS's three providers.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::balancer;
use super::field::Field;
use super::translation::{Translation, kind_of};
use crate::cli::naming::name_for;

const GCE_IMAGE: &str = "projects/debian-cloud/global/images/family/debian-12";
const NEW_MACHINES: &str = "Orbiter makes new machines, a new network and new addresses, and leaves those of ORBOS \
    alone; move your workloads and DNS records, then run `orbctl teardown`";

pub fn translate(translation: &mut Translation, name: &str, entry: &Field<'_>) -> Value {
    let fields = entry.at("spec");
    let (kind, spec) = match kind_of(entry) {
        "StaticProvider" => ("StaticProvider", static_spec(translation, name, &fields)),
        "GCEProvider" => ("GceProvider", gce_spec(translation, name, &fields)),
        "CloudScaleProvider" => ("CloudscaleProvider", cloudscale_spec(translation, name, &fields)),
        _ => {
            entry.at("kind").mistake("ORBOS has no such provider", "remove it");
            return Value::Null;
        }
    };
    let is_static = kind == "StaticProvider";
    if !is_static {
        translation.note(entry, NEW_MACHINES);
    }
    json!({"kind": kind, "spec": spec, "loadBalancer": balancer::translate(translation, &entry.at("loadbalancing"), is_static)})
}

fn static_spec(translation: &mut Translation, name: &str, spec: &Field<'_>) -> Value {
    let envelopes = ["maintenance", "bootstrap"].map(|key| (spec.at(&format!("keys.{key}keyprivate")), key));
    let mut keys: Vec<_> = envelopes.iter().filter(|(envelope, _)| Translation::has_secret(envelope)).collect();
    if keys.is_empty() {
        keys.push(&envelopes[0]);
    }
    let keys: Vec<_> = keys.iter().map(|(it, key)| translation.secret(it, format!("{name}-{key}-key")).0).collect();
    let pools = translation.named(&spec.at("pools"), |_, _, pool| {
        let machine = |it: &Field<'_>| json!({"name": it.at("id").required(), "address": it.at("ip").required()});
        json!({"machines": pool.items().iter().map(machine).collect::<Value>()})
    });
    let text = "ORBOS ran on CentOS 7, which Orbiter does not support; reinstall each machine with Debian 12, and give \
        the user orbiter the SSH key and sudo without a password";
    translation.note(&spec.at("pools"), text);
    translation.note(spec, "the rules of firewalld are not carried over; add `firewall: {}` for Orbiter's own");
    json!({"ssh": {"user": "orbiter", "key": keys}, "pools": pools})
}

fn gce_spec(translation: &mut Translation, name: &str, spec: &Field<'_>) -> Value {
    let (credentials, key) = translation.secret(&spec.at("jsonkey"), format!("{name}-json-key"));
    let key = key.and_then(|key| serde_json::from_slice::<Value>(key.expose()).ok()).unwrap_or_default();
    let project = key["project_id"].as_str().unwrap_or_else(|| {
        translation.note(&spec.at("jsonkey"), "the project's id is in this key; put it in place of `change-me`");
        "change-me"
    });
    // The region follows from the zones.
    spec.at("region").mark_read();
    let (default_zone, mut all_zones) = (spec.at("zone").required(), BTreeSet::new());
    let pools = translation.named(&spec.at("pools"), |translation, pool, fields| {
        let mut zones: Vec<_> = fields.at("multizonal").items().iter().map(|it| it.text().to_owned()).collect();
        if zones.is_empty() {
            zones.push(default_zone.to_owned());
        }
        translation.zones.insert((name.to_owned(), name_for(pool)), zones.len());
        all_zones.extend(zones.clone());
        let mut image = fields.at("osimage").text();
        if !["debian", "ubuntu"].iter().any(|family| image.contains(family)) {
            translation.note(&fields.at("osimage"), "Orbiter does not support this OS; the pool now has Debian 12");
            image = GCE_IMAGE;
        }
        let disk_type = Some(fields.at("storagedisktype").text()).filter(|it| !it.is_empty());
        json!({
            "size": machine_type(fields.at("mincpucores").number(), fields.at("minmemorygb").number()),
            "image": image,
            "diskGb": disk(&fields.at("storagegb")),
            "diskType": disk_type.unwrap_or("pd-standard"),
            "spot": fields.at("preemptible").flag().filter(|spot| *spot),
            "zones": zones,
        })
    });
    let text = "machines have no public address, as in ORBOS, but IAP is not used; peer the bastion's network, or \
        set `ssh.jump`, or remove `network.private`";
    translation.note(spec, text);
    translation
        .note(spec, "the disk driver and the StorageClasses fast and slow are not installed; add them as workloads");
    json!({"credentials": credentials, "project": project, "zones": all_zones, "network": {"private": true}, "pools": pools})
}

fn disk(field: &Field<'_>) -> Option<u32> {
    Some(field.number()).filter(|size| *size != 0)
}

/// The smallest custom type of GCE with at least these cores and this memory, which is what ORBOS asked for.
fn machine_type(cores: u16, memory_gb: u16) -> String {
    const LEAST_MIB_PER_CORE: u32 = 922;
    const MOST_MIB_PER_CORE: u32 = 6656;
    let stored = u32::from(memory_gb) * 1024;
    let cores = u32::from(cores).max(stored.div_ceil(MOST_MIB_PER_CORE));
    let cores = if cores > 1 { cores.next_multiple_of(2) } else { 1 };
    format!("custom-{cores}-{}", stored.max(cores * LEAST_MIB_PER_CORE).next_multiple_of(256))
}

fn cloudscale_spec(translation: &mut Translation, name: &str, spec: &Field<'_>) -> Value {
    let (credentials, _) = translation.secret(&spec.at("apitoken"), format!("{name}-api-token"));
    let mut first_zone = None;
    let pools = translation.named(&spec.at("pools"), |translation, _, fields| {
        let zone = fields.at("zone").required();
        let first = first_zone.get_or_insert_with(|| zone.to_owned());
        if first != zone {
            translation.note(&fields.at("zone"), format!("a provider has one zone, so the pool is now in {first}"));
        }
        json!({"size": fields.at("flavor").required(), "image": "debian-12", "diskGb": disk(&fields.at("volumesizegb"))})
    });
    translation.note(&spec.at("pools"), "Orbiter does not support CentOS 7; the pools now have Debian 12");
    json!({"credentials": credentials, "zones": [first_zone], "firewall": {}, "pools": pools})
}

#[cfg(test)]
mod tests {
    use super::machine_type;

    #[test]
    fn a_custom_machine_type_keeps_within_googles_bounds() {
        assert_eq!(machine_type(2, 7), "custom-2-7168");
        assert_eq!(machine_type(1, 1), "custom-1-1024");
        assert_eq!(machine_type(3, 1), "custom-4-3840");
        assert_eq!(machine_type(1, 14), "custom-4-14336");
    }
}
