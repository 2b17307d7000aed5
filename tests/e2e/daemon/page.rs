//! The status page in Chromium.

use std::collections::BTreeSet;
use std::path::Path;

use orbiter_testkit::Machines;
use orbiter_testkit::hostile::{self, for_all};
use orbiter_testkit::project::holds_within;
use serde_json::{Value, json};

use super::browser::Browser;
use super::support::{DEADLINE, EMPTY, Repo, SLOW, app, tree};

const HOSTILE: &str = "<img src=x onerror=document.title='owned'><script>document.title='owned'<\\script>";

/// Checks the width of each layout, and returns the background colours. With `SCREENSHOTS` set, it also saves a
/// screenshot of each under target/tmp.
fn check_every_layout(browser: &Browser, name: &str) -> BTreeSet<String> {
    let layouts = [(1200, "light"), (1200, "dark"), (380, "light"), (380, "dark")].into_iter();
    let check = |(width, scheme)| {
        browser.emulate(width, scheme);
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), width, "it scrolls sideways");
        if std::env::var_os("SCREENSHOTS").is_some() {
            let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{width}-{scheme}.png"));
            std::fs::write(file, browser.screenshot()).unwrap();
        }
        browser.evaluate("getComputedStyle(document.body).backgroundColor").to_string()
    };
    layouts.map(check).collect()
}

#[test]
fn it_follows_the_daemon_live_and_hostile_text_stays_text() {
    let machines = Machines::boot(2);
    machines.run("m1", "rm /etc/os-release; sed /^PRETTY/d /usr/lib/os-release >/etc/os-release");
    machines.run("m1", "echo \"PRETTY_NAME='\\\"><img src=x>'\" >>/etc/os-release");
    let repo = Repo::new(&tree(&machines, app("true")));
    let daemon = repo.launch(repo.prepare("bastion").envs(SLOW).env("ORBITER_STATUS_TOKEN", "the-token"));
    let browser = Browser::start(&repo);
    browser.open(&daemon.url.replace("//", "//anyone:the-token@"));
    let wait_for =
        |id: &str, words: &str| daemon.wait_for(&format!("{words} in #{id}"), || browser.text(id).contains(words));
    wait_for("state", "converged");
    wait_for("tree", "providers/dcStaticProvider2 machines");
    wait_for("machines", &machines.address("m2").to_string());

    machines.write("m1", "/run/hold", "");
    let (mut pool, path) = (app("echo new"), format!("/etc/{HOSTILE}"));
    pool["host"]["files"][&path] = json!({"content": "x"});
    pool["host"]["services"]["app"]["restartOn"] = json!(["/etc/app.sh", path]);
    repo.write("orb.yml", tree(&machines, pool));
    let commit = repo.commit(HOSTILE);
    repo.push();
    wait_for("commit", &format!("{commit:.7}{HOSTILE}"));
    daemon.wait_for("the restart", || machines.run("m1", "systemctl show -P SubState app") == "start-pre\n");
    repo.push_tree(&format!("{EMPTY}{}: 1\n", json!(format!("{HOSTILE}{}", "w".repeat(300)))));
    for id in ["running", "waiting", "pending", "trials", "causes", "history"] {
        wait_for(id, "<img src=x onerror=document.title='owned'><script>");
    }
    assert!(browser.evaluate("document.querySelector('.machine').title").as_str().unwrap().contains("><img src=x>"));
    let title_and_elements = browser.evaluate("[document.title, document.querySelectorAll('img, script').length]");
    assert_eq!(title_and_elements, json!(["failed · test", 3]));
    let outside =
        "performance.getEntriesByType('resource').filter((it) => new URL(it.name).host !== location.host).length";
    assert_eq!((browser.evaluate(outside), browser.console_errors()), (json!(0), json!([])));
    assert_eq!(check_every_layout(&browser, "hostile").len(), 2);

    browser.evaluate("document.querySelector('.machine a').click()");
    wait_for("subject", &format!("Last changed by{commit:.7}{HOSTILE}"));
    wait_for("pending", "+ echo new");
    assert!(!browser.text("history").contains("m2") && browser.text("machines").is_empty());
    assert_eq!(browser.console_errors(), json!([]));

    let is_offline = || browser.evaluate("document.getElementById('offline').checkVisibility()") == true;
    assert!(!is_offline());
    drop(daemon);
    assert!(holds_within(DEADLINE, is_offline));
    assert_eq!(browser.text("state"), "unknown");
}

/// What the daemon would serve as the page and as the history if every name and message were `text`.
fn page_data(text: &str) -> [Value; 2] {
    let at = "2026-01-01T00:00:00Z";
    let commit = |id| json!({"id": id, "subject": text, "author": text, "email": text, "time": at});
    let mut line = json!({"state": "failed", "outcome": "failed", "impact": "safe", "times": 2});
    let texts = "node target message reason text progress summary kind name provider pool address os evidence change \
                 machine detail subject code nextStep action diff cause by cluster role version health";
    texts.split(' ').for_each(|key| line[key] = json!(text));
    ["then", "targets", "actions", "problems"].into_iter().for_each(|key| line[key] = json!([text]));
    ["since", "at", "first", "last"].into_iter().for_each(|key| line[key] = json!(at));
    (line["node"], line["diff"]) = (json!("a/node"), json!(format!(" {}", text.replace('\n', ""))));
    let (mut outage, mut cause, mut entry, lines) = (line.clone(), line.clone(), line.clone(), json!([line]));
    (outage["degraded"], cause["chain"], cause["affects"]) = (true.into(), lines.clone(), lines.clone());
    (entry["events"], entry["commit"]) = (lines.clone(), commit("c"));
    let report = json!({
        "state": "failed", "errors": lines, "waiting": [line, outage], "notices": lines, "nodes": lines, "trials": lines,
        "causes": [cause],
    });
    let page = json!({
        "orb": text, "repository": text, "branch": text, "holder": text, "commit": commit("a"), "tip": commit("b"),
        "report": report, "running": lines, "machines": lines, "pending": {"changes": lines, "omitted": 0},
    });
    [page, json!({"entries": [entry], "lastChange": commit("d"), "isComplete": true})]
}

#[test]
fn any_text_in_any_field_is_shown_as_it_is() {
    const PLAIN: &str = "plain-words";
    let repo = Repo::new(EMPTY);
    let daemon = repo.daemon();
    let browser = Browser::start(&repo);
    browser.open(&daemon.url);
    daemon.wait_for("the page", || browser.text("state").contains("converged"));
    let after_showing = |text: &str, subject: &Value, expression: &str| {
        let [page, past] = page_data(text);
        browser.evaluate(&format!("show({page}, {subject}, {past}), {expression}"))
    };
    // Lists each element of each view with its attribute names and its own text, except the ages and short hashes.
    let elements = |text: &str| {
        let list = "[...document.body.querySelectorAll(':not(time, .hash, .diff *)')].map((it) => [it.tagName, \
            ...it.getAttributeNames(), it.title, ...[...it.childNodes].map((child) => child.nodeValue)].join(' '))";
        let views = [json!({}), json!({"machine": text}), json!({"node": "a/node"})];
        views.map(|view| serde_json::from_value::<Vec<String>>(after_showing(text, &view, list)).unwrap()).concat()
    };
    let plain = elements(PLAIN);
    assert!(plain.concat().matches(PLAIN).count() > 100, "{plain:?}");
    let logs =
        "[...document.querySelectorAll('#causes pre, #errors pre, #notices pre, .diff')].map((it) => it.textContent)";
    let shown = after_showing(HOSTILE, &json!({"machine": HOSTILE}), logs);
    assert_eq!(shown, json!([HOSTILE, HOSTILE, HOSTILE, format!(" {HOSTILE}"), HOSTILE]));
    for_all(24, hostile::text(), |text| {
        let text = format!("{text}<i>");
        assert_eq!(elements(&text), plain.iter().map(|line| line.replace(PLAIN, &text)).collect::<Vec<_>>());
    });
}

/// With `SCREENSHOTS` set, this test also takes the screenshot for the docs.
#[test]
fn it_shows_a_rollout_under_way() {
    let machines = Machines::boot(6);
    let fleet = |script: &str| {
        let pool = |mut pool: Value, prefix: &str, names: &[&str]| {
            let listed = |(index, name): (usize, &&str)| json!({"name": format!("{prefix}{}", index + 1), "address": machines.address(name)});
            pool["machines"] = names.iter().enumerate().map(listed).collect();
            machines.static_provider(json!({prefix: pool}))
        };
        let providers = json!({"dc": pool(app(script), "web", &["m1", "m2", "m3", "m4"]), "edge": pool(json!({}), "proxy", &["m5", "m6"])});
        json!({"kind": "Orb", "name": "prod", "providers": providers}).to_string()
    };
    let repo = Repo::new(&fleet("true"));
    repo.git(&["commit", "--quiet", "--amend", "--message", "Add the edge proxies"]);
    let first = repo.push();
    repo.takeoff().exits(0);
    let server = super::remotes::Server::https(&repo);
    let daemon = repo.launch(server.prepare(&repo).envs(SLOW));
    let browser = Browser::start(&repo);
    browser.open(&daemon.url);
    daemon.wait_for_state("converged", &first);
    machines.run("m6", "mkdir /etc/orbiter; touch /etc/orbiter/paused");

    // The order of the machines depends on when their probes answer, so each is held until the test has seen it.
    let machine_of = |name: &str| name.replace("web", "m");
    let mut idle = vec!["web1", "web2", "web3", "web4"];
    for name in &idle {
        machines.write(&machine_of(name), "/run/hold", "");
    }
    repo.write("orb.yml", fleet("echo new"));
    repo.commit("Raise the app's connection limit");
    repo.push();
    let mut next_to_run = || {
        let mut position = None;
        daemon.wait_for("the next machine", || {
            let running = browser.text("running");
            position = idle.iter().position(|name| running.contains(name));
            position.is_some()
        });
        idle.remove(position.expect("a machine is running"))
    };
    let tried = next_to_run();
    machines.run(&machine_of(tried), "rm /run/hold");
    let second = next_to_run();
    let waits_for_second = format!("waits for {second}");
    daemon.wait_for("the waits", || browser.text("waiting").matches(&waits_for_second).count() == 2);
    let pending = browser.text("pending");
    assert!([second, idle[0], idle[1]].iter().all(|name| pending.contains(name)), "{pending}");
    let done = format!("{tried}write /etc/app.sh, restart app");
    daemon.wait_for("the history", || browser.text("history").contains(&done));
    assert!(browser.text("trials").contains(&format!("/etc/app.sh on {tried}")), "{}", browser.text("trials"));
    assert!(browser.text("machines").contains("proxy2paused"));
    daemon.pass_rounds(1);
    assert_eq!(daemon.status()["state"], "pending", "a restart that is under way is no outage");
    check_every_layout(&browser, "rollout");

    machines.run(&machine_of(idle[1]), "touch /run/sick");
    daemon.wait_for("the cause", || browser.text("causes").contains("check-fails"));
    assert!(browser.evaluate("document.querySelector('main > :not([hidden])').id") == "causes");
    check_every_layout(&browser, "broken");
    browser.evaluate("document.querySelector('#causes a').click()");
    daemon.wait_for("the machine's view", || browser.text("subject").contains("Last changed by"));
    assert!(browser.text("causes").contains(idle[1]) && !browser.text("pending").contains(idle[0]));
    check_every_layout(&browser, "machine");
}
