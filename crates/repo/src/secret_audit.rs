//! Finds files that expose a repository's secrets. This needs no identity, and no mistake quotes a file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use age::Decryptor;
use age::armor::ArmoredReader;
use orbiter_engine::files::{FileError, Files, LARGEST_SECRET, RepoPath};
use orbiter_engine::mistake::{Mistake, Place};
use orbiter_engine::text;

use crate::repository::Repository;
use crate::secret_history::former_readers;
use crate::secrets::{Recipients, SecretFolder, decode_armor, public_keys_in};

/// Larger files are not searched for private keys.
const LARGEST_SEARCHED: usize = 1 << 20;
/// age encrypts in chunks of 64 KiB and adds a tag of 16 bytes to each. A nonce of 16 bytes comes first.
const LARGEST_PAYLOAD: u64 = 16 + LARGEST_SECRET + LARGEST_SECRET / (64 << 10) * 16;
const REKEY: &str = "run `orbiter secret rekey`, which also tells which secrets to change";

impl SecretFolder {
    /// What is wrong with the secrets of the repository's orb, as `files` has them.
    pub fn audit(repository: &Repository, files: &dyn Files) -> anyhow::Result<Vec<Mistake>> {
        let dir = repository.dir();
        let readers = Recipients::read(files, dir).ok().flatten().map(|list| list.keys());
        let mut encrypted = BTreeMap::new();
        for name in Self::list_in(files, dir)? {
            let path = Self::path_in(dir, &name)?;
            encrypted.insert(path.clone(), files.read(&path)?);
        }
        let former = readers.as_ref().map(|now| former_readers(repository, now, &encrypted)).transpose()?;
        let mut mistakes = Vec::new();
        for (path, bytes) in &encrypted {
            let former = former.as_ref().and_then(|former| former.get(path));
            mistakes.extend(check_secret(path, bytes, readers.as_ref(), former));
        }
        // The work tree also holds files that git ignores, and those are never pushed.
        let to_commit = match repository.work_tree() {
            Some(_) => repository.in_checkout(|checkout| Ok(checkout.files_to_commit()))?,
            None => None,
        };
        let pushed = to_commit.unwrap_or_else(|| files.list(dir).unwrap_or_default());
        for path in pushed.iter().filter(|path| !encrypted.contains_key(path)) {
            let bytes = match files.read(path) {
                Ok(bytes) => bytes,
                Err(FileError::InLfs(_)) => {
                    repository.work_tree().and_then(|tree| tree.lfs_content(path)).unwrap_or_default()
                }
                Err(_) => continue,
            };
            mistakes.extend(check_other_file(path, &bytes, readers.as_ref(), &encrypted));
        }
        Ok(mistakes)
    }
}

fn check_secret(
    path: &RepoPath,
    bytes: &[u8],
    readers: Option<&BTreeSet<String>>,
    former_reader: Option<&String>,
) -> Option<Mistake> {
    let mistake = |message: &str, next: &str| Some(Mistake::new(&Place::start_of(path.as_str()), message, next));
    let Some(file) = AgeFile::parse(bytes) else {
        let next = "write it with `orbiter secret set`, and change the value if it was ever pushed";
        return mistake("this is no age file, so it is damaged or a secret in clear", next);
    };
    if file.payload_size > LARGEST_PAYLOAD {
        return mistake(&format!("its value is over {} MiB", LARGEST_SECRET >> 20), "keep it elsewhere");
    }
    if let Some(key) = former_reader {
        return mistake(&format!("{key} is no longer a recipient, and can still open it"), REKEY);
    }
    if readers.is_some_and(|readers| file.recipients > readers.len()) {
        return mistake(&format!("more keys open it than {} lists", Recipients::FILE), REKEY);
    }
    None
}

fn check_other_file(
    path: &RepoPath,
    bytes: &[u8],
    readers: Option<&BTreeSet<String>>,
    encrypted: &BTreeMap<RepoPath, Vec<u8>>,
) -> Option<Mistake> {
    let place = Place::start_of(path.as_str());
    let text = if bytes.len() <= LARGEST_SEARCHED { text::decode(bytes).unwrap_or_default() } else { "".into() };
    if public_keys_in(&text).iter().any(|key| readers.is_some_and(|readers| readers.contains(key))) {
        let next = "move it out of the repository, and if it was ever pushed, replace the key and every secret";
        return Some(Mistake::new(&place, "this file holds an identity that opens the orb's secrets", next));
    }
    if path.as_str().ends_with(Recipients::FILE) {
        return None;
    }
    let stems = [path.as_str(), path.as_str().trim_end_matches(".txt")];
    let secret_of = |stem: &&str| RepoPath::default().join(&format!("{stem}.age")).ok();
    let secret = stems.iter().filter_map(secret_of).find(|secret| encrypted.contains_key(secret))?;
    let next = "move it out of the repository, and change the value if it was ever pushed";
    Some(Mistake::new(&place, format!("this seems to be {secret} in clear"), next))
}

/// What an age file shows without a key.
struct AgeFile {
    recipients: usize,
    payload_size: u64,
}

impl AgeFile {
    fn parse(encrypted: &[u8]) -> Option<Self> {
        let mut binary = Vec::new();
        ArmoredReader::new(&*decode_armor(encrypted)).read_to_end(&mut binary).ok()?;
        Decryptor::new_buffered(&binary[..]).ok()?;
        // The age crate does not show the header, which has a stanza for each recipient and ends with a `---` line.
        let (mut recipients, mut header_size) = (0, 0);
        for line in binary.split_inclusive(|byte| *byte == b'\n') {
            header_size += line.len();
            if line.starts_with(b"--- ") {
                break;
            }
            let tag = line.strip_prefix(b"-> ").and_then(|rest| rest.split(u8::is_ascii_whitespace).next());
            // A "grease" stanza is random padding that no key opens.
            recipients += usize::from(tag.is_some_and(|tag| !tag.ends_with(b"-grease")));
        }
        Some(Self { recipients, payload_size: (binary.len() - header_size) as u64 })
    }
}
