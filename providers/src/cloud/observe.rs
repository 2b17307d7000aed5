//! Lists a provider's machines and resources, and fetches the host keys that are not stored yet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use async_trait::async_trait;
use futures::future::try_join_all;
use jiff::Timestamp;
use orbiter_engine::kind::{Env, ObservedProvider, Provider};
use orbiter_engine::model::{DesiredHost, FactsRequest, ProviderOffer};
use orbiter_engine::names::Name;

use super::ensure::CloudExecutor;
use super::failures::FailedResource;
use super::ingress::Ingress;
use super::journal::{self, BOOT_TIME, Journal, RequestVerb};
use super::listing::{CloudListing, ListingCache};
use super::observed::ObservedCloud;
use super::spec::Cloud;
use super::template::ServerTemplate;
use super::{CloudResource, Server, ServerState, TagScope, TargetHealth, account, nodes};
use crate::keys::LOGIN_KEY;
use crate::pools::PoolsRecord;
use crate::spec::HostKey;
use crate::traffic::Traffic;

/// How long the connections of a deleted member get, where the cloud does not tell.
const UNREPORTED_DRAIN: Duration = Duration::from_mins(2);

pub struct CloudProvider {
    pub cloud: Arc<Cloud>,
    cache: Arc<ListingCache>,
}

impl CloudProvider {
    pub fn new(cloud: Cloud) -> Self {
        Self { cloud: Arc::new(cloud), cache: Arc::default() }
    }

    async fn list(&self, scope: &TagScope, journal: &Journal, now: Timestamp) -> anyhow::Result<CloudListing> {
        let (driver, known) = (&self.cloud.driver, journal.zones_by_id());
        let (servers, resources) = futures::try_join!(driver.servers(scope, &known), driver.resources(scope))?;
        let outage = [servers.outage, resources.outage].into_iter().flatten().reduce(|one, other| &one | &other);
        let mut listing = CloudListing { outage, ..CloudListing::default() };
        (listing.terminated, listing.servers) =
            servers.items.into_iter().partition(|server| server.state == ServerState::Terminated);
        add_unreachable(&mut listing, journal)?;
        set_duplicates_aside(&mut listing, journal)?;
        listing.servers.sort_by_key(|server| (server.tags.name.as_str().len(), server.tags.name.clone()));
        listing.new_host_keys = self.new_host_keys(&listing, journal).await?;

        for resource in resources.items {
            if let Some(fault) = &resource.fault {
                let failure = FailedResource { id: resource.id.clone(), reason: fault.clone(), at: now };
                listing.faults.insert(resource.key.clone(), failure);
                continue;
            }
            let id = resource.id.clone();
            if let Some(twin) = listing.resources.insert(resource.key.clone(), resource).filter(|twin| twin.id != id) {
                bail!("{id} and {} are both tagged as the {}; delete the one not in use", twin.id, twin.key);
            }
        }
        for member in self.unreported_drains(journal, now) {
            listing.resources.entry(member.key.clone()).or_insert(member);
        }
        // Nothing needs to wait for the connections of a machine that is gone.
        let live: Vec<_> = listing.servers.iter().filter(|server| server.state != ServerState::Deleting).collect();
        listing.resources.retain(|key, it| !it.is_draining() || live.iter().any(|server| server.is_target_of(key)));

        let has_deleted = journal.asked.values().any(|(verb, _)| *verb == RequestVerb::Delete);
        if listing.servers.is_empty() && (has_deleted || listing.resources.is_empty()) {
            let unknown = |error: anyhow::Error| vec![format!("whatever cannot be listed ({error:#})")];
            listing.leftovers = driver.leftovers(scope).await.map_err(anyhow::Error::from).unwrap_or_else(unknown);
        }
        Ok(listing)
    }

    async fn has_namesake(&self, scope: &TagScope) -> anyhow::Result<bool> {
        let listed = self.cloud.driver.servers(&scope.with_namesakes(), &BTreeMap::new()).await?;
        Ok(listed.items.iter().any(|server| server.state != ServerState::Terminated))
    }

    async fn new_host_keys(
        &self,
        listing: &CloudListing,
        journal: &Journal,
    ) -> anyhow::Result<BTreeMap<String, String>> {
        let running = listing.servers.iter().filter(|it| it.state == ServerState::Running);
        let unknown = running.filter(|it| !journal.host_keys.contains_key(&it.id) && !listing.is_unreachable(&it.zone));
        let published = try_join_all(unknown.map(|server| async move {
            let keys = self.cloud.driver.host_keys(server).await?;
            anyhow::Ok(best_host_key(&keys).map(|key| (server.id.clone(), key)))
        }));
        Ok(published.await?.into_iter().flatten().collect())
    }

    /// The members that were deleted lately, if the cloud lets their connections run on without listing them.
    fn unreported_drains(&self, journal: &Journal, now: Timestamp) -> Vec<CloudResource> {
        let Some(kind) = self.cloud.unreported_drain else { return Vec::new() };
        let deleted =
            journal.within(now, UNREPORTED_DRAIN).into_iter().filter(|(_, verb)| *verb == RequestVerb::Delete);
        let keys = deleted.filter_map(|(subject, _)| Some(kind.key(subject.strip_prefix(kind.noun)?.trim_start())));
        let health = Some(TargetHealth::Draining);
        keys.map(|key| CloudResource { health, ..CloudResource::new(key, "", serde_json::Value::Null) }).collect()
    }
}

/// The machines of a zone that does not answer are not gone, so they are taken from the journal.
fn add_unreachable(listing: &mut CloudListing, journal: &Journal) -> anyhow::Result<()> {
    if listing.outage.is_some() && journal.servers.is_empty() && !journal.host_keys.is_empty() {
        bail!(
            "the cloud lists only some machines, and the state has no record of the others; check the cloud's status"
        );
    }
    let listed: BTreeSet<_> = listing.servers.iter().map(|server| &server.id).collect();
    let recorded = journal.servers.values().filter(|it| listing.is_unreachable(&it.zone) && !listed.contains(&it.id));
    let recorded: Vec<_> = recorded.cloned().collect();
    listing.servers.extend(recorded);
    Ok(())
}

/// Of two machines with one name, the one in use is that whose host key is stored.
fn set_duplicates_aside(listing: &mut CloudListing, journal: &Journal) -> anyhow::Result<()> {
    let is_known = |server: &Server| journal.host_keys.contains_key(&server.id);
    let mut all = std::mem::take(&mut listing.servers);
    all.sort_by_key(|server| !is_known(server));
    let mut first_by_name = BTreeMap::<Name, Server>::new();
    for server in all {
        match first_by_name.get(&server.tags.name) {
            _ if server.state == ServerState::Deleting => listing.servers.push(server),
            Some(first) if is_known(first) && !is_known(&server) => listing.duplicates.push(server),
            Some(first) => {
                bail!(
                    "{} and {} are both tagged as {}; delete the one not in use",
                    first.id,
                    server.id,
                    first.tags.name
                )
            }
            None => drop(first_by_name.insert(server.tags.name.clone(), server)),
        }
    }
    listing.servers.extend(first_by_name.into_values());
    Ok(())
}

fn best_host_key(text: &str) -> Option<String> {
    let keys: Vec<_> = text.lines().filter_map(|line| HostKey::try_from(line.to_owned()).ok()).collect();
    let of_type = |start: &&str| keys.iter().find(|key| key.0.starts_with(*start));
    ["ssh-ed25519 ", "ecdsa-", "ssh-rsa "].iter().find_map(of_type).map(|key| key.0.clone())
}

#[async_trait]
impl Provider for CloudProvider {
    fn offer(&self) -> ProviderOffer {
        self.cloud.offer.clone()
    }

    fn desired_by_pool(&self) -> BTreeMap<Name, Arc<DesiredHost>> {
        self.cloud.pools.iter().map(|(name, pool)| (name.clone(), pool.desired.clone())).collect()
    }

    fn facts_request(&self) -> FactsRequest {
        let mut request = nodes::facts_request();
        request.extend(self.cloud.host_firewall.as_ref().map(Traffic::facts_request).unwrap_or_default());
        request
    }

    async fn query(&self, env: &Env) -> anyhow::Result<Arc<dyn ObservedProvider>> {
        let (cloud, skew) = (self.cloud.clone(), env.now.duration_since(Timestamp::now()));
        let scope = TagScope::new(env.owner.clone(), cloud.name.clone());
        let journal = env.stored.record::<Journal>(&journal::record_path(&cloud.path))?.unwrap_or_default();
        if let Some(place) = &journal.place {
            cloud.region.check_place(place)?;
        }
        let (generation, cached) = self.cache.get(&journal, env.now);
        let listing = match cached {
            Some(listing) => listing,
            None => Arc::new(self.list(&scope, &journal, env.now).await?),
        };
        account::check(&cloud, &journal, &listing)?;
        let record = env.stored.record::<PoolsRecord>(&cloud.path)?.unwrap_or_default();
        let requests = listing.servers.iter().filter_map(|Server { id, tags, .. }| {
            Some((id.clone(), cloud.pools.get(&tags.pool)?.requests.of(&tags.name, &record, env.now)))
        });
        let requests = requests.collect();
        let has_other_orb_of_same_name = env.stored.is_blank() && self.has_namesake(&scope).await?;
        let templates =
            cloud.shapes.iter().map(|(pool, it)| (pool.clone(), ServerTemplate::new(&cloud, pool, it, env)));
        let accepted = Ingress::accepted(&cloud, &env.stored, &listing.resources);
        if let Some(accepted) = &accepted {
            accepted.check_privacy(&cloud)?;
        }
        let observed = ObservedCloud {
            templates: templates.collect(),
            accepted,
            requests,
            has_other_orb_of_same_name,
            key: env.stored.secret(&cloud.path, LOGIN_KEY).cloned(),
            recent: journal.within(env.now, cloud.lag),
            booting: journal.within(env.now, BOOT_TIME),
            executor: CloudExecutor { cloud, scope, cache: self.cache.clone(), skew },
            listing,
            journal,
        };
        // A listing that lacks a requested resource is not cached. If it outlasted the journal's entry for the
        // request, the resource would be created twice.
        if observed.unlisted().next().is_none() {
            self.cache.put(generation, &observed.listing, &observed.journal, observed.is_at_rest(), env.now);
        }
        Ok(Arc::new(observed))
    }
}
