//! Caches the store's listing. It is renewed in the background, so that a store which is down holds up no round.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{BackupListing, BackupStore};

const FRESH_FOR: Duration = Duration::from_mins(5);
const FAILURE_STANDS_FOR: Duration = Duration::from_secs(30);
/// The first listing is awaited this long, so that `plan` has an answer from a store that works.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
/// Ends the listing of a folder on a mount that hangs.
const DEADLINE: Duration = Duration::from_mins(1);

/// The last listing or its error. `None` while there has been no answer.
pub type ListedBackups = Option<Result<Arc<BackupListing>, String>>;

#[derive(Default)]
pub struct Listings(Mutex<Option<Asked>>);

struct Asked {
    at: Instant,
    answer: watch::Receiver<ListedBackups>,
}

impl Listings {
    /// Must be called after a change of the store. An answer that is still on its way is dropped too.
    pub fn forget(&self) {
        *self.0.lock() = None;
    }

    pub async fn of(&self, store: &BackupStore, cluster: &str) -> ListedBackups {
        let (mut answer, is_first) = {
            let mut asked = self.0.lock();
            let last = asked.as_ref().map(|asked| asked.answer.borrow().clone());
            let term = if matches!(last, Some(Some(Err(_)))) { FAILURE_STANDS_FOR } else { FRESH_FOR };
            asked.take_if(|asked| asked.at.elapsed() >= term);
            let is_first = last.is_none();
            (asked.get_or_insert_with(|| ask(store, cluster, last.flatten())).answer.clone(), is_first)
        };
        if is_first {
            let _ = timeout(FIRST_ANSWER, answer.changed()).await;
        }
        answer.borrow().clone()
    }
}

fn ask(store: &BackupStore, cluster: &str, meanwhile: ListedBackups) -> Asked {
    let ((sender, answer), store, cluster) = (watch::channel(meanwhile), store.clone(), cluster.to_owned());
    tokio::spawn(async move {
        sender.send_replace(Some(match timeout(DEADLINE, store.list(&cluster)).await {
            Ok(outcome) => outcome.map(Arc::new).map_err(|error| format!("{error:#}")),
            Err(_) => Err(format!("the backups in {store} were not listed within a minute; check the store")),
        }));
    });
    Asked { at: Instant::now(), answer }
}
