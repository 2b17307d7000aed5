//! The spec of a `KubernetesCluster`, as people write it.

pub mod access;
pub mod backup;

use std::collections::BTreeMap;

use orbiter_artifacts::{ArtifactsSpec, Version};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::moment::Moment;
use orbiter_engine::names::Name;
use orbiter_engine::yaml::{At, ScalarOr};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::dns::is_dns_name;
use super::ranges::RangeSpec;
use super::registries::RegistrySpec;
use super::settings::Settings;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    /// The version of Kubernetes, 1.32 or later, such as 1.37.3. Changing it upgrades the cluster.
    pub version: Version,
    /// The machines that run etcd and the API server.
    pub control_plane: ControlPlaneSpec,
    /// The pools of workers.
    #[serde(default)]
    pub workers: Vec<WorkersSpec>,
    /// The pods' addresses: a range, or for dual-stack one of each family. Default: 10.244.0.0/16.
    pub pod_cidr: RangeSpec,
    /// The Services' addresses, in the same families. Default: 10.96.0.0/12.
    pub service_cidr: RangeSpec,
    /// The domain of the cluster's DNS names. Default: cluster.local.
    pub dns_domain: Option<Name>,
    /// The pod network. Default: bridge.
    #[serde(default)]
    pub network: Network,
    /// Applies NetworkPolicies although the bridge network enforces none. Default: they block their workloads.
    #[serde(default)]
    pub ignore_network_policies: bool,
    /// Whether the cluster has encrypted Secrets, an audit log, Pod Security and the other defaults for production.
    /// Default: true, but an imported cluster keeps what it has.
    pub hardening: Option<bool>,
    /// The Pod Security level of namespaces without a label of their own. Default: baseline for a cluster that was
    /// created with `hardening`, else privileged.
    pub pod_security: Option<At<PodSecurityLevel>>,
    /// Fields of kubeadm's ClusterConfiguration (v1beta4).
    #[serde(default)]
    pub kubeadm: At<Settings>,
    /// Fields of the KubeletConfiguration of every node.
    #[serde(default)]
    pub kubelet: At<Settings>,
    /// Fields of the KubeProxyConfiguration, or `false` for a cluster without kube-proxy.
    pub kube_proxy: Option<At<ScalarOr<bool, Settings>>>,
    /// Tables of containerd's config.toml (version 2).
    #[serde(default)]
    pub containerd: At<Settings>,
    /// Mirrors, CAs and logins for the images of all pods, by the registry's host.
    #[serde(default)]
    pub registries: BTreeMap<At<String>, RegistrySpec>,
    /// Replaces a machine whose node has not been Ready for this long. Default: never.
    pub replace_unhealthy_after: Option<HumanDuration>,
    /// How long a drain may take before it is undone. Default: 5m.
    pub drain_timeout: Option<HumanDuration>,
    /// Tries the changes of this spec that have failed once more, after this time.
    pub retry_after: Option<Moment>,
    /// Replaces the CAs, the service-account key and the encryption key after this time, once for each value.
    pub rotate_after: Option<Moment>,
    /// When and where to back etcd and the keys up, or `false` for never. Default: daily, on the bastion.
    pub backup: Option<At<ScalarOr<bool, backup::BackupSpec>>>,
    /// Who may do what, by a person's name or, with `oidc`, by `group:NAME`.
    #[serde(default)]
    pub access: BTreeMap<At<String>, access::AccessSpec>,
    /// A company login.
    pub oidc: Option<access::OidcSpec>,
    /// Whether the StorageClass orbiter-local gives claims a folder on their node. Default: true, unless imported.
    pub local_storage: Option<bool>,
    /// Where programs and images come from.
    #[serde(default)]
    pub artifacts: ArtifactsSpec,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ControlPlaneSpec {
    /// The provider of the pool.
    pub provider: At<Name>,
    /// The pool that supplies the machines.
    pub pool: At<Name>,
    /// 1, 3 or 5. Default: all machines of a pool that has a size of its own, else 1 for a new cluster.
    pub nodes: Option<At<usize>>,
    /// The API's stable address: an endpoint of the provider, or a load balancer of your own. Changing it moves the API.
    pub endpoint: Option<At<ScalarOr<Name, OutsideEndpointSpec>>>,
    /// Labels for the Nodes.
    #[serde(default)]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    /// Taints for the Nodes. Default: kubeadm's, unless the cluster has no workers.
    pub taints: Option<Vec<At<Taint>>>,
    /// Fields of the KubeletConfiguration of this pool's nodes, merged over the cluster's `kubelet`.
    #[serde(default)]
    pub kubelet: At<Settings>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WorkersSpec {
    /// The provider of the pool.
    pub provider: At<Name>,
    /// The pool that supplies the machines.
    pub pool: At<Name>,
    /// How many are members. Default: all machines of a pool that has a size of its own.
    pub nodes: Option<At<usize>>,
    /// Labels for the Nodes.
    #[serde(default)]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    /// Taints for the Nodes.
    #[serde(default)]
    pub taints: Vec<At<Taint>>,
    /// Fields of the KubeletConfiguration of this pool's nodes, merged over the cluster's `kubelet`.
    #[serde(default)]
    pub kubelet: At<Settings>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "EndpointSpec")]
pub struct OutsideEndpointSpec {
    /// An address or a DNS name.
    pub address: At<String>,
    /// The balancer's port. It must pass connections on to port 6443 of the control planes.
    pub port: std::num::NonZeroU16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    /// A bridge on each node, with routes between nodes of one subnet and VXLAN between the others.
    #[default]
    Bridge,
    /// For a network plugin of your own.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PodSecurityLevel {
    /// Any pod is admitted. One that `baseline` would refuse gets a warning.
    Privileged,
    /// No privileged container, host namespace, hostPath volume or host port.
    Baseline,
    /// Also no root user, no capabilities and no escalation.
    Restricted,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Taint {
    /// The taint's key.
    pub key: LabelKey,
    /// Its value. Default: none.
    #[serde(default)]
    pub value: LabelValue,
    /// What it does to pods that do not tolerate it.
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema, strum::Display)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct LabelKey(pub String);

impl TryFrom<String> for LabelKey {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (prefix, name) = text.split_once('/').map_or((None, &*text), |(prefix, name)| (Some(prefix), name));
        if prefix == Some("orbiter") {
            return Err(format!("{text:?} starts with orbiter/, which Orbiter keeps for itself; use another key"));
        }
        if name.is_empty() || !is_label_value(name) || !prefix.is_none_or(is_dns_name) {
            return Err(format!("{text:?} is not a valid key; write one such as `tier` or `example.org/tier`"));
        }
        Ok(Self(text))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct LabelValue(pub String);

impl TryFrom<String> for LabelValue {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !is_label_value(&text) {
            let rule = "use up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";
            return Err(format!("{text:?} is not a valid value; {rule}"));
        }
        Ok(Self(text))
    }
}

fn is_label_value(text: &str) -> bool {
    let is_inner = |c: char| "-_.".contains(c);
    text.len() <= 63
        && text.chars().all(|c| c.is_ascii_alphanumeric() || is_inner(c))
        && !text.starts_with(is_inner)
        && !text.ends_with(is_inner)
}
