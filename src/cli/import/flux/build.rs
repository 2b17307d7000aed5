//! Builds the path of a Flux Kustomization with the kustomize inside kubectl, as kustomize-controller does.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use orbiter_engine::files::RepoPath;
use orbiter_engine::process::{self, ProgramError};
use orbiter_engine::yaml;
use orbiter_workloads::Json;
use serde_json::{Value, json};

use super::document::parse;
use super::sops::{self, Sops};
use super::sources::Source;
use crate::error::{CommandResult, Usage, bail, ensure};

const FILE_NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// No connection can be made to this port, so a download that the check for remote resources missed fails.
const NO_PROXY_THERE: &str = "http://127.0.0.1:65536";
/// The words of kustomize's errors that are shown. The rest can quote an object, a patch or a line of an env file.
const CAUSES: [&str; 13] = [
    "no such file or directory",
    "MalformedYAMLError",
    "invalid Kustomization",
    "missing Resource metadata",
    "missing metadata.name",
    "missing kind",
    "may not add resource with an already registered id",
    "cycle detected",
    "no resource matches strategic merge patch",
    "unable to parse SM or JSON patch",
    "invalid utf8 bytes",
    "invalid literal source",
    "illegally repeats the key",
];

/// Returns the text of each object.
pub async fn build(source: &Source, spec: &Value, sops: &Sops) -> CommandResult<Vec<String>> {
    let folder = RepoPath::default().join(spec["path"].text())?;
    ensure!(source.below(&folder).next().is_some(), "its source has no files in {folder}; add them to git");
    let (file, mut kustomization) = match kustomization_in(source, &folder)? {
        Some(found) => found,
        None => (folder.join(FILE_NAMES[0])?, json!({"resources": scan(source, &folder)})),
    };
    add_overrides(&mut kustomization, spec, |path| {
        folder.join(path).is_ok_and(|it| source.below(&it).next().is_some())
    });
    let mut changed = BTreeMap::from([(file, yaml::escaped_json(&kustomization).into_bytes())]);
    // A generated Secret's name has a hash of the decrypted content, so these are decrypted first.
    for (path, format) in generator_inputs(source, &folder, kustomization)? {
        if let Some(sealed) = source.files.get(&path).filter(|bytes| sops::format_in(bytes).is_some()) {
            let opened = sops.decrypt(path.as_str(), sealed, format, format).await?;
            changed.insert(path, opened);
        }
    }
    changed.iter().try_for_each(|(path, bytes)| source.replace(path, bytes))?;
    let output = kustomize(source, &folder).await;
    changed.keys().try_for_each(|path| source.restore(path))?;
    // Go's YAML also ends a line with a separator.
    let output = output?;
    let lines: Vec<_> = output.split_inclusive(['\n', '\u{2028}', '\u{2029}']).collect();
    Ok(lines.split(|line| *line == "---\n").map(|lines| lines.concat()).filter(|text| !text.is_empty()).collect())
}

fn kustomization_in(source: &Source, folder: &RepoPath) -> anyhow::Result<Option<(RepoPath, Value)>> {
    let mut files = FILE_NAMES.iter().filter_map(|name| source.files.get_key_value(&folder.join(name).ok()?));
    files.next().map(|(file, bytes)| Ok((file.clone(), parse(file.as_str(), bytes)?))).transpose()
}

/// A folder without a kustomization stands for all its YAML files, and for the kustomizations below it.
fn scan(source: &Source, folder: &RepoPath) -> BTreeSet<String> {
    let has_kustomization = |inner: &&str| {
        FILE_NAMES
            .iter()
            .any(|name| folder.join(&format!("{inner}/{name}")).is_ok_and(|it| source.files.contains_key(&it)))
    };
    let resource = |path: &str| {
        let outermost = path.match_indices('/').map(|(end, _)| &path[..end]).find(has_kustomization);
        let is_yaml = path.ends_with(".yaml") || path.ends_with(".yml");
        outermost.or(is_yaml.then_some(path)).map(|path| format!("./{path}"))
    };
    source.below(folder).filter_map(|(path, _)| resource(path)).collect()
}

fn add_overrides(kustomization: &mut Value, spec: &Value, exists: impl Fn(&str) -> bool) {
    let replaced = ["namePrefix", "nameSuffix", "buildMetadata"].map(|key| (key, key));
    for (from, to) in replaced.into_iter().chain([("targetNamespace", "namespace")]) {
        if !spec[from].is_null() {
            kustomization.put(&[to], spec[from].clone());
        }
    }
    // With a list of resources, even an empty one, kustomize does not refuse the kustomization as empty.
    for key in ["resources", "patches", "components"] {
        let is_skipped =
            |it: &Value| key == "components" && spec["ignoreMissingComponents"] == true && !exists(it.text());
        let added = spec[key].items().iter().filter(|item| !is_skipped(item));
        let all: Vec<_> = kustomization[key].items().iter().chain(added).cloned().collect();
        kustomization.put(&[key], all);
    }
    let mut images = kustomization["images"].items().to_vec();
    for image in spec["images"].items() {
        let Some(old) = images.iter_mut().find(|old| old["name"] == image["name"]) else {
            images.push(image.clone());
            continue;
        };
        if image["newTag"].is_string() || image["digest"].is_string() {
            old.take_at(&["newTag"]);
            old.take_at(&["digest"]);
        }
        image.pairs().for_each(|(key, value)| old.put(&[key], value.clone()));
    }
    kustomization.put(&["images"], images);
}

/// The files of every `secretGenerator` that the kustomization reaches, each with its format for sops.
fn generator_inputs(source: &Source, root: &RepoPath, own: Value) -> anyhow::Result<BTreeMap<RepoPath, &'static str>> {
    let (mut inputs, mut visited, mut pending) = (BTreeMap::new(), BTreeSet::new(), vec![(root.clone(), own)]);
    while let Some((folder, kustomization)) = pending.pop() {
        for generator in kustomization["secretGenerator"].items() {
            for file in generator["files"].items().iter().map(Json::text) {
                let (key, path) = file.split_once('=').unwrap_or((file, file));
                inputs.insert(folder.join(path)?, sops::format_for(key));
            }
            for file in generator["envs"].items().iter().map(Json::text) {
                let format = Some(sops::format_for(file)).filter(|format| *format != "binary");
                inputs.insert(folder.join(file)?, format.unwrap_or("dotenv"));
            }
        }
        let included = ["resources", "bases", "components"].into_iter().flat_map(|key| kustomization[key].items());
        for entry in included.map(Json::text) {
            let is_remote = entry.contains("://") || entry.starts_with("git@") || entry.starts_with("github.com");
            ensure!(!is_remote, "{folder} has a remote resource; copy it into git, as `kustomize localize` does");
            let path = folder.join(entry)?;
            // kustomize splits a file into documents only at line feeds, and drops all but the first of each piece.
            let hides_documents = source.files.get(&path).is_some_and(|it| it.windows(4).any(|it| it == b"\r---"));
            ensure!(!hides_documents, "kustomize may miss parts of {path}, whose lines end with CR; use LF");
            if visited.insert(path.clone()) {
                pending.extend(kustomization_in(source, &path)?.map(|(_, kustomization)| (path, kustomization)));
            }
        }
    }
    Ok(inputs)
}

async fn kustomize(source: &Source, folder: &RepoPath) -> CommandResult<String> {
    let mut command = process::renderer("kubectl");
    command.args(["kustomize", "--load-restrictor=LoadRestrictionsNone"]).arg(source.folder().join(folder.as_str()));
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", "/nonexistent");
    command.envs([("GIT_ALLOW_PROTOCOL", "none"), ("HTTP_PROXY", NO_PROXY_THERE), ("HTTPS_PROXY", NO_PROXY_THERE)]);
    match process::run(&mut command, &[], Duration::from_mins(2)).await {
        Ok(output) => Ok(String::from_utf8_lossy(&output).into_owned()),
        Err(error @ ProgramError::Missing(_)) => Err(Usage(error.to_string()).into()),
        Err(ProgramError::Other(error)) => Err(error.into()),
        Err(ProgramError::Failed { output, .. }) => {
            let next = "its message may quote a secret, so read it with `kubectl kustomize` or `flux build`";
            bail!("kustomize cannot build {folder} ({}); {next}", safe_cause(&output, source))
        }
    }
}

/// One of [`CAUSES`], with the file and the line if the error names them.
fn safe_cause(error: &str, source: &Source) -> String {
    let mut cause = CAUSES.into_iter().find(|cause| error.contains(cause)).unwrap_or("another error").to_owned();
    let is_file = |name: &&str| source.files.keys().any(|path| path.as_str().rsplit('/').next() == Some(*name));
    if let Some(file) = error.rsplit(['\'', '"', '[', ']', '/']).find(is_file) {
        cause += &format!(" in {file}");
    }
    let line = error.split_once("yaml: line ").and_then(|(_, rest)| rest.split(':').next()?.parse::<u32>().ok());
    cause.extend(line.map(|line| format!(" at line {line}")));
    cause
}
