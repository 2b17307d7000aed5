//! A digest that is short enough for a name.

use sha2::{Digest, Sha256};

pub fn short_digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..5])
}
