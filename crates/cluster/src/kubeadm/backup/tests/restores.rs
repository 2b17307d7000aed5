//! The order of a restore's tasks, and what holds them up.

use std::collections::BTreeSet;
use std::net::IpAddr;

use orbiter_artifacts::NodeRole;
use orbiter_engine::model::MachineHealth;
use orbiter_engine::names::{MachineId, Name, PoolRef};

use super::day;
use crate::kubeadm::backup::plan::{RestoreInput, RestoreParams, RestoreTask};
use crate::kubeadm::backup::reason::BackupWait;
use crate::kubeadm::cluster_record::Restoration;
use crate::kubeadm::state::{ClusterState, HostProbe, Install, InstallPhase, ObservedMachine};
use crate::kubeadm::tests::record;

/// Three running control planes, `cp1` to `cp3`, and the parameters of their restore.
struct Case {
    state: ClusterState,
    params: RestoreParams,
    old: BTreeSet<Name>,
    orphans: Vec<Name>,
    is_own: bool,
    has_other_key: bool,
}

fn name(index: usize) -> Name {
    format!("cp{}", index + 1).parse().unwrap()
}

fn pool() -> PoolRef {
    PoolRef { provider: "dc".parse().unwrap(), pool: "cp".parse().unwrap() }
}

fn control_plane(index: usize) -> ObservedMachine {
    let mut machine = ObservedMachine {
        name: name(index),
        pool: pool(),
        id: Some(MachineId::random()),
        address: Some(IpAddr::from([203, 0, 113, index as u8 + 1])),
        probe_result: HostProbe::Answered(Box::default()),
        busy: false,
        rebooting: false,
        paused: false,
        destroy: false,
        disposable: false,
        replace_after: None,
        outdated: false,
        routed: None,
        instance: None,
    };
    let identity = machine.new_identity(NodeRole::ControlPlane).unwrap();
    machine.host_mut().install = Some(Install::of(identity, "1.34.3".parse().unwrap()));
    machine
}

impl Case {
    fn new() -> Self {
        let fixed = record().fixed;
        let state = ClusterState {
            now: day(1),
            has_keys: true,
            record: Some(record()),
            fixed: Some(fixed.clone()),
            pools: [(pool(), true)].into(),
            machines: (0..3).map(control_plane).collect(),
            orphans: Vec::new(),
            api: Err(String::new()),
            changes: Default::default(),
            missing_version: None,
        };
        let params = RestoreParams { id: 1, version: "1.34.3".parse().unwrap(), fixed, gone: BTreeSet::new() };
        Self { state, params, old: BTreeSet::new(), orphans: Vec::new(), is_own: true, has_other_key: false }
    }

    fn next(&self) -> Result<RestoreTask, Vec<BackupWait>> {
        let input = RestoreInput {
            state: &self.state,
            version: "1.34.3".parse().unwrap(),
            control_plane: &pool(),
            workers: Vec::new(),
            old: &self.old,
            orphans: self.orphans.iter().collect(),
            is_own: self.is_own,
            has_other_key: self.has_other_key,
        };
        input.next_task(&self.params).map_err(|waits| waits.into_iter().map(|(_, reason)| reason).collect())
    }

    fn stages(&self, index: usize) -> bool {
        matches!(self.next(), Ok(RestoreTask::Stage(identity)) if identity.node == name(index).as_str())
    }

    fn record(&mut self, init_machine: usize) {
        let init_machine = self.state.machines[init_machine].id.clone().unwrap();
        self.state.record.as_mut().unwrap().restore = Some(Restoration { id: self.params.id, init_machine });
        self.old = self.state.machines.iter().filter(|m| m.install().is_some()).map(|m| m.name.clone()).collect();
    }

    fn install(&mut self, index: usize) -> &mut Install {
        self.state.machines[index].host_mut().install.as_mut().unwrap()
    }
}

#[test]
fn the_snapshot_goes_first_then_every_old_member_stops_and_only_then_one_starts() {
    let mut case = Case::new();
    case.state.machines[0].probe_result = HostProbe::Answered(Box::default());
    assert!(case.stages(1), "one that has the old data keeps a copy");
    case.record(1);
    assert_eq!(case.next(), Ok(RestoreTask::Stop(vec![name(1), name(2)])));
    case.install(1).phase = InstallPhase::Leaving;
    (case.install(2).phase, case.install(2).etcd) = (InstallPhase::Leaving, MachineHealth::Unknown);
    assert_eq!(case.next(), Ok(RestoreTask::Stop(vec![name(2)])));
    case.install(2).etcd = MachineHealth::Down;
    assert!(matches!(case.next(), Ok(RestoreTask::Start(identity)) if identity.node == name(1).as_str()));

    case.old.remove(&name(1));
    case.install(1).phase = InstallPhase::Joining;
    assert!(matches!(case.next(), Ok(RestoreTask::Start(_))), "a start that was cut short is done again");
    case.install(1).phase = InstallPhase::Joined;
    assert_eq!(case.next(), Ok(RestoreTask::Done));
    case.params.id += 1;
    assert!(case.stages(1));
}

#[test]
fn a_machine_that_may_still_run_must_be_declared_gone() {
    let mut case = Case::new();
    case.state.machines[0].probe_result = HostProbe::Lost;
    case.orphans.push(name(7));
    assert_eq!(case.next(), Err(vec![BackupWait::MayRun, BackupWait::Orphan]));
    case.params.gone = [name(0), name(2), name(7)].into();
    assert!(case.stages(1));
    case.record(1);
    assert_eq!(case.next(), Ok(RestoreTask::Stop(vec![name(1), name(2)])), "one that answers is not gone");
}

#[test]
fn nothing_moves_while_a_control_plane_is_unknown_busy_or_paused() {
    let mut case = Case::new();
    let machines = &mut case.state.machines;
    (machines[0].probe_result, machines[1].busy, machines[2].paused) = (HostProbe::Awaited, true, true);
    assert_eq!(case.next(), Err(vec![BackupWait::Unseen, BackupWait::Busy, BackupWait::Paused]));
    case.state.pools.insert(pool(), false);
    assert_eq!(case.next(), Err(vec![BackupWait::Unlisted(pool())]));
}

#[test]
fn no_second_machine_starts_when_the_first_is_lost() {
    let mut case = Case::new();
    case.record(0);
    case.state.machines[0].probe_result = HostProbe::Lost;
    assert_eq!(case.next(), Err(vec![BackupWait::MayRun]));
    case.params.gone.insert(name(0));
    assert_eq!(case.next(), Err(vec![BackupWait::InitMachineLost]));
}

#[test]
fn another_clusters_backup_is_taken_only_where_no_cluster_exists() {
    let mut case = Case { is_own: false, ..Case::new() };
    assert_eq!(case.next(), Err(vec![BackupWait::OtherCluster]));
    (case.state.record, case.state.machines) = (None, Vec::new());
    assert_eq!(case.next(), Ok(RestoreTask::StoreRecord));
    case.params.fixed.dns_domain = "other".to_owned();
    assert_eq!(case.next(), Err(vec![BackupWait::Differs { key: "dnsDomain", was: "other".to_owned() }]));
}

#[test]
fn a_key_that_only_the_backup_has_is_stored_first_unless_the_backup_is_another_clusters() {
    assert_eq!(Case { has_other_key: true, ..Case::new() }.next(), Ok(RestoreTask::StoreRecord));
    assert_eq!(Case { has_other_key: true, is_own: false, ..Case::new() }.next(), Err(vec![BackupWait::OtherCluster]));
}

#[test]
fn a_backup_of_a_later_minor_is_refused() {
    let mut case = Case::new();
    case.params.version = orbiter_artifacts::Version::observed("1.35.0").unwrap();
    assert_eq!(case.next(), Err(vec![BackupWait::Newer(case.params.version)]));
}

#[test]
fn dead_machines_are_replaced_only_if_none_is_left_and_the_api_can_move() {
    let mut case = Case::new();
    case.params.gone = (0..3).map(name).collect();
    case.state.machines.iter_mut().for_each(|machine| machine.probe_result = HostProbe::Lost);
    assert_eq!(case.next(), Err(vec![BackupWait::NoMachine(pool())]));
    case.state.machines[0].disposable = true;
    assert_eq!(case.next(), Ok(RestoreTask::Release(vec![name(0)])));
    case.state.machines[1] = control_plane(1);
    assert!(case.stages(1));
    case.state.record.as_mut().unwrap().fixed.endpoint = None;
    assert_eq!(case.next(), Err(vec![BackupWait::Address(record().init_address)]));
}

#[test]
fn a_restore_outdates_only_control_planes_from_before_it_whatever_the_clock_says() {
    let first = Restoration { id: Restoration::next_id(None, day(2)), init_machine: MachineId::random() };
    let second = Restoration { id: Restoration::next_id(Some(&first), day(1)), ..first.clone() };
    let (old, new) = (first.id.to_string(), second.id.to_string());
    assert!(second.supersedes(None) && second.supersedes(Some(&old)) && !second.supersedes(Some(&new)));
    assert!(!first.supersedes(Some(&new)), "an old copy of the state branch stops nothing");
}
