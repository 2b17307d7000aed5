//! A change proves itself on one machine.

use super::*;
use crate::report::TrialState;

fn with_budget(value: &str, rest: &str) -> RunRequest {
    request(&format!("spec: {{machines: [a, b, c], setting: {value}, budget: 3{rest}}}"), "")
}

#[tokio::test(start_paused = true)]
async fn the_rest_follow_within_their_budget_once_one_machine_has_settled() {
    let orb = TestOrb::new().await;
    let (plan, _) = orb.engine().preview(&with_budget("two", "")).await;
    let line = &plan.report.trials[0];
    assert_eq!((line.state, line.machine.as_str(), line.then.join(" ")), (TrialState::Planned, "a", "b c".into()));
    let wait = &plan.report.waiting[0];
    assert_eq!((wait.code.as_str(), wait.on.join(" ")), ("trial-elsewhere", "a".into()));

    let report = orb.takeoff(&with_budget("two", "")).await;
    assert_eq!((report.state, report.trials[0].state), (State::Converged, TrialState::Proven));
    assert!(orb.changed_at("b") - orb.changed_at("a") > Duration::from_secs(10));
    assert_eq!(orb.changed_at("b"), orb.changed_at("c"));
}

#[tokio::test(start_paused = true)]
async fn a_change_that_fails_within_its_settling_time_is_undone_and_reaches_no_second_machine() {
    for (value, cause) in [("bad", "the check fails"), ("worse", "does not start"), ("slow", "the check fails")] {
        let orb = TestOrb::new().await;
        let report = orb.takeoff(&with_budget(value, "")).await;
        assert_eq!((report.state, orb.machines_that_got(value)), (State::Failed, vec!["a"]), "{report:#?}");
        assert_eq!(orb.settings(), ["one"; 3]);
        let error = &report.errors[0];
        assert!(error.target == "a" && error.message.contains(cause), "{error:?}");
        assert!(error.message.contains("it was undone, and a is healthy again"), "{error:?}");
        assert_eq!(orb.takeoff(&setting("two")).await.state, State::Converged);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_outlasts_a_standby_and_other_commits_and_drift_gets_the_last_good_value() {
    let orb = TestOrb::new().await;
    orb.takeoff(&setting("bad")).await;
    let orb = orb.standby();
    orb.hosts.with("b", |b| b.setting = "drift".to_owned());
    let report = orb.takeoff(&with_budget("bad", "")).await;
    assert_eq!((report.state, report.steps.len()), (State::Failed, 1));
    assert_eq!(orb.settings(), ["one"; 3]);
    assert_eq!(orb.hosts.with("a", |a| a.history.len()), 1);
}

#[tokio::test(start_paused = true)]
async fn a_failed_change_is_tried_again_once_per_retry_after_and_after_a_revert() {
    let orb = TestOrb::new().await;
    let retry = || with_budget("bad", ", retry: 2020-01-01T00:00:00Z");
    let future = with_budget("bad", ", retry: 2999-01-01T00:00:00Z");
    let mut tries = Vec::new();
    for request in [setting("bad"), future, retry(), retry(), setting("one"), setting("bad")] {
        orb.takeoff(&request).await;
        tries.push(orb.hosts.with("a", |a| a.history.len()));
    }
    assert_eq!((tries, orb.machines_that_got("bad")), (vec![1, 1, 2, 2, 2, 3], vec!["a"]));
}

#[tokio::test(start_paused = true)]
async fn an_old_retry_after_on_another_machine_retries_nothing() {
    let orb = TestOrb::new().await;
    let report = orb.takeoff(&with_budget("bad", ", retry: 2020-01-01T00:00:00Z")).await;
    assert_eq!((report.state, orb.hosts.with("a", |a| a.history.len())), (State::Failed, 1));
}

#[tokio::test(start_paused = true)]
async fn a_hiccup_late_in_a_long_settling_time_fails_nothing_and_flapping_does() {
    let orb = TestOrb::new().await;
    let request = with_budget("hiccup", ", settle: 2m");
    orb.engine().converge(&request, sleep(Duration::from_mins(15))).await;
    assert_eq!(orb.settings(), ["hiccup"; 3]);

    let orb = TestOrb::new().await;
    let report = orb.takeoff(&with_budget("flaps", "")).await;
    assert_eq!((report.state, orb.machines_that_got("flaps")), (State::Failed, vec!["a"]));
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_is_renamed_in_its_trial_is_still_judged_and_undone() {
    let orb = TestOrb::new().await;
    orb.engine().converge(&setting("slow"), sleep(Duration::from_secs(3))).await;
    let machine = orb.hosts.with("a", |a| a.clone());
    orb.hosts.with("z", |z| *z = machine);
    let report = orb.takeoff(&request("spec: {machines: [b, c, z], setting: slow}", "")).await;
    assert_eq!((report.state, report.errors[0].target.as_str()), (State::Failed, "z"));
    assert_eq!(["b", "c", "z"].map(|name| orb.hosts.with(name, |it| it.setting.clone())), ["one"; 3]);
    assert_eq!(orb.machines_that_got("slow"), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_change_that_fails_after_its_settling_time_spreads_no_further() {
    let orb = TestOrb::new().await;
    pause(&mut orb.store.branch().state, "b");
    pause(&mut orb.store.branch().state, "c");
    orb.takeoff(&with_budget("slower", "")).await;
    sleep(Duration::from_secs(10)).await;
    orb.store.branch().state.pauses.clear();
    let report = orb.takeoff(&with_budget("slower", "")).await;
    assert_eq!((report.waiting[0].code.as_str(), orb.machines_that_got("slower")), ("recipient-unhealthy", vec!["a"]));
    assert_eq!(orb.takeoff(&setting("one")).await.state, State::Converged);
}

#[tokio::test(start_paused = true)]
async fn a_correction_takes_over_the_trial_and_the_undo_goes_back_to_before_both() {
    let orb = TestOrb::new().await;
    orb.engine().converge(&setting("slow"), sleep(Duration::from_secs(3))).await;
    assert_eq!(orb.takeoff(&setting("worse")).await.state, State::Failed);
    assert_eq!(orb.hosts.with("a", |a| a.history.join(" ")), "slow worse");
    assert_eq!(orb.settings(), ["one"; 3]);
}

#[tokio::test(start_paused = true)]
async fn in_a_pool_that_is_down_everywhere_one_machine_tries_the_fix() {
    let orb = TestOrb::new().await;
    for name in ["a", "b", "c"] {
        orb.hosts.with(name, |machine| (machine.setting, machine.written) = ("bad".to_owned(), "bad".to_owned()));
    }
    assert_eq!(orb.takeoff(&setting("worse")).await.state, State::Failed);
    assert_eq!(orb.machines_that_got("worse"), ["a"]);
    assert_eq!(orb.takeoff(&setting("two")).await.state, State::Converged);
}

#[tokio::test(start_paused = true)]
async fn a_trial_goes_to_a_healthy_machine_if_the_budget_has_room() {
    let orb = TestOrb::new().await;
    orb.hosts.with("a", |a| (a.setting, a.written) = ("bad".to_owned(), "bad".to_owned()));
    orb.takeoff(&with_budget("worse", "")).await;
    assert_eq!(orb.machines_that_got("worse"), ["b"]);
}
