//! One SSH server, either a machine or a jump host. Its connection is made on first use and again after a loss.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use backon::{ExponentialBuilder, Retryable};
use futures::FutureExt;
use futures::future::BoxFuture;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::kind::Env;
use orbiter_engine::model::SshAccess;
use orbiter_engine::names::Name;
use orbiter_engine::process;
use orbiter_engine::shell::ShellStream;
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};

use super::config::{Destination, SshConfig};
use super::driver::{ChannelPurpose, OpenError, SshConnection};
use super::fencing::LeaseSource;
use super::host_key::{KnownHosts, PresentedHostKey};
use super::login::{self, KeyExchangeError, SshLogin};
use super::socket::BufferedSocket;
use super::trust::{HostKeyTrust, PeerHost};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const LOGIN_DEADLINE: Duration = Duration::from_secs(20);
/// A connection is lost once what we sent has gone unacknowledged for this long.
const SILENCE_MILLISECONDS: u32 = 30_000;
/// For an sshd that hangs up early, as it does beyond `MaxStartups`.
const HANDSHAKE_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_times(5).with_jitter();
/// A tunnel that takes this much longer to open than the login did has a target that does not answer.
const SLOW_TUNNEL: Duration = Duration::from_millis(500);
const MOST_JUMPS: usize = 8;
const PROHIBITED_HINT: &str = "allow it there with AllowTcpForwarding and PermitOpen";
const UNREACHABLE_HINT: &str = "check that the machine is up, and its address, port and firewall";

/// What all connections share.
pub struct SshContext {
    config: SshConfig,
    trust: Mutex<HostKeyTrust>,
    jumps: Mutex<Vec<Weak<Hop>>>,
    pub lease: Mutex<Option<Arc<LeaseSource>>>,
}

impl SshContext {
    pub fn new(ssh_config: Option<PathBuf>) -> Arc<Self> {
        let (trust, jumps, lease) = Default::default();
        Arc::new(Self { config: SshConfig::new(ssh_config), trust, jumps, lease })
    }

    pub fn update_pins(&self, env: &Env) {
        self.trust.lock().update(env);
    }

    pub fn update_machines(&self, machines: &BTreeSet<Name>) {
        self.trust.lock().machines.clone_from(machines);
    }

    /// The users with which earlier runs logged in to that host as a jump host, while a provider has yet to list the
    /// machines that may be behind it.
    pub(super) fn unconfirmed_jump_users(&self, host: &LastLogin) -> BTreeSet<String> {
        let trust = self.trust.lock();
        if trust.machines.is_empty() { trust.jump_users(&host.route, &host.host_key) } else { BTreeSet::new() }
    }

    fn jump(self: &Arc<Self>, access: &SshAccess, depth: usize) -> Arc<Hop> {
        let mut jumps = self.jumps.lock();
        jumps.retain(|jump| jump.strong_count() > 0);
        // The depth is part of the match so that a loop of jumps ends at `MOST_JUMPS`, and not in a deadlock.
        let known = jumps.iter().filter_map(Weak::upgrade).find(|jump| jump.access == *access && jump.depth == depth);
        known.unwrap_or_else(|| {
            let jump = Arc::new(Hop { depth, ..Hop::new(self, None, access) });
            jumps.push(Arc::downgrade(&jump));
            jump
        })
    }
}

pub struct Hop {
    /// The name under which the host key is pinned. `None` for a jump host or a disposable machine.
    pub name: Option<Name>,
    pub access: SshAccess,
    pub context: Arc<SshContext>,
    /// How many jumps lie between this hop and the machine that it leads to.
    depth: usize,
    /// Keeps the jump host's connection open while connections through it fail.
    jump: Mutex<Option<Arc<Hop>>>,
    /// Set once a login to the jump hosts has been tried, or there are none.
    pub(super) tried_jumps: OnceCell<()>,
    connection: Mutex<Option<Arc<VerifiedConnection>>>,
    last_login: Mutex<Option<LastLogin>>,
    /// Locked while connecting. Callers that waited for the lock share a failure instead of each timing out.
    last_failure: tokio::sync::Mutex<Option<(Instant, String)>>,
    opening_tunnel: tokio::sync::Mutex<()>,
}

/// A hop's latest login. It is still known once the connection is lost or retired.
#[derive(Clone)]
pub struct LastLogin {
    pub route: String,
    pub host_key: String,
    pub login: SshLogin,
}

/// A connection whose host key was verified.
pub struct VerifiedConnection {
    pub ssh: SshConnection,
    pub login: SshLogin,
    /// `HOST:PORT`, followed by ` via ROUTE` behind a jump host.
    route: String,
    /// The keys of this host and of its jump hosts, by route.
    keys: BTreeMap<String, String>,
    login_time: Duration,
}

impl VerifiedConnection {
    pub fn host_key(&self) -> Option<&str> {
        self.keys.get(&self.route).map(String::as_str)
    }
}

impl Hop {
    pub fn new(context: &Arc<SshContext>, name: Option<Name>, access: &SshAccess) -> Self {
        let (jump, tried_jumps, connection, last_login, last_failure, opening_tunnel) = Default::default();
        let (access, context) = (access.clone(), context.clone());
        Self {
            name,
            access,
            context,
            depth: 0,
            jump,
            tried_jumps,
            connection,
            last_login,
            last_failure,
            opening_tunnel,
        }
    }

    fn peer<'a>(&'a self, route: &'a str) -> PeerHost<'a> {
        PeerHost { name: self.name.as_ref(), route, listed: self.access.host_key.as_deref() }
    }

    /// The connection, if there is one and its key is still the one to trust.
    pub fn current(&self) -> Option<Arc<VerifiedConnection>> {
        let connection = self.connection.lock().clone().filter(|connection| !connection.ssh.is_lost())?;
        let key = connection.keys.get(&connection.route)?;
        self.context.trust.lock().verify(self.peer(&connection.route), key).ok()?;
        Some(connection)
    }

    /// Makes the next caller open a new connection. Channels that are open carry on.
    pub fn retire(&self, connection: &VerifiedConnection) {
        if self.connection.lock().take_if(|current| current.ssh.is(&connection.ssh)).is_some() {
            tracing::debug!("retired the connection to {}", connection.route);
        }
    }

    /// Replaces the connection with a new one, made with the first key that the host accepts now.
    pub async fn reconnect(&self) -> anyhow::Result<SshLogin> {
        if let Some(connection) = self.current() {
            self.retire(&connection);
        }
        Ok(self.connection().await?.login.clone())
    }

    pub fn last_login(&self) -> Option<LastLogin> {
        self.last_login.lock().clone()
    }

    /// The jump hosts that the last attempt to connect went through.
    pub(super) fn jumps(&self) -> Vec<Arc<Hop>> {
        let first = self.jump.lock().clone();
        std::iter::successors(first, |hop| hop.jump.lock().clone()).collect()
    }

    /// Logs in to the jump hosts, unless that has been tried. The machine's own probe reports a failure.
    pub(super) async fn try_jumps(&self) {
        let attempt = async {
            if let Ok((_, Some(jump))) = self.resolve().await {
                let _ = jump.connection().await;
            }
        };
        self.tried_jumps.get_or_init(|| attempt).await;
    }

    pub(super) async fn resolve(&self) -> anyhow::Result<(Destination, Option<Arc<Hop>>)> {
        let to = self.context.config.resolve(&self.access).await?;
        let jump = to.jump.as_ref().map(|access| self.context.jump(access, self.depth + 1));
        self.jump.lock().clone_from(&jump);
        Ok((to, jump))
    }

    /// The pins that are still to be stored for this machine and its jump hosts.
    pub fn new_host_keys(&self) -> BTreeMap<String, String> {
        let mut pins = BTreeMap::new();
        let Some(connection) = self.connection.lock().clone() else { return pins };
        let jumps: Vec<_> = self.jumps().iter().filter_map(|jump| jump.last_login()).collect();
        let trust = self.context.trust.lock();
        for LastLogin { route, host_key, login } in jumps {
            pins.extend(trust.new_jump_pin(&login.user, &route, &host_key).map(|pin| (pin, host_key)));
        }
        for (route, key) in &connection.keys {
            let is_own = *route == connection.route;
            // A disposable machine's key is kept by its provider.
            if is_own && self.name.is_none() {
                continue;
            }
            let peer = if is_own { self.peer(route) } else { PeerHost { name: None, route, listed: None } };
            pins.extend(trust.new_pins(peer, key).into_iter().map(|pin| (pin, key.clone())));
        }
        pins
    }

    /// Forgets the key of a machine that is gone, since another machine may get its address.
    pub fn forget_first_contact(&self) {
        if let Some(connection) = self.connection.lock().as_ref() {
            self.context.trust.lock().forget(&connection.route);
        }
    }

    pub async fn connection(&self) -> anyhow::Result<Arc<VerifiedConnection>> {
        let asked = Instant::now();
        let mut last_failure = self.last_failure.lock().await;
        if let Some(connection) = self.current() {
            return Ok(connection);
        }
        if let Some((_, failure)) = last_failure.as_ref().filter(|(at, _)| *at > asked) {
            bail!("{failure}");
        }
        let connected = self.connect().await.map(Arc::new);
        match &connected {
            Ok(connection) => *self.connection.lock() = Some(connection.clone()),
            Err(error) => *last_failure = Some((Instant::now(), format!("{error:#}"))),
        }
        connected
    }

    fn connect(&self) -> BoxFuture<'_, anyhow::Result<VerifiedConnection>> {
        async move {
            ensure!(self.depth <= MOST_JUMPS, "the jump hosts form a loop; correct `jump` or ProxyJump");
            let (to, jump) = self.resolve().await?;
            let (mut route, mut keys) = (address_with_port(&to.host, to.port), BTreeMap::new());
            if let Some(jump) = &jump {
                let via = jump.connection().await.with_context(|| format!("jump host {}", jump.access.address))?;
                (route, keys) = (format!("{route} via {}", via.route), via.keys.clone());
            }
            let _ = self.tried_jumps.set(());
            let is_reconnect = self.connection.lock().is_some();
            tracing::debug!("{} to {route}", if is_reconnect { "reconnecting" } else { "connecting" });
            let known_hosts = KnownHosts::read(&to, self.access.host_key.is_some())?;
            let expected = self.context.trust.lock().expected(self.peer(&route));
            let algorithms = known_hosts.algorithms(expected.as_deref());
            let (mut socket, key, started) = handshake(&to, jump.as_deref(), &route, &algorithms).await?;
            known_hosts.check(&key, expected.as_deref())?;
            self.context.trust.lock().verify(self.peer(&route), &key.line)?;
            let login = timeout(LOGIN_DEADLINE, login::log_in(&mut socket, &to, &self.access.keys)).await;
            let login = login.map_err(|_| {
                anyhow!("the login to {route} took over {}; read sshd's log", HumanDuration(LOGIN_DEADLINE))
            })??;
            let login_time = started.elapsed();
            tracing::debug!("logged in to {route} as {} in {login_time:?}", to.user);
            *self.last_login.lock() =
                Some(LastLogin { route: route.clone(), host_key: key.line.clone(), login: login.clone() });
            keys.insert(route.clone(), key.line);
            Ok(VerifiedConnection { ssh: SshConnection::spawn(socket, route.clone()), login, route, keys, login_time })
        }
        .boxed()
    }

    /// Opens a TCP connection from this host. A kept connection that turns out to be lost is replaced once.
    pub async fn tunnel(&self, host: &str, port: u16) -> anyhow::Result<DuplexStream> {
        let mut may_be_stale = self.current().is_some();
        loop {
            // Connect before queueing for the lock, so that all waiting callers share one failure.
            self.connection().await?;
            let guard = self.opening_tunnel.lock().await;
            let connection = self.connection().await?;
            let mut opening = Box::pin(connection.ssh.open(ChannelPurpose::Tunnel { host: host.to_owned(), port }));
            let opened = match timeout(SLOW_TUNNEL + connection.login_time, &mut opening).await {
                Ok(opened) => Ok(opened),
                Err(_) => {
                    // The connection can open no other channel meanwhile, so other callers get a new one.
                    self.retire(&connection);
                    drop(guard);
                    timeout(CONNECT_DEADLINE, opening).await
                }
            };
            let (cause, hint) = match opened {
                Ok(Ok(ends)) => return Ok(ends.data),
                Ok(Err(OpenError::Lost)) if std::mem::take(&mut may_be_stale) => continue,
                Ok(Err(error @ OpenError::Prohibited)) => (error.to_string(), PROHIBITED_HINT),
                Ok(Err(OpenError::Refused(_))) => ("the connection failed".to_owned(), UNREACHABLE_HINT),
                Ok(Err(lost)) => (lost.to_string(), UNREACHABLE_HINT),
                Err(_) => (format!("no answer within {}", HumanDuration(CONNECT_DEADLINE)), UNREACHABLE_HINT),
            };
            bail!("cannot reach {} via {}: {cause}; {hint}", address_with_port(host, port), connection.route);
        }
    }
}

enum HandshakeError {
    Connect(anyhow::Error),
    KeyExchange(KeyExchangeError),
}

/// Connects and exchanges keys, with retries while sshd hangs up. Returns the host's key and when the exchange began.
async fn handshake(
    to: &Destination,
    jump: Option<&Hop>,
    route: &str,
    algorithms: &str,
) -> anyhow::Result<(BufferedSocket, PresentedHostKey, Instant)> {
    let attempt = move || async move {
        let mut socket = open_socket(to, jump, route).await.map_err(HandshakeError::Connect)?;
        let started = Instant::now();
        let key = within(LOGIN_DEADLINE, login::exchange_keys(&mut socket, algorithms)).await;
        key.map(|key| (socket, key, started)).map_err(HandshakeError::KeyExchange)
    };
    let attempts = attempt
        .retry(HANDSHAKE_BACKOFF)
        .when(|error| matches!(error, HandshakeError::KeyExchange(KeyExchangeError::HungUp(_))))
        .notify(|_, pause| tracing::debug!("{route} hung up during the key exchange; trying again in {pause:?}"));
    attempts.await.map_err(|error| match error {
        HandshakeError::Connect(error) => error,
        HandshakeError::KeyExchange(cause) => {
            anyhow!("cannot start SSH with {route}: {cause}; check that sshd listens there")
        }
    })
}

async fn open_socket(to: &Destination, jump: Option<&Hop>, route: &str) -> anyhow::Result<BufferedSocket> {
    let stream: Box<dyn ShellStream> = match (jump, &to.proxy_command) {
        (Some(jump), _) => Box::new(jump.tunnel(&to.host, to.port).await?),
        (None, Some(command)) => start_proxy(command).context("cannot start the ProxyCommand")?,
        (None, None) => {
            let dialled = within(CONNECT_DEADLINE, dial(to)).await;
            dialled.map_err(|error| anyhow!("cannot reach {route}: {error}; {UNREACHABLE_HINT}"))?
        }
    };
    BufferedSocket::new(stream)
}

async fn within<T, E: From<anyhow::Error>>(
    deadline: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    timeout(deadline, work).await.map_err(|_| anyhow!("no answer within {}", HumanDuration(deadline)))?
}

fn address_with_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

async fn dial(to: &Destination) -> anyhow::Result<Box<dyn ShellStream>> {
    let socket = TcpStream::connect((to.host.as_str(), to.port)).await?;
    socket.set_nodelay(true)?;
    rustix::net::sockopt::set_tcp_user_timeout(&socket, SILENCE_MILLISECONDS)?;
    Ok(Box::new(socket))
}

fn start_proxy(command: &str) -> anyhow::Result<Box<dyn ShellStream>> {
    let mut shell = process::command("sh");
    shell.arg("-c").arg(format!("exec {command}")).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = shell.spawn()?;
    let (mut output, mut input) = child.stdout.take().zip(child.stdin.take()).context("it has no pipes")?;
    let (ours, mut theirs) = tokio::io::duplex(64 * 1024);
    tokio::spawn(async move {
        let (mut from_us, mut to_us) = tokio::io::split(&mut theirs);
        tokio::select! {
            _ = tokio::io::copy(&mut from_us, &mut input) => {}
            _ = tokio::io::copy(&mut output, &mut to_us) => {}
        }
        drop(child);
    });
    Ok(Box::new(ours))
}
