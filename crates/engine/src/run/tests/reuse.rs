//! Which hosts a round probes again when it may reuse the probes of earlier ones.

use super::*;

const MACHINES: [&str; 4] = ["a", "b", "c", "far"];

/// The pool of `a`, `b` and `c` with this setting, and the machine `far` of another provider with its own.
fn two_providers(near: &str, far: &str) -> RunRequest {
    let near = format!("spec: {{machines: [a, b, c], setting: {near}}}}}");
    let both = format!("{near}, other: {{kind: Fake, spec: {{machines: [far], setting: {far}}}");
    RunRequest { mode: RunMode::Daemon, ..request(&both, "") }
}

/// An orb that has converged on `request`, and an engine that has seen it so.
async fn converged(request: &RunRequest) -> (TestOrb, Engine) {
    let orb = TestOrb::blank();
    let mut engine = orb.engine();
    assert_eq!(engine.converge(request, sleep(Duration::from_mins(10))).await.0.state, State::Converged);
    assert_eq!(engine.run_round(request).await.report.state, State::Converged);
    (orb, engine)
}

/// Runs rounds that reuse probes until the orb is at rest. Returns its state and the machines that were probed.
async fn follow(orb: &TestOrb, engine: &mut Engine, request: &RunRequest) -> (State, Vec<&'static str>) {
    let probes = |name: &str| orb.hosts.with(name, |machine| machine.probes);
    let (before, end) = (MACHINES.map(probes), Instant::now() + Duration::from_mins(10));
    loop {
        let outcome = engine.run_round_reusing_probes(request).await;
        if outcome.is_at_rest {
            let probed = MACHINES.into_iter().zip(before).filter(|(name, before)| probes(name) > *before);
            return (outcome.report.state, probed.map(|(name, _)| name).collect());
        }
        assert!(Instant::now() < end, "{:#?}", outcome.report);
        engine.woken(outcome.again).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_of_one_machine_probes_no_other_and_a_whole_round_still_finds_drift() {
    let (orb, mut engine) = converged(&two_providers("one", "one")).await;
    orb.hosts.with("a", |a| a.setting = "drift".to_owned());
    let request = two_providers("one", "two");
    assert_eq!(follow(&orb, &mut engine, &request).await, (State::Converged, vec!["far"]));
    assert_eq!(orb.hosts.with("far", |far| far.setting.clone()), "two");
    assert_eq!(engine.run_round(&request).await.report.steps[0].target, "a");
}

#[tokio::test(start_paused = true)]
async fn a_restart_is_not_admitted_by_the_reused_probes_of_its_pool() {
    let request = two_providers("one", "one");
    let (orb, mut engine) = converged(&request).await;
    // A failed probe makes `a` the only machine that is not quiet.
    orb.hosts.with("a", |a| a.is_dead = true);
    assert_eq!(engine.run_round(&request).await.report.state, State::Failed);
    orb.hosts.with("a", |a| (a.is_dead, a.setting) = (false, "drift".to_owned()));
    orb.hosts.with("b", |b| b.is_dead = true);
    assert_eq!(follow(&orb, &mut engine, &request).await, (State::Failed, vec!["a", "b", "c"]));
    assert_eq!(orb.settings(), ["drift", "one", "one"]);
}

#[tokio::test(start_paused = true)]
async fn reused_probes_do_not_hide_from_a_trial_that_the_bastion_is_cut_off() {
    let (orb, mut engine) = converged(&two_providers("one", "one")).await;
    let request = two_providers("one", "two");
    for second in 0..180 {
        if second == 5 {
            assert_eq!(orb.hosts.with("far", |far| far.setting.clone()), "two");
            MACHINES.into_iter().for_each(|name| orb.hosts.with(name, |machine| machine.is_dead = true));
        }
        engine.run_round_reusing_probes(&request).await;
        sleep(Duration::from_secs(1)).await;
    }
    let trials = orb.store.branch().state.trials.clone();
    assert_eq!((trials.attempts.len(), trials.failed.len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn no_probe_is_reused_after_another_writer_or_for_a_member_of_a_cluster() {
    let plain = two_providers("one", "one");
    let (orb, mut engine) = converged(&plain).await;
    assert_eq!(follow(&orb, &mut engine, &plain).await, (State::Converged, vec![]));
    orb.store.another_writer().change("Pause", Box::new(|state| pause(state, "b"))).await.unwrap();
    assert_eq!(follow(&orb, &mut engine, &plain).await.1, MACHINES);

    let clustered = request("spec: {machines: [a, b, c], setting: one}", CLUSTER);
    let (orb, mut engine) = converged(&clustered).await;
    assert_eq!(follow(&orb, &mut engine, &clustered).await.1, ["a", "b", "c"]);
}
