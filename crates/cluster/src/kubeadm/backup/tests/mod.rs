//! The names of backups, their schedule and their retention.

mod archives;
mod restores;
mod stores;

use std::time::Duration;

use jiff::Timestamp;

use crate::kubeadm::backup_store::last::LastBackup;
use crate::kubeadm::backup_store::name::{BackupName, Series};
use crate::kubeadm::backup_store::policy::{BackupPolicy, RecipientsRecord, Schedule, history};
use crate::kubeadm::backup_store::{BackupListing, BackupStore, folder};

const DAILY: Schedule = Schedule { every: Duration::from_hours(24), keep: 2, is_keep_default: false };

fn day(number: u32) -> Timestamp {
    format!("2027-01-{number:02}T03:00:00Z").parse().unwrap()
}

fn own() -> Series {
    Series::new("main", "our CA")
}

fn listing(names: impl IntoIterator<Item = BackupName>) -> BackupListing {
    names.into_iter().map(|name| (name, 1)).collect()
}

#[test]
fn only_a_name_that_orbiter_would_write_is_a_backup() {
    let name = Series::new("my-main", "our CA").at(day(2));
    let text = name.to_string();
    assert!(text.starts_with("my-main-") && text.ends_with("-20270102T030000Z.tar.age"), "{text}");
    assert_eq!(BackupName::parse(&text), Some(name));
    for foreign in [format!("{text}.keep"), text.replace("Z.", "."), "main-old-20270102T030000Z.tar.age".to_owned()] {
        assert_eq!(BackupName::parse(&foreign), None, "{foreign}");
    }
}

#[test]
fn a_backup_is_due_once_the_clusters_own_last_one_is_old_enough() {
    let listing = listing([own().at(day(1)), Series::new("main", "another CA").at(day(2)), own().at(day(30))]);
    let is_due = |schedule: Schedule, now| schedule.is_due(history(&listing, &own(), now).first().copied(), now);
    assert!(!is_due(DAILY, day(2) - Duration::from_secs(1)));
    assert!(is_due(DAILY, day(2)));
    assert!(!is_due(Schedule { every: Duration::MAX, ..DAILY }, day(9)));
    let is_overdue = |now| DAILY.is_overdue(Some(&own().at(day(1))), now);
    assert!(!is_overdue(day(2) + Duration::from_mins(59)) && is_overdue(day(2) + Duration::from_mins(61)));
    assert!(DAILY.is_due(None, day(1)));
}

#[test]
fn retention_spares_other_clusters_and_is_not_fooled_by_a_wrong_clock() {
    let others = [1, 2, 3].map(|number| Series::new("main", "another CA").at(day(number)));
    let listing = listing([2, 3, 4, 5, 29, 30].map(|number| own().at(day(number))).into_iter().chain(others));
    assert_eq!(DAILY.expired(&listing, &own(), day(20)), [&own().at(day(3)), &own().at(day(2))]);
    let by_default = Schedule { is_keep_default: true, ..DAILY };
    assert!(by_default.expired(&listing, &own(), day(20)).is_empty(), "deleting `keep` deletes no backup");
    assert_eq!(by_default.expired(&listing, &own(), day(4)), [&own().at(day(2))]);
}

#[test]
fn a_backup_from_before_the_recipients_changed_is_not_enough() {
    let first = RecipientsRecord::follow(None, "a", day(1));
    let second = RecipientsRecord::follow(Some(first.clone()), "b", day(3));
    assert!(first.can_open(&own().at(day(2))) && !second.can_open(&own().at(day(2))));
    assert!(RecipientsRecord::follow(Some(second), "b", day(9)).can_open(&own().at(day(3))));
}

fn policy(place: Option<&str>) -> BackupPolicy {
    BackupPolicy { place: place.map(str::to_owned), ..BackupPolicy::new(DAILY, BackupStore::Folder("/backups".into())) }
}

fn recorded(name: &BackupName, place: Option<&str>) -> LastBackup {
    LastBackup { name: name.to_string(), place: place.map(str::to_owned), before: None }
}

#[test]
fn a_backup_in_another_bastions_default_folder_counts_and_one_that_was_deleted_here_does_not() {
    let (name, empty) = (own().at(day(2)), listing([]));
    let counts = |own_place, its_place, listing| {
        policy(own_place).last(listing, Some(&recorded(&name, its_place)), &own(), day(3)).is_some()
    };
    assert!(counts(Some("laptop"), Some("bastion"), Some(&empty)));
    assert!(!counts(Some("bastion"), Some("bastion"), Some(&empty)));
    assert!(!counts(None, Some("bastion"), Some(&empty)), "a new store gets a backup at once");
    assert!(!counts(Some("bastion"), None, Some(&empty)), "so does the default folder");
    assert!(counts(None, None, None), "while the store is down, the record says how old the last one is");
    let other = recorded(&Series::new("main", "another CA").at(day(2)), None);
    assert_eq!(policy(None).last(None, Some(&other), &own(), day(3)), None);
}

#[test]
fn a_lost_orbs_backups_stop_an_empty_cluster_and_those_of_a_destroyed_one_do_not() {
    let (name, mut policy) = (own().at(day(2)), policy(None));
    let stored = listing([name.clone()]);
    let said = policy.lost_cluster(&stored, None).unwrap().to_string();
    let entry = format!("cluster {}", own().id);
    assert!(said.contains(&format!("--from {name}")) && said.contains(&format!("discard: [{entry}]")), "{said}");
    assert_eq!(policy.lost_cluster(&listing([]), None), None);
    assert_eq!(policy.lost_cluster(&stored, Some(&recorded(&own().at(day(1)), None))), None);
    policy.discards.insert(entry);
    assert_eq!(policy.lost_cluster(&stored, None), None);
}

#[test]
fn a_folder_is_off_the_bastion_only_if_its_innermost_mount_is_a_network_file_system() {
    let mounts = "/dev/a / ext4 rw 0 0\nnas:/x /mnt/the\\040nas nfs4 rw 0 0\n/dev/b /mnt/the\\040nas/local xfs rw 0 0";
    let folders = ["/var/backups", "/mnt/the nas/prod", "/mnt/the nas/local/prod", "/mnt/the nasty"];
    assert_eq!(folders.map(|path| folder::is_on_network(path.as_ref(), mounts)), [false, true, false, false]);
}
