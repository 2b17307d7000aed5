//! The key exchange and the login. The caller verifies the host key between the two.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use orbiter_engine::model::DesiredHost;
use orbiter_engine::secret::Secret;
use orbiter_engine::text;
use ssh_key::public::KeyData;
use ssh_key::{Certificate, PublicKey};
use ssh2::{Agent, ErrorCode, MethodType};

use super::config::Destination;
use super::host_key::{PresentedHostKey, one_line};
use super::identity::{SshIdentity, key_in};
use super::socket::{BufferedSocket, ready};

/// AES first: OpenSSL does it in hardware, while libssh2's own ChaCha20 is plain C.
pub(super) const CIPHERS: &str =
    "aes128-gcm@openssh.com,aes256-gcm@openssh.com,aes128-ctr,aes256-ctr,chacha20-poly1305@openssh.com";
const KEY_REFUSED: ErrorCode = ErrorCode::Session(-18);

/// The user and key that Orbiter has logged in with.
#[derive(Clone, Debug, Default)]
pub struct SshLogin {
    pub user: String,
    /// The public key as `TYPE BASE64`. Unknown for a certificate.
    pub key: Option<String>,
}

impl SshLogin {
    /// Whether the key in use may be due for removal. Its replacement may have been installed since the login.
    pub fn may_lose_key(&self, desired: &DesiredHost) -> bool {
        let keys = desired.users.get(&self.user).and_then(|user| user.keys.as_ref());
        keys.is_some_and(|keys| self.key.as_ref().is_none_or(|used| !keys.contains_key(used)))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum KeyExchangeError {
    /// The host closed the connection, as sshd does beyond `MaxStartups`.
    #[error(transparent)]
    HungUp(io::Error),
    #[error(transparent)]
    Setup(#[from] ssh2::Error),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// Returns the host's key.
pub async fn exchange_keys(
    socket: &mut BufferedSocket,
    algorithms: &str,
) -> Result<PresentedHostKey, KeyExchangeError> {
    socket.session.method_pref(MethodType::HostKey, algorithms)?;
    socket.session.method_pref(MethodType::CryptCs, CIPHERS)?;
    socket.session.method_pref(MethodType::CryptSc, CIPHERS)?;
    let exchanged = socket.complete(ssh2::Session::handshake).await.map_err(KeyExchangeError::HungUp)?;
    exchanged.map_err(|error| anyhow!("the key exchange failed: {}", error.message()))?;
    Ok(PresentedHostKey::parse(socket.session.host_key().context("the host presented no key")?.0)?)
}

/// Offers the tree's keys, then key files, then the agent's keys.
pub async fn log_in(socket: &mut BufferedSocket, to: &Destination, keys: &[Secret]) -> anyhow::Result<SshLogin> {
    let mut failures = Vec::new();
    let mut result = offer_keys(socket, to, keys, &mut failures).await;
    let may_use_agent = !(to.identities_only && to.identities.is_empty());
    if let Some(agent) = &to.agent
        && may_use_agent
        && matches!(result, Ok(None))
    {
        result = offer_agent(socket, to, agent, &mut failures).await;
    }
    match result {
        Ok(Some(login)) => return Ok(login),
        Ok(None) if failures.is_empty() => {
            bail!("there is no key to log in with; set `ssh.key` or `ssh.keyFile`, or add a key to the agent")
        }
        Ok(None) => {}
        Err(error) => failures.push(error.to_string()),
    }
    let user = &to.user;
    bail!("cannot log in as {user}: {}; check `ssh.user`, the key and that user's authorized_keys", failures.join(", "))
}

/// Returns `None` if every key was refused, and adds the reasons to `failures`. So does `offer_agent`.
async fn offer_keys(
    socket: &mut BufferedSocket,
    to: &Destination,
    keys: &[Secret],
    failures: &mut Vec<String>,
) -> io::Result<Option<SshLogin>> {
    let mut candidates: Vec<_> = (1..).zip(keys).map(|(n, key)| (format!("key {n}"), SshIdentity::read(key))).collect();
    for file in &to.identities {
        match read_identity(file) {
            Ok(identity) => candidates.push((file.display().to_string(), identity)),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !to.identities_only => {}
            Err(error) => failures.push(format!("cannot read {} ({error})", file.display())),
        }
    }
    let certificates = certificates(to);
    for (name, SshIdentity { private, public }) in candidates {
        let (private, public) = match (private, public) {
            (Ok(private), Some(public)) => (private, public),
            (private, _) => {
                failures.extend(private.err().map(|why| format!("{name} {why}")));
                continue;
            }
        };
        // sshd hangs up after a few refusals, so a certificate is offered only with its own key.
        let own = certificates.iter().filter(|(key, _)| *key == public);
        let mut offers: Vec<_> = own.map(|(_, line)| (format!("{name} (certified)"), line.clone(), None)).collect();
        let line = PublicKey::from(public).to_openssh().unwrap_or_default();
        offers.push((name, line.clone(), Some(line)));
        let text = private.expose_text().unwrap_or_default();
        for (name, line, key) in offers {
            // Without a passphrase of some kind, OpenSSL would ask for one on the terminal.
            match socket.complete(|it| it.userauth_pubkey_memory(&to.user, Some(&line), text, Some(""))).await? {
                Ok(()) => return Ok(Some(SshLogin { user: to.user.clone(), key })),
                Err(error) if error.code() == KEY_REFUSED => failures.push(format!("{name} was refused")),
                Err(error) => failures.push(format!("{name} failed ({})", error.message())),
            }
        }
    }
    Ok(None)
}

pub(super) fn read_identity(file: &Path) -> io::Result<SshIdentity> {
    Ok(SshIdentity::read(&Secret::derived(std::fs::read(file)?)))
}

/// The certificates that ssh would find, each with the key that it certifies.
fn certificates(to: &Destination) -> Vec<(KeyData, String)> {
    let files = to.certificates.iter().cloned().chain(to.identities.iter().map(|file| with_suffix(file, "-cert.pub")));
    let read = |file: PathBuf| {
        let saved = std::fs::read(file).ok()?;
        let words: Vec<_> = text::decode(&saved).ok()?.split_whitespace().take(2).map(str::to_owned).collect();
        let line = words.join(" ");
        Some((Certificate::from_openssh(&line).ok()?.public_key().clone(), line))
    };
    files.filter_map(read).collect()
}

async fn offer_agent(
    socket: &mut BufferedSocket,
    to: &Destination,
    agent_path: &Path,
    failures: &mut Vec<String>,
) -> io::Result<Option<SshLogin>> {
    // Talking to an agent blocks, for as long as it waits for a person to confirm.
    let (session, path) = (socket.session.clone(), agent_path.to_owned());
    let Ok((agent, mut keys)) = tokio::task::spawn_blocking(move || list_agent(&session, &path)).await? else {
        failures.push(format!("the agent at {} does not answer", agent_path.display()));
        return Ok(None);
    };
    let public_files = to.identities.iter().flat_map(|file| [with_suffix(file, ".pub"), file.clone()]);
    let named: Vec<_> = public_files.filter_map(|file| read_identity(&file).ok()?.public).collect();
    let is_named = |key: &ssh2::PublicKey| key_in(key.blob()).is_some_and(|key| named.contains(&key));
    // sshd hangs up after a few keys, so the likely ones go first.
    keys.sort_by_key(|key| !is_named(key));
    keys.retain(|key| !to.identities_only || is_named(key));
    for key in keys.into_iter().map(Arc::new) {
        loop {
            let (agent, offered, user) = (agent.clone(), key.clone(), to.user.clone());
            match tokio::task::spawn_blocking(move || ready(agent.userauth(&user, &offered))).await? {
                Ok(Some(())) => return Ok(Some(logged_in(to, key.blob()))),
                Ok(None) => socket.advance().await?,
                Err(_) => break failures.push(format!("the agent's key {:?} was refused", key.comment())),
            }
        }
    }
    Ok(None)
}

fn logged_in(to: &Destination, public_key: &[u8]) -> SshLogin {
    SshLogin { user: to.user.clone(), key: one_line(public_key).ok().filter(|key| !key.contains("-cert-v01@")) }
}

fn list_agent(session: &ssh2::Session, socket: &Path) -> Result<(Arc<Agent>, Vec<ssh2::PublicKey>), ssh2::Error> {
    let mut agent = session.agent()?;
    agent.set_identity_path(socket)?;
    agent.connect()?;
    agent.list_identities()?;
    let keys = agent.identities()?;
    Ok((Arc::new(agent), keys))
}

fn with_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
