//! Authentication and limits of the daemon's HTTP server and its webhook.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use orbiter_testkit::project::{finish, holds_within};

use super::support::{DEADLINE, Daemon, EMPTY, Repo, has, motd};

const SECRET: &str = "marker-of-a-credential";
const HEAD: &[u8] = b"GET /healthz HTTP/1.1\r\nCookie: ";
const BODY: &str = r#"{"ref":"refs/heads/main"}"#;

/// Computed by OpenSSL, so that the test does not depend on the daemon's own HMAC code.
fn hmac(key: &str, message: &str) -> String {
    let mut openssl = std::process::Command::new("openssl");
    finish(openssl.args(["dgst", "-sha256", "-r", "-hmac", key]), message.as_bytes()).exits(0).stdout[..64].to_owned()
}

/// Sends raw bytes, and returns the reply up to its status code.
fn status_line(daemon: &Daemon, request: &[u8]) -> [u8; 12] {
    let (mut stream, mut line) = (daemon.connect(), [0; 12]);
    stream.write_all(request).and_then(|()| stream.read_exact(&mut line)).unwrap();
    line
}

fn with_webhook(repo: &Repo, secret: &str) -> Daemon {
    repo.launch_converged(
        repo.prepare("bastion").envs([("ORBITER_INTERVAL", "1h"), ("ORBITER_WEBHOOK_SECRET", secret)]),
    )
}

#[test]
fn a_webhook_without_a_commit_finds_drift_unless_it_is_for_the_state_branch() {
    let (machines, repo) = Repo::on_machines(1, motd("managed"));
    let daemon = with_webhook(&repo, SECRET);
    let post = |body: &str| assert_eq!(daemon.webhook(&[("X-Gitlab-Token", SECRET)], body), 202);
    machines.run("m1", "echo drift > /etc/motd");
    let rounds = daemon.rounds();
    post(r#"{"ref": "refs/heads/orbiter/state/test"}"#);
    daemon.wait_for("a round", || daemon.rounds() > rounds);
    assert!(daemon.status()["state"] == "converged" && has(&machines, "m1", "/etc/motd", "drift"));
    post(BODY);
    daemon.wait_for("the repair", || has(&machines, "m1", "/etc/motd", "managed"));
}

#[test]
fn each_forge_wakes_it_with_the_right_secret_only() {
    let repo = Repo::new(EMPTY);
    let daemon = with_webhook(&repo, SECRET);
    let signatures = |secret: &str| {
        [
            ("X-Hub-Signature-256", format!("sha256={}", hmac(secret, BODY))),
            ("X-Gitea-Signature", hmac(secret, BODY)),
            ("X-Forgejo-Signature", hmac(secret, BODY)),
            ("X-Gitlab-Token", secret.to_owned()),
        ]
    };
    let rounds = daemon.rounds();
    for (name, wrong) in signatures("another secret") {
        for value in [&*wrong, "", "sha256=", "zz"] {
            assert_eq!(daemon.webhook(&[(name, value)], BODY), 401, "{name}: {value}");
        }
    }
    assert_eq!(daemon.webhook(&[], BODY), 401);
    assert_eq!(daemon.webhook(&[("X-Gitea-Signature", &hmac(SECRET, BODY))], "another body"), 401);
    assert_eq!(daemon.webhook(&[("X-Gitlab-Token", SECRET)], vec![0; (25 << 20) + 1]), 413);
    assert_eq!(daemon.rounds(), rounds);

    for (name, value) in signatures(SECRET) {
        let commit = repo.push_tree(EMPTY);
        assert_eq!(daemon.webhook(&[(name, &value), ("Host", "orbiter.example.org")], BODY), 202);
        daemon.wait_for_state("converged", &commit);
    }

    let (rounds, start) = (daemon.rounds(), std::time::Instant::now());
    (0..100).for_each(|_| assert_eq!(daemon.webhook(&[("X-Gitlab-Token", SECRET)], BODY), 202));
    let fetches = daemon.rounds() - rounds;
    assert!(fetches <= 2.0 + 2.0 * start.elapsed().as_secs_f64(), "{fetches} fetches for one burst");
    assert!(!daemon.stop().contains(SECRET));
}

#[test]
fn a_gitlab_signing_token_signs_the_id_and_the_time_too() {
    let repo = Repo::new(EMPTY);
    let daemon = with_webhook(&repo, &format!("whsec_{}", STANDARD.encode(SECRET)));
    let tag = STANDARD.encode(hex::decode(hmac(SECRET, &format!("id-1.1800000000.{BODY}"))).unwrap());
    let signatures = format!("v1,AAAA v1,{tag}");
    let signed = [("webhook-timestamp", "1800000000"), ("webhook-signature", signatures.as_str())];
    let post_as = |id| daemon.webhook(&[("webhook-id", id), signed[0], signed[1]], BODY);
    assert_eq!((post_as("id-1"), post_as("id-2")), (202, 401));
}

#[test]
fn on_loopback_it_answers_to_local_names_only_and_takes_no_webhook_without_a_secret() {
    let repo = Repo::new(EMPTY);
    let daemon = repo.daemon();
    for path in ["/", "/page.json", "/history.json", "/status", "/metrics"] {
        assert_eq!(daemon.get(path, &[("Host", "localhost:8470")]).code, 200, "{path}");
        assert_eq!(daemon.get(path, &[("Host", "[::1]:8470")]).code, 200, "{path}");
        assert_eq!(daemon.get(path, &[("Host", "127.0.0.1.example.org")]).code, 403, "{path}");
    }
    let policy = daemon.get("/", &[]).headers["content-security-policy"].clone();
    assert!(policy.to_str().unwrap().starts_with("default-src 'none'"));
    assert_eq!(daemon.webhook(&[("X-Gitlab-Token", "")], BODY), 403);
    assert_eq!(daemon.webhook(&[("X-Gitea-Signature", &hmac("", BODY))], BODY), 403);
}

#[test]
fn a_token_guards_the_page_and_the_status() {
    let repo = Repo::new(EMPTY);
    fs::write(repo.scratch("token"), format!("{SECRET}\n")).unwrap();
    let daemon = repo.launch(repo.prepare("bastion").arg("--status-token-file").arg(repo.scratch("token")));
    let basic = |password: &str| format!("Basic {}", STANDARD.encode(format!("anyone:{password}")));
    for path in ["/", "/page.json", "/history.json", "/status"] {
        let code = |value: &str| daemon.get(path, &[("Authorization", value), ("Host", "orbiter.example.org")]).code;
        assert_eq!(daemon.get(path, &[]).code, 401);
        assert_eq!([code("Bearer marker"), code("Bearer "), code(&basic("")), code("Basic !")], [401; 4]);
        assert_eq!([code(&format!("Bearer {SECRET}")), code(&basic(SECRET))], [200; 2]);
    }
    assert_eq!([daemon.get("/healthz", &[]).code, daemon.get("/metrics", &[]).code], [200; 2]);
}

#[test]
fn guessing_is_throttled_and_huge_headers_are_refused() {
    let repo = Repo::new(EMPTY);
    // PowerShell's `>` saves text as UTF-16 with a byte order mark.
    let saved: Vec<u8> = format!("\u{feff}{SECRET}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(repo.scratch("token"), saved).unwrap();
    let files = ["ORBITER_STATUS_TOKEN_FILE", "ORBITER_WEBHOOK_SECRET_FILE"].map(|name| (name, repo.scratch("token")));
    let daemon = repo.launch(repo.prepare("bastion").envs(files));
    let status_with = |token: &str| daemon.get("/status", &[("Authorization", &format!("Bearer {token}"))]).code;
    let post_with = |token: &str| daemon.webhook(&[("X-Gitlab-Token", token)], "");
    assert_eq!([status_with(SECRET), post_with(SECRET)], [200, 202]);

    let mut unfinished = HEAD.to_vec();
    unfinished.resize(64 << 10, b'x');
    assert_eq!(&status_line(&daemon, &unfinished), b"HTTP/1.1 431");

    (0..50).for_each(|_| assert_eq!([status_with("guess"), post_with("guess")], [401; 2]));
    assert_eq!([status_with("guess"), status_with(SECRET), post_with(SECRET)], [429; 3]);
    assert_eq!([daemon.get("/healthz", &[]).code, daemon.get("/metrics", &[]).code], [200; 2]);
}

#[test]
fn headers_pass_up_to_64_kib_and_past_256_connections_the_oldest_idle_one_is_closed() {
    let repo = Repo::new(EMPTY);
    let daemon = repo.daemon();
    let is_open = |mut stream: &TcpStream| stream.set_nonblocking(true).is_ok() && stream.read(&mut [0]).is_err();
    let mut idle: Vec<_> = (0..257).map(|_| daemon.connect()).collect();
    assert!(holds_within(DEADLINE / 2, || !is_open(&idle[0])) && is_open(&idle[1]));
    idle.resize_with(400, || daemon.connect());
    for (size, expected) in [(64 << 10, b"HTTP/1.1 200"), ((64 << 10) + 1, b"HTTP/1.1 431")] {
        let mut head = HEAD.to_vec();
        head.resize(size - 4, b'x');
        assert_eq!(&status_line(&daemon, &[&head[..], b"\r\n\r\n"].concat()), expected);
    }
    // If the answers had waited for the first 256 clients to time out, the client 200 would be closed too.
    assert_eq!([0, 200, 399].map(|index| is_open(&idle[index])), [false, true, true]);
}

#[test]
fn a_bad_setting_is_named_and_nothing_starts() {
    let repo = Repo::new(EMPTY);
    let start = |settings: &[(&str, &str)]| finish(repo.prepare("bastion").envs(settings.iter().copied()), b"");
    start(&[("ORBITER_LISTEN", "203.0.113.1:8470")]).exits(2).says("no token for the status page");
    start(&[("ORBITER_LISTEN", "8470")]).exits(2).says("127.0.0.1:8470");
    start(&[("ORBITER_INTERVAL", "0s")]).exits(2).says("above zero");
    start(&[("ORBITER_WEBHOOK_SECRET_FILE", "/dev/null")]).exits(2).says("--webhook-secret-file: the file is empty");
    start(&[("ORBITER_FORGE", "gitea")]).exits(2).says("ORBITER_FORGE_TOKEN");
    start(&[("ORBITER_ALLOWED_SIGNERS", "missing")]).exits(1).says("--allowed-signers");
    start(&[("ORBITER_SLACK_URL", SECRET)]).exits(2).says("not a URL").never_says(SECRET);

    let daemon = repo.daemon();
    start(&[("ORBITER_LISTEN", daemon.url.trim_start_matches("http://"))]).exits(1).says("cannot listen on");
}
