//! A list that a watch keeps current, so that reading it again costs no request and a change is noticed at once.
//!
//! kube-runtime's reflector would do the same, but it retries for ever behind a store that goes stale. Here a broken
//! watch just ends, and the next read lists again and reports its own error.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use http::Request;
use kube::api::WatchEvent;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::client::JSON;
use crate::objects::collection;
use crate::{ApiConnection, Json, ServedResource};

/// The wait before each watch request. A command that reads once has ended by then, and so opens no watch.
const START_DELAY: Duration = Duration::from_secs(1);
/// The server ends each watch request after this long. One that lasts longer is on a dead connection.
const REQUEST_LIFETIME: Duration = Duration::from_mins(1);
const GRACE: Duration = Duration::from_secs(10);

/// All objects of one kind, each reduced to the part that its reader needs.
pub struct WatchedList<T> {
    path: String,
    extract: fn(&Value) -> Option<T>,
    changed: Arc<Notify>,
    watch: Mutex<Option<RunningWatch<T>>>,
}

struct RunningWatch<T> {
    items: Arc<Mutex<WatchedItems<T>>>,
    task: JoinHandle<Option<()>>,
}

struct WatchedItems<T> {
    /// By namespace and name.
    by_name: BTreeMap<(String, String), T>,
    /// The server has accepted the watch.
    is_current: bool,
}

impl<T> Drop for RunningWatch<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn key_of(object: &Value) -> (String, String) {
    (object["metadata"]["namespace"].text().to_owned(), object["metadata"]["name"].text().to_owned())
}

impl<T: Clone + PartialEq + Send + 'static> WatchedList<T> {
    /// `selector` is an escaped query parameter, or empty. `changed` is notified when a result of `extract` changes.
    pub fn new(
        resource: &ServedResource,
        selector: &str,
        extract: fn(&Value) -> Option<T>,
        changed: &Arc<Notify>,
    ) -> Self {
        let path = format!("{}?{selector}", collection(resource, ""));
        Self { path, extract, changed: changed.clone(), watch: Mutex::new(None) }
    }

    /// The items in the order of their namespaces and names.
    pub async fn read(&self, connection: &ApiConnection) -> anyhow::Result<Vec<T>> {
        if let Some(items) = self.cached() {
            return Ok(items);
        }
        let (objects, version) = connection.list_pages::<Value>(&self.path, JSON).await.map_err(crate::explain)?;
        let extract = self.extract;
        let by_name: BTreeMap<_, _> = objects.iter().filter_map(|it| Some((key_of(it), extract(it)?))).collect();
        let listed = by_name.values().cloned().collect();
        let items = Arc::new(Mutex::new(WatchedItems { by_name, is_current: false }));
        let watcher =
            Watcher { path: self.path.clone(), extract, changed: self.changed.clone(), items: items.clone(), version };
        *self.watch.lock() = Some(RunningWatch { items, task: tokio::spawn(watcher.run(connection.clone())) });
        Ok(listed)
    }

    fn cached(&self) -> Option<Vec<T>> {
        let watch = self.watch.lock();
        let items = watch.as_ref().filter(|watch| !watch.task.is_finished())?.items.lock();
        items.is_current.then(|| items.by_name.values().cloned().collect())
    }
}

struct Watcher<T> {
    path: String,
    extract: fn(&Value) -> Option<T>,
    changed: Arc<Notify>,
    items: Arc<Mutex<WatchedItems<T>>>,
    /// The resourceVersion that `items` has reached.
    version: String,
}

impl<T: PartialEq> Watcher<T> {
    /// Returns at the first failure.
    async fn run(mut self, connection: ApiConnection) -> Option<()> {
        loop {
            sleep(START_DELAY).await;
            timeout(REQUEST_LIFETIME + GRACE, self.follow(&connection)).await.ok()??;
        }
    }

    async fn follow(&mut self, connection: &ApiConnection) -> Option<()> {
        let (path, version, seconds) = (&self.path, crate::objects::escape(&self.version), REQUEST_LIFETIME.as_secs());
        let uri =
            format!("{path}&watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}");
        let request = Request::get(uri).body(Vec::new()).ok()?;
        let client = connection.streaming_client();
        let mut events = pin!(client.request_events::<Value>(request).await.ok()?);
        self.items.lock().is_current = true;
        while let Some(event) = events.next().await {
            match event.ok()? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => self.set(&object, (self.extract)(&object)),
                WatchEvent::Deleted(object) => self.set(&object, None),
                WatchEvent::Bookmark(bookmark) => self.version = bookmark.metadata.resource_version,
                WatchEvent::Error(_) => return None,
            }
        }
        Some(())
    }

    fn set(&mut self, object: &Value, item: Option<T>) {
        object["metadata"]["resourceVersion"].text().clone_into(&mut self.version);
        let (mut items, key) = (self.items.lock(), key_of(object));
        if items.by_name.get(&key) == item.as_ref() {
            return;
        }
        match item {
            Some(item) => items.by_name.insert(key, item),
            None => items.by_name.remove(&key),
        };
        self.changed.notify_one();
    }
}
