//! Writes and reads the file of a backup.

use std::path::Path;
use std::process::Command;

use orbiter_artifacts::{Architecture, ArtifactCache, Artifacts, ArtifactsSpec, EtcdVersion, Program};
use orbiter_engine::names::TreePath;
use orbiter_engine::secret::Cipher;
use orbiter_engine::yaml;
use orbiter_repo::{AgeCipher, Identity, Recipients};
use orbiter_testkit::artifacts::Registry;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::day;
use crate::kubeadm::backup::archive::{self, Contents};
use crate::kubeadm::backup::ensure::require_etcdutl;
use crate::kubeadm::hardening::encryption::EncryptionKeys;
use crate::kubeadm::pki::ClusterKeys;
use crate::kubeadm::tests::{record, state_with_keys};

fn cipher(folder: &Path) -> AgeCipher {
    let (identity, _) = Identity::load_or_create(&folder.join("identity")).unwrap();
    AgeCipher { recipients: Recipients::parse("recipients", identity.public_key().as_bytes()).unwrap(), identity }
}

fn contents() -> Contents {
    let path = TreePath::root();
    let stored = state_with_keys(&path);
    let keys = ClusterKeys::stored(&stored, &path).unwrap().unwrap();
    assert_eq!(keys.secrets(), stored.secrets[&path]);
    Contents {
        taken: day(1),
        version: "1.34.3".parse().unwrap(),
        etcd: EtcdVersion::observed("3.6.5"),
        record: record(),
        keys,
        encryption: Some(EncryptionKeys::generate().activated()),
    }
}

/// Data with its checksum, as etcd ends a snapshot.
fn snapshot() -> Vec<u8> {
    let data = b"etcd".repeat(50_000);
    [&data, &Sha256::digest(&data)[..]].concat()
}

fn encrypt(cipher: &AgeCipher, contents: &Contents, snapshot: &[u8], size: usize) -> anyhow::Result<Vec<u8>> {
    let mut encrypted = Vec::new();
    archive::write(cipher, &mut encrypted, "a name", contents, (&mut &*snapshot, size as u64)).map(|()| encrypted)
}

fn refusal(cipher: &AgeCipher, mut encrypted: &[u8]) -> String {
    format!("{:#}", archive::read(cipher, &mut encrypted, |_| Ok(())).err().unwrap())
}

#[test]
fn orbiter_and_plain_age_with_tar_read_what_was_written() {
    let (folder, contents, snapshot) = (TempDir::new().unwrap(), contents(), snapshot());
    let cipher = cipher(folder.path());
    let encrypted = encrypt(&cipher, &contents, &snapshot, snapshot.len()).unwrap();

    let mut chunks = Vec::new();
    let take = |chunk| {
        chunks.push(chunk);
        Ok(())
    };
    let read = archive::read(&cipher, &mut &*encrypted, take).unwrap();
    assert!(read.keys == contents.keys && chunks.concat() == snapshot);
    assert_eq!((read.etcd, &read.encryption), (contents.etcd, &contents.encryption));
    assert_eq!((read.taken, read.version, read.record), (contents.taken, contents.version, contents.record));

    std::fs::write(folder.path().join("backup"), encrypted).unwrap();
    let open = Command::new("sh").args(["-c", "age -d -i identity backup | tar -xm"]).current_dir(&folder).status();
    assert!(open.unwrap().success());
    assert!(std::fs::read(folder.path().join("etcd.db")).unwrap() == snapshot);
    assert_eq!(std::fs::read_to_string(folder.path().join("pki/ca.crt")).unwrap(), contents.keys.authority());
}

#[test]
fn a_snapshot_that_is_changed_or_cut_short_makes_no_backup() {
    let (folder, mut snapshot) = (TempDir::new().unwrap(), snapshot());
    let refusal = |data: &[u8], size| encrypt(&cipher(folder.path()), &contents(), data, size).unwrap_err().to_string();
    assert!(refusal(&snapshot[..1000], snapshot.len()).contains("checksum"));
    assert!(refusal(&[], 0).contains("checksum"));
    snapshot[7] ^= 1;
    assert!(refusal(&snapshot, snapshot.len()).contains("checksum"));
}

#[test]
fn a_damaged_backup_or_another_identitys_is_refused() {
    let (folder, other, snapshot) = (TempDir::new().unwrap(), TempDir::new().unwrap(), snapshot());
    let own = cipher(folder.path());
    let mut encrypted = encrypt(&own, &contents(), &snapshot, snapshot.len()).unwrap();
    assert!(refusal(&cipher(other.path()), &encrypted).contains("not encrypted to this identity"));
    for length in [0, 50, encrypted.len() / 2, encrypted.len() - 1] {
        assert!(refusal(&own, &encrypted[..length]).contains("damaged"), "{length}");
    }
    encrypted[100_000] ^= 1;
    assert!(refusal(&own, &encrypted).contains("damaged"));
}

#[test]
fn a_newer_format_or_a_backup_with_parts_missing_is_refused() {
    let folder = TempDir::new().unwrap();
    let cipher = cipher(folder.path());
    for (manifest, expected) in [(r#"{"format": 3}"#, "upgrade Orbiter"), (r#"{"format": 1}"#, "not a whole backup")] {
        std::fs::write(folder.path().join("backup.json"), manifest).unwrap();
        let tar = Command::new("tar").args(["-c", "backup.json"]).current_dir(&folder).output().unwrap().stdout;
        let mut encrypted = Vec::new();
        cipher.encrypt(&mut encrypted, &mut |plain| Ok(plain.write_all(&tar)?)).unwrap();
        assert!(refusal(&cipher, &encrypted).contains(expected));
    }
}

#[test]
fn a_backup_of_format_1_opens_without_encryption_keys() {
    let (folder, snapshot) = (TempDir::new().unwrap(), snapshot());
    let (cipher, contents) = (cipher(folder.path()), Contents { encryption: None, ..contents() });
    std::fs::write(folder.path().join("backup"), encrypt(&cipher, &contents, &snapshot, snapshot.len()).unwrap())
        .unwrap();
    let repack = r#"age -d -i identity backup | tar -xm; grep -q '"format": 2' backup.json
        sed -i 's/"format": 2/"format": 1/' backup.json; tar -c backup.json $(find pki -type f) etcd.db | age -e -i identity"#;
    let old = Command::new("sh").args(["-ec", repack]).current_dir(&folder).output().unwrap().stdout;
    let read = archive::read(&cipher, &mut &*old, |_| Ok(())).unwrap();
    assert!(read.keys == contents.keys && read.encryption.is_none());
}

#[test]
fn a_restore_starts_no_older_etcd_than_the_backups_and_none_of_another_minor() {
    let restored = |contents: &Contents, pin: &str| {
        let mut artifacts = Artifacts::default();
        artifacts.pinned_etcd = EtcdVersion::observed(pin);
        contents.etcd_to_restore(&artifacts).to_string()
    };
    let contents = contents();
    assert_eq!(
        ["", "3.6.4", "3.7.0", "3.6.14"].map(|pin| restored(&contents, pin)),
        ["3.6.5", "3.6.5", "3.6.5", "3.6.14"]
    );
    assert_eq!(restored(&Contents { etcd: None, ..contents }, ""), "3.6.11");
}

#[tokio::test]
async fn a_backup_is_refused_if_the_mirror_lacks_the_program_that_restores_it() {
    let (registry, folder, mistakes) = (Registry::start(), TempDir::new().unwrap(), &mut Vec::new());
    let text = format!("mirrors: {{registries: {{registry.k8s.io: '{}'}}}}", registry.url());
    let node = yaml::parse("spec", text.as_bytes(), mistakes).unwrap();
    let artifacts = yaml::decode::<ArtifactsSpec>(&node, mistakes).value.unwrap().checked(true, mistakes);
    assert!(mistakes.is_empty(), "{mistakes:?}");
    let etcdutl = artifacts.catalog("1.33.4".parse().unwrap(), Architecture::Amd64).binary(Program::Etcdutl);
    let refusal = require_etcdutl(&ArtifactCache::new(folder.path()), &etcdutl, &drop).await.unwrap_err();
    let refusal = format!("{refusal:#}");
    assert!(refusal.starts_with("no backup is taken") && refusal.contains("3.5.32-0"), "{refusal}");
}
