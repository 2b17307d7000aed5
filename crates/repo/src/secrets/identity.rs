//! The private keys that decrypt secrets. No error quotes a line of the identity file.

use std::borrow::Cow;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use age::armor::ArmoredReader;
use age::secrecy::ExposeSecret;
use age::{DecryptError, Decryptor, pq, ssh, x25519};
use anyhow::{Context, anyhow, bail, ensure};
use orbiter_engine::files::LARGEST_SECRET;
use orbiter_engine::secret::{Secret, Vault};
use orbiter_engine::text;
use sha2::{Digest, Sha256};
use ssh_key::PrivateKey;
use ssh_key::private::Ed25519Keypair;

use crate::disk::{content_lines, folder_of, make_private_folder, stage, xdg_folder};

/// An RSA key of 16384 bits has under 200 lines. age parses a key anew for each line, so a longer block is cut off.
const MOST_KEY_LINES: usize = 256;

/// An identity file: one or more age keys, or one SSH key. Cheap to clone.
#[derive(Clone)]
pub struct Identity {
    path: PathBuf,
    /// Never empty.
    keys: Arc<[IdentityKey]>,
}

struct IdentityKey {
    private: Box<dyn age::Identity + Send + Sync>,
    public: String,
    text: Secret,
}

/// Why a file cannot be decrypted. The parts are separate so that a caller can suggest another next step.
#[derive(Debug, thiserror::Error)]
#[error("{cause}; {next_step}")]
pub(crate) struct DecryptFailure {
    pub cause: String,
    next_step: &'static str,
}

impl Identity {
    pub fn default_path() -> anyhow::Result<PathBuf> {
        let folder = xdg_folder("XDG_CONFIG_HOME", ".config");
        Ok(folder.context("there is no home folder to find an identity in; pass --identity")?.join("identity.txt"))
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::load_if_present(path)?.with_context(|| {
            let path = path.display();
            format!(
                "there is no identity at {path}; name yours with --identity, or make one with `age-keygen -o {path}`"
            )
        })
    }

    pub fn load_if_present(path: &Path) -> anyhow::Result<Option<Self>> {
        let unusable = |cause| anyhow!("cannot use the identity {}: {cause}", path.display());
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => Secret::derived(read.map_err(|error| unusable(anyhow!("{error}; check the path")))?),
        };
        Ok(Some(Self { path: path.to_owned(), keys: parse(bytes.expose()).map_err(unusable)?.into() }))
    }

    /// Makes an X25519 identity that only its owner can read, unless the file exists. True if it is new.
    pub fn load_or_create(path: &Path) -> anyhow::Result<(Self, bool)> {
        if let Some(found) = Self::load_if_present(path)? {
            return Ok((found, false));
        }
        let key = x25519::Identity::generate();
        let text = Secret::derived(format!("# public key: {}\n{}\n", key.to_public(), key.to_string().expose_secret()));
        let folder = folder_of(path);
        let staged = make_private_folder(folder).and_then(|()| stage(folder, text.expose(), 0o600));
        let is_new = match staged.and_then(|file| Ok(file.persist_noclobber(path)?)) {
            Ok(_) => true,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            Err(error) => bail!("cannot write {}: {error}; choose another place with --identity", path.display()),
        };
        Ok((Self::load(path)?, is_new))
    }

    /// The first key's line for recipients.txt.
    pub fn public_key(&self) -> &str {
        &self.keys[0].public
    }

    pub(super) fn public_keys(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().map(|key| key.public.as_str())
    }

    pub(super) fn private_keys(&self) -> impl Iterator<Item = &dyn age::Identity> {
        self.keys.iter().map(|key| &*key.private as _)
    }

    /// A signing key for each key, in the file's order. age keys cannot sign, so these are derived from them.
    pub(crate) fn sealing_keys(&self) -> Vec<PrivateKey> {
        let derive = |key: &IdentityKey| {
            let seed = Sha256::new().chain_update("orbiter state seal v1\0").chain_update(key.text.expose()).finalize();
            PrivateKey::from(Ed25519Keypair::from_seed(&seed.into()))
        };
        self.keys.iter().map(derive).collect()
    }

    /// The plain text, which is not scrubbed from output: the caller knows which parts of it are secret.
    pub(crate) fn decrypt(&self, encrypted: &[u8]) -> Result<Secret, DecryptFailure> {
        let damaged = |cause: &dyn std::fmt::Display| DecryptFailure {
            cause: format!("it is damaged or not an age file ({cause})"),
            next_step: "restore it from git's history, or set it again",
        };
        let encrypted = decode_armor(encrypted);
        let decryptor = Decryptor::new_buffered(ArmoredReader::new(&*encrypted)).map_err(|error| damaged(&error))?;
        if decryptor.is_scrypt() {
            let cause = "it is encrypted with a passphrase".into();
            return Err(DecryptFailure { cause, next_step: "set it again with `orbiter secret set`" });
        }
        let mut reader = decryptor.decrypt(self.private_keys()).map_err(|error| match error {
            DecryptError::NoMatchingKeys => DecryptFailure {
                cause: format!("it is not encrypted to the identity {}", self.path.display()),
                next_step: "use another --identity, or have this one's public key added to recipients.txt and \
                            `orbiter secret rekey` run",
            },
            error => damaged(&error),
        })?;
        let mut plain = Vec::with_capacity(encrypted.len());
        reader.read_to_end(&mut plain).map_err(|error| damaged(&error))?;
        Ok(Secret::derived(plain))
    }
}

impl Vault for Identity {
    fn open(&self, encrypted: &[u8]) -> anyhow::Result<Secret> {
        let plain = self.decrypt(encrypted)?;
        let mebibytes = LARGEST_SECRET >> 20;
        ensure!(plain.expose().len() as u64 <= LARGEST_SECRET, "its value is over {mebibytes} MiB; keep it elsewhere");
        Ok(Secret::new(plain.expose()))
    }
}

/// Converts an armored age file that PowerShell's `>` saved as UTF-16 back to UTF-8. Other files stay as they are.
pub fn decode_armor(file: &[u8]) -> Cow<'_, [u8]> {
    if text::needs_decoding(file)
        && let Ok(armor) = text::decode(file)
    {
        return Cow::Owned(armor.into_owned().into_bytes());
    }
    Cow::Borrowed(file)
}

/// The public keys of all private age and SSH keys that occur in `text`.
pub fn public_keys_in(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    let age = words.filter(|word| word.starts_with("AGE-SECRET-KEY-")).filter_map(age_key);
    let blocks = text.split("-----BEGIN ").skip(1).map(|rest| {
        let block = format!("-----BEGIN {rest}");
        let lines = block.lines().map(str::trim).take(MOST_KEY_LINES);
        let body: Vec<_> = lines.take_while(|line| !line.starts_with("-----END ")).collect();
        format!("{}\n{}\n", body.join("\n"), body[0].replacen("BEGIN", "END", 1))
    });
    let ssh = blocks.filter(|block| block.contains("PRIVATE KEY")).filter_map(|block| ssh_key(block).ok());
    age.chain(ssh).map(|key| key.public).collect()
}

fn parse(bytes: &[u8]) -> anyhow::Result<Vec<IdentityKey>> {
    let is_encrypted = bytes.starts_with(b"age-encryption.org/") || bytes.starts_with(b"-----BEGIN AGE ENCRYPTED");
    ensure!(!is_encrypted, "it is encrypted itself; name a key without a passphrase");
    let text = text::decode(bytes).ok().context("it is not text; name a file that `age-keygen` made, or an SSH key")?;
    if text.trim_start().starts_with("-----BEGIN") {
        return Ok(vec![ssh_key(content_lines(&text).map(|(_, line)| format!("{line}\n")).collect())?]);
    }
    let keys = content_lines(&text).map(|(number, line)| {
        age_key(line).with_context(|| {
            format!("line {number} is not an X25519 or post-quantum private key; name a file that `age-keygen` made")
        })
    });
    let keys: Vec<IdentityKey> = keys.collect::<anyhow::Result<_>>()?;
    ensure!(!keys.is_empty(), "it holds no key; name a file that `age-keygen` made, or an SSH key");
    Ok(keys)
}

fn age_key(line: &str) -> Option<IdentityKey> {
    let text = Secret::new(line.to_uppercase());
    if let Ok(key) = line.parse::<pq::Identity>() {
        return Some(IdentityKey { public: key.to_public().to_string(), private: Box::new(key), text });
    }
    let key = line.parse::<x25519::Identity>().ok()?;
    Some(IdentityKey { public: key.to_public().to_string(), private: Box::new(key), text })
}

fn ssh_key(text: String) -> anyhow::Result<IdentityKey> {
    const UNSUPPORTED: &str =
        "age cannot use this kind of key; use an age key, ssh-ed25519 or RSA of 2048 bits or more";
    let text = Secret::new(text);
    let key = ssh::Identity::from_buffer(text.expose(), None).ok().context(UNSUPPORTED)?;
    ensure!(!matches!(key, ssh::Identity::Encrypted(_)), "it has a passphrase; name a key without one");
    let public = ssh::Recipient::try_from(key.clone()).ok().context(UNSUPPORTED)?.to_string();
    Ok(IdentityKey { private: Box::new(key), public, text })
}

#[cfg(test)]
mod tests {
    use orbiter_testkit::git::SshKey;

    use super::*;

    #[test]
    fn a_key_is_found_among_mebibytes_of_blocks_that_never_end() {
        const BEGIN: &str = "-----BEGIN OPENSSH PRIVATE KEY-----\n";
        let key = SshKey::generate("ed25519");
        let (identity, private) = (Identity::load(&key.file()).unwrap(), std::fs::read_to_string(key.file()).unwrap());
        let (empty_blocks, long_block) = (BEGIN.repeat(30_000), format!("{BEGIN}{}", "AAAA\n".repeat(200_000)));
        let text = format!("{empty_blocks}{long_block}{private}-----BEGIN ");
        assert_eq!(public_keys_in(&text), [identity.public_key()]);
    }
}
