//! Decides for each workload on its own: its release's next step, and what a pause holds back.

use std::collections::BTreeMap;

use super::compare::{Comparer, WorkloadState};
use super::definitions;
use super::observed::ObservedObjects;
use crate::error::WorkloadResult;
use crate::helm::observe::InstalledRelease;
use crate::helm::plan::{self as helm, ReleaseDecision, ReleaseSituation};
use crate::object::health::ObjectHealth;
use crate::object::{ObjectRole, marks};

/// The result is by workload. It depends on the observation alone, whose own time counts as now.
pub fn assess(observed: &ObservedObjects) -> BTreeMap<&str, WorkloadResult<WorkloadState>> {
    let comparer = Comparer { env: &observed.env, live: &observed.live, releases: &observed.releases };
    let mut workloads: BTreeMap<_, _> = observed.compared.iter().map(|(name, it)| (&**name, it.clone())).collect();
    definitions::decide(&comparer, &observed.records, &mut workloads);
    for workload in workloads.values_mut().flatten() {
        decide_release(&comparer, workload);
        hold_paused(&comparer, workload);
        // A strategy that is at work makes the workload unready, also for those that depend on it.
        let Some(decision) = &workload.decision else { continue };
        let first_action = decision.actions.first().map(|it| &it.action.text);
        if let Some(text) = decision.wait.as_ref().map(|wait| &wait.text).or(first_action) {
            (workload.health, workload.holds_dependents) = (ObjectHealth::Progressing(text.clone()), true);
        }
    }
    workloads
}

fn decide_release(comparer: &Comparer<'_>, workload: &mut WorkloadState) {
    let Some(state) = &mut workload.release else { return };
    let Ok(InstalledRelease { history, progress, .. }) = &comparer.releases[&state.id] else { return };
    state.next = helm::next(&ReleaseSituation {
        inputs: &state.inputs,
        timeout: state.release.timeout,
        retry_after: state.release.retry_after,
        progress,
        history,
        drift: state.drift.clone(),
        ceded: &state.ceded,
        health: &workload.health,
        now: comparer.env.now,
    });
    let repairs = matches!(state.next, ReleaseDecision::Repair(_));
    let applies = repairs || matches!(state.next, ReleaseDecision::Upgrade(_));
    for item in &mut workload.items {
        match item.object.role {
            ObjectRole::Chart if repairs => {
                if let Some(drift) = comparer.chart_drift(&item.object, progress) {
                    let hide_values = progress.hides(&item.object.key);
                    comparer.repair(item, drift, hide_values);
                }
            }
            // An existing definition changes only with its release, and so keeps the pause between repairs.
            ObjectRole::Definition if !applies && comparer.live.has(&item.object.key) => item.change = None,
            _ => {}
        }
    }
    if !matches!(state.next, ReleaseDecision::Upgrade(_)) {
        return;
    }
    for item in &mut workload.items {
        let (object, key) = (&item.object, &item.object.key);
        let verb = match object.role {
            ObjectRole::Hook if object.runs_on(history.verb()) => "run the hook",
            ObjectRole::Own | ObjectRole::Hook | ObjectRole::Definition => continue,
            ObjectRole::Chart if comparer.live.has(key) => "update",
            ObjectRole::Chart => "create",
        };
        let (change, live) = (comparer.change(verb, object, progress.hides(key)), comparer.live.get(key));
        if live.is_none() || change.action.diff.is_some() {
            item.change = Some(change);
        }
    }
}

fn hold_paused(comparer: &Comparer<'_>, workload: &mut WorkloadState) {
    for item in workload.items.iter_mut().filter(|item| item.change.is_some()) {
        let is_paused_in_tree = item.object.role == ObjectRole::Own && marks::is_paused(&item.object.body);
        if is_paused_in_tree || comparer.live.get(&item.object.key).is_some_and(marks::is_paused) {
            item.change = None;
            workload.held.push(item.object.key.clone());
        }
    }
}
