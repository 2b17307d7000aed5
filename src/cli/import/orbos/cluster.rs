//! ORBOS's KubernetesCluster.

use orbiter_artifacts::Version;
use serde_json::{Value, json};

use super::balancer::API;
use super::field::Field;
use super::translation::{Translation, kind_of};
use crate::cli::naming::name_for;

/// The version that replaces one that Orbiter does not support.
const NEW_VERSION: &str = "1.34.3";
const OLD_TAINT: &str = "node-role.kubernetes.io/master";
const NEW_TAINT: &str = "node-role.kubernetes.io/control-plane";

/// `providers` are translated already.
pub fn translate(translation: &mut Translation, name: &str, entry: &Field<'_>, providers: &Value) -> Value {
    if kind_of(entry) != "KubernetesCluster" {
        entry.at("kind").mistake("ORBOS has no such cluster", "remove it");
        return Value::Null;
    }
    let spec = entry.at("spec");
    let kubeconfig = spec.at("kubeconfig");
    if Translation::has_secret(&kubeconfig) {
        if translation.has_key() {
            translation.secret(&kubeconfig, format!("{name}-kubeconfig"));
        }
        let text =
            format!("opens the old cluster and is not used; with the master key, it is kept as {name}-kubeconfig");
        translation.note(&kubeconfig, text);
    }
    let plugin = spec.at("networking.network");
    if !plugin.text().is_empty() {
        let text = format!("Orbiter does not install {}; add it as a HelmRelease or Manifests workload", plugin.text());
        translation.note(&plugin, text);
    }
    let spec = json!({
        "version": version(translation, &spec.at("versions.kubernetes")),
        "controlPlane": control_plane(translation, &spec.at("controlplane"), providers),
        "workers": spec.at("workers").items().iter().map(|it| pool(translation, it)).collect::<Value>(),
        "podCidr": spec.at("networking.podcidr").range(),
        "serviceCidr": spec.at("networking.servicecidr").range(),
        "dnsDomain": Some(spec.at("networking.dnsdomain").text().to_lowercase()).filter(|domain| !domain.is_empty()),
        "network": "none",
    });
    json!({"kind": "KubernetesCluster", "spec": spec})
}

fn version(translation: &mut Translation, field: &Field<'_>) -> String {
    let old = field.text();
    old.parse::<Version>().map(|version| version.to_string()).unwrap_or_else(|_| {
        let text = format!(
            "Kubernetes {old} is not supported, so the tree describes a new cluster of {NEW_VERSION}; build it on \
             blank machines, and move your workloads over"
        );
        translation.note(field, text);
        NEW_VERSION.to_owned()
    })
}

fn control_plane(translation: &mut Translation, fields: &Field<'_>, providers: &Value) -> Value {
    let mut plane = pool(translation, fields);
    if !fields.at("taints").is_present() {
        plane["taints"] = json!([{"key": NEW_TAINT, "effect": "NoSchedule"}]);
    }
    let nodes = plane["nodes"].as_u64().unwrap_or_default();
    if ![1, 3, 5].contains(&nodes) {
        plane["nodes"] = (nodes | 1).min(5).into();
        translation.note(&fields.at("nodes"), format!("came to {nodes} machines, and is now {}", plane["nodes"]));
    }
    let provider = &providers[plane["provider"].as_str().unwrap_or_default()];
    if provider["loadBalancer"]["spec"]["endpoints"][API].is_object() {
        plane["endpoint"] = API.into();
    }
    plane
}

fn pool(translation: &mut Translation, fields: &Field<'_>) -> Value {
    let (provider, pool) = (name_for(fields.at("provider").required()), name_for(fields.at("pool").required()));
    let zones = translation.zones.get(&(provider.clone(), pool.clone())).copied().unwrap_or(1);
    let nodes = usize::from(fields.at("nodes").number::<u16>()) * zones;
    if zones > 1 {
        translation.note(&fields.at("nodes"), format!("counted for each of {zones} zones, and is now the total"));
    }
    let taint = |fields: &Field<'_>| {
        let mut key = fields.at("key").required();
        if key == OLD_TAINT {
            translation.note(fields, format!("is now {NEW_TAINT}, as in Kubernetes; update the tolerations for it"));
            key = NEW_TAINT;
        }
        let value = Some(fields.at("value").text()).filter(|value| !value.is_empty());
        json!({"key": key, "value": value, "effect": fields.at("effect").required()})
    };
    let taints = fields.at("taints");
    let taints = taints.is_present().then(|| taints.items().iter().map(taint).collect::<Value>());
    json!({"provider": provider, "pool": pool, "nodes": nodes, "taints": taints})
}
