//! Trees as people write them, right and wrong.

use super::LoadError;
use crate::fake::{load, name};
use crate::files::{MemoryFiles, RepoPath};
use crate::names::TreePath;

const HEAD: &str = "kind: Orb\nname: test\n";

fn tree(rest: &str) -> MemoryFiles {
    MemoryFiles::default().with("orb.yml", format!("{HEAD}{rest}"))
}

fn mistakes(files: MemoryFiles) -> Vec<String> {
    match load(files) {
        Err(LoadError::Invalid(mistakes)) => mistakes.iter().map(ToString::to_string).collect(),
        _ => panic!("the tree should be invalid"),
    }
}

#[test]
fn reports_every_mistake_at_once_with_place_key_and_suggestion() {
    let found = mistakes(tree(include_str!("fixtures/mistakes.yml")));
    let expected = [
        "orb.yml:6:5: pasued: unknown key `pasued`; did you mean `paused`?",
        "orb.yml:8:21: machines: \"B\" is not a valid name; use up to 63",
        "orb.yml:8:24: machines: the machine `a` is also listed at orb.yml:8:18; rename",
        "orb.yml:9:15: budget: \"none\" is not a budget; write",
        "orb.yml:11:7: setting: duplicate key `setting`, also on line 10; remove",
        "orb.yml:12:23: secret: there is no secret `absent`; run `orbiter secret set absent`",
        "orb.yml:13:17: kind: unknown kind `Faker`; did you mean `Fake`?",
        "orb.yml:14:30: machnies: unknown key `machnies`; did you mean `machines`?",
        "orb.yml:17:58: pool: unknown pool `al`; did you mean `all`?",
        "orb.yml:18:38: version: this Orbiter does not know version `v2`",
        "orb.yml:19:29: spec: `pool` is missing; add it",
    ];
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    found.iter().zip(expected).for_each(|(found, expected)| assert!(found.starts_with(expected), "{found}"));
}

#[test]
fn includes_are_rendered_and_keys_beside_them_win() {
    let files = tree("spec: {vars: {names: [a, b]}}\nproviders:\n  dc: {include: parts/dc.yml.j2, paused: true}\n")
        .with("parts/dc.yml.j2", "kind: Fake\npaused: false\nspec:\n  machines: {{ names | tojson }}\n");
    let orb = load(files).unwrap();
    assert_eq!(orb.machines, [name("a"), name("b")]);
    assert!(orb.providers[&name("dc")].flags.paused);
}

#[test]
fn a_mistake_in_another_file_names_that_file() {
    let files = tree("spec: {vars: {server: x}}\nproviders:\n  a: {include: a.yml}\n  b: {include: b.yml}\n  c: {include: ../c.yml}\n")
        .with("a.yml", "kind: Fake\nspec: {machines: [], template: t.j2}\n")
        .with("b.yml", "include: b.yml\n")
        .with("t.j2", "one\n{{ servre }}\n");
    let found = mistakes(files);
    assert!(found[0].starts_with("b.yml:1:10: include: b.yml includes itself"), "{found:#?}");
    assert!(found[1].contains("../c.yml leads outside the repository"), "{found:#?}");
    assert_eq!(found[2], "t.j2:2:1: `servre` is undefined; did you mean `server`?");
}

#[test]
fn what_a_template_includes_and_its_secrets_are_inputs_of_its_entry() {
    let files = tree("providers: {dc: {kind: Fake, spec: {machines: [], template: t.j2}}}")
        .with("t.j2", "{% include 'part.j2' %} {{ secret('token') }}")
        .with("part.j2", "one")
        .with("secrets/token.age", "sealed");
    let orb = load(files).unwrap();
    let inputs: Vec<_> = orb.inputs[&TreePath::provider(&name("dc"))].iter().map(RepoPath::as_str).collect();
    assert_eq!(inputs, ["part.j2", "secrets/token.age", "t.j2"]);
}

#[test]
fn an_endless_template_is_refused() {
    let files = tree("providers: {dc: {kind: Fake, spec: {machines: [], template: t.j2}}}")
        .with("t.j2", "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}");
    assert!(mistakes(files)[0].contains("shorten its loops"));
}

#[test]
fn orb_yaml_stands_in_for_orb_yml_but_not_beside_it() {
    assert!(load(MemoryFiles::default().with("orb.yaml", HEAD)).is_ok());
    assert!(mistakes(tree("").with("orb.yaml", HEAD))[0].contains("keep only one"));
    assert!(mistakes(MemoryFiles::default())[0].contains("orbiter init"));
}
