//! Turns the tasks of an adoption into steps.

use anyhow::Context;
use orbiter_artifacts::{NodeRole, Version};
use orbiter_engine::kind::ClusterPlan;
use orbiter_engine::model::Needs;
use orbiter_engine::plan::{Action, Plan, StepContext, StepError};
use orbiter_engine::shell::ShellCommand;
use orbiter_engine::state::StoredState;
use serde_json::{Value, json};

use super::inherited::settings_digest;
use super::observe::ObservedAdoption;
use super::plan::{AdoptionPlan, AdoptionTask};
use super::settings::own_kubelet_settings;
use crate::kubeadm::cluster_record::ClusterRecord;
use crate::kubeadm::ensure::machine::FileUpload;
use crate::kubeadm::ensure::{StepBuilder, api};
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::observe::api::{ApiAnswer, MACHINE_LABEL};
use crate::kubeadm::state::{ClusterState, MemberIdentity};

impl ObservedAdoption {
    pub fn add_notices(&self, round: &RoundContext<'_>, state: &ClusterState, plan: &mut Plan) {
        if !round.config.containerd.is_empty() {
            for name in &self.input(round, state).inherited {
                plan.notice(&round.config.path, name, "was adopted, and keeps its own settings of containerd");
            }
        }
    }

    /// The plan names no pool, which freezes the pools, and reports every node as unknown, so none is taken down.
    pub fn plan(
        &self,
        round: RoundContext<'_>,
        answer: Option<&ApiAnswer>,
        state: &ClusterState,
        adoption: AdoptionPlan,
        mut needs: Needs,
    ) -> anyhow::Result<ClusterPlan> {
        let (path, mut plan) = (&round.config.path, Plan::default());
        needs.pools.clear();
        needs.desired.retain(|name, _| state.machines.iter().any(|it| it.name == *name && it.is_claimed()));
        plan.summary(path, format!("{}, being taken over", round.config.version));
        for (target, reason) in adoption.waiting {
            plan.wait(path, target, &reason);
        }
        let of_members = state.hosts().filter_map(|host| host.install.as_ref()?.etcd_version).min();
        let etcd = of_members.or(self.0.iter().flatten().next().and_then(|(_, found)| found.etcd()));
        for (target, task) in adoption.tasks {
            self.add_step(&StepBuilder { round, answer, target: &target, etcd }, task, &mut plan)?;
        }
        let needs = if needs.desired.is_empty() { None } else { Some(needs) };
        Ok(ClusterPlan { plan, needs, status: state.unknown_status(), identity: None })
    }

    fn add_step(&self, steps: &StepBuilder<'_>, task: AdoptionTask, plan: &mut Plan) -> anyhow::Result<()> {
        let (path, target) = (&steps.round.config.path, steps.target.clone());
        match task {
            AdoptionTask::Store(record) => {
                let (control_plane, _) = self.0.iter().flatten().next().context("the cluster was not read")?;
                store_record(steps, "store the cluster's CAs", &record, control_plane.store_keys(path), plan)?;
            }
            AdoptionTask::RestoreRecord(record) => {
                store_record(steps, "record the cluster again", &record, |_| (), plan)?
            }
            AdoptionTask::Claim { identity, version } => {
                let (_, found) = self.0.iter().flatten().next().context("the cluster was not read")?;
                claim(steps, &identity, version, found.documents.kubelet.clone(), plan)?;
            }
            AdoptionTask::MarkNode { node, machine } => {
                let (client, patch) = (steps.client(), json!({"metadata": {"labels": {MACHINE_LABEL: machine}}}));
                let work = move |_| async move { api::edit_node(client()?, &node, |_| patch.clone()).await };
                plan.step(path, target, [Action::safe("mark the Node")], work);
            }
            AdoptionTask::Upload { identity, version } => upload(steps, &identity, version, plan)?,
        }
        Ok(())
    }
}

/// Adds a step that stores the record, unless there is one, in one commit with what `before` changes.
fn store_record(
    steps: &StepBuilder<'_>,
    text: &str,
    record: &ClusterRecord,
    before: impl Fn(&mut StoredState) + Send + Sync + 'static,
    plan: &mut Plan,
) -> anyhow::Result<()> {
    let path = &steps.round.config.path;
    let (why, cluster, record) = (format!("Take {path} over"), path.clone(), serde_json::to_value(record)?);
    let change = move |stored: &mut StoredState| {
        before(stored);
        stored.records.entry(cluster.clone()).or_insert_with(|| record.clone());
    };
    let work = |context: StepContext| async move { context.update_state(&why, change).await };
    plan.step(path, steps.target.clone(), [Action::safe(text)], work);
    Ok(())
}

/// `kubelet` is the cluster's KubeletConfiguration.
fn claim(
    steps: &StepBuilder<'_>,
    identity: &MemberIdentity,
    version: Version,
    kubelet: Value,
    plan: &mut Plan,
) -> anyhow::Result<()> {
    let (path, renderer, machine) = (&steps.round.config.path, steps.renderer(version)?, steps.machine()?);
    let upload = FileUpload::default()
        .with("claim", format!("CLUSTER={}\nSINCE={}\n", machine.cluster, machine.now))
        .with("member", renderer.member_file(identity))
        .with("ca.crt", steps.keys()?.authority())
        .with("settings", settings_digest(&renderer) + "\n")
        .with_files((identity.role == NodeRole::ControlPlane).then(|| renderer.control_plane()));
    let work = move |_| async move {
        let file = machine.shell.run(ShellCommand::new(include_str!("../scripts/kubelet-config.sh"))).await?;
        let upload = match own_kubelet_settings(&file, &kubelet)? {
            Some(own) => upload.with("own-kubelet.conf", own),
            None => upload,
        };
        machine.apply(include_str!("../scripts/adopt.sh"), version, &upload).await
    };
    plan.change_step(path, steps.target.clone(), [Action::safe("take the node over")], work);
    Ok(())
}

fn upload(steps: &StepBuilder<'_>, identity: &MemberIdentity, version: Version, plan: &mut Plan) -> anyhow::Result<()> {
    let (renderer, machine, client) = (steps.renderer(version)?, steps.machine()?, steps.client());
    let upload = FileUpload::default().with("kubeadm.yaml", renderer.init(identity, &[], false));
    let (settings, mut artifacts) = (renderer.published(), steps.artifacts(version, identity.role)?);
    // An adopted node keeps its runtime until its next version.
    artifacts.runtime.clear();
    let actions = [Action::safe(format!("send Kubernetes {version}")), Action::safe("publish the settings")];
    plan.change_step(&steps.round.config.path, steps.target.clone(), actions, move |context| async move {
        machine.deliver(&artifacts, &context).await?;
        machine.apply(include_str!("../scripts/upload.sh"), version, &upload).await?;
        api::record_published(client()?, version, settings).await.map_err(StepError::Other)
    });
    Ok(())
}
