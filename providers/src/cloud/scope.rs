//! The tags and names that tell one provider's resources from all others in an account.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use orbiter_engine::names::{Name, Owner};
use sha2::{Digest, Sha256};

use super::MachineTags;

pub type Tags = BTreeMap<String, String>;

const ORB: &str = "orbiter-orb";
const ORB_NAME: &str = "orbiter-orb-name";
const PROVIDER: &str = "orbiter-provider";
const NAME: &str = "orbiter-name";
const POOL: &str = "orbiter-pool";
const SHAPE: &str = "orbiter-shape";

#[derive(Clone)]
pub struct TagScope {
    pub owner: Owner,
    pub provider: Name,
    /// Matches every orb of the owner's name, whatever its id.
    by_name: bool,
}

/// Eight hex digits that stand for a text in a name.
pub fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..4])
}

impl TagScope {
    pub fn new(owner: Owner, provider: Name) -> Self {
        Self { owner, provider, by_name: false }
    }

    /// A scope for listing only. It also finds the resources of an orb whose id was lost with its state.
    pub fn with_namesakes(&self) -> Self {
        Self { by_name: true, ..self.clone() }
    }

    /// The tag and value by which a cloud is asked to narrow its lists.
    pub fn filter(&self) -> (&'static str, &str) {
        if self.by_name { (ORB_NAME, self.owner.name.as_str()) } else { (ORB, self.owner.id.as_str()) }
    }

    /// The regular expression for a cloud that filters by name.
    pub fn name_filter(&self) -> String {
        if self.by_name { "o[0-9a-f]{8}-.*".to_owned() } else { format!("{}.*", self.prefix()) }
    }

    pub fn tags(&self, name: &str) -> Tags {
        let (id, orb) = (self.owner.id.as_str(), self.owner.name.as_str());
        let tags = [(ORB, id), (ORB_NAME, orb), (PROVIDER, self.provider.as_str()), (NAME, name)];
        tags.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    pub fn machine_tags(&self, machine: &MachineTags) -> Tags {
        let mut tags = self.tags(machine.name.as_str());
        tags.extend([(POOL.to_owned(), machine.pool.to_string()), (SHAPE.to_owned(), machine.shape.clone())]);
        tags
    }

    /// The name in the tags, if the resource belongs to this scope. A cloud's own filter is not trusted with that.
    pub fn owned<'a>(&self, tags: &'a Tags) -> Option<&'a str> {
        let tag = |key| tags.get(key).map(String::as_str);
        let (key, orb) = self.filter();
        if tag(key) == Some(orb) && tag(PROVIDER) == Some(self.provider.as_str()) { tag(NAME) } else { None }
    }

    /// Returns `None` for a machine outside this scope.
    pub fn owned_machine(&self, tags: &Tags) -> anyhow::Result<Option<MachineTags>> {
        let Some(name) = self.owned(tags) else { return Ok(None) };
        let read = || {
            let (pool, shape) = (tags.get(POOL)?.parse().ok()?, tags.get(SHAPE)?.clone());
            Some(MachineTags { name: name.parse().ok()?, pool, shape })
        };
        read().map(Some).with_context(|| format!("the tags of the machine {name} were changed; put them back"))
    }

    /// The start of every name that [`Self::name`] returns.
    pub fn prefix(&self) -> String {
        format!("o{}-", digest(&format!("{}/{}", self.owner.id, self.provider)))
    }

    /// A name of letters, digits and `-` that no other orb or provider uses.
    pub fn name(&self, text: &str, longest: usize) -> String {
        let whole = format!("{}{text}", self.prefix());
        let plain = whole.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        if plain == whole && plain.len() <= longest {
            return plain;
        }
        let end = digest(text);
        format!("{}{end}", &plain[..plain.len().min(longest - end.len())])
    }
}

/// The tags that a machine or a resource has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tagged {
    /// What the driver changes them on, such as an instance and its boot disk.
    pub ids: Vec<String>,
    pub tags: Tags,
}

pub struct TagChange {
    pub set: Tags,
    pub remove: BTreeSet<String>,
}

impl TagChange {
    pub fn applied_to(&self, tags: &Tags) -> Tags {
        let kept = tags.iter().filter(|(key, _)| !self.remove.contains(*key));
        kept.chain(&self.set).map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}
