//! `rebootAfter`, `upgradeAfter` and `replaceAfter`: what is asked, what a machine has done, and so what is due.
//!
//! Every time here comes from the tree or from the bastion's clock. A machine's own clock is never read.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Host, Machine};
use crate::names::{Name, TreePath};
use crate::plan::Goal;
use crate::state::StoredState;

/// How long a machine may take from the order to reboot until it passes its check.
pub const REBOOT_DEADLINE: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MaintenanceRequests {
    pub reboot_after: RequestTimes,
    pub upgrade_after: RequestTimes,
    pub replace_after: RequestTimes,
    /// A change that has failed is tried again once for each of these.
    pub retry_after: RequestTimes,
    /// The provider would create the machine differently now, or created it before a `replaceAfter` that has come.
    pub outdated: bool,
}

/// The values of one key on a provider, a pool and a machine. All of them count, so none hides another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RequestTimes(pub BTreeSet<Timestamp>);

impl RequestTimes {
    /// The latest time that has come. Carrying out its request settles the earlier ones too.
    pub fn latest(&self, now: Timestamp) -> Option<Timestamp> {
        self.0.range(..=now).next_back().copied()
    }

    /// The latest time that has come, if it is later than `settled`.
    pub fn due(&self, settled: Timestamp, now: Timestamp) -> Option<Timestamp> {
        self.latest(now).filter(|time| settled < *time)
    }

    pub fn next(&self, now: Timestamp) -> Option<Timestamp> {
        self.0.iter().copied().find(|time| now < *time)
    }
}

/// A machine's own record of the requests that it has carried out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MaintenanceRecord {
    /// The last `upgradeAfter` that was carried out.
    pub upgraded: Timestamp,
    /// The last `rebootAfter` that was carried out, or that the end of `boot` will carry out.
    pub rebooted: Timestamp,
    /// The id of a boot that must end. It stays until the machine is back and healthy.
    pub boot: Option<String>,
    /// The machine has taken the order to end that boot.
    pub ordered: bool,
}

/// The next maintenance that is due on a machine, or how far it has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaintenanceState {
    Upgrade(Timestamp),
    Reboot,
    /// The machine has been told to reboot, and is still in the old boot.
    GoingDown,
    /// The machine is in a new boot, and has not been observed healthy yet.
    Returning,
}

impl Host {
    /// `None` if nothing is due, or if the machine is unobserved, unmarked or to be destroyed.
    pub fn maintenance_state(&self, now: Timestamp) -> Option<MaintenanceState> {
        let facts = self.facts().filter(|facts| facts.mark.is_some() && self.goal == Goal::Present)?;
        let (requests, maintenance) = (&self.machine.requests, &facts.maintenance);
        let upgrade = requests.upgrade_after.due(maintenance.upgraded.max(facts.marked_at), now);
        let reboot = requests.reboot_after.due(maintenance.rebooted.max(facts.marked_at), now);
        // The upgrade goes first, so that one reboot serves both.
        let requested = upgrade.map(MaintenanceState::Upgrade).or(reboot.map(|_| MaintenanceState::Reboot));
        match &maintenance.boot {
            // A new request may be the fix for a machine that came back unhealthy.
            Some(boot) if *boot != facts.boot_id => requested.or(Some(MaintenanceState::Returning)),
            Some(_) if maintenance.ordered => Some(MaintenanceState::GoingDown),
            Some(_) => Some(MaintenanceState::Reboot),
            None => requested,
        }
    }

    /// Whether its cluster must move the pods off it, or keep them off.
    pub fn must_go_down(&self, now: Timestamp) -> bool {
        self.maintenance_state(now).is_some_and(|state| state != MaintenanceState::Returning)
    }
}

/// When each machine of a provider was told to reboot. A machine that is down cannot report that itself.
type Reboots = BTreeMap<Name, Timestamp>;

impl StoredState {
    /// Whether the machine was told to reboot, and still has time to come back.
    pub fn awaits_reboot(&self, machine: &Machine, now: Timestamp) -> bool {
        let entry = self.records.get(&record_of(machine)).and_then(|record| record.get(machine.name.as_str()));
        entry.and_then(|entry| Timestamp::deserialize(entry).ok()).is_some_and(|ordered| is_in_time(ordered, now))
    }

    pub fn note_reboot(&mut self, machine: &Machine, is_under_way: bool, now: Timestamp) {
        let mut reboots = self.reboots(machine, now);
        reboots.remove(&machine.name);
        if is_under_way {
            reboots.insert(machine.name.clone(), now);
        }
        if reboots.is_empty() {
            self.records.remove(&record_of(machine));
        } else {
            self.records.insert(record_of(machine), serde_json::json!(reboots));
        }
    }

    fn reboots(&self, machine: &Machine, now: Timestamp) -> Reboots {
        let record = self.records.get(&record_of(machine));
        let mut reboots = record.and_then(|record| Reboots::deserialize(record).ok()).unwrap_or_default();
        reboots.retain(|_, ordered| is_in_time(*ordered, now));
        reboots
    }
}

fn is_in_time(ordered: Timestamp, now: Timestamp) -> bool {
    now.duration_since(ordered).abs() < REBOOT_DEADLINE
}

fn record_of(machine: &Machine) -> TreePath {
    TreePath::provider(&machine.pool.provider).child("reboots")
}
