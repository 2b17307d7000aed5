//! Reads YAML documents as plain data.

use anyhow::anyhow;
use orbiter_engine::yaml;
use orbiter_workloads::{Json, kubernetes_json};
use serde_json::Value;

pub fn scalar_text(value: &Value) -> String {
    if value.is_string() || value.is_null() { value.text().to_owned() } else { value.to_string() }
}

/// Reads the first document as kubectl does. The error quotes nothing, since the text may be secret.
pub fn parse(what: &str, text: &[u8]) -> anyhow::Result<Value> {
    let unreadable = |line| anyhow!("{what} is not YAML at line {line}; correct it");
    let documents = yaml::parse_leniently(what, text).map_err(|mistake| unreadable(mistake.place.line))?;
    Ok(documents.first().map(|root| kubernetes_json(root, &mut Vec::new())).unwrap_or_default())
}

/// The dotted paths of all that is set in `spec` and is not among `known`, or below one of those.
pub fn other_keys(spec: &Value, known: &str) -> Vec<String> {
    fn walk(value: &Value, prefix: &str, known: &str, found: &mut Vec<String>) {
        for (key, value) in value.pairs() {
            let path = format!("{prefix}{key}");
            let is_empty =
                value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(|it| it.is_empty());
            if value.is_null() || value == false || is_empty || known.split_whitespace().any(|it| it == path) {
                continue;
            }
            let prefix = format!("{path}.");
            if known.split_whitespace().any(|it| it.starts_with(&prefix)) {
                walk(value, &prefix, known, found);
            } else {
                found.push(path);
            }
        }
    }
    let mut found = Vec::new();
    walk(spec, "", known, &mut found);
    found
}
