//! Plans clusters and their workloads, and merges what they need of pools.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::gather::value_or_report;
use super::{EngineWait, Planner, PoolDemands, RoundInput};
use crate::code::Code;
use crate::disruption::ClusterStatus;
use crate::kind::{Cluster, ClusterInput, ObservedCluster, SecretRequest};
use crate::model::{Needs, PoolDemand};
use crate::names::{Name, PoolRef, TreePath};
use crate::plan::{Action, Goal, Plan, Target, Wait, WaitKind, WaitSubject};
use crate::queue::{QueueId, StepQueue};
use crate::state::StoredState;

#[derive(Default)]
pub struct ClusterPlans {
    pub plan: Plan,
    /// The needs of the clusters that were observed and may act.
    pub needs: BTreeMap<Name, Needs>,
    /// The status of each cluster that was observed.
    pub statuses: BTreeMap<Name, ClusterStatus>,
    pub identities: BTreeMap<Name, String>,
    /// The clusters that are destroyed or detached, with nothing left to do.
    pub gone: Vec<Name>,
}

impl Planner<'_> {
    pub(super) fn plan_clusters(&self) -> ClusterPlans {
        let Self { input, observed, fleet, .. } = *self;
        let mut all = ClusterPlans::default();
        for (name, entry) in &input.orb().clusters {
            let (path, goal) = (&entry.path, input.goal(&entry.path));
            if goal == Goal::Present {
                plan_secrets(input.state(), path, &*entry.adapted, &mut all.plan);
            }
            let cluster = value_or_report(observed.clusters.get(name), path, Code::ClusterFailed, &mut all.plan);
            let mut workloads = self.plan_workloads(name, cluster);
            let Some(cluster) = cluster else {
                all.plan.extend(workloads);
                continue;
            };
            let mut planned = cluster.plan(&ClusterInput { env: input.env, goal, fleet });
            let is_detached = goal == Goal::Present && entry.flags.detach;
            let is_leaving = is_detached || goal == Goal::Absent;
            let workloads_first =
                (is_leaving && self.has_work(&workloads, path)) || (is_detached && !workloads.is_converged());
            if workloads_first {
                planned.plan = Plan::default();
                planned.plan.wait(path, Target::whole(), &EngineWait::WorkloadsFirst);
            } else if goal == Goal::Absent && !entry.adapted.pools().is_empty() {
                // The remaining workloads are removed with the cluster, whose API may be half gone already.
                workloads = Plan::default();
            }
            if is_leaving && planned.plan.is_converged() && workloads.is_converged() {
                all.gone.push(name.clone());
            }
            // If a cluster's needs are left out, its pools and what it has put on hosts stay as they are.
            let may_act = !workloads_first && !is_detached && input.pause(path).is_none();
            if may_act && let Some(needs) = planned.needs {
                all.needs.insert(name.clone(), needs);
            }
            all.identities.extend(planned.identity.map(|identity| (name.clone(), identity)));
            all.statuses.insert(name.clone(), planned.status);
            all.plan.extend(planned.plan);
            all.plan.extend(workloads);
        }
        all
    }

    fn plan_workloads(&self, name: &Name, cluster: Option<&Arc<dyn ObservedCluster>>) -> Plan {
        let (input, mut plan) = (self.input, Plan::default());
        let set = input.workloads(name);
        match self.observed.workloads.get(name).map(|answer| &answer.outcome) {
            Some(Ok(workloads)) => return workloads.plan(input.env, &set),
            Some(Err(error)) => plan.error(&set.cluster, Target::part("workloads"), Code::ObjectsUnreadable, error),
            None if cluster.is_some_and(|cluster| cluster.api().is_some()) => {
                plan.wait(&set.cluster, Target::part("workloads"), &EngineWait::Late)
            }
            None if input.goal(&set.cluster) == Goal::Absent || input.flags(&set.cluster).detach => return plan,
            None => {}
        }
        for entry in &set.entries {
            let wait = Wait::new(&entry.path, Target::whole(), &EngineWait::NoApi(entry.adapted.clone()));
            plan.waiting.push(wait.waiting_on([WaitSubject::Entry(set.cluster.clone())]));
        }
        plan
    }

    /// Whether the workloads have steps to take or to finish. A step that has failed does not hold its cluster up.
    fn has_work(&self, workloads: &Plan, cluster: &TreePath) -> bool {
        let Self { observed, queues, .. } = *self;
        let has_failed = |id: &QueueId| queues.get(id).is_some_and(|queue| queue.failure.is_some());
        let is_workload = |queue: &&StepQueue| cluster.contains(&queue.path) && queue.path != *cluster;
        (!observed.workloads.contains_key(cluster.name()) && workloads.has_wait(WaitKind::Soon))
            || workloads.steps.iter().any(|step| !has_failed(&QueueId::of(&step.path, &step.target)))
            || queues.values().filter(is_workload).any(|queue| queue.was_busy_since(observed.since(cluster)))
    }
}

/// Adds one step that generates and stores the secrets which the cluster asks for and does not have.
fn plan_secrets(state: &StoredState, path: &TreePath, cluster: &dyn Cluster, plan: &mut Plan) {
    let mut missing = cluster.configure();
    missing.retain(|request| state.secret(path, &request.name).is_none());
    if missing.is_empty() {
        return;
    }
    let names = missing.iter().map(|request| request.name.as_str()).collect::<Vec<_>>().join(", ");
    let (owner, why) = (path.clone(), format!("Store the generated secrets of {path}"));
    plan.step(path, Target::part("secrets"), [Action::safe(format!("generate {names}"))], |context| async move {
        let generate = |request: SecretRequest| Ok((request.name, (request.generate)()?));
        let generate_all = move || missing.into_iter().map(generate).collect::<anyhow::Result<Vec<_>>>();
        let generated = tokio::task::spawn_blocking(generate_all).await??;
        let store = move |state: &mut StoredState| {
            let stored = state.secrets.entry(owner.clone()).or_default();
            for (name, secret) in &generated {
                stored.entry(name.clone()).or_insert_with(|| secret.clone());
            }
        };
        context.update_state(&why, store).await
    });
}

impl ClusterPlans {
    pub fn demands(&self, input: &RoundInput<'_>) -> PoolDemands {
        let mut demands = PoolDemands::new();
        let mut add = |pool: PoolRef, demand: PoolDemand| {
            // A pool with two clusters is moving from one to the other, and must be left empty first.
            demands.entry(pool).and_modify(|shared| *shared = PoolDemand::Frozen).or_insert(demand);
        };
        for name in input.orb().clusters.keys().chain(input.orphaned_clusters()) {
            if self.gone.contains(name) && input.flags(&TreePath::cluster(name)).detach {
                continue;
            }
            let needs = self.needs.get(name);
            let mut frozen = if needs.is_some() { input.wanted_pools(name) } else { input.pools_of(name) };
            for (pool, need) in needs.into_iter().flat_map(|needs| &needs.pools) {
                frozen.remove(pool);
                add(pool.clone(), PoolDemand::Cluster(need.clone()));
            }
            for pool in frozen {
                add(pool, PoolDemand::Frozen);
            }
        }
        demands
    }
}
