//! The one gate for disruptive steps, whichever kind planned them: quorum, budgets and maintenance windows.
//!
//! A machine that is busy, down or unknown counts as unavailable, and so does each one that the gate has admitted.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::Health;
use crate::names::{Name, NodePath, PoolRef};
use crate::plan::{Impact, Outlook, Reason};

#[derive(Default)]
pub struct Gate {
    pools: BTreeMap<PoolRef, Pool>,
    pool_of: BTreeMap<Name, PoolRef>,
    quorums: Vec<BTreeMap<String, Health>>,
    /// Being worked on or not heard from yet, so expected back by themselves.
    busy: BTreeSet<String>,
}

/// The machines of one pool that are meant to serve.
pub struct Pool {
    pub members: BTreeMap<Name, Member>,
    pub max_unavailable: usize,
    pub window_is_open: bool,
    /// A cluster that uses the pool and could not be observed.
    pub unknown_cluster: Option<NodePath>,
}

#[derive(Clone, Copy)]
pub struct Member {
    /// As the hosts stage sees it.
    pub host: Health,
    /// As its cluster sees it.
    pub node: Health,
    pub busy: bool,
    /// Its last disruptive step failed.
    pub has_failed: bool,
}

/// Who asks. A failing host check lets the hosts stage repair the host, but does not let a cluster drain it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Planner {
    Provider,
    Cluster,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Held {
    #[error("one control plane at a time: {0} goes first")]
    OneAtATime(String),
    #[error(
        "etcd would lose quorum: {healthy} members would be healthy and {needed} are needed; repair the others first"
    )]
    WouldLoseQuorum { healthy: usize, needed: usize },
    #[error("waits for {}: maxUnavailable is {allowed}", list(.busy))]
    WaitsItsTurn { busy: Vec<Name>, allowed: usize },
    #[error("maxUnavailable is {allowed}, and used up by {}; repair that first", list(.unhealthy))]
    BudgetSpent { unhealthy: Vec<Name>, allowed: usize },
    #[error("waits for the pool's maintenance window")]
    WindowClosed,
    #[error("the state of {0}, which uses this machine, is unknown")]
    ClusterUnknown(NodePath),
}

fn list(names: &[Name]) -> String {
    const SHOWN: usize = 5;
    let shown = names.iter().take(SHOWN).map(Name::as_str).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

impl Reason for Held {
    fn outlook(&self) -> Outlook {
        match self {
            Self::OneAtATime(_) | Self::WaitsItsTurn { .. } | Self::ClusterUnknown(_) => Outlook::AfterOthers,
            Self::WouldLoseQuorum { .. } | Self::BudgetSpent { .. } | Self::WindowClosed => Outlook::Blocked,
        }
    }
}

impl Gate {
    pub fn add_pool(&mut self, reference: PoolRef, pool: Pool) {
        self.pool_of.extend(pool.members.keys().map(|name| (name.clone(), reference.clone())));
        self.busy.extend(pool.members.iter().filter(|(_, member)| member.busy).map(|(name, _)| name.to_string()));
        self.pools.insert(reference, pool);
    }

    pub fn add_quorum(&mut self, members: BTreeMap<String, Health>) {
        self.quorums.push(members);
    }

    pub fn is_down(&self, machine: &Name) -> bool {
        let member = self.pool_of.get(machine).and_then(|pool| self.pools.get(pool)?.members.get(machine));
        member.is_some_and(|member| member.host == Health::Down)
    }

    /// Admits a step, perhaps with a note for the plan, and from then on counts its machine as unavailable.
    pub fn admit(&mut self, machine: &Name, impact: Impact, planner: Planner) -> Result<Option<String>, Held> {
        if impact == Impact::Safe {
            return Ok(None);
        }
        let quorum = self.quorums.iter().find(|members| members.contains_key(machine.as_str()));
        let note = quorum.map(|members| self.check_quorum(members, machine, impact, planner)).transpose()?.flatten();
        if let Some(pool) = self.pool_of.get(machine).and_then(|reference| self.pools.get(reference)) {
            self.check_budget(pool, machine, planner)?;
        }
        self.busy.insert(machine.to_string());
        Ok(note)
    }

    fn check_quorum(
        &self,
        members: &BTreeMap<String, Health>,
        machine: &Name,
        impact: Impact,
        planner: Planner,
    ) -> Result<Option<String>, Held> {
        let is_down = members.get(machine.as_str()) == Some(&Health::Down);
        // A cluster's own planner makes such a member wait for one that restarts or reboots.
        if is_down && planner == Planner::Cluster {
            return Ok(None);
        }
        let others = || members.iter().filter(|(name, _)| *name != machine.as_str());
        if let Some((first, _)) = others().find(|(name, _)| self.busy.contains(*name)) {
            return Err(Held::OneAtATime(first.clone()));
        }
        // Only now does "down" mean broken: when a leader stops, the others read as down until they have voted.
        if is_down {
            return Ok(None);
        }
        if members.len() == 1 && impact == Impact::Disruptive {
            return Ok(Some("the only control plane: the API is down meanwhile".to_owned()));
        }
        let healthy = others().filter(|(_, health)| **health == Health::Healthy).count();
        let size_after = members.len() - usize::from(impact == Impact::Destructive);
        let needed = size_after / 2 + 1;
        if healthy < needed {
            return Err(Held::WouldLoseQuorum { healthy, needed });
        }
        Ok(Some(format!("quorum holds: {healthy} of {size_after} stay up")))
    }

    fn check_budget(&self, pool: &Pool, machine: &Name, planner: Planner) -> Result<(), Held> {
        if let Some(cluster) = &pool.unknown_cluster {
            return Err(Held::ClusterUnknown(cluster.clone()));
        }
        let own = pool.members.get(machine);
        if own.is_some_and(|own| own.node == Health::Down) {
            return Ok(());
        }
        // A check can fail on every host while all of them serve. So such repairs pass, but not all at once, and not
        // once the same has failed elsewhere.
        let is_repair = own.is_some_and(|own| own.host == Health::Down && planner == Planner::Provider);
        if !pool.window_is_open && !is_repair {
            return Err(Held::WindowClosed);
        }
        let is_in_the_way = |other: &Member| match is_repair {
            true => other.has_failed && own.is_some_and(|own| !own.has_failed),
            false => other.host.max(other.node) != Health::Healthy,
        };
        let (mut busy, mut unhealthy) = (Vec::new(), Vec::new());
        for (name, member) in pool.members.iter().filter(|(name, _)| *name != machine) {
            if self.busy.contains(name.as_str()) {
                busy.push(name.clone());
            } else if is_in_the_way(member) {
                unhealthy.push(name.clone());
            }
        }
        let allowed = pool.max_unavailable;
        match (unhealthy.len() >= allowed, unhealthy.len() + busy.len() >= allowed) {
            (true, _) => Err(Held::BudgetSpent { unhealthy, allowed }),
            (_, true) => Err(Held::WaitsItsTurn { busy, allowed }),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Health::{Down, Healthy, Unknown};
    use Impact::{Destructive, Disruptive};

    fn name(index: usize) -> Name {
        format!("m{index}").parse().unwrap()
    }

    fn pool(hosts: &[Health], max_unavailable: usize) -> Pool {
        let member = |(index, host): (usize, &Health)| {
            (name(index), Member { host: *host, node: Healthy, busy: false, has_failed: false })
        };
        let members = hosts.iter().enumerate().map(member).collect();
        Pool { members, max_unavailable, window_is_open: true, unknown_cluster: None }
    }

    fn gate(pool: Pool, quorum: &[Health]) -> Gate {
        let mut gate = Gate::default();
        gate.add_pool(PoolRef { provider: name(0), pool: name(0) }, pool);
        gate.add_quorum(quorum.iter().enumerate().map(|(index, health)| (name(index).to_string(), *health)).collect());
        gate
    }

    fn control_plane(quorum: &[Health]) -> Gate {
        gate(pool(&vec![Healthy; quorum.len()], 9), quorum)
    }

    fn admitted(gate: &mut Gate, machines: usize, planner: Planner) -> Vec<usize> {
        (0..machines).filter(|index| gate.admit(&name(*index), Disruptive, planner).is_ok()).collect()
    }

    #[test]
    fn admits_a_batch_within_the_budget() {
        assert_eq!(admitted(&mut gate(pool(&[Healthy; 5], 2), &[]), 5, Planner::Provider), [0, 1]);
    }

    #[test]
    fn a_broken_machine_spends_the_budget_but_may_be_repaired() {
        assert_eq!(admitted(&mut gate(pool(&[Healthy, Healthy, Down], 1), &[]), 3, Planner::Provider), [2]);
    }

    #[test]
    fn a_check_that_fails_everywhere_does_not_restart_the_whole_pool_at_once() {
        assert_eq!(admitted(&mut gate(pool(&[Down; 5], 2), &[]), 5, Planner::Provider), [0, 1]);
    }

    #[test]
    fn unknown_machines_are_not_taken_for_broken() {
        assert!(admitted(&mut gate(pool(&[Unknown; 3], 1), &[]), 3, Planner::Provider).is_empty());
        assert!(admitted(&mut control_plane(&[Unknown; 3]), 3, Planner::Cluster).is_empty());
    }

    #[test]
    fn a_failing_host_check_does_not_let_a_cluster_drain_every_node() {
        assert!(admitted(&mut gate(pool(&[Down; 3], 1), &[]), 3, Planner::Cluster).is_empty());
    }

    #[test]
    fn control_planes_go_one_at_a_time_whatever_the_budget_and_the_host_check() {
        assert_eq!(admitted(&mut control_plane(&[Healthy; 5]), 5, Planner::Cluster), [0]);
        assert_eq!(admitted(&mut gate(pool(&[Down; 3], 9), &[Healthy; 3]), 3, Planner::Provider), [0]);
    }

    #[test]
    fn keeps_a_healthy_member_while_another_is_down() {
        let held = control_plane(&[Healthy, Healthy, Down]).admit(&name(0), Disruptive, Planner::Cluster);
        assert_eq!(held, Err(Held::WouldLoseQuorum { healthy: 1, needed: 2 }));
        assert_eq!(admitted(&mut control_plane(&[Down; 3]), 3, Planner::Cluster), [0, 1, 2]);
    }

    #[test]
    fn a_member_that_reads_as_down_while_another_reboots_is_not_rebooted_too() {
        let reboot = |other_is_busy| {
            let mut machines = pool(&[Healthy; 3], 9);
            machines.members.get_mut(&name(0)).unwrap().busy = other_is_busy;
            gate(machines, &[Unknown, Healthy, Down]).admit(&name(2), Disruptive, Planner::Provider)
        };
        assert_eq!([true, false].map(reboot), [Err(Held::OneAtATime("m0".to_owned())), Ok(None)]);
    }

    #[test]
    fn a_removal_is_judged_by_the_membership_after_it() {
        assert!(control_plane(&[Healthy; 2]).admit(&name(1), Disruptive, Planner::Cluster).is_err());
        assert!(control_plane(&[Healthy; 2]).admit(&name(1), Destructive, Planner::Cluster).is_ok());
        assert!(control_plane(&[Healthy]).admit(&name(0), Destructive, Planner::Cluster).is_err());
    }

    #[test]
    fn a_lone_control_plane_may_be_disrupted_with_a_warning() {
        let note = control_plane(&[Healthy]).admit(&name(0), Disruptive, Planner::Cluster).unwrap();
        assert!(note.unwrap().contains("the API is down"));
    }

    #[test]
    fn a_closed_window_holds_new_work_and_lets_a_drained_node_finish() {
        let mut closed = Pool { window_is_open: false, ..pool(&[Healthy; 2], 2) };
        closed.members.get_mut(&name(1)).unwrap().node = Down;
        assert_eq!(admitted(&mut gate(closed, &[]), 2, Planner::Cluster), [1]);
    }
}
