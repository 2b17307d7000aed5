//! The state branch's past: notes, reading the log, and a history that is long.

use orbiter_testkit::project::finish;

use super::*;

fn subjects(repository: &Repository, state: &StateBranch) -> Result<Vec<String>, RepoError> {
    let log = repository.state_log(&state.tip().unwrap())?;
    log.map(|commit| Ok(commit?.message.trim().to_owned())).collect()
}

#[tokio::test]
async fn a_note_disturbs_neither_the_holder_of_the_lease_nor_a_writer_that_is_about_to_take_it() {
    let env = TestEnv::new();
    let (daemon, person) = (env.state("a").await, env.repository("b"));
    person.add_state_note(&prod(), "Too early".into()).await.unwrap();
    assert_eq!(env.git(&["branch", "--list", STATE]), "");

    daemon.change("Store", store_ca("ca-noted")).await.unwrap();
    daemon.refresh().await.unwrap();
    person.add_state_note(&prod(), "Before".into()).await.unwrap();
    assert_eq!(daemon.acquire("Start", nothing()).await.unwrap(), Acquired::Held);
    let lease = daemon.lease_number();
    person.add_state_note(&prod(), "During".into()).await.unwrap();
    daemon.change("Pin", pin("h", "k")).await.unwrap();
    assert!(!daemon.refresh().await.unwrap());
    assert_eq!(daemon.lease_number(), lease);
    daemon.release("Stop", nothing()).await.unwrap();
    person.add_state_note(&prod(), "After".into()).await.unwrap();
    assert!(!daemon.refresh().await.unwrap());

    assert_eq!(env.state_log(), ["Store", "Before", "Start", "During", "Pin", "Stop", "After"]);
    assert_eq!(env.git(&["diff", "--name-only", &format!("{STATE}^"), STATE]), "");
}

#[tokio::test]
async fn only_the_log_reads_old_commits_and_damage_that_it_finds_is_repaired() {
    let env = TestEnv::new();
    let state = env.state("a").await;
    for number in 0..12 {
        state.change(&number.to_string(), pin("h", &number.to_string())).await.unwrap();
    }
    state.refresh().await.unwrap();
    let oldest = env.git(&["rev-parse", &format!("{STATE}~11")]);
    let file = files_below(&env.file("a-cache")).into_iter().find(|file| file.ends_with(&oldest[2..])).unwrap();
    fs::remove_file(file).unwrap();

    let (state, repository) = (env.state("a").await, env.repository("a"));
    refused(subjects(&repository, &state), "run this again, which repairs it");
    assert_eq!(subjects(&repository, &env.state("a").await).unwrap().len(), 12);
}

#[tokio::test]
async fn a_long_history_is_packed_once_and_stays_whole() {
    let env = TestEnv::new();
    env.state("a").await.change("Pin", pin("h", "k")).await.unwrap();
    let commit = |number: usize| {
        let from = if number == 0 { format!("from {}\n", env.state_tip()) } else { String::new() };
        let committer = format!("committer Orbiter <o@example.org> {} +0000", 1_700_000_000 + number);
        format!("commit refs/heads/{STATE}\n{committer}\ndata 4\nNote\n{from}\n")
    };
    let mut import = Command::new("git");
    import.args(["fast-import", "--quiet"]).current_dir(env.origin.bare());
    finish(&mut import, (0..4100).map(commit).collect::<String>().as_bytes()).exits(0);

    let (state, repository) = (env.state("b").await, env.repository("b"));
    let with_extension = |extension: &str| {
        let files = files_below(&env.file("b-cache")).into_iter();
        files.filter(|file| file.extension() == Some(extension.as_ref())).collect::<Vec<_>>()
    };
    let kept = with_extension("keep");
    assert_eq!(kept.len(), 1);
    state.change("Pin again", pin("h", "other")).await.unwrap();
    env.fetch_until_compacted(&repository).await;
    assert_eq!(with_extension("keep"), kept);
    git(kept[0].ancestors().nth(3).unwrap(), &["fsck", "--no-dangling"]);
    assert_eq!(subjects(&repository, &state).unwrap().len(), 4102);
}
