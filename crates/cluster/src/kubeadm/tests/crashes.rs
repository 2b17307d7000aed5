//! Every way to crash at every step of a cluster's life. Each step is checked, and the run must still converge.

use std::collections::BTreeSet;

use orbiter_artifacts::NodeRole;
use orbiter_engine::plan::Goal;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::simulator::{Crash, Fault, Simulator};

/// How far the step gets: 0 is before it, and the last is after it.
const PARTS: [usize; 5] = [0, 1, 2, 3, usize::MAX];

fn one_point(step: usize) -> usize {
    PARTS[step % PARTS.len()]
}

/// Makes a cluster of three control planes and two workers on a provider's machines, then applies `edit`.
/// Without an edit, the cluster is still to be made.
fn begin(edit: Option<fn(&mut Simulator)>) -> Simulator {
    let mut sim = Simulator::new(1, 3, 2, true);
    if let Some(edit) = edit {
        sim.converge();
        edit(&mut sim);
    }
    sim.steps_ended = 0;
    sim
}

/// Runs a copy of `start` until it has converged.
fn run(start: &Simulator, crash: Option<Crash>) -> Simulator {
    let mut sim = start.fork(1);
    sim.crash = crash;
    sim.converge();
    assert!(sim.steps_ended > 0);
    sim
}

fn at_every_step(edit: Option<fn(&mut Simulator)>) {
    let start = begin(edit);
    let undisturbed = run(&start, None);
    kill_at_every_step(&start, &undisturbed, |_| PARTS.to_vec());
    // The engine outlives a cut, and cannot be copied, so each of these runs from the start.
    for step in 0..undisturbed.steps_ended {
        for fault in [Fault::SshCut, Fault::ApiCut] {
            let parts = one_point(step);
            let sim = run(&start, Some(Crash { step, parts, fault }));
            assert!(sim.crash.is_none(), "step {step} was never reached");
            assert_eq!(outcome(&sim), outcome(&undisturbed), "{fault:?} after {parts} parts of step {step}");
        }
    }
}

/// Nothing of the engine outlives a kill. So each kill branches off one run, in the round in which its step ends, and
/// kills that leave the same behind need only one recovery.
fn kill_at_every_step(start: &Simulator, undisturbed: &Simulator, points: fn(usize) -> Vec<usize>) {
    let mut sim = start.fork(1);
    let is_converged = (0..1500).any(|seed| {
        let before = sim.fork(seed);
        sim.random = StdRng::seed_from_u64(seed);
        let is_converged = sim.round(0.0);
        let mut recovered = BTreeSet::new();
        for step in before.steps_ended..sim.steps_ended {
            for parts in points(step) {
                let mut killed = before.fork(seed);
                killed.crash = Some(Crash { step, parts, fault: Fault::Kill });
                killed.end_steps(0.0);
                assert!(killed.crash.is_none(), "step {step} was never reached");
                if recovered.insert(killed.describe()) {
                    killed.converge();
                    assert_eq!(outcome(&killed), outcome(undisturbed), "a kill after {parts} parts of step {step}");
                }
            }
        }
        is_converged
    });
    assert!(is_converged && sim.steps_ended > 0, "{:#?}", sim.report);
}

fn outcome(sim: &Simulator) -> impl PartialEq + std::fmt::Debug + use<> {
    let serving = sim.api.nodes.iter().filter(|node| node.is_ready() && node.absence.is_none());
    let roles = [NodeRole::ControlPlane, NodeRole::Worker].map(|role| (sim.members(role).len(), sim.versions(role)));
    // The API and etcd of a destroyed cluster have no machine left to run on.
    let cluster = sim.record.is_some().then(|| (serving.count(), sim.api.nodes.len(), sim.etcd.len()));
    let credentials = sim.record.as_ref().map(|it| (it.credentials.generation, it.credentials.is_changing()));
    (sim.machines.len(), credentials, roles, sim.live_voters().count(), sim.has_keys, cluster)
}

#[test]
fn of_the_creation() {
    at_every_step(None);
}

#[test]
fn of_an_upgrade() {
    at_every_step(Some(|sim| sim.config.version = "1.33.4".parse().unwrap()));
}

#[test]
fn of_a_replacement() {
    at_every_step(Some(|sim| {
        for role in [NodeRole::ControlPlane, NodeRole::Worker] {
            sim.machines.iter_mut().find(|machine| machine.pool == role).unwrap().replace_after = Some(sim.now);
        }
    }));
}

#[test]
fn of_the_destruction() {
    at_every_step(Some(|sim| sim.goal = Goal::Absent));
}

/// A rotation repeats a few kinds of step many times, so each step gets one kill, at a point that moves on.
#[test]
fn of_a_rotation() {
    let start = begin(Some(super::credentials::ask_for_rotation));
    kill_at_every_step(&start, &run(&start, None), |step| vec![one_point(step)]);
}
