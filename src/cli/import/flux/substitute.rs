//! Flux's `postBuild` substitutions: `${name}` with bash's operators, in the text of an object.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use wildmatch::WildMatch;

use super::masks::{Encoding, Masks};

const DEEPEST: usize = 16;
/// No ConfigMap or Secret holds more, whereas each nested `//` can multiply a text.
const LARGEST_REPLACED: usize = 1 << 20;
/// A longer operator comes before those that it starts with.
const OPERATORS: [&str; 19] =
    [":=", ":-", ":?", ":+", ":", "=", "-", ",,", ",", "^^", "^", "//", "/#", "/%", "/", "##", "#", "%%", "%"];
const MALFORMED: &str = "it has a `${` that starts no variable; write `$${`";

pub struct FluxVariable {
    pub value: String,
    /// Set only if the value is a secret, which is then named after this.
    pub hint: Option<String>,
}

pub type Variables = BTreeMap<String, FluxVariable>;

#[derive(Default)]
pub struct Substituted {
    pub real: String,
    /// The same text, with a token for each expression that uses a secret.
    pub masked: String,
    /// The variables that have neither a value nor a default, and so became empty.
    pub undefined: BTreeSet<String>,
}

pub fn substitute(text: &str, variables: &Variables, masks: &mut Masks) -> anyhow::Result<Substituted> {
    let (mut scanner, mut done) =
        (Scanner { rest: text, variables, undefined: BTreeSet::new() }, Substituted::default());
    while let Some(character) = scanner.rest.chars().next() {
        if scanner.take("${") {
            let FluxVariable { value, hint } = scanner.expression(0)?;
            done.masked += &hint.map_or_else(|| value.clone(), |hint| masks.add(&hint, &value, Encoding::Text));
            done.real += &value;
        } else {
            if !scanner.take("$$") {
                scanner.rest = &scanner.rest[character.len_utf8()..];
            }
            done.real.push(character);
            done.masked.push(character);
        }
    }
    Ok(Substituted { undefined: scanner.undefined, ..done })
}

struct Scanner<'a> {
    rest: &'a str,
    variables: &'a Variables,
    undefined: BTreeSet<String>,
}

impl Scanner<'_> {
    fn take(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).inspect(|rest| self.rest = rest).is_some()
    }

    /// Reads from after `${` to after its `}`.
    fn expression(&mut self, depth: usize) -> anyhow::Result<FluxVariable> {
        let is_length = self.take("#");
        let end = self.rest.find(|c: char| !c.is_alphanumeric() && c != '_').context(MALFORMED)?;
        let (name, rest) = self.rest.split_at(end);
        self.rest = rest;
        ensure!(!name.is_empty() && depth < DEEPEST, MALFORMED);
        let operator = OPERATORS.into_iter().find(|operator| self.take(operator)).unwrap_or_default();
        let (variable, is_default) = (self.variables.get(name), operator.ends_with(['=', '-', '?', '+']));
        if variable.is_none() && !is_default {
            self.undefined.insert(name.to_owned());
        }
        let (mut hint, mut arguments) = (variable.and_then(|it| it.hint.clone()), Vec::new());
        let separator = if operator == ":" || operator.starts_with('/') { &operator[..1] } else { "}" };
        if !operator.is_empty() {
            arguments.push(self.argument(separator, depth, &mut hint)?);
        }
        if separator != "}" && self.take(separator) {
            arguments.push(self.argument("}", depth, &mut hint)?);
        }
        ensure!(self.take("}"), MALFORMED);
        let value = variable.map_or("", |it| &it.value);
        let argument = |index: usize| arguments.get(index).map(String::as_str);
        let (first, second) = (argument(0).unwrap_or_default(), argument(1));
        if operator == "//" {
            let added = value.matches(first).count().saturating_mul(second.map_or(0, str::len));
            ensure!(added <= LARGEST_REPLACED, "a replacement in {name} adds over 1 MiB; shorten it");
        }
        let value = match is_length {
            true => value.len().to_string(),
            false => apply(operator, value, first, second),
        };
        Ok(FluxVariable { value, hint })
    }

    fn argument(&mut self, end: &str, depth: usize, hint: &mut Option<String>) -> anyhow::Result<String> {
        let mut text = String::new();
        while !self.rest.starts_with(end) && !self.rest.starts_with('}') {
            if self.take("${") {
                let inner = self.expression(depth + 1)?;
                *hint = hint.take().or(inner.hint);
                text += &inner.value;
            } else if self.take("\\/") {
                text.push('/');
            } else {
                let character = self.rest.chars().next().context(MALFORMED)?;
                self.rest = &self.rest[character.len_utf8()..];
                text.push(character);
            }
        }
        Ok(text)
    }
}

fn apply(operator: &str, value: &str, first: &str, second: Option<&str>) -> String {
    let (pattern, new) = (WildMatch::new(first), second.unwrap_or_default());
    let (head, tail) = value.split_at(value.chars().next().map_or(0, char::len_utf8));
    let cuts = (0..=value.len()).filter_map(|index| value.split_at_checked(index));
    let mut after_prefix = cuts.clone().filter(|(prefix, _)| pattern.matches(prefix)).map(|(_, rest)| rest);
    let mut before_suffix = cuts.filter(|(_, suffix)| pattern.matches(suffix)).map(|(rest, _)| rest);
    match operator {
        "," => head.to_lowercase() + tail,
        ",," => value.to_lowercase(),
        "^" => head.to_uppercase() + tail,
        "^^" => value.to_uppercase(),
        "#" => after_prefix.next().unwrap_or(value).to_owned(),
        "##" => after_prefix.next_back().unwrap_or(value).to_owned(),
        "%" => before_suffix.next_back().unwrap_or(value).to_owned(),
        "%%" => before_suffix.next().unwrap_or(value).to_owned(),
        "/" => value.replacen(first, new, 1),
        "//" => value.replace(first, new),
        "/#" => value.strip_prefix(first).map_or(value.to_owned(), |rest| format!("{new}{rest}")),
        "/%" => value.strip_suffix(first).map_or(value.to_owned(), |rest| format!("{rest}{new}")),
        ":" => substring(value, first, second).unwrap_or_else(|| value.to_owned()),
        _ => (if value.is_empty() { first } else { value }).to_owned(),
    }
}

fn substring(value: &str, start: &str, length: Option<&str>) -> Option<String> {
    let start: isize = start.parse().ok()?;
    let start = usize::try_from(start).unwrap_or(value.len().saturating_add_signed(start));
    let length = length.map_or(Some(usize::MAX), |length| length.parse().ok())?;
    Some(value.chars().skip(start).take(length).collect())
}

#[cfg(test)]
mod tests {
    use orbiter_testkit::hostile::{self, for_all};

    use super::super::masks::without_tokens;
    use super::*;

    fn run(text: &str) -> anyhow::Result<Substituted> {
        let variables = [("host", "shop.Example.org", None), ("empty", "", None), ("pin", "4711", Some("pin"))];
        let variables = variables.map(|(name, value, hint)| {
            (name.to_owned(), FluxVariable { value: value.to_owned(), hint: hint.map(str::to_owned) })
        });
        substitute(text, &variables.into(), &mut Masks::default())
    }

    #[test]
    fn has_the_operators_of_flux() {
        let cases = [
            ("$host $$ $${host} ü$", "$host $ ${host} ü$"),
            ("${#host} ${host^} ${host,,} ${host^^}", "16 Shop.Example.org shop.example.org SHOP.EXAMPLE.ORG"),
            ("${empty:=a/b} ${none:-${host}} ${host=x} ${none:=}.", "a/b shop.Example.org shop.Example.org ."),
            (
                "${host#*.} ${host##*.} ${host%.*} ${host%%.*} ${host#x}",
                "Example.org org shop.Example shop shop.Example.org",
            ),
            (
                "${host/./-} ${host//./\\/} ${host/#shop/a} ${host/%.org/}",
                "shop-Example.org shop/Example/org a.Example.org shop.Example",
            ),
            ("${host:5} ${host:5:2} ${host:99}.", "Example.org Ex ."),
        ];
        for (text, expected) in cases {
            let done = run(text).unwrap();
            assert_eq!((&*done.real, &*done.masked, done.undefined.len()), (expected, expected, 0));
        }
    }

    #[test]
    fn masks_each_expression_that_uses_a_secret_and_names_undefined_variables() {
        let done = run("${host} ${pin} ${pin:1} ${empty:=x${pin}} ${none}").unwrap();
        assert_eq!(done.real, "shop.Example.org 4711 711 x4711 ");
        assert_eq!(without_tokens(&done.masked), "shop.Example.org SECRET SECRET SECRET ");
        assert_eq!(done.undefined, ["none".to_owned()].into());
    }

    #[test]
    fn refuses_what_is_no_expression() {
        for text in ["${", "${}", "${host", "${host:=a", "${a.b}", &"${a:=".repeat(100_000)] {
            assert!(run(text).is_err(), "{text:.20}");
        }
    }

    #[test]
    fn nested_replacements_cannot_fill_the_memory() {
        let nested = format!("{}x{}", "${host///".repeat(8), "}".repeat(8));
        assert!(run(&nested).is_err_and(|error| error.to_string().contains("over 1 MiB")));
    }

    #[test]
    fn garbled_expressions_neither_panic_nor_show_a_secret() {
        let sample = "é ${host:1:3} ${host:-2} ${host##*.} ${host//./${pin}} $$ ${#pin} ${none:=${pin^^}} ${pin%x}";
        for_all(1000, hostile::mutated(sample), |text| {
            if let Ok(done) = run(&String::from_utf8_lossy(&text)) {
                assert!(!without_tokens(&done.masked).contains("4711"), "{}", done.masked);
            }
        });
    }
}
