//! One query's result, and what follows from it for each machine. The journal makes up for the lag of the listing.
//!
//! A machine is offered to clusters only once its host key is stored. So SSH never meets an unknown host key, and no
//! cluster holds a machine that was not offered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use orbiter_engine::model::{CloudInstance, Endpoint, Machine, MaintenanceRequests, Power, SshAccess};
use orbiter_engine::names::{Name, PoolRef};
use orbiter_engine::secret::Secret;

use super::ensure::CloudExecutor;
use super::ingress::Ingress;
use super::journal::{self, Journal, RecentRequests, RequestVerb};
use super::listing::CloudListing;
use super::spec::Cloud;
use super::template::ServerTemplate;
use super::{CloudResource, ResourceKey, Server, ServerState, Tier};

pub struct ObservedCloud {
    pub executor: CloudExecutor,
    pub listing: Arc<CloudListing>,
    /// The maintenance requests of each machine, by server id.
    pub requests: BTreeMap<String, MaintenanceRequests>,
    /// By pool.
    pub templates: BTreeMap<Name, ServerTemplate>,
    /// The last ingress settings that were not refused.
    pub accepted: Option<Ingress>,
    pub journal: Journal,
    /// The API requests that the listing may not show yet.
    pub recent: RecentRequests,
    /// The API requests that are younger than a boot may take.
    pub booting: RecentRequests,
    pub key: Option<Secret>,
    pub has_other_orb_of_same_name: bool,
}

impl ObservedCloud {
    pub fn cloud(&self) -> &Cloud {
        &self.executor.cloud
    }

    pub fn is_deleting(&self, server: &Server) -> bool {
        server.state == ServerState::Deleting
            || self.recent.get(&journal::machine(&server.tags.name)) == Some(&RequestVerb::Delete)
    }

    /// Whether the resource was deleted, and is listed only until it has drained or the listing has caught up.
    pub fn is_being_deleted(&self, resource: &CloudResource) -> bool {
        resource.is_draining() || self.recent.get(&resource.key.to_string()) == Some(&RequestVerb::Delete)
    }

    pub fn live(&self) -> impl Iterator<Item = &Server> {
        self.listing.servers.iter().filter(|server| !self.is_deleting(server))
    }

    pub fn is_offered(&self, server: &Server) -> bool {
        self.journal.host_keys.contains_key(&server.id)
    }

    /// A missing host key alone does not prove that SSH never reached a machine: the state may be an older copy.
    pub fn was_never_reached(&self, server: &Server) -> bool {
        let asked = self.journal.asked.get(&journal::machine(&server.tags.name));
        matches!(asked, Some((RequestVerb::Create, _))) && !self.listing.new_host_keys.contains_key(&server.id)
    }

    pub fn is_outdated(&self, server: &Server) -> bool {
        self.templates.get(&server.tags.pool).is_some_and(|template| template.is_outdated(server))
            || self.requests.get(&server.id).is_some_and(|requests| requests.outdated)
    }

    pub fn power(&self, server: &Server) -> Power {
        let subject = journal::machine(&server.tags.name);
        match server.state {
            ServerState::Stopped if self.recent.get(&subject) != Some(&RequestVerb::Start) => Power::Off,
            ServerState::Running if !self.booting.contains_key(&subject) => Power::On,
            _ => Power::Booting,
        }
    }

    /// The public address that the cloud has given to an `addressName`.
    pub fn address_of(&self, name: &str) -> Option<&String> {
        let mut addresses = self.listing.resources.values().filter(|it| it.key.kind.tier == Tier::Address);
        addresses.find(|it| it.key.name == name)?.address.as_ref()
    }

    /// The machine that a load balancer member sends traffic to.
    pub fn served_by(&self, key: &ResourceKey) -> Option<&Server> {
        self.live().find(|server| server.is_target_of(key))
    }

    /// Whether a member is so new that its load balancer may not have found it healthy yet.
    pub fn is_new_member(&self, key: &ResourceKey) -> bool {
        self.booting.get(&key.to_string()) == Some(&RequestVerb::Create)
    }

    /// The journal's subjects whose creation was requested, and that are not listed.
    pub fn unlisted(&self) -> impl Iterator<Item = &String> {
        let machines = self.listing.servers.iter().filter(|server| server.state != ServerState::Deleting);
        let machines = machines.map(|server| journal::machine(&server.tags.name));
        let listed: BTreeSet<_> = machines.chain(self.listing.resources.keys().map(ResourceKey::to_string)).collect();
        let asked = self.recent.iter().filter(|(_, verb)| **verb == RequestVerb::Create).map(|(subject, _)| subject);
        asked.filter(move |subject| !listed.contains(*subject))
    }

    /// Whether the listing shows the result of every request, and nothing in it is still changing.
    pub fn is_at_rest(&self) -> bool {
        let is_up = |it: &Server| it.state == ServerState::Running && self.is_offered(it) && !self.is_deleting(it);
        self.unlisted().next().is_none()
            && self.listing.servers.iter().all(is_up)
            && self.listing.resources.values().all(|resource| !resource.is_changing && !self.is_being_deleted(resource))
    }

    pub fn machine(&self, server: &Server) -> Option<Arc<Machine>> {
        let (cloud, tags) = (self.cloud(), &server.tags);
        let address = server.public_address.or(server.private_address);
        // A stopped machine may have lost its public address, and from here its private one may reach another host.
        let is_reachable = server.state == ServerState::Running && address.is_some();
        let requests = self.requests.get(&server.id).cloned().unwrap_or_default();
        Some(Arc::new(Machine {
            name: tags.name.clone(),
            pool: PoolRef { provider: cloud.name.clone(), pool: tags.pool.clone() },
            ssh: SshAccess {
                address: address.map(|address| address.to_string()).unwrap_or_default(),
                keys: self.key.iter().chain(&cloud.login.keys).cloned().collect(),
                host_key: Some(self.journal.host_keys.get(&server.id)?.clone()),
                ..cloud.login.clone()
            },
            node_address: server.private_address.map(Into::into),
            node_network: None,
            desired: cloud.pools.get(&tags.pool)?.desired.clone(),
            flags: cloud.flags,
            requests: MaintenanceRequests { outdated: self.is_outdated(server), ..requests },
            power: if is_reachable { self.power(server) } else { Power::Off },
            disposable: true,
            instance: Some(self.instance(server)),
        }))
    }

    fn instance(&self, server: &Server) -> CloudInstance {
        let mut instance = self.cloud().driver.instance(server);
        let labels = [
            ("topology.kubernetes.io/region", (self.cloud().region_label)(&self.cloud().region.name)),
            ("topology.kubernetes.io/zone", server.zone.as_str()),
            ("node.kubernetes.io/instance-type", server.size.as_str()),
        ];
        instance.labels.extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        instance
    }

    /// The endpoints that have an address.
    pub fn endpoints(&self) -> BTreeMap<Name, Endpoint> {
        let endpoints = self.cloud().frontends.iter().filter_map(|(name, frontend)| {
            Some((name.clone(), frontend.at(self.address_of(frontend.address.as_str())?.clone())))
        });
        endpoints.collect()
    }
}
