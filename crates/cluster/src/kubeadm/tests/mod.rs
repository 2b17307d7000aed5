//! Tests of the planner on a simulated cluster, and of the pure parts on their own.

mod crashes;
mod credentials;
mod delivery;
mod detach;
mod egress;
mod formats;
mod hosts;
mod kube_proxy;
mod lifecycle;
mod pod_network;
mod random;
pub mod simulator;
mod stopping;
mod text;
mod trials;
mod versions;

use std::time::Duration;

use orbiter_artifacts::NodeRole;
use orbiter_engine::model::Facts;
use orbiter_engine::names::{Name, OrbId, PoolRef, TreePath};
use orbiter_engine::state::StoredState;
use serde_json::json;

use super::cluster_record::ClusterRecord;
use super::config::{ApiEndpoint, ClusterConfig, NodePool};
use super::pki;
use super::probe::SCRIPT_NAME;
use super::spec::Network;

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn pool(role: NodeRole) -> PoolRef {
    PoolRef { provider: name("dc"), pool: name(if role == NodeRole::Worker { "w" } else { "cp" }) }
}

/// The facts of a host on which the cluster's probe has printed this.
pub fn facts(probed: &str) -> Facts {
    Facts { scripts: [(SCRIPT_NAME.to_owned(), probed.to_owned())].into(), ..Facts::default() }
}

/// A state with new keys for the cluster at `path`.
pub fn state_with_keys(path: &TreePath) -> StoredState {
    let mut stored = StoredState::new(OrbId::random());
    let secrets = pki::requests().into_iter().map(|request| (request.name, (request.generate)().unwrap()));
    stored.secrets.insert(path.clone(), secrets.collect());
    stored
}

pub fn record() -> ClusterRecord {
    let record = json!({
        "founder": "0b", "founderAddress": "203.0.113.1", "complete": true, "userNamespace": false,
        "fixed": {
            "endpoint": "203.0.113.10:8443", "apiPort": 6443, "podCidr": "10.244.0.0/16",
            "serviceCidr": "10.96.0.0/12", "dnsDomain": "cluster.local", "network": "bridge",
        },
    });
    serde_json::from_value(record).unwrap()
}

pub fn config(control_planes: usize, workers: usize, elastic: bool) -> ClusterConfig {
    let pool = |role, nodes| NodePool {
        reference: pool(role),
        role,
        nodes,
        takes_all: false,
        is_size_default: false,
        elastic,
        drops_foreign_sources: false,
        labels: Default::default(),
        taints: Vec::new(),
    };
    ClusterConfig {
        backup: None,
        path: TreePath::cluster(&name("main")),
        adopt: false,
        detach: false,
        egress: Default::default(),
        bastion_egress: Default::default(),
        networks: Vec::new(),
        registry_files: Default::default(),
        has_registries: false,
        retry_after: None,
        requested_drain: None,
        rotate_after: None,
        pool_kubelets: Default::default(),
        version: "1.32.3".parse().unwrap(),
        pools: vec![pool(NodeRole::ControlPlane, control_planes), pool(NodeRole::Worker, workers)],
        endpoint: Some(ApiEndpoint::Outside { address: "192.0.2.1".to_owned(), port: 443 }),
        shares_api_port: false,
        pod_cidr: "10.244.0.0/16".parse().unwrap(),
        service_cidr: "10.96.0.0/12".parse().unwrap(),
        dns_domain: "cluster.local".to_owned(),
        network: Network::Bridge,
        ignore_network_policies: false,
        hardening: Default::default(),
        kubeadm: Default::default(),
        kubelet: Default::default(),
        kube_proxy: Default::default(),
        containerd: Default::default(),
        replace_unhealthy_after: None,
        drain_timeout: Duration::from_mins(5),
        artifacts: Default::default(),
        controllers: Default::default(),
    }
}
