//! Files in other encodings and spellings: each reads as the clean one does, or is refused with the cause.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use orbiter_testkit::project::{Project, finish};

const TREE: &str = include_str!("fixtures/input-tree.yml");
const PROVIDER: &str = include_str!("fixtures/input-provider.yml");
const OBJECTS: &str = include_str!("fixtures/input-objects.yml");
const KUSTOMIZATION: &str = include_str!("fixtures/input-kustomization.yml");
const CHART: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: shop}, data: {{ toJson .Values }} }";

/// A committed repository, and those of its files that Orbiter reads as text.
fn sample() -> (Project, Vec<(&'static str, String)>) {
    let project = Project::new(TREE);
    let files = vec![
        ("orb.yml", TREE.to_owned()),
        ("teile/zürich.yml.j2", PROVIDER.to_owned()),
        ("motd.j2", "{{ greeting }}\nagain\n".to_owned()),
        ("清单/größe.yml", OBJECTS.replace("NAME", "plain")),
        ("overlay/kustomization.yaml", KUSTOMIZATION.to_owned()),
        ("overlay/objects.yml", OBJECTS.replace("NAME", "built")),
        ("overlay/patch.yml", OBJECTS.replace("NAME", "built").replace("again", "patched")),
        ("overlay/made.env", "A=é\nB=2\n".to_owned()),
        ("values.yml", "text: |\n  grüezi\n  again\ncolor: red\n".to_owned()),
        ("secrets/recipients.txt", format!("# Zoë\n{}", project.read("secrets/recipients.txt"))),
    ];
    files.iter().for_each(|(path, text)| project.write(path, text));
    project.write("overlay/kept.txt", "as\r\nit is");
    project.write("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}");
    project.write("chart/templates/all.yaml", CHART);
    project.set_secret("kubeconfig", "not opened offline");
    project.commit("Add the files");
    (project, files)
}

/// The text as Notepad, PowerShell, git on Windows and others save it.
fn saved_forms(text: &str) -> [Vec<u8>; 6] {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let (marked, crlf) = (format!("\u{feff}{text}"), text.replace('\n', "\r\n"));
    [
        utf16(&format!("\u{feff}{crlf}"), u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(text, u16::to_le_bytes),
        marked.into(),
        crlf.into(),
        text.replace('\n', "\r").into(),
    ]
}

#[track_caller]
fn assert_unchanged(project: &Project) {
    project.run(&["plan", "--offline", "--check"]).exits(0).says("no changes").never_says("unchecked");
}

#[test]
fn encodings_and_line_ends_change_nothing() {
    let (project, files) = sample();
    project.run(&["render", "built"]).exits(0).says("patched").says("A: é").says(r"as\r\nit is");
    for form in 0..saved_forms("").len() {
        files.iter().for_each(|(path, text)| project.write(path, &saved_forms(text)[form]));
        assert_unchanged(&project);
    }
    project.write("values.yml", "color: blue");
    project.run(&["plan", "--offline", "--check"]).exits(3).says("blue");
}

#[test]
fn anchors_comments_markers_and_the_other_ending_change_nothing() {
    let (project, _) = sample();
    let tree = TREE
        .replace("plain: {", "plain: &manifests {")
        .replace("built: {kind: Manifests,", "built: {<<: *manifests,")
        .replace("name: test", "name:\t'test'\t# of the orb");
    fs::remove_file(project.dir().join("orb.yml")).unwrap();
    project.write("orb.yaml", format!("%YAML 1.2\n---\n{tree}...\n"));
    fs::remove_file(project.dir().join("清单/größe.yml")).unwrap();
    project.write(
        "清单/GRÖSSE.YAML",
        "---\n# nothing\n---\nkind: List\nitems:
- &b {apiVersion: v1, kind: ConfigMap, metadata: {name: plain-b}}
- {<<: *b, metadata: {name: plain-a}, data: {text: \"gr\\u00fcezi\\nagain\\n\"}}\n---\n",
    );
    project.write("values.yml", "# Values\n---\n<<: {color: red, text: lost}\ntext: \"grüezi\\nagain\\n\" # wins\n");
    assert_unchanged(&project);
}

#[test]
fn what_cannot_be_read_names_its_place_and_cause() {
    let (project, files) = sample();
    for (path, clean) in &files {
        let refuses = |content: &[u8], cause: &str| {
            project.write(path, content);
            project.run(&["validate"]).exits(2).says(&format!("{path}:2:")).says(cause);
        };
        refuses(b"# Latin-1\n# caf\xe9\n", "save it as UTF-8");
        if path.contains(".yml") || path.ends_with(".yaml") {
            refuses(b"a:\n\tb: 1\n", "indent with spaces");
            refuses("a: 1\n\u{feff}b: 2\n".as_bytes(), "remove the byte order mark");
        }
        project.write(path, clean);
    }
    for (path, content, cause) in [
        ("values.yml", "color: red\n---\ncolor: blue\n", "values.yml:3:1: a second YAML document"),
        ("values.yml", "tag: 1.30\n", "put it in quotes"),
        ("motd.j2", "{{\u{a0}greeting }}", "no-break spaces on this line"),
        ("清单/größe.yml", &OBJECTS.replace("NAME", "plain").replace("Map", "map"), "write ConfigMap"),
        ("orb.yml", &TREE.replace("values.yml", "values.yaml"), "values.yaml does not exist; did you mean values.yml?"),
        ("orb.yml", &TREE.replace("yml.j2", "yaml.j2"), "did you mean teile/zürich.yml.j2?"),
        ("orb.yml", &TREE.replace("teile/", "teile\\"), "did you mean teile/zürich.yml.j2?"),
        ("orb.yml", &TREE.replace("plain:", "größe:"), "\"größe\" is not a valid name"),
    ] {
        project.write(path, content);
        project.run(&["validate"]).exits(2).says(cause);
    }
}

#[test]
fn a_time_or_an_issuer_that_was_pasted_wrongly_gets_its_correction() {
    let tree = include_str!("fixtures/input-pasted.yml");
    let project = Project::new(tree);
    project.run(&["validate"]).exits(0);
    for (right, wrong, place, advice) in [
        ("T02:00:00Z", "", "orb.yml:11:", "write it as 2027-01-10T02:00:00Z"),
        ("T02:00:00Z", " 02:00", "orb.yml:11:", "write it as 2027-01-10T02:00:00Z"),
        ("localhost", "localhost/.well-known/openid-configuration", "orb.yml:12:", "remove /.well-known"),
        ("localhost", ":word@localhost", "orb.yml:12:", "without a login"),
        ("localhost", r"localhost/\e[0m", "orb.yml:12:", "not a plain https URL"),
    ] {
        project.write("orb.yml", tree.replace(right, wrong));
        project.run(&["validate"]).exits(2).says(place).says(advice);
    }
}

#[test]
fn an_identity_its_recipients_and_a_secret_open_however_they_are_saved() {
    let project = Project::new("kind: Orb\nname: test\n");
    project.set_secret("word", "first");
    let files = ["secrets/word.age", "secrets/recipients.txt"].map(|path| project.dir().join(path));
    let files = [&files[..], &[project.identity_file()]].concat();
    let texts: Vec<_> = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    // Armor with bare carriage returns is left out: age refuses it.
    for form in 0..saved_forms("").len() - 1 {
        files.iter().zip(&texts).for_each(|(file, text)| fs::write(file, &saved_forms(text)[form]).unwrap());
        assert_eq!(project.run(&["secret", "get", "word"]).exits(0).stdout, "first");
        project.set_secret("word", "second");
        assert_eq!(project.run(&["secret", "get", "word"]).exits(0).stdout, "second");
    }
}

#[test]
fn an_import_from_flux_opens_a_key_and_a_sealed_file_however_they_are_saved() {
    const IMPORT: [&str; 4] = ["import", "flux", "../fleet/prod", "--age-key=../age.key"];
    let project = Project::new("kind: Orb\nname: test\n");
    let generator = "secretGenerator: [{name: keys, namespace: default, envs: [keys.env]}]";
    project.write("../fleet/prod/kustomization.yaml", generator);
    project.write("../fleet/prod/keys.env", "KEY=hidden-key\n");
    let seal = "age-keygen -o age.key; cd fleet; git init --quiet; git add --all
        sops --encrypt --age \"$(age-keygen -y ../age.key)\" --in-place prod/keys.env";
    finish(Command::new("sh").args(["-ec", seal]).current_dir(project.scratch("")).env("HOME", project.home()), b"")
        .exits(0);
    let files = ["../age.key", "../fleet/prod/keys.env"].map(|path| (path, project.read(path)));
    project.run(&IMPORT).exits(0).says("Added 1 workload");
    project.commit("Import");
    for form in [0, 3, 4] {
        files.iter().for_each(|(path, text)| project.write(path, &saved_forms(text)[form]));
        project.run(&IMPORT).exits(0).says("Added 1 workload").says(".KEY").never_says("left out");
        assert_eq!(project.git(&["status", "--porcelain"]), "");
    }
    project.write("orb.yml", &saved_forms(&project.read("orb.yml"))[0]);
    project.run(&IMPORT).exits(2).says("orb.yml; save it as UTF-8");
}

#[test]
fn an_import_from_flux_quotes_no_input_of_kustomize() {
    let project = Project::new("kind: Orb\nname: test\n");
    project.write("../fleet/prod/keys.env", b"KEY=hidden-key\xe9\n");
    project.write("../fleet/prod/keys.yaml", "stringData: {key: *hidden-key}\n");
    project.git(&["-C", "../fleet", "init", "--quiet"]);
    for (kustomization, cause) in [
        ("secretGenerator: [{name: keys, envs: [keys.env]}]", "(invalid utf8 bytes in keys.env)"),
        ("secretGenerator: [{name: keys, literals: [hidden-key]}]", "(invalid literal source)"),
        ("resources: [keys.yaml]", "(MalformedYAMLError in keys.yaml)"),
        ("patches: [{patch: 'stringData: {key: hidden-key}'}]", "(unable to parse SM or JSON patch)"),
    ] {
        project.write("../fleet/prod/kustomization.yaml", kustomization);
        project.git(&["-C", "../fleet", "add", "--all"]);
        let run = project.run(&["import", "flux", "../fleet/prod"]);
        run.exits(2).says(cause).never_says("hidden-key").never_says("104 105 100");
    }
}

#[test]
fn line_separators_come_through_kustomize_helm_and_an_import() {
    const DATA: &str = r#"{a: "x\ny\L", b: kept, c: "p \P q", d: "p\Lq\P", e: "\Lx\ny"}"#;
    let object = |name: &str| format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {DATA}}}");
    let has_data = |project: &Project, workload: &str, count: usize| {
        let shown = project.run(&["render", workload, "--json"]).exits(0).json().to_string();
        let data = r#"{"a":"x\nyL","b":"kept","c":"p P q","d":"pLqP","e":"Lx\ny"}"#;
        let data = data.replace('L', "\u{2028}").replace('P', "\u{2029}");
        assert_eq!(shown.matches(&data).count(), count, "{shown}");
    };
    let (project, _) = sample();
    project.write("overlay/kustomization.yaml", "resources: [objects.yml]");
    project.write("overlay/objects.yml", object("built"));
    has_data(&project, "built", 1);
    project.write("values.yml", format!("data: {DATA}"));
    let template = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: shop}\n{{ toYaml .Values }}\n";
    project.write("chart/templates/all.yaml", template);
    has_data(&project, "shop", 1);

    let project = Project::new("kind: Orb\nname: test\n");
    // kustomize sorts keys, so `zone` ends the document with a separator.
    let last = |name| object(name).replace("kind:", r#"zone: "x\ny\L", kind:"#);
    project.write("../fleet/prod/objects.yaml", format!("{}\n---\n{}", last("one"), last("two")));
    project.git(&["-C", "../fleet", "init", "--quiet"]);
    project.git(&["-C", "../fleet", "add", "--all"]);
    project.run(&["import", "flux", "../fleet/prod"]).exits(0).says("Added 1 workload");
    project.set_secret("main-kubeconfig", "not opened offline");
    has_data(&project, "flux-system", 2);
}

#[test]
fn no_kind_of_file_is_read_from_outside_the_repository() {
    const PRIVATE: &str = "marker-of-a-private-file";
    let (project, files) = sample();
    let outside = project.scratch("outside");
    fs::write(&outside, format!("{PRIVATE}: 1\n")).unwrap();
    let refuses = |cause: &str| {
        project.run(&["validate"]).exits(2).says(cause).never_says(PRIVATE);
        project.git(&["checkout", "--force", "."]);
    };
    let others = ["overlay/kept.txt", "chart/templates/all.yaml", "secrets/kubeconfig.age"];
    for path in files.iter().map(|(path, _)| *path).chain(others) {
        fs::remove_file(project.dir().join(path)).unwrap();
        symlink(format!("{}outside", "../".repeat(path.split('/').count())), project.dir().join(path)).unwrap();
        refuses("leads outside the repository");
    }
    let outside = outside.display();
    for (path, content, cause) in [
        ("orb.yml", TREE.replace("values.yml", "../outside"), "leads outside the repository"),
        ("orb.yml", TREE.replace("values.yml", &outside.to_string()), "outside does not exist"),
        ("motd.j2", format!("{{% include '{outside}' %}}"), "template not found"),
        ("overlay/kustomization.yaml", KUSTOMIZATION.replace("kept.txt", &outside.to_string()), "is not in or below"),
    ] {
        project.write(path, content);
        refuses(cause);
    }
}
