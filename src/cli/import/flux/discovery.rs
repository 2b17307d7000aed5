//! Follows a cluster's folder through all the Kustomizations that it leads to, and builds, decrypts and substitutes each.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_engine::files::RepoPath;
use orbiter_engine::secret::scrub;
use orbiter_workloads::{Json, ObjectKey};
use serde_json::{Value, json};

use super::build::build;
use super::cluster::RunningCluster;
use super::document::{parse, scalar_text};
use super::masks::{Masks, has_tokens, without_tokens};
use super::resource::{GENERATOR, KUSTOMIZATION, Resource};
use super::sops::{self, Sops};
use super::sources::{self, Source, SourceFiles};
use super::substitute::{FluxVariable, Variables, substitute};
use crate::error::{CommandError, CommandResult, Usage, bail, ensure};

/// The name and the namespace that `flux bootstrap` gives to the first Kustomization and to its source.
const BOOTSTRAP: &str = "flux-system";

/// A Flux Kustomization with the objects that it applies.
pub struct BuiltKustomization {
    pub resource: Arc<Resource>,
    /// The index of the Kustomization that applies this one.
    pub parent: Option<usize>,
    pub objects: Vec<Arc<Resource>>,
    /// Whether the cluster may have variables that the import did not see.
    pub is_uncertain: bool,
}

pub struct FluxRepository {
    checkout: PathBuf,
    cluster_folder: RepoPath,
    /// The source that stands for the checkout.
    own_source: ObjectKey,
    other_folders: Vec<(String, PathBuf)>,
    sources: BTreeMap<ObjectKey, Arc<Source>>,
    sops: Sops,
    pub cluster: RunningCluster,
    pub masks: Masks,
    /// Every object that has been built, or read from the cluster.
    pub known: BTreeMap<ObjectKey, Arc<Resource>>,
    /// The ConfigMaps and Secrets that Flux itself reads.
    pub inputs: BTreeSet<ObjectKey>,
    notes: BTreeSet<String>,
}

impl FluxRepository {
    pub fn open(path: &Path, others: &[(String, PathBuf)], sops: Sops, cluster: RunningCluster) -> CommandResult<Self> {
        let (checkout, cluster_folder) = sources::locate(path)?;
        Ok(Self {
            checkout,
            cluster_folder,
            own_source: ObjectKey::new("GitRepository.source.toolkit.fluxcd.io", BOOTSTRAP, BOOTSTRAP),
            other_folders: others.to_vec(),
            sources: BTreeMap::new(),
            sops,
            cluster,
            masks: Masks::default(),
            known: BTreeMap::new(),
            inputs: BTreeSet::new(),
            notes: BTreeSet::new(),
        })
    }

    pub fn note(&mut self, subject: impl Display, text: impl Display) {
        self.notes.insert(scrub(&without_tokens(&format!("{subject}: {text}"))));
    }

    /// Notes that `subject` is not carried over. An error of usage, such as a wrong key, ends the import instead.
    pub fn leave_out(&mut self, subject: impl Display, error: CommandError) -> CommandResult<()> {
        if matches!(error, CommandError::Usage(_)) {
            return Err(error);
        }
        self.note(subject, format!("is left out, since {error}"));
        Ok(())
    }

    pub fn notes(&self) -> &BTreeSet<String> {
        &self.notes
    }

    pub async fn build_all(&mut self) -> CommandResult<Vec<BuiltKustomization>> {
        let root = self.root().await.map_err(|error| Usage(format!("{}: {error}", self.cluster_folder)))?;
        let (mut seen, mut pending, mut built) = (BTreeSet::from([root.key.clone()]), vec![(root, None)], Vec::new());
        let mut failed = Vec::new();
        while !pending.is_empty() {
            // One Kustomization may bring the source or the variables of another.
            let ready = pending.iter().position(|(it, _)| self.has_variables_of(it)).unwrap_or(0);
            let (resource, parent) = pending.remove(ready);
            match self.build(&resource, parent).await {
                Ok(done) => {
                    let children = done.objects.iter().filter(|it| it.key.kind == KUSTOMIZATION);
                    let children = children.filter(|it| seen.insert(it.key.clone()));
                    pending.extend(children.map(|child| (child.clone(), Some(built.len()))));
                    if done.objects.iter().any(|it| is_input(&it.key)) {
                        pending.extend(failed.drain(..).map(|(resource, parent, _)| (resource, parent)));
                    }
                    self.known.extend(done.objects.iter().map(|it| (it.key.clone(), it.clone())));
                    built.push(done);
                }
                Err(error) if matches!(error, CommandError::Usage(_)) || parent.is_none() => {
                    bail!(Usage(format!("{resource}: {error}")))
                }
                Err(error) => failed.push((resource, parent, error)),
            }
        }
        failed.into_iter().try_for_each(|(resource, _, error)| self.leave_out(resource, error))?;
        Ok(built)
    }

    /// The Kustomization of the cluster's folder. After `flux bootstrap`, that folder holds it.
    async fn root(&mut self) -> CommandResult<Arc<Resource>> {
        let source = Source::read(&self.checkout, None)?;
        let folders = source.below(&self.cluster_folder).map(|(name, _)| name);
        let clusters: Vec<_> = folders.filter_map(|it| it.strip_suffix("/flux-system/gotk-sync.yaml")).collect();
        ensure!(clusters.is_empty(), "it is not a cluster's own folder; name one of {}", clusters.join(", "));
        let mut root = json!({
            "apiVersion": "kustomize.toolkit.fluxcd.io/v1",
            "kind": "Kustomization",
            "metadata": {"name": BOOTSTRAP, "namespace": BOOTSTRAP},
            "spec": {
                "path": self.cluster_folder.as_str(),
                "prune": true,
                "sourceRef": {"kind": "GitRepository", "name": BOOTSTRAP},
            },
        });
        for text in build(&source, &root["spec"], &self.sops).await? {
            let object = Arc::new(self.open_object(&text, &Value::Null, None).await?);
            let path = RepoPath::default().join(object.real["spec"]["path"].text());
            if object.key.kind == KUSTOMIZATION && path.is_ok_and(|path| path == self.cluster_folder) {
                self.own_source = object.source(&object.real["spec"]["sourceRef"]);
                root = object.real.clone();
            }
            // The root can take its own variables and the `ignore` of its source from what it applies.
            self.known.insert(object.key.clone(), object);
        }
        Ok(Arc::new(Resource::new(root.clone(), root)))
    }

    fn has_variables_of(&self, kustomization: &Resource) -> bool {
        let mut references = kustomization.real["spec"]["postBuild"]["substituteFrom"].items().iter();
        references.all(|it| self.known.contains_key(&kustomization.refers_to(it["kind"].text(), it)))
    }

    async fn build(&mut self, resource: &Arc<Resource>, parent: Option<usize>) -> CommandResult<BuiltKustomization> {
        let spec = &resource.real["spec"];
        ensure!(spec["kubeConfig"].is_null(), "it is for another cluster; import its path with --cluster");
        for key in ["targetNamespace", "namePrefix", "nameSuffix", "patches", "images", "commonMetadata"] {
            let is_secret = has_tokens(&resource.spec()[key].to_string());
            ensure!(!is_secret, "`{key}` holds a secret; move that into the objects");
        }
        let source = self.source(&resource.source(&spec["sourceRef"]))?;
        let (variables, is_uncertain) = self.variables(resource).await?;
        let substitutes = !variables.is_empty() || spec["postBuild"]["substituteStrategy"] == "Always";
        let mut objects = Vec::new();
        for text in build(&source, spec, &self.sops).await? {
            objects.push(Arc::new(self.open_object(&text, spec, substitutes.then_some(&variables)).await?));
        }
        Ok(BuiltKustomization { resource: resource.clone(), parent, objects, is_uncertain })
    }

    /// The variables, and whether an optional ConfigMap or Secret could not be looked for in the cluster.
    async fn variables(&mut self, resource: &Resource) -> CommandResult<(Variables, bool)> {
        let (mut variables, mut is_uncertain) = (Variables::new(), false);
        let mut add = |holder: &Resource, name: &str, value: &str, is_secret: bool| {
            let ObjectKey { namespace, name: holder, .. } = holder.shown_key();
            let hint = is_secret.then(|| format!("{namespace}.{holder}.{name}"));
            variables.insert(name.to_owned(), FluxVariable { value: value.replace('\n', ""), hint });
        };
        let post_build = &resource.real["spec"]["postBuild"];
        for reference in post_build["substituteFrom"].items() {
            let Some(holder) = self.input(resource, reference["kind"].text(), reference).await? else {
                is_uncertain |= !self.cluster.is_known();
                continue;
            };
            for (name, value) in holder.data()? {
                let is_secret =
                    holder.key.kind == "Secret" || holder.masked["data"][&name] != holder.real["data"][&name];
                add(&holder, &name, &String::from_utf8_lossy(&value), is_secret);
            }
        }
        for (name, value) in post_build["substitute"].pairs() {
            add(resource, name, &scalar_text(value), resource.spec()["postBuild"]["substitute"][name] != *value);
        }
        Ok((variables, is_uncertain))
    }

    /// A ConfigMap or a Secret that `user` refers to, from the repository or else from the cluster. It is `None` only if
    /// the reference is optional.
    pub async fn input(
        &mut self,
        user: &Resource,
        kind: &str,
        reference: &Value,
    ) -> CommandResult<Option<Arc<Resource>>> {
        ensure!(matches!(kind, "ConfigMap" | "Secret"), "it refers to the unknown kind {kind:?}; correct that");
        let key = user.refers_to(kind, reference);
        self.inputs.insert(key.clone());
        if !self.known.contains_key(&key) {
            let live = self.cluster.get(&key).await?;
            if live.is_object() {
                self.known.insert(key.clone(), Arc::new(Resource::new(live.clone(), live)));
            } else if reference["optional"] != true {
                ensure!(self.cluster.is_known(), "{key} is not in the repository; pass --kubeconfig");
                bail!("{key} is neither in the repository nor in the cluster; create it");
            } else if !self.cluster.is_known() {
                self.note(
                    user,
                    format!("the cluster may have the optional {key}, so this is paused; pass --kubeconfig"),
                );
            }
        }
        Ok(self.known.get(&key).cloned())
    }

    async fn open_object(
        &mut self,
        text: &str,
        spec: &Value,
        variables: Option<&Variables>,
    ) -> CommandResult<Resource> {
        const PREFIX: &str = "kustomize.toolkit.fluxcd.io";
        let sealed = parse("what kustomize built", text.as_bytes())?;
        let key = Resource::new(sealed.clone(), Value::Null).key;
        let is_off = |feature: &str| {
            let name = format!("{PREFIX}/{feature}");
            [sealed.label(&name), sealed.annotation(&name)]
                .iter()
                .flatten()
                .any(|it| it.eq_ignore_ascii_case("disabled"))
        };
        // Without `decryption`, an operator's own kind is meant to reach the cluster encrypted.
        let decrypts = (!key.is_custom() || spec["decryption"].is_object()) && !is_off("decrypt");
        let (mut real, mut public) = (text.to_owned(), text.to_owned());
        if decrypts && sealed["sops"]["mac"].is_string() {
            let opened = self.sops.decrypt(&key.to_string(), text.as_bytes(), "yaml", "yaml").await?;
            real = String::from_utf8_lossy(&opened).into_owned();
        }
        if let Some(variables) = variables.filter(|_| !is_off("substitute")) {
            real = substitute(&real, variables, &mut self.masks).with_context(|| key.to_string())?.real;
            let done = substitute(&public, variables, &mut self.masks).with_context(|| key.to_string())?;
            for name in done.undefined {
                self.note(&key, format!("${{{name}}} has no value, and becomes empty"));
            }
            public = done.masked;
        }
        let (mut real, public) =
            (parse(&key.to_string(), real.as_bytes())?, parse(&key.to_string(), public.as_bytes())?);
        if decrypts && key.kind == "Secret" {
            self.decrypt_files(&key, &mut real).await?;
        }
        let masked = self.masks.hide(&format!("{}.{}", key.namespace, key.name), &real, &public);
        let mut resource = Resource::new(real, masked);
        for (map, entries) in spec["commonMetadata"].pairs() {
            for (name, value) in entries.pairs() {
                resource.masked.put(&["metadata", map, name], value.clone());
            }
        }
        Ok(resource)
    }

    /// An entry of a Secret can be a whole file that sops encrypted.
    async fn decrypt_files(&self, key: &ObjectKey, secret: &mut Value) -> CommandResult<()> {
        for (name, value) in secret.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
            let sealed = BASE64_STANDARD.decode(value.text().replace('\n', "")).unwrap_or_default();
            if let Some(format) = sops::format_in(&sealed) {
                let opened =
                    self.sops.decrypt(&format!("{name} of {key}"), &sealed, format, sops::format_for(name)).await?;
                *value = BASE64_STANDARD.encode(opened).into();
            }
        }
        Ok(())
    }

    pub fn source(&mut self, key: &ObjectKey) -> CommandResult<Arc<Source>> {
        if let Some(source) = self.sources.get(key) {
            return Ok(source.clone());
        }
        let spec = |key| self.known.get(key).map_or(&Value::Null, |it| &it.real["spec"]);
        let (own, this) = (spec(&self.own_source), spec(key));
        let is_own =
            *key == self.own_source || own["url"].is_string() && ["url", "ref"].iter().all(|it| own[it] == this[it]);
        let names = [key.name.clone(), format!("{}/{}", key.namespace, key.name)];
        let given = self.other_folders.iter().find(|(name, _)| names.contains(name)).map(|(_, folder)| folder);
        let source = Arc::new(match given.or(is_own.then_some(&self.checkout)) {
            Some(folder) => {
                ensure!(
                    this["include"].is_null() || given.is_some(),
                    "{key} has `include`; pass its files with --source"
                );
                Source::read(folder, this["ignore"].as_str())?
            }
            None if key.kind.starts_with("ExternalArtifact.") => self.generate(key)?,
            None => bail!("its files are in {key}; pass --source {}=FOLDER", key.name),
        });
        self.sources.insert(key.clone(), source.clone());
        Ok(source)
    }

    /// The ExternalArtifact that an ArtifactGenerator makes.
    fn generate(&mut self, key: &ObjectKey) -> CommandResult<Source> {
        let generators = self.known.values().filter(|it| it.key.kind == GENERATOR && it.key.namespace == key.namespace);
        let mut found = generators.filter_map(|generator| {
            let artifact = generator.real["spec"]["artifacts"].items().iter().find(|it| it["name"] == key.name)?;
            Some((generator.clone(), artifact.clone()))
        });
        let missing = || format!("no ArtifactGenerator makes {key}; pass --source {}=FOLDER", key.name);
        let ((generator, artifact), mut files) = (found.next().with_context(missing)?, SourceFiles::new());
        for operation in artifact["copy"].items() {
            let (alias, from) = operation["from"].text().trim_start_matches('@').split_once('/').unwrap_or_default();
            let mut inputs = generator.real["spec"]["sources"].items().iter();
            let input = inputs.find(|it| it["alias"] == alias && it["kind"] != "ExternalArtifact");
            self.source(&generator.source(input.with_context(missing)?))?.copy_to(&mut files, from, operation)?;
        }
        Source::of(files)
    }
}

/// Whether a Kustomization that could not be built may have lacked this object.
fn is_input(key: &ObjectKey) -> bool {
    matches!(&*key.kind, "ConfigMap" | "Secret") || key.kind.contains(".source.")
}
