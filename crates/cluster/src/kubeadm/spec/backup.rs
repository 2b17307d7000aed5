//! `backup`, as people write it.

use std::num::NonZeroUsize;

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::names::Name;
use orbiter_engine::secret::SecretRef;
use orbiter_engine::yaml::At;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BackupSpec {
    /// A backup is taken once the last is this old; at least 15m. Default: 24h.
    pub every: Option<At<HumanDuration>>,
    /// How many of this cluster's backups are kept. Default: 14.
    pub keep: Option<NonZeroUsize>,
    /// An absolute path on the bastion. Default without `s3`: orbiter/backups under $XDG_STATE_HOME.
    pub directory: Option<At<String>>,
    /// A bucket of an S3-compatible store, in place of a `directory`.
    pub s3: Option<S3Spec>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct S3Spec {
    /// The store's URL. Default: that of Amazon S3 in `region`.
    pub endpoint: Option<At<String>>,
    /// The region that requests are signed for. Default: us-east-1.
    pub region: Option<Name>,
    /// The bucket, which must exist.
    pub bucket: At<String>,
    /// A folder in the bucket. Default: none.
    pub prefix: Option<At<String>>,
    /// Names the bucket in the path, not in the host. Default: true with an `endpoint`, else false.
    pub path_style: Option<bool>,
    /// The access key's id.
    pub access_key: SecretRef,
    /// Its secret.
    pub secret_key: SecretRef,
}
