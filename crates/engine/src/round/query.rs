//! The query half of a round: providers, hosts, clusters, workloads. Each stage's outputs feed the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::Notify;

use super::gather::{Answers, Queries, QueryRequest, QueryWait, Stage};
use super::reuse::ReusableProbes;
use super::{Observation, RoundInput};
use crate::disruption::trial::log_scripts;
use crate::kind::{Hosts, ObservedCluster, ObservedHost, ObservedProvider, ObservedWorkloads};
use crate::model::{FactsRequest, Machine, Power};
use crate::names::{PoolRef, TreePath};
use crate::queue::{QueueId, StepQueues, Tick};

type ProbeQuery = QueryRequest<Arc<dyn ObservedHost>>;

pub struct Querier {
    hosts_stage: Arc<dyn Hosts>,
    providers: Queries<Arc<dyn ObservedProvider>>,
    hosts: Queries<Arc<dyn ObservedHost>>,
    clusters: Queries<Arc<dyn ObservedCluster>>,
    workloads: Queries<Arc<dyn ObservedWorkloads>>,
    pub reusable: ReusableProbes,
    /// If this is set, each pool's check is the one given here, or none, whatever the tree says.
    pub trusted_checks: Option<BTreeMap<PoolRef, String>>,
}

impl Querier {
    pub fn new(hosts_stage: Arc<dyn Hosts>, wake: &Arc<Notify>) -> Self {
        Self {
            hosts_stage,
            providers: Queries::new(Stage::Providers, wake),
            hosts: Queries::new(Stage::Hosts, wake),
            clusters: Queries::new(Stage::Clusters, wake),
            workloads: Queries::new(Stage::Workloads, wake),
            reusable: ReusableProbes::default(),
            trusted_checks: None,
        }
    }

    /// Drops all answers and running queries, because another writer may have changed anything since they began.
    pub fn forget(&mut self) {
        self.reusable.clear();
        self.forget_tree();
    }

    /// Like [`Self::forget`], for a new tree. A reusable probe stays, since it is compared with what that tree asks.
    pub fn forget_tree(&mut self) {
        self.providers.forget();
        self.hosts.forget();
        self.clusters.forget();
        self.workloads.forget();
    }

    /// `began` must be from before the state in `input` was read. `queues` is called anew for each stage.
    pub async fn query(
        &mut self,
        input: &RoundInput<'_>,
        queues: impl Fn() -> StepQueues,
        began: Tick,
        wait: QueryWait,
    ) -> Observation {
        let now = (began, input.env.now);
        let mut observed = self.list_machines(input, began, wait).await;

        let (requests, reused) = self.probes(input, &observed, &queues());
        let mut asked = input.orb().providers.len() + requests.len();
        observed.hosts = self.hosts.gather(requests, now, wait).await;
        for (name, answer) in reused {
            observed.reused.insert(name.clone());
            observed.hosts.entry(name).or_insert(answer);
        }

        let (fleet, mut requests) = (Arc::new(observed.fleet(input, &queues())), Vec::new());
        for (name, entry) in &input.orb().clusters {
            let (cluster, env, fleet) = (entry.adapted.clone(), input.env.clone(), fleet.clone());
            let query = async move { cluster.query(&env, &fleet).await };
            requests.push(QueryRequest::new(name, entry.path.clone(), query));
        }
        asked += requests.len();
        observed.clusters = self.clusters.gather(requests, now, wait).await;

        let mut requests = Vec::new();
        for (name, answer) in &observed.clusters {
            let Some(api) = answer.ok().and_then(|cluster| cluster.api()) else { continue };
            let Some(stage) = input.orb().workload_stage.clone() else { continue };
            let (env, set) = (input.env.clone(), input.workloads(name));
            let query = async move { stage.query(&env, &api, &set).await };
            requests.push(QueryRequest::new(name, TreePath::cluster(name), query));
        }
        asked += requests.len();
        observed.workloads = self.workloads.gather(requests, now, wait).await;

        observed.is_complete = asked
            == observed.providers.len() + observed.hosts.len() + observed.clusters.len() + observed.workloads.len();
        observed
    }

    /// Runs only the first stage, which is enough to reach a machine.
    pub async fn list_machines(&mut self, input: &RoundInput<'_>, began: Tick, wait: QueryWait) -> Observation {
        let requests = input.orb().providers.iter().map(|(name, entry)| {
            let (provider, env) = (entry.adapted.clone(), input.env.clone());
            QueryRequest::new(name, entry.path.clone(), async move { provider.query(&env).await })
        });
        let providers = self.providers.gather(requests.collect(), (began, input.env.now), wait).await;
        let listed = providers.iter().filter_map(|(name, answer)| Some((name.clone(), answer.ok()?.inventory())));
        let mut observed = Observation { began, inventories: listed.collect(), providers, ..Observation::default() };
        let shell = |machine: &Arc<Machine>| (machine.name.clone(), self.hosts_stage.shell(input.env, machine));
        observed.shells = observed.machines().map(shell).collect();
        if observed.inventories.len() == input.orb().providers.len() {
            self.hosts_stage.retain(&observed.shells.keys().cloned().collect::<BTreeSet<_>>());
        }
        observed
    }

    /// A request for each machine that is not off, and the answers that are reused.
    fn probes(
        &mut self,
        input: &RoundInput<'_>,
        observed: &Observation,
        queues: &StepQueues,
    ) -> (Vec<ProbeQuery>, Answers<Arc<dyn ObservedHost>>) {
        let (mut by_pool, mut requests, mut reused) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
        for machine in observed.machines().filter(|machine| machine.power != Power::Off) {
            let (name, pool) = (&machine.name, &machine.pool);
            let probe = || Arc::new((facts_request(input, pool), self.check_of(input, pool)));
            let probe = Arc::clone(by_pool.entry(pool).or_insert_with(probe));
            reused.extend(self.reusable.ask(machine, &probe, input.env.now).map(|answer| (name.clone(), answer)));
            let (stage, env, machine) = (self.hosts_stage.clone(), input.env.clone(), machine.clone());
            let query = async move { stage.probe(&env, &machine, &probe.0, probe.1.as_deref()).await };
            let mut request = QueryRequest::new(name, TreePath::provider(&pool.provider), query);
            request.last_step =
                queues.get(&QueueId::Machine(name.clone())).map(|queue| queue.ended).unwrap_or_default();
            request.is_answered = reused.contains_key(name);
            requests.push(request);
        }
        (requests, reused)
    }

    fn check_of(&self, input: &RoundInput<'_>, pool: &PoolRef) -> Option<String> {
        match &self.trusted_checks {
            Some(trusted) => trusted.get(pool).cloned(),
            None => input.orb().providers.get(&pool.provider)?.adapted.offer().pools.remove(&pool.pool)?.rollout.check,
        }
    }
}

fn facts_request(input: &RoundInput<'_>, pool: &PoolRef) -> FactsRequest {
    let orb = input.orb();
    let mut request = orb.providers.get(&pool.provider).map(|entry| entry.adapted.facts_request()).unwrap_or_default();
    for (_, entry) in orb.clusters.iter().filter(|(name, _)| input.pools_of(name).contains(pool)) {
        request.extend(entry.adapted.facts_request());
    }
    request.unread_files.extend(orb.egress.desired().files.into_keys());
    request.scripts.extend(log_scripts(&input.state().trials));
    request
}
