//! Starts one of the fakes in `fakes/`, injects faults into it, and reads its resources.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use orbiter_testkit::project::Process;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// What a tree and a test must know of one cloud.
pub struct Flavour {
    pub fake: &'static str,
    pub kind: &'static str,
    pub project: Option<&'static str>,
    pub zones: &'static [&'static str],
    pub sizes: [&'static str; 2],
    /// Whether the cloud has firewalls, NAT, spot machines and paginated lists.
    pub is_large: bool,
    /// The key of a pool that names what its machines act as, and a value for it.
    pub identity: Option<(&'static str, &'static str)>,
    /// The variable that gives credentials. All but a token's name a file.
    pub variable: &'static str,
}

pub const GCE: Flavour = Flavour {
    fake: "gce",
    kind: "GceProvider",
    project: Some("test"),
    zones: &["europe-west6-a", "europe-west6-b"],
    sizes: ["e2-medium", "e2-standard-4"],
    is_large: true,
    identity: Some(("serviceAccount", "nodes@example.org")),
    variable: "GOOGLE_APPLICATION_CREDENTIALS",
};
pub const EC2: Flavour = Flavour {
    fake: "ec2",
    kind: "Ec2Provider",
    project: None,
    zones: &["eu-central-1a", "eu-central-1b"],
    // Only the second is a Nitro instance.
    sizes: ["t2.medium", "m6i.large"],
    is_large: true,
    identity: Some(("instanceProfile", "nodes")),
    variable: "AWS_SHARED_CREDENTIALS_FILE",
};
pub const CLOUDSCALE: Flavour = Flavour {
    fake: "cloudscale",
    kind: "CloudscaleProvider",
    project: None,
    zones: &["lpg1"],
    sizes: ["flex-4-2", "flex-8-4"],
    is_large: false,
    identity: None,
    variable: "CLOUDSCALE_API_TOKEN",
};

pub struct Fake {
    pub flavour: &'static Flavour,
    pub account: Account,
    /// The fake exits when its standard input closes, so it also ends if the test is killed.
    _process: Process,
}

#[derive(Deserialize)]
pub struct Account {
    pub url: String,
    pub credentials: String,
    /// A network that exists already, as a spec names it.
    pub network: Value,
    images: Option<[String; 2]>,
}

#[derive(Debug, Deserialize)]
pub struct Counts {
    pub writes: usize,
    pub throttled: usize,
    pub crashes: usize,
    pub is_crashed: bool,
    pub later_pages: usize,
    /// The simulated seconds that have passed.
    pub clock: u64,
    /// How often a machine was launched or started.
    pub launches: usize,
    pub violations: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Vm {
    pub id: String,
    pub name: String,
    pub zone: String,
    pub size: String,
    pub shape: Value,
    pub running: bool,
    pub public: Option<String>,
    pub private: String,
    pub host_key: Option<String>,
    pub login: ServerLogin,
    /// Its own tags, and those of its boot disk if the cloud has such.
    pub tags: Vec<BTreeMap<String, String>>,
    /// What its firewall lets in, each as `PROTOCOL PORT SOURCE`.
    #[serde(default)]
    pub open: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct ServerLogin {
    pub user: String,
    pub key: String,
}

#[derive(Debug, Deserialize)]
pub struct Listener {
    pub address: String,
    /// Each as `ADDRESS:PORT`.
    pub backends: Vec<String>,
    pub allow: Vec<String>,
}

impl Fake {
    pub fn start(flavour: &'static Flavour) -> Self {
        let python = std::env::var_os("CLOUDS_PYTHON").expect("run this through `scripts/test clouds`");
        let mut command = Command::new(python);
        command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios/clouds/fakes/server.py"), flavour.fake]);
        // No variable and no file of the user's can lead the clouds' libraries anywhere.
        command.env_clear().env("HOME", "/nonexistent");
        command.envs([("AWS_EC2_METADATA_DISABLED", "true"), ("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")]);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("Python");
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().expect("a pipe")).read_line(&mut line).expect("a line");
        Self { flavour, account: serde_json::from_str(&line).expect("the fake starts"), _process: Process(process) }
    }

    pub fn control<T: DeserializeOwned>(&self, method: &str, arguments: Value) -> T {
        let (body, mut reply) = (arguments.to_string(), String::new());
        let mut stream = TcpStream::connect(self.account.url.trim_start_matches("http://")).expect("the fake runs");
        let request = format!("POST /control/{method} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut reply)).expect("a reply");
        let body = reply.split_once("\r\n\r\n").filter(|_| reply.starts_with("HTTP/1.1 200"));
        body.and_then(|(_, body)| serde_json::from_str(body).ok()).unwrap_or_else(|| panic!("{method}: {reply}"))
    }

    /// Replaces the faults in force. `Faults` in `fakes/base.py` lists them.
    pub fn set_faults(&self, faults: Value) {
        self.control("set_faults", faults)
    }

    pub fn counts(&self) -> Counts {
        self.control("counts", json!({}))
    }

    /// The machines that an orb made, sorted by name.
    pub fn machines(&self) -> Vec<Vm> {
        let mut machines: Vec<Vm> = self.control("machines", json!({}));
        machines.sort_by(|one, other| one.name.cmp(&other.name));
        machines
    }

    /// The load balancers' listeners, by port.
    pub fn listeners(&self) -> BTreeMap<u16, Listener> {
        self.control("listeners", json!({}))
    }

    /// Every resource in the account, whoever made it.
    pub fn everything(&self) -> BTreeMap<String, Value> {
        self.control("everything", json!({}))
    }

    pub fn images(&self) -> [String; 2] {
        self.account.images.clone().unwrap_or(["debian-12", "debian-13"].map(str::to_owned))
    }

    pub fn pool(&self) -> Value {
        json!({"size": self.flavour.sizes[0], "image": self.images()[0], "rollout": {"settleTime": "200ms"}})
    }

    /// A provider with the pool `web`, and the secret `cloud` as its credentials.
    pub fn provider(&self, count: usize) -> Value {
        let mut pool = self.pool();
        pool["count"] = count.into();
        let spec = json!({
            "credentials": {"secret": "cloud"},
            "api": {"url": self.account.url},
            "project": self.flavour.project,
            "zones": self.flavour.zones,
            "pools": {"web": pool},
        });
        let endpoints = json!({"https": {"port": 443, "backend": {"pools": "web", "port": 8443}}});
        json!({"kind": self.flavour.kind, "spec": spec, "loadBalancer": {"kind": "LoadBalancer", "spec": {"endpoints": endpoints}}})
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        let violations = self.counts().violations;
        if !violations.is_empty() {
            eprintln!("the API was not used as it is described:\n{}", violations.join("\n"));
            assert!(std::thread::panicking());
        }
    }
}
