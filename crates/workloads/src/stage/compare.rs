//! Compares one workload's objects with the live ones: which differ, and whether they are ready. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::kind::Env;
use orbiter_engine::plan::Action;
use serde_json::Value;

use super::drift::Drift;
use super::live::LiveObjects;
use super::render::release_of;
use super::restart;
use crate::blueprint::HelmRelease;
use crate::declared::WorkloadEntry;
use crate::error::{ErrorKind, WorkloadError, WorkloadResult};
use crate::helm::apply_method::{ApplyMethod, was_client_side};
use crate::helm::observe::Releases;
use crate::helm::plan::{BETWEEN_REPAIRS, ReleaseDecision, ReleaseId, ReleaseProgress};
use crate::helm::program::inputs;
use crate::object::health::{ObjectHealth, baseline, has_stopped, health};
use crate::object::{Json, Object, ObjectKey, ObjectRole, fields, managers, marks, owners, uid};
use crate::strategy::StrategyDecision;
use crate::time::after;

/// The subject under which the engine stores a workload's [`HealthBaselines`].
pub const READY: &str = "ready";

/// By UID, the [`baseline`] of each object that can stop working.
pub type HealthBaselines = BTreeMap<String, u64>;

#[derive(Clone)]
pub struct WorkloadState {
    pub entry: WorkloadEntry,
    pub items: Vec<ObjectState>,
    /// The worst health among the objects. It is `Ready` if the workload does not wait.
    pub health: ObjectHealth,
    /// Whether an object is not ready, other than a gateway or a route, whose controller or back end may be a dependent.
    pub holds_dependents: bool,
    pub baselines: HealthBaselines,
    /// The health of the first object that was ready once and has stopped working.
    pub outage: Option<ObjectHealth>,
    pub release: Option<ReleaseState>,
    /// Why some objects could not be read. The others are applied all the same, since they may be the repair.
    pub unreadable: Option<String>,
    /// The paused objects that differ from their manifests. Set by `assess`.
    pub held: Vec<ObjectKey>,
    /// What the workload's strategy has decided. Its objects are moved to `items`.
    pub decision: Option<StrategyDecision>,
    /// What is left as it is, although it differs from the tree.
    pub notices: Vec<String>,
}

#[derive(Clone)]
pub struct ReleaseState {
    pub id: ReleaseId,
    pub release: Arc<HelmRelease>,
    /// The digest of the tree's chart and values.
    pub inputs: String,
    /// Whether the release runs with `inputs` and has not drifted.
    pub is_current: bool,
    /// The first live object that differs from a release which runs with `inputs`.
    pub drift: Option<String>,
    /// The fields that are left to a controller.
    pub ceded: Vec<String>,
    /// Set by `assess`.
    pub notices: Vec<String>,
    /// Whether the release has definitions whose chart could not be had, so that they were not compared.
    pub lacks_definitions: bool,
    /// Set by `assess`.
    pub next: ReleaseDecision,
}

impl ReleaseState {
    pub fn add_drift(&mut self, drift: &ChartDrift) {
        self.drift = self.drift.take().or_else(|| drift.repairable.first().cloned());
        self.ceded.extend_from_slice(&drift.ceded);
    }
}

/// How a live object differs from its release.
pub struct ChartDrift {
    repairable: Vec<String>,
    /// The fields that are left to a controller.
    ceded: Vec<String>,
    /// What a repair sends, which spares those fields.
    body: Value,
}

#[derive(Clone)]
pub struct ObjectState {
    pub object: Object,
    /// The objects of a chart get theirs from `assess`, and only if the release is to be upgraded.
    pub change: Option<ObjectChange>,
    /// Whether the live object bears the marks of another orb or tool.
    pub is_foreign: bool,
}

#[derive(Clone)]
pub struct ObjectChange {
    pub action: Action,
    pub replaces_pods: bool,
}

impl WorkloadState {
    pub fn name(&self) -> &str {
        self.entry.path.name()
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.items.iter().map(|item| &item.object)
    }

    pub fn changes(&self) -> impl Iterator<Item = (&Object, &ObjectChange)> {
        self.items.iter().filter_map(|item| Some((&item.object, item.change.as_ref()?)))
    }

    /// The objects that a plan could apply: those that differ, and all of a chart whose release is not current.
    pub fn outdated(&self) -> impl Iterator<Item = &Object> {
        let is_outdated = move |item: &&ObjectState| match &self.release {
            Some(release) if item.object.role != ObjectRole::Own => !release.is_current,
            _ => item.change.is_some(),
        };
        self.items.iter().filter(is_outdated).map(|item| &item.object)
    }

    pub fn upgrades(&self) -> bool {
        self.release.as_ref().is_some_and(|release| matches!(release.next, ReleaseDecision::Upgrade(_)))
    }

    pub fn has_changes(&self) -> bool {
        self.upgrades() || self.changes().next().is_some()
    }

    /// Whether the cluster has all of the workload, ready or not.
    pub fn is_applied(&self) -> bool {
        !self.has_changes()
            && self.unreadable.is_none()
            && self.release.as_ref().is_none_or(|release| release.next == ReleaseDecision::Nothing)
    }
}

pub struct Comparer<'a> {
    pub env: &'a Env,
    pub live: &'a LiveObjects,
    pub releases: &'a Releases,
}

impl Comparer<'_> {
    pub fn compare(&self, entry: &WorkloadEntry, mut objects: Vec<Object>) -> WorkloadResult<WorkloadState> {
        let (waits, orb) = (entry.adapted.blueprint.wait, &self.env.owner.id);
        restart::stamp(&mut objects, self.live, self.env.now);
        let (mut items, mut health) = (Vec::with_capacity(objects.len()), ObjectHealth::Ready);
        let mut holds_dependents = false;
        let was_ready: HealthBaselines = self.env.stored.trials.last_good(&entry.path, READY).unwrap_or_default();
        let (mut baselines, mut outage, mut unreadable) = (HealthBaselines::new(), None, None);
        let mut notices = Vec::new();
        for object in objects {
            let (key, live) = (&object.key, self.live.peek(&object.key));
            let live = live.as_deref();
            if let Some(cause) = self.live.unknown.get(&key.kind) {
                let message = format!("cannot read {key}: {cause}; check the cluster and the kubeconfig's rights");
                // The other objects of a chart can be repaired, but Helm cannot upgrade what it cannot read.
                let may_go_on = match object.role {
                    ObjectRole::Own => entry.adapted.strategy.is_none(),
                    ObjectRole::Chart => self.is_settled_release(entry),
                    ObjectRole::Hook | ObjectRole::Definition => false,
                };
                if !may_go_on {
                    return Err(ErrorKind::Other.with(message));
                }
                unreadable.get_or_insert(message);
                items.push(ObjectState { object, change: None, is_foreign: false });
                continue;
            }
            let other_orb = live.and_then(|live| marks::other_owner(live, orb));
            if !entry.flags.adopt
                && let Some(owner) = other_orb
            {
                return Err(of_other_orb(&key.to_string(), owner, "remove it from this tree"));
            }
            if waits
                && object.role != ObjectRole::Hook
                && let Some(live) = live
            {
                let own = health_of(key, live, self.live.unserved.get(key));
                if own == ObjectHealth::Ready {
                    baselines.extend(baseline(&key.kind, &object.body, live).map(|it| (uid(live).to_owned(), it)));
                } else if let Some(&baseline) = was_ready.get(uid(live)) {
                    baselines.insert(uid(live).to_owned(), baseline);
                    if has_stopped(&key.kind, live, baseline, self.env.now) {
                        outage.get_or_insert_with(|| own.clone());
                    }
                }
                holds_dependents |= own != ObjectHealth::Ready && !routes_traffic(key);
                health = health.max(own);
            }
            let is_foreign = other_orb.is_some() || live.is_some_and(|it| owners::tool(it, &object.body).is_some());
            let change = self.own_change(&object, live, &mut notices);
            items.push(ObjectState { object, change, is_foreign });
        }
        let (release, entry) = (self.release(entry, &items)?, entry.clone());
        Ok(WorkloadState {
            entry,
            items,
            health,
            holds_dependents,
            baselines,
            outage,
            unreadable,
            release,
            held: Vec::new(),
            decision: None,
            notices,
        })
    }

    /// Whether the workload's release has become ready with the tree's chart and values.
    fn is_settled_release(&self, entry: &WorkloadEntry) -> bool {
        let Some((id, release)) = release_of(&entry.adapted.blueprint) else { return false };
        self.releases[&id].as_ref().is_ok_and(|it| it.progress.is_settled(&inputs(release), &it.history))
    }

    fn own_change(&self, object: &Object, live: Option<&Value>, notices: &mut Vec<String>) -> Option<ObjectChange> {
        let verb = match live {
            _ if object.role != ObjectRole::Own => return None,
            None => "create",
            Some(live) if !marks::is_ours(live, &self.env.owner.id) => "take over",
            Some(live) if live.annotation(marks::APPLIED) != Some(&marks::applied(object)) => "update",
            Some(live) => {
                let drift = Drift::of(&object.body, live);
                for (paths, who) in [(&drift.ceded, "a controller"), (&drift.admitted, "admission")] {
                    let key = &object.key;
                    notices.extend(
                        paths.iter().map(|it| format!("{it} of {key} was changed by {who}, and is left to it")),
                    );
                }
                let repair = || self.change("repair", &object.with_body(drift.sparing(&object.body, live)), false);
                return (!drift.repairable.is_empty()).then(repair);
            }
        };
        Some(self.change(verb, object, false))
    }

    pub fn change(&self, verb: &str, object: &Object, hide_values: bool) -> ObjectChange {
        let (live, manager) = (self.live.get(&object.key), object.manager());
        let mut differences = live.map(|live| fields::differences(&object.body, live, manager)).unwrap_or_default();
        let is_autoscaled = self.live.autoscaled.contains(&object.key);
        if is_autoscaled {
            differences.retain(|it| it.path != "spec.replicas");
        }
        let replaces_pods = differences.iter().any(|it| it.path.starts_with("spec.template."));
        let differs = !differences.is_empty();
        differences.retain(|it| !it.path.ends_with(marks::SECRETS));
        let verb = if differs && differences.is_empty() { "restart" } else { verb };
        let is_by_helm = |path: &str| object.role != ObjectRole::Own && is_helm_mark(path);
        differences.retain(|it| !it.path.ends_with(marks::CHANGED) && !is_by_helm(&it.path));
        let was_sensitive = live.is_some_and(|live| live.annotation(marks::SENSITIVE).is_some());
        let diff = fields::diff(&differences, hide_values || object.sensitive || was_sensitive);
        let handover = is_autoscaled.then(|| "  spec.replicas: keeps its value, for the autoscaler".to_owned());
        let diff = diff.into_iter().chain(handover).reduce(|diff, line| format!("{diff}\n{line}"));
        let missing = (verb == "create").then(|| "missing".to_owned());
        let action = Action { diff, ..Action::safe(format!("{verb} {}", object.key)) };
        let action = action.differing_in(differences.iter().map(|it| it.path.clone()).chain(missing));
        ObjectChange { action, replaces_pods }
    }

    fn release(&self, entry: &WorkloadEntry, items: &[ObjectState]) -> WorkloadResult<Option<ReleaseState>> {
        let Some((id, release)) = release_of(&entry.adapted.blueprint) else { return Ok(None) };
        let installed = self.releases[&id].as_ref().map_err(WorkloadError::clone)?;
        if !entry.flags.adopt
            && let Some(owner) = installed.history.other_owner(&self.env.owner.id)
        {
            return Err(of_other_orb(&format!("the release {id}"), owner, "choose another name"));
        }
        let (inputs, release) = (inputs(release), release.clone());
        let runs = installed.progress.runs(&inputs, &installed.history);
        let (ceded, notices, next) = (Vec::new(), Vec::new(), ReleaseDecision::Nothing);
        let lacks_definitions = runs
            && !installed.progress.definitions.is_empty()
            && !items.iter().any(|item| item.object.role == ObjectRole::Definition);
        let mut state = ReleaseState {
            id,
            release,
            inputs,
            is_current: false,
            drift: None,
            ceded,
            notices,
            lacks_definitions,
            next,
        };
        for item in items.iter().filter(|item| runs && item.object.role == ObjectRole::Chart) {
            if let Some(drift) = self.chart_drift(&item.object, &installed.progress) {
                state.add_drift(&drift);
            }
        }
        state.is_current = runs && state.drift.is_none();
        Ok(Some(state))
    }

    /// A field that a program changes again right after its repair belongs to a controller, and is not fought over.
    pub fn chart_drift(&self, object: &Object, progress: &ReleaseProgress) -> Option<ChartDrift> {
        let all = self.drifted(object, &object.body);
        if all.is_empty() {
            return None;
        }
        let repaired = progress.repaired.filter(|_| all.iter().any(|it| progress.repaired_drift.contains(it)));
        let live = self.live.get(&object.key).unwrap_or(&Value::Null);
        let is_patch = ApplyMethod::of([&*object.body]) == ApplyMethod::ClientSide;
        let (mut rest, mut body) = (Value::clone(&object.body), Value::clone(&object.body));
        for entry in managers::controllers(live, repaired.map(|time| after(time, BETWEEN_REPAIRS))) {
            rest = fields::without_fields_of(&rest, entry);
            body = fields::sparing_fields_of(&body, live, entry, is_patch);
        }
        let repairable = self.drifted(object, &rest);
        let ceded = all.into_iter().filter(|it| !repairable.contains(it)).collect();
        Some(ChartDrift { repairable, ceded, body })
    }

    /// Gives the item the change that undoes its drift, unless all of that is left to controllers.
    pub fn repair(&self, item: &mut ObjectState, drift: ChartDrift, hide_values: bool) {
        if !drift.repairable.is_empty() {
            let verb = if self.live.has(&item.object.key) { "repair" } else { "create" };
            item.object.body = Arc::new(drift.body);
            item.change = Some(self.change(verb, &item.object, hide_values));
        }
    }

    fn drifted(&self, object: &Object, body: &Value) -> Vec<String> {
        let key = &object.key;
        let paths = match self.live.peek(key).as_deref() {
            None if self.live.unknown.contains_key(&key.kind) => Vec::new(),
            None if body["spec"]["ttlSecondsAfterFinished"].is_null() => return vec![format!("{key} is missing")],
            None => Vec::new(),
            Some(live) if marks::is_paused(live) => Vec::new(),
            // The empty manager owns no field, so only the values that the chart sets are compared.
            Some(live) if object.role == ObjectRole::Chart && was_client_side(live) => {
                let paths = fields::differences(body, live, "").into_iter().map(|it| it.path);
                paths.filter(|path| !is_helm_mark(path)).collect()
            }
            Some(live) => fields::drifted(body, live, object.manager()),
        };
        paths.iter().map(|path| format!("{path} of {key} was changed")).collect()
    }
}

fn of_other_orb(what: &str, owner: &str, advice: &str) -> WorkloadError {
    ErrorKind::OtherOrb.with(format!("{what} belongs to another orb (id {owner}); {advice}, or set `adopt: true`"))
}

fn routes_traffic(key: &ObjectKey) -> bool {
    key.kind == "Ingress.networking.k8s.io" || key.kind.ends_with(".gateway.networking.k8s.io")
}

fn health_of(key: &ObjectKey, live: &Value, unserved: Option<&String>) -> ObjectHealth {
    match unserved.map_or_else(|| health(&key.kind, live), |cause| ObjectHealth::Progressing(cause.clone())) {
        ObjectHealth::Ready => ObjectHealth::Ready,
        ObjectHealth::Progressing(cause) => ObjectHealth::Progressing(format!("{key} is not ready: {cause}")),
        ObjectHealth::Failed(cause) => ObjectHealth::Failed(format!("{key} has failed: {cause}")),
    }
}

/// Whether the field is only a mark on an object of a chart, so that a diff need not show it.
fn is_helm_mark(path: &str) -> bool {
    path.starts_with("metadata.annotations.meta.helm.sh/")
        || path.ends_with(marks::DEFINITION)
        || path == "metadata.labels.app.kubernetes.io/managed-by"
}
