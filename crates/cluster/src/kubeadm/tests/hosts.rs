//! Host checks, and the reading and writing of what is on hosts.

use jiff::Timestamp;
use orbiter_artifacts::{EtcdVersion, NodeRole};
use orbiter_engine::model::{Facts, MachineHealth};

use super::simulator::Simulator;
use super::{config, facts, record};
use crate::kubeadm::checks::JoinCandidate;
use crate::kubeadm::corefile::fit_corefile;
use crate::kubeadm::desired_host::{has_yet_to_join, is_undecided};
use crate::kubeadm::other_firewalls;
use crate::kubeadm::probe::NodeProbe;
use crate::kubeadm::render::NodeRenderer;
use crate::kubeadm::settings::etcd_in;
use crate::kubeadm::state::{HostProbe, InstallPhase, Unfit};

fn debian(probed: &str) -> Facts {
    Facts {
        os: [("ID", "debian"), ("VERSION_ID", "12")].map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
        architecture: "x86_64".to_owned(),
        systemd: true,
        addresses: vec!["192.0.2.5/24".parse().unwrap()],
        ..facts(&format!("{probed}\nclock:1000\n/proc/swaps:Filename Type"))
    }
}

fn system(id: &str, version: &str) -> Facts {
    let os = [("ID", id), ("VERSION_ID", version)].map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    Facts { os, ..debian("") }
}

fn check(facts: &Facts, role: NodeRole) -> Result<(), Unfit> {
    let candidate =
        JoinCandidate { address: "192.0.2.5".parse().ok(), facts, probe: &NodeProbe::of(facts).unwrap(), role };
    candidate.check(&config(1, 1, false), 6443, Timestamp::from_second(1000).unwrap())
}

#[test]
fn an_unfit_host_is_refused_with_its_cause() {
    let networks =
        |all: &[&str]| Facts { addresses: all.iter().map(|own| own.parse().unwrap()).collect(), ..debian("") };
    let cases = [
        (Facts { os: [("ID".to_owned(), "alpine".to_owned())].into(), ..debian("") }, "it runs alpine;"),
        (Facts { systemd: false, ..debian("") }, "systemd does not run"),
        (Facts { architecture: "riscv64".to_owned(), ..debian("") }, "no Kubernetes programs for riscv64"),
        (debian("port:0016\nport:192B"), "port 6443 is in use"),
        (debian("docker:containerd.io"), "Docker's package containerd.io"),
        (debian("cpus:1"), "it has 1 CPU"),
        (debian("memory-kib:1000000"), "it has 976 MiB of memory"),
        (debian("free-kib:2000000"), "less than 2 GiB free"),
        (debian("clock:700"), "its clock is 300 s off"),
        (debian("no-module:br_netfilter"), "install kernel-modules-extra"),
        (system("rocky", "8.10"), "it runs rocky 8.10;"),
        (debian("/var/lib/orbiter/kubernetes/claim:CLUSTER=other"), "belongs to the cluster other"),
        (debian("foreign:/var/lib/etcd/member"), "as /var/lib/etcd/member shows"),
        (networks(&["192.0.2.5/24", "10.100.0.7/16"]), "10.100.0.0/16 overlaps serviceCidr"),
        (networks(&["192.0.2.6/24"]), "192.0.2.5 is not one of its own addresses"),
    ];
    for (facts, cause) in cases {
        let said = check(&facts, NodeRole::ControlPlane).unwrap_err().to_string();
        assert!(said.contains(cause), "{said}");
    }
}

#[test]
fn what_does_not_concern_a_host_is_no_obstacle() {
    assert_eq!(check(&debian("/proc/self/uid_map:  0  0 4294967295"), NodeRole::ControlPlane), Ok(()));
    assert_eq!(check(&debian("port:192B\ncpus:1\nmemory-kib:1000000"), NodeRole::Worker), Ok(()));
    assert_eq!(check(&debian("cpus:2\nmemory-kib:1740800\nfree-kib:"), NodeRole::ControlPlane), Ok(()));
    assert_eq!(check(&debian("free-kib:3000000"), NodeRole::Worker), Ok(()));
    for (id, version) in [("rocky", "9.6"), ("almalinux", "10.0"), ("rhel", "10.1"), ("ubuntu", "26.04")] {
        assert_eq!(check(&system(id, version), NodeRole::Worker), Ok(()));
    }
    assert_eq!(check(&debian("docker:containerd.io\nforeign:/a"), NodeRole::Worker), Err(Unfit::Foreign("/a".into())));
    let in_user_namespace = debian("/proc/self/uid_map: 0 100000 65536\nfree-kib:1");
    assert_eq!(check(&in_user_namespace, NodeRole::Worker), Ok(()));
}

#[test]
fn a_slow_health_check_is_unknown_and_a_refused_one_is_down() {
    use MachineHealth::{Down, Healthy, Unknown};
    let etcd = |answer| {
        NodeProbe::of(&debian(&format!("check:http://127.0.0.1:2381/health {answer}"))).unwrap().health("etcd")
    };
    assert_eq!(["200 0", "503 0", "000 7", "000 28", ""].map(etcd), [Healthy, Down, Down, Unknown, Unknown]);
}

#[test]
fn the_corefile_loses_only_what_cannot_work_and_gets_it_back() {
    let corefile =
        ".:53 {\n  forward . /etc/resolv.conf {\n    max_concurrent 9\n  }\n  cache {\n    disable denial x\n  }\n}\n";
    let fitted = fit_corefile(corefile, &["disable"], false);
    let active: Vec<_> = fitted.lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(active, [".:53 {", "  cache {", "  }", "}"]);
    assert_eq!(fit_corefile(&fitted, &["disable"], false), fitted);
    assert_eq!(fit_corefile(&fitted, &[], true), corefile);
}

#[test]
fn a_probe_that_was_cut_short_is_not_a_blank_machine() {
    assert!(NodeProbe::of(&facts("/proc/swaps:Filename")).is_none());
    assert!(NodeProbe::of(&facts("member:yes\nclock:1")).is_none());
}

#[test]
fn dual_stack_takes_the_lasting_address_of_the_same_interface() {
    let first =
        "address:2: eth0 inet6 2001:db8:1::1/64 scope global\naddress:3: eth1 inet 192.0.2.5/24 scope global eth1";
    let more = "\naddress:3: eth1 inet6 2001:db8::a/64 scope global temporary dynamic
address:3: eth1 inet6 2001:db8::b/128 scope global\naddress:3: eth1 inet6 2001:db8::5/64 scope global";
    let (mut config, address) = (config(1, 1, false), "192.0.2.5".parse().unwrap());
    config.pod_cidr = "10.244.0.0/16,fd00::/56".parse().unwrap();
    let check = |probed: &str| {
        let facts = debian(probed);
        let probe = NodeProbe::of(&facts).unwrap();
        let candidate = JoinCandidate { address: Some(address), facts: &facts, probe: &probe, role: NodeRole::Worker };
        candidate.check(&config, 6443, Timestamp::from_second(1000).unwrap()).map(|()| probe.second_address(address))
    };
    assert_eq!(check(first), Err(Unfit::NoSecondAddress(address)));
    assert_eq!(check(&format!("{first}{more}")), Ok("2001:db8::5".parse().ok()));
    assert_eq!(check(&format!("{first}{more}\nadvertised:eth0")), Err(Unfit::Advertised("eth0".to_owned())));
}

#[test]
fn ufw_and_firewalld_are_reported_with_the_ports_that_they_keep_shut() {
    let shut = |probed: &str, role| {
        let notices = other_firewalls::notices(&NodeProbe::of(&debian(probed)).unwrap(), role, 6443).concat();
        notices.split(';').next().unwrap().replace("would block the cluster on ", "")
    };
    let ufw = "ufw:on\nufw: allow tcp 22 0.0.0.0/0 any 0.0.0.0/0 in\nufw: allow udp 6443 0.0.0.0/0 any 0.0.0.0/0 in
ufw: allow any any 0.0.0.0/0 any 0.0.0.0/0 out\nufw: allow tcp 80,2379:2380 0.0.0.0/0 any 192.0.2.0/24 in";
    assert_eq!(shut(ufw, NodeRole::ControlPlane), "ufw TCP 6443, 10250");
    assert_eq!(shut(&format!("{ufw}\nufw: allow any any 0.0.0.0/0 any 192.0.2.0/24 in"), NodeRole::ControlPlane), "");
    let zones = "firewalld:public (active)\nfirewalld:  target: default\nfirewalld:  services: ssh kubelet
firewalld:  ports: 2379-2380/tcp 6443/udp\nfirewalld:trusted\nfirewalld:  target: ACCEPT";
    assert_eq!([NodeRole::ControlPlane, NodeRole::Worker].map(|role| shut(zones, role)), ["firewalld TCP 6443", ""]);
    assert_eq!(shut(&zones.replace("trusted", "trusted (active)"), NodeRole::ControlPlane), "");
    let tunnels = format!("{zones}\n/var/lib/orbiter/kubernetes/network.sh:tunnels='10.244.1.0/24=192.0.2.6'");
    assert!(shut(&tunnels, NodeRole::Worker).ends_with("UDP 8472"));
    assert_eq!(shut(&tunnels.replace("6443/udp", "8472/udp"), NodeRole::Worker), "");
    assert_eq!(shut("", NodeRole::ControlPlane), "");
}

#[test]
fn a_node_that_is_probed_only_in_part_keeps_its_files() {
    let mut machine = Simulator::running(1, 0, false).state().machines.remove(0);
    let own = machine.install().unwrap().identity.address;
    for (networks, is_unknown) in [(vec![own.into()], false), (Vec::new(), true)] {
        machine.host_mut().networks = networks;
        assert_eq!([is_undecided(&machine, true), is_undecided(&machine, false)], [is_unknown, false]);
    }
    machine.probe_result = HostProbe::Awaited;
    assert!(is_undecided(&machine, false));
}

#[test]
fn a_machine_whose_join_was_cut_short_has_yet_to_join() {
    let mut machine = Simulator::running(1, 0, false).state().machines.remove(0);
    let host = machine.host_mut();
    assert!(!has_yet_to_join(host));
    host.install.as_mut().unwrap().phase = InstallPhase::Joining;
    assert!(has_yet_to_join(host));
    host.install = None;
    assert!(has_yet_to_join(host));
}

#[test]
fn containerds_version_is_read_from_any_build() {
    for (line, version) in [
        ("containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+b1", Some("1.6.20")),
        ("containerd containerd.io v2.1.5 fcd43222", Some("2.1.5")),
        ("containerd github.com/containerd/containerd/v2 2.2.1 ", Some("2.2.1")),
        ("containerd github.com/containerd/containerd  ", None),
    ] {
        let read = NodeProbe::of(&debian(&format!("containerd:{line}"))).unwrap().containerd();
        assert_eq!(read.map(|it| it.to_string()).as_deref(), version);
    }
}

#[test]
fn a_version_with_a_collected_image_is_not_delivered() {
    let both = "/opt/orbiter/kubernetes/v1.33.4/delivered:a\n/opt/orbiter/kubernetes/v1.34.3/delivered:b";
    let facts = debian(&format!("{both}\ncollected:v1.34.3"));
    assert_eq!(Vec::from_iter(NodeProbe::of(&facts).unwrap().deliveries().map(|(_, id)| id)), ["a"]);
}

#[test]
fn the_etcd_that_a_control_plane_has_is_read_back_and_its_manifest_counts_most() {
    let (config, record, old) = (config(1, 1, false), record(), EtcdVersion::observed("3.5.16"));
    let renderer = NodeRenderer::new(&config, &record, config.version, &debian("")).with_etcd(old);
    assert_eq!(etcd_in(&renderer.published()), old);
    let file = renderer.control_plane();
    let written = file.text.lines().map(|line| format!("{}:{line}", file.path)).collect::<Vec<_>>().join("\n");
    let facts = [debian(&written), debian(&format!("{written}\netcd-image:registry.k8s.io/etcd:3.5.24-0"))];
    let [own, adopted] = facts.each_ref().map(|facts| NodeProbe::of(facts).unwrap());
    assert_eq!([own.etcd_version(), adopted.etcd_in_settings()], [old; 2]);
    assert_eq!(adopted.etcd_version(), EtcdVersion::observed("3.5.24"));
}
