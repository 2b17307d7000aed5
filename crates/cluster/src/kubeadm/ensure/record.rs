//! Writes a cluster's record to the state branch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::ensure;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::StepContext;
use orbiter_engine::state::StoredState;
use serde_json::Value;

use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::hardening::encryption::EncryptionKeys;

/// Fails unless the record is still the one that the plan saw, so that two inits can never both start.
pub async fn begin_init(
    context: &StepContext,
    cluster: &TreePath,
    before: Option<ClusterRecord>,
    record: ClusterRecord,
    encryption: Option<EncryptionKeys>,
) -> anyhow::Result<()> {
    let (is_ours, value) = (Arc::new(AtomicBool::new(false)), serde_json::to_value(&record)?);
    let (outcome, path) = (is_ours.clone(), cluster.clone());
    let begin = move |stored: &mut StoredState| {
        let is_same = |own: EncryptionKeys| Some(own.activated()) == encryption;
        let is_free = EncryptionKeys::stored(stored, &path).is_ok_and(|own| own.is_none_or(is_same))
            && ClusterRecord::recorded(stored, &path).is_ok_and(|now| now == before || now.as_ref() == Some(&record));
        outcome.store(is_free, Ordering::SeqCst);
        if is_free {
            stored.records.insert(path.clone(), value.clone());
            encryption.iter().for_each(|keys| keys.store(stored, &path));
        }
    };
    context.update_state(&format!("Begin to initialize {cluster}"), begin).await?;
    ensure!(is_ours.load(Ordering::SeqCst), "another init of this cluster has begun; run again");
    Ok(())
}

pub async fn complete_init(context: StepContext, cluster: TreePath) -> anyhow::Result<()> {
    set_true(&context, &format!("Finish initializing {cluster}"), cluster, "complete").await
}

pub async fn begin_detaching(context: StepContext, cluster: TreePath) -> anyhow::Result<()> {
    set_true(&context, &format!("Begin to detach {cluster}"), cluster, "detaching").await
}

/// Sets one field of the record, if there is a record.
async fn set_true(context: &StepContext, why: &str, cluster: TreePath, key: &'static str) -> anyhow::Result<()> {
    let set = move |stored: &mut StoredState| {
        if let Some(record) = stored.records.get_mut(&cluster).and_then(Value::as_object_mut) {
            record.insert(key.to_owned(), Value::Bool(true));
        }
    };
    context.update_state(why, set).await
}

pub async fn forget(context: StepContext, cluster: TreePath) -> anyhow::Result<()> {
    let why = format!("Forget {cluster}");
    let forget = move |stored: &mut StoredState| {
        stored.records.remove(&cluster);
        stored.secrets.remove(&cluster);
    };
    context.update_state(&why, forget).await
}
