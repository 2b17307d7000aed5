//! Nested values as flat fields, so that each line of a diff says where it is.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::names::TreePath;
use orbiter_engine::plan::Action;
use orbiter_engine::tree::Orb;
use serde_json::Value;

use super::{changed, meaning};
use crate::spelling::as_spelt;

/// Values by their path.
pub type Fields = BTreeMap<Vec<String>, String>;

pub struct FieldDifference<'a> {
    pub path: &'a [String],
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

pub fn of_json(value: &Value) -> Fields {
    let mut fields = Fields::new();
    flatten(value, &mut Vec::new(), &mut fields);
    fields
}

/// The spec of an entry in one tree. It is compared by its values, and shown as it is spelt.
#[derive(Default)]
pub struct SpecFields {
    pub values: Fields,
    spelt: Fields,
}

impl SpecFields {
    pub fn of(orb: Option<&Orb>, path: &TreePath) -> Self {
        let Some(spec) = orb.and_then(|orb| orb.specs.get(path)) else { return Self::default() };
        Self { values: of_json(&meaning::of_spec(path, spec)), spelt: of_json(&as_spelt(spec)) }
    }

    /// Shows differences between these values and those of `new`. Where only quotes differ, it shows the values.
    pub fn diff(&self, new: &Self, differences: &[FieldDifference<'_>]) -> Option<String> {
        let mut shown = Vec::new();
        for &FieldDifference { path, old: before, new: after } in differences {
            let [old, new] = [self, new].map(|spec| spec.spelt.get(path).map(String::as_str));
            let (old, new) = if old.is_some() && old == new { (before, after) } else { (old, new) };
            shown.push(FieldDifference { path, old, new });
        }
        diff(&shown)
    }
}

fn flatten(value: &Value, path: &mut Vec<String>, fields: &mut Fields) {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(map) if !map.is_empty() => map.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) if items.iter().any(Value::is_object) => labels(items).into_iter().zip(items).collect(),
        Value::String(text) => return drop(fields.insert(path.clone(), text.clone())),
        other => return drop(fields.insert(path.clone(), other.to_string())),
    };
    for (key, child) in children {
        path.push(key);
        flatten(child, path, fields);
        path.pop();
    }
}

/// Labels list items by their unique names if possible, so that an inserted item does not change all that follow it.
fn labels(items: &[Value]) -> Vec<String> {
    let by = |key: &str| {
        let names: Vec<_> = items.iter().filter_map(|item| item[key].as_str()).map(str::to_owned).collect();
        (names.iter().collect::<BTreeSet<_>>().len() == items.len()).then_some(names)
    };
    by("name").or_else(|| by("pool")).unwrap_or_else(|| (0..items.len()).map(|index| index.to_string()).collect())
}

pub fn differences<'a>(old: &'a Fields, new: &'a Fields) -> Vec<FieldDifference<'a>> {
    let text = |value: Option<&'a String>| value.map(String::as_str);
    changed(old, new).map(|(path, old, new)| FieldDifference { path, old: text(old), new: text(new) }).collect()
}

pub fn diff(differences: &[FieldDifference<'_>]) -> Option<String> {
    let lines: Vec<_> = differences.iter().flat_map(FieldDifference::lines).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

impl FieldDifference<'_> {
    fn lines(&self) -> Vec<String> {
        let path = self.path.join(".");
        if [self.old, self.new].into_iter().flatten().any(|text| text.contains('\n')) {
            let inside = Action::safe("").with_diff(self.old.unwrap_or_default(), self.new.unwrap_or_default()).diff;
            return std::iter::once(format!("  {path}:")).chain(inside).collect();
        }
        let line = |sign: char, value: Option<&str>| value.map(|value| format!("{sign} {path}: {value}"));
        line('-', self.old).into_iter().chain(line('+', self.new)).collect()
    }
}
