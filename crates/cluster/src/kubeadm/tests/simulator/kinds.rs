//! The kinds through which the real engine sees the simulator: a provider, hosts, a cluster and a state branch.
//!
//! They answer from snapshots of the simulator. Their steps only queue their work, which the simulator carries out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use async_trait::async_trait;
use orbiter_engine::disruption::{Change, Disruption, Problem, Severity};
use orbiter_engine::files::MemoryFiles;
use orbiter_engine::kind::*;
use orbiter_engine::model::{
    self, ApiAccess, Facts, Fleet, MachineInventory, Needs, OwnerMark, PoolDemand, PoolOffer, ProviderOffer,
    RolloutPolicy,
};
use orbiter_engine::names::{Name, PoolRef, TreePath};
use orbiter_engine::plan::{Action, Goal, Plan, Step, StepContext, StepResult, Target};
use orbiter_engine::secret::Secret;
use orbiter_engine::shell::{Shell, ShellCommand, ShellOutput, ShellStream};
use orbiter_engine::state::{self, Acquired, StateStore, StoredState};
use orbiter_engine::tree::{self, Orb, Registry, TreeSource};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::kubeadm::changes::SettingsChanges;
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::plan::{ClusterTask, decide};
use crate::kubeadm::state::{ClusterState, HostProbe};
use crate::kubeadm::tests::name;

/// What could be observed at one moment.
pub struct Snapshot {
    pub state: ClusterState,
    pub hosts: BTreeMap<Name, HostState>,
}

/// What the hosts stage sees of a machine: one setting, which a service reads.
#[derive(Clone, Default)]
pub struct HostState {
    pub setting: String,
    pub saved_attempt: Option<String>,
    pub is_broken: bool,
    /// How long the probe takes. Its answer is that old when it arrives.
    pub lag: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    Cluster(Box<ClusterTask>),
    Reboot,
    Set(String),
    UndoSet,
}

/// A step that the engine has started, and that ends when the simulator says so.
pub struct Started {
    pub target: Target,
    pub work: Work,
    pub attempt: Option<String>,
    pub end: oneshot::Sender<StepResult>,
}

pub struct Shared {
    /// The snapshots by number. A probe's facts carry the number of its snapshot to the plan.
    pub snapshots: BTreeMap<u32, Arc<Snapshot>>,
    pub stored: Arc<StoredState>,
    pub started: Vec<Started>,
    pub needs: Option<Needs>,
}

#[derive(Clone)]
pub struct Link(pub Arc<Mutex<Shared>>);

impl Link {
    fn latest(&self) -> (u32, Arc<Snapshot>) {
        self.0.lock().snapshots.last_key_value().map(|(number, it)| (*number, it.clone())).unwrap()
    }

    fn add_step(&self, plan: &mut Plan, path: &TreePath, target: Target, action: Action, work: Work) {
        let link = self.clone();
        plan.change_step(path, target.clone(), [action], async move |context| link.run(target, work, &context).await);
    }

    async fn run(&self, target: Target, work: Work, context: &StepContext) -> StepResult {
        let (end, ended) = oneshot::channel();
        self.0.lock().started.push(Started { target, work, attempt: context.attempt().map(str::to_owned), end });
        ended.await.context("the step was cut short")?
    }
}

/// All that the simulated tree says.
#[derive(Clone)]
pub struct Tree {
    pub link: Link,
    pub config: Arc<ClusterConfig>,
    pub goal: Goal,
    pub rollout: RolloutPolicy,
    pub setting: String,
}

impl Tree {
    pub fn orb(&self) -> Orb {
        let files = Arc::new(MemoryFiles::default().with("orb.yml", "kind: Orb\nname: test"));
        let mut orb =
            tree::load(&Registry::default(), &TreeSource { files, dir: Default::default(), vault: None }).unwrap();
        fn entry<T>(path: TreePath, destroy: bool, adapted: T) -> Entry<T> {
            let (place, flags) =
                (orbiter_engine::mistake::Place::start_of("orb.yml"), model::Flags { destroy, ..Default::default() });
            Entry { path, kind: String::new(), place, flags, adapted }
        }
        let (provider, cluster, destroy) =
            (TreePath::provider(&name("dc")), &self.config.path, self.goal == Goal::Absent);
        orb.providers.insert(name("dc"), entry(provider.clone(), false, Arc::new(self.clone())));
        orb.clusters.insert(name("main"), entry(cluster.clone(), destroy, Arc::new(self.clone())));
        orb.outline = vec![entry(provider, false, ()), entry(cluster.clone(), destroy, ())];
        orb
    }
}

impl orbiter_engine::kind::Reviewable for Tree {}

#[async_trait]
impl Provider for Tree {
    fn offer(&self) -> ProviderOffer {
        let offer = || PoolOffer { size: None, rollout: self.rollout.clone() };
        let pools = self.pools().into_iter().map(|pool| (pool.pool, offer())).collect();
        ProviderOffer { pools, ..ProviderOffer::default() }
    }

    async fn query(&self, _: &Env) -> anyhow::Result<Arc<dyn ObservedProvider>> {
        let desired =
            model::DesiredHost { sysctl: [(String::new(), self.setting.clone())].into(), ..Default::default() };
        let (desired, (_, snapshot)) = (Arc::new(desired), self.link.latest());
        let machines = snapshot.state.machines.iter().map(|machine| model::Machine {
            name: machine.name.clone(),
            pool: machine.pool.clone(),
            ssh: Default::default(),
            node_address: machine.address,
            node_network: None,
            desired: desired.clone(),
            flags: model::Flags { destroy: machine.destroy, paused: machine.paused, ..Default::default() },
            requests: model::MaintenanceRequests {
                retry_after: model::RequestTimes(self.config.retry_after.into_iter().collect()),
                ..Default::default()
            },
            power: model::Power::On,
            disposable: machine.disposable,
            instance: None,
        });
        let machines = machines.map(Arc::new).collect();
        Ok(Arc::new(Listing(MachineInventory { machines, ..MachineInventory::default() })))
    }
}

struct Listing(MachineInventory);

impl ObservedProvider for Listing {
    fn inventory(&self) -> MachineInventory {
        self.0.clone()
    }

    /// The simulator makes and deletes machines at once, from the cluster's needs.
    fn plan(&self, _: &ProviderInput<'_>) -> Plan {
        Plan::default()
    }
}

#[async_trait]
impl Shell for Link {
    async fn exec(&self, _: ShellCommand) -> anyhow::Result<ShellOutput> {
        Ok(ShellOutput { status: 0, stdout: Vec::new(), stderr: Vec::new() })
    }

    async fn open_tcp(&self, _: &str, _: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        bail!("the simulator has no network")
    }
}

#[async_trait]
impl Hosts for Link {
    fn shell(&self, _: &Env, _: &model::Machine) -> Arc<dyn Shell> {
        Arc::new(self.clone())
    }

    fn retain(&self, _: &BTreeSet<Name>) {}

    async fn probe(
        &self,
        env: &Env,
        machine: &model::Machine,
        _: &model::FactsRequest,
        _: Option<&str>,
    ) -> anyhow::Result<Arc<dyn ObservedHost>> {
        let (number, snapshot) = self.latest();
        let found = snapshot.state.machines.iter().find(|found| found.name == machine.name);
        let (id, host) = found.and_then(|found| found.id.clone().zip(found.host())).context("no route to host")?;
        let host_state = snapshot.hosts[&machine.name].clone();
        if !host_state.lag.is_zero() {
            tokio::time::sleep(host_state.lag).await;
        }
        let mark = Some(OwnerMark { owner: env.owner.clone(), machine: id });
        let facts = Arc::new(Facts { mark, boot_id: number.to_string(), ..Facts::default() });
        Ok(Arc::new(Probed { link: self.clone(), facts, host_state, must_reboot: host.maintenance_due }))
    }
}

struct Probed {
    link: Link,
    facts: Arc<Facts>,
    host_state: HostState,
    must_reboot: bool,
}

impl ObservedHost for Probed {
    fn facts(&self) -> Arc<Facts> {
        self.facts.clone()
    }

    fn plan(&self, input: &HostInput<'_>) -> HostPlan {
        let (mut plan, path, own, env) = (Plan::default(), input.path, input.host.name(), input.env);
        let HostState { setting, saved_attempt, is_broken, .. } = &self.host_state;
        let problem = is_broken.then(|| Problem::new(Severity::Failing, "service", "the service is down"));
        let (trials, wanted) = (&env.stored.trials, &input.host.machine.desired.sysctl[""]);
        if saved_attempt.is_some() && saved_attempt.as_deref() == trials.undo_due(own) {
            let action = Action::safe("undo").disrupting(Disruption::Undo);
            self.link.add_step(&mut plan, path, own.into(), action, Work::UndoSet);
        }
        if setting != wanted && input.goal == Goal::Present {
            let change = Change::new("the host's setting", wanted).replacing(setting);
            plan.lacks(path, own, change.clone());
            if !trials.has_failed(&change) {
                // The hosts stage changes some things in place, and restarts a service for others.
                let disrupts = if wanted.len().is_multiple_of(2) { Disruption::Restart } else { Disruption::InPlace };
                let action = Action::safe(format!("set {wanted}")).disrupting(disrupts).carrying([change]);
                self.link.add_step(&mut plan, path, own.into(), action, Work::Set(wanted.clone()));
            }
        }
        let (link, machine, now) = (self.link.clone(), input.host.machine.clone(), env.now);
        let may_go_down = match input.demand {
            PoolDemand::Cluster(need) => need.may_go_down.contains(own),
            other => *other == PoolDemand::Free,
        };
        if self.must_reboot && may_go_down {
            let action = Action::safe("reboot").disrupting(Disruption::Maintenance);
            plan.change_step(path, own, [action], async move |context| {
                let target = Target::from(&machine.name);
                context.update_state("", move |stored| stored.note_reboot(&machine, true, now)).await?;
                link.run(target, Work::Reboot, &context).await
            });
        } else if !self.must_reboot && env.stored.awaits_reboot(&machine, now) {
            let step = Step::new(path, own, [Action::safe("record that it is back")], async move |context| {
                context.update_state("", move |stored| stored.note_reboot(&machine, false, now)).await
            });
            plan.steps.insert(0, step);
        }
        HostPlan { plan, problems: problem.into_iter().collect() }
    }
}

#[async_trait]
impl Cluster for Tree {
    fn pools(&self) -> BTreeSet<PoolRef> {
        self.config.pools.iter().map(|pool| pool.reference.clone()).collect()
    }

    async fn query(&self, _: &Env, _: &Fleet) -> anyhow::Result<Arc<dyn ObservedCluster>> {
        Ok(Arc::new(Queried(self.clone(), self.link.latest().1)))
    }

    fn kubeconfig(&self, _: &Env, _: &Fleet, _: Duration) -> anyhow::Result<Secret> {
        bail!("the simulator has no credentials")
    }
}

struct Queried(Tree, Arc<Snapshot>);

impl ObservedCluster for Queried {
    fn api(&self) -> Option<ApiAccess> {
        None
    }

    fn plan(&self, input: &ClusterInput<'_>) -> ClusterPlan {
        let (Self(Tree { link, config, .. }, snapshot), env) = (self, input.env);
        let mut state =
            ClusterState { changes: SettingsChanges::new(config, &env.stored, env.now), ..snapshot.state.clone() };
        // Each machine is as the engine's probe of it has found it, which may be a while ago.
        for machine in &mut state.machines {
            let host = &input.fleet.hosts[&machine.name];
            match &host.probe_result {
                model::ProbeResult::Observed(facts) => {
                    let probed = link.0.lock().snapshots[&facts.boot_id.parse().unwrap()].clone();
                    if !Arc::ptr_eq(&probed, snapshot) {
                        let found = probed.state.machines.iter().find(|it| it.name == machine.name).unwrap();
                        machine.probe_result = found.probe_result.clone();
                    }
                }
                model::ProbeResult::Awaited => machine.probe_result = HostProbe::Awaited,
                model::ProbeResult::Unreachable | model::ProbeResult::Refused => machine.probe_result = HostProbe::Lost,
            }
            (machine.busy, machine.rebooting) = (host.busy, env.stored.awaits_reboot(&host.machine, env.now));
        }
        let (decisions, mut plan) = (decide(config, &state, input.goal), Plan::default());
        decisions.report_lacking(&config.path, &mut plan);
        decisions.report(&config.path, &mut plan);
        for (target, task) in decisions.tasks {
            let kind = format!("{task:?}").split([' ', '(']).next().unwrap().to_owned();
            link.add_step(&mut plan, &config.path, target, task.action(kind), Work::Cluster(Box::new(task)));
        }
        let needs = Some(Needs { pools: decisions.pools, ..Needs::default() });
        link.0.lock().needs.clone_from(&needs);
        ClusterPlan { plan, needs, status: decisions.status, identity: None }
    }
}

/// One writer, which never loses its lease.
#[async_trait]
impl StateStore for Link {
    fn stored(&self) -> Arc<StoredState> {
        self.0.lock().stored.clone()
    }

    async fn refresh(&self) -> anyhow::Result<bool> {
        Ok(false)
    }

    async fn acquire(&self, why: &str, change: state::StateUpdate) -> anyhow::Result<Acquired> {
        self.change(why, change).await.map(|()| Acquired::Held)
    }

    async fn change(&self, _: &str, change: state::StateUpdate) -> anyhow::Result<()> {
        change(Arc::make_mut(&mut self.0.lock().stored));
        Ok(())
    }

    async fn release(&self, why: &str, change: state::StateUpdate) -> anyhow::Result<()> {
        self.change(why, change).await
    }

    async fn lease_lost(&self) -> String {
        std::future::pending().await
    }
}
