//! Loopback stand-ins for the official servers, and the artifact cache that all tests share.

mod mirror;
mod registry;
mod server;
mod upstream;

use sha2::{Digest, Sha256};

pub use self::mirror::Mirror;
pub use self::registry::{Format, Registry, gzip};
pub use self::server::Server;
pub use self::upstream::{Additions, Upstream, read_image};
pub use crate::cache::{share_cache, shared_cache_dir};

/// This machine's architecture, as Go and OCI name it.
pub fn architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
