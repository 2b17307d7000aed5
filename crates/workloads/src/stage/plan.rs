//! Plans all workloads of a cluster from one observation. No I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use orbiter_engine::code::Code;
use orbiter_engine::kind::Env;
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Plan, Target};

use super::assess::assess;
use super::compare::WorkloadState;
use super::ensure::WorkloadExecutor;
use super::inventory::Records;
use super::live::LiveObjects;
use super::observed::ObservedObjects;
use super::order;
use super::reason::WorkloadWait;
use super::step::WorkloadStep;
use crate::declared::AdaptedWorkloads;
use crate::helm::observe::{InstalledRelease, ReleaseParts, parts_by_object};
use crate::helm::plan::ReleaseId;
use crate::object::{Object, ObjectKey, ObjectRole};
use crate::quota::{QuotaClaim, QuotaState, QuotaTracker};

/// A workload's next step, or nothing to do, or the reason to wait.
pub type NextStep = Result<Option<WorkloadStep>, WorkloadWait>;

pub struct WorkloadPlanner<'a> {
    pub env: &'a Env,
    pub set: &'a AdaptedWorkloads,
    pub observed: &'a ObservedObjects,
    pub live: &'a LiveObjects,
    pub records: &'a Records,
    /// The managed workloads that have not failed.
    pub workloads: BTreeMap<&'a str, &'a WorkloadState>,
    /// Their objects, each with the name of its workload.
    pub desired: BTreeMap<&'a ObjectKey, (&'a str, &'a Object)>,
    pub release_parts: ReleaseParts<'a>,
    /// The definitions that the steps planned so far create, each with the name of its workload.
    pub defining: BTreeMap<&'a ObjectKey, &'a str>,
    pub plan: Plan,
    managed_count: usize,
    executor: &'a Arc<WorkloadExecutor>,
}

pub fn plan(env: &Env, observed: &ObservedObjects, set: &AdaptedWorkloads, executor: &Arc<WorkloadExecutor>) -> Plan {
    let (states, managed) = (assess(observed), order::managed(set));
    let known = managed.iter().filter_map(|entry| states.get(entry.path.name())?.as_ref().ok());
    let workloads: BTreeMap<_, _> = known.map(|workload| (workload.name(), workload)).collect();
    let objects: Vec<_> = workloads.iter().flat_map(|(&name, &it)| it.objects().map(move |it| (name, it))).collect();
    let mistakes = order::mistakes(set, &objects);
    // A chart's definition gives way to a manifest or a template of the same object.
    let (definitions, others): (Vec<&(&str, &Object)>, Vec<_>) =
        objects.iter().partition(|(_, it)| it.role == ObjectRole::Definition);
    let desired = definitions.into_iter().chain(others).map(|&(name, object)| (&object.key, (name, object))).collect();
    let release_parts = parts_by_object(&observed.releases);
    let (live, records, plan) = (&observed.live, &observed.records, Plan::default());
    let managed_count = managed.len();
    let mut planner = WorkloadPlanner {
        env,
        set,
        observed,
        live,
        records,
        workloads,
        desired,
        release_parts,
        defining: BTreeMap::new(),
        plan,
        managed_count,
        executor,
    };
    let mut quota = observed.quota.as_ref().map(|state| QuotaTracker::new(state, planner.claims(state)));

    let mut idle = BTreeSet::new();
    for entry in managed {
        let (name, path) = (entry.path.name(), &entry.path);
        let progress = planner.workloads.get(name).and_then(|it| it.decision.as_ref()?.progress.as_ref());
        let summary = entry.adapted.summary.clone();
        planner.plan.summary(path, progress.map_or(summary.clone(), |progress| format!("{summary}; {progress}")));
        match (states.get(name), mistakes.iter().find(|(workload, _)| *workload == name)) {
            (None, _) => planner.wait(path, &WorkloadWait::NotObserved),
            (Some(Err(error)), _) => planner.plan.error(path, Target::whole(), Code::WorkloadInvalid, error),
            (_, Some((_, mistake))) => planner.plan.error(path, Target::whole(), Code::WorkloadInvalid, mistake),
            (Some(Ok(workload)), None) => {
                let has_step = planner.apply(workload, &mut quota);
                if !has_step && workload.is_applied() {
                    idle.insert(name);
                }
            }
        }
    }
    planner.prune(&idle);
    planner.plan
}

impl<'a> WorkloadPlanner<'a> {
    pub fn step(&mut self, path: &TreePath, target: Target, mut step: WorkloadStep) {
        let (executor, actions) = (self.executor.clone(), std::mem::take(&mut step.actions));
        self.plan.step(path, target, actions, move |context| async move { executor.run(step, &context).await });
    }

    pub fn wait(&mut self, path: &TreePath, reason: &WorkloadWait) {
        self.plan.wait(path, Target::whole(), reason);
    }

    pub fn path_of(&self, workload: &str) -> TreePath {
        self.set.cluster.child(&format!("workloads/{workload}"))
    }

    pub fn is_paused(&self, workload: &str) -> bool {
        order::entry(self.set, workload).is_some_and(|entry| entry.flags.paused)
    }

    pub fn installed(&self, id: &ReleaseId) -> Result<&'a InstalledRelease, WorkloadWait> {
        let installed = self.observed.releases.get(id).and_then(|it| it.as_ref().ok());
        installed.ok_or_else(|| WorkloadWait::Uncertain(format!("the history of the release {id}")))
    }

    /// The name of the managed workload that has this release.
    pub fn owner_of(&self, id: &ReleaseId) -> Option<&'a str> {
        self.workloads.iter().find(|(_, it)| it.release.as_ref().is_some_and(|it| it.id == *id)).map(|(name, _)| *name)
    }

    /// The first workload that has failed, or kind that could not be read.
    pub fn first_unknown(&self) -> Option<String> {
        self.first_failed().or_else(|| self.live.unknown.keys().next().cloned())
    }

    /// Like `first_unknown`, but a kind counts only if an object of it is leaving or belongs to a release.
    pub fn first_unknown_to_prune(&self) -> Option<String> {
        let is_involved = |kind: &&String| {
            let mut recorded = self.records.values().flat_map(|record| &record.objects);
            let mut parts = self.observed.releases.values().flatten().flat_map(|release| release.parts());
            recorded.any(|key| key.kind == **kind && !self.desired.contains_key(key))
                || parts.any(|part| part.key.kind == **kind)
        };
        self.first_failed().or_else(|| self.live.unknown.keys().find(is_involved).cloned())
    }

    fn first_failed(&self) -> Option<String> {
        // There is one state for each managed workload that has not failed.
        if self.workloads.len() == self.managed_count {
            return None;
        }
        let mut names = order::managed(self.set).into_iter().map(|entry| entry.path.name());
        names.find(|name| !self.workloads.contains_key(name)).map(str::to_owned)
    }

    /// Objects in a namespace without a quota claim nothing.
    fn claims(&self, state: &QuotaState) -> Vec<QuotaClaim<'a>> {
        let keys = state.policies.keys().chain(self.desired.keys().copied());
        let limited: BTreeSet<_> = keys.filter(|key| key.kind == "ResourceQuota").map(|key| &key.namespace).collect();
        let counts = |key: &ObjectKey| key.namespace.is_empty() || limited.contains(&key.namespace);
        let mut claims = Vec::new();
        for (&name, &workload) in &self.workloads {
            let is_paused = self.is_paused(name);
            claims.extend(workload.items.iter().filter(|item| counts(&item.object.key)).map(|item| QuotaClaim {
                workload: name,
                object: &item.object,
                live: self.live.get(&item.object.key),
                changes: item.change.is_some() && !is_paused,
                replaces_pods: item.change.as_ref().is_some_and(|change| change.replaces_pods),
            }));
        }
        claims
    }
}
