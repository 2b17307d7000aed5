//! Decodes YAML nodes into typed specs, and reports every mistake.
//!
//! serde stops at the first error. So the value at fault is noted and left out, and decoding starts again,
//! until it succeeds or the root itself is at fault.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::fmt;

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};

use super::scalar::Scalar;
use super::shapes::{PEEK, PEEKED};
use super::{YamlNode, YamlValue};
use crate::mistake::{Mistake, nearest};

type Result<T, E = DecodeError> = std::result::Result<T, E>;
type KnownNames = &'static [&'static str];

/// Each error costs a pass over the spec.
const MAX_ERRORS: usize = 200;

pub struct Decoded<T> {
    /// What could be read. Check it further, so that its other mistakes show too.
    pub value: Option<T>,
    /// False if a value had to be left out, so that something which seems to be missing may not be.
    pub whole: bool,
}

/// Unknown keys are always mistakes. An empty value reads as an empty map or list.
pub fn decode<T: DeserializeOwned>(node: &YamlNode, mistakes: &mut Vec<Mistake>) -> Decoded<T> {
    let mut pass = DecodePass::default();
    let value = loop {
        let error = match T::deserialize(NodeDeserializer { node, pass: &pass }) {
            Ok(value) => break Some(value),
            Err(error) => error,
        };
        let DecodeError::Located(address, mistake) = error.locate(node) else { break None };
        pass.mistakes.get_mut().extend(mistake.map(|mistake| *mistake));
        let is_new = pass.left_out.insert(address);
        if address == address_of(node) || !is_new || pass.left_out.len() >= MAX_ERRORS {
            break None;
        }
    };
    mistakes.extend(pass.mistakes.into_inner());
    Decoded { value, whole: pass.left_out.is_empty() && !pass.misspelt.get() }
}

#[derive(Default)]
struct DecodePass {
    left_out: HashSet<usize>,
    misspelt: Cell<bool>,
    mistakes: RefCell<BTreeSet<Mistake>>,
}

/// Nodes are told apart by address: an alias gives two nodes one place.
fn address_of(node: &YamlNode) -> usize {
    std::ptr::from_ref(node).addr()
}

#[derive(Debug, thiserror::Error)]
enum DecodeError {
    /// A message of the form "cause; next step" that is not tied to a node yet.
    #[error("{0}")]
    Unlocated(String),
    #[error("unknown value `{0}`")]
    UnknownVariant(String, &'static [&'static str]),
    #[error("`{0}` is missing")]
    MissingKey(&'static str),
    /// The address of the node. There is no mistake if the error only follows from one that is reported already.
    #[error("{}", .1.as_ref().map_or("", |mistake| mistake.message.as_str()))]
    Located(usize, Option<Box<Mistake>>),
}

impl DecodeError {
    /// Ties the error to `node`, unless it is tied to a node further down already.
    fn locate(self, node: &YamlNode) -> Self {
        let mistake = match self {
            Self::Located(..) => return self,
            Self::Unlocated(text) => Mistake::from_error(&node.place, text),
            Self::UnknownVariant(word, known) => Mistake::unknown(&node.place, "value", &word, known),
            Self::MissingKey(key) if node.get(key).is_some() => return Self::Located(address_of(node), None),
            Self::MissingKey(key) => Mistake::new(&node.place, format!("`{key}` is missing"), "add it"),
        };
        Self::Located(address_of(node), Some(Box::new(mistake)))
    }
}

impl de::Error for DecodeError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Unlocated(message.to_string())
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Self {
        Self::UnknownVariant(word.to_owned(), known)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::MissingKey(key)
    }
}

#[derive(Clone, Copy)]
struct NodeDeserializer<'a> {
    node: &'a YamlNode,
    pass: &'a DecodePass,
}

impl<'a> NodeDeserializer<'a> {
    fn read<'de, S: DeserializeSeed<'de>>(self, node: &'a YamlNode, seed: S) -> Result<S::Value> {
        seed.deserialize(Self { node, ..self }).map_err(|error| error.locate(node))
    }

    fn is_kept(self, node: &YamlNode) -> bool {
        !self.pass.left_out.contains(&address_of(node))
    }

    fn expected(self, what: &str, suggestion: &str) -> DecodeError {
        DecodeError::Unlocated(format!("expected {what}, found {}; {suggestion}", self.node.shape()))
    }

    fn already_reported(self) -> DecodeError {
        DecodeError::Located(address_of(self.node), None)
    }

    fn entries(self) -> Result<impl Iterator<Item = &'a (YamlNode, YamlNode)>> {
        if !matches!(self.node.value, YamlValue::Map(_)) && !self.node.is_null() {
            return Err(self.expected("a map", "write `key: value` pairs"));
        }
        Ok(self.node.entries().iter().filter(move |(key, value)| self.is_kept(key) && self.is_kept(value)))
    }

    /// A number in quotes is taken too: templates and spreadsheets add them.
    fn unquoted(self) -> Option<Scalar<'a>> {
        self.node.text().map(Scalar::resolve)
    }

    fn integer<T: TryFrom<i128>>(self, least: i128, most: i128) -> Result<T> {
        let Some(Scalar::Int(number)) = self.unquoted() else {
            return Err(self.expected("a whole number", "write digits only, with no leading 0"));
        };
        T::try_from(number).map_err(|_| de::Error::custom(format!("{number} is out of range; use {least} to {most}")))
    }
}

macro_rules! integers {
    ($($method:ident $visit:ident $type:ty),+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.integer(<$type>::MIN.into(), <$type>::MAX.into())?)
        }
    )+};
}

impl<'de> Deserializer<'de> for NodeDeserializer<'_> {
    type Error = DecodeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let text = self.node.text().unwrap_or_default();
        match (&self.node.value, self.node.scalar()) {
            (YamlValue::List(_), _) => self.deserialize_seq(visitor),
            (_, None) => self.deserialize_map(visitor),
            (_, Some(Scalar::Null)) => visitor.visit_unit(),
            (_, Some(Scalar::Bool(value))) => visitor.visit_bool(value),
            (_, Some(Scalar::Int(0..))) => self.deserialize_u64(visitor),
            (_, Some(Scalar::Int(_))) => self.deserialize_i64(visitor),
            // Nothing says here whether 1.30 is a version or a number, and the number would lose its last digit.
            (_, Some(Scalar::Float(number)))
                if text.ends_with('0') && !text.ends_with(".0") && !text.contains(['e', 'E']) =>
            {
                let message = format!("{text} would be read as {number}; write \"{text}\" for text, or {number}");
                Err(DecodeError::Unlocated(message))
            }
            (_, Some(Scalar::Float(number))) => visitor.visit_f64(number),
            (_, Some(Scalar::Text(text))) => visitor.visit_str(text),
        }
    }

    integers!(
        deserialize_u8 visit_u8 u8, deserialize_u16 visit_u16 u16, deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64, deserialize_i32 visit_i32 i32, deserialize_i64 visit_i64 i64
    );

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.unquoted() {
            Some(Scalar::Float(number)) => visitor.visit_f64(number),
            Some(Scalar::Int(number)) => visitor.visit_f64(number as f64),
            _ => Err(self.expected("a number", "write one such as 0.5")),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.unquoted() {
            Some(Scalar::Bool(value)) => visitor.visit_bool(value),
            _ => Err(self.expected("a boolean", "write true or false")),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.node.text() {
            Some(_) if self.node.is_null() => Err(self.expected("text", "give a value, or \"\" for none")),
            Some(text) => visitor.visit_str(text),
            None => Err(self.expected("text", "write a single value")),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        if name == PEEK {
            PEEKED.set(Some(self.node.clone()));
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let items: &[YamlNode] = match &self.node.value {
            YamlValue::List(items) => items,
            _ if self.node.is_null() => &[],
            _ => return Err(self.expected("a list", "write `[a, b]`, or one `- item` per line")),
        };
        visitor.visit_seq(Items { reader: self, items: items.iter().filter(|item| self.is_kept(item)) })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Entries { reader: self, entries: self.entries()?, value: None })
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &'static str, keys: KnownNames, visitor: V) -> Result<V::Value> {
        let (known, unknown): (Vec<_>, Vec<_>) = self.entries()?.partition(|(key, _)| keys.contains(&&*key.place.key));
        let unknown_key = |(key, _): &&(YamlNode, YamlNode)| Mistake::unknown(&key.place, "key", &key.place.key, keys);
        self.pass.mistakes.borrow_mut().extend(unknown.iter().map(unknown_key));
        let meant: Vec<_> = unknown.iter().filter_map(|(key, _)| nearest(&key.place.key, keys)).collect();
        self.pass.misspelt.set(self.pass.misspelt.get() || !meant.is_empty());
        match visitor.visit_map(Entries { reader: self, entries: known.into_iter(), value: None }) {
            Err(DecodeError::MissingKey(key)) if meant.contains(&key) => Err(self.already_reported()),
            outcome => outcome,
        }
    }

    /// A variant is its name, or a map of its name to its content.
    fn deserialize_enum<V: Visitor<'de>>(self, _: &'static str, variants: KnownNames, visitor: V) -> Result<V::Value> {
        match (self.node.text(), self.node.entries()) {
            (Some(name), _) => visitor.visit_enum(StrDeserializer::new(name)),
            (_, [(key, value)]) if !self.is_kept(key) || !self.is_kept(value) => Err(self.already_reported()),
            (_, entry @ [_]) => {
                let entries = Entries { reader: self, entries: entry.iter(), value: None };
                visitor.visit_enum(de::value::MapAccessDeserializer::new(entries))
            }
            _ => Err(self.expected("exactly one choice", &format!("use one of {}", variants.join(", ")))),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 f32 char bytes byte_buf unit unit_struct tuple tuple_struct
    }
}

struct Items<'a, I> {
    reader: NodeDeserializer<'a>,
    items: I,
}

impl<'de, 'a, I: Iterator<Item = &'a YamlNode>> de::SeqAccess<'de> for Items<'a, I> {
    type Error = DecodeError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.items.next().map(|item| self.reader.read(item, seed)).transpose()
    }
}

struct Entries<'a, I> {
    reader: NodeDeserializer<'a>,
    entries: I,
    value: Option<&'a YamlNode>,
}

impl<'de, 'a, I: Iterator<Item = &'a (YamlNode, YamlNode)>> de::MapAccess<'de> for Entries<'a, I> {
    type Error = DecodeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((key, value)) = self.entries.next() else { return Ok(None) };
        self.value = Some(value);
        self.reader.read(key, seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let value =
            self.value.take().ok_or_else(|| DecodeError::Unlocated("a value was read before its key".to_owned()))?;
        self.reader.read(value, seed)
    }
}
