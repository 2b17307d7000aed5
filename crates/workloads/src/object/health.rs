//! Whether a live object does its job, by its status.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use self::ObjectHealth::{Failed, Progressing, Ready};
use super::{CRD, Json, is_terminating};

/// Ordered from best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectHealth {
    Ready,
    Progressing(String),
    /// Waiting is not expected to fix it.
    Failed(String),
}

pub fn health(kind: &str, live: &Value) -> ObjectHealth {
    let (spec, status) = (&live["spec"], &live["status"]);
    let count = |key: &str| status[key].as_u64().unwrap_or(0);
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let is_controlled = matches!(kind, "Deployment.apps" | "StatefulSet.apps" | "DaemonSet.apps" | "ReplicaSet.apps");
    let observed = status["observedGeneration"].as_u64().or(is_controlled.then_some(0));
    if is_terminating(live) {
        return Progressing("it is being deleted".to_owned());
    }
    if observed.is_some_and(|observed| Some(observed) < live["metadata"]["generation"].as_u64()) {
        return Progressing("its controller has not seen the change yet".to_owned());
    }
    match kind {
        "Deployment.apps" => {
            let refused = condition(live, "ReplicaFailure", "True").map(explanation);
            let old = count("replicas").saturating_sub(count("updatedReplicas"));
            let lack = lack(count("updatedReplicas"), replicas, "updated")
                .or_else(|| (old > 0).then(|| format!("the new pods have yet to replace {old} old")))
                .or_else(|| lack(count("availableReplicas"), replicas, "available"));
            match (lack.map(|lack| refused.unwrap_or(lack)), condition(live, "Progressing", "False")) {
                (None, _) => Ready,
                (Some(lack), _) if spec["paused"] == true => Failed(format!("its rollout is paused, and {lack}")),
                (Some(lack), None) => Progressing(lack),
                (Some(lack), Some(_)) => Failed(format!("its progress deadline has passed, and {lack}")),
            }
        }
        "StatefulSet.apps" => {
            let held_back = spec["updateStrategy"]["rollingUpdate"]["partition"].as_u64().unwrap_or(0);
            let to_update = if rolls(live) { replicas.saturating_sub(held_back) } else { 0 };
            let outdated = lack(count("updatedReplicas"), to_update, "updated");
            pending(outdated.or(lack(count("readyReplicas"), replicas, "ready")))
        }
        "DaemonSet.apps" => {
            let nodes = count("desiredNumberScheduled");
            let outdated = lack(count("updatedNumberScheduled"), if rolls(live) { nodes } else { 0 }, "updated");
            pending(outdated.or(lack(count("numberAvailable"), nodes, "available")))
        }
        "ReplicaSet.apps" | "ReplicationController" => pending(lack(count("readyReplicas"), replicas, "ready")),
        "Job.batch" => match condition(live, "Failed", "True") {
            Some(failed) => Failed(explanation(failed)),
            None if spec["suspend"] == true => Ready,
            None => needs(live, "Complete"),
        },
        "Pod" if status["phase"] == "Succeeded" => Ready,
        "Pod" | "PersistentVolumeClaim" if matches!(status["phase"].text(), "Failed" | "Lost") => {
            Failed(format!("its phase is {}", status["phase"].text()))
        }
        "Pod" => needs(live, "Ready"),
        "PersistentVolumeClaim" if status["phase"] == "Pending" => pending(lack_of_volume(live)),
        "Service" if spec["type"] == "LoadBalancer" => {
            let has_address = !status["loadBalancer"]["ingress"][0].is_null() || !spec["externalIPs"][0].is_null();
            pending((!has_address).then(|| "no load balancer has given it an address".to_owned()))
        }
        CRD => needs(live, "Established"),
        _ if kind.ends_with("Route.gateway.networking.k8s.io")
            && !spec["parentRefs"][0].is_null()
            && status["parents"][0].is_null() =>
        {
            Progressing("no controller of its gateways has accepted it".to_owned())
        }
        "APIService.apiregistration.k8s.io" => needs(live, "Available"),
        _ => by_conditions(live),
    }
}

/// A claim that has a class, and for which no provisioner was asked, may be waiting for its first pod.
fn lack_of_volume(claim: &Value) -> Option<String> {
    match claim.annotation("volume.kubernetes.io/storage-provisioner") {
        Some(provisioner) => Some(format!("{provisioner} has not made its volume yet")),
        None if claim["spec"]["storageClassName"].text().is_empty() => {
            Some("it has no storage class, and no volume is bound to it".to_owned())
        }
        None => None,
    }
}

/// The conditions by which Kubernetes' conventions and the Gateway API say that an object works.
const WORKING: [&str; 5] = ["Ready", "Available", "Accepted", "Programmed", "ResolvedRefs"];

/// A route has its conditions once for each of its parents.
fn working_conditions(live: &Value) -> impl Iterator<Item = &Value> {
    let of_parents = live["status"]["parents"].items().iter().flat_map(|parent| parent["conditions"].items());
    live["status"]["conditions"].items().iter().chain(of_parents).filter(|it| WORKING.contains(&it["type"].text()))
}

fn by_conditions(live: &Value) -> ObjectHealth {
    if let Some(stalled) = condition(live, "Stalled", "True") {
        return Failed(explanation(stalled));
    }
    let generation = live["metadata"]["generation"].as_u64();
    pending(working_conditions(live).find_map(|it| {
        if it["observedGeneration"].as_u64().is_some_and(|observed| Some(observed) < generation) {
            return Some("its controller has not seen the change yet".to_owned());
        }
        (it["status"] != "True").then(|| explanation(it))
    }))
}

/// The number by which [`has_stopped`] later judges an object that is ready now: the pods that its manifest asks for,
/// or else its generation. It is `None` for an object that cannot stop working.
pub fn baseline(kind: &str, manifest: &Value, live: &Value) -> Option<u64> {
    let has_health = matches!(kind, "Pod" | "APIService.apiregistration.k8s.io")
        || live["spec"]["type"] == "LoadBalancer"
        || working_conditions(live).next().is_some();
    match kind {
        "Deployment.apps" | "StatefulSet.apps" | "DaemonSet.apps" | "ReplicaSet.apps" | "ReplicationController" => {
            // What an autoscaler has scaled to zero is not in an outage when it wakes.
            [manifest, live].map(|object| object["spec"]["replicas"].as_u64().unwrap_or(1)).into_iter().min()
        }
        _ => has_health.then(|| live["metadata"]["generation"].as_u64().unwrap_or(0)),
    }
}

/// Whether an object that was ready with this [`baseline`], and now is not, has stopped working. An update that is
/// under way, or more replicas that have yet to start, are no outage.
pub fn has_stopped(kind: &str, live: &Value, baseline: u64, now: Timestamp) -> bool {
    let (status, generation) = (&live["status"], live["metadata"]["generation"].as_u64().unwrap_or(0));
    if status["observedGeneration"].as_u64().is_some_and(|observed| observed < generation) {
        return false;
    }
    let lacks_pods =
        |key: &str| status[key].as_u64().unwrap_or(0) < baseline.min(live["spec"]["replicas"].as_u64().unwrap_or(1));
    match kind {
        "Deployment.apps" => {
            let progress = condition(live, "Progressing", "True");
            // With `Recreate`, the condition does not change until the old pods are gone.
            let awaits_old_pods = live["spec"]["strategy"]["type"] == "Recreate"
                && status["updatedReplicas"].as_u64().unwrap_or(0) == 0
                && condition(live, "ReplicaFailure", "True").is_none();
            let is_updating = awaits_old_pods || progress.is_some_and(|it| it["reason"] != "NewReplicaSetAvailable");
            !is_updating && lacks_pods("availableReplicas") && condition(live, "Available", "False").is_some()
        }
        "StatefulSet.apps" => {
            let held_back = live["spec"]["updateStrategy"]["rollingUpdate"]["partition"].as_u64().unwrap_or(0);
            let updated = status["updatedReplicas"].as_u64().unwrap_or(0);
            let is_at_partition = held_back > 0 && Some(updated + held_back) >= live["spec"]["replicas"].as_u64();
            let is_updating = rolls(live) && !is_at_partition && status["currentRevision"] != status["updateRevision"];
            (!is_updating || is_stuck(live, now)) && lacks_pods("readyReplicas")
        }
        // It is normal for a single node that joins or reboots to lack its pod.
        "DaemonSet.apps" => {
            (!rolls(live)
                || status["updatedNumberScheduled"] == status["desiredNumberScheduled"]
                || is_stuck(live, now))
                && lacks_pods("numberAvailable")
        }
        "ReplicaSet.apps" | "ReplicationController" => lacks_pods("readyReplicas"),
        _ => generation == baseline,
    }
}

/// Whether nothing has changed the object or its status for a while. Only a Deployment has a deadline of its own.
fn is_stuck(live: &Value, now: Timestamp) -> bool {
    const PROGRESS_DEADLINE: SignedDuration = SignedDuration::from_mins(5);
    let writes = live["metadata"]["managedFields"].items().iter().filter_map(|it| it["time"].text().parse().ok());
    writes.max().is_some_and(|last| now.duration_since(last) > PROGRESS_DEADLINE)
}

pub fn has_pod_ended(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].text(), "Succeeded" | "Failed")
}

pub fn has_job_ended(job: &Value) -> bool {
    ["Complete", "Failed"].iter().any(|name| condition(job, name, "True").is_some())
}

pub fn condition<'a>(live: &'a Value, name: &str, status: &str) -> Option<&'a Value> {
    live["status"]["conditions"].items().iter().find(|it| it["type"] == name && it["status"] == status)
}

fn explanation(condition: &Value) -> String {
    let words = ["message", "reason", "type"].into_iter().map(|key| condition[key].text()).find(|it| !it.is_empty());
    words.unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn rolls(live: &Value) -> bool {
    live["spec"]["updateStrategy"]["type"] != "OnDelete"
}

fn lack(have: u64, want: u64, state: &str) -> Option<String> {
    (have < want).then(|| format!("{have} of {want} pods are {state}"))
}

fn pending(cause: Option<String>) -> ObjectHealth {
    cause.map_or(Ready, Progressing)
}

fn needs(live: &Value, name: &str) -> ObjectHealth {
    pending(condition(live, name, "True").is_none().then(|| format!("it is not {name} yet")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::read::tests::yaml;

    fn judged(kind: &str, status: &str) -> &'static str {
        let live = yaml(&format!("{{metadata: {{generation: 2}}, spec: {{replicas: 2}}, status: {{{status}}}}}"));
        match health(kind, &live) {
            Ready => "ready",
            Progressing(_) => "progressing",
            Failed(_) => "failed",
        }
    }

    #[test]
    fn a_deployment_is_ready_once_only_its_new_pods_are_left_and_available() {
        let deployment = |generation, all, available, more| {
            let pods = format!("replicas: {all}, updatedReplicas: 2, availableReplicas: {available}");
            judged("Deployment.apps", &format!("observedGeneration: {generation}, {pods}, {more}"))
        };
        assert_eq!(deployment(2, 2, 2, ""), "ready");
        assert_eq!(deployment(1, 2, 2, ""), "progressing");
        assert_eq!(deployment(2, 3, 2, ""), "progressing");
        assert_eq!(deployment(2, 2, 1, ""), "progressing");
        assert_eq!(deployment(2, 2, 1, "conditions: [{type: Progressing, status: 'False'}]"), "failed");
    }

    #[test]
    fn an_outage_is_told_from_an_update_and_from_growth() {
        let now = "2027-01-01T12:00:00Z".parse().unwrap();
        let has_stopped = |kind, live: &Value, baseline| has_stopped(kind, live, baseline, now);
        let updating_since = |time: &str| {
            let metadata = format!("{{managedFields: [{{time: '2027-01-01T{time}:00Z'}}]}}");
            let live = format!("{{metadata: {metadata}, status: {{currentRevision: a, updateRevision: b}}}}");
            has_stopped("StatefulSet.apps", &yaml(&live), 1)
        };
        assert!(updating_since("11:54") && !updating_since("11:56"));
        let deployment = |available: u8, reason: &str, baseline| {
            let progressing = format!("{{type: Progressing, status: 'True', reason: {reason}}}");
            let conditions = format!("conditions: [{{type: Available, status: 'False'}}, {progressing}]");
            let live = format!("{{spec: {{replicas: 3}}, status: {{availableReplicas: {available}, {conditions}}}}}");
            has_stopped("Deployment.apps", &yaml(&live), baseline)
        };
        assert!(deployment(1, "NewReplicaSetAvailable", 3));
        assert!(!deployment(1, "NewReplicaSetAvailable", 1));
        assert!(!deployment(0, "ReplicaSetUpdated", 3));
        let set = |status: &str| has_stopped("StatefulSet.apps", &yaml(&format!("{{status: {{{status}}}}}")), 1);
        assert!(set("currentRevision: a, updateRevision: a") && !set("currentRevision: a, updateRevision: b"));
        let on_delete = "{spec: {updateStrategy: {type: OnDelete}}, status: {currentRevision: a, updateRevision: b}}";
        assert!(has_stopped("StatefulSet.apps", &yaml(on_delete), 1));
        let paused = yaml("{metadata: {generation: 1}, spec: {paused: true}, status: {observedGeneration: 1}}");
        assert!(matches!(health("Deployment.apps", &paused), Failed(_)));
        let widget = yaml("{metadata: {generation: 2}}");
        assert!(has_stopped("Widget.example.org", &widget, 2) && !has_stopped("Widget.example.org", &widget, 1));
    }

    #[test]
    fn a_load_balancer_is_ready_once_it_has_an_address_and_a_route_once_it_is_accepted() {
        assert_ne!(health("HTTPRoute.gateway.networking.k8s.io", &yaml("{spec: {parentRefs: [{name: a}]}}")), Ready);
        let is_ready = |text: &str| health("Service", &yaml(text)) == Ready;
        assert!(is_ready("{spec: {type: NodePort}}") && !is_ready("{spec: {type: LoadBalancer}}"));
        assert!(is_ready("{spec: {type: LoadBalancer}, status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}}"));
    }

    #[test]
    fn a_pending_claim_of_a_class_is_unready_once_its_provisioner_is_asked() {
        let mut claim = yaml("{spec: {storageClassName: disk}, status: {phase: Pending}}");
        assert_eq!(health("PersistentVolumeClaim", &claim), Ready);
        claim.put(&["metadata", "annotations", "volume.kubernetes.io/storage-provisioner"], "csi");
        assert_eq!(health("PersistentVolumeClaim", &claim), Progressing("csi has not made its volume yet".into()));
    }

    #[test]
    fn other_kinds_are_judged_by_their_counts_or_conditions() {
        let scheduled = "desiredNumberScheduled: 1, updatedNumberScheduled: 1";
        for (kind, status, expected) in [
            ("StatefulSet.apps", "observedGeneration: 2, updatedReplicas: 1, readyReplicas: 2", "progressing"),
            ("StatefulSet.apps", "observedGeneration: 2, updatedReplicas: 2, readyReplicas: 2", "ready"),
            ("DaemonSet.apps", "", "progressing"),
            ("DaemonSet.apps", &format!("observedGeneration: 2, {scheduled}"), "progressing"),
            ("Job.batch", "", "progressing"),
            ("Job.batch", "conditions: [{type: Failed, status: 'True'}]", "failed"),
            ("Job.batch", "conditions: [{type: Complete, status: 'True'}]", "ready"),
            ("PersistentVolumeClaim", "phase: Pending", "progressing"),
            ("PersistentVolumeClaim", "phase: Bound", "ready"),
            ("Widget.example.org", "conditions: [{type: Ready, status: 'False'}]", "progressing"),
            ("Widget.example.org", "conditions: [{type: Ready, status: 'True', observedGeneration: 1}]", "progressing"),
            ("Gateway.example.org", "conditions: [{type: Programmed, status: 'False'}]", "progressing"),
            ("Route.example.org", "parents: [{conditions: [{type: ResolvedRefs, status: 'False'}]}]", "progressing"),
            ("Widget.example.org", "", "ready"),
        ] {
            assert_eq!(judged(kind, status), expected, "{kind} {status}");
        }
    }
}
