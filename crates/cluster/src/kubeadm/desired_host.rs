//! What nodes need from the hosts stage: packages, kernel settings, and the files for their proxy and registries.

use std::net::IpAddr;

use ipnet::IpNet;
use orbiter_engine::model::{DesiredFile, DesiredHost, Facts, FactsRequest};
use orbiter_engine::secret::Content;

use super::changes::SettingsGroup;
use super::config::ClusterConfig;
use super::observe::RoundContext;
use super::probe::NodeProbe;
use super::ranges::host_of;
use super::state::{ClusterState, InstallPhase, ObservedMachine, ProbedHost};

const DEBIAN_PACKAGES: [&str; 5] = ["conntrack", "curl", "iproute2", "iptables", "nftables"];
/// curl is left out: rpm depends on it, and its package may be `curl` or `curl-minimal`, which conflict.
const RED_HAT_PACKAGES: [&str; 6] = ["conntrack-tools", "diffutils", "iproute", "iptables-nft", "nftables", "tar"];
const NETWORK_MANAGER_FILE: (&str, &str) =
    ("/etc/NetworkManager/conf.d/orbiter-kubernetes.conf", include_str!("files/network-manager.conf"));
/// The files of a machine that has its own kernel, and so is not in a user namespace.
const KERNEL_FILES: [(&str, &str); 2] = [
    ("/etc/modules-load.d/orbiter-kubernetes.conf", "br_netfilter\noverlay\n"),
    // Without this, a restart of systemd-networkd would delete the routes to pods.
    ("/etc/systemd/networkd.conf.d/orbiter-kubernetes.conf", "[Network]\nManageForeignRoutes=no\n"),
];
const FORWARDING: [&str; 2] = ["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"];
/// `scripts/egress.sh` notices a change of this file.
const PROXY_FILE: &str = "/etc/orbiter/containerd.env";
const DROP_IN: (&str, &str) =
    ("/etc/systemd/system/containerd.service.d/orbiter-egress.conf", include_str!("files/containerd-egress.conf"));

pub fn facts_request(config: &ClusterConfig) -> FactsRequest {
    let own = KERNEL_FILES
        .map(|(path, _)| path)
        .into_iter()
        .chain([PROXY_FILE, DROP_IN.0, NETWORK_MANAGER_FILE.0])
        .map(str::to_owned);
    FactsRequest {
        packages: DEBIAN_PACKAGES.into_iter().chain(RED_HAT_PACKAGES).map(str::to_owned).collect(),
        unread_files: own.chain(config.registry_files.keys().cloned()).collect(),
        sysctl: FORWARDING.map(str::to_owned).into(),
        addresses: true,
        ..FactsRequest::default()
    }
}

/// Whether the machine's files cannot be decided yet, as its probe was cut short or an interface is not up. Files
/// that were wrong even for a moment would restart the node.
pub fn is_undecided(machine: &ObservedMachine, has_proxy: bool) -> bool {
    let Some(host) = machine.host() else { return true };
    let is_missing = |address: IpAddr| !host.networks.iter().any(|own| own.addr() == address);
    has_proxy && host.install.is_some() && addresses(machine, host).into_iter().flatten().any(is_missing)
}

/// A join that was cut short may be run again from its start.
pub fn has_yet_to_join(host: &ProbedHost) -> bool {
    host.install.as_ref().is_none_or(|install| install.phase == InstallPhase::Joining)
}

/// A member keeps the addresses that it joined with, whichever address SSH uses now.
fn addresses(machine: &ObservedMachine, host: &ProbedHost) -> [Option<IpAddr>; 2] {
    [host.install.as_ref().map(|install| install.identity.address).or(machine.address), host.second_address]
}

pub fn of(round: &RoundContext<'_>, state: &ClusterState, machine: &ObservedMachine, host: &ProbedHost) -> DesiredHost {
    let (config, plain) = (round.config, |text: &str| DesiredFile::new(Content::plain(text)));
    let facts = round.facts(&machine.name);
    let packages: &[&str] = if facts.is_some_and(Facts::is_red_hat) { &RED_HAT_PACKAGES } else { &DEBIAN_PACKAGES };
    let probe = facts.and_then(NodeProbe::of);
    let has = |key: &str| probe.as_ref().is_some_and(|probe| probe.first(key).is_some());
    let kernel = KERNEL_FILES.into_iter().filter(|_| !host.user_namespace);
    let kernel = kernel.chain(has("network-manager").then_some(NETWORK_MANAGER_FILE));
    let kernel = kernel.map(|(path, text)| (path, plain(text)));
    let proxy = config.egress.proxy_url().and_then(|_| proxy_file(round, state, machine, host));
    // The drop-in outlasts the tree's proxy and CAs for as long as the node uses them, or an undo may bring them back.
    // If their removal has failed, a node that joins gets a member's copy, and needs the drop-in too.
    let may_get_copy = has_yet_to_join(host) && state.changes.failed().contains(&SettingsGroup::Egress);
    let needs_drop_in = proxy.is_some() || config.egress.cas().is_some() || has("egress") || may_get_copy;
    let drop_in = needs_drop_in.then(|| (DROP_IN.0, plain(DROP_IN.1)));
    let files = kernel.chain(drop_in).chain(proxy.map(|file| (PROXY_FILE, file)));
    // containerd reads the registry files at each pull, so a wrong mirror takes effect with no restart.
    let registries =
        config.registry_files.clone().into_iter().map(|(path, file)| (path, DesiredFile { needs_trial: true, ..file }));
    let has_ipv6 = state.record.as_ref().map_or(config.pod_cidr, |record| record.fixed.pod_cidr).has_ipv6();
    DesiredHost {
        packages: packages.iter().map(|package| ((*package).to_owned(), None)).collect(),
        files: files.map(|(path, file)| (path.to_owned(), file)).chain(registries).collect(),
        sysctl: FORWARDING[..=usize::from(has_ipv6)].iter().map(|key| ((*key).to_owned(), "1".to_owned())).collect(),
        ..DesiredHost::default()
    }
}

/// A change of this file restarts the node, so its content does not depend on which machines answer.
fn proxy_file(
    round: &RoundContext<'_>,
    state: &ClusterState,
    machine: &ObservedMachine,
    host: &ProbedHost,
) -> Option<DesiredFile> {
    let listed = state.machines.iter().filter_map(|machine| round.fleet.hosts.get(&machine.name)).filter_map(|host| {
        let address = host.machine.node_address.or_else(|| host.machine.ssh.address.parse::<IpAddr>().ok());
        host.machine.node_network.or(address.map(IpNet::from)).filter(|_| !host.machine.disposable)
    });
    let own = host.networks.iter().filter(|own| addresses(machine, host).contains(&Some(own.addr())));
    let networks: Vec<_> = listed.chain(own.map(IpNet::trunc)).chain(round.config.networks.iter().copied()).collect();
    let endpoint = state.fixed_in_force().and_then(|fixed| fixed.endpoint.as_deref()).map(host_of).map(str::to_owned);
    round.config.egress.clone().bypassing(&networks, round.config.addresses().into_iter().chain(endpoint)).proxy_file()
}
