//! Edits that a provider does not carry out. What was in force stays so until the tree changes again.

use std::collections::BTreeMap;

use orbiter_engine::model::{Endpoint, PoolDemand};
use orbiter_engine::names::Name;
use orbiter_engine::plan::{WaitKind, WaitReason};

#[derive(Clone, Debug, thiserror::Error, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum RefusedEdit {
    /// The kubelets and the certificates of a cluster name this endpoint.
    #[error("the endpoints stay as they are, since a cluster has its API at {}:{}; put that endpoint back, with the \
             back-end port {}. To move the API, add a second endpoint and name it in `controlPlane.endpoint`", .0.address, .0.port, .0.backend_port)]
    ApiEndpointMoved(Endpoint),
    /// A key that limited access is gone from the tree. `consent` is the line that asks for the wider access.
    #[error("{key} is gone, which would widen access, so the earlier settings stay; put it back, or write `{consent}`")]
    AccessWidened { key: String, consent: &'static str },
}

impl RefusedEdit {
    pub fn allow_dropped(endpoint: &Name) -> Self {
        Self::AccessWidened { key: format!("`allow` of the endpoint {endpoint}"), consent: "allow: 0.0.0.0/0" }
    }
}

impl WaitReason for RefusedEdit {
    fn wait_kind(&self) -> WaitKind {
        WaitKind::Blocked
    }
}

/// The endpoints that the provider's clusters use for their APIs.
pub fn api_endpoints(demands: &BTreeMap<Name, PoolDemand>) -> impl Iterator<Item = &Endpoint> {
    let needs = demands.values().filter_map(|demand| match demand {
        PoolDemand::Cluster(need) => Some(need),
        PoolDemand::Free | PoolDemand::Frozen => None,
    });
    needs.flat_map(|need| need.api_endpoint.iter().chain(&need.former_api_endpoints))
}
