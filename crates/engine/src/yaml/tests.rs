//! YAML as people save it.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{decode, parse, parse_all};

fn read<T: DeserializeOwned>(bytes: impl AsRef<[u8]>) -> Result<T, String> {
    let mut mistakes = Vec::new();
    let value = parse("f.yml", bytes.as_ref(), &mut mistakes).and_then(|node| decode(&node, &mut mistakes).value);
    value.filter(|_| mistakes.is_empty()).ok_or_else(|| mistakes.iter().map(|mistake| format!("{mistake}\n")).collect())
}

#[test]
fn encodings_line_ends_and_markers_change_nothing() {
    let clean = "a: 1\nb: |\n  é\n  two\n";
    let utf16 = |unit: fn(u16) -> [u8; 2], text: &str| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for saved in [
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n").into_bytes(),
        format!("# note\n---\n{clean}...\n").into_bytes(),
        format!("%YAML 1.2\n---\n{clean}---\n").into_bytes(),
        utf16(u16::to_le_bytes, &format!("\u{feff}{clean}")),
        utf16(u16::to_be_bytes, clean),
    ] {
        assert_eq!(read::<Value>(&saved), Ok(json!({"a": 1, "b": "é\ntwo\n"})));
    }
}

#[test]
fn a_long_run_of_comments_changes_nothing() {
    let comments = "  # note\n".repeat(5000);
    let text = format!("a:\n{comments}  -\n{comments}    b: [\n{comments}      1]\nc:\n{comments}");
    assert_eq!(read::<Value>(text), Ok(json!({"a": [{"b": [1]}], "c": null})));
}

#[test]
fn merge_keys_chain_and_own_keys_win() {
    let value: Value =
        read("a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2}\nc: {z: 3, <<: [*b, {x: 9, z: 9, w: 4}]}").unwrap();
    assert_eq!(value["c"], json!({"x": 1, "y": 2, "z": 3, "w": 4}));
}

#[test]
fn a_thousand_entries_may_merge_one_anchor() {
    let entries: String = (0..1000).map(|index| format!("m{index}: {{<<: *base}}\n")).collect();
    assert_eq!(read::<Value>(format!("base: &base {{a: 1}}\n{entries}")).unwrap()["m999"]["a"], 1);
}

#[test]
fn text_keeps_its_spelling_and_no_is_text() {
    let texts: Vec<String> = read("[1.30, 0640, no, on, true, 1e3]").unwrap();
    assert_eq!(texts, ["1.30", "0640", "no", "on", "true", "1e3"]);
    assert_eq!(read::<Value>("{no: on, mode: 0400}"), Ok(json!({"no": "on", "mode": 256})));
    assert!(read::<bool>("yes").unwrap_err().contains("write true or false"));
}

#[test]
fn an_untyped_number_that_would_lose_a_digit_is_refused_with_a_hint() {
    let error = read::<Value>("tag: 1.30").unwrap_err();
    assert!(error.contains(r#"f.yml:1:6: tag: 1.30 would be read as 1.3; write "1.30""#));
    assert_eq!(read::<Value>("[1.0, 1.3, '1.30']"), Ok(json!([1.0, 1.3, "1.30"])));
}

#[test]
fn a_wrong_value_is_not_quoted_back() {
    let error = read::<BTreeMap<String, u16>>("a: hunter2\nb: 70000").unwrap_err();
    assert!(!error.contains("hunter2") && error.contains("2:4: b: 70000 is out of range"), "{error}");
}

#[test]
fn broken_files_name_the_cause() {
    let bomb: String = (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1)).collect();
    for (text, cause) in [
        ("a:\n\tb: 1\n".as_bytes().to_vec(), "not tabs"),
        (b"a: 1\nb: \xe9\n".to_vec(), "f.yml:2:1: the file is not UTF-8"),
        (b"a: 1\n---\nb: 2\n".to_vec(), "second YAML document"),
        ("a:\u{a0}1\nb: 2\n".as_bytes().to_vec(), "no-break spaces"),
        (b"```yaml\na: 1\n```\n".to_vec(), "Markdown fence"),
        (b"a: !vault x\n".to_vec(), "unknown tag"),
        (b"a: {{ x }}\n".to_vec(), "ends in .j2"),
        (b"a: &a [*a]\n".to_vec(), "inside its own anchor"),
        (format!("a0: &a0 x\n{bomb}").into_bytes(), "over 2000000 values"),
        ("- ".repeat(200).into_bytes(), "levels deep"),
        ("[".repeat(1000).into_bytes(), "levels deep"),
        ("a: 1\n\u{feff}b: 2\n".as_bytes().to_vec(), "remove the byte order mark"),
    ] {
        let error = read::<Value>(&text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

/// `L`, `P` and `N` stand for U+2028, U+2029 and U+0085.
fn with_separators(text: &str) -> String {
    text.replace('L', "\u{2028}").replace('P', "\u{2029}").replace('N', "\u{85}")
}

#[test]
fn separators_are_line_breaks_for_kubernetes_and_text_in_the_tree() {
    for (written, meant) in [
        ("a: |\n  x\n  yLb: kept", "x\nyL"),
        ("a: |2-\nP  x\n  y\nb: kept", "Px\ny"),
        ("a: |+\n  éLL  y\nL  zL\nb: kept", "éLLy\nLzL\n"),
        ("a: |2+\n\nLb: kept", "\nL"),
        ("a: |N  xN  yNb: kept", "x\ny\n"),
        ("a: 'it''s L  qP'\nb: kept", "it'sLqP"),
        ("a: &x \"\\tp\n  qN  r\n L\n s\"\nb: kept", "\tp q rL\ns"),
        ("a: pL  q # noteLb: kept", "pLq"),
        (r#"{"a": "p L qN", "b": "kept"}"#, "p L qN"),
    ] {
        let mut mistakes = Vec::new();
        let documents = parse_all("f.yml", with_separators(written).as_bytes(), &mut mistakes).expect(written);
        let value = decode::<Value>(&documents[0], &mut mistakes).value;
        assert_eq!(value, Some(json!({"a": with_separators(meant), "b": "kept"})), "{written}");
    }
    assert_eq!(read::<Value>(with_separators("a: |\n  xLb: c\n")), Ok(json!({"a": with_separators("xLb: c\n")})));
}

#[test]
fn a_separator_that_cannot_be_read_is_refused_at_the_editors_line() {
    for written in ["b: >\n  xL  y\n", "\nb: \"x\\LLy\"\n", "b: |\n  xLy\nc: 1\n"] {
        let mut mistakes = Vec::new();
        assert!(parse_all("f.yml", with_separators(&format!("a: 'L'\n{written}")).as_bytes(), &mut mistakes).is_none());
        let (shown, line) = (mistakes[0].to_string(), mistakes[0].place.line);
        assert!(shown.contains("invisible U+2028") && (3..=4).contains(&line), "{written}: {shown}");
    }
}
