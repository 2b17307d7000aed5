//! Fetching and pushing over SSH and HTTPS.

use orbiter_testkit::git::{HttpsServer, SshServer};

use super::lease::{TERM, loss};
use super::*;

fn over_ssh(env: &TestEnv, bastion: &str, server: &SshServer) -> RepositoryOptions {
    let (ssh_key, known_hosts) = (Some(server.key_file()), Some(server.known_hosts()));
    let credentials = GitCredentials { ssh_key, known_hosts, ..GitCredentials::default() };
    RepositoryOptions { credentials, ..env.options(bastion, server.url()) }
}

fn over_https(env: &TestEnv, bastion: &str, server: &HttpsServer) -> RepositoryOptions {
    let (token, ca_file) = (Some(Secret::new(HttpsServer::TOKEN)), Some(server.ca_file()));
    let credentials = GitCredentials { token, ca_file, ..GitCredentials::default() };
    RepositoryOptions { credentials, ..env.options(bastion, server.url()) }
}

/// Runs `scenario` once per protocol, passing it a function that gives the options of a named bastion.
async fn over_both(scenario: impl AsyncFn(&TestEnv, &dyn Fn(&str) -> RepositoryOptions)) {
    let env = TestEnv::new();
    let server = SshServer::serve(&env.origin.bare());
    scenario(&env, &|bastion| over_ssh(&env, bastion, &server)).await;
    let env = TestEnv::new();
    let server = HttpsServer::serve(&env.origin.bare());
    scenario(&env, &|bastion| over_https(&env, bastion, &server)).await;
}

async fn state_at(options: RepositoryOptions, lease_term: Duration) -> StateBranch {
    let state = StateOptions { lease_term, ..StateOptions::default() };
    StateBranch::open(&Repository::open(options).unwrap(), &prod(), state).await.unwrap()
}

/// Records the tip as applied, and returns its id.
async fn apply(options: RepositoryOptions) -> String {
    let id = fetch(options.clone()).await.unwrap().id;
    let applied = id.clone();
    let record = change(move |stored| stored.applied = Some(applied.clone()));
    state_at(options, TERM).await.change("Apply", record).await.unwrap();
    id
}

/// What a restarted daemon does when it cannot fetch.
async fn last_good_commit(options: RepositoryOptions) -> String {
    let repository = Repository::open(options).unwrap();
    let state = StateBranch::open_cached(&repository, &prod(), StateOptions::default()).await.unwrap();
    let commit = repository.commit(state.stored().applied.as_ref().unwrap()).await.unwrap();
    assert_eq!(orb_yml(&commit), b"one");
    commit.id
}

#[tokio::test]
async fn follows_an_amended_and_force_pushed_commit() {
    over_both(async |env, options| {
        let repository = Repository::open(options("a")).unwrap();
        let first = repository.fetch().await.unwrap();
        fs::write(env.origin.work().join("orb.yml"), "amended").unwrap();
        git(&env.origin.work(), &["commit", "-qam", "Amended", "--amend"]);
        env.origin.push();
        assert_eq!(orb_yml(&repository.fetch().await.unwrap()), b"amended");
        assert_eq!(orb_yml(&repository.commit(&first.id).await.unwrap()), b"one");
    })
    .await;
}

#[tokio::test]
async fn a_key_works_however_it_was_saved() {
    let env = TestEnv::new();
    let server = SshServer::serve(&env.origin.bare());
    let marked = format!("\u{feff}{}", fs::read_to_string(server.key_file()).unwrap().replace('\n', "\r\n"));
    let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [marked.into_bytes(), wide] {
        fs::write(env.file("saved.key"), saved).unwrap();
        let mut options = over_ssh(&env, "a", &server);
        options.credentials.ssh_key = Some(env.file("saved.key"));
        assert_eq!(orb_yml(&fetch(options).await.unwrap()), b"one");
    }
}

#[tokio::test]
async fn a_changed_host_key_a_revoked_key_and_an_outage_are_told_apart() {
    let env = TestEnv::new();
    let server = SshServer::serve(&env.origin.bare());
    let options = || over_ssh(&env, "a", &server);
    let good = apply(options()).await;
    let next = env.origin.commit_and_push("Next", &[("orb.yml", "two")]);
    server.change_host_key();
    assert!(matches!(fetch(options()).await, Err(RepoError::ChangedHostKey { .. })));
    assert_eq!(last_good_commit(options()).await, good);
    server.publish_host_key();
    server.allow_key(false);
    refused(fetch(options()).await, "refused the key");
    assert_eq!(server.log().matches("Failed publickey").count(), 1, "{}", server.log());
    assert_eq!(last_good_commit(options()).await, good);
    server.allow_key(true);
    server.stop();
    assert!(matches!(fetch(options()).await, Err(RepoError::Unreachable { .. })));
    server.start();
    assert_eq!(fetch(options()).await.unwrap().id, next);
}

#[tokio::test]
async fn an_unknown_ca_a_revoked_token_and_an_outage_are_told_apart() {
    let env = TestEnv::new();
    let server = HttpsServer::serve(&env.origin.bare());
    let options = || over_https(&env, "a", &server);
    let mut without = options();
    without.credentials.ca_file = None;
    refused(fetch(without).await, "is not trusted");
    let good = apply(options()).await;
    let next = env.origin.commit_and_push("Next", &[("orb.yml", "two")]);
    let mut without = options();
    without.credentials.token = None;
    refused(fetch(without.clone()).await, "asks for credentials");
    server.allow_token(false);
    refused(fetch(options()).await, "refused the token");
    assert_eq!(server.refused_logins(), 1);
    assert_eq!(last_good_commit(options()).await, good);
    server.allow_token(true);
    server.stop();
    assert!(matches!(fetch(options()).await, Err(RepoError::Unreachable { .. })));
    server.start();
    without.repo = Some(server.url().replace("://", &format!("://me:{}@", HttpsServer::TOKEN)));
    assert_eq!(fetch(without).await.unwrap().id, next);
    let cached = snapshot(&env.file("a-cache"));
    assert!(!cached.iter().any(|(_, content)| String::from_utf8_lossy(content).contains(HttpsServer::TOKEN)));
}

#[tokio::test]
async fn host_keys_are_checked_as_openssh_checks_them() {
    let env = TestEnv::new();
    let server = SshServer::serve(&env.origin.bare());
    let options = || over_ssh(&env, "a", &server);
    fetch(RepositoryOptions { repo: Some(server.scp_like_url()), ..options() }).await.unwrap();
    assert!(Command::new("ssh-keygen").arg("-Hf").arg(server.known_hosts()).output().unwrap().status.success());
    assert!(fs::read_to_string(server.known_hosts()).unwrap().starts_with("|1|"));
    fetch(options()).await.unwrap();

    let key = server.host_key();
    for (known_hosts, refusal) in [
        (format!("not a line\nother,[127.0.0.?]:* {key} a comment\n"), None),
        (format!("127.0.0.1 {key}\n"), Some("is not a known host")),
        (format!("*,![127.0.0.1]:* {key}\n"), Some("is not a known host")),
        (format!("* {key}\n@revoked * {key}\n"), Some("marked as revoked")),
    ] {
        fs::write(server.known_hosts(), known_hosts).unwrap();
        match refusal {
            Some(refusal) => drop(refused(fetch(options()).await, refusal)),
            None => drop(fetch(options()).await.unwrap()),
        }
    }
    let mut pinned = options();
    pinned.credentials.host_key = Some(key);
    fetch(pinned.clone()).await.unwrap();
    pinned.credentials.host_key = Some(SshKey::generate("ed25519").public());
    refused(fetch(pinned).await, "has changed");
}

#[tokio::test]
async fn an_empty_remote_has_no_commits() {
    over_both(async |env, options| {
        env.git(&["update-ref", "-d", "refs/heads/main"]);
        refused(fetch(options("a")).await, "has no commits");
    })
    .await;
}

#[tokio::test]
async fn a_push_is_a_compare_and_swap() {
    over_both(async |env, options| {
        let term = Duration::from_mins(10);
        let (a, b) = (state_at(options("a"), term).await, state_at(options("b"), term).await);
        let outcomes = tokio::try_join!(a.acquire("Start", nothing()), b.acquire("Start", nothing())).unwrap();
        assert!(matches!(outcomes, (Acquired::Held, Acquired::Taken(_)) | (Acquired::Taken(_), Acquired::Held)));
        tokio::try_join!(a.change("Pin", pin("a", "k")), b.change("Pin", pin("b", "k"))).unwrap();
        assert_eq!(env.state_log(), ["Start", "Pin", "Pin"]);
        assert_eq!(env.state("c").await.stored().host_keys.len(), 2);
    })
    .await;
}

#[tokio::test]
async fn one_connection_brings_the_commit_and_the_state() {
    let env = TestEnv::new();
    let server = HttpsServer::serve(&env.origin.bare());
    let repository = Repository::open(over_https(&env, "a", &server)).unwrap();
    let state = StateBranch::open(&repository, &prod(), StateOptions::default()).await.unwrap();
    env.state("b").await.change("Pause", pause()).await.unwrap();
    // A refresh takes over only a fetch that began a moment ago, which a slow one did not.
    eventually("a refresh needs no connection of its own", async || {
        server.start();
        repository.fetch().await.unwrap();
        server.stop();
        state.refresh().await.is_ok_and(|has_changed| has_changed)
    })
    .await;
    assert_eq!(state.stored().pauses.len(), 1);
    refused(state.refresh().await, "cannot reach");
}

#[tokio::test]
async fn a_push_whose_reply_is_lost_is_read_back() {
    let env = TestEnv::new();
    let server = HttpsServer::serve(&env.origin.bare());
    let state = state_at(over_https(&env, "a", &server), Duration::from_mins(10)).await;
    server.lose_next_push_reply();
    assert_eq!(state.acquire("Start", nothing()).await.unwrap(), Acquired::Held);
    assert_eq!(env.state_log(), ["Start"]);
}

#[tokio::test]
async fn the_lease_is_renewed_with_or_without_force_pushes_and_lost_in_an_outage() {
    let env = TestEnv::new();
    let server = HttpsServer::serve(&env.origin.bare());
    let state = state_at(over_https(&env, "a", &server), TERM).await;
    assert_eq!(state.acquire("Start", nothing()).await.unwrap(), Acquired::Held);
    let mut tips = std::collections::BTreeSet::new();
    eventually("the lease is renewed twice", async || tips.insert(env.state_tip()) && tips.len() > 2).await;
    assert_eq!(env.state_log().len(), 2);
    env.git(&["config", "receive.denyNonFastForwards", "true"]);
    eventually("the state branch grows", async || env.state_log().len() > 2).await;
    server.stop();
    let cause = loss(&state).await;
    assert!(cause.contains("could not be renewed: cannot reach"), "{cause}");

    assert!(state.release("End", nothing()).await.is_err());
    server.start();
    state.refresh().await.unwrap();
    assert_eq!(state.acquire("Again", nothing()).await.unwrap(), Acquired::Held, "the lease left behind is our own");
}

#[tokio::test]
async fn a_rejected_push_quotes_the_server() {
    over_both(async |env, options| {
        let hook = crate::disk::stage(&env.origin.bare(), b"#!/bin/sh\necho protected branch >&2\nexit 1\n", 0o755);
        hook.unwrap().into_temp_path().persist(env.origin.bare().join("hooks/pre-receive")).unwrap();
        let message = refused(state_at(options("a"), TERM).await.change("Pause", pause()).await, "rejected the push");
        assert!(message.contains("protected branch"), "{message}");
    })
    .await;
}

#[tokio::test]
async fn keep_alives_do_not_extend_the_deadline_and_the_next_push_gets_through() {
    over_both(async |env, options| {
        let hook = env.origin.bare().join("hooks/pre-receive");
        let script = b"#!/bin/sh\nwhile [ -e hooks/pre-receive ]; do sleep 0.1; done\nexit 1\n";
        crate::disk::stage(&env.origin.bare(), script, 0o755).unwrap().into_temp_path().persist(&hook).unwrap();
        env.git(&["config", "receive.keepAlive", "1"]);
        let repository = Repository::open(options("a")).unwrap();
        let state = StateBranch::open(&repository, &prod(), StateOptions::default()).await.unwrap();
        let usual = std::mem::replace(&mut *repository.remote().deadline.lock(), Duration::from_secs(2));
        refused(state.change("Pause", pause()).await, "it did not finish within 2s");

        fs::remove_file(&hook).unwrap();
        *repository.remote().deadline.lock() = usual;
        state.change("Pause", pause()).await.unwrap();
        assert_eq!(env.state_log(), ["Pause"]);
    })
    .await;
}
