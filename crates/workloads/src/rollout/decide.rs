//! What a rollout's record means for the cluster: its objects, the edits of its routes, and its messages. No I/O.

use std::collections::BTreeSet;

use jiff::Timestamp;
use orbiter_engine::plan::Action;
use orbiter_kube::Discovery;
use serde_json::{Value, json};

use super::check::CheckKind;
use super::cleanup::scale_back;
use super::config::DEADLINE;
use super::edit::RolloutEdit;
use super::objects::{AppObjects, job_of, service_of};
use super::plan::{ObservedCleanup, ObservedRollout, Transition, unwind};
use super::reason::RolloutWait;
use super::record::{RolloutAttempt, RolloutPhase, RolloutRecord};
use super::route::{CanaryTraffic, write};
use super::routing::Routing;
use super::{autoscalers, ports};
use crate::object::marks::{self, MANAGER, TRACK_LABEL};
use crate::object::references::configuration_of;
use crate::object::{Json, Object, ObjectKey};
use crate::strategy::{ObservedStrategy, ObservedTeardown, StrategyAction, StrategyDecision, StrategyWait};
use crate::strategy::{Teardown, address};

impl ObservedStrategy for ObservedRollout {
    fn decide(&self, mut declared: Vec<Object>, catalog: &Discovery) -> anyhow::Result<StrategyDecision> {
        let (mut decision, edits) = self.decide_app();
        declared.retain(|object| object.key != self.app.deployment.key && object.key != self.app.service.key);
        decision.objects.extend(declared);
        Ok(StrategyDecision { actions: actions(&self.routing, edits, catalog)?, ..decision })
    }
}

impl ObservedRollout {
    /// The decision lacks the app's Secrets, and the actions that make the edits.
    pub fn decide_app(&self) -> (StrategyDecision, Vec<RolloutEdit>) {
        let (routing, track) = (&self.routing, self.config.style.track());
        let mut record = RolloutRecord { app: Some(self.app.deployment.key.clone()), ..self.record.clone() };
        let next = self.advance(&mut record);
        let mut decision = decision_of(&next, &record, self.in_use(&record));
        let app = &self.with_former_ports(&record, &mut decision.notices);
        let traffic = record.attempt.as_ref().map_or(CanaryTraffic::NONE, |attempt| self.traffic(attempt));
        let target = app.revision();
        let promoted = record.attempt.as_ref().filter(|attempt| attempt.phase == RolloutPhase::Promoting);
        let stable = promoted.map(|attempt| &attempt.revision).or(record.stable.as_ref()).unwrap_or(&target);
        decision.objects = vec![app.stable(stable), app.service(routing.track(&traffic))];

        let copies = |replicas| [app.copy(track, replicas), app.copy_service(track)];
        match &record.attempt {
            Some(attempt) => {
                if let RolloutPhase::Trial(_) = attempt.phase {
                    decision.objects.extend(copies(attempt.replicas).into_iter().chain(self.job(attempt)));
                } else if attempt.copy == self.copy_key() {
                    decision.objects.push(app.copy_service(track));
                }
                decision.progress = Some(format!("{}, {}", self.describe(&record, attempt), routing.current()));
            }
            None if next == Transition::Start => {
                let first = self.config.replicas(0, self.full_replicas());
                decision.objects.extend(copies(first));
                let whole = app.copy(track, first.max(self.full_replicas()));
                decision.later_stages = vec![vec![whole.clone()], vec![whole, app.stable(&target)]];
                decision.progress = Some(format!("revision {} is next, {}", target.id, routing.current()));
            }
            None if next == Transition::Idle => {
                decision.notices.extend(self.obstacle().map(|cause| format!("no rollout could start: {cause}")));
            }
            None if stable.id != target.id => {
                decision.progress = Some(format!("still at revision {}, {}", stable.id, routing.current()));
            }
            None => {}
        }
        let mut edits = routing.edits(&traffic);
        edits.extend(autoscaler_edits(routing, &record, self.now));
        edits.extend(record.attempt.as_ref().and_then(|attempt| self.resize(attempt)));
        (decision, edits)
    }

    /// The app's Service keeps a port that the tree has dropped until the rollout has ended and no route leads to it.
    fn with_former_ports(&self, record: &RolloutRecord, notices: &mut Vec<String>) -> AppObjects {
        let (declared, Some(live)) = (&self.app.service, &self.routing.service) else { return self.app.clone() };
        let mut kept = ports::former(&declared.body, live);
        if record.attempt.is_none() && record.stable.as_ref().is_none_or(|it| it.id == self.app.revision().id) {
            kept.retain(|port| self.routing.user_of_port(*port).is_some());
            for (port, route) in kept.iter().filter_map(|port| Some((port, self.routing.user_of_port(*port)?))) {
                let advice = format!("change the route, or set `service.port: {port}`");
                notices.push(format!("the former port {port} stays while {route} leads to it; {advice}"));
            }
        }
        let service = declared.with_body(ports::with_kept(&declared.body, live, &kept));
        AppObjects { service, deployment: self.app.deployment.clone() }
    }

    /// Gives the stable Deployment its size again, before the traffic returns to it.
    fn resize(&self, attempt: &RolloutAttempt) -> Option<RolloutEdit> {
        let is_due =
            matches!(attempt.phase, RolloutPhase::Promoting | RolloutPhase::Restoring | RolloutPhase::Resizing);
        let size = self.lost_size(attempt).filter(|_| is_due && !self.stable.as_ref().is_some_and(marks::is_paused))?;
        Some(scale_back(self.app.deployment.key.clone(), size))
    }

    /// The copy, the configuration of the revisions that run, and a failed Job, which stays for its logs.
    fn in_use(&self, record: &RolloutRecord) -> BTreeSet<ObjectKey> {
        let running = record.stable.iter().chain(record.attempt.as_ref().map(|attempt| &attempt.revision));
        let configuration = running.flat_map(|it| configuration_of(&it.template, &self.app.deployment.key.namespace));
        let job = record.failure.as_ref().and_then(|failure| failure.job.clone());
        configuration.chain(job).chain(copy_objects(record)).collect()
    }

    fn job(&self, attempt: &RolloutAttempt) -> Option<Object> {
        let (check, _) = self.config.current_check(attempt)?;
        let CheckKind::Job(pod) = &check.kind else { return None };
        Some(self.app.job(job_of(attempt), pod, check.failures))
    }

    fn describe(&self, record: &RolloutRecord, attempt: &RolloutAttempt) -> String {
        let id = &attempt.revision.id;
        let phase = match &attempt.phase {
            RolloutPhase::Trial(trial) => {
                return format!("revision {id} at {}", self.config.name_of(self.config.position(trial).unwrap_or(0)));
            }
            RolloutPhase::Promoting => "is being promoted",
            _ if record.stable.as_ref().is_some_and(|stable| stable.id == *id) => "is promoted",
            _ if record.failure.is_some() => "has failed",
            _ => "is withdrawn",
        };
        format!("revision {id} {phase}")
    }
}

impl ObservedStrategy for ObservedCleanup {
    fn decide(&self, objects: Vec<Object>, catalog: &Discovery) -> anyhow::Result<StrategyDecision> {
        let Some(routing) = &self.routing else { return Ok(StrategyDecision { objects, ..Default::default() }) };
        let (decision, edits) = self.abandon(routing, objects);
        Ok(StrategyDecision { actions: actions(routing, edits, catalog)?, ..decision })
    }
}

impl ObservedCleanup {
    /// The decision lacks the actions that make the edits.
    pub fn abandon(&self, routing: &Routing, mut objects: Vec<Object>) -> (StrategyDecision, Vec<RolloutEdit>) {
        let mut record = self.record.clone();
        let (next, mut edits) = match self.await_stable(&mut record, routing, &objects) {
            Some((next, resize)) => {
                // The declared Service selects the stable pods, which would end a blue-green switch.
                if let Some(track) = routing.live_track()
                    && let Some(service) = objects.iter_mut().find(|object| object.key == routing.app)
                {
                    let mut body = Value::clone(&service.body);
                    body.put(&["spec", "selector", TRACK_LABEL], track);
                    *service = service.with_body(body);
                }
                (next, Vec::from_iter(resize))
            }
            None => (unwind(&mut record, routing, DEADLINE, self.now), routing.edits(&CanaryTraffic::NONE)),
        };
        edits.extend(autoscaler_edits(routing, &record, self.now));
        (StrategyDecision { objects, ..decision_of(&next, &record, copy_objects(&record)) }, edits)
    }
}

/// The routes outlive the app, so its objects stay until the routes are as their owners wrote them.
impl ObservedTeardown for ObservedCleanup {
    fn decide(&self, catalog: &Discovery) -> anyhow::Result<Teardown> {
        let Some(routing) = &self.routing else { return Ok(Teardown::default()) };
        let (edits, wait) = restore_routes(routing);
        let holds_objects = !edits.is_empty() || wait.is_some();
        Ok(Teardown { holds_objects, actions: actions(routing, edits, catalog)?, wait })
    }
}

pub fn restore_routes(routing: &Routing) -> (Vec<RolloutEdit>, Option<StrategyWait>) {
    let mut edits = routing.edits(&CanaryTraffic::NONE);
    edits.extend(routing.autoscalers.resume());
    let paused = if edits.is_empty() { routing.unwritten(&CanaryTraffic::NONE) } else { None };
    (edits, paused.map(|cause| StrategyWait::of(&RolloutWait::Paused(cause))))
}

fn autoscaler_edits(routing: &Routing, record: &RolloutRecord, now: Timestamp) -> Vec<RolloutEdit> {
    if record.attempt.as_ref().is_some_and(|attempt| attempt.idles_stable(now)) {
        routing.autoscalers.suspend()
    } else {
        routing.autoscalers.resume()
    }
}

fn copy_objects(record: &RolloutRecord) -> BTreeSet<ObjectKey> {
    record.attempt.iter().flat_map(|attempt| [attempt.copy.clone(), service_of(&attempt.copy)]).collect()
}

fn decision_of(next: &Transition, record: &RolloutRecord, retained: BTreeSet<ObjectKey>) -> StrategyDecision {
    let state = serde_json::to_value(record).unwrap_or_default();
    let mut decision = StrategyDecision { state, retained, ..StrategyDecision::default() };
    match next {
        Transition::Changed(text) => decision.state_change = Some(text.clone()),
        Transition::Wait(reason) => decision.wait = Some(StrategyWait::of(reason)),
        Transition::Idle | Transition::Start => {}
    }
    decision
}

fn actions(routing: &Routing, edits: Vec<RolloutEdit>, catalog: &Discovery) -> anyhow::Result<Vec<StrategyAction>> {
    edits.into_iter().map(|edit| action(routing.app.clone(), edit, catalog)).collect()
}

fn action(app: ObjectKey, edit: RolloutEdit, catalog: &Discovery) -> anyhow::Result<StrategyAction> {
    Ok(match edit {
        RolloutEdit::Route(key, split) => {
            let traffic = split.as_ref().map(|split| split.traffic.clone()).unwrap_or_default();
            let address = address(&key, catalog)?;
            StrategyAction::new(Action::safe(format!("set {key} to {traffic}")), move |cluster| {
                let (key, address, app, split) = (key.clone(), address.clone(), app.clone(), split.clone());
                async move { write::set_split(&cluster, (&key, &address), &app, split.as_ref()).await }
            })
        }
        RolloutEdit::Patch { key, text, patch } => {
            let address = address(&key, catalog)?;
            StrategyAction::new(Action::safe(text), move |cluster| {
                let (address, patch) = (address.clone(), patch.clone());
                async move { cluster.patch(&address, autoscalers::MANAGER, &patch).await }
            })
        }
        // The Service is among the workload's objects too, but those may be held back.
        RolloutEdit::Service(track) => {
            let address = address(&app, catalog)?;
            StrategyAction::new(Action::safe(format!("switch {app} to the {track} pods")), move |cluster| {
                let (address, patch) = (address.clone(), json!({"spec": {"selector": {TRACK_LABEL: track}}}));
                async move { cluster.patch(&address, MANAGER, &patch).await }
            })
        }
    })
}
