//! `Workspace`: a namespace, its quota and the requests of containers that state none.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::mistake::Mistake;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::At;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::blueprint::Blueprint;
use crate::common::{DnsLabel, manifest, own_name};
use crate::declared::{Workload, workload};
use crate::object::Quantity;
use crate::quota::{COMPUTE, GPU, GPU_MEMORY, canonical};

/// The name of the ResourceQuota and the LimitRange. It is fixed, so that renaming the workload replaces neither.
const POLICY_NAME: &str = "workspace";
const COMMON_LIMITS: &str = "cpu memory gpu gpuMemory pods requests.cpu requests.memory requests.storage limits.cpu \
    limits.memory persistentvolumeclaims services secrets configmaps count/RESOURCE.GROUP";

type Quantities = BTreeMap<At<String>, At<String>>;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "WorkspaceSpec")]
pub struct Spec {
    /// Default: the workload's name.
    pub namespace: Option<DnsLabel>,
    /// Labels of the namespace.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Limits by `cpu` and `memory` (requests), `gpu`, `gpuMemory` (MiB), or any name that a ResourceQuota knows.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Value>")]
    pub quota: Quantities,
    /// The `cpu`, `memory` and `ephemeral-storage` requests of containers that state none.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Value>")]
    pub default_requests: Quantities,
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<Workload>> {
    let spec: Spec = adapt.spec()?;
    let (hard, requests) = (hard(adapt, &spec.quota), default_requests(adapt, &spec.default_requests));
    let namespace = own_name(adapt, spec.namespace.as_ref(), "namespace")?;
    let body = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": spec.labels}});
    let mut manifests = vec![manifest(body, &adapt.place())];
    for (kind, given, spec) in [
        ("ResourceQuota", &spec.quota, json!({"hard": hard})),
        ("LimitRange", &spec.default_requests, json!({"limits": [{"type": "Container", "defaultRequest": requests}]})),
    ] {
        let body = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": POLICY_NAME}, "spec": spec});
        manifests.extend(given.keys().map(|key| &key.place).min().map(|place| manifest(body, place)));
    }
    let summary = format!("namespace {namespace}");
    Some(workload(summary, Blueprint { namespace, manifests, wait: true, ..Blueprint::default() }))
}

fn hard(adapt: &mut Adapt<'_>, quota: &Quantities) -> Map<String, Value> {
    let mut hard = Map::new();
    for (key, text) in quota {
        let name = match key.as_str() {
            "gpu" => Some(format!("requests.{GPU}")),
            "gpuMemory" => Some(format!("requests.{GPU_MEMORY}")),
            other => canonical(other),
        };
        let Some(name) = name else {
            adapt.report(if key.contains('/') {
                Mistake::new(&key.place, "a quota would never charge this", "write it as requests.DOMAIN/NAME")
            } else {
                Mistake::unknown(&key.place, "resource", key, COMMON_LIMITS.split_whitespace())
            });
            continue;
        };
        match limit(&name, text) {
            Err(error) => adapt.report(Mistake::from_error(&text.place, error)),
            Ok(_) if hard.contains_key(&name) => {
                adapt.mistake(&key.place, format!("{name} is limited twice"), "keep one")
            }
            Ok(limit) => drop(hard.insert(name, limit.into())),
        }
    }
    hard
}

fn limit(name: &str, text: &str) -> Result<String, String> {
    let amount: Quantity = text.parse()?;
    if name.ends_with(GPU_MEMORY) && text.ends_with(['i', 'M', 'G', 'T', 'P', 'E']) {
        let mebibytes = amount.whole(1 << 20).map(|count| count.to_string());
        return mebibytes.ok_or_else(|| format!("{text} is not a whole number of MiB; write it in Mi or Gi"));
    }
    if amount.whole(1).is_none() && !name.ends_with(".cpu") {
        return Err(format!(
            "{text} is a fraction of {name}; use a whole number (`m` means a thousandth, `M` a million)"
        ));
    }
    Ok(amount.show(name))
}

fn default_requests(adapt: &mut Adapt<'_>, requests: &Quantities) -> Map<String, Value> {
    let read = |(key, text): (&At<String>, &At<String>)| {
        let amount = if COMPUTE.contains(&key.as_str()) {
            limit(&format!("requests.{key}"), text).map_err(|error| Mistake::from_error(&text.place, error))
        } else {
            Err(Mistake::unknown(&key.place, "resource", key, COMPUTE))
        };
        Some((key.value.clone(), amount.map_err(|mistake| adapt.report(mistake)).ok()?.into()))
    };
    requests.iter().filter_map(read).collect()
}
