//! Maintenance requests for machines that a provider creates, and that the tree therefore does not list.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use orbiter_engine::model::MaintenanceRequests;
use orbiter_engine::moment::Moment;
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::At;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{PoolsRecord, machine_name, serial_of};
use crate::spec::add_requests;

/// By machine name. An entry for a deleted machine has no effect, so it need not be removed.
pub type PerMachine = BTreeMap<At<Name>, MachineRequests>;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct MachineRequests {
    /// Reboots this machine once, after this time.
    reboot_after: Option<Moment>,
    /// Upgrades the OS packages of this machine once, after this time.
    upgrade_after: Option<Moment>,
    /// Replaces this machine once, after this time.
    replace_after: Option<Moment>,
    /// Tries a change that has failed on this machine once more, after this time.
    retry_after: Option<Moment>,
}

#[derive(Clone, Default)]
pub struct PoolRequests {
    all: MaintenanceRequests,
    by_machine: BTreeMap<Name, MaintenanceRequests>,
}

impl PoolRequests {
    pub(super) fn read(adapt: &mut Adapt<'_>, pool: &Name, all: MaintenanceRequests, per_machine: PerMachine) -> Self {
        let mut by_machine = BTreeMap::new();
        for (name, own) in per_machine {
            let fits = |provider: &Name| {
                serial_of(&name).and_then(|serial| machine_name(provider, pool, serial)).as_ref() == Some(&name.value)
            };
            if let Some(provider) = adapt.name().filter(|provider| !fits(provider)) {
                let advice = format!("they are named {provider}-{pool}-NUMBER, as `orbiter node list` shows");
                adapt.mistake(&name.place, format!("{name} cannot be a machine of this pool"), advice);
            }
            let times = [own.reboot_after, own.upgrade_after, own.replace_after, own.retry_after];
            by_machine.insert(name.value, add_requests(&all, times));
        }
        Self { all, by_machine }
    }

    /// The latest `retryAfter` that has come, of the pool or of any machine of it.
    pub fn retry_after(&self, now: Timestamp) -> Option<Timestamp> {
        self.by_machine.values().chain([&self.all]).filter_map(|requests| requests.retry_after.latest(now)).max()
    }

    /// Every `replaceAfter` of the pool or of any machine of it.
    pub fn replace_times(&self) -> BTreeSet<Timestamp> {
        self.by_machine.values().chain([&self.all]).flat_map(|requests| &requests.replace_after.0).copied().collect()
    }

    /// `outdated` depends on the record alone, so it does not change when the machine stops answering.
    pub fn of(&self, machine: &Name, record: &PoolsRecord, now: Timestamp) -> MaintenanceRequests {
        let requests = self.by_machine.get(machine).unwrap_or(&self.all);
        let made = record.made.get(machine).copied().unwrap_or_default();
        MaintenanceRequests { outdated: requests.replace_after.due(made, now).is_some(), ..requests.clone() }
    }
}
