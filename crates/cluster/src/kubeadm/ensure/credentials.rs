//! The steps that take a rotation or a move to its next phase.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Secret as KubeSecret};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{StepContext, Target};
use orbiter_engine::state::StoredState;
use orbiter_kube::explain;
use serde_json::json;

use super::machine::TargetMachine;
use super::{StepBuilder, StepFn, work};
use crate::kubeadm::cluster_record::{ClusterRecord, RotationPhase};
use crate::kubeadm::credentials::CredentialsTask;
use crate::kubeadm::hardening::encryption::EncryptionKeys;
use crate::kubeadm::observe::api::SYSTEM;
use crate::kubeadm::pki::ClusterKeys;

/// A cluster's record and keys, which one commit changes together.
struct Stored {
    record: ClusterRecord,
    keys: ClusterKeys,
    encryption: Option<EncryptionKeys>,
}

impl StepBuilder<'_> {
    /// `members` are asked whether they reach a new endpoint.
    pub(super) fn change_credentials(&self, task: CredentialsTask, members: &[Name]) -> Result<StepFn> {
        let (config, before) = (self.round.config, self.record()?.clone());
        let encryption = config.hardening.encryption.clone().filter(|_| !config.has_own_encryption());
        let mut stored = Stored { record: before.clone(), keys: self.keys()?.clone(), encryption };
        let before = (before, config.hardening.encryption.clone());
        let machine = |name: &Name| Ok((name.clone(), StepBuilder { target: &Target::from(name), ..*self }.machine()?));
        let machines = members.iter().map(machine).collect::<Result<Vec<_>>>()?;
        let (path, client) = (config.path.clone(), self.client());
        Ok(work(move |context| async move {
            stored.apply(&task)?;
            match task {
                CredentialsTask::SwitchEndpoint(_) => check_endpoint(&machines, &stored.record.server()).await?,
                CredentialsTask::ContinueRotation(RotationPhase::RestartPods) => renew_tokens(client()?).await?,
                CredentialsTask::FinishRotation(_) => forget_client_authorities(client()?).await?,
                _ => {}
            }
            stored.save(&context, path, before, &task.describe()).await
        }))
    }
}

impl Stored {
    fn apply(&mut self, task: &CredentialsTask) -> Result<()> {
        task.apply(&mut self.record);
        let credentials = &mut self.record.credentials;
        let Some(rotation) = &mut credentials.rotation else { return Ok(()) };
        match task {
            CredentialsTask::BeginRotation(_) => {
                self.keys = self.keys.trusting_new()?;
                if let Some(keys) = self.encryption.take() {
                    let new = EncryptionKeys::generate();
                    // With no active key, the API servers may read with none, so the new one must stay inactive.
                    rotation.encryption_key = keys.active().and(new.names().pop());
                    self.encryption = Some(if keys.active().is_some() { keys.with(&new) } else { new });
                }
            }
            CredentialsTask::ContinueRotation(RotationPhase::Sign) => {
                self.keys = self.keys.signing_with_new()?;
                if let Some(name) = &rotation.encryption_key {
                    self.encryption = self.encryption.take().map(|keys| keys.activating(name));
                }
            }
            CredentialsTask::ContinueRotation(RotationPhase::Revoke) => {
                self.keys = self.keys.without_old();
                self.encryption = self.encryption.take().map(EncryptionKeys::without_inactive);
            }
            _ => {}
        }
        let signing = self.keys.id();
        if credentials.authorities.last() != Some(&signing) {
            credentials.authorities.push(signing);
        }
        Ok(())
    }

    /// Changes nothing unless the record and the keys for Secrets are still those that the plan saw. So no phase is
    /// entered twice, and no key that another step has added or activated is overwritten.
    async fn save(
        self,
        context: &StepContext,
        cluster: TreePath,
        before: (ClusterRecord, Option<EncryptionKeys>),
        what: &str,
    ) -> Result<()> {
        let (why, this) = (format!("In {cluster}, {what}"), Arc::new(self));
        let save = move |stored: &mut StoredState| {
            this.replace(stored, &cluster, &before);
        };
        context.update_state(&why, save).await
    }

    fn replace(&self, stored: &mut StoredState, cluster: &TreePath, before: &(ClusterRecord, Option<EncryptionKeys>)) {
        if ClusterRecord::recorded(stored, cluster).is_ok_and(|now| now.as_ref() == Some(&before.0))
            && EncryptionKeys::stored(stored, cluster).is_ok_and(|now| now == before.1)
        {
            stored.records.insert(cluster.clone(), json!(self.record));
            self.keys.store(stored, cluster);
            if let Some(keys) = &self.encryption {
                keys.store(stored, cluster);
            }
        }
    }
}

async fn check_endpoint(machines: &[(Name, TargetMachine)], server: &str) -> Result<()> {
    let check = |(name, machine): &(Name, TargetMachine)| {
        let (shell, name) = (machine.shell.clone(), name.clone());
        let command = machine.command(include_str!("../scripts/endpoint.sh")).var("server", server);
        async move { shell.run(command).await.with_context(|| format!("{name} does not reach the API at {server}")) }
    };
    try_join_all(machines.iter().map(check)).await.map(drop)
}

/// Has the controller manager sign the long-lived tokens of service accounts again, which it does for an empty one.
async fn renew_tokens(client: Client) -> Result<()> {
    let tokens = ListParams::default().fields("type=kubernetes.io/service-account-token");
    for token in Api::<KubeSecret>::all(client.clone()).list_metadata(&tokens).await.map_err(explain)? {
        let secrets = Api::<KubeSecret>::namespaced(client.clone(), &token.namespace().unwrap_or_default());
        let emptied = Patch::Merge(json!({"data": {"token": null}}));
        match secrets.patch_metadata(&token.name_any(), &PatchParams::default(), &emptied).await {
            // An immutable Secret keeps its token, which ends with the old key.
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_invalid() => {}
            outcome => drop(outcome.map_err(explain)?),
        }
    }
    Ok(())
}

/// Aggregated API servers trust the CAs in this ConfigMap. The API servers only ever add to it, and recreate it.
async fn forget_client_authorities(client: Client) -> Result<()> {
    let maps = Api::<ConfigMap>::namespaced(client, SYSTEM);
    maps.delete_opt("extension-apiserver-authentication", &DeleteParams::default()).await.map(drop).map_err(explain)
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::kubeadm::tests::{record, state_with_keys};

    fn cluster_with(encryption: &EncryptionKeys) -> (StoredState, Stored) {
        let path = TreePath::root();
        let mut state = state_with_keys(&path);
        state.records.insert(path.clone(), json!(record()));
        encryption.store(&mut state, &path);
        let keys = ClusterKeys::stored(&state, &path).unwrap().unwrap();
        (state, Stored { record: record(), keys, encryption: Some(encryption.clone()) })
    }

    #[test]
    fn a_rotation_replaces_the_key_for_secrets_and_activates_it_only_if_the_old_one_was() {
        for old in [EncryptionKeys::generate(), EncryptionKeys::generate().activated()] {
            let (_, mut cluster) = cluster_with(&old);
            cluster.apply(&CredentialsTask::BeginRotation(Timestamp::UNIX_EPOCH)).unwrap();
            assert_eq!(cluster.encryption.as_ref().unwrap().active(), old.active());
            for phase in [RotationPhase::Sign, RotationPhase::RestartPods, RotationPhase::Revoke] {
                cluster.apply(&CredentialsTask::ContinueRotation(phase)).unwrap();
            }
            let new = cluster.encryption.unwrap();
            assert_eq!((new.contains(&old), new.active().is_some()), (false, old.active().is_some()));
        }
    }

    #[test]
    fn a_phase_does_not_overwrite_a_key_that_was_activated_since_the_plan() {
        let (planned, path) = (EncryptionKeys::generate(), TreePath::root());
        let (mut state, cluster) = cluster_with(&planned);
        let active = planned.clone().activated();
        active.store(&mut state, &path);
        cluster.replace(&mut state, &path, &(record(), Some(planned)));
        assert_eq!(EncryptionKeys::stored(&state, &path).unwrap(), Some(active));
    }
}
