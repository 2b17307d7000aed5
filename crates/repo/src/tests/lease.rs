//! Taking, renewing and losing the lease.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::*;

/// A holder loses its lease if a renewal takes half of the term, so this must allow for a busy disk.
pub const TERM: Duration = Duration::from_secs(6);
const LONG_TERM: Duration = Duration::from_mins(10);

async fn with_term(env: &TestEnv, bastion: &str, lease_term: Duration) -> StateBranch {
    env.try_state(bastion, StateOptions { lease_term, ..StateOptions::default() }).await.unwrap()
}

async fn new_holder(env: &TestEnv, term: Duration) -> StateBranch {
    let holder = with_term(env, "holder", term).await;
    assert_eq!(holder.acquire("Start", nothing()).await.unwrap(), Acquired::Held);
    holder
}

async fn attempt(state: &StateBranch) -> Acquired {
    state.refresh().await.unwrap();
    state.acquire("Take over", nothing()).await.unwrap()
}

pub async fn loss(state: &StateBranch) -> String {
    timeout(Duration::from_secs(60), state.lease_lost()).await.unwrap()
}

async fn is_lost(state: &StateBranch) -> bool {
    timeout(Duration::ZERO, state.lease_lost()).await.is_ok()
}

#[tokio::test]
async fn of_several_contenders_exactly_one_gets_the_lease() {
    let (env, mut attempts) = (TestEnv::new(), Vec::new());
    for bastion in ["a", "b", "c", "d"] {
        let state = env.state(bastion).await;
        attempts.push(async move { state.acquire("Start", nothing()).await.unwrap() });
    }
    let outcomes = tokio::task::JoinSet::from_iter(attempts).join_all().await;
    assert_eq!(outcomes.iter().filter(|outcome| matches!(outcome, Acquired::Taken(_))).count(), 3);
    assert_eq!(env.state_log(), ["Start"]);
}

#[tokio::test]
async fn a_plan_from_before_another_writer_acted_is_stale() {
    let env = TestEnv::new();
    new_holder(&env, LONG_TERM).await.release("End", nothing()).await.unwrap();
    let slow = env.state("slow").await;
    // The other writer leaves the files exactly as they were.
    new_holder(&env, LONG_TERM).await.release("End", nothing()).await.unwrap();
    for _ in 0..2 {
        assert_eq!(slow.acquire("Start", pin("h", "k")).await.unwrap(), Acquired::Stale);
    }
    assert!(slow.refresh().await.unwrap());
    assert_eq!(slow.acquire("Start", nothing()).await.unwrap(), Acquired::Held);
    assert!(slow.stored().host_keys.is_empty());
}

#[tokio::test]
async fn renewals_outlast_the_term_and_a_pause_and_leave_no_trace_in_the_log() {
    let env = TestEnv::new();
    let holder = new_holder(&env, TERM).await;
    let contender = env.state("b").await;
    let mut tips = BTreeSet::new();
    eventually("the lease is renewed", async || {
        assert!(!contender.refresh().await.unwrap(), "a renewal is no change");
        assert!(matches!(contender.acquire("Take over", nothing()).await.unwrap(), Acquired::Taken(_)));
        tips.insert(env.state_tip());
        tips.len() > 5
    })
    .await;
    assert_eq!(env.state_log(), ["Start", "Renew the lease"]);
    contender.change("Pause", pause()).await.unwrap();
    eventually("the holder sees the pause", async || holder.stored().pauses.len() == 1).await;
    assert!(holder.refresh().await.unwrap() && !is_lost(&holder).await);
    holder.release("End", pin("h", "k")).await.unwrap();
    assert_eq!(env.state_log(), ["Start", "Pause", "End"]);
    assert_eq!(attempt(&contender).await, Acquired::Held);
}

#[tokio::test]
async fn a_holder_that_cannot_renew_stops_before_a_contender_starts() {
    let env = TestEnv::new();
    let link = env.file("link.git");
    let repository = Repository::open(env.options("a", format!("file://{}", link.display()))).unwrap();
    symlink(env.origin.bare(), &link).unwrap();
    let options = StateOptions { lease_term: TERM, ..StateOptions::default() };
    let holder = StateBranch::open(&repository, &prod(), options).await.unwrap();
    assert_eq!(holder.acquire("Start", nothing()).await.unwrap(), Acquired::Held);
    fs::remove_file(&link).unwrap();

    let contender = env.state("b").await;
    eventually("the contender has the lease", async || attempt(&contender).await == Acquired::Held).await;
    assert!(is_lost(&holder).await);
    assert!(loss(&holder).await.contains("could not be renewed: cannot reach"));
    symlink(env.origin.bare(), &link).unwrap();
    refused(holder.change("Late", pin("h", "k")).await, "the lease is lost");
    refused(holder.release("End", pin("h", "k")).await, "the lease is lost");
    assert_eq!(env.state_log(), ["Start", "Take over"]);
    assert!(!is_lost(&holder).await, "it holds none any more");
}

#[tokio::test]
async fn a_holder_stops_when_the_branch_is_deleted() {
    let env = TestEnv::new();
    let holder = new_holder(&env, TERM).await;
    env.git(&["branch", "-D", STATE]);
    assert!(loss(&holder).await.contains("was deleted"));
    assert_eq!(env.git(&["branch", "--list", STATE]), "");
}

#[tokio::test]
async fn the_lease_of_a_dead_process_on_this_host_is_taken_at_once() {
    let env = TestEnv::new();
    let _holder = new_holder(&env, LONG_TERM).await;
    let mut lease: serde_json::Value = serde_json::from_str(&env.state_file("lease.json")).unwrap();
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let stat = fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap();
    lease["process"]["pid"] = child.id().into();
    lease["process"]["started"] = stat.split(' ').nth(21).unwrap().parse::<u64>().unwrap().into();
    let record = |lease: &serde_json::Value| env.origin.edit_branch(STATE, &[("lease.json", Some(&lease.to_string()))]);
    record(&lease);
    let contender = env.state("b").await;
    assert!(matches!(attempt(&contender).await, Acquired::Taken(_)));

    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(contender.acquire("Take over", nothing()).await.unwrap(), Acquired::Stale, "it acted during our query");
    for elsewhere in ["bootId", "pidNamespace"] {
        let mut foreign = lease.clone();
        foreign["process"][elsewhere] = "another".into();
        record(&foreign);
        assert!(matches!(attempt(&contender).await, Acquired::Taken(_)), "{elsewhere}");
    }
    record(&lease);
    assert_eq!(attempt(&contender).await, Acquired::Held);

    lease["process"]["pid"] = std::process::id().into();
    lease["process"]["started"] = 1.into();
    record(&lease);
    assert_eq!(attempt(&contender).await, Acquired::Held, "its pid has been used again");
}

#[tokio::test]
async fn each_lease_has_a_higher_number_even_after_a_restore_or_a_wrong_clock() {
    let env = TestEnv::new();
    let take = async || {
        let holder = new_holder(&env, LONG_TERM).await;
        let number = holder.lease_number().unwrap();
        holder.release("End", nothing()).await.unwrap();
        assert_eq!(holder.lease_number(), None);
        number
    };
    let (first, copy) = (take().await, env.state_tip());
    let second = take().await;
    env.git(&["branch", "--force", STATE, &copy]);
    let restored = take().await;
    assert!(first < second && second < restored);

    let ahead = env.state_file("orb.json").replace(&restored.to_string(), &(2 * restored).to_string());
    env.origin.edit_branch(STATE, &[("orb.json", Some(&ahead))]);
    StateBranch::adopt(&env.repository("holder"), &prod(), StateOptions::default()).await.unwrap();
    assert_eq!(take().await, 2 * restored + 1);
}

#[tokio::test]
async fn a_change_that_the_release_of_its_lease_overtakes_is_not_written() {
    let env = TestEnv::new();
    let holder = new_holder(&env, LONG_TERM).await;
    let ((started, has_started), (go_on, may_go_on)) = (oneshot::channel::<()>(), oneshot::channel::<()>());
    let first_call = std::sync::Mutex::new(Some((started, may_go_on)));
    // This change keeps the remote busy, so that the next one is still queued when the lease is released.
    let slow = change(move |_| {
        if let Some((started, may_go_on)) = first_call.lock().unwrap().take() {
            started.send(()).unwrap();
            may_go_on.blocking_recv().unwrap();
        }
    });
    let late = async {
        has_started.await.unwrap();
        let free = async move { go_on.send(()).unwrap() };
        tokio::join!(biased; holder.change("Pin", pin("late", "k")), holder.release("Release", nothing()), free).0
    };
    assert!(tokio::join!(holder.change("Wait", slow), late).1.is_err());
    assert!(env.state("reader").await.stored().host_keys.is_empty());
}

#[tokio::test]
async fn changes_that_arrive_together_share_a_push_which_renews_the_lease() {
    let env = TestEnv::new();
    let holder = new_holder(&env, LONG_TERM).await;
    let lease = env.state_file("lease.json");
    // The other changes arrive while this one is being written.
    let slow = change(|stored| {
        std::thread::sleep(Duration::from_millis(300));
        pin("first", "k")(stored);
    });
    let write = |why: String, update| {
        let holder = holder.clone();
        async move { holder.change(&why, update).await.unwrap() }
    };
    let mut writes = tokio::task::JoinSet::new();
    writes.spawn(write("Pin first".to_owned(), slow));
    for host in 0..20 {
        writes.spawn(write(format!("Pin {host}"), pin(&host.to_string(), "k")));
    }
    writes.spawn(write("Do nothing".to_owned(), nothing()));
    writes.join_all().await;
    assert_eq!(env.state("reader").await.stored().host_keys.len(), 21);
    assert!(env.state_log().len() <= 10, "{:?}", env.state_log());
    let log = env.git(&["log", "--format=%B", STATE]);
    assert_eq!((log.matches("Pin ").count(), log.contains("nothing")), (21, false), "{log}");
    assert_ne!(env.state_file("lease.json"), lease);
}
