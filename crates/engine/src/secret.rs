//! Values that must never be shown, and the scrubbing of text that may quote one.

use std::fmt;
use std::io::{Read, Write};
use std::sync::{Arc, Weak};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use parking_lot::Mutex;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretSlice, SecretString};
use serde::Deserialize;

use crate::names::SecretName;
use crate::yaml::At;

const REDACTED: &str = "<secret>";
/// Anything shorter would match all over ordinary text, and the pattern of the matches would give it away.
const SHORTEST_SCRUBBED: usize = 4;
const SHORTEST_SCRUBBED_LINE: usize = 16;

/// Every secret that is alive in this process, for [`scrub`].
static LIVE: Mutex<Vec<Weak<SecretBytes>>> = Mutex::new(Vec::new());

/// Bytes with no `Display` and no `Serialize`, wiped from memory with the last clone.
#[derive(Clone)]
pub struct Secret(Arc<SecretBytes>);

struct SecretBytes {
    bytes: SecretSlice<u8>,
    spellings: Vec<SecretString>,
}

impl Secret {
    /// A secret that [`scrub`] removes from text for as long as it lives.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        let inner = Arc::new(SecretBytes { spellings: spellings(&bytes), bytes: bytes.into() });
        let mut live = LIVE.lock();
        // Dropped secrets are removed only when the list is full, so that making many secrets takes linear time.
        if live.len() == live.capacity() {
            live.retain(|secret| secret.strong_count() > 0);
            let room = live.len();
            live.reserve(room);
        }
        live.push(Arc::downgrade(&inner));
        Self(inner)
    }

    /// Ordinary text with secrets inside, such as a rendered template. Only those secrets are scrubbed.
    pub fn derived(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(SecretBytes { bytes: bytes.into().into(), spellings: Vec::new() }))
    }

    pub fn expose(&self) -> &[u8] {
        self.0.bytes.expose_secret()
    }

    pub fn expose_text(&self) -> Result<&str, NotText> {
        str::from_utf8(self.expose()).map_err(|_| NotText)
    }

    /// For a secret that Orbiter itself reads as text: the same in plain UTF-8, however it was saved.
    pub fn decoded(&self) -> Self {
        match crate::text::decode(self.expose()) {
            Ok(text) if text.as_bytes() != self.expose() => Self::new(text.into_owned()),
            _ => self.clone(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the secret is not UTF-8 text")]
pub struct NotText;

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

/// The ways in which a program may quote a secret back: whole, in base64, JSON-escaped, or one line of it.
fn spellings(bytes: &[u8]) -> Vec<SecretString> {
    if bytes.trim_ascii().len() < SHORTEST_SCRUBBED {
        return Vec::new();
    }
    let text = String::from_utf8_lossy(bytes.trim_ascii());
    let quoted = serde_json::Value::from(&*text).to_string();
    let mut all = vec![
        STANDARD_NO_PAD.encode(bytes),
        STANDARD_NO_PAD.encode(bytes.trim_ascii()),
        quoted[1..quoted.len() - 1].to_owned(),
        text.to_string(),
    ];
    let is_distinctive = |line: &&str| line.len() >= SHORTEST_SCRUBBED_LINE && !line.starts_with("-----");
    all.extend(text.lines().map(str::trim).filter(is_distinctive).map(str::to_owned));
    all.dedup();
    all.into_iter().map(SecretString::from).collect()
}

/// Replaces every live secret in `text`. All that is shown or recorded passes through here.
pub fn scrub(text: &str) -> String {
    scrub_with(text, &[])
}

/// Like [`scrub`], and also replaces the `others`. Those may be [`Secret::derived`], so that no other text is affected.
pub fn scrub_with(text: &str, others: &[Secret]) -> String {
    let live: Vec<_> = LIVE.lock().iter().filter_map(Weak::upgrade).collect();
    let others: Vec<_> = others.iter().flat_map(|secret| spellings(secret.expose())).collect();
    let spellings = live.iter().flat_map(|secret| &secret.spellings).chain(&others).map(ExposeSecret::expose_secret);
    let mut found: Vec<&str> = spellings.filter(|spelling| text.contains(spelling)).collect();
    // Longest first, or a secret that is part of another would leave the rest of that one readable.
    found.sort_by_key(|spelling| std::cmp::Reverse(spelling.len()));
    found.into_iter().fold(text.to_owned(), |text, spelling| text.replace(spelling, REDACTED))
}

/// Scrubs output that comes in pieces, which may end in the middle of a secret. What is not text stays as it is.
#[derive(Default)]
pub struct StreamScrubber {
    held: Vec<u8>,
}

impl StreamScrubber {
    /// Returns all that can be shown so far. An end that may be the start of a secret is held back.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend(piece);
        let live: Vec<_> = LIVE.lock().iter().filter_map(Weak::upgrade).collect();
        let spellings = || live.iter().flat_map(|secret| &secret.spellings).map(|it| it.expose_secret().as_bytes());
        // The earliest start of a secret that goes on past `end`, whether all of it has come or not.
        let straddling = |end: usize| {
            let start_of = |spelling: &[u8]| {
                let matches = |start: &usize| self.held[*start..].iter().zip(spelling).all(|(a, b)| a == b);
                ((end + 1).saturating_sub(spelling.len())..end).find(matches)
            };
            spellings().filter_map(start_of).min()
        };
        let end = std::iter::successors(Some(self.held.len()), |end| straddling(*end)).last().unwrap_or(0);
        let rest = self.held.split_off(end);
        std::mem::replace(self, Self { held: rest }).finish()
    }

    /// Returns what was held back.
    pub fn finish(self) -> Vec<u8> {
        self.held.utf8_chunks().flat_map(|chunk| [scrub(chunk.valid()).as_bytes(), chunk.invalid()].concat()).collect()
    }
}

/// `{secret: NAME}` in a spec.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    pub secret: At<SecretName>,
}

/// Opens the repository's secrets.
pub trait Vault: Send + Sync {
    /// `sealed` is the content of `secrets/NAME.age`.
    fn open(&self, sealed: &[u8]) -> anyhow::Result<Secret>;
}

/// Encrypts to the repository's recipients, and decrypts with the identity. Both block, and neither holds all in memory.
pub trait Cipher: Send + Sync {
    /// Writes to `sealed` what `fill` writes.
    fn encrypt(&self, sealed: &mut dyn Write, fill: Fill<'_>) -> anyhow::Result<()>;

    /// The reader fails where the data was changed or cut short.
    fn decrypt<'a>(&self, sealed: &'a mut dyn Read) -> anyhow::Result<Box<dyn Read + 'a>>;
}

pub type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> anyhow::Result<()>;

/// Bytes for a file or a command's input, which know whether they may be shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Plain(Arc<[u8]>),
    Secret(Secret),
}

impl Content {
    pub fn plain(bytes: impl AsRef<[u8]>) -> Self {
        Self::Plain(bytes.as_ref().into())
    }

    pub fn expose(&self) -> &[u8] {
        match self {
            Self::Plain(bytes) => bytes,
            Self::Secret(secret) => secret.expose(),
        }
    }

    pub fn is_secret(&self) -> bool {
        matches!(self, Self::Secret(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scrubs_a_secret_however_it_is_quoted() {
        let secret = Secret::new("pa\"ss-w0rd-one\n");
        let encoded = STANDARD_NO_PAD.encode(secret.expose());
        let text = format!(r#"raw pa"ss-w0rd-one json pa\"ss-w0rd-one base64 {encoded} {secret:?}"#);
        assert_eq!(scrub(&text), "raw <secret> json <secret> base64 <secret> <secret>");
    }

    #[test]
    fn scrubs_a_secret_that_contains_another() {
        let _secrets = [Secret::new("inner-two"), Secret::new("inner-two-and-more")];
        assert_eq!(scrub("inner-two-and-more"), "<secret>");
    }

    #[test]
    fn scrubs_the_text_of_a_secret_that_was_saved_as_utf16() {
        let saved = "\u{feff}wide-secret-four\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        let secret = Secret::new(saved.collect::<Vec<_>>()).decoded();
        assert_eq!(secret.expose(), b"wide-secret-four\n");
        assert_eq!(scrub("wide-secret-four"), "<secret>");
    }

    #[test]
    fn scrubs_a_stream_wherever_it_is_cut() {
        let _secrets = ["five-five-", "five-five-and-more", "fünf\nsix"].map(Secret::new);
        let output = ["a five-five- five-five-and-more fünf\nsix ".as_bytes(), b"\xff five"].concat();
        for size in 1..output.len() {
            let mut scrubber = StreamScrubber::default();
            let shown: Vec<u8> = output.chunks(size).flat_map(|piece| scrubber.push(piece)).collect();
            assert_eq!((&*shown, &*scrubber.finish()), (&b"a <secret> <secret> <secret> \xff "[..], &b"five"[..]));
        }
    }

    #[test]
    fn forgets_a_secret_with_its_last_clone() {
        drop(Secret::new("short-lived-three"));
        assert_eq!(scrub("short-lived-three"), "short-lived-three");
    }
}
