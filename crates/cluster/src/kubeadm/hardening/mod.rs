//! What Orbiter sets beyond kubeadm's defaults: encrypted Secrets, an audit log, Pod Security, the kubelet's reserve
//! and serving certificate, and CoreDNS on several nodes.
//!
//! These values are a part of kubeadm's and the kubelet's groups of settings, so they go through trials like the
//! spec's own. A new cluster starts with them. `plan/hardening.rs` takes an older one there in phases.

pub mod api_server;
pub mod encryption;
pub mod kubelet;
#[cfg(test)]
mod tests;

use orbiter_engine::tree::Adapt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::encryption::EncryptionKeys;
use super::spec::{PodSecurityLevel, Spec};

/// A patch for kubeadm, by which the scheduler keeps CoreDNS's pods on different nodes wherever it can.
pub const COREDNS_PATCH: &str = include_str!("coredns-patch.yaml");

/// The suites of TLS 1.2 with forward secrecy and authenticated encryption. Those of TLS 1.3 cannot be configured.
const CIPHER_SUITES: &str = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,\
    TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,\
    TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256";

/// When a cluster got the defaults. Two of them are stricter for a cluster that never ran without them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HardenedSince {
    Creation,
    Later,
}

/// The spec's choices. `ClusterConfig::hardened` adds what the state branch says.
#[derive(Clone, Debug, Default)]
pub struct Hardening {
    /// The spec's `hardening`.
    pub wanted: Option<bool>,
    pub control_plane: ControlPlaneHardening,
    /// Whether the kubelet gets its defaults.
    pub kubelet: bool,
    pub encryption: Option<EncryptionKeys>,
}

/// The part that counts among kubeadm's settings. It holds no secret, and each control plane has a copy of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneHardening {
    /// `None` for a cluster without the defaults.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<HardenedSince>,
    /// The spec's `podSecurity`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_security: Option<PodSecurityLevel>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub verifies_kubelets: bool,
    /// The names of the keys with which Secrets are read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub encryption_keys: Vec<String>,
    /// The name of the key with which Secrets are written. Without one they are written in clear.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_key: Option<String>,
}

impl ControlPlaneHardening {
    /// Reads a control plane's copy. A machine without one has none of the defaults.
    pub fn parse(text: &str) -> Self {
        serde_json::from_str(text).unwrap_or_default()
    }

    /// `None` if nothing is set.
    pub fn value(&self) -> Option<Value> {
        (*self != Self::default()).then(|| serde_json::json!(self))
    }

    /// The level that is enforced in a namespace without a label. `None` if Pod Security is not configured.
    pub fn enforced(&self) -> Option<PodSecurityLevel> {
        self.pod_security.or(self.since.map(|since| match since {
            HardenedSince::Creation => PodSecurityLevel::Baseline,
            HardenedSince::Later => PodSecurityLevel::Privileged,
        }))
    }
}

impl Hardening {
    pub fn adapt(adapt: &mut Adapt<'_>, spec: &Spec) -> Self {
        if let Some(level) = &spec.pod_security
            && api_server::flag(&spec.kubeadm, api_server::ADMISSION_FLAG).is_some()
        {
            let message = format!("the flag `{}` of `kubeadm` would override this", api_server::ADMISSION_FLAG);
            adapt.mistake(&level.place, message, "set the level in that file, or remove the flag");
        }
        let pod_security = spec.pod_security.as_ref().map(|level| level.value);
        let control_plane = ControlPlaneHardening { pod_security, ..ControlPlaneHardening::default() };
        Self { wanted: spec.hardening, control_plane, ..Self::default() }
    }

    /// Whether a machine's copy writes Secrets with a key that is not stored, as when the state branch is an old one.
    pub fn lacks_key_of(&self, installed: ControlPlaneHardening) -> bool {
        let active = installed.active_key;
        active.is_some_and(|name| self.encryption.as_ref().is_none_or(|keys| !keys.names().contains(&name)))
    }

    /// Sets the control plane's part, also to an earlier value. No value takes a key away that may be in use: the
    /// stored keys are all read once one of them is active, and an active key that is no longer stored is replaced.
    pub fn set_control_plane(&mut self, mut part: ControlPlaneHardening) {
        let keys = self.encryption.as_ref().filter(|keys| part.since.is_some() || keys.active().is_some());
        part.encryption_keys = keys.map(EncryptionKeys::names).unwrap_or_default();
        if part.active_key.as_ref().is_some_and(|name| !part.encryption_keys.contains(name)) {
            part.active_key = keys.and_then(EncryptionKeys::active).map(str::to_owned);
        }
        self.control_plane = part;
    }
}
