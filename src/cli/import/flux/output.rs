//! Adds a translation to the checkout. Without `--force`, it replaces nothing.

use std::sync::Arc;

use orbiter_engine::files::{FileError, Files, RepoPath};
use orbiter_engine::names::{Name, SecretName};
use orbiter_workloads::Json;
use serde_json::{Map, Value, json};

use super::super::checkout::ImportCheckout;
use super::super::layout;
use super::translation::FluxTranslation;
use super::tree_edit;
use crate::bastion::Bastion;
use crate::cli::Global;
use crate::error::{CommandError, CommandResult, Usage, bail, ensure};
use crate::spelling::{as_spelt, parse_valid};

/// The tree, and the cluster in it that gets the workloads.
pub struct ImportTarget {
    pub cluster: Name,
    text: String,
    tree: Value,
}

impl ImportTarget {
    pub fn choose(checkout: &ImportCheckout<'_>, cluster: Option<Name>) -> CommandResult<Self> {
        let not_utf8 = || Usage(format!("an import cannot edit {}; save it as UTF-8", checkout.tree_path));
        let text = match &checkout.old_tree {
            Some(bytes) => {
                str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(not_utf8)?.to_owned()
            }
            None => layout::to_yaml(&json!({"kind": "Orb", "name": checkout.orb_name()?}))?,
        };
        let unreadable = || Usage(format!("{} is not YAML; run `orbiter validate`", checkout.tree_path));
        let tree = as_spelt(&parse_valid(&text).ok_or_else(unreadable)?);
        let names: Vec<_> = tree["clusters"].pairs().map(|(name, _)| name.as_str()).collect();
        let cluster = match (cluster, &names[..]) {
            (Some(cluster), _) => cluster,
            (None, []) => "main".parse()?,
            (None, [only]) => only.parse()?,
            _ => bail!(Usage(format!("the tree has the clusters {}; pass --cluster", names.join(", ")))),
        };
        Ok(Self { cluster, text, tree })
    }

    fn entry(&self) -> &Value {
        &self.tree["clusters"][self.cluster.as_str()]
    }

    fn kubeconfig_secret(&self) -> String {
        format!("{}-kubeconfig", self.cluster)
    }

    /// The kubeconfig of a cluster that an import has added, while it is missing.
    pub fn secrets_to_set(&self, bastion: &Bastion) -> anyhow::Result<Vec<SecretName>> {
        let name = self.kubeconfig_secret();
        let is_needed = self.entry().is_null() || self.entry()["spec"]["kubeconfig"]["secret"] == name;
        let name = name.parse()?;
        Ok(if is_needed && !bastion.repository.secrets()?.list()?.contains(&name) { vec![name] } else { Vec::new() })
    }

    fn edited(&self, workloads: &Map<String, Value>) -> Option<String> {
        if !self.entry().is_null() {
            return tree_edit::put(&self.text, &["clusters", self.cluster.as_str(), "workloads"], workloads);
        }
        let spec = json!({"kubeconfig": {"secret": self.kubeconfig_secret()}});
        let cluster = json!({"kind": "ExternalCluster", "spec": spec, "workloads": workloads});
        tree_edit::put(&self.text, &["clusters"], &Map::from_iter([(self.cluster.to_string(), cluster)]))
    }

    pub fn write(
        &self,
        translation: &FluxTranslation,
        checkout: &ImportCheckout<'_>,
        bastion: &Bastion,
        global: &Global,
        force: bool,
    ) -> CommandResult<()> {
        let (dir, work_tree, path) = (bastion.repository.dir(), checkout.work_tree, &checkout.tree_path);
        let advice = "write it there in block style, or import into an empty repository and copy the workloads over";
        let refusal = || Usage(format!("cannot add to clusters/{} in {path}; {advice}", self.cluster));
        let text = self.edited(&translation.workloads).ok_or_else(refusal)?;
        let (secrets, identity) = (bastion.repository.secrets()?, bastion.identity()?);

        let (mut replaced, mut stale) = (Vec::new(), Vec::new());
        for (name, entry) in &translation.workloads {
            let old = &self.entry()["workloads"][name];
            if !old.is_null() && Some(old) != tree_edit::spelt(entry).as_ref() {
                replaced.push(format!("the workload {name}"));
            }
            let files = match work_tree.list(&dir.join(&translation.folder_of(name))?) {
                Err(FileError::Missing(_)) => Vec::new(),
                files => files?,
            };
            for file in files {
                match file.below(dir).and_then(|name| translation.files.get(name)) {
                    Some(bytes) if *bytes == work_tree.read(&file)? => continue,
                    Some(_) => {}
                    None => stale
                        .push(work_tree.locate(&file.parent())?.join(file.below(&file.parent()).unwrap_or_default())),
                }
                replaced.push(file.to_string());
            }
        }
        for name in secrets.list()? {
            let Some(value) = translation.secrets.get(&name) else { continue };
            if !identity.as_ref().is_some_and(|it| secrets.get(&name, it).is_ok_and(|old| old == *value)) {
                replaced.push(format!("the secret {name}"));
            }
        }
        let replaced = replaced.join(", ");
        ensure!(force || replaced.is_empty(), Usage(format!("the import would replace {replaced}; pass --force")));

        checkout.add_recipients(global)?;
        for (name, value) in &translation.secrets {
            secrets.set(name, value, identity.as_ref())?;
        }
        stale.iter().try_for_each(std::fs::remove_file)?;
        for (name, bytes) in &translation.files {
            work_tree.write(&dir.join(name)?, bytes)?;
        }
        Ok(checkout.write_tree(&text)?)
    }
}

/// The checkout, as it will be once these secrets are set.
struct WithSecrets {
    files: Arc<dyn Files>,
    secrets: Vec<RepoPath>,
}

impl Files for WithSecrets {
    fn read(&self, path: &RepoPath) -> Result<Vec<u8>, FileError> {
        if self.secrets.contains(path) { Ok(Vec::new()) } else { self.files.read(path) }
    }

    fn list(&self, path: &RepoPath) -> Result<Vec<RepoPath>, FileError> {
        if self.secrets.contains(path) { Ok(vec![path.clone()]) } else { self.files.list(path) }
    }
}

/// The mistakes that `validate` will find once these secrets are set. Flux accepts more than Orbiter does.
pub async fn mistakes(bastion: &Bastion, to_set: &[SecretName]) -> CommandResult<Vec<String>> {
    let secrets = to_set.iter().map(|name| bastion.repository.dir().join(&format!("secrets/{name}.age")));
    let secrets = secrets.collect::<Result<_, _>>()?;
    let files: Arc<dyn Files> = Arc::new(WithSecrets { files: bastion.working_files().await?, secrets });
    match bastion.load_sealed(&files).await {
        Ok(_) => Ok(Vec::new()),
        Err(CommandError::InvalidTree(mistakes)) => Ok(mistakes.iter().map(ToString::to_string).collect()),
        Err(error) => Err(error),
    }
}
