//! `orbiter node shell`

use std::io::{IsTerminal, stdin};

use anyhow::{Context, anyhow};
use orbiter_engine::shell::{Pty, PtyRequest, WindowSize};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use serde_json::json;
use tokio::io::{AsyncWriteExt, copy};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::select::Machines;
use crate::bastion::Bastion;
use crate::cli::Exit;
use crate::error::{CommandResult, Usage, ensure};
use crate::output::print_json;
use crate::signals::stop_requested;

pub async fn run(name: &str, bastion: &Bastion, json: bool) -> CommandResult<Exit> {
    ensure!(stdin().is_terminal(), Usage("standard input is no terminal; use `orbiter node exec`".to_owned()));
    let machines = Machines::in_force(bastion).await?;
    let host = machines.named(name)?;
    machines.record_access(bastion, "open a shell", &[host]).await;

    let (resized, resizes) = mpsc::unbounded_channel();
    let mut window_changes = signal(SignalKind::window_change())?;
    tokio::spawn(async move { while window_changes.recv().await.is_some() && resized.send(window_size()).is_ok() {} });
    let term = std::env::var("TERM").unwrap_or_else(|_| "dumb".to_owned());
    let pty = host.shell.open_pty(PtyRequest { term, size: window_size(), resizes }).await;
    let pty = pty.with_context(|| name.to_owned())?;

    let (stop, raw_mode) = (stop_requested()?, RawMode::enter().context("cannot set up the terminal")?);
    let status = tokio::select! {
        status = relay(pty, json) => status.with_context(|| name.to_owned()),
        how = stop => Err(anyhow!(how)),
    };
    drop(raw_mode);
    let status = status?;
    if json {
        print_json(&json!({"status": status}))?;
    }
    Ok(Exit::Remote(status))
}

fn window_size() -> WindowSize {
    tcgetwinsize(stdin()).map_or((80, 24), |size| (size.ws_col, size.ws_row))
}

/// With `json`, the session is shown on standard error, so that standard output holds only the result.
async fn relay(Pty { first_output, stream, status }: Pty, json: bool) -> anyhow::Result<i32> {
    let (mut from_shell, mut to_shell) = tokio::io::split(stream);
    let mut screen: Box<dyn tokio::io::AsyncWrite + Unpin> =
        if json { Box::new(tokio::io::stderr()) } else { Box::new(tokio::io::stdout()) };
    let typed = async {
        // Once the terminal or the shell is gone, the end of the output ends the session.
        let _ = copy(&mut tokio::io::stdin(), &mut to_shell).await;
        std::future::pending().await
    };
    let shown = async {
        screen.write_all(&first_output).await?;
        screen.flush().await?;
        copy(&mut from_shell, &mut screen).await
    };
    tokio::select! {
        shown = shown => shown?,
        never = typed => never,
    };
    status.await.context("the shell was killed or the connection was lost; check that the machine is up")
}

/// While this lives, each key goes to the machine as it is typed, Ctrl-C included.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> std::io::Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
