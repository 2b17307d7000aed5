//! Finds the ConfigMaps and Secrets that have left the tree, but that the old pods of a Deployment still need.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_kube::{ApiConnection, Detail};
use serde_json::Value;

use super::compare::WorkloadState;
use super::dependents::references;
use super::live::LiveObjects;
use crate::object::health::{ObjectHealth, health};
use crate::object::references::configuration_of;
use crate::object::{DEPLOYMENT, Object, ObjectKey, uid};

/// The Deployment that needs an object, whichever workload either belongs to.
#[derive(Clone)]
pub struct OldPods {
    pub deployment: ObjectKey,
    /// Whether the Deployment's workload waits for its pods.
    pub are_awaited: bool,
}

/// The result is by leaving object. ReplicaSets are listed only in a namespace that has one and an unready Deployment.
pub async fn read(
    cluster: &ApiConnection,
    live: &LiveObjects,
    workloads: &[&WorkloadState],
    leaving: &BTreeSet<ObjectKey>,
) -> BTreeMap<ObjectKey, OldPods> {
    let mut by_namespace = BTreeMap::<&str, Vec<&ObjectKey>>::new();
    for key in leaving.iter().filter(|key| matches!(key.kind.as_str(), "ConfigMap" | "Secret")) {
        by_namespace.entry(&key.namespace).or_default().push(key);
    }
    let (mut needed, mut replica_sets) = (BTreeMap::new(), BTreeMap::new());
    // A strategy retains what its old pods need.
    for workload in workloads.iter().filter(|it| it.decision.is_none()) {
        let blueprint = &workload.entry.adapted.blueprint;
        let counts = |object: &&Object| object.key.kind == DEPLOYMENT && (blueprint.wait || blueprint.versions_secrets);
        for Object { key, body, .. } in workload.objects().filter(counts) {
            let Some(leaving) = by_namespace.get(key.namespace.as_str()) else { continue };
            let Some(deployment) = live.get(key) else { continue };
            let uses = |object: &Value| configuration_of(&object["spec"]["template"], &key.namespace);
            let mut used = uses(deployment);
            if health(DEPLOYMENT, deployment) != ObjectHealth::Ready {
                if !replica_sets.contains_key(&key.namespace) {
                    replica_sets.insert(key.namespace.clone(), list_replica_sets(cluster, live, &key.namespace).await);
                }
                match &replica_sets[&key.namespace] {
                    Some(sets) => used.extend(sets.iter().filter(|it| has_pods_of(it, deployment)).flat_map(uses)),
                    None => used.extend(leaving.iter().copied().cloned()),
                }
            }
            let pods = OldPods { deployment: key.clone(), are_awaited: blueprint.wait };
            needed.extend(used.difference(&uses(body)).map(|object| (object.clone(), pods.clone())));
        }
    }
    needed
}

async fn list_replica_sets(cluster: &ApiConnection, live: &LiveObjects, namespace: &str) -> Option<Vec<Value>> {
    cluster.list(live.catalog.versions("ReplicaSet.apps").first()?, namespace, "", Detail::Whole).await.ok()
}

fn has_pods_of(replica_set: &Value, deployment: &Value) -> bool {
    references(replica_set).iter().any(|owner| owner["uid"] == uid(deployment))
        && ["spec", "status"].iter().any(|part| replica_set[part]["replicas"].as_u64() > Some(0))
}
