//! Decides the next move of a reboot or an OS upgrade. From the first move to the last, the host counts as unavailable.

use std::collections::BTreeMap;

use orbiter_engine::disruption::{Disruption, Problem, Severity};
use orbiter_engine::kind::HostInput;
use orbiter_engine::model::{Chore, Demand, REBOOT_DEADLINE, Upkeep};
use orbiter_engine::plan::{Action, Goal, Impact, Outlook, Plan, Reason};

use super::{Decision, Waiting};
use crate::observe::Seen;
use crate::resource;

/// A move, and the record that the host gets for it.
#[derive(Debug)]
pub struct Work {
    pub kind: Kind,
    pub record: Upkeep,
    /// The boot that was seen. In any other, the move is not made.
    pub boot: String,
}

#[derive(Debug)]
pub enum Kind {
    Upgrade {
        /// Versions by package.
        pins: BTreeMap<String, String>,
    },
    Reboot,
    Confirm,
}

impl Work {
    pub fn action(&self) -> Action {
        let maintenance = |text: &str| Action::new(Impact::Disruptive, text).disrupting(Disruption::Maintenance);
        match self.kind {
            Kind::Upgrade { .. } => maintenance("upgrade the OS packages"),
            Kind::Reboot => maintenance("reboot"),
            Kind::Confirm => Action::safe("record that it is back"),
        }
    }
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum Hold {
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

impl Reason for Hold {
    fn outlook(&self) -> Outlook {
        match self {
            Self::GoingDown | Self::Recovering => Outlook::Soon,
            Self::NotDrained(_) | Self::ClusterUnknown(_) => Outlook::AfterOthers,
            Self::NoPackager | Self::NoSystemd | Self::StillUp | Self::NotRecovered => Outlook::Blocked,
        }
    }

    fn is_outage(&self) -> bool {
        matches!(self, Self::NotRecovered)
    }
}

/// Returns the move to make after the batches of `decision`. Reasons and notices go into `plan`.
pub fn decide(seen: &Seen, input: &HostInput<'_>, decision: &mut Decision, plan: &mut Plan) -> Option<Work> {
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
        plan.notice(input.node, host.name(), format!("{what} is due after {time}"));
    }
    let chore = host.chore(now)?;
    let outcome = next_move(seen, input, chore, decision.problems.is_empty());
    if seen.facts.upkeep.boot.is_some() {
        decision.problems.push(Problem::new(Severity::Unknown, "reboot", "a reboot is due or under way"));
    }
    if matches!(chore, Chore::GoingDown | Chore::Returning) {
        decision.waiting.retain(|waiting| !matches!(waiting, Waiting::CheckFails { .. }));
    }
    outcome.map_err(|hold| plan.wait(input.node, host.name(), &hold)).ok()
}

fn next_move(seen: &Seen, input: &HostInput<'_>, chore: Chore, is_healthy: bool) -> Result<Work, Hold> {
    let (machine, now, old) = (&input.host.machine, input.env.now, seen.facts.upkeep.clone());
    let is_in_time = input.env.memory.awaits_reboot(machine, now);
    let boot = seen.facts.boot_id.clone();
    let (kind, record) = match chore {
        Chore::GoingDown => return Err(if is_in_time { Hold::GoingDown } else { Hold::StillUp }),
        Chore::Returning if !is_healthy => {
            return Err(if is_in_time { Hold::Recovering } else { Hold::NotRecovered });
        }
        Chore::Returning => {
            return Ok(Work { kind: Kind::Confirm, record: Upkeep { boot: None, ordered: false, ..old }, boot });
        }
        Chore::Upgrade(_) if !seen.has_packager => return Err(Hold::NoPackager),
        Chore::Upgrade(upgraded) => (Kind::Upgrade { pins: pins(input) }, Upkeep { upgraded, ..old }),
        Chore::Reboot if !seen.facts.systemd => return Err(Hold::NoSystemd),
        Chore::Reboot => {
            let rebooted = machine.requests.reboot_after.due(old.rebooted, now).unwrap_or(old.rebooted);
            (Kind::Reboot, Upkeep { rebooted, boot: Some(boot.clone()), ordered: true, ..old })
        }
    };
    let work = Work { kind, record, boot };
    match input.demand {
        Demand::Frozen => Err(Hold::ClusterUnknown(work.action().text)),
        Demand::Cluster(need) if !need.may_go_down.contains(&machine.name) => Err(Hold::NotDrained(work.action().text)),
        Demand::Cluster(_) | Demand::Free => Ok(work),
    }
}

fn pins(input: &HostInput<'_>) -> BTreeMap<String, String> {
    let packages = input.wishes.values().flat_map(|wishes| &wishes.packages);
    let pinned = packages.filter_map(|(name, version)| Some((name.clone(), version.clone()?)));
    pinned.filter(|(name, version)| resource::is_package(name) && resource::is_version(version)).collect()
}

#[cfg(test)]
mod tests;
