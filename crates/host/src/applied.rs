//! The record of the values that a host was last given. It tells drift from a new value, and holds the last good one.

use std::fmt;

use orbiter_engine::model::{FileWish, Inherits, UserWish};
use serde::{Deserialize, Serialize};

use crate::observe::sha256;
use crate::resource;

/// One thing on a host that the tree describes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Resource {
    Package(String),
    User(String),
    File(String),
    /// The running value together with the file that sets it at boot.
    Sysctl(String),
    Service(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Value {
    /// The pinned version.
    Package(String),
    User(UserWish),
    File(FileValue),
    Sysctl(String),
    Service {
        enabled: bool,
        running: bool,
    },
}

/// The content itself is in the note `copy.KEY`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileValue {
    pub sha256: String,
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub inherits: Inherits,
}

impl Resource {
    pub fn of_file(path: &str) -> Self {
        resource::sysctl_set_by(path).map_or_else(|| Self::File(path.to_owned()), Self::Sysctl)
    }

    /// The managed file that belongs to the resource.
    pub fn path(&self) -> Option<String> {
        match self {
            Self::File(path) => Some(path.clone()),
            Self::Sysctl(key) => Some(resource::sysctl_file(key)),
            _ => None,
        }
    }
}

impl From<&FileWish> for FileValue {
    fn from(wish: &FileWish) -> Self {
        let (owner, group) = (wish.owner.clone(), wish.group.clone());
        Self { sha256: sha256(wish.content.expose()), mode: wish.mode, owner, group, inherits: wish.inherits }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Package(name) => write!(f, "the package {name}"),
            Self::User(name) => write!(f, "the user {name}"),
            Self::File(path) if path.contains(char::is_control) => write!(f, "{path:?}"),
            Self::File(path) => f.write_str(path),
            Self::Sysctl(key) => write!(f, "the sysctl {key}"),
            Self::Service(unit) => write!(f, "the service {unit}"),
        }
    }
}

impl From<Resource> for String {
    fn from(resource: Resource) -> Self {
        match resource {
            Resource::Package(name) => format!("package {name}"),
            Resource::User(name) => format!("user {name}"),
            Resource::File(path) => format!("file {path}"),
            Resource::Sysctl(key) => format!("sysctl {key}"),
            Resource::Service(unit) => format!("service {unit}"),
        }
    }
}

impl TryFrom<String> for Resource {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(match text.split_once(' ') {
            Some(("package", name)) => Self::Package(name.to_owned()),
            Some(("user", name)) => Self::User(name.to_owned()),
            Some(("file", path)) => Self::File(path.to_owned()),
            Some(("sysctl", key)) => Self::Sysctl(key.to_owned()),
            Some(("service", unit)) => Self::Service(unit.to_owned()),
            _ => return Err(format!("{text:?} names no resource")),
        })
    }
}
