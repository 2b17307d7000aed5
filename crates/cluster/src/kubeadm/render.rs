//! Renders every configuration file. The same input gives the same text, so a file differs only if its input does.

use orbiter_artifacts::{ArtifactCatalog, EtcdVersion, NodeRole, Version};
use orbiter_engine::model::Facts;
use serde_json::{Value, json};

use super::changes::SettingsGroup;
use super::cluster_record::{ClusterRecord, ImmutableSettings};
use super::config::ClusterConfig;
use super::hardening::{api_server, kubelet};
use super::managed_file::ManagedFile;
use super::probe::{NodeProbe, architecture};
use super::ranges::bracketed;
use super::registries;
use super::runtime::{CNI_FOLDER, SYSTEM_CNI_FOLDER};
use super::settings::{documents, merge, merged, toml, yaml};
use super::spec::{Network, Taint};
use super::state::MemberIdentity;

const KUBEADM_API: &str = "kubeadm.k8s.io/v1beta4";
const KUBELET_API: &str = "kubelet.config.k8s.io/v1beta1";

impl ManagedFile {
    pub fn differs_on(&self, probe: &NodeProbe<'_>) -> bool {
        !probe.lines(self.path).iter().copied().eq(self.text.lines())
    }
}

/// Renders for one machine at one version.
pub struct NodeRenderer<'a> {
    config: &'a ClusterConfig,
    record: &'a ClusterRecord,
    version: Version,
    catalog: ArtifactCatalog,
    user_namespace: bool,
    keeps_containerd: bool,
    memory_kib: Option<u64>,
    has_system_runtime: bool,
}

impl<'a> NodeRenderer<'a> {
    pub fn new(config: &'a ClusterConfig, record: &'a ClusterRecord, version: Version, facts: &Facts) -> Self {
        let catalog = config.artifacts.catalog(version, architecture(facts));
        let probe = NodeProbe::of(facts);
        let user_namespace = probe.as_ref().is_some_and(NodeProbe::user_namespace);
        let keeps_containerd = probe.as_ref().is_some_and(NodeProbe::is_inherited);
        let has_system_runtime = probe.as_ref().is_some_and(|it| it.keeps_system_runtime(version, &config.artifacts));
        let memory_kib = probe.and_then(|probe| probe.number("memory-kib"));
        Self { config, record, version, catalog, user_namespace, keeps_containerd, has_system_runtime, memory_kib }
    }

    /// With this version of etcd in place of a new cluster's.
    pub fn with_etcd(self, etcd: Option<EtcdVersion>) -> Self {
        Self { catalog: self.catalog.with_etcd(etcd), ..self }
    }

    /// The file that stores the identity. `sh` and systemd read it, and no value can hold a character special to them.
    pub fn member_file(&self, identity: &MemberIdentity) -> String {
        let MemberIdentity { node, machine, role, address, second_address } = identity;
        let (host, and_second) = (bracketed(address), second_address.map(|it| format!(",{it}")).unwrap_or_default());
        let role = if *role == NodeRole::Worker { "worker" } else { "control-plane" };
        let restore = self.record.restore.as_ref().map(|last| format!("RESTORE={}\n", last.id)).unwrap_or_default();
        format!(
            "NODE={node}\nMACHINE={machine}\nROLE={role}\nADDRESS={address}\nURL_HOST={host}\n\
             NODE_IP={address}{and_second}\nAPI_PORT={}\n{restore}",
            self.record.fixed.api_port
        )
    }

    /// The files that this group of settings decides on a member in this role.
    pub fn files_of(&self, group: SettingsGroup, role: NodeRole) -> Vec<ManagedFile> {
        let [containerd, kubelet, unit] = self.node_files();
        match group {
            SettingsGroup::Containerd => vec![containerd],
            SettingsGroup::Kubelet => vec![kubelet, unit],
            SettingsGroup::Kubeadm if role == NodeRole::ControlPlane => self.control_plane_files(),
            SettingsGroup::Kubeadm | SettingsGroup::KubeProxy | SettingsGroup::Egress => Vec::new(),
        }
    }

    pub fn node_files(&self) -> [ManagedFile; 3] {
        let unit = include_str!("files/kubelet.service").to_owned();
        let file = |path, name, text| ManagedFile { path, name, text };
        [
            file("/etc/containerd/config.toml", "containerd.toml", self.containerd()),
            file("/etc/kubernetes/kubelet.d/50-orbiter.conf", "kubelet.yaml", self.kubelet()),
            file("/etc/systemd/system/kubelet.service", "kubelet.service", unit),
        ]
    }

    fn containerd(&self) -> String {
        if self.keeps_containerd {
            return String::new();
        }
        let plugins = match self.record.fixed.network {
            Network::Bridge if self.has_system_runtime => SYSTEM_CNI_FOLDER,
            Network::Bridge => CNI_FOLDER,
            Network::None => "/opt/cni/bin",
        };
        let runc = json!({"runtime_type": "io.containerd.runc.v2", "options": {"SystemdCgroup": true}});
        let mut cri = json!({
            "sandbox_image": self.catalog.pause_image(),
            "cni": {"bin_dir": plugins},
            "containerd": {"runtimes": {"runc": runc}},
        });
        if self.config.has_registries {
            cri["registry"] = json!({"config_path": registries::FOLDER});
        }
        if self.user_namespace {
            merge(&mut cri, &json!({"restrict_oom_score_adj": true, "disable_apparmor": true}));
            // Only real root has a large quota of kernel keys, and runc would take one for each container.
            cri["containerd"]["runtimes"]["runc"]["options"]["NoNewKeyring"] = true.into();
        }
        let settings =
            merged(json!({"version": 2, "plugins": {"io.containerd.grpc.v1.cri": cri}}), &self.config.containerd);
        // The user's settings were checked when the tree was loaded.
        settings.as_object().and_then(|settings| toml(settings).ok()).unwrap_or_default()
    }

    fn kubelet(&self) -> String {
        let mut settings = json!({"apiVersion": KUBELET_API, "kind": "KubeletConfiguration"});
        if self.user_namespace {
            // Swap and disks belong to the outer host, so this kubelet must not manage them.
            let eviction = json!({"nodefs.available": "0%", "imagefs.available": "0%", "nodefs.inodesFree": "0%"});
            let confined = json!({
                "featureGates": {"KubeletInUserNamespace": true},
                "failSwapOn": false,
                "imageGCHighThresholdPercent": 100,
                "evictionHard": eviction,
            });
            merge(&mut settings, &confined);
        }
        if self.config.hardening.kubelet {
            merge(&mut settings, &kubelet::defaults(&self.config.kubelet, self.memory_kib));
        }
        yaml(&merged(settings, &self.config.kubelet))
    }

    pub fn control_plane_files(&self) -> Vec<ManagedFile> {
        [self.control_plane()].into_iter().chain(api_server::files(&self.config.hardening.control_plane)).collect()
    }

    /// The ClusterConfiguration from which a control plane's certificates and static pods are made.
    pub fn control_plane(&self) -> ManagedFile {
        let text = yaml(&self.cluster(false));
        ManagedFile { path: "/var/lib/orbiter/kubernetes/cluster.yaml", name: "cluster.yaml", text }
    }

    fn cluster(&self, is_first_start: bool) -> Value {
        let ImmutableSettings { pod_cidr, service_cidr, dns_domain, .. } = &self.record.fixed;
        let own = json!({
            "apiVersion": KUBEADM_API,
            "kind": "ClusterConfiguration",
            "clusterName": self.config.path.name(),
            "kubernetesVersion": self.version.tag(),
            "controlPlaneEndpoint": self.record.server(),
            "encryptionAlgorithm": "ECDSA-P256",
            "networking": {"podSubnet": pod_cidr, "serviceSubnet": service_cidr, "dnsDomain": dns_domain},
        });
        let mut cluster = merged(own, &self.config.kubeadm);
        api_server::add_defaults(&mut cluster, &self.config.hardening.control_plane);
        self.record.credentials.add_to_settings(&mut cluster);
        if self.record.without_pod_cidr {
            merge(&mut cluster, &json!({"networking": {"podSubnet": null}}));
        }
        let mut etcd_arguments = cluster["etcd"]["local"]["extraArgs"].as_array().cloned().unwrap_or_default();
        if !is_first_start {
            // Without this, a member that has lost its data would start an empty etcd cluster of its own.
            etcd_arguments.push(json!({"name": "initial-cluster-state", "value": "existing"}));
        }
        let etcd = json!({"local": {"imageTag": self.catalog.etcd_tag(), "extraArgs": etcd_arguments}});
        merge(&mut cluster, &json!({"etcd": etcd, "dns": {"imageTag": self.catalog.coredns_tag()}}));
        cluster
    }

    fn kube_proxy(&self) -> Value {
        let mut own = json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"});
        if self.config.artifacts.image_differences().nftables_only {
            own["mode"] = "nftables".into();
        }
        if self.record.user_namespace {
            own["conntrack"] = json!({"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"});
        }
        merged(own, &self.config.kube_proxy)
    }

    /// The settings that kubeadm keeps in the cluster.
    pub fn published(&self) -> String {
        documents(&[self.cluster(false), self.kube_proxy()])
    }

    /// Whether kube-proxy's settings differ from those in an earlier result of [`Self::published`].
    pub fn kube_proxy_differs(&self, published: &str) -> bool {
        !published.ends_with(&format!("---\n{}", yaml(&self.kube_proxy())))
    }

    /// The configuration for `kubeadm init` and each of its phases.
    pub fn init(&self, identity: &MemberIdentity, taints: &[Taint], is_first_start: bool) -> String {
        let init = json!({
            "apiVersion": KUBEADM_API,
            "kind": "InitConfiguration",
            "localAPIEndpoint": self.local_endpoint(identity),
            // kubeadm always makes a token, so it expires at once. Each join gets a token of its own.
            "bootstrapTokens": [{"ttl": "1s"}],
            "nodeRegistration": self.registration(identity, taints),
        });
        documents(&[init, self.cluster(is_first_start), self.kube_proxy()])
    }

    pub fn join(&self, identity: &MemberIdentity, taints: &[Taint], token: &str) -> String {
        let mut join = json!({
            "apiVersion": KUBEADM_API,
            "kind": "JoinConfiguration",
            "discovery": {"file": {"kubeConfigPath": "/run/orbiter-discovery.conf"}, "tlsBootstrapToken": token},
            "nodeRegistration": self.registration(identity, taints),
            "timeouts": {"discovery": "1m", "tlsBootstrap": "2m"},
        });
        if identity.role == NodeRole::ControlPlane {
            join["controlPlane"] = json!({"localAPIEndpoint": self.local_endpoint(identity)});
        }
        yaml(&join)
    }

    fn local_endpoint(&self, identity: &MemberIdentity) -> Value {
        json!({"advertiseAddress": identity.address, "bindPort": self.record.fixed.api_port})
    }

    fn registration(&self, identity: &MemberIdentity, taints: &[Taint]) -> Value {
        let taint =
            |taint: &Taint| json!({"key": taint.key.0, "value": taint.value.0, "effect": taint.effect.to_string()});
        // A separate disk for etcd has a lost+found. Real data is refused when the machine is claimed.
        let mut ignored = vec!["DirAvailable--var-lib-etcd".to_owned()];
        if self.user_namespace || self.config.allows_cgroup_v1() {
            // This check refuses cgroup v1, and reads the kernel's configuration, which a user namespace lacks.
            ignored.push("SystemVerification".to_owned());
        }
        if self.config.shares_api_port {
            ignored.push(format!("Port-{}", self.record.fixed.api_port));
        }
        json!({
            "name": identity.node,
            "criSocket": "unix:///run/containerd/containerd.sock",
            "imagePullPolicy": "Never",
            "ignorePreflightErrors": ignored,
            "taints": taints.iter().map(taint).collect::<Vec<_>>(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubeadm::tests::{config, record};

    #[test]
    fn kubeadm_skips_the_check_of_the_port_that_the_balancer_shares() {
        let (config, mut record) = (ClusterConfig { shares_api_port: true, ..config(1, 1, false) }, record());
        record.fixed.api_port = 8443;
        let identity = MemberIdentity {
            node: "cp1".to_owned(),
            machine: record.init_machine.clone(),
            role: NodeRole::ControlPlane,
            address: record.init_address,
            second_address: None,
        };
        let init = NodeRenderer::new(&config, &record, config.version, &Facts::default()).init(&identity, &[], true);
        assert!(init.contains("Port-8443"), "{init}");
    }
}
