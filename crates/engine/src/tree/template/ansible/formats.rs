//! Filters to and from JSON, YAML and base64.

use std::io;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_saphyr::{FlowMap, FlowSeq, Options, SerializerOptions};

use super::{defined, invalid};

const WIDEST_INDENT: usize = 64;

pub fn add_to(environment: &mut Environment<'_>) {
    environment.add_filter("to_json", |value: &Value, options: Kwargs| to_json(value, None, &options));
    environment.add_filter("to_nice_json", |value: &Value, indent: Option<usize>, options: Kwargs| {
        to_json(value, indent.or(Some(4)), &options)
    });
    environment.add_filter("to_yaml", |value: &Value, options: Kwargs| to_yaml(value, 2, true, &options));
    environment.add_filter("to_nice_yaml", |value: &Value, indent: Option<usize>, options: Kwargs| {
        to_yaml(value, indent.unwrap_or(4), false, &options)
    });
    environment.add_filter("from_json", from_json);
    environment.add_filter("from_yaml", from_yaml);
    environment.add_filter("b64encode", |text: String| STANDARD.encode(text));
    environment.add_filter("b64decode", b64decode);
}

/// Puts a space after each comma and colon, as Python does.
struct SpacedFormatter;

impl Formatter for SpacedFormatter {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { writer.write_all(b", ") }
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

fn to_json(value: &Value, indent: Option<usize>, options: &Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.or(indent);
    let only_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(true);
    // Keys are always sorted.
    options.get::<Option<bool>>("sort_keys")?;
    options.assert_all_used()?;
    let (value, mut json) = (defined(value)?, Vec::new());
    let written = match indent.map(|width| b" ".repeat(width.min(WIDEST_INDENT))) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, SpacedFormatter)),
    };
    written.map_err(|_| invalid("the value cannot be written as JSON"))?;
    let mut text = String::new();
    for c in String::from_utf8_lossy(&json).chars() {
        if c.is_ascii() || !only_ascii {
            text.push(c);
        } else {
            text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    Ok(text)
}

/// With `inlines_flat`, a list or map of scalars is one line, which templates put after a key.
fn to_yaml(value: &Value, indent: usize, inlines_flat: bool, options: &Kwargs) -> Result<String, Error> {
    let mut style = SerializerOptions::default();
    style.indent_step = options.get::<Option<usize>>("indent")?.unwrap_or(indent);
    let is_inline = options.get::<Option<bool>>("default_flow_style")?;
    // Keys are always sorted, and the width changes no meaning.
    options.get::<Option<bool>>("sort_keys")?;
    options.get::<Option<Value>>("width")?;
    options.assert_all_used()?;
    let is_inline = is_inline.unwrap_or(inlines_flat && is_flat(value));
    let written = match defined(value)?.kind() {
        ValueKind::Map if is_inline => serde_saphyr::to_string_with_options(&FlowMap(value), style),
        ValueKind::Seq | ValueKind::Iterable if is_inline => {
            serde_saphyr::to_string_with_options(&FlowSeq(value), style)
        }
        _ => serde_saphyr::to_string_with_options(value, style),
    };
    written.map_err(|_| invalid("the value cannot be written as YAML with this indent"))
}

fn is_flat(value: &Value) -> bool {
    let member =
        |item: Value| if value.kind() == ValueKind::Map { value.get_item(&item).unwrap_or(item) } else { item };
    value.try_iter().is_ok_and(|items| items.map(member).all(|item| item.as_object().is_none()))
}

fn from_json(text: String) -> Result<Value, Error> {
    let parsed = serde_json::from_str::<serde_json::Value>(text.trim_start_matches('\u{feff}'));
    Ok(Serde(parsed.map_err(|error| invalid(format!("line {} of the text is no JSON", error.line())))?).into())
}

fn from_yaml(text: String) -> Result<Value, Error> {
    let mut options = Options::default();
    options.legacy_octal_numbers = true;
    let parsed = serde_saphyr::from_str_with_options::<serde_json::Value>(&text, options);
    Ok(Serde(parsed.map_err(|_| invalid("the text is not one YAML document"))?).into())
}

fn b64decode(text: String) -> Result<String, Error> {
    let bytes = STANDARD.decode(text.split_whitespace().collect::<String>()).ok();
    bytes.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(|| invalid("the text is not base64 of UTF-8"))
}
