//! A real etcd, API server and controller manager on loopback, shared by the tests of one binary.
//!
//! There is no scheduler and no kubelet: pods are made and charged to quotas, and become ready only when a test says so.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::artifacts::sha256;
use crate::ports::free_ports;
use crate::project::{Run, finish, holds_within};

const MOST_USERS: usize = 200;
const ADMIN: &str = "admin";
/// The kinds that tests read most often, with where they are served and their plural. kubectl finds all others.
const COMMON_KINDS: [(&str, &str, &str); 8] = [
    ("configmap", "/api/v1", "configmaps"),
    ("deployment", "/apis/apps/v1", "deployments"),
    ("job", "/apis/batch/v1", "jobs"),
    ("pvc", "/api/v1", "persistentvolumeclaims"),
    ("resourcequota", "/api/v1", "resourcequotas"),
    ("routetable", "/apis/networking.gloo.solo.io/v2", "routetables"),
    ("secret", "/api/v1", "secrets"),
    ("service", "/api/v1", "services"),
];

pub struct ControlPlane {
    folder: PathBuf,
    pub port: u16,
    certificate: String,
    users: AtomicUsize,
    /// The script that runs the three programs. It stops them when its standard input closes, as this process ends.
    supervisor: Child,
}

impl ControlPlane {
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<ControlPlane> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    fn start() -> Self {
        let path = std::env::var_os("PATH").unwrap_or_default();
        for program in ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl"] {
            let is_there = std::env::split_paths(&path).any(|folder| folder.join(program).exists());
            assert!(is_there, "{program} is not on PATH; run scripts/test, which installs it");
        }
        let folder = tempfile::TempDir::with_prefix("orbiter-control-plane-").expect("a temp folder").keep();
        let write = |name: &str, content: String| fs::write(folder.join(name), content).expect("a writable folder");
        let names = ["127.0.0.1", "localhost"].map(str::to_owned);
        let server = rcgen::generate_simple_self_signed(names).expect("a certificate");
        write("server.crt", server.cert.pem());
        write("server.key", server.signing_key.serialize_pem());
        let users = (0..MOST_USERS).map(|number| format!("test-{number}")).chain([ADMIN.to_owned()]);
        let token_line = |user: String| format!("{},{user},{user},system:masters\n", token(&folder, &user));
        write("tokens.csv", users.map(token_line).collect());
        let rules = json!([{"level": "None", "users": [ADMIN, "system:apiserver"]}, {"level": "Metadata"}]);
        let omitted = ["ResponseStarted", "ResponseComplete"];
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": omitted, "rules": rules});
        write("audit.json", policy.to_string());
        write("audit.log", String::new());

        let ports = free_ports::<3>();
        let mut script = Command::new("sh");
        script.args(["-c", include_str!("run.sh"), "sh"]).args(ports.map(|port| port.to_string())).current_dir(&folder);
        script.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let (supervisor, certificate) = (script.spawn().expect("sh runs"), server.cert.pem());
        let this = Self { folder: folder.clone(), port: ports[2], certificate, users: 0.into(), supervisor };
        write("kubeconfig", this.kubeconfig(ADMIN).to_string());
        let log = || fs::read_to_string(folder.join("apiserver.log")).unwrap_or_default();
        let is_ready = holds_within(Duration::from_mins(1), || {
            std::thread::sleep(Duration::from_millis(300));
            assert!(!log().contains("command failed"), "the API server stopped:\n{}", log());
            this.curl("/readyz", &["--fail"]).code == Some(0)
        });
        assert!(is_ready, "the API server did not start:\n{}", log());
        writeln!(this.supervisor.stdin.as_ref().expect("it is piped")).expect("the supervisor runs");
        this
    }

    /// An administrator whose requests can be told from all others. The name is also free for a namespace.
    pub fn new_user(&self) -> String {
        let number = self.users.fetch_add(1, Ordering::Relaxed);
        assert!(number < MOST_USERS, "raise MOST_USERS");
        format!("test-{number}")
    }

    pub fn kubeconfig(&self, user: &str) -> Value {
        let server = format!("https://127.0.0.1:{}", self.port);
        let cluster =
            json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(&self.certificate)});
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token(&self.folder, user)}}],
        })
    }

    /// Every request of a user so far, as `VERB URI`.
    pub fn requests(&self, user: &str) -> Vec<String> {
        // The log has the requests of all tests, and an unoptimised build is slow to search it.
        let (mut grep, name) = (Command::new("grep"), format!("\"username\":\"{user}\""));
        let found = finish(grep.args(["--text", "--fixed-strings", &name]).arg(self.folder.join("audit.log")), b"");
        assert!(matches!(found.code, Some(0 | 1)), "{}", found.stderr);
        let request = |line: &str| {
            let event: Value = serde_json::from_str(line).ok()?;
            Some(["verb", "requestURI"].map(|key| event[key].as_str().unwrap_or_default()).join(" "))
        };
        found.stdout.lines().filter_map(request).collect()
    }

    /// Runs kubectl or helm as an administrator.
    pub fn run(&self, program: &str, arguments: &[&str], input: &str) -> Run {
        let mut command = Command::new(program);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", &self.folder);
        command.env("GOGC", "400");
        finish(command.env("KUBECONFIG", self.folder.join("kubeconfig")).args(arguments), input.as_bytes())
    }

    /// Sends a request as an administrator. A start of curl costs a fraction of one of kubectl.
    fn curl(&self, path: &str, arguments: &[&str]) -> Run {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--noproxy", "*", "--max-time", "60", "--cacert", "server.crt", "--header", "@-"]);
        curl.args(arguments).arg(format!("https://127.0.0.1:{}{path}", self.port)).current_dir(&self.folder);
        finish(&mut curl, format!("Authorization: Bearer {}\n", token(&self.folder, ADMIN)).as_bytes())
    }

    /// The object or list at a path of the API. Null if there is none.
    #[track_caller]
    pub fn read(&self, path: &str) -> Value {
        let mut answer = Value::Null;
        // The server answers 429 until its cache of a new kind is ready.
        holds_within(Duration::from_secs(20), || {
            answer = self.curl(path, &[]).exits(0).json();
            answer["code"] != 429
        });
        if answer["kind"] != "Status" {
            return answer;
        }
        assert_eq!(answer["reason"], "NotFound", "{path}: {answer}");
        Value::Null
    }

    /// Merges `status` into that of the object at a path of the API.
    pub fn set_status(&self, path: &str, status: &Value) -> Run {
        let (patch, kind) = (json!({"status": status}).to_string(), "Content-Type: application/merge-patch+json");
        self.curl(&format!("{path}/status"), &["--fail-with-body", "-X", "PATCH", "--header", kind, "--data", &patch])
    }

    /// Sends what [`Self::apply`] would for a bare Namespace.
    #[track_caller]
    pub fn add_namespace(&self, name: &str) {
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}).to_string();
        let kind = "Content-Type: application/apply-patch+yaml";
        let path = format!("/api/v1/namespaces/{name}?fieldManager=kubectl&force=true");
        self.curl(&path, &["--fail-with-body", "-X", "PATCH", "--header", kind, "--data", &object]).exits(0);
    }

    #[track_caller]
    pub fn apply(&self, namespace: &str, manifests: &str) {
        let arguments =
            ["apply", "--server-side", "--force-conflicts", "--validate=false", "--namespace", namespace, "-f", "-"];
        self.run("kubectl", &arguments, manifests).exits(0);
    }

    /// `what` is `KIND/NAME`, or a kind for a list. Null if there is no such object.
    #[track_caller]
    pub fn get(&self, namespace: &str, what: &str) -> Value {
        if let Some((kind, name)) = what.split_once('/')
            && let Some((_, group, plural)) = COMMON_KINDS.iter().find(|(common, ..)| *common == kind)
        {
            let mut object = self.read(&format!("{group}/namespaces/{namespace}/{plural}/{name}"));
            // kubectl leaves these out too.
            if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
                metadata.remove("managedFields");
            }
            return object;
        }
        let arguments = ["get", what, "--namespace", namespace, "--ignore-not-found", "--output=json"];
        let run = self.run("kubectl", &arguments, "").exits(0);
        if run.stdout.is_empty() { Value::Null } else { run.json() }
    }

    /// Marks the pending pods as ready, as a kubelet would.
    pub fn make_pods_ready(&self, namespace: &str) {
        let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        let pending = self.read(&format!("{pods}?fieldSelector=status.phase%3DPending"));
        for pod in pending["items"].as_array().into_iter().flatten() {
            // The pod may be gone by now.
            self.set_status(&format!("{pods}/{}", pod["metadata"]["name"].as_str().expect("a name")), &status);
        }
    }
}

/// The token derives from the server's key, so that other users of the computer cannot guess it.
fn token(folder: &std::path::Path, user: &str) -> String {
    let key = fs::read(folder.join("server.key")).expect("the key is written first");
    sha256(&[key.as_slice(), user.as_bytes()].concat())
}
