//! Results of slow work, kept in memory by a digest of its input.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::error::WorkloadResult;

const UNUSED_FOR: Duration = Duration::from_mins(30);
/// Rounds may come twice a second, which is too often to ask a failing server again.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(5);

/// Each part is hashed with its length, so that `ab` + `c` differs from `a` + `bc`.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_be_bytes());
        hash.update(part);
    }
    hex::encode(&hash.finalize()[..16])
}

struct MemoEntry<T> {
    outcome: WorkloadResult<Arc<T>>,
    expires: Instant,
}

pub struct Memo<T>(Mutex<HashMap<String, MemoEntry<T>>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Memo<T> {
    pub async fn get(&self, input: String, work: impl Future<Output = WorkloadResult<T>>) -> WorkloadResult<Arc<T>> {
        if let Some(outcome) = self.recall(&input) {
            return outcome;
        }
        let outcome = work.await.map(Arc::new);
        let expires = Instant::now() + if outcome.is_ok() { UNUSED_FOR } else { FAILURE_KEPT_FOR };
        self.0.lock().insert(input, MemoEntry { outcome: outcome.clone(), expires });
        outcome
    }

    fn recall(&self, input: &str) -> Option<WorkloadResult<Arc<T>>> {
        let (mut entries, now) = (self.0.lock(), Instant::now());
        entries.retain(|_, entry| entry.expires > now);
        let entry = entries.get_mut(input)?;
        if entry.outcome.is_ok() {
            entry.expires = now + UNUSED_FOR;
        }
        Some(entry.outcome.clone())
    }
}
