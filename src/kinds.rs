//! Every kind that a tree may use. A new kind is one folder in its crate and one line here.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_cluster::{external, kubeadm};
use orbiter_engine::kind::{Cluster, Provider};
use orbiter_engine::tree::{self, Adapter, Orb, Registry, TreeSource};
use orbiter_providers::{BalancerSpec, CloudBalancerSpec, CloudSpec, cloudscale, ec2, gce, local, static_provider};
use orbiter_workloads::{TreeWorkloads, Workload, WorkloadStage, app, helm, manifests, temporal, workspace};
use schemars::JsonSchema;

use crate::error::{CommandError, CommandResult};
use crate::schema::{KindSchema, KindSchemas};

fn all() -> Kinds {
    Kinds::default()
        .provider::<static_provider::StaticSpec, BalancerSpec>("StaticProvider", static_provider::adapt)
        .provider::<local::LocalSpec, BalancerSpec>("LocalProvider", local::adapt)
        .provider::<CloudSpec, CloudBalancerSpec>("GceProvider", gce::adapt)
        .provider::<CloudSpec, CloudBalancerSpec>("Ec2Provider", ec2::adapt)
        .provider::<CloudSpec, CloudBalancerSpec>("CloudscaleProvider", cloudscale::adapt)
        .cluster::<kubeadm::Spec>("KubernetesCluster", kubeadm::adapt)
        .cluster::<external::Spec>("ExternalCluster", external::adapt)
        .workload::<manifests::Spec>("Manifests", manifests::adapt)
        .workload::<helm::Spec>("HelmRelease", helm::adapt)
        .workload::<app::Spec>("App", app::adapt)
        .workload::<temporal::Spec>("TemporalWorker", temporal::adapt)
        .workload::<workspace::Spec>("Workspace", workspace::adapt)
}

/// Adapts a tree. `stage` is to run its workloads. The only `CommandError::Other` is a secret that does not open.
pub fn load(source: &TreeSource, stage: &Arc<WorkloadStage>) -> CommandResult<(Orb, Arc<TreeWorkloads>)> {
    let kinds = all();
    tree::load_with_workloads(&kinds.registry, &kinds.workloads, source, |specs| TreeWorkloads::new(stage, specs))
        .map_err(CommandError::from_load)
}

pub fn schema() -> serde_json::Value {
    crate::schema::of_tree(&all().schemas)
}

/// Registers each kind together with the type of its spec, so that no kind is missing from the schema.
#[derive(Default)]
struct Kinds {
    registry: Registry,
    workloads: BTreeMap<&'static str, Adapter<Workload>>,
    schemas: KindSchemas,
}

impl Kinds {
    fn provider<Spec: JsonSchema, Lb: JsonSchema>(mut self, kind: &'static str, adapt: Adapter<dyn Provider>) -> Self {
        self.schemas.providers.push(KindSchema::of::<Spec>(kind).with_balancer::<Lb>());
        Self { registry: self.registry.provider(kind, adapt), ..self }
    }

    fn cluster<Spec: JsonSchema>(mut self, kind: &'static str, adapt: Adapter<dyn Cluster>) -> Self {
        self.schemas.clusters.push(KindSchema::of::<Spec>(kind));
        Self { registry: self.registry.cluster(kind, adapt), ..self }
    }

    fn workload<Spec: JsonSchema>(mut self, kind: &'static str, adapt: Adapter<Workload>) -> Self {
        self.schemas.workloads.push(KindSchema::of::<Spec>(kind));
        self.workloads.insert(kind, adapt);
        self
    }
}
