//! The files of a source, as Flux's source-controller would pack them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use orbiter_engine::files::{FileError, Files, RepoPath};
use orbiter_repo::WorkTree;
use orbiter_workloads::Json;
use serde_json::Value;
use tempfile::TempDir;

use crate::error::{CommandResult, Usage, bail, ensure};

/// What Flux leaves out of a source that has no `ignore` of its own.
const IGNORED_BY_DEFAULT: &str = "*.jpg *.jpeg *.gif *.png *.wmv *.flv *.tar.gz *.zip .github/ .circleci/ .travis.yml \
    .gitlab-ci.yml appveyor.yml .drone.yml cloudbuild.yaml codeship-services.yml codeship-steps.yml .goreleaser.yml \
    .sops.yaml .flux.yaml";

pub type SourceFiles = BTreeMap<RepoPath, Arc<[u8]>>;

pub struct Source {
    pub files: SourceFiles,
    /// A private copy of the files, for kustomize.
    copy: TempDir,
}

/// The root of the checkout that holds `path`, and the path from there.
pub fn locate(path: &Path) -> CommandResult<(PathBuf, RepoPath)> {
    let usage = |cause: String| Usage(format!("{}: {cause}; name a cluster's folder in a checkout", path.display()));
    let path = path.canonicalize().map_err(|error| usage(error.to_string()))?;
    ensure!(path.is_dir(), usage("it is no folder".to_owned()));
    let root = path.ancestors().find(|folder| folder.join(".git").exists());
    let root = root.ok_or_else(|| usage("it is in no git repository".to_owned()))?;
    Ok((root.to_owned(), RepoPath::default().join(&path.strip_prefix(root)?.to_string_lossy())?))
}

impl Source {
    /// Of a checkout, only the files that git tracks. `ignore` is that of the source's spec.
    pub fn read(folder: &Path, ignore: Option<&str>) -> CommandResult<Self> {
        let (tree, root) = (WorkTree::new(folder), RepoPath::default());
        let unreadable = |cause: String| Usage(format!("cannot read {}: {cause}", folder.display()));
        let mut paths = Vec::new();
        if folder.join(".git").exists() {
            let index = git2::Repository::open(folder).and_then(|git| git.index());
            for entry in index.map_err(|error| unreadable(format!("{}; check it", error.message())))?.iter() {
                // Flux has no submodule and no dangling link either.
                paths.extend(tree.list(&root.join(&String::from_utf8_lossy(&entry.path))?).unwrap_or_default());
            }
        } else {
            paths = tree.list(&root).map_err(|error| unreadable(error.to_string()))?;
        }
        let mut files = SourceFiles::new();
        for path in without_ignored(&tree, paths, ignore)? {
            match tree.read(&path) {
                Ok(bytes) => drop(files.insert(path, bytes.into())),
                Err(FileError::InLfs(_) | FileError::TooLarge(_)) => {}
                Err(error) => bail!(unreadable(error.to_string())),
            }
        }
        Self::of(files)
    }

    pub fn of(files: SourceFiles) -> CommandResult<Self> {
        let source = Self { files, copy: private_folder()? };
        source.files.iter().try_for_each(|(path, bytes)| write(source.copy.path(), path.as_str(), bytes))?;
        Ok(source)
    }

    pub fn folder(&self) -> &Path {
        self.copy.path()
    }

    /// Changes a file of the copy.
    pub fn replace(&self, path: &RepoPath, bytes: &[u8]) -> CommandResult<()> {
        write(self.folder(), path.as_str(), bytes)
    }

    pub fn restore(&self, path: &RepoPath) -> CommandResult<()> {
        match self.files.get(path) {
            Some(bytes) => self.replace(path, bytes),
            None => Ok(fs::remove_file(self.folder().join(path.as_str()))?),
        }
    }

    /// The files below a folder, by their path from there.
    pub fn below<'a>(&'a self, folder: &'a RepoPath) -> impl Iterator<Item = (&'a str, &'a Arc<[u8]>)> {
        let from_folder = self.files.range(folder..).take_while(|(path, _)| path.as_str().starts_with(folder.as_str()));
        from_folder.filter_map(|(path, bytes)| Some((path.below(folder)?, bytes)))
    }

    /// Carries out one `copy` of an ArtifactGenerator. `from` is the path after the source's alias.
    pub fn copy_to(&self, artifact: &mut SourceFiles, from: &str, operation: &Value) -> anyhow::Result<()> {
        let to = operation["to"].text().trim_start_matches("@artifact");
        let (root, contents) = (RepoPath::default(), from.strip_suffix("**"));
        let (path, target) = (root.join(contents.unwrap_or(from))?, root.join(to)?);
        let is_plain = !path.as_str().contains(['*', '?', '[', '{'])
            && operation["exclude"].items().is_empty()
            && matches!(operation["strategy"].text(), "" | "Overwrite");
        let is_file = self.files.contains_key(&path);
        ensure!(
            is_plain && (is_file || contents.is_some()),
            "its ArtifactGenerator copies more than single files and FOLDER/**; pass its files with --source"
        );
        if let Some(bytes) = self.files.get(&path) {
            let name = if to.ends_with('/') { from.rsplit('/').next().unwrap_or(from) } else { "" };
            artifact.insert(target.join(name)?, bytes.clone());
        }
        for (name, bytes) in self.below(&path) {
            artifact.insert(target.join(name)?, bytes.clone());
        }
        Ok(())
    }
}

/// A .sourceignore has the rules of a .gitignore, so an empty git repository is asked.
fn without_ignored(tree: &WorkTree, mut paths: Vec<RepoPath>, ignore: Option<&str>) -> CommandResult<Vec<RepoPath>> {
    let folder = private_folder()?;
    let git = git2::Repository::init(folder.path())?;
    git.config()?.set_str("core.excludesFile", "/dev/null")?;
    let defaults = if ignore.is_some() { String::new() } else { IGNORED_BY_DEFAULT.replace(' ', "\n") };
    write(folder.path(), ".git/info/exclude", defaults.as_bytes())?;
    for path in paths.iter().filter(|path| path.below(&path.parent()) == Some(".sourceignore")) {
        write(folder.path(), path.parent().join(".gitignore")?.as_str(), &tree.read(path)?)?;
    }
    git.add_ignore_rule(ignore.unwrap_or_default())?;
    paths.retain(|path| !git.is_path_ignored(path.as_str()).unwrap_or(false));
    Ok(paths)
}

/// Decrypted files pass through it.
fn private_folder() -> anyhow::Result<TempDir> {
    let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("orbiter-").permissions(permissions).tempdir();
    folder.context("cannot make a temporary folder; check TMPDIR")
}

fn write(folder: &Path, name: &str, bytes: &[u8]) -> CommandResult<()> {
    let path = folder.join(name);
    let written = fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(&path, bytes));
    Ok(written.map_err(|error| Usage(format!("cannot copy {name}: {error}; check TMPDIR and its free space")))?)
}
