//! Which objects may be deleted, and what Kubernetes would delete along with them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use orbiter_kube::{ApiConnection, Detail, Discovery, qualified_kind};
use serde_json::Value;

use super::live::LiveObjects;
use crate::declared::WorkloadEntry;
use crate::object::{CLAIM, CRD, Json, Object, ObjectKey, SNAPSHOT, defined_kind};
use crate::object::{fields, is_terminating, marks, stateful_set};

/// The kinds that no controller makes again as they were.
const IRREPLACEABLE: [&str; 3] = [CLAIM, SNAPSHOT, "Namespace"];
/// The kinds that Kubernetes and controllers put into a namespace as they run.
const TRANSIENT: [&str; 6] = [
    "Event",
    "Event.events.k8s.io",
    "Endpoints",
    "EndpointSlice.discovery.k8s.io",
    "Lease.coordination.k8s.io",
    "PodMetrics.metrics.k8s.io",
];

/// Why an object stays although it has left the tree. `entry` is its workload, if that is still in the tree.
pub fn why_it_stays(key: &ObjectKey, body: &Value, is_network: bool, entry: Option<&WorkloadEntry>) -> Option<String> {
    match entry {
        Some(entry) if entry.flags.destroy => None,
        _ if key.holds_data() => Some("may hold data".to_owned()),
        _ if is_network => Some("is part of the pod network".to_owned()),
        Some(_) => None,
        None => body.annotation(marks::NEEDS_DESTROY).map(str::to_owned),
    }
}

/// The claims that Kubernetes deletes when this object is applied over the live one.
pub fn claims_scaled_away(object: &Object, live: &LiveObjects) -> Vec<ObjectKey> {
    // A manifest without `replicas` leaves an autoscaler's number alone, and resets one that it had set itself.
    let scales = |it: &fields::Difference<'_>| it.path == "spec.replicas" || it.path.starts_with("spec.ordinals");
    if object.key.kind == stateful_set::KIND
        && !live.autoscaled.contains(&object.key)
        && let Some(current) = live.get(&object.key)
        && fields::differences(&object.body, current, object.manager()).iter().any(scales)
    {
        return stateful_set::claims_scaled_away(&object.key, current, &object.body);
    }
    Vec::new()
}

#[derive(Default)]
pub struct Dependents {
    /// The objects for which all of this was read.
    pub read_for: BTreeSet<ObjectKey>,
    /// Every object of an irreplaceable kind in the cluster.
    pub irreplaceable: BTreeMap<ObjectKey, OwnedObject>,
    /// The metadata of what each Namespace holds, and of the objects of each CustomResourceDefinition.
    pub contents: BTreeMap<ObjectKey, Vec<(ObjectKey, Value)>>,
}

pub struct OwnedObject {
    pub live: Value,
    /// The UIDs of its owners, their owners, and so on.
    pub owners: BTreeSet<String>,
}

impl Dependents {
    pub async fn read(cluster: &ApiConnection, live: &LiveObjects, keys: BTreeSet<ObjectKey>) -> anyhow::Result<Self> {
        let mut this = Self::default();
        if keys.is_empty() {
            return Ok(this);
        }
        let catalog = &live.catalog;
        let lists = try_join_all(IRREPLACEABLE.map(|kind| list(cluster, catalog, kind, "", Detail::Whole))).await?;
        let mut owners = Owners { cluster, catalog, references: BTreeMap::new() };
        for (key, live) in lists.into_iter().flatten().filter(|(_, live)| !is_ephemeral(live)) {
            this.irreplaceable.insert(key.clone(), OwnedObject { owners: owners.of(&key, &live).await?, live });
        }
        for key in keys.iter().filter(|key| key.has_contents()) {
            let (kinds, namespace): (Vec<String>, &str) = if key.kind == CRD {
                (live.get(key).map(defined_kind).into_iter().collect(), "")
            } else {
                let kinds = catalog.namespaced_kinds().iter().filter(|it| !TRANSIENT.contains(&it.as_str()));
                (kinds.cloned().collect(), &key.name)
            };
            let lists: Vec<_> =
                kinds.iter().map(|kind| list(cluster, catalog, kind, namespace, Detail::Metadata)).collect();
            this.contents.insert(key.clone(), try_join_all(lists).await?.into_iter().flatten().collect());
        }
        Ok(Self { read_for: keys, ..this })
    }
}

/// The claim of a generic ephemeral volume goes with its pod by design.
fn is_ephemeral(live: &Value) -> bool {
    references(live).iter().any(|owner| owner["kind"] == "Pod" && owner["controller"] == true)
}

pub fn references(live: &Value) -> &[Value] {
    live["metadata"]["ownerReferences"].items()
}

async fn list(
    cluster: &ApiConnection,
    catalog: &Discovery,
    kind: &str,
    namespace: &str,
    detail: Detail,
) -> anyhow::Result<Vec<(ObjectKey, Value)>> {
    ensure!(!catalog.is_stale(kind), "cannot list {kind}: the server of its API group does not answer");
    let Some(resource) = catalog.versions(kind).first() else { return Ok(Vec::new()) };
    let listed = cluster.list(resource, namespace, "", detail).await.with_context(|| format!("cannot list {kind}"))?;
    let staying = listed.into_iter().filter(|live| !is_terminating(live));
    Ok(staying.map(|live| (ObjectKey::listed(kind, &live), live)).collect())
}

/// Follows owner references upwards, and reads each owner once.
struct Owners<'a> {
    cluster: &'a ApiConnection,
    catalog: &'a Discovery,
    /// By UID, the owner references of each owner that was read.
    references: BTreeMap<String, Vec<Value>>,
}

impl Owners<'_> {
    async fn of(&mut self, key: &ObjectKey, live: &Value) -> anyhow::Result<BTreeSet<String>> {
        let (mut found, mut pending) = (BTreeSet::new(), references(live).to_vec());
        while let Some(reference) = pending.pop() {
            let uid = reference["uid"].text().to_owned();
            if !found.insert(uid.clone()) {
                continue;
            }
            if !self.references.contains_key(&uid) {
                let owner = self.get(&reference, &key.namespace).await;
                let owner = owner.with_context(|| format!("cannot read the owners of {key}"))?;
                self.references.insert(uid.clone(), references(&owner.unwrap_or_default()).to_vec());
            }
            pending.extend_from_slice(&self.references[&uid]);
        }
        Ok(found)
    }

    async fn get(&self, reference: &Value, namespace: &str) -> anyhow::Result<Option<Value>> {
        let kind = qualified_kind(reference["apiVersion"].text(), reference["kind"].text());
        let resource = self.catalog.versions(&kind).first().filter(|it| !it.namespaced || !namespace.is_empty());
        let Some(resource) = resource else { return Ok(None) };
        let key = ObjectKey::new(&kind, if resource.namespaced { namespace } else { "" }, reference["name"].text());
        self.cluster.get(&key.at(resource)).await
    }
}
