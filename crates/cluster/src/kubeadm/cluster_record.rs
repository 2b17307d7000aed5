//! The record of a cluster on the state branch: that it was initialized, and with which immutable settings.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use orbiter_engine::model::Endpoint;
use orbiter_engine::names::{MachineId, Name, TreePath};
use orbiter_engine::state::StoredState;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::config::{API_PORT, ApiEndpoint, ClusterConfig};
use super::hardening::api_server::add_flag;
use super::hardening::encryption::EncryptionKeys;
use super::hardening::{HardenedSince, Hardening};
use super::pki::{ClusterKeys, SIGNER_PREFIX};
use super::ranges::{Ranges, bracketed};
use super::settings::merge;
use super::spec::Network;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterRecord {
    /// The first control plane, which ran `kubeadm init`. Once the init is complete, it is a member like any other.
    #[serde(rename = "founder")]
    pub init_machine: MachineId,
    #[serde(rename = "founderAddress")]
    pub init_address: IpAddr,
    /// Until the init is complete, nothing has used the cluster, so the init may be repeated.
    pub complete: bool,
    /// Some node runs in a user namespace. kube-proxy, which has one configuration, then sets no sysctl on any node.
    pub user_namespace: bool,
    pub fixed: ImmutableSettings,
    /// The last restore. A control plane that is marked with no id, or a lower one, is from before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<Restoration>,
    /// The cluster was adopted without a pod CIDR in kubeadm's settings. Adding one would change how pods are routed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub without_pod_cidr: bool,
    /// A detach has begun, so some of Orbiter's marks may be gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub detaching: bool,
    /// `None` until the cluster gets Orbiter's defaults for production.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardened: Option<HardenedSince>,
    #[serde(default, skip_serializing_if = "CredentialsRecord::is_unset")]
    pub credentials: CredentialsRecord,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restoration {
    pub id: u64,
    /// The first control plane of the restored cluster, which was given the snapshot.
    #[serde(rename = "founder")]
    pub init_machine: MachineId,
}

impl Restoration {
    /// Ids grow with time, so that an old copy of the state branch cannot make a later restore look outdated.
    pub fn next_id(last: Option<&Self>, now: Timestamp) -> u64 {
        let after_last = last.map_or(0, |last| last.id.saturating_add(1));
        u64::try_from(now.as_millisecond()).unwrap_or(0).max(after_last)
    }

    /// Whether a control plane that is marked with this restore id is from before this restore.
    pub fn supersedes(&self, mark: Option<&str>) -> bool {
        mark.and_then(|mark| mark.parse::<u64>().ok()).is_none_or(|id| id < self.id)
    }
}

/// What cannot change in a running cluster. Files are rendered from the recorded values, whatever the spec says later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImmutableSettings {
    /// Host and port. Without an endpoint, the API is at the first control plane's own address.
    /// Unlike the other values, it follows the spec, through the phases of a move.
    pub endpoint: Option<String>,
    pub api_port: u16,
    pub pod_cidr: Ranges,
    pub service_cidr: Ranges,
    pub dns_domain: String,
    pub network: Network,
}

/// The part of a cluster's record that rotations and moves write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CredentialsRecord {
    /// Each member stores the generation that it was last updated to. A machine without one has generation 0.
    pub generation: u64,
    /// The hosts of all earlier and planned endpoints. The API's certificates name them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub api_hosts: BTreeSet<String>,
    /// Where the API was before a move, for as long as a node may still connect there.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub former_endpoints: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotation: Option<Rotation>,
    /// The values of `rotateAfter` that need no further rotation.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub rotated_for: BTreeSet<Timestamp>,
    /// The ids of the cluster's CAs in the order in which they have signed. Empty until the first rotation.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub authorities: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    /// The value of `rotateAfter` that started the rotation, or the time of the restore that repeats it.
    pub after: Timestamp,
    pub phase: RotationPhase,
    /// The name of the new key for Secrets in etcd, unless Orbiter does not encrypt them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption_key: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "camelCase")]
pub enum RotationPhase {
    /// The old keys sign, and the new ones are trusted too.
    #[strum(to_string = "1 of 4, trusting the new keys")]
    Trust,
    /// The new keys sign. Servers also present the new CA as signed by the old one, for pods that know only that.
    #[strum(to_string = "2 of 4, signing with the new keys")]
    Sign,
    /// Pods are replaced, because most programs read the CA only when they start.
    #[strum(to_string = "3 of 4, restarting pods")]
    RestartPods,
    /// The old keys are no longer trusted.
    #[strum(to_string = "4 of 4, revoking the old keys")]
    Revoke,
}

impl CredentialsRecord {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_changing(&self) -> bool {
        self.rotation.is_some() || !self.former_endpoints.is_empty()
    }

    /// Whether a backup with these credentials may hold pods and tokens that know only an earlier CA.
    pub fn are_replaced_in(&self, present: &Self) -> bool {
        let phase = self.rotation.as_ref().map(|rotation| rotation.phase);
        // The first CA is listed only once a rotation has begun.
        self.authorities.len().max(1) < present.authorities.len()
            || matches!(phase, Some(RotationPhase::Sign | RotationPhase::RestartPods))
    }

    /// Goes back to where the new keys sign, so that restored Secrets, tokens and pods are brought to them.
    pub fn repeat_rotation(&mut self, now: Timestamp) {
        let rotation =
            self.rotation.get_or_insert(Rotation { after: now, phase: RotationPhase::Sign, encryption_key: None });
        if rotation.phase != RotationPhase::Trust {
            rotation.phase = RotationPhase::Sign;
        }
    }

    /// Adds the certificates' names and the signing CA to a ClusterConfiguration.
    pub fn add_to_settings(&self, cluster: &mut Value) {
        if !self.api_hosts.is_empty() {
            let mut names = cluster["apiServer"]["certSANs"].as_array().cloned().unwrap_or_default();
            let missing: Vec<_> = self.api_hosts.iter().map(|it| json!(it)).filter(|it| !names.contains(it)).collect();
            names.extend(missing);
            merge(cluster, &json!({"apiServer": {"certSANs": names}}));
        }
        // A cluster that was detached and imported again has these flags in its spec.
        if let Some(Value::Array(flags)) = cluster.pointer_mut("/controllerManager/extraArgs") {
            flags.retain(|flag| flag["value"].as_str().is_none_or(|path| !path.contains(SIGNER_PREFIX)));
        }
        // The controller manager refuses a `ca.crt` with two certificates. The file's name changes with the CA, so
        // that the settings are published again, and with them the CA that joining machines are told.
        if let Some(id) = self.authorities.last() {
            let path = format!("/etc/kubernetes/pki/{SIGNER_PREFIX}{id}.pem");
            for name in ["cluster-signing-cert-file", "cluster-signing-key-file"] {
                add_flag(cluster, "controllerManager", (name, path.as_str()));
            }
        }
    }
}

impl ClusterRecord {
    /// The first control plane in the record of a cluster that was found running.
    pub const UNKNOWN_MACHINE: &str = "unknown";

    pub fn is_imported(&self) -> bool {
        self.init_machine.as_str() == Self::UNKNOWN_MACHINE
    }

    pub fn recorded(stored: &StoredState, cluster: &TreePath) -> anyhow::Result<Option<Self>> {
        stored.record(cluster)
    }

    /// Tells the cluster from any other of its name. It is the id of the first CA, and outlasts rotations.
    pub fn id(&self, keys: &ClusterKeys) -> String {
        self.credentials.authorities.first().cloned().unwrap_or_else(|| keys.id())
    }

    pub fn server(&self) -> String {
        let own_address = || format!("{}:{}", bracketed(self.init_address), self.fixed.api_port);
        self.fixed.endpoint.clone().unwrap_or_else(own_address)
    }
}

impl ImmutableSettings {
    /// The values that the spec asks for. `None` while `provided` does not know the provider's endpoint.
    pub fn of(config: &ClusterConfig, provided: impl FnOnce(&Name) -> Option<Endpoint>) -> Option<Self> {
        let (endpoint, api_port) = match &config.endpoint {
            None => (None, API_PORT),
            Some(ApiEndpoint::Outside { address, port }) => (Some(format!("{}:{port}", bracketed(address))), API_PORT),
            Some(ApiEndpoint::Provided(name)) => {
                let endpoint = provided(name)?;
                (Some(format!("{}:{}", endpoint.address, endpoint.port)), endpoint.backend_port)
            }
        };
        Some(Self {
            endpoint,
            api_port,
            pod_cidr: config.pod_cidr,
            service_cidr: config.service_cidr,
            dns_domain: config.dns_domain.clone(),
            network: config.network,
        })
    }

    /// Like [`Self::changes`], but an endpoint that would move counts too.
    pub fn differences(&self, wanted: &Self) -> Vec<(&'static str, String)> {
        let was = || ("controlPlane.endpoint", self.endpoint.clone().unwrap_or_else(|| "unset".to_owned()));
        (self.endpoint != wanted.endpoint).then(was).into_iter().chain(self.changes(wanted)).collect()
    }

    /// The keys of the spec that cannot change and in which `wanted` differs, with the values that they had.
    pub fn changes(&self, wanted: &Self) -> Vec<(&'static str, String)> {
        let pairs = self.entries().into_iter().zip(wanted.entries());
        pairs.filter(|(own, wanted)| own != wanted).map(|(own, _)| own).collect()
    }

    fn entries(&self) -> [(&'static str, String); 5] {
        [
            ("backend.port", self.api_port.to_string()),
            ("podCidr", self.pod_cidr.to_string()),
            ("serviceCidr", self.service_cidr.to_string()),
            ("dnsDomain", self.dns_domain.clone()),
            ("network", format!("{:?}", self.network).to_lowercase()),
        ]
    }
}

impl Hardening {
    /// Whether the tree asks for the defaults. An imported cluster gets them only if the spec says so.
    pub fn is_wanted(&self, record: &ClusterRecord) -> bool {
        self.wanted.unwrap_or(record.hardened.is_some() || !record.is_imported())
    }
}

impl ClusterConfig {
    /// The config with the defaults and the encryption keys that the state branch has for the cluster.
    pub fn hardened(&self, stored: &StoredState) -> anyhow::Result<Self> {
        let since = ClusterRecord::recorded(stored, &self.path)?.and_then(|record| record.hardened);
        Ok(self.hardened_with(since, EncryptionKeys::stored(stored, &self.path)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_are_named_even_if_the_spec_has_no_map_for_the_api_server() {
        let credentials = CredentialsRecord { api_hosts: ["192.0.2.1".to_owned()].into(), ..Default::default() };
        let mut cluster = json!({"apiServer": []});
        credentials.add_to_settings(&mut cluster);
        assert_eq!(cluster, json!({"apiServer": {"certSANs": ["192.0.2.1"]}}));
    }
}
