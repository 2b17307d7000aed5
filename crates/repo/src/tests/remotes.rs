//! Fetching from a remote that is a path, and the cached clone.

use super::*;

#[tokio::test]
async fn reads_the_default_branch_by_path_and_by_file_url() {
    let env = TestEnv::new();
    git(&env.origin.work(), &["switch", "-qc", "trunk"]);
    let id = env.origin.commit_and_push("On trunk\n\nWith a body.", &[("orb.yml", "two")]);
    env.git(&["symbolic-ref", "HEAD", "refs/heads/trunk"]);
    for repo in [env.origin.bare().display().to_string(), format!("file://{}", env.origin.bare().display())] {
        let commit = fetch(env.options("a", repo)).await.unwrap();
        assert_eq!((&commit.id, commit.subject.as_str(), orb_yml(&commit)), (&id, "On trunk", b"two".to_vec()));
        assert_eq!(commit.time.as_second().to_string(), env.git(&["log", "-1", "--format=%ct"]));
    }
    let main = RepositoryOptions { branch: Some("main".into()), ..env.options("a", env.origin.bare()) };
    assert_eq!(orb_yml(&fetch(main).await.unwrap()), b"one");
}

#[tokio::test]
async fn a_head_that_names_no_branch_means_the_only_one() {
    let env = TestEnv::new();
    env.state("a").await.change("Pin", pin("h", "k")).await.unwrap();
    env.git(&["symbolic-ref", "HEAD", "refs/heads/master"]);
    assert_eq!(orb_yml(&env.repository("b").fetch().await.unwrap()), b"one");
    env.git(&["branch", "other", "main"]);
    refused(env.repository("c").fetch().await, "names no default branch; choose with --branch from: main, other");
}

#[tokio::test]
async fn tells_an_empty_remote_a_missing_branch_and_a_missing_remote_apart() {
    let (env, empty) = (TestEnv::new(), Origin::empty());
    refused(fetch(env.options("a", empty.bare())).await, "has no commits");
    refused(fetch(env.options("a", empty.work())).await, "has no commits");
    let on_branch = |name: &str| RepositoryOptions { branch: Some(name.into()), ..env.options("a", env.origin.bare()) };
    refused(fetch(on_branch("staging")).await, "has no branch staging");
    assert!(matches!(fetch(env.options("a", env.file("nowhere"))).await, Err(RepoError::Unreachable { .. })));
    refused(env.repository_in("../x"), "outside");
    refused(Repository::open(on_branch(STATE)), "--branch");
}

#[tokio::test]
async fn repairs_a_damaged_clone() {
    let env = TestEnv::new();
    type Damage = fn(&Path);
    let damages: [(&str, Damage); 6] = [
        (".pack", |file| fs::write(file, "garbage").unwrap()),
        (".pack", |file| {
            let mut bytes = fs::read(file).unwrap();
            let in_last_object = bytes.len() - 26;
            bytes[in_last_object] ^= 0xff;
            fs::write(file, bytes).unwrap();
        }),
        (".idx", |file| fs::write(file, "").unwrap()),
        ("HEAD", |file| fs::remove_file(file).unwrap()),
        ("config", |file| fs::write(file, "[[[").unwrap()),
        ("heads/main", |file| fs::write(file, "garbage").unwrap()),
    ];
    for (ending, damage) in damages {
        env.repository("a").fetch().await.unwrap();
        let files = files_below(&env.file("a-cache"));
        damage(files.iter().find(|file| file.to_str().unwrap().ends_with(ending)).unwrap());
        assert_eq!(orb_yml(&env.repository("a").fetch().await.unwrap()), b"one", "{ending}");
    }
}

/// Pushes and fetches the file `large`, and damages it in the cache. Returns the commit and the file's content.
async fn with_a_damaged_large_file(env: &TestEnv) -> (String, String) {
    let large: String = (0..20_000).map(|_| hex::encode(rand::random::<[u8; 16]>())).collect();
    let id = env.origin.commit_and_push("Large", &[("large", &large)]);
    env.repository("a").fetch().await.unwrap();
    let files = files_below(&env.file("a-cache"));
    let pack = files.iter().find(|file| file.extension() == Some("pack".as_ref())).unwrap();
    let mut bytes = fs::read(pack).unwrap();
    let in_large_file = bytes.len() / 2;
    bytes[in_large_file] ^= 0xff;
    fs::remove_file(pack).unwrap();
    fs::write(pack, bytes).unwrap();
    (id, large)
}

#[tokio::test]
async fn the_read_that_meets_damage_repairs_it_also_in_an_earlier_commit() {
    for is_tip in [true, false] {
        let env = TestEnv::new();
        let (id, large) = with_a_damaged_large_file(&env).await;
        if !is_tip {
            env.origin.commit_and_push("Small", &[("large", "small")]);
        }
        let repository = env.repository("a");
        repository.fetch().await.unwrap();
        let commit = repository.commit(&id).await.unwrap();
        assert!(commit.files.read(&path("large")).unwrap() == large.as_bytes(), "{is_tip}");
    }
}

#[tokio::test]
async fn a_fetch_reads_no_large_file_until_a_read_finds_it_damaged() {
    let (env, away) = (TestEnv::new(), TempDir::new().unwrap());
    let (_, large) = with_a_damaged_large_file(&env).await;
    let commit = env.repository("a").fetch().await.unwrap();
    assert_eq!(orb_yml(&commit), b"one");
    fs::rename(env.origin.bare(), away.path().join("remote")).unwrap();
    refused(commit.files.read(&path("large")), "the next fetch repairs it");
    drop(commit);

    fs::rename(away.path().join("remote"), env.origin.bare()).unwrap();
    let repaired = env.repository("a").fetch().await.unwrap();
    fs::remove_dir_all(env.origin.bare()).unwrap();
    assert!(repaired.files.read(&path("large")).unwrap() == large.as_bytes());
}

#[tokio::test]
async fn a_write_succeeds_after_the_cache_is_deleted() {
    let env = TestEnv::new();
    let state = env.state("a").await;
    state.change("Pin one", pin("one", "k")).await.unwrap();
    fs::remove_dir_all(env.file("a-cache")).unwrap();
    state.change("Pin two", pin("two", "k")).await.unwrap();
    assert_eq!(env.state_log(), ["Pin one", "Pin two"]);
}

#[tokio::test]
async fn several_users_can_fill_one_cache_at_once() {
    let env = TestEnv::new();
    let repositories: Vec<_> = (0..6).map(|_| env.repository("shared")).collect();
    for round in 0..3 {
        let id = env.origin.commit_and_push("Next", &[("orb.yml", &round.to_string())]);
        let spawn_fetch = |repository: Repository| tokio::spawn(async move { repository.fetch().await });
        for fetched in repositories.iter().cloned().map(spawn_fetch).collect::<Vec<_>>() {
            assert_eq!(fetched.await.unwrap().unwrap().id, id);
        }
    }
}

#[tokio::test]
async fn compacting_keeps_a_commit_that_was_force_pushed_away() {
    let env = TestEnv::new();
    let repository = env.repository("a");
    env.origin.commit_and_push("Dropped", &[("orb.yml", "dropped")]);
    let dropped = repository.fetch().await.unwrap();
    env.git(&["update-ref", "refs/heads/main", "main^"]);
    env.fetch_until_compacted(&repository).await;
    assert_eq!(orb_yml(&dropped), b"dropped");
    assert_eq!(orb_yml(&env.repository("a").commit(&dropped.id).await.unwrap()), b"dropped");
    refused(repository.commit(&"1".repeat(40)).await, "is not in the cache");
}

#[tokio::test]
async fn damage_that_only_compacting_meets_is_repaired() {
    let env = TestEnv::new();
    with_a_damaged_large_file(&env).await;
    let repository = env.repository("a");
    env.fetch_until_compacted(&repository).await;
}

#[tokio::test]
async fn a_path_that_hangs_is_given_up_without_a_thread_for_each_try() {
    let env = TestEnv::new();
    let repository = env.repository("a");
    let state = StateBranch::open(&repository, &prod(), StateOptions::default()).await.unwrap();
    let usual = std::mem::replace(&mut *repository.remote().deadline.lock(), Duration::from_millis(300));
    let fifo = env.origin.bare().join("packed-refs");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    refused(state.change("Pin", pin("h", "k")).await, "did not answer within");
    for _ in 0..20 {
        refused(repository.fetch().await, "did not answer within");
    }
    assert!(repository.remote().disk.abandoned_threads() < 6);

    fs::remove_file(fifo).unwrap();
    eventually("the path is tried again", async || repository.fetch().await.is_ok()).await;
    *repository.remote().deadline.lock() = usual;
    assert_eq!(env.git(&["branch", "--list", STATE]), "");
}

#[tokio::test]
async fn a_checkout_that_hangs_is_given_up() {
    let env = TestEnv::new();
    let repository = Repository::open(env.options("a", env.origin.work())).unwrap();
    let tip = repository.fetch().await.unwrap();
    *repository.remote().deadline.lock() = Duration::from_millis(300);
    git(&env.origin.work(), &["pack-refs", "--all"]);
    let fifo = env.origin.work().join(".git/packed-refs");
    fs::remove_file(&fifo).unwrap();
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    refused(repository.require_head_at(&tip).await, "did not answer within");
    refused(repository.uncommitted().await, "did not answer within");
}
