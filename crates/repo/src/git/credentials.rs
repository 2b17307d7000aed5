//! The keys and tokens that Orbiter can offer to a git server.

use std::path::{Path, PathBuf};

use git2::Cred;
use orbiter_engine::secret::Secret;
use orbiter_engine::text;

use crate::error::{RepoError, unusable};

#[derive(Clone, Debug, Default)]
pub struct GitCredentials {
    /// The one key to offer over SSH. Without it: the agent's, then the usual files in `~/.ssh`.
    pub ssh_key: Option<PathBuf>,
    /// Takes the place of `~/.ssh/known_hosts` and `/etc/ssh/ssh_known_hosts`.
    pub known_hosts: Option<PathBuf>,
    /// The server's key, as `ssh-ed25519 AAAA...`. Takes the place of any known_hosts file.
    pub host_key: Option<String>,
    /// The password for HTTPS. The user is the URL's, if it has one.
    pub token: Option<Secret>,
    /// CAs to trust for HTTPS, beside the system's and those in `SSL_CERT_FILE`.
    pub ca_file: Option<PathBuf>,
}

pub fn token_from_file(path: &Path) -> Result<Secret, RepoError> {
    let bad = |cause: &str| unusable!("cannot read the git token in {}: {cause}; put the token there", path.display());
    let saved = Secret::derived(std::fs::read(path).map_err(|error| bad(&error.to_string()))?);
    match saved.decoded().expose().trim_ascii() {
        [] => Err(bad("the file is empty")),
        token => Ok(Secret::new(token)),
    }
}

pub enum CredentialOffer {
    Agent,
    Key(PathBuf, Secret),
    Login(Secret, Secret),
}

impl CredentialOffer {
    pub fn key(path: &Path) -> Result<Self, RepoError> {
        let bad = |cause: &str, next: &str| unusable!("cannot use the SSH key {}: {cause}; {next}", path.display());
        let saved = Secret::derived(std::fs::read(path).map_err(|error| bad(&error.to_string(), "check the path"))?);
        let text = text::decode(saved.expose()).map_err(|_| bad("it is not text", "name a key in OpenSSH's format"))?;
        if !text.contains("PRIVATE KEY-----") {
            return Err(bad("it is not a private key", "name the file without .pub"));
        }
        if text.contains(",ENCRYPTED") || ssh_key::PrivateKey::from_openssh(&*text).is_ok_and(|key| key.is_encrypted())
        {
            return Err(bad("it has a passphrase", "add it to an agent and name no key"));
        }
        Ok(Self::Key(path.to_owned(), Secret::derived(text.into_owned())))
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Agent => "the agent's keys".into(),
            Self::Key(path, _) => format!("the key {}", path.display()),
            Self::Login(..) => "the token".into(),
        }
    }

    pub fn credential(&self, user: &str) -> Result<Cred, git2::Error> {
        let text = |secret: &Secret| String::from_utf8_lossy(secret.expose().trim_ascii()).into_owned();
        match self {
            Self::Agent => Cred::ssh_key_from_agent(user),
            Self::Key(_, key) => Cred::ssh_key_from_memory(user, None, &String::from_utf8_lossy(key.expose()), None),
            Self::Login(user, token) => Cred::userpass_plaintext(&text(user), &text(token)),
        }
    }
}
