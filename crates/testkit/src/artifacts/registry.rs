//! The real docker-registry on loopback, filled through its API.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::sha256;
use crate::project::{Process, finish, holds_within};

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Docker,
    Oci,
}

impl Format {
    /// The media types of an index, a manifest, a configuration and a layer.
    fn media_types(self) -> [String; 4] {
        match self {
            Self::Docker => [
                "distribution.manifest.list.v2+json",
                "distribution.manifest.v2+json",
                "container.image.v1+json",
                "image.rootfs.diff.tar.gzip",
            ]
            .map(|kind| format!("application/vnd.docker.{kind}")),
            Self::Oci => ["index.v1+json", "manifest.v1+json", "config.v1+json", "layer.v1.tar+gzip"]
                .map(|kind| format!("application/vnd.oci.image.{kind}")),
        }
    }
}

pub struct Registry {
    _process: Process,
    folder: TempDir,
    url: String,
}

impl Registry {
    pub const USER: &str = "reader";
    pub const PASSWORD: &str = "chart-password";
    /// `USER`, with the bcrypt hash of `PASSWORD`.
    const HTPASSWD: &str = "reader:$2b$04$abcdefghijklmnopqrstuubzmqp5EzLYg3GipgFEqG9XNQjgvcL7e";

    pub fn start() -> Self {
        Self::serve(|_| ())
    }

    /// A second registry that serves the same images and requires a login.
    pub fn with_login(&self) -> Self {
        let file = self.folder.path().join("htpasswd");
        fs::write(&file, Self::HTPASSWD).expect("a writable folder");
        Self::serve(|config| {
            config["storage"]["filesystem"]["rootdirectory"] = json!(self.folder.path());
            config["auth"] = json!({"htpasswd": {"realm": "images", "path": file}});
        })
    }

    fn serve(adjust: impl FnOnce(&mut Value)) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let mut config = json!({
            "version": 0.1,
            "log": {"level": "info", "accesslog": {"disabled": true}},
            "storage": {"filesystem": {"rootdirectory": folder.path()}},
            "http": {"addr": "127.0.0.1:0"},
        });
        adjust(&mut config);
        let [config_file, log] = ["config.yml", "log"].map(|name| folder.path().join(name));
        fs::write(&config_file, config.to_string()).expect("a writable folder");
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "docker-registry", "serve"]).arg(config_file);
        let mut process = Process(command.stderr(File::create(&log).expect("a log")).spawn().expect("setpriv runs"));
        let read_log = || fs::read_to_string(&log).expect("a log");
        let address = || Some(read_log().split_once("listening on ")?.1.split_once('"')?.0.to_owned());
        holds_within(Duration::from_mins(1), || address().is_some() || !matches!(process.0.try_wait(), Ok(None)));
        let address = address().unwrap_or_else(|| panic!("docker-registry did not start: {}", read_log()));
        Self { _process: process, folder, url: format!("http://{address}") }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Pushes an image of these plain tar layers without a tag. Returns its entry for an index.
    pub fn push(&self, format: Format, repository: &str, architecture: &str, config: Value, layers: &[&[u8]]) -> Value {
        let [_, manifest_type, config_type, layer_type] = format.media_types();
        let diff_ids: Vec<_> = layers.iter().map(|layer| format!("sha256:{}", sha256(layer))).collect();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config = json!({"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs});
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": manifest_type,
            "config": self.push_blob(repository, &config_type, config.to_string().as_bytes()),
            "layers": Vec::from_iter(layers.iter().map(|layer| self.push_blob(repository, &layer_type, &gzip(layer)))),
        });
        let mut entry = self.push_manifest(repository, None, &manifest);
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entry
    }

    /// Tags an index of pushed images. Returns its descriptor.
    pub fn tag(&self, format: Format, repository: &str, tag: &str, images: &[Value]) -> Value {
        let index = json!({"schemaVersion": 2, "mediaType": format.media_types()[0], "manifests": images});
        self.push_manifest(repository, Some(tag), &index)
    }

    /// Where the registry keeps a blob or a manifest.
    pub fn stored(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.folder.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    fn push_blob(&self, repository: &str, media_type: &str, bytes: &[u8]) -> Value {
        let upload = send("POST", &format!("{}/v2/{repository}/blobs/uploads/", self.url), "text/plain", b"");
        let digest = format!("sha256:{}", sha256(bytes));
        send("PUT", &format!("{upload}&digest={digest}"), "application/octet-stream", bytes);
        json!({"mediaType": media_type, "digest": digest, "size": bytes.len()})
    }

    fn push_manifest(&self, repository: &str, tag: Option<&str>, manifest: &Value) -> Value {
        let (text, media_type) = (manifest.to_string(), manifest["mediaType"].as_str().expect("a media type"));
        let digest = format!("sha256:{}", sha256(text.as_bytes()));
        let url = format!("{}/v2/{repository}/manifests/{}", self.url, tag.unwrap_or(&digest));
        send("PUT", &url, media_type, text.as_bytes());
        json!({"mediaType": media_type, "digest": digest, "size": text.len()})
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("enough memory")
}

/// Returns the reply's `Location`. Unlike reqwest, curl may block inside an async test.
fn send(method: &str, url: &str, media_type: &str, body: &[u8]) -> String {
    let mut command = Command::new("curl");
    command.args(["-sS", "--noproxy", "*", "--max-time", "120", "--data-binary", "@-", "-D", "-", "-X", method, url]);
    command.args(["-H", &format!("Content-Type: {media_type}")]);
    let reply = finish(&mut command, body).output();
    let location = reply.lines().find_map(|line| line.strip_prefix("Location: "));
    location.unwrap_or_else(|| panic!("{method} {url}: {reply}")).to_owned()
}
