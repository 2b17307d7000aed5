//! Decides, without I/O, the next phase on the way to the defaults.
//!
//! A phase only changes the state branch. The ordinary rollout then brings it to the machines, and the next phase
//! waits until that has ended. So no API server writes with a key before all can read with it.

use orbiter_engine::plan::{WaitKind, WaitReason};

use super::ClusterDecisions;
use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::state::{ClusterState, Install, InstallPhase, ObservedMachine};

#[derive(Debug, PartialEq, Eq)]
pub enum HardeningTask {
    /// Records that the cluster has the defaults, and stores a key that is only read with, unless it needs none.
    Begin { with_key: bool },
    /// Makes this key the one that Secrets are written with.
    ActivateKey(String),
    /// Writes every Secret again, which encrypts it with this key.
    RewriteSecrets(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "hardening-")]
pub enum HardeningWait {
    #[error("the defaults for production follow once every node has the present settings and version")]
    NodesNotCurrent,
    #[error("Secrets are encrypted once every control plane is healthy and can read them with the new key")]
    KeyNotEverywhere,
    #[error("older Secrets are encrypted once every control plane is healthy and writes with the key")]
    KeyNotActiveEverywhere,
}

impl WaitReason for HardeningWait {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::AfterOthers
    }
}

/// `decisions` are those of the ordinary planner in the same round.
pub fn next_task(
    config: &ClusterConfig,
    state: &ClusterState,
    decisions: &ClusterDecisions,
) -> Result<Option<HardeningTask>, HardeningWait> {
    let Some(record) = state.record.as_ref().filter(|record| record.complete) else { return Ok(None) };
    let (hardening, is_settled) = (&config.hardening, are_control_planes_current(state, decisions));
    let (is_wanted, needs_key) = (hardening.is_wanted(record), !config.has_own_encryption());
    let with_key = needs_key && hardening.encryption.is_none();
    if is_wanted && (record.hardened.is_none() || with_key) {
        // With last good values on record, a failed trial of the defaults leaves joins and repairs possible.
        let may_begin =
            is_settled && state.changes.of(SettingsGroup::Kubelet).is_none() && decisions.lacking.is_empty();
        return may_begin.then_some(Some(HardeningTask::Begin { with_key })).ok_or(HardeningWait::NodesNotCurrent);
    }
    let keys = &hardening.control_plane;
    let (task, reason) = match (keys.encryption_keys.first().filter(|_| needs_key), &keys.active_key, &state.api) {
        (Some(key), None, _) => (HardeningTask::ActivateKey(key.clone()), HardeningWait::KeyNotEverywhere),
        (Some(_), Some(key), Ok(api)) if api.secrets_encrypted_with.as_ref() != Some(key) => {
            (HardeningTask::RewriteSecrets(key.clone()), HardeningWait::KeyNotActiveEverywhere)
        }
        _ => return Ok(None),
    };
    is_settled.then_some(Some(task)).ok_or(reason)
}

/// Whether every API server runs with kubeadm's present settings, no undo can take them back, and a join gets them.
fn are_control_planes_current(state: &ClusterState, decisions: &ClusterDecisions) -> bool {
    let is_current = |install: &Install| {
        install.phase == InstallPhase::Joined
            && install.serves_api
            && !install.unfinished
            && !install.differs.contains(&SettingsGroup::Kubeadm)
    };
    let has_them = |machine: &ObservedMachine| !machine.busy && machine.install().is_some_and(is_current);
    let is_listed_and_current =
        |name: &str| state.machines.iter().any(|machine| machine.name.as_str() == name && has_them(machine));
    let published = state.api.as_ref().ok().and_then(|api| api.published);
    let (control_planes, voters) = (&decisions.status.control_planes, &decisions.status.quorum.0);
    state.are_all_listed()
        && state.changes.of(SettingsGroup::Kubeadm).is_none()
        && published.is_some_and(|published| !published.settings_differ)
        && voters.keys().all(|voter| is_listed_and_current(voter))
        && state.machines.iter().filter(|machine| control_planes.contains(&machine.name)).all(|machine| {
            // A spare that does not answer has no member in etcd, and so serves no API.
            has_them(machine) || (machine.install().is_none() && !machine.busy)
        })
}
