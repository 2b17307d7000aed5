//! The rules of the loop, on fake machines and a paused clock.

mod consent;
mod crashes;
mod reuse;
mod trials;

use std::future::pending;

use tokio::time::sleep;

use super::*;
use crate::code::Code;
use crate::fake::{self, FakeHosts, FakeStore};
use crate::files::MemoryFiles;
use crate::names::TreePath;
use crate::plan::Target;
use crate::plan::TargetError;
use crate::report::State;
use crate::state::{PauseRecord, StoredState, machine_pause_key};

const CLUSTER: &str = "clusters: {main: {kind: FakeCluster, spec: {provider: dc, pool: all}}}";

struct TestOrb {
    hosts: FakeHosts,
    store: Arc<FakeStore>,
}

fn request(provider: &str, rest: &str) -> RunRequest {
    let tree = format!("kind: Orb\nname: test\nproviders: {{dc: {{kind: Fake, {provider}}}}}\n{rest}");
    let orb = Arc::new(fake::load(MemoryFiles::default().with("orb.yml", tree.clone())).unwrap());
    RunRequest { orb, commit: hex::encode(<sha2::Sha256 as sha2::Digest>::digest(tree)), mode: RunMode::Takeoff }
}

fn setting(value: &str) -> RunRequest {
    request(&format!("spec: {{machines: [a, b, c], setting: {value}}}"), "")
}

fn pause(state: &mut StoredState, key: &str) {
    state.pauses.insert(key.to_owned(), PauseRecord { by: "ops".to_owned(), until: None });
}

impl TestOrb {
    fn blank() -> Self {
        Self { hosts: FakeHosts::default(), store: FakeStore::new() }
    }

    /// Three machines that have converged on the setting `one`.
    async fn new() -> Self {
        let orb = Self::blank();
        assert_eq!(orb.takeoff(&setting("one")).await.state, State::Converged);
        orb
    }

    /// The same machines and state branch, for another writer.
    fn standby(&self) -> Self {
        Self { hosts: self.hosts.clone(), store: self.store.another_writer() }
    }

    fn parts(&self) -> EngineParts {
        let (hosts, store) = (Arc::new(self.hosts.clone()), self.store.clone());
        EngineParts { hosts, store, cache_dir: PathBuf::new(), observer: Arc::new(drop) }
    }

    fn engine(&self) -> Engine {
        Engine::new(self.parts()).with_clock(fake::clock())
    }

    async fn takeoff(&self, request: &RunRequest) -> Report {
        let (report, end) = self.engine().converge(request, sleep(Duration::from_mins(10))).await;
        assert_eq!(end, TakeoffEnd::AtRest, "{report:#?}");
        report
    }

    fn settings(&self) -> [String; 3] {
        ["a", "b", "c"].map(|name| self.hosts.with(name, |machine| machine.setting.clone()))
    }

    fn machines_that_got(&self, setting: &str) -> Vec<&'static str> {
        let got_it = |name: &&str| self.hosts.with(name, |machine| machine.history.iter().any(|got| got == setting));
        ["a", "b", "c"].into_iter().filter(got_it).collect()
    }

    fn changed_at(&self, name: &str) -> Instant {
        self.hosts.with(name, |machine| machine.changed_at.unwrap())
    }
}

#[tokio::test(start_paused = true)]
async fn a_converged_takeoff_probes_once_and_writes_nothing() {
    let orb = TestOrb::new().await;
    let (commits, probes) = (orb.store.branch().commits.len(), orb.hosts.with("a", |a| a.probes));
    let report = orb.takeoff(&setting("one")).await;
    assert_eq!((report.state, report.steps.len()), (State::Converged, 0));
    assert_eq!(orb.store.branch().commits.len(), commits);
    assert_eq!(orb.hosts.with("a", |a| a.probes), probes + 1);
}

#[tokio::test(start_paused = true)]
async fn a_preview_shows_steps_and_changes_nothing() {
    let orb = TestOrb::new().await;
    let commits = orb.store.branch().commits.len();
    let report = orb.engine().preview(&setting("two")).await.0.report;
    assert_eq!((report.state, report.steps.len(), report.waiting.len()), (State::Pending, 1, 2));
    assert_eq!(orb.settings(), ["one"; 3]);
    assert_eq!(orb.store.branch().commits.len(), commits);
}

#[tokio::test(start_paused = true)]
async fn disruptive_steps_go_one_machine_at_a_time_and_into_the_log() {
    let orb = TestOrb::new().await;
    assert_eq!(orb.takeoff(&setting("two")).await.steps.len(), 4);
    assert!(orb.changed_at("a") < orb.changed_at("b") && orb.changed_at("b") < orb.changed_at("c"));
    let branch = orb.store.branch();
    assert!(branch.commits.last().unwrap().contains("done: providers/dc c: set"), "{:#?}", branch.commits);
    assert_eq!(branch.holder, None);
}

#[tokio::test(start_paused = true)]
async fn a_dead_host_is_named_and_delays_no_other() {
    let orb = TestOrb::new().await;
    orb.hosts.with("a", |a| (a.is_dead, a.probe_takes) = (true, Duration::from_secs(30)));
    let start = Instant::now();
    let report = orb.takeoff(&request("spec: {machines: [a, b, c], setting: two, budget: 3}", "")).await;
    assert_eq!((report.state, report.errors[0].target.as_str()), (State::Failed, "a"));
    assert!(orb.changed_at("b") - start < Duration::from_secs(2));
    assert!(orb.changed_at("c") - start < Duration::from_secs(20));
}

#[tokio::test(start_paused = true)]
async fn a_preview_keeps_the_early_answers_while_it_waits_for_a_slow_host() {
    let orb = TestOrb::new().await;
    orb.hosts.with("a", |a| a.probe_takes = Duration::from_secs(30));
    let (outcome, _) = orb.engine().preview(&setting("one")).await;
    assert_eq!((outcome.report.state, outcome.is_complete), (State::Converged, true));
}

#[tokio::test(start_paused = true)]
async fn hosts_that_are_always_late_still_converge() {
    let orb = TestOrb::new().await;
    orb.hosts.with("a", |a| a.probe_takes = Duration::from_secs(2));
    orb.hosts.with("b", |b| b.probe_takes = Duration::from_secs(7));
    let report = orb.takeoff(&setting("two")).await;
    assert_eq!((report.state, report.steps.len()), (State::Converged, 4));
}

#[tokio::test(start_paused = true)]
async fn a_failing_step_is_given_up_on_and_does_not_move_on_to_the_next_machine() {
    let orb = TestOrb::new().await;
    let report = orb.takeoff(&setting("stuck")).await;
    assert_eq!(report.state, State::Failed);
    assert_eq!(report.errors.iter().map(|error| &error.message).collect::<Vec<_>>(), ["set: disk full"]);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_does_not_last_becomes_an_error() {
    let orb = TestOrb::new().await;
    orb.hosts.with("a", |a| a.reverts = true);
    let report = orb.takeoff(&setting("two")).await;
    assert!(report.errors[0].message.contains("something else that undoes it"), "{report:#?}");
}

#[tokio::test(start_paused = true)]
async fn drift_that_keeps_coming_back_is_repaired_less_often_and_reported() {
    let orb = TestOrb::new().await;
    let (mut engine, request) = (orb.engine(), RunRequest { mode: RunMode::Daemon, ..setting("one") });
    let (mut repairs, mut errors) = (0, Vec::new());
    let end = Instant::now() + Duration::from_mins(55);
    while Instant::now() < end {
        orb.hosts.with("a", |a| a.setting = "drift".to_owned());
        loop {
            let outcome = engine.run_round(&request).await;
            (repairs, errors) = (repairs + outcome.done.len(), outcome.report.errors);
            if outcome.is_at_rest {
                break;
            }
            engine.woken(outcome.again).await;
        }
        sleep(Duration::from_secs(30)).await;
    }
    assert_eq!(repairs, 15);
    assert!(errors[0].message.contains("keeps falling due"), "{errors:?}");
}

#[tokio::test(start_paused = true)]
async fn a_pause_in_the_tree_or_on_the_branch_only_observes() {
    let orb = TestOrb::new().await;
    let paused = request("paused: true, spec: {machines: [a, b, c], setting: two}", "");
    assert_eq!(orb.takeoff(&paused).await.state, State::Blocked);
    assert_eq!(orb.settings(), ["one"; 3]);

    pause(&mut orb.store.branch().state, "b");
    assert_eq!(orb.takeoff(&setting("two")).await.state, State::Blocked);
    assert_eq!(orb.settings(), ["two", "one", "two"]);
}

#[tokio::test(start_paused = true)]
async fn the_pause_of_a_machine_called_orb_holds_no_other() {
    let orb = TestOrb::blank();
    let setting = |value: &str| request(&format!("spec: {{machines: [a, orb, c], setting: {value}}}"), "");
    assert_eq!(orb.takeoff(&setting("one")).await.state, State::Converged);
    pause(&mut orb.store.branch().state, machine_pause_key("orb"));
    assert_eq!(orb.takeoff(&setting("two")).await.state, State::Blocked);
    assert_eq!(["a", "orb", "c"].map(|name| orb.hosts.with(name, |it| it.setting.clone())), ["two", "one", "two"]);
}

#[tokio::test(start_paused = true)]
async fn two_writers_never_work_at_once() {
    let orb = TestOrb::new().await;
    let request = request("spec: {machines: [a, b, c], setting: two, budget: 3}", "");
    let (mut first, mut second) = (orb.engine(), orb.standby().engine());
    let (one, other) = tokio::join!(first.converge(&request, pending()), second.converge(&request, pending()));
    assert_eq!((one.0.state, other.0.state), (State::Converged, State::Converged));
    assert_eq!(one.0.steps.len() + other.0.steps.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn an_older_commit_does_not_undo_a_newer_one() {
    let orb = TestOrb::new().await;
    let (mut standby, old) = (orb.standby().engine(), setting("one"));
    assert!(standby.run_round(&old).await.is_at_rest);
    orb.takeoff(&setting("two")).await;
    assert_eq!(standby.converge(&old, pending()).await.1, TakeoffEnd::Superseded);
    assert_eq!(orb.settings(), ["two"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_round_that_skips_the_refresh_needs_no_remote_and_undoes_no_newer_commit() {
    let orb = TestOrb::new().await;
    let (mut standby, old) = (orb.standby().engine(), setting("one"));
    standby.skip_next_refresh();
    orb.store.branch().is_unreachable = true;
    assert_eq!(standby.run_round(&old).await.report.state, State::Converged);
    orb.store.branch().is_unreachable = false;

    orb.takeoff(&setting("two")).await;
    standby.skip_next_refresh();
    assert_eq!(standby.converge(&old, pending()).await.1, TakeoffEnd::Superseded);
    assert_eq!(orb.settings(), ["two"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_lost_lease_stops_running_steps() {
    let orb = TestOrb::new().await;
    let lose = async {
        sleep(Duration::from_millis(500)).await;
        orb.store.branch().holder = Some("second");
        orb.store.has_lost_lease.send_replace(true);
        sleep(Duration::from_secs(10)).await;
    };
    let (report, _) = orb.engine().converge(&setting("two"), lose).await;
    assert_eq!(orb.settings(), ["one"; 3]);
    assert!(report.waiting.iter().any(|line| line.reason.contains("which second holds")), "{report:#?}");
}

#[tokio::test(start_paused = true)]
async fn without_the_remote_it_observes_and_changes_nothing() {
    let orb = TestOrb::new().await;
    orb.store.branch().is_unreachable = true;
    let report = orb.takeoff(&setting("two")).await;
    assert_eq!((report.state, report.waiting.len()), (State::Failed, 3));
    assert_eq!(orb.settings(), ["one"; 3]);
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_state_is_reported_unless_the_caller_reports_a_failed_fetch() {
    let orb = TestOrb::new().await;
    orb.store.branch().is_unreachable = true;
    for (target, errors) in [(Target::repository(), 1), (Target::whole(), 2)] {
        let mut engine = orb.engine();
        engine.set_caller_errors(vec![TargetError::new(
            &TreePath::root(),
            target,
            Code::RepositoryFailed,
            "no answer",
        )]);
        assert_eq!(engine.run_round(&setting("one")).await.report.errors.len(), errors);
    }
}

#[tokio::test(start_paused = true)]
async fn the_callers_errors_are_reported_and_hold_no_step_back() {
    let orb = TestOrb::new().await;
    let mut engine = orb.engine();
    engine.set_caller_errors(vec![TargetError::new(
        &TreePath::root(),
        Target::whole(),
        Code::CommitRefused,
        "a newer commit is broken",
    )]);
    let (report, _) = engine.converge(&setting("two"), pending()).await;
    assert_eq!((report.state, report.errors[0].message.as_str()), (State::Failed, "a newer commit is broken"));
    assert_eq!(orb.settings(), ["two"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_lost_state_branch_blocks_and_is_not_written_anew_even_if_the_marked_hosts_answer_late() {
    for (spec, delay) in [("[a, b, c, new], setting: two", 0), ("[a, new], setting: one", 5)] {
        let orb = TestOrb { store: FakeStore::new(), ..TestOrb::new().await };
        orb.hosts.with("a", |a| a.probe_takes = Duration::from_secs(delay));
        let report = orb.takeoff(&request(&format!("spec: {{machines: {spec}}}"), CLUSTER)).await;
        assert_eq!((report.state, report.steps.len()), (State::Blocked, 0), "{spec}");
        assert!(orb.store.branch().commits.is_empty(), "{spec}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_during_a_round_stops_the_next_disruptive_step() {
    let orb = TestOrb::new().await;
    for name in ["a", "b", "c"] {
        orb.hosts.with(name, |host| host.probe_takes = Duration::from_millis(200));
    }
    let confirmed = Arc::new(tokio::sync::Notify::new());
    let notify = confirmed.clone();
    let observer = move |event| {
        if matches!(event, Event::Finished { step, .. } if step.text.starts_with("confirm")) {
            notify.notify_one();
        }
    };
    let mut engine = Engine::new(EngineParts { observer: Arc::new(observer), ..orb.parts() }).with_clock(fake::clock());
    let pause_orb = async {
        // The trial's last step takes no time, and the round that follows takes 0.2 s.
        confirmed.notified().await;
        sleep(Duration::from_millis(100)).await;
        orb.store.another_writer().change("Pause", Box::new(|state| pause(state, "orb"))).await.unwrap();
    };
    let request = setting("two");
    assert_eq!(tokio::join!(engine.converge(&request, pending()), pause_orb).0.0.state, State::Blocked);
    assert_eq!(orb.settings(), ["two", "one", "one"]);
}

#[tokio::test(start_paused = true)]
async fn destroying_a_cluster_applies_no_other_change() {
    let orb = TestOrb::new().await;
    let mode = RunMode::Destroy(TreePath::cluster(&fake::name("main")));
    let destroy = RunRequest { mode, ..request("spec: {machines: [a, b, c], setting: two}", CLUSTER) };
    assert_eq!(orb.takeoff(&destroy).await.state, State::Converged);
    assert_eq!(orb.settings(), ["one"; 3]);
}

#[tokio::test(start_paused = true)]
async fn what_vanishes_is_an_orphan_and_an_orphaned_cluster_keeps_its_machines() {
    let orb = TestOrb::new().await;
    orb.takeoff(&request("spec: {machines: [a, b, c], setting: one}", CLUSTER)).await;
    let report = orb.takeoff(&request("destroy: true, spec: {machines: [a, b], setting: one}", "")).await;
    let orphans: Vec<_> = report.notices.iter().map(|line| format!("{} {}", line.path, line.target)).collect();
    assert_eq!(orphans, ["clusters/main ", "providers/dc c"]);
    assert_eq!((report.state, report.steps.len()), (State::Blocked, 0));
}

#[tokio::test(start_paused = true)]
async fn generated_secrets_are_stored_once() {
    let orb = TestOrb::new().await;
    let request = request("spec: {machines: [a, b, c], setting: one}", CLUSTER);
    assert_eq!(orb.takeoff(&request).await.steps[0].action, "generate ca");
    assert!(orb.takeoff(&request).await.steps.is_empty());
}

#[tokio::test(start_paused = true)]
async fn after_destroy_the_daemon_rebuilds_nothing_until_a_newer_commit() {
    let orb = TestOrb::new().await;
    let mode = RunMode::Destroy(TreePath::provider(&fake::name("dc")));
    let destroyed = orb.takeoff(&RunRequest { mode, ..setting("one") }).await;
    assert_eq!((destroyed.state, destroyed.steps.len()), (State::Converged, 3));
    assert_eq!(orb.takeoff(&RunRequest { mode: RunMode::Daemon, ..setting("one") }).await.state, State::Blocked);
    assert_eq!(orb.takeoff(&RunRequest { mode: RunMode::Daemon, ..setting("two") }).await.state, State::Converged);
    assert!(orb.store.branch().state.destroyed.is_empty());
}
