//! `TemporalWorker`: one Deployment per build, and Temporal's routing of new workflows between them.
//!
//! `observe` reads the cluster and Temporal, `plan` decides, and `ensure` makes the changes in Temporal. The stage
//! applies the Deployments.

mod client;
mod connection;
mod ensure;
mod gate;
mod objects;
mod observe;
mod pilot;
mod plan;
mod replies;
mod spec;
mod state;
#[cfg(test)]
mod tests;
mod transport;

use std::num::NonZeroU16;
use std::sync::Arc;

use client::Client;
use connection::Connection;
use gate::Gate;
use objects::Names;
use orbiter_engine::kind::Workload;
use orbiter_engine::model::Manifest;
use orbiter_engine::names::OrbId;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::Node;
use plan::Policy;
pub use spec::Spec;
use transport::Transport;

use crate::app;
use crate::common::{manifest, own_name};
use crate::declared::piloted;

struct Worker {
    names: Names,
    cluster: String,
    policy: Policy,
    gate: Option<Gate>,
    transport: Transport,
    waits: bool,
}

pub fn adapt(node: &mut Adapt<'_>) -> Option<Arc<dyn Workload>> {
    let layer: Node = node.spec()?;
    let spec: Spec = node.decode(&layer)?;
    let mut blueprint = spec.blueprint(node);
    spec.rollout.check(node);
    let gate = spec.rollout.gate.as_ref().map(|gate| Gate::adapt(node, gate, &blueprint.namespace));
    let connection = Connection::adapt(node, &spec.temporal);
    let name = own_name(node, spec.name.as_ref(), "name");
    let pods = app::pods(node, &layer, spec.template.as_ref(), &Spec::OWN_KEYS, &mut blueprint)?;
    for origin in &blueprint.origins {
        if origin.setting.strip_prefix("runtime.env.").is_some_and(objects::is_set_by_orbiter) {
            node.mistake(&origin.place, "Orbiter sets this variable", "remove it, and use the keys under `temporal`");
        }
    }
    let (name, connection, replicas) = (name?, connection?, spec.replicas.map(NonZeroU16::get));

    let in_temporal = format!("{}_{name}", blueprint.namespace);
    let names = Names { worker: name, in_temporal, workload: node.path().to_string() };
    let plain = pods.deployment(&names.worker, replicas);
    let (target, deployment) = objects::build(plain, &names, &connection, spec.unsafe_build_id.as_ref());
    let secret =
        connection.secret(&names.worker).map(|body| Manifest { sensitive: true, ..manifest(body, &node.place()) });
    blueprint.manifests.extend(secret);
    blueprint.manifests.iter_mut().for_each(|secret| objects::guard(Arc::make_mut(&mut secret.body)));
    blueprint.manifests.push(manifest(deployment, &node.place()));

    let policy = Policy {
        target,
        replicas,
        strategy: spec.rollout.strategy(),
        steps: spec.rollout.steps.iter().map(|step| step.value).collect(),
        has_gate: gate.is_some(),
        sunset: spec.sunset,
    };
    let worker = Worker {
        cluster: node.path().as_str().split('/').nth(1).unwrap_or_default().to_owned(),
        transport: Transport::new(connection, &blueprint.namespace),
        // The planner judges health itself, as an old build that is unwell holds nothing up.
        waits: std::mem::take(&mut blueprint.wait),
        names,
        policy,
        gate,
    };
    Some(piloted(pods.image().to_owned(), blueprint, Arc::new(Arc::new(worker))))
}

impl Worker {
    /// With the cluster, so that two clusters with the same worker do not pull the routing to and fro.
    fn identity(&self, orb: &OrbId) -> String {
        format!("orbiter-{orb}-{}", self.cluster)
    }

    fn client<'a>(&'a self, cluster: &'a orbiter_kube::Connection, identity: &'a str) -> Client<'a> {
        Client { transport: &self.transport, cluster, deployment: &self.names.in_temporal, identity }
    }
}
