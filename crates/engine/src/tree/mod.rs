//! The tree of orb.yml, adapted into providers, clusters and workloads.

mod adapt;
mod handover;
mod inputs;
mod load;
mod proxy;
mod registry;
mod source;
mod template;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use adapt::Adapt;
pub use load::{FILE_NAMES, LoadError, WorkloadSpecs, egress, load, load_with_workloads, orb_name};
pub use proxy::{ProxySpec, read_cas};
pub use registry::{Adapter, Registry};
use schemars::JsonSchema;
use serde::Deserialize;
pub use source::TreeSource;
pub use template::isolate_templates;

pub use crate::kind::{Entry, Orb};
use crate::yaml::{At, OneOrMany, YamlNode};

/// The Orb's own `spec`, which every kind can read.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct OrbSpec {
    /// Values for templates and for included files that end in `.j2`.
    pub vars: BTreeMap<String, serde_json::Value>,
    /// Container settings that apps share, by name.
    pub runtimes: BTreeMap<String, YamlNode>,
    /// Pod settings that apps start from, by name.
    pub templates: BTreeMap<String, YamlNode>,
    /// The HTTP proxy of the bastion, of package managers and of containerd.
    pub proxy: Option<ProxySpec>,
    /// More CAs for the bastion, package managers and containerd: files of the repository, or certificates in PEM.
    pub trusted_cas: OneOrMany<At<String>>,
}
