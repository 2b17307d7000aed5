//! The keys of a pool whose machines its provider makes.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::Ipv4Net;
use orbiter_engine::model::{DesiredHost, MaintenanceRequests, PoolOffer, ProviderOffer, Window};
use orbiter_engine::moment::Moment;
use orbiter_engine::names::Name;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, OneOrMany};
use schemars::JsonSchema;
use serde::Deserialize;

use super::machine_name;
use super::requests::{PerMachine, PoolRequests};
use crate::spec::{HostLayer, HostReader, HostSpec, RolloutSpec, add_requests};

const MAX_MACHINES: u32 = 10_000;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct PoolSpec {
    /// How many machines the pool has, unless a cluster's `nodes` sizes it.
    pub count: Option<u32>,
    /// Merged over the provider's.
    pub host: Option<HostSpec>,
    /// How fast disruptive steps go through the pool.
    pub rollout: RolloutSpec,
    /// When disruptive steps may start. Default: at any time.
    pub maintenance: OneOrMany<Window>,
    /// Reboots each of its machines once, after this time.
    pub reboot_after: Option<Moment>,
    /// Upgrades the OS packages of each of its machines once, after this time.
    pub upgrade_after: Option<Moment>,
    /// Replaces each of its machines once, after this time.
    pub replace_after: Option<Moment>,
    /// Tries a change that has failed on any of its machines once more, after this time.
    pub retry_after: Option<Moment>,
    /// Reboots, upgrades, replacements and retries of single machines, by name.
    pub per_machine: PerMachine,
}

#[derive(Clone, Default)]
pub struct Pool {
    pub offer: PoolOffer,
    pub desired: Arc<DesiredHost>,
    pub requests: PoolRequests,
}

pub fn read(
    adapt: &mut Adapt<'_>,
    host: Option<HostSpec>,
    requests: &MaintenanceRequests,
    pools: BTreeMap<At<Name>, PoolSpec>,
) -> BTreeMap<Name, Pool> {
    let mut reader = HostReader::default();
    let host = reader.narrow(adapt, &HostLayer::default(), host);
    let read_pool = |(name, spec): (At<Name>, PoolSpec)| {
        if adapt.name().is_some_and(|provider| machine_name(&provider, &name, 99_999).is_none()) {
            let message = "machines are named PROVIDER-POOL-NUMBER, which would be over 63 characters";
            adapt.mistake(&name.place, message, "shorten the name of the pool or of the provider");
        }
        if let Some(count) = spec.count.filter(|count| *count > MAX_MACHINES) {
            let message = format!("the pool counts {count} machines, and one holds at most {MAX_MACHINES}");
            adapt.mistake(&name.place, message, "lower its `count`");
        }
        let size = spec.count.map(|count| count as usize);
        let offer = PoolOffer { size, rollout: spec.rollout.with(spec.maintenance) };
        let times = [spec.reboot_after, spec.upgrade_after, spec.replace_after, spec.retry_after];
        let requests = PoolRequests::read(adapt, &name, add_requests(requests, times), spec.per_machine);
        (name.value, Pool { offer, requests, desired: reader.narrow(adapt, &host, spec.host).finish(adapt) })
    };
    pools.into_iter().map(read_pool).collect()
}

pub fn offer(pools: &BTreeMap<Name, Pool>, network: Ipv4Net) -> ProviderOffer {
    let pools = pools.iter().map(|(name, pool)| (name.clone(), pool.offer.clone())).collect();
    ProviderOffer { pools, networks: vec![network.into()], ..ProviderOffer::default() }
}
