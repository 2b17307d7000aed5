//! Text as editors and shells save it. Every reader of a person's file starts here.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::mistake::{Mistake, Place};

/// The error quotes nothing of the file, which may be a key.
#[derive(Debug, thiserror::Error)]
#[error("the file is not UTF-8 or UTF-16; save it as UTF-8")]
pub struct Undecodable {
    pub line: usize,
}

impl Undecodable {
    pub fn in_file(&self, file: &str) -> Mistake {
        Mistake::from_error(&Place { line: self.line, ..Place::start_of(file) }, self)
    }
}

/// UTF-8 or UTF-16, with or without a byte order mark. Every line of the result ends in a plain line feed.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Undecodable> {
    let (text, _, is_broken) = unmarked_encoding(bytes).decode(bytes);
    // UTF-32 and most binary files are valid UTF-16, but full of zeros.
    if let Some(offset) = text.find(if is_broken { char::REPLACEMENT_CHARACTER } else { '\0' }) {
        return Err(Undecodable { line: text[..offset].matches('\n').count() + 1 });
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n").into() } else { text })
}

/// Whether the text has a byte order mark or is UTF-16, either of which most other programs misread.
pub fn needs_decoding(bytes: &[u8]) -> bool {
    Encoding::for_bom(bytes).is_some() || unmarked_encoding(bytes) != UTF_8
}

/// Whether the line holds the typographic quotes or no-break spaces of word processors and web pages.
pub(crate) fn is_typeset(line: &str) -> bool {
    line.contains(['\u{a0}', '“', '”', '‘', '’'])
}

/// As in YAML, a file is taken to start with an ASCII character, which has a zero byte only in UTF-16.
fn unmarked_encoding(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        _ => UTF_8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_no_text_is_refused_at_its_line() {
        let utf32: Vec<u8> = "\u{feff}a: 1\n".chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
        for (bytes, line) in [(&b"a\nb\ncaf\xe9\n"[..], 3), (b"\xff\xfea\0\n\0b", 2), (b"ab\n\0", 2), (&utf32, 1)] {
            assert_eq!(decode(bytes).unwrap_err().line, line, "{bytes:?}");
        }
    }

    #[test]
    fn every_kind_of_line_end_is_one_line_feed() {
        assert_eq!(decode(b"a\r\nb\rc\n\r\n").unwrap(), "a\nb\nc\n\n");
    }
}
