//! How the credentials of a running cluster change: a rotation of its keys, and a move of its API's endpoint.
//!
//! Both go in phases, and in each of them the old and the new work side by side. A phase only changes the state
//! branch, where it raises the *generation*. The ordinary rollout then updates each member whose generation differs,
//! and `plan/credentials.rs` starts the next phase once all have it. So any phase can be killed and resumed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;

use super::cluster_record::{ClusterRecord, Rotation, RotationPhase};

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
