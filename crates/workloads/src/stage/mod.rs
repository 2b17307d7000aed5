//! The stage that keeps all workloads of a cluster together, so that they share one quota check and one inventory.
//!
//! `observe` reads the cluster and `compare` finds what differs. `plan` is pure: `assess` decides for releases,
//! `leaving` for what has left the tree, `apply` and `prune` make the steps, and `loss` says what a step would lose.
//! `ensure` runs the steps.

mod apply;
mod assess;
mod autoscalers;
mod bundle;
mod classes;
mod cluster_rules;
mod compare;
mod definitions;
mod dependents;
mod drift;
mod dry_run;
mod ensure;
mod flux;
mod handover;
mod inventory;
mod leaving;
mod live;
mod loss;
mod moves;
mod observe;
mod observed;
mod obstacles;
mod offline;
mod old_pods;
mod order;
mod original;
mod plan;
mod prune;
mod reason;
mod release;
mod release_tasks;
mod rename;
mod render;
mod restart;
mod review;
mod secret_versions;
mod step;
mod strategies;
mod successors;
mod suspects;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use futures::future::BoxFuture;
pub use offline::RenderedWorkload;
use orbiter_engine::evidence::Finding;
use orbiter_engine::kind::{self, Entry, Env, ObservedWorkloads, Workloads};
use orbiter_engine::model::ApiAccess;
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::Plan;
use orbiter_engine::tree::WorkloadSpecs;

use crate::declared::{AdaptedWorkloads, Workload, WorkloadEntry};
use crate::diagnosis::Examiner;
use crate::error::ErrorKind;
use crate::helm::observe::Histories;

/// Keep one stage for the life of the process, since it caches what helm and kustomize have rendered.
#[derive(Default)]
pub struct WorkloadStage {
    renderer: render::WorkloadRenderer,
    histories: Histories,
    makes_dry_runs: AtomicBool,
}

impl WorkloadStage {
    /// Makes each query send the changed objects through a server-side dry run. A takeoff gets the answer by applying.
    pub fn enable_dry_runs(&self) {
        self.makes_dry_runs.store(true, Ordering::Relaxed);
    }
}

/// The workloads of one tree, with the stage that runs them.
#[derive(Clone)]
pub struct TreeWorkloads {
    stage: Arc<WorkloadStage>,
    specs: Arc<WorkloadSpecs<Workload>>,
}

impl TreeWorkloads {
    pub fn new(stage: &Arc<WorkloadStage>, specs: WorkloadSpecs<Workload>) -> Self {
        Self { stage: stage.clone(), specs: Arc::new(specs) }
    }

    pub fn entries(&self, cluster: &Name) -> &[WorkloadEntry] {
        self.specs.get(cluster).map_or(&[], Vec::as_slice)
    }

    /// The workloads of a cluster, with the flags that the tree gives them.
    pub fn of(&self, cluster: &Name) -> AdaptedWorkloads {
        AdaptedWorkloads {
            cluster: TreePath::cluster(cluster),
            entries: self.entries(cluster).to_vec(),
            rules: Default::default(),
        }
    }

    /// Adds the specs to the engine's entries, whose flags also hold pauses and the `destroy` command.
    fn resolve(&self, set: &kind::WorkloadSet) -> AdaptedWorkloads {
        let specs = self.specs.get(set.cluster.name()).into_iter().flatten();
        let join = |(entry, spec): (&Entry<String>, &WorkloadEntry)| {
            assert_eq!(entry.path, spec.path, "the engine and the stage hold the same tree");
            entry.with(spec.adapted.clone())
        };
        AdaptedWorkloads {
            cluster: set.cluster.clone(),
            entries: set.entries.iter().zip(specs).map(join).collect(),
            rules: set.rules,
        }
    }
}

#[async_trait]
impl Workloads for TreeWorkloads {
    async fn query(
        &self,
        env: &Env,
        api: &ApiAccess,
        set: &kind::WorkloadSet,
    ) -> anyhow::Result<Arc<dyn ObservedWorkloads>> {
        let executor = ensure::WorkloadExecutor {
            cluster: orbiter_kube::connect(api)?,
            inventory: inventory::WorkloadInventory::new(&env.owner, &set.cluster),
            helm: self.stage.renderer.helm.clone(),
            cache_dir: env.cache_dir.clone(),
            orb: env.owner.id.clone(),
        };
        let observed = self.stage.observe(env, &executor.cluster, &executor.inventory, &self.resolve(set)).await?;
        let examiner = Arc::new(Examiner::new(executor.cluster.clone(), env.stored.clone()));
        Ok(Arc::new(StageObservation { workloads: self.clone(), observed, executor: Arc::new(executor), examiner }))
    }
}

struct StageObservation {
    workloads: TreeWorkloads,
    observed: observed::ObservedObjects,
    executor: Arc<ensure::WorkloadExecutor>,
    examiner: Arc<Examiner>,
}

impl ObservedWorkloads for StageObservation {
    fn plan(&self, env: &Env, set: &kind::WorkloadSet) -> Plan {
        plan::plan(env, &self.observed, &self.workloads.resolve(set), &self.executor)
    }

    fn diagnose(&self, workload: &TreePath) -> BoxFuture<'static, anyhow::Result<Vec<Finding>>> {
        let (examiner, suspects) = (self.examiner.clone(), suspects::suspects(&self.observed, workload.name()));
        Box::pin(async move { examiner.examine_all(suspects).await })
    }

    fn meets_another_orb(&self) -> bool {
        assess::assess(&self.observed).into_values().any(|it| it.is_err_and(|error| error.kind == ErrorKind::OtherOrb))
    }
}
