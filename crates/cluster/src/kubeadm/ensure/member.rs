//! The steps that have several parts: init, join, publish, repair, update and removal.

use anyhow::{Context, Result};
use backon::{ConstantBuilder, Retryable};
use orbiter_artifacts::{NodeRole, Version};
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Action, Impact, StepContext, StepError, Target};
use orbiter_engine::secret::Content;
use serde_json::json;

use super::machine::{FileUpload, TargetMachine};
use super::{StepBuilder, StepFn, api, drain, etcd, record, work};
use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::hardening::encryption::EncryptionKeys;
use crate::kubeadm::hardening::{COREDNS_PATCH, HardenedSince, api_server};
use crate::kubeadm::pki::ClusterKeys;
use crate::kubeadm::plan::{MemberUpdate, Recheck, Removal, UpdateCause};
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::render::NodeRenderer;
use crate::kubeadm::spec::Taint;
use crate::kubeadm::state::{Absence, MemberIdentity, STATIC_PODS};

impl StepBuilder<'_> {
    pub(super) fn init(&self, record: ClusterRecord, identity: &MemberIdentity, version: Version) -> Result<StepFn> {
        let config = self.round.config;
        let hardened = config.hardening.is_wanted(&record).then_some(HardenedSince::Creation);
        // An init that was cut short may still be running with the key that it has stored.
        let needs_key = hardened.is_some() && !config.has_own_encryption();
        let encryption = config.hardening.encryption.clone().or_else(|| needs_key.then(EncryptionKeys::generate));
        let encryption = encryption.map(EncryptionKeys::activated);
        let (config, mut record) =
            (config.hardened_with(hardened, encryption.clone()), ClusterRecord { hardened, ..record });
        // New keys need no rotation that was asked for earlier.
        record.credentials.rotated_for.extend(config.rotate_after.filter(|after| *after <= self.round.env.now));
        let renderer = NodeRenderer::new(&config, &record, version, self.host()?.1);
        let upload =
            node_upload(&config, &record, &renderer, identity, self.keys()?)?.with_files([renderer.control_plane()]);
        let upload = upload.with("first-start.yaml", renderer.init(identity, self.taints()?, true));
        let upload = upload.with("kubeadm.yaml", renderer.init(identity, self.taints()?, false));
        let (machine, path, before) = (self.machine()?, self.round.config.path.clone(), self.round.record.cloned());
        Ok(work(move |context| async move {
            machine.check(version, &upload).await?;
            record::begin_init(&context, &path, before, record, encryption).await?;
            machine.apply(include_str!("../scripts/init.sh"), version, &upload).await?;
            record::complete_init(context, path).await.map_err(StepError::Other)
        }))
    }

    pub(super) fn join(
        &self,
        identity: &MemberIdentity,
        version: Version,
        egress_from: Option<&Name>,
    ) -> Result<StepFn> {
        let (renderer, token) = (self.renderer(version)?, api::BootstrapToken::new());
        // A join uses the published settings. If those differ from the spec, the member is updated afterwards.
        let is_current = identity.role == NodeRole::ControlPlane && self.published() == Some(&renderer.published());
        // During a rotation or a move, kubeadm may be told the earlier CA or endpoint, so an update follows the join.
        let credentials = &self.record()?.credentials;
        let joined_generation = if credentials.is_changing() { 0 } else { credentials.generation };
        let discovery =
            self.keys()?.kubeconfig("cluster", &self.record()?.server(), &json!({"token": token.text()}))?;
        let mut upload = node_upload(self.round.config, self.record()?, &renderer, identity, self.keys()?)?
            .with("joined-generation", joined_generation.to_string())
            .with_files(is_current.then(|| renderer.control_plane()))
            .with("join.yaml", renderer.join(identity, self.taints()?, token.text()))
            .with_content("discovery.conf", Content::Secret(discovery));
        let (machine, client) = (self.machine()?, self.client());
        let keeper = egress_from.map(|name| self.peer(name)).transpose()?;
        Ok(work(move |_| async move {
            if let Some(keeper) = keeper {
                upload = upload.with_content("last-good-egress", keeper.egress().await?);
            }
            machine.check(version, &upload).await?;
            token.valid_during(client()?, machine.apply(include_str!("../scripts/join.sh"), version, &upload)).await
        }))
    }

    pub(super) fn publish(
        &self,
        identity: &MemberIdentity,
        version: Version,
        action: Action,
    ) -> Result<(Vec<Action>, StepFn)> {
        let renderer = self.renderer(version)?;
        let settings = renderer.published();
        let is_trial = !action.changes.is_empty();
        let action = action.with_diff(self.published().unwrap_or(&settings), &settings);
        let upload = FileUpload::default().with("kubeadm.yaml", renderer.init(identity, &[], false));
        let upload = upload.with_files(renderer.node_files());
        let addons = [("dns", "coredns\n"), ("proxy", "kube-proxy\n")].into_iter();
        let addons = addons.filter(|(key, _)| !self.round.config.disables(key)).map(|(_, phase)| phase);
        let mut upload = upload.with("addons", addons.collect::<String>());
        if self.round.config.hardening.control_plane.since.is_some() {
            upload = upload.with("patches/corednsdeployment.yaml", COREDNS_PATCH);
        }
        let (machine, client) = (self.machine()?, self.client());
        let is_same_version =
            self.answer.and_then(|(_, reading)| reading.published.as_ref()).is_some_and(|old| old.0 == version);
        let run = move |context: StepContext| async move {
            if is_trial {
                machine.check(version, &upload).await?;
            }
            machine.apply(include_str!("../scripts/publish.sh"), version, &upload).await?;
            if is_same_version || is_trial {
                api::restart_kube_proxy(client()?, &settings, context.attempt().filter(|_| is_trial)).await?;
            }
            api::record_published(client()?, version, settings).await.map_err(StepError::Other)
        };
        Ok((vec![action], work(run)))
    }

    pub(super) fn repair(
        &self,
        identity: &MemberIdentity,
        version: Version,
        kubelet_credentials: bool,
    ) -> Result<StepFn> {
        let upload = self.member_upload(identity, version, kubelet_credentials)?;
        let (machine, artifacts) = (self.machine()?, self.artifacts(version, identity.role)?);
        Ok(work(move |context| async move {
            // A delivery needs containerd, which may be the very thing that is broken.
            let was_delivered = machine.deliver(&artifacts, &context).await.is_ok();
            machine.apply(include_str!("../scripts/repair.sh"), version, &upload).await?;
            if was_delivered { Ok(()) } else { machine.deliver(&artifacts, &context).await.map_err(StepError::Other) }
        }))
    }

    pub(super) fn describe(&self, update: &MemberUpdate, change: impl Fn(&str) -> Action) -> Result<Vec<Action>> {
        let renderer = self.renderer(update.to)?;
        let probe = NodeProbe::of(self.host()?.1).context("the machine was not probed")?;
        let mut files = Vec::from(renderer.node_files());
        if update.identity.role == NodeRole::ControlPlane {
            files.extend(renderer.control_plane_files());
        }
        let old: String = files.iter().map(|file| probe.text(file.path)).collect();
        let new: String = files.iter().map(|file| file.text.as_str()).collect();
        let new_etcd = update.etcd.filter(|etcd| probe.etcd_version().is_some_and(|own| own != *etcd));
        let main = match update.cause {
            UpdateCause::Version => {
                let with_etcd = new_etcd.map(|etcd| format!(" with etcd {etcd}")).unwrap_or_default();
                change(&format!("upgrade to {}{with_etcd}", update.to))
            }
            UpdateCause::EtcdVersion => change("restart with a newer etcd").with_diff(&old, &new),
            UpdateCause::NodeSettings | UpdateCause::ControlSettings => {
                change("restart with new settings").with_diff(&old, &new)
            }
            UpdateCause::Credentials => change("restart with the new keys or endpoint").with_diff(&old, &new),
            UpdateCause::Certificates => change("renew the certificates"),
            UpdateCause::Unfinished => change("finish the change that was cut short"),
        };
        let drain = update.drain.then(|| Action::new(Impact::Disruptive, "drain"));
        let before = [update.snapshot.then(|| Action::safe("snapshot etcd")), drain];
        Ok(before.into_iter().flatten().chain([main]).collect())
    }

    pub(super) fn update(&self, update: MemberUpdate) -> Result<StepFn> {
        let mut upload = self.member_upload(&update.identity, update.to, update.kubelet_credentials)?;
        if update.changes.iter().any(|change| change.subject == SettingsGroup::Egress.subject()) {
            upload = upload.with("new-egress", "");
        }
        let (machine, artifacts) = (self.machine()?, self.artifacts(update.to, update.identity.role)?);
        let (client, timeout) = (self.client(), self.round.config.drain_timeout);
        Ok(work(move |context| async move {
            // An image may have been deleted since it was sent.
            machine.deliver(&artifacts, &context).await?;
            machine.check(update.to, &upload).await?;
            if update.snapshot {
                context.progress("saving a snapshot of etcd");
                machine.snapshot("etcd-before-upgrade.db").await?;
            }
            if update.drain {
                drain::drain(client()?, update.identity.node.as_str(), &update.losses, timeout, &context).await?;
            }
            context.progress("restarting");
            // Nothing is kept of the state before a change that cannot be undone, so no undo is planned.
            let attempt = context.attempt().filter(|_| update.is_reversible);
            machine.apply_in_attempt(attempt, include_str!("../scripts/update.sh"), update.to, &upload).await
        }))
    }

    pub(super) fn remove(&self, removal: Removal) -> Result<StepFn> {
        let peer = removal.etcd.as_ref().map(|etcd| self.peer(&etcd.through)).transpose()?;
        let (machine, client) = (self.machine().ok(), self.client());
        Ok(work(move |_| async move {
            if let Some((etcd, peer)) = removal.etcd.as_ref().zip(peer) {
                let leaver = if removal.is_leftover { None } else { machine.as_ref() };
                etcd::remove(&peer, leaver, etcd).await?;
            }
            if removal.reset
                && let Some(machine) = &machine
            {
                machine.reset().await?;
            }
            let update_node = || async {
                if let Some(node) = &removal.release_node {
                    drain::set_absence(client()?, node, Some(Absence::Released)).await?;
                }
                if let Some(node) = &removal.delete_node {
                    api::delete_node(client()?, node).await?;
                }
                anyhow::Ok(())
            };
            // A request may still reach the leaver's API server, which has just lost its etcd.
            update_node.retry(ConstantBuilder::new().with_max_times(5)).sleep(tokio::time::sleep).await
        }))
    }

    /// Makes a step that wipes the machine check first that etcd does not list it.
    pub(super) fn rechecked(&self, recheck: Option<Recheck>, wiping: StepFn) -> Result<StepFn> {
        let Some(Recheck { through, address }) = recheck else { return Ok(wiping) };
        let peer = self.peer(&through)?;
        Ok(work(move |context| async move {
            etcd::check_no_member(&peer, address).await?;
            wiping(context).await
        }))
    }

    fn peer(&self, name: &Name) -> Result<TargetMachine> {
        StepBuilder { target: &Target::from(name), ..*self }.machine()
    }

    /// All the files that a member is set up from.
    pub fn member_upload(
        &self,
        identity: &MemberIdentity,
        version: Version,
        kubelet_credentials: bool,
    ) -> Result<FileUpload> {
        let (renderer, keys) = (self.renderer(version)?, self.keys()?);
        let mut upload = node_upload(self.round.config, self.record()?, &renderer, identity, keys)?;
        if identity.role == NodeRole::ControlPlane {
            upload =
                upload.with("kubeadm.yaml", renderer.init(identity, &[], false)).with_files([renderer.control_plane()]);
        }
        if kubelet_credentials {
            upload = upload.with_kubelet_credentials(keys, &identity.node, &self.record()?.server())?;
        }
        Ok(upload)
    }

    fn published(&self) -> Option<&String> {
        self.answer?.1.published.as_ref().map(|(_, settings)| settings)
    }

    fn taints(&self) -> Result<&[Taint]> {
        Ok(self.round.config.pool(&self.host()?.0.machine.pool).map_or(&[], |pool| &pool.taints))
    }
}

/// The files that every node needs. Of the keys, a worker gets only the CA's certificate.
fn node_upload(
    config: &ClusterConfig,
    record: &ClusterRecord,
    renderer: &NodeRenderer<'_>,
    identity: &MemberIdentity,
    keys: &ClusterKeys,
) -> Result<FileUpload> {
    let mut upload =
        FileUpload::default().with("member", renderer.member_file(identity)).with_files(renderer.node_files());
    upload = upload.with("generation", record.credentials.generation.to_string());
    let addresses = [identity.address].into_iter().chain(identity.second_address);
    upload =
        upload.with_content("kubelet-server.pem", Content::Secret(keys.issue_for_kubelet(&identity.node, addresses)?));
    if identity.role == NodeRole::ControlPlane {
        upload = api_server::upload(&config.hardening, &config.kubeadm)
            .into_iter()
            .fold(upload, |upload, (name, file)| upload.with_content(&name, file));
        for pod in STATIC_PODS {
            let patch = include_str!("../files/startup-probe.yaml").replace("$POD", pod);
            upload = upload.with(&format!("patches/{pod}.yaml"), patch);
        }
    }
    let keys = keys.machine_files(!record.credentials.authorities.is_empty()).into_iter();
    let keys = keys.filter(|(path, _)| identity.role == NodeRole::ControlPlane || path == "ca.crt");
    Ok(keys.fold(upload, |upload, (path, key)| upload.with_content(&format!("pki/{path}"), Content::Secret(key))))
}
