//! A daemon of either release, and what it serves over HTTP.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use orbiter_testkit::artifacts::share_cache;
use orbiter_testkit::project::{Background, Project, finish, holds_within};
use serde_json::Value;

use super::replies::assert_has_fields;
use super::{Release, previous_source};

const TIMEOUT: Duration = Duration::from_secs(90);
pub const TOKEN: &str = "the-token-of-this-daemon";

pub struct Daemon {
    process: Background,
    url: String,
}

/// What a daemon served while its orb was blocked.
pub struct Served {
    status: Value,
    series: BTreeSet<String>,
}

impl Daemon {
    /// Each release has a cache of its own, as on a bastion and its standby.
    pub fn start(release: Release, project: &Project) -> Self {
        let mut command = release.command(project, "daemon --listen 127.0.0.1:0 --interval 3s");
        let cache = project.scratch(&format!("{release:?}"));
        share_cache(&cache).unwrap();
        command.env("ORBITER_CACHE_DIR", cache).env("ORBITER_STATUS_TOKEN", TOKEN).env("ORBITER_WEBHOOK_SECRET", TOKEN);
        Self::launch(project, &mut command)
    }

    pub fn launch(project: &Project, command: &mut Command) -> Self {
        let process = project.start(command);
        process.wait_until_it_says("is in force", TIMEOUT);
        let log = process.log();
        let url = log.split("listening on ").nth(1).and_then(|rest| rest.split_whitespace().next()).expect(&log);
        Self { url: url.to_owned(), process }
    }

    /// Returns the status code and the body.
    fn request(&self, path: &str, options: &[&str]) -> (String, String) {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--noproxy", "*", "--max-time", "30", "--write-out", "\n%{http_code}"]);
        let reply = finish(curl.args(options).arg(format!("{}{path}", self.url)), b"").exits(0).stdout;
        let (body, code) = reply.rsplit_once('\n').unwrap();
        (code.to_owned(), body.to_owned())
    }

    fn status(&self) -> Value {
        let (_, body) = self.request("/status", &["--oauth2-bearer", TOKEN]);
        serde_json::from_str(&body).expect(&body)
    }

    fn metrics(&self) -> String {
        self.request("/metrics", &[]).1
    }

    /// The name of each metric, with the names of its labels.
    fn series(&self) -> BTreeSet<String> {
        let without_values = |line: &str| line.rsplit_once(' ').unwrap().0.split('"').step_by(2).collect::<String>();
        self.metrics().lines().filter(|line| !line.starts_with('#')).map(without_values).collect()
    }

    #[track_caller]
    fn wait_until(&self, what: &str, condition: impl FnMut() -> bool) {
        assert!(holds_within(TIMEOUT, condition), "gave up on {what}\n{:#}\n{}", self.status(), self.process.log());
    }

    /// Waits until the orb is blocked, and asserts that each documented route answers.
    pub fn served(&self) -> Served {
        self.wait_until("a blocked orb", || {
            let metrics = self.metrics();
            metrics.contains("orbiter_state{state=\"blocked\"} 1") && metrics.contains("certificate=")
        });
        self.assert_routes_answer();
        Served { status: self.status(), series: self.series() }
    }

    pub fn assert_routes_answer(&self) {
        let login = format!("ana:{TOKEN}");
        let routes: [(&str, &[&str], &str); 7] = [
            ("/", &["--user", &login], "200"),
            ("/", &[], "401"),
            ("/status", &[], "401"),
            ("/healthz", &[], "200"),
            ("/metrics", &[], "200"),
            ("/status", &["--oauth2-bearer", TOKEN], "200"),
            ("/webhook", &["--data", "{}"], "401"),
        ];
        for (path, options, code) in routes {
            assert_eq!(self.request(path, options).0, code, "{path} with {options:?}");
        }
        let digest = finish(Command::new("openssl").args(["dgst", "-sha256", "-r", "-hmac", TOKEN]), b"{}").stdout;
        let hmac = &digest[..64];
        for proof in [
            format!("X-Gitlab-Token: {TOKEN}"),
            format!("X-Hub-Signature-256: sha256={hmac}"),
            format!("X-Gitea-Signature: {hmac}"),
            format!("X-Forgejo-Signature: {hmac}"),
        ] {
            assert_eq!(self.request("/webhook", &["--data", "{}", "--header", &proof]).0, "202", "{proof}");
        }
    }

    pub fn assert_serves_all_of(&self, old: &Served) {
        let new = self.served();
        assert_has_fields("/status", &old.status, &new.status);
        let gone: Vec<_> = old.series.difference(&new.series).collect();
        assert!(gone.is_empty(), "{gone:#?} are not in {:#?}", new.series);

        let manual = std::fs::read_to_string(previous_source().join("docs/daemon.md")).unwrap();
        let documented: Vec<_> = manual.split('`').filter(|word| word.starts_with("orbiter_")).collect();
        let is_served = |name: &&str| new.series.iter().any(|series| series.starts_with(*name));
        assert!(documented.len() > 10 && documented.iter().all(is_served), "{documented:?} in {:#?}", new.series);
    }

    #[track_caller]
    pub fn wait_for_error(&self, text: &str) {
        self.wait_until(text, || self.status()["errors"].to_string().contains(text));
    }

    /// Waits for two whole rounds, so that a test can then show that something did not happen.
    #[track_caller]
    pub fn pass_rounds(&self) {
        let rounds = || {
            let metrics = self.metrics();
            let count = metrics.lines().find_map(|line| line.strip_prefix("orbiter_round_duration_seconds_count "));
            count.expect(&metrics).parse::<u32>().unwrap()
        };
        let goal = rounds() + 3;
        self.wait_until("more rounds", || rounds() >= goal);
    }

    #[track_caller]
    pub fn stop(mut self) {
        self.process.terminate();
        assert_eq!(self.process.wait(TIMEOUT), Some(0), "{}", self.process.log());
    }
}
