//! A client that asks one URL over and over, and keeps the longest time that it went without an answer.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PAUSE: Duration = Duration::from_millis(250);
/// A longer gap is printed as it ends, to be compared with what else happened then.
const NOTABLE_GAP: Duration = Duration::from_secs(3);

/// Polls until it is dropped. Drop it before its lab, whose addresses would then lead out of this computer.
pub struct Poller {
    answers: Arc<Mutex<Answers>>,
    thread: Option<JoinHandle<()>>,
}

struct Answers {
    last: Instant,
    longest_gap: Duration,
    is_running: bool,
}

impl Poller {
    pub fn start(url: String) -> Self {
        let answers = Answers { last: Instant::now(), longest_gap: Duration::ZERO, is_running: true };
        let answers = Arc::new(Mutex::new(answers));
        let shared = answers.clone();
        let thread = std::thread::spawn(move || {
            while shared.lock().is_running {
                let mut curl = Command::new("curl");
                curl.args(["-q", "-sfk", "--noproxy", "*", "--max-time", "1", &url]).stdout(Stdio::null());
                if curl.status().expect("curl is installed").success() {
                    let mut answers = shared.lock();
                    let gap = answers.last.elapsed();
                    if gap > NOTABLE_GAP {
                        let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
                        eprintln!("{url} answers again after {gap:.1?}; the load is {}", load.trim());
                    }
                    answers.longest_gap = answers.longest_gap.max(gap);
                    answers.last = Instant::now();
                }
                std::thread::sleep(PAUSE);
            }
        });
        Self { answers, thread: Some(thread) }
    }

    /// Polls a ConfigMap that needs no login, so that each request reaches etcd through the API at `server`.
    pub fn of_api(server: &str) -> Self {
        Self::start(format!("https://{server}/api/v1/namespaces/kube-public/configmaps/cluster-info"))
    }

    /// The longest time without an answer since the last call.
    pub fn longest_gap(&self) -> Duration {
        let mut answers = self.answers.lock();
        std::mem::take(&mut answers.longest_gap).max(answers.last.elapsed())
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.answers.lock().is_running = false;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
