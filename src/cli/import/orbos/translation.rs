//! What a translation gathers beside the tree: its secrets, and notes on all that does not carry over.

use std::collections::BTreeMap;

use orbiter_engine::names::{Name, SecretName};
use orbiter_engine::secret::Secret;
use serde_json::{Map, Value, json};

use super::envelope::MasterKey;
use super::field::Field;
use crate::cli::naming::name_for;

pub struct Translation {
    key: Option<MasterKey>,
    /// A secret without a value is left for the user to set.
    pub secrets: BTreeMap<SecretName, Option<Secret>>,
    pub notes: Vec<String>,
    /// By provider and pool: in how many zones ORBOS makes the pool's `nodes`.
    pub zones: BTreeMap<(String, String), usize>,
}

/// The kind of an entry, without its group.
pub fn kind_of<'a>(entry: &Field<'a>) -> &'a str {
    // Marks the version as read, or it would be noted as a key that is not carried over.
    version_of(entry);
    entry.at("kind").text().strip_prefix("orbiter.caos.ch/").unwrap_or_default()
}

pub fn version_of<'a>(entry: &Field<'a>) -> &'a str {
    let (older, newer) = (entry.at("version").text(), entry.at("apiVersion").text());
    if newer.is_empty() { older } else { newer }
}

impl Translation {
    pub fn new(key: Option<MasterKey>) -> Self {
        Self { key, secrets: BTreeMap::new(), notes: Vec::new(), zones: BTreeMap::new() }
    }

    pub fn note(&mut self, field: &Field<'_>, text: impl AsRef<str>) {
        self.notes.push(format!("{}: {}", field.path, text.as_ref()));
    }

    /// Translates each entry of a map whose keys become names.
    pub fn named(&mut self, map: &Field<'_>, mut translate: impl FnMut(&mut Self, &str, &Field<'_>) -> Value) -> Value {
        let mut translated = Map::new();
        for (id, field) in map.entries() {
            let name = name_for(id);
            if name.parse::<Name>().is_err() || translated.contains_key(&name) {
                field.mistake("this id does not make a name of its own", "rename it, with up to 63 letters and digits");
            } else if name != id {
                self.note(&field, format!("is now called {name}"));
            }
            let value = translate(self, &name, &field);
            translated.insert(name, value);
        }
        translated.into()
    }

    pub fn has_secret(envelope: &Field<'_>) -> bool {
        let has_value = !envelope.at("value").text().is_empty();
        envelope.mark_read();
        has_value
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// The reference to a secret, and its value if it is known.
    pub fn secret(&mut self, envelope: &Field<'_>, name: String) -> (Value, Option<Secret>) {
        let is_set = Self::has_secret(envelope);
        let mut value = None;
        if is_set && let Some(key) = &self.key {
            value = key.open(envelope.at("value").text()).map_err(|(cause, next)| envelope.mistake(cause, next)).ok();
        } else if is_set {
            self.note(envelope, format!("needs the master key; pass --orbconfig, or set the secret {name} yourself"));
        }
        if let Ok(name) = name.parse() {
            self.secrets.insert(name, value.clone());
        }
        (json!({"secret": name}), value)
    }
}
