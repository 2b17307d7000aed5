use std::sync::Arc;

use serde_json::{Value, json};

use crate::blueprint::Blueprint;
use crate::object::read::tests::yaml;
use crate::stage::tests::load;

const CATALOGUE: &str = include_str!("fixtures/catalogue.yml");

fn apps(templates: &str, specs: &[&str]) -> Result<Vec<Blueprint>, String> {
    let apps = specs.iter().enumerate().map(|(index, spec)| format!("app{index}: {{kind: App, spec: {{{spec}}}}}"));
    let set = load(templates, &apps.collect::<Vec<_>>().join(", "), Default::default())?;
    Ok(set.entries.iter().map(|entry| entry.adapted.blueprint.clone()).collect())
}

fn objects(spec: &str) -> Vec<Arc<Value>> {
    apps(CATALOGUE, &[spec]).unwrap()[0].manifests.iter().map(|manifest| manifest.body.clone()).collect()
}

fn pod(spec: &str) -> Value {
    objects(spec)[0]["spec"]["template"]["spec"].clone()
}

fn container(spec: &str) -> Value {
    pod(spec)["containers"][0].clone()
}

fn mistakes(spec: &str) -> String {
    apps(CATALOGUE, &[spec]).err().unwrap()
}

#[test]
fn without_a_template_the_default_one_is_the_base() {
    for spec in ["runtime: {image: a}", "template: '', runtime: {image: a}"] {
        assert_eq!(container(spec), yaml("{name: app0, image: a, securityContext: {allowPrivilegeEscalation: false}}"));
        assert_eq!(objects(spec).len(), 1, "no port, no Service");
    }
}

#[test]
fn an_unknown_template_or_runtime_is_named() {
    assert!(mistakes("template: wep").contains("unknown template `wep`; did you mean `web`?"));
    assert!(mistakes("template: web, runtime: {name: ruby}").contains("unknown runtime `ruby`"));
    assert!(mistakes("").contains("no layer names an image"));
}

#[test]
fn empty_overrides_and_the_same_runtime_name_keep_the_base() {
    let empty = "runtime: {name: '', image: '', port: 0, env: []}, metadata: {labels: {}}, nodeSelector: {}, resources: {requests: {}}";
    for spec in [empty, "runtime: {name: node}"] {
        assert_eq!(objects(&format!("template: web, {spec}")), objects("template: web"));
    }
    assert_eq!(container("template: own, runtime: {name: unlisted}")["image"], "own");
    assert_eq!(objects("template: web")[1]["spec"]["ports"][0]["port"], 3000);
}

#[test]
fn another_runtime_replaces_a_named_one_and_nothing_else() {
    let pod = pod("template: web, runtime: {name: python, args: [mine]}");
    let resources = "{requests: {cpu: 100m, memory: 64Mi}, limits: {stored: 128Mi}}";
    let expected =
        format!("{{name: app0, image: python, args: [mine], env: [{{name: P, value: '1'}}], resources: {resources}}}");
    assert_eq!(pod["containers"][0], yaml(&expected));
    assert_eq!((&pod["volumes"][0]["name"], &pod["nodeSelector"]["disk"]), (&json!("cache"), &json!("ssd")));
}

#[test]
fn a_runtime_lies_between_a_nameless_one_and_the_app() {
    let container = container("template: nameless, runtime: {name: python, env: [{name: P, value: 2}]}");
    let expected =
        "{name: app0, image: python, command: [run], env: [{name: BASE, value: '1'}, {name: P, value: '2'}]}";
    assert_eq!(container, yaml(expected));
}

#[test]
fn maps_merge_by_key_and_null_removes_one() {
    let spec = "template: web, metadata: {labels: {team: null, version: 1.30}}, nodeSelector: {zone: no}, \
        resources: {requests: {cpu: 1}, limits: {stored: null}}, securityContext: {runAsUser: 2}";
    let labels = yaml("{app.kubernetes.io/name: app0, tier: web, version: '1.30'}");
    assert_eq!(objects(spec)[0]["metadata"]["labels"], labels);
    assert_eq!(pod(spec)["nodeSelector"], yaml("{disk: ssd, zone: 'no'}"));
    assert_eq!(pod(spec)["securityContext"], yaml("{runAsNonRoot: true, runAsUser: 2}"));
    assert_eq!(container(spec)["resources"], yaml("{requests: {cpu: '1', memory: 64Mi}}"));
}

#[test]
fn lists_and_affinity_are_replaced_and_empty_ones_clear() {
    let replaced =
        pod("template: web, runtime: {extraArgs: [y]}, tolerations: [{key: b}], affinity: {podAffinity: {b: 1}}");
    assert_eq!(replaced["containers"][0]["args"], json!(["a", "y"]));
    assert_eq!(replaced["tolerations"], yaml("[{key: b}]"));
    assert_eq!(replaced["affinity"], yaml("{podAffinity: {b: 1}}"));
    let cleared =
        pod("template: web, runtime: {args: [], extraArgs: [], volumeMounts: [], readinessProbe: {}}, volumes: [], \
        tolerations: [], affinity: {}, securityContext: {}");
    let keys = |map: &Value| map.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(keys(&cleared), ["containers", "nodeSelector"]);
    assert_eq!(keys(&cleared["containers"][0]), ["env", "image", "name", "ports", "resources"]);
}

#[test]
fn a_variable_keeps_its_place_and_new_ones_go_last() {
    let env = |entries: &str| container(&format!("template: web, runtime: {{env: [{entries}]}}"))["env"].clone();
    let expected = yaml("[{name: A, value: '1'}, {name: B, value: '9'}, {name: C, value: '3'}]");
    assert_eq!(env("{name: C, value: 3}, {name: B, value: 9}"), expected);
    assert_eq!(env("{name: B, value: null}"), yaml("[{name: A, value: '1'}]"));
}

#[test]
fn one_apps_overrides_do_not_reach_the_next() {
    let specs = ["runtime: {name: python, env: [{name: P, value: changed}]}", "runtime: {name: python}"];
    let both = apps(CATALOGUE, &specs).unwrap();
    assert_eq!(both[1].manifests[0].body["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"], "1");
}

#[test]
fn what_the_server_would_refuse_is_a_mistake_that_names_the_layers() {
    for (spec, expected) in [
        (
            "resources: {requests: {stored: 1Gi}}",
            "the app requests 1Gi, above the limit of 128Mi from the template web",
        ),
        ("volumes: []", "the template web mounts the volume `cache`, which the `volumes` of the app lack"),
        ("runtime: {env: [{name: N, value: 1}, {name: N, value: 2}]}", "N is set twice"),
        ("resources: {requests: {stored: 1GB}}", "is not a quantity"),
        ("metadata: {labels: {app.kubernetes.io/name: other}}", "Orbiter sets this label"),
        ("service: {nodePort: 30080}", "set `type: NodePort`"),
        ("runtime: {imag: x}", "did you mean `image`?"),
    ] {
        let found = mistakes(&format!("template: web, {spec}"));
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn a_name_in_a_catalogue_may_not_be_taken_twice() {
    let found = apps("{templates: {litellm: {}, a: {}, a: {}}}", &["runtime: {image: a}"]).err().unwrap();
    assert!(found.contains("`litellm` is built in") && found.contains("duplicate key `a`"), "{found}");
}

#[test]
fn a_reference_to_a_later_variable_is_a_warning() {
    let spec = "template: web, runtime: {env: [{name: NEW, value: $(B)}, {name: A, value: $(NEW) $$(B)}]}";
    let warnings = apps(CATALOGUE, &[spec]).unwrap().remove(0).warnings;
    assert!(matches!(&warnings[..], [only] if only.contains("A uses $(NEW), which comes later")), "{warnings:?}");
}
