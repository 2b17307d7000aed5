//! An object's events and a container's log.

use http::{Method, Request};
use kube::client::Body;
use serde_json::Value;

use crate::client::JSON;
use crate::objects::escape;
use crate::{ApiConnection, Json, explain};

const MOST_EVENTS: usize = 200;
const LOG_LINES: usize = 40;
const MOST_LOG_BYTES: usize = 256 << 10;

impl ApiConnection {
    /// The events of a live object, oldest first.
    pub async fn events(&self, object: &Value) -> anyhow::Result<Vec<Value>> {
        // The events of an object without a namespace are in `default`.
        let namespace = escape(object["metadata"]["namespace"].as_str().unwrap_or("default"));
        let selector = escape(&format!("involvedObject.uid={}", object["metadata"]["uid"].text()));
        let path = format!("/api/v1/namespaces/{namespace}/events?limit={MOST_EVENTS}&fieldSelector={selector}");
        let list: Value = self.call(Method::GET, &path, ("accept", JSON), None).await.map_err(explain)?;
        let mut events = list["items"].items().to_vec();
        events.sort_by_cached_key(|it| it["lastTimestamp"].as_str().or(it["eventTime"].as_str()).map(str::to_owned));
        Ok(events)
    }

    /// The last whole lines of a container's log, or of its run before the last restart. They are not scrubbed.
    pub async fn container_log(&self, pod: &Value, container: &str, previous: bool) -> anyhow::Result<String> {
        let [namespace, name] = ["namespace", "name"].map(|key| escape(pod["metadata"][key].text()));
        let limits = format!("previous={previous}&tailLines={LOG_LINES}&limitBytes={MOST_LOG_BYTES}");
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/log?container={}&{limits}", escape(container));
        let reply = self.client().send(Request::get(path).body(Body::empty())?).await.map_err(explain)?;
        let (head, body) = reply.into_parts();
        let body = body.collect_bytes().await.map_err(explain)?;
        if !head.status.is_success() {
            let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
            anyhow::bail!("{}", refusal["message"].as_str().unwrap_or(head.status.as_str()));
        }
        let log = String::from_utf8_lossy(&body);
        // A line that the limit has cut may end in the first half of a secret.
        Ok(if body.len() < MOST_LOG_BYTES { &log } else { log.rsplit_once('\n').unwrap_or_default().0 }.to_owned())
    }
}
