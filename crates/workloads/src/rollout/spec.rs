//! The keys of `App.spec.rollout`, as they are written.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::moment::Moment;
use orbiter_engine::names::Name;
use orbiter_engine::secret::SecretRef;
use orbiter_engine::yaml::{At, YamlNode};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::common::DnsLabel;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "AppRollout")]
pub struct Spec {
    /// The routes whose traffic is shifted. `blueGreen` works without.
    pub route: Option<At<RouteSpec>>,
    /// Steps that a new revision passes before it gets all traffic.
    pub canary: Option<Vec<At<StepSpec>>>,
    /// A new revision gets all traffic at once.
    pub blue_green: Option<BlueGreen>,
    /// How long pods, a route, a Job or a check's data may take. Default: 10m.
    pub deadline: Option<At<HumanDuration>>,
    /// How long pods stay after they have lost their traffic. Default: 30s.
    pub scale_down_delay: Option<HumanDuration>,
    /// Ends a `pause: manual`. The plan names the value.
    #[schemars(with = "Option<String>")]
    pub approve: Option<Approval>,
    /// From this time on, a failed revision is tried once more.
    pub retry_after: Option<Moment>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "RolloutRoute")]
pub struct RouteSpec {
    /// `HTTPRoute` of the Gateway API, or Gloo's `RouteTable`.
    pub kind: RouteKind,
    /// One route. Give this or `labels`.
    pub name: Option<Name>,
    /// All routes that have these labels.
    pub labels: Option<BTreeMap<String, String>>,
    /// Default: the app's.
    pub namespace: Option<DnsLabel>,
    /// Only the rule of this name. Default: all that lead to the app.
    pub rule: Option<String>,
    /// Only rules that have these labels. For a RouteTable.
    #[serde(default)]
    pub rule_labels: BTreeMap<String, String>,
    /// Only destinations in this cluster. For a RouteTable.
    pub cluster: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum RouteKind {
    #[serde(rename = "HTTPRoute")]
    HttpRoute,
    RouteTable,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BlueGreen {
    /// Pods of the new revision until the switch. Default: as many as the app has.
    pub preview_replicas: Option<NonZeroU16>,
    /// Checks, pauses and headers before the switch.
    #[serde(default)]
    pub before: Vec<At<StepSpec>>,
    /// Checks and pauses after the switch, while the old version still runs.
    #[serde(default)]
    pub after: Vec<At<StepSpec>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "RolloutStep")]
pub enum StepSpec {
    /// The percentage of the app's traffic that the new revision gets.
    Weight(u32),
    /// Sends requests with these headers to the new revision.
    Header(Header),
    /// Fails the revision unless it passes.
    Check(Box<Check>),
    /// A length of time, or `manual`.
    Pause(#[schemars(with = "String")] Pause),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "RolloutHeader")]
pub struct Header {
    /// A later step of the same name replaces this one.
    pub name: DnsLabel,
    /// By header; all must match. Leave it out to end the earlier step of this name.
    pub r#match: Option<BTreeMap<At<String>, At<Pattern>>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "HeaderPattern")]
pub enum Pattern {
    /// The whole value.
    Exact(String),
    /// The start of the value.
    Prefix(String),
    /// An RE2 expression.
    Regex(String),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub enum Pause {
    For(HumanDuration),
    Manual,
}

impl TryFrom<String> for Pause {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "manual" => Ok(Self::Manual),
            _ => text.parse().map(Self::For).map_err(|error| format!("{error}, or `manual`")),
        }
    }
}

/// An approval names its revision, so that one which is left in the tree approves no later revision.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Approval {
    pub revision: String,
    pub step: usize,
}

impl TryFrom<String> for Approval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let read =
            |(revision, step): (&str, &str)| Some(Self { revision: revision.to_owned(), step: step.parse().ok()? });
        let approval = text.split_once('/').and_then(read);
        approval.ok_or_else(|| format!("{text:?} is not REVISION/STEP; copy the value that `orbiter plan` names"))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "RolloutCheck")]
pub struct Check {
    /// A GET request.
    pub http: Option<Http>,
    /// An instant query.
    pub prometheus: Option<Prometheus>,
    /// A Job that must complete.
    pub job: Option<Job>,
    /// How long to go on measuring. Default: one measurement.
    pub r#for: Option<HumanDuration>,
    /// The time between measurements. Default: a fifth of `for`.
    pub every: Option<HumanDuration>,
    /// How many measurements, or pods of the Job, may fail. Default: 0.
    pub failures: Option<u8>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "HttpCheck")]
pub struct Http {
    /// A path on the new revision's Service. Default: `/`.
    pub path: Option<At<String>>,
    /// Any other address, instead of `path`.
    pub url: Option<At<String>>,
    /// Default: any from 200 to 299.
    pub status: Option<At<u16>>,
    /// Text that the reply must hold.
    pub contains: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "PrometheusCheck")]
pub struct Prometheus {
    /// Of the server, without `/api/v1`.
    pub url: At<String>,
    /// Every value that it yields must be within the bounds.
    pub query: At<String>,
    /// The least value that passes.
    pub min: Option<f64>,
    /// The greatest value that passes.
    pub max: Option<f64>,
    /// A bearer token, for a server outside the cluster.
    pub token: Option<SecretRef>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "JobCheck")]
pub struct Job {
    /// Default: the new revision's.
    pub image: Option<String>,
    /// Default: the image's.
    pub command: Option<Vec<String>>,
    /// As in a container.
    pub env: Option<YamlNode>,
    /// As in a container.
    pub resources: Option<YamlNode>,
    /// The account that the pod runs as.
    pub service_account_name: Option<String>,
}
