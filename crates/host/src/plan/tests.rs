//! Tests of the host planner on made-up observations.

use std::sync::Arc;

use orbiter_engine::disruption::Disruption;
use orbiter_engine::model::{DesiredService, Facts, FileFacts, InheritedAttributes, MachineHealth, OwnerMark};
use orbiter_engine::names::{MachineId, OrbId, Owner};
use orbiter_engine::plan::{Action, Impact};

use super::*;
use crate::applied::FileValue;
use crate::digests::sha256;
use crate::observe::{ObservedFile, ObservedFiles, ObservedUnit, PathEntry};
use crate::records::{FileEntry, HostInventory, ServiceEntry, UserEntry};
use crate::tests::with_files;

const RUNNING: ObservedUnit = ObservedUnit {
    exists: true,
    masked: false,
    enabled: Some(true),
    running: true,
    idle: false,
    restarts: 0,
    keeps_dying: false,
};
const STOPPED: ObservedUnit = ObservedUnit { running: false, idle: true, ..RUNNING };

fn provider() -> TreePath {
    TreePath::provider(&"dc".parse().unwrap())
}

fn cluster() -> TreePath {
    TreePath::cluster(&"main".parse().unwrap())
}

/// A marked host on which `/a`, `/b` and `/c` hold "old" for `owner`, and which has had these units running.
fn marked_host(owner: &TreePath, units: &[(&str, ObservedUnit)]) -> HostObservation {
    let orb = Owner { id: OrbId::random(), name: "prod".parse().unwrap() };
    let mark = Some(OwnerMark { owner: orb, machine: MachineId::random() });
    let packages = [("vim".to_owned(), Some("1".to_owned()))].into();
    let facts = Arc::new(Facts { mark, systemd: true, packages, ..Facts::default() });
    let (mut files, mut inventory) = (ObservedFiles::new(), HostInventory::default());
    let tree_paths = BTreeSet::from([owner.clone()]);
    for path in ["/a", "/b", "/c"] {
        let (owner, group) = ("root".to_owned(), "root".to_owned());
        let facts = FileFacts { sha256: sha256(b"old"), mode: 0o644, owner, group, content: None };
        files.insert(path.to_owned(), PathEntry::File(ObservedFile { facts, ..ObservedFile::default() }));
        inventory.files.insert(path.to_owned(), FileEntry { tree_paths: tree_paths.clone(), ..FileEntry::default() });
    }
    for (name, _) in units {
        inventory.services.insert(name.to_string(), ServiceEntry { tree_paths: tree_paths.clone(), graceful: false });
    }
    let (files, inventory) = (Arc::new(files), Arc::new(inventory));
    let units = units.iter().map(|(name, unit)| (name.to_string(), *unit)).collect();
    HostObservation { facts, files, inventory, units, has_packager: true, ..HostObservation::default() }
}

fn all_new(services: &[(&str, &[&str])]) -> DesiredHost {
    let service = |paths: &[&str]| DesiredService {
        restart_on: paths.iter().map(|path| path.to_string()).collect(),
        ..DesiredService::default()
    };
    let services = services.iter().map(|(name, paths)| (name.to_string(), service(paths))).collect();
    DesiredHost { services, ..with_files(&[("/a", "new"), ("/b", "new"), ("/c", "new")]) }
}

fn decide_for(host: &HostObservation, goal: Goal, desired: &[(&TreePath, &DesiredHost)]) -> HostDecision {
    let (machine, state) = (&"m1".parse().unwrap(), &StoredState::new(OrbId::random()));
    let desired = &desired.iter().copied().collect();
    decide(host, &HostPlanInput { provider: &provider(), machine, state, goal, desired, peers: &[] }, false)
}

/// One line per step, with `!` before each disruptive action.
fn steps(host: &HostObservation, desired: &[(&TreePath, &DesiredHost)]) -> Vec<String> {
    let word = |action: &Action| format!("{}{}", if action.impact == Impact::Safe { "" } else { "!" }, action.text);
    let batches = decide_for(host, Goal::Present, desired).batches;
    batches.iter().map(|batch| batch.actions.iter().map(word).collect::<Vec<_>>().join(", ")).collect()
}

#[test]
fn a_restart_shares_a_step_with_its_files_and_the_rest_goes_first() {
    let host = marked_host(&provider(), &[("web", RUNNING)]);
    let desired = all_new(&[("web.service", &["/b"])]);
    assert_eq!(steps(&host, &[(&provider(), &desired)]), ["write /a, write /c", "write /b, !restart web"]);
}

#[test]
fn a_stopped_service_that_shares_a_held_file_waits_with_all_its_files() {
    let host = marked_host(&provider(), &[("db", STOPPED), ("web", RUNNING)]);
    let desired = all_new(&[("db", &["/a", "/b"]), ("web", &["/b"])]);
    assert_eq!(steps(&host, &[(&provider(), &desired)]), ["write /c", "write /a, write /b, start db, !restart web"]);
}

#[test]
fn only_a_service_that_we_had_running_makes_a_host_down() {
    let mut host = marked_host(&provider(), &[("db", STOPPED)]);
    let health = |host: &HostObservation| {
        MachineHealth::with(&decide_for(host, Goal::Present, &[(&provider(), &all_new(&[("db", &[])]))]).problems)
    };
    assert_eq!(health(&host), MachineHealth::Down);
    Arc::make_mut(&mut host.inventory).services.clear();
    assert_eq!(health(&host), MachineHealth::Healthy);
}

#[test]
fn the_files_of_an_unknown_tree_entry_stay() {
    let (host, nothing) = (marked_host(&cluster(), &[("db", RUNNING)]), DesiredHost::default());
    assert!(steps(&host, &[(&provider(), &nothing)]).is_empty());
    let known = steps(&host, &[(&provider(), &nothing), (&cluster(), &nothing)]);
    assert_eq!(known, ["remove /a, remove /b, remove /c, stop tracking db"]);
}

#[test]
fn what_only_a_former_provider_asked_for_goes() {
    let host = marked_host(&TreePath::provider(&"former".parse().unwrap()), &[]);
    assert_eq!(steps(&host, &[(&provider(), &with_files(&[("/a", "old")]))]), ["remove /b, remove /c, track /a"]);
}

#[test]
fn a_shared_file_stays_while_one_of_its_tree_entries_may_want_it() {
    let mut host = marked_host(&cluster(), &[]);
    let batch = decide_for(&host, Goal::Present, &[(&provider(), &with_files(&[("/a", "old")]))]).batches.remove(0);
    batch.operations.iter().for_each(|operation| operation.record(Arc::make_mut(&mut host.inventory)));
    assert_eq!(host.inventory.files["/a"].tree_paths, [provider(), cluster()].into());
    assert!(steps(&host, &[(&provider(), &DesiredHost::default())]).is_empty());
}

#[test]
fn a_file_that_leaves_restarts_the_service_that_read_it() {
    let mut host = marked_host(&provider(), &[("web", RUNNING)]);
    Arc::make_mut(&mut host.inventory).files.get_mut("/c").unwrap().readers.insert("web".to_owned());
    let desired =
        DesiredHost { services: all_new(&[("web", &[])]).services, ..with_files(&[("/a", "old"), ("/b", "old")]) };
    assert_eq!(steps(&host, &[(&provider(), &desired)]), ["remove /c, !restart web"]);
}

/// The entry that is planned for `/a`, which has a saved original, the mode 0666, and no attributes in the tree.
fn entry_of_open_file(recorded: FileEntry) -> (FileEdit, FileEntry) {
    let (mut host, mut desired) = (marked_host(&provider(), &[]), with_files(&[("/a", "old")]));
    desired.files.get_mut("/a").unwrap().inherits = InheritedAttributes { mode: true, owner: true, group: true };
    let Some(PathEntry::File(live)) = Arc::make_mut(&mut host.files).get_mut("/a") else { panic!("/a is no file") };
    live.facts.mode = 0o666;
    host.notes.0.insert(format!("original.{}", crate::records::key("/a")));
    Arc::make_mut(&mut host.inventory).files = [("/a".to_owned(), recorded)].into();
    let batches = decide_for(&host, Goal::Present, &[(&provider(), &desired)]).batches;
    let of_file = |operation| match operation {
        Operation::File { edit, entry: Some(entry), .. } => Some((edit, entry)),
        _ => None,
    };
    batches.into_iter().flat_map(|batch| batch.operations).find_map(of_file).unwrap()
}

#[test]
fn a_drifted_mode_is_not_taken_for_that_of_the_original() {
    let (edit, entry) = entry_of_open_file(FileEntry::default());
    assert!(matches!(edit, FileEdit::Attributes(file) if file.mode == 0o644));
    // The entry is stored before the mode is set, so the step may be cut short between the two.
    assert!(matches!(entry_of_open_file(entry).0, FileEdit::Attributes(file) if file.mode == 0o644));
    let (_, of_package) = entry_of_open_file(FileEntry { was_absent: true, ..FileEntry::default() });
    assert_eq!(of_package.original.unwrap().mode, 0o666);
}

#[test]
fn tree_entries_that_disagree_are_named_and_nothing_changes() {
    let (host, ours, theirs) = (marked_host(&provider(), &[]), all_new(&[]), with_files(&[("/a", "other")]));
    let decision = decide_for(&host, Goal::Present, &[(&provider(), &ours), (&cluster(), &theirs)]);
    let conflict = Obstacle::Conflict { name: "/a".to_owned(), first: cluster(), second: provider() };
    assert_eq!(decision.obstacles, [conflict]);
    assert!(decision.batches.is_empty());
}

#[test]
fn a_pin_agrees_with_a_request_for_any_version_and_not_with_another_pin() {
    let vim = |pin: Option<&str>| DesiredHost {
        packages: [("vim".into(), pin.map(Into::into))].into(),
        ..DesiredHost::default()
    };
    let mut host = marked_host(&provider(), &[]);
    Arc::make_mut(&mut host.inventory).files.clear();
    assert_eq!(steps(&host, &[(&provider(), &vim(Some("2"))), (&cluster(), &vim(None))]), ["!change vim from 1 to 2"]);
    let pinned_twice = [(&provider(), &vim(Some("2"))), (&cluster(), &vim(Some("3")))];
    assert_eq!(decide_for(&host, Goal::Present, &pinned_twice).obstacles.len(), 1);
}

#[test]
fn services_need_systemd_and_what_was_not_probed_is_not_absent() {
    let mut host = marked_host(&provider(), &[]);
    Arc::make_mut(&mut host.facts).systemd = false;
    Arc::make_mut(&mut host.files).remove("/a");
    let problems = decide_for(&host, Goal::Present, &[(&provider(), &all_new(&[("web", &[])]))]).obstacles;
    assert_eq!(problems, [Obstacle::NotProbed("/a".to_owned()), Obstacle::NoSystemd]);
}

#[test]
fn a_former_jump_user_stays_until_every_provider_is_listed() {
    let (mut host, nothing) = (marked_host(&provider(), &[]), DesiredHost::default());
    let inventory = Arc::make_mut(&mut host.inventory);
    inventory.files.clear();
    inventory.users.insert("hop".to_owned(), UserEntry { made: true, ..UserEntry::default() });
    assert!(!decide_for(&host, Goal::Present, &[(&provider(), &nothing)]).batches.is_empty());
    host.jumps.unconfirmed.insert("hop".to_owned());
    for goal in [Goal::Present, Goal::Absent] {
        let decision = decide_for(&host, goal, &[(&provider(), &nothing)]);
        assert!(decision.batches.is_empty());
        assert_eq!(decision.waiting, [HostWait::JumpUser("hop".to_owned())]);
    }
}

#[test]
fn nothing_is_taken_off_an_unmarked_host() {
    let mut host = marked_host(&provider(), &[]);
    assert_eq!(decide_for(&host, Goal::Absent, &[]).batches.len(), 1);
    Arc::make_mut(&mut host.facts).mark = None;
    assert!(decide_for(&host, Goal::Absent, &[]).batches.is_empty());
}

/// For each step what it disrupts, and the subjects of its changes.
fn disruptions(host: &HostObservation, desired: &DesiredHost) -> Vec<(Disruption, Vec<String>)> {
    let describe = |batch: Batch| {
        let disrupts = batch.actions.iter().map(|action| action.disrupts.clone()).max().unwrap();
        (disrupts, batch.actions.into_iter().flat_map(|action| action.changes).map(|change| change.subject).collect())
    };
    decide_for(host, Goal::Present, &[(&provider(), desired)]).batches.into_iter().map(describe).collect()
}

#[test]
fn a_new_value_is_a_change_and_a_value_that_the_host_has_had_is_a_repair() {
    let mut host = marked_host(&provider(), &[("web", RUNNING)]);
    let mut desired = all_new(&[("web", &["/c"])]);
    desired.files.get_mut("/b").unwrap().needs_trial = true;
    let of = |disrupts, subjects: &[&str]| (disrupts, subjects.iter().map(ToString::to_string).collect::<Vec<_>>());
    let new = [of(Disruption::None, &[]), of(Disruption::InPlace, &["/b"]), of(Disruption::Restart, &["/c"])];
    assert_eq!(disruptions(&host, &desired), new);

    for path in ["/b", "/c"] {
        let value = AppliedValue::File(FileValue::from(&desired.files[path]));
        Arc::make_mut(&mut host.inventory).applied.insert(HostResource::File(path.to_owned()), value);
    }
    let drift = [of(Disruption::None, &[]), of(Disruption::Repair, &[]), of(Disruption::Restart, &[])];
    assert_eq!(disruptions(&host, &desired), drift);
}

#[test]
fn a_graceful_service_takes_all_files_of_its_tree_entry_along_and_carries_only_the_change_that_it_is_given() {
    let host = marked_host(&provider(), &[("proxy", RUNNING)]);
    let mut desired = all_new(&[]);
    let service = DesiredService { reload_on: ["/a".to_owned()].into(), graceful: true, ..DesiredService::default() };
    desired.services.insert("proxy".to_owned(), service);
    assert_eq!(disruptions(&host, &desired), [(Disruption::Reload, vec![])]);
    desired.services.get_mut("proxy").unwrap().change = Some(Change::new("the balancer", "new"));
    assert_eq!(disruptions(&host, &desired), [(Disruption::Reload, vec!["the balancer".to_owned()])]);
}

#[test]
fn a_repair_that_has_failed_does_not_hold_up_a_change() {
    let mut host = marked_host(&provider(), &[("db", STOPPED)]);
    let mut desired = all_new(&[("db", &[])]);
    desired.files.values_mut().for_each(|file| file.needs_trial = true);
    let order = |host: &HostObservation| {
        disruptions(host, &desired).into_iter().map(|(disrupts, _)| disrupts).collect::<Vec<_>>()
    };
    assert_eq!(order(&host), [Disruption::Repair, Disruption::InPlace]);
    host.notes.0.insert("failed.db".to_owned());
    assert_eq!(order(&host), [Disruption::InPlace, Disruption::Repair]);
}
