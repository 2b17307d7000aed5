//! What `validate` refuses in the repository itself, what `secret set` stores, and what `plan` does not run.

use std::fs::{self, File};
use std::process::Command;

use orbiter_testkit::Machines;
use orbiter_testkit::git::SshKey;
use orbiter_testkit::project::{Project, finish};

const TREE: &str = include_str!("fixtures/leaks-tree.yml");
const RECIPIENTS: &str = "secrets/recipients.txt";

fn project() -> Project {
    let project = Project::new(TREE);
    project.write("files/tool.bin", "the program");
    project.set_secret("token", "a value");
    project.commit("Add a file and a secret");
    project
}

fn run(program: &str, arguments: &[&str], input: &[u8]) -> String {
    finish(Command::new(program).args(arguments), input).exits(0).stdout
}

/// A new identity and its public key.
fn age_key() -> (String, String) {
    let identity = run("age-keygen", &[], b"");
    let public = run("age-keygen", &["-y"], identity.as_bytes());
    (identity, public)
}

#[test]
fn an_identity_that_opens_the_secrets_is_refused_unless_git_ignores_it() {
    let project = project();
    let ssh_key = SshKey::generate("ed25519");
    for (private, public) in [age_key(), (fs::read_to_string(ssh_key.file()).unwrap(), ssh_key.public() + "\n")] {
        project.write(".gitignore", "");
        project.write("deploy/values.yml", format!("key: |\n  {}", private.replace('\n', "\n  ")));
        project.run(&["validate"]).exits(0);
        project.write(RECIPIENTS, project.read(RECIPIENTS) + &public);
        for command in [&["validate"][..], &["plan", "--offline"]] {
            let refused = project.run(command).exits(2).says("deploy/values.yml:1:1: this file holds an identity");
            assert!(!refused.output().contains(private.lines().nth(2).unwrap()));
        }
        project.write(".gitignore", "deploy\n");
        project.run(&["validate"]).exits(0);
    }
}

#[test]
fn a_secret_in_clear_is_refused_and_not_quoted() {
    let project = project();
    project.write("secrets/other.age", "marker-one");
    project.write("secrets/token.txt", "marker-two");
    let refused = project.run(&["validate"]).exits(2).says("secrets/other.age:1:1: this is no age file");
    refused.says("seems to be secrets/token.age in clear").never_says("marker");
}

#[test]
fn a_secret_that_a_removed_or_replaced_reader_opens_is_refused_until_it_is_rekeyed() {
    let project = project();
    let (ours, former, successor) = (project.read(RECIPIENTS), age_key().1, age_key().1);
    let list = |other: &str| project.write(RECIPIENTS, format!("{ours}{other}"));
    list(&former);
    project.run(&["secret", "rekey"]).exits(0);
    list("");
    project.run(&["validate"]).exits(2).says("more keys open it than secrets/recipients.txt lists");

    list(&former);
    project.commit("Add a reader");
    list(&successor);
    project.commit("Replace the reader");
    project.run(&["validate"]).exits(2).says(&format!("{} is no longer a recipient", former.trim()));
    project.run(&["secret", "rekey"]).exits(0);
    project.run(&["validate"]).exits(0);
}

#[test]
fn a_secret_over_the_limit_is_refused_also_if_age_wrote_it() {
    let project = project();
    let [list, sealed] = [RECIPIENTS, "secrets/large.age"].map(|path| project.dir().join(path).display().to_string());
    let plain = project.scratch("large");
    File::create(&plain).unwrap().set_len((32 << 20) + 1).unwrap();
    run("age", &["-R", &list, "-o", &sealed, plain.to_str().unwrap()], b"");
    project.run(&["validate"]).exits(2).says("over 32 MiB");
    project.run(&["secret", "get", "large"]).exits(1).says("over 32 MiB");
}

#[test]
fn a_file_in_git_lfs_or_in_a_submodule_is_refused() {
    let project = project();
    project.write(".gitattributes", "*.bin filter=lfs diff=lfs merge=lfs -text\n");
    project.run(&["validate"]).exits(0);
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 11\n", "0".repeat(64));
    project.write("files/tool.bin", pointer);
    project.commit("Move the file into LFS");
    project.run(&["validate"]).exits(2).says("files/tool.bin is kept in Git LFS");
    // This is how a checkout looks where git-lfs is installed.
    project.write("files/tool.bin", "the program");
    project.run(&["validate"]).exits(2).says("files/tool.bin is kept in Git LFS");

    project.write(".gitattributes", "");
    project.git(&["init", "--quiet", "files"]);
    project.run(&["validate"]).exits(2).says("submodules are not fetched");
}

#[test]
fn a_piped_line_loses_its_newline_and_all_else_stays_whole() {
    let project = project();
    let stored = || project.run(&["secret", "get", "token"]).exits(0).stdout;
    for (input, expected) in
        [("pass word \n", "pass word "), ("pass\r\n", "pass"), ("a\nb\n", "a\nb\n"), ("\x01\n", "\x01\n")]
    {
        project.set_secret("token", input);
        assert_eq!(stored(), expected);
    }
    project.run_with_input(&["secret", "set", "token"], b"\n").exits(2).says("standard input is empty");
    project.run_with_input(&["secret", "set", "--raw", "token"], b"raw\n").exits(0);
    assert_eq!(stored(), "raw\n");
    fs::write(project.scratch("key"), "file\n").unwrap();
    let file = File::open(project.scratch("key")).unwrap();
    assert!(project.command(&["secret", "set", "token"]).stdin(file).output().unwrap().status.success());
    assert_eq!(stored(), "file\n");
}

#[test]
fn plan_runs_a_pools_check_only_once_it_is_in_force() {
    let machines = Machines::boot(1);
    let tree = |file: &str| {
        crate::hosts::tree(&machines, "{}").replace("rollout: {", &format!("rollout: {{check: touch /run/{file}, "))
    };
    let project = Project::converged(&tree("reviewed"));
    machines.run("m1", "rm /run/reviewed");
    project.run(&["plan"]).exits(0);
    assert!(machines.read("m1", "/run/reviewed").is_some());

    project.git(&["switch", "--quiet", "--create", "colleague"]);
    project.commit_tree(&tree("unreviewed"));
    project.run(&["plan", "--branch", "main"]).exits(0).says("was not run").says("+ local changes");
    assert!(machines.read("m1", "/run/unreviewed").is_none());
}
