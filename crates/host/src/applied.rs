//! The record of the values that a host was last given. It tells drift from a new value, and holds the last good one.

use std::fmt;

use orbiter_engine::model::{DesiredFile, DesiredUser, InheritedAttributes};
use serde::{Deserialize, Serialize};

use crate::{digests, resource};

/// One thing on a host that the tree describes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum HostResource {
    Package(String),
    User(String),
    File(String),
    /// The running value together with the file that sets it at boot.
    Sysctl(String),
    Service(String),
}

/// The value of a resource. That of a package is its pinned version.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AppliedValue {
    Package(String),
    User(DesiredUser),
    File(FileValue),
    Sysctl(String),
    Service { enabled: bool, running: bool },
}

/// A file's content is not here, but in the note `copy.KEY`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileValue {
    pub sha256: String,
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub inherits: InheritedAttributes,
}

impl HostResource {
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

impl From<&DesiredFile> for FileValue {
    fn from(file: &DesiredFile) -> Self {
        let (owner, group) = (file.owner.clone(), file.group.clone());
        Self { sha256: digests::of(&file.content), mode: file.mode, owner, group, inherits: file.inherits }
    }
}

impl fmt::Display for HostResource {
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

impl From<HostResource> for String {
    fn from(resource: HostResource) -> Self {
        match resource {
            HostResource::Package(name) => format!("package {name}"),
            HostResource::User(name) => format!("user {name}"),
            HostResource::File(path) => format!("file {path}"),
            HostResource::Sysctl(key) => format!("sysctl {key}"),
            HostResource::Service(unit) => format!("service {unit}"),
        }
    }
}

impl TryFrom<String> for HostResource {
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
