//! The checkout that an import writes to.

use orbiter_engine::files::{Files, RepoPath};
use orbiter_engine::names::Name;
use orbiter_engine::yaml;
use orbiter_repo::{Identity, Recipients, Repository, WorkTree};

use crate::cli::naming::name_after;
use crate::cli::{Global, init};
use crate::error::{CommandResult, Usage, ensure};

pub struct ImportCheckout<'a> {
    repository: &'a Repository,
    pub work_tree: &'a WorkTree,
    /// orb.yml, unless the checkout spells it orb.yaml.
    pub tree_path: RepoPath,
    pub old_tree: Option<Vec<u8>>,
}

impl<'a> ImportCheckout<'a> {
    pub fn open(repository: &'a Repository) -> CommandResult<Self> {
        let work_tree = repository.work_tree();
        let work_tree =
            work_tree.ok_or_else(|| Usage("an import writes a checkout; run it in one, without --repo".to_owned()))?;
        let other = repository.dir().join("orb.yaml")?;
        let tree_path = if work_tree.read(&other).is_ok() { other } else { repository.dir().join("orb.yml")? };
        Ok(Self { repository, work_tree, old_tree: work_tree.read(&tree_path).ok(), tree_path })
    }

    /// The name in the present tree, or else one made from the folder's name.
    pub fn orb_name(&self) -> anyhow::Result<Name> {
        let name_in = |tree| yaml::parse("orb.yml", tree, &mut Vec::new())?.get("name")?.text()?.parse().ok();
        match self.old_tree.as_deref().and_then(name_in) {
            Some(name) => Ok(name),
            None => Ok(name_after(&self.work_tree.locate(self.repository.dir())?).parse()?),
        }
    }

    /// Fails if writing `text` would lose edits that git does not have.
    pub async fn refuse_to_lose_edits(&self, text: &str) -> CommandResult<()> {
        let path = &self.tree_path;
        let is_edited = self.old_tree.as_ref().is_some_and(|old| old != text.as_bytes())
            && !self.repository.uncommitted().await.is_ok_and(|edited| !edited.iter().any(|it| it == path.as_str()));
        ensure!(!is_edited, Usage(format!("{path} has changes that are not committed; commit them, or pass --force")));
        Ok(())
    }

    /// Writes the list of recipients if it is missing, as in a checkout that `orbiter init` did not make.
    pub fn add_recipients(&self, global: &Global) -> anyhow::Result<()> {
        let path = self.repository.dir().join(Recipients::FILE)?;
        if self.work_tree.locate(&path)?.exists() {
            return Ok(());
        }
        let identity_path = global.identity_path()?;
        let (identity, _) = Identity::load_or_create(&identity_path)?;
        tracing::info!("The secrets are for the identity {}. Keep a copy of it.", identity_path.display());
        self.work_tree.write(&path, init::recipients_of(&identity).as_bytes())
    }

    pub fn write_tree(&self, text: &str) -> anyhow::Result<()> {
        self.work_tree.write(&self.tree_path, text.as_bytes())
    }
}
