//! Commands and tunnels over SSH: input, output, the lock and fencing.

use futures::future::join_all;
use orbiter_engine::shell::ShellInput;
use orbiter_engine::state::{Acquired, StateStore, StateUpdate};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::digests::sha256;

#[tokio::test]
async fn a_command_reports_its_output_and_how_it_ended() {
    let rig = Rig::boot(1);
    let shell = rig.root_shell();
    let value = "'\"$(exit 9)\n\\";
    let output = shell.exec(ShellCommand::new(r#"printf %s "$v"; echo no >&2; exit 3"#).var("v", value)).await.unwrap();
    assert_eq!((output.status, &*output.stdout, &*output.stderr), (3, value.as_bytes(), &b"no\n"[..]));
    for exclusive in [false, true] {
        let command = |script| ShellCommand { exclusive, ..ShellCommand::new(script) };
        assert_fails(shell.run(command("false; echo on")).await, "exit status 1");
        assert_fails(shell.exec(command("kill -s KILL 0")).await, "killed");
        let loud = shell.exec(command("head -c 8000000 /dev/zero >&2; head -c 8000000 /dev/zero")).await.unwrap();
        assert_eq!((loud.stdout.len(), loud.stderr.len()), (8_000_000, 8_000_000));
    }
    let slow = ShellCommand::new("sleep 60").timeout(Duration::from_millis(200));
    assert_fails(shell.exec(slow).await, "did not end within");
    assert_fails(shell.exec(ShellCommand::new("head -c 268435457 /dev/zero")).await, "over 256 MiB");
    assert_eq!(text(&shell, "echo still here").await, "still here\n");

    let fresh = || shell.run(ShellCommand::new("true").new_connection());
    rig.run("echo 'head -c 256K /dev/zero' >/root/.ssh/rc");
    fresh().await.unwrap();
    rig.run("echo 'printf x' >>/root/.ssh/rc");
    assert_fails(fresh().await, "the login prints over 256 KiB");
}

#[tokio::test]
async fn input_arrives_whole_and_is_never_run() {
    let rig = Rig::boot(1);
    let (shell, file) = (rig.root_shell(), rig.folder.path().join("large"));
    let content = (0..=250).collect::<Vec<u8>>().repeat(400_000);
    std::fs::write(&file, &content).unwrap();
    let hash = shell.run(ShellCommand::new("sha256sum").input(ShellInput::File(file))).await.unwrap();
    assert_eq!(&hash[..64], sha256(&content).as_bytes());

    let unread = ShellInput::Bytes(Content::plain("touch /ran\n".repeat(1_000_000)));
    assert_eq!(shell.run(ShellCommand::new("echo done").input(unread)).await.unwrap(), b"done\n");
    assert_eq!(rig.machines.read("m1", "/ran"), None);
}

#[tokio::test]
async fn a_large_input_gets_a_connection_of_its_own_unless_the_host_key_has_changed() {
    let rig = Rig::boot(1);
    let shell = rig.root_shell();
    let input = ShellInput::Bytes(Content::plain(vec![7; 40_000_000]));
    let upload = ShellCommand::new("wc -c; echo $SSH_CONNECTION").input(input);
    let over_kept = format!("40000000\n{}", text(&shell, "echo $SSH_CONNECTION").await);
    let printed = String::from_utf8(shell.run(upload.clone()).await.unwrap()).unwrap();
    assert!(printed.starts_with("40000000\n") && printed != over_kept, "{printed}");

    let unread = ShellCommand { script: "echo no >&2; exit 3".to_owned(), ..upload.clone() };
    let output = shell.exec(unread).await.unwrap();
    assert_eq!((output.status, &*output.stderr), (3, &b"no\n"[..]));

    rig.run("cd /etc/ssh; rm ssh_host_*; ssh-keygen -q -t ed25519 -N '' -f ssh_host_ed25519_key");
    rig.run("systemctl restart ssh");
    assert_eq!(String::from_utf8(shell.run(upload).await.unwrap()).unwrap(), over_kept);
}

#[tokio::test]
async fn input_that_is_cut_short_is_not_taken_for_whole() {
    let rig = Rig::boot(1);
    let script = "echo $$ >/pid; until [ -e /go ]; do sleep 0.05; done; cat >/part; mv /part /whole";
    let command = ShellCommand::new(script).input(ShellInput::Bytes(Content::plain(vec![7; 20_000_000]))).exclusive();
    let shell = rig.root_shell();
    rig.poll_until("test -s /pid", shell.exec(command)).await;
    rig.run("touch /go");
    rig.wait_until("! test -e /proc/$(cat /pid)/fd/9").await;
    assert!(rig.succeeds("test -s /part && ! test -e /whole"));
}

#[tokio::test]
async fn an_exclusive_command_outlives_its_connection_and_its_lock_ends_with_it() {
    let mut rig = Rig::boot(1);
    let script = "echo $$ >/pid; until [ -e /go ]; do echo out; echo err >&2; sleep 0.05; done; touch /done";
    for ending in ["touch /go", "kill -s KILL -- -$(cat /pid)"] {
        rig.run("rm -f /go /pid /done");
        let shell = rig.root_shell();
        rig.poll_until("test -s /pid", shell.exec(ShellCommand::new(script).exclusive())).await;
        rig.run("kill -s KILL $(cut -d' ' -f4 /proc/$(cat /pid)/stat); sleep 0.3");
        rig.disconnect();
        assert!(rig.facts().await.locked);
        assert_fails(rig.root_shell().exec(ShellCommand::new("true").exclusive()).await, "holds the machine's lock");
        rig.run(ending);
        eventually("the lock is free", async || !rig.facts().await.locked).await;
        assert_eq!(rig.succeeds("test -e /done"), ending == "touch /go");
    }
    rig.root_shell().run(ShellCommand::new("sleep 60 &").exclusive()).await.unwrap();
    assert!(!rig.facts().await.locked);
}

#[tokio::test]
async fn many_commands_share_one_connection_within_max_sessions() {
    let mut rig = Rig::boot(1);
    for limit in [10, 1] {
        access::configure_sshd(&rig, "m1", &format!("MaxSessions {limit}"));
        rig.disconnect();
        rig.facts().await;
        let shell = rig.root_shell();
        let mut connections = join_all((0..25).map(|_| text(&shell, "sleep 0.02; echo $SSH_CONNECTION"))).await;
        connections.dedup();
        assert_eq!(connections.len(), 1);
        let fresh = shell.run(ShellCommand::new("echo $SSH_CONNECTION").new_connection()).await.unwrap();
        assert_ne!(fresh, connections[0].as_bytes());
    }
}

#[tokio::test]
async fn a_command_waits_for_a_session_whose_process_is_slow_to_exit() {
    let mut rig = Rig::boot(1);
    // libssh2 takes any packet for the answer to its close. Here that is a keepalive, while the process still runs.
    let slow_exit = r#"ForceCommand sh -c "$SSH_ORIGINAL_COMMAND"; sleep 2.5"#;
    access::configure_sshd(&rig, "m1", &format!(r"MaxSessions 1\nClientAliveInterval 1\n{slow_exit}"));
    rig.disconnect();
    let shell = rig.root_shell();
    assert_eq!(text(&shell, "echo $SSH_CONNECTION").await, text(&shell, "echo $SSH_CONNECTION").await);
}

#[tokio::test]
async fn an_sshd_that_allows_no_session_is_named() {
    let mut rig = Rig::boot(1);
    access::configure_sshd(&rig, "m1", "MaxSessions 0");
    rig.disconnect();
    assert_fails(rig.root_shell().exec(ShellCommand::new("true")).await, "check MaxSessions");
}

#[tokio::test]
async fn a_tunnel_carries_both_ways_beside_one_that_is_not_read_and_works_after_a_reboot() {
    let rig = Rig::boot(1);
    let shell = rig.root_shell();
    for _ in 0..2 {
        rig.run("systemd-run -q socat TCP-LISTEN:7,fork,bind=127.0.0.1 EXEC:cat");
        rig.run("systemd-run -q socat -U TCP-LISTEN:19,fork,bind=127.0.0.1 OPEN:/dev/zero");
        eventually("both listen", async || rig.run("ss -Hltn src 127.0.0.1").lines().count() == 2).await;
        let _unread = shell.open_tcp("127.0.0.1", 19).await.unwrap();
        let (mut from, mut to) = tokio::io::split(shell.open_tcp("127.0.0.1", 7).await.unwrap());
        let (sent, mut echoed) = (b"0123456789".repeat(500_000), vec![0; 5_000_000]);
        tokio::try_join!(to.write_all(&sent), from.read_exact(&mut echoed)).unwrap();
        assert!(sent == echoed);
        assert_fails(shell.open_tcp("127.0.0.1", 9).await, "cannot reach 127.0.0.1:9 via");

        let boot = rig.facts().await.boot_id.clone();
        rig.machines.kill("m1");
        rig.machines.start("m1");
        assert_ne!(rig.facts().await.boot_id, boot);
    }
}

/// In the numbers of `Leases`, this stops the whole test for longer than a term, as if it were suspended.
const FREEZE: u64 = 0;

/// A store that holds the lease with each of these numbers in turn, one for each time it is asked, and then the last.
struct Leases(Arc<StoredState>, Mutex<Vec<u64>>);

#[async_trait::async_trait]
impl StateStore for Leases {
    fn stored(&self) -> Arc<StoredState> {
        self.0.clone()
    }

    fn lease_number(&self) -> Option<u64> {
        let mut numbers = self.1.lock();
        if numbers.first() == Some(&FREEZE) {
            numbers.remove(0);
            std::thread::sleep(Duration::from_secs(5));
        }
        if numbers.len() > 1 { Some(numbers.remove(0)) } else { numbers.first().copied() }
    }

    async fn lease_lost(&self) -> String {
        std::future::pending().await
    }

    async fn refresh(&self) -> anyhow::Result<bool> {
        unreachable!()
    }

    async fn acquire(&self, _: &str, _: StateUpdate) -> anyhow::Result<Acquired> {
        unreachable!()
    }

    async fn change(&self, _: &str, _: StateUpdate) -> anyhow::Result<()> {
        unreachable!()
    }

    async fn release(&self, _: &str, _: StateUpdate) -> anyhow::Result<()> {
        unreachable!()
    }
}

impl Rig {
    /// The shell of another process, which believes that it holds that orb's lease.
    fn shell_under(&self, orb: &str, numbers: &[u64]) -> Arc<dyn Shell> {
        let store = Leases(Arc::new(StoredState::new(orb.parse().unwrap())), Mutex::new(numbers.to_vec()));
        let hosts = SshHosts::new(Some(self.folder.path().join("ssh_config")));
        let hosts = hosts.fenced_by(Arc::new(store), Duration::from_secs(3));
        hosts.shell(&self.env, &machine("m1", self.access("m1"), &DesiredHost::default()))
    }
}

#[tokio::test]
async fn a_host_refuses_a_command_under_an_older_lease_of_the_same_orb() {
    let rig = Rig::boot(1);
    for (exclusive, old, new) in [(true, 9, 10), (false, 11, 1_800_000_000_000)] {
        let write = |text| ShellCommand { exclusive, ..ShellCommand::new("echo $text >/file").var("text", text) };
        let old_holder = rig.shell_under("0a", &[old]);
        old_holder.run(write("old")).await.unwrap();
        rig.shell_under("0a", &[new]).run(write("new")).await.unwrap();
        assert_fails(old_holder.exec(write("old")).await, "it has seen a newer lease");
        assert_fails(rig.shell_under("0a", &[new, new + 1]).exec(write("late")).await, "the lease ended before");
        let found = rig.run("cat /file /run/orbiter.lease.*; ls /run/orbiter.lease.0a.*");
        assert_eq!(found, format!("new\n/run/orbiter.lease.0a.{new}\n"));

        rig.shell_under("0b", &[1]).run(write("another orb")).await.unwrap();
        rig.shell_under("0a", &[]).run(write("node exec")).await.unwrap();
    }

    let script = "touch /started; until [ -e /go ]; do sleep 0.05; done; cat >/dev/null; touch /overtaken";
    let upload = ShellCommand::new(script).input(ShellInput::Bytes(Content::plain(vec![7; 2_000_000])));
    let old_holder = rig.shell_under("0c", &[1]);
    let (ended, ()) = tokio::join!(old_holder.exec(upload), async {
        rig.wait_until("test -e /started").await;
        rig.shell_under("0c", &[2]).run(ShellCommand::new("touch /go")).await.unwrap();
    });
    assert_fails(ended, "killed");
    assert_eq!(rig.machines.read("m1", "/overtaken"), None);

    // An upload that gets no further is ended too, since the next holder may need what it has locked.
    let old_holder = rig.shell_under("0d", &[1]);
    let stuck = ShellCommand::new("exec flock /lock sh -c 'touch /locked; sleep 600'");
    let mut stuck = old_holder.exec(stuck.input(ShellInput::Bytes(Content::plain(vec![7; 2_000_000]))));
    rig.poll_until("test -e /locked", &mut stuck).await;
    rig.shell_under("0d", &[2]).run(ShellCommand::new("flock --timeout 30 /lock true")).await.unwrap();
}

#[tokio::test]
async fn the_secret_part_of_a_script_runs_whole_and_on_no_command_line_or_not_at_all() {
    let rig = Rig::boot(1);
    let with_secret = |lines: &str| {
        let secret = orbiter_engine::secret::Secret::derived(lines.to_owned());
        ShellCommand::new("printf first").input(ShellInput::Script(secret)).exclusive()
    };
    let lines =
        "word=hunter2; grep -sa 'hunte[r]2' /proc/[0-9]*/cmdline || :\necho \" é\u{81} $word\"; cat; false && :\n\n";
    let output = rig.shell_under("0a", &[2]).exec(with_secret(lines)).await.unwrap();
    assert_eq!((output.status, output.stdout), (1, "first é\u{81} hunter2\n".into()));

    assert_fails(rig.shell_under("0a", &[1]).exec(with_secret("touch /done")).await, "newer lease");
    let late = rig.shell_under("0a", &[2, FREEZE, 2]).exec(with_secret("touch /done")).await;
    assert_fails(late, "gave up waiting for the command");
    assert_eq!(rig.machines.read("m1", "/done"), None);
}

#[tokio::test]
async fn a_silent_holder_loses_the_lock_unless_its_command_has_arrived() {
    let rig = Rig::boot(1);
    let wait = "touch /started; until [ -e /go ]; do sleep 0.05; done";
    let upload = |script: String, size| {
        ShellCommand::new(script).input(ShellInput::Bytes(Content::plain(vec![7; size]))).exclusive()
    };
    let holder = rig.shell_under("0a", &[1]);

    let late = rig.shell_under("0a", &[1, FREEZE, 1]).exec(upload("touch /done".to_owned(), 1)).await;
    assert_fails(late, "gave up waiting for the command");

    // A future that is no longer polled stands for a bastion that has frozen with its connection open.
    let mut cut_off = holder.exec(upload(format!("{wait}; cat >/dev/null; touch /done"), 20_000_000));
    rig.poll_until("test -e /started", &mut cut_off).await;
    rig.run("touch /go");
    eventually("the lock is free", async || !rig.facts().await.locked).await;
    assert_eq!(rig.machines.read("m1", "/done"), None);

    rig.run("rm /go /started");
    let mut arrived = holder.exec(upload(format!("cat >/dev/null; {wait}; touch /done"), 100_000));
    rig.poll_until("test -e /started", &mut arrived).await;
    let (standby, held) = (rig.shell_under("0a", &[2]), format!("{} holds", orbiter_engine::process::identity()));
    eventually("the lock is older than the lease", async || {
        let refusal = standby.run(ShellCommand::new("true").exclusive()).await.unwrap_err().to_string();
        assert!(refusal.contains(&held), "{refusal}");
        !(0..5).any(|seconds| refusal.contains(&format!("has for {seconds}s")))
    })
    .await;
    rig.run("touch /go");
    rig.wait_until("test -e /done").await;
}

#[tokio::test]
async fn a_probe_that_is_given_up_leaves_no_process_and_a_read_only_run_is_named() {
    let rig = Rig::boot(1);
    let remote = rig.hosts.remote(&rig.env, &machine("m1", rig.access("m1"), &DesiredHost::default()));
    let output = remote.observe("echo one; false; echo two").await.unwrap();
    assert_eq!((output.status, &*output.stdout), (1, &b"one\n"[..]));
    let is_sleeping = "grep -qsa '^sleep.12345' /proc/[0-9]*/cmdline";
    rig.poll_until(is_sleeping, remote.observe("sleep 12345 | cat")).await;
    eventually("it is gone", async || !rig.succeeds(is_sleeping)).await;

    rig.run("mount --rbind /run /run; mount -o remount,bind,ro /run");
    for exclusive in [false, true] {
        let command = ShellCommand { exclusive, ..ShellCommand::new("true") };
        assert_fails(rig.shell_under("0a", &[1]).exec(command).await, "cannot create a file in /run");
    }
}
