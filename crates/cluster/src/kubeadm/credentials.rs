//! How the credentials of a running cluster change: a rotation of its keys, and a move of its API's endpoint.
//!
//! Both go in phases, and in each of them the old and the new work side by side. A phase only changes the state
//! branch, where it raises the *generation*. The ordinary rollout then updates each member whose generation differs,
//! and `plan/credentials.rs` starts the next phase once all have it. So any phase can be killed and resumed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cluster_record::ClusterRecord;
use super::hardening::api_server::add_flag;
use super::pki::SIGNER_PREFIX;
use super::settings::merge;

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

/// One transition of the record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CredentialsTask {
    /// Has the API's certificates name these hosts.
    NameHosts(BTreeSet<String>),
    /// Points the cluster at another endpoint, once every node has shown that it reaches the API there.
    SwitchEndpoint(ApiLocation),
    ReleaseEndpoints,
    BeginRotation(Timestamp),
    /// Enters this phase, which is not the first.
    ContinueRotation(RotationPhase),
    FinishRotation(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiLocation {
    /// Host and port.
    Endpoint(String),
    /// The address of the only control plane.
    Machine(IpAddr),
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

impl CredentialsTask {
    /// Changes the record. The step that calls this changes the stored keys in the same commit.
    pub fn apply(&self, record: &mut ClusterRecord) {
        let (server, credentials) = (record.server(), &mut record.credentials);
        match self {
            Self::NameHosts(hosts) => credentials.api_hosts.extend(hosts.iter().cloned()),
            Self::SwitchEndpoint(location) => {
                credentials.generation += 1;
                credentials.former_endpoints.insert(server);
                match location {
                    ApiLocation::Endpoint(endpoint) => record.fixed.endpoint = Some(endpoint.clone()),
                    ApiLocation::Machine(address) => (record.fixed.endpoint, record.init_address) = (None, *address),
                }
            }
            Self::ReleaseEndpoints => credentials.former_endpoints.clear(),
            Self::BeginRotation(after) => {
                credentials.generation += 1;
                credentials.rotation =
                    Some(Rotation { after: *after, phase: RotationPhase::Trust, encryption_key: None });
            }
            Self::ContinueRotation(phase) => {
                credentials.generation += u64::from(*phase != RotationPhase::RestartPods);
                if let Some(rotation) = &mut credentials.rotation {
                    rotation.phase = *phase;
                }
            }
            Self::FinishRotation(after) => {
                credentials.rotation = None;
                credentials.rotated_for.insert(*after);
            }
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::NameHosts(_) => "prepare the API's certificates for its new endpoint".to_owned(),
            Self::SwitchEndpoint(ApiLocation::Endpoint(to)) => format!("move the API to {to}"),
            Self::SwitchEndpoint(ApiLocation::Machine(to)) => format!("move the API to {to}"),
            Self::ReleaseEndpoints => "release the API's former endpoint".to_owned(),
            Self::BeginRotation(_) => format!("rotate the keys: phase {}", RotationPhase::Trust),
            Self::ContinueRotation(phase) => format!("rotate the keys: phase {phase}"),
            Self::FinishRotation(_) => "finish the rotation of the keys".to_owned(),
        }
    }

    /// Whether nodes or pods are restarted because of the task.
    pub fn leads_to_restarts(&self) -> bool {
        !matches!(self, Self::ReleaseEndpoints | Self::FinishRotation(_))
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
