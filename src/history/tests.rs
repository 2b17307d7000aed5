//! Logs that are written out here, against a branch whose commits are named by letters.

use std::convert::Infallible;
use std::sync::Arc;

use orbiter_engine::report::Report;
use orbiter_repo::StateCommit;
use orbiter_testkit::hostile::{self, for_all};
use serde_json::{Value, json};

use super::blame::{Candidate, Commits, Request};
use super::*;

/// Oldest first, each commit with the path, target and action that it asks for.
struct Branch(Vec<(&'static str, [&'static str; 3])>);

impl Commits for Branch {
    fn candidates(&mut self, settled_at: Option<&str>, in_force: &str) -> anyhow::Result<Vec<Candidate>> {
        let range =
            self.0.iter().rev().skip_while(|(id, _)| *id != in_force).take_while(|(id, _)| Some(*id) != settled_at);
        let candidate = |(id, request): &(&str, [&str; 3])| {
            let [path, target, action] = request.map(str::to_owned);
            Candidate { commit: self.summary(id), requests: Some(Arc::new(vec![Request { path, target, action }])) }
        };
        Ok(range.map(candidate).collect())
    }

    fn summary(&self, id: &str) -> CommitSummary {
        CommitSummary { id: id.to_owned(), ..CommitSummary::default() }
    }
}

fn branch() -> Branch {
    Branch(vec![
        ("a", ["orb", "", "add"]),
        ("b", ["providers/dc", "w1", "restart app"]),
        ("c", ["providers/dc", "w1", "write /etc/motd"]),
        ("d", ["clusters/main/workloads/shop", "", "change its input"]),
    ])
}

/// State commits a second apart, oldest first.
#[derive(Default)]
struct Log(Vec<StateCommit>);

impl Log {
    fn write(&mut self, message: &str) -> &mut Self {
        let (before, second) = (self.0.last(), self.0.len().try_into().unwrap());
        let has_lease =
            !message.starts_with("Stop") && (message.starts_with("Start") || before.is_some_and(|it| it.has_lease));
        let (status, at) = (before.and_then(|it| it.status.clone()), Timestamp::from_second(second).unwrap());
        let (id, message) = (second.to_string(), message.to_owned());
        self.0.push(StateCommit { id, at, message, has_lease, status, is_status_new: false });
        self
    }

    fn run(&mut self, commit: &str, lines: &str) -> &mut Self {
        self.write(&format!("Start applying {commit}\n\nCommit: {commit}\n"));
        self.write(&format!("Stop applying {commit}\n\n{lines}\n\nCommit: {commit}\n"))
    }

    /// Gives the last commit a status with these errors, each a target of `providers/dc` and a message.
    fn with_status(&mut self, commit: &str, errors: &[(&str, &str)]) -> &mut Self {
        let state = if errors.is_empty() { "converged" } else { "failed" };
        let path = |target: &str| if target.starts_with("commit") { "orb" } else { "providers/dc" };
        let errors: Vec<Value> = errors
            .iter()
            .map(|(target, text)| json!({"node": path(target), "target": target, "message": text}))
            .collect();
        let entries = json!([{"node": "providers/dc", "kind": "StaticProvider", "state": state, "summary": ""}]);
        let report = json!({"commit": commit, "state": state, "errors": errors, "nodes": entries});
        let last = self.0.last_mut().unwrap();
        (last.status, last.is_status_new) = (Some(Arc::new(serde_json::from_value::<Report>(report).unwrap())), true);
        self
    }

    /// Gives each error of the last status this code.
    fn with_code(&mut self, code: &str) {
        let status = Arc::make_mut(self.0.last_mut().unwrap().status.as_mut().unwrap());
        status.errors.iter_mut().for_each(|error| error.code = code.to_owned());
    }

    fn converged() -> Self {
        let mut log = Self::default();
        log.write("Record a as converged").with_status("a", &[]);
        log
    }

    /// One line for each entry, newest first.
    fn show(self, subject: Option<&str>) -> Vec<String> {
        let Ok(scan) = Scan::run(self.0.into_iter().rev().map(Ok::<_, Infallible>), &Query::of(subject));
        let line = |entry: HistoryEntry| {
            let event = |it: &HistoryEvent| {
                let cause = it.cause.as_ref().map(|cause| format!(" [{cause}]")).unwrap_or_default();
                format!("{}: {} {:?} x{}{cause}", it.targets.join(","), it.actions.join(", "), it.outcome, it.times)
            };
            let who = entry.commit.map(|commit| commit.id).or(entry.by).unwrap_or_default();
            let events: Vec<_> = entry.events.iter().map(event).collect();
            format!("{:?} {who} {:?}: {}", entry.kind, entry.outcome, events.join("; "))
        };
        entries::build(scan, &mut branch()).unwrap().into_iter().map(line).collect()
    }
}

#[test]
fn a_step_is_filed_under_the_commit_that_asked_for_it_even_in_the_messages_of_the_first_release() {
    let mut log = Log::converged();
    log.run("d", "done: providers/dc w1: write /etc/motd\ndone: providers/dc w1: restart app").with_status("d", &[]);
    let expected = [
        "Commit b Converged: w1: restart app Done x1",
        "Commit c Converged: w1: write /etc/motd Done x1",
        "Commit d Converged: ",
        "Commit a Converged: ",
    ];
    assert_eq!(log.show(None), expected);
}

#[test]
fn a_verdict_stands_between_the_steps_of_its_own_second() {
    let (mut log, ended) = (Log::converged(), "  ended: 1970-01-01T00:00:02Z under c");
    log.write("Start applying c\n\nplanned: providers/dc w1: write /etc/motd\n\nCommit: c\n");
    let verdict = "proven: providers/dc w1: /etc/motd\nplanned: providers/dc w1: restart app";
    log.write(&format!("Start applying c\n\n{verdict}\n\nCommit: c\n"));
    let steps = format!("done: providers/dc w1: write /etc/motd\n{ended}\ndone: providers/dc w1: restart app\n{ended}");
    log.write(&format!("Stop applying c\n\n{steps}\n\nCommit: c\n")).with_status("c", &[]);
    log.0[0].status = Log::default().write("Record b as converged").with_status("b", &[]).0[0].status.clone();
    let expected = "w1: write /etc/motd Done x1; w1: try /etc/motd Proven x1; w1: restart app Done x1";
    assert_eq!(log.show(None)[0], format!("Commit c Converged: {expected}"));
}

#[test]
fn drift_names_its_field_and_is_not_blamed_on_a_commit_that_came_with_it() {
    let mut log = Log::converged();
    log.run("c", "done: providers/dc w1: write /etc/motd\n  differed: content").with_status("c", &[]);
    for _ in 0..3 {
        log.run("c", "done: providers/dc w1: write /etc/motd\n  differed: content");
    }
    let repairs = "done: providers/dc w1: set vm.swappiness\n  differed: value\n\
                   done: clusters/main/workloads/shop: repair Deployment shop/web\n  differed: spec.replicas";
    log.run("d", repairs).with_status("d", &[]);
    let expected = [
        "Drift  Done: : repair Deployment shop/web (spec.replicas) Done x1",
        "Drift  Done: w1: set vm.swappiness (value) Done x1",
        "Commit d Converged: ",
        "Drift  Done: w1: write /etc/motd (content) Done x3",
        "Commit c Converged: w1: write /etc/motd Done x1",
    ];
    assert_eq!(log.show(None)[..5], expected);
}

#[test]
fn retries_of_one_error_are_one_event_with_its_cause_across_later_commits() {
    let (mut log, failed) = (Log::converged(), "failed: providers/dc w1: restart app");
    log.run("b", &[failed; 3].join("\n")).with_status("b", &[("w1", "restart app: exit status 1")]);
    log.run("d", failed).with_status("d", &[("w1", "restart app: exit status 2")]);
    assert_eq!(log.show(Some("w1")), ["Commit b Failed: w1: restart app Failed x4 [exit status 2]"]);
}

#[test]
fn a_failed_trial_fails_its_commit_though_its_undo_succeeds() {
    let mut log = Log::converged();
    log.run("b", "done: providers/dc w1: restart app");
    log.write("Start applying b\n\nrejected: providers/dc w1: app\n  cause: app is down\n\nCommit: b");
    log.write("Stop applying b\n\ndone: providers/dc w1: undo the failed change\n\nCommit: b");
    let events = "w1: restart app Done x1; w1: try app Failed x1 [app is down]; w1: undo the failed change Done x1";
    assert_eq!(log.show(Some("dc")), [format!("Commit b Failed: {events}")]);
}

#[test]
fn a_host_that_flaps_is_one_entry_and_a_refused_commit_is_named() {
    let mut log = Log::converged();
    for port in [1, 2] {
        log.write("Record a as failed").with_status("a", &[("w2", &format!("no answer on port {port}"))]);
        log.write("Record a as converged").with_status("a", &[]);
    }
    log.write("Record a as failed").with_status("a", &[("commit e", "not applied: a typo")]);
    let expected = [
        "Commit e Refused: commit e:  Failed x1 [not applied: a typo]",
        "Error  Failed: w2:  Failed x2 [no answer on port 2]",
    ];
    assert_eq!(log.show(None)[..2], expected);
}

#[test]
fn the_error_of_a_trial_and_a_refusal_are_known_by_their_codes() {
    let mut log = Log::converged();
    log.run("b", "done: providers/dc w1: restart app");
    log.write("Start applying b\n\nrejected: providers/dc w1: app\n  cause: app is down\n\nCommit: b");
    log.write("Stop applying b\n\nCommit: b");
    log.with_status("b", &[("w1", "other words: it was undone")]).with_code("trial-failed");
    let events = "w1: restart app Done x1; w1: try app Failed x1 [it was undone]";
    assert_eq!(log.show(Some("w1")), [format!("Commit b Failed: {events}")]);

    for (code, start) in [("commit-refused", "Commit e Refused"), ("repository-failed", "Error  Failed")] {
        let mut log = Log::converged();
        log.write("Record a as failed").with_status("a", &[("commit e", "a typo")]).with_code(code);
        assert_eq!(log.show(None)[0], format!("{start}: commit e:  Failed x1 [a typo]"));
    }
}

#[test]
fn commands_name_who_ran_them_and_a_step_without_an_end_says_so() {
    let mut log = Log::converged();
    log.write("Pause orb\n\nBy ana@b.").write("Resume w2\n\nBy ben@b.");
    log.write("Stop a command on clusters/main at a\n\ndone: clusters/main w1: restore etcd\nBy cy@b.\n\nCommit: a");
    log.write("Start applying b\n\nplanned: providers/dc w1: restart app\n\nCommit: b").run("b", "");
    log.write("Start applying c\n\nplanned: providers/dc w1: write /etc/motd\n\nCommit: c");
    log.write("Note an access\n\naccessed: providers/dc w1: open a shell\nBy di@b.");
    let expected = [
        "Access di@b Done: w1: open a shell Done x1",
        "Commit c Running: w1: write /etc/motd Running x1",
        "Commit b Unfinished: w1: restart app Unfinished x1",
        "Command cy@b Done: w1: restore etcd Done x1",
        "Pause ana@b Done: : pause Done x1",
    ];
    assert_eq!(log.show(Some("w1")), expected);
}

#[test]
fn no_more_of_a_long_log_is_read_than_of_a_short_one() {
    for subject in [None, Some("w9")] {
        let mut log = Log::converged();
        (0..2000).for_each(|_| _ = log.run("a", "failed: providers/dc w1: restart app"));
        let mut commits = log.0.into_iter().rev().map(Ok::<_, Infallible>);
        let Ok(scan) = Scan::run(&mut commits, &Query::of(subject));
        assert!(!scan.is_complete && commits.len() > 3600, "{}", commits.len());
    }
}

#[test]
fn any_message_can_be_read() {
    for_all(48, hostile::text(), |text| {
        let mut log = Log::converged();
        log.write(&text).write(&format!("Pause {text}"));
        log.run("b", &format!("  ended: {text}\ndone: {text}: {text}\n  more: {text}\n  ended: {text} under {text}"));
        assert!(log.show(None).iter().any(|line| line.starts_with("Commit a Converged")));
    });
}
