//! Computes whether etcd keeps its quorum when a member stops or is removed.

use std::collections::BTreeMap;

use crate::model::MachineHealth;

/// The voting members of one etcd: by machine name where one is known, and by member name otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quorum(pub BTreeMap<String, MachineHealth>);

/// How many members stay healthy, of how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthyMembers {
    pub healthy: usize,
    pub size: usize,
}

impl HealthyMembers {
    pub fn needed(self) -> usize {
        self.size / 2 + 1
    }

    pub fn holds(self) -> bool {
        self.healthy >= self.needed()
    }
}

impl Quorum {
    pub fn now(&self) -> HealthyMembers {
        HealthyMembers { healthy: self.0.len() - self.unhealthy().count(), size: self.0.len() }
    }

    pub(crate) fn while_stopped(&self, member: &str) -> HealthyMembers {
        let (all, is_healthy) = (self.now(), self.0.get(member) == Some(&MachineHealth::Healthy));
        HealthyMembers { healthy: all.healthy - usize::from(is_healthy), ..all }
    }

    /// A learner has no vote, so its removal changes nothing.
    pub fn after_removing(&self, member: &str) -> HealthyMembers {
        HealthyMembers { size: self.0.len() - usize::from(self.0.contains_key(member)), ..self.while_stopped(member) }
    }

    pub fn unhealthy(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, health)| **health != MachineHealth::Healthy).map(|(name, _)| name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quorum(members: &[MachineHealth]) -> Quorum {
        Quorum(members.iter().enumerate().map(|(index, health)| (index.to_string(), *health)).collect())
    }

    #[test]
    fn a_removal_is_judged_by_the_membership_after_it() {
        let (one, two) = (quorum(&[MachineHealth::Healthy]), quorum(&[MachineHealth::Healthy; 2]));
        assert!(!two.while_stopped("1").holds());
        assert!(two.after_removing("1").holds());
        assert!(!one.after_removing("0").holds());
        assert!(one.after_removing("a learner").holds());
    }

    #[test]
    fn an_unknown_member_is_not_counted_on() {
        let members = quorum(&[MachineHealth::Healthy, MachineHealth::Healthy, MachineHealth::Unknown]);
        assert_eq!(members.while_stopped("0"), HealthyMembers { healthy: 1, size: 3 });
        assert!(members.while_stopped("2").holds());
    }
}
