//! YAML as plain data, for telling whether two versions of it say the same.

use orbiter_engine::yaml::{self, YamlNode, YamlValue};
use serde_json::Value;

/// Parses YAML as the tree's loader does. Returns `None` if it has any mistake.
pub fn parse_valid(text: &str) -> Option<YamlNode> {
    let mut mistakes = Vec::new();
    yaml::parse("", text.as_bytes(), &mut mistakes).filter(|_| mistakes.is_empty())
}

/// Every scalar but null becomes text, so that `1.30` and `1.3` differ.
pub fn as_spelt(node: &YamlNode) -> Value {
    match &node.value {
        _ if node.is_null() => Value::Null,
        YamlValue::Scalar { text, .. } => Value::from(&**text),
        YamlValue::List(items) => items.iter().map(as_spelt).collect(),
        YamlValue::Map(entries) => {
            entries.iter().map(|(key, value)| (key.text().unwrap_or_default(), as_spelt(value))).collect()
        }
    }
}
