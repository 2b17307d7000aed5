//! What the cluster tells others: providers, how many machines and which they may delete; the gate, who is healthy.

use std::collections::BTreeSet;

use ipnet::IpNet;
use orbiter_artifacts::Role;
use orbiter_engine::model::{Health, Opening, PoolNeed, Standing};
use orbiter_engine::words;

use super::Planner;
use super::lineup::Lineup;
use super::roster::{Remnant, Seat, Status};

const NODE_PORTS: Opening = Opening::Ports { first: 30000, last: 32767 };

impl Planner<'_> {
    pub(super) fn state_needs(&mut self, lineup: Option<&Lineup<'_>>) {
        let seats = &self.roster.seats;
        let takes_part = |seat: &Seat<'_>| match lineup {
            Some(lineup) => seat.status != Status::Outsider || seat.machine.is_claimed() || lineup.joins(seat),
            None => seat.machine.is_claimed() || seat.machine.host().is_none(),
        };
        let equipped =
            seats.iter().filter(|seat| seat.machine.is_claimed() || (takes_part(seat) && self.unfit(seat).is_none()));
        self.out.equipped = equipped.map(|seat| seat.name().clone()).collect();

        let fixed = self.world.birth.as_ref().map(|birth| &birth.fixed).or(self.world.fixed.as_ref());
        let peers =
            seats.iter().filter_map(Seat::address).chain(self.roster.remnants.iter().filter_map(Remnant::address));
        let second = |seat: &Seat<'_>| {
            seat.machine.host().and_then(|it| it.second_address).or_else(|| seat.node?.second_address)
        };
        let peers = peers.chain(seats.iter().filter_map(second));
        let ranges = peers.map(IpNet::from).chain(fixed.into_iter().flat_map(|fixed| fixed.pod_cidr.all()));
        let openings: BTreeSet<_> = ranges.map(Opening::From).chain([NODE_PORTS]).collect();

        for (reference, is_listed) in &self.world.pools {
            let pool = self.config.pool(reference);
            let own: Vec<_> = seats.iter().filter(|seat| seat.machine.pool == *reference).collect();
            if pool.is_none() && *is_listed && !own.iter().any(|seat| takes_part(seat)) {
                continue;
            }
            let size = lineup.and_then(|lineup| lineup.sizes.get(reference).copied());
            let size = size.or(pool.map(|pool| pool.nodes)).unwrap_or(0);
            let mut need = PoolNeed { size, openings: openings.clone(), ..PoolNeed::default() };
            if let Some(fixed) = fixed.filter(|_| *reference == self.config.control_plane().reference) {
                need.openings.insert(Opening::Ports { first: fixed.api_port, last: fixed.api_port });
            }
            for seat in own {
                let is_elastic = seat.machine.disposable && pool.is_none_or(|pool| pool.elastic);
                let is_free = lineup.is_some() && !takes_part(seat) && !seat.machine.busy;
                if seat.status == Status::Released || (is_free && (is_elastic || seat.machine.is_unwanted())) {
                    need.released.insert(seat.name().clone());
                }
                let is_withdrawn = match seat.status {
                    // Half way through a join, what is seen swings about. The balancer must not swing with it.
                    Status::Outsider | Status::Former
                        if self.is_born()
                            && (lineup.is_none() || seat.machine.busy || seat.is_awaited())
                            && seat.machine.routed.is_some() =>
                    {
                        seat.machine.routed == Some(false)
                    }
                    Status::Outsider => !takes_part(seat),
                    Status::Member(_) => lineup.is_some_and(|lineup| self.is_withdrawn(seat, lineup)),
                    Status::Former | Status::Released => true,
                };
                need.withdrawn.extend(is_withdrawn.then(|| seat.name().clone()));
                let may_go_down = match seat.status {
                    Status::Outsider => is_free,
                    Status::Member(Role::ControlPlane) if self.check_no_other_reboots(seat).is_err() => false,
                    Status::Member(_) => lineup.is_some_and(|lineup| !lineup.leaves(seat)) && self.may_go_down(seat),
                    Status::Former | Status::Released => false,
                };
                need.may_go_down
                    .extend((may_go_down && self.tasks_of(seat).next().is_none()).then(|| seat.name().clone()));
            }
            self.out.pools.insert(reference.clone(), need);
        }
    }

    pub(super) fn state_standing(&mut self) {
        let roster = self.roster;
        let may_be_member = |seat: &&Seat<'_>| self.is_born() && self.api().is_none() && seat.machine.host().is_none();
        let nodes = roster.members().chain(roster.seats.iter().filter(may_be_member));
        let nodes = nodes.map(|seat| (seat.name().clone(), seat.health)).collect();
        let quorum = match roster.etcd {
            Some(_) => roster.voters().into_iter().map(|voter| (voter.name, voter.health)).collect(),
            None => {
                let pool = &self.config.control_plane().reference;
                let unseen = roster.seats.iter().filter(may_be_member).filter(|seat| seat.machine.pool == *pool);
                // One that calls itself healthy and is contradicted cannot be counted on.
                let health = |seat: &Seat<'_>| seat.etcd_health().max(Health::Unknown);
                roster.control_planes().chain(unseen).map(|seat| (seat.name().to_string(), health(seat))).collect()
            }
        };
        self.out.standing = Standing { nodes, quorum };

        let (count, wanted) = (roster.members().count(), self.config.version);
        self.out.summary = match roster.members().filter_map(Seat::version).filter(|version| *version != wanted).min() {
            Some(version) => format!("{version} → {wanted}"),
            None => format!("{wanted}, {}", words::count(count, "node")),
        };
    }
}
