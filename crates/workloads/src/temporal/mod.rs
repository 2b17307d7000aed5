//! `TemporalWorker`: one Deployment per build, and Temporal's routing of new workflows between them.
//!
//! `observe` reads the cluster and Temporal, `plan` chooses the sizes and the routing, and `decide` turns that into
//! objects for the stage and actions for `ensure`.

mod address;
mod client;
mod connection;
mod decide;
mod ensure;
mod gate;
mod objects;
mod observe;
mod plan;
mod replies;
mod spec;
mod state;
#[cfg(test)]
mod tests;
mod transport;

use std::num::NonZeroU16;
use std::sync::Arc;

use client::TemporalClient;
use connection::TemporalConnection;
use gate::GateWorkflow;
use objects::WorkerNames;
use orbiter_engine::names::OrbId;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::YamlNode;
use plan::WorkerPolicy;
pub use spec::Spec;
use transport::TemporalTransport;

use crate::app;
use crate::blueprint::Manifest;
use crate::common::{manifest, own_name};
use crate::declared::{Workload, with_strategy};

struct TemporalWorker {
    names: WorkerNames,
    cluster: String,
    policy: WorkerPolicy,
    gate: Option<GateWorkflow>,
    transport: TemporalTransport,
    waits: bool,
}

pub fn adapt(adapt: &mut Adapt<'_>) -> Option<Arc<Workload>> {
    let layer: YamlNode = adapt.spec()?;
    let spec: Spec = adapt.decode(&layer)?;
    let mut blueprint = spec.blueprint(adapt);
    spec.rollout.check(adapt);
    let gate = spec.rollout.gate.as_ref().map(|gate| GateWorkflow::adapt(adapt, gate, &blueprint.namespace));
    let connection = TemporalConnection::adapt(adapt, &spec.temporal);
    let name = own_name(adapt, spec.name.as_ref(), "name");
    let pods = app::pods(adapt, &layer, spec.template.as_ref(), &Spec::OWN_KEYS, &mut blueprint)?;
    for origin in &blueprint.origins {
        if origin.setting.strip_prefix("runtime.env.").is_some_and(objects::is_set_by_orbiter) {
            adapt.mistake(&origin.place, "Orbiter sets this variable", "remove it, and use the keys under `temporal`");
        }
    }
    let (name, connection, replicas) = (name?, connection?, spec.replicas.map(NonZeroU16::get));

    let in_temporal = format!("{}_{name}", blueprint.namespace);
    let names = WorkerNames { worker: name, in_temporal, workload: adapt.path().to_string() };
    let plain = pods.deployment(&names.worker, replicas);
    let (target, deployment) = objects::build(plain, &names, &connection, spec.unsafe_build_id.as_ref());
    if let Some(body) = connection.secret(&names.worker) {
        blueprint.manifests.push(Manifest { sensitive: true, ..manifest(body, &adapt.place()) });
    }
    blueprint.manifests.iter_mut().for_each(|secret| objects::guard(Arc::make_mut(&mut secret.body)));
    blueprint.manifests.push(manifest(deployment, &adapt.place()));

    let policy = WorkerPolicy {
        target,
        replicas,
        strategy: spec.rollout.strategy(),
        steps: spec.rollout.steps.iter().map(|step| step.value).collect(),
        has_gate: gate.is_some(),
        sunset: spec.sunset,
    };
    let worker = TemporalWorker {
        cluster: adapt.path().as_str().split('/').nth(1).unwrap_or_default().to_owned(),
        transport: TemporalTransport::new(connection, &blueprint.namespace),
        // The planner judges health itself, since an unhealthy old build must not make the workload wait.
        waits: std::mem::take(&mut blueprint.wait),
        names,
        policy,
        gate,
    };
    Some(with_strategy(pods.image().to_owned(), blueprint, Arc::new(worker)))
}

impl TemporalWorker {
    /// Orbiter's manager identity. It names the cluster, so that two clusters with one worker do not fight over
    /// routing.
    fn identity(&self, orb: &OrbId) -> String {
        format!("orbiter-{orb}-{}", self.cluster)
    }

    fn client<'a>(&'a self, cluster: &'a orbiter_kube::ApiConnection, identity: &'a str) -> TemporalClient<'a> {
        TemporalClient { transport: &self.transport, cluster, deployment: &self.names.in_temporal, identity }
    }
}
