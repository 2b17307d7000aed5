//! The result of a cluster's query, and the engine's plan that is made from it.

use std::sync::Arc;

use orbiter_engine::code::Code;
use orbiter_engine::kind::{ClusterInput, ClusterPlan, ObservedCluster};
use orbiter_engine::model::{ApiAccess, Facts, Needs};
use orbiter_engine::plan::{Goal, Plan, Target, TargetMessage};

use super::adopt::{self, ObservedAdoption};
use super::backup::steps::BackupSteps;
use super::backup::task::BackupTask;
use super::backup_store::listings::ListedBackups;
use super::cluster_record::ClusterRecord;
use super::config::{API_PORT, ClusterConfig};
use super::controllers::ControllerObjects;
use super::corefile::fit_corefile;
use super::ensure::{StepBuilder, hardening};
use super::mode::ClusterMode;
use super::observe::RoundContext;
use super::observe::api::ApiAnswer;
use super::pki::{ClusterKeys, Validity};
use super::plan::{ClusterDecisions, ClusterTask, ClusterWait, decide};
use super::probe::NodeProbe;
use super::render::NodeRenderer;
use super::settings::etcd_in;
use super::state::{ClusterState, PublishedConfig};
use super::{desired_host, detach, image_tags, other_firewalls, requested_drain};

pub struct KubeadmObservation {
    pub config: Arc<ClusterConfig>,
    pub command: Option<BackupTask>,
    /// The error says why the API does not answer.
    pub answer: Result<ApiAnswer, String>,
    pub controllers: ControllerObjects,
    pub backups: ListedBackups,
    pub adoption: ObservedAdoption,
    /// See [`ClusterState::missing_version`].
    pub missing_version: Option<String>,
}

impl ObservedCluster for KubeadmObservation {
    /// Workloads get no access during a command, or before the add-ons are published and pods can be served.
    fn api(&self) -> Option<ApiAccess> {
        let (access, reading) = self.answer.as_ref().ok()?;
        (self.command.is_none() && self.config.requested_drain.is_none() && reading.published.is_some())
            .then(|| access.clone())
    }

    fn plan(&self, input: &ClusterInput<'_>) -> ClusterPlan {
        self.try_plan(input).unwrap_or_else(|error| {
            let mut planned = ClusterPlan::default();
            planned.plan.error(&self.config.path, Target::whole(), Code::ClusterFailed, error);
            planned
        })
    }
}

impl KubeadmObservation {
    fn try_plan(&self, input: &ClusterInput<'_>) -> anyhow::Result<ClusterPlan> {
        let (config, env) = (&self.config.hardened(&input.env.stored)?, input.env);
        let keys = ClusterKeys::stored(&env.stored, &config.path)?;
        let record = ClusterRecord::recorded(&env.stored, &config.path)?;
        let round = RoundContext { config, env, fleet: input.fleet, keys: keys.as_ref(), record: record.as_ref() };
        let (state, answer) = (&self.state(&round), self.answer.as_ref().ok());
        let decisions = decide(config, state, input.goal);
        let mut planned = needs_and_status(&round, state, &decisions);
        if input.goal == Goal::Present && !config.detach {
            if self.command.is_none() && config.requested_drain.is_none() {
                self.controllers.plan(&round, state, &mut planned);
            }
            image_tags::store(config, &mut planned.plan);
            let restored = self.command.as_ref().and_then(BackupTask::restored_version);
            if let Some(version) = image_tags::first_unasked(config, state, restored) {
                let steps = StepBuilder { round, answer, target: &ClusterTask::images_queue(), etcd: None };
                planned.plan.steps.push(steps.step(ClusterTask::AskKubeadm(version), &state.changes)?);
                planned.plan.wait(&config.path, Target::whole(), &ClusterWait::Images(version));
                // Without needs, the providers leave the pools as they are.
                return Ok(ClusterPlan { needs: None, ..planned });
            }
        }
        let mode = ClusterMode::choose(&round, state, input.goal, self.command.as_ref(), &self.adoption);
        if let Some(machine) = &config.requested_drain {
            let is_ordinary = input.goal == Goal::Present && matches!(mode, ClusterMode::Converge);
            anyhow::ensure!(is_ordinary, "it is being imported, restored, detached or destroyed; finish that first");
            let steps = StepBuilder { round, answer, target: &machine.into(), etcd: None };
            requested_drain::plan(machine, &steps, state, decisions, &mut planned.plan)?;
            return Ok(planned);
        }
        match mode {
            ClusterMode::Converge => {
                if input.goal == Goal::Present {
                    hardening::add(round, answer, state, &decisions, &mut planned.plan);
                }
                self.converge(BackupSteps { round, state, planned: &mut planned }, decisions);
                if input.goal == Goal::Present {
                    self.adoption.add_notices(&round, state, &mut planned.plan);
                    BackupSteps { round, state, planned: &mut planned }.follow_schedule(&self.backups)?;
                }
            }
            ClusterMode::Command(command) => BackupSteps { round, state, planned: &mut planned }.run(command)?,
            ClusterMode::StopSurvivors(names) => BackupSteps { round, state, planned: &mut planned }.stop(&names)?,
            ClusterMode::Adopt(adoption) => {
                return self.adoption.plan(round, answer, state, adoption, planned.needs.unwrap_or_default());
            }
            ClusterMode::Detach => return detach::plan(round, answer, state),
        }
        Ok(planned)
    }

    fn converge(&self, backups: BackupSteps<'_>, decisions: ClusterDecisions) {
        let (round, state) = (backups.round, backups.state);
        let (config, answer) = (round.config, self.answer.as_ref().ok());
        decisions.report(&config.path, &mut backups.planned.plan);
        for (target, task) in decisions.tasks {
            if matches!(task, ClusterTask::Init { .. })
                && let Some(reason) = backups.obstacle_to_init(&self.backups)
            {
                backups.planned.plan.wait(&config.path, target, &reason);
                continue;
            }
            let change = task.change_after_backup();
            let step = StepBuilder { round, answer, target: &target, etcd: None }.step(task, &state.changes);
            let step = match change {
                Some(change) => step.and_then(|step| backups.preceding(step, change)),
                None => step,
            };
            match step {
                Ok(step) => backups.planned.plan.steps.push(step),
                Err(error) => backups.planned.plan.error(&config.path, target, Code::ClusterFailed, error),
            }
        }
        let plan = &mut backups.planned.plan;
        let api_port = state.fixed.as_ref().map_or(API_PORT, |fixed| fixed.api_port);
        for machine in state.machines.iter().filter(|machine| decisions.node_hosts.contains(&machine.name)) {
            let probe = round.facts(&machine.name).and_then(NodeProbe::of);
            let Some((probe, pool)) = probe.zip(config.pool(&machine.pool)) else { continue };
            for text in other_firewalls::notices(&probe, pool.role, api_port) {
                plan.notice(&config.path, &machine.name, text);
            }
        }
    }

    pub fn state(&self, round: &RoundContext<'_>) -> ClusterState {
        let api = self.answer.as_ref().map(|(_, reading)| reading.api.clone()).map_err(String::clone);
        let mut state = ClusterState { missing_version: self.missing_version.clone(), ..round.state(api) };
        adopt::adjust_inherited(round, &mut state);
        let (has_hosts, has_resolver) = (state.hosts().next().is_some(), state.hosts().any(|host| host.has_resolver));
        if let (Ok(api), Ok((_, reading)), Some(record)) = (&mut state.api, &self.answer, round.record) {
            let (config, facts) = (round.config, Facts::default());
            let in_force = state.changes.rolled_back(config, &state.changes.failed());
            api.published = reading.published.as_ref().map(|(version, settings)| {
                let (version, etcd) = (*version, etcd_in(settings));
                let in_force = NodeRenderer::new(&in_force, record, version, &facts).with_etcd(etcd);
                PublishedConfig {
                    version,
                    etcd,
                    settings_differ: *settings != in_force.published(),
                    kube_proxy_differs: NodeRenderer::new(config, record, version, &facts).kube_proxy_differs(settings),
                }
            });
            let rejected = config.artifacts.image_differences().rejected_corefile_directives;
            let needs_edit = |corefile: &String| fit_corefile(corefile, rejected, has_resolver) != *corefile;
            api.corefile_needs_edit =
                has_hosts && !config.disables("dns") && reading.corefile.as_ref().is_some_and(needs_edit);
        }
        state
    }
}

/// A plan with no steps, which keeps the cluster's machines and their packages.
fn needs_and_status(round: &RoundContext<'_>, state: &ClusterState, decisions: &ClusterDecisions) -> ClusterPlan {
    let (config, mut plan) = (round.config, Plan::default());
    if !decisions.summary.is_empty() {
        plan.summary(&config.path, &decisions.summary);
    }
    add_expiries(round, state, &mut plan);
    decisions.report_lacking(&config.path, &mut plan);

    let has_proxy = config.egress.proxy_url().is_some();
    let undecided = state.machines.iter().filter(|machine| desired_host::is_undecided(machine, has_proxy));
    let undecided = undecided.map(|machine| machine.name.clone()).collect();
    let mut needs = Needs { pools: decisions.pools.clone(), undecided, ..Needs::default() };
    for machine in state.machines.iter().filter(|machine| decisions.node_hosts.contains(&machine.name)) {
        let Some((host, facts)) = machine.host().zip(round.facts(&machine.name)) else { continue };
        let mut desired = desired_host::of(round, state, machine, host);
        adopt::drop_unneeded_packages(facts, &mut desired);
        needs.desired.insert(machine.name.clone(), desired);
    }
    ClusterPlan { plan, needs: Some(needs), status: decisions.status.clone(), identity: None }
}

fn add_expiries(round: &RoundContext<'_>, state: &ClusterState, plan: &mut Plan) {
    let path = &round.config.path;
    if let Some(validity) = round.keys.and_then(|keys| Validity::of(keys.authority().as_bytes())) {
        plan.expiries.push((TargetMessage::new(path, Target::whole(), "ca"), validity.until));
    }
    for (machine, install) in state.machines.iter().filter_map(|machine| Some((machine, machine.install()?))) {
        let certificates = install.certificates.iter().map(|(name, validity)| (name.as_str(), *validity));
        for (name, validity) in certificates.chain(install.kubelet_certificate.map(|validity| ("kubelet", validity))) {
            plan.expiries.push((TargetMessage::new(path, &machine.name, name), validity.until));
        }
    }
}
