//! OpenSSH's own client, for one command with a large input. libssh2 encrypts 16 bytes per call, which is far slower.
//!
//! The client repeats a login that libssh2 has just made: it accepts only that host key, and offers only that key of
//! ours. It reads both from files in memory, and no ssh_config.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use anyhow::{Context, ensure};
use orbiter_engine::process;
use rustix::fs::{MemfdFlags, memfd_create};
use ssh_key::PublicKey;
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};

use super::config::Destination;
use super::hop::{Hop, VerifiedConnection};
use super::identity::SshIdentity;
use super::login::{CIPHERS, read_identity};

/// Below this size a second login costs more than it saves.
pub const SMALLEST_INPUT: u64 = 32 << 20;

const OPTIONS: [&str; 11] = [
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "GlobalKnownHostsFile=/dev/null",
    "UpdateHostKeys=no",
    "CheckHostIP=no",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "PreferredAuthentications=publickey",
    // The default's post-quantum exchange, which libssh2 lacks too, takes longer than many a transfer.
    "KexAlgorithms=curve25519-sha256,ecdh-sha2-nistp256",
    // ssh gives up after three unanswered keepalives. That is 30 s, as for a connection of libssh2.
    "ServerAliveInterval=10",
    "LogLevel=ERROR",
];

/// Dropping it kills the client, which the host takes for a lost connection.
pub struct OpenSsh {
    to: Destination,
    known_hosts: File,
    key: File,
    child: Option<Child>,
}

impl OpenSsh {
    /// Fails for a login through a jump host, a proxy, an agent or a certificate.
    pub async fn repeating(hop: &Hop, connection: &VerifiedConnection) -> anyhow::Result<Self> {
        let (to, jump) = hop.resolve().await?;
        ensure!(jump.is_none() && to.proxy_command.is_none(), "the route is not direct");
        ensure!(to.user == connection.login.user, "ssh_config has changed since the login");
        let used = PublicKey::from_openssh(connection.login.key.as_deref().context("the login used a certificate")?)?;
        let mut identities: Vec<_> = hop.access.keys.iter().map(SshIdentity::read).collect();
        identities.extend(to.identities.iter().filter_map(|file| read_identity(file).ok()));
        identities.retain(|identity| identity.public.as_ref() == Some(used.key_data()));
        let key = identities.into_iter().find_map(|identity| identity.private.ok());
        let key = in_memory(key.context("only the agent has the key")?.expose())?;
        let host_key = connection.host_key().context("the host key is unknown")?;
        Ok(Self { to, known_hosts: in_memory(format!("* {host_key}\n").as_bytes())?, key, child: None })
    }

    pub fn start(&mut self, line: &str) -> anyhow::Result<(ChildStdin, ChildStdout, ChildStderr)> {
        // ssh closes the descriptors that it inherits, so it opens ours.
        let path = |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        let mut ssh = process::command("ssh");
        ssh.args(["-F", "/dev/null", "-T", "-c", CIPHERS]).args(OPTIONS.map(|option| format!("-o{option}")));
        ssh.arg(format!("-oUserKnownHostsFile={}", path(&self.known_hosts))).arg("-i").arg(path(&self.key));
        ssh.arg(format!("-p{}", self.to.port)).arg("-l").arg(&self.to.user).arg("--").arg(&self.to.host).arg(line);
        // In a group of its own, it gets no Ctrl-C that is meant for Orbiter.
        ssh.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = self.child.insert(ssh.spawn().context("cannot start ssh")?);
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((input, stdout), stderr) = pipes.context("ssh has no pipes")?;
        Ok((input, stdout, stderr))
    }
}

fn in_memory(content: &[u8]) -> anyhow::Result<File> {
    let mut file = File::from(memfd_create("ssh", MemfdFlags::CLOEXEC).context("cannot make a file in memory")?);
    // ssh refuses a key whose mode lets others read it.
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.write_all(content)?;
    Ok(file)
}
