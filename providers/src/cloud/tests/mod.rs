//! Tests the cloud planner on listings built here. No cloud API is called.

mod endpoints;
mod keys;
mod layout;
mod machines;
mod pin;

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::disruption::Disruption;
use orbiter_engine::kind::{Env, ObservedProvider, ProviderInput};
use orbiter_engine::model::{Endpoint, Facts, Fleet, OpenPort, OwnerMark, PoolDemand, PoolNeed, Power, ProbeResult};
use orbiter_engine::plan::{Goal, Plan, WaitKind};
use orbiter_engine::secret::Secret;
use serde_json::json;

use super::ensure::CloudExecutor;
use super::failures::FailedResource;
use super::ingress::Ingress;
use super::journal::{Journal, RequestVerb};
use super::listing::CloudListing;
use super::observed::ObservedCloud;
use super::resources::{ResourceChange, ResourceWait};
use super::template::ServerTemplate;
use super::*;
use crate::tests::{assert_mistakes, env, fail, host, name, update_state};

const TREE: &str = "kind: Probe
spec:
  project: test
  zones: [europe-west6-a, europe-west6-b]
  pools: {p: {size: small, image: debian}}
loadBalancer:
  kind: LoadBalancer
  spec: {endpoints: {api: {port: 443, backend: {pools: p, port: 6443}}}}
";

/// The pool `p` of a GceProvider `dc`, which a cluster uses.
struct Case {
    observed: ObservedCloud,
    demand: PoolDemand,
    goal: Goal,
    env: Env,
}

fn need(size: usize) -> PoolNeed {
    let openings = [OpenPort::Ports { first: 6443, last: 6443 }, OpenPort::From("10.244.0.0/16".parse().unwrap())];
    PoolNeed { size, openings: openings.into(), ..PoolNeed::default() }
}

fn read(tree: &str) -> Arc<spec::Cloud> {
    thread_local!(static READ: std::cell::Cell<Option<spec::Cloud>> = const { std::cell::Cell::new(None) });
    let loaded = crate::tests::load_with(tree, |adapt| {
        READ.set(spec::read(adapt, &crate::gce::PROFILE));
        crate::gce::adapt(adapt)
    });
    assert_eq!(loaded.err().map(|error| error.to_string()), None);
    Arc::new(READ.take().unwrap())
}

impl Case {
    /// A converged cloud with this many machines.
    fn new(size: usize) -> Self {
        Self::of(TREE, size)
    }

    fn of(tree: &str, size: usize) -> Self {
        let cloud = read(tree);
        let scope = TagScope::new(env().owner, name("dc"));
        let shape = cloud.shapes["p"].digest();
        let server = |serial: usize| Server {
            tags: MachineTags { name: name(&format!("dc-p-{serial}")), pool: name("p"), shape: shape.clone() },
            id: format!("id{serial}"),
            handle: format!("vm{serial}"),
            zone: "europe-west6-a".to_owned(),
            size: "small".to_owned(),
            state: ServerState::Running,
            fault: None,
            tagged: None,
            private_address: format!("10.10.0.{serial}").parse().ok(),
            public_address: None,
        };
        let mut listing = CloudListing { servers: (1..=size).map(server).collect(), ..CloudListing::default() };
        let (staying, demand) = (listing.servers.iter().collect::<Vec<_>>(), PoolDemand::Cluster(need(size)));
        let demands = [(name("p"), demand.clone())].into();
        let needs = CloudNeeds::new(&cloud, &Ingress::of_tree(&cloud), &listing, &staying, &demands);
        loop {
            let mut layout = Layout::new(&listing.resources);
            cloud.driver.lay_out(&scope, &needs, &mut layout);
            let changes = layout.changes(&BTreeMap::new(), |_| false);
            if changes.is_empty() {
                break;
            }
            for (key, change) in changes {
                let ResourceChange::Create(body) = change else { continue };
                let health = (key.kind.tier == Tier::Member).then_some(TargetHealth::Healthy);
                let resource = CloudResource { health, ..CloudResource::new(key.clone(), key.to_string(), body) };
                listing.resources.insert(key, resource);
            }
        }
        let host_keys = listing.servers.iter().map(|server| (server.id.clone(), "key".to_owned())).collect();
        let servers = listing.servers.iter().map(|server| (server.id.clone(), server.clone())).collect();
        let anchor = listing.resources.values().next().map(account::anchor_of);
        let observed = ObservedCloud {
            executor: CloudExecutor { cloud: cloud.clone(), scope, cache: Arc::default(), skew: Default::default() },
            listing: Arc::new(listing),
            journal: Journal { host_keys, servers, anchor, account: Some("1234".to_owned()), ..Journal::default() },
            templates: BTreeMap::new(),
            accepted: None,
            requests: BTreeMap::new(),
            recent: BTreeMap::new(),
            booting: BTreeMap::new(),
            key: Some(Secret::derived("key")),
            has_other_orb_of_same_name: false,
        };
        let mut case = Self { observed, demand, goal: Goal::Present, env: env() };
        case.edit(tree);
        case
    }

    /// Puts another tree in force, and reads the stored state as a query does.
    fn edit(&mut self, tree: &str) {
        let cloud = read(tree);
        self.observed
            .templates
            .insert(name("p"), ServerTemplate::new(&cloud, &name("p"), &cloud.shapes["p"], &self.env));
        self.observed.accepted = Ingress::accepted(&cloud, &self.env.stored, &self.observed.listing.resources);
        self.observed.executor.cloud = cloud;
    }

    /// Plans as if every offered machine had been set up.
    fn plan(&self) -> Plan {
        let mark = OwnerMark { owner: self.env.owner.clone(), machine: "m".parse().unwrap() };
        let facts = Arc::new(Facts { mark: Some(mark), ..Facts::default() });
        let machines = self.observed.inventory().machines.into_iter();
        let hosts = machines.map(|machine| (machine.name.clone(), host(machine, ProbeResult::Observed(facts.clone()))));
        let fleet = Fleet { hosts: hosts.collect(), ..Fleet::default() };
        let demands = [(name("p"), self.demand.clone())].into();
        self.observed.plan(&ProviderInput { env: &self.env, goal: self.goal, fleet: &fleet, demands: &demands })
    }

    fn update_state(&mut self) {
        let plan = self.plan();
        update_state(&mut self.env, &plan);
    }

    fn outdated(&self) -> Vec<bool> {
        self.observed.inventory().machines.iter().map(|machine| machine.requests.outdated).collect()
    }

    fn listing(&mut self) -> &mut CloudListing {
        Arc::get_mut(&mut self.observed.listing).unwrap()
    }

    /// As if the server had been made, and recorded, with that shape.
    fn set_shape(&mut self, index: usize, shape: String) {
        self.listing().servers[index].tags.shape = shape;
        let server = self.listing().servers[index].as_recorded();
        self.observed.journal.servers.insert(server.id.clone(), server);
    }

    fn member(&mut self, serial: usize) -> &mut CloudResource {
        self.listing().resources.values_mut().find(|it| it.key.name.ends_with(&format!("/vm{serial}"))).unwrap()
    }

    /// Lists the steps, each as its verb and a short target, and then the targets that wait.
    fn outcome(&self) -> String {
        let plan = self.plan();
        let short = |target: String| match target.split_once(" api-443-") {
            Some((noun, rest)) => format!("{noun} {}", rest.split_once('/').unwrap_or_default().1),
            None => target.replace("dc-p-", ""),
        };
        let verb = |summary: String| summary.split(' ').next().unwrap().to_owned();
        let steps = plan.steps.iter().map(|it| format!("{} {}", verb(it.summary()), short(it.target.to_string())));
        let waiting = plan.waiting.iter().map(|it| format!("wait {}", short(it.message.target.to_string())));
        steps.chain(waiting).collect::<Vec<_>>().join(", ")
    }
}
