//! Reads what a rollout depends on, and takes the measurement that is due.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use orbiter_engine::duration::HumanDuration;
use orbiter_engine::secret::Secret;
use serde_json::Value;
use url::Url;

use super::autoscalers::{self, Autoscalers};
use super::check::{CheckKind, CheckResult, evaluate_job};
use super::config::{RolloutConfig, switches_to};
use super::objects::{AppObjects, job_of, service_of};
use super::plan::{ObservedCleanup, ObservedRollout, has_pods};
use super::record::{RolloutAttempt, RolloutPhase, RolloutRecord};
use super::route::{RouteChoice, Selector, ShiftedRules};
use super::routing::Routing;
use crate::object::{Json, ObjectKey, marks};
use crate::request::{self, KeptClient, Reply};
use crate::strategy::{StrategyInput, not_served};

/// The timeout is short, since the other workloads of the cluster wait for the answer too.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

type RouteObjects = BTreeMap<ObjectKey, Value>;

pub async fn rollout(
    input: &StrategyInput<'_>,
    config: Arc<RolloutConfig>,
    app: AppObjects,
    record: RolloutRecord,
) -> Result<ObservedRollout> {
    let (key, attempt) = (&app.deployment.key, record.attempt.as_ref());
    let copy_key = attempt.map_or_else(|| app.copy_key(config.style.track()), |attempt| attempt.copy.clone());
    let service_key = service_of(&copy_key);
    let (stable, copy, copy_service, mut routing, measured) = futures::try_join!(
        input.get(key),
        input.get(&copy_key),
        input.get(&service_key),
        routing(input, key, &copy_key, attempt),
        measure(input, &config, attempt),
    )?;
    if let Some(selector) = &config.route {
        routing.rules = selector.rules.clone();
        let found = select(input, selector).await?;
        routing.selected = Some(found.as_ref().map(|routes| routes.keys().cloned().collect()).map_err(String::clone));
        routing.routes.extend(found.unwrap_or_default());
    }
    let is_foreign = |live: &Option<Value>| live.as_ref().is_some_and(|it| it.annotation(marks::APPLIED).is_none());
    let taken = if is_foreign(&copy) { Some(copy_key) } else { is_foreign(&copy_service).then_some(service_key) };
    let is_up = attempt.is_some_and(|it| matches!(&it.phase, RolloutPhase::Trial(trial) if !trial.is_down));
    let pods = match &copy {
        Some(live) if is_up && !has_pods(Some(live)) => pods_of(input, live).await,
        _ => None,
    };
    Ok(ObservedRollout { config, app, record, now: input.now, stable, copy, pods, taken, routing, measured })
}

/// `None` if they cannot be listed, which must not keep the traffic on a copy that is down.
async fn pods_of(input: &StrategyInput<'_>, deployment: &Value) -> Option<Vec<Value>> {
    let labels = deployment["spec"]["selector"]["matchLabels"].pairs();
    let selector: Vec<_> = labels.map(|(key, value)| format!("{key}={}", value.text())).collect();
    input.list("Pod", deployment["metadata"]["namespace"].text(), &selector.join(",")).await.ok()
}

pub async fn cleanup(input: &StrategyInput<'_>) -> Result<ObservedCleanup> {
    let record = RolloutRecord::read(input.state);
    let (routing, stable, copy) = match (&record.app, &record.attempt) {
        (Some(app), Some(attempt)) => {
            let routing = routing(input, app, &attempt.copy, Some(attempt)).await?;
            (Some(routing), input.get(app).await?, input.get(&attempt.copy).await?)
        }
        _ => (None, None, None),
    };
    Ok(ObservedCleanup { record, now: input.now, routing, stable, copy })
}

/// Reads the app's Service and the routes and autoscalers of the attempt, and selects no route.
async fn routing(
    input: &StrategyInput<'_>,
    app: &ObjectKey,
    copy: &ObjectKey,
    attempt: Option<&RolloutAttempt>,
) -> Result<Routing> {
    let (app, mut routes) = (service_of(app), RouteObjects::new());
    for key in attempt.iter().flat_map(|attempt| &attempt.routes).collect::<Vec<_>>() {
        if is_served(input, &key.kind)? {
            routes.extend(input.get(key).await?.map(|route| (key.clone(), route)));
        }
    }
    let service = input.get(&app).await?.filter(|service| marks::is_ours(service, input.orb));
    let (rules, switches_to) = (ShiftedRules::default(), switches_to(copy));
    let autoscalers = if attempt.is_some() { read_autoscalers(input, &app).await? } else { Autoscalers::default() };
    Ok(Routing { app, copy: copy.name.clone(), rules, routes, selected: None, service, switches_to, autoscalers })
}

/// An account that may not list autoscalers can still roll out, since the stable Deployment's size is restored anyway.
async fn read_autoscalers(input: &StrategyInput<'_>, app: &ObjectKey) -> Result<Autoscalers> {
    let listed = input.list_if_allowed(autoscalers::KIND, &app.namespace).await?;
    Ok(Autoscalers::of(&app.name, listed.unwrap_or_default()))
}

fn is_served(input: &StrategyInput<'_>, kind: &str) -> Result<bool> {
    ensure!(!input.catalog.is_stale(kind), "the server of {kind} does not answer; check the cluster");
    Ok(!input.catalog.versions(kind).is_empty())
}

/// The inner error says why there is no route to use.
async fn select(input: &StrategyInput<'_>, selector: &Selector) -> Result<Result<RouteObjects, String>> {
    let (kind, namespace) =
        (selector.kind.router().schema().kind, selector.namespace.as_deref().unwrap_or(input.namespace));
    if !is_served(input, kind)? {
        return Ok(Err(not_served(kind)));
    }
    let found = match &selector.choice {
        RouteChoice::Name(name) => input.get(&ObjectKey::new(kind, namespace, name)).await?.into_iter().collect(),
        RouteChoice::Labels(labels) => input.list(kind, namespace, labels).await?,
    };
    let routes: BTreeMap<_, _> = found.into_iter().map(|route| (ObjectKey::listed(kind, &route), route)).collect();
    Ok(match routes.iter().find_map(|(key, route)| Some((key, marks::other_owner(route, input.orb)?))) {
        Some((key, owner)) => Err(format!("{key} belongs to another orb (id {owner}); choose another route")),
        None if routes.is_empty() => {
            Err(format!("there is no {}; add it, or correct `rollout.route`", selector.describe(input.namespace)))
        }
        None => Ok(routes),
    })
}

async fn measure(
    input: &StrategyInput<'_>,
    config: &RolloutConfig,
    attempt: Option<&RolloutAttempt>,
) -> Result<Option<CheckResult>> {
    let Some(attempt) = attempt else { return Ok(None) };
    let Some(check) = config.due_check(attempt, input.now) else { return Ok(None) };
    Ok(Some(match &check.kind {
        CheckKind::Http(http) => http.evaluate(get(input, &check.client, &http.url, None).await),
        CheckKind::Prometheus(query) => {
            query.evaluate(get(input, &check.client, &query.url, query.token.as_ref()).await)
        }
        CheckKind::Job(_) => {
            let job = job_of(attempt);
            evaluate_job(&job.name, input.get(&job).await?.as_ref())
        }
    }))
}

async fn get(input: &StrategyInput<'_>, client: &KeptClient, url: &Url, token: Option<&Secret>) -> Result<Reply> {
    let client = client.get()?;
    let mut request = client.get(url.clone());
    if let Some(token) = token {
        request = request.bearer_auth(String::from_utf8_lossy(token.expose()).trim());
    }
    let reply = request::send(input.cluster, input.namespace, &client, request.build()?);
    let late =
        |_| anyhow!("{} did not answer within {}", url.origin().ascii_serialization(), HumanDuration(PROBE_TIMEOUT));
    tokio::time::timeout(PROBE_TIMEOUT, reply).await.map_err(late)?
}
