//! Which secrets and readers differ. Without an identity, a new value looks like the old one encrypted anew.

use std::collections::BTreeMap;

use orbiter_engine::files::{Files, RepoPath};
use orbiter_engine::names::{SecretName, TreePath};
use orbiter_engine::plan::Action;
use orbiter_repo::{Recipients, SecretFolder};

use super::{Review, changed};

const TARGET: &str = "secrets";

impl Review<'_> {
    pub(super) fn secrets(&mut self, old: &dyn Files, new: &dyn Files, dir: &RepoPath) -> anyhow::Result<()> {
        let root = TreePath::root();
        let readers = |files| Recipients::read(files, dir).ok().flatten().map(|list| list.keys()).unwrap_or_default();
        let (before, after) = (readers(old), readers(new));
        for key in after.difference(&before) {
            self.step(&root, TARGET, Action::safe(format!("let {key} read all secrets")));
        }
        for key in before.difference(&after) {
            self.step(&root, TARGET, Action::safe(format!("take {key} off the readers")));
        }
        let (old, new) = (encrypted(old, dir)?, encrypted(new, dir)?);
        if before != after && new.iter().any(|(name, encrypted)| old.get(name) == Some(encrypted)) {
            self.notice(&root, TARGET, "the readers change, but not every secret does; run `orbiter secret rekey`");
        }
        for (name, old, new) in changed(&old, &new) {
            let verb = match (old, new) {
                (None, _) => "add",
                (_, None) => "remove",
                _ => "change or rekey",
            };
            self.step(&root, TARGET, Action::safe(format!("{verb} the secret {name}")));
            self.changed_secrets.insert(name.to_string());
        }
        Ok(())
    }

    /// Whether rendered text holds the placeholder of a secret that may have a new value.
    pub(super) fn uses_changed_secret(&self, rendered: &[u8]) -> bool {
        let text = String::from_utf8_lossy(rendered);
        let mut placeholders = text.split("<secret ").skip(1).filter_map(|rest| rest.split_once('>'));
        placeholders.any(|(name, _)| self.changed_secrets.contains(name))
    }
}

fn encrypted(files: &dyn Files, dir: &RepoPath) -> anyhow::Result<BTreeMap<SecretName, Vec<u8>>> {
    let read = |name: SecretName| Ok((name.clone(), files.read(&SecretFolder::path_in(dir, &name)?)?));
    SecretFolder::list_in(files, dir)?.into_iter().map(read).collect()
}
