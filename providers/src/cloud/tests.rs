//! The cloud planner on listings that are written down here. No driver is ever called.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::kind::{ProviderInput, ProviderView};
use orbiter_engine::model::{Demand, Fleet, Opening, PoolNeed, Power};
use orbiter_engine::plan::Goal;
use orbiter_engine::secret::Secret;
use serde_json::json;

use super::ensure::Worker;
use super::journal::{Journal, Verb};
use super::listing::Listing;
use super::observe::CloudView;
use super::parts::{Change, Pending};
use super::*;
use crate::tests::{assert_mistakes, env, name};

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
    view: CloudView,
    demand: Demand,
    goal: Goal,
}

fn need(size: usize) -> PoolNeed {
    PoolNeed { size, openings: [Opening::Ports { first: 30_000, last: 32_767 }].into(), ..PoolNeed::default() }
}

impl Case {
    /// Converged, with this many machines.
    fn new(size: usize) -> Self {
        thread_local!(static READ: std::cell::Cell<Option<spec::Cloud>> = const { std::cell::Cell::new(None) });
        let _ = crate::tests::load_with(TREE, |adapt| {
            READ.set(spec::read(adapt, &crate::gce::DIALECT));
            crate::gce::adapt(adapt)
        });
        let cloud = Arc::new(READ.take().unwrap());
        let scope = Scope::new(env().owner, name("dc"));
        let server = |serial: usize| Server {
            label: Label { name: name(&format!("dc-p-{serial}")), pool: name("p"), shape: cloud.shapes["p"].digest() },
            id: format!("id{serial}"),
            handle: format!("vm{serial}"),
            zone: "europe-west6-a".to_owned(),
            state: State::Running,
            private_address: format!("10.10.0.{serial}").parse().ok(),
            public_address: None,
        };
        let mut listing = Listing { servers: (1..=size).map(server).collect(), ..Listing::default() };
        let (staying, demand) = (listing.servers.iter().collect::<Vec<_>>(), Demand::Cluster(need(size)));
        let needs =
            Needs::new(&cloud, &listing.servers, &staying, &Parts::new(), &[(name("p"), demand.clone())].into());
        loop {
            let mut layout = Layout::new(&listing.parts);
            cloud.driver.lay_out(&scope, &needs, &mut layout);
            let changes = layout.changes(&BTreeMap::new(), |_| false);
            if changes.is_empty() {
                break;
            }
            listing.parts.extend(changes.into_iter().filter_map(|(key, change)| match change {
                Change::Create(body) => Some((key.clone(), Part::new(key.clone(), key.to_string(), body))),
                _ => None,
            }));
        }
        let host_keys = listing.servers.iter().map(|server| (server.id.clone(), "key".to_owned())).collect();
        let view = CloudView {
            worker: Worker { cloud: cloud.clone(), scope, last: Arc::default() },
            listing: Arc::new(listing),
            journal: Journal { host_keys, ..Journal::default() },
            requests: BTreeMap::new(),
            recent: BTreeMap::new(),
            booting: BTreeMap::new(),
            key: Some(Secret::derived("key")),
            has_namesake: false,
        };
        Self { view, demand, goal: Goal::Present }
    }

    fn server(&mut self, index: usize) -> &mut Server {
        &mut Arc::get_mut(&mut self.view.listing).unwrap().servers[index]
    }

    /// The steps, each as its verb and the ends of its target, and then those that wait.
    fn outcome(&self) -> String {
        let demands = [(name("p"), self.demand.clone())].into();
        let plan = self.view.plan(&ProviderInput {
            env: &env(),
            goal: self.goal,
            fleet: &Fleet::default(),
            demands: &demands,
        });
        let short = |target: String| match target.split_once(" api-443-") {
            Some((noun, rest)) => format!("{noun} {}", rest.split_once('/').unwrap_or_default().1),
            None => target.replace("dc-p-", ""),
        };
        let steps = plan
            .steps
            .iter()
            .map(|it| format!("{} {}", it.summary().split(' ').next().unwrap(), short(it.target.to_string())));
        let waiting = plan.waiting.iter().map(|it| format!("wait {}", short(it.remark.target.to_string())));
        steps.chain(waiting).collect::<Vec<_>>().join(", ")
    }
}

#[test]
fn a_converged_cloud_has_no_step_and_tells_whom_it_routes_to() {
    let case = Case::new(2);
    assert_eq!(case.outcome(), "");
    assert_eq!(case.view.inventory().routed, [name("dc-p-1"), name("dc-p-2")].into());
}

#[test]
fn a_withdrawn_machine_leaves_the_balancer_and_stays_until_it_is_released() {
    let (mut case, second) = (Case::new(2), std::collections::BTreeSet::from([name("dc-p-2")]));
    case.demand = Demand::Cluster(PoolNeed { withdrawn: second.clone(), ..need(1) });
    assert_eq!(case.outcome(), "delete back end vm2");
    case.demand = Demand::Cluster(PoolNeed { released: second, ..need(1) });
    assert_eq!(case.outcome(), "delete back end vm2, delete 2");
}

#[test]
fn an_unknown_cluster_keeps_its_rules_back_ends_and_machines() {
    let mut case = Case::new(2);
    case.demand = Demand::Frozen;
    assert_eq!(case.outcome(), "");
    case.goal = Goal::Absent;
    assert_eq!(case.outcome(), "wait 1, wait 2");
    (case.goal, case.demand) = (Goal::Present, Demand::Cluster(PoolNeed { size: 2, ..PoolNeed::default() }));
    assert!(case.outcome().starts_with("delete firewall rule p tcp 30000-32767 from 0.0.0.0/0"));
}

#[test]
fn a_new_back_end_of_an_unknown_cluster_gets_the_machines_that_serve_and_no_other() {
    let mut case = Case::new(2);
    case.demand = Demand::Frozen;
    let parts = &mut Arc::get_mut(&mut case.view.listing).unwrap().parts;
    let older = parts.keys().find(|key| key.kind.tier == Tier::Member).unwrap().kind.key("api-443-older/vm1");
    parts.retain(|key, _| key.kind.tier != Tier::Member);
    parts.insert(older.clone(), Part::new(older, "older", json!({})));
    assert_eq!(case.outcome(), "create back end vm1");
}

#[test]
fn no_machine_is_made_or_deleted_while_one_that_was_asked_for_is_not_listed() {
    let mut case = Case::new(1);
    case.demand = Demand::Cluster(need(3));
    assert_eq!(case.outcome(), "create 2, create 3");
    case.view.recent.insert("machine dc-p-2".to_owned(), Verb::Create);
    assert_eq!(case.outcome(), "wait 2, wait 3");
    (case.goal, case.demand) = (Goal::Absent, Demand::Free);
    assert_eq!(case.outcome(), "wait 2, wait 1");
}

#[test]
fn a_machine_is_not_offered_before_its_host_key_is_stored_and_may_go_unreleased() {
    let mut case = Case::new(2);
    case.view.journal.host_keys.remove("id2");
    assert_eq!(case.view.inventory().machines.len(), 1);
    assert_eq!(case.outcome(), "wait 2");
    case.demand = Demand::Cluster(need(1));
    assert_eq!(case.outcome(), "wait 2");
    case.view.journal.note("machine dc-p-2", Verb::Create, env().now);
    assert!(case.outcome().ends_with("delete 2"));
}

#[test]
fn an_outdated_member_is_left_to_its_cluster_and_a_stopped_one_is_started() {
    let mut case = Case::new(2);
    case.server(0).label.shape = "older".to_owned();
    case.server(1).state = State::Stopped;
    assert_eq!(case.outcome(), "start 2");
    let machines = case.view.inventory().machines;
    let seen: Vec<_> = machines.iter().map(|machine| (machine.requests.outdated, machine.power)).collect();
    assert_eq!(seen, [(true, Power::On), (false, Power::Off)]);
}

#[test]
fn a_part_waits_for_what_it_needs_and_outlasts_what_uses_it() {
    static LOW: Kind = Kind::new(0, "low", Tier::Network, "");
    static HIGH: Kind = Kind::new(1, "high", Tier::Balancer, "").watching(&["low"]);
    let part = |key: Key, body| (key.clone(), Part::new(key.clone(), key.name, body));
    let changes = |found: &Parts| {
        let mut layout = Layout::new(found);
        let low = layout.add(LOW.key("new"), |_| json!({}));
        layout.add(HIGH.key("x"), |links| json!({"low": links.id(&low)}));
        layout.changes(&BTreeMap::new(), |_| false).into_values().collect::<Vec<_>>()
    };
    let mut found = Parts::from([part(LOW.key("old"), json!({})), part(HIGH.key("x"), json!({"low": "old"}))]);
    let used = Change::Wait(Pending::StillUsed(HIGH.key("x")));
    assert_eq!(
        changes(&found),
        [Change::Create(json!({})), used.clone(), Change::Wait(Pending::Lacks(LOW.key("new")))]
    );
    found.extend([part(LOW.key("new"), json!({}))]);
    assert_eq!(changes(&found), [used, Change::Update(json!({"low": "new"}))]);
    found.extend([part(HIGH.key("x"), json!({"low": "new", "more": 1}))]);
    assert_eq!(changes(&found), [Change::Delete]);
}

#[test]
fn a_part_with_a_fixed_field_is_made_again_once_what_it_needs_is_ready() {
    static LOW: Kind = Kind::new(0, "low", Tier::Balancer, "");
    static HIGH: Kind = Kind::new(1, "high", Tier::Balancer, "").watching(&["allow"]).with_fixed(&["low"]);
    let part = |key: Key, body| (key.clone(), Part::new(key.clone(), key.name, body));
    let change = |found: &Parts| {
        let mut layout = Layout::new(found);
        let low = layout.add(LOW.key("new"), |_| json!({}));
        let high = layout.add(HIGH.key("x"), |links| json!({"low": links.id(&low), "allow": 1}));
        layout.changes(&BTreeMap::new(), |_| false).remove(&high)
    };
    let wanted = json!({"low": "new", "allow": 1});
    let mut found = Parts::from([part(HIGH.key("x"), json!({"low": "old", "allow": 1}))]);
    assert_eq!(change(&found), Some(Change::Wait(Pending::Lacks(LOW.key("new")))));
    found.extend([part(LOW.key("new"), json!({}))]);
    assert_eq!(change(&found), Some(Change::Delete));
    found.remove(&HIGH.key("x"));
    assert_eq!(change(&found), Some(Change::Create(wanted.clone())));
    found.extend([part(HIGH.key("x"), json!({"low": "new", "allow": 2}))]);
    assert_eq!(change(&found), Some(Change::Update(wanted)));
}

#[test]
fn only_the_tags_of_this_orb_and_this_provider_make_a_thing_ours() {
    let scope = Scope::new(env().owner, name("a"));
    assert_eq!(scope.owned(&scope.tags("x")), Some("x"));
    assert_eq!(scope.owned(&Scope::new(scope.owner.clone(), name("ab")).tags("x")), None);
    let of_namesake = Scope::new(env().owner, name("a")).tags("x");
    assert_eq!((scope.owned(&of_namesake), scope.with_namesakes().owned(&of_namesake)), (None, Some("x")));
    assert_ne!(scope.name("a.b", 32), scope.name("a-b", 32));
    assert_eq!(scope.name(&"long".repeat(20), 32).len(), 32);
}

#[test]
fn a_spec_is_checked_against_what_its_cloud_has() {
    assert_mistakes(
        "kind: CloudscaleProvider
spec:
  credentials: {metadata: true}
  zones: [lpg1]
  api: {url: 'http://example.org'}
  pools: {p: {size: s, image: i, spot: true, zones: rma1}}",
        &["`metadata` is not available", "credentials cannot be sent", "`spot` is not available", "unknown zone"],
    );
    assert_mistakes(
        "kind: GceProvider
spec:
  credentials: {secret: one, file: /key}
  zones: [europe-west6-a, us-east1-b, zurich]
  network: {existing: mine}
  firewall: {sshFrom: '2001:db8::/32'}
  pools: {}",
        &["one source", "another region", "not a zone of GCE", "must be described", "`project` is missing", "IPv6"],
    );
}
