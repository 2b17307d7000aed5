//! `orbiter history`, on what real takeoffs have written.

use orbiter_testkit::Machines;
use orbiter_testkit::project::Project;
use serde_json::Value;

use crate::hosts::tree;

/// Each entry as `KIND AUTHOR OUTCOME: ACTIONS`.
fn outline(project: &Project, arguments: &[&str]) -> Vec<String> {
    let history = project.run(&[&["history", "--json"], arguments].concat()).exits(0).json();
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let line = |entry: &Value| {
        let actions = entry["events"]
            .as_array()
            .expect("a list")
            .iter()
            .flat_map(|event| event["actions"].as_array().expect("a list"));
        let [kind, author, outcome] = [&entry["kind"], &entry["commit"]["author"], &entry["outcome"]].map(text);
        format!("{kind} {author} {outcome}: {}", actions.map(text).collect::<Vec<_>>().join(", "))
    };
    history["entries"].as_array().expect("a list").iter().map(line).collect()
}

#[test]
fn each_step_is_filed_under_its_cause_and_each_access_is_noted() {
    let machines = Machines::boot(1);
    let host = |motd, issue| {
        let check = "check: '! grep -q bad %s'";
        tree(
            &machines,
            &format!("{{files: {{/etc/motd: {{content: {motd}}}, /etc/note: {{content: {issue}, {check}}}}}}}"),
        )
    };
    let project = Project::new(&host("one", "one"));
    project.run(&["history"]).exits(0).says("nothing is recorded");
    project.takeoff().exits(0);
    let commit = |author: &str, path: &str, content: &str| {
        project.write(path, content);
        project.git(&["add", "--all"]);
        project.git(&[
            "commit",
            "--quiet",
            "--message",
            "Edit",
            "--author",
            &format!("{author} <{author}@example.org>"),
        ]);
    };

    commit("ana", "orb.yml", &host("one", "two"));
    commit("ben", "orb.yml", &host("two", "two"));
    commit("cy", "README.md", "Only words.");
    project.takeoff().exits(0);
    let mut asked = outline(&project, &["m1"])[..2].to_vec();
    asked.sort();
    assert_eq!(
        asked,
        [
            "commit ana converged: write /etc/note, confirm the trial of /etc/note, try /etc/note",
            "commit ben converged: write /etc/motd"
        ]
    );

    machines.write("m1", "/etc/motd", "by hand");
    commit("cy", "README.md", "More words.");
    project.takeoff().exits(0);
    assert_eq!(outline(&project, &["dc", "-n", "1"]), ["drift - done: write /etc/motd (content)"]);
    project.run(&["history", "m1"]).exits(0).says("last changed by").says("ben").never_says("cy  ");

    commit("di", "orb.yml", &host("two", "bad"));
    project.takeoff().exits(1);
    let failed = outline(&project, &["-n", "1"]).remove(0);
    assert!(
        ["commit di failed: ", "write /etc/note", "try /etc/note"].iter().all(|it| failed.contains(it)),
        "{failed}"
    );

    project.run(&["pause", "m1"]).exits(0);
    project.run(&["node", "exec", "m1", "--", "true", "an-argument"]).exits(0);
    project.set_secret("token", "a-value");
    project.git(&["switch", "--quiet", "--create", "topic"]);
    assert_eq!(project.run(&["secret", "get", "token"]).exits(0).output(), "a-value");
    project.git(&["switch", "--quiet", "main"]);
    let noted = ["access - done: read the secret token", "access - done: run true", "pause - done: pause"];
    assert_eq!(outline(&project, &["--since", "1h"])[..3], noted);
    assert!(!project.git(&["log", "orbiter/state/test"]).contains("an-argument"));
    project.run(&["history", "m11"]).exits(2).says("did you mean `m1`?");
    project.run(&["history"]).exits(0).says("access by ");
}
