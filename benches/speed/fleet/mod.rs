//! Hosts with a real sshd each, and the work that every tool gets on them: 20 files and 5 packages.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use orbiter_testkit::Machines;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::figures::seconds;

pub const MACHINE: &str = "m1";
/// The base system has these packages, so a tool only has to find that out.
pub const PACKAGES: [&str; 5] = ["curl", "haproxy", "nftables", "socat", "sudo"];
pub const FOLDER: &str = "/srv/app";
pub const MODE: &str = "0644";
const FIRST_PORT: u16 = 2201;

/// The names and contents of files of about 1 kB each. Only the first depends on the revision.
pub fn files(count: usize, revision: usize) -> Vec<(String, String)> {
    let content = |number: usize| {
        let settings: String = (0..40).map(|line| format!("setting_{number}_{line} = some value\n")).collect();
        format!("# revision {}\n{settings}", if number == 0 { revision } else { 0 })
    };
    (0..count).map(|number| (format!("{number:04}.conf"), content(number))).collect()
}

pub struct BenchFleet {
    pub machines: Machines,
    pub hosts: Vec<SocketAddr>,
}

impl BenchFleet {
    pub fn start(count: u16) -> Self {
        let machines = Machines::boot(1);
        machines.run(MACHINE, &format!("count={count} first_port={FIRST_PORT}\n{}", include_str!("hosts.sh")));
        let address = machines.address(MACHINE);
        let hosts = (0..count).map(|index| SocketAddr::from((address, FIRST_PORT + index))).collect();
        let known_hosts = machines.key_file().with_file_name("known_hosts");
        std::fs::write(known_hosts, format!("* {}\n", machines.host_key(MACHINE))).expect("a writable folder");
        Self { machines, hosts }
    }

    pub fn tree(&self, hosts: &[SocketAddr], files: &[(String, String)]) -> Value {
        let host_key = self.machines.host_key(MACHINE);
        let machine = |(index, host): (usize, &SocketAddr)| json!({"name": format!("h{index}"), "address": host.ip(), "ssh": {"port": host.port()}, "hostKey": host_key});
        let file = |(name, content): &(String, String)| {
            (format!("{FOLDER}/{name}"), json!({"content": content, "mode": MODE}))
        };
        let spec = json!({
            "ssh": {"user": "root", "keyFile": self.machines.key_file()},
            "host": {"packages": PACKAGES, "files": files.iter().map(file).collect::<Map<_, _>>()},
            "pools": {"all": {"machines": hosts.iter().enumerate().map(machine).collect::<Vec<_>>()}},
        });
        json!({"kind": "Orb", "name": "test", "providers": {"dc": {"kind": "StaticProvider", "spec": spec}}})
    }

    /// The time of `ssh HOST true` to all these hosts at once.
    pub fn ssh_true(&self, hosts: &[SocketAddr]) -> f64 {
        self.ssh(hosts, "true", Path::new("/dev/null"), "")
    }

    /// The time of `ssh HOST COMMAND <INPUT` to all these hosts at once. Each must print `output`.
    pub fn ssh(&self, hosts: &[SocketAddr], command: &str, input: &Path, output: &str) -> f64 {
        let (key, known_hosts) = (self.machines.key_file(), self.machines.key_file().with_file_name("known_hosts"));
        let start = |host: &SocketAddr| {
            let mut ssh = Command::new("ssh");
            ssh.args(["-F", "none", "-o", "BatchMode=yes", "-o", "IdentityAgent=none", "-c", "aes128-gcm@openssh.com"]);
            ssh.arg(format!("-oUserKnownHostsFile={}", known_hosts.display())).arg("-i").arg(&key);
            ssh.args([&format!("-p{}", host.port()), &format!("root@{}", host.ip()), command]);
            ssh.stdin(File::open(input).expect("the input exists"))
                .stdout(Stdio::piped())
                .spawn()
                .expect("ssh is installed")
        };
        seconds(|| {
            let running: Vec<_> = hosts.iter().map(start).collect();
            for ssh in running {
                let ended = ssh.wait_with_output().expect("it is our child");
                assert!(ended.status.success() && ended.stdout == output.as_bytes(), "{command}: {ended:?}");
            }
        })
    }

    /// Takes the files and Orbiter's records off all hosts.
    pub fn wipe(&self) {
        self.machines.run(MACHINE, "find /opt/hosts -mindepth 3 -delete; sync -f /opt/hosts");
    }

    /// Asserts that the first `count` hosts have these files and no others, with the right content and attributes.
    #[track_caller]
    pub fn assert_done(&self, count: usize, files: &[(String, String)]) {
        let script = format!(
            "for host in $(seq {count}); do cd /opt/hosts/$host/app; ls -A | xargs stat -c '%n %#a %U:%G'; cat -- * | sha256sum; done"
        );
        let listing: String = files.iter().map(|(name, _)| format!("{name} {MODE} root:root\n")).collect();
        let hash = hex::encode(Sha256::digest(files.iter().map(|(_, content)| content.as_str()).collect::<String>()));
        assert_eq!(self.machines.run(MACHINE, &script), format!("{listing}{hash}  -\n").repeat(count));
    }

    /// When a file last changed on any host, in seconds since 1970. The hosts share our clock.
    pub fn last_change(&self) -> f64 {
        let times = self.machines.run(MACHINE, "find /opt/hosts/*/app -type f -printf '%C@\\n'");
        times.lines().map(|time| time.parse().expect("a time")).fold(0.0, f64::max)
    }
}
