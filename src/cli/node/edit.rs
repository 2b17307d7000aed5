//! Sets one value in a YAML file and keeps the rest as it is written. The result is read again to prove that.

use std::str::FromStr;

use serde_json::Value as Data;
use yaml_edit::{Document, YamlFile, YamlNode};

use crate::spelling::{as_spelt, parse_valid};

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A step from a map or a list to one of its values.
#[derive(Clone, Debug)]
pub enum Segment {
    Key(String),
    Item(usize),
}

impl From<&str> for Segment {
    fn from(key: &str) -> Self {
        Self::Key(key.to_owned())
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditRefusal {
    #[error("it is not UTF-8")]
    Encoding,
    #[error("that place is shared with others through a YAML anchor")]
    Shared,
    #[error("the edit would change more than that one value")]
    Unsafe,
}

/// Creates the missing maps along `path`. `value` and the keys must need no quotes.
pub fn set(file: &[u8], path: &[Segment], value: &str) -> Result<String, EditRefusal> {
    let whole = str::from_utf8(file).ok().filter(|text| !text.contains('\0')).ok_or(EditRefusal::Encoding)?;
    let bom = if whole.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK } else { "" };
    let old = whole[bom.len()..].replace("\r\n", "\n");
    let editor = YamlFile::from_str(&old).map_err(|_| EditRefusal::Unsafe)?;
    let comments = |text: &str| text.matches('#').count();
    let root = editor.document().and_then(|document| document.as_mapping()).ok_or(EditRefusal::Unsafe)?;
    let has_aliases = old.contains('*') && old.contains('&');
    let refusal = || if has_aliases { EditRefusal::Shared } else { EditRefusal::Unsafe };
    put(&YamlNode::Mapping(root), path, value).ok_or_else(refusal)?;
    let new = editor.to_string();

    let read = |text: &str| parse_valid(text).as_ref().map(as_spelt);
    let mut expected = read(&old).ok_or(EditRefusal::Unsafe)?;
    *slot(&mut expected, path).ok_or(EditRefusal::Unsafe)? = value.into();
    if read(&new) != Some(expected) || comments(&new) != comments(&old) {
        return Err(refusal());
    }
    Ok(format!("{bom}{}", if whole.contains("\r\n") { new.replace('\n', "\r\n") } else { new }))
}

/// Returns `None` if the path leads through an alias or a merge key.
fn put(node: &YamlNode, path: &[Segment], value: &str) -> Option<()> {
    let (key, rest) = match path.split_first()? {
        (Segment::Item(index), rest) => return put(&node.as_sequence()?.get(*index)?, rest, value),
        (Segment::Key(key), rest) => (key.as_str(), rest),
    };
    let map = node.as_mapping()?;
    match map.get(key) {
        _ if rest.is_empty() => map.set(key, value),
        Some(child) if !child.is_scalar() => put(&child, rest, value)?,
        _ => {
            let nested = rest.iter().rev().try_fold(value.to_owned(), |inner, segment| match segment {
                Segment::Key(key) => Some(format!("{{{key}: {inner}}}")),
                Segment::Item(_) => None,
            })?;
            map.set(key, Document::from_str(&nested).ok()?.as_mapping()?);
        }
    }
    Some(())
}

fn slot<'a>(data: &'a mut Data, path: &[Segment]) -> Option<&'a mut Data> {
    path.iter().try_fold(data, |data, segment| match segment {
        Segment::Item(index) => data.get_mut(*index),
        Segment::Key(key) => (data.is_object() || data.is_null()).then(|| &mut data[key.as_str()]),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: &str = "2027-01-10T02:00:00Z";

    /// The value shows as `T`.
    fn edited(text: &str, path: &str) -> Result<String, EditRefusal> {
        let path: Vec<_> = path.split('.').map(|part| part.parse().map_or(part.into(), Segment::Item)).collect();
        set(text.as_bytes(), &path, TIME).map(|new| new.replace(&format!("\"{TIME}\""), "T").replace(TIME, "T"))
    }

    #[test]
    fn only_the_one_value_changes_however_the_file_is_written() {
        let cases = [
            (
                "# top\nm:\n  - {a: 1}  # one\n  - {a: 2}\n",
                "m.0.at",
                "# top\nm:\n  - {a: 1, at: T}  # one\n  - {a: 2}\n",
            ),
            ("m:\n  - a: 1 # one\n  - a: 2\n", "m.0.at", "m:\n  - a: 1 # one\n    at: T\n  - a: 2\n"),
            ("m:\n  at: 2020-01-01T00:00:00Z # why\n", "m.at", "m:\n  at: T # why\n"),
            ("\u{feff}m:\r\n  a: 1\r\n", "m.at", "\u{feff}m:\r\n  a: 1\r\n  at: T\r\n"),
            ("p: {}\nq: 1\n", "p.by.x.at", "p: {by: {x: {at: T}}}\nq: 1\n"),
            ("p:\nq: 1\n", "p.by.x.at", "p: {by: {x: {at: T}}}\nq: 1\n"),
            ("p:\n  n: 2 # two\n", "p.by.x.at", "p:\n  n: 2 # two\n  by: {x: {at: T}}\n"),
            ("b: &b {u: 1}\nm:\n  <<: *b\n  a: 1\n", "m.at", "b: &b {u: 1}\nm:\n  <<: *b\n  a: 1\n  at: T\n"),
        ];
        assert_eq!(cases.map(|(old, path, _)| edited(old, path)), cases.map(|(.., new)| Ok(new.to_owned())));
    }

    #[test]
    fn a_place_that_others_share_is_refused() {
        let text = "a: &a {list: [{n: 1}]}\nb: *a\nc: {<<: *a}\n";
        for path in ["a.at", "b.at", "c.list.0.at"] {
            assert_eq!(edited(text, path), Err(EditRefusal::Shared), "{path}");
        }
        assert_eq!(edited("a: {at: &t x}\nb: {at: *t}\n", "a.at"), Err(EditRefusal::Shared));
    }

    #[test]
    fn a_file_in_another_encoding_is_refused() {
        assert_eq!(set(b"a\0:\0 \x001\0", &["at".into()], TIME), Err(EditRefusal::Encoding));
    }
}
