//! A root `sh` on a host, and our side of the protocol in `terminal.sh`.
//!
//! Scripts travel on standard input, so the login shell sees one fixed line and no command line holds anything of
//! ours. A script has ended only when its end marker has come with a status; a channel that merely closes is an error.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::process;
use orbiter_engine::secret::{Content, Secret};
use orbiter_engine::shell::{OutputChunk, ShellCommand, ShellInput, ShellOutput, last_lines, quote};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::mpsc;
use tokio_util::either::Either;
use tokio_util::io::StreamReader;

use super::driver::{ChannelPurpose, OpenError};
use super::fencing::FencingToken;
use super::hop::VerifiedConnection;
use super::openssh::OpenSsh;
use crate::script_text::compact;

/// Each of these three command lines means the same to sh, bash, zsh, fish and csh.
const AS_ROOT: &str = r#"exec sh -s "$SSH_CONNECTION""#;
const WITH_SUDO: &str = r#"exec sh -c 'export LC_ALL=C; sudo -n -H sh -s "$SSH_CONNECTION" || sudo -n -l >&2'"#;
const WITH_PASSWORD: &str = r#"exec sh -c 'export LC_ALL=C; exec sudo -S -p orbiter-needs-password: -H sh -c "echo orbiter-is-root >&2; exec sh -s \"\$0\"" "$SSH_CONNECTION"'"#;
pub(super) const PROMPT: &str = "orbiter-needs-password:";
/// Includes the newline, since sudo quotes the command when it refuses it.
const IS_ROOT: &str = "orbiter-is-root\n";
const OUTPUT: OutputLimit = OutputLimit { bytes: 256 << 20, excess: "the output is over 256 MiB; send it to a file" };
const LOGIN_NOISE: OutputLimit =
    OutputLimit { bytes: 256 << 10, excess: "the login prints over 256 KiB; quieten its scripts" };
/// Lets a script start. It follows the secret part of the script, where it is a comment.
const START_SIGNAL: &[u8] = b"#";
const CHUNK: usize = 256 << 10;
/// However short the lease, a host waits this long for more of a command.
const LEAST_TIMEOUT: Duration = Duration::from_secs(3);

/// How many bytes may precede a marker, and the error if there are more.
struct OutputLimit {
    bytes: usize,
    excess: &'static str,
}

static PROTOCOL: LazyLock<String> = LazyLock::new(|| compact(include_str!("terminal.sh")));

/// Why no root shell got the script.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The script did not run, so it is safe to try again on a new connection.
    #[error("the connection was lost; check that the machine is up")]
    Lost,
    #[error("sudo refuses the password of {0}; correct the secret in `ssh.sudoPassword`")]
    WrongPassword(String),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

type Stdout = DelimitedOutput<Either<ReadHalf<DuplexStream>, ChildStdout>>;
type Stderr = DelimitedOutput<Either<DuplexStream, ChildStderr>>;

#[derive(Clone, Copy)]
pub struct Script<'a> {
    /// Definitions that the text needs, and that each shell gets only once.
    pub library: &'static str,
    pub text: &'a str,
}

pub struct Terminal {
    user: String,
    input: Either<WriteHalf<DuplexStream>, ChildStdin>,
    stdout: Stdout,
    stderr: Stderr,
    marker: String,
    /// The definitions that the shell has been sent.
    libraries: Vec<&'static str>,
    /// The client that carries the streams, unless a channel of the connection does.
    _client: Option<OpenSsh>,
}

impl Terminal {
    pub async fn open(
        connection: &VerifiedConnection,
        password: Option<&Secret>,
        mut client: Option<OpenSsh>,
    ) -> Result<Self, StartError> {
        let user = connection.login.user.clone();
        let line = match password {
            _ if user == "root" => AS_ROOT,
            None => WITH_SUDO,
            Some(_) => WITH_PASSWORD,
        };
        let (input, stdout, stderr) = if let Some(client) = &mut client {
            let (input, stdout, stderr) = client.start(line)?;
            (Either::Right(input), Either::Right(stdout), Either::Right(stderr))
        } else {
            let ends = connection.ssh.open(ChannelPurpose::Command(line)).await.map_err(explain_open_error)?;
            let (stdout, input) = tokio::io::split(ends.data);
            (Either::Left(input), Either::Left(stdout), Either::Left(ends.errors))
        };
        let (stdout, stderr) = (DelimitedOutput::new(stdout), DelimitedOutput::new(stderr));
        let mut this =
            Self { user, input, stdout, stderr, marker: String::new(), libraries: Vec::new(), _client: client };
        if let (Some(password), WITH_PASSWORD) = (password, line) {
            this.answer_sudo(password).await?;
        }
        Ok(this)
    }

    /// Sends the password once, and only when sudo asks: a shell that got it would run it.
    async fn answer_sudo(&mut self, password: &Secret) -> Result<(), StartError> {
        let mut has_answered = false;
        loop {
            match self.stderr.until_any(&[PROMPT, IS_ROOT]).await? {
                Some(IS_ROOT) => return Ok(()),
                Some(_) if has_answered => return Err(StartError::WrongPassword(self.user.clone())),
                Some(_) => {
                    let line = Secret::derived([password.expose(), b"\n"].concat());
                    has_answered = self.input.write_all(line.expose()).await.is_ok();
                }
                // With `passwd_tries=1`, sudo does not ask again.
                None if String::from_utf8_lossy(&self.stderr.buffer).contains("incorrect password") => {
                    return Err(StartError::WrongPassword(self.user.clone()));
                }
                None => return Err(explain(&self.user, &self.stderr.buffer)),
            }
        }
    }

    /// Sends a script, and returns once the shell has it. A script with a `barrier` then waits for `finish`.
    pub async fn start(&mut self, script: Script<'_>, barrier: Option<&StartBarrier>) -> Result<(), StartError> {
        self.marker = hex::encode(rand::random::<[u8; 16]>());
        let marker = &self.marker;
        let call = match barrier {
            None => format!("{{ orbiter_observe {marker} {}; }}\n", quote(script.text)),
            Some(barrier) => {
                format!("{{ orbiter_perform {marker} {} {}; }}\n", quote(script.text), barrier.arguments())
            }
        };
        let mut missing = vec![PROTOCOL.as_str(), script.library];
        missing.retain(|library| !self.libraries.contains(library));
        self.libraries.extend(&missing);
        let input = &mut self.input;
        let sent = async move {
            // If the shell has ended, reading its output reports the cause.
            let _ = input.write_all((missing.concat() + &call).as_bytes()).await;
            anyhow::Ok(())
        };
        let ((), stdout, stderr) =
            tokio::try_join!(sent, self.stdout.until(marker, &LOGIN_NOISE), self.stderr.until(marker, &LOGIN_NOISE))?;
        if stdout.is_some() && stderr.is_some() {
            return Ok(());
        }
        Err(explain(&self.user, &[&*self.stdout.buffer, &self.stderr.buffer].concat()))
    }

    /// Lets the script start, and streams the input while it collects the output, or sends it to `sink`.
    pub async fn finish(
        mut self,
        input: impl AsyncRead + Unpin,
        barrier: &StartBarrier,
        sink: Option<mpsc::Sender<OutputChunk>>,
    ) -> anyhow::Result<ShellOutput> {
        let (to, marker) = (&mut self.input, &self.marker);
        let feed = async {
            let (mut input, mut sent) = (input.take(barrier.input_size), 0);
            let mut chunk = [barrier.secret_script.as_ref().map_or(&[][..], Secret::expose), START_SIGNAL].concat();
            // A script may end without reading its input; its status says whether that is a failure.
            while !chunk.is_empty() && to.write_all(&chunk).await.is_ok() {
                chunk.clear();
                chunk.reserve(CHUNK);
                sent += input.read_buf(&mut chunk).await.context("cannot read the input")? as u64;
                let has_shrunk = chunk.is_empty() && sent != barrier.input_size;
                ensure!(!has_shrunk, "the input shrank while it was sent; try again");
            }
            let _ = to.write_all(format!("{marker}\n").as_bytes()).await;
            std::future::pending().await
        };
        let output = async {
            if let Some(sink) = &sink {
                let stdout = self.stdout.forward_until(marker, sink, OutputChunk::Stdout);
                tokio::try_join!(stdout, self.stderr.forward_until(marker, sink, OutputChunk::Stderr))?;
            }
            collect(&mut self.stdout, &mut self.stderr, marker).await
        };
        tokio::select! {
            output = output => output,
            failure = feed => failure,
        }
    }

    /// The output of a script without a barrier.
    pub async fn output(&mut self) -> anyhow::Result<ShellOutput> {
        collect(&mut self.stdout, &mut self.stderr, &self.marker).await
    }
}

/// Holds a script back until `finish`, so that Orbiter knows whether it may have run.
pub struct StartBarrier {
    pub input_size: u64,
    secret_script: Option<Secret>,
    exclusive: bool,
    /// How long the host waits for the signal to start, and for more of the input.
    timeout: Duration,
    token: Option<FencingToken>,
}

impl StartBarrier {
    /// Returns the barrier, and a reader of the command's input.
    pub async fn of(
        command: &ShellCommand,
        token: Option<FencingToken>,
    ) -> anyhow::Result<(Self, Box<dyn AsyncRead + Send + Unpin + '_>)> {
        let (input_size, input): (u64, Box<dyn AsyncRead + Send + Unpin>) = match &command.input {
            ShellInput::Nothing | ShellInput::Script(_) => (0, Box::new(tokio::io::empty())),
            ShellInput::Bytes(content) => (content.expose().len() as u64, Box::new(content.expose())),
            ShellInput::Parts(parts) => (parts.iter().map(|part| part.expose().len() as u64).sum(), read_parts(parts)),
            ShellInput::File(path) => {
                let file = tokio::fs::File::open(path).await.with_context(|| format!("cannot read {path:?}"))?;
                (file.metadata().await?.len(), Box::new(file))
            }
        };
        // A command without the lock may read its input as slowly as it likes, since a newer lease ends it.
        let timeout = match &token {
            Some(token) if command.exclusive => token.term,
            _ => command.timeout,
        };
        let secret_script = if let ShellInput::Script(script) = &command.input { Some(script.clone()) } else { None };
        let (exclusive, timeout) = (command.exclusive, timeout.max(LEAST_TIMEOUT));
        Ok((Self { input_size, secret_script, exclusive, timeout, token }, input))
    }

    /// The arguments of `orbiter_perform` that follow the script.
    fn arguments(&self) -> String {
        let mode = if self.exclusive { "exclusive" } else { "shared" };
        let (orb, number) =
            self.token.as_ref().map(|it| (it.orb.to_string(), it.number.to_string())).unwrap_or_default();
        let words = [orb, number, process::identity()].map(|word| quote(&word)).join(" ");
        let secret_size = self.secret_script.as_ref().map_or(0, |script| script.expose().len());
        format!("{} {mode} {} {words} {secret_size}", self.input_size, self.timeout.as_secs())
    }
}

fn read_parts(parts: &[Content]) -> Box<dyn AsyncRead + Send + Unpin + '_> {
    let pieces = parts.iter().map(Content::expose).map(std::io::Result::Ok);
    Box::new(StreamReader::new(futures::stream::iter(pieces)))
}

async fn collect(stdout: &mut Stdout, stderr: &mut Stderr, marker: &str) -> anyhow::Result<ShellOutput> {
    let (Some((stdout, status)), Some((stderr, _))) =
        tokio::try_join!(stdout.until(marker, &OUTPUT), stderr.until(marker, &OUTPUT))?
    else {
        bail!("the command was killed or the connection was lost; check that the machine is up");
    };
    Ok(ShellOutput { status: status.parse().map_err(|_| explain_refusal(&status))?, stdout, stderr })
}

pub(super) fn explain_open_error(error: OpenError) -> StartError {
    match error {
        OpenError::Lost => StartError::Lost,
        why => anyhow!("sshd runs no command for us: {why}; check MaxSessions and its log").into(),
    }
}

/// Why the host did not start a script, from the words that stand in place of its exit status.
fn explain_refusal(words: &str) -> anyhow::Error {
    let words = words.replace(char::is_control, " ");
    match words.split_once(' ').unwrap_or((&words, "")) {
        ("locked", lock) => match lock.split_once(' ').and_then(|(age, holder)| Some((age.parse().ok()?, holder))) {
            Some((age, holder)) => {
                let age = HumanDuration(Duration::from_secs(age));
                anyhow!("a command of {holder} holds the machine's lock, and has for {age}; wait for it to end")
            }
            None => anyhow!("another command of Orbiter holds the machine's lock; wait for it to end"),
        },
        ("fenced", file) => anyhow!(
            "the machine refuses the command, as it has seen a newer lease; if no other Orbiter runs, remove {file} there"
        ),
        ("expired", _) => {
            anyhow!("the machine gave up waiting for the command; look at the bastion's load and network")
        }
        ("unwritable", _) => {
            anyhow!("cannot create a file in /run on the machine; make it writable, or free some space")
        }
        _ => anyhow!("the command's status is garbled; check what else writes to the login's output"),
    }
}

/// Why a shell ended before it ran anything.
pub(super) fn explain(user: &str, output: &[u8]) -> StartError {
    let text = String::from_utf8_lossy(output);
    if text.trim().is_empty() {
        return StartError::Lost;
    }
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let allow = format!("add `{user} ALL=(root) NOPASSWD: ALL` to sudoers, or log in as root");
    let cause = if has(&["must have a tty"]) {
        anyhow!("sudo has `requiretty` set; add `Defaults:{user} !requiretty` to sudoers")
    } else if has(&["may run the following commands", "not allowed to execute"]) {
        anyhow!("the sudo rule of {user} is restricted and does not allow `sh` without a password; {allow}")
    } else if has(&["not in the sudoers", "not allowed to run sudo", "may not run sudo", "I'm afraid I can't do that"])
    {
        anyhow!("{user} may not use sudo; {allow}")
    } else if has(&["password is required", "authentication is required"]) {
        anyhow!("sudo asks {user} for a password; set `ssh.sudoPassword`, {allow}")
    } else if has(&["sudo: not found", "sudo: command not found"]) {
        anyhow!("{user} is not root and the host has no sudo; install it, or log in as root")
    } else {
        anyhow!("{user} got no shell: {}; check the account's login shell and sshd's ForceCommand", last_lines(output))
    };
    StartError::Other(cause)
}

/// An output stream whose parts each end with a line that holds a marker.
pub(super) struct DelimitedOutput<R> {
    pub source: R,
    pub buffer: Vec<u8>,
}

impl<R: AsyncRead + Unpin> DelimitedOutput<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: Vec::new() }
    }

    /// Reads past the first of `words` that comes. `None` if the output ends first.
    pub async fn until_any(&mut self, words: &[&'static str]) -> anyhow::Result<Option<&'static str>> {
        loop {
            let place = |word: &&'static str| Some((memchr::memmem::find(&self.buffer, word.as_bytes())?, *word));
            if let Some((start, word)) = words.iter().filter_map(place).min() {
                self.buffer.drain(..start + word.len());
                return Ok(Some(word));
            }
            ensure!(self.buffer.len() <= LOGIN_NOISE.bytes, LOGIN_NOISE.excess);
            if self.source.read_buf(&mut self.buffer).await? == 0 {
                return Ok(None);
            }
        }
    }

    /// Sends on all that precedes the marker or the end of the output. Only what may begin the marker is held back.
    async fn forward_until(
        &mut self,
        marker: &str,
        sink: &mpsc::Sender<OutputChunk>,
        chunk: fn(Vec<u8>) -> OutputChunk,
    ) -> anyhow::Result<()> {
        loop {
            let (found, length) = (memchr::memmem::find(&self.buffer, marker.as_bytes()), self.buffer.len());
            let begins_marker = |start: &usize| marker.as_bytes().starts_with(&self.buffer[*start..]);
            let end = found.or_else(|| (length.saturating_sub(marker.len())..length).find(begins_marker));
            let ready: Vec<_> = self.buffer.drain(..end.unwrap_or(length)).collect();
            if !ready.is_empty() {
                sink.send(chunk(ready)).await?;
            }
            self.buffer.reserve(CHUNK);
            if found.is_some() || self.source.read_buf(&mut self.buffer).await? == 0 {
                return Ok(());
            }
        }
    }

    /// Returns the bytes before the marker, and the rest of its line. `None` if the output ends first.
    async fn until(&mut self, marker: &str, limit: &OutputLimit) -> anyhow::Result<Option<(Vec<u8>, String)>> {
        let mut from = 0;
        loop {
            match memchr::memmem::find(&self.buffer[from..], marker.as_bytes()) {
                None => from = self.buffer.len().saturating_sub(marker.len()),
                Some(offset) => {
                    from += offset;
                    ensure!(from <= limit.bytes, limit.excess);
                    if let Some(length) = memchr::memchr(b'\n', &self.buffer[from..]) {
                        let rest = self.buffer.split_off(from + length + 1);
                        let mut part = std::mem::replace(&mut self.buffer, rest);
                        let line = part.split_off(from);
                        return Ok(Some((part, String::from_utf8_lossy(&line[marker.len()..length]).into_owned())));
                    }
                }
            }
            // The marker and the rest of its line fit in a chunk.
            ensure!(self.buffer.len() <= limit.bytes + CHUNK, limit.excess);
            self.buffer.reserve(4096);
            if self.source.read_buf(&mut self.buffer).await? == 0 {
                return Ok(None);
            }
        }
    }
}
