//! Turns `valuesFrom` and `values` into a release's `valuesFiles`, in the same order.

use anyhow::Context;
use orbiter_engine::secret::Secret;
use orbiter_engine::yaml;
use orbiter_workloads::{Json, kubernetes_json};
use serde_json::{Value, json};

use super::document::parse;
use super::masks::Encoding;
use super::release::ReleaseImport;
use crate::cli::naming::name_for;
use crate::error::{CommandResult, ensure};

/// The limit of Helm's `--set`.
const LARGEST_INDEX: usize = 65536;
/// It bounds how deep a `targetPath` nests, and how many lists it fills.
const LONGEST_PATH: usize = 250;

impl ReleaseImport<'_> {
    pub async fn add_values(&mut self) -> CommandResult<()> {
        let release = self.release;
        let mut inline = release.spec()["values"].clone();
        for reference in release.real["spec"]["valuesFrom"].items() {
            let Some(holder) = self.flux.input(release, reference["kind"].text(), reference).await? else {
                self.is_paused |= !self.flux.cluster.is_known();
                continue;
            };
            let key = reference["valuesKey"].as_str().unwrap_or("values.yaml");
            let Some(bytes) = holder.data()?.remove(key) else {
                ensure!(reference["optional"] == true, "{holder} has no {key}; correct `valuesFrom`");
                continue;
            };
            let (shown, public) = (holder.shown_key(), &holder.masked["data"][key]);
            let hint = format!("{}.{}.{key}", shown.namespace, shown.name);
            let is_secret = holder.key.kind == "Secret" || *public != holder.real["data"][key];
            if let Some(path) = reference["targetPath"].as_str() {
                if !self.values_files.is_empty() && starts_a_list(&inline, path) {
                    let advice = "copy that list into the last of `valuesFiles`";
                    self.pause(&format!(
                        "the `targetPath` {path} may be in a list of an earlier `valuesFrom`; {advice}"
                    ));
                }
                let text = String::from_utf8_lossy(&bytes);
                let value = if reference["literal"] == true { text.into() } else { typed(&text) };
                *slot(&mut inline, path).with_context(|| {
                    format!("{path:?} is no path of up to {LONGEST_PATH} bytes; correct `targetPath`")
                })? = match value {
                    Value::String(text) if is_secret => self.flux.masks.add(&hint, &text, Encoding::Text).into(),
                    _ if is_secret => self.flux.masks.add(&hint, &value.to_string(), Encoding::Json).into(),
                    _ => value,
                };
            } else if is_secret {
                let text = readable(&format!("{key} of {holder}"), &bytes)?;
                let secret = self.translation.add_secret(&hint, &Secret::new(text));
                self.values_files.push(json!({"secret": secret}));
            } else {
                self.add_values_text(&shown.name, &bytes)?;
            }
        }
        if !inline.is_null() && inline != json!({}) {
            let path = self.translation.add_yaml(&format!("{}/values", self.folder), &inline, &self.flux.masks);
            self.values_files.push(path.into());
        }
        Ok(())
    }

    pub fn add_values_text(&mut self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let stem = name_for(name.rsplit('/').next().unwrap_or(name).trim_end_matches(".yaml"));
        let stem = format!("{}/values-{}", self.folder, stem.trim_start_matches("values-"));
        let path = self.translation.add_file(&stem, ".yml", readable(name, bytes)?);
        self.values_files.push(path.into());
        Ok(())
    }
}

/// Values keep their text and comments, unless Orbiter would refuse what Helm accepts, such as a repeated key.
fn readable(what: &str, bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut mistakes = Vec::new();
    let is_map = yaml::parse_as_kubernetes(what, bytes, &mut mistakes)
        .is_some_and(|root| kubernetes_json(&root, &mut mistakes).is_object());
    Ok(if is_map && mistakes.is_empty() { bytes.to_vec() } else { format!("{:#}\n", parse(what, bytes)?).into_bytes() })
}

/// Reads a value as Helm's `--set` does. Flux adds that quotes make it text.
fn typed(text: &str) -> Value {
    if ['"', '\''].iter().any(|quote| text.starts_with(*quote) && text.ends_with(*quote)) {
        return unescaped(text.trim_matches(['"', '\''])).into();
    }
    if let Some(list) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
        return list.split(',').map(typed_scalar).collect();
    }
    typed_scalar(text)
}

fn typed_scalar(text: &str) -> Value {
    match (text.to_lowercase().as_str(), text.parse::<i64>()) {
        ("true", _) => true.into(),
        ("false", _) => false.into(),
        ("null", _) => Value::Null,
        (_, Ok(number)) if text == "0" || !text.starts_with('0') => number.into(),
        _ => unescaped(text).into(),
    }
}

fn unescaped(text: &str) -> String {
    let (mut plain, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        plain.extend(if character == '\\' { characters.next() } else { Some(character) });
    }
    plain
}

/// Whether the path leads into a list that `values` lacks. Flux edits such a list in the earlier values, whereas a list
/// in a later file replaces it whole.
fn starts_a_list(values: &Value, path: &str) -> bool {
    path.split_once('[').is_some_and(|(list, _)| slot(&mut values.clone(), list).is_some_and(|it| !it.is_array()))
}

/// The place that a path such as `a.b\.c[1].d` names. What is missing on the way is made.
fn slot<'a>(mut value: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    if path.len() > LONGEST_PATH {
        return None;
    }
    for part in path.replace("\\.", "\0").split('.') {
        let mut pieces = part.split('[');
        let key = pieces.next().filter(|key| !key.is_empty())?.replace('\0', ".");
        if !value.is_object() {
            *value = json!({});
        }
        value = value.as_object_mut()?.entry(key).or_insert(Value::Null);
        for piece in pieces {
            let index: usize = piece.strip_suffix(']')?.parse().ok().filter(|index| *index <= LARGEST_INDEX)?;
            if !value.is_array() {
                *value = json!([]);
            }
            let items = value.as_array_mut()?;
            items.resize(items.len().max(index + 1), Value::Null);
            value = &mut items[index];
        }
    }
    Some(value)
}

#[cfg(test)]
mod tests {
    use orbiter_testkit::hostile::{self, for_all};

    use super::*;

    #[test]
    fn a_target_path_is_set_as_helm_sets_it() {
        let mut values = json!({"env": [{"name": "A"}]});
        let cases = [("env[0].value", "007"), ("a\\.b.c[1]", "12"), ("d", "'true'"), ("e", "{x,True}"), ("f", "x\\,y")];
        for (path, text) in cases {
            *slot(&mut values, path).unwrap() = typed(text);
        }
        let env = json!([{"name": "A", "value": "007"}]);
        assert_eq!(values, json!({"env": env, "a.b": {"c": [null, 12]}, "d": "true", "e": ["x", true], "f": "x,y"}));
        assert!(["", "a..b", "a[", "a[-1]", "a[99999999999]"].iter().all(|path| slot(&mut values, path).is_none()));
    }

    #[test]
    fn a_garbled_target_path_is_refused_or_names_one_place() {
        assert!(slot(&mut json!({}), &format!("{}a", "a.".repeat(200))).is_none());
        for_all(500, (hostile::near("env[0].a\\.b[1][2]"), hostile::text()), |(path, text)| {
            let mut values = json!({"env": [{"name": "A"}]});
            let Some(place) = slot(&mut values, &path) else { return };
            *place = typed(&text);
            assert_eq!(slot(&mut values, &path).cloned(), Some(typed(&text)));
        });
    }
}
