//! The settings of the controllers, once they are checked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use orbiter_engine::names::PoolRef;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, ScalarOr};

use super::access::AccessConfig;
use crate::kubeadm::spec::Spec;

#[derive(Default)]
pub struct ControllersConfig {
    pub access: AccessConfig,
    pub storage: StorageConfig,
    pub services: ServicesConfig,
}

impl ControllersConfig {
    pub fn adapt(adapt: &mut Adapt<'_>, spec: &Spec) -> Self {
        Self {
            access: AccessConfig::adapt(adapt, spec),
            storage: StorageConfig { is_enabled: spec.local_storage, discards: adapt.discards() },
            services: ServicesConfig::adapt(adapt, spec),
        }
    }
}

#[derive(Default)]
pub struct StorageConfig {
    /// The value of `localStorage`.
    pub is_enabled: Option<bool>,
    pub discards: BTreeSet<String>,
}

#[derive(Default)]
pub struct ServicesConfig {
    /// The addresses that each pool of the cluster hosts.
    pub pools: BTreeMap<PoolRef, BTreeSet<Ipv4Addr>>,
}

impl ServicesConfig {
    pub fn adapt(adapt: &mut Adapt<'_>, spec: &Spec) -> Self {
        let workers = spec.workers.iter().map(|workers| (&workers.provider, &workers.pool));
        let mut pools = BTreeMap::new();
        for (provider, pool) in workers.chain([(&spec.control_plane.provider, &spec.control_plane.pool)]) {
            let offered = adapt.offer(provider).and_then(|mut offer| offer.service_addresses.remove(&pool.value));
            let reference = PoolRef { provider: provider.value.clone(), pool: pool.value.clone() };
            pools.extend(offered.map(|addresses| (reference, addresses)));
        }
        // In this mode every node has each address, and traffic passes the input chain, where the balancer drops it.
        if let Some(At { value: ScalarOr::Full(settings), place }) = &spec.kube_proxy
            && settings.get("mode").is_some_and(|mode| mode.as_str() == Some("ipvs"))
            && !pools.is_empty()
        {
            let message = "kube-proxy's mode ipvs cannot serve the load balancer's `services`";
            adapt.mistake(place, message, "use nftables or iptables, or remove `services`");
        }
        Self { pools }
    }
}
