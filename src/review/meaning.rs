//! What a spec means, however it is spelt. The schema says which type each value is read as.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use orbiter_artifacts::{EtcdVersion, Version};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::moment::Moment;
use orbiter_engine::names::TreePath;
use orbiter_engine::yaml::{self, YamlNode, YamlValue};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::kinds;

static SCHEMA: LazyLock<Value> = LazyLock::new(kinds::schema);

/// The spec of the entry at `path`, with one text for all spellings of a value, and without keys that say their default.
pub fn of_spec(path: &TreePath, spec: &YamlNode) -> Value {
    let keys = path.as_str().split('/').filter(|_| *path != TreePath::root()).chain(["spec"]);
    keys.fold(Types::of([&*SCHEMA]), |types, key| Types::of(types.schemas_of(key))).meaning(spec)
}

/// Each type that a value may have, in any kind, with the name of its definition. A free-form value has none.
struct Types(Vec<(&'static str, &'static Value)>);

impl Types {
    fn of(schemas: impl IntoIterator<Item = &'static Value>) -> Self {
        let mut types = Self(Vec::new());
        schemas.into_iter().for_each(|schema| types.add("", schema));
        types
    }

    fn add(&mut self, name: &'static str, schema: &'static Value) {
        if let Some(name) = schema["$ref"].as_str().and_then(|it| it.strip_prefix("#/definitions/")) {
            return self.add(name, &SCHEMA["definitions"][name]);
        }
        if schema.get("type").or(schema.get("properties")).is_some() {
            self.0.push((name, schema));
        }
        let choices = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        choices.chain(schema.get("then")).for_each(|choice| self.add(name, choice));
    }

    fn schemas_of(&self, key: &str) -> Vec<&'static Value> {
        let of_key = |schema: &'static Value| schema["properties"].get(key).or(schema.get("additionalProperties"));
        self.0.iter().filter_map(|&(_, schema)| of_key(schema)).filter(|schema| schema.is_object()).collect()
    }

    fn meaning(&self, node: &YamlNode) -> Value {
        match &node.value {
            _ if node.is_null() => Value::Null,
            YamlValue::Scalar { text, .. } => self.scalar(node).unwrap_or_else(|| text.to_string()).into(),
            YamlValue::List(items) => {
                let of_items = Self::of(self.0.iter().filter_map(|&(_, schema)| schema.get("items")));
                let items: Vec<_> = items.iter().map(|item| of_items.meaning(item)).collect();
                match &items[..] {
                    [only] if only.is_string() && self.scalar_types().next().is_some() => only.clone(),
                    _ => items.into(),
                }
            }
            YamlValue::Map(entries) => {
                let entry = |(key, value): &(YamlNode, YamlNode)| {
                    let key = key.text()?;
                    let schemas = self.schemas_of(key);
                    let value = Self::of(schemas.iter().copied()).meaning(value);
                    let is_idle = !schemas.is_empty() && schemas.iter().all(|schema| is_default(schema, &value));
                    (!is_idle).then(|| (key.to_owned(), value))
                };
                entries.iter().filter_map(entry).collect()
            }
        }
    }

    /// The definition's name and the JSON type. The schema lists a value's own type before those it tolerates.
    fn scalar_types(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let own = |schema: &'static Value| schema["type"].as_str().or(schema["type"][0].as_str());
        let all = self.0.iter().filter_map(move |&(name, schema)| Some((name, own(schema)?)));
        all.filter(|(_, own)| !matches!(*own, "object" | "array" | "null"))
    }

    /// `None` if the possible types disagree, so that the spelling has to count.
    fn scalar(&self, node: &YamlNode) -> Option<String> {
        if self.0.is_empty() {
            return free_form(node);
        }
        let mut values: BTreeSet<_> = self.scalar_types().filter_map(|(name, own)| typed(name, own, node)).collect();
        values.pop_first().filter(|_| values.is_empty())
    }
}

/// A null is never a default, since it can drop an inherited value.
fn is_default(schema: &Value, value: &Value) -> bool {
    match (&schema["default"], value) {
        (Value::String(default), Value::String(text)) => default == text,
        (default @ (Value::Bool(_) | Value::Number(_)), Value::String(text)) => {
            text.parse::<Value>().is_ok_and(|value| value == *default)
        }
        (_, Value::Object(map)) => map.is_empty() && schema["additionalProperties"] == true,
        _ => false,
    }
}

fn read<T: DeserializeOwned>(node: &YamlNode) -> Option<T> {
    yaml::decode(node, &mut Vec::new()).value
}

fn typed(name: &str, json_type: &str, node: &YamlNode) -> Option<String> {
    Some(match (name, json_type) {
        (_, "boolean") => read::<bool>(node)?.to_string(),
        (_, "integer") => read::<i64>(node)?.to_string(),
        (_, "number") => read::<f64>(node)?.to_string(),
        ("Moment", _) => read::<Moment>(node)?.0.to_string(),
        ("HumanDuration", _) => read::<HumanDuration>(node)?.to_string(),
        ("Version", _) => read::<Version>(node)?.to_string(),
        ("EtcdVersion", _) => read::<EtcdVersion>(node)?.to_string(),
        ("Ip", _) => read::<IpAddr>(node)?.to_string(),
        ("Network", _) => read::<IpNet>(node).or_else(|| read::<IpAddr>(node).map(IpNet::from))?.to_string(),
        _ => node.text()?.to_owned(),
    })
}

/// Where no type is given, quotes make the difference between `"true"` and `true`.
fn free_form(node: &YamlNode) -> Option<String> {
    let text = node.text()?;
    let unquoted = YamlNode { place: node.place.clone(), value: YamlValue::Scalar { text: text.into(), plain: true } };
    let is_text = |node: &YamlNode| read::<Value>(node).is_some_and(|value| value.is_string());
    if is_text(&unquoted) { None } else { Some(read::<Value>(node)?.to_string()) }
}
