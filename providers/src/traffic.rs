//! Combines the load balancer and the firewall that a provider can run on its own hosts.

use std::collections::BTreeMap;

use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::{DesiredHost, Endpoint, FactsRequest, ProviderOffer};
use orbiter_engine::names::{Name, TreePath};
use orbiter_engine::plan::{Plan, Target};
use orbiter_engine::tree::{Adapt, Orb};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::balancer::services::{self, ServiceAddresses};
use crate::balancer::{self, Balancer, BalancerDecision, Frontend, Revisions};
use crate::firewall::{self, Firewall, FirewallPolicy, FirewallSpec};
use crate::site::{Site, has_frozen_pool};

pub struct Traffic {
    provider: Name,
    pub balancer: Option<Balancer>,
    firewall: Option<Firewall>,
}

#[derive(Serialize, Deserialize)]
struct TrafficBaseline {
    policy: FirewallPolicy,
    frontends: BTreeMap<Name, Frontend>,
}

impl Traffic {
    /// Adds the balancer's endpoints to `offer`, which has the provider's pools.
    pub fn read(adapt: &mut Adapt<'_>, firewall: Option<FirewallSpec>, offer: &mut ProviderOffer) -> Option<Self> {
        let firewall = firewall.map(|spec| spec.check(adapt, offer));
        let (is_whole, provider_stays) = (adapt.is_whole(), !adapt.flags().destroy);
        let known = is_whole.then_some(&*offer);
        let balancer = adapt.child(balancer::KEY, "LoadBalancer", |child| balancer::adapt(child, known));
        // A cluster that is destroyed along with the provider still names its endpoint.
        let offered = balancer.iter().filter(|it| !(it.destroy && provider_stays));
        for (name, frontend) in offered.flat_map(|it| &it.frontends) {
            offer.endpoints.insert(name.clone(), Endpoint::from(frontend));
            if frontend.port == frontend.backend_port && frontend.backend_pools.contains(&frontend.hosted_on) {
                offer.endpoints_sharing_port.insert(name.clone());
            }
            offer.networks.push(std::net::IpAddr::from(frontend.address.value).into());
        }
        for services in balancer.iter().filter(|it| !it.destroy).flat_map(|it| &it.services) {
            offer.service_addresses.insert(services.hosted_on.clone(), services.addresses.value.clone());
        }
        Some(Self { provider: adapt.name()?, balancer, firewall })
    }

    pub fn firewall_only(provider: Name, firewall: Option<Firewall>) -> Self {
        Self { provider, balancer: None, firewall }
    }

    pub fn has_firewall(&self) -> bool {
        self.policy().filters_any()
    }

    fn policy(&self) -> FirewallPolicy {
        FirewallPolicy::new(self.firewall.as_ref(), self.balancer.as_ref())
    }

    fn is_balancer_destroyed(&self) -> bool {
        self.balancer.as_ref().is_some_and(|balancer| balancer.destroy)
    }

    pub fn facts_request(&self) -> FactsRequest {
        let mut request = firewall::facts_request(self.firewall.is_some() || self.balancer.is_some());
        if self.balancer.is_some() {
            request.extend(balancer::facts_request());
        }
        if self.services().is_some() {
            request.extend(services::facts_request());
        }
        request
    }

    pub fn services(&self) -> Option<&ServiceAddresses> {
        self.balancer.as_ref().filter(|balancer| !balancer.destroy)?.services.as_ref()
    }

    /// `None` leaves the hosts as they are.
    fn decide_services(&self, site: &Site<'_>, plan: &mut Plan) -> Option<BTreeMap<Name, DesiredHost>> {
        match self.services() {
            Some(services) => services.decide(&TreePath::provider(&self.provider).child(balancer::KEY), site, plan),
            None => (!has_frozen_pool(site.input)).then(BTreeMap::new),
        }
    }

    fn settings(&self) -> TrafficBaseline {
        let balancer = self.balancer.as_ref().filter(|balancer| !balancer.destroy);
        TrafficBaseline {
            policy: self.policy(),
            frontends: balancer.map(|balancer| balancer.frontends.clone()).unwrap_or_default(),
        }
    }

    /// See `Reviewable::baseline`.
    pub fn baseline(&self) -> Value {
        json!(self.settings())
    }

    /// See `Reviewable::check_edit`.
    pub fn check_edit(&self, orb: &Orb, baseline: &Value, review: &mut Plan) {
        let (Ok(old), new) = (TrafficBaseline::deserialize(baseline), self.settings()) else { return };
        let [tree, in_force] = [&new, &old].map(|settings| Vec::from_iter(&settings.frontends));
        if let Some(refusal) = balancer::dropped_allow_list(&tree, &in_force) {
            review.wait(&TreePath::provider(&self.provider), Target::part(balancer::KEY), &refusal);
        }
        let clusters = orb.clusters.values().map(|entry| &entry.adapted);
        let hosted = clusters.filter(|cluster| cluster.pools().iter().any(|pool| pool.provider == self.provider));
        let openings: Vec<_> = hosted.flat_map(|cluster| cluster.public_ports()).collect();
        let (policies, openings) = ([&old.policy, &new.policy], Vec::from_iter(&openings));
        firewall::check_edit(&self.provider, policies, self.is_balancer_destroyed(), &openings, review);
    }

    fn site<'a>(&self, input: &'a ProviderInput<'a>) -> Site<'a> {
        let machines = input.fleet.inventories.get(&self.provider).into_iter().flat_map(|found| &found.machines);
        Site { input, hosts: machines.filter_map(|machine| input.fleet.hosts.get(&machine.name)).collect() }
    }

    fn decide_balancer(&self, revisions: &Revisions, site: &Site<'_>) -> Option<BalancerDecision> {
        let (trials, path) = (&site.input.env.stored.trials, TreePath::provider(&self.provider));
        Some(self.balancer.as_ref()?.decide(revisions, site, &|endpoints| firewall::admits(trials, &path, endpoints)))
    }

    pub fn desired(&self, input: &ProviderInput<'_>) -> BTreeMap<TreePath, BTreeMap<Name, DesiredHost>> {
        let (path, site) = (TreePath::provider(&self.provider), self.site(input));
        let revisions = Revisions::new(&self.provider, self.balancer.as_ref(), &site);
        let policy = self.policy();
        let filtered = site.hosts.iter().filter(|host| policy.filters(&host.machine.pool.pool));
        let of_firewall = filtered.map(|host| (host.name().clone(), firewall::desired())).collect();
        let mut desired = BTreeMap::from([(path.child("firewall"), of_firewall)]);
        if let Some(decision) = self.decide_balancer(&revisions, &site) {
            desired.insert(path.child(balancer::KEY), decision.desired);
        } else if !revisions.is_refused() && !has_frozen_pool(input) {
            // A balancer that left the tree is removed, unless a paused or unknown cluster may still rely on it.
            desired.insert(path.child(balancer::KEY), BTreeMap::new());
        }
        let of_services = self.decide_services(&site, &mut Plan::default());
        desired.extend(of_services.map(|by_host| (path.child(balancer::KEY).child(services::KEY), by_host)));
        desired
    }

    pub fn plan(&self, input: &ProviderInput<'_>) -> Plan {
        let site = self.site(input);
        let revisions = Revisions::new(&self.provider, self.balancer.as_ref(), &site);
        let mut plan = self.decide_balancer(&revisions, &site).unwrap_or_default().plan;
        revisions.plan(&mut plan);
        self.decide_services(&site, &mut plan);
        if let Some(mut in_force) = revisions.in_force() {
            in_force.services = self.services().cloned();
            let path = TreePath::provider(&self.provider);
            firewall::plan(&path, self.firewall.as_ref(), &in_force, self.is_balancer_destroyed(), &site, &mut plan);
        }
        plan
    }
}
