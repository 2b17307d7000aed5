//! Names and ids. Each is checked once, when it is made, so it is safe in a path, a git ref or a label.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! text_type {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadName;

            fn try_from(text: String) -> Result<Self, BadName> {
                match $check(text.as_str()) {
                    Ok(()) => Ok(Self(text)),
                    Err(rule) => Err(BadName { text, rule }),
                }
            }
        }

        impl FromStr for $name {
            type Err = BadName;

            fn from_str(text: &str) -> Result<Self, BadName> {
                text.to_owned().try_into()
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not a valid name; {rule}")]
pub struct BadName {
    text: String,
    rule: &'static str,
}

text_type!(
    /// The name of an orb, tree entry, pool or machine. Also valid as a host name and as a Kubernetes label value.
    Name,
    check_host_name
);
text_type!(
    /// The NAME in `secrets/NAME.age`.
    SecretName,
    check_file_name
);
text_type!(
    /// The random id that tags everything an orb owns.
    OrbId,
    check_host_name
);
text_type!(
    /// The random id marked on a machine. It survives a rename, but not a reinstall.
    MachineId,
    check_host_name
);

impl OrbId {
    pub fn random() -> Self {
        Self(random_hex())
    }
}

impl MachineId {
    pub fn random() -> Self {
        Self(random_hex())
    }
}

pub(crate) fn random_hex() -> String {
    hex::encode(rand::random::<[u8; 8]>())
}

fn check_host_name(text: &str) -> Result<(), &'static str> {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
    };
    if text.len() <= 63 && text.split('.').all(is_label) {
        return Ok(());
    }
    Err("use up to 63 lower-case letters, digits, `-` and `.`, with a letter or digit at each end")
}

fn check_file_name(text: &str) -> Result<(), &'static str> {
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && text.len() <= 128 && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b)) {
        return Ok(());
    }
    Err("use up to 128 letters, digits, `-`, `_` and `.`, starting with a letter or digit")
}

/// An entry's place in the tree, such as `clusters/main/workloads/shop`. The root, the Orb itself, is `orb`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TreePath(String);

impl TreePath {
    pub const ROOT: &str = "orb";

    pub fn root() -> Self {
        Self(Self::ROOT.to_owned())
    }

    pub fn provider(name: &Name) -> Self {
        Self(format!("providers/{name}"))
    }

    pub fn cluster(name: &Name) -> Self {
        Self(format!("clusters/{name}"))
    }

    pub fn workload(&self, name: &Name) -> Self {
        self.child(&format!("workloads/{name}"))
    }

    pub fn child(&self, key: &str) -> Self {
        Self(format!("{}/{key}", self.0))
    }

    /// The last segment: `shop` for `clusters/main/workloads/shop`.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// This path and those above it, up to the root.
    pub fn lineage(&self) -> impl Iterator<Item = &str> {
        let parent = |path: &&'_ str| path.rfind('/');
        let own = std::iter::successors(Some(self.as_str()), move |path| parent(path).map(|end| &path[..end]));
        own.filter(|path| path.contains('/')).chain([Self::ROOT])
    }

    pub fn is_root(&self) -> bool {
        self.0 == Self::ROOT
    }

    /// Whether `other` is this entry or lies below it.
    pub fn contains(&self, other: &Self) -> bool {
        self.is_root() || other.0.strip_prefix(&self.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A pool of one provider.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PoolRef {
    pub provider: Name,
    pub pool: Name,
}

impl fmt::Display for PoolRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.pool)
    }
}

/// Who owns what Orbiter makes. The id decides; the name is for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub id: OrbId,
    pub name: Name,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_host_name() {
        for good in ["w1", "w1.example.org", "0a"] {
            assert!(good.parse::<Name>().is_ok(), "{good}");
        }
        for bad in ["", "W1", "-a", "a-", "a..b", "a/b", "a b", "é", &"a".repeat(64)] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
    }

    #[test]
    fn an_entry_does_not_contain_one_whose_name_merely_starts_alike() {
        let cluster = |name: &str| TreePath::cluster(&name.parse().unwrap());
        assert!(cluster("a").contains(&cluster("a").workload(&"shop".parse().unwrap())));
        assert!(TreePath::root().contains(&cluster("a")));
        assert!(!cluster("a").contains(&cluster("ab")));
    }
}
