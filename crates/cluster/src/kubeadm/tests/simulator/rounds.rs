//! Runs the simulator round by round: steps end, time passes, the engine plans, and the provider acts.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use orbiter_artifacts::NodeRole;
use orbiter_engine::plan::Goal;
use orbiter_engine::report::State;
use rand::RngExt;

use super::kinds::{Tree, Work};
use super::{Breaks, Fault, Setting, Simulator, TICK};
use crate::kubeadm::tests::pool;

/// How many rounds a Node stays Ready without its kubelet.
const GRACE: u32 = 3;
const CUT_LASTS: u32 = 6;

impl Simulator {
    /// Kubelets register and report, and Nodes whose kubelet is silent turn not Ready.
    fn let_time_pass(&mut self) {
        self.now += TICK;
        self.cut.1 = self.cut.1.saturating_sub(1);
        for machine in &mut self.machines {
            match machine.boots_for {
                0 => machine.warm_up = machine.warm_up.saturating_sub(1),
                _ => machine.boots_for -= 1,
            }
        }
        self.let_values_break_machines();
        self.elect();
        if !self.has_quorum() {
            return;
        }
        let mut heard = BTreeSet::new();
        for machine in &mut self.machines {
            machine.silent_for = if machine.runs(self.now) { 0 } else { machine.silent_for + 1 };
            let Some(install) = &machine.host.install else { continue };
            let node = self.api.nodes.iter_mut().find(|node| node.machine.as_ref() == Some(&install.identity.machine));
            if machine.silent_for < GRACE {
                heard.insert(install.identity.machine.clone());
            }
            if machine.silent_for == 0
                && let Some(node) = node
            {
                (node.not_ready, node.version) = (None, install.version);
                node.boot_id.clone_from(&machine.host.boot_id);
                node.pod_ranges = vec![machine.address.into()];
            }
        }
        for node in self.api.nodes.iter_mut().filter(|it| it.machine.as_ref().is_none_or(|id| !heard.contains(id))) {
            node.not_ready.get_or_insert((self.now, "silent".to_owned()));
        }
    }

    pub fn let_values_break_machines(&mut self) {
        for machine in &mut self.machines {
            let breaks_at = |(setting, (value, since)): (&Setting, &(u32, Timestamp))| match self.faults.get(value)? {
                Breaks::TheStep => Some((*setting, *since)),
                Breaks::After(delay) => Some((*setting, *since + *delay)),
            };
            machine.broken_by = machine.values.iter().filter_map(breaks_at).filter(|(_, at)| *at <= self.now).collect();
        }
    }

    /// Once the leader has stopped, the other members take a round or none to elect the next.
    fn elect(&mut self) {
        self.election = self.election.saturating_sub(1);
        if self.live_voters().all(|voter| Some(voter.address) != self.leader) {
            let next = self.live_voters().next().map(|voter| voter.address);
            self.election = u32::from(self.leader.is_some() && self.random.random_bool(0.7));
            self.leader = next;
        }
    }

    /// Makes and deletes machines as the cluster's needs ask.
    fn provide(&mut self) {
        let Some(needs) = self.driver.link.0.lock().needs.take() else { return };
        for role in [NodeRole::ControlPlane, NodeRole::Worker] {
            let need = needs.pools.get(&pool(role)).cloned().unwrap_or_default();
            for machine in self.machines.iter().filter(|machine| need.released.contains(&machine.name)) {
                let may_be_released = self.goal == Goal::Absent || !self.is_voter(machine);
                assert!(may_be_released, "{} is released as a voter", machine.name);
            }
            self.machines.retain(|machine| !need.released.contains(&machine.name));
            let count = self.machines.iter().filter(|machine| machine.pool == role).count();
            (count..if self.config.control_plane().elastic { need.size } else { 0 }).for_each(|_| self.add(role));
        }
    }

    pub fn end_steps(&mut self, kill: f64) {
        let mut has_crashed = false;
        for step in std::mem::take(&mut self.running) {
            if self.random.random_bool(0.3) {
                self.running.push(step);
                continue;
            }
            let is_cut_short = self.random.random_bool(kill) || has_crashed;
            let mut parts = if is_cut_short { self.random.random_range(0..4) } else { usize::MAX };
            if let Some(crash) = self.crash.take_if(|crash| crash.step == self.steps_ended) {
                self.log.push(format!("-- {:?} after {} parts of {}'s step", crash.fault, crash.parts, step.target));
                (parts, self.cut, has_crashed) = (crash.parts, (crash.fault, CUT_LASTS), true);
            }
            self.steps_ended += 1;
            let outcome = self.carry_out(&step.target, step.work, step.attempt, parts);
            if parts == usize::MAX {
                drop(step.end.send(outcome));
            }
        }
        if has_crashed {
            self.running.clear();
            if self.cut.0 == Fault::Kill {
                self.driver.kill();
            }
        }
    }

    fn commit(&mut self) {
        let Self { config, goal, rollout, host_value, unrelated_commits, .. } = self;
        let sizes = config.pools.iter().map(|pool| (pool.nodes, pool.drops_foreign_sources)).collect::<Vec<_>>();
        let values = Setting::GROUPS.map(|(setting, _)| setting.in_spec(config));
        let times = (config.replace_unhealthy_after, config.retry_after, config.rotate_after);
        let versions = (config.version, config.artifacts.pinned_etcd, config.artifacts.only_etcd());
        let rest = (versions, config.artifacts.asked_tags.len(), config.pod_cidr, &config.endpoint, times);
        let commit = format!("{:?}", (sizes, values, rest, &goal, &rollout, &host_value, unrelated_commits));
        self.driver.follow(commit, |link| {
            let (config, rollout, setting) = (Arc::new(config.clone()), rollout.clone(), host_value.to_string());
            Tree { link, config, goal: *goal, rollout, setting }
        });
    }

    /// Runs one round, and says whether it converged. Steps end at random, and are cut short with the chance `kill`.
    pub fn round(&mut self, kill: f64) -> bool {
        self.end_steps(kill);
        self.let_time_pass();
        self.commit();
        let (report, started) = self.driver.run_round(TICK, self.snapshot());
        for step in started {
            self.log.push(match &step.work {
                Work::Cluster(task) => format!("{}: {task:?}", step.target),
                other => format!("{}: {other:?}", step.target),
            });
            self.check(&step.target, &step.work);
            self.running.push(step);
        }
        let before = self.machines.len();
        self.provide();
        // A machine that is off for good stays an error of its provider.
        let is_about_dead = |target: &String| self.machines.iter().any(|it| it.name.as_str() == target && !it.is_on);
        let is_done = report.steps.is_empty()
            && report.waiting.is_empty()
            && report.errors.iter().all(|it| is_about_dead(&it.target));
        let is_converged = report.state == State::Converged || (report.state == State::Failed && is_done);
        self.report = report;
        let is_reboot_due = self.machines.iter().any(|machine| machine.host.maintenance_due);
        is_converged && before == self.machines.len() && !is_reboot_due
    }

    /// Runs until the cluster has converged, and returns the steps that were taken.
    #[track_caller]
    pub fn converge(&mut self) -> Vec<String> {
        let start = self.log.len();
        let is_converged = (0..1500).any(|_| self.round(0.0));
        assert!(is_converged, "not converged: {:#?}\n{:#?}", self.report, self.driver.stored().trials);
        self.log[start..].to_vec()
    }

    /// Runs for long enough to do all that can be done, and returns the steps that it took and what still waits.
    pub fn stall(&mut self) -> (Vec<String>, String) {
        let start = self.log.len();
        (0..80).for_each(|_| _ = self.round(0.0));
        let waiting = self.report.waiting.iter().map(|line| format!("{}: {}\n", line.target, line.reason));
        (self.log[start..].to_vec(), waiting.collect())
    }
}
