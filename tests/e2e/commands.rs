//! The commands, as far as they need no machine.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use orbiter_testkit::git::SshKey;
use orbiter_testkit::project::{Project, finish};

const EMPTY: &str = "kind: Orb\nname: demo\n";
const INVALID: &str = include_str!("fixtures/commands-invalid.yml");

#[test]
fn init_makes_a_valid_repository_and_an_identity_with_no_git_settings() {
    for provider in ["local", "static"] {
        let project = Project::blank();
        project.run(&["init", "My Orb", "--provider", provider]).exits(0);
        project.run(&["validate", "--repo", "My Orb"]).exits(0).says("my-orb is valid");
        assert_eq!(project.git(&["-C", "My Orb", "status", "--porcelain"]), "");
        assert_eq!(fs::metadata(project.identity_file()).unwrap().permissions().mode() & 0o777, 0o600);

        let identity = fs::read(project.identity_file()).unwrap();
        project.run(&["init", "My Orb"]).exits(1).says("exists already");
        project.run(&["init", "My Orb/second"]).exits(0).says("a git repository of its own, inside the checkout");
        assert_eq!(fs::read(project.identity_file()).unwrap(), identity);
    }
}

#[test]
fn init_picks_conda_forge_only_where_micromamba_is() {
    let project = Project::blank();
    project.run(&["init", "with"]).exits(0);
    finish(project.command(&["init", "without"]).env("PATH", project.home()), b"").exits(0);
    assert!(project.read("with/orb.yml").contains("source: conda-forge"));
    assert!(project.read("without/orb.yml").contains("source: upstream"));
    assert!(project.read("with/orb.yml").contains("1.34.3") && project.read("without/orb.yml").contains("1.37.3"));
}

#[test]
fn an_invalid_tree_exits_2_with_every_mistake_and_touches_nothing() {
    let project = Project::new(INVALID);
    let refs = project.refs();
    for command in [&["validate"][..], &["plan"], &["takeoff"], &["destroy", "--yes"]] {
        let typo = "orb.yml:10:26: adress: unknown key `adress`; did you mean `address`?";
        let run = project.run(command).exits(2).says(typo);
        assert_eq!(run.says("orb.yml:12:15: kind").says("secret set absent").says("mode").stdout, "");
    }
    let report = project.takeoff().exits(2).json();
    assert_eq!((&report["state"], &report["mistakes"][0]["line"]), (&"failed".into(), &10.into()));
    assert_eq!(project.refs(), refs);
}

#[test]
fn validate_reads_the_work_tree_and_needs_no_identity_or_cache() {
    let project = Project::new(EMPTY);
    project.set_secret("token", "value");
    fs::remove_file(project.identity_file()).unwrap();
    project.write("orb.yml", INVALID.replace("adress", "address").replace("absent", "token").replace("rw", "0640"));
    project.run(&["validate"]).exits(2).says("the tree has 1 mistake");
    project.write("orb.yml", project.read("orb.yml").replace("  lab: {kind: LocalProvidr}\n", ""));
    project.run(&["validate"]).exits(0);
    assert!(!project.cache_dir().exists());
    project.run(&["plan"]).exits(1).says("there is no identity");
}

#[test]
fn takeoff_acts_on_the_upstreams_tip_and_keeps_its_state_there() {
    let project = Project::new(EMPTY);
    let remote = project.scratch("remote.git").display().to_string();
    project.git(&["init", "--quiet", "--bare", "--initial-branch=main", &remote]);
    project.run(&["takeoff", "--repo", &remote]).exits(1).says("has no commits");
    project.git(&["remote", "add", "origin", &remote]);
    project.git(&["push", "--quiet", "--set-upstream", "origin", "main"]);

    project.write("orb.yml", "broken: [");
    let commit = project.git(&["rev-parse", "HEAD"]);
    assert_eq!(project.takeoff().exits(0).says("only commits count").json()["commit"], commit);
    assert!(project.git(&["ls-remote", "origin"]).contains("orbiter/state/demo"));
    assert!(!project.refs().contains("orbiter/state"));

    project.commit("Break the tree");
    project.takeoff().exits(1).says("git push");
}

#[test]
fn status_needs_neither_an_identity_nor_a_valid_tree() {
    let project = Project::new(EMPTY);
    assert_eq!(project.run(&["status", "--json"]).exits(0).json()["state"], "pending");
    let applied = project.takeoff().exits(0).json()["commit"].clone();
    project.commit_tree("broken: [");
    fs::remove_file(project.identity_file()).unwrap();
    let status = project.run(&["status", "--json"]).exits(0).says("has not been applied").json();
    assert_eq!((&status["commit"], &status["state"]), (&applied, &"converged".into()));
}

#[test]
fn a_renamed_orb_is_refused_rather_than_built_twice() {
    let project = Project::converged(EMPTY);
    project.apply_tree("kind: Orb\nname: other\n").exits(1).says("belong to demo");
}

#[test]
fn a_pause_shows_in_the_status_and_a_typo_is_refused() {
    let providers = "providers: {dc: {kind: StaticProvider, spec: {pools: {web: {machines: []}}}}}";
    let project = Project::new(&format!("{EMPTY}{providers}"));
    project.run(&["pause", "providers/cd"]).exits(2).says("did you mean `providers/dc`?");
    project.run(&["pause", "providers/dc", "--for", "1h"]).exits(0);
    project.run(&["status"]).exits(0).says("providers/dc is paused by").says("until");
    project.run(&["resume"]).exits(0).says("providers/dc is paused");
    project.run(&["resume", "providers/dc"]).exits(0).says("nothing is paused");
    project.run(&["status"]).exits(0).never_says("paused");
}

#[test]
fn destroy_asks_for_the_orbs_name() {
    let project = Project::new(EMPTY);
    let refs = project.refs();
    project.run(&["destroy"]).exits(1).says("nothing was destroyed");
    project.run_with_input(&["destroy"], b"yes\n").exits(1);
    project.run(&["destroy", "clusters/main", "--yes"]).exits(2);
    assert_eq!(project.refs(), refs);
    project.run_with_input(&["destroy"], b"demo\n").exits(0);
}

#[test]
fn secrets_keep_their_bytes_and_an_empty_input_loses_nothing() {
    let project = Project::new(EMPTY);
    project.set_secret("token", "two\nlines\n");
    project.run(&["secret", "set", "token"]).exits(2).says("standard input is empty");
    project.run(&["secret", "rekey"]).exits(0);
    assert_eq!(project.run(&["secret", "get", "token"]).exits(0).stdout, "two\nlines\n");
    assert_eq!(project.run(&["secret", "list"]).exits(0).stdout, "token\n");
    project.run(&["secret", "get", "../orb"]).exits(2);
    project.run(&["secret", "remove", "token"]).exits(0);
    project.run(&["secret", "get", "token"]).exits(1);
}

#[test]
fn commands_that_observe_fall_back_on_the_last_commit_applied() {
    let project = Project::new(EMPTY);
    let applied = project.takeoff().exits(0).json()["commit"].clone();
    project.commit_tree(&format!("{EMPTY}provider: {{}}\n"));
    project.run(&["versions"]).exits(0).says("as the newest cannot be used");
    assert_eq!(project.run(&["why", "--json"]).exits(0).says("commit-refused").json()["commit"], applied);
}

#[test]
fn a_remote_that_hangs_outlasts_no_commands_time_limit() {
    // The kernel accepts the connections, and nothing answers them.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/orb.git", listener.local_addr().unwrap());
    let lines = ["takeoff", "destroy", "backup", "backup --list", "restore", "node drain m1", "node exec m1"];
    let started = lines.map(|line| {
        let (project, rest) = (Project::blank(), if line == "node exec m1" { "-- true" } else { "" });
        let line = format!("{line} --timeout 1s --repo {url} {rest}");
        let run = project.start(&mut project.command(&line.split_whitespace().collect::<Vec<_>>()));
        (line, run, project)
    });
    for (line, mut run, _project) in started {
        assert_eq!(run.wait(Duration::from_mins(1)), Some(1), "{line}: {}", run.log());
        assert!(run.log().contains("the repository was not read within 10s"), "{line}: {}", run.log());
    }
}

#[test]
fn state_adopt_prints_json_and_state_key_only_its_line() {
    let project = Project::converged(EMPTY);
    assert_eq!(project.run(&["state", "adopt", "--json"]).exits(0).json()["adopted"], "orbiter/state/demo");
    let line = project.run(&["state", "key"]).exits(0).stdout;
    assert_eq!(finish(project.command(&["state", "key"]).env("ORBITER_JSON", "1"), b"").exits(0).stdout, line);
}

#[test]
fn a_machine_called_orb_has_a_pause_of_its_own() {
    let project = Project::new(EMPTY);
    let holds = |line: &[&str]| {
        let reply = project.run(&[line, &["--json"]].concat()).exits(0).json();
        reply["holds"].as_object().unwrap().keys().cloned().collect::<Vec<_>>()
    };
    assert_eq!(holds(&["pause"]), ["orb"]);

    let pools = "{web: {machines: [{name: orb, address: 127.0.0.1}]}}";
    project.commit_tree(&format!("{EMPTY}providers: {{dc: {{kind: StaticProvider, spec: {{pools: {pools}}}}}}}"));
    project.run(&["resume", "orb"]).exits(2).says("no machine called orb is paused");
    assert_eq!(holds(&["pause", "orb"]), ["machine orb", "orb"]);
    assert_eq!(holds(&["resume"]), ["machine orb"]);
    project.run(&["pause"]).exits(0).says("machine orb is paused by").says("run `orbiter resume orb`");
    assert_eq!(holds(&["resume", "orb"]), ["orb"]);
}

#[test]
fn a_public_key_in_place_of_the_login_key_is_a_mistake_once_it_is_decrypted() {
    let spec = "{ssh: {key: {secret: login}}, pools: {web: {machines: []}}}";
    let project = Project::new(&format!("{EMPTY}providers: {{dc: {{kind: StaticProvider, spec: {spec}}}}}"));
    let key = SshKey::generate("ed25519");
    project.set_secret("login", key.public());
    project.run(&["plan"]).exits(2).says("the secret login holds a public key").says("orbiter secret set login");
    project.set_secret("login", fs::read(key.file()).unwrap());
    project.run(&["plan"]).exits(0);
}
