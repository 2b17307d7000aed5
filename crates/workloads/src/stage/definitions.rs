//! The objects of a chart's `crds` folders. Helm would only ever create them, so Orbiter applies them itself, before
//! the chart. They are in no inventory and no release, so nothing deletes them.
//!
//! Nothing says which of two copies is the newer, and an older one can drop stored fields. So a definition is replaced
//! only by the release that applied it, or by one whose own copy has just changed.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::compare::{Comparer, WorkloadState};
use super::inventory::Records;
use crate::error::WorkloadResult;
use crate::helm::apply_method::MANAGER;
use crate::helm::observe::InstalledRelease;
use crate::helm::ownership::marked_release;
use crate::helm::plan::ReleaseId;
use crate::object::{Json, Object, ObjectKey, ObjectRole, marks};

type WorkloadStates<'a> = BTreeMap<&'a str, WorkloadResult<WorkloadState>>;

/// Gives each definition its change, and adds its drift to that of its release. Several workloads may have the same
/// definition, so they are decided together.
pub fn decide(comparer: &Comparer<'_>, records: &Records, workloads: &mut WorkloadStates<'_>) {
    let (declared, copies) = (declared_otherwise(records, workloads), copies(records, workloads));
    for WorkloadState { entry, items, release, .. } in workloads.values_mut().flatten() {
        let Some(release) = release else { continue };
        let Ok(installed) = &comparer.releases[&release.id] else { continue };
        let (id, runs) = (&release.id.clone(), installed.progress.runs(&release.inputs, &installed.history));
        let claimant = Claimant { comparer, copies: &copies, id, installed, runs, adopts: entry.flags.adopt };
        for item in items.iter_mut().filter(|item| item.object.role == ObjectRole::Definition) {
            let key = item.object.key.clone();
            let Some(live) = comparer.live.peek(&key) else {
                item.change = Some(comparer.change("create", &item.object, false));
                continue;
            };
            if declared.contains(&key) {
                continue;
            }
            if digest_of(&live) == digest_of(&item.object.body) && marked_release(&live).is_none_or(|it| it == *id) {
                if runs && let Some(drift) = comparer.chart_drift(&item.object, &installed.progress) {
                    release.add_drift(&drift);
                    comparer.repair(item, drift, false);
                }
            } else if let Some(cause) = claimant.reason_to_leave(&item.object, &live) {
                release.notices.push(format!("the chart's {key} is not applied, since {cause}"));
            } else {
                item.change = Some(comparer.change("update", &item.object, false));
                if runs && !marks::is_paused(&live) {
                    release.drift.get_or_insert(format!("{key} was replaced"));
                }
            }
        }
    }
}

fn digest_of(definition: &Value) -> Option<&str> {
    definition.annotation(marks::DEFINITION)
}

/// The definitions that a manifest or a template declares too. That one is applied, and the definition is not.
fn declared_otherwise(records: &Records, workloads: &WorkloadStates<'_>) -> BTreeSet<ObjectKey> {
    let all = || workloads.values().flatten().flat_map(|workload| workload.objects());
    let definitions: BTreeSet<_> = all().filter(|it| it.role == ObjectRole::Definition).map(|it| &it.key).collect();
    let others = all().filter(|it| matches!(it.role, ObjectRole::Own | ObjectRole::Chart)).map(|it| &it.key);
    let recorded = records.values().flat_map(|record| &record.objects);
    others.chain(recorded).filter(|key| definitions.contains(key)).cloned().collect()
}

/// The digests of all workloads' definitions. Those of a chart that could not be read are known from its record.
fn copies(records: &Records, workloads: &WorkloadStates<'_>) -> BTreeSet<String> {
    let mut digests = BTreeSet::new();
    for (name, workload) in workloads {
        let objects = workload.iter().flat_map(WorkloadState::objects).filter(|it| it.role == ObjectRole::Definition);
        let mut own: Vec<_> = objects.filter_map(|it| digest_of(&it.body)).map(str::to_owned).collect();
        if own.is_empty() {
            let releases = records.get(*name).into_iter().flat_map(|record| record.releases.values());
            own.extend(releases.flat_map(|progress| progress.definitions.clone()));
        }
        digests.extend(own);
    }
    digests
}

/// A release whose copy of a definition may differ from the cluster's.
struct Claimant<'a> {
    comparer: &'a Comparer<'a>,
    copies: &'a BTreeSet<String>,
    id: &'a ReleaseId,
    installed: &'a InstalledRelease,
    /// Whether the release runs with the tree's chart and values, so that no upgrade is due.
    runs: bool,
    adopts: bool,
}

impl Claimant<'_> {
    fn reason_to_leave(&self, copy: &Object, live: &Value) -> Option<String> {
        if let Some(id) = marked_release(live) {
            return (id != *self.id).then(|| format!("it is part of the release {id}; upgrade it there"));
        }
        let is_own = live.annotation(marks::DEFINED_BY) == Some(&self.id.to_string());
        let Some(applied) = digest_of(live) else {
            let was_manifest = marks::is_ours(live, &self.comparer.env.owner.id);
            let may_replace = is_own || was_manifest || self.adopts || self.may_have_installed(live);
            return (!may_replace).then(|| "this release did not install it; set `adopt: true`".to_owned());
        };
        let is_new_copy = !self.runs && !self.earlier_copies().any(|it| Some(it) == digest_of(&copy.body));
        let may_replace = !self.copies.contains(applied) && (is_own || is_new_copy);
        (!may_replace).then(|| "another workload has brought its own; put the right one in a Manifests workload".into())
    }

    /// Helm does not say for which release it made a definition. It makes none for a release that Orbiter installs, so
    /// this holds only for the upgrade in which Orbiter first meets the definitions of an existing release.
    fn may_have_installed(&self, live: &Value) -> bool {
        let is_by_helm = live["metadata"]["managedFields"].items().iter().any(|entry| entry["manager"] == MANAGER);
        is_by_helm && !self.runs && self.installed.history.latest().is_some() && self.earlier_copies().next().is_none()
    }

    /// The digests of the last upgrade. One that stopped before Helm ran may have recorded them without applying them.
    fn earlier_copies(&self) -> impl Iterator<Item = &str> {
        let InstalledRelease { history, progress, .. } = self.installed;
        let has_run = progress.attempt.as_ref().is_none_or(|attempt| history.0.contains_key(&attempt.revision));
        progress.definitions.iter().filter(move |_| has_run).map(String::as_str)
    }
}
