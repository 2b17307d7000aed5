//! A machine's `Shell`. The root shell of a probe is kept, so the next probe is one round trip and no login or sudo.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use async_trait::async_trait;
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::model::SshAccess;
use orbiter_engine::names::Name;
use orbiter_engine::shell::{OutputChunk, Pty, PtyRequest, Shell, ShellCommand, ShellOutput, ShellStream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use super::hop::{Hop, SshContext, VerifiedConnection};
use super::login::SshLogin;
use super::openssh::{self, OpenSsh};
use super::pty;
use super::terminal::{Script, StartBarrier, StartError, Terminal};

/// A kept shell that does not answer within this time has a dead connection.
const KEPT_SHELL_DEADLINE: Duration = Duration::from_secs(10);
const OPENSSH_DEADLINE: Duration = Duration::from_secs(10);
const OBSERVE_DEADLINE: Duration = Duration::from_secs(45);
/// Hosts lock an account after a few wrong passwords in a row.
const PASSWORD_PAUSE: Duration = Duration::from_mins(15);

pub struct RemoteShell {
    pub hop: Hop,
    kept: Mutex<Option<(Arc<VerifiedConnection>, Terminal)>>,
    /// Each caller that waits for a new shell holds a clone. No shell is kept meanwhile, as sshd may allow only one.
    waiting: Arc<()>,
    /// When sudo last refused the password, and for which user.
    refusal: Mutex<Option<(Instant, String)>>,
}

impl RemoteShell {
    pub fn new(context: &Arc<SshContext>, name: Option<Name>, access: &SshAccess) -> Self {
        let (kept, waiting, refusal) = Default::default();
        Self { hop: Hop::new(context, name, access), kept, waiting, refusal }
    }

    pub async fn login(&self) -> anyhow::Result<SshLogin> {
        Ok(self.hop.connection().await?.login.clone())
    }

    async fn open_terminal(
        &self,
        connection: &VerifiedConnection,
        client: Option<OpenSsh>,
    ) -> Result<Terminal, StartError> {
        if let Some((_, user)) = self.refusal.lock().clone().filter(|(at, _)| at.elapsed() < PASSWORD_PAUSE) {
            return Err(StartError::WrongPassword(user));
        }
        Terminal::open(connection, self.hop.access.sudo_password.as_ref(), client).await.inspect_err(|error| {
            *self.refusal.lock() = match error {
                StartError::WrongPassword(user) => Some((Instant::now(), user.clone())),
                _ => None,
            };
        })
    }

    /// Runs a script that changes nothing, in a shell that has the definitions of `library`.
    pub async fn observe_with(&self, library: &'static str, text: &str) -> anyhow::Result<ShellOutput> {
        within(OBSERVE_DEADLINE, async {
            let (connection, mut terminal) = self.start(Script { library, text }, None).await?;
            let output = terminal.output().await?;
            if Arc::strong_count(&self.waiting) == 1 {
                *self.kept.lock() = Some((connection, terminal));
            }
            Ok(output)
        })
        .await
    }

    /// Tries the kept shell, then the kept connection, then a new one.
    async fn start(
        &self,
        script: Script<'_>,
        barrier: Option<&StartBarrier>,
    ) -> anyhow::Result<(Arc<VerifiedConnection>, Terminal)> {
        let kept = self.kept.lock().take();
        if let Some((connection, mut terminal)) = kept
            && self.hop.current().is_some_and(|current| Arc::ptr_eq(&current, &connection))
        {
            match timeout(KEPT_SHELL_DEADLINE, terminal.start(script, barrier)).await {
                Ok(Ok(())) => return Ok((connection, terminal)),
                _ => self.hop.retire(&connection),
            }
        }
        let _waiting = self.waiting.clone();
        let mut may_be_stale = self.hop.current().is_some();
        loop {
            let connection = self.hop.connection().await?;
            // A connection that starts no shell is retired, also when this future is dropped at a deadline.
            let guard = RetireOnDrop { hop: &self.hop, connection: &connection };
            let started = async {
                let mut terminal = self.open_terminal(&connection, None).await?;
                terminal.start(script, barrier).await.map(|()| terminal)
            };
            match started.await {
                Err(StartError::Lost) if std::mem::take(&mut may_be_stale) => {}
                result => {
                    std::mem::forget(guard);
                    return Ok((connection, result?));
                }
            }
        }
    }

    /// A large input goes through OpenSSH's client if that gets a shell. The barrier makes a second start safe.
    async fn start_for_input(&self, text: &str, barrier: &StartBarrier) -> anyhow::Result<Terminal> {
        let script = Script { library: "", text };
        if barrier.input_size >= openssh::SMALLEST_INPUT {
            let connection = self.hop.connection().await?;
            let started = within(OPENSSH_DEADLINE, async {
                let client = OpenSsh::repeating(&self.hop, &connection).await?;
                let mut terminal = self.open_terminal(&connection, Some(client)).await?;
                terminal.start(script, Some(barrier)).await?;
                anyhow::Ok(terminal)
            });
            match started.await {
                Ok(terminal) => return Ok(terminal),
                Err(error) => tracing::debug!("sending to {} without ssh: {error:#}", self.hop.access.address),
            }
        }
        Ok(self.start(script, Some(barrier)).await?.1)
    }

    async fn perform(
        &self,
        command: ShellCommand,
        sink: Option<mpsc::Sender<OutputChunk>>,
    ) -> anyhow::Result<ShellOutput> {
        let lease = self.hop.context.lease.lock().clone();
        let token = lease.as_ref().map(|lease| lease.token()).transpose()?.flatten();
        let (barrier, input) = StartBarrier::of(&command, token.clone()).await?;
        let Hop { context, name, access, .. } = &self.hop;
        let separate = command.new_connection.then(|| Self::new(context, name.clone(), access));
        let started = separate.as_ref().unwrap_or(self).start_for_input(&command.script, &barrier);
        within(command.timeout, async {
            let terminal = started.await?;
            if let Some((lease, token)) = lease.as_ref().zip(token.as_ref()) {
                lease.require_current(token)?;
            }
            terminal.finish(input, &barrier, sink).await
        })
        .await
    }
}

#[async_trait]
impl Shell for RemoteShell {
    async fn exec(&self, command: ShellCommand) -> anyhow::Result<ShellOutput> {
        self.perform(command, None).await
    }

    async fn stream(&self, command: ShellCommand, sink: mpsc::Sender<OutputChunk>) -> anyhow::Result<i32> {
        Ok(self.perform(command, Some(sink)).await?.status)
    }

    async fn open_pty(&self, request: PtyRequest) -> anyhow::Result<Pty> {
        let connection = self.hop.connection().await?;
        within(OBSERVE_DEADLINE, pty::open(&connection, self.hop.access.sudo_password.as_ref(), request)).await
    }

    async fn observe(&self, script: &str) -> anyhow::Result<ShellOutput> {
        self.observe_with("", script).await
    }

    async fn open_tcp(&self, host: &str, port: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        Ok(Box::new(self.hop.tunnel(host, port).await?))
    }
}

async fn within<T>(deadline: Duration, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let late = |_| {
        anyhow!("the command did not end within {}; look at the machine's load and network", HumanDuration(deadline))
    };
    timeout(deadline, work).await.map_err(late)?
}

struct RetireOnDrop<'a> {
    hop: &'a Hop,
    connection: &'a VerifiedConnection,
}

impl Drop for RetireOnDrop<'_> {
    fn drop(&mut self) {
        self.hop.retire(self.connection);
    }
}
