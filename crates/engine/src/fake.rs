//! A stateful fake of everything around the engine: machines that hold one setting, a cluster, and a store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::disruption::{Change, ChangeFailed, Disruption, Problem, Severity};
use crate::files::MemoryFiles;
use crate::kind::*;
use crate::model::*;
use crate::names::{MachineId, Name, OrbId, PoolRef};
use crate::plan::{Action, Goal, Impact, Loss, Plan, StepError};
use crate::secret::{Secret, SecretRef};
use crate::shell::{Shell, ShellCommand, ShellOutput, ShellStream};
use crate::state::{Acquired, StateStore, StateUpdate, StoredState};
use crate::tree::{self, Adapt, LoadError, Registry, TreeSource};
use crate::yaml::At;

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn load(files: MemoryFiles) -> Result<Orb, LoadError> {
    let registry = Registry::default().provider("Fake", adapt_provider).cluster("FakeCluster", adapt_cluster);
    tree::load(&registry, &TreeSource { files: Arc::new(files), ..TreeSource::default() })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FakeProviderSpec {
    machines: Vec<At<Name>>,
    #[serde(default)]
    setting: String,
    #[serde(default)]
    budget: Budget,
    token: Option<SecretRef>,
    template: Option<At<String>>,
    settle: Option<crate::duration::HumanDuration>,
    /// The `retryAfter` of the last machine. The others have none.
    retry: Option<jiff::Timestamp>,
}

#[derive(Clone)]
struct FakeProvider(MachineInventory, RolloutPolicy);

fn adapt_provider(entry: &mut Adapt<'_>) -> Option<Arc<dyn Provider>> {
    let spec: FakeProviderSpec = entry.spec()?;
    spec.machines.iter().for_each(|machine| entry.claim_machine(machine));
    let _token = spec.token.and_then(|token| entry.secret(&token));
    let rendered = spec.template.and_then(|path| entry.template(&path));
    let setting = rendered.map_or(spec.setting, |content| String::from_utf8_lossy(content.expose()).into_owned());
    let desired = Arc::new(DesiredHost { sysctl: [("setting".to_owned(), setting)].into(), ..DesiredHost::default() });
    let pool = PoolRef { provider: entry.name()?, pool: name("all") };
    let last = spec.machines.last().map(|last| &last.value);
    let retry = |name: &Name| RequestTimes(spec.retry.filter(|_| Some(name) == last).into_iter().collect());
    let machine = |name: &At<Name>| Machine {
        desired: desired.clone(),
        requests: MaintenanceRequests { retry_after: retry(&name.value), ..MaintenanceRequests::default() },
        ..Machine::new(name.value.clone(), pool.clone(), SshAccess::default())
    };
    let machines = spec.machines.iter().map(machine).map(Arc::new).collect();
    let settle_time = spec.settle.map(|span| span.0);
    let rollout = RolloutPolicy { max_unavailable: spec.budget, settle_time, ..RolloutPolicy::default() };
    Some(Arc::new(FakeProvider(MachineInventory { machines, ..MachineInventory::default() }, rollout)))
}

impl Reviewable for FakeProvider {}

#[async_trait]
impl Provider for FakeProvider {
    fn offer(&self) -> ProviderOffer {
        let pool = PoolOffer { size: None, rollout: self.1.clone() };
        ProviderOffer { pools: [(name("all"), pool)].into(), ..ProviderOffer::default() }
    }

    async fn query(&self, _: &Env) -> anyhow::Result<Arc<dyn ObservedProvider>> {
        Ok(Arc::new(self.clone()))
    }
}

impl ObservedProvider for FakeProvider {
    fn inventory(&self) -> MachineInventory {
        self.0.clone()
    }

    fn plan(&self, _: &ProviderInput<'_>) -> Plan {
        Plan::default()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FakeClusterSpec {
    provider: At<Name>,
    pool: At<Name>,
}

/// Keeps its pool's machines until it is destroyed.
#[derive(Clone)]
struct FakeCluster(PoolRef);

fn adapt_cluster(entry: &mut Adapt<'_>) -> Option<Arc<dyn Cluster>> {
    let FakeClusterSpec { provider, pool } = entry.spec()?;
    entry.claim_pool(&provider, &pool)?;
    Some(Arc::new(FakeCluster(PoolRef { provider: provider.value, pool: pool.value })))
}

impl Reviewable for FakeCluster {}

#[async_trait]
impl Cluster for FakeCluster {
    fn pools(&self) -> BTreeSet<PoolRef> {
        [self.0.clone()].into()
    }

    fn configure(&self) -> Vec<SecretRequest> {
        vec![SecretRequest { name: "ca".to_owned(), generate: Box::new(|| Ok(Secret::new(OrbId::random().as_str()))) }]
    }

    async fn query(&self, _: &Env, _: &Fleet) -> anyhow::Result<Arc<dyn ObservedCluster>> {
        Ok(Arc::new(self.clone()))
    }

    fn kubeconfig(&self, _: &Env, _: &Fleet, _: Duration) -> anyhow::Result<Secret> {
        bail!("the fake has no API")
    }
}

impl ObservedCluster for FakeCluster {
    fn api(&self) -> Option<ApiAccess> {
        None
    }

    fn plan(&self, input: &ClusterInput<'_>) -> ClusterPlan {
        let mut needs = Needs::default();
        if input.goal == Goal::Present {
            needs.pools.insert(self.0.clone(), PoolNeed::default());
        }
        ClusterPlan { needs: Some(needs), ..ClusterPlan::default() }
    }
}

#[derive(Clone, Default)]
pub struct FakeMachine {
    pub mark: Option<OwnerMark>,
    pub setting: String,
    /// What Orbiter last wrote. A `setting` that differs is drift.
    pub written: String,
    /// The id of the last attempt, and the setting from before it.
    pub saved: Option<(String, String)>,
    /// Every setting that a step has given it.
    pub history: Vec<String>,
    pub changed_at: Option<Instant>,
    pub probe_takes: Duration,
    pub is_dead: bool,
    /// Something else puts the old setting back.
    pub reverts: bool,
    pub probes: usize,
}

/// A change of the setting takes a second. The setting `bad` takes a machine down, `worse` also fails the step, `slow`
/// takes it down after 5 s and `slower` after 15 s. With `hiccup` its check fails from 90 s to 110 s, and with
/// `flaps` every other 5 s. `stuck` cannot be written, and `precious` would lose a disk.
#[derive(Clone, Default)]
pub struct FakeHosts(Arc<Mutex<BTreeMap<Name, FakeMachine>>>);

impl FakeHosts {
    pub fn with<T>(&self, machine: &str, change: impl FnOnce(&mut FakeMachine) -> T) -> T {
        change(self.0.lock().entry(name(machine)).or_default())
    }
}

#[async_trait]
impl Shell for FakeHosts {
    async fn exec(&self, _: ShellCommand) -> anyhow::Result<ShellOutput> {
        Ok(ShellOutput { status: 0, stdout: Vec::new(), stderr: Vec::new() })
    }

    async fn open_tcp(&self, _: &str, _: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        bail!("the fake has no network")
    }
}

#[async_trait]
impl Hosts for FakeHosts {
    fn shell(&self, _: &Env, _: &Machine) -> Arc<dyn Shell> {
        Arc::new(self.clone())
    }

    fn retain(&self, _: &BTreeSet<Name>) {}

    async fn probe(&self, _: &Env, machine: &Machine, _: &FactsRequest, _: Option<&str>) -> Probed {
        let found = self.with(machine.name.as_str(), |machine| {
            machine.probes += 1;
            machine.clone()
        });
        sleep(found.probe_takes).await;
        ensure!(!found.is_dead, "no route to host");
        Ok(Arc::new((self.clone(), found)))
    }
}

impl ObservedHost for (FakeHosts, FakeMachine) {
    fn facts(&self) -> Arc<Facts> {
        Arc::new(Facts { mark: self.1.mark.clone(), ..Facts::default() })
    }

    fn plan(&self, input: &HostInput<'_>) -> HostPlan {
        let (hosts, found) = self.clone();
        let machine = input.host.name().clone();
        let wanted = input.desired.get(input.path).map_or(&found.setting, |desired| &desired.sysctl["setting"]).clone();
        let mark = || OwnerMark { owner: input.env.owner.clone(), machine: MachineId::random() };
        let (mut plan, trials) = (Plan::default(), &input.env.stored.trials);
        let change = Change::new("the setting", &wanted).replacing(&found.written);
        let is_new = input.goal == Goal::Present && found.mark.is_some() && found.written != wanted;
        if is_new {
            plan.lacks(input.path, &machine, change.clone());
        }
        let wanted = if trials.has_failed(&change) { found.written.clone() } else { wanted };
        let undo = found.saved.clone().filter(|(attempt, _)| trials.undo_due(&machine) == Some(attempt));
        if (input.goal == Goal::Present) != found.mark.is_some() {
            let mark = (input.goal == Goal::Present).then(mark);
            plan.step(input.path, input.host.name(), [Action::safe("mark")], |_| async move {
                hosts.with(machine.as_str(), |it| (it.mark, it.written, it.setting) = (mark, wanted.clone(), wanted));
                Ok(())
            });
        } else if let Some((_, old)) = undo {
            let action = Action::safe("undo").disrupting(Disruption::Undo);
            plan.step(input.path, input.host.name(), [action], |_| async move {
                hosts.with(machine.as_str(), |it| (it.saved, it.written, it.setting) = (None, old.clone(), old));
                Ok(())
            });
        } else if input.goal == Goal::Present && found.setting != wanted {
            let id = found.mark.iter().map(|mark| mark.machine.to_string()).collect();
            let loss = (wanted == "precious").then(|| Loss { name: format!("disk {machine}"), id });
            let action = Action::new(Impact::Disruptive, "set").carrying((found.written != wanted).then_some(change));
            plan.change_step(input.path, input.host.name(), [action.losing(loss)], |context| async move {
                sleep(Duration::from_secs(1)).await;
                if wanted == "stuck" {
                    return Err(StepError::Other(anyhow::anyhow!("disk full")));
                }
                let is_noticed = wanted == "worse";
                hosts.with(machine.as_str(), |it| {
                    let attempt = context.attempt().filter(|id| it.saved.as_ref().is_none_or(|(saved, _)| saved != id));
                    if let Some(attempt) = attempt {
                        it.saved = Some((attempt.to_owned(), it.written.clone()));
                    }
                    it.changed_at = Some(Instant::now());
                    it.history.push(wanted.clone());
                    if !it.reverts {
                        (it.written, it.setting) = (wanted.clone(), wanted);
                    }
                });
                if is_noticed {
                    let cause = "the service does not start".to_owned();
                    return Err(StepError::ChangeFailed(ChangeFailed { cause, log: None, service: None }));
                }
                Ok(())
            });
        }
        let has_run_for = |seconds| found.changed_at.is_some_and(|at| at.elapsed() >= Duration::from_secs(seconds));
        let is_down = match found.setting.as_str() {
            "bad" | "worse" => true,
            "slow" => has_run_for(5),
            "slower" => has_run_for(15),
            "hiccup" => has_run_for(90) && !has_run_for(110),
            "flaps" => found.changed_at.is_some_and(|at| at.elapsed().as_secs() % 10 >= 5),
            _ => false,
        };
        let problem = is_down.then(|| Problem::new(Severity::Failing, "check", "the check fails").with_log("cat log"));
        HostPlan { plan, problems: problem.into_iter().collect() }
    }
}

/// Follows tokio's clock, which tests pause.
pub fn clock() -> impl Fn() -> jiff::Timestamp + Send + Sync {
    let (start, began) = (jiff::Timestamp::now(), Instant::now());
    move || start + began.elapsed()
}

pub struct FakeBranch {
    pub state: StoredState,
    pub commits: Vec<String>,
    pub holder: Option<&'static str>,
    pub is_unreachable: bool,
}

impl FakeBranch {
    /// The state, and the number of commits.
    fn snapshot(&self) -> (Arc<StoredState>, usize) {
        (Arc::new(self.state.clone()), self.commits.len())
    }
}

/// One writer's view of a branch that several may share.
pub struct FakeStore {
    writer: &'static str,
    branch: Arc<Mutex<FakeBranch>>,
    snapshot: Mutex<(Arc<StoredState>, usize)>,
    pub has_lost_lease: watch::Sender<bool>,
}

impl FakeStore {
    pub fn new() -> Arc<Self> {
        let state = StoredState::new(OrbId::random());
        let branch = FakeBranch { state, commits: Vec::new(), holder: None, is_unreachable: false };
        Self::on(Arc::new(Mutex::new(branch)), "first")
    }

    pub fn another_writer(&self) -> Arc<Self> {
        Self::on(self.branch.clone(), "second")
    }

    fn on(branch: Arc<Mutex<FakeBranch>>, writer: &'static str) -> Arc<Self> {
        let snapshot = Mutex::new(branch.lock().snapshot());
        Arc::new(Self { writer, branch, snapshot, has_lost_lease: watch::Sender::new(false) })
    }

    pub fn branch(&self) -> MutexGuard<'_, FakeBranch> {
        self.branch.lock()
    }

    /// `holder` is the holder of the lease after the commit.
    fn commit(&self, why: &str, change: &StateUpdate, holder: Option<&'static str>) {
        let mut branch = self.branch();
        let before = (branch.state.clone(), branch.holder);
        change(&mut branch.state);
        branch.holder = holder;
        if before != (branch.state.clone(), branch.holder) {
            branch.commits.push(why.to_owned());
            *self.snapshot.lock() = branch.snapshot();
        }
    }
}

#[async_trait]
impl StateStore for FakeStore {
    fn stored(&self) -> Arc<StoredState> {
        self.snapshot.lock().0.clone()
    }

    async fn refresh(&self) -> anyhow::Result<bool> {
        let branch = self.branch();
        ensure!(!branch.is_unreachable, "the remote is unreachable");
        Ok(std::mem::replace(&mut *self.snapshot.lock(), branch.snapshot()).1 != branch.commits.len())
    }

    async fn acquire(&self, why: &str, change: StateUpdate) -> anyhow::Result<Acquired> {
        if let Some(holder) = self.branch().holder {
            return Ok(Acquired::Taken(holder.to_owned()));
        }
        if self.branch().commits.len() != self.snapshot.lock().1 {
            return Ok(Acquired::Stale);
        }
        self.commit(why, &change, Some(self.writer));
        Ok(Acquired::Held)
    }

    async fn change(&self, why: &str, change: StateUpdate) -> anyhow::Result<()> {
        ensure!(!self.branch().is_unreachable, "the remote is unreachable");
        let holder = self.branch().holder;
        self.commit(why, &change, holder);
        Ok(())
    }

    async fn release(&self, why: &str, change: StateUpdate) -> anyhow::Result<()> {
        ensure!(self.branch().holder == Some(self.writer), "the lease is lost");
        self.commit(why, &change, None);
        Ok(())
    }

    async fn lease_lost(&self) -> String {
        let _ = self.has_lost_lease.subscribe().wait_for(|is_lost| *is_lost).await;
        "another writer took it".to_owned()
    }
}
