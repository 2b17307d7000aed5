//! Keeps secrets out of what an import writes. Each is replaced by a token as soon as it is read, and a file with
//! tokens becomes a template that calls `secret()`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use orbiter_engine::secret::Secret;
use serde_json::Value;

use super::document::parse;

/// A token is this prefix, a number and an `x`. YAML needs no quotes for it, and no input holds it by chance.
static PREFIX: LazyLock<String> = LazyLock::new(|| format!("token{}n", hex::encode(rand::random::<[u8; 8]>())));

/// How a template turns the secret into a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Text,
    /// The secret is a number, a boolean, a list or a map, written as JSON.
    Json,
    /// The value is the secret in base64, as in a Secret's `data`.
    Base64,
}

pub struct Mask {
    /// What to name the secret after.
    pub hint: String,
    pub value: Secret,
    encoding: Encoding,
}

#[derive(Default)]
pub struct Masks(Vec<Mask>);

enum Piece<'a> {
    Plain(&'a str),
    Token(usize),
}

fn pieces(text: &str) -> Vec<Piece<'_>> {
    let mut parts = text.split(PREFIX.as_str());
    let mut pieces = vec![Piece::Plain(parts.next().unwrap_or_default())];
    for part in parts {
        let (number, rest) = part.split_once('x').unwrap_or_default();
        pieces.extend(number.parse().map(Piece::Token).into_iter().chain([Piece::Plain(rest)]));
    }
    pieces.retain(|piece| !matches!(piece, Piece::Plain("")));
    pieces
}

fn token(number: usize) -> String {
    format!("{}{number}x", *PREFIX)
}

pub fn has_tokens(text: &str) -> bool {
    text.contains(PREFIX.as_str())
}

pub fn without_tokens(text: &str) -> String {
    pieces(text).iter().map(|piece| if let Piece::Plain(text) = piece { *text } else { "SECRET" }).collect()
}

impl Masks {
    /// Returns the token. An empty value is no secret, and stays as it is.
    pub fn add(&mut self, hint: &str, value: &str, encoding: Encoding) -> String {
        if value.is_empty() {
            return String::new();
        }
        let is_same = |it: &Mask| it.hint == hint && it.encoding == encoding && it.value.expose() == value.as_bytes();
        token(self.0.iter().position(is_same).unwrap_or_else(|| {
            self.0.push(Mask { hint: hint.to_owned(), value: Secret::new(value), encoding });
            self.0.len() - 1
        }))
    }

    /// For a Secret's `data`. Templates take only text, so other bytes are stored in base64.
    pub fn add_data(&mut self, hint: &str, bytes: &[u8]) -> String {
        match str::from_utf8(bytes) {
            Ok(text) => self.add(hint, text, Encoding::Base64),
            Err(_) => self.add(&format!("{hint}.base64"), &BASE64_STANDARD.encode(bytes), Encoding::Text),
        }
    }

    fn reveal(&self, text: &str) -> String {
        let text_of = |piece| match piece {
            Piece::Plain(text) => text,
            Piece::Token(number) => self.0.get(number).and_then(|it| it.value.expose_text().ok()).unwrap_or_default(),
        };
        pieces(text).into_iter().map(text_of).collect()
    }

    /// Masks every part of `real` that `public` does not have. `public` may hold ciphertext, and tokens of text.
    pub fn hide(&mut self, hint: &str, real: &Value, public: &Value) -> Value {
        match (real, public) {
            _ if real == public => real.clone(),
            (Value::Object(real), Value::Object(public)) if real.keys().all(|key| public.contains_key(key)) => {
                let entry =
                    |(key, real): (&String, _)| (key.clone(), self.hide(&format!("{hint}.{key}"), real, &public[key]));
                Value::Object(real.iter().map(entry).collect())
            }
            (Value::Array(real), Value::Array(public)) if real.len() == public.len() => {
                let items = real.iter().zip(public).enumerate();
                items.map(|(index, (real, public))| self.hide(&format!("{hint}.{index}"), real, public)).collect()
            }
            (Value::String(real), Value::String(public)) if self.reveal(public) == *real => public.as_str().into(),
            (Value::String(real), _) => self.add(hint, real, Encoding::Text).into(),
            _ => self.add(hint, &real.to_string(), Encoding::Json).into(),
        }
    }

    /// The value as YAML, and whether that is a template. `name_of` stores a secret and returns its name.
    pub fn render(&self, value: &Value, mut name_of: impl FnMut(&Mask) -> String) -> (String, bool) {
        let (mut value, mut expressions) = (value.clone(), BTreeMap::new());
        self.extract(&mut value, &mut expressions, &mut name_of);
        let yaml = serde_saphyr::to_string(&value).ok();
        let yaml = yaml.filter(|yaml| parse("", yaml.as_bytes()).is_ok_and(|read| read == value));
        let text = yaml.unwrap_or_else(|| format!("{value:#}\n"));
        if expressions.is_empty() {
            return (text, false);
        }
        let fill = |text: String, (token, expression): (&String, &String)| {
            text.replace(&format!("\"{token}\""), token).replace(token, expression)
        };
        (expressions.iter().fold(escape_for_jinja(&text), fill), true)
    }

    /// Replaces each text that has tokens by one new token, and maps that token to the Jinja expression for the text.
    fn extract(
        &self,
        value: &mut Value,
        expressions: &mut BTreeMap<String, String>,
        name_of: &mut impl FnMut(&Mask) -> String,
    ) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.extract(item, expressions, name_of)),
            Value::Object(entries) => entries.values_mut().for_each(|item| self.extract(item, expressions, name_of)),
            Value::String(text) if has_tokens(text) => {
                let (mut terms, mut encoding) = (Vec::new(), Encoding::Text);
                for piece in pieces(text) {
                    match piece {
                        Piece::Plain(text) => terms.push(Value::from(text).to_string()),
                        Piece::Token(number) => {
                            let Some(mask) = self.0.get(number) else { continue };
                            terms.push(format!("secret(\"{}\")", name_of(mask)));
                            encoding = mask.encoding;
                        }
                    }
                }
                let expression = match (&terms[..], encoding) {
                    ([only], Encoding::Json) => only.clone(),
                    ([only], Encoding::Base64) => format!("{only} | b64encode | tojson"),
                    ([only], Encoding::Text) => format!("{only} | tojson"),
                    _ => format!("({}) | tojson", terms.join(" ~ ")),
                };
                *text = format!("{}e{}x", *PREFIX, expressions.len());
                expressions.insert(text.clone(), format!("{{{{ {expression} }}}}"));
            }
            _ => {}
        }
    }
}

fn escape_for_jinja(text: &str) -> String {
    let (mut escaped, mut characters) = (String::new(), text.chars().peekable());
    while let Some(character) = characters.next() {
        match characters.next_if(|next| character == '{' && matches!(next, '{' | '%' | '#')) {
            Some(next) => escaped += &format!("{{{{ \"{{{next}\" }}}}"),
            None => escaped.push(character),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn all_that_is_not_public_becomes_a_call_of_secret() {
        let mut masks = Masks::default();
        let domain = masks.add("DOMAIN", "example.org", Encoding::Text);
        let real = json!({"host": "a.example.org", "pin": 4711, "tags": {"example.org": 1}, "text": "{{ a }}", "word": "hush"});
        let public =
            json!({"host": format!("a.{domain}"), "pin": "ENC", "tags": {domain: 1}, "text": "{{ a }}", "word": "ENC"});
        let masked = masks.hide("it", &real, &public);
        let (text, is_template) = masks.render(&masked, |mask| mask.hint.clone());
        let lines = [
            r#"host: {{ ("a." ~ secret("DOMAIN")) | tojson }}"#,
            r#"pin: {{ secret("it.pin") }}"#,
            r#"tags: {{ secret("it.tags") }}"#,
            r#"{{ "{{" }} a }}"#,
            r#"word: {{ secret("it.word") | tojson }}"#,
        ];
        assert!(is_template && lines.iter().all(|line| text.contains(line)), "{text}");
        assert!(["example", "4711", "hush"].iter().all(|secret| !text.contains(secret)), "{text}");
    }

    #[test]
    fn text_that_looks_like_another_type_stays_text() {
        let value = json!({"a": ["yes", "0400", "1.30", "~", "", "1_000", " x\n\n", "y"], "b": null, "c": {}, "on": 1});
        let (text, is_template) = Masks::default().render(&value, |_| String::new());
        assert_eq!((parse("", text.as_bytes()).unwrap(), is_template), (value, false));
        assert!(text.starts_with("a:"), "{text}");
    }
}
