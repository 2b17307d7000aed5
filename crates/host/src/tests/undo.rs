//! Failed changes: what is refused before the write, what the host reverts by itself, and what an undo puts back.

use orbiter_engine::disruption::{ChangeFailed, Severity};
use orbiter_engine::model::DesiredUser;
use orbiter_engine::rollback;
use serde_json::json;

use super::packages::{self, package};
use super::services::{app, restarting_app};
use super::*;

const DROP_IN: &str = "/etc/ssh/sshd_config.d/own.conf";

impl Rig {
    fn set_trials(&mut self, phase: Option<&str>, failed: &serde_json::Value) {
        let attempt = json!({"id": "a1", "node": "providers/dc", "changes": [], "isTrial": true, "kind": "inPlace",
            "commit": "", "phase": phase});
        let failed = json!({"id": "a1", "node": "providers/dc", "machine": "m1", "changes": failed, "cause": "",
            "commit": "", "at": self.env.now});
        let attempts = if phase.is_some() { json!({"m1": attempt}) } else { json!({}) };
        let trials = serde_json::from_value(json!({"attempts": attempts, "failed": [failed]})).unwrap();
        Arc::make_mut(&mut self.env.stored).trials = trials;
    }

    /// Runs the plan's steps under one attempt, up to the first that fails. Returns their changes and that error.
    async fn attempt(&mut self, desired: &DesiredHost) -> (serde_json::Value, Result<(), StepError>) {
        self.set_trials(Some("applying"), &json!([]));
        let plan = self.plan(desired).await.plan;
        let changes = json!(plan.pending.iter().map(|(.., change)| change).collect::<Vec<_>>());
        for step in plan.steps {
            let attempt = step.changes().next().map(|_| "a1".to_owned());
            if let Err(error) = (step.work)(steps::context().for_attempt(attempt)).await {
                return (changes, Err(error));
            }
        }
        (changes, Ok(()))
    }

    /// Lets the attempt fail as the engine would. Afterwards the host needs nothing, and still lacks the changes.
    async fn undo(&mut self, desired: &DesiredHost, changes: &serde_json::Value) {
        self.set_trials(Some("undoing"), changes);
        assert_eq!(self.apply(desired).await.unwrap(), ["undo the failed change"]);
        self.set_trials(None, changes);
        let planned = self.plan(desired).await;
        assert_eq!(planned.plan.steps.iter().map(|step| step.summary()).collect::<Vec<_>>(), [""; 0]);
        assert_eq!(json!(planned.plan.pending.iter().map(|(.., change)| change).collect::<Vec<_>>()), *changes);
        assert_eq!(planned.problems, []);
    }

    async fn admits_a_new_login(&self) -> bool {
        self.root_shell().run(ShellCommand::new("true").new_connection()).await.is_ok()
    }
}

#[track_caller]
fn assert_same_lines(found: &str, expected: &str) {
    assert_eq!(orbiter_engine::plan::Action::safe("").with_diff(expected, found).diff, None);
}

#[track_caller]
fn assert_change_fails(result: Result<impl Sized, StepError>, cause: &str) -> ChangeFailed {
    let error = result.err().expect("an error");
    let StepError::ChangeFailed(failed) = error else { panic!("the change is not blamed: {error}") };
    assert!(failed.cause.contains(cause), "{cause:?} is not in {failed:?}");
    failed
}

#[tokio::test]
async fn an_undo_puts_back_files_users_sysctls_and_services_and_drift_goes_back_to_the_last_good_values() {
    const STATE: &str = "find /etc/app.sh /etc/gone /w /etc/sudoers.d /etc/systemd/system/*.service /etc/systemd/system/mul* /var/lib/orbiter \
        -printf '%p %y %m %u\\n' 2>&1 | sort; cat /etc/app.sh /etc/gone /home/ana/.ssh/authorized_keys \
        /proc/sys/net/ipv4/ip_default_ttl /var/lib/orbiter/host/inventory; id ana; getent passwd ana; \
        systemctl is-active app extra; pgrep -af 'sleep .d$' | cut -d' ' -f2-";
    let version = |script: &str, ttl: &str, key: &str| {
        let mut desired = app(script, "");
        let keys = Some([(format!("ssh-ed25519 {key}"), String::new())].into());
        desired.users.insert("ana".to_owned(), DesiredUser { keys, ..DesiredUser::default() });
        desired.sysctl.insert("net.ipv4.ip_default_ttl".to_owned(), ttl.to_owned());
        desired
    };
    let tried = |text: &str| DesiredFile { needs_trial: true, ..plain_file(text) };
    let mut rig = Rig::boot(1);
    let mut good = version("exec sleep 1d", "60", "AAAA");
    good.files.insert("/etc/gone".to_owned(), DesiredFile { mode: 0o640, owner: "daemon".into(), ..tried("old") });
    rig.converge(&good).await;
    let before = rig.run(STATE);

    let mut bad = version("echo cannot parse; exit 1", "61", "BBBB");
    let ana = bad.users.get_mut("ana").unwrap();
    (ana.sudo, ana.shell, ana.groups) = (true, Some("/bin/bash".into()), ["adm".to_owned()].into());
    let keys = ana.keys.clone();
    bad.users.insert("ben".to_owned(), DesiredUser { sudo: true, keys, ..DesiredUser::default() });
    bad.files.insert("/w/new/file".to_owned(), tried("new"));
    let unit = "[Service]\nExecStart=/bin/sleep 2d\n[Install]\nWantedBy=multi-user.target\n";
    bad.files.insert("/etc/systemd/system/extra.service".to_owned(), plain_file(unit));
    bad.services.insert("extra".to_owned(), Default::default());
    let (changes, outcome) = rig.attempt(&bad).await;
    let ChangeFailed { log, service, .. } = assert_change_fails(outcome, "app does not stay running");
    assert_eq!(service.as_deref(), Some("app"));
    let log = log.unwrap();
    eventually("the log tells why", async || rig.run(&log).contains("cannot parse")).await;
    assert_eq!(rig.plan(&bad).await.problems[0].severity, Severity::Fatal);
    rig.undo(&bad, &changes).await;
    assert_same_lines(&rig.run(STATE), &before);
    assert_eq!(rig.run("getent shadow ben | cut -d: -f8; ls /home/ben/.ssh"), "1\n");

    rig.run("echo 'exec sleep 9d' >/etc/app.sh; echo 9 >/proc/sys/net/ipv4/ip_default_ttl; rm -r /home/ana/.ssh");
    assert!(rig.converge(&bad).await.contains(&"write the last good /etc/app.sh".to_owned()));
    assert_same_lines(&rig.run(STATE), &before);
    assert_eq!(rig.converge(&good).await, [""; 0]);
}

#[tokio::test]
async fn a_service_that_crashes_after_its_step_is_a_fatal_problem_and_a_plain_file_outlasts_the_undo() {
    let mut rig = Rig::boot(1);
    rig.converge(&restarting_app("exec sleep 1d")).await;
    let mut bad = restarting_app("until rm /crash; do sleep 0.05; done; exit 1");
    let (changes, outcome) = rig.attempt(&bad).await;
    outcome.unwrap();
    bad.files.extend(with_files(&[("/etc/plain", "text")]).files);
    assert_eq!(rig.converge(&bad).await, ["write /etc/plain"]);
    assert_eq!(rig.plan(&bad).await.problems, []);
    rig.run("touch /crash");
    let is_fatal = async || rig.plan(&bad).await.problems.iter().any(|it| it.severity == Severity::Fatal);
    eventually("the crash is seen", is_fatal).await;
    rig.undo(&bad, &changes).await;
    assert_eq!(rig.run("cat /etc/app.sh /etc/plain"), "exec sleep 1dtext");
}

#[tokio::test]
async fn a_folder_becomes_a_file_and_back_and_either_way_can_be_undone() {
    const STATE: &str = "find /w /var/lib/orbiter/host -printf '%p %y %m %u\\n' | sort; grep -r '' /w | sort";
    let mut rig = Rig::boot(1);
    rig.run("mkdir -p /w/theirs; chown daemon /w/theirs; chmod 750 /w/theirs");
    let mut folders = with_files(&[("/w/ours/deep/a", "a"), ("/w/theirs/b", "b")]);
    let mut files = with_files(&[("/w/ours", "c"), ("/w/theirs", "d")]);
    // Only the files go through a trial, and they take the others with them.
    files.files.values_mut().for_each(|file| file.needs_trial = true);
    rig.converge(&folders).await;
    let as_folders = rig.run(STATE);

    rig.run("touch /w/ours/deep/foreign");
    assert_fails(rig.apply(&files).await, "stands at /w/ours");
    rig.run("rm /w/ours/deep/foreign");

    let (changes, outcome) = rig.attempt(&files).await;
    outcome.unwrap();
    assert_eq!(rig.run("cat /w/ours /w/theirs"), "cd");
    rig.undo(&files, &changes).await;
    assert_same_lines(&rig.run(STATE), &as_folders);

    rig.set_trials(None, &json!([]));
    rig.converge(&files).await;
    let as_files = rig.run(STATE);
    folders.files.get_mut("/w/theirs/b").unwrap().needs_trial = true;
    let (changes, outcome) = rig.attempt(&folders).await;
    outcome.unwrap();
    rig.undo(&folders, &changes).await;
    assert_same_lines(&rig.run(STATE), &as_files);

    rig.set_trials(None, &json!([]));
    rig.converge(&folders).await;
    rig.converge(&DesiredHost::default()).await;
    assert_eq!(rig.run("find /w -mindepth 1 -printf '%p %y %m %u'"), "/w/theirs d 750 daemon");
}

#[tokio::test]
async fn a_pin_is_undone() {
    let mut rig = packages::boot();
    rig.converge(&package("demo", Some("1"))).await;
    let newer = package("demo", Some("2"));
    let (changes, outcome) = rig.attempt(&newer).await;
    outcome.unwrap();
    rig.undo(&newer, &changes).await;
    assert_eq!(rig.run("dpkg-query -W demo"), "demo\t1\n");
    assert_change_fails(rig.apply(&package("demo", Some("3"))).await, "apt cannot install demo=3");
}

#[tokio::test]
async fn well_known_files_are_checked_by_their_programs() {
    let rig = Rig::boot(1);
    rig.converge(&DesiredHost::default()).await;
    for (path, text) in [
        ("/etc/sudoers.d/ops", "ops ALL=(ALL) NOPASSWD ALL\n"),
        (DROP_IN, "PasswordAuthentication nope\n"),
        ("/etc/ssh/sshd_config", "Nonsense yes\n"),
        ("/etc/haproxy/haproxy.cfg", "nonsense\n"),
        ("/etc/keepalived/keepalived.conf", "nonsense {\n"),
        ("/etc/nftables.conf", "nonsense\n"),
    ] {
        let before = rig.machines.read("m1", path);
        let failed = assert_change_fails(rig.apply(&with_files(&[(path, text)])).await, "fails its check");
        assert_ne!(rig.run(&failed.log.unwrap()).trim(), "", "{path}");
        assert_eq!(rig.machines.read("m1", path), before);
    }
    let mut including = with_files(&[("/etc/main", "/etc/part"), ("/etc/part", "")]);
    including.files.values_mut().for_each(|file| file.needs_trial = true);
    including.files.get_mut("/etc/main").unwrap().check = Some(r#"test -e "$(cat "$1")""#.to_owned());
    rig.converge(&including).await;
}

#[tokio::test]
async fn a_valid_sshd_config_that_shuts_us_out_is_reverted_and_a_harmless_one_is_in_force_at_once() {
    let rig = Rig::boot(1);
    rig.converge(&with_files(&[(DROP_IN, "Banner /etc/hostname\n")])).await;
    assert!(rig.run("journalctl -u ssh").contains("SIGHUP"));
    let records = "cat /var/lib/orbiter/host/inventory; find /var/lib/orbiter /etc/systemd/system | sort";
    let before = rig.run(records);
    assert_change_fails(rig.apply(&with_files(&[(DROP_IN, "AllowUsers nobody\n")])).await, "no new SSH connection");
    eventually("sshd admits us again", async || rig.admits_a_new_login().await).await;
    assert_eq!(rig.run(records), before);
}

#[tokio::test]
async fn a_host_that_reboots_while_its_timer_is_armed_reverts_by_itself() {
    let mut rig = Rig::boot(1);
    rig.converge(&DesiredHost::default()).await;
    let step = rig.plan(&with_files(&[(DROP_IN, "AllowUsers nobody\n")])).await.plan.steps.remove(0);
    rig.poll_until("test -e /var/lib/orbiter/rollback/timer.*/complete", (step.work)(steps::context())).await;
    rig.disconnect();
    rig.machines.kill("m1");
    rig.machines.start("m1");
    eventually("sshd admits us again", async || rig.admits_a_new_login().await).await;
    let is_clean = async || {
        rig.run("find /etc /var/lib/orbiter -name own.conf -o -name '*-revert*' -o -name 'timer.*'").is_empty()
    };
    eventually("the timer has left nothing behind", is_clean).await;
}

#[tokio::test]
async fn without_systemd_the_timer_is_a_process_of_its_own_and_one_that_was_left_armed_is_reverted() {
    let rig = Rig::boot(1);
    rig.run("mv /run/systemd/system /run/systemd/hidden; mkdir -p /etc/cron.d");
    rig.converge(&DesiredHost::default()).await;
    let arm = |seconds| {
        let timer = rollback::RevertTimer::new(Duration::from_secs(seconds));
        let saved = rollback::save_files(&["/etc/nologin"]);
        let script = rollback::library("test", "") + &timer.arm() + &saved + "touch /etc/nologin\n";
        ShellCommand::new(script + &timer.finish()).exclusive()
    };
    let is_reverted = async || rig.succeeds("! test -e /etc/nologin -o -e /etc/cron.d/orbiter-revert");
    rig.root_shell().run(arm(1)).await.unwrap();
    eventually("the timer runs out", is_reverted).await;

    rig.root_shell().run(arm(600)).await.unwrap();
    assert!(rig.run("cat /etc/cron.d/orbiter-revert").starts_with("@reboot root /bin/sh /var/lib/orbiter/"));
    assert_eq!(rig.plan(&DesiredHost::default()).await.problems[0].severity, Severity::Unknown);
    rig.run("cd /var/lib/orbiter/rollback/timer.*; until [ -s pid ]; do sleep 0.05; done; kill $(cat pid)");
    assert_eq!(rig.converge(&DesiredHost::default()).await, ["revert the change that was not confirmed"]);
    assert!(is_reverted().await);
}
