//! Turns the phases of the defaults, and the move of a CoreDNS pod, into steps.

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use orbiter_engine::disruption::Disruption;
use orbiter_engine::plan::{Action, Impact, Plan, StepContext, Target};
use orbiter_engine::state::StoredState;
use orbiter_kube::explain;
use serde_json::json;

use super::StepBuilder;
use crate::kubeadm::hardening::HardenedSince;
use crate::kubeadm::hardening::encryption::EncryptionKeys;
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::observe::api::{ApiAnswer, ENCRYPTED_WITH, PUBLISHED, SYSTEM};
use crate::kubeadm::plan::ClusterDecisions;
use crate::kubeadm::plan::coredns::dns_pod_to_move;
use crate::kubeadm::plan::hardening::{HardeningTask, next_task};
use crate::kubeadm::state::ClusterState;

const PAGE: u32 = 500;
const PARALLEL_WRITES: usize = 8;

pub fn add(
    round: RoundContext<'_>,
    answer: Option<&ApiAnswer>,
    state: &ClusterState,
    decisions: &ClusterDecisions,
    plan: &mut Plan,
) {
    let (path, target) = (&round.config.path, Target::part("hardening"));
    let connect = || StepBuilder { round, answer, target: &Target::whole(), etcd: None }.client();
    // The step itself restarts nothing. Its impact tells the plan's reader what follows from it.
    let leading_to_restarts = |text: &str| [Action::new(Impact::Disruptive, text).disrupting(Disruption::None)];
    let cluster = path.clone();
    match next_task(round.config, state, decisions) {
        Ok(None) => {}
        Err(reason) => plan.wait(path, target, &reason),
        Ok(Some(HardeningTask::Begin { with_key })) => {
            let keys = with_key.then(EncryptionKeys::generate);
            let why = format!("Turn on the defaults for production in {path}");
            let begin = move |stored: &mut StoredState| {
                let Some(record) = stored.records.get_mut(&cluster).and_then(|it| it.as_object_mut()) else { return };
                record.entry("hardened").or_insert(json!(HardenedSince::Later));
                if let Some(keys) = &keys {
                    keys.add_to(stored, &cluster);
                }
            };
            let actions = leading_to_restarts("turn on the defaults for production, which each node then gets in turn");
            plan.step(path, target, actions, |context| async move { context.update_state(&why, begin).await });
        }
        Ok(Some(HardeningTask::ActivateKey(name))) => {
            let actions =
                leading_to_restarts(&format!("encrypt new Secrets with {name}, on each control plane in turn"));
            let why = format!("Activate the encryption key {name} of {path}");
            let activate = move |stored: &mut StoredState| {
                if let Ok(Some(keys)) = EncryptionKeys::stored(stored, &cluster) {
                    keys.activating(&name).store(stored, &cluster);
                }
            };
            plan.step(path, target, actions, |context| async move { context.update_state(&why, activate).await });
        }
        Ok(Some(HardeningTask::RewriteSecrets(key))) => {
            let (client, action) = (connect(), Action::safe("encrypt the existing Secrets"));
            plan.step(path, target, [action], |context| async move { rewrite(client()?, &key, &context).await });
        }
    }
    if let Some(pod) = dns_pod_to_move(state, decisions).map(str::to_owned) {
        let (client, action) = (connect(), Action::safe("move a pod to another node"));
        plan.step(path, Target::part("coredns"), [action], |_| async move {
            let pods = Api::<Pod>::namespaced(client()?, SYSTEM);
            pods.delete_opt(&pod, &DeleteParams::default()).await.map(drop).map_err(explain)
        });
    }
}

/// An empty patch makes the API server store a Secret again if it is not under the active key, and else changes
/// nothing. Only metadata travels. The key's name is noted in the cluster, so a restore takes that note back too.
async fn rewrite(client: Client, key: &str, context: &StepContext) -> anyhow::Result<()> {
    // All names are listed first, as a list's continuation expires after a few minutes.
    let (all, mut names, mut page) =
        (Api::<Secret>::all(client.clone()), Vec::new(), ListParams::default().limit(PAGE));
    loop {
        let listed = all.list_metadata(&page).await.map_err(explain)?;
        names.extend(listed.items.iter().map(|secret| (secret.namespace().unwrap_or_default(), secret.name_any())));
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            break;
        }
    }
    context.progress(format!("writing {} Secrets again", names.len()));
    let writes = stream::iter(names).map(|(namespace, name)| touch(client.clone(), namespace, name));
    writes.buffer_unordered(PARALLEL_WRITES).try_collect::<()>().await?;
    let note = Patch::Merge(json!({"data": {ENCRYPTED_WITH: key}}));
    let maps = Api::<ConfigMap>::namespaced(client, SYSTEM);
    maps.patch(PUBLISHED, &PatchParams::default(), &note).await.map(drop).map_err(explain)
}

async fn touch(client: Client, namespace: String, name: String) -> anyhow::Result<()> {
    let secrets = Api::<Secret>::namespaced(client, &namespace);
    match secrets.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(json!({}))).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop).map_err(explain).with_context(|| format!("cannot write {namespace}/{name} again")),
    }
}
