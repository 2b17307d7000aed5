//! The binary against real git servers, with the credentials and trust that it finds by default or is given.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use orbiter_testkit::git::{HttpsServer, Origin, SshKey, SshServer, git};
use orbiter_testkit::project::{Project, finish, holds_within};

const TREE: &str = "kind: Orb\nname: demo\n";
const STATE: &str = "orbiter/state/demo";

/// A bastion with an identity and no checkout of the repository, and that repository.
fn bastion_and_origin() -> (Project, Origin) {
    let (bastion, origin) = (Project::new(TREE), Origin::empty());
    origin.commit_and_push("First", &[("orb.yml", TREE)]);
    (bastion, origin)
}

fn applied(origin: &Origin) -> String {
    git(&origin.bare(), &["show", &format!("{STATE}:applied.json")]).replace('"', "")
}

fn force_push(origin: &Origin) -> String {
    git(&origin.work(), &["commit", "-q", "--amend", "-m", "Amended"]);
    origin.push();
    git(&origin.work(), &["rev-parse", "HEAD"])
}

#[test]
fn over_ssh_it_uses_the_home_folders_files_or_the_agent() {
    let (bastion, origin) = bastion_and_origin();
    let server = SshServer::serve(&origin.bare());
    let takeoff = || bastion.command(&["takeoff", "--repo", &server.url()]);
    let ssh = bastion.home().join(".ssh");
    finish(&mut takeoff(), b"").exits(1).says("is not a known host");
    fs::create_dir(&ssh).unwrap();
    fs::copy(server.known_hosts(), ssh.join("known_hosts")).unwrap();
    finish(&mut takeoff(), b"").exits(1).says("asks for credentials and there are none");

    let socket = bastion.scratch("agent");
    let _agent = bastion.start(Command::new("ssh-agent").arg("-Da").arg(&socket));
    assert!(holds_within(Duration::from_secs(30), || socket.exists()));
    let with_agent = |command: &mut Command| finish(command.env("SSH_AUTH_SOCK", &socket), b"");
    fs::copy(server.key_file(), ssh.join("id_ed25519")).unwrap();
    with_agent(&mut takeoff()).exits(0);
    fs::remove_file(ssh.join("id_ed25519")).unwrap();
    with_agent(Command::new("ssh-add").arg(server.key_file())).exits(0);
    let amended = force_push(&origin);
    with_agent(&mut takeoff()).exits(0);
    assert_eq!(applied(&origin), amended);

    server.allow_key(false);
    with_agent(&mut takeoff()).exits(1).says("refused the agent's keys");
    server.change_host_key();
    with_agent(&mut takeoff()).exits(1).says("has changed");
}

#[test]
fn over_https_it_takes_the_token_and_the_ca_from_variables() {
    let (bastion, origin) = bastion_and_origin();
    let server = HttpsServer::serve(&origin.bare());
    let takeoff = || {
        let mut command = bastion.command(&["takeoff", "-vv", "--repo", &server.url()]);
        command.env("ORBITER_GIT_TOKEN", HttpsServer::TOKEN).env("SSL_CERT_FILE", server.ca_file());
        finish(&mut command, b"").never_says(HttpsServer::TOKEN)
    };
    takeoff().exits(0);
    let amended = force_push(&origin);
    takeoff().exits(0);
    assert_eq!(applied(&origin), amended);
    server.allow_token(false);
    takeoff().exits(1).says("refused the token");
    bastion.run(&["status", "--repo", &server.url()]).exits(1).says("is not trusted");
}

#[test]
fn without_https_it_does_not_read_the_systems_cas() {
    let (bastion, origin) = bastion_and_origin();
    // Opening a pipe without a writer blocks for ever.
    let pipe = bastion.scratch("cas");
    finish(Command::new("mkfifo").arg(&pipe), b"").exits(0);
    let mut command = bastion.command(&["takeoff"]);
    let mut takeoff = bastion.start(command.arg("--repo").arg(origin.bare()).env("SSL_CERT_FILE", &pipe));
    assert_eq!(takeoff.wait(Duration::from_mins(1)), Some(0), "{}", takeoff.log());
}

#[test]
fn with_allowed_signers_the_right_to_push_changes_nothing() {
    let ((bastion, origin), key) = (bastion_and_origin(), SshKey::generate("ed25519"));
    let (signers, repo) = (bastion.scratch("signers"), origin.bare());
    fs::write(&signers, format!("ops@example.org {}\n", key.public())).unwrap();
    let run = |arguments: &[&str]| {
        finish(bastion.command(arguments).arg("--repo").arg(&repo).arg("--allowed-signers").arg(&signers), b"")
    };
    run(&["takeoff"]).exits(1).says("is not signed");
    let signed = key.sign_head(&origin.work());
    origin.push();
    run(&["takeoff"]).exits(0);

    origin.edit_branch(STATE, &[("host-keys.json", Some(r#"{"w1:22": "ssh-ed25519 AAAA"}"#))]);
    run(&["takeoff"]).exits(1).says("is not trusted");
    run(&["state", "adopt"]).exits(0);
    run(&["takeoff"]).exits(0);

    force_push(&origin);
    key.sign_head(&origin.work());
    origin.push();
    run(&["takeoff"]).exits(1).says("is not a descendant");
    assert_eq!(applied(&origin), signed);
}

#[test]
fn under_sudo_the_checkout_stays_its_owners() {
    const OWNER: &str = "12345";
    let project = Project::new(TREE);
    finish(Command::new("chown").args(["-R", OWNER]).arg(project.dir()), b"").exits(0);
    project.run(&["takeoff"]).exits(1).says("belongs to another user");
    finish(project.command(&["takeoff"]).env("SUDO_UID", OWNER), b"").exits(0);
    assert_eq!(project.dir().join(".git/refs/heads").join(STATE).metadata().unwrap().uid().to_string(), OWNER);
    let foreign = finish(Command::new("find").arg(project.dir()).args(["!", "-uid", OWNER]), b"").exits(0);
    assert_eq!(foreign.stdout, "");
}
