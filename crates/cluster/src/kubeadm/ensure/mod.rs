//! Turns the planner's tasks into steps: the actions that a plan shows, and the closure that carries them out.

pub mod api;
mod credentials;
mod drain;
mod etcd;
pub mod hardening;
mod leaders;
pub mod machine;
mod member;
mod pod_restart;
pub mod record;

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Context;
use futures::{FutureExt, TryFutureExt};
use kube::Client;
use orbiter_artifacts::{EtcdVersion, NodeRole, Version};
use orbiter_engine::model::{Facts, Host};
use orbiter_engine::plan::{Action, Step, StepContext, StepError, StepFn, Target};

use self::machine::{FileUpload, TargetMachine};
use super::changes::SettingsChanges;
use super::cluster_record::ClusterRecord;
use super::observe::api::ApiAnswer;
use super::observe::{RequiredArtifacts, RoundContext};
use super::pki::ClusterKeys;
use super::plan::{ClusterTask, MemberUpdate, Removal};
use super::render::NodeRenderer;
use super::{corefile, pod_network};

fn work<F, E>(run: impl FnOnce(StepContext) -> F + Send + 'static) -> StepFn
where
    F: Future<Output = Result<(), E>> + Send + 'static,
    E: Into<StepError> + 'static,
{
    Box::new(|context| run(context).err_into::<StepError>().boxed())
}

/// Builds the steps of one target.
pub struct StepBuilder<'a> {
    pub round: RoundContext<'a>,
    pub answer: Option<&'a ApiAnswer>,
    pub target: &'a Target,
    /// The etcd that is sent and rendered, or `None` for that of a new cluster. A task brings its own.
    pub etcd: Option<EtcdVersion>,
}

impl StepBuilder<'_> {
    /// Fails only if the task needs something that the round lacks, such as the machine's probe or the CAs.
    pub fn step(&self, task: ClusterTask, changes: &SettingsChanges) -> anyhow::Result<Step> {
        let config = match &task {
            ClusterTask::Join { last_good, .. }
            | ClusterTask::Publish { last_good, .. }
            | ClusterTask::Repair { last_good, .. }
            | ClusterTask::Update(MemberUpdate { last_good, .. }) => changes.rolled_back(self.round.config, last_good),
            _ => Cow::Borrowed(self.round.config),
        };
        let config = self.host().map_or(Cow::Borrowed(&*config), |(host, _)| config.for_pool(&host.machine.pool));
        StepBuilder { round: RoundContext { config: &config, ..self.round }, etcd: task.etcd(), ..*self }.build(task)
    }

    fn build(&self, task: ClusterTask) -> anyhow::Result<Step> {
        let (config, declared, client) = (self.round.config, task.action(""), self.client());
        let action = |text: &str| Action { text: text.to_owned(), ..declared.clone() };
        let one = |text: &str| vec![action(text)];
        let path = config.path.clone();
        let (actions, work) = match task {
            ClusterTask::AskKubeadm(version) => {
                let (cache, list) = (self.round.artifact_cache(), config.artifacts.image_list(version));
                let run = |context: StepContext| async move {
                    cache.fetch(&list, &|text| context.progress(text)).await.map(drop)
                };
                (one(&format!("ask kubeadm {version} for its images")), work(run))
            }
            ClusterTask::Deliver { version, role, .. } => {
                let (machine, artifacts) = (self.machine()?, self.artifacts(version, role)?);
                let run = |context| async move { machine.deliver(&artifacts, &context).await };
                (one(&format!("send Kubernetes {version}")), work(run))
            }
            ClusterTask::Init { record, identity, version } => {
                (one("run kubeadm init"), self.init(*record, &identity, version)?)
            }
            ClusterTask::CompleteInit => {
                (one("record the cluster"), work(|context| record::complete_init(context, path)))
            }
            ClusterTask::ForgetCluster => {
                (one("forget the cluster and its CAs"), work(|context| record::forget(context, path)))
            }
            ClusterTask::Join { identity, version, recheck, egress_from, .. } => {
                let is_worker = identity.role == NodeRole::Worker;
                let text = if is_worker { "join as a worker" } else { "join the control plane" };
                (one(text), self.rechecked(recheck, self.join(&identity, version, egress_from.as_ref())?)?)
            }
            ClusterTask::Publish { identity, version, .. } => {
                self.publish(&identity, version, action("publish the settings and add-ons"))?
            }
            ClusterTask::FitCorefile { has_resolver } => {
                let rejected = config.artifacts.image_differences().rejected_corefile_directives;
                let fit = move |corefile: &str| corefile::fit_corefile(corefile, rejected, has_resolver);
                (one("fit the Corefile"), work(move |_| async move { api::edit_corefile(client()?, fit).await }))
            }
            ClusterTask::Route(routes) => {
                let pods = self.record()?.fixed.pod_cidr;
                let upload = FileUpload::default().with_files(routes.files(pods));
                let upload = upload.with("firewalld.xml", pod_network::firewalld_policy(pods));
                let (machine, upload) = (self.machine()?, upload.with("network.service", pod_network::UNIT));
                (one("route the pod network"), work(|_| async move { machine.route(&upload).await }))
            }
            ClusterTask::Label { node, wanted } => {
                let run = move |_| async move { api::label(client()?, &node, &wanted).await };
                (one("set labels and taints"), work(run))
            }
            ClusterTask::Repair { identity, version, what, kubelet_credentials, .. } => {
                (one(&what), self.repair(&identity, version, kubelet_credentials)?)
            }
            ClusterTask::Update(update) => (self.describe(&update, action)?, self.update(update)?),
            ClusterTask::Undo { attempt, version } => {
                let (machine, script) = (self.machine()?, include_str!("../scripts/undo.sh"));
                let run = move |_| async move {
                    machine.apply_in_attempt(Some(&attempt), script, version, &FileUpload::default()).await
                };
                (one("undo the failed change"), work(run))
            }
            ClusterTask::Drain { node, losses, .. } => {
                let timeout = config.drain_timeout;
                let run =
                    move |context| async move { drain::drain(client()?, &node, &losses, timeout, &context).await };
                (one("drain"), work(run))
            }
            ClusterTask::Credentials { task, members } => {
                (one(&task.describe()), self.change_credentials(task, &members)?)
            }
            ClusterTask::RestartPods(restart) => {
                (one("restart its pods with the new keys"), self.restart_pods(restart))
            }
            ClusterTask::Uncordon { node } => {
                (one("uncordon"), work(move |_| async move { drain::set_absence(client()?, &node, None).await }))
            }
            ClusterTask::Remove(removal) => (removal_actions(&removal, action), self.remove(removal)?),
            ClusterTask::Reset { recheck, .. } => {
                let machine = self.machine()?;
                (one("reset"), self.rechecked(recheck, work(|_| async move { machine.reset().await }))?)
            }
        };
        Ok(Step { path: config.path.clone(), target: self.target.clone(), actions, note: None, work })
    }

    pub fn record(&self) -> anyhow::Result<&ClusterRecord> {
        self.round.record.context("the cluster is not on record")
    }

    pub fn keys(&self) -> anyhow::Result<&ClusterKeys> {
        self.round.keys.context("the cluster's CAs are not stored")
    }

    pub fn host(&self) -> anyhow::Result<(&Host, &Facts)> {
        let name = if let Target::Machine(name) = self.target { Some(name) } else { None };
        let host = name.and_then(|name| self.round.fleet.hosts.get(name));
        host.and_then(|host| Some((host, host.facts()?))).context("the machine was not probed")
    }

    pub fn machine(&self) -> anyhow::Result<TargetMachine> {
        Ok(TargetMachine {
            shell: self.host()?.0.shell.clone(),
            cluster: self.round.config.path.name().to_owned(),
            cache: Arc::new(self.round.artifact_cache()),
            now: self.round.env.now,
            pod_cidr: self.round.record.map(|record| record.fixed.pod_cidr),
        })
    }

    pub fn artifacts(&self, version: Version, role: NodeRole) -> anyhow::Result<RequiredArtifacts> {
        Ok(RequiredArtifacts::new(self.round.config, version, self.etcd, self.host()?.1, role))
    }

    pub fn renderer(&self, version: Version) -> anyhow::Result<NodeRenderer<'_>> {
        Ok(NodeRenderer::new(self.round.config, self.record()?, version, self.host()?.1).with_etcd(self.etcd))
    }

    /// A function that connects to the API, so that no connection is made until the step runs.
    pub fn client(&self) -> impl Fn() -> anyhow::Result<Client> + Send + Sync + use<> {
        let access = self.answer.map(|(access, _)| access.clone());
        move || Ok(orbiter_kube::connect(access.as_ref().context("the API does not answer")?)?.client())
    }
}

fn removal_actions(removal: &Removal, action: impl Fn(&str) -> Action) -> Vec<Action> {
    let texts = [
        removal.etcd.as_ref().map(|etcd| format!("remove the etcd member {:x}", etcd.id)),
        removal.reset.then(|| "reset".to_owned()),
        removal.release_node.as_ref().map(|_| "release".to_owned()),
        removal.delete_node.as_ref().map(|node| format!("delete the Node {node}")),
    ];
    texts.into_iter().flatten().map(|text| action(&text)).collect()
}
