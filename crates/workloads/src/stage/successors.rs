//! The order between old objects and those that take their place.

use serde_json::Value;

use super::compare::WorkloadState;
use super::plan::WorkloadPlanner;
use super::step::WorkloadTask;
use crate::object::health::{ObjectHealth, has_job_ended, health};
use crate::object::{Json, Object, ObjectKey, ObjectRole, marks, pod_spec};

impl WorkloadPlanner<'_> {
    /// The unready object for which the leaving object `key` has to stay: old pods may still use a configuration, and
    /// they serve until their successors do. What grants access, such as a RoleBinding, never waits.
    pub fn unready_successor(&self, workload: &str, key: &ObjectKey, live: &Value) -> Option<&ObjectKey> {
        let old_pods = pod_spec(&key.kind, live);
        if old_pods.is_none() && !matches!(key.kind.as_str(), "ConfigMap" | "Secret") {
            return None;
        }
        let own = self.workloads.get(workload);
        // A strategy decides for itself which of its objects stay.
        let counts = |other: &&&WorkloadState| {
            own.is_none_or(|own| own.name() == other.name())
                && other.health != ObjectHealth::Ready
                && other.decision.is_none()
        };
        let is_successor = |other: &WorkloadState, object: &Object| {
            let (Some(new_pods), Some(new)) = (pod_spec(&object.key.kind, &object.body), self.live.get(&object.key))
            else {
                return false;
            };
            let is_new = !other.baselines.contains_key(crate::object::uid(new));
            let replaces = match old_pods {
                Some(old_pods) => is_new && object.key.kind == key.kind && !exclude_each_other(old_pods, new_pods),
                None => is_new || own.is_some(),
            };
            replaces && object.key.namespace == key.namespace && health(&object.key.kind, new) != ObjectHealth::Ready
        };
        let mut others = self.workloads.values().filter(counts);
        others.find_map(|other| other.objects().find(|it| is_successor(other, it))).map(|object| &object.key)
    }

    /// The objects that must be deleted before `object` can be applied: a finished Job of its name with other pods,
    /// and a Service that has left the tree and holds a node port which `object` asks for.
    pub fn objects_in_the_way(&self, object: &Object, replaces_pods: bool) -> Vec<(&ObjectKey, &Value)> {
        let recorded = self.records.values().flat_map(|record| &record.objects);
        let is_in_the_way = |key: &ObjectKey, live: &Value| match key.kind.as_str() {
            "Job.batch" => *key == object.key && replaces_pods && has_job_ended(live),
            _ => {
                !self.desired.contains_key(key) && node_ports(live).any(|it| node_ports(&object.body).any(|p| p == it))
            }
        };
        let may_collide = object.key.kind == "Job.batch" || node_ports(&object.body).next().is_some();
        if object.role != ObjectRole::Own || !may_collide || self.first_unknown().is_some() {
            return Vec::new();
        }
        let may_delete = |live: &Value| {
            marks::is_ours(live, &self.env.owner.id)
                && !marks::is_paused(live)
                && live.annotation(marks::FOUND).is_none()
        };
        let is_held = |key: &ObjectKey| {
            let mut holders = self.records.iter().filter(|(_, record)| record.objects.contains(key));
            holders
                .any(|(name, record)| record.network || self.is_paused(name) || self.pause_of_departed(name).is_some())
        };
        let of_kind =
            recorded.filter(|key| key.kind == object.key.kind).filter_map(|key| Some((key, self.live.get(key)?)));
        of_kind.filter(|(key, live)| is_in_the_way(key, live) && may_delete(live) && !is_held(key)).collect()
    }

    /// The dry run of `object`, without what it can have only once the objects in its way are gone.
    pub fn dry_run_of_successor(&self, object: &Object, in_the_way: &[(&ObjectKey, &Value)]) -> Option<WorkloadTask> {
        let (_, first) = in_the_way.first()?;
        let mut address = object.key.at(self.live.catalog.resource(&object.key.kind, object.api_version())?);
        let mut body = marks::marked(object, None, &self.env.owner.id);
        if object.key.kind == "Job.batch" {
            address.name = format!("dry-run-{}", crate::object::uid(first));
            body.put(&["metadata", "name"], address.name.as_str());
            // The server wants these labels to match the name.
            for label in ["job-name", "batch.kubernetes.io/job-name"] {
                body.take_at(&["spec", "template", "metadata", "labels", label]);
            }
        } else {
            in_the_way.iter().for_each(|(_, old)| drop_allocations(&mut body, old));
        }
        Some(WorkloadTask::DryRun(object.clone(), address, body))
    }
}

/// Takes the node ports and addresses that the Service `old` holds out of another Service.
fn drop_allocations(service: &mut Value, old: &Value) {
    for field in ["clusterIP", "clusterIPs", "healthCheckNodePort"] {
        if service["spec"][field] == old["spec"][field] {
            service.take_at(&["spec", field]);
        }
    }
    for port in service.pointer_mut("/spec/ports").and_then(Value::as_array_mut).into_iter().flatten() {
        if node_ports(old).any(|held| port["nodePort"] == held) {
            port.take_at(&["nodePort"]);
        }
    }
}

fn node_ports(service: &Value) -> impl Iterator<Item = u64> {
    service["spec"]["ports"].items().iter().filter_map(|port| port["nodePort"].as_u64())
}

/// Whether the new pods may need a claim or a host port that the old ones hold, and so could wait for them for ever.
fn exclude_each_other(old: &Value, new: &Value) -> bool {
    let exclusive = |pods: &Value| {
        let claims = pods["volumes"].items().iter().map(|volume| &volume["persistentVolumeClaim"]["claimName"]);
        let port_field = if pods["hostNetwork"] == true { "containerPort" } else { "hostPort" };
        let ports = pods["containers"].items().iter().flat_map(|it| it["ports"].items()).map(|port| &port[port_field]);
        claims.chain(ports).filter(|it| !it.is_null()).cloned().collect::<Vec<_>>()
    };
    let held = exclusive(old);
    exclusive(new).iter().any(|it| held.contains(it))
}
