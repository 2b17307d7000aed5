//! Files that ORBOS never wrote. Each is refused with its mistakes, or is translated to YAML that reads back the same.

use orbiter_testkit::hostile::{self, for_all};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::Value;

use super::*;

fn samples() -> Vec<String> {
    let balancers = [
        include_str!("../../../../tests/e2e/import/v0.yml"),
        include_str!("../../../../tests/e2e/import/v1.yml"),
        include_str!("../../../../tests/e2e/import/v2.yml"),
    ];
    let tree = include_str!("../../../../tests/e2e/import/static.yml");
    let tree = tree.replace("SECRET", "AAECAwQFBgcICQoLDA0OD2vEq1FKsSc6LNB4XyM=");
    let with = |balancer: &str| balancer.lines().fold(tree.clone(), |tree, line| tree + "      " + line + "\n");
    let clouds = include_str!("../../../../tests/e2e/import/clouds.yml").to_owned();
    balancers.map(with).into_iter().chain([clouds]).collect()
}

fn node(text: &[u8]) -> Option<YamlNode> {
    let mut mistakes = Vec::new();
    let node = yaml::parse("orbiter.yml", text, &mut mistakes);
    if mistakes.is_empty() { node } else { None }
}

fn data(text: &str) -> Value {
    yaml::decode(&node(text.as_bytes()).expect(text), &mut Vec::new()).value.expect(text)
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(fields) => {
            fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
        }
        scalar => scalar,
    }
}

/// Returns whether the file was translated to a tree.
fn import(file: &[u8]) -> bool {
    let Some(source) = node(file) else { return false };
    match orb::translate(&source, &"prod".parse().unwrap(), MasterKey::new("test-masterkey")) {
        Ok((tree, translation)) => {
            let text = layout::to_yaml(&tree).unwrap();
            assert_eq!(data(&text), without_nulls(tree));
            let said = [mistakes_in(&text, translation.secrets.keys()), translation.notes, vec![text]].concat();
            assert!(!said.concat().contains("hello orbiter"), "the secret shows");
            true
        }
        Err(error) => {
            assert!(matches!(error, CommandError::InvalidTree(all) if !all.is_empty()));
            false
        }
    }
}

/// The JSON pointers to all values below `value`.
fn pointers(value: &Value, own: &str) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, it)| (format!("{own}/{index}"), it)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, it)| (format!("{own}/{key}"), it)).collect(),
        _ => Vec::new(),
    };
    children.into_iter().flat_map(|(pointer, it)| pointers(it, &pointer).into_iter().chain([pointer])).collect()
}

#[test]
fn a_file_with_garbled_bytes_is_refused_or_imported() {
    for sample in samples() {
        assert!(import(sample.as_bytes()));
        for_all(100, hostile::mutated(sample), |file| _ = import(&file));
    }
}

#[test]
fn a_file_with_any_key_or_value_in_any_place_is_refused_or_imported() {
    let odd = json!([null, true, 0, -1, 65535, 65536, u64::MAX, 1.5, [], [null], [[]], {}, {"": {}}]);
    let odd = proptest::sample::select(odd.as_array().unwrap().clone());
    for sample in samples().iter().map(|sample| data(sample)) {
        let value = prop_oneof![hostile::text().prop_map(Value::from), odd.clone()];
        let places = pointers(&sample, "");
        for_all(150, vec((any::<Index>(), value, any::<bool>()), 1..3), |edits| {
            let mut file = sample.clone();
            for (place, value, renames) in edits {
                match (file.pointer_mut(place.get::<String>(&places)), value) {
                    (Some(Value::Object(fields)), Value::String(key)) if renames => {
                        let first = fields.keys().next().cloned().and_then(|first| fields.remove(&first));
                        fields.insert(key, first.unwrap_or_default());
                    }
                    (Some(old), value) => *old = value,
                    (None, _) => {}
                }
            }
            import(file.to_string().as_bytes());
        });
    }
}
