//! A client that asks one URL over and over, and keeps the longest time that it went without an answer.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PAUSE: Duration = Duration::from_millis(250);

/// Stops when it is dropped, which must be before its lab goes.
pub struct Poller {
    answers: Arc<Mutex<Answers>>,
    thread: Option<JoinHandle<()>>,
}

struct Answers {
    last: Instant,
    longest_gap: Duration,
    is_wanted: bool,
}

impl Poller {
    pub fn start(url: String) -> Self {
        let answers =
            Arc::new(Mutex::new(Answers { last: Instant::now(), longest_gap: Duration::ZERO, is_wanted: true }));
        let shared = answers.clone();
        let thread = std::thread::spawn(move || {
            while shared.lock().is_wanted {
                let mut curl = Command::new("curl");
                curl.args(["-q", "-sfk", "--noproxy", "*", "--max-time", "1", &url]).stdout(Stdio::null());
                if curl.status().expect("curl is installed").success() {
                    let mut answers = shared.lock();
                    answers.longest_gap = answers.longest_gap.max(answers.last.elapsed());
                    answers.last = Instant::now();
                }
                std::thread::sleep(PAUSE);
            }
        });
        Self { answers, thread: Some(thread) }
    }

    /// Reads an object from etcd through the API at `server`, as anyone may.
    pub fn of_api(server: &str) -> Self {
        Self::start(format!("https://{server}/api/v1/namespaces/kube-public/configmaps/cluster-info"))
    }

    /// Since the last call.
    pub fn longest_gap(&self) -> Duration {
        let mut answers = self.answers.lock();
        std::mem::take(&mut answers.longest_gap).max(answers.last.elapsed())
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.answers.lock().is_wanted = false;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
