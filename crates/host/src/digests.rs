//! The SHA-256 of a desired content. A large one is hashed once, however many hosts and rounds plan with it.

use std::sync::{Arc, Weak};

use orbiter_engine::secret::Content;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

const SMALLEST_REMEMBERED: usize = 256 * 1024;

/// A weak pointer keeps its address from being used again, so an equal address means equal bytes.
static KNOWN: Mutex<Vec<(Weak<[u8]>, String)>> = Mutex::new(Vec::new());

pub fn sha256(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}

pub fn of(content: &Content) -> String {
    let mut known = KNOWN.lock();
    // A weak pointer keeps its allocation, so each call drops those of contents that have left the tree.
    known.retain(|(bytes, _)| bytes.strong_count() > 0);
    let bytes = match content {
        Content::Plain(bytes) if bytes.len() >= SMALLEST_REMEMBERED => Arc::downgrade(bytes),
        _ => {
            drop(known);
            return sha256(content.expose());
        }
    };
    if let Some((_, digest)) = known.iter().find(|(other, _)| other.ptr_eq(&bytes)) {
        return digest.clone();
    }
    let digest = sha256(content.expose());
    known.push((bytes, digest.clone()));
    digest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_content_is_remembered_once_and_only_while_it_is_in_use() {
        let entries = |digest: &str| KNOWN.lock().iter().filter(|(_, known)| known == digest).count();
        for byte in 1..4 {
            let content = Content::plain(vec![byte; SMALLEST_REMEMBERED]);
            let digest = sha256(content.expose());
            assert_eq!([of(&content), of(&content)], [digest.as_str(); 2]);
            assert_eq!(entries(&digest), 1);
            drop(content);
            assert_eq!(of(&Content::plain("")), sha256(b""));
            assert_eq!(entries(&digest), 0);
        }
    }
}
