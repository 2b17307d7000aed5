//! `Manifests`: a file or folder of Kubernetes objects, or a kustomization.

pub(crate) mod kustomize;

use std::sync::Arc;

use orbiter_engine::files::RepoPath;
use orbiter_engine::tree::Adapt;
use orbiter_engine::words::count;
use orbiter_engine::yaml::At;

use crate::blueprint::{Generator, Manifest};
use crate::common::workload_spec;
use crate::declared::{Workload, workload};
use crate::object::read;

workload_spec! {
    #[schemars(rename = "ManifestsSpec")]
    pub struct Spec {
        /// A file, a folder of YAML and JSON files at any depth, or a folder with a kustomization.
        pub path: At<String>,
        /// It is the cluster's pod network: it goes first, and only `destroy: true` removes any of it.
        #[serde(default)]
        pub network: bool,
    }
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<Workload>> {
    let spec: Spec = adapt.spec()?;
    let mut blueprint = spec.blueprint(adapt);
    blueprint.network = spec.network;
    let path = adapt.resolve(&spec.path)?;
    let files = adapt.found(&spec.path.place, adapt.files().list(&path))?;
    let root = if files == [path.clone()] { path.parent() } else { path.clone() };
    if files.iter().any(|file| kustomize::is_kustomization_of(file, &root)) {
        blueprint.generator =
            Some(Generator::Kustomize { files: kustomize::gather(adapt, &root, &spec.path.place), root });
        return Some(workload(format!("the kustomization {path}"), blueprint));
    }
    let (before, mut is_readable) = (blueprint.manifests.len(), true);
    for file in files.iter().filter(|file| file.below(&path).is_none_or(is_manifest)) {
        let read = read_file(adapt, file, &spec.path);
        is_readable &= read.is_some();
        blueprint.manifests.extend(read.into_iter().flatten());
    }
    if is_readable && blueprint.manifests.len() == before {
        // An empty folder is more often an accident than a request to delete everything.
        let suggestion = "add a .yaml, .yml or .json file with one, or remove the workload";
        adapt.mistake(&spec.path.place, format!("{path} holds no object"), suggestion);
    }
    Some(workload(count(blueprint.manifests.len(), "object"), blueprint))
}

fn is_manifest(path: &str) -> bool {
    let name = path.strip_suffix(".j2").unwrap_or(path).to_lowercase();
    [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
        && !path.split('/').any(|part| part.starts_with('.'))
}

fn read_file(adapt: &mut Adapt<'_>, file: &RepoPath, named: &At<String>) -> Option<Vec<Manifest>> {
    let content = crate::common::content(adapt, &At { value: format!("/{file}"), place: named.place.clone() })?;
    let mut mistakes = Vec::new();
    let manifests = read::manifests(file.as_str(), content.expose(), &mut mistakes);
    let is_valid = mistakes.is_empty();
    mistakes.into_iter().for_each(|mistake| adapt.report(mistake));
    is_valid.then(|| manifests.into_iter().map(|it| Manifest { sensitive: content.is_secret(), ..it }).collect())
}
