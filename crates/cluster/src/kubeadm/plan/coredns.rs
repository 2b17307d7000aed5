//! Decides, without I/O, whether a pod of CoreDNS should move to another node.

use super::ClusterDecisions;
use crate::kubeadm::config::CONTROL_PLANE_ROLE;
use crate::kubeadm::state::{ClusterState, ObservedNode};

const TAINTS_OF_OUTAGE: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// A pod of CoreDNS to delete, if all run on one node although the scheduler would now choose another.
/// None moves while the scheduler could choose a node that is about to leave.
pub fn dns_pod_to_move<'a>(state: &'a ClusterState, decisions: &ClusterDecisions) -> Option<&'a str> {
    let api = state.api.as_ref().ok().filter(|api| api.is_dns_spread_by_scheduler && api.rolling.is_empty())?;
    let pods: Vec<_> = api.pods.iter().filter(|pod| pod.component == "kube-dns").collect();
    let [first, .., last] = pods[..] else { return None };
    let is_tolerated = |(key, effect): &(String, String)| {
        effect == "PreferNoSchedule"
            || key == "CriticalAddonsOnly"
            // A Node keeps these for some seconds after it has become Ready, and every pod tolerates them.
            || (effect == "NoExecute" && TAINTS_OF_OUTAGE.contains(&key.as_str()))
            || (key == CONTROL_PLANE_ROLE && effect == "NoSchedule")
    };
    let has_room = |node: &ObservedNode| {
        let is_busy = state.machines.iter().any(|machine| machine.busy && machine.id == node.machine);
        Some(&node.name) != first.node.as_ref()
            && node.is_ready()
            && node.machine.is_some()
            && node.absence.is_none()
            && node.taints.keys().all(is_tolerated)
            && !is_busy
    };
    let are_together = pods.iter().all(|pod| pod.trouble.is_none() && pod.node == first.node);
    let leaves = |node: &ObservedNode| {
        let mut own = state.machines.iter().filter(|machine| machine.id == node.machine);
        own.any(|machine| machine.is_unwanted() || decisions.leavers.contains(&machine.name))
    };
    let may_be_chosen = api.nodes.iter().any(|node| has_room(node) && leaves(node));
    (are_together && !may_be_chosen && api.nodes.iter().any(has_room)).then_some(&last.name)
}
