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

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use adapt::Adapt;
pub use load::{FILE_NAMES, LoadError, WorkloadSpecs, egress, load, load_with_workloads, orb_name};
pub use proxy::{ProxySpec, read_cas};
pub use registry::{Adapter, Registry};
use schemars::JsonSchema;
use serde::Deserialize;
pub use source::TreeSource;
pub use template::isolate_templates;

use crate::egress::Egress;
use crate::files::RepoPath;
pub use crate::kind::Entry;
use crate::kind::{Cluster, Provider, Workloads};
use crate::model::Flags;
use crate::names::{Name, TreePath};
use crate::secret::Secret;
use crate::yaml::{At, OneOrMany, YamlNode};

/// A valid tree.
#[derive(Clone)]
pub struct Orb {
    pub name: Name,
    pub flags: Flags,
    /// These settings bypass the proxy for every address that the tree names.
    pub egress: Egress,
    pub providers: BTreeMap<Name, Entry<Arc<dyn Provider>>>,
    pub clusters: BTreeMap<Name, Entry<Arc<dyn Cluster>>>,
    /// By cluster.
    pub workloads: BTreeMap<Name, Vec<Entry<String>>>,
    /// `None` if the tree was loaded with no kinds of workload.
    pub workload_stage: Option<Arc<dyn Workloads>>,
    /// Every entry but the Orb, parents first.
    pub outline: Vec<Entry<()>>,
    /// Each entry's `spec` as it is written, with includes followed.
    pub specs: BTreeMap<TreePath, YamlNode>,
    /// The files that each entry reads, including those of its secrets and templates, and not those of its `include`.
    pub inputs: BTreeMap<TreePath, BTreeSet<RepoPath>>,
    /// The items of each entry's `discard`. They consent to losses of that entry and of those below it.
    pub discards: BTreeMap<TreePath, BTreeSet<String>>,
    /// The machines that the tree lists.
    pub machines: Vec<Name>,
    /// The secrets are kept so that the scrubber knows them for as long as the tree is in use.
    _secrets: Vec<Secret>,
}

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
