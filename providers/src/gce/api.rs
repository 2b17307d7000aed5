//! Compute Engine's lists and operations. Links in replies are cut down to paths, and never followed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use reqwest::{Method, StatusCode};
use serde_json::Value;

use super::auth::Tokens;
use crate::cloud::http::{CloudError, CloudErrorKind, CloudHttp, CloudResult, RetryPolicy, garbled, paged, request_id};
use crate::cloud::{Credentials, Region};

const URL: &str = "https://compute.googleapis.com";
const ROOT: &str = "/compute/v1/";
const LONGEST_OPERATION: Duration = Duration::from_mins(30);

pub struct GceApi {
    base: String,
    region: String,
    http: CloudHttp,
    tokens: Tokens,
}

impl GceApi {
    pub fn new(region: &Region, credentials: Credentials) -> Self {
        let (base, http) = (format!("{}{ROOT}", region.api_root(URL)), CloudHttp::for_api(parse_error, region));
        Self { base, region: region.name.clone(), http, tokens: Tokens::new(credentials, region.egress.clone()) }
    }

    /// Every call is harmless to repeat: those that change anything carry a request id.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, String)],
        body: Option<&Value>,
    ) -> CloudResult<Value> {
        let token = self.tokens.get().await?;
        let request = |client: &reqwest::Client| {
            let request = client.request(method.clone(), format!("{}{path}", self.base));
            let request = request.query(query).bearer_auth(token.expose_text()?);
            Ok(match body {
                Some(body) => request.json(body),
                // Google refuses a POST without a length.
                None if method == Method::POST => request.header("Content-Length", 0),
                None => request,
            })
        };
        let text = self.http.send(RetryPolicy::Idempotent, request).await?;
        let mut reply: Value = serde_json::from_str(&text).unwrap_or_default();
        shorten_links(&mut reply);
        if reply["kind"].is_string() { Ok(reply) } else { Err(garbled(path)) }
    }

    /// The items of a list that must be whole.
    pub async fn list(&self, path: &str, filter: Option<String>, body: Option<&Value>) -> CloudResult<Vec<Value>> {
        let (items, unreachable) = self.list_reachable(path, filter, body).await?;
        if unreachable.is_empty() { Ok(items) } else { Err(partial(path)) }
    }

    /// Returns the items of all pages, and of all scopes if the list is aggregated, and the zones of the region that
    /// did not answer. A list with a body is a POST.
    pub async fn list_reachable(
        &self,
        path: &str,
        filter: Option<String>,
        body: Option<&Value>,
    ) -> CloudResult<(Vec<Value>, BTreeSet<String>)> {
        let (method, filter) = (&if body.is_some() { Method::POST } else { Method::GET }, &filter);
        let pages = paged(|token| async move {
            // Without this, an outage of any zone in the world fails the call.
            let partial = path.contains("/aggregated/").then(|| "true".to_owned());
            let query = [("filter", filter.clone()), ("pageToken", token), ("returnPartialSuccess", partial)];
            let query: Vec<_> = query.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
            let page = self.call(method.clone(), path, &query, body).await?;
            let token = page["nextPageToken"].as_str().map(str::to_owned);
            Ok((vec![page], token))
        });
        let collection = path.rsplit('/').next().unwrap_or_default();
        let (mut items, mut unreachable) = (Vec::new(), BTreeSet::new());
        for page in pages.await? {
            unreachable.extend(unreachable_zones(&page, &self.region).ok_or_else(|| partial(path))?);
            let scopes = page["items"].as_object().into_iter().flat_map(|scopes| scopes.values());
            let lists = scopes.map(|scope| &scope[collection]).chain([&page["items"]]);
            items.extend(lists.filter_map(Value::as_array).flatten().cloned());
        }
        Ok((items, unreachable))
    }

    /// Starts an operation and waits for its end.
    pub async fn change(&self, method: Method, path: &str, body: Option<&Value>) -> CloudResult<()> {
        self.finish(self.call(method, path, &[("requestId", request_id())], body).await?, path).await
    }

    /// The calls on a security policy's rules take no request id. A repeated one is refused, and changes nothing.
    pub async fn change_rules(&self, path: &str, priority: Option<&Value>, rule: Option<&Value>) -> CloudResult<()> {
        let query = Vec::from_iter(priority.map(|priority| ("priority", priority.to_string())));
        self.finish(self.call(Method::POST, path, &query, rule).await?, path).await
    }

    async fn finish(&self, mut operation: Value, path: &str) -> CloudResult<()> {
        let began = Instant::now();
        while operation["status"] != "DONE" {
            if began.elapsed() > LONGEST_OPERATION {
                let message = format!("GCE has not finished its work on {path}; look at the project's operations");
                return Err(CloudErrorKind::Unsure.error(message));
            }
            let link = operation["selfLink"].as_str().ok_or_else(|| garbled("an operation"))?;
            let next = self.call(Method::POST, &format!("{link}/wait"), &[], None).await;
            // The operation continues even if the wait for it failed.
            operation = next.map_err(|error| match error {
                CloudError::Call { message, .. } => CloudErrorKind::Unsure.error(message),
                other => CloudErrorKind::Unsure.error(other.to_string()),
            })?;
        }
        let Some(error) = operation["error"]["errors"].get(0) else { return Ok(()) };
        let kind = match error["code"].as_str() {
            Some("RESOURCE_NOT_FOUND") => CloudErrorKind::Missing,
            Some("RESOURCE_ALREADY_EXISTS" | "INTERNAL_ERROR") => CloudErrorKind::Unsure,
            Some(code) if code.starts_with("ZONE_RESOURCE_POOL_EXHAUSTED") => CloudErrorKind::NoCapacity,
            _ => CloudErrorKind::Refused,
        };
        Err(kind.error(format!("GCE: {}", error["message"].as_str().unwrap_or("it failed"))))
    }
}

fn partial(path: &str) -> CloudError {
    CloudErrorKind::Unsure.error(format!("GCE lists only some {}", path.rsplit('/').next().unwrap_or_default()))
}

/// The zones of the region that a page lacks. `None` if it has a gap that may be anywhere in the region.
fn unreachable_zones(page: &Value, region: &str) -> Option<BTreeSet<String>> {
    let is_partial = |it: &Value| matches!(it["warning"]["code"].as_str(), Some("UNREACHABLE" | "PARTIAL_SUCCESS"));
    let warned = page["items"].as_object().into_iter().flatten().filter(|(_, it)| is_partial(it));
    let unreachable = page["unreachables"].as_array().into_iter().flatten().map(|it| it.as_str().unwrap_or_default());
    let gaps: Vec<_> = warned.map(|(scope, _)| scope.as_str()).chain(unreachable).collect();
    if gaps.is_empty() && is_partial(page) {
        return None;
    }
    let mut zones = BTreeSet::new();
    for gap in gaps {
        match gap.rsplit('/').take(2).collect::<Vec<_>>()[..] {
            [zone, "zones"] => zones.extend((zone.rsplit_once('-')?.0 == region).then(|| zone.to_owned())),
            [other, "regions"] if other != region => {}
            _ => return None,
        }
    }
    Some(zones)
}

fn shorten_links(value: &mut Value) {
    match value {
        Value::String(text) if text.starts_with("https://") => {
            if let Some((_, path)) = text.split_once(ROOT) {
                *text = path.to_owned();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(shorten_links),
        Value::Object(fields) => fields.values_mut().for_each(shorten_links),
        _ => {}
    }
}

fn parse_error(status: StatusCode, body: &str) -> Option<(CloudErrorKind, String)> {
    let reply: Value = serde_json::from_str(body).ok()?;
    let error = &reply["error"];
    let kind = match error["errors"][0]["reason"].as_str() {
        Some("rateLimitExceeded" | "userRateLimitExceeded" | "resourceNotReady") => CloudErrorKind::Busy,
        Some("alreadyExists") => CloudErrorKind::Unsure,
        Some("invalid") if error["message"].as_str()?.contains("does not exist in zone") => CloudErrorKind::NoCapacity,
        _ => status.into(),
    };
    Some((kind, format!("GCE: {}", error["message"].as_str()?)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_outage_that_may_be_anywhere_in_the_region_spoils_a_list() {
        let warning = json!({"code": "UNREACHABLE"});
        let count = |page| unreachable_zones(&page, "europe-west1").map(|zones| zones.len());
        let gaps =
            [("zones/europe-west10-a", Some(0)), ("regions/us-east1", Some(0)), ("zones/europe-west1-b", Some(1))];
        for (gap, expected) in gaps.into_iter().chain([("regions/europe-west1", None), ("global", None)]) {
            assert_eq!(count(json!({"unreachables": [gap], "warning": warning})), expected);
            assert_eq!(count(json!({"items": {gap: {"warning": warning}}})), expected);
        }
        assert_eq!(count(json!({"warning": warning})), None);
    }

    #[test]
    fn only_an_error_in_googles_form_is_parsed() {
        for body in ["", "502", "[]", r#""Bad Gateway""#, r#"{"error": "denied"}"#] {
            assert_eq!(parse_error(StatusCode::BAD_GATEWAY, body), None, "{body}");
        }
        let throttled = r#"{"error": {"message": "slow", "errors": [{"reason": "rateLimitExceeded"}]}}"#;
        assert_eq!(parse_error(StatusCode::FORBIDDEN, throttled), Some((CloudErrorKind::Busy, "GCE: slow".to_owned())));
    }
}
