//! Chooses each pool's balancer spec: the tree's, or the last good one if the tree's has failed or is refused.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::disruption::Change;
use orbiter_engine::model::{Endpoint, Host, PoolDemand};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Goal, Plan, Target};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::spec::clash;
use super::{Balancer, Frontend, KEY, RefusedEdit, observe};
use crate::site::Site;
use crate::spec::limits;

pub type Endpoints = BTreeMap<Name, Frontend>;

/// The endpoints of one hosting pool. A revision names no machine, so a join or a removal does not change it.
#[derive(Clone)]
pub(super) struct EndpointsRevision {
    pub endpoints: Endpoints,
    pub digest: String,
}

impl EndpointsRevision {
    fn of(endpoints: Endpoints) -> Option<Self> {
        let digest = hex::encode(&Sha256::digest(json!(endpoints).to_string())[..8]);
        (!endpoints.is_empty()).then_some(Self { endpoints, digest })
    }
}

pub(super) struct PoolRevisions {
    /// Names the pool's spec in changes and in the record of last good values.
    pub subject: String,
    /// The tree's revision, or the last good one while the tree's is refused. `None` if the pool is to host nothing.
    pub wanted: Option<EndpointsRevision>,
    pub last_good: Option<EndpointsRevision>,
    /// The pool, or a back-end pool of its last good spec, belongs to a cluster that is paused or unknown.
    pub is_frozen: bool,
    /// The state branch has a spec for the pool that no host is to run any more.
    has_stale_record: bool,
}

impl PoolRevisions {
    pub fn change_to(&self, revision: &EndpointsRevision) -> Change {
        Change::new(&self.subject, &revision.digest)
    }

    /// The subject of the record that lists the pool's addresses and endpoints which have been observed to work.
    pub fn health_subject(&self) -> String {
        format!("what has worked of {}", self.subject)
    }
}

pub struct Revisions {
    pub(super) provider: TreePath,
    pub(super) pools: BTreeMap<Name, PoolRevisions>,
    refusal: Option<RefusedEdit>,
}

impl Revisions {
    pub fn new(provider: &Name, balancer: Option<&Balancer>, site: &Site<'_>) -> Self {
        let path = TreePath::provider(provider);
        let tree: Vec<_> = balancer.iter().filter(|it| !it.destroy).flat_map(|it| &it.frontends).collect();
        let with_machines = site.hosts.iter().map(|host| &host.machine.pool.pool);
        let names: BTreeSet<_> = with_machines.chain(tree.iter().map(|(_, it)| &it.hosted_on)).collect();
        let mut pools = BTreeMap::new();
        for pool in names {
            let subject = format!("the balancer on {provider}/{pool}");
            let hosted = tree.iter().filter(|(_, frontend)| frontend.hosted_on == *pool);
            let wanted = EndpointsRevision::of(hosted.map(|(name, it)| ((*name).clone(), (*it).clone())).collect());
            let recorded = site.input.env.stored.trials.last_good(&path, &subject).and_then(EndpointsRevision::of);
            // Without a balancer in the tree, the probe does not look for its files.
            let is_blank = |host: &Host| host.facts().is_some_and(|facts| observe::files(facts).is_empty());
            let is_gone = balancer.is_some() && site.pool(pool).all(is_blank);
            let has_stale_record = recorded.is_some() && is_gone;
            let last_good = if is_gone { None } else { recorded };
            let backends = last_good.iter().flat_map(|it| it.endpoints.values()).flat_map(|it| &it.backend_pools);
            let is_frozen = backends.chain([pool]).any(|pool| *site.demand(pool) == PoolDemand::Frozen);
            pools.insert(pool.clone(), PoolRevisions { subject, wanted, last_good, is_frozen, has_stale_record });
        }

        let in_force: Vec<_> = pools.values().flat_map(|pool| &pool.last_good).flat_map(|it| &it.endpoints).collect();
        let kept = if tree.is_empty() { Endpoints::new() } else { kept_for_move(site, &tree, &in_force) };
        let with_kept: Vec<_> = tree.iter().copied().chain(&kept).collect();
        let refusal = moved_api(site, &with_kept, &in_force).or_else(|| dropped_allow_list(&tree, &in_force));
        for (name, frontend) in kept {
            let Some(pool) = pools.get_mut(&frontend.hosted_on) else { continue };
            let mut endpoints = pool.wanted.take().map(|wanted| wanted.endpoints).unwrap_or_default();
            endpoints.insert(name, frontend);
            pool.wanted = EndpointsRevision::of(endpoints);
        }
        let refusal = if site.input.goal == Goal::Present { refusal } else { None };
        if refusal.is_some() {
            for pool in pools.values_mut() {
                pool.wanted.clone_from(&pool.last_good);
            }
        }
        Self { provider: path, pools, refusal }
    }

    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Every endpoint that a host may be serving now, for the firewall to admit. `None` if that is not known.
    pub fn in_force(&self) -> Option<Balancer> {
        if self.is_refused() && self.pools.values().all(|pool| pool.last_good.is_none()) {
            return None;
        }
        let wanted = self.pools.values().flat_map(|pool| &pool.wanted);
        let mut frontends: Endpoints = wanted.flat_map(|it| it.endpoints.clone()).collect();
        let hosting = self.pools.values().filter(|pool| pool.wanted.is_some() || pool.is_frozen);
        let earlier = hosting.flat_map(|pool| &pool.last_good).flat_map(|it| it.endpoints.values());
        for frontend in earlier {
            let mut names = (0..).filter_map(|number: u32| format!("last-good-{number}").parse::<Name>().ok());
            let free = names.find(|name| !frontends.contains_key(name));
            frontends.extend(free.map(|name| (name, frontend.clone())));
        }
        Some(Balancer { path: self.provider.child(KEY), destroy: false, frontends, services: None })
    }

    /// Reports a refusal, and forgets the spec of each pool that hosts nothing any more.
    pub fn plan(&self, plan: &mut Plan) {
        if let Some(refusal) = &self.refusal {
            plan.wait(&self.provider, Target::part(KEY), refusal);
        }
        for pool in self.pools.values() {
            if pool.has_stale_record || (pool.wanted.is_none() && pool.last_good.is_some() && !pool.is_frozen) {
                plan.last_good(&self.provider, &pool.subject, json!({}));
                plan.last_good(&self.provider, pool.health_subject(), json!([]));
            }
        }
    }
}

fn serves(frontend: &Frontend, api: &Endpoint) -> bool {
    frontend.address.to_string() == api.address
        && (frontend.port, frontend.backend_port) == (api.port, api.backend_port)
}

/// The endpoints that the tree has dropped or edited, and that serve beside its own until their cluster has moved.
fn kept_for_move(site: &Site<'_>, tree: &[(&Name, &Frontend)], in_force: &[(&Name, &Frontend)]) -> Endpoints {
    let mut kept = Endpoints::new();
    for api in super::api_endpoints(site.input.demands).filter(|api| !tree.iter().any(|(_, it)| serves(it, api))) {
        let Some((_, old)) = in_force.iter().find(|(_, old)| serves(old, api)) else { continue };
        let name = format!("former-{}-{}", api.address.replace('.', "-"), api.port).parse::<Name>();
        if let Ok(name) = name
            && tree.iter().all(|(own, new)| **own != name && clash(old, own, new).is_none())
        {
            kept.insert(name, (*old).clone());
        }
    }
    kept
}

/// Refuses the tree if it lacks a cluster's API endpoint that the hosts still serve.
fn moved_api(site: &Site<'_>, tree: &[(&Name, &Frontend)], in_force: &[(&Name, &Frontend)]) -> Option<RefusedEdit> {
    let has = |frontends: &[(&Name, &Frontend)], api: &Endpoint| frontends.iter().any(|(_, it)| serves(it, api));
    let is_served = |api: &Endpoint| has(in_force, api) || site.hosts.iter().any(|host| observe::binds(host, api));
    let moved = super::api_endpoints(site.input.demands).find(|api| !has(tree, api) && is_served(api))?;
    Some(RefusedEdit::ApiEndpointMoved(moved.clone()))
}

pub fn dropped_allow_list(tree: &[(&Name, &Frontend)], in_force: &[(&Name, &Frontend)]) -> Option<RefusedEdit> {
    let had_one = |name: &Name, new: &Frontend| {
        let mut limited = in_force.iter().filter(|(_, old)| limits(&old.allow));
        limited.any(|(old_name, old)| *old_name == name || (old.address == new.address && old.port == new.port))
    };
    let (name, _) = tree.iter().find(|(name, new)| new.allow.is_none() && had_one(name, new))?;
    Some(RefusedEdit::allow_dropped(name))
}
