//! A mirror on loopback that is laid out like the official release server.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::http::{StatusCode, Uri};
use flate2::Compression;
use flate2::write::GzEncoder;
use parking_lot::Mutex;

use super::{Server, architecture, sha256};

#[derive(Default)]
struct State {
    files: BTreeMap<String, Bytes>,
    requests: usize,
}

pub struct Mirror {
    server: Server,
    state: Arc<Mutex<State>>,
}

impl Mirror {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let served = state.clone();
        let router = Router::new().fallback(async move |uri: Uri| {
            let mut state = served.lock();
            state.requests += 1;
            state.files.get(uri.path()).cloned().ok_or(StatusCode::NOT_FOUND)
        });
        Self { server: Server::start(router), state }
    }

    pub fn url(&self) -> &str {
        &self.server.url
    }

    /// Publishes a binary for this machine's architecture, with its digest.
    pub fn release(&self, version: &str, name: &str, content: &[u8]) {
        self.put(version, name, content);
        self.put(version, &format!("{name}.sha256"), sha256(content).as_bytes());
    }

    /// Adds or replaces one file of a release.
    pub fn put(&self, version: &str, name: &str, content: &[u8]) {
        self.serve(format!("/release/v{version}/bin/linux/{}/{name}", architecture()), content);
    }

    /// Publishes containerd, runc and the CNI plugins as their projects do. `content` gets a program's name.
    pub fn release_runtime(&self, containerd: &str, content: impl Fn(&str) -> Vec<u8>) {
        let arch = architecture();
        let publish = |release: &str, file: &str, list: &str, bytes: &[u8]| {
            let listed = format!("Hash: SHA256\n\n{}  other\n{}  {file}\n", sha256(b""), sha256(bytes));
            self.serve(format!("{release}/{file}"), bytes);
            self.serve(format!("{release}/{list}"), listed.as_bytes());
        };
        let archive = |files: &[(&str, &str)]| {
            let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
            for (path, program) in files {
                let (bytes, mut header) = (content(program), tar::Header::new_gnu());
                header.set_size(bytes.len() as u64);
                tar.append_data(&mut header, path, &bytes[..]).expect("enough memory");
            }
            tar.into_inner().and_then(GzEncoder::finish).expect("enough memory")
        };
        let file = format!("containerd-static-{containerd}-linux-{arch}.tar.gz");
        let programs = ["bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr"].map(|path| (path, &path[4..]));
        let release = format!("/containerd/containerd/releases/download/v{containerd}");
        publish(&release, &file, &format!("{file}.sha256sum"), &archive(&programs));

        let release = "/opencontainers/runc/releases/download/v1.4.3";
        publish(release, &format!("runc.{arch}"), "runc.sha256sum", &content("runc"));

        let file = format!("cni-plugins-linux-{arch}-v1.9.1.tgz");
        let programs = ["cni/bridge", "cni/host-local", "cni/loopback", "cni/portmap"].map(|name| (&name[4..], name));
        let release = "/containernetworking/plugins/releases/download/v1.9.1";
        publish(release, &file, &format!("{file}.sha256"), &archive(&programs));
    }

    fn serve(&self, path: String, content: &[u8]) {
        self.state.lock().files.insert(path, Bytes::copy_from_slice(content));
    }

    pub fn requests(&self) -> usize {
        self.state.lock().requests
    }
}
