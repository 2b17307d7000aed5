//! The entries of a loaded tree, each as its kind has adapted it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Cluster, Entry, Provider, Workloads};
use crate::egress::Egress;
use crate::files::RepoPath;
use crate::model::Flags;
use crate::names::{Name, TreePath};
use crate::secret::Secret;
use crate::yaml::YamlNode;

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
    pub(crate) _secrets: Vec<Secret>,
}
