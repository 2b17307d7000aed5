//! Running commands on a machine, whatever carries them there.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

use crate::secret::{Content, Secret, scrub};

/// Where marks and inventories live on a machine.
pub const STATE_FOLDER: &str = "/var/lib/orbiter";

/// A POSIX `sh` script, run as root with `set -eu`.
#[derive(Clone, Debug)]
pub struct ShellCommand {
    /// Never holds a secret: it may show in the machine's process list. Secrets go in `input`.
    pub script: String,
    pub input: ShellInput,
    pub timeout: Duration,
    /// Takes the machine's lock, which the probe sees, and runs on if the connection is lost.
    pub exclusive: bool,
    /// Logs in anew for this one command, which proves that the machine still admits us.
    pub new_connection: bool,
}

#[derive(Clone, Debug)]
pub enum ShellInput {
    Nothing,
    Bytes(Content),
    /// A file of the bastion, streamed.
    File(PathBuf),
    /// Sent end to end, without being joined in memory.
    Parts(Vec<Content>),
    /// More lines of the script, which may hold secrets. A machine starts fewer programs for them than for a stream,
    /// but they must arrive within one term of the lease, so they should be short.
    Script(Secret),
}

impl ShellCommand {
    pub fn new(script: impl Into<String>) -> Self {
        let timeout = Duration::from_mins(1);
        Self { script: script.into(), input: ShellInput::Nothing, timeout, exclusive: false, new_connection: false }
    }

    /// Sets a shell variable ahead of the script. This is the one way for a value to reach a script, and it stays text.
    pub fn var(mut self, name: &'static str, value: impl ToString) -> Self {
        self.script = format!("{name}={}\n{}", quote(&value.to_string()), self.script);
        self
    }

    pub fn input(self, input: ShellInput) -> Self {
        Self { input, ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn exclusive(self) -> Self {
        Self { exclusive: true, ..self }
    }

    pub fn new_connection(self) -> Self {
        Self { new_connection: true, ..self }
    }
}

/// Makes one shell word of any text. NUL, which no shell can hold, becomes U+FFFD.
pub fn quote(text: &str) -> String {
    let text = text.replace('\0', "\u{fffd}");
    shlex::try_quote(&text).map(String::from).unwrap_or_default()
}

/// How a command ended. A command that was killed, cut off or timed out gives an error instead.
pub struct ShellOutput {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// A part of the output of a command that is still running.
pub enum OutputChunk {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
}

/// Columns and rows.
pub type WindowSize = (u16, u16);

/// The terminal of a person, for which a machine is to make a pseudo-terminal.
pub struct PtyRequest {
    /// The value of `TERM`.
    pub term: String,
    pub size: WindowSize,
    pub resizes: mpsc::UnboundedReceiver<WindowSize>,
}

/// Root's login shell on a pseudo-terminal.
pub struct Pty {
    /// What the shell has printed before `stream` was handed over.
    pub first_output: Vec<u8>,
    pub stream: Box<dyn ShellStream>,
    /// Gives an error if the shell was killed or the connection was lost.
    pub status: oneshot::Receiver<i32>,
}

/// The end of a program's output, scrubbed and on one line, for an error message.
pub fn last_lines(output: &[u8]) -> String {
    const LINES: usize = 6;
    const MAX_LINE_LENGTH: usize = 400;
    let text = scrub(&String::from_utf8_lossy(output));
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let tail = lines[lines.len().saturating_sub(LINES)..].iter();
    let joined =
        tail.map(|line| line.chars().take(MAX_LINE_LENGTH).collect::<String>()).collect::<Vec<_>>().join(" | ");
    if joined.contains("No space left on device") { joined + "; free some space on that disk" } else { joined }
}

pub trait ShellStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ShellStream for T {}

/// One machine. Connects on first use, and again after the connection is lost.
#[async_trait]
pub trait Shell: Send + Sync {
    async fn exec(&self, command: ShellCommand) -> anyhow::Result<ShellOutput>;

    /// Like `exec`, but sends the output to `sink` as it comes, whatever its size. Returns the exit status.
    async fn stream(&self, command: ShellCommand, sink: mpsc::Sender<OutputChunk>) -> anyhow::Result<i32> {
        let ShellOutput { status, stdout, stderr } = self.exec(command).await?;
        sink.send(OutputChunk::Stdout(stdout)).await?;
        sink.send(OutputChunk::Stderr(stderr)).await?;
        Ok(status)
    }

    async fn open_pty(&self, _request: PtyRequest) -> anyhow::Result<Pty> {
        bail!("this connection offers no terminal; use `orbiter node exec`")
    }

    /// A TCP connection made from the machine.
    async fn open_tcp(&self, host: &str, port: u16) -> anyhow::Result<Box<dyn ShellStream>>;

    /// Runs a script that changes nothing, and so needs no lease.
    async fn observe(&self, script: &str) -> anyhow::Result<ShellOutput> {
        self.exec(ShellCommand::new(script)).await
    }

    /// Like `exec`, but any status other than 0 is an error. Returns standard output.
    async fn run(&self, command: ShellCommand) -> anyhow::Result<Vec<u8>> {
        let output = self.exec(command).await?;
        ensure!(output.status == 0, "exit status {}: {}", output.status, last_lines(&output.stderr));
        Ok(output.stdout)
    }
}

#[cfg(test)]
mod tests {
    use orbiter_testkit::hostile::{self, SHELLS, for_all, run_script};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn any_text_reaches_a_script_as_it_is() {
        let texts = proptest::collection::vec(prop_oneof![4 => hostile::text(), 1 => "[^/]{0,8}"], 1..20);
        for_all(48, texts, |texts| {
            let show = r#"printf '%s\0' "$value" "$@""#;
            let words: Vec<_> = texts.iter().map(|text| quote(text)).collect();
            let command = ShellCommand::new(format!("set -- {}\n{show}", words.join(" "))).var("value", &texts[0]);
            let expected: String =
                texts[..1].iter().chain(&texts).map(|it| it.replace('\0', "\u{fffd}") + "\0").collect();
            // On its way to a host, the whole script is quoted once more.
            let script = format!("eval {}", quote(&command.script));
            for shell in SHELLS {
                assert_eq!(run_script(shell, &script, b"").stdout, expected, "{shell}");
            }
        });
    }
}
