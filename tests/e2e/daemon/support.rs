//! A checkout with a remote, daemons on it, and trees for them. The benchmarks and scenarios use this file too.

use std::net::TcpStream;
use std::ops::Deref;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use orbiter_testkit::Machines;
use orbiter_testkit::git::{Origin, git};
use orbiter_testkit::project::{Background, Project};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

pub const DEADLINE: Duration = Duration::from_secs(20);
/// For a wait that can include a whole rollout on a loaded machine. It is shorter than the deadline of a trial.
const ROLLOUT_DEADLINE: Duration = Duration::from_secs(45);
/// For a daemon that mostly waits for a rollout or a lease. Each interval costs a fetch and a probe of every machine.
pub const SLOW: [(&str, &str); 1] = [("ORBITER_INTERVAL", "1s")];
/// An orb with nothing in it converges without machines.
pub const EMPTY: &str = "kind: Orb\nname: test\n";
pub const BROKEN: &str = "kind: Orb\nname: test\nprovidres: {}\n";

/// One pool of all the machines, with these keys beside `machines`.
pub fn tree(machines: &Machines, mut pool: Value) -> String {
    pool["machines"] = machines.listed(&machines.names());
    let provider = machines.static_provider(json!({"all": pool}));
    json!({"kind": "Orb", "name": "test", "providers": {"dc": provider}}).to_string()
}

pub fn motd(text: &str) -> Value {
    json!({"host": {"files": {"/etc/motd": {"content": text}}}})
}

/// A service that runs `script` and restarts when that changes. The pool's check fails while /run/sick is there, and
/// a start of the service waits while /run/hold is.
pub fn app(script: &str) -> Value {
    let hold = "ExecStartPre=/bin/sh -c 'while test -e /run/hold; do sleep 0.1; done'";
    let files = json!({
        "/etc/motd": {"content": "managed"},
        "/etc/systemd/system/app.service": {"content": format!("[Service]\n{hold}\nExecStart=/bin/sh /etc/app.sh\n")},
        "/etc/app.sh": {"content": format!("{script}; exec sleep 1d")},
    });
    json!({"host": {"files": files, "services": {"app": {"restartOn": "/etc/app.sh"}}}, "rollout": {"check": "! test -e /run/sick", "settleTime": "1s"}})
}

pub fn has(machines: &Machines, name: &str, path: &str, text: &str) -> bool {
    machines.read(name, path).is_some_and(|content| content.contains(text))
}

/// A checkout, and the bare repository that it pushes to and that daemons follow.
pub struct Repo {
    pub origin: Origin,
    project: Project,
}

impl Deref for Repo {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Repo {
    pub fn new(tree: &str) -> Self {
        let repo = Self { origin: Origin::empty(), project: Project::new(tree) };
        repo.git(&["remote", "add", "origin", &repo.path()]);
        repo.push();
        repo
    }

    /// Boots `count` machines, and pushes the [`tree`] that has them in `pool`.
    pub fn on_machines(count: usize, pool: Value) -> (Machines, Self) {
        let machines = Machines::boot(count);
        let repo = Self::new(&tree(&machines, pool));
        (machines, repo)
    }

    /// The path of the remote.
    pub fn path(&self) -> String {
        self.origin.bare().display().to_string()
    }

    /// Pushes, by force if need be, and returns the commit.
    pub fn push(&self) -> String {
        self.git(&["push", "--quiet", "--force", "--set-upstream", "origin", "main"]);
        self.git(&["rev-parse", "HEAD"])
    }

    pub fn push_tree(&self, tree: &str) -> String {
        self.commit_tree(tree);
        self.push()
    }

    pub fn remote(&self, arguments: &[&str]) -> String {
        git(&self.origin.bare(), arguments)
    }

    pub fn audit_trail(&self) -> String {
        self.remote(&["log", "--format=%B", "orbiter/state/test"])
    }

    /// A daemon's command. `bastion` names its cache. The settings are variables, so that a test can override them.
    pub fn prepare(&self, bastion: &str) -> Command {
        let mut command = self.command(&["daemon"]);
        command.env("ORBITER_CACHE_DIR", self.scratch(bastion)).env("ORBITER_REPO", self.path());
        command.envs([("ORBITER_INTERVAL", "250ms"), ("ORBITER_LISTEN", "127.0.0.1:0"), ("NO_PROXY", "127.0.0.1")]);
        command
    }

    pub fn daemon(&self) -> Daemon {
        self.launch(&mut self.prepare("bastion"))
    }

    /// Starts a daemon and waits until it has converged on the checkout's commit.
    #[track_caller]
    pub fn converged_daemon(&self) -> Daemon {
        self.launch_converged(&mut self.prepare("bastion"))
    }

    #[track_caller]
    pub fn launch_converged(&self, command: &mut Command) -> Daemon {
        let daemon = self.launch(command);
        daemon.wait_for_state("converged", &self.push());
        daemon
    }

    #[track_caller]
    pub fn launch(&self, command: &mut Command) -> Daemon {
        let process = self.start(command);
        process.wait_until_it_says("listening on http://", DEADLINE);
        let log = process.log();
        let address = log.split("listening on http://").nth(1).and_then(|rest| rest.split(['\n', '"']).next());
        let url = format!("http://{}", address.expect("an address")).replace("0.0.0.0", "127.0.0.1");
        Daemon { process, url }
    }
}

pub struct Daemon {
    pub process: Background,
    pub url: String,
}

impl Daemon {
    pub fn get(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        request("GET", &format!("{}{path}", self.url), headers, Vec::new())
    }

    /// Posts to `/webhook`, and returns the status code.
    pub fn webhook(&self, headers: &[(&str, &str)], body: impl Into<Vec<u8>>) -> u16 {
        request("POST", &format!("{}/webhook", self.url), headers, body.into()).code
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(self.url.trim_start_matches("http://")).expect("the daemon listens")
    }

    pub fn status(&self) -> Value {
        self.get("/status", &[]).json()
    }

    /// The value of the sample that is written as `series`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics", &[]).body;
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("no {series} in:\n{text}"))
    }

    pub fn rounds(&self) -> f64 {
        self.metric("orbiter_round_duration_seconds_count")
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + ROLLOUT_DEADLINE;
        let mut asked = Instant::now();
        while !condition() {
            let status = || self.get("/status", &[]).body;
            assert!(Instant::now() < deadline, "gave up on {what}\n{}\n{}", status(), self.process.log());
            // A condition that starts a program is asked less often.
            std::thread::sleep((3 * asked.elapsed()).clamp(Duration::from_millis(50), Duration::from_millis(250)));
            asked = Instant::now();
        }
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str, commit: &str) {
        self.wait_for(&format!("{state} at {commit}"), || {
            let status = self.status();
            status["state"] == state && status["commit"] == commit
        });
    }

    /// Waits for `words` in the status's `errors`, `waiting` or `notices`, and returns that status.
    #[track_caller]
    pub fn wait_for_words(&self, list: &str, words: &str) -> Value {
        let mut status = Value::Null;
        self.wait_for(&format!("{words:?} in {list}"), || {
            status = self.status();
            status[list].to_string().contains(words)
        });
        status
    }

    /// Waits for `count` whole rounds, so that a test can then show that something did not happen.
    #[track_caller]
    pub fn pass_rounds(&self, count: u32) {
        let goal = self.rounds() + f64::from(count) + 1.0;
        self.wait_for("more rounds", || self.rounds() >= goal);
    }

    #[track_caller]
    pub fn wait_until_it_says(&self, words: &str) {
        self.process.wait_until_it_says(words, ROLLOUT_DEADLINE);
    }

    /// Sends SIGTERM, asserts a clean exit, and returns the log.
    #[track_caller]
    pub fn stop(mut self) -> String {
        self.process.terminate();
        assert_eq!(self.process.wait(DEADLINE), Some(0), "{}", self.process.log());
        self.process.log()
    }
}

pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {}: {}", self.code, self.body))
    }
}

pub static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().expect("a runtime"));

#[track_caller]
pub fn request(method: &str, url: &str, headers: &[(&str, &str)], body: Vec<u8>) -> Reply {
    static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
        #[allow(deprecated, reason = "ring is the one TLS provider of the workspace")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        reqwest::Client::builder().no_proxy().timeout(3 * DEADLINE).build().expect("a client")
    });
    let request = CLIENT.request(method.parse().expect("a method"), url).body(body);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let reply = RUNTIME.block_on(async {
        let response = request.send().await?;
        let (code, headers) = (response.status().as_u16(), response.headers().clone());
        reqwest::Result::Ok(Reply { code, headers, body: response.text().await? })
    });
    reply.expect("an answer")
}
