//! Hostile text in what is written for a node, and in what is read from it.

use std::process::Command;

use orbiter_artifacts::NodeRole;
use orbiter_testkit::hostile::{self, SHELLS, for_all, run_script};
use orbiter_testkit::project::finish;
use proptest::collection::btree_map;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{config, facts, record};
use crate::kubeadm::other_firewalls;
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::render::NodeRenderer;
use crate::kubeadm::settings;
use crate::kubeadm::state::Routes;

const PROBED: &str = r#"member:yes
/var/lib/orbiter/kubernetes/member:NODE=cp1.example.org
/var/lib/orbiter/kubernetes/member:MACHINE=0b
/var/lib/orbiter/kubernetes/member:ROLE=worker
/var/lib/orbiter/kubernetes/member:ADDRESS=192.0.2.5
/var/lib/orbiter/kubernetes/member:NODE_IP=192.0.2.5,2001:db8::5
/var/lib/orbiter/kubernetes/touched:900
/var/lib/orbiter/kubernetes/network.sh:address=192.0.2.5
/var/lib/orbiter/kubernetes/network.sh:mtu=1500
/var/lib/orbiter/kubernetes/network.sh:tunnels=''
/var/lib/orbiter/kubernetes/network.sh:own=10.244.0.0/24
/var/lib/orbiter/kubernetes/network.sh:routes='10.244.1.0/24=192.0.2.6'
/opt/orbiter/kubernetes/v1.34.3/delivered:id
/etc/kubernetes/admin.conf:    client-certificate-data: AAAA
route:10.244.1.0/24
address:2: eth0 inet 192.0.2.5/24 scope global
address:2: eth0 inet6 2001:db8::5/64 scope global
ufw: allow tcp 80,2379:2380 0.0.0.0/0 any 192.0.2.0/24 in
firewalld:public (active)
firewalld:  ports: 2379-2380/tcp
check:http://127.0.0.1:10248/healthz 200 0
etcd:{"members":[{"ID":"7","peerURLs":["https://192.0.2.5:2380"]}]}
clock:1000"#;

#[test]
fn a_garbled_probe_is_read_without_a_panic() {
    for_all(1000, hostile::mutated(PROBED), |probed| {
        let facts = facts(&String::from_utf8_lossy(&probed));
        let Some(probe) = NodeProbe::of(&facts) else { return };
        let _ = (probe.identity(), probe.seconds_untouched(), probe.deliveries().count(), probe.certificates());
        let _ = (probe.second_address("192.0.2.5".parse().unwrap()), probe.unhealthy(NodeRole::ControlPlane));
        let _ = (probe.etcd_members(), other_firewalls::notices(&probe, NodeRole::ControlPlane, 6443));
        assert!(Routes::observed(&probe).is_none_or(|routes| routes.direct.len() <= probe.lines("route").len()));
    });
}

/// The file is the kubelet unit's environment, and scripts source it.
#[test]
fn a_members_file_that_is_written_again_holds_nothing_for_sh_or_systemd_to_interpret() {
    let (record, config) = (record(), config(1, 1, false));
    let renderer = NodeRenderer::new(&config, &record, config.version, &facts(PROBED));
    let rewritten = |probed: &str| Some(renderer.member_file(&NodeProbe::of(&facts(probed))?.identity()?));
    assert!(rewritten(PROBED).unwrap().starts_with("NODE=cp1.example.org\n"));
    let values = ["cp1.example.org", "0b", "worker", "192.0.2.5", "2001:db8::5"];
    let edits = proptest::sample::select(values.to_vec()).prop_flat_map(|valid| (Just(valid), hostile::near(valid)));
    for_all(200, edits, |(valid, value)| {
        let Some(file) = rewritten(&PROBED.replace(valid, &value)) else { return };
        assert!(file.chars().all(|c| c.is_ascii_alphanumeric() || "\n=_.,:-[]".contains(c)), "{file}");
        let listing = "for name in NODE MACHINE ROLE ADDRESS URL_HOST NODE_IP API_PORT; do
            printf '%s=' $name; printenv $name; done";
        assert_eq!(run_script(SHELLS[0], &format!("set -a\n{file}{listing}"), b"").stdout, file);
    });
}

/// kubectl reads YAML with the library that kubeadm and the kubelet use. `config view` asks no server.
#[test]
fn kubernetes_reads_any_setting_as_it_was_written() {
    for_all(3, btree_map(hostile::text(), hostile::text(), 100..200), |settings| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let extensions =
            json!([{"name": "settings", "extension": {"map": settings, "list": Vec::from_iter(settings.keys())}}]);
        std::fs::write(&file, settings::yaml(&json!({"apiVersion": "v1", "kind": "Config", "extensions": extensions})))
            .unwrap();
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["config", "view", "--output=json", "--kubeconfig"]).arg(file.path());
        let read: Value = finish(&mut kubectl, b"").exits(0).json();
        assert_eq!(read["extensions"], extensions);
    });
}
