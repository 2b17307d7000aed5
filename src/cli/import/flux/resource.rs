//! An object as Flux would apply it.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_workloads::{Json, ObjectKey, kind_of};
use serde_json::Value;

use super::document::scalar_text;
use super::masks::without_tokens;

pub const KUSTOMIZATION: &str = "Kustomization.kustomize.toolkit.fluxcd.io";
pub const HELM_RELEASE: &str = "HelmRelease.helm.toolkit.fluxcd.io";
pub const GENERATOR: &str = "ArtifactGenerator.source.extensions.fluxcd.io";
pub const SOURCE_GROUP: &str = ".source.toolkit.fluxcd.io";

pub struct Resource {
    pub key: ObjectKey,
    /// It may hold secrets, and must be neither shown nor written.
    pub real: Value,
    /// The same object, with a token in the place of each secret.
    pub masked: Value,
}

impl Resource {
    pub fn new(real: Value, masked: Value) -> Self {
        Self { key: ObjectKey::listed(&kind_of(&real), &real), real, masked }
    }

    pub fn spec(&self) -> &Value {
        &self.masked["spec"]
    }

    /// The key to show, since a name too can hold a secret variable.
    pub fn shown_key(&self) -> ObjectKey {
        let ObjectKey { kind, namespace, name } = ObjectKey::listed(&self.key.kind, &self.masked);
        ObjectKey { kind, namespace: without_tokens(&namespace), name: without_tokens(&name) }
    }

    /// The object of `kind` that a reference in this one names.
    pub fn refers_to(&self, kind: &str, reference: &Value) -> ObjectKey {
        let namespace = reference["namespace"].as_str().unwrap_or(&self.key.namespace);
        ObjectKey::new(kind, namespace, reference["name"].text())
    }

    pub fn source(&self, reference: &Value) -> ObjectKey {
        self.refers_to(&format!("{}{SOURCE_GROUP}", reference["kind"].text()), reference)
    }

    /// The real entries of a ConfigMap or a Secret.
    pub fn data(&self) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
        let (mut data, is_secret) = (BTreeMap::new(), self.key.kind == "Secret");
        for (key, value) in self.real["data"].pairs().filter(|_| is_secret) {
            let bytes = BASE64_STANDARD.decode(value.text().replace(['\r', '\n'], "")).ok();
            data.insert(key.clone(), bytes.with_context(|| format!("{key} of {self} is not in base64; correct it"))?);
        }
        for (key, value) in self.real[if is_secret { "stringData" } else { "data" }].pairs() {
            data.insert(key.clone(), scalar_text(value).into_bytes());
        }
        Ok(data)
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shown_key().fmt(f)
    }
}
