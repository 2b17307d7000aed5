//! A stateful fake of a cluster with one app and one RouteTable, on a clock that moves only when it is told to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use orbiter_engine::plan::WaitKind;
use orbiter_kube::Discovery;
use serde_json::{Value, json};

use crate::app::{self, CheckedApp};
use crate::object::marks::TRACK_LABEL;
use crate::object::read::tests::yaml;
use crate::object::{DEPLOYMENT, Json, Object, ObjectKey, ObjectRole, Scopes};
use crate::rollout::autoscalers::Autoscalers;
use crate::rollout::check::CheckResult;
use crate::rollout::config::{RolloutConfig, switches_to};
use crate::rollout::decide::restore_routes;
use crate::rollout::edit::RolloutEdit;
use crate::rollout::objects::{AppObjects, service_of};
use crate::rollout::plan::{ObservedCleanup, ObservedRollout};
use crate::rollout::record::RolloutRecord;
use crate::rollout::route::overlay::with_split;
use crate::rollout::routing::Routing;
use crate::stage::tests::load_app;
use crate::strategy::{StrategyDecision, StrategyWait};

pub const ROUTE: &str = "route: {kind: RouteTable, name: web}";
pub const HEADER: &str = "{header: {name: testers, match: {x-canary: {exact: '1'}}}}";
pub const CHECK: &str = "{check: {http: {path: /}}}";

pub struct LoadedApp {
    pub config: Arc<RolloutConfig>,
    pub app: AppObjects,
}

/// The tree's loader asks each workload for its summary.
impl fmt::Display for CheckedApp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.image)
    }
}

impl LoadedApp {
    /// `spec` is that of the App `shop`, in flow YAML.
    pub fn load(spec: &str) -> Result<Self, String> {
        let checked = load_app::<CheckedApp>(spec, |adapt| app::read(adapt).map(Arc::new))?;
        let catalog = Discovery::default();
        let scopes = Scopes::new(&catalog, std::iter::empty());
        let mut objects =
            checked.blueprint.manifests.iter().rev().map(|it| Object::new(it, ObjectRole::Own, "ns", &scopes));
        let app = AppObjects { service: objects.next().unwrap(), deployment: objects.next().unwrap() };
        Ok(Self { config: checked.rollout.clone().unwrap(), app })
    }

    pub fn of(image: &str, rollout: &str) -> Result<Self, String> {
        Self::load(&format!("replicas: 4, runtime: {{image: {image}, port: 80}}, rollout: {{{rollout}}}"))
    }
}

pub struct Simulator {
    pub tree: LoadedApp,
    pub objects: BTreeMap<ObjectKey, Value>,
    pub route: Value,
    /// A HorizontalPodAutoscaler, or null. While it may, it shrinks a stable Deployment without traffic to one pod.
    pub autoscaler: Value,
    pub record: Value,
    pub now: Timestamp,
    /// The result of every measurement.
    pub check_result: CheckResult,
    /// Deployments whose changes do not become ready.
    pub stuck: BTreeSet<&'static str>,
    /// The copy's pods, if they can be listed.
    pub pods: Option<Vec<Value>>,
    /// What Gloo says of each change. With `PENDING` it says nothing.
    pub approval: &'static str,
    /// The app has lost its `rollout`.
    pub is_abandoned: bool,
    /// The decision of the last round.
    pub decision: StrategyDecision,
    /// Each state that `shown` went through.
    pub history: Vec<String>,
}

pub fn table() -> Value {
    yaml("{http: [{name: all, forwardTo: {destinations: [{ref: {name: shop}}]}}]}")
}

/// Applies a JSON merge patch.
fn merge(target: &mut Value, patch: &Value) {
    for (key, value) in patch.pairs() {
        match value {
            Value::Null => drop(target.take_at(&[key])),
            Value::Object(_) => merge(&mut target[key], value),
            _ => target[key] = value.clone(),
        }
    }
}

fn route_key() -> ObjectKey {
    ObjectKey::new("RouteTable.networking.gloo.solo.io", "ns", "web")
}

impl Simulator {
    pub fn new(tree: LoadedApp) -> Self {
        Self {
            tree,
            objects: BTreeMap::new(),
            route: json!({"metadata": {"generation": 1}, "spec": table()}),
            autoscaler: Value::Null,
            record: Value::Null,
            now: "2030-01-01T00:00:00Z".parse().unwrap(),
            check_result: CheckResult::Pass,
            stuck: BTreeSet::new(),
            pods: None,
            approval: "ACCEPTED",
            is_abandoned: false,
            decision: StrategyDecision::default(),
            history: Vec::new(),
        }
    }

    /// `v1` runs, and `v2` has just been committed.
    pub fn upgrading(rollout: &str) -> Self {
        let mut sim = Self::new(LoadedApp::of("v1", rollout).unwrap());
        sim.settle();
        sim.commit("v2", rollout);
        sim.history.clear();
        sim
    }

    pub fn commit(&mut self, image: &str, rollout: &str) {
        self.tree = LoadedApp::of(image, rollout).unwrap();
    }

    pub fn deployment(&mut self, name: &str) -> &mut Value {
        self.objects.get_mut(&ObjectKey::new(DEPLOYMENT, "ns", name)).unwrap()
    }

    /// What it would take for the app to go now.
    pub fn leave(&self) -> (Vec<RolloutEdit>, Option<StrategyWait>) {
        restore_routes(&self.observe().routing)
    }

    fn observe(&self) -> ObservedRollout {
        let (config, app, now) = (self.tree.config.clone(), self.tree.app.clone(), self.now);
        let record = RolloutRecord::read(&self.record);
        let copy = record.attempt.as_ref().map_or(app.copy_key(config.style.track()), |it| it.copy.clone());
        let route = if self.is_abandoned { None } else { config.route.as_ref() };
        let routing = Routing {
            app: service_of(&app.deployment.key),
            copy: copy.name.clone(),
            rules: route.map(|it| it.rules.clone()).unwrap_or_default(),
            routes: [(route_key(), self.route.clone())].into(),
            selected: route.map(|_| Ok([route_key()].into())),
            service: self.objects.get(&app.service.key).cloned(),
            switches_to: if self.is_abandoned { None } else { switches_to(&copy) },
            autoscalers: Autoscalers::of("shop", record.attempt.iter().map(|_| self.autoscaler.clone()).collect()),
        };
        let measured =
            record.attempt.as_ref().and_then(|it| config.due_check(it, now)).map(|_| self.check_result.clone());
        let (stable, copy) = (self.objects.get(&app.deployment.key).cloned(), self.objects.get(&copy).cloned());
        ObservedRollout {
            config,
            app,
            record,
            now,
            stable,
            copy,
            pods: self.pods.clone(),
            taken: None,
            routing,
            measured,
        }
    }

    /// One round, of whose three writes (record, routes, objects) only the first `writes` are done.
    pub fn round(&mut self, writes: usize) {
        let observed = self.observe();
        let declared = vec![observed.app.deployment.clone(), observed.app.service.clone()];
        let (decision, edits) = if self.is_abandoned {
            let (record, stable, copy) = (observed.record.clone(), observed.stable.clone(), observed.copy.clone());
            ObservedCleanup { record, now: self.now, routing: None, stable, copy }.abandon(&observed.routing, declared)
        } else {
            observed.decide_app()
        };
        self.record = decision.state.clone();
        if writes > 1 {
            edits.into_iter().for_each(|edit| self.edit(&observed.routing.app, edit));
        }
        if writes > 2 {
            self.objects
                .retain(|key, _| decision.retained.contains(key) || decision.objects.iter().any(|it| it.key == *key));
            for object in &decision.objects {
                let live = self.objects.entry(object.key.clone()).or_default();
                let (status, mut body) = (live["status"].clone(), Value::clone(&object.body));
                if object.key.kind == DEPLOYMENT && body["spec"]["replicas"].is_null() {
                    body["spec"]["replicas"] = live["spec"]["replicas"].as_u64().unwrap_or(1).into();
                }
                let generation =
                    live["metadata"]["generation"].as_u64().unwrap_or(0) + u64::from(live["spec"] != body["spec"]);
                (body["status"], body["metadata"]["generation"]) = (status, generation.into());
                *live = body;
            }
        }
        self.decision = decision;
        let shown = self.shown();
        if self.history.last() != Some(&shown) {
            self.history.push(shown);
        }
        self.run_controllers();
    }

    fn edit(&mut self, app: &ObjectKey, edit: RolloutEdit) {
        match edit {
            RolloutEdit::Route(key, split) => {
                let generation = self.route["metadata"]["generation"].as_u64().unwrap();
                self.route = with_split(&key, &self.route, app, split.as_ref()).unwrap();
                self.route["metadata"]["generation"] = (generation + 1).into();
            }
            RolloutEdit::Service(it) => self.objects.get_mut(app).unwrap()["spec"]["selector"][TRACK_LABEL] = it.into(),
            RolloutEdit::Patch { key, patch, .. } if key.kind == DEPLOYMENT => {
                merge(self.deployment(&key.name), &patch)
            }
            RolloutEdit::Patch { patch, .. } => merge(&mut self.autoscaler, &patch),
        }
    }

    fn run_controllers(&mut self) {
        let may_shrink = self.autoscaler["spec"]["behavior"]["scaleDown"]["selectPolicy"] != "Disabled";
        if self.autoscaler.is_object() && may_shrink && self.shown().contains("100%") {
            self.deployment("shop")["spec"]["replicas"] = 1.into();
        }
        let deployments = self.objects.iter_mut().filter(|(key, _)| key.kind == DEPLOYMENT);
        for (_, live) in deployments.filter(|(key, _)| !self.stuck.contains(&*key.name)) {
            let (pods, generation) = (&live["spec"]["replicas"], &live["metadata"]["generation"]);
            live["status"] = json!({"observedGeneration": generation, "replicas": pods, "updatedReplicas": pods, "availableReplicas": pods});
        }
        if self.approval != "PENDING" {
            let state = json!({"observedGeneration": self.route["metadata"]["generation"], "approval": self.approval});
            self.route["status"] = json!({"common": {"State": state}});
        }
    }

    /// Runs rounds until nothing changes, and returns what the rollout then waits for.
    pub fn settle(&mut self) -> String {
        for _ in 0..100 {
            let before = (self.record.clone(), self.objects.clone(), self.route.clone());
            self.round(3);
            if before == (self.record.clone(), self.objects.clone(), self.route.clone()) {
                return self.decision.wait.as_ref().map(|wait| wait.text.clone()).unwrap_or_default();
            }
        }
        panic!("it does not come to rest: {:#}", self.record);
    }

    pub fn after(&mut self, seconds: u64) -> String {
        self.now += Duration::from_secs(seconds);
        self.settle()
    }

    /// Lets time pass for as long as that is expected to help.
    pub fn finish(&mut self) -> String {
        let mut waits = (0..200).map(|round| (self.after(round.min(1) * 30), self.decision.wait.clone()));
        waits.find(|(_, wait)| wait.as_ref().is_none_or(|it| it.wait_kind != WaitKind::Soon)).expect("an end").0
    }

    /// The Deployments' images and pods, then where the traffic is: `v1*4 v2*1 10% testers`.
    pub fn shown(&self) -> String {
        let deployments = self.objects.iter().filter(|(key, _)| key.kind == DEPLOYMENT);
        let image = |live: &Value| live["spec"]["template"]["spec"]["containers"][0]["image"].text().to_owned();
        let mut words: Vec<_> =
            deployments.map(|(_, live)| format!("{}*{}", image(live), live["spec"]["replicas"])).collect();
        let rules = self.route["spec"]["http"].items();
        let copies = rules.iter().filter_map(|rule| rule["forwardTo"]["destinations"].get(1));
        words.extend(copies.map(|copy| format!("{}%", copy["weight"])));
        words.extend(rules.iter().filter_map(|rule| rule["name"].text().split('-').nth(2)).map(str::to_owned));
        let track = self.objects.get(&self.tree.app.service.key).map(|it| it["spec"]["selector"][TRACK_LABEL].text());
        if track.is_some_and(|track| track != "stable") {
            words.push("switched".to_owned());
        }
        words.join(" ")
    }
}
