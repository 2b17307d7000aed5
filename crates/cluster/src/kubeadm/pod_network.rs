//! The files of the built-in pod network: rendering them for a node, and reading back what is in force there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use orbiter_engine::shell::quote;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::managed_file::ManagedFile;
use super::probe::NodeProbe;
use super::ranges::Ranges;
use super::state::Routes;

pub const UNIT: &str = include_str!("files/network.service");
/// Linux's default, which Flannel and Cilium use too. The standard 4789 may carry the machine's own network.
pub const VXLAN_PORT: u16 = 8472;

/// The MAC address of a node's VXLAN interface. It follows from the node's address, so no node has to publish it.
fn mac(node: IpAddr) -> String {
    let hash = Sha256::digest(node.to_string());
    hash[..5].iter().fold("02".to_owned(), |mac, byte| format!("{mac}:{byte:02x}"))
}

fn list(words: impl IntoIterator<Item: ToString>) -> String {
    quote(&words.into_iter().map(|word| word.to_string()).collect::<Vec<_>>().join(" "))
}

/// The policy that lets firewalld forward the pods' traffic. It opens no port of the node.
pub fn firewalld_policy(pods: Ranges) -> String {
    let rules = pods.all().flat_map(|range| {
        let family = if range.addr().is_ipv4() { "ipv4" } else { "ipv6" };
        let rule = |end| format!("  <rule family=\"{family}\"><{end} address=\"{range}\"/><accept/></rule>\n");
        ["source", "destination"].map(rule)
    });
    include_str!("files/firewalld.xml").replace("RULES", &rules.collect::<String>())
}

impl Routes {
    pub fn files(&self, pods: Ranges) -> [ManagedFile; 2] {
        let pairs = |routes: &BTreeMap<IpNet, IpAddr>| list(routes.iter().map(|(range, to)| format!("{range}={to}")));
        let peers: BTreeSet<_> = self.tunnels.values().copied().collect();
        let variables = [
            ("pods", list(pods.all())),
            ("own", list(&self.own)),
            ("address", self.address.to_string()),
            ("mac", mac(self.address)),
            ("port", VXLAN_PORT.to_string()),
            ("mtu", self.mtu.to_string()),
            ("routes", pairs(&self.direct)),
            ("tunnels", pairs(&self.tunnels)),
            ("peers", list(peers.into_iter().map(|peer| format!("{peer}={}", mac(peer))))),
            ("neighbours", list(self.tunnels.iter().map(|(range, peer)| format!("{}={}", range.addr(), mac(*peer))))),
        ];
        let script = variables.map(|(name, value)| format!("{name}={value}\n")).concat();
        let script = script + include_str!("files/network.sh");
        let ranges: Value = self.own.iter().map(|range| json!([{"subnet": range}])).collect();
        let bridge = include_str!("files/bridge.json").replace("\"POD_RANGES\"", &ranges.to_string());
        let bridge = bridge.replace("\"POD_MTU\"", &self.mtu.to_string());
        [
            ManagedFile { path: "/var/lib/orbiter/kubernetes/network.sh", name: "network.sh", text: script },
            ManagedFile { path: "/etc/cni/net.d/10-orbiter.conflist", name: "bridge.json", text: bridge },
        ]
    }

    /// The routes that the node's network script sets up. `None` unless the kernel has them, and their rules.
    pub fn observed(probe: &NodeProbe<'_>) -> Option<Self> {
        let value = |name: &str| Some(probe.variable("network.sh", name)?.trim_matches(['\'', '"']));
        let route = |route: &str| {
            let (range, address) = route.split_once('=')?;
            Some((range.parse().ok()?, address.parse().ok()?))
        };
        let routes = |name| value(name)?.split_whitespace().map(route).collect::<Option<BTreeMap<IpNet, IpAddr>>>();
        let this = Self {
            address: value("address")?.parse().ok()?,
            own: value("own")?.split_whitespace().map(|range| range.parse().ok()).collect::<Option<_>>()?,
            direct: routes("routes")?,
            tunnels: routes("tunnels")?,
            mtu: value("mtu")?.parse().ok()?,
        };
        let live: BTreeSet<IpNet> = probe.lines("route").iter().filter_map(|range| range.parse().ok()).collect();
        let wanted: BTreeSet<IpNet> = this.direct.keys().chain(this.tunnels.keys()).copied().collect();
        let has_rules = ["no-firewalld-policy", "no-pod-rules"].iter().all(|key| probe.first(key).is_none());
        (wanted == live && has_rules).then_some(this)
    }
}
