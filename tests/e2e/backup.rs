//! `spec.backup` and the two commands, as far as they need no machine.

use orbiter_testkit::ports::closed_port;
use orbiter_testkit::project::Project;
use orbiter_testkit::s3::S3;

const KEYS: &str = "accessKey: {secret: id}, secretKey: {secret: key}";
const FOREIGN: &str = "main-0123456789abcdef-20270102T030000Z.tar.age";

fn tree(ssh_port: u16, backup: &str) -> String {
    include_str!("fixtures/backup-tree.yml").replace("$PORT", &ssh_port.to_string()).replace("$BACKUP", backup)
}

fn project(ssh_port: u16, backup: &str) -> Project {
    let project = Project::new(&tree(ssh_port, backup));
    project.set_secret("id", format!("\u{feff}{}\r\n", S3::ACCESS_KEY));
    project.set_secret("key", format!("\u{feff}{}\r\n", S3::SECRET_KEY));
    project.commit("Add the keys");
    project
}

#[test]
fn mistakes_in_the_spec_are_named() {
    let project = project(22, &format!("{{s3: {{bucket: backups, {KEYS}}}}}"));
    project.run(&["validate"]).exits(0);
    for backup in ["false", "true", "{every: 1h}"] {
        project.write("orb.yml", tree(22, backup));
        project.run(&["validate"]).exits(0);
    }
    let s3 = |keys: &str| format!("{{s3: {{{keys}, {KEYS}}}}}");
    for (backup, mistake) in [
        (format!("{{directory: /backups, s3: {{bucket: b, {KEYS}}}}}"), "only one store"),
        ("{every: 1m, directory: /backups}".to_owned(), "use 15m or more"),
        ("{keep: 0, directory: /backups}".to_owned(), "orb.yml:15"),
        ("{directory: backups}".to_owned(), "not absolute"),
        (s3("bucket: a/b"), "not a bucket's name"),
        (s3("bucket: b, prefix: a/../b"), "not a plain folder"),
        (s3("bucket: b, endpoint: 'https://me:word@s3.example.org'"), "not a store's URL"),
        (s3("bucket: b, endpoint: 'http://127.0.0.1', pathStyle: false"), "pathStyle: true"),
    ] {
        project.write("orb.yml", tree(22, &backup));
        project.run(&["validate"]).exits(2).says(mistake);
    }
}

#[test]
fn the_commands_reach_a_bucket_and_one_that_is_down_holds_no_other_step_back() {
    let s3 = S3::start();
    assert!(s3.add(&format!("prod/{FOREIGN}")));
    let (_socket, closed) = closed_port();
    let backup =
        |endpoint| format!("{{every: 1h, s3: {{endpoint: '{endpoint}', bucket: backups, prefix: prod, {KEYS}}}}}");
    let project = project(closed, &backup(s3.endpoint.clone()));
    let refs = project.refs();
    project.run(&["backup", "--list"]).exits(0).says(FOREIGN).says("another");
    project.run(&["backup"]).exits(1).says("not made yet");
    project.run(&["restore", "--yes"]).exits(1).says("no backup of this cluster");
    project.run(&["restore", "--yes", "--from", FOREIGN]).exits(1).says("not an age file");
    project.run(&["restore", "other"]).exits(2).says("there is no cluster `other`");
    assert_eq!(project.refs(), refs);

    // An orb that has no state yet would wait for its machine.
    project.apply_tree("kind: Orb\nname: test\n").exits(0);
    project.commit_tree(&tree(closed, &backup(format!("http://127.0.0.1:{closed}"))));
    let run = project.takeoff().exits(1).says("cannot list the backups in http://127.0.0.1");
    assert!(run.steps().iter().any(|step| step.starts_with("secrets: generate")), "{}", run.output());
}
