//! What an import adds to the checkout: entries of the tree, files and secrets.

use std::collections::BTreeMap;

use orbiter_engine::names::{Name, SecretName};
use orbiter_engine::secret::Secret;
use serde_json::{Map, Value};

use super::masks::Masks;
use crate::cli::naming::first_free;

/// This leaves room for a number within the 128 characters of a secret's name.
const LONGEST_SECRET_NAME: usize = 120;

pub struct FluxTranslation {
    cluster: Name,
    pub workloads: Map<String, Value>,
    /// By their path from the orb's folder.
    pub files: BTreeMap<String, Vec<u8>>,
    pub secrets: BTreeMap<SecretName, Secret>,
}

impl FluxTranslation {
    pub fn new(cluster: &Name) -> Self {
        Self { cluster: cluster.clone(), workloads: Map::new(), files: BTreeMap::new(), secrets: BTreeMap::new() }
    }

    pub fn folder_of(&self, workload: &str) -> String {
        format!("workloads/{}/{workload}", self.cluster)
    }

    /// Returns the secret's name, which is made of the cluster's and the hint.
    pub fn add_secret(&mut self, hint: &str, value: &Secret) -> String {
        let words = hint.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).filter(|it| !it.is_empty());
        let mut stem = [self.cluster.as_str()].into_iter().chain(words).collect::<Vec<_>>().join(".");
        stem.truncate(LONGEST_SECRET_NAME);
        let name = first_free(&stem, |name| self.secrets.get(name).is_none_or(|old| old == value));
        self.secrets.extend(name.parse().map(|name| (name, value.clone())));
        name
    }

    /// Writes the value to `STEM.yml`, or to `STEM.yml.j2` if it holds secrets. Returns the path.
    pub fn add_yaml(&mut self, stem: &str, masked: &Value, masks: &Masks) -> String {
        let (text, is_template) = masks.render(masked, |mask| self.add_secret(&mask.hint, &mask.value));
        self.add_file(stem, if is_template { ".yml.j2" } else { ".yml" }, text.into_bytes())
    }

    pub fn add_file(&mut self, stem: &str, ending: &str, bytes: Vec<u8>) -> String {
        let path = first_free(stem, |stem| !self.files.contains_key(&format!("{stem}{ending}"))) + ending;
        self.files.insert(path.clone(), bytes);
        path
    }
}
