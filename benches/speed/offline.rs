//! `plan --offline` for a work tree in which all workloads, secrets or files have changed, against a tenth of them.

use orbiter_testkit::project::Project;
use serde_json::{Map, Value, json};

use crate::figures::{Figure, FigureTarget, medians, timed, with_peak_memory};
use crate::fleet::files;

const FILES: usize = 200;
const PLAN: [&str; 2] = ["plan", "--offline"];

/// A checkout with uncommitted changes, and the number of steps that they need.
type Edited = (Project, usize);

pub fn run() -> Vec<Figure> {
    let all = [
        measure("1,000 workloads", workloads, 1000),
        measure("2,000 secrets", secrets, 2000),
        measure("200 files on 1,000 machines", machines, 1000),
    ];
    all.into_iter().flatten().collect()
}

fn measure(work: &str, prepare: fn(usize) -> Edited, count: usize) -> [Figure; 2] {
    eprintln!("planning {work}");
    let (small, large) = (prepare(count / 10), prepare(count));
    let [at_a_tenth, whole] = medians(7, |_| [plan(&small), plan(&large)]);
    let (memory, _) = with_peak_memory(&large.0.command(&PLAN));
    [
        Figure::ratio(&format!("plan --offline for {work} / a tenth"), whole, at_a_tenth, FigureTarget::AtMost(10.0)),
        Figure::plain("its peak memory in MB", memory, FigureTarget::AtMost(250.0)),
    ]
}

fn plan((project, steps): &Edited) -> f64 {
    let (seconds, run) = timed(&mut project.command(&PLAN));
    assert_eq!(run.stdout.lines().last(), Some(format!("{steps} steps").as_str()), "{:.2000}", run.stdout);
    seconds
}

fn workloads(count: usize) -> Edited {
    let project = Project::new("kind: Orb\nname: test\n");
    let write = |text: &str| {
        (0..count).for_each(|number| project.write(&format!("workloads/{number}.yml"), config_map(number, text)));
    };
    let workload = |number: usize| {
        (format!("w{number}"), json!({"kind": "Manifests", "spec": {"path": format!("workloads/{number}.yml")}}))
    };
    write("old");
    commit_cluster(&project, &Value::Object((0..count).map(workload).collect()));
    write("new");
    (project, count)
}

/// Each secret has one step of its own, and one for the Kubernetes Secret that holds it.
fn secrets(count: usize) -> Edited {
    let project = Project::new("kind: Orb\nname: test\n");
    // Nothing is decrypted offline, so copies of one file do as well as different values.
    let write = |value: &str| {
        project.set_secret("s0", value);
        let encrypted = project.read("secrets/s0.age");
        (1..count).for_each(|number| project.write(&format!("secrets/s{number}.age"), &encrypted));
    };
    let secret = |number: usize| (format!("s{number}"), json!({"password": {"secret": format!("s{number}")}}));
    let spec = json!({"path": "all.yml", "secrets": (0..count).map(secret).collect::<Map<_, _>>()});
    project.write("all.yml", config_map(0, "same"));
    write("old value");
    commit_cluster(&project, &json!({"all": {"kind": "Manifests", "spec": spec}}));
    write("new value");
    (project, 2 * count)
}

fn machines(count: usize) -> Edited {
    let (project, files) = (Project::new("kind: Orb\nname: test\n"), files(FILES, 0));
    let write = |last_line: &str| {
        files.iter().for_each(|(name, text)| project.write(&format!("files/{name}"), format!("{text}{last_line}\n")));
    };
    let file = |(name, _): &(String, String)| (format!("/srv/{name}"), json!({"file": format!("files/{name}")}));
    let machine = |number: usize| json!({"name": format!("h{number}"), "address": format!("h{number}.invalid")});
    let spec = json!({
        "ssh": {"user": "root"},
        "host": {"files": files.iter().map(file).collect::<Map<_, _>>()},
        "pools": {"all": {"machines": (0..count).map(machine).collect::<Vec<_>>()}},
    });
    let tree = json!({"kind": "Orb", "name": "test", "providers": {"dc": {"kind": "StaticProvider", "spec": spec}}});
    write("mode = old");
    project.commit_tree(&format!("{tree:#}"));
    write("mode = new");
    (project, FILES * count)
}

fn commit_cluster(project: &Project, workloads: &Value) {
    project.set_secret("kubeconfig", "never read");
    let main =
        json!({"kind": "ExternalCluster", "spec": {"kubeconfig": {"secret": "kubeconfig"}}, "workloads": workloads});
    project.commit_tree(&format!("{:#}", json!({"kind": "Orb", "name": "test", "clusters": {"main": main}})));
}

fn config_map(number: usize, text: &str) -> String {
    let metadata = json!({"name": format!("c{number}")});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"mode": text}}).to_string()
}
