//! Whether each endpoint has a back end that the cloud's load balancer finds healthy.

use std::collections::BTreeSet;

use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::PoolDemand;
use orbiter_engine::names::Name;
use orbiter_engine::plan::{Plan, Target, WaitKind, WaitReason, WaitSubject};
use serde_json::json;

use super::Listener;
use super::observed::ObservedCloud;
use crate::balancer::{self, API_PORT};

const SUBJECT: &str = "the endpoints that have been healthy";

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum CloudHealthWait {
    #[error("no back end is healthy; start what is to listen on port {port}, or correct `healthCheck`")]
    NoHealthyBackend { port: u16, was_up: bool, may_be_starting: bool, backends: Vec<Name> },
}

impl WaitReason for CloudHealthWait {
    fn wait_kind(&self) -> WaitKind {
        let Self::NoHealthyBackend { may_be_starting, .. } = self;
        if *may_be_starting { WaitKind::Soon } else { WaitKind::Blocked }
    }

    fn waits_on(&self) -> Vec<WaitSubject> {
        let Self::NoHealthyBackend { backends, .. } = self;
        backends.iter().cloned().map(WaitSubject::Machine).collect()
    }

    fn is_outage(&self) -> bool {
        matches!(self, Self::NoHealthyBackend { was_up: true, .. })
    }
}

/// Whether the listener is for the API of a cluster that is not known to have been made. Its first control plane must
/// be a member before it can be healthy, and the cluster reports for itself until then.
fn is_new_api(listener: &Listener, input: &ProviderInput<'_>) -> bool {
    let mut demands = listener.backend_pools.iter().filter_map(|pool| input.demands.get(pool));
    listener.backend_port == API_PORT
        && demands.any(|demand| match demand {
            PoolDemand::Cluster(need) => need.api_endpoint.is_none(),
            PoolDemand::Frozen => true,
            PoolDemand::Free => false,
        })
}

impl ObservedCloud {
    /// Only reports: no step waits for an endpoint's health. `plan` must hold the rest of the provider's plan.
    pub(super) fn report_health(&self, listeners: &[Listener], input: &ProviderInput<'_>, plan: &mut Plan) {
        let provider = &self.cloud().path;
        let recorded: BTreeSet<String> = input.env.stored.trials.last_good(provider, SUBJECT).unwrap_or_default();
        let (mut has_worked, is_built) = (BTreeSet::new(), plan.is_converged());
        for listener in listeners {
            // The record names the public address, so an endpoint that is destroyed and made again starts afresh.
            let endpoint = self.address_of(&listener.address).map(|address| format!("{address}:{}", listener.port));
            let members: Vec<_> = self.listing.resources.values().filter(|it| listener.has_member(&it.key)).collect();
            let is_up = members.iter().any(|member| member.is_healthy());
            let was_up = endpoint.as_ref().is_some_and(|endpoint| recorded.contains(endpoint));
            if is_up || was_up {
                has_worked.extend(endpoint);
            }
            if !is_up && (was_up || (is_built && !is_new_api(listener, input))) {
                let reason = CloudHealthWait::NoHealthyBackend {
                    port: listener.backend_port,
                    was_up,
                    may_be_starting: members.iter().any(|member| self.is_new_member(&member.key)),
                    backends: listener.members.iter().map(|(server, _)| server.tags.name.clone()).collect(),
                };
                plan.wait(&provider.child(balancer::KEY), Target::part(listener.endpoint.as_str()), &reason);
            }
        }
        if has_worked != recorded {
            plan.last_good(provider, SUBJECT, json!(has_worked));
        }
    }
}
