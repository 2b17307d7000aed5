//! Random histories of good and bad commits, under reboots, elections, stale observations, pauses and kills.
//!
//! The simulator checks quorum and budgets at every step. Here, each history checks where a bad change has got to.

use std::time::Duration;

use orbiter_artifacts::NodeRole;
use orbiter_engine::model::Budget;
use orbiter_engine::report::State;
use rand::RngExt;

use super::random::for_each_seed;
use super::simulator::{Breaks, Setting, Simulator};
use crate::kubeadm::changes::SettingsGroup;
use crate::kubeadm::plan::{ClusterTask, ClusterWait, decide};
use crate::kubeadm::state::Install;

const SETTLE_TIME: Duration = Duration::from_secs(30);
const SETTINGS: [Setting; 4] = [Setting::Host, Setting::Kubelet, Setting::Containerd, Setting::Kubeadm];

fn running(seed: u64) -> Simulator {
    let mut sim = Simulator::new(seed, [3, 3, 5, 1][seed as usize % 4], 3, true);
    sim.rollout.settle_time = Some(SETTLE_TIME);
    sim.rollout.max_unavailable = Budget::Machines(sim.random.random_range(1..4));
    sim.converge();
    sim
}

/// Kills Orbiter, delays probes, pauses machines or makes unrelated commits. None of that breaks a machine.
fn disturb(sim: &mut Simulator) {
    let index = sim.random.random_range(0..sim.machines.len());
    match sim.random.random_range(0..60) {
        0 | 1 => sim.kill(),
        2 | 3 => sim.machines[index].lag = Duration::from_secs(sim.random.random_range(2..9)),
        4 | 5 => sim.machines[index].lag = Duration::ZERO,
        6 => sim.machines[index].is_paused = true,
        7..=9 => sim.machines.iter_mut().for_each(|machine| machine.is_paused = false),
        10 => sim.unrelated_commits += 1,
        _ => {}
    }
}

fn run_for(sim: &mut Simulator, rounds: usize) {
    for _ in 0..rounds {
        disturb(sim);
        sim.round(0.03);
    }
    sim.machines.iter_mut().for_each(|machine| (machine.is_paused, machine.lag) = (false, Duration::ZERO));
}

fn history(seed: u64) {
    let mut sim = running(seed);
    for _ in 0..3 {
        let setting = SETTINGS[sim.random.random_range(0..SETTINGS.len())];
        let breaks = match sim.random.random_range(0..5) {
            0 => None,
            1 => Some(Breaks::TheStep),
            2 => Some(Breaks::After(Duration::ZERO)),
            3 => Some(Breaks::After(Duration::from_secs(sim.random.random_range(5..25)))),
            _ => Some(Breaks::After(SETTLE_TIME + Duration::from_secs(sim.random.random_range(20..60)))),
        };
        let is_late = matches!(breaks, Some(Breaks::After(delay)) if delay > SETTLE_TIME);
        if !is_late && sim.random.random_bool(0.4) {
            sim.machines.iter_mut().for_each(|machine| machine.host.maintenance_due = true);
        }
        let (good, value) = (sim.value(setting), sim.change(setting, breaks));
        run_for(&mut sim, 50);
        if breaks.is_some() && !is_late {
            let is_undone = |sim: &Simulator| sim.machines_with(setting, value).is_empty();
            let has_failed = |sim: &Simulator| sim.report.errors.iter().any(|it| it.message.contains("it was undone"));
            let is_over = (0..1000).any(|_| !sim.round(0.0) && has_failed(&sim) && is_undone(&sim));
            assert!(is_over && sim.report.state == State::Failed, "{:#?}", sim.report);
            // A machine that joins meanwhile must get the last good settings.
            sim.config.pools[1].nodes += 1;
            run_for(&mut sim, 30);
            assert_eq!(sim.recipients[&value].len(), 1, "{:?} got the bad change", sim.recipients[&value]);
        }
        if breaks.is_some() {
            sim.set(setting, good);
        }
        sim.converge();
        assert_eq!(sim.live_voters().count(), sim.config.pools[0].nodes);
        assert!(breaks.is_none() || sim.machines_with(setting, value).is_empty());
    }
}

#[test]
fn a_bad_change_stops_at_one_machine_and_everything_converges_after_the_revert() {
    for_each_seed(24, history);
}

#[test]
fn control_planes_reboot_one_after_the_other_through_elections_and_stale_answers() {
    for_each_seed(12, |seed| {
        let mut sim = running(seed * 4);
        sim.machines.iter_mut().for_each(|machine| machine.host.maintenance_due = true);
        run_for(&mut sim, 60);
        sim.converge();
        assert!(sim.log.iter().filter(|line| line.ends_with(": Reboot")).count() >= 6);
    });
}

#[test]
fn a_control_plane_that_needs_no_drain_does_not_reboot_while_another_does() {
    for_each_seed(4, |seed| {
        // With five members and this budget, neither the quorum nor `maxUnavailable` holds the second reboot.
        let mut sim = running(seed * 4 + 2);
        sim.rollout.max_unavailable = Budget::Machines(3);
        sim.machine("cp1").host.maintenance_due = true;
        let is_rebooting = |sim: &mut Simulator| {
            sim.round(0.0);
            sim.machine("cp1").boots_for > 0
        };
        assert!((0..100).any(|_| is_rebooting(&mut sim)));
        sim.machine("cp1").boots_for = 20;
        let second = sim.machine("cp2");
        (second.warm_up, second.host.maintenance_due) = (30, true);
        while is_rebooting(&mut sim) {
            assert!(sim.log.iter().all(|line| line != "cp2: Reboot"), "cp2 goes down while cp1 reboots");
        }
        sim.converge();
        assert!(sim.log.iter().any(|line| line == "cp2: Reboot"));
    });
}

#[test]
fn a_node_joins_with_a_members_proxy_and_never_with_one_that_has_failed() {
    join_while_the_proxy_has_failed(NodeRole::Worker);
    join_while_the_proxy_has_failed(NodeRole::ControlPlane);
}

fn join_while_the_proxy_has_failed(role: NodeRole) {
    let mut sim = Simulator::running(1, 1, false);
    sim.config.pools[usize::from(role == NodeRole::Worker)].nodes = 3;
    let is_join = |task: &ClusterTask| matches!(task, ClusterTask::Join { .. });
    let would_join = |sim: &mut Simulator| {
        sim.round(0.0);
        // Each call leaves some steps running.
        (0..20).for_each(|_| sim.end_steps(0.0));
        sim.decide().tasks.iter().any(|(_, task)| is_join(task))
    };
    assert!((0..200).any(|_| would_join(&mut sim)));
    let mut state = sim.state();
    let failed = serde_json::json!({"failed": [{
        "id": "1", "node": sim.config.path, "machine": "cp1", "changes": [state.changes.of(SettingsGroup::Egress)],
        "cause": "down", "commit": "1", "at": state.now,
    }]});
    state.changes.trials = serde_json::from_value(failed).unwrap();
    let decisions = decide(&sim.config, &state, sim.goal);
    assert!(!decisions.tasks.iter().any(|(_, task)| is_join(task)), "{decisions:#?}");
    assert!(decisions.waiting.iter().any(|(_, why)| matches!(why, ClusterWait::NoLastGood(_))), "{decisions:#?}");

    for keepers_role in [NodeRole::Worker, NodeRole::ControlPlane] {
        let has_role = |install: &Install| install.identity.role == keepers_role;
        let keeper = state.machines.iter_mut().find(|machine| machine.install().is_some_and(has_role)).unwrap();
        keeper.host_mut().install.as_mut().unwrap().differs.insert(SettingsGroup::Egress);
        let is_trusted = role == NodeRole::Worker || keepers_role == NodeRole::ControlPlane;
        let expected = is_trusted.then_some(Some(keeper.name.clone()));
        let decisions = decide(&sim.config, &state, sim.goal);
        let source = decisions.tasks.iter().find_map(|(_, task)| match task {
            ClusterTask::Join { egress_from, .. } => Some(egress_from.clone()),
            _ => None,
        });
        assert_eq!(source, expected, "{decisions:#?}");
    }
}

#[test]
fn a_worker_joins_with_the_last_good_settings_while_a_change_has_failed() {
    let mut sim = running(0);
    let (good, bad) = (sim.value(Setting::Kubelet), sim.change(Setting::Kubelet, Some(Breaks::TheStep)));
    sim.stall();
    sim.config.pools[1].nodes += 1;
    sim.stall();
    assert_eq!((sim.members(NodeRole::Worker).len(), sim.report.state), (4, State::Failed));
    assert_eq!((sim.machines_with(Setting::Kubelet, good).len(), sim.recipients[&bad].len()), (7, 1));

    sim.faults.clear();
    assert_eq!(sim.stall().0, [""; 0]);
    sim.config.retry_after = Some(sim.now);
    sim.converge();
    assert_eq!(sim.machines_with(Setting::Kubelet, bad).len(), 7);
}

#[test]
fn the_fix_for_a_lost_quorum_is_tried_on_as_many_members_as_a_quorum_takes() {
    let mut sim = running(0);
    for _ in 0..2 {
        sim.change(Setting::Kubeadm, None);
        sim.converge();
    }
    let broken = sim.value(Setting::Kubeadm);
    sim.faults.insert(broken, Breaks::After(Duration::ZERO));
    sim.stall();
    assert!(!sim.has_quorum());
    sim.change(Setting::Kubeadm, None);
    sim.converge();
}

#[test]
fn workers_that_all_read_as_down_are_not_rebooted() {
    let mut sim = Simulator::running(1, 3, true);
    for machine in sim.machines.iter_mut().filter(|machine| machine.pool == NodeRole::Worker) {
        machine.warm_up = u32::MAX;
    }
    sim.stall();
    sim.machines.iter_mut().skip(1).for_each(|machine| machine.host.maintenance_due = true);
    let (steps, waiting) = sim.stall();
    assert!(steps.is_empty() && waiting.contains("maxUnavailable is 1, and used up"), "{steps:?} {waiting}");
    assert_eq!(sim.report.state, State::Degraded);
}

#[test]
fn a_failed_kubelet_setting_is_not_tried_again_in_a_pool_with_settings_of_its_own() {
    let mut sim = running(0);
    let own = serde_json::json!({"containerLogMaxFiles": 7}).as_object().cloned().unwrap();
    sim.config.pool_kubelets.insert(sim.config.pools[1].reference.to_string(), own);
    sim.converge();
    let bad = sim.change(Setting::Kubelet, Some(Breaks::TheStep));
    sim.stall();
    assert_eq!((sim.report.state, sim.recipients[&bad].len()), (State::Failed, 1));
}
