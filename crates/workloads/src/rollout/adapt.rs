//! Checks `rollout` as it is written, and makes a strategy of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use orbiter_engine::mistake::{Mistake, Place};
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, YamlNode};
use serde_json::{Value, json};
use url::Url;

use super::check::{CheckKind, HttpProbe, PrometheusQuery, RolloutCheck};
use super::config::{DEADLINE, RolloutConfig, RolloutStep, RolloutStyle, SCALE_DOWN_DELAY, StepAction};
use super::route::{HeaderRoute, Match, RouteChoice, Selector, ShiftedRules};
use super::spec::{self, Pattern, Pause, RouteKind, Spec, StepSpec};
use crate::memo::digest;
use crate::object::{Json, read};
use crate::request::KeptClient;
use crate::{quota, request};

const LONGEST_NAME: usize = 63;
/// Each measurement is a write to the cluster, and an entry on the state branch.
const MOST_MEASUREMENTS: u128 = 100;

/// `written` is the YAML that `spec` was read from, and `service` is the app's Service.
pub fn strategy(
    adapt: &mut Adapt<'_>,
    spec: &Spec,
    written: &YamlNode,
    service: Option<&Value>,
) -> Option<Arc<RolloutConfig>> {
    let place = &written.place;
    let style = match (&spec.canary, &spec.blue_green) {
        (Some(_), None) => RolloutStyle::Canary,
        (None, Some(it)) => RolloutStyle::BlueGreen { preview_replicas: it.preview_replicas.map(|it| it.get().into()) },
        _ => return refuse(adapt, place, "a rollout needs one strategy", "set either `canary` or `blueGreen`"),
    };
    let Some(service) = service else {
        return refuse(adapt, place, "an app with no port has no traffic to shift", "set `runtime.port`");
    };
    let copy = format!("{}-{}", service["metadata"]["name"].text(), style.track());
    if copy.len() > LONGEST_NAME {
        adapt.mistake(place, format!("{copy} is too long a name for a Service"), "shorten the app's name");
    }
    if style == RolloutStyle::Canary && spec.route.is_none() {
        adapt.mistake(place, "a canary has no route to shift traffic on", "set `route`, or use `blueGreen`");
    }
    if let Some(deadline) = spec.deadline.as_ref().filter(|it| it.0.is_zero()) {
        adapt.mistake(&deadline.place, "every revision would miss this deadline", "give it some time, such as 10m");
    }
    let route = spec.route.as_ref().and_then(|route| selector(adapt, route));

    let mut body = read::json(written, &mut Vec::new());
    let mut reader = RolloutReader {
        adapt,
        service: format!("http://{copy}:{}", service["spec"]["ports"][0]["port"]),
        has_route: spec.route.is_some(),
        headers: BTreeSet::new(),
        listed: 0,
        steps: vec![implied(StepAction::Start, "start")],
    };
    if let Some(steps) = &spec.canary {
        reader.read(steps, &body["canary"], StepPosition::Canary);
    }
    if let Some(blue_green) = &spec.blue_green {
        reader.read(&blue_green.before, &body["blueGreen"]["before"], StepPosition::Before);
    }
    reader.steps.push(implied(StepAction::Switch, "switch"));
    if let Some(blue_green) = &spec.blue_green {
        reader.read(&blue_green.after, &body["blueGreen"]["after"], StepPosition::After);
    }
    reader.steps.push(implied(StepAction::Linger, "linger"));

    body.take_at(&["approve"]);
    body.take_at(&["retryAfter"]);
    Some(Arc::new(RolloutConfig {
        style,
        route,
        steps: reader.steps,
        deadline: spec.deadline.as_ref().map_or(DEADLINE, |it| it.0),
        delay: spec.scale_down_delay.map_or(SCALE_DOWN_DELAY, |it| it.0),
        approval: spec.approve.clone(),
        retry_after: spec.retry_after.map(|moment| moment.0),
        digest: digest([body.to_string()]),
    }))
}

fn refuse<T>(adapt: &mut Adapt<'_>, place: &Place, message: impl Into<String>, suggestion: &str) -> Option<T> {
    adapt.mistake(place, message, suggestion);
    None
}

fn implied(action: StepAction, name: &str) -> RolloutStep {
    RolloutStep { action, number: None, digest: name.to_owned() }
}

fn selector(adapt: &mut Adapt<'_>, route: &At<spec::RouteSpec>) -> Option<Selector> {
    if route.kind == RouteKind::HttpRoute && (!route.rule_labels.is_empty() || route.cluster.is_some()) {
        adapt.mistake(&route.place, "`ruleLabels` and `cluster` are for a RouteTable", "remove them, or use `rule`");
    }
    let is_plain = |text: &str| text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._/".contains(&b));
    let is_label = |(key, value): (&String, &String)| !key.is_empty() && is_plain(key) && is_plain(value);
    let choice = match (&route.name, route.labels.as_ref().filter(|labels| !labels.is_empty())) {
        (Some(name), None) => RouteChoice::Name(name.to_string()),
        (None, Some(labels)) if labels.iter().all(is_label) => RouteChoice::Labels(
            labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","),
        ),
        (None, Some(_)) => return refuse(adapt, &route.place, "not a valid label", "use letters, digits and `-._/`"),
        _ => return refuse(adapt, &route.place, "this does not say which routes", "set either `name` or `labels`"),
    };
    let (name, labels, cluster) = (route.rule.clone(), route.rule_labels.clone(), route.cluster.clone());
    let namespace = route.namespace.as_ref().map(|it| it.0.clone());
    Some(Selector { kind: route.kind, namespace, choice, rules: ShiftedRules { name, labels, cluster } })
}

#[derive(Clone, Copy)]
enum StepPosition {
    Canary,
    Before,
    After,
}

struct RolloutReader<'a, 'n> {
    adapt: &'a mut Adapt<'n>,
    /// The URL of the new revision's Service.
    service: String,
    has_route: bool,
    /// The header routes in force.
    headers: BTreeSet<String>,
    listed: usize,
    steps: Vec<RolloutStep>,
}

impl RolloutReader<'_, '_> {
    fn read(&mut self, steps: &[At<StepSpec>], written: &Value, part: StepPosition) {
        for (step, written) in steps.iter().zip(written.items()) {
            self.listed += 1;
            let (number, digest) = (Some(self.listed), digest([written.to_string()]));
            let action = self.action(step, part);
            self.steps.extend(action.map(|action| RolloutStep { action, number, digest }));
        }
    }

    fn action(&mut self, At { value, place }: &At<StepSpec>, part: StepPosition) -> Option<StepAction> {
        use StepPosition::*;
        let (message, suggestion) = match (value, part) {
            (StepSpec::Weight(weight @ 0..=100), Canary) => return u8::try_from(*weight).ok().map(StepAction::Weight),
            (StepSpec::Weight(weight), Canary) => {
                return refuse(self.adapt, place, format!("{weight} is no percentage"), "use 0 to 100");
            }
            (StepSpec::Weight(_), _) => ("blue-green switches all traffic at once", "remove the step, or use `canary`"),
            (StepSpec::Header(_), After) => ("the new revision has all traffic by now", "move the step to `before`"),
            (StepSpec::Header(_), Before) if !self.has_route => ("a header step needs a route", "set `route`"),
            (StepSpec::Header(header), _) => return self.header(header, place).map(StepAction::Header),
            (StepSpec::Check(check), _) => return self.check(check, place).map(StepAction::Check),
            (StepSpec::Pause(Pause::For(length)), _) => return Some(StepAction::Pause(length.0)),
            (StepSpec::Pause(Pause::Manual), _) => return Some(StepAction::Approval),
        };
        refuse(self.adapt, place, message, suggestion)
    }

    fn header(&mut self, header: &spec::Header, place: &Place) -> Option<HeaderRoute> {
        let (name, mut matches) = (header.name.0.clone(), BTreeMap::new());
        match &header.r#match {
            None if self.headers.remove(&name) => {}
            Some(given) if !given.is_empty() => drop(self.headers.insert(name.clone())),
            _ => return refuse(self.adapt, place, format!("`{name}` matches no header"), "add one under `match`"),
        }
        for (key, pattern) in header.r#match.iter().flatten() {
            let (Pattern::Exact(text) | Pattern::Prefix(text) | Pattern::Regex(text)) = &pattern.value;
            if http::HeaderName::try_from(key.as_str()).is_err() {
                self.adapt.mistake(&key.place, "not the name of a header", "use letters, digits and `-`");
            }
            if text.is_empty() || text.contains(char::is_control) {
                self.adapt.mistake(&pattern.place, "not the value of a header", "write one line that is not empty");
            }
            if matches!(pattern.value, Pattern::Regex(_)) && regex::Regex::new(text).is_err() {
                self.adapt.mistake(&pattern.place, "not a regular expression", "write it in the syntax of RE2");
            }
            let found = match &pattern.value {
                Pattern::Exact(_) => Match::Exact(text.clone()),
                // Envoy matches the whole value, so a prefix needs its tail.
                Pattern::Prefix(_) => Match::Regex(format!("^{}.*", regex::escape(text))),
                Pattern::Regex(_) => Match::Regex(text.clone()),
            };
            if matches.insert(key.to_lowercase(), found).is_some() {
                self.adapt.mistake(&key.place, "this header is matched twice", "keep one; case does not count");
            }
        }
        Some(HeaderRoute { name, matches })
    }

    fn check(&mut self, check: &spec::Check, place: &Place) -> Option<RolloutCheck> {
        let failures = check.failures.unwrap_or(0).into();
        let kind = match (&check.http, &check.prometheus, &check.job) {
            (Some(http), None, None) => CheckKind::Http(self.http(http)?),
            (None, Some(prometheus), None) => CheckKind::Prometheus(self.prometheus(prometheus, place)?),
            (None, None, Some(_)) if check.r#for.is_some() || check.every.is_some() => {
                return refuse(self.adapt, place, "a Job runs once", "remove `for` and `every`");
            }
            (None, None, Some(job)) => {
                let kind = CheckKind::Job(self.job_pod(job, place));
                let client = KeptClient::default();
                return Some(RolloutCheck { kind, count: 1, every: Duration::ZERO, failures, client });
            }
            _ => return refuse(self.adapt, place, "a check needs one probe", "set `http`, `prometheus` or `job`"),
        };
        let window = check.r#for.map_or(Duration::ZERO, |it| it.0);
        let every = check.every.map_or(window / 5, |it| it.0).max(Duration::from_secs(1));
        let count = window.as_nanos().div_ceil(every.as_nanos()) + 1;
        if check.every.is_some() && check.r#for.is_none() {
            return refuse(self.adapt, place, "`every` has no meaning without `for`", "set `for`");
        }
        if count > MOST_MEASUREMENTS {
            let message = format!("these are {count} measurements, and {MOST_MEASUREMENTS} is the most");
            return refuse(self.adapt, place, message, "raise `every`");
        }
        if u128::from(failures) >= count {
            let message = format!("with {count} in all, every measurement may fail");
            return refuse(self.adapt, place, message, "lower `failures`, or raise `for`");
        }
        let count = u32::try_from(count).ok()?;
        Some(RolloutCheck { kind, count, every, failures, client: KeptClient::new(self.adapt.bastion_egress()) })
    }

    fn url(&mut self, text: &str, place: &Place) -> Option<Url> {
        match Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
            None => refuse(self.adapt, place, "not an HTTP address", "write one such as http://prometheus:9090"),
            Some(url) if !url.username().is_empty() || url.password().is_some() => {
                refuse(self.adapt, place, "the address holds a credential", "remove it; a query takes a `token`")
            }
            url => url,
        }
    }

    fn http(&mut self, http: &spec::Http) -> Option<HttpProbe> {
        if let Some(status) = http.status.as_ref().filter(|status| !(200..600).contains(&status.value)) {
            self.adapt.mistake(&status.place, "not the status of a reply", "use 200 to 599");
        }
        let url = match (&http.url, &http.path) {
            (Some(url), Some(_)) => refuse(self.adapt, &url.place, "`url` and `path` are both set", "keep one"),
            (Some(url), None) => self.url(url, &url.place),
            (None, Some(path)) if path.starts_with('/') => self.url(&format!("{}{path}", self.service), &path.place),
            (None, Some(path)) => refuse(self.adapt, &path.place, "not a path", "start it with `/`"),
            (None, None) => self.url(&self.service.clone(), &self.adapt.place()),
        };
        Some(HttpProbe { url: url?, status: http.status.as_ref().map(|it| it.value), contains: http.contains.clone() })
    }

    fn prometheus(&mut self, given: &spec::Prometheus, place: &Place) -> Option<PrometheusQuery> {
        let bounds = given.min.unwrap_or(f64::NEG_INFINITY)..=given.max.unwrap_or(f64::INFINITY);
        if bounds.is_empty() || !bounds.start().is_finite() && !bounds.end().is_finite() {
            self.adapt.mistake(place, "these bounds tell no good value from a bad one", "set `max`, or a lower `min`");
        }
        if given.query.trim().is_empty() {
            self.adapt.mistake(&given.query.place, "the query is empty", "write it in PromQL");
        }
        let mut url = self.url(&given.url, &given.url.place)?;
        if given.token.is_some() && request::is_service(&url) {
            let message = "a token cannot pass the API server on the way to a Service";
            self.adapt.mistake(&given.url.place, message, "name an address that the bastion reaches");
        }
        url.path_segments_mut().ok()?.pop_if_empty().extend(["api", "v1", "query"]);
        url.query_pairs_mut().append_pair("query", &given.query);
        let token = given.token.as_ref().and_then(|token| Some(self.adapt.secret(token)?.decoded()));
        Some(PrometheusQuery { url, bounds, token })
    }

    fn job_pod(&mut self, job: &spec::Job, place: &Place) -> Value {
        let mut mistakes = Vec::new();
        let mut passed = |node: &Option<YamlNode>| node.as_ref().map(|node| read::json(node, &mut mistakes));
        let container = json!({
            "name": "check",
            "image": job.image,
            "command": job.command,
            "env": passed(&job.env),
            "resources": passed(&job.resources),
        });
        let pod = json!({"serviceAccountName": job.service_account_name, "containers": [without_nulls(container)]});
        mistakes.into_iter().for_each(|mistake| self.adapt.report(mistake));
        for fault in quota::faults("Pod", &json!({"spec": pod})) {
            self.adapt.report(Mistake::from_error(place, fault));
        }
        if job.image.is_none() && job.command.is_none() {
            self.adapt.mistake(place, "the Job would run the app itself, and never end", "set `command` or `image`");
        }
        without_nulls(pod)
    }
}

fn without_nulls(map: Value) -> Value {
    Value::Object(map.pairs().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key.clone(), it.clone())).collect())
}
