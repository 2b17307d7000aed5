//! Who is who: matches machines with Nodes and etcd members, by the id marked on them wherever it can be read.

use std::net::IpAddr;

use orbiter_artifacts::{Role, Version};
use orbiter_engine::disruption::Quorum;
use orbiter_engine::model::Health;
use orbiter_engine::names::Name;

use crate::kubeadm::world::{Absence, EtcdMember, Install, Machine, Node, Phase, Sight, World};

pub struct Roster<'a> {
    pub seats: Vec<Seat<'a>>,
    pub remnants: Vec<Remnant<'a>>,
    /// `None` unless a healthy member lists them, and no other contradicts it.
    pub etcd: Option<&'a [EtcdMember]>,
}

pub struct Seat<'a> {
    pub machine: &'a Machine,
    pub node: Option<&'a Node>,
    pub etcd: Option<&'a EtcdMember>,
    pub status: Status,
    /// A cordon does not count.
    pub health: Health,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Nothing shows that it is a member. It may be unseen, or half joined.
    Outsider,
    Member(Role),
    /// It has left, or etcd has dropped it. It is cleaned up and never repaired.
    Former,
    Released,
}

/// A Node or an etcd member that no listed machine answers for.
pub struct Remnant<'a> {
    pub node: Option<&'a Node>,
    pub etcd: Option<&'a EtcdMember>,
}

impl<'a> Roster<'a> {
    pub fn of(world: &'a World) -> Self {
        let mut lists = world.machines.iter().filter_map(|machine| machine.install()?.etcd_members.as_deref());
        let etcd = lists.next().filter(|first| lists.all(|list| list == *first));
        let is_born = world.birth.as_ref().is_some_and(|birth| birth.complete);
        let mut nodes: Vec<_> = world.api.iter().flat_map(|api| &api.nodes).collect();
        let mut members: Vec<_> = etcd.into_iter().flatten().collect();
        let seat =
            |machine| Seat { machine, node: None, etcd: None, status: Status::Outsider, health: Health::Unknown };
        let mut seats: Vec<_> = world.machines.iter().map(seat).collect();

        // Those that speak for themselves choose first, and a name counts least: people swap names.
        for seat in &mut seats {
            let Some(Install { member, .. }) = seat.machine.install() else { continue };
            seat.node = take(&mut nodes, |node| node.machine.as_ref() == Some(&member.machine));
            if member.role == Role::ControlPlane {
                seat.etcd = take(&mut members, |etcd| etcd.address == Some(member.address));
            }
        }
        let clues: [fn(&Machine, &Node) -> bool; 3] = [
            |machine, node| node.address.is_some() && node.address == machine.address,
            |machine, node| node.machine == machine.id,
            |machine, node| node.name == machine.name.as_str(),
        ];
        for clue in clues {
            for seat in seats.iter_mut().filter(|seat| seat.machine.host().is_none() && seat.node.is_none()) {
                seat.node = take(&mut nodes, |node| node.machine.is_some() && clue(seat.machine, node));
            }
        }
        for seat in seats.iter_mut().filter(|seat| seat.machine.host().is_none()) {
            let address = seat.address();
            seat.etcd = take(&mut members, |etcd| address.is_some() && etcd.address == address);
        }
        for seat in &mut seats {
            seat.status = seat.classify(etcd.is_some(), is_born);
            seat.health = seat.judge(world);
        }

        let with_member = |node: &'a Node| Remnant {
            node: Some(node),
            etcd: take(&mut members, |etcd| etcd.address == node.address),
        };
        let mut remnants: Vec<_> = nodes.into_iter().map(with_member).collect();
        remnants.extend(members.into_iter().map(|etcd| Remnant { node: None, etcd: Some(etcd) }));
        Self { seats, remnants, etcd }
    }

    pub fn members(&self) -> impl Iterator<Item = &Seat<'a>> {
        self.seats.iter().filter(|seat| matches!(seat.status, Status::Member(_)))
    }

    pub fn control_planes(&self) -> impl Iterator<Item = &Seat<'a>> {
        self.seats.iter().filter(|seat| seat.is_control_plane())
    }

    /// Empty unless etcd's members are known.
    pub fn quorum(&self) -> Quorum {
        let votes = |etcd: Option<&EtcdMember>| etcd.is_some_and(|etcd| !etcd.learner);
        let seated = self.seats.iter().filter(|seat| votes(seat.etcd));
        let loose = self.remnants.iter().filter(|remnant| votes(remnant.etcd)).map(|remnant| {
            let health = if remnant.node.is_some_and(Node::is_ready) { Health::Unknown } else { Health::Down };
            (remnant.voter(), health)
        });
        Quorum(seated.map(|seat| (seat.name().to_string(), seat.etcd_health())).chain(loose).collect())
    }
}

fn take<'a, T>(items: &mut Vec<&'a T>, is_it: impl Fn(&T) -> bool) -> Option<&'a T> {
    items.iter().position(|item| is_it(item)).map(|index| items.remove(index))
}

impl<'a> Seat<'a> {
    fn classify(&self, etcd_is_known: bool, is_born: bool) -> Status {
        if self.etcd.is_some_and(|etcd| !etcd.learner) {
            return Status::Member(Role::ControlPlane);
        }
        if self.absence() == Some(Absence::Released) {
            return Status::Released;
        }
        let Some(install) = self.machine.install() else {
            return match (self.node, self.etcd) {
                (None, None) => Status::Outsider,
                (Some(node), None) if !node.is_control_plane() => Status::Member(Role::Worker),
                (Some(_), None) if !etcd_is_known => Status::Member(Role::ControlPlane),
                _ => Status::Former,
            };
        };
        match (install.phase, install.member.role) {
            (Phase::Leaving, _) => Status::Former,
            // A join that was cut short after it took effect is finished, not undone.
            (Phase::Joining, Role::Worker) if self.node.is_some() => Status::Member(Role::Worker),
            // It may be the voter that quorum lacks.
            (Phase::Joining, Role::ControlPlane) if is_born && !etcd_is_known && !install.lost_etcd_data => {
                Status::Member(Role::ControlPlane)
            }
            (Phase::Joining, _) => Status::Outsider,
            (Phase::Joined, Role::ControlPlane) if etcd_is_known => Status::Former,
            (Phase::Joined, role) => Status::Member(role),
        }
    }

    fn judge(&self, world: &World) -> Health {
        let own = self.machine.install().map_or(Health::Unknown, |install| {
            let has_expired = install.certificates.values().any(|certificate| certificate.until <= world.now);
            if has_expired { Health::Down } else { install.ailing.map_or(Health::Healthy, |(_, health)| health) }
        });
        let as_node = match self.node {
            Some(node) if !node.is_ready() => Health::Down,
            Some(_) if self.has_reported() => Health::Healthy,
            None if world.api.is_ok() => Health::Down,
            _ => Health::Unknown,
        };
        own.max(as_node)
    }

    /// Whether the Node's status comes from the kubelet that runs now. It stays Ready for a while without one.
    pub fn has_reported(&self) -> bool {
        let (Some(node), Some(host)) = (self.node, self.machine.host()) else { return false };
        node.boot_id == host.boot_id && node.version == self.version()
    }

    pub fn name(&self) -> &'a Name {
        &self.machine.name
    }

    pub fn is_control_plane(&self) -> bool {
        self.status == Status::Member(Role::ControlPlane)
    }

    /// Whether it was set up as one, whatever has become of it since.
    pub fn was_control_plane(&self) -> bool {
        self.machine.install().is_some_and(Install::is_control_plane)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.machine.sight, Sight::Lost)
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.machine.sight, Sight::Awaited)
    }

    pub fn address(&self) -> Option<IpAddr> {
        let joined_with = self.machine.install().map(|install| install.member.address);
        joined_with.or_else(|| self.node?.address).or(self.machine.address)
    }

    pub fn version(&self) -> Option<Version> {
        self.machine.install().map_or_else(|| self.node?.version, |install| install.version)
    }

    pub fn absence(&self) -> Option<Absence> {
        self.node?.absence
    }

    pub fn etcd_health(&self) -> Health {
        match self.machine.install() {
            Some(install) => install.etcd,
            None if self.is_lost() && self.node.is_some_and(|node| !node.is_ready()) => Health::Down,
            None => Health::Unknown,
        }
    }

    /// Whether pods on it can be evicted and will end.
    pub fn can_be_drained(&self) -> bool {
        let ailing = self.machine.install().and_then(|install| install.ailing);
        self.node.is_some_and(Node::is_ready) && ailing != Some(("kubelet", Health::Down))
    }
}

impl Remnant<'_> {
    pub fn name(&self) -> String {
        let of_member = || self.etcd.map(|etcd| format!("{:x}", etcd.id));
        self.node.map(|node| node.name.clone()).or_else(of_member).unwrap_or_default()
    }

    /// Its name in the quorum, which no machine can have.
    pub fn voter(&self) -> String {
        format!("{} (not listed)", self.name())
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.node.and_then(|node| node.address).or_else(|| self.etcd?.address)
    }
}
