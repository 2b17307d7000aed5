//! Parses text into YAML nodes, and handles aliases, merge keys, duplicate keys and the limits on size.

use std::collections::HashMap;
use std::sync::Arc;

use serde_saphyr::granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, ScanError, options};

use super::separators::{BREAKS, Separated};
use super::{YamlNode, YamlValue};
use crate::mistake::{Mistake, Place};
use crate::text;

const MAX_DEPTH: usize = 128;
/// The limit for one file with its aliases expanded. A value counts 1, and so do each 64 bytes of text.
const MAX_VALUES: usize = 2_000_000;
const ESCAPE_IT: &str =
    r"remove the invisible U+2028, U+2029 or U+0085 here or above, or write it as \u2028 in double quotes";

/// A file of one document. An empty file is null. `None` if it cannot be read at all.
pub fn parse(file: &str, bytes: &[u8], mistakes: &mut Vec<Mistake>) -> Option<YamlNode> {
    let documents = build(file, bytes, LineBreaks::Standard, mistakes).map_err(|fatal| mistakes.push(fatal)).ok()?;
    Some(only_document(file, documents, mistakes))
}

/// Like [`parse`], with the line breaks of kubectl and Helm.
pub fn parse_as_kubernetes(file: &str, bytes: &[u8], mistakes: &mut Vec<Mistake>) -> Option<YamlNode> {
    let documents = parse_all(file, bytes, mistakes)?;
    Some(only_document(file, documents, mistakes))
}

fn only_document(file: &str, documents: Vec<YamlNode>, mistakes: &mut Vec<Mistake>) -> YamlNode {
    let mut documents = documents.into_iter();
    let first = documents.next().unwrap_or_else(|| YamlNode::null(&Place::start_of(file)));
    if let Some(second) = documents.next() {
        let message = "a second YAML document starts here";
        mistakes.push(Mistake::new(&second.place, message, "keep one document in this file"));
    }
    first
}

/// Every document of a file of Kubernetes that is not empty. `None` if it cannot be read at all.
pub fn parse_all(file: &str, bytes: &[u8], mistakes: &mut Vec<Mistake>) -> Option<Vec<YamlNode>> {
    build(file, bytes, LineBreaks::Kubernetes, mistakes).map_err(|fatal| mistakes.push(fatal)).ok()
}

/// For files that kubectl or Helm validates: only what cannot be read at all is an error.
pub fn parse_leniently(file: &str, bytes: &[u8]) -> Result<Vec<YamlNode>, Mistake> {
    build(file, bytes, LineBreaks::Kubernetes, &mut Vec::new())
}

enum LineBreaks {
    Standard,
    Kubernetes,
}

fn build(file: &str, bytes: &[u8], breaks: LineBreaks, mistakes: &mut Vec<Mistake>) -> Result<Vec<YamlNode>, Mistake> {
    let text = text::decode(bytes).map_err(|error| error.in_file(file))?;
    let separated = match breaks {
        LineBreaks::Standard => None,
        LineBreaks::Kubernetes => Separated::of(&text),
    };
    let mut builder = Builder { file: file.into(), separated: separated.as_ref(), ..Builder::default() };
    let outcome = builder.read(&text);
    mistakes.append(&mut builder.mistakes);
    outcome.map(|()| builder.documents)
}

fn too_deep(place: &Place) -> Mistake {
    Mistake::new(place, format!("nested more than {MAX_DEPTH} levels deep"), "flatten it")
}

/// A finished value, and how large and deep it is with its aliases expanded.
#[derive(Clone)]
struct Measured {
    node: YamlNode,
    weight: usize,
    depth: usize,
}

/// A list or map whose end has not come yet.
struct OpenCollection {
    place: Place,
    anchor: usize,
    is_map: bool,
    children: Vec<YamlNode>,
    weight: usize,
    depth: usize,
}

#[derive(Default)]
struct Builder<'a> {
    file: Arc<str>,
    separated: Option<&'a Separated>,
    open: Vec<OpenCollection>,
    anchors: HashMap<usize, Measured>,
    values: usize,
    documents: Vec<YamlNode>,
    mistakes: Vec<Mistake>,
}

impl Builder<'_> {
    fn read(&mut self, text: &str) -> Result<(), Mistake> {
        let parsed = self.separated.map_or(text, |separated| separated.text.as_str());
        // With comments, the parser refuses a long run of them.
        for event in Parser::new_from_str_with_options(parsed, options! { emit_comments: false }) {
            let (event, span) = event.map_err(|error| self.syntax_mistake(text, &error))?;
            let place = self.place(&span.start);
            if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema()) {
                self.mistake(&place, format!("unknown tag {}", tag.original()), "quote the value");
            }
            match event {
                Event::Scalar { value, style, anchor_id, tag, .. } => {
                    let plain = matches!(style, ScalarStyle::Plain { .. })
                        && !tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                    let weight = 1 + value.len() / 64;
                    self.count(&place, weight)?;
                    let text: Arc<str> = match self.separated.map(|it| it.restore(&value, style, &span)) {
                        None => value.as_ref().into(),
                        Some(Some(restored)) => restored.into(),
                        Some(None) => return Err(Mistake::new(&place, "the text has a line separator", ESCAPE_IT)),
                    };
                    let node = YamlNode { place, value: YamlValue::Scalar { text, plain } };
                    self.finish(Measured { node, weight, depth: 0 }, anchor_id);
                }
                Event::SequenceStart { anchor_id, .. } => self.start(place, anchor_id, false)?,
                Event::MappingStart { anchor_id, .. } => self.start(place, anchor_id, true)?,
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => self.end(),
                Event::Alias { anchor_id, .. } => self.alias(place, anchor_id)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// The place of the value that starts at `marker`, under the nearest key above it.
    fn place(&self, marker: &Marker) -> Place {
        let key = match self.open.last() {
            Some(map) if map.is_map && map.children.len() % 2 == 1 => {
                map.children[map.children.len() - 1].place.key.clone()
            }
            Some(parent) => parent.place.key.clone(),
            None => Arc::default(),
        };
        let line = self.separated.map_or(marker.line(), |separated| separated.line(marker));
        Place { file: self.file.clone(), line, column: marker.col() + 1, key }
    }

    fn syntax_mistake(&self, text: &str, error: &ScanError) -> Mistake {
        let place = self.place(error.marker());
        if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
            return too_deep(&place);
        }
        let line = text.lines().nth(place.line.saturating_sub(1)).unwrap_or_default();
        let suggestion = if line.trim_start_matches(' ').starts_with('\t') {
            "indent with spaces, not tabs"
        } else if line.contains('\u{feff}') {
            "remove the byte order mark, which joining two files leaves behind"
        } else if self.separated.is_some() && text.lines().take(place.line).any(|line| line.contains(BREAKS)) {
            ESCAPE_IT
        } else if line.starts_with("```") {
            "remove the Markdown fence"
        } else if text.lines().take(place.line).any(crate::text::is_typeset) {
            "replace the typographic quotes or no-break spaces here or above with plain ones"
        } else {
            "check the indentation, quotes and brackets here and just above"
        };
        Mistake::new(&place, format!("not valid YAML: {}", error.info()), suggestion)
    }

    fn mistake(&mut self, place: &Place, message: String, suggestion: &str) {
        self.mistakes.push(Mistake::new(place, message, suggestion));
    }

    fn start(&mut self, place: Place, anchor: usize, is_map: bool) -> Result<(), Mistake> {
        self.check_depth(&place, 1)?;
        self.count(&place, 1)?;
        self.open.push(OpenCollection { place, anchor, is_map, children: Vec::new(), weight: 1, depth: 1 });
        Ok(())
    }

    fn check_depth(&self, place: &Place, more: usize) -> Result<(), Mistake> {
        if self.open.len() + more > MAX_DEPTH { Err(too_deep(place)) } else { Ok(()) }
    }

    fn count(&mut self, place: &Place, more: usize) -> Result<(), Mistake> {
        self.values += more;
        if self.values > MAX_VALUES {
            let message = format!("the file has over {MAX_VALUES} values once its aliases are expanded");
            return Err(Mistake::new(place, message, "split it, or use fewer aliases"));
        }
        Ok(())
    }

    fn alias(&mut self, place: Place, anchor: usize) -> Result<(), Mistake> {
        let Some(mut target) = self.anchors.get(&anchor).cloned() else {
            return Err(Mistake::new(&place, "the alias is inside its own anchor", "move it out"));
        };
        self.check_depth(&place, target.depth)?;
        self.count(&place, target.weight)?;
        target.node.place = place;
        self.finish(target, 0);
        Ok(())
    }

    fn end(&mut self) {
        let Some(open) = self.open.pop() else { return };
        let value = if open.is_map { self.map(&open.children) } else { YamlValue::List(open.children.into()) };
        let node = YamlNode { place: open.place, value };
        self.finish(Measured { node, weight: open.weight, depth: open.depth }, open.anchor);
    }

    fn finish(&mut self, mut done: Measured, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, done.clone());
        }
        let Some(parent) = self.open.last_mut() else {
            if !done.node.is_null() {
                self.documents.push(done.node);
            }
            return;
        };
        match (&done.node.value, parent.children.last()) {
            _ if !parent.is_map => {}
            (YamlValue::Scalar { text, .. }, _) if parent.children.len() % 2 == 0 => done.node.place.key = text.clone(),
            // A block starts a line below its key, and an empty value nowhere; people look for the key.
            (YamlValue::Map(_) | YamlValue::List(_), Some(key)) if parent.children.len() % 2 == 1 => {
                done.node.place = key.place.clone()
            }
            (_, Some(key)) if done.node.is_null() => done.node.place = key.place.clone(),
            _ => {}
        }
        parent.weight += done.weight;
        parent.depth = parent.depth.max(done.depth + 1);
        parent.children.push(done.node);
    }

    /// The map's own keys win over merged ones, and an earlier merge wins over a later one.
    fn map(&mut self, children: &[YamlNode]) -> YamlValue {
        let mut entries = Vec::new();
        let mut lines = HashMap::new();
        let mut merged: Vec<&YamlNode> = Vec::new();
        for [key, value] in children.as_chunks().0 {
            match (&key.value, &value.value) {
                (YamlValue::Scalar { text, plain: true }, YamlValue::List(sources)) if &**text == "<<" => {
                    merged.extend(sources.iter())
                }
                (YamlValue::Scalar { text, plain: true }, _) if &**text == "<<" => merged.push(value),
                (YamlValue::Scalar { text, .. }, _) => match lines.insert(&**text, key.place.line) {
                    None => entries.push((key.clone(), value.clone())),
                    Some(first) => {
                        let message = format!("duplicate key `{text}`, also on line {first}");
                        self.mistake(&key.place, message, "remove or rename one of them");
                    }
                },
                _ => {
                    let suggestion = "quote the text; {{ }} works only in a file that ends in .j2";
                    self.mistake(&key.place, format!("a key is {}", key.shape()), suggestion);
                }
            }
        }
        for source in merged {
            if !matches!(source.value, YamlValue::Map(_)) {
                self.mistake(&source.place, format!("`<<` merges {}", source.shape()), "merge a map");
            }
            let is_new = |(key, _): &&(YamlNode, YamlNode)| !lines.contains_key(key.text().unwrap_or_default());
            let new: Vec<_> = source.entries().iter().filter(is_new).collect();
            lines.extend(new.iter().map(|(key, _)| (key.text().unwrap_or_default(), key.place.line)));
            entries.extend(new.into_iter().cloned());
        }
        YamlValue::Map(entries.into())
    }
}
