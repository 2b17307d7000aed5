//! The query half of a round: providers, hosts, clusters, workloads. Each stage's outputs feed the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::Notify;

use super::Intent;
use super::gather::{Answer, Patience, Queries, Request};
use crate::disruption::trial::log_scripts;
use crate::kind::{ClusterView, HostView, Hosts, ProviderView, Workloads, WorkloadsView};
use crate::lane::{Lane, LaneId, Tick};
use crate::model::{Fleet, Inventory, Machine, Offer, Power, Survey};
use crate::names::{Name, NodePath, PoolRef};
use crate::shell::Shell;

/// In each map, a key that is missing is late or was not asked.
#[derive(Default)]
pub struct Observation {
    pub began: Tick,
    pub providers: BTreeMap<Name, Answer<Arc<dyn ProviderView>>>,
    pub inventories: BTreeMap<Name, Inventory>,
    pub shells: BTreeMap<Name, Arc<dyn Shell>>,
    pub hosts: BTreeMap<Name, Answer<Arc<dyn HostView>>>,
    pub clusters: BTreeMap<Name, Answer<Arc<dyn ClusterView>>>,
    /// By cluster.
    pub workloads: BTreeMap<Name, Answer<Arc<dyn WorkloadsView>>>,
    pub is_complete: bool,
}

impl Observation {
    pub fn machines(&self) -> impl Iterator<Item = &Arc<Machine>> {
        self.inventories.values().flat_map(|inventory| &inventory.machines)
    }
}

pub struct Querier {
    hosts_stage: Arc<dyn Hosts>,
    workloads_stage: Arc<dyn Workloads>,
    providers: Queries<Name, Arc<dyn ProviderView>>,
    hosts: Queries<Name, Arc<dyn HostView>>,
    clusters: Queries<Name, Arc<dyn ClusterView>>,
    workloads: Queries<Name, Arc<dyn WorkloadsView>>,
    trusted_checks: Option<BTreeMap<PoolRef, String>>,
}

impl Querier {
    pub fn new(hosts_stage: Arc<dyn Hosts>, workloads_stage: Arc<dyn Workloads>, wake: &Arc<Notify>) -> Self {
        Self {
            hosts_stage,
            workloads_stage,
            providers: Queries::new(wake),
            hosts: Queries::new(wake),
            clusters: Queries::new(wake),
            workloads: Queries::new(wake),
            trusted_checks: None,
        }
    }

    /// From now on, each pool's check is the one given here, or none, whatever the tree says.
    pub fn restrict_checks(&mut self, trusted: BTreeMap<PoolRef, String>) {
        self.trusted_checks = Some(trusted);
    }

    /// Drops all answers and running queries, because the tree or the world changed under them.
    pub fn forget(&mut self) {
        self.providers.forget();
        self.hosts.forget();
        self.clusters.forget();
        self.workloads.forget();
    }

    /// `began` must be from before the memory in `intent` was read. `lanes` is read anew for each stage.
    pub async fn query(
        &mut self,
        intent: &Intent<'_>,
        lanes: impl Fn() -> BTreeMap<LaneId, Lane>,
        began: Tick,
        patience: Patience,
    ) -> Observation {
        let mut seen = self.list_machines(intent, began, patience).await;

        let requests = self.probes(intent, &seen, &lanes());
        let mut asked = intent.orb().providers.len() + requests.len();
        seen.hosts = self.hosts.gather(requests, (began, intent.env.now), patience).await;

        let requests = cluster_queries(intent, &Arc::new(seen.fleet(intent, &lanes())));
        asked += requests.len();
        seen.clusters = self.clusters.gather(requests, (began, intent.env.now), patience).await;

        let requests = self.workload_queries(intent, &seen);
        asked += requests.len();
        seen.workloads = self.workloads.gather(requests, (began, intent.env.now), patience).await;

        seen.is_complete =
            asked == seen.providers.len() + seen.hosts.len() + seen.clusters.len() + seen.workloads.len();
        seen
    }

    /// The first stage alone, which is enough to reach a machine.
    pub async fn list_machines(&mut self, intent: &Intent<'_>, began: Tick, patience: Patience) -> Observation {
        let requests = intent.orb().providers.iter().map(|(name, entry)| {
            let (provider, env) = (entry.node.clone(), intent.env.clone());
            Request {
                key: name.clone(),
                touched: Tick::default(),
                query: async move { provider.query(&env).await }.boxed(),
            }
        });
        let providers = self.providers.gather(requests.collect(), (began, intent.env.now), patience).await;
        let listed = providers
            .iter()
            .filter_map(|(name, answer)| Some((name.clone(), answer.outcome.as_ref().ok()?.inventory())));
        let mut seen = Observation { began, inventories: listed.collect(), providers, ..Observation::default() };
        let shell = |machine: &Arc<Machine>| (machine.name.clone(), self.hosts_stage.shell(intent.env, machine));
        seen.shells = seen.machines().map(shell).collect();
        if seen.inventories.len() == intent.orb().providers.len() {
            self.hosts_stage.retain(&seen.shells.keys().cloned().collect::<BTreeSet<_>>());
        }
        seen
    }

    fn probes(
        &self,
        intent: &Intent<'_>,
        seen: &Observation,
        lanes: &BTreeMap<LaneId, Lane>,
    ) -> Vec<Request<Name, Arc<dyn HostView>>> {
        let offers: BTreeMap<_, _> =
            intent.orb().providers.iter().map(|(name, entry)| (name, entry.node.offer())).collect();
        let mut by_pool = BTreeMap::new();
        let switched_on = seen.machines().filter(|machine| machine.power != Power::Off);
        let requests = switched_on.map(|machine| {
            let asked = by_pool.entry(&machine.pool).or_insert_with(|| {
                Arc::new((
                    survey(intent, &machine.pool),
                    match &self.trusted_checks {
                        Some(trusted) => trusted.get(&machine.pool).cloned(),
                        None => offers.get(&machine.pool.provider).and_then(|offer| check(offer, machine)),
                    },
                ))
            });
            let (stage, env, asked, machine) =
                (self.hosts_stage.clone(), intent.env.clone(), asked.clone(), machine.clone());
            Request {
                key: machine.name.clone(),
                touched: lanes.get(&LaneId::Machine(machine.name.clone())).map(|lane| lane.ended).unwrap_or_default(),
                query: async move { stage.probe(&env, &machine, &asked.0, asked.1.as_deref()).await }.boxed(),
            }
        });
        requests.collect()
    }

    fn workload_queries(&self, intent: &Intent<'_>, seen: &Observation) -> Vec<Request<Name, Arc<dyn WorkloadsView>>> {
        let requests = seen.clusters.iter().filter_map(|(name, answer)| {
            let api = answer.outcome.as_ref().ok()?.api()?;
            let (stage, env, set) = (self.workloads_stage.clone(), intent.env.clone(), intent.workloads(name));
            let query = async move { stage.query(&env, &api, &set).await }.boxed();
            Some(Request { key: name.clone(), touched: Tick::default(), query })
        });
        requests.collect()
    }
}

fn cluster_queries(intent: &Intent<'_>, fleet: &Arc<Fleet>) -> Vec<Request<Name, Arc<dyn ClusterView>>> {
    let requests = intent.orb().clusters.iter().map(|(name, entry)| {
        let (cluster, env, fleet) = (entry.node.clone(), intent.env.clone(), fleet.clone());
        let query = async move { cluster.query(&env, &fleet).await }.boxed();
        Request { key: name.clone(), touched: Tick::default(), query }
    });
    requests.collect()
}

fn survey(intent: &Intent<'_>, pool: &PoolRef) -> Survey {
    let mut survey = intent.orb().providers.get(&pool.provider).map(|entry| entry.node.survey()).unwrap_or_default();
    let users = intent.orb().clusters.iter().filter(|(name, _)| intent.pools_of(name).contains(pool));
    users.for_each(|(_, entry)| survey.extend(entry.node.survey()));
    survey.unread_files.extend(intent.orb().egress.wishes().files.into_keys());
    survey.scripts.extend(log_scripts(&intent.env.memory.trials));
    survey
}

fn check(offer: &Offer, machine: &Machine) -> Option<String> {
    offer.pools.get(&machine.pool.pool)?.rollout.check.clone()
}

impl Observation {
    /// When the oldest answer began on which a node's plan for its own parts rests.
    pub fn since(&self, node: &NodePath) -> Tick {
        let providers = self.providers.iter().map(|(name, answer)| (NodePath::provider(name), answer.began));
        let clusters = self.clusters.iter().map(|(name, answer)| (NodePath::cluster(name), answer.began));
        let workloads = self.workloads.iter().map(|(name, answer)| (NodePath::cluster(name), answer.began));
        let above = providers.chain(clusters).chain(workloads).filter(|(path, _)| path.contains(node));
        above.map(|(_, began)| began).fold(self.began, Tick::min)
    }
}
