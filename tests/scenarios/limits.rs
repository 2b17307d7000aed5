//! The limits of docs/reference/limits.md and docs/guides/daemon.md that take long to reach.

#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../e2e/daemon/support.rs"]
pub mod daemon;
#[path = "../e2e/limits/support.rs"]
mod support;

use std::convert::Infallible;
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use orbiter_testkit::Machines;
use orbiter_testkit::artifacts::{Server, sha256};
use orbiter_testkit::project::{Project, finish, holds_within};
use serde_json::json;

use self::daemon::{DEADLINE, Repo};
use self::support::{HEAD, capped, refuses, with_chart, with_template, with_workload};

#[test]
fn a_file_of_tiny_values_is_refused_before_they_fill_the_memory() {
    let project = Project::new(HEAD);
    project.write("orb.yml", format!("[{}]", "1,".repeat(30 << 20)));
    refuses(&project, "over 2000000 values");
}

#[test]
fn a_path_may_have_no_more_than_200000_entries_below_it() {
    let project = with_workload("{kind: Manifests, spec: {path: top}}");
    (0..499).for_each(|number| project.write(&format!("leaf/{number}"), ""));
    project.write("top/one-more", "");
    (0..400).for_each(|number| symlink("../leaf", project.dir().join(format!("top/{number}"))).unwrap());
    refuses(&project, "over 200000 files");
}

#[test]
fn a_template_can_use_up_neither_time_nor_memory() {
    let looping = |start: &str, next: &str| {
        format!("{{% set n = namespace(s={start}) %}}{{% for i in range(99) %}}{{% set n.s = {next} %}}{{% endfor %}}")
    };
    let (steps, stored) = ("runs over 1000000 steps", "needs over 1 GiB of memory, or nests too deep");
    let nesting = "{% set n = namespace(s=[]) %}{% for i in range(99999) %}{% set n.s = [[[n.s]]] %}{% endfor %}";
    for (template, cause) in [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".to_owned(), steps),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}".to_owned(), steps),
        (looping("'x'", "n.s ~ n.s"), steps),
        (looping("'x'", "[n.s, n.s] | join"), steps),
        (looping("'xx'", "n.s | replace('x', n.s)"), steps),
        (format!("{{{{ 1{} }}}}", " + 1".repeat(200_000)), stored),
        (nesting.to_owned(), stored),
        // Whether its time or its memory ends first depends on the computer.
        ("{% set s = 'x' * 30000000 %}{{ debug([s] * 99) }}".to_owned(), "; shorten its loops"),
    ] {
        refuses(&with_template(&template), cause);
    }
}

#[test]
fn a_template_gets_1_gib_and_20_seconds() {
    // Comparing the two lists visits 2^60 items, and takes neither steps nor memory.
    let project = with_template(
        "{% set n = namespace(a=1, b=1) %}\
         {% for i in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}",
    );
    let start = Instant::now();
    let mut validate = project.start(&mut project.command(&["validate"]));
    let script = format!("grep 'Max data size  *1073741824 ' /proc/$(pgrep -n -P {})/limits", validate.id());
    assert!(holds_within(DEADLINE, || finish(Command::new("sh").args(["-c", &script]), b"").code == Some(0)));
    assert_eq!(validate.wait(3 * DEADLINE), Some(2));
    assert!(validate.log().contains("the template runs over 20s"), "{}", validate.log());
    assert!(start.elapsed() >= Duration::from_secs(20));
}

#[test]
fn a_chart_renders_within_its_memory_and_2_minutes() {
    let project = with_chart("{chart: chart}");
    project.write("chart/templates/a.yaml", "{{ repeat 9000000000 \"x\" }}");
    refuses(&project, "helm ran out of memory");

    let loops = "{{ $all := until 99999 }}{{ range $all }}{{ range $all }}{{ range $all }}{{ end }}{{ end }}{{ end }}";
    project.write("chart/templates/a.yaml", loops);
    let start = Instant::now();
    project.run(&["validate"]).exits(2).says("helm did not finish within 2m");
    assert!(start.elapsed() >= Duration::from_mins(2));
}

#[test]
fn a_kustomization_renders_within_2_minutes() {
    let project = with_workload("{kind: Manifests, spec: {path: top}}");
    project.write("top/kustomization.yaml", "resources: []");
    // No small input keeps the real kustomize busy, so this stands in for it.
    let bin = project.scratch("bin");
    std::fs::create_dir(&bin).unwrap();
    std::fs::write(bin.join("kubectl"), "#!/bin/sh\nexec sleep 121\n").unwrap();
    std::fs::set_permissions(bin.join("kubectl"), std::fs::Permissions::from_mode(0o755)).unwrap();
    let (start, path) = (Instant::now(), format!("{}:/usr/bin:/bin", bin.display()));
    finish(project.command(&["validate"]).env("PATH", path), b"").exits(2).says("kubectl did not finish within 2m");
    assert!(start.elapsed() >= Duration::from_mins(2));
}

#[test]
fn a_reply_of_an_api_server_is_cut_off_past_512_mib() {
    let chunk = Ok::<_, Infallible>(Bytes::from(vec![b' '; 1 << 20]));
    let chunks = std::iter::repeat_n(chunk, 512).chain([Ok(Bytes::from(" "))]);
    let server = Server::start(Router::new().fallback(async move || Body::from_stream(futures::stream::iter(chunks))));
    let clusters = "{main: {kind: ExternalCluster, spec: {kubeconfig: {secret: k}}}}";
    let project = Project::new(&format!("{HEAD}clusters: {clusters}"));
    let kubeconfig = json!({
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": server.url}}],
        "users": [{"name": "a", "user": {}}],
    });
    project.set_secret("k", kubeconfig.to_string());
    capped(&project, &["plan"]).exits(1).says("the reply is over 512 MiB");
}

#[test]
fn a_host_file_of_16_mib_arrives_from_every_source() {
    let machines = Machines::boot(1);
    let content: String = (0..1 << 18).map(|line| format!("{line:063}\n")).collect();
    assert_eq!(content.len(), 16 << 20);
    let inline: String = content.lines().map(|line| format!("{:18}{line}\n", "")).collect();
    let (key, listed) = (machines.key_file(), machines.listed(&["m1"]));
    let tree = include_str!("fixtures/limits-tree.yml").replace("$KEY", &format!("{key:?}"));
    let project = Project::new(&(tree.replace("$MACHINES", &listed.to_string()) + &inline));
    project.write("large", &content);
    project.commit("Add the file");
    capped(&project, &["takeoff", "--timeout", "4m"]).exits(0);
    let sums = machines.run("m1", "sha256sum /copied /rendered /inline | cut -c-64");
    assert_eq!(sums, format!("{}\n", sha256(content.as_bytes())).repeat(3));
    capped(&project, &["plan", "--check"]).exits(0);
}

#[test]
fn the_daemon_closes_a_connection_after_15_seconds() {
    let repo = Repo::new(HEAD);
    let (daemon, start) = (repo.daemon(), Instant::now());
    let [idle, mut slow] = [daemon.connect(), daemon.connect()];
    slow.write_all(b"GET /healthz HTTP/1.1\r\n").unwrap();
    for mut stream in [idle, slow] {
        stream.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
        assert!((15..20).contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
    }
}

#[test]
fn webhooks_cause_two_fetches_a_second_and_the_last_one_is_not_lost() {
    let repo = Repo::new(HEAD);
    let settings = [("ORBITER_INTERVAL", "1h"), ("ORBITER_WEBHOOK_SECRET", "a-webhook-secret")];
    let daemon = repo.launch_converged(repo.prepare("bastion").envs(settings));
    let post = || assert_eq!(daemon.webhook(&[("X-Gitlab-Token", "a-webhook-secret")], ""), 202);
    let (start, before) = (Instant::now(), daemon.rounds());
    while start.elapsed() < Duration::from_secs(10) {
        post();
    }
    let fetches = daemon.rounds() - before;
    assert!((11.0..=2.0 + 2.0 * start.elapsed().as_secs_f64()).contains(&fetches), "{fetches} fetches");
    let commit = repo.push_tree(HEAD);
    post();
    daemon.wait_for_state("converged", &commit);
}

#[test]
fn a_receiver_of_notifications_gets_five_tries() {
    let (repo, tries) = (Repo::new(HEAD), Arc::new(AtomicUsize::new(0)));
    let counter = tries.clone();
    let slack = Server::start(Router::new().fallback(async move || {
        counter.fetch_add(1, Ordering::Relaxed);
        StatusCode::SERVICE_UNAVAILABLE
    }));
    let daemon = repo.launch(repo.prepare("bastion").env("ORBITER_SLACK_URL", &slack.url));
    daemon.process.wait_until_it_says("it answers 503", Duration::from_mins(3));
    assert_eq!(tries.load(Ordering::Relaxed), 5);
}
