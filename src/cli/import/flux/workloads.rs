//! Makes a `HelmRelease` workload of each HelmRelease, and a `Manifests` workload of a Kustomization's other objects.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::names::Name;
use orbiter_workloads::{Json, ObjectKey};
use serde_json::{Value, json};

use super::discovery::{BuiltKustomization, FluxRepository};
use super::document::other_keys;
use super::order::Order;
use super::release::{self, target_namespace};
use super::resource::{GENERATOR, HELM_RELEASE, KUSTOMIZATION, Resource, SOURCE_GROUP};
use super::translation::FluxTranslation;
use crate::cli::naming::{first_free, name_for};
use crate::error::{CommandResult, Usage, bail, ensure};

/// The keys that are carried over, and those whose job Orbiter always does in its own way.
const KNOWN_KEYS: &str = "path sourceRef dependsOn decryption postBuild targetNamespace namePrefix nameSuffix patches images \
    components ignoreMissingComponents commonMetadata buildMetadata suspend wait healthChecks prune interval retryInterval timeout";
/// This leaves room for a number within the 63 characters of a name.
const LONGEST_NAME: usize = 58;

pub async fn translate(
    flux: &mut FluxRepository,
    kustomizations: &[BuiltKustomization],
    cluster: &Name,
) -> CommandResult<FluxTranslation> {
    let mut import = WorkloadImport { flux, translation: FluxTranslation::new(cluster), names: BTreeMap::new() };
    // Releases come first: they have the first choice of names, and show which objects only Flux reads.
    for kustomization in kustomizations {
        for release in kustomization.objects.iter().filter(|it| it.key.kind == HELM_RELEASE) {
            import.add_release(release, kustomization.is_uncertain).await?;
        }
    }
    let objects = import.choose_objects(kustomizations);
    for (kustomization, objects) in kustomizations.iter().zip(objects) {
        import.add_manifests(kustomization, &objects)?;
    }
    import.add_namespaces(kustomizations);
    import.add_dependencies(kustomizations);
    if import.translation.workloads.is_empty() {
        let notes: String = import.flux.notes().iter().map(|note| format!("\n  {note}")).collect();
        ensure!(notes.is_empty(), Usage(format!("nothing could be carried over:{notes}")));
        bail!(Usage("the folder leads to no workload; name the --path of `flux bootstrap`".to_owned()));
    }
    Ok(import.translation)
}

struct WorkloadImport<'a> {
    flux: &'a mut FluxRepository,
    translation: FluxTranslation,
    /// The workload of each HelmRelease and Kustomization that has one.
    names: BTreeMap<ObjectKey, String>,
}

impl WorkloadImport<'_> {
    /// The object's own name, or else that with a word to tell it apart.
    fn free_name(&self, name: &str, word: &str) -> String {
        let is_free = |name: &str| !self.translation.workloads.contains_key(name);
        let short = |text: &str| name_for(&name_for(text).chars().take(LONGEST_NAME).collect::<String>());
        let own = Some(short(name)).filter(|name| !name.is_empty() && is_free(name));
        own.unwrap_or_else(|| first_free(&short(&format!("{name}-{word}")), is_free))
    }

    fn add(&mut self, name: String, key: &ObjectKey, kind: &str, spec: Value, is_paused: bool) {
        let entry = json!({"kind": kind, "adopt": true, "paused": is_paused.then_some(true), "spec": spec});
        self.translation.workloads.insert(name.clone(), entry);
        self.names.insert(key.clone(), name);
    }

    async fn add_release(&mut self, release: &Resource, is_uncertain: bool) -> CommandResult<()> {
        if self.names.contains_key(&release.key) {
            return Ok(());
        }
        let shown = release.shown_key();
        let name = self.free_name(&shown.name, &shown.namespace);
        match release::translate(self.flux, &mut self.translation, release, &name).await {
            Ok((spec, is_paused)) => self.add(name, &release.key, "HelmRelease", spec, is_paused || is_uncertain),
            Err(error) => {
                let folder = self.translation.folder_of(&name) + "/";
                self.translation.files.retain(|path, _| !path.starts_with(&folder));
                self.flux.leave_out(release, error)?;
            }
        }
        Ok(())
    }

    /// For each Kustomization, the objects that become manifests.
    fn choose_objects<'k>(&mut self, kustomizations: &'k [BuiltKustomization]) -> Vec<Vec<&'k Resource>> {
        let mut mentioned = BTreeSet::new();
        for object in kustomizations.iter().flat_map(|it| &it.objects) {
            if object.key.kind == HELM_RELEASE {
                collect_texts(&object.real["spec"]["values"], &mut mentioned);
            } else if !is_of_flux(object) {
                let parts = object.real.pairs().filter(|(key, _)| *key != "metadata");
                parts.for_each(|(_, part)| collect_texts(part, &mut mentioned));
            }
        }
        let (mut taken, mut chosen) = (BTreeMap::new(), Vec::new());
        for kustomization in kustomizations {
            let mut objects = Vec::new();
            for object in &kustomization.objects {
                match taken.insert(&object.key, &object.real) {
                    Some(other) if *other != object.real => {
                        self.flux
                            .note(object, "several Kustomizations have it in different ways, and the first is taken");
                    }
                    None if self.is_carried_over(object, &mentioned) => objects.push(&**object),
                    _ => {}
                }
            }
            chosen.push(objects);
        }
        chosen
    }

    /// Also notes why an object is left out, unless it has gone into the workloads in another form.
    fn is_carried_over(&mut self, object: &Resource, mentioned: &BTreeSet<&str>) -> bool {
        let Resource { key, real, .. } = object;
        let setting = |name: &str| {
            let name = format!("kustomize.toolkit.fluxcd.io/{name}");
            real.annotation(&name).or(real.label(&name)).unwrap_or_default().to_lowercase()
        };
        if [KUSTOMIZATION, HELM_RELEASE, GENERATOR].contains(&&*key.kind) || key.kind.ends_with(SOURCE_GROUP) {
            return false;
        }
        let cause = if key.kind.ends_with(".image.toolkit.fluxcd.io") {
            "Renovate updates images instead"
        } else if key.kind.ends_with(".notification.toolkit.fluxcd.io") {
            "the daemon has its own notifications and webhook"
        } else if has_flux_kind(key) {
            "only Flux's controllers know its kind"
        } else if is_of_flux(object) {
            self.flux.note("Flux itself", "is left out");
            return false;
        } else if setting("reconcile") == "disabled" || matches!(&*setting("ssa"), "ignore" | "ifnotpresent") {
            "Flux does not keep it as it is written either"
        } else if self.flux.inputs.contains(key) && !is_mentioned(&key.name, mentioned, &self.translation) {
            "only Flux reads it, and the workloads now have its values"
        } else {
            // An object that holds data needs no note, since Orbiter deletes it only with consent.
            if setting("prune") == "disabled" && !key.holds_data() {
                self.flux.note(object, "`prune: disabled` is not carried over");
            }
            return true;
        };
        self.flux.note(object, format!("is left out, since {cause}"));
        false
    }

    fn add_manifests(&mut self, kustomization: &BuiltKustomization, objects: &[&Resource]) -> CommandResult<()> {
        let (resource, spec) = (&*kustomization.resource, kustomization.resource.spec());
        for key in other_keys(spec, KNOWN_KEYS) {
            self.flux.note(resource, format!("`{key}` is not carried over"));
        }
        if spec["prune"] == false {
            self.flux.note(resource, "`prune: false` is not carried over");
        }
        if objects.is_empty() {
            return Ok(());
        }
        if spec["suspend"] == true {
            self.flux.note(resource, "is paused, since it is suspended");
        }
        let name = self.free_name(&resource.shown_key().name, "manifests");
        let folder = self.translation.folder_of(&name);
        for object in objects {
            match self.manifest(object) {
                Ok(manifest) => self.add_manifest(&folder, &object.shown_key(), &manifest),
                Err(error) => self.flux.leave_out(object, error.into())?,
            }
        }
        let waits = spec["wait"] == true || !spec["healthChecks"].items().is_empty();
        let own = json!({"path": folder, "wait": (!waits).then_some(false)});
        self.add(name, &resource.key, "Manifests", own, spec["suspend"] == true || kustomization.is_uncertain);
        Ok(())
    }

    /// All the data of a Secret becomes secrets, whether or not it was encrypted.
    fn manifest(&mut self, object: &Resource) -> anyhow::Result<Value> {
        let (mut manifest, ObjectKey { kind, namespace, name }) = (object.masked.clone(), object.shown_key());
        if kind == "Secret" {
            manifest.take_at(&["stringData"]);
            manifest.take_at(&["data"]);
            manifest.take_at(&["metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration"]);
            for (key, bytes) in object.data()? {
                manifest.put(&["data", &key], self.flux.masks.add_data(&format!("{namespace}.{name}.{key}"), &bytes));
            }
        }
        Ok(manifest)
    }

    fn add_manifest(&mut self, folder: &str, key: &ObjectKey, manifest: &Value) {
        let mut stem = name_for(&format!("{} {}", key.kind.split('.').next().unwrap_or_default(), key.name));
        stem.truncate(200);
        self.translation.add_yaml(&format!("{folder}/{stem}"), manifest, &self.flux.masks);
    }

    /// Adds the namespaces that Flux creates for releases, without a manifest.
    fn add_namespaces(&mut self, kustomizations: &[BuiltKustomization]) {
        let objects = || kustomizations.iter().flat_map(|it| &it.objects);
        let releases = objects().filter(|it| it.key.kind == HELM_RELEASE && self.names.contains_key(&it.key));
        let created =
            releases.filter(|it| it.spec()["install"]["createNamespace"] == true).map(|it| target_namespace(it));
        let is_declared =
            |name: &str| objects().any(|it| it.key == ObjectKey::new("Namespace", "", name) && !is_of_flux(it));
        let is_built_in = |name: &str| name == "default" || name.starts_with("kube-");
        let missing: BTreeSet<_> = created.filter(|name| !is_declared(name) && !is_built_in(name)).collect();
        if missing.is_empty() {
            return;
        }
        let name = self.free_name("namespaces", "of-releases");
        let folder = self.translation.folder_of(&name);
        for namespace in missing {
            let manifest = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}});
            self.add_manifest(&folder, &ObjectKey::new("Namespace", "", namespace), &manifest);
        }
        self.translation.workloads.insert(name, json!({"kind": "Manifests", "adopt": true, "spec": {"path": folder}}));
    }

    /// A paused workload is never ready, and would hold up those that depend on it.
    fn add_dependencies(&mut self, kustomizations: &[BuiltKustomization]) {
        for (name, others) in Order::new(kustomizations, &self.names).dependencies() {
            let (paused, others): (Vec<_>, Vec<_>) =
                others.into_iter().partition(|other| self.translation.workloads[*other]["paused"] == true);
            for other in paused {
                self.flux
                    .note(format!("workload {name}"), format!("add {other} to `dependsOn` once that is not paused"));
            }
            if !others.is_empty() {
                self.translation.workloads[name].put(&["spec", "dependsOn"], others);
            }
        }
    }
}

fn has_flux_kind(key: &ObjectKey) -> bool {
    key.kind.ends_with(".fluxcd.io") || key.kind.ends_with(".fluxcd.controlplane.io")
}

/// Whether the object is for Flux's controllers, or a part of their installation.
fn is_of_flux(object: &Resource) -> bool {
    has_flux_kind(&object.key) || object.real.label("app.kubernetes.io/part-of") == Some("flux")
}

/// Whether an object or a release's values may refer to the ConfigMap or Secret of this name.
fn is_mentioned(name: &str, texts: &BTreeSet<&str>, translation: &FluxTranslation) -> bool {
    let files = translation.files.values().map(Vec::as_slice).chain(translation.secrets.values().map(|it| it.expose()));
    texts.contains(name) || files.filter_map(|bytes| str::from_utf8(bytes).ok()).any(|text| has_word(text, name))
}

fn has_word(text: &str, word: &str) -> bool {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.').any(|it| it == word)
}

fn collect_texts<'a>(value: &'a Value, texts: &mut BTreeSet<&'a str>) {
    texts.extend(value.as_str());
    value.items().iter().chain(value.pairs().map(|(_, part)| part)).for_each(|part| collect_texts(part, texts));
}
