//! The decisions about storage, on a simulated cluster.

use serde_json::json;

use super::CLASS;
use super::decide::{StorageDecisions, StorageTask, StorageWait, decide};
use super::observe::{LocalVolume, ObservedStorage, PendingClaim, StorageClass};
use crate::kubeadm::config::controllers::StorageConfig;
use crate::kubeadm::state::{ClusterState, HostProbe};
use crate::kubeadm::tests::simulator::Simulator;

/// The control plane and its two spare machines come first.
const WORKER: usize = 3;

fn class(name: &str, is_default: bool) -> StorageClass {
    StorageClass { name: name.into(), is_default, is_ours: name == CLASS, has_our_provisioner: name == CLASS }
}

fn tasks(decisions: StorageDecisions) -> Vec<StorageTask> {
    decisions.tasks.into_iter().map(|(_, task)| task).collect()
}

/// A cluster, and the name of its worker, which is also that of its Node.
fn cluster() -> (ClusterState, String) {
    let state = Simulator::running(1, 1, false).state();
    let node = state.machines[WORKER].install().unwrap().identity.node.clone();
    (state, node)
}

#[test]
fn the_class_is_the_default_unless_that_would_change_what_others_have() {
    let (state, _) = cluster();
    let decided = |is_enabled: Option<bool>, is_imported: bool, classes: &[StorageClass], classless: Option<&str>| {
        let (classes, classless_volume) = (classes.to_vec(), classless.map(str::to_owned));
        let observed = ObservedStorage { classes, classless_volume, ..Default::default() };
        let config = StorageConfig { is_enabled, ..Default::default() };
        tasks(decide(&config, is_enabled.unwrap_or(!is_imported), &state, &observed))
    };
    let set = |is_default| vec![StorageTask::SetClass { is_default }];
    assert_eq!(decided(None, false, &[class("nfs", false)], None), set(true));
    assert_eq!(decided(None, false, &[class(CLASS, true)], None), []);
    assert_eq!(decided(None, false, &[class(CLASS, true), class("ceph", true)], None), set(false));
    assert_eq!(decided(None, false, &[class(CLASS, false)], None), set(true));
    assert_eq!(decided(None, false, &[], Some("nfs-1")), set(false));
    assert_eq!(decided(Some(true), false, &[class(CLASS, false)], Some("nfs-1")), set(true));
    assert_eq!(decided(None, true, &[], None), []);
    assert_eq!(decided(Some(true), true, &[], None), set(true));
    assert_eq!(decided(Some(false), false, &[class(CLASS, true)], None), [StorageTask::DeleteClass]);
    assert_eq!(decided(Some(false), false, &[StorageClass { is_ours: false, ..class(CLASS, true) }], None), []);
}

#[test]
fn a_claim_gets_a_folder_only_where_one_can_serve_it() {
    let (mut state, node) = cluster();
    let decided = |state: &ClusterState, node: &str, mode: &str| {
        let (namespace, name, spec) = ("shop".into(), "db".into(), json!({"accessModes": [mode]}));
        let claims = vec![PendingClaim { namespace, name, uid: "1".into(), node: node.into(), spec }];
        decide(&StorageConfig::default(), false, state, &ObservedStorage { claims, ..Default::default() })
    };
    let name = state.machines[WORKER].name.clone();
    let provided = tasks(decided(&state, &node, "ReadWriteOncePod"));
    assert!(matches!(&provided[..], [StorageTask::Provision { machine, .. }] if *machine == name));
    assert!(matches!(tasks(decided(&state, "gone", "ReadWriteOnce"))[..], [StorageTask::Reschedule(_)]));
    let shared = decided(&state, &node, "ReadWriteMany");
    assert!(shared.tasks.is_empty() && shared.notices[0].contains("access from several nodes"));
    state.machines[WORKER].paused = true;
    assert_eq!(decided(&state, &node, "ReadWriteOnce").waiting[0].1, StorageWait::Paused(name));
}

#[test]
fn a_volume_is_deleted_only_if_its_claim_is_gone_and_discard_names_it() {
    let (mut state, node) = cluster();
    let decided = |state: &ClusterState, node: &str, is_released, discard: &str| {
        let (name, claim) = ("pvc-1".into(), "shop/db".into());
        let volumes = vec![LocalVolume { name, uid: "2".into(), node: node.into(), claim, is_released }];
        let config = StorageConfig { is_enabled: None, discards: [discard.to_owned()].into() };
        decide(&config, false, state, &ObservedStorage { volumes, ..Default::default() })
    };
    let entry = "PersistentVolume pvc-1";
    let kept = decided(&state, &node, true, "PersistentVolumeClaim shop/db");
    assert!(kept.tasks.is_empty() && kept.notices[0].ends_with(&format!("discard: [{entry}]")));
    assert_eq!(tasks(decided(&state, &node, false, entry)), []);
    assert!(matches!(tasks(decided(&state, &node, true, entry))[..], [StorageTask::Delete { machine: Some(_), .. }]));
    assert!(matches!(tasks(decided(&state, "gone", true, entry))[..], [StorageTask::Delete { machine: None, .. }]));

    // A machine that is unknown has not left, so its folder must not be forgotten.
    state.machines[WORKER].probe_result = HostProbe::Lost;
    assert!(matches!(decided(&state, &node, true, entry).waiting[..], [(_, StorageWait::Unseen(_))]));
    state.pools.values_mut().for_each(|is_listed| *is_listed = false);
    assert_eq!(decided(&state, "gone", true, entry).waiting[0].1, StorageWait::Unlisted);
}
