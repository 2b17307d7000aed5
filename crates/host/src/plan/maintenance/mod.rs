//! Decides the next action of a reboot or an OS upgrade. From the first to the last, the host counts as unavailable.

use std::collections::BTreeMap;

use orbiter_engine::disruption::{Disruption, Problem, Severity};
use orbiter_engine::evidence::EvidenceSource;
use orbiter_engine::kind::HostInput;
use orbiter_engine::model::{MaintenanceRecord, MaintenanceState, PoolDemand, REBOOT_DEADLINE};
use orbiter_engine::plan::{Action, Goal, Impact, Plan, WaitKind, WaitReason};

use super::{HostDecision, HostWait};
use crate::observe::HostObservation;
use crate::resource;

/// An action, and the record that the host gets for it.
#[derive(Debug)]
pub struct MaintenanceAction {
    pub kind: MaintenanceKind,
    pub record: MaintenanceRecord,
    /// The boot id that was observed. In any other boot, the action is skipped.
    pub boot: String,
}

/// `pins` are versions by package. `Confirm` records that the host is back after a reboot.
#[derive(Debug)]
pub enum MaintenanceKind {
    Upgrade { pins: BTreeMap<String, String> },
    Reboot,
    Confirm,
}

impl MaintenanceAction {
    pub fn action(&self) -> Action {
        let maintenance = |text: &str| Action::new(Impact::Disruptive, text).disrupting(Disruption::Maintenance);
        match self.kind {
            MaintenanceKind::Upgrade { .. } => maintenance("upgrade the OS packages"),
            MaintenanceKind::Reboot => maintenance("reboot"),
            MaintenanceKind::Confirm => Action::safe("record that it is back"),
        }
    }
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case", prefix = "maintenance-")]
enum MaintenanceWait {
    #[error("{0}: waits for its cluster to drain it")]
    NotDrained(String),
    #[error(
        "{0}: its cluster is paused, orphaned or not observed, so nothing drains it; resume or restore the cluster"
    )]
    ClusterUnknown(String),
    #[error(
        "`upgradeAfter` has come, but the host has neither apt nor dnf; upgrade it another way, and set the key on others only"
    )]
    NoPackager,
    #[error("a reboot is due, but the host has no systemd; reboot it another way, and set the key on others only")]
    NoSystemd,
    #[error("shuts down to reboot")]
    GoingDown,
    #[error("is still up {} minutes after the order to reboot; reboot it by hand", REBOOT_DEADLINE.as_mins())]
    StillUp,
    #[error("has rebooted, and waits for its services and the pool's check")]
    Recovering,
    #[error("is not well {} minutes after its reboot; look at its services and the check", REBOOT_DEADLINE.as_mins())]
    NotRecovered,
}

impl WaitReason for MaintenanceWait {
    fn wait_kind(&self) -> WaitKind {
        match self {
            Self::GoingDown | Self::Recovering => WaitKind::Soon,
            Self::NotDrained(_) | Self::ClusterUnknown(_) => WaitKind::AfterOthers,
            Self::NoPackager | Self::NoSystemd | Self::StillUp | Self::NotRecovered => WaitKind::Blocked,
        }
    }

    fn is_outage(&self) -> bool {
        matches!(self, Self::NotRecovered)
    }

    fn evidence(&self) -> Option<EvidenceSource> {
        matches!(self, Self::Recovering | Self::NotRecovered).then_some(EvidenceSource::Problem)
    }
}

/// Returns the action to take after the batches of `decision`. Waits and notices go into `plan`.
pub fn decide(
    observed: &HostObservation,
    input: &HostInput<'_>,
    decision: &mut HostDecision,
    plan: &mut Plan,
) -> Option<MaintenanceAction> {
    let (host, now) = (input.host, input.env.now);
    if input.goal == Goal::Absent {
        return None;
    }
    let requests = &host.machine.requests;
    let announced = [
        ("an upgrade of its OS packages", &requests.upgrade_after),
        ("a reboot", &requests.reboot_after),
        ("its replacement", &requests.replace_after),
    ];
    for (what, time) in announced.into_iter().filter_map(|(what, times)| Some((what, times.next(now)?))) {
        plan.notice(input.path, host.name(), format!("{what} is due after {time}"));
    }
    let state = host.maintenance_state(now)?;
    let outcome = next_action(observed, input, state, decision.problems.is_empty());
    if observed.facts.maintenance.boot.is_some() {
        decision.problems.push(Problem::new(Severity::Unknown, "reboot", "a reboot is due or under way"));
    }
    if matches!(state, MaintenanceState::GoingDown | MaintenanceState::Returning) {
        decision.waiting.retain(|waiting| !matches!(waiting, HostWait::CheckFails { .. }));
    }
    outcome.map_err(|wait| plan.wait(input.path, host.name(), &wait)).ok()
}

fn next_action(
    observed: &HostObservation,
    input: &HostInput<'_>,
    state: MaintenanceState,
    is_healthy: bool,
) -> Result<MaintenanceAction, MaintenanceWait> {
    let (machine, now, old) = (&input.host.machine, input.env.now, observed.facts.maintenance.clone());
    let is_in_time = input.env.stored.awaits_reboot(machine, now);
    let boot = observed.facts.boot_id.clone();
    let (kind, record) = match state {
        MaintenanceState::GoingDown if is_in_time => return Err(MaintenanceWait::GoingDown),
        MaintenanceState::GoingDown => return Err(MaintenanceWait::StillUp),
        MaintenanceState::Returning if is_healthy => {
            let record = MaintenanceRecord { boot: None, ordered: false, ..old };
            return Ok(MaintenanceAction { kind: MaintenanceKind::Confirm, record, boot });
        }
        MaintenanceState::Returning if is_in_time => return Err(MaintenanceWait::Recovering),
        MaintenanceState::Returning => return Err(MaintenanceWait::NotRecovered),
        MaintenanceState::Upgrade(_) if !observed.has_packager => return Err(MaintenanceWait::NoPackager),
        MaintenanceState::Upgrade(upgraded) => {
            (MaintenanceKind::Upgrade { pins: pins(input) }, MaintenanceRecord { upgraded, ..old })
        }
        MaintenanceState::Reboot if !observed.facts.systemd => return Err(MaintenanceWait::NoSystemd),
        MaintenanceState::Reboot => {
            let rebooted = machine.requests.reboot_after.due(old.rebooted, now).unwrap_or(old.rebooted);
            (MaintenanceKind::Reboot, MaintenanceRecord { rebooted, boot: Some(boot.clone()), ordered: true, ..old })
        }
    };
    let action = MaintenanceAction { kind, record, boot };
    match input.demand {
        PoolDemand::Frozen => Err(MaintenanceWait::ClusterUnknown(action.action().text)),
        PoolDemand::Cluster(need) if !need.may_go_down.contains(&machine.name) => {
            Err(MaintenanceWait::NotDrained(action.action().text))
        }
        PoolDemand::Cluster(_) | PoolDemand::Free => Ok(action),
    }
}

fn pins(input: &HostInput<'_>) -> BTreeMap<String, String> {
    let packages = input.desired.values().flat_map(|desired| &desired.packages);
    let pinned = packages.filter_map(|(name, version)| Some((name.clone(), version.clone()?)));
    pinned.filter(|(name, version)| resource::is_package(name) && resource::is_version(version)).collect()
}

#[cfg(test)]
mod tests;
