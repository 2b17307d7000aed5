//! Tests of reboots and OS upgrades on made-up observations.

use std::sync::Arc;

use jiff::Timestamp;
use orbiter_engine::kind::Hosts;
use orbiter_engine::model::{Facts, MachineHealth, OwnerMark, PoolNeed, RequestTimes};
use orbiter_engine::names::MachineId;

use super::*;
use crate::SshHosts;
use crate::observe::ObservedCheck;
use crate::tests::{env, machine, plan_host};

fn minute(minute: i64) -> Timestamp {
    Timestamp::from_second(60 * minute).unwrap()
}

fn times(minutes: &[i64]) -> RequestTimes {
    RequestTimes(minutes.iter().copied().map(minute).collect())
}

/// A host in its boot `old`, marked at minute 10 and observed at minute 100.
struct Case {
    reboot: &'static [i64],
    upgrade: &'static [i64],
    maintenance: MaintenanceRecord,
    demand: PoolDemand,
    ordered_at: Option<i64>,
    passes: bool,
    has_packager: bool,
}

fn case(reboot: &'static [i64], upgrade: &'static [i64]) -> Case {
    let (maintenance, demand) = (MaintenanceRecord::default(), PoolDemand::Free);
    Case { reboot, upgrade, maintenance, demand, ordered_at: None, passes: true, has_packager: true }
}

fn rebooting(boot: &str, ordered: bool) -> MaintenanceRecord {
    MaintenanceRecord { rebooted: minute(50), boot: Some(boot.to_owned()), ordered, ..MaintenanceRecord::default() }
}

/// The plan's steps, waits and notices as one line, and the host's health.
fn outcome(case: Case) -> (String, MachineHealth) {
    let (mut env, mut machine) = (env(minute(100)), machine("m", Default::default(), &Default::default()));
    (machine.requests.reboot_after, machine.requests.upgrade_after) = (times(case.reboot), times(case.upgrade));
    let facts = Arc::new(Facts {
        mark: Some(OwnerMark { owner: env.owner.clone(), machine: MachineId::random() }),
        marked_at: minute(10),
        maintenance: case.maintenance,
        boot_id: "old".to_owned(),
        systemd: true,
        ..Facts::default()
    });
    if let Some(at) = case.ordered_at {
        Arc::make_mut(&mut env.stored).note_reboot(&machine, true, minute(at));
    }
    let check = Some(ObservedCheck { script: String::new(), passes: case.passes });
    let observed = HostObservation { facts, check, has_packager: case.has_packager, ..HostObservation::default() };
    let shell = SshHosts::new(None).shell(&env, &machine);
    let planned = plan_host(&observed, shell, &env, machine, Goal::Present, &case.demand);
    let steps = planned.plan.steps.iter().map(|step| step.summary());
    let waiting = planned.plan.waiting.iter().map(|it| format!("{:?}: {}", it.wait_kind, it.message.text));
    let notices = planned.plan.notices.iter().map(|notice| notice.text.clone());
    (steps.chain(waiting).chain(notices).collect::<Vec<_>>().join(" + "), MachineHealth::with(&planned.problems))
}

#[track_caller]
fn assert_begins(case: Case, start: &str, health: MachineHealth) {
    let found = outcome(case);
    assert!(found.0.starts_with(start) && !found.0.contains(" + ") && found.1 == health, "{found:?}");
}

#[test]
fn a_value_is_carried_out_once_on_a_machine_that_was_there_before() {
    let done = || MaintenanceRecord { rebooted: minute(50), upgraded: minute(60), ..MaintenanceRecord::default() };
    assert_eq!(outcome(case(&[50], &[])).0, "reboot");
    assert_eq!(outcome(case(&[5], &[9])).0, "");
    assert_eq!(outcome(Case { maintenance: done(), ..case(&[40, 50], &[60]) }).0, "");
    assert_eq!(outcome(Case { maintenance: done(), ..case(&[51], &[60]) }).0, "reboot");
    assert_eq!(outcome(case(&[50], &[60])).0, "upgrade the OS packages");
}

#[test]
fn a_future_value_is_a_notice_and_hides_none_that_has_come() {
    assert_eq!(outcome(case(&[120], &[])).0, "a reboot is due after 1970-01-01T02:00:00Z");
    assert!(outcome(case(&[50, 120], &[])).0.starts_with("reboot + a reboot is due"));
}

#[test]
fn a_machine_of_a_cluster_goes_down_only_when_the_cluster_lets_it() {
    let with = |demand| Case { demand, ..case(&[50], &[]) };
    let drained = PoolNeed { may_go_down: ["m".parse().unwrap()].into(), ..PoolNeed::default() };
    let undrained = PoolNeed::default();
    assert_begins(with(PoolDemand::Cluster(undrained)), "AfterOthers: reboot: waits for", MachineHealth::Healthy);
    assert_begins(with(PoolDemand::Frozen), "AfterOthers: reboot: its cluster is paused", MachineHealth::Healthy);
    assert_begins(with(PoolDemand::Cluster(drained)), "reboot", MachineHealth::Healthy);
}

#[test]
fn a_reboot_spends_the_budget_until_the_new_boot_passes_the_check() {
    let at = |maintenance, ordered_at, passes| Case { maintenance, ordered_at, passes, ..case(&[50], &[]) };
    assert_begins(at(rebooting("old", false), Some(99), true), "reboot", MachineHealth::Unknown);
    assert_begins(at(rebooting("old", true), Some(99), true), "Soon: shuts down", MachineHealth::Unknown);
    assert_begins(at(rebooting("old", true), Some(80), true), "Blocked: is still up", MachineHealth::Unknown);
    assert_begins(at(rebooting("older", true), Some(99), false), "Soon: has rebooted", MachineHealth::Down);
    assert_begins(at(rebooting("older", true), Some(80), false), "Blocked: is not well", MachineHealth::Down);
    assert_begins(at(rebooting("older", true), None, true), "record that it is back", MachineHealth::Unknown);
}

#[test]
fn a_machine_that_came_back_unhealthy_can_be_rebooted_again() {
    let (found, _) = outcome(Case { maintenance: rebooting("older", true), passes: false, ..case(&[90], &[]) });
    assert!(found.starts_with("reboot"), "{found}");
}

#[test]
fn a_host_without_apt_says_that_it_cannot_be_upgraded() {
    let without_apt = Case { has_packager: false, ..case(&[], &[50]) };
    assert_begins(without_apt, "Blocked: `upgradeAfter` has come", MachineHealth::Healthy);
}
