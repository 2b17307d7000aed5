//! Starts root's login shell on a pseudo-terminal, through sudo where the login needs it.

use anyhow::bail;
use orbiter_engine::secret::Secret;
use orbiter_engine::shell::{Pty, PtyRequest};
use tokio::io::AsyncWriteExt;

use super::driver::ChannelPurpose;
use super::hop::VerifiedConnection;
use super::terminal::{DelimitedOutput, PROMPT, StartError, explain, explain_open_error};

/// The command line prints [`IS_ROOT`] and does not contain it, since sudo quotes a command that it refuses.
macro_rules! login_shell {
    ($sudo:literal) => {
        concat!("exec ", $sudo, r#" sh -c 'printf orbiter-is-%s root; cd; exec "${SHELL:-sh}" -l'"#)
    };
}

const IS_ROOT: &str = "orbiter-is-root";

pub async fn open(
    connection: &VerifiedConnection,
    password: Option<&Secret>,
    request: PtyRequest,
) -> anyhow::Result<Pty> {
    let user = &connection.login.user;
    let (line, mut unsent) = match password {
        _ if user == "root" => (login_shell!(""), None),
        None => (login_shell!("sudo -n -H"), None),
        Some(_) => (login_shell!("sudo -p orbiter-needs-password: -H"), password),
    };
    let ends =
        connection.ssh.open(ChannelPurpose::Interactive(line, Some(request))).await.map_err(explain_open_error)?;
    let mut output = DelimitedOutput::new(ends.data);
    loop {
        match (output.until_any(&[PROMPT, IS_ROOT]).await?, unsent.take()) {
            (Some(IS_ROOT), _) => break,
            (Some(_), Some(password)) => {
                output.source.write_all(Secret::derived([password.expose(), b"\n"].concat()).expose()).await?;
            }
            (Some(_), None) => bail!(StartError::WrongPassword(user.clone())),
            (None, _) => bail!(explain(user, &output.buffer)),
        }
    }
    Ok(Pty { first_output: output.buffer, stream: Box::new(output.source), status: ends.status })
}
