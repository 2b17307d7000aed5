//! Reads what `scripts/probe.sh` printed. Whatever is missing or garbled reads as absent.

use std::collections::BTreeMap;
use std::net::IpAddr;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use ipnet::IpNet;
use orbiter_artifacts::{Architecture, ContainerdVersion, EtcdVersion, NodeRole, Version};
use orbiter_engine::model::{Facts, MachineHealth};
use serde_json::Value;

use super::dns::is_dns_name;
use super::hardening::ControlPlaneHardening;
use super::hardening::api_server::HARDENING_FILE;
use super::hardening::kubelet::SERVING_CERTIFICATE;
use super::pki::Validity;
use super::settings::etcd_in;
use super::state::{EtcdMember, InstallPhase, MemberIdentity, STATIC_PODS};

pub const SCRIPT_NAME: &str = "kubernetes";
pub const KUBELET_LOG: &str = "journalctl --quiet --no-pager --output cat --unit kubelet --lines 200 | grep -v '^I'";
const STATE: &str = "/var/lib/orbiter/kubernetes";
const LEAVES: [&str; 7] = [
    "apiserver",
    "apiserver-etcd-client",
    "apiserver-kubelet-client",
    "front-proxy-client",
    "etcd/healthcheck-client",
    "etcd/peer",
    "etcd/server",
];
const KUBECONFIGS: [&str; 3] = ["admin.conf", "controller-manager.conf", "scheduler.conf"];
/// Each program, and how the URL of its health check ends.
const CHECKS: [(&str, &str); 5] = [
    ("kubelet", ":10248/healthz"),
    ("etcd", ":2381/health"),
    ("kube-apiserver", "/readyz"),
    ("kube-controller-manager", ":10257/healthz"),
    ("kube-scheduler", ":10259/healthz"),
];

pub struct NodeProbe<'a>(BTreeMap<&'a str, Vec<&'a str>>);

impl<'a> NodeProbe<'a> {
    /// `None` if the script did not run to its end, or could not read what makes the machine a member.
    pub fn of(facts: &'a Facts) -> Option<Self> {
        let mut lines: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (key, value) in facts.scripts.get(SCRIPT_NAME)?.lines().filter_map(|line| line.split_once(':')) {
            lines.entry(key).or_default().push(value);
        }
        let probe = Self(lines);
        let is_readable = probe.first("member").is_none() || probe.lines(&format!("{STATE}/member")).len() > 1;
        (probe.clock().is_some() && is_readable).then_some(probe)
    }

    pub fn lines(&self, key: &str) -> &[&'a str] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn hardening(&self) -> ControlPlaneHardening {
        ControlPlaneHardening::parse(&self.text(HARDENING_FILE))
    }

    pub fn first(&self, key: &str) -> Option<&'a str> {
        self.lines(key).first().copied()
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.first(key)?.trim().parse().ok()
    }

    pub fn text(&self, path: &str) -> String {
        self.lines(path).iter().flat_map(|line| [*line, "\n"]).collect()
    }

    pub fn state(&self, file: &str) -> Option<&'a str> {
        self.first(&format!("{STATE}/{file}"))
    }

    /// A value from a file of `NAME=value` lines in Orbiter's state folder.
    pub fn variable(&self, file: &str, name: &str) -> Option<&'a str> {
        self.lines(&format!("{STATE}/{file}")).iter().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn is_present(&self, path: &str) -> bool {
        self.0.contains_key(path) || self.lines("present").contains(&path)
    }

    pub fn clock(&self) -> Option<i64> {
        self.first("clock")?.parse().ok()
    }

    /// The time since Orbiter last changed the machine, by the machine's own clock.
    pub fn seconds_untouched(&self) -> Option<i64> {
        self.clock()?.checked_sub(self.state("touched")?.parse().ok()?)
    }

    pub fn user_namespace(&self) -> bool {
        self.first("/proc/self/uid_map").is_some_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
    }

    /// Whether the machine was a node before Orbiter adopted it.
    pub fn is_inherited(&self) -> bool {
        self.state("inherited/flags").is_some()
    }

    pub fn has_resolver(&self) -> bool {
        self.0.contains_key("resolver")
    }

    pub fn claimant(&self) -> Option<&'a str> {
        self.variable("claim", "CLUSTER")
    }

    /// Reads a line such as `containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1`.
    pub fn containerd(&self) -> Option<ContainerdVersion> {
        let version = self.first("containerd")?.split_whitespace().nth(2)?.trim_start_matches('v');
        let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
        Some(ContainerdVersion([numbers.next()??, numbers.next()??, numbers.next()??]))
    }

    /// The ClusterConfiguration that Orbiter has left on a control plane.
    pub fn cluster_settings(&self) -> String {
        self.text(&format!("{STATE}/cluster.yaml"))
    }

    pub fn etcd_in_settings(&self) -> Option<EtcdVersion> {
        etcd_in(&self.cluster_settings())
    }

    /// The etcd that a control plane starts. On an adopted one, the manifest may name another than the settings.
    pub fn etcd_version(&self) -> Option<EtcdVersion> {
        let image = self.first("etcd-image").map(|image| image.trim().trim_matches(['"', '\'']));
        image.and_then(EtcdVersion::of_image).or_else(|| self.etcd_in_settings())
    }

    pub fn delivered_etcd(&self, version: Version) -> Option<EtcdVersion> {
        EtcdVersion::of_image(self.first(&format!("/opt/orbiter/kubernetes/v{version}/images"))?)
    }

    /// Each version whose images are all still on the machine, with the id of the set of artifacts that came with it.
    pub fn deliveries(&self) -> impl Iterator<Item = (Version, &'a str)> {
        self.0.iter().filter_map(|(path, lines)| {
            let version = path.strip_prefix("/opt/orbiter/kubernetes/")?.strip_suffix("/delivered")?;
            let is_collected = self.lines("collected").contains(&version);
            Some((Version::observed(version).filter(|_| !is_collected)?, *lines.first()?))
        })
    }

    pub fn identity(&self) -> Option<MemberIdentity> {
        let value = |name| self.variable("member", name);
        Some(MemberIdentity {
            node: value("NODE").filter(|name| is_dns_name(name))?.to_owned(),
            machine: value("MACHINE")?.parse().ok()?,
            role: if value("ROLE")? == "worker" { NodeRole::Worker } else { NodeRole::ControlPlane },
            address: value("ADDRESS")?.parse().ok()?,
            second_address: value("NODE_IP").and_then(|both| both.split_once(',')?.1.parse().ok()),
        })
    }

    /// The permanent address of the other family on the interface that has `first`.
    pub fn second_address(&self, first: IpAddr) -> Option<IpAddr> {
        let is_lasting = |line: &&&str| !["temporary", "deprecated", "dadfailed"].iter().any(|it| line.contains(it));
        let own = self.lines("address").iter().filter(is_lasting).filter_map(|line| {
            let mut words = line.split_whitespace().skip(1).step_by(2);
            Some((words.next()?, words.next()?.parse::<IpNet>().ok()?))
        });
        let (interface, _) = own.clone().find(|(_, own)| own.addr() == first)?;
        let others = own.filter(|(name, own)| *name == interface && own.addr().is_ipv4() != first.is_ipv4());
        // An address with a full-length prefix may be a virtual IP, so it is chosen last.
        others.map(|(_, own)| own).min_by_key(|own| own.prefix_len() == own.max_prefix_len()).map(|own| own.addr())
    }

    pub fn phase(&self) -> InstallPhase {
        match self.state("phase") {
            Some("joining") => InstallPhase::Joining,
            Some("leaving") => InstallPhase::Leaving,
            _ => InstallPhase::Joined,
        }
    }

    pub fn certificates(&self) -> BTreeMap<String, Validity> {
        let leaves = LEAVES.map(|leaf| (leaf, self.text(&format!("/etc/kubernetes/pki/{leaf}.crt")).into_bytes()));
        let embedded = KUBECONFIGS.map(|file| {
            let data = self.first(&format!("/etc/kubernetes/{file}")).and_then(|line| line.split_whitespace().last());
            (file, data.and_then(|data| STANDARD.decode(data).ok()).unwrap_or_default())
        });
        let serving =
            self.uses_serving_certificate().then(|| ("kubelet-serving", self.text("serving-certificate").into_bytes()));
        let all = leaves.into_iter().chain(embedded).chain(serving);
        all.filter_map(|(name, pem)| Some((name.to_owned(), Validity::of(&pem)?))).collect()
    }

    /// Whether the kubelet's settings name the serving certificate that Orbiter issues.
    fn uses_serving_certificate(&self) -> bool {
        self.lines("/etc/kubernetes/kubelet.d/50-orbiter.conf").iter().any(|line| line.contains(SERVING_CERTIFICATE))
    }

    pub fn missing(&self, role: NodeRole) -> Vec<String> {
        let mut paths = vec!["kubelet.conf".to_owned(), "pki/ca.crt".to_owned()];
        if role == NodeRole::ControlPlane {
            let pairs = LEAVES.iter().chain(&["etcd/ca", "front-proxy-ca"]);
            paths.extend(pairs.flat_map(|name| [format!("pki/{name}.crt"), format!("pki/{name}.key")]));
            paths.extend(["pki/ca.key", "pki/sa.key", "pki/sa.pub"].into_iter().chain(KUBECONFIGS).map(str::to_owned));
            paths.extend(STATIC_PODS.map(|pod| format!("manifests/{pod}.yaml")));
        }
        let paths = paths.into_iter().map(|path| format!("/etc/kubernetes/{path}"));
        let programs = ["/opt/orbiter/kubernetes/current/kubelet", "/etc/systemd/system/kubelet.service"];
        let serving = self.uses_serving_certificate() && self.first("serving-certificate").is_none();
        let named = self.lines("api-server-file").iter().copied().chain(serving.then_some(SERVING_CERTIFICATE));
        paths
            .chain(programs.into_iter().chain(named).map(str::to_owned))
            .filter(|path| !self.is_present(path))
            .collect()
    }

    /// An endpoint for which kube-proxy has no rules. After a repair, kube-proxy has until the node has settled.
    pub fn missing_proxy_rules(&self, is_settled: bool) -> Option<String> {
        let mut chains = self.lines("empty-chain").iter().filter_map(|line| line.split(' ').nth(1));
        let chain = chains.find(|chain| is_settled || !chain.starts_with("endpoint-renamed-"))?;
        Some(format!("kube-proxy's rules in {chain}"))
    }

    /// A program is down only if it reports an error or refuses the connection. A timeout may just be a busy machine.
    pub fn health(&self, program: &str) -> MachineHealth {
        const REFUSED: &str = "7";
        let url_end = CHECKS.iter().find(|(name, _)| *name == program).map_or("", |(_, end)| end);
        let mut answers = self.lines("check").iter().map(|line| line.split(' ').collect::<Vec<_>>());
        match answers.find(|words| words[0].ends_with(url_end)).as_deref() {
            // With anonymous requests switched off, a healthy server answers 401 or 403.
            Some([_, "200" | "401" | "403", _]) => MachineHealth::Healthy,
            Some([_, _, "0" | REFUSED]) => MachineHealth::Down,
            _ => MachineHealth::Unknown,
        }
    }

    pub fn unhealthy(&self, role: NodeRole) -> Option<(&'static str, MachineHealth)> {
        let checks = &CHECKS[..if role == NodeRole::Worker { 1 } else { CHECKS.len() }];
        let healths = checks.iter().rev().map(|(program, _)| (*program, self.health(program)));
        healths.filter(|(_, health)| *health != MachineHealth::Healthy).max_by_key(|(_, health)| *health)
    }

    /// Whether a container of the program has been restarted three times since Orbiter last restarted the node. One
    /// or two restarts are normal while etcd starts.
    pub fn is_crash_looping(&self, program: &str) -> bool {
        if program == "kubelet" {
            // systemd counts anew whenever the unit is stopped or restarted on request.
            return self.first("kubelet-restarts").and_then(|count| count.parse::<u32>().ok()) >= Some(4);
        }
        let restarts = |key: &str| {
            let logs = self.lines(key).iter().filter_map(|path| path.strip_suffix(".log")?.rsplit_once('/'));
            let own = logs.filter(|(folder, _)| folder.rsplit('/').next() == Some(program));
            let mut counts: Vec<(&str, u32)> =
                own.filter_map(|(folder, count)| Some((folder, count.parse().ok()?))).collect();
            counts.sort_unstable();
            BTreeMap::from_iter(counts)
        };
        let before = restarts(&format!("{STATE}/logs-before"));
        let has_three_more =
            |(folder, count): (&str, u32)| before.get(folder).map_or(3, |old| old.saturating_add(4)) <= count;
        restarts("log").into_iter().any(has_three_more)
    }

    pub fn etcd_members(&self) -> Option<Vec<EtcdMember>> {
        etcd_members(self.first("etcd")?.as_bytes())
    }
}

/// The fallback does not matter: a machine of an unknown architecture is unfit, and gets no step.
pub fn architecture(facts: &Facts) -> Architecture {
    Architecture::from_uname(&facts.architecture).unwrap_or(Architecture::Amd64)
}

/// Parses the reply of etcd's JSON gateway, which writes 64-bit numbers as strings.
pub fn etcd_members(reply: &[u8]) -> Option<Vec<EtcdMember>> {
    let member = |member: &Value| {
        let peer = member["peerURLs"][0].as_str().and_then(|url| url.strip_prefix("https://")?.rsplit_once(':'));
        Some(EtcdMember {
            id: member["ID"].as_str()?.parse().ok()?,
            address: peer.and_then(|(host, _)| host.trim_matches(['[', ']']).parse().ok()),
            learner: member["isLearner"] == true,
        })
    };
    let reply: Value = serde_json::from_slice(reply).ok()?;
    let mut members: Vec<_> = reply["members"].as_array()?.iter().map(member).collect::<Option<_>>()?;
    members.sort();
    Some(members)
}
