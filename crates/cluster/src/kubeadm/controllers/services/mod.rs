//! Gives each Service of type `LoadBalancer` one of the providers' `services.addresses`.
//!
//! The address goes into the Service's status, from where kube-proxy routes it on every node. The provider is told which
//! addresses are in use, and its balancer keeps each on one node.

mod assign;
mod observe;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

pub use observe::{ObservedServices, ServicesWatch};
use orbiter_engine::kind::ClusterPlan;
use orbiter_engine::model::{ServiceAddress, ServiceHealthCheck};
use orbiter_engine::names::{PoolRef, TreePath};
use orbiter_engine::plan::{Action, Plan, Target, WaitKind, WaitReason};
use orbiter_engine::state::StoredState;
use orbiter_kube::{ApiConnection, ServedResource};
use serde_json::json;

use super::address;
use crate::kubeadm::config::controllers::ServicesConfig;
use crate::kubeadm::config::{ClusterConfig, POOL_LABEL};
use crate::kubeadm::observe::RoundContext;
use crate::kubeadm::state::ClusterState;

/// The field manager of a Service's status, which marks the address as Orbiter's.
const MANAGER: &str = "orbiter-services";
/// The subject of [`LastHolders`] among the cluster's last good values.
const RECORD: &str = "the addresses of Services";
const KUBE_PROXY_HEALTH_PORT: u16 = 10256;
const KUBELET_HEALTH_PORT: u16 = 10248;

/// By address, the `NAMESPACE/NAME` of the Service that had it last. A Service that comes back gets it again.
type LastHolders = BTreeMap<Ipv4Addr, String>;

impl ServicesConfig {
    pub fn was_ever_used(&self, stored: &StoredState, cluster: &TreePath) -> bool {
        !self.pools.is_empty() || !last_holders(stored, cluster).is_empty()
    }
}

fn last_holders(stored: &StoredState, cluster: &TreePath) -> LastHolders {
    stored.trials.last_good(cluster, RECORD).unwrap_or_default()
}

#[derive(Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
enum ServiceWait<'a> {
    #[error(
        "its externalTrafficPolicy is Local, and none of its pods runs on {0}, which hosts its address; \
         run one there, or set the policy to Cluster"
    )]
    NoLocalPod(&'a PoolRef),
}

impl WaitReason for ServiceWait<'_> {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Blocked
    }
}

fn target_of(service: &observe::BalancedService) -> Target {
    Target::part(format!("Service {}", service.key()))
}

pub fn plan(
    round: &RoundContext<'_>,
    state: &ClusterState,
    observed: &ObservedServices,
    connection: &ApiConnection,
    planned: &mut ClusterPlan,
) {
    let (pools, path, plan) = (&round.config.controllers.services.pools, &round.config.path, &mut planned.plan);
    let earlier = last_holders(&round.env.stored, path);
    let assigned = assign::assign(&observed.services, &pools.values().flatten().copied().collect(), &earlier);
    if assigned.holders != earlier {
        plan.last_good(path, RECORD, json!(assigned.holders));
    }
    assigned.refusals.iter().for_each(|(service, why)| plan.notice(path, target_of(service), why));
    for (service, address) in &assigned.changes {
        plan_status(service, *address, connection, path, plan);
    }
    let nodes = state.api.iter().flat_map(|api| &api.nodes);
    let pool_names: BTreeMap<_, _> = nodes.filter_map(|it| Some((&it.name, it.labels.get(POOL_LABEL)?))).collect();
    for (pool, addresses) in pools {
        let mut in_use = Vec::new();
        for (service, address) in assigned.kept.iter().filter(|(_, address)| addresses.contains(address)) {
            let ready_on = observed.ready_nodes.get(&service.key());
            let is_in_pool = |node: &String| pool_names.get(node).is_some_and(|name| *name == pool.pool.as_str());
            let is_servable = service.health_check_port.is_none() || ready_on.into_iter().flatten().any(is_in_pool);
            if !is_servable && ready_on.is_some() {
                plan.wait(path, target_of(service), &ServiceWait::NoLocalPod(pool));
            }
            let health_check =
                service.health_check_port.map_or(node_check(round.config), ServiceHealthCheck::LocalPods);
            in_use.push(ServiceAddress { address: *address, ports: service.ports.clone(), health_check, is_servable });
        }
        if let Some(need) = planned.needs.as_mut().and_then(|needs| needs.pools.get_mut(pool)) {
            in_use.sort_by_key(|service| service.address);
            need.services = Some(in_use);
        }
    }
}

fn node_check(config: &ClusterConfig) -> ServiceHealthCheck {
    let has_usual_proxy = !config.disables("proxy") && !config.kube_proxy.contains_key("healthzBindAddress");
    ServiceHealthCheck::Node(if has_usual_proxy { KUBE_PROXY_HEALTH_PORT } else { KUBELET_HEALTH_PORT })
}

/// The write holds only for the version that was observed, so that two Services never get the same address.
fn plan_status(
    service: &observe::BalancedService,
    given: Option<Ipv4Addr>,
    connection: &ApiConnection,
    cluster: &TreePath,
    plan: &mut Plan,
) {
    let text = match given {
        Some(given) => format!("give it the address {given}"),
        None => format!("take the address {} back", service.ingress.join(", ")),
    };
    let status = json!({"loadBalancer": {"ingress": given.map(|ip| json!([{"ip": ip, "ipMode": "VIP"}]))}});
    let object = address(ServedResource::core("services"), &service.namespace, &service.name);
    let (connection, version) = (connection.clone(), service.resource_version.clone());
    let work = move |_| async move { connection.patch_status(&object, MANAGER, &version, &status).await };
    plan.step(cluster, target_of(service), [Action::safe(text)], work);
}
