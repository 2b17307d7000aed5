//! Who may look, and who may ring.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use orbiter_testkit::project::finish;

use super::support::{Daemon, EMPTY, Site, request};

const SECRET: &str = "marker-of-a-credential";
const BODY: &str = r#"{"ref":"refs/heads/main"}"#;

/// By OpenSSL, so that the daemon's own HMAC is not its own judge.
fn hmac(key: &str, message: &str) -> String {
    let mut openssl = std::process::Command::new("openssl");
    finish(openssl.args(["dgst", "-sha256", "-r", "-hmac", key]), message.as_bytes()).exits(0).stdout[..64].to_owned()
}

fn ring(daemon: &Daemon, headers: &[(&str, &str)], body: impl Into<Vec<u8>>) -> u16 {
    request("POST", &format!("{}/webhook", daemon.url), headers, body.into()).code
}

fn with_webhook(site: &Site, secret: &str) -> Daemon {
    let daemon =
        site.launch(site.prepare("bastion").envs([("ORBITER_INTERVAL", "1h"), ("ORBITER_WEBHOOK_SECRET", secret)]));
    daemon.wait_for_state("converged", &site.push());
    daemon
}

#[test]
fn each_forge_wakes_it_with_the_right_secret_only() {
    let site = Site::new(EMPTY);
    let daemon = with_webhook(&site, SECRET);
    let proofs = |secret: &str| {
        [
            ("X-Hub-Signature-256", format!("sha256={}", hmac(secret, BODY))),
            ("X-Gitea-Signature", hmac(secret, BODY)),
            ("X-Forgejo-Signature", hmac(secret, BODY)),
            ("X-Gitlab-Token", secret.to_owned()),
        ]
    };
    let rounds = daemon.rounds();
    for (name, wrong) in proofs("another secret") {
        for value in [&*wrong, "", "sha256=", "zz"] {
            assert_eq!(ring(&daemon, &[(name, value)], BODY), 401, "{name}: {value}");
        }
    }
    assert_eq!(ring(&daemon, &[], BODY), 401);
    assert_eq!(ring(&daemon, &[("X-Gitea-Signature", &hmac(SECRET, BODY))], "another body"), 401);
    assert_eq!(ring(&daemon, &[("X-Gitlab-Token", SECRET)], vec![0; (25 << 20) + 1]), 413);
    assert_eq!(daemon.rounds(), rounds);

    for (name, value) in proofs(SECRET) {
        let commit = site.push_tree(EMPTY);
        assert_eq!(ring(&daemon, &[(name, &value), ("Host", "orbiter.example.org")], BODY), 202);
        daemon.wait_for_state("converged", &commit);
    }

    let (rounds, start) = (daemon.rounds(), std::time::Instant::now());
    (0..100).for_each(|_| assert_eq!(ring(&daemon, &[("X-Gitlab-Token", SECRET)], BODY), 202));
    let fetches = daemon.rounds() - rounds;
    assert!(fetches <= 2.0 + 2.0 * start.elapsed().as_secs_f64(), "{fetches} fetches for one burst");
    assert!(!daemon.stop().contains(SECRET));
}

#[test]
fn a_gitlab_signing_token_signs_the_id_and_the_time_too() {
    let site = Site::new(EMPTY);
    let daemon = with_webhook(&site, &format!("whsec_{}", STANDARD.encode(SECRET)));
    let tag = STANDARD.encode(hex::decode(hmac(SECRET, &format!("id-1.1800000000.{BODY}"))).unwrap());
    let signatures = format!("v1,AAAA v1,{tag}");
    let ring_as = |id| {
        ring(
            &daemon,
            &[("webhook-id", id), ("webhook-timestamp", "1800000000"), ("webhook-signature", &signatures)],
            BODY,
        )
    };
    assert_eq!((ring_as("id-1"), ring_as("id-2")), (202, 401));
}

#[test]
fn on_loopback_it_answers_to_local_names_only_and_takes_no_webhook_without_a_secret() {
    let site = Site::new(EMPTY);
    let daemon = site.daemon();
    for path in ["/", "/page.json", "/status", "/metrics"] {
        assert_eq!(daemon.get(path, &[("Host", "localhost:8470")]).code, 200, "{path}");
        assert_eq!(daemon.get(path, &[("Host", "[::1]:8470")]).code, 200, "{path}");
        assert_eq!(daemon.get(path, &[("Host", "127.0.0.1.example.org")]).code, 403, "{path}");
    }
    assert!(
        daemon.get("/", &[]).headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'")
    );
    assert_eq!(ring(&daemon, &[("X-Gitlab-Token", "")], BODY), 403);
    assert_eq!(ring(&daemon, &[("X-Gitea-Signature", &hmac("", BODY))], BODY), 403);
}

#[test]
fn a_token_guards_the_page_and_the_status() {
    let site = Site::new(EMPTY);
    fs::write(site.scratch("token"), format!("{SECRET}\n")).unwrap();
    let daemon = site.launch(site.prepare("bastion").arg("--status-token-file").arg(site.scratch("token")));
    let basic = |password: &str| format!("Basic {}", STANDARD.encode(format!("anyone:{password}")));
    for path in ["/", "/page.json", "/status"] {
        let code = |value: &str| daemon.get(path, &[("Authorization", value), ("Host", "orbiter.example.org")]).code;
        assert_eq!(daemon.get(path, &[]).code, 401);
        assert_eq!([code("Bearer marker"), code("Bearer "), code(&basic("")), code("Basic !")], [401; 4]);
        assert_eq!([code(&format!("Bearer {SECRET}")), code(&basic(SECRET))], [200; 2]);
    }
    assert_eq!([daemon.get("/healthz", &[]).code, daemon.get("/metrics", &[]).code], [200; 2]);
}

#[test]
fn guessing_is_throttled_and_huge_headers_are_refused() {
    let site = Site::new(EMPTY);
    // As PowerShell's `>` saves it.
    let saved: Vec<u8> = format!("\u{feff}{SECRET}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(site.scratch("token"), saved).unwrap();
    let files = ["ORBITER_STATUS_TOKEN_FILE", "ORBITER_WEBHOOK_SECRET_FILE"].map(|name| (name, site.scratch("token")));
    let daemon = site.launch(site.prepare("bastion").envs(files));
    let look = |token: &str| daemon.get("/status", &[("Authorization", &format!("Bearer {token}"))]).code;
    let ring_with = |token: &str| ring(&daemon, &[("X-Gitlab-Token", token)], "");
    assert_eq!([look(SECRET), ring_with(SECRET)], [200, 202]);

    let (mut stream, mut answer) = (TcpStream::connect(daemon.url.trim_start_matches("http://")).unwrap(), [0; 12]);
    let mut head = b"GET /healthz HTTP/1.1\r\nCookie: ".to_vec();
    head.resize(64 << 10, b'x');
    stream.write_all(&head).unwrap();
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 431");

    (0..50).for_each(|_| assert_eq!([look("guess"), ring_with("guess")], [401; 2]));
    assert_eq!([look("guess"), look(SECRET), ring_with(SECRET)], [429; 3]);
    assert_eq!([daemon.get("/healthz", &[]).code, daemon.get("/metrics", &[]).code], [200; 2]);
}

#[test]
fn headers_pass_up_to_64_kib_and_idle_clients_make_room_for_a_health_check() {
    let site = Site::new(EMPTY);
    let daemon = site.daemon();
    let connect = || TcpStream::connect(daemon.url.trim_start_matches("http://")).unwrap();
    let mut idle: Vec<_> = (0..400).map(|_| connect()).collect();
    for (size, expected) in [(64 << 10, b"HTTP/1.1 200"), ((64 << 10) + 1, b"HTTP/1.1 431")] {
        let (mut head, mut stream, mut answer) = (b"GET /healthz HTTP/1.1\r\nCookie: ".to_vec(), connect(), [0; 12]);
        head.resize(size - 4, b'x');
        stream.write_all(&[&head[..], b"\r\n\r\n"].concat()).unwrap();
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(&answer, expected);
    }
    // Had the answers waited for the first 256 clients to time out, the second of these would be closed too.
    let is_open = |stream: &mut TcpStream| stream.set_nonblocking(true).is_ok() && stream.read(&mut [0]).is_err();
    assert_eq!([0, 200, 399].map(|index| is_open(&mut idle[index])), [false, true, true]);
}

#[test]
fn a_bad_setting_is_named_and_nothing_starts() {
    let site = Site::new(EMPTY);
    let start = |settings: &[(&str, &str)]| finish(site.prepare("bastion").envs(settings.iter().copied()), b"");
    start(&[("ORBITER_LISTEN", "203.0.113.1:8470")]).exits(2).says("no token for the status page");
    start(&[("ORBITER_LISTEN", "8470")]).exits(2).says("127.0.0.1:8470");
    start(&[("ORBITER_INTERVAL", "0s")]).exits(2).says("above zero");
    start(&[("ORBITER_WEBHOOK_SECRET_FILE", "/dev/null")]).exits(2).says("--webhook-secret-file: the file is empty");
    start(&[("ORBITER_FORGE", "gitea")]).exits(2).says("ORBITER_FORGE_TOKEN");
    start(&[("ORBITER_ALLOWED_SIGNERS", "missing")]).exits(1).says("--allowed-signers");
    assert!(!start(&[("ORBITER_SLACK_URL", SECRET)]).exits(2).says("not a URL").output().contains(SECRET));

    let daemon = site.daemon();
    start(&[("ORBITER_LISTEN", daemon.url.trim_start_matches("http://"))]).exits(1).says("cannot listen on");
}
