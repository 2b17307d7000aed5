//! A restore, move by move. The restored etcd starts only once every old one is stopped or declared gone, and
//! nothing is stopped before one machine holds the snapshot, ready to run.

use std::collections::BTreeSet;

use orbiter_artifacts::{Role, Version};
use orbiter_engine::model::Health;
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::plan::Target;

use super::Wait;
use crate::kubeadm::birth::{Birth, Fixed};
use crate::kubeadm::plan::member;
use crate::kubeadm::world::{Install, Machine, Member, Phase, Sight, World};

/// What one run of `orbiter restore` is after. Another run has another id, and so starts over.
pub struct Order {
    pub id: u64,
    pub version: Version,
    pub fixed: Fixed,
    pub gone: BTreeSet<Name>,
}

pub struct Scene<'a> {
    pub world: &'a World,
    pub version: Version,
    pub control_plane: &'a PoolRef,
    pub workers: Vec<&'a PoolRef>,
    /// The control planes from before the last restore that was recorded.
    pub old: &'a BTreeSet<Name>,
    /// The machines that the control plane's pool had, and that the tree no longer lists.
    pub orphans: Vec<&'a Name>,
    /// The backup's CAs are the stored ones.
    pub is_own: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Move {
    /// Stores the backup's CAs and birth, for a cluster that has none.
    Adopt,
    /// Has the provider replace these dead machines, as there is no other.
    Release(Vec<Name>),
    /// Makes etcd's data on the machine, and records the restore. What runs is not touched.
    Stage(Member),
    Stop(Vec<Name>),
    Revive(Member),
    Done,
}

type Waits = Vec<(Target, Wait)>;

fn whole<T>(reason: Wait) -> Result<T, Waits> {
    Err(vec![(Target::whole(), reason)])
}

/// The old control planes that are not seen to be stopped.
pub fn survivors(world: &World, old: &BTreeSet<Name>) -> Vec<Name> {
    let is_stopped = |own: &Install| own.phase == Phase::Leaving && own.etcd == Health::Down && !own.serves_api;
    let runs = |machine: &&Machine| old.contains(&machine.name) && !machine.install().is_some_and(is_stopped);
    world.machines.iter().filter(runs).map(|machine| machine.name.clone()).collect()
}

impl Scene<'_> {
    pub fn next_move(&self, order: &Order) -> Result<Move, Waits> {
        let world = self.world;
        if let Some((pool, _)) = world.pools.iter().find(|(_, is_listed)| !**is_listed) {
            return whole(Wait::Unlisted(pool.clone()));
        }
        if self.version.minor() < order.version.minor() {
            return whole(Wait::Newer(order.version));
        }
        if world.birth.is_some() && !self.is_own {
            return whole(Wait::OtherCluster);
        }
        let obstacles =
            world.machines.iter().filter_map(|machine| Some((&machine.name, self.obstacle(machine, order)?)));
        let orphans = self.orphans.iter().filter(|name| !order.gone.contains(**name)).map(|name| (*name, Wait::Orphan));
        let waits: Waits = obstacles.chain(orphans).map(|(name, reason)| (name.into(), reason)).collect();
        if !waits.is_empty() {
            return Err(waits);
        }
        let Some(birth) = &world.birth else { return self.adopt(order) };
        let Some(begun) = birth.restore.as_ref().filter(|begun| begun.id == order.id) else {
            return self.stage(birth, order);
        };
        let is_founder = |machine: &&Machine| machine.host().is_some() && machine.id.as_ref() == Some(&begun.founder);
        let founder = world.machines.iter().find(is_founder);
        let Some((founder, member)) = founder.and_then(|found| Some((found, member(found, Role::ControlPlane)?)))
        else {
            return whole(Wait::FounderLost);
        };
        let survivors = survivors(world, self.old);
        Ok(match founder.install() {
            _ if !survivors.is_empty() => Move::Stop(survivors),
            Some(own) if own.phase == Phase::Joined && !self.old.contains(&founder.name) => Move::Done,
            _ => Move::Revive(member),
        })
    }

    fn obstacle(&self, machine: &Machine, order: &Order) -> Option<Wait> {
        let install = machine.install();
        let is_control_plane = install.is_some_and(Install::is_control_plane);
        if self.workers.contains(&&machine.pool) && !is_control_plane {
            // The control plane would be upgraded straight to its version, past a minor.
            let is_ahead = install?.version?.minor() > order.version.minor() + 1;
            return is_ahead.then_some(Wait::Ahead(order.version));
        }
        match &machine.sight {
            Sight::Awaited => Some(Wait::Unseen),
            Sight::Lost => (!order.gone.contains(&machine.name)).then_some(Wait::MayRun),
            Sight::Seen(_) if machine.busy => Some(Wait::Busy),
            Sight::Seen(_) if !is_control_plane => None,
            Sight::Seen(_) if machine.paused => Some(Wait::Paused),
            // Until the backup's CAs are stored, there is nothing to compare the machine's with.
            Sight::Seen(host) => host.unfit.clone().filter(|_| self.world.birth.is_some()).map(Wait::Unfit),
        }
    }

    fn adopt(&self, order: &Order) -> Result<Move, Waits> {
        let Some(wanted) = &self.world.fixed else { return whole(Wait::Endpoint) };
        let differs = |(key, was)| (Target::whole(), Wait::Differs { key, was });
        let waits: Waits = order.fixed.changes(wanted).into_iter().map(differs).collect();
        if waits.is_empty() { Ok(Move::Adopt) } else { Err(waits) }
    }

    fn stage(&self, birth: &Birth, order: &Order) -> Result<Move, Waits> {
        let pool: Vec<_> = self.world.machines.iter().filter(|machine| machine.pool == *self.control_plane).collect();
        let is_usable = |machine: &&&Machine| {
            machine.host().is_some_and(|host| host.unfit.is_none())
                && machine.install().is_none_or(Install::is_control_plane)
                && !(machine.paused || machine.destroy)
        };
        let usable: Vec<_> = pool.iter().filter(is_usable).collect();
        let address = birth.fixed.endpoint.is_none().then_some(birth.founder_address);
        let placed = usable.iter().filter(|machine| address.is_none() || machine.address == address);
        // One that has the old data keeps a copy of it.
        let has_data = |machine: &Machine| machine.install().is_some_and(|own| !own.lost_etcd_data);
        let best = placed.min_by_key(|machine| (!has_data(machine), !machine.has(order.version)));
        let dead = pool.iter().filter(|machine| machine.disposable && !machine.paused && machine.host().is_none());
        let dead: Vec<_> = dead.map(|machine| machine.name.clone()).collect();
        match (best.and_then(|machine| member(machine, Role::ControlPlane)), address) {
            (Some(member), _) => Ok(Move::Stage(member)),
            (None, Some(address)) if best.is_none() && !(usable.is_empty() && dead.is_empty()) => {
                whole(Wait::Address(address))
            }
            (None, _) if best.is_none() && !dead.is_empty() => Ok(Move::Release(dead)),
            (None, _) => {
                let unfit = |machine: &&Machine| {
                    Some((Target::from(&machine.name), Wait::Unfit(machine.host()?.unfit.clone()?)))
                };
                let none = (Target::whole(), Wait::NoMachine(self.control_plane.clone()));
                Err(pool.iter().filter(|_| best.is_none()).filter_map(unfit).chain([none]).collect())
            }
        }
    }
}
