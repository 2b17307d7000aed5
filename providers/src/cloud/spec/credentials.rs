//! Where a cloud's credentials come from. The metadata service is asked only if the spec says so.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use orbiter_engine::egress::SharedEgress;
use orbiter_engine::names::SecretName;
use orbiter_engine::process::{self, ProgramError};
use orbiter_engine::secret::{Secret, SecretRef};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::At;
use schemars::JsonSchema;
use serde::Deserialize;

use super::CloudProfile;
use crate::spec::CloudName;

const LOGIN_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CredentialsSpec {
    /// A secret with a service account's JSON key, an AWS credentials file, or an API token.
    secret: Option<At<SecretName>>,
    /// The absolute path of a file on the bastion that holds what `secret` would.
    file: Option<At<String>>,
    /// GCE and EC2: act as the bastion's own service account or role, through the instance metadata service.
    metadata: Option<At<bool>>,
    /// EC2 only: a profile in the bastion's AWS configuration, which may use single sign-on or assume a role.
    profile: Option<At<CloudName>>,
}

pub enum Credentials {
    Secret(Secret),
    File(PathBuf),
    Metadata,
    Profile(String),
    Environment,
}

impl Credentials {
    pub fn read(adapt: &mut Adapt<'_>, profile: &CloudProfile, spec: Option<At<CredentialsSpec>>) -> Option<Self> {
        let Some(At { value: spec, place }) = spec else { return Some(Self::Environment) };
        let metadata = profile.optional(adapt, "metadata", spec.metadata).unwrap_or(false);
        match (spec.secret, spec.file, metadata, profile.optional(adapt, "profile", spec.profile)) {
            (Some(secret), None, false, None) => return adapt.secret(&SecretRef { secret }).map(Self::Secret),
            (None, Some(file), false, None) if file.starts_with('/') => return Some(Self::File(file.value.into())),
            (None, None, true, None) => return Some(Self::Metadata),
            (None, None, false, Some(name)) => return Some(Self::Profile(name.0)),
            (None, Some(file), false, None) => {
                adapt.mistake(&file.place, "this is not a full path on the bastion", "start it with /");
            }
            _ if !adapt.is_whole() => {}
            _ => adapt.mistake(
                &place,
                "credentials need one source",
                "set `secret`, `file`, `profile` or `metadata: true`",
            ),
        }
        None
    }

    /// The content of the secret or the file. A file is read each time, so that it can be rotated.
    pub fn given(&self) -> anyhow::Result<Option<Secret>> {
        match self {
            Self::Secret(secret) => Ok(Some(secret.decoded())),
            Self::File(path) => match std::fs::read(path) {
                Ok(bytes) => Ok(Some(Secret::new(bytes).decoded())),
                Err(error) => Err(anyhow!("cannot read the credentials in {}: {error}; check it", path.display())),
            },
            Self::Metadata | Self::Profile(_) | Self::Environment => Ok(None),
        }
    }

    /// Runs the cloud's own program, which prints the credentials of its login.
    pub async fn from_program(
        mut command: tokio::process::Command,
        egress: &SharedEgress,
    ) -> Result<Secret, ProgramError> {
        let folder = tempfile::tempdir().map_err(anyhow::Error::from)?;
        egress.get().apply(&mut command, folder.path()).map_err(anyhow::Error::from)?;
        Ok(Secret::new(process::run(&mut command, b"", LOGIN_TIMEOUT).await?.trim_ascii()))
    }

    /// Reads an environment variable that is the only remaining source of credentials.
    pub fn variable(name: &str) -> anyhow::Result<String> {
        let value = std::env::var(name).ok().filter(|value| !value.is_empty());
        value.ok_or_else(|| anyhow!("there are no credentials; set `credentials` in the spec, or the variable {name}"))
    }
}
