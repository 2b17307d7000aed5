//! Orbiter is killed, or SSH or git is cut, just before and just after each change of a host and each use of git.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use tokio::sync::Notify;

use super::*;
use crate::kind::{Env, HostInput, HostPlan, ObservedHost, Probed};
use crate::model::{Facts, FactsRequest, Machine};
use crate::names::Name;
use crate::shell::Shell;
use crate::state::{Acquired, StateUpdate};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    SshCut,
    GitCut,
}

/// This outlasts the minute that a host has to become healthy. A run that is cut off from git would poll for ever.
const LONGEST_FAULTY_RUN: Duration = Duration::from_secs(90);

/// Injects a fault at one point of a run, and at every later point. The points of a cut are the uses of its connection.
struct FaultInjector {
    fault: Fault,
    fails_at: usize,
    passed: AtomicUsize,
    killed: Notify,
}

impl FaultInjector {
    fn has_failed(&self) -> bool {
        self.passed.load(Ordering::SeqCst) > self.fails_at
    }

    async fn pass(&self, cut: Fault) -> anyhow::Result<()> {
        if self.fault != Fault::Kill && self.fault != cut {
            return Ok(());
        }
        self.passed.fetch_add(1, Ordering::SeqCst);
        if self.has_failed() && self.fault == Fault::Kill {
            self.killed.notify_one();
            pending::<()>().await;
        }
        anyhow::ensure!(!self.has_failed(), "the connection is cut");
        Ok(())
    }

    /// The second point stands for a change that is made, although the caller never learns of it.
    async fn around<T, E: From<anyhow::Error>>(
        &self,
        cut: Fault,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.pass(cut).await?;
        let outcome = work.await;
        self.pass(cut).await?;
        outcome
    }
}

struct Faulty<T>(T, Arc<FaultInjector>);

#[async_trait]
impl StateStore for Faulty<Arc<FakeStore>> {
    fn stored(&self) -> Arc<StoredState> {
        self.0.stored()
    }

    async fn refresh(&self) -> anyhow::Result<bool> {
        self.1.around(Fault::GitCut, self.0.refresh()).await
    }

    async fn acquire(&self, why: &str, change: StateUpdate) -> anyhow::Result<Acquired> {
        self.1.around(Fault::GitCut, self.0.acquire(why, change)).await
    }

    async fn change(&self, why: &str, change: StateUpdate) -> anyhow::Result<()> {
        self.1.around(Fault::GitCut, self.0.change(why, change)).await
    }

    async fn release(&self, why: &str, change: StateUpdate) -> anyhow::Result<()> {
        self.1.around(Fault::GitCut, self.0.release(why, change)).await
    }

    async fn lease_lost(&self) -> String {
        self.0.lease_lost().await
    }
}

#[async_trait]
impl Hosts for Faulty<FakeHosts> {
    fn shell(&self, env: &Env, machine: &Machine) -> Arc<dyn Shell> {
        self.0.shell(env, machine)
    }

    fn retain(&self, _: &BTreeSet<Name>) {}

    async fn probe(&self, env: &Env, machine: &Machine, request: &FactsRequest, check: Option<&str>) -> Probed {
        self.1.pass(Fault::SshCut).await?;
        Ok(Arc::new(Faulty(self.0.probe(env, machine, request, check).await?, self.1.clone())))
    }
}

impl ObservedHost for Faulty<Arc<dyn ObservedHost>> {
    fn facts(&self) -> Arc<Facts> {
        self.0.facts()
    }

    fn plan(&self, input: &HostInput<'_>) -> HostPlan {
        let mut planned = self.0.plan(input);
        for step in std::mem::take(&mut planned.plan.steps) {
            let injector = self.1.clone();
            planned.plan.change_step(&step.path, step.target, step.actions, |context| async move {
                injector.around(Fault::SshCut, (step.work)(context)).await
            });
        }
        planned
    }
}

/// All that the work has spawned ends with it, as with a process.
fn as_a_process<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(work)
}

impl TestOrb {
    /// False if the run ended before that point.
    fn crash(&self, request: &RunRequest, fault: Fault, point: usize) -> bool {
        let injector =
            Arc::new(FaultInjector { fault, fails_at: point, passed: AtomicUsize::new(0), killed: Notify::new() });
        as_a_process(async {
            let hosts = Arc::new(Faulty(self.hosts.clone(), injector.clone()));
            let store = Arc::new(Faulty(self.store.clone(), injector.clone()));
            let mut engine = Engine::new(EngineParts { hosts, store, ..self.parts() }).with_clock(fake::clock());
            tokio::select! {
                biased;
                () = injector.killed.notified() => {}
                _ = engine.converge(request, sleep(LONGEST_FAULTY_RUN)) => {}
            }
        });
        // A lease ends with its process.
        self.store.branch().holder = None;
        injector.has_failed()
    }

    fn marks(&self) -> [Option<crate::model::OwnerMark>; 3] {
        ["a", "b", "c"].map(|name| self.hosts.with(name, |machine| machine.mark.clone()))
    }
}

fn with_cluster(setting: &str) -> RunRequest {
    request(&format!("spec: {{machines: [a, b, c], setting: {setting}, settle: 1s}}"), CLUSTER)
}

/// `check` is called after the run that follows the crash.
fn at_every_point(before: Option<&RunRequest>, request: &RunRequest, check: impl Fn(&TestOrb)) {
    for fault in [Fault::Kill, Fault::SshCut, Fault::GitCut] {
        let recovers = |point: &usize| {
            let orb = TestOrb::blank();
            if let Some(before) = before {
                as_a_process(orb.takeoff(before));
            }
            let has_crashed = orb.crash(request, fault, *point);
            println!("{fault:?} at point {point}");
            let (marks, secrets) = (orb.marks(), orb.store.branch().state.secrets.clone());
            let orb = orb.standby();
            let report = as_a_process(orb.takeoff(request));
            assert_eq!(report.state, State::Converged, "{report:#?}");
            if request.mode == RunMode::Takeoff {
                for (old, new) in marks.iter().zip(orb.marks()) {
                    assert!(new.is_some() && (old.is_none() || *old == new));
                }
                let kept = orb.store.branch().state.secrets.clone();
                assert!(!kept.is_empty() && (secrets.is_empty() || secrets == kept));
            }
            check(&orb);
            has_crashed
        };
        assert!((0..).take_while(recovers).count() > 5, "{fault:?}");
    }
}

#[test]
fn a_first_run_recovers() {
    at_every_point(None, &with_cluster("one"), |orb| assert_eq!(orb.settings(), ["one"; 3]));
}

#[test]
fn a_change_of_hosts_recovers() {
    at_every_point(Some(&with_cluster("one")), &with_cluster("two"), |orb| assert_eq!(orb.settings(), ["two"; 3]));
}

#[test]
fn a_bad_change_is_still_undone() {
    let (good, bad) = (setting("one"), setting("worse"));
    let recovers = |fault, point| {
        let orb = TestOrb::blank();
        as_a_process(orb.takeoff(&good));
        let has_crashed = orb.crash(&bad, fault, point);
        let orb = orb.standby();
        assert_eq!(as_a_process(orb.takeoff(&bad)).state, State::Failed, "{fault:?} at point {point}");
        assert_eq!(orb.settings(), ["one"; 3], "{fault:?} at point {point}");
        assert_eq!(orb.machines_that_got("worse").len(), 1, "{fault:?} at point {point}");
        has_crashed
    };
    for fault in [Fault::Kill, Fault::SshCut, Fault::GitCut] {
        assert!((0..).take_while(|point| recovers(fault, *point)).count() > 10);
    }
}

#[test]
fn a_destroy_recovers() {
    let destroy = RunRequest { mode: RunMode::Destroy(TreePath::root()), ..with_cluster("one") };
    at_every_point(Some(&with_cluster("one")), &destroy, |orb| assert_eq!(orb.marks(), [None, None, None]));
}
