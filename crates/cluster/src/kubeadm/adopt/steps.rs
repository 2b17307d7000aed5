//! Puts the moves of a takeover in the place of the cluster's ordinary plan.

use anyhow::Context;
use orbiter_artifacts::{Role, Version};
use orbiter_engine::kind::ClusterPlan;
use orbiter_engine::memory::Memory;
use orbiter_engine::model::{ApiAccess, Health};
use orbiter_engine::plan::{Action, Plan, StepContext};
use serde_json::json;

use super::View;
use super::inherited::{settings_digest, spare_runtime};
use super::plan::Move;
use crate::kubeadm::birth::Birth;
use crate::kubeadm::ensure::machine::Parcel;
use crate::kubeadm::ensure::{Steps, api};
use crate::kubeadm::observe::Observer;
use crate::kubeadm::observe::api::{MACHINE_LABEL, Reading};
use crate::kubeadm::world::{Member, World};

impl View {
    /// For a cluster that is to exist. True while the takeover lasts.
    pub fn amend(
        &self,
        seen: Observer<'_>,
        answer: Option<&(ApiAccess, Reading)>,
        world: &World,
        planned: &mut ClusterPlan,
    ) -> anyhow::Result<bool> {
        let (scene, path) = (self.scene(&seen, world), &seen.config.path);
        for (name, wishes) in &mut planned.needs.wishes {
            let facts = seen.fleet.hosts.get(name).and_then(|host| host.facts());
            facts.into_iter().for_each(|facts| spare_runtime(facts, wishes));
        }
        for name in scene.inherited.iter().filter(|_| !seen.config.containerd.is_empty()) {
            planned.plan.notice(path, name, "was adopted, and keeps its own settings of containerd");
        }
        let takeover = scene.decide();
        if takeover.is_over() {
            return Ok(false);
        }
        // Pools that a cluster does not name are frozen, and the gate lets nothing take an unknown node down.
        planned.plan = Plan::default();
        planned.needs.pools.clear();
        planned.needs.wishes.retain(|name, _| world.machines.iter().any(|it| it.name == *name && it.is_claimed()));
        planned.standing.nodes = world.machines.iter().map(|it| (it.name.clone(), Health::Unknown)).collect();
        planned.plan.summary(path, format!("{}, being taken over", seen.config.version));
        takeover.waiting.into_iter().for_each(|(target, reason)| planned.plan.wait(path, target, &reason));
        for (target, next) in takeover.moves {
            self.add_step(&Steps { seen, answer, target: &target }, next, &mut planned.plan)?;
        }
        Ok(true)
    }

    fn add_step(&self, steps: &Steps<'_>, next: Move, plan: &mut Plan) -> anyhow::Result<()> {
        let (path, target) = (&steps.seen.config.path, steps.target.clone());
        match next {
            Move::Store(birth) => {
                let (control_plane, _) = self.0.iter().flatten().next().context("the cluster was not read")?;
                record(steps, "store the cluster's CAs", &birth, control_plane.store_keys(path), plan)?;
            }
            Move::Recall(birth) => record(steps, "record the birth again", &birth, |_| (), plan)?,
            Move::Claim { member, version } => claim(steps, &member, version, plan)?,
            Move::MarkNode { node, machine } => {
                let (client, patch) = (steps.client(), json!({"metadata": {"labels": {MACHINE_LABEL: machine}}}));
                let work = move |_| async move { api::edit_node(client()?, &node, |_| patch.clone()).await };
                plan.step(path, target, [Action::safe("mark the Node")], work);
            }
            Move::Upload { member, version } => upload(steps, &member, version, plan)?,
        }
        Ok(())
    }
}

/// In one commit with what `before` changes. A birth that is recorded stays.
fn record(
    steps: &Steps<'_>,
    text: &str,
    birth: &Birth,
    before: impl Fn(&mut Memory) + Send + Sync + 'static,
    plan: &mut Plan,
) -> anyhow::Result<()> {
    let path = &steps.seen.config.path;
    let (why, cluster, birth) = (format!("Take {path} over"), path.clone(), serde_json::to_value(birth)?);
    let change = move |memory: &mut Memory| {
        before(memory);
        memory.records.entry(cluster.clone()).or_insert_with(|| birth.clone());
    };
    let work = |context: StepContext| async move { context.remember(&why, change).await };
    plan.step(path, steps.target.clone(), [Action::safe(text)], work);
    Ok(())
}

fn claim(steps: &Steps<'_>, member: &Member, version: Version, plan: &mut Plan) -> anyhow::Result<()> {
    let (path, renderer, machine) = (&steps.seen.config.path, steps.renderer(version)?, steps.machine()?);
    let parcel = Parcel::default()
        .with("claim", format!("CLUSTER={}\nSINCE={}\n", machine.cluster, machine.now))
        .with("member", renderer.member(member))
        .with("ca.crt", steps.keys()?.authority())
        .with("settings", settings_digest(&renderer) + "\n")
        .with_files((member.role == Role::ControlPlane).then(|| renderer.control_plane()));
    let work = move |_| async move { machine.apply(include_str!("../scripts/adopt.sh"), version, &parcel).await };
    plan.step(path, steps.target.clone(), [Action::safe("take the node over")], work);
    Ok(())
}

fn upload(steps: &Steps<'_>, member: &Member, version: Version, plan: &mut Plan) -> anyhow::Result<()> {
    let (renderer, machine, client) = (steps.renderer(version)?, steps.machine()?, steps.client());
    let parcel = Parcel::default().with("kubeadm.yaml", renderer.init(member, &[], false));
    let (settings, delivery) = (renderer.published(), steps.delivery(version, member.role)?);
    let actions = [Action::safe(format!("send Kubernetes {version}")), Action::safe("publish the settings")];
    plan.step(&steps.seen.config.path, steps.target.clone(), actions, move |context| async move {
        machine.deliver(&delivery, &context).await?;
        machine.apply(include_str!("../scripts/upload.sh"), version, &parcel).await?;
        api::record_published(client()?, version, settings).await
    });
    Ok(())
}
