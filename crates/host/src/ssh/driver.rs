//! The task that owns one logged-in session, and turns its channels into async streams.
//!
//! The task sleeps until the socket or a caller has data for it. It ends when the connection is lost, or when it has
//! neither a handle nor a channel left.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::anyhow;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use orbiter_engine::shell::{PtyRequest, WindowSize};
use ssh2::{Channel, ErrorCode};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Interval, MissedTickBehavior, Sleep, interval_at, sleep};

use super::socket::{BufferedSocket, ready};

const KEEPALIVE_SECONDS: u32 = 10;
/// The most that libssh2 puts in one packet.
const PACKET: usize = 32_700;
const PIPE_CAPACITY: usize = 8 * PACKET;
const CHANNEL_REFUSED: ErrorCode = ErrorCode::Session(-21);
/// sshd counts a closed session until its process has exited. A refused command waits about 4 s in all for that.
const REFUSAL_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(1)).with_max_times(12);

pub enum ChannelPurpose {
    Command(&'static str),
    /// A command on a pseudo-terminal. The request is taken out once sshd has granted it.
    Interactive(&'static str, Option<PtyRequest>),
    Tunnel {
        host: String,
        port: u16,
    },
}

/// The caller's end of a channel. Dropping `data` closes the channel.
pub struct ChannelEnds {
    pub data: DuplexStream,
    pub errors: DuplexStream,
    /// The exit status of a command that has ended by itself.
    pub status: oneshot::Receiver<i32>,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the connection was lost")]
    Lost,
    #[error("sshd forbids forwarding")]
    Prohibited,
    #[error("{0}")]
    Refused(String),
}

struct ChannelRequest {
    purpose: ChannelPurpose,
    reply: oneshot::Sender<Result<ChannelEnds, OpenError>>,
}

#[derive(Clone)]
pub struct SshConnection(mpsc::UnboundedSender<ChannelRequest>);

impl SshConnection {
    pub fn spawn(socket: BufferedSocket, route: String) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        // libssh2 never frees the replies to keepalives, so we ask for none: TCP notices what is not acknowledged.
        socket.session.set_keepalive(false, KEEPALIVE_SECONDS - 1);
        let period = Duration::from_secs(KEEPALIVE_SECONDS.into());
        let mut keepalive = interval_at(Instant::now() + period, period);
        keepalive.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut driver = SessionDriver {
            socket,
            requests,
            waiting: VecDeque::new(),
            opening: None,
            session_limit: usize::MAX,
            backoff: REFUSAL_BACKOFF.build(),
            pause: None,
            pipes: Vec::new(),
            keepalive,
        };
        tokio::spawn(async move {
            if let Err(error) = poll_fn(|cx| driver.poll(cx)).await {
                tracing::debug!("lost the connection to {route}: {error}");
            }
        });
        Self(sender)
    }

    pub fn is_lost(&self) -> bool {
        self.0.is_closed()
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }

    pub async fn open(&self, purpose: ChannelPurpose) -> Result<ChannelEnds, OpenError> {
        let (reply, answer) = oneshot::channel();
        self.0.send(ChannelRequest { purpose, reply }).map_err(|_| OpenError::Lost)?;
        answer.await.unwrap_or(Err(OpenError::Lost))
    }
}

struct SessionDriver {
    /// Declared before `pipes` to be dropped first. Freeing a channel would otherwise wait for the host.
    socket: BufferedSocket,
    requests: mpsc::UnboundedReceiver<ChannelRequest>,
    waiting: VecDeque<ChannelRequest>,
    /// libssh2 opens one channel at a time, and cannot cancel that.
    opening: Option<ChannelRequest>,
    /// How many commands ran when sshd last refused one more (`MaxSessions`).
    session_limit: usize,
    /// The pauses that are left for commands that sshd refuses although none of ours runs.
    backoff: ExponentialBackoff,
    /// No command is requested until this has passed.
    pause: Option<Pin<Box<Sleep>>>,
    pipes: Vec<Pipe>,
    keepalive: Interval,
}

impl SessionDriver {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<anyhow::Result<()>> {
        loop {
            let mut has_handles = true;
            while let Poll::Ready(request) = self.requests.poll_recv(cx) {
                has_handles = request.is_some();
                let Some(request) = request else { break };
                self.waiting.push_back(request);
            }
            while self.keepalive.poll_tick(cx).is_ready() {
                ready(self.socket.session.keepalive_send())?;
            }
            self.pause.take_if(|pause| pause.as_mut().poll(cx).is_ready());
            // Any call may read packets for a channel that was already pumped, so consumed input counts as progress.
            let unread = self.socket.unread();
            let mut moved = self.open_next()?;
            let mut buffer = [0; PACKET];
            for pipe in &mut self.pipes {
                moved |= pipe.pump(cx, &self.socket, &mut buffer)?;
            }
            self.pipes.retain(|pipe| !matches!(pipe.stage, ChannelStage::Closed));
            moved |= self.socket.unread() != unread;
            moved |= self.socket.exchange(cx)?;
            if !has_handles && self.pipes.is_empty() {
                return Poll::Ready(Ok(()));
            }
            if !moved {
                return Poll::Pending;
            }
        }
    }

    fn open_next(&mut self) -> anyhow::Result<bool> {
        let commands = self.pipes.iter().filter(|pipe| pipe.is_command).count();
        if commands < self.session_limit {
            self.session_limit = usize::MAX;
        }
        self.waiting.retain(|request| !request.reply.is_closed());
        let has_room = commands < self.session_limit && self.pause.is_none();
        let may_open = |request: &ChannelRequest| has_room || !request.purpose.is_command();
        let next = self.opening.take().or_else(|| self.waiting.remove(self.waiting.iter().position(may_open)?));
        let Some(request) = next else { return Ok(false) };
        let opened = match &request.purpose {
            ChannelPurpose::Command(_) | ChannelPurpose::Interactive(..) => self.socket.session.channel_session(),
            ChannelPurpose::Tunnel { host, port } => self.socket.session.channel_direct_tcpip(host, *port, None),
        };
        match ready(opened) {
            Ok(None) => self.opening = Some(request),
            Ok(Some(channel)) => {
                if request.purpose.is_command() {
                    self.backoff = REFUSAL_BACKOFF.build();
                }
                self.pipes.push(Pipe::new(channel, request));
            }
            Err(error) if error.code() != CHANNEL_REFUSED => return Err(anyhow!("{}", error.message())),
            Err(_) if request.purpose.is_command() && commands > 0 => {
                self.session_limit = commands;
                self.waiting.push_front(request);
            }
            Err(error) if request.purpose.is_command() => match self.backoff.next() {
                Some(pause) => {
                    self.pause = Some(Box::pin(sleep(pause)));
                    self.waiting.push_front(request);
                }
                None => drop(request.reply.send(Err(OpenError::Refused(error.message().to_owned())))),
            },
            // libssh2 has one error code for all refusals, and passes sshd's reason on only in its message.
            Err(error) if error.message().contains("prohibited") => {
                drop(request.reply.send(Err(OpenError::Prohibited)));
            }
            Err(error) => drop(request.reply.send(Err(OpenError::Refused(error.message().to_owned())))),
        }
        Ok(self.opening.is_none())
    }
}

impl ChannelPurpose {
    fn is_command(&self) -> bool {
        !matches!(self, Self::Tunnel { .. })
    }
}

enum ChannelStage {
    Starting(ChannelRequest, ChannelEnds),
    Open,
    Closing,
    Closed,
}

struct Pipe {
    channel: Channel,
    is_command: bool,
    stage: ChannelStage,
    data: OutputForwarder,
    errors: OutputForwarder,
    /// The caller's bytes that are not sent yet.
    unsent: Vec<u8>,
    caller_done: bool,
    eof_sent: bool,
    resizes: Option<mpsc::UnboundedReceiver<WindowSize>>,
    status: Option<oneshot::Sender<i32>>,
}

impl Pipe {
    fn new(channel: Channel, request: ChannelRequest) -> Self {
        let ((data, our_data), (errors, our_errors)) = (duplex(PIPE_CAPACITY), duplex(PIPE_CAPACITY));
        let (our_status, status) = oneshot::channel();
        Self {
            channel,
            is_command: request.purpose.is_command(),
            stage: ChannelStage::Starting(request, ChannelEnds { data, errors, status }),
            data: OutputForwarder::new(our_data),
            errors: OutputForwarder::new(our_errors),
            unsent: Vec::new(),
            caller_done: false,
            eof_sent: false,
            resizes: None,
            status: Some(our_status),
        }
    }

    /// Returns whether there was progress. An error ends the whole session.
    fn pump(&mut self, cx: &mut Context<'_>, socket: &BufferedSocket, buffer: &mut [u8]) -> anyhow::Result<bool> {
        let (stage, moved) = match std::mem::replace(&mut self.stage, ChannelStage::Closed) {
            ChannelStage::Starting(request, ends) => self.start(request, ends),
            ChannelStage::Open => {
                let mut moved = self.data.fill(cx, &mut self.channel, buffer)?;
                moved |= self.is_command && self.errors.fill(cx, &mut self.channel.stderr(), buffer)?;
                moved |= socket.has_room() && (self.resize(cx)? | self.send(cx, buffer)?);
                if self.is_finished(cx) { (ChannelStage::Closing, true) } else { (ChannelStage::Open, moved) }
            }
            ChannelStage::Closing if ready(self.channel.close())?.is_none() => (ChannelStage::Closing, false),
            ChannelStage::Closing | ChannelStage::Closed => {
                self.report_status();
                (ChannelStage::Closed, true)
            }
        };
        self.stage = stage;
        Ok(moved)
    }

    fn start(&mut self, mut request: ChannelRequest, ends: ChannelEnds) -> (ChannelStage, bool) {
        let started = match &mut request.purpose {
            ChannelPurpose::Command(line) => ready(self.channel.exec(line)),
            ChannelPurpose::Interactive(line, pty) => {
                ready(self.request_pty(pty).and_then(|()| self.channel.exec(line)))
            }
            ChannelPurpose::Tunnel { .. } => Ok(Some(())),
        };
        let (stage, answer) = match started {
            Ok(None) => return (ChannelStage::Starting(request, ends), false),
            Ok(Some(())) => (ChannelStage::Open, Ok(ends)),
            Err(error) => (ChannelStage::Closing, Err(OpenError::Refused(error.message().to_owned()))),
        };
        // If nobody waits any more, the ends are dropped, and that closes the channel.
        drop(request.reply.send(answer));
        (stage, true)
    }

    fn request_pty(&mut self, request: &mut Option<PtyRequest>) -> Result<(), ssh2::Error> {
        if let Some(PtyRequest { term, size: (columns, rows), .. }) = request {
            self.channel.request_pty(term, None, Some(((*columns).into(), (*rows).into(), 0, 0)))?;
            self.resizes = request.take().map(|request| request.resizes);
        }
        Ok(())
    }

    fn resize(&mut self, cx: &mut Context<'_>) -> anyhow::Result<bool> {
        let Some(Poll::Ready(Some((columns, rows)))) = self.resizes.as_mut().map(|it| it.poll_recv(cx)) else {
            return Ok(false);
        };
        ready(self.channel.request_pty_size(columns.into(), rows.into(), None, None))?;
        Ok(true)
    }

    /// libssh2 gives the status 0 for a command that was killed.
    fn report_status(&mut self) {
        let has_exited = self.channel.exit_signal().is_ok_and(|signal| signal.exit_signal.is_none());
        if let (true, Some(sender), Ok(status)) = (has_exited, self.status.take(), self.channel.exit_status()) {
            let _ = sender.send(status);
        }
    }

    fn send(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> anyhow::Result<bool> {
        if self.unsent.is_empty() && !self.caller_done {
            let mut chunk = ReadBuf::new(buffer);
            if Pin::new(&mut self.data.stream).poll_read(cx, &mut chunk)?.is_pending() {
                return Ok(false);
            }
            self.unsent.extend(chunk.filled());
            self.caller_done = self.unsent.is_empty();
        }
        if !self.unsent.is_empty() {
            let sent = unless_blocked(self.channel.write(&self.unsent))?.unwrap_or(0);
            self.unsent = self.unsent.split_off(sent);
            return Ok(sent > 0);
        }
        let due = !self.eof_sent;
        self.eof_sent = self.eof_sent || ready(self.channel.send_eof())?.is_some();
        Ok(due && self.eof_sent)
    }

    fn is_finished(&mut self, cx: &mut Context<'_>) -> bool {
        if self.data.ended && (self.errors.ended || !self.is_command) {
            return self.eof_sent || self.channel.wait_close().is_ok();
        }
        // Only a write tells a caller that has dropped the stream from one that has merely finished sending.
        self.eof_sent && matches!(Pin::new(&mut self.data.stream).poll_write(cx, &[]), Poll::Ready(Err(_)))
    }
}

/// Carries one of a channel's outputs to the caller. What the caller does not read stays in the channel's window.
struct OutputForwarder {
    stream: DuplexStream,
    undelivered: Vec<u8>,
    ended: bool,
}

impl OutputForwarder {
    fn new(stream: DuplexStream) -> Self {
        Self { stream, undelivered: Vec::new(), ended: false }
    }

    fn fill(&mut self, cx: &mut Context<'_>, source: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
        if self.ended {
            return Ok(false);
        }
        if self.undelivered.is_empty() {
            match unless_blocked(source.read(buffer))? {
                None => return Ok(false),
                Some(0) => {
                    self.ended = Pin::new(&mut self.stream).poll_shutdown(cx)?.is_ready();
                    return Ok(self.ended);
                }
                Some(count) => self.undelivered.extend(&buffer[..count]),
            }
        }
        let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write(cx, &self.undelivered) else {
            return Ok(false);
        };
        // Output for a caller that has dropped the stream is discarded.
        self.undelivered.drain(..written.unwrap_or(self.undelivered.len()));
        Ok(true)
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}
