//! The defaults in rendered settings, the encryption keys, and the order of the phases.

use orbiter_artifacts::NodeRole;
use orbiter_engine::model::Facts;
use orbiter_engine::names::{OrbId, TreePath};
use orbiter_engine::plan::Goal;
use orbiter_engine::state::StoredState;
use serde_json::{Value, json};

use super::encryption::EncryptionKeys;
use super::{ControlPlaneHardening, HardenedSince, api_server, kubelet};
use crate::kubeadm::changes::{SettingsChanges, SettingsGroup, dropped_guard};
use crate::kubeadm::config::ClusterConfig;
use crate::kubeadm::plan::coredns::dns_pod_to_move;
use crate::kubeadm::plan::decide;
use crate::kubeadm::plan::hardening::{HardeningTask, HardeningWait, next_task};
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::render::NodeRenderer;
use crate::kubeadm::spec::PodSecurityLevel;
use crate::kubeadm::state::{ClusterState, HostProbe, Install};
use crate::kubeadm::tests::simulator::Simulator;
use crate::kubeadm::tests::{config, facts, record};

fn with_spec(kubeadm: Value, kubelet: Value) -> ClusterConfig {
    let [kubeadm, kubelet] = [kubeadm, kubelet].map(|settings| settings.as_object().cloned().unwrap());
    ClusterConfig { kubeadm, kubelet, ..config(1, 1, false) }
}

fn created(config: &ClusterConfig) -> ClusterConfig {
    config.hardened_with(Some(HardenedSince::Creation), Some(EncryptionKeys::generate().activated()))
}

fn rendered(config: &ClusterConfig, group: SettingsGroup) -> Vec<String> {
    let record = record();
    let renderer = NodeRenderer::new(config, &record, config.version, &Facts::default());
    renderer.files_of(group, NodeRole::ControlPlane).into_iter().map(|file| file.text).collect()
}

fn api_server(config: &ClusterConfig) -> Value {
    serde_saphyr::from_str::<Value>(&rendered(config, SettingsGroup::Kubeadm)[0]).unwrap()["apiServer"].clone()
}

fn flags(config: &ClusterConfig, prefix: &str) -> Vec<String> {
    let all = api_server(config)["extraArgs"].as_array().cloned().unwrap_or_default();
    let all = all.iter().map(|it| format!("{}={}", it["name"].as_str().unwrap(), it["value"].as_str().unwrap()));
    all.filter(|flag| flag.starts_with(prefix)).collect()
}

fn arguments(flags: &[(&str, &str)]) -> Value {
    json!({"apiServer": {"extraArgs": Vec::from_iter(flags.iter().map(|(name, value)| json!({"name": name, "value": value})))}})
}

#[test]
fn keys_come_back_from_their_file_and_only_an_active_one_goes_ahead_of_clear_text() {
    let (first, second) = (EncryptionKeys::generate(), EncryptionKeys::generate());
    let writer = |keys: &EncryptionKeys| {
        let file = keys.configuration(keys.active());
        assert_eq!(EncryptionKeys::parse(file.expose()).as_ref(), Some(keys));
        let file: Value = serde_json::from_slice(file.expose()).unwrap();
        file["resources"][0]["providers"][0]["secretbox"]["keys"][0]["name"].as_str().map(str::to_owned)
    };
    assert_eq!(writer(&first), None);
    let both = first.clone().activated().with(&second.clone().activated());
    assert_eq!((writer(&both), both.names().len()), (first.names().pop(), 2));
    assert_eq!(writer(&both.clone().activating(&second.names()[0])), second.names().pop());
    assert!(both.contains(&second) && !first.contains(&both));

    let (mut stored, path) = (StoredState::new(OrbId::random()), TreePath::root());
    [&first.clone().activated(), &second.activated(), &first].iter().for_each(|keys| keys.add_to(&mut stored, &path));
    assert_eq!(EncryptionKeys::stored(&stored, &path).unwrap(), Some(both));
    assert_eq!(EncryptionKeys::parse(br#"{"resources": [{"providers": [{"secretbox": {"keys": []}}]}]}"#), None);
}

#[test]
fn a_cluster_without_the_defaults_has_only_the_specs_settings() {
    let mut config = config(1, 1, false);
    config.hardening.wanted = Some(false);
    let config = config.hardened_with(Some(HardenedSince::Creation), None);
    assert_eq!(
        (api_server(&config), &rendered(&config, SettingsGroup::Kubeadm)[1..]),
        (Value::Null, &[String::new()][..])
    );
    assert_eq!(rendered(&config, SettingsGroup::Kubelet)[0].lines().count(), 2);
    assert_eq!(
        [SettingsGroup::Kubeadm, SettingsGroup::Kubelet].map(|it| it.value(&config).unwrap()),
        [json!({}), json!({})]
    );
}

#[test]
fn flags_of_the_spec_replace_the_defaults_and_an_audit_policy_replaces_all_of_its_kind() {
    let own = [("audit-log-maxage", "7"), ("encryption-provider-config", "/etc/own.yaml"), ("profiling", "true")];
    let config = created(&with_spec(arguments(&own), json!({})));
    for (name, value) in own {
        assert_eq!(flags(&config, name), [format!("{name}={value}")]);
    }
    assert_eq!(flags(&config, "audit-").len(), 6);
    let config = created(&with_spec(arguments(&[("audit-policy-file", "/etc/own.yaml")]), json!({})));
    assert_eq!(flags(&config, "audit-"), ["audit-policy-file=/etc/own.yaml"]);
    assert_eq!(api_server(&config)["extraVolumes"].as_array().unwrap().len(), 1);
}

#[test]
fn the_defaults_are_told_from_the_specs_settings_when_a_detached_cluster_is_imported() {
    let own = arguments(&[("audit-policy-file", "/etc/own.yaml"), ("audit-log-maxage", "30")]);
    let (hardening, mut cluster) = (created(&config(1, 1, false)).hardening.control_plane, own.clone());
    api_server::add_defaults(&mut cluster, &hardening);
    api_server::remove_defaults(&mut cluster, &hardening);
    assert_eq!(cluster["apiServer"]["extraArgs"], own["apiServer"]["extraArgs"]);
    assert_eq!([&cluster["apiServer"]["extraVolumes"], &cluster["scheduler"]["extraArgs"]], [&json!([]); 2]);
    let mut settings = kubelet::defaults(&Default::default(), Some(8 << 20)).as_object().cloned().unwrap();
    kubelet::remove_defaults(&mut settings);
    assert!(settings.is_empty());
}

#[test]
fn the_reserve_follows_the_machines_size_unless_the_spec_has_one() {
    let reserved =
        |gib: u64| kubelet::defaults(&Default::default(), Some((gib << 20) * 96 / 100))["systemReserved"].clone();
    assert_eq!(
        [1, 2, 4, 8, 16, 64].map(|gib| reserved(gib)["memory"].clone()),
        ["192Mi", "512Mi", "512Mi", "1Gi", "1Gi", "2Gi"]
    );
    let config = created(&with_spec(json!({}), json!({"kubeReserved": {"cpu": "1"}, "serverTLSBootstrap": true})));
    let file = &rendered(&config, SettingsGroup::Kubelet)[0];
    assert!(!file.contains("systemReserved") && !file.contains("tlsCertFile"), "{file}");
    assert_eq!(flags(&config, "kubelet-certificate-authority"), [""; 0]);
}

#[test]
fn kubelets_are_not_verified_if_one_pool_has_certificates_of_its_own() {
    let mut config = config(1, 1, false);
    assert_eq!(flags(&created(&config), "kubelet-certificate-authority").len(), 1);
    config.pool_kubelets.insert("dc/w".to_owned(), json!({"tlsCertFile": "/own.pem"}).as_object().cloned().unwrap());
    assert_eq!(flags(&created(&config), "kubelet-certificate-authority"), [""; 0]);
}

#[test]
fn neither_an_earlier_value_nor_the_spec_takes_an_active_key_away() {
    let mut config = created(&config(1, 1, false));
    let (keys, active) = (config.hardening.encryption.clone(), config.hardening.control_plane.active_key.clone());
    config.hardening.set_control_plane(ControlPlaneHardening::default());
    assert_eq!(flags(&config, "encryption-provider-config").len(), 1);
    config.hardening.set_control_plane(ControlPlaneHardening { active_key: Some("gone".into()), ..Default::default() });
    assert_eq!(config.hardening.control_plane.active_key, active);
    config.hardening.wanted = Some(false);
    assert_eq!(flags(&config.hardened_with(Some(HardenedSince::Later), keys), "").len(), 1);
}

#[test]
fn deleting_a_flag_of_ones_own_or_a_level_is_refused_although_a_default_would_follow() {
    let value = |config: &ClusterConfig| SettingsGroup::Kubeadm.value(&created(config)).unwrap();
    let (plain, own) = (config(1, 1, false), with_spec(arguments(&[("encryption-provider-config", "/a")]), json!({})));
    assert_eq!(dropped_guard(&value(&own), &value(&plain)), Some("encryption-provider-config"));
    let mut strict = plain.clone();
    strict.hardening.control_plane.pod_security = Some(PodSecurityLevel::Restricted);
    assert_eq!(dropped_guard(&value(&strict), &value(&plain)), Some("podSecurity"));
    assert_eq!(dropped_guard(&value(&plain), &value(&strict)), None);
}

#[test]
fn the_kubelets_ca_may_be_deleted_only_where_the_default_follows() {
    let dropped = |file: &str, since| {
        let own = with_spec(arguments(&[(api_server::KUBELET_CA_FLAG, file)]), json!({}));
        let old = SettingsGroup::Kubeadm.value(&own.hardened_with(Some(since), None)).unwrap();
        SettingsGroup::Kubeadm.dropped_guard(&old, &config(1, 1, false).hardened_with(Some(since), None))
    };
    assert_eq!(dropped("/ca.crt", HardenedSince::Later), Some(api_server::KUBELET_CA_FLAG));
    assert_eq!((dropped("/ca.crt", HardenedSince::Creation), dropped("", HardenedSince::Later)), (None, None));
}

#[test]
fn a_machine_that_writes_with_an_unknown_key_is_noticed() {
    let config = created(&config(1, 1, false));
    let file = &rendered(&config, SettingsGroup::Kubeadm)[1];
    let probed: String = file.lines().map(|line| format!("{}:{line}\n", api_server::HARDENING_FILE)).collect();
    let facts = facts(&format!("{probed}clock:1"));
    let lacks = |config: &ClusterConfig| config.hardening.lacks_key_of(NodeProbe::of(&facts).unwrap().hardening());
    assert_eq!([&config, &created(&config), &config.hardened_with(None, None)].map(lacks), [false, true, true]);
}

type Next = Result<Option<HardeningTask>, HardeningWait>;

fn next(sim: &Simulator, edit: impl FnOnce(&mut ClusterState)) -> Next {
    let mut state = sim.state();
    edit(&mut state);
    next_task(&sim.config, &state, &decide(&sim.config, &state, Goal::Present))
}

fn second_control_plane(state: &mut ClusterState) -> &mut Install {
    let mut installs = state.machines.iter_mut().filter_map(|machine| machine.host_mut().install.as_mut());
    installs.nth(1).filter(|install| install.is_control_plane()).unwrap()
}

/// Puts a phase on the state branch. The simulator's machines do not model the defaults, so they have it at once.
fn enter(sim: &mut Simulator, keys: &EncryptionKeys) {
    sim.record.as_mut().unwrap().hardened = Some(HardenedSince::Later);
    sim.config = sim.config.hardened_with(Some(HardenedSince::Later), Some(keys.clone()));
    sim.unrelated_commits += 1;
}

#[test]
fn each_phase_waits_until_every_control_plane_has_the_last_one_for_good() {
    let (mut sim, keys) = (Simulator::running(3, 1, false), EncryptionKeys::generate());
    let name = keys.names().remove(0);
    let obstacles: [fn(&mut ClusterState); 6] = [
        |state| _ = second_control_plane(state).differs.insert(SettingsGroup::Kubeadm),
        |state| second_control_plane(state).unfinished = true,
        |state| second_control_plane(state).serves_api = false,
        |state| state.machines[1].probe_result = HostProbe::Lost,
        |state| state.machines[1].busy = true,
        |state| state.api.as_mut().unwrap().published.as_mut().unwrap().settings_differ = true,
    ];
    let assert_next = |sim: &Simulator, task| {
        assert_eq!(next(sim, |_| {}), Ok(Some(task)));
        obstacles.iter().for_each(|obstacle| assert!(next(sim, obstacle).is_err()));
    };
    assert_next(&sim, HardeningTask::Begin { with_key: true });
    let without_last_good = SettingsChanges::new(&sim.config, &StoredState::new(OrbId::random()), sim.now);
    assert_eq!(next(&sim, |state| state.changes = without_last_good), Err(HardeningWait::NodesNotCurrent));

    enter(&mut sim, &keys);
    assert_eq!(next(&sim, |_| {}), Err(HardeningWait::KeyNotEverywhere), "an undo could still take the key away");
    sim.stall();
    assert_next(&sim, HardeningTask::ActivateKey(name.clone()));

    enter(&mut sim, &keys.activated());
    assert_eq!(next(&sim, |_| {}), Err(HardeningWait::KeyNotActiveEverywhere));
    sim.stall();
    assert_next(&sim, HardeningTask::RewriteSecrets(name.clone()));
    sim.api.secrets_encrypted_with = Some(name);
    assert_eq!(next(&sim, |_| {}), Ok(None));
}

#[test]
fn an_imported_cluster_waits_for_the_spec_and_one_with_its_own_encryption_gets_no_key() {
    let mut sim = Simulator::new(0, 1, 0, false);
    sim.config.kubeadm = arguments(&[("encryption-provider-config", "/a")]).as_object().cloned().unwrap();
    sim.converge();
    sim.record.as_mut().unwrap().init_machine = "unknown".parse().unwrap();
    assert_eq!(next(&sim, |_| {}), Ok(None));
    sim.config.hardening.wanted = Some(true);
    assert_eq!(next(&sim, |_| {}), Ok(Some(HardeningTask::Begin { with_key: false })));
    (sim.record.as_mut().unwrap().hardened, sim.config.hardening.wanted) = (Some(HardenedSince::Later), None);
    assert_eq!(next(&sim, |_| {}), Ok(None));
    assert!(sim.config.hardening.is_wanted(sim.record.as_ref().unwrap()), "deleting the key takes nothing away");
}

#[test]
fn a_dns_pod_moves_only_if_it_can_land_elsewhere_and_the_other_is_ready() {
    let sim = Simulator::running(1, 1, false);
    let moves = |edit: fn(&mut ClusterState)| {
        let mut state = sim.state();
        let api = state.api.as_mut().unwrap();
        api.is_dns_spread_by_scheduler = true;
        api.pods.retain(|pod| pod.component == "kube-dns");
        api.pods[1].node = api.pods[0].node.clone();
        edit(&mut state);
        dns_pod_to_move(&state, &decide(&sim.config, &state, Goal::Present)).is_some()
    };
    assert!(moves(|_| {}));
    assert!(moves(|state| {
        let taint = ("node.kubernetes.io/not-ready".into(), "NoExecute".into());
        state.api.as_mut().unwrap().nodes[1].taints.insert(taint, String::new());
    }));
    let obstacles: [fn(&mut ClusterState); 6] = [
        |state| state.machines.iter_mut().for_each(|machine| machine.destroy = true),
        |state| state.api.as_mut().unwrap().pods[1].node = Some("other".to_owned()),
        |state| state.api.as_mut().unwrap().pods[0].trouble = Some("starting".to_owned()),
        |state| state.api.as_mut().unwrap().is_dns_spread_by_scheduler = false,
        |state| state.api.as_mut().unwrap().nodes[1].not_ready = Some(Default::default()),
        |state| {
            _ = state.api.as_mut().unwrap().nodes[1].taints.insert(("gpu".into(), "NoSchedule".into()), String::new())
        },
    ];
    assert_eq!(obstacles.map(moves), [false; 6]);
}

#[test]
fn a_dns_pod_that_is_ending_is_awaited_until_two_nodes_serve() {
    let sim = Simulator::running(1, 1, false);
    let waits = |successor: Option<&str>, are_together: bool| {
        let mut state = sim.state();
        let pods = &mut state.api.as_mut().unwrap().pods;
        let mut dns: Vec<_> = pods.iter_mut().filter(|pod| pod.component == "kube-dns").collect();
        dns[0].trouble = successor.map(str::to_owned);
        if are_together {
            dns[1].node = dns[0].node.clone();
        }
        let mut old = dns[0].clone();
        (old.name, old.trouble) = ("old".to_owned(), Some("terminating".to_owned()));
        pods.push(old);
        decide(&sim.config, &state, Goal::Present).waiting.len()
    };
    assert_eq!([waits(None, false), waits(Some("starting"), false), waits(None, true)], [0, 1, 1]);
}
