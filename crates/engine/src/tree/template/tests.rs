//! Templates as Ansible's users write them.

use orbiter_testkit::hostile::{self, for_all};
use proptest::collection::vec;
use serde_json::json;

use super::*;
use crate::files::MemoryFiles;

fn render(template: &str) -> Result<String, String> {
    let files = MemoryFiles::default()
        .with("web/part.j2", "beside {{ port }}")
        .with("part.j2", "at the root")
        .with("shared/macros.j2", "{% macro twice(x) %}{{ x }}{{ x }}{% endmacro %}")
        .with("web/base.j2", "<{% block body %}{% endblock %}>")
        .with("web/typo.j2", "\n{{ prot }}")
        .with("web/broken.j2", "\n\n{% if %}")
        .with("web/secret.j2", "{{ secret('token') }}");
    let source = TreeSource { files: Arc::new(files), ..TreeSource::default() };
    let vars = serde_json::from_value(json!({"port": 80, "map": {"a": [1, "no"], "b": {"c": "<é>"}}})).unwrap();
    let file = RepoPath::default().join("web/main.j2").unwrap();
    let rendered = TemplateRenderer::default().render(&file, template.to_owned(), &vars, &source, false);
    rendered.text.map_err(|mistake| mistake.to_string())
}

#[test]
fn filters_tests_and_methods_give_what_they_give_in_ansible() {
    let cases = [
        ("map | to_json", r#"{"a": [1, "no"], "b": {"c": "<\u00e9>"}}"#),
        ("map.b | to_nice_json(indent=1, ensure_ascii=false)", "{\n \"c\": \"<é>\"\n}"),
        ("map.a | to_yaml", "[1, \"no\"]\n"),
        ("{'a': {'b': 1} } | to_nice_yaml", "a:\n    b: 1\n"),
        (
            "[map | to_yaml | from_yaml, map | to_nice_yaml(2) | from_yaml, map | to_json | from_json] == [map] * 3",
            "True",
        ),
        ("'[0644, 0, 0.5, yes]' | from_yaml | to_json", "[420, 0, 0.5, true]"),
        ("'\u{feff}[1]' | from_json | first", "1"),
        (r"['no\n', ' Yes', ''] | map('bool') | map('ternary', 'y', 'n') | join", "nyn"),
        ("'é' | b64encode ~ 'w6k=' | b64decode", "w6k=é"),
        (r"'a.B' | regex_replace('(?P<x>a)\\.(b)', '\\2x$1\\g<x>', ignorecase=true)", "Bx$1a"),
        ("'aaa' | regex_replace('a', count=2)", "a"),
        (r"'v1.22' | regex_search('(\\d+)\\.(\\d+)', '\\2') | first ~ 'v1' | regex_search('\\d')", "221"),
        ("'a' | regex_search('b') is none", "True"),
        (r"'a=1 b=2' | regex_findall('(\\w)=(\\d)') | map('join') | join(',') ~ '.' | regex_escape", r"a1,b2\."),
        ("['ab', 'ba'] | select('match', 'a') | join ~ ['ab', 'c'] | select('search', 'b') | join", "abab"),
        ("'a b' | quote ~ port | quote", "'a b'80"),
        (
            "['/a/b.c' | dirname, '/a' | dirname, '/a/b.c' | basename, ('.a.b' | splitext)[0]] | join(' ')",
            "/a / b.c .a",
        ),
        ("('a' | hash('sha256'))[:8] ~ ('a' | checksum)[:8]", "ca97811286f7e437"),
        ("ansible_managed | comment", "#\n# Managed by Orbiter\n#"),
        ("'a' | comment('cblock')", "/*\n *\n * a\n *\n */"),
        ("['No', 'yes', 0, true] | map('bool') | map('ternary', 'y', 'n') | join", "nyny"),
        ("(map | combine({'b': {'d': 1} }, recursive=true)).b | length ~ (map | combine({'b': {} })).b | length", "20"),
        ("([map, {'a': [1]}] | combine(list_merge='append_rp')).a | join", "no1"),
        ("(map | dict2items)[1].key ~ (map | dict2items | items2dict == map)", "bTrue"),
        ("[1, [2, none, [3]]] | flatten | join ~ [[1, [2, 3]]] | flatten(levels=1) | length", "1232"),
        (
            "[2, 1, 2] | union([3, 1]) | join ~ [1, 2] | intersect([2]) | join ~ [1, 2] | difference([2]) | join",
            "21321",
        ),
        ("[1, 2] | product('ab') | map('join') | join(',')", "1a,1b,2a,2b"),
        ("[1] is subset([1, 2]) and [1] is contains(1) and [1] is not superset([2])", "True"),
        ("'A.b'.lower().split('.')[0] ~ map.get('x', port | mandatory) ~ map.keys() | join", "a80ab"),
        ("'a b' | wordwrap(width=1) ~ 'a b' | urlencode", "a\nba%20b"),
    ];
    let wrong = cases.iter().map(|(code, text)| (code, text, render(&format!("{{{{ {code} }}}}"))));
    let wrong: Vec<_> = wrong.filter(|(_, text, found)| found.as_deref() != Ok(**text)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn no_filter_takes_an_undefined_variable_for_a_value() {
    let filters = "to_json to_nice_yaml b64encode quote bool mandatory ternary(1,2) combine({}) flatten union([]) \
        regex_replace('a') basename comment dict2items from_json hash";
    for code in filters.split_whitespace().map(|filter| format!("prot | {filter}")).chain(["[prot] | to_json".into()]) {
        assert!(render(&format!("{{{{ {code} }}}}")).is_err_and(|error| error.contains("is undefined")), "{code}");
    }
}

#[test]
fn any_text_comes_back_from_each_format() {
    let checks = [
        "value | to_json | from_json == value",
        "value | to_yaml | from_yaml == value",
        "value | to_nice_yaml | from_yaml == value",
        "[text] | to_yaml | from_yaml == [text]",
        "text | b64encode | b64decode == text",
        "text | regex_search(text | regex_escape) == text",
    ];
    for_all(8, vec(hostile::text(), 1..40), |texts| {
        for check in checks {
            let template = "{% for text in texts %}{% set value = {text: [text, {'a': text}]} %}\
                {% if not (CHECK) %}{{ text | to_json }}{% endif %}{% endfor %}";
            let vars = [("texts".to_owned(), json!(texts))].into();
            let lost = TemplateJob { template: template.replace("CHECK", check), vars }.render(|_| Ok(None));
            assert_eq!(lost.map_err(|error| error.message), Ok(String::new()), "{check}");
        }
    });
}

#[test]
fn a_garbled_template_is_rendered_or_refused_without_a_panic() {
    let sample = r"#jinja2: lstrip_blocks: True
{{ 'a.b' | regex_replace('(?P<x>a)(.)', '\\2\\g<x>') | splitext | first | dirname | comment('c') }}
{{ map | combine({'a': [2]}, list_merge='append_rp') | dict2items | flatten | to_nice_yaml(2) | from_yaml }}";
    render(sample).unwrap();
    for_all(200, hostile::mutated(sample), |template| _ = render(&String::from_utf8_lossy(&template)));
}

#[test]
fn templates_include_import_and_extend_others() {
    assert_eq!(render("{% include 'part.j2' %}, {% include '/part.j2' %}").unwrap(), "beside 80, at the root");
    assert_eq!(render("{% from 'shared/macros.j2' import twice %}{{ twice(1) }}").unwrap(), "11");
    assert_eq!(render("{% extends 'base.j2' %}{% block body %}a{% endblock %}").unwrap(), "<a>");
    assert_eq!(render("{% include 'absent' ignore missing %}").unwrap(), "");
}

#[test]
fn the_first_line_can_ask_for_trimmed_blocks() {
    let template = "  {% if port %}\na\n{% endif %}\n";
    assert_eq!(render(template).unwrap(), "  \na\n\n");
    assert_eq!(render(&format!("#jinja2: lstrip_blocks: \"True\"\n{template}")).unwrap(), "a\n");
}

#[test]
fn a_mistake_names_its_own_file_and_line() {
    for (template, place, cause) in [
        ("{% include 'typo.j2' %}", "web/typo.j2:2:", "`prot` is undefined; did you mean `port`?"),
        ("{% include 'broken.j2' %}", "web/broken.j2:3:", "syntax error"),
        ("{% include 'secret.j2' %}", "web/secret.j2:1:", "not secret()"),
        ("\n{% include 'absent' %}", "web/main.j2:2:", "absent"),
        ("{% include '../../part.j2' %}", "web/main.j2:1:", "outside the repository"),
        ("#jinja2: trim_blocks: False\n{{ prot }}", "web/main.j2:2:", "`prot` is undefined"),
        ("{{ 'disabled' | bool }}", "web/main.j2:1:", "such as yes or no"),
        ("#jinja2: other: True\n", "web/main.j2:1:", "takes trim_blocks"),
        ("{{ 'a' | regex_replace('(?<=a)') }}", "web/main.j2:1:", "look-around"),
        (r"{{ 'a' | regex_replace('a', '\\1') }}", "web/main.j2:1:", "names a group"),
    ] {
        let error = render(template).unwrap_err();
        assert!(error.starts_with(place) && error.contains(cause), "{template}: {error}");
    }
}

#[test]
fn the_scrubber_learns_what_a_filter_can_take_out_of_a_secret() {
    assert_eq!(super::pieces(br#"{"db": {"password": "hush-hush", "port": 5432}}"#), ["hush-hush"]);
    assert_eq!(super::pieces("\u{feff}[\"hush-hush\"]".as_bytes()), ["hush-hush"]);
    assert_eq!(super::pieces(b"aHVzaC1odXNo\n"), ["hush-hush"]);
    assert_eq!(super::pieces(b"hush hush!"), [""; 0]);
}
