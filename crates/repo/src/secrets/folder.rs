//! An orb's `secrets/` in a work tree. Only ciphertext reaches the disk, and each file is replaced atomically.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use orbiter_engine::files::{FileError, Files, LARGEST_FILE, RepoPath};
use orbiter_engine::mistake::suggest;
use orbiter_engine::names::SecretName;
use orbiter_engine::secret::{Secret, Vault};
use tempfile::TempPath;

use super::{Identity, Recipients};
use crate::disk::{folder_of, stage};
use crate::files::WorkTree;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WrittenSecret {
    Created,
    Replaced,
    Unchanged,
}

pub struct SecretFolder {
    tree: WorkTree,
    dir: RepoPath,
}

impl SecretFolder {
    /// `dir` is the orb's folder.
    pub fn new(tree: WorkTree, dir: RepoPath) -> Self {
        Self { tree, dir }
    }

    pub fn path(&self, name: &SecretName) -> Result<RepoPath, FileError> {
        Self::path_in(&self.dir, name)
    }

    /// The file of a secret of the orb in `dir`.
    pub fn path_in(dir: &RepoPath, name: &SecretName) -> Result<RepoPath, FileError> {
        dir.join(&format!("secrets/{name}.age"))
    }

    /// The secrets of the orb in `dir`, in a work tree or a commit.
    pub fn list_in(files: &dyn Files, dir: &RepoPath) -> Result<Vec<SecretName>, FileError> {
        let folder = dir.join("secrets")?;
        let found = match files.list(&folder) {
            Err(FileError::Missing(_)) => Vec::new(),
            found => found?,
        };
        Ok(found.iter().filter_map(|file| file.below(&folder)?.strip_suffix(".age")?.parse().ok()).collect())
    }

    /// One secret of the orb in `dir`, in a work tree or a commit.
    pub fn get_in(files: &dyn Files, dir: &RepoPath, name: &SecretName, identity: &Identity) -> anyhow::Result<Secret> {
        let path = Self::path_in(dir, name)?;
        let encrypted = match files.read(&path) {
            Err(FileError::Missing(_)) => return Err(missing(name, &Self::list_in(files, dir)?)),
            encrypted => encrypted?,
        };
        identity.open(&encrypted).map_err(|cause| anyhow!("cannot decrypt {path}: {cause}"))
    }

    pub fn list(&self) -> Result<Vec<SecretName>, FileError> {
        Self::list_in(&self.tree, &self.dir)
    }

    pub fn get(&self, name: &SecretName, identity: &Identity) -> anyhow::Result<Secret> {
        Self::get_in(&self.tree, &self.dir, name, identity)
    }

    /// Encrypts and writes `value`. If `identity` is given and the old file holds the same value, nothing is written.
    pub fn set(&self, name: &SecretName, value: &Secret, identity: Option<&Identity>) -> anyhow::Result<WrittenSecret> {
        let recipients = self.recipients()?;
        if identity.is_some_and(|identity| self.get(name, identity).is_ok_and(|old| old == *value)) {
            return Ok(WrittenSecret::Unchanged);
        }
        let (staged, place) = self.stage(name, value, &recipients)?;
        let written = if place.exists() { WrittenSecret::Replaced } else { WrittenSecret::Created };
        put_in_place((staged, place))?;
        Ok(written)
    }

    /// If the secret's file is a link, this removes the link and not its target.
    pub fn remove(&self, name: &SecretName) -> anyhow::Result<()> {
        let path = self.path(name)?;
        match fs::remove_file(self.tree.locate(&path.parent())?.join(format!("{name}.age"))) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(missing(name, &self.list()?)),
            removed => removed.map_err(|error| anyhow!("cannot remove {path}: {error}; check its permissions")),
        }
    }

    /// Encrypts every secret to the present list. No file is replaced until all new ones are on the disk.
    pub fn rekey(&self, identity: &Identity) -> anyhow::Result<Vec<SecretName>> {
        let (recipients, names) = (self.recipients()?, self.list()?);
        recipients.require(identity)?;
        let staged = names.iter().map(|name| self.stage(name, &self.get(name, identity)?, &recipients));
        staged.collect::<anyhow::Result<Vec<_>>>()?.into_iter().try_for_each(put_in_place)?;
        Ok(names)
    }

    pub fn recipients(&self) -> anyhow::Result<Recipients> {
        let read = Recipients::read(&self.tree, &self.dir)
            .map_err(|mistakes| anyhow!(mistakes.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")))?;
        let path = self.dir.join(Recipients::FILE)?;
        read.with_context(|| {
            format!("{path} does not exist; make its folder, and write it with `age-keygen -y IDENTITY > {path}`")
        })
    }

    fn stage(&self, name: &SecretName, value: &Secret, recipients: &Recipients) -> anyhow::Result<(TempPath, PathBuf)> {
        let (path, encrypted) = (self.path(name)?, recipients.encrypt(value.expose())?);
        ensure!(encrypted.len() as u64 <= LARGEST_FILE, FileError::TooLarge(path));
        let place = self.tree.locate(&path)?;
        let staged = stage(folder_of(&place), &encrypted, 0o644)
            .map_err(|error| anyhow!("cannot write {path}: {error}; check its folder's permissions and free space"))?;
        Ok((staged.into_temp_path(), place))
    }
}

fn put_in_place((staged, place): (TempPath, PathBuf)) -> anyhow::Result<()> {
    staged.persist(&place).map_err(|error| anyhow!("cannot replace {}: {}; check it", place.display(), error.error))
}

fn missing(name: &SecretName, known: &[SecretName]) -> anyhow::Error {
    anyhow!("there is no secret `{name}`; {}", suggest(name.as_str(), known.iter().map(SecretName::as_str)))
}
