//! Drafts the pools and the spec of a tree from a cluster that was found.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use orbiter_artifacts::{Architecture, ArtifactSource, Artifacts, NodeRole};
use orbiter_engine::names::Name;
use serde_json::{Value, json};

use super::found::{FoundCluster, FoundNode};
use crate::kubeadm::config::CONTROL_PLANE_ROLE;

/// How a Node's `osImage` starts on each system that `checks.rs` accepts.
const SYSTEMS: [&str; 5] = ["Debian", "Ubuntu", "Rocky Linux", "AlmaLinux", "Red Hat Enterprise Linux"];

pub struct SpecDraft {
    /// Each pool's machines: a name, and the address for cluster traffic.
    pub pools: BTreeMap<String, Vec<(String, IpAddr)>>,
    /// The address of the control plane through which the cluster was read.
    pub asked: IpAddr,
    /// The spec of the `KubernetesCluster`. A key whose value is null is to be left out.
    pub spec: Value,
    pub notes: Vec<String>,
}

/// The labels and taints that people gave a Node, without those that Kubernetes and operators manage.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct CustomMetadata {
    labels: BTreeSet<(String, String)>,
    taints: BTreeSet<((String, String), String)>,
}

impl CustomMetadata {
    fn of(node: &FoundNode) -> Self {
        let is_role = |key: &str| key.starts_with("node-role.kubernetes.io/");
        let is_chosen = |key: &str| key != CONTROL_PLANE_ROLE && (is_role(key) || !key.contains('/'));
        let is_lasting = |key: &str| is_role(key) || !(key.contains("kubernetes.io/") || key.starts_with("node."));
        Self {
            labels: node.labels.clone().into_iter().filter(|(key, _)| is_chosen(key)).collect(),
            taints: node.taints.clone().into_iter().filter(|((key, _), _)| is_lasting(key)).collect(),
        }
    }

    fn shared(self, other: Self) -> Self {
        Self { labels: &self.labels & &other.labels, taints: &self.taints & &other.taints }
    }

    fn spec(&self, provider: &str, pool: &str) -> Value {
        let taint = |((key, effect), value): &((String, String), String)| {
            let value = if value.is_empty() { None } else { Some(value) };
            json!({"key": key, "value": value, "effect": effect})
        };
        let labels: BTreeMap<_, _> = self.labels.iter().cloned().collect();
        let taints: Vec<_> = self.taints.iter().map(taint).collect();
        let labels = if labels.is_empty() { None } else { Some(labels) };
        json!({"provider": provider, "pool": pool, "labels": labels, "taints": taints})
    }
}

impl FoundCluster {
    pub fn draft(&self, provider: &str, cluster: &Name) -> SpecDraft {
        let (control_planes, workers): (Vec<_>, Vec<_>) =
            self.nodes.iter().partition(|node| node.role == NodeRole::ControlPlane);
        let machines =
            |nodes: &[&FoundNode]| nodes.iter().map(|node| (self.machine_name(node), node.address)).collect();
        let mut pools = BTreeMap::from([("masters".to_owned(), machines(&control_planes))]);
        let shared = control_planes.iter().map(|node| CustomMetadata::of(node)).reduce(CustomMetadata::shared);
        let mut control_plane = shared.unwrap_or_default().spec(provider, "masters");
        let immutable = &self.immutable;
        control_plane["nodes"] = control_planes.len().into();
        control_plane["endpoint"] = json!(self.endpoint().map(|(host, port)| json!({"address": host, "port": port})));

        let mut alike: BTreeMap<CustomMetadata, Vec<&FoundNode>> = BTreeMap::new();
        workers.into_iter().for_each(|node| alike.entry(CustomMetadata::of(node)).or_default().push(node));
        let mut workers = Vec::new();
        for (index, (metadata, nodes)) in alike.iter().enumerate() {
            let pool = if index == 0 { "workers".to_owned() } else { format!("workers-{}", index + 1) };
            let mut spec = metadata.spec(provider, &pool);
            if metadata.taints.is_empty() {
                spec["taints"].take();
            }
            workers.push(spec);
            pools.insert(pool, machines(nodes));
        }

        let conda = Artifacts::from(ArtifactSource::CondaForge).catalog(self.version, Architecture::Amd64);
        let is_from_conda = self.documents.kubeadm["dns"]["imageTag"] == conda.coredns_tag();
        let artifacts = if is_from_conda {
            Some(json!({"source": "conda-forge"}))
        } else {
            self.needed_etcd_pin(&Artifacts::default()).map(|etcd| json!({"etcd": etcd}))
        };
        let mut spec = json!({
            "version": self.version.to_string(),
            "controlPlane": control_plane,
            "workers": Some(workers).filter(|workers| !workers.is_empty()),
            "podCidr": immutable.pod_cidr,
            "serviceCidr": immutable.service_cidr,
            "dnsDomain": immutable.dns_domain,
            "network": immutable.network,
            "podSecurity": immutable.hardening.pod_security,
            "artifacts": artifacts,
        });
        for (key, settings) in self.documents.beyond(&self.defaults, cluster.as_str()) {
            spec[key] = json!(Some(settings).filter(|settings| !settings.is_empty()));
        }
        SpecDraft { pools, asked: immutable.api.ip(), spec, notes: self.notes() }
    }

    /// Several control planes need an endpoint in the tree, even if it is just the address of the one that was asked.
    fn endpoint(&self) -> Option<(String, u16)> {
        let are_several = self.nodes.iter().filter(|node| node.role == NodeRole::ControlPlane).count() > 1;
        let (api, is_set) = (self.immutable.api, self.documents.kubeadm["controlPlaneEndpoint"].is_string());
        self.immutable.endpoint.clone().or_else(|| (are_several && is_set).then(|| (api.ip().to_string(), api.port())))
    }

    /// A Node's name may be a whole domain name, and a machine's cannot.
    fn machine_name(&self, node: &FoundNode) -> String {
        let host = |node: &FoundNode| node.name.split('.').next().unwrap_or_default().to_owned();
        let is_unique = self.nodes.iter().filter(|other| host(other) == host(node)).count() == 1;
        if is_unique { host(node) } else { node.name.replace('.', "-") }
    }

    fn notes(&self) -> Vec<String> {
        let (cluster, endpoint) = (&self.documents.kubeadm, self.endpoint());
        let is_node_address = |host: &str| self.nodes.iter().any(|node| node.address.to_string() == host);
        let has_volumes = |component: &&str| !cluster[*component]["extraVolumes"][0].is_null();
        let notes = [
            (endpoint.is_none(), "the cluster has no endpoint, so its control plane cannot grow or move"),
            (
                endpoint.is_some_and(|(host, _)| is_node_address(&host)),
                "the endpoint is one machine's own address, so the API is down with that machine; \
                 never remove or replace it",
            ),
            (
                self.immutable.pod_cidr.is_none(),
                "kubeadm was given no range for pods, and will get none; set `podCidr` to your network plugin's \
                 before the takeover, as a firewall lets that range in",
            ),
            (
                cluster["imageRepository"].as_str().is_some_and(|registry| registry != "registry.k8s.io"),
                "`imageRepository` is not carried over, as Orbiter sends the images; name it in `artifacts.mirrors`",
            ),
            (
                ["apiServer", "controllerManager", "scheduler"].iter().any(has_volumes),
                "a new control plane needs the files of `extraVolumes`; add them to the pool's `host.files`",
            ),
        ];
        let notes = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned());
        let others = self.nodes.iter().filter(|node| !SYSTEMS.iter().any(|name| node.system.starts_with(name)));
        let note = |node: &FoundNode| {
            format!("{} runs {}, and only Debian, Ubuntu, Rocky, Alma and RHEL are taken over", node.name, node.system)
        };
        notes.chain(others.map(note)).collect()
    }
}
