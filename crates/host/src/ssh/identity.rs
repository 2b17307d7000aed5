//! Reads a key file or a secret in any format that `ssh` takes: OpenSSH's own, PEM and PKCS #8, or a public key.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use openssl::bn::BigNumContext;
use openssl::ec::PointConversionForm;
use openssl::pkey::{Id, PKey};
use orbiter_engine::secret::Secret;
use ssh_key::public::{EcdsaPublicKey, Ed25519PublicKey, KeyData, RsaPublicKey};
use ssh_key::{Certificate, Mpint, PrivateKey, PublicKey};

const OPENSSH_START: &str = "-----BEGIN OPENSSH PRIVATE KEY-----";

pub struct SshIdentity {
    /// The text for libssh2, or why only an agent can sign with the key.
    pub private: Result<Secret, Unusable>,
    /// Unknown for an encrypted PEM file, which hides it too.
    pub public: Option<KeyData>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("cannot be used without a passphrase, so load it with `ssh-add`")]
    Encrypted,
    #[error("is on a hardware token, so load it with `ssh-add`")]
    OnToken,
    #[error("is a public key, so use its private key, or for a file load that with `ssh-add`")]
    OnlyPublic,
    #[error("is in PuTTY's format, so convert it with `puttygen -O private-openssh`")]
    Putty,
    #[error("is no RSA, ECDSA or Ed25519 private key")]
    Unknown,
}

impl SshIdentity {
    pub fn read(saved: &Secret) -> Self {
        let text = tidy(saved);
        let lines = text.expose_text().unwrap_or_default();
        let unusable = |why, public| Self { private: Err(why), public };
        if let Some((_, rest)) = lines.split_once(OPENSSH_START) {
            let Some(key) = read_openssh(rest) else { return unusable(Unusable::Unknown, None) };
            let public = key.public_key().key_data().clone();
            match public {
                KeyData::SkEd25519(_) | KeyData::SkEcdsaSha2NistP256(_) => unusable(Unusable::OnToken, Some(public)),
                _ if key.is_encrypted() => unusable(Unusable::Encrypted, Some(public)),
                KeyData::Rsa(_) | KeyData::Ecdsa(_) | KeyData::Ed25519(_) => {
                    Self { private: Ok(text), public: Some(public) }
                }
                _ => unusable(Unusable::Unknown, Some(public)),
            }
        } else if let Some(public) = public_key_of_pem(lines) {
            Self { private: Ok(text), public: Some(public) }
        } else if let Ok(public) = PublicKey::from_openssh(lines.trim_end()) {
            unusable(Unusable::OnlyPublic, Some(public.key_data().clone()))
        } else if lines.contains("ENCRYPTED") {
            unusable(Unusable::Encrypted, None)
        } else if lines.starts_with("PuTTY-User-Key-File") {
            unusable(Unusable::Putty, None)
        } else {
            unusable(Unusable::Unknown, None)
        }
    }
}

/// The key of a public key's or a certificate's wire format.
pub fn key_in(blob: &[u8]) -> Option<KeyData> {
    match Certificate::from_bytes(blob) {
        Ok(certificate) => Some(certificate.public_key().clone()),
        Err(_) => PublicKey::from_bytes(blob).ok().map(|key| key.key_data().clone()),
    }
}

/// The key as UTF-8 without indentation, with a line feed after each line, as libssh2 and OpenSSL want it.
fn tidy(saved: &Secret) -> Secret {
    let decoded = saved.decoded();
    let text = String::from_utf8_lossy(decoded.expose());
    Secret::derived(text.trim().lines().flat_map(|line| [line.trim(), "\n"]).collect::<String>())
}

/// Programs wrap the lines at different widths, and ssh takes any.
fn read_openssh(after_start: &str) -> Option<PrivateKey> {
    let encoded = Secret::derived(after_start.split_once("-----")?.0.split_whitespace().collect::<String>());
    PrivateKey::from_bytes(Secret::derived(STANDARD.decode(encoded.expose()).ok()?).expose()).ok()
}

fn public_key_of_pem(text: &str) -> Option<KeyData> {
    // Without a passphrase of some kind, OpenSSL would ask for one on the terminal.
    let key = PKey::private_key_from_pem_passphrase(text.as_bytes(), b"").ok()?;
    match key.id() {
        Id::RSA => {
            let rsa = key.rsa().ok()?;
            let [e, n] = [rsa.e(), rsa.n()].map(|number| Mpint::from_bytes(&number.to_vec()).ok());
            RsaPublicKey::new(e?, n?).ok().map(KeyData::Rsa)
        }
        Id::EC => {
            let (ec, mut context) = (key.ec_key().ok()?, BigNumContext::new().ok()?);
            let point = ec.public_key().to_bytes(ec.group(), PointConversionForm::UNCOMPRESSED, &mut context).ok()?;
            EcdsaPublicKey::from_sec1_bytes(&point).ok().map(KeyData::Ecdsa)
        }
        Id::ED25519 => Ed25519PublicKey::try_from(&key.raw_public_key().ok()?[..]).ok().map(KeyData::Ed25519),
        _ => None,
    }
}
