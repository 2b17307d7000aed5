//! The key that a host presents, and whether the user's known_hosts files agree with it.

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use orbiter_engine::known_hosts::{KnownHost, host_and_port};
use ssh_key::public::KeyData;
use ssh_key::{Certificate, PublicKey};

use super::config::Destination;

/// Each algorithm of the key exchange, and the type of key that it uses.
const ALGORITHMS: [(&str, &str); 6] = [
    ("ssh-ed25519", "ssh-ed25519"),
    ("ecdsa-sha2-nistp256", "ecdsa-sha2-nistp256"),
    ("ecdsa-sha2-nistp384", "ecdsa-sha2-nistp384"),
    ("ecdsa-sha2-nistp521", "ecdsa-sha2-nistp521"),
    ("rsa-sha2-512", "ssh-rsa"),
    ("rsa-sha2-256", "ssh-rsa"),
];

pub struct PresentedHostKey {
    /// The key in OpenSSH's one-line form. For a certificate it is the bare key, since a pin must outlive renewals.
    pub line: String,
    key: KeyData,
    certificate: Option<Certificate>,
}

impl PresentedHostKey {
    /// `blob` is a key or a certificate, as the protocol carries it.
    pub fn parse(blob: &[u8]) -> anyhow::Result<Self> {
        const UNKNOWN: &str = "the host presented a key of an unknown type";
        let certificate = Certificate::from_bytes(blob).ok();
        let key = match &certificate {
            Some(certificate) => certificate.public_key().clone(),
            None => PublicKey::from_bytes(blob).context(UNKNOWN)?.key_data().clone(),
        };
        Ok(Self { line: PublicKey::from(key.clone()).to_openssh().context(UNKNOWN)?, key, certificate })
    }
}

/// A destination's entries in the files that ssh would read for it.
pub struct KnownHosts {
    known: KnownHost,
    /// The name under which the files list the host.
    name: String,
    /// The name that a certificate must be for.
    principal: String,
    files: String,
}

impl KnownHosts {
    /// With a `hostKey` in the tree, only a revocation counts.
    pub fn read(to: &Destination, has_listed_key: bool) -> anyhow::Result<Self> {
        let files: Vec<_> = to.known_hosts.iter().filter(|file| file.is_file()).collect();
        let mut contents = Vec::new();
        for file in &files {
            let unreadable = |error| anyhow!("cannot read {}: {error}; check its permissions", file.display());
            contents.push(std::fs::read(file).map_err(unreadable)?);
        }
        let name = to.host_key_alias.clone().unwrap_or_else(|| host_and_port(&to.host, to.port));
        let mut known = KnownHost::find(&contents, &name);
        if has_listed_key {
            known = KnownHost { revoked: known.revoked, ..KnownHost::default() };
        }
        let principal = to.host_key_alias.clone().unwrap_or_else(|| to.host.to_lowercase());
        let files = files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" or ");
        Ok(Self { known, name, principal, files })
    }

    /// The host key algorithms to offer. A host presents only one of its keys, so types that can be checked go first.
    pub fn algorithms(&self, pin: Option<&str>) -> String {
        let pinned_type = pin.and_then(|key| key.split(' ').next());
        let mut offers = Vec::new();
        for (algorithm, key_type) in ALGORITHMS {
            let is_unpinned = pinned_type != Some(key_type);
            if !self.known.authorities.is_empty() {
                offers.push(((is_unpinned, 0), format!("{algorithm}-cert-v01@openssh.com")));
            }
            offers.push(((is_unpinned, if self.lists_type(key_type) { 1 } else { 2 }), algorithm.to_owned()));
        }
        offers.sort_by_key(|(rank, _)| *rank);
        offers.into_iter().map(|(_, name)| name).collect::<Vec<_>>().join(",")
    }

    fn lists_type(&self, key_type: &str) -> bool {
        self.known.keys.iter().any(|key| key.algorithm().as_str() == key_type)
    }

    pub fn check(&self, presented: &PresentedHostKey, pin: Option<&str>) -> anyhow::Result<()> {
        let Self { known, name, files, .. } = self;
        let authority = presented.certificate.as_ref().map(Certificate::signature_key);
        ensure!(
            !authority.into_iter().chain([&presented.key]).any(|key| known.revoked.contains(key)),
            "the host key of {name}, or its authority, is revoked in {files}, so no credential was sent; replace it"
        );
        if known.keys.contains(&presented.key) {
            return Ok(());
        }
        if let Some(certificate) = &presented.certificate {
            let Err(cause) = known.check_certificate(certificate, &self.principal, Timestamp::now()) else {
                return Ok(());
            };
            bail!("the host certificate of {name} is refused, so no credential was sent: {cause}; issue a new one");
        }
        let key = &presented.line;
        if !known.authorities.is_empty() {
            bail!(
                "{name} presents no certificate, though {files} names an authority for it, so no credential was sent; \
                 give it one, or if the key is right, set `hostKey: \"{key}\"` on that host"
            );
        }
        // The pin's type was requested first, and entries of other types do not contradict the pin.
        let is_pinned = pin == Some(key.as_str()) && !self.lists_type(presented.key.algorithm().as_str());
        ensure!(
            known.keys.is_empty() || is_pinned,
            "the host key of {name} is not the one in {files}, so no credential was sent; check the address, or if \
             you know why the key changed, correct the file or set `hostKey: \"{key}\"` on that host"
        );
        Ok(())
    }
}

/// A key as the protocol carries it, in OpenSSH's one-line form.
pub fn one_line(blob: &[u8]) -> anyhow::Result<String> {
    PublicKey::from_bytes(blob).and_then(|key| key.to_openssh()).context("the key is of an unknown type")
}
