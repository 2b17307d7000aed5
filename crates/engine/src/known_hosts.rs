//! What OpenSSH's known_hosts files say about one host.

use anyhow::{Context, ensure};
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use ssh_key::certificate::CertType;
use ssh_key::known_hosts::{Entry, HostPatterns, Marker};
use ssh_key::public::KeyData;
use ssh_key::{Certificate, HashAlg};

use crate::text;

#[derive(Default)]
pub struct KnownHost {
    pub keys: Vec<KeyData>,
    /// From the lines marked `@cert-authority`.
    pub authorities: Vec<KeyData>,
    /// From the lines marked `@revoked`.
    pub revoked: Vec<KeyData>,
}

impl KnownHost {
    /// `host` is spelled as by [`host_and_port`]. Like OpenSSH, this passes over lines that it cannot read.
    pub fn find(files: &[Vec<u8>], host: &str) -> Self {
        let mut found = Self::default();
        for bytes in files {
            let text = text::decode(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes));
            let lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#') && is_about(line, host));
            for entry in lines.filter_map(|line| line.parse::<Entry>().ok()) {
                let list = match entry.marker() {
                    None => &mut found.keys,
                    Some(Marker::CertAuthority) => &mut found.authorities,
                    Some(Marker::Revoked) => &mut found.revoked,
                };
                list.push(entry.public_key().key_data().clone());
            }
        }
        found
    }

    /// Refuses all but a host certificate that one of the authorities issued for `principal` and that is valid `now`.
    pub fn check_certificate(&self, certificate: &Certificate, principal: &str, now: Timestamp) -> anyhow::Result<()> {
        let authority = certificate.signature_key();
        ensure!(self.authorities.contains(authority), "it was issued by another authority");
        ensure!(certificate.cert_type() == CertType::Host, "it is a user's certificate");
        let principals = certificate.valid_principals();
        let is_named = principals.iter().any(|pattern| wildmatch::WildMatch::new(pattern).matches(principal));
        ensure!(is_named, "it is for {principals:?}, and not for {principal}");
        ensure!(certificate.critical_options().is_empty(), "it has critical options");
        let now = u64::try_from(now.as_second()).unwrap_or(0);
        ensure!(now >= certificate.valid_after(), "it is not valid yet");
        ensure!(now < certificate.valid_before(), "it has expired");
        let verified = certificate.validate_at(now, [&authority.fingerprint(HashAlg::Sha256)]);
        verified.ok().context("its signature is wrong, or of an unsupported type")
    }
}

/// A host as known_hosts spells it.
pub fn host_and_port(host: &str, port: u16) -> String {
    let host = host.trim_matches(['[', ']']).to_lowercase();
    if port == 22 { host } else { format!("[{host}]:{port}") }
}

fn is_about(line: &str, host: &str) -> bool {
    match line.split_whitespace().find(|field| !field.starts_with('@')).map(str::parse) {
        Some(Ok(HostPatterns::Patterns(patterns))) => matches_patterns(&patterns.join(",").to_lowercase(), host),
        Some(Ok(HostPatterns::HashedName { salt, hash })) => {
            let mac = Hmac::<sha1::Sha1>::new_from_slice(&salt);
            mac.is_ok_and(|mac| mac.chain_update(host).verify_slice(&hash).is_ok())
        }
        Some(Err(_)) | None => false,
    }
}

/// OpenSSH's pattern lists: separated by commas, with `*` and `?`, and `!` to rule out.
pub fn matches_patterns(list: &str, text: &str) -> bool {
    let fits = |pattern: &str| wildmatch::WildMatch::new(pattern).matches(text);
    let ruled_out = list.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(fits);
    !ruled_out && list.split(',').any(fits)
}

#[cfg(test)]
mod tests {
    use orbiter_testkit::hostile::{self, for_all};
    use ssh_key::PublicKey;
    use ssh_key::public::Ed25519PublicKey;

    use super::*;

    #[test]
    fn garbled_lines_hide_no_revocation_after_them() {
        let key = KeyData::Ed25519(Ed25519PublicKey([7; 32]));
        let text = PublicKey::from(key.clone()).to_openssh().unwrap();
        let sample = format!("# é\n[web]:2200,!db,w?b {text}\n|1|AAAA|AAAA {text}\n@cert-authority * {text} a\r\n");
        for_all(500, hostile::mutated(sample), |garbled| {
            let file = [&b"#\n#\n"[..], &garbled[..], format!("\n@revoked\tWEB\t{text}\n").as_bytes()].concat();
            assert!(KnownHost::find(&[file], "web").revoked.contains(&key));
        });
    }
}
