//! Asks a release what a user's script would ask, so that the exit codes and JSON fields of two can be compared.

use std::mem::discriminant;

use orbiter_testkit::cluster::Cluster;
use orbiter_testkit::git::SshKey;
use orbiter_testkit::project::Project;
use serde_json::Value;

use super::Release;

/// These lists hold remarks, which either release may have none of.
const REMARKS: [&str; 2] = ["notices", "unchecked"];

/// What each command printed with `--json`.
#[derive(Default)]
pub struct Replies(Vec<(String, Value)>);

impl Replies {
    /// Runs a command, asserts its exit code, and keeps its reply.
    pub fn ask(&mut self, release: Release, project: &Project, line: &str, code: i32) {
        let run = release.run(project, &format!("--json {line}"));
        assert_eq!(run.code, Some(code), "{release:?}: orbiter {line}\n{}", run.output());
        self.0.push((format!("{line}, exit {code}"), run.json()));
    }

    /// Asserts the documented exit codes. The orb must be blocked, and its tree must hold `text` in a host's file.
    pub fn of(release: Release, cluster: &Cluster, text: &str) -> Self {
        let Cluster { project, machines, .. } = cluster;
        let mut replies = Self::default();
        let mut ask = |line: &str, code: i32| replies.ask(release, project, line, code);
        for (line, code) in [
            ("validate", 0),
            ("status", 0),
            ("plan --check", 3),
            ("takeoff --timeout 2m", 3),
            ("render shop --explain", 0),
            ("secret list", 0),
            ("secret rekey", 0),
            ("node list", 0),
            ("node exec lab-w-1 --timeout 1m -- exit 7", 7),
            ("node exec nobody -- true", 2),
            ("backup main --list", 0),
            ("pause lab-w-1 --for 1h", 0),
            ("resume lab-w-1", 0),
        ] {
            ask(line, code);
        }
        project.git(&["checkout", "--", "."]);

        let key = SshKey::generate("ed25519");
        machines.run("lab-cp-1", &format!("echo '{}' >>/root/.ssh/authorized_keys", key.public()));
        let login = format!("root@{}:22 --key-file {}", machines.address("lab-cp-1"), key.file().display());
        ask(&format!("import cluster {login} --name {} --cluster main --force", machines.orb_name()), 0);

        let tree = project.read("orb.yml");
        project.write("orb.yml", tree.replace(text, "edited"));
        ask("plan", 0);
        ask("plan --offline --check --base HEAD", 3);
        project.write("orb.yml", tree.replace("\"providers\"", "\"provider\""));
        ask("validate", 2);
        project.write("orb.yml", tree);
        replies
    }

    #[track_caller]
    pub fn assert_has_fields_of(&self, old: &Self) {
        for ((line, old), (_, new)) in old.0.iter().zip(&self.0) {
            assert_has_fields(line, old, new);
        }
    }
}

/// Asserts that `new` has every field of `old`, with the same type.
#[track_caller]
pub fn assert_has_fields(what: &str, old: &Value, new: &Value) {
    if let Some(path) = lost_field(old, new) {
        panic!("{what}: `{path}` is gone or has another type\nbefore: {old:#}\nnow: {new:#}");
    }
}

/// Each item of a list needs some item in the new list that has all its fields.
fn lost_field(old: &Value, new: &Value) -> Option<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().find_map(|(key, old)| match new.get(key) {
            Some(Value::Array(new)) if new.is_empty() && REMARKS.contains(&key.as_str()) => None,
            Some(new) => lost_field(old, new).map(|path| format!(".{key}{path}")),
            None => Some(format!(".{key}")),
        }),
        (Value::Array(old), Value::Array(new)) => old.iter().find_map(|old| {
            let paths: Option<Vec<_>> = new.iter().map(|new| lost_field(old, new)).collect();
            paths.map(|paths| format!("[]{}", paths.first().map_or("", String::as_str)))
        }),
        (Value::Null, _) => None,
        _ => (discriminant(old) != discriminant(new)).then(String::new),
    }
}
