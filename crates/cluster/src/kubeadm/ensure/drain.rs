//! Drains a node by evictions, which respect disruption budgets. No pod is ever deleted to get around a budget.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::bail;
use futures::FutureExt;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Api, EvictParams, ListParams};
use kube::{Client, ResourceExt};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::plan::{Loss, StepContext};
use orbiter_kube::explain;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::api::edit_node;
use super::leaders::await_leaders;
use crate::kubeadm::observe::api::{ABSENCE, is_evicted};
use crate::kubeadm::observe::local_data::has_no_controller;
use crate::kubeadm::state::Absence;

/// The annotation on a Node that Orbiter, and nobody else, has cordoned.
const CORDON: &str = "orbiter/cordon";
const POLL: Duration = Duration::from_millis(500);

/// Returns once the pods are gone. If they are not in time, the cordon is undone.
/// A pod that no controller would make again is evicted only if it is among the `consented` losses.
pub async fn drain(
    client: Client,
    node: &str,
    consented: &[Loss],
    timeout: Duration,
    context: &StepContext,
) -> anyhow::Result<()> {
    await_leaders(&client, context).await?;
    set_absence(client.clone(), node, Some(Absence::Draining)).await?;
    let (deadline, mut first_pods) = (Instant::now() + timeout, None);
    loop {
        let obstacle = match evict_all(&client, node, consented, &mut first_pods).await {
            Ok(None) => return set_absence(client, node, Some(Absence::Drained)).await,
            Ok(Some(obstacle)) => obstacle,
            Err(error) => explain(error).to_string(),
        };
        if Instant::now() >= deadline {
            set_absence(client, node, None).await?;
            bail!(
                "the drain was undone after {}: {obstacle}; clear that, or raise `drainTimeout`",
                HumanDuration(timeout)
            );
        }
        context.progress(format!("draining: {obstacle}"));
        // If a newer commit ends this, the next plan undoes the cordon.
        context.wait_for(sleep(POLL).map(Ok)).await?;
    }
}

/// The UIDs of the pods that the node had when the drain began, and of their controllers.
struct FirstPods {
    pods: BTreeSet<String>,
    controllers: BTreeSet<String>,
}

impl FirstPods {
    fn of(pods: &[Pod]) -> Self {
        let controllers = pods.iter().flat_map(Pod::owner_references).map(|owner| owner.uid.clone());
        Self { pods: pods.iter().filter_map(Pod::uid).collect(), controllers: controllers.collect() }
    }

    /// A pod with a `nodeName`, or one that tolerates the cordon, comes back after each eviction.
    fn has_come_back(&self, pod: &Pod) -> bool {
        pod.uid().is_some_and(|uid| !self.pods.contains(&uid))
            && pod.owner_references().iter().any(|owner| self.controllers.contains(&owner.uid))
    }
}

/// Tries once to evict every pod. Returns what still blocks the drain, preferring a refusal to a pod that is ending.
async fn evict_all(
    client: &Client,
    node: &str,
    consented: &[Loss],
    first_pods: &mut Option<FirstPods>,
) -> kube::Result<Option<String>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let mut pods: Vec<_> =
        Api::<Pod>::all(client.clone()).list(&on_node).await?.into_iter().filter(is_evicted).collect();
    let first_pods = first_pods.get_or_insert_with(|| FirstPods::of(&pods));
    pods.retain(|pod| !first_pods.has_come_back(pod));
    let running = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let evictions: Vec<_> = running.map(|pod| evict(client, pod, consented)).collect();
    let refusal = join_all(evictions).await.into_iter().flatten().next();
    Ok(refusal.or_else(|| pods.first().map(|pod| format!("{} has not ended", full_name(pod)))))
}

/// Returns the refusal, if there is one.
async fn evict(client: &Client, pod: &Pod, consented: &[Loss]) -> Option<String> {
    if has_no_controller(pod) && !consented.iter().any(|loss| pod.uid().as_ref() == Some(&loss.id)) {
        return Some(format!("{} has no controller, and came after the plan was made", full_name(pod)));
    }
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace()?);
    let why = match pods.evict(&pod.name_any(), &EvictParams::default()).await.err()? {
        kube::Error::Api(status) if status.is_not_found() => return None,
        kube::Error::Api(status) => {
            let naming_the_budget = status.details.and_then(|details| details.causes.into_iter().next());
            naming_the_budget.map_or(status.message, |cause| cause.message)
        }
        error => explain(error).to_string(),
    };
    Some(format!("{} may not be evicted: {why}", full_name(pod)))
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

pub async fn set_absence(client: Client, node: &str, absence: Option<Absence>) -> anyhow::Result<()> {
    edit_node(client, node, |node| absence_patch(node, absence)).await
}

/// A cordon that somebody else had set stays theirs.
fn absence_patch(node: &Node, absence: Option<Absence>) -> Value {
    let is_cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
    let is_ours = node.annotations().contains_key(CORDON) || !is_cordoned;
    let cordon = (absence.is_some() && is_ours).then_some("true");
    let annotations = json!({ABSENCE: absence.map(|absence| json!(absence).to_string()), CORDON: cordon});
    json!({"metadata": {"annotations": annotations}, "spec": {"unschedulable": absence.is_some() || !is_ours}})
}
