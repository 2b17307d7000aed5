//! Clients that write numbered records, to an app with a volume and to the API, and remember which were acknowledged.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use orbiter_testkit::cluster::Cluster;
use orbiter_testkit::project::{finish, holds_within};
use parking_lot::Mutex;
use serde_json::json;

const PAUSE: Duration = Duration::from_millis(500);

/// Writes until it is dropped. Drop it before its lab, whose addresses would then lead out of this computer.
pub struct Records {
    writers: [Writer; 2],
}

struct Writer {
    store: &'static str,
    /// The arguments with which kubectl prints the stored records, separated by white space.
    read: &'static str,
    log: Arc<Mutex<WriteLog>>,
    thread: Option<JoinHandle<()>>,
}

struct WriteLog {
    acknowledged: Vec<String>,
    failures: usize,
    acknowledged_at: Instant,
    longest_recent_gap: Duration,
    longest_gap: Duration,
    is_running: bool,
}

impl Records {
    pub fn start(cluster: &Cluster) -> Self {
        let address = cluster.kubectl("get service ledger -o jsonpath={.status.loadBalancer.ingress[0].ip}");
        let app = Writer::start("the app", "exec ledger-0 -- cat /data/records", move |curl, record| {
            curl.arg(format!("http://{address}/cgi-bin/append?{record}"));
        });

        cluster.kubectl("create namespace records");
        cluster.kubectl("create serviceaccount writer -n records");
        cluster.kubectl("create rolebinding writer -n records --clusterrole edit --serviceaccount records:writer");
        let token = cluster.kubectl("create token writer -n records --duration 12h");
        let url = format!("https://{}/api/v1/namespaces/records/configmaps", cluster.endpoint());
        let read = "get configmaps -n records -o jsonpath={.items[*].metadata.name}";
        let api = Writer::start("the API", read, move |curl, record| {
            let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": record}});
            curl.args(["--oauth2-bearer", token.trim(), "--header", "Content-Type: application/json"]);
            curl.arg("--data").arg(object.to_string()).arg(&url);
        });
        Self { writers: [app, api] }
    }

    /// Whether the app and the API have each just acknowledged a record.
    pub fn are_written(&self) -> [bool; 2] {
        self.writers.each_ref().map(|writer| writer.log.lock().acknowledged_at.elapsed() < 4 * PAUSE)
    }

    pub fn assert_none_is_lost(&self, cluster: &Cluster) {
        for Writer { store, read, log, .. } in &self.writers {
            let acknowledged = log.lock().acknowledged.clone();
            let mut run = cluster.try_kubectl(read, "");
            holds_within(Duration::from_mins(1), || {
                if run.code != Some(0) {
                    run = cluster.try_kubectl(read, "");
                }
                run.code == Some(0)
            });
            let text = run.exits(0).stdout;
            let stored: BTreeSet<_> = text.split_whitespace().collect();
            let lost: Vec<_> = acknowledged.iter().filter(|record| !stored.contains(record.as_str())).collect();
            assert!(!acknowledged.is_empty(), "{store} has acknowledged nothing");
            assert!(lost.is_empty(), "{store} has lost {lost:?}");
        }
    }

    /// The longest times between two acknowledgements since the last call.
    pub fn longest_gaps(&self) -> String {
        self.describe(|log| format!("{:.1?}", std::mem::take(&mut log.longest_recent_gap)))
    }

    pub fn summary(&self) -> String {
        self.describe(|WriteLog { acknowledged, failures, longest_gap, .. }| {
            format!("took {} records and missed {failures} (longest gap {longest_gap:.1?})", acknowledged.len())
        })
    }

    fn describe(&self, text: fn(&mut WriteLog) -> String) -> String {
        self.writers.each_ref().map(|writer| format!("{} {}", writer.store, text(&mut writer.log.lock()))).join(", ")
    }
}

impl Writer {
    /// `request` adds curl's arguments for a record. A reply that repeats the record acknowledges it.
    fn start(store: &'static str, read: &'static str, request: impl Fn(&mut Command, &str) + Send + 'static) -> Self {
        let log = Arc::new(Mutex::new(WriteLog {
            acknowledged: Vec::new(),
            failures: 0,
            acknowledged_at: Instant::now(),
            longest_recent_gap: Duration::ZERO,
            longest_gap: Duration::ZERO,
            is_running: true,
        }));
        let shared = log.clone();
        let thread = std::thread::spawn(move || {
            for record in (1_u64..).take_while(|_| shared.lock().is_running).map(|number| format!("record-{number}")) {
                let mut curl = Command::new("curl");
                request(curl.args(["-q", "-sfk", "--noproxy", "*", "--max-time", "2"]), &record);
                let reply = finish(&mut curl, b"");
                if reply.code == Some(0) && reply.stdout.contains(&record) {
                    shared.lock().acknowledge(record);
                } else {
                    shared.lock().failures += 1;
                }
                std::thread::sleep(PAUSE);
            }
        });
        Self { store, read, log, thread: Some(thread) }
    }
}

impl WriteLog {
    fn acknowledge(&mut self, record: String) {
        let gap = std::mem::replace(&mut self.acknowledged_at, Instant::now()).elapsed();
        self.longest_recent_gap = self.longest_recent_gap.max(gap);
        self.longest_gap = self.longest_gap.max(gap);
        self.acknowledged.push(record);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.log.lock().is_running = false;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
