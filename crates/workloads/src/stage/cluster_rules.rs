//! What a cluster's own settings mean for a workload: NetworkPolicies without effect, and Pod Security's exemption.

use std::collections::BTreeSet;

use orbiter_engine::kind::WorkloadRules;
use orbiter_engine::plan::Action;
use serde_json::json;

use super::WorkloadStage;
use super::compare::WorkloadState;
use super::plan::WorkloadPlanner;
use super::reason::WorkloadWait;
use super::step::{WorkloadStep, WorkloadTask};
use crate::object::{ObjectKey, pod_spec};

const NETWORK_POLICY: &str = "NetworkPolicy.networking.k8s.io";
const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

fn refusal(rules: WorkloadRules, key: &ObjectKey) -> Option<WorkloadWait> {
    (rules.refuses_network_policies && key.kind == NETWORK_POLICY).then(|| WorkloadWait::UnenforcedPolicy(key.clone()))
}

impl WorkloadStage {
    /// The reason why a workload with this object is blocked in a cluster with these rules.
    pub fn refusal_by_cluster(rules: WorkloadRules, key: &ObjectKey) -> Option<String> {
        refusal(rules, key).map(|reason| reason.to_string())
    }
}

impl WorkloadPlanner<'_> {
    /// A policy that is applied already blocks too, since it does not do what the tree says.
    pub(super) fn check_network_policies(&self, workload: &WorkloadState) -> Result<(), WorkloadWait> {
        workload.objects().find_map(|object| refusal(self.set.rules, &object.key)).map_or(Ok(()), Err)
    }

    /// Labels the namespaces of the pod network's pods as privileged, unless someone has given them a level.
    pub(super) fn exemption_step(&self, workload: &WorkloadState) -> Option<WorkloadStep> {
        if !self.set.rules.exempts_pod_network || !workload.entry.adapted.blueprint.network {
            return None;
        }
        let with_pods = workload.objects().filter(|object| pod_spec(&object.key.kind, &object.body).is_some());
        let namespaces: BTreeSet<_> = with_pods.map(|object| object.key.namespace.as_str()).collect();
        let mut step = self.empty_step(workload);
        // The API server's own settings exempt kube-system.
        for namespace in namespaces.into_iter().filter(|namespace| *namespace != "kube-system") {
            let key = ObjectKey::new("Namespace", "", namespace);
            let declared = self.desired.get(&key).map(|(_, object)| &object.body["metadata"]["labels"][ENFORCE]);
            let is_unlabelled = self.live.get(&key).is_some_and(|live| live["metadata"]["labels"][ENFORCE].is_null());
            if is_unlabelled
                && declared.is_none_or(|level| level.is_null())
                && let Some(address) = self.live.address(&key)
            {
                let patch = json!({"metadata": {"labels": {ENFORCE: "privileged"}}});
                step.push(Action::safe(format!("exempt {key} from Pod Security")), WorkloadTask::Patch(address, patch));
            }
        }
        step.unless_empty()
    }
}
