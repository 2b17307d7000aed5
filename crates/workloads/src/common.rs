//! What the specs of all workload kinds share.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_engine::mistake::Place;
use orbiter_engine::names::Name;
use orbiter_engine::secret::{Content, SecretRef};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, ScalarOr};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::blueprint::Manifest;

/// A name without dots, as a namespace or a Service has.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct DnsLabel(pub String);

impl TryFrom<String> for DnsLabel {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.parse::<Name>().is_ok() && !text.contains('.') {
            return Ok(Self(text));
        }
        Err(format!("{text:?} is not a valid name here; use up to 63 lower-case letters, digits and inner `-`"))
    }
}

/// Kubernetes Secrets by name, then their values by key.
pub type Secrets = BTreeMap<At<Name>, BTreeMap<At<String>, ScalarOr<String, SecretRef>>>;

/// Declares a spec that has the shared keys beside its own, which serde's `flatten` cannot do without losing places.
macro_rules! workload_spec {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        $(#[$meta])*
        pub struct $name {
            /// The namespace of objects that name none. Default: `default`.
            pub namespace: Option<$crate::common::DnsLabel>,
            /// Workloads of the same cluster that must be ready before this one is changed.
            #[serde(default)]
            pub depends_on: orbiter_engine::yaml::OneOrMany<orbiter_engine::yaml::At<orbiter_engine::names::Name>>,
            /// Kubernetes Secrets to make, by name and key. Pods that use one restart when it changes.
            #[serde(default)]
            pub secrets: $crate::common::Secrets,
            /// Whether to wait until the objects are ready. Default: true.
            pub wait: Option<bool>,
            $($fields)*
        }

        impl $name {
            pub(crate) fn blueprint(
                &self,
                adapt: &mut orbiter_engine::tree::Adapt<'_>,
            ) -> crate::blueprint::Blueprint {
                crate::blueprint::Blueprint {
                    namespace: self.namespace.as_ref().map_or("default", |namespace| &namespace.0).to_owned(),
                    depends_on: self.depends_on.0.clone(),
                    wait: self.wait.unwrap_or(true),
                    manifests: $crate::common::secrets(adapt, &self.secrets),
                    ..Default::default()
                }
            }
        }
    };
}
pub(crate) use workload_spec;

pub fn secrets(adapt: &mut Adapt<'_>, secrets: &Secrets) -> Vec<Manifest> {
    let mut manifests = Vec::new();
    for (name, entries) in secrets {
        let mut data = Map::new();
        for (key, value) in entries {
            if key.is_empty() || !key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b)) {
                adapt.mistake(&key.place, "not a valid key of a Secret", "use letters, digits, `-`, `_` and `.`");
            }
            let encoded = match value {
                ScalarOr::Scalar(text) => Some(BASE64_STANDARD.encode(text)),
                ScalarOr::Full(reference) => adapt.secret(reference).map(|it| BASE64_STANDARD.encode(it.expose())),
            };
            data.insert(key.value.clone(), encoded.into());
        }
        let kind = if data.contains_key(".dockerconfigjson") {
            "kubernetes.io/dockerconfigjson"
        } else if data.contains_key("tls.crt") && data.contains_key("tls.key") {
            "kubernetes.io/tls"
        } else {
            "Opaque"
        };
        let body =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name.value}, "type": kind, "data": data});
        manifests.push(Manifest { sensitive: true, ..manifest(body, &name.place) });
    }
    manifests
}

/// A file of the repository, rendered first if its name ends in `.j2`.
pub fn content(adapt: &mut Adapt<'_>, path: &At<String>) -> Option<Content> {
    if path.ends_with(".j2") { adapt.template(path) } else { adapt.read(path).map(|(_, bytes)| Content::plain(bytes)) }
}

pub fn manifest(body: Value, place: &Place) -> Manifest {
    Manifest { body: Arc::new(body), place: place.clone(), sensitive: false }
}

/// The name that the spec gives under `key`, else that of the tree entry.
pub fn own_name(adapt: &mut Adapt<'_>, given: Option<&DnsLabel>, key: &str) -> Option<String> {
    let name = given.cloned().or_else(|| DnsLabel::try_from(adapt.path().name().to_owned()).ok());
    if name.is_none() {
        let suggestion = format!("rename it, or set `{key}`");
        adapt.mistake(&adapt.place(), "a name with a dot does not work for this kind", suggestion);
    }
    name.map(|name| name.0)
}
