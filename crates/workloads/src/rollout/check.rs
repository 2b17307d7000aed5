//! What a check asks, and what each answer means. No I/O.

use std::ops::RangeInclusive;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::secret::{Secret, scrub};
use serde_json::Value;
use url::Url;

use crate::object::Json;
use crate::object::health::{ObjectHealth, health};
use crate::request::{KeptClient, Reply};
use crate::time::after;

const LONGEST_QUOTE: usize = 200;

/// Measurements are counted rather than timed, so that an hour in which nobody measured passes nothing.
pub struct RolloutCheck {
    pub kind: CheckKind,
    pub count: u32,
    pub every: Duration,
    /// How many measurements may fail.
    pub failures: u32,
    pub client: KeptClient,
}

impl RolloutCheck {
    pub fn is_job(&self) -> bool {
        matches!(self.kind, CheckKind::Job(_))
    }

    /// `since` is the time of the last measurement, or the start of the step if none was taken.
    pub fn next_measurement(&self, since: Timestamp, measured: u32) -> Timestamp {
        if measured == 0 { since } else { after(since, self.every) }
    }
}

pub enum CheckKind {
    Http(HttpProbe),
    Prometheus(PrometheusQuery),
    /// The spec of its pod.
    Job(Value),
}

pub struct HttpProbe {
    pub url: Url,
    pub status: Option<u16>,
    pub contains: Option<String>,
}

pub struct PrometheusQuery {
    /// The URL holds the query.
    pub url: Url,
    pub bounds: RangeInclusive<f64>,
    pub token: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CheckResult {
    Pass,
    Fail(String),
    /// The measurement is repeated until the deadline.
    NoData(String),
}

impl HttpProbe {
    pub fn evaluate(&self, reply: anyhow::Result<Reply>) -> CheckResult {
        let Reply { status, body } = match reply.map_err(|error| format!("{error:#}")) {
            Ok(reply) => reply,
            // A Service learns of a ready pod a moment after its Deployment does.
            Err(cause) if cause.contains("no endpoints available") => return CheckResult::NoData(cause),
            Err(cause) => return CheckResult::Fail(cause),
        };
        if !self.status.map_or(status.is_success(), |desired| status == desired) {
            return CheckResult::Fail(format!("{} answered {status}", self.url));
        }
        match self.contains.as_ref().filter(|text| !String::from_utf8_lossy(&body).contains(*text)) {
            Some(text) => CheckResult::Fail(format!("the reply of {} lacks {text:?}", self.url)),
            None => CheckResult::Pass,
        }
    }
}

impl PrometheusQuery {
    /// Only a value out of bounds is the revision's fault.
    pub fn evaluate(&self, reply: anyhow::Result<Reply>) -> CheckResult {
        let values = match reply.map_err(|error| format!("{error:#}")).and_then(|reply| values(&reply)) {
            Ok(values) => values,
            Err(cause) => return CheckResult::NoData(cause),
        };
        let (least, most) = (self.bounds.start(), self.bounds.end());
        match values.iter().find(|value| !value.is_nan() && !self.bounds.contains(value)) {
            Some(value) if value < least => CheckResult::Fail(format!("the query yields {value}, below {least}")),
            Some(value) => CheckResult::Fail(format!("the query yields {value}, above {most}")),
            None if values.is_empty() => CheckResult::NoData("the query yields no data".to_owned()),
            None if values.iter().any(|value| value.is_nan()) => CheckResult::NoData("the query yields NaN".to_owned()),
            None => CheckResult::Pass,
        }
    }
}

fn values(Reply { status, body }: &Reply) -> Result<Vec<f64>, String> {
    let reply: Value = serde_json::from_slice(body).unwrap_or_default();
    if let Some(error) = reply["error"].as_str() {
        return Err(format!("Prometheus says: {}", scrub(error).chars().take(LONGEST_QUOTE).collect::<String>()));
    }
    if !status.is_success() || reply["status"] != "success" {
        return Err(format!("the reply, with {status}, is not that of Prometheus"));
    }
    let number = |sample: &Value| sample[1].text().parse().unwrap_or(f64::NAN);
    let result = &reply["data"]["result"];
    match reply["data"]["resultType"].text() {
        "scalar" => Ok(vec![number(result)]),
        "vector" => Ok(result.items().iter().map(|series| number(&series["value"])).collect()),
        _ => Err("the query yields neither an instant vector nor a scalar".to_owned()),
    }
}

pub fn evaluate_job(name: &str, live: Option<&Value>) -> CheckResult {
    match live.map(|live| (health("Job.batch", live), live["spec"]["suspend"] == true)) {
        Some((ObjectHealth::Ready, false)) => CheckResult::Pass,
        Some((ObjectHealth::Failed(cause), _)) => CheckResult::Fail(format!("the Job {name} has failed: {cause}")),
        _ => CheckResult::NoData(format!("the Job {name} has not ended")),
    }
}
