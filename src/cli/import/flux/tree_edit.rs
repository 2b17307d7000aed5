//! Adds entries to a map of orb.yml as lines, so that the comments and the layout of the rest stay.

use std::ops::Range;

use orbiter_engine::yaml::YamlNode;
use orbiter_workloads::Json;
use serde_json::{Map, Value};

use super::super::layout;
use crate::spelling::{as_spelt, parse_valid};

/// Sets `entries` in the map at `path`, which is made if it is missing. Returns `None` if the text does not allow that:
/// the path leads through a flow map, an alias or an `include`.
pub fn put(text: &str, path: &[&str], entries: &Map<String, Value>) -> Option<String> {
    let root = parse_valid(text)?;
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    let (mut node, mut rest, mut end, mut indent) = (&root, path, lines.len(), 0);
    while let Some((name, deeper)) = rest.split_first()
        && let Some((key, child)) = node.entries().iter().find(|(key, _)| key.text() == Some(name))
    {
        let block = lines_of(key, &lines)?;
        if child.entries().is_empty() {
            lines[block.start] = lines[block.start].replacen(" {}", "", 1);
        }
        indent = child.entries().first().map_or(key.place.column + 1, |(first, _)| first.place.column - 1);
        (node, rest, end) = (child, deeper, block.end);
    }
    if !rest.is_empty() && node.get("include").is_some() {
        return None;
    }
    let nested =
        rest.iter().rev().fold(entries.clone(), |inner, key| Map::from_iter([((*key).to_owned(), inner.into())]));
    let added = layout::to_yaml(&nested.into()).ok()?;
    let replaced = node.entries().iter().filter(|(key, _)| rest.is_empty() && entries.contains_key(&*key.place.key));
    let replaced: Vec<_> =
        replaced.map(|(key, _)| lines_of(key, &lines).filter(|it| it.end <= end)).collect::<Option<_>>()?;
    lines.splice(end..end, added.lines().map(|line| format!("{:indent$}{line}", "")));
    let kept = lines.iter().enumerate().filter(|(index, _)| !replaced.iter().any(|block| block.contains(index)));
    let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let new: String = kept.map(|(_, line)| format!("{line}{line_end}")).collect();

    let mut expected = as_spelt(&root);
    for (name, entry) in entries {
        expected.put(&[path, &[name.as_str()]].concat(), spelt(entry)?);
    }
    (as_spelt(&parse_valid(&new)?) == expected).then_some(new)
}

/// A value as it reads once it is written.
pub fn spelt(value: &Value) -> Option<Value> {
    Some(as_spelt(&parse_valid(&layout::to_yaml(value).ok()?)?))
}

/// The lines of a key and its value.
fn lines_of(key: &YamlNode, lines: &[String]) -> Option<Range<usize>> {
    let start = key.place.line.checked_sub(1).filter(|start| *start < lines.len())?;
    let has_content = |(_, line): &(usize, &String)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    let later = lines.iter().enumerate().skip(start + 1).filter(has_content);
    let inside = later.take_while(|(_, line)| line.len() - line.trim_start().len() >= key.place.column);
    Some(start..inside.last().map_or(start, |(index, _)| index) + 1)
}

#[cfg(test)]
mod tests {
    use orbiter_testkit::hostile::{self, for_all};
    use serde_json::json;

    use super::*;

    fn edited(text: &str) -> Option<String> {
        put(text, &["main", "workloads"], json!({"a": {"kind": "New"}}).as_object().unwrap())
    }

    #[test]
    fn adds_and_replaces_entries_and_keeps_all_other_lines() {
        let cases = [
            ("name: x", "name: x\nmain:\n  workloads:\n    a:\n      kind: New\n"),
            (
                "main: # c\n   k: 1\n\n# z\nz: 1\n",
                "main: # c\n   k: 1\n   workloads:\n     a:\n       kind: New\n\n# z\nz: 1\n",
            ),
            ("main:\r\n  workloads: {}\r\n", "main:\r\n  workloads:\r\n    a:\r\n      kind: New\r\n"),
            (
                "main:\n  workloads:\n    a:\n      kind: Old\n    b: {} # b\n  k: 1\n",
                "main:\n  workloads:\n    b: {} # b\n    a:\n      kind: New\n  k: 1\n",
            ),
        ];
        for (old, new) in cases {
            assert_eq!(edited(old).as_deref(), Some(new));
        }
    }

    #[test]
    fn refuses_an_edit_that_would_mean_something_else() {
        for text in [
            "main: {k: 1}\n",
            "main:\n  include: a.yml\n",
            "main: &a\n  k: 1\nb: *a\n",
            "b: &a\n  k: 1\nmain: *a\n",
            "[",
        ] {
            assert_eq!(edited(text), None, "{text}");
        }
    }

    #[test]
    fn a_garbled_tree_is_refused_or_gets_the_entry() {
        let sample =
            "name: x # é\nmain:\n  k: [1,\n    2]\n  workloads:\n    a:\n      kind: Old\n    b: {}\nz: |\n  1\n";
        assert!(edited(sample).is_some());
        for_all(500, hostile::mutated(sample), |text| {
            if let Some(new) = edited(&String::from_utf8_lossy(&text)) {
                assert_eq!(as_spelt(&parse_valid(&new).unwrap())["main"]["workloads"]["a"], json!({"kind": "New"}));
            }
        });
    }
}
