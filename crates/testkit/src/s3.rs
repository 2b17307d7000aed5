//! A real S3-compatible store: SeaweedFS, on loopback, with its telemetry off.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;

use crate::ports::free_ports;
use crate::project::{Process, finish, holds_within};

pub struct S3 {
    _server: Process,
    folder: TempDir,
    filer: u16,
    pub endpoint: String,
}

impl S3 {
    pub const BUCKET: &str = "backups";
    pub const ACCESS_KEY: &str = "test-access-key";
    pub const SECRET_KEY: &str = "test-secret/key+1";

    /// Starts a store with one empty bucket.
    pub fn start() -> Self {
        let folder = TempDir::new().expect("a temp folder");
        let credentials = json!([{"accessKey": Self::ACCESS_KEY, "secretKey": Self::SECRET_KEY}]);
        let users = json!({"identities": [{"name": "test", "credentials": credentials, "actions": ["Admin"]}]});
        std::fs::write(folder.path().join("s3.json"), users.to_string()).expect("a writable folder");

        let ports = free_ports::<8>();
        let flags = ["s3", "filer", "master", "volume"].map(|it| [format!("{it}.port"), format!("{it}.port.grpc")]);
        let log = File::create(folder.path().join("log")).expect("a writable folder");
        let mut weed = Command::new("weed");
        weed.current_dir(&folder).env("HOME", folder.path()).stdout(log.try_clone().expect("a descriptor")).stderr(log);
        weed.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"])
            .args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"])
            .args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"])
            .args(["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"])
            .args(flags.as_flattened().iter().zip(ports).map(|(flag, port)| format!("-{flag}={port}")));
        let _server = Process(weed.spawn().expect("weed is on PATH; scripts/test installs it"));

        let this = Self { _server, folder, filer: ports[2], endpoint: format!("http://127.0.0.1:{}", ports[0]) };
        let is_up = || {
            std::thread::sleep(Duration::from_millis(300));
            this.curl(&[&format!("{}/status", this.endpoint)]) && this.add("first") && this.remove("first")
        };
        let log = || std::fs::read_to_string(this.folder.path().join("log")).unwrap_or_default();
        assert!(holds_within(Duration::from_secs(90), is_up), "SeaweedFS does not start:\n{}", log());
        this
    }

    /// Adds a small file through SeaweedFS's own API. `[1-9]` in the path stands for each number of that range.
    pub fn add(&self, path: &str) -> bool {
        self.curl(&["--upload-file", "s3.json", &self.url(path)])
    }

    pub fn has(&self, path: &str) -> bool {
        self.curl(&[&self.url(path)])
    }

    fn remove(&self, path: &str) -> bool {
        self.curl(&["--request", "DELETE", &self.url(path)])
    }

    fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/buckets/{}/{path}", self.filer, Self::BUCKET)
    }

    fn curl(&self, arguments: &[&str]) -> bool {
        let mut curl = Command::new("curl");
        curl.current_dir(&self.folder).args(["-q", "--silent", "--fail", "--fail-early", "--noproxy", "*"]);
        finish(curl.args(["--max-time", "20"]).args(arguments), b"").code == Some(0)
    }
}
