//! A private CA, and a server's certificate from it.

use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub struct Issued {
    pub ca_pem: String,
    pub certificate: Certificate,
    pub key: KeyPair,
}

/// OpenSSL finds a CA by its name, so those that one process trusts need different names.
pub fn issue(ca_name: &str, server: &str) -> Result<Issued, rcgen::Error> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, ca_name);
    let (authority, key) = (CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?, KeyPair::generate()?);
    let certificate = CertificateParams::new([server.to_owned()])?.signed_by(&key, &authority)?;
    Ok(Issued { ca_pem: authority.pem(), certificate, key })
}
