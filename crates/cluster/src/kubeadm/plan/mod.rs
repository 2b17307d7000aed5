//! The pure planner: from the spec and a [`World`] to tasks, reasons and needs. It does no I/O and reads no clock.
//!
//! No machine is special, and nothing is remembered between rounds but the birth. At most one task per round
//! changes etcd's members or restarts a healthy one.

mod founding;
mod lineup;
mod membership;
mod needs;
mod nodes;
mod reason;
mod rollout;
mod roster;
mod task;
mod teardown;

use std::collections::{BTreeMap, BTreeSet};

pub use founding::member;
use orbiter_artifacts::{Role, Version};
use orbiter_engine::model::{PoolNeed, Standing};
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::plan::{Goal, Target};
pub use reason::Wait;
pub use task::*;

use self::lineup::Lineup;
use self::roster::{Roster, Seat};
use super::config::Config;
use super::world::{Api, World};

#[derive(Debug, Default)]
pub struct Decisions {
    pub tasks: Vec<(Target, Task)>,
    pub waiting: Vec<(Target, Wait)>,
    pub notices: Vec<(Target, String)>,
    pub pools: BTreeMap<PoolRef, PoolNeed>,
    /// The machines that are members or about to be, and so need the packages of a node.
    pub equipped: BTreeSet<Name>,
    pub standing: Standing,
    pub summary: String,
}

pub fn decide(config: &Config, world: &World, goal: Goal) -> Decisions {
    let roster = Roster::of(world);
    let mut planner = Planner { config, world, roster: &roster, control_plane_turn: None, out: Decisions::default() };
    for (pool, _) in world.pools.iter().filter(|(_, is_listed)| !**is_listed) {
        planner.wait(Target::whole(), Wait::Unlisted(pool.clone()));
    }
    match goal {
        Goal::Present => planner.converge(),
        Goal::Absent => planner.tear_down(),
    }
    planner.out
}

struct Planner<'a> {
    config: &'a Config,
    world: &'a World,
    roster: &'a Roster<'a>,
    /// Who has this round's one change of the control plane.
    control_plane_turn: Option<&'a Name>,
    out: Decisions,
}

impl<'a> Planner<'a> {
    fn converge(&mut self) {
        // Without the API, a machine that does not answer may be a member: nobody joins, leaves or is released.
        let lineup = (!self.is_born() || self.api().is_some()).then(|| self.line_up());
        let lineup = lineup.as_ref();
        match lineup {
            Some(lineup) if !self.is_born() => self.found(lineup),
            _ if self.is_lost() => self.wait(Target::whole(), Wait::Lost),
            _ => {
                self.check_fixed();
                let is_busy = |seat: &&Seat<'_>| seat.machine.busy && self.concerns_control_plane(seat, lineup);
                self.control_plane_turn = self.roster.seats.iter().find(is_busy).map(Seat::name);
                self.repair(lineup);
                lineup.into_iter().for_each(|lineup| self.change_members(lineup));
                self.roll_out(lineup);
                self.tend_nodes(lineup);
            }
        }
        self.state_needs(lineup);
        self.state_standing();
    }

    fn concerns_control_plane(&self, seat: &Seat<'_>, lineup: Option<&Lineup<'_>>) -> bool {
        let may_be_joining = seat.machine.pool == self.config.control_plane().reference
            && (seat.machine.is_claimed() || seat.is_lost() || lineup.is_none_or(|lineup| lineup.joins(seat)));
        seat.is_control_plane() || seat.etcd.is_some() || seat.was_control_plane() || may_be_joining
    }

    fn is_born(&self) -> bool {
        self.world.birth.as_ref().is_some_and(|birth| birth.complete)
    }

    fn api(&self) -> Option<&'a Api> {
        self.world.api.as_ref().ok()
    }

    fn published(&self) -> Option<Version> {
        Some(self.api()?.published?.version)
    }

    fn task(&mut self, target: impl Into<Target>, task: Task) {
        self.out.tasks.push((target.into(), task));
    }

    /// A task that, on a control plane, is this round's one change of it.
    fn change(&mut self, seat: &Seat<'a>, task: Task) {
        self.task(seat.name(), task);
        self.control_plane_turn = self.control_plane_turn.or(seat.is_control_plane().then_some(seat.name()));
    }

    fn wait(&mut self, target: impl Into<Target>, reason: Wait) {
        let target: Target = target.into();
        // The one that holds the control plane's turn may be this very machine.
        let is_own = matches!(
            &reason,
            Wait::Busy(name) | Wait::Turn(name) | Wait::Rollout(name) if target == Target::from(name)
        );
        let entry = (target, if is_own { Wait::OwnWork } else { reason });
        if !self.out.waiting.contains(&entry) {
            self.out.waiting.push(entry);
        }
    }

    fn tasks_of(&self, seat: &Seat<'_>) -> impl Iterator<Item = &Task> {
        let own = Target::from(seat.name());
        self.out.tasks.iter().filter(move |(target, _)| *target == own).map(|(_, task)| task)
    }

    /// Sends a version to the machine unless it has it, and says whether it does.
    fn deliver(&mut self, seat: &Seat<'_>, version: Version, role: Role) -> bool {
        let (has_it, task) = (seat.machine.has(version) && seat.machine.is_claimed(), Task::Deliver { version, role });
        if !has_it && !self.tasks_of(seat).any(|planned| *planned == task) {
            self.task(seat.name(), task);
        }
        has_it
    }

    fn are_all_listed(&self) -> bool {
        self.world.pools.values().all(|is_listed| *is_listed)
    }

    fn is_lost(&self) -> bool {
        let may_have_data = |seat: &Seat<'_>| match seat.machine.host() {
            Some(host) => host.install.as_ref().is_some_and(|own| own.is_control_plane() && !own.lost_etcd_data),
            None => seat.machine.pool == self.config.control_plane().reference,
        };
        self.api().is_none() && self.are_all_listed() && !self.roster.seats.iter().any(may_have_data)
    }

    fn check_fixed(&mut self) {
        let (Some(birth), Some(wanted)) = (&self.world.birth, &self.world.fixed) else { return };
        for (key, was) in birth.fixed.changes(wanted) {
            self.wait(Target::whole(), Wait::Immutable { key, was });
        }
    }
}
