//! Reads what a rollout depends on, and takes the measurement that is due.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use orbiter_engine::secret::Secret;
use orbiter_engine::span::Span;
use serde_json::Value;
use url::Url;

use super::check::{Probe, Verdict, judge_job};
use super::note::Attempt;
use super::objects::{App, job_of, service_of};
use super::plan::{Seen, due};
use super::route::{Choice, Selector};
use super::routing::Routing;
use super::strategy::{Strategy, switches_to};
use crate::object::{Json, Key, marks};
use crate::pilot::Sight;
use crate::reach::{self, Reply};

/// The other workloads of the cluster wait for the answer too.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn observe(
    sight: &Sight<'_>,
    strategy: &Strategy,
    app: &App,
    attempt: Option<&Attempt>,
) -> anyhow::Result<Seen> {
    let key = &app.deployment.key;
    let copy = attempt.map_or_else(|| app.copy_key(strategy.style.track()), |attempt| attempt.copy.clone());
    let copy_service = service_of(&copy);
    let (stable, live_copy, live_service, mut routing, verdict) = futures::try_join!(
        sight.get(key),
        sight.get(&copy),
        sight.get(&copy_service),
        routing(sight, key, &copy, attempt),
        measure(sight, strategy, attempt),
    )?;
    if let Some(selector) = &strategy.route {
        routing.rules = selector.rules.clone();
        let found = select(sight, selector).await?;
        routing.selected = Some(found.as_ref().map(|routes| routes.keys().cloned().collect()).map_err(String::clone));
        routing.routes.extend(found.unwrap_or_default());
    }
    let taken = [(&copy, &live_copy), (&copy_service, &live_service)]
        .into_iter()
        .find(|(_, live)| live.as_ref().is_some_and(|it| it.annotation(marks::APPLIED).is_none()))
        .map(|(key, _)| key.clone());
    Ok(Seen { stable, copy: live_copy, taken, routing, verdict })
}

/// The app's Service and the routes of the attempt, with none selected.
pub async fn routing(sight: &Sight<'_>, app: &Key, copy: &Key, attempt: Option<&Attempt>) -> anyhow::Result<Routing> {
    let (app, mut routes) = (service_of(app), BTreeMap::new());
    for key in attempt.iter().flat_map(|attempt| &attempt.routes).collect::<Vec<_>>() {
        if is_served(sight, &key.kind)? {
            routes.extend(sight.get(key).await?.map(|route| (key.clone(), route)));
        }
    }
    let service = sight.get(&app).await?.filter(|service| marks::is_ours(service, sight.orb));
    Ok(Routing {
        app,
        copy: copy.name.clone(),
        rules: Default::default(),
        routes,
        selected: None,
        service,
        switches_to: switches_to(copy),
    })
}

fn is_served(sight: &Sight<'_>, kind: &str) -> anyhow::Result<bool> {
    ensure!(!sight.catalog.is_stale(kind), "the server of {kind} does not answer; check the cluster");
    Ok(!sight.catalog.versions(kind).is_empty())
}

/// The inner error says why there is no route to use.
async fn select(sight: &Sight<'_>, selector: &Selector) -> anyhow::Result<Result<BTreeMap<Key, Value>, String>> {
    let (kind, namespace) = (selector.kind.router().kind(), selector.namespace.as_deref().unwrap_or(sight.namespace));
    if !is_served(sight, kind)? {
        return Ok(Err(format!("the cluster serves no {kind}; add its definition")));
    }
    let found = match &selector.choice {
        Choice::Name(name) => sight.get(&Key::new(kind, namespace, name)).await?.into_iter().collect(),
        Choice::Labels(labels) => sight.list(kind, namespace, labels).await?,
    };
    let routes: BTreeMap<_, _> = found.into_iter().map(|route| (Key::listed(kind, &route), route)).collect();
    Ok(match routes.iter().find_map(|(key, route)| Some((key, marks::other_owner(route, sight.orb)?))) {
        Some((key, owner)) => Err(format!("{key} belongs to another orb (id {owner}); choose another route")),
        None if routes.is_empty() => {
            Err(format!("there is no {}; add it, or correct `rollout.route`", selector.describe(sight.namespace)))
        }
        None => Ok(routes),
    })
}

async fn measure(sight: &Sight<'_>, strategy: &Strategy, attempt: Option<&Attempt>) -> anyhow::Result<Option<Verdict>> {
    let Some((attempt, check)) = attempt.and_then(|it| Some((it, due(strategy, it, sight.now)?))) else {
        return Ok(None);
    };
    Ok(Some(match &check.probe {
        Probe::Http(http) => http.judge(get(sight, &http.url, None).await),
        Probe::Prometheus(query) => query.judge(get(sight, &query.url, query.token.as_ref()).await),
        Probe::Job(_) => {
            let job = job_of(attempt);
            judge_job(&job.name, sight.get(&job).await?.as_ref())
        }
    }))
}

async fn get(sight: &Sight<'_>, url: &Url, token: Option<&Secret>) -> anyhow::Result<Reply> {
    let client = reach::client().build()?;
    let mut request = client.get(url.clone());
    if let Some(token) = token {
        request = request.bearer_auth(String::from_utf8_lossy(token.expose()).trim());
    }
    let reply = reach::send(sight.cluster, sight.namespace, &client, request.build()?);
    let late = |_| anyhow!("{} did not answer within {}", url.origin().ascii_serialization(), Span(PROBE_TIMEOUT));
    tokio::time::timeout(PROBE_TIMEOUT, reply).await.map_err(late)?
}
