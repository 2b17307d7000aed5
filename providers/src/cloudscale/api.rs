//! Calls to cloudscale's API. Its lists come whole, in one reply.

use anyhow::Context;
use orbiter_engine::secret::Secret;
use reqwest::{Method, StatusCode};
use serde_json::Value;

use crate::cloud::http::{CloudErrorKind, CloudHttp, CloudResult, RetryPolicy, garbled};
use crate::cloud::{Credentials, Region, TagScope};

const URL: &str = "https://api.cloudscale.ch";

pub struct CloudscaleApi {
    base: String,
    http: CloudHttp,
    credentials: Credentials,
}

impl CloudscaleApi {
    pub fn new(region: &Region, credentials: Credentials) -> Self {
        Self {
            base: format!("{}/v1/", region.api_root(URL)),
            http: CloudHttp::for_api(parse_error, region),
            credentials,
        }
    }

    async fn call(&self, retry: RetryPolicy, verb: Method, path: &str, body: Option<&Value>) -> CloudResult<Value> {
        let token = match self.credentials.given()? {
            Some(token) => token,
            None => Secret::new(Credentials::variable("CLOUDSCALE_API_TOKEN")?),
        };
        let token = token.expose_text().ok().map(str::trim).filter(|text| text.chars().all(|c| c.is_ascii_graphic()));
        let token = token.context("the credentials are not an API token; store the token alone")?;
        let request = |client: &reqwest::Client| {
            let request = client.request(verb.clone(), format!("{}{path}", self.base)).bearer_auth(token);
            Ok(if let Some(body) = body { request.json(body) } else { request })
        };
        Ok(serde_json::from_str(&self.http.send(retry, request).await?).unwrap_or_default())
    }

    pub async fn get(&self, path: &str) -> CloudResult<Value> {
        self.call(RetryPolicy::Idempotent, Method::GET, path, None).await
    }

    pub async fn list(&self, scope: &TagScope, path: &str) -> CloudResult<Vec<Value>> {
        let (tag, value) = scope.filter();
        self.list_all(&format!("{path}?tag:{tag}={value}")).await
    }

    pub async fn list_all(&self, path: &str) -> CloudResult<Vec<Value>> {
        match self.get(path).await? {
            Value::Array(items) => Ok(items),
            _ => Err(garbled(path)),
        }
    }

    pub async fn create(&self, path: &str, body: &Value) -> CloudResult<()> {
        self.call(RetryPolicy::Never, Method::POST, path, Some(body)).await.map(drop)
    }

    pub async fn change(&self, method: Method, path: &str, body: Option<&Value>) -> CloudResult<()> {
        self.call(RetryPolicy::Idempotent, method, path, body).await.map(drop)
    }
}

fn parse_error(status: StatusCode, body: &str) -> Option<(CloudErrorKind, String)> {
    let reply: Value = serde_json::from_str(body).ok()?;
    // A load balancer takes one change at a time.
    let kind = if status == StatusCode::CONFLICT { CloudErrorKind::Busy } else { status.into() };
    Some((kind, format!("cloudscale: {}", reply["detail"].as_str().map_or_else(|| reply.to_string(), str::to_owned))))
}
