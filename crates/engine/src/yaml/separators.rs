//! The line breaks that Go's YAML has from YAML 1.1: U+0085, and the line and paragraph separators U+2028 and U+2029.
//!
//! Go writes the separators unescaped, with indentation after them. The parser reads YAML 1.2, where they are ordinary
//! characters, so it gets line feeds in their place, and each scalar then gets its separators back.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Marker, Parser, ScalarStyle, Span};

pub(super) const BREAKS: [char; 3] = [NEXT_LINE, '\u{2028}', '\u{2029}'];
/// Unlike a separator, it is a line feed in a value too.
const NEXT_LINE: char = '\u{85}';
const BLANKS: [char; 2] = [' ', '\t'];

/// JSON for a program that reads it as YAML, where the characters that this escapes are line breaks or forbidden.
pub fn escaped_json(value: &serde_json::Value) -> String {
    let mut json = String::new();
    for c in value.to_string().chars() {
        if c.is_control() || BREAKS.contains(&c) || matches!(c, '\u{fffe}' | '\u{ffff}') {
            json += &format!("\\u{:04x}", u32::from(c));
        } else {
            json.push(c);
        }
    }
    json
}

pub(super) struct Separated {
    /// The text with a line feed for each of [`BREAKS`].
    pub text: String,
    /// By its offset in `text`, what such a line feed is in a value, and how many there are up to it.
    replaced: BTreeMap<usize, (char, usize)>,
}

impl Separated {
    /// `None` if the parser can take the text as it is. kubectl does not read JSON as YAML.
    pub fn of(written: &str) -> Option<Self> {
        let has_breaks = BREAKS.iter().any(|c| written.contains(&c.to_string()));
        if !has_breaks || serde_json::from_str::<serde::de::IgnoredAny>(written).is_ok() {
            return None;
        }
        let (mut text, mut replaced) = (String::new(), BTreeMap::new());
        for c in written.chars() {
            if BREAKS.contains(&c) {
                replaced.insert(text.len(), (if c == NEXT_LINE { '\n' } else { c }, replaced.len() + 1));
                text.push('\n');
            } else {
                text.push(c);
            }
        }
        Some(Self { text, replaced })
    }

    /// The line as an editor counts it.
    pub fn line(&self, marker: &Marker) -> usize {
        let last = self.replaced.range(..marker.byte_offset().unwrap_or(0)).next_back();
        marker.line().saturating_sub(last.map_or(0, |(_, (_, count))| *count))
    }

    /// What Go reads where the parser read `value`. `None` for a separator in a `>` block or after a backslash.
    pub fn restore(&self, value: &str, style: ScalarStyle, span: &Span) -> Option<String> {
        let range = span.start.byte_offset()?..span.end.byte_offset()?;
        let has_separator = self.breaks(range.clone()).any(|c| c != '\n');
        match style {
            ScalarStyle::Literal { .. } => Some(self.block(value, range)),
            ScalarStyle::Folded { .. } => Some(self.block(value, range)).filter(|it| !has_separator && it == value),
            _ if !has_separator || value.is_empty() => Some(value.to_owned()),
            ScalarStyle::SingleQuoted { .. } => self.flow(range, "'"),
            ScalarStyle::DoubleQuoted { .. } => self.flow(range, "\""),
            _ => self.flow(range, ""),
        }
    }

    fn char_at(&self, offset: usize, c: char) -> char {
        self.replaced.get(&offset).map_or(c, |(meant, _)| *meant)
    }

    fn breaks(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = char> {
        let start = range.start;
        self.text[range].match_indices('\n').map(move |(offset, _)| self.char_at(start + offset, '\n'))
    }

    /// Each line feed of the value is one break of the text. The parser's span starts after the leading ones.
    fn block(&self, value: &str, range: Range<usize>) -> String {
        let leading = value.len() - value.trim_start_matches('\n').len();
        let start = if leading == value.len() { range.end } else { range.start };
        let before: Vec<char> = self.breaks(0..start).rev().take(leading).collect();
        let mut breaks = before.into_iter().rev().chain(self.breaks(start..range.end));
        value.chars().map(|c| if c == '\n' { breaks.next().unwrap_or(c) } else { c }).collect()
    }

    /// The blanks around a run of breaks are dropped, and the run is folded only if it starts with a line feed.
    fn flow(&self, range: Range<usize>, quote: &str) -> Option<String> {
        let chars = self.text[range.clone()].char_indices();
        let written: String = chars.map(|(offset, c)| self.char_at(range.start + offset, c)).collect();
        let is_break = |c: char| c == '\n' || BREAKS.contains(&c);
        let (mut rest, mut value) = (written.strip_prefix(quote)?.strip_suffix(quote)?, String::new());
        while let Some(end) = rest.find(is_break) {
            value += &unquote(rest[..end].trim_end_matches(BLANKS), quote)?;
            let next = rest[end..].trim_start_matches(|c| is_break(c) || BLANKS.contains(&c));
            let run = rest[end..rest.len() - next.len()].replace(BLANKS, "");
            value += if run == "\n" { " " } else { run.strip_prefix('\n').unwrap_or(&run) };
            rest = next;
        }
        Some(value + unquote(rest, quote)?.as_str())
    }
}

/// The value of one line of a scalar.
fn unquote(line: &str, quote: &str) -> Option<String> {
    if quote.is_empty() {
        return Some(line.to_owned());
    }
    let quoted = format!("{quote}{line}{quote}");
    Parser::new_from_str(&quoted).map_while(Result::ok).find_map(|(event, _)| match event {
        Event::Scalar { value, .. } => Some(value.to_string()),
        _ => None,
    })
}
