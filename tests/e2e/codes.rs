//! Every code of a wait or an error has one entry on the troubleshooting page, and every entry has a code.
//!
//! Most enums of reasons are private to their crates, so the codes are read from the source, as rustfmt lays it out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::docs::{files_below, root};

const PAGE: &str = "docs/guides/troubleshooting.md";
/// The codes that several enums have, with the same meaning.
const SHARED: [&str; 5] = ["adopted-away", "cluster-unknown", "key-lost", "no-healthy-backend", "not-released"];

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default()
}

/// The value of `key` in a `#[strum(...)]` among the lines.
fn strum_value<'a>(lines: &[&'a str], key: &str) -> Option<&'a str> {
    let mut attributes = lines.iter().filter(|line| line.trim_start().starts_with("#[strum("));
    attributes.find_map(|line| line.split_once(&format!("{key} = \""))?.1.split('"').next())
}

/// What `strum::AsRefStr` gives for each variant of the enum.
fn codes_of(source: &str, name: &str) -> Vec<String> {
    let lines: Vec<_> = source.lines().collect();
    let declares = |line: &&str| line.split_once("enum ").is_some_and(|(_, rest)| first_word(rest) == name);
    let start = lines.iter().position(declares).unwrap_or_else(|| panic!("{name} must be an enum beside its impl"));
    let attributes: Vec<_> = lines[..start].iter().rev().take_while(|line| line.starts_with('#')).copied().collect();
    assert_eq!(strum_value(&attributes, "serialize_all"), Some("kebab-case"), "{name} must derive its codes");
    let prefix = strum_value(&attributes, "prefix").unwrap_or_default();

    let variant = |line: &str| {
        let name = line.strip_prefix("    ").map(first_word).filter(|it| it.starts_with(char::is_uppercase))?;
        let words = name.chars().map(|c| if c.is_uppercase() { format!("-{}", c.to_lowercase()) } else { c.into() });
        Some(words.collect::<String>().split_off(1))
    };
    let body: Vec<_> = lines[start + 1..].iter().take_while(|line| **line != "}").copied().collect();
    let variants = body.split_inclusive(|line| variant(line).is_some());
    let own = variants.filter(|lines| !lines.contains(&"    #[strum(transparent)]"));
    own.filter_map(|lines| strum_value(lines, "serialize").map(str::to_owned).or(variant(lines.last()?)))
        .map(|code| format!("{prefix}{code}"))
        .collect()
}

/// By code, the enums that have it.
fn declared() -> BTreeMap<String, Vec<String>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for path in ["crates", "providers", "src"].iter().flat_map(|folder| files_below(&root().join(folder), "rs")) {
        let source = fs::read_to_string(&path).expect("a source file is text");
        let reasons = source.lines().filter_map(|line| line.strip_prefix("impl")?.split_once("WaitReason for "));
        let names =
            reasons.map(|(_, rest)| first_word(rest)).chain(path.ends_with("engine/src/code.rs").then_some("Code"));
        for name in names {
            codes_of(&source, name).into_iter().for_each(|code| all.entry(code).or_default().push(name.to_owned()));
        }
    }
    all
}

fn documented() -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for row in
        fs::read_to_string(root().join(PAGE)).expect("a page is text").lines().filter(|line| line.starts_with("| `"))
    {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        assert!(cells.len() == 5 && !cells[1..4].contains(&""), "an entry has codes, a meaning and advice: {row}");
        for code in cells[1].split(", ").map(|code| code.trim_matches('`')) {
            assert!(all.insert(code.to_owned()), "{code} has two entries");
        }
    }
    all
}

#[test]
fn each_code_has_one_meaning_and_one_entry() {
    let (declared, documented) = (declared(), documented());
    let missing: Vec<_> = declared.iter().filter(|(code, _)| !documented.contains(*code)).collect();
    assert!(missing.is_empty(), "add entries to {PAGE} for {missing:?}");
    let gone: Vec<_> = documented.iter().filter(|code| !declared.contains_key(*code)).collect();
    assert!(gone.is_empty(), "nothing has the codes {gone:?}; a renamed variant keeps its code by #[strum(serialize)]");
    let clashes: Vec<_> =
        declared.iter().filter(|(code, enums)| enums.len() > 1 && !SHARED.contains(&code.as_str())).collect();
    assert!(clashes.is_empty(), "give the new one a code of its own: {clashes:?}");
}
