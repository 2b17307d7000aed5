//! The signature on a state. Every writer with an identity signs, whether or not it checks seals itself.
//!
//! A seal also lists the earlier writers that nobody has checked. So a run that checks nothing cannot make a forged
//! state trusted by writing on top of it.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use jiff::Timestamp;
use orbiter_engine::process::host_name;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey, SshSig};

use super::format::{SEAL, StateFiles};
use crate::secrets::Identity;
use crate::signers::AllowedSigners;

const NAMESPACE: &str = "orbiter-state";
/// The entry in [`Writers`] for whoever left a state without a valid seal.
const UNKNOWN: &str = "unknown";
pub const ADOPT: &str =
    "check the branch's log and restore it, or accept it as it is with `orbiter state adopt` and restart any daemon";

/// Public keys in OpenSSH's one-line form.
pub type Writers = BTreeSet<String>;

#[derive(PartialEq, Serialize, Deserialize)]
struct Seal {
    writers: Writers,
    signature: String,
}

/// The branch's name is signed too, so that one orb's state cannot pass for another's.
fn message(branch: &str, files: &StateFiles, writers: &Writers) -> anyhow::Result<Vec<u8>> {
    let digests: Vec<_> = files.sealed().map(|(name, content)| (name, hex::encode(Sha256::digest(content)))).collect();
    Ok(serde_json::to_vec(&(branch, digests, writers))?)
}

/// The signer of the seal, and the unchecked writers that it lists.
pub fn writers(branch: &str, files: &StateFiles) -> Writers {
    let verified = || {
        let Seal { mut writers, signature } = files.get::<Option<Seal>>(SEAL).ok()??;
        let signature = SshSig::from_pem(signature).ok()?;
        let key = PublicKey::from(signature.public_key().clone());
        key.verify(NAMESPACE, &message(branch, files, &writers).ok()?, &signature).ok()?;
        writers.insert(key.to_openssh().ok()?);
        Some(writers)
    };
    verified().unwrap_or_else(|| [UNKNOWN.to_owned()].into())
}

fn signing_key(identity: &Identity) -> anyhow::Result<PrivateKey> {
    identity.sealing_keys().into_iter().next().context("the identity has no key")
}

/// Seals `files`. `unchecked` are the earlier writers whose seals this writer has not checked.
pub fn apply(branch: &str, files: &mut StateFiles, identity: &Identity, mut unchecked: Writers) -> anyhow::Result<()> {
    let key = signing_key(identity)?;
    unchecked.insert(key.public_key().to_openssh()?);
    let signature = key.sign(NAMESPACE, HashAlg::Sha512, &message(branch, files, &unchecked)?)?;
    files.put(SEAL, &Some(Seal { writers: unchecked, signature: signature.to_pem(LineEnding::LF)? }))
}

pub fn check(branch: &str, files: &StateFiles, identity: &Identity, signers: &AllowedSigners) -> anyhow::Result<()> {
    let own = identity.sealing_keys();
    for writer in writers(branch, files) {
        let Ok(key) = PublicKey::from_openssh(&writer) else {
            bail!("it was changed by someone who did not seal it, so it is not trusted; {ADOPT}");
        };
        if own.iter().map(PrivateKey::public_key).any(|own| own.key_data() == key.key_data()) {
            continue;
        }
        if let Err(refusal) = signers.find(key.key_data(), NAMESPACE, Timestamp::now())? {
            bail!(
                "it is not trusted, being sealed by the key {}, which {refusal}; if `orbiter state key` prints that \
                 key for a colleague or a standby, add its line to {}, else {ADOPT}",
                PublicKey::from(key.key_data().clone()).to_openssh()?,
                signers.path().display()
            );
        }
    }
    Ok(())
}

impl Identity {
    /// A line for an allowed-signers file that trusts this identity's seals, but not its signatures on commits.
    pub fn signer_line(&self) -> anyhow::Result<String> {
        let key = signing_key(self)?.public_key().to_openssh()?;
        Ok(format!("orbiter@{} namespaces=\"{NAMESPACE}\" {key}", host_name()))
    }
}
