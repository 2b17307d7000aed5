//! Kustomizations, built by the kustomize inside kubectl. It sees only files of the commit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use orbiter_engine::files::RepoPath;
use orbiter_engine::mistake::{Mistake, Place};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{self, YamlNode};
use orbiter_engine::{process, text};

use crate::blueprint::{FileSet, Manifest};
use crate::error::{ErrorKind, WorkloadResult};
use crate::object::read;
use crate::tools::{self, scratch_folder};

const FILE_NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// The keys whose entries may name another folder. In lower case: kustomize takes a key in any.
const INCLUDING: [&str; 6] = ["bases", "components", "generators", "resources", "transformers", "validators"];
/// The keys whose entries name a file, which kustomize keeps inside the folder but would also take from a URL.
const LOADING: [&str; 7] = ["configurations", "crds", "env", "envs", "files", "patchesstrategicmerge", "path"];
/// No connection can be made to this port, so a download that the checks missed fails.
const NO_PROXY_THERE: &str = "http://127.0.0.1:65536";

pub fn is_kustomization_of(file: &RepoPath, folder: &RepoPath) -> bool {
    file.below(folder).is_some_and(|name| FILE_NAMES.contains(&name))
}

/// Every file that the kustomization in `root` can reach: those of its folder, and of the folders that it names.
pub fn gather(adapt: &mut Adapt<'_>, root: &RepoPath, place: &Place) -> FileSet {
    let (mut files, mut visited, mut parsed) = (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
    let mut pending = vec![(root.clone(), place.clone())];
    while let Some((path, place)) = pending.pop() {
        if !visited.insert(path.clone()) {
            continue;
        }
        for file in adapt.found(&place, adapt.files().list(&path)).into_iter().flatten() {
            let Some(mut bytes) = adapt.found(&place, adapt.files().read(&file)) else { continue };
            if is_kustomization_of(&file, &path) {
                let mut mistakes = Vec::new();
                let root = yaml::parse_as_kubernetes(file.as_str(), &bytes, &mut mistakes).unwrap_or_default();
                pending.extend(references(&path, &root, &mut mistakes));
                parsed.extend(parsed_files(&path, &root));
                // Kustomize gets JSON, so that it cannot read the file differently from how it was checked.
                bytes = yaml::escaped_json(&read::json(&root, &mut mistakes)).into();
                mistakes.into_iter().for_each(|mistake| adapt.report(mistake));
            }
            // A parent folder may list a kustomization again, and must not replace its JSON.
            if is_kustomization_of(&file, &path) || !files.contains_key(file.as_str()) {
                files.insert(file.as_str().to_owned(), bytes);
            }
        }
    }
    for (file, is_yaml) in parsed {
        if let Some(bytes) = files.get_mut(file.as_str()) {
            prepare(&file, bytes, is_yaml).unwrap_or_else(|mistake| adapt.report(mistake));
        }
    }
    Arc::new(files)
}

/// The paths that kustomize may parse, and whether as YAML. It copies a generator's `files` unparsed.
fn parsed_files(folder: &RepoPath, root: &YamlNode) -> Vec<(RepoPath, bool)> {
    let parsed = |entry: &YamlNode| {
        let key = entry.place.key.to_lowercase();
        let is_parsed = key != "files" && (INCLUDING.contains(&&*key) || LOADING.contains(&&*key));
        if is_parsed { Some((folder.join(entry.text()?).ok()?, !key.starts_with("env"))) } else { None }
    };
    read::texts(root).into_iter().filter_map(parsed).collect()
}

/// Kustomize has no limit on aliases, and of a file in UTF-16 it silently reads the first document alone.
fn prepare(file: &RepoPath, bytes: &mut Vec<u8>, is_yaml: bool) -> Result<(), Mistake> {
    *bytes = text::decode(bytes).map_err(|error| error.in_file(file.as_str()))?.into_owned().into();
    if is_yaml { yaml::parse_leniently(file.as_str(), bytes).map(drop) } else { Ok(()) }
}

/// The paths that a kustomization includes. Those that would lead out of the commit are mistakes.
fn references(folder: &RepoPath, root: &YamlNode, mistakes: &mut Vec<Mistake>) -> Vec<(RepoPath, Place)> {
    let mut found = Vec::new();
    for (key, value) in root.entries().iter().map(|(key, value)| (&key.place, value)) {
        if !key.key.is_ascii() {
            mistakes.push(Mistake::new(key, "not a key of a kustomization", "correct it"));
        }
        let includes = INCLUDING.contains(&key.key.to_lowercase().as_str());
        for entry in read::texts(value) {
            let text = entry.text().unwrap_or_default();
            let is_inline = text.contains('\n');
            let is_remote = text.contains("://") || text.starts_with("git@") || text.starts_with("github.com");
            if is_remote && !is_inline && (includes || LOADING.contains(&entry.place.key.to_lowercase().as_str())) {
                let message = "the commit does not fix what a remote resource holds";
                let suggestion = "copy it into the repository, as `kustomize localize` does";
                mistakes.push(Mistake::new(&entry.place, message, suggestion));
            } else if includes && is_inline && text.split('/').any(|part| part == "..") {
                // Kustomize treats as a path whatever it cannot read as an object.
                mistakes.push(Mistake::new(&entry.place, "text in place may not hold `/../`", "move it to a file"));
            } else if includes && !is_inline {
                let path = folder.join(text).map_err(|error| mistakes.push(Mistake::from_error(&entry.place, error)));
                found.extend(path.ok().map(|path| (path, entry.place.clone())));
            }
        }
    }
    found
}

pub async fn build(root: &RepoPath, files: &FileSet) -> WorkloadResult<Vec<Manifest>> {
    let folder = scratch_folder(files.iter().map(|(name, bytes)| (name.clone(), &bytes[..])))?;
    let mut command = process::renderer("kubectl");
    command.arg("kustomize").arg(folder.path().join(root.as_str())).env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", "/nonexistent");
    command.envs([("GIT_ALLOW_PROTOCOL", "none"), ("HTTP_PROXY", NO_PROXY_THERE), ("HTTPS_PROXY", NO_PROXY_THERE)]);
    let output = tools::run(&mut command, &[], Duration::from_mins(2)).await.map_err(|error| {
        let cause = error.message.replace(&format!("{}/", folder.path().display()), "");
        error.kind.with(format!("{cause}; try `kubectl kustomize {root}`"))
    })?;
    let mut mistakes = Vec::new();
    let manifests = read::manifests(&format!("{root} (kustomized)"), &output, &mut mistakes);
    match mistakes.first() {
        Some(mistake) => Err(ErrorKind::Other.with(mistake.to_string())),
        None if manifests.is_empty() => {
            let message = format!("the kustomization {root} makes no object; add one, or remove the workload");
            Err(ErrorKind::Other.with(message))
        }
        None => Ok(manifests),
    }
}
