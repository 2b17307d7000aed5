//! Rotations of the keys, moves of the endpoint, and the kubelet settings of single pools.

use std::time::Duration;

use orbiter_artifacts::NodeRole;
use orbiter_engine::names::{OrbId, TreePath};
use orbiter_engine::report::State;
use orbiter_engine::state::StoredState;
use serde_json::json;
use x509_parser::pem::Pem;

use super::simulator::Simulator;
use super::{config, pool, state_with_keys};
use crate::kubeadm::changes::{SettingsChanges, SettingsGroup};
use crate::kubeadm::cluster_record::CredentialsRecord;
use crate::kubeadm::config::ApiEndpoint;
use crate::kubeadm::pki::ClusterKeys;

pub fn ask_for_rotation(sim: &mut Simulator) {
    // The simulator has no steps for the defaults, which a rotation would wait for.
    sim.config.hardening.wanted = Some(false);
    sim.config.rotate_after = Some(sim.now);
}

fn credentials(sim: &Simulator) -> &CredentialsRecord {
    &sim.record.as_ref().unwrap().credentials
}

fn outside(address: &str) -> Option<ApiEndpoint> {
    Some(ApiEndpoint::Outside { address: address.to_owned(), port: 443 })
}

#[test]
fn each_value_of_rotate_after_rotates_once_and_not_before_its_time() {
    let mut sim = Simulator::running(3, 2, true);
    ask_for_rotation(&mut sim);
    let first = sim.config.rotate_after;
    // A takeoff would end at a round that is blocked.
    let round = |_| {
        let is_converged = sim.round(0.0);
        assert_ne!(sim.report.state, State::Blocked, "{:#?}", sim.report.waiting);
        is_converged
    };
    assert!((0..1500).any(round));
    assert_eq!((credentials(&sim).generation, credentials(&sim).is_changing()), (3, false));
    for value in [None, first, Some(sim.now + Duration::from_hours(1000))] {
        sim.config.rotate_after = value;
        assert_eq!(sim.converge(), [""; 0]);
    }
    // After a leak, a time that lies before the last rotation must not be taken as done.
    sim.config.rotate_after = first.map(|first| first - Duration::from_hours(1));
    sim.converge();
    assert_eq!(credentials(&sim).generation, 6);
}

#[test]
fn a_rotation_waits_for_a_dead_node_and_ends_although_its_line_is_deleted() {
    let mut sim = Simulator::running(3, 2, true);
    ask_for_rotation(&mut sim);
    assert!((0..500).any(|_| !sim.round(0.0) && credentials(&sim).generation == 2));
    let worker = sim.members(NodeRole::Worker)[0].to_owned();
    (sim.machine(&worker).is_on, sim.config.rotate_after) = (false, None);
    let (_, why) = sim.stall();
    assert!(why.contains(&format!("goes on once {worker} is healthy")), "{why}");
    assert_eq!(credentials(&sim).generation, 2);

    sim.machine(&worker).destroy = true;
    sim.converge();
    assert_eq!((credentials(&sim).generation, credentials(&sim).is_changing()), (3, false));
}

#[test]
fn a_backup_from_before_a_rotation_has_the_rotations_end_repeated() {
    let mut sim = Simulator::running(3, 2, true);
    let before = credentials(&sim).clone();
    ask_for_rotation(&mut sim);
    sim.converge();
    let listing = |ids: &[&str]| CredentialsRecord {
        authorities: ids.iter().map(|id| (*id).to_owned()).collect(),
        ..CredentialsRecord::default()
    };
    let (begun, rotated) = (listing(&["old"]), listing(&["old", "new"]));
    assert!(before.are_replaced_in(&rotated) && begun.are_replaced_in(&rotated));
    assert!(!before.are_replaced_in(&begun) && !rotated.are_replaced_in(&rotated));

    let restored_at = sim.now + Duration::from_secs(1);
    sim.record.as_mut().unwrap().credentials.repeat_rotation(restored_at);
    sim.converge();
    assert!(sim.api.nodes.iter().all(|node| node.pods_restarted == Some(restored_at)));
    assert_eq!((credentials(&sim).generation, credentials(&sim).is_changing()), (4, false));
}

#[test]
fn a_lone_control_plane_gets_an_endpoint_grows_moves_and_goes_back() {
    let mut sim = Simulator::new(1, 1, 1, true);
    sim.config.endpoint = None;
    sim.converge();
    for (endpoint, nodes, server) in
        [(outside("192.0.2.1"), 3, "192.0.2.1:443"), (outside("api.example.org"), 3, "api.example.org:443")]
    {
        (sim.config.endpoint, sim.config.pools[0].nodes) = (endpoint, nodes);
        sim.converge();
        assert_eq!((sim.record.as_ref().unwrap().server().as_str(), sim.voters()), (server, 3));
        assert!(!credentials(&sim).is_changing());
    }
    (sim.config.endpoint, sim.config.pools[0].nodes) = (None, 1);
    sim.converge();
    let left = sim.members(NodeRole::ControlPlane)[0].to_owned();
    let address = sim.machine(&left).address;
    assert_eq!(sim.record.as_ref().unwrap().server(), format!("{address}:6443"));
}

/// Whether one of the certificates in `authorities` has signed the first in `certificate`.
fn is_signed(certificate: &[u8], authorities: &[u8]) -> bool {
    let certificate = Pem::iter_from_buffer(certificate).next().unwrap().unwrap();
    let issuer = certificate.parse_x509().unwrap().issuer().to_string();
    Pem::iter_from_buffer(authorities).any(|it| it.unwrap().parse_x509().unwrap().subject().to_string() == issuer)
}

#[test]
fn the_keys_of_each_phase_are_stored_whole_and_work_with_those_of_the_next() {
    let path = TreePath::root();
    let mut stored = state_with_keys(&path);
    let mut phases = vec![ClusterKeys::stored(&stored, &path).unwrap().unwrap()];
    phases.push(phases[0].trusting_new().unwrap());
    phases.push(phases[1].signing_with_new().unwrap());
    phases.push(phases[2].without_old());
    let accepts = |server: &ClusterKeys, client: &ClusterKeys| {
        let client = client.issue("a", "b", Duration::from_hours(1)).unwrap().pem();
        is_signed(client.expose(), server.machine_files(true)["ca.crt"].expose())
    };
    for pair in phases.windows(2) {
        assert!(accepts(&pair[0], &pair[1]) && accepts(&pair[1], &pair[0]));
        pair[1].store(&mut stored, &path);
        assert!(ClusterKeys::stored(&stored, &path).unwrap().as_ref() == Some(&pair[1]));
    }
    assert!(!accepts(&phases[3], &phases[0]));
    let cross = phases[2].machine_files(true).remove("cross-certificate.pem").unwrap();
    assert!(is_signed(cross.expose(), phases[0].authority().as_bytes()));
    let [before, after] = [&phases[0], &phases[3]].map(|keys| keys.machine_files(false));
    assert!(before.keys().eq(after.keys()) && before.values().zip(after.values()).all(|(old, new)| old != new));
    assert_eq!(stored.secrets[&path].len(), 4);
}

#[test]
fn a_pools_kubelet_settings_are_merged_for_that_pool_and_have_a_trial_of_their_own() {
    let (mut config, workers) = (config(1, 1, true), pool(NodeRole::Worker));
    let settings = |value: serde_json::Value| value.as_object().cloned().unwrap();
    config.kubelet = settings(json!({"maxPods": 200, "evictionHard": {"memory.available": "1Gi"}}));
    config.pool_kubelets.insert(workers.to_string(), settings(json!({"maxPods": 50})));
    assert_eq!(
        json!(config.for_pool(&workers).kubelet),
        json!({"maxPods": 50, "evictionHard": {"memory.available": "1Gi"}})
    );
    assert_eq!(config.for_pool(&pool(NodeRole::ControlPlane)).kubelet["maxPods"], 200);

    let changes = SettingsChanges::new(&config, &StoredState::new(OrbId::random()), jiff::Timestamp::UNIX_EPOCH);
    let subject = |role| changes.in_pool(SettingsGroup::Kubelet, &pool(role)).unwrap().subject.clone();
    assert_eq!(
        [NodeRole::ControlPlane, NodeRole::Worker].map(subject),
        ["the kubelet's settings", "the kubelet's settings in dc/w"]
    );
}
