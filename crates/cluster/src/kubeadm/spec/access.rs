//! `access` and `oidc`, as people write them.

use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AccessSpec {
    /// view, edit, admin, cluster-admin, or any other ClusterRole.
    pub role: At<String>,
    /// Where the role holds, or "*" for the whole cluster. Default: the whole cluster.
    #[serde(default, deserialize_with = "keep_null")]
    pub namespaces: Option<At<OneOrMany<At<String>>>>,
}

/// A null is what remains of a list whose last entry was deleted. It must not be read as the missing key.
fn keep_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OidcSpec {
    /// The issuer's https URL, exactly as its tokens spell it.
    pub issuer: At<String>,
    /// The client that tokens must be issued for.
    pub client_id: At<String>,
    /// The claim that names the person. Default: email.
    pub username_claim: Option<At<String>>,
    /// The claim that lists the person's groups. Default: groups.
    pub groups_claim: Option<At<String>>,
    /// The scopes that a group's kubeconfig asks for, beside openid. Default: email and groups.
    pub scopes: Option<Vec<At<String>>>,
}
