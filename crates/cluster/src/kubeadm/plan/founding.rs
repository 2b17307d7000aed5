//! The birth of a cluster. `kubeadm init` is planned only while no birth is complete and no machine has joined.

use orbiter_artifacts::{Role, Version};
use orbiter_engine::plan::Target;

use super::lineup::Lineup;
use super::roster::Seat;
use super::{Planner, Task, Wait};
use crate::kubeadm::birth::Birth;
use crate::kubeadm::world::{Machine, Member, Phase, Sight};

impl<'a> Planner<'a> {
    pub(super) fn found(&mut self, lineup: &Lineup<'a>) {
        let begun = self.world.birth.as_ref().map(|birth| &birth.founder);
        let is_founder = |seat: &Seat<'_>| begun.is_some() && seat.machine.id.as_ref() == begun;
        let has_joined = |seat: &Seat<'_>| seat.machine.install().is_some_and(|install| install.phase == Phase::Joined);
        let (pool, mut candidates) = (&self.config.control_plane().reference, Vec::new());
        // The init waits for a control plane's artifacts alone. The workers get theirs while it runs.
        let is_stocked = |seat: &Seat<'_>| seat.machine.pool == *pool && seat.machine.has(self.config.version);
        let is_workers_turn = self.roster.seats.iter().any(is_stocked);
        for (seat, pool) in &lineup.joiners {
            if pool.role == Role::Worker
                && !is_workers_turn
                && seat.machine.host().is_some()
                && self.unfit(seat).is_none()
            {
                continue;
            }
            let member = self.prepare(seat, pool.role, self.config.version);
            candidates.extend((pool.role == Role::ControlPlane).then_some((*seat, member)));
        }
        self.reset_unused(lineup);

        let made = self.roster.seats.iter().find(|seat| seat.is_control_plane() || has_joined(seat));
        let chosen = candidates.into_iter().min_by_key(|(seat, _)| !is_founder(seat));
        let founder = made.or(chosen.as_ref().map(|(seat, _)| *seat)).map(Seat::name);
        for (seat, _) in lineup.joiners.iter().filter(|(seat, _)| Some(seat.name()) != founder) {
            self.wait(seat.name(), Wait::ControlPlane);
        }
        if let Some(seat) = made {
            return match (is_founder(seat), has_joined(seat), member(seat.machine, Role::ControlPlane)) {
                (true, true, _) => self.task(seat.name(), Task::CompleteBirth),
                (true, false, Some(member)) => self.init(seat, member),
                _ => self.wait(seat.name(), Wait::NoRecord),
            };
        }
        // An init that was begun may still be running, or have ended unseen.
        let may_have_begun =
            |seat: &Seat<'_>| seat.is_lost() || seat.machine.host().is_some_and(|host| !host.delivered.is_empty());
        let in_doubt = self.roster.seats.iter().find(|seat| match seat.machine.host() {
            _ if seat.machine.busy && seat.machine.pool == *pool && may_have_begun(seat) => true,
            Some(_) => is_founder(seat) && seat.machine.busy,
            None if seat.is_lost() && seat.machine.destroy => false,
            None => is_founder(seat) || (begun.is_some() && seat.machine.id.is_none() && seat.machine.pool == *pool),
        });
        match (chosen, in_doubt) {
            (_, Some(seat)) => self.wait(Target::whole(), Wait::Busy(seat.name().clone())),
            (Some((seat, Some(member))), None) => self.init(seat, member),
            (Some((seat, None)), None) => self.wait(seat.name(), Wait::Init),
            (None, None) => {}
        }
    }

    fn init(&mut self, seat: &Seat<'_>, member: Member) {
        let Some(fixed) = self.world.fixed.clone().filter(|_| seat.machine.routed != Some(false)) else {
            return self.wait(seat.name(), Wait::Endpoint);
        };
        if !self.deliver(seat, self.config.version, Role::ControlPlane) || !self.world.has_keys {
            return self.wait(seat.name(), Wait::Init);
        }
        let birth = Birth {
            founder: member.machine.clone(),
            founder_address: member.address,
            complete: false,
            user_namespace: self.world.machines.iter().filter_map(Machine::host).any(|host| host.user_namespace),
            fixed,
            restore: None,
            without_pod_cidr: false,
            detaching: false,
        };
        self.task(seat.name(), Task::Init { birth, member, version: self.config.version });
    }

    /// Gets a machine ready to join. `Some` once it is.
    pub(super) fn prepare(&mut self, seat: &Seat<'_>, role: Role, version: Version) -> Option<Member> {
        match (&seat.machine.sight, self.unfit(seat)) {
            (Sight::Awaited, _) => self.wait(seat.name(), Wait::Unseen),
            (Sight::Lost, _) => {}
            (_, Some(why)) => self.wait(seat.name(), Wait::Unfit(why)),
            _ => return self.deliver(seat, version, role).then(|| member(seat.machine, role))?,
        }
        None
    }
}

/// `None` until the hosts stage has marked the machine.
pub fn member(machine: &Machine, role: Role) -> Option<Member> {
    let (address, second_address) = (machine.address?, machine.host().and_then(|host| host.second_address));
    Some(Member { node: machine.name.to_string(), machine: machine.id.clone()?, role, address, second_address })
}
