//! Where an app's traffic goes now, and what it would take to send it elsewhere. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::autoscalers::Autoscalers;
use super::edit::RolloutEdit;
use super::route::overlay::RouteMismatch::NoRule;
use super::route::overlay::{self, RouteMismatch};
use super::route::{CanaryTraffic, RouteStatus, ShiftedRules, Split, router, write};
use crate::object::marks::{STABLE, TRACK_LABEL};
use crate::object::{ObjectKey, marks};

pub struct Routing {
    /// The app's Service.
    pub app: ObjectKey,
    /// The name of the copy's Service.
    pub copy: String,
    pub rules: ShiftedRules,
    /// The routes that the spec selects, and those that the attempt may have edited.
    pub routes: BTreeMap<ObjectKey, Value>,
    /// None if the spec names no route, and an error if there is none that it selects.
    pub selected: Option<Result<BTreeSet<ObjectKey>, String>>,
    /// The app's live Service.
    pub service: Option<Value>,
    /// The copy's track, if the Service itself is switched over.
    pub switches_to: Option<&'static str>,
    /// Read only during an attempt.
    pub autoscalers: Autoscalers,
}

impl Routing {
    fn split(&self, traffic: &CanaryTraffic) -> Split {
        Split { to: self.copy.clone(), rules: self.rules.clone(), traffic: traffic.clone() }
    }

    fn mismatch(&self, key: &ObjectKey, traffic: &CanaryTraffic) -> Option<RouteMismatch> {
        overlay::with_split(key, self.routes.get(key)?, &self.app, Some(&self.split(traffic))).err()
    }

    /// The selected routes that lead to the app.
    pub fn targets(&self) -> BTreeSet<ObjectKey> {
        let has_rule = |key: &&ObjectKey| !matches!(self.mismatch(key, &CanaryTraffic::NONE), Some(NoRule(_)));
        self.selected.iter().flatten().flatten().filter(has_rule).cloned().collect()
    }

    /// Why the routes cannot carry this traffic, worded "cause; next step".
    pub fn obstacle(&self, traffic: &CanaryTraffic) -> Option<String> {
        let selected = match self.selected.as_ref()? {
            Ok(selected) => selected,
            Err(cause) => return Some(cause.clone()),
        };
        let targets = self.targets();
        let mut needed = if targets.is_empty() { selected.iter() } else { targets.iter() };
        needed.find_map(|key| Some(format!("{key} {}", self.mismatch(key, traffic)?)))
    }

    /// A route that leads to this port of the app's Service.
    pub fn user_of_port(&self, port: u64) -> Option<&ObjectKey> {
        self.routes.iter().find(|(key, route)| overlay::leads_to(key, route, &self.app, port)).map(|(key, _)| key)
    }

    pub fn track(&self, traffic: &CanaryTraffic) -> &'static str {
        if traffic.weight == 100 { self.switches_to.unwrap_or(STABLE) } else { STABLE }
    }

    pub fn live_track(&self) -> Option<&str> {
        self.service.as_ref()?["spec"]["selector"][TRACK_LABEL].as_str()
    }

    fn differences(&self, traffic: &CanaryTraffic) -> Vec<RolloutEdit> {
        let targets = self.targets();
        let mut edits = Vec::new();
        for (key, live) in &self.routes {
            let split = (*traffic != CanaryTraffic::NONE && targets.contains(key)).then(|| self.split(traffic));
            let is_involved = split.is_some() || overlay::splits(live).contains_key(&self.app);
            let differs = |desired: Value| write::patch(key, &desired) != write::patch(key, live);
            if is_involved && overlay::with_split(key, live, &self.app, split.as_ref()).is_ok_and(differs) {
                edits.push(RolloutEdit::Route(key.clone(), split));
            }
        }
        let track = self.track(traffic);
        if self.live_track().is_some_and(|live| live != track) {
            edits.push(RolloutEdit::Service(track));
        }
        edits
    }

    fn is_paused(&self, edit: &RolloutEdit) -> bool {
        let live = if let RolloutEdit::Route(key, _) = edit { self.routes.get(key) } else { self.service.as_ref() };
        live.is_some_and(marks::is_paused)
    }

    pub fn edits(&self, traffic: &CanaryTraffic) -> Vec<RolloutEdit> {
        self.differences(traffic).into_iter().filter(|edit| !self.is_paused(edit)).collect()
    }

    /// Why the live routes and Service do not specify this traffic, if they do not.
    pub fn unwritten(&self, traffic: &CanaryTraffic) -> Option<String> {
        let edit = self.differences(traffic).into_iter().next()?;
        let key = if let RolloutEdit::Route(key, _) = &edit { key } else { &self.app };
        Some(if self.is_paused(&edit) {
            format!("{key} is paused by its orbiter/paused annotation")
        } else {
            format!("{key} is not at {traffic} yet")
        })
    }

    /// Whether this traffic is written, and the controllers of `routes` have taken it.
    pub fn status(&self, traffic: &CanaryTraffic, routes: &BTreeSet<ObjectKey>) -> RouteStatus {
        let of_route = |key: &ObjectKey| {
            Some(match router(&key.kind)?.status(self.routes.get(key)?) {
                RouteStatus::InForce => RouteStatus::InForce,
                RouteStatus::Pending(cause) => RouteStatus::Pending(format!("{key} {cause}")),
                RouteStatus::Refused(cause) => RouteStatus::Refused(format!("{key} {}", cause.trim_end())),
            })
        };
        let taken = || routes.iter().filter_map(of_route).max().unwrap_or(RouteStatus::InForce);
        self.unwritten(traffic).map_or_else(taken, RouteStatus::Pending)
    }

    /// The traffic that the live routes and Service specify.
    pub fn current(&self) -> CanaryTraffic {
        let on_route = self.routes.values().find_map(|route| overlay::splits(route).remove(&self.app));
        let on_service = self.live_track().filter(|track| *track != STABLE).map(|_| CanaryTraffic::ALL);
        on_service.or(on_route.map(|split| split.traffic)).unwrap_or_default()
    }
}
