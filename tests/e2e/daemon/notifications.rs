//! Each change of state is told once, and nothing else is.

use std::process::Command;

use orbiter_testkit::Machines;

use super::receivers::{HOOK, Receivers, TOKEN};
use super::support::{EMPTY, Site, app, motd, tree};

fn with_slack(site: &Site, bastion: &str, fake: &Receivers) -> Command {
    let mut command = site.prepare(bastion);
    command.env("ORBITER_SLACK_URL", format!("{}{HOOK}", fake.url));
    command
}

fn with_forge(site: &Site, kind: &str, fake: &Receivers) -> Command {
    let mut command = site.prepare(kind);
    command.args(["--forge", kind, "--forge-project", "acme/fleet", "--forge-api", &format!("{}/{kind}", fake.url)]);
    command.env("ORBITER_FORGE_TOKEN", TOKEN);
    command
}

#[test]
fn two_daemons_and_a_restart_tell_and_record_each_change_once() {
    let (site, fake) = (Site::new(EMPTY), Receivers::start());
    fake.kept().outage = 1;
    let daemons = ["one", "other"].map(|bastion| site.launch(&mut with_slack(&site, bastion, &fake)));
    let expect_messages = |count| {
        daemons[0].wait_for("a message", || fake.kept().messages.len() >= count);
        daemons.iter().for_each(|daemon| daemon.pass_rounds(2));
        assert_eq!(fake.kept().messages.len(), count);
    };
    expect_messages(1);
    let broken = site.push_tree(&format!("{EMPTY}\"<!channel> & `*x*`\": 1\n"));
    expect_messages(2);
    site.write("orb.yml", EMPTY);
    let fix = site.commit("Mend <https://example.org|it>");
    site.push();
    expect_messages(3);
    assert_eq!(site.audit_trail().matches("Record ").count(), 3, "{}", site.audit_trail());

    assert!(daemons.into_iter().all(|daemon| !daemon.stop().contains(HOOK)));
    site.launch(&mut with_slack(&site, "one", &fake)).pass_rounds(2);
    let messages = &fake.kept().messages;
    assert!(messages[1].contains("*failed*") && messages[1].contains(&broken[..7]), "{messages:#?}");
    assert!(messages[1].contains("&lt;!channel&gt; &amp; '*x*'") && !messages[1].contains('<'), "{messages:#?}");
    assert_eq!(messages[2..], [format!("`test`: *converged* at {fix:.7} `Mend &lt;https://example.org|it&gt;`")]);
}

#[test]
fn each_forge_gets_the_fate_of_each_commit() {
    let machines = Machines::boot(1);
    let site = Site::new(&tree(&machines, motd("start")));
    site.takeoff().exits(0);
    for (kind, failure, overtaken) in
        [("github", "failure", "error"), ("gitlab", "failed", "canceled"), ("gitea", "failure", "error")]
    {
        let fake = Receivers::start();
        machines.write("m1", "/etc/orbiter/paused", "");
        let held = site.push_tree(&tree(&machines, motd("held")));
        let daemon = site.launch(&mut with_forge(&site, kind, &fake));
        let expect = |commit: &str, states: &[&str]| {
            let kept = || fake.kept().statuses.get(commit).cloned().unwrap_or_default();
            daemon.wait_for("a commit status", || kept().len() >= states.len());
            let told: Vec<_> = kept().iter().map(|line| line.split(':').next().unwrap().to_owned()).collect();
            assert_eq!(told, states.iter().map(|state| format!("orbiter/test {state}")).collect::<Vec<_>>(), "{kind}");
        };
        expect(&held, &["pending"]);
        let broken = site.push_tree(&format!("{EMPTY}{}: 1\n", "é🚀".repeat(100)));
        expect(&broken, &[failure]);
        let good = site.push_tree(&tree(&machines, motd(kind)));
        expect(&good, &["pending"]);
        machines.run("m1", "rm /etc/orbiter/paused");
        expect(&good, &["pending", "success"]);
        expect(&held, &["pending", overtaken]);
        assert_eq!(daemon.metric("orbiter_notifications_failed_total"), 0.0);
        assert!(!daemon.stop().contains(TOKEN));
    }
}

#[test]
fn a_receiver_that_hangs_or_refuses_holds_up_nothing() {
    let (site, fake) = (Site::new(EMPTY), Receivers::start());
    fake.kept().hangs = true;
    let mut command = with_forge(&site, "github", &fake);
    command.env("ORBITER_FORGE_TOKEN", "revoked").env("ORBITER_SLACK_URL", format!("{}{HOOK}", fake.url));
    let daemon = site.launch(&mut command);
    daemon.wait_for("the first message", || fake.kept().hung == 1);
    for _ in 0..3 {
        daemon.wait_for_state("converged", &site.push_tree(EMPTY));
    }
    daemon.wait_until_it_says("cannot notify the commit status API: it answers 401");
    daemon.wait_for("the count", || daemon.metric("orbiter_notifications_failed_total") == 4.0);
    daemon.stop();
}

#[test]
fn a_flapping_host_floods_neither_the_log_nor_the_channel() {
    let (machines, fake) = (Machines::boot(1), Receivers::start());
    let site = Site::new(&tree(&machines, app("true")));
    let daemon = site.launch(with_slack(&site, "bastion", &fake).env("ORBITER_INTERVAL", "100ms"));
    let commit = site.push();
    daemon.wait_for_state("converged", &commit);
    daemon.pass_rounds(1);
    let before = site.audit_trail().matches("Record ").count();

    for _ in 0..8 {
        machines.run("m1", "touch /run/sick");
        daemon.wait_for("the outage", || matches!(daemon.status()["state"].as_str(), Some("blocked" | "degraded")));
        machines.run("m1", "rm /run/sick");
        daemon.wait_for_state("converged", &commit);
    }
    assert_eq!((site.audit_trail().matches("Record ").count() - before, fake.kept().messages.len()), (5, 6));
    assert_ne!(site.run(&["status", "--json"]).json()["state"], "converged", "only the way back to green may wait");

    site.push_tree(&tree(&machines, app("true")));
    daemon.wait_for("the news of a push, damped or not", || fake.kept().messages.len() == 7);
}
