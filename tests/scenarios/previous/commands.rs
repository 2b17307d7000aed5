//! Both releases run the commands and options that need no machine, and answer with the same codes and fields.

use std::fs;

use orbiter_testkit::git::{HttpsServer, Origin, SshKey, SshServer};
use orbiter_testkit::project::Project;

use super::Release::{self, Current, Previous};
use super::replies::Replies;
use super::{EMPTY, previous_source};

/// These trees are edited and never planned, as their addresses may be someone's.
fn edit_trees(release: Release) -> Replies {
    let (project, mut replies) = (Project::blank(), Replies::default());
    let mut ask = |line: &str, code: i32| replies.ask(release, &project, line, code);
    ask("init . --provider static", 0);
    ask("node reboot cp1", 0);
    ask("node replace cp1", 0);
    let tree = project.read("orb.yml");
    assert!(tree.contains("rebootAfter") && tree.contains("replaceAfter"), "{release:?}:\n{tree}");

    project.write("../orbiter.yml", fs::read(previous_source().join("tests/e2e/import/clouds.yml")).unwrap());
    project.write("../orbconfig", "masterkey: a-key\n");
    project.write("../key", "a-key\n");
    ask("import orbos ../orbiter.yml --orbconfig ../orbconfig", 2);
    ask("import orbos ../orbiter.yml --master-key-file ../key --name moved --force", 0);
    assert_eq!(project.read_tree()["name"], "moved");
    ask("validate", 2);

    release.set_secret(&project, "spare", "a value");
    ask("secret remove spare", 0);
    ask("secret get spare", 1);
    replies
}

fn run_an_empty_orb(release: Release) -> Replies {
    let (project, origin, mut replies) = (Project::blank(), Origin::empty(), Replies::default());
    let mut ask = |line: &str, code: i32| replies.ask(release, &project, line, code);
    ask("init --identity ../other.txt", 0);
    project.commit_tree(EMPTY);
    ask("bundle ../bundle.tar --arch amd64 --upgrade-from 1.33.4", 0);
    ask("bundle ../bundle.tar --load", 0);
    for (line, title) in [("plan --markdown", "### Plan for demo"), ("plan --offline --markdown", "### Changes to")] {
        release.run(&project, &format!("{line} --identity ../other.txt")).exits(0).says(title);
    }

    origin.commit_and_push("First", &[("prod/orb.yml", EMPTY)]);
    let (ssh, https) = (SshServer::serve(&origin.bare()), HttpsServer::serve(&origin.bare()));
    let orb = "--branch main --dir prod --identity ../other.txt --cache-dir ../cache";
    let by_ssh = format!("{orb} --repo {} --git-key {}", ssh.url(), ssh.key_file().display());
    let known_hosts = format!("--git-known-hosts {}", ssh.known_hosts().display());
    ask(&format!("takeoff {by_ssh} {known_hosts} --lease-term 10s --ssh-config /dev/null -v --log-format json"), 0);
    ask(&format!("status {by_ssh}"), 1);
    let mut status = release.command(&project, &format!("status {by_ssh} --git-host-key"));
    assert!(status.arg(ssh.host_key().trim()).status().unwrap().success(), "{release:?}");

    project.write("../token", HttpsServer::TOKEN);
    let ca_file = https.ca_file();
    let orb = format!("{orb} --repo {} --git-token-file ../token --git-ca-file {}", https.url(), ca_file.display());
    let signer = SshKey::generate("ed25519");
    project.write("../signers", format!("ana@example.org {}\n", signer.public()));
    ask(&format!("takeoff {orb} --allowed-signers ../signers"), 1);
    origin.commit("Second", &[]);
    signer.sign_head(&origin.work());
    origin.push();
    ask(&format!("takeoff {orb} --allowed-signers ../signers"), 0);
    release.run(&project, &format!("state adopt {orb}")).exits(0).says("adopted orbiter/state/demo");
    for line in ["pause", "resume", "status", "destroy --yes --timeout 1m"] {
        ask(&format!("{line} {orb}"), 0);
    }
    replies
}

#[test]
fn imports_and_edits_of_the_tree_answer_as_before() {
    edit_trees(Current).assert_has_fields_of(&edit_trees(Previous));
}

#[test]
fn the_global_options_work_as_before() {
    run_an_empty_orb(Current).assert_has_fields_of(&run_an_empty_orb(Previous));
}

#[test]
fn what_users_keep_in_files_is_still_printed() {
    let project = Project::new(EMPTY);
    let print = |release: Release, line: &str| release.run(&project, line).exits(0).stdout;
    assert_eq!(print(Current, "state key"), print(Previous, "state key"));
    for (shell, hook) in
        [("bash", "complete -F _orbiter"), ("zsh", "#compdef orbiter"), ("fish", "complete -c orbiter")]
    {
        Current.run(&project, &format!("completions {shell}")).exits(0).says(hook).says("takeoff");
    }
}
