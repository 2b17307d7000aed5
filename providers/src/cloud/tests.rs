//! Tests the cloud planner on listings built here. No cloud API is called.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::disruption::Disruption;
use orbiter_engine::kind::{Env, ObservedProvider, ProviderInput};
use orbiter_engine::model::{Endpoint, Facts, Fleet, OpenPort, OwnerMark, PoolDemand, PoolNeed, Power, ProbeResult};
use orbiter_engine::plan::{Goal, Plan, WaitKind};
use orbiter_engine::secret::Secret;
use serde_json::json;

use super::ensure::CloudExecutor;
use super::faults::FailedResource;
use super::ingress::Ingress;
use super::journal::{Journal, RequestVerb};
use super::listing::CloudListing;
use super::observed::ObservedCloud;
use super::resources::{ResourceChange, ResourceWait};
use super::template::Template;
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
        self.observed.templates.insert(name("p"), Template::new(&cloud, &name("p"), &cloud.shapes["p"], &self.env));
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

#[test]
fn a_converged_cloud_has_no_step_and_tells_whom_it_routes_to() {
    let case = Case::new(2);
    assert_eq!(case.outcome(), "");
    assert_eq!(case.observed.inventory().routed, [name("dc-p-1"), name("dc-p-2")].into());
}

#[test]
fn a_withdrawn_machine_leaves_the_balancer_and_stays_until_it_is_released() {
    let (mut case, second) = (Case::new(2), std::collections::BTreeSet::from([name("dc-p-2")]));
    case.demand = PoolDemand::Cluster(PoolNeed { withdrawn: second.clone(), ..need(1) });
    assert_eq!(case.outcome(), "delete back end vm2");
    case.demand = PoolDemand::Cluster(PoolNeed { released: second, ..need(1) });
    assert_eq!(case.outcome(), "delete back end vm2, delete 2");
}

#[test]
fn an_unknown_cluster_keeps_its_rules_back_ends_and_machines() {
    let mut case = Case::new(2);
    case.demand = PoolDemand::Frozen;
    assert_eq!(case.outcome(), "");
    case.goal = Goal::Absent;
    assert_eq!(case.outcome(), "wait 1, wait 2");
    (case.goal, case.demand) = (Goal::Present, PoolDemand::Cluster(PoolNeed { size: 2, ..PoolNeed::default() }));
    assert!(case.outcome().starts_with("delete firewall rule p all from 10.244.0.0/16"));
}

#[test]
fn a_new_back_end_of_an_unknown_cluster_gets_the_machines_that_serve_and_no_other() {
    let mut case = Case::new(2);
    case.demand = PoolDemand::Frozen;
    let resources = &mut case.listing().resources;
    let older = resources.keys().find(|key| key.kind.tier == Tier::Member).unwrap().kind.key("api-443-older/vm1");
    resources.retain(|key, _| key.kind.tier != Tier::Member);
    resources.insert(older.clone(), CloudResource::new(older, "older", json!({})));
    assert_eq!(case.outcome(), "create back end vm1");
}

#[test]
fn no_machine_is_made_or_deleted_while_one_that_was_asked_for_is_not_listed() {
    let mut case = Case::new(1);
    case.demand = PoolDemand::Cluster(need(3));
    assert_eq!(case.outcome(), "create 2, create 3");
    case.observed.recent.insert("machine dc-p-2".to_owned(), RequestVerb::Create);
    assert_eq!(case.outcome(), "wait 2, wait 3");
    (case.goal, case.demand) = (Goal::Absent, PoolDemand::Free);
    assert_eq!(case.outcome(), "wait 2, wait 1");
}

#[test]
fn a_machine_is_not_offered_before_its_host_key_is_stored_and_may_go_unreleased() {
    let mut case = Case::new(2);
    case.observed.journal.host_keys.remove("id2");
    assert_eq!(case.observed.inventory().machines.len(), 1);
    assert_eq!(case.outcome(), "wait 2");
    case.demand = PoolDemand::Cluster(need(1));
    assert_eq!(case.outcome(), "wait 2");
    case.observed.journal.record("machine dc-p-2", RequestVerb::Create, env().now);
    assert!(case.outcome().ends_with("delete 2"));
}

#[test]
fn an_outdated_member_is_left_to_its_cluster_and_a_stopped_one_is_started() {
    let mut case = Case::new(2);
    case.set_shape(0, "older".to_owned());
    case.listing().servers[1].state = ServerState::Stopped;
    assert_eq!(case.outcome(), "start 2");
    let machines = case.observed.inventory().machines;
    let states: Vec<_> = machines.iter().map(|machine| (machine.requests.outdated, machine.power)).collect();
    assert_eq!(states, [(true, Power::On), (false, Power::Off)]);
}

#[test]
fn a_new_image_is_carried_by_a_creation_and_growth_is_not() {
    let mut case = Case::new(2);
    case.update_state();
    case.demand = PoolDemand::Cluster(need(3));
    let carried = |case: &Case| {
        let steps = case.plan().steps;
        assert_eq!(*steps[0].disrupts(), Disruption::Create);
        steps[0].changes().cloned().collect::<Vec<_>>()
    };
    assert_eq!((carried(&case), case.plan().pending), (vec![], vec![]));
    case.edit(&TREE.replace("debian", "newer"));
    let lacked: Vec<_> = case.plan().pending.into_iter().map(|(.., change)| change).collect();
    assert_eq!(lacked, [carried(&case), carried(&case)].concat());
    assert_eq!(lacked[0].subject, "the machine template of dc/p");
    assert!(case.plan().last_good.iter().all(|(_, subject, _)| *subject != lacked[0].subject));
}

#[test]
fn after_a_failed_image_its_machine_goes_the_old_ones_stay_and_new_ones_get_the_last_good() {
    let (mut case, broken) = (Case::new(3), TREE.replace("debian", "broken, count: 2"));
    case.update_state();
    case.edit(&broken);
    case.set_shape(2, case.observed.executor.cloud.shapes["p"].digest());
    assert_eq!(case.outdated(), [true, true, false]);

    let change = case.plan().pending.remove(0).2;
    fail(&mut case.env, &change);
    case.demand = PoolDemand::Free;
    assert!(!case.outcome().contains("delete 2"), "a query from before the failure deletes no machine");
    case.edit(&broken);
    assert_eq!(case.outdated(), [false, false, true]);
    assert_eq!(case.outcome(), "take 3, delete firewall rule p all from 10.244.0.0/16");
    assert!(case.plan().pending.iter().any(|(.., lacked)| *lacked == change), "the failure is not forgotten");

    case.demand = PoolDemand::Cluster(need(4));
    assert_eq!((case.outcome().as_str(), case.plan().steps[0].changes().count()), ("create 4", 0));
    assert_eq!(case.observed.templates["p"].shape().image, "debian");
}

#[test]
fn a_failed_image_with_no_last_good_one_makes_no_machine_without_a_trial() {
    let (mut case, broken) = (Case::new(1), TREE.replace("debian", "broken, retryAfter: 1970-01-01T00:00:00Z"));
    case.edit(&broken);
    let change = case.plan().pending.remove(0).2;
    assert_eq!(change.retry_after, Some(case.env.now));
    fail(&mut case.env, &change);
    case.edit(&broken);
    case.demand = PoolDemand::Cluster(need(2));
    assert_eq!(case.outdated(), [false]);
    assert!(case.plan().steps[0].changes().eq([&change]));
}

#[test]
fn an_edit_of_a_clusters_endpoint_changes_nothing() {
    for remembers in [true, false] {
        let mut case = Case::new(1);
        let address = case.listing().resources.values_mut().find(|it| it.key.kind.tier == Tier::Address).unwrap();
        address.address = Some("192.0.2.1".to_owned());
        let api_endpoint = case.observed.inventory().endpoints.remove("api");
        assert!(matches!(api_endpoint, Some(Endpoint { port: 443, .. })));
        case.demand = PoolDemand::Cluster(PoolNeed { api_endpoint, ..need(1) });
        if remembers {
            case.update_state();
        }
        for (from, to) in [("port: 443", "port: 8443"), ("api:", "renamed:"), ("6443", "7443")] {
            case.edit(&TREE.replace(from, to));
            assert_eq!(case.outcome(), "wait ");
            assert!(case.plan().waiting[0].message.text.contains("its API at 192.0.2.1:443"));
        }
        if remembers {
            case.demand = PoolDemand::Frozen;
            assert_eq!(case.outcome(), "wait ");
        }
    }
}

#[test]
fn releasing_an_address_is_a_loss_unless_its_balancer_is_destroyed() {
    let mut case = Case::new(0);
    case.listing().resources.retain(|key, _| !key.name.starts_with("api-443"));
    let mut losses = |tree: &str| {
        case.edit(tree);
        let steps = case.plan().steps;
        let release = steps.iter().find(|step| step.target.to_string() == "address api");
        release.map(|step| step.actions[0].losses.iter().map(|loss| loss.name.clone()).collect::<Vec<_>>())
    };
    assert_eq!(losses(TREE.split_once("loadBalancer").unwrap().0), Some(vec!["address api".to_owned()]));
    assert_eq!(losses(&format!("{TREE}  destroy: true\n")), Some(vec![]));
}

#[test]
fn deleting_a_key_that_limits_access_opens_nothing() {
    let limits = ["allow: 192.0.2.7, ", "sshFrom: 192.0.2.7, ", "from: 192.0.2.7, ", "pools: [p], "];
    let firewall = format!("  firewall: {{{}ports: [{{{}{}port: 80}}]}}\n  pools:", limits[1], limits[2], limits[3]);
    let tree = TREE.replacen("  pools:", &firewall, 1).replace("port: 443", &format!("{}port: 443", limits[0]));
    let mut case = Case::of(&tree, 1);
    assert!(case.listing().resources.keys().all(|key| !key.name.contains("0.0.0.0/0")), "not even the API");
    case.update_state();
    for limit in limits {
        case.edit(&tree.replace(limit, ""));
        assert_eq!(case.outcome(), "wait ", "{limit}");
    }
    case.edit(&tree.replace("sshFrom: 192.0.2.7", "sshFrom: 0.0.0.0/0"));
    assert!(case.outcome().contains("create firewall rule p tcp 22-22 from 0.0.0.0/0"));
    let empty_list = tree.replace("Probe", "GceProvider").replace("allow: 192.0.2.7", "allow: null");
    assert_mistakes(&empty_list, &["admit nobody"]);

    let private = |value: &str| TREE.replace("  project", &format!("  network: {{{value}}}\n  project"));
    let accepted = Ingress::of_tree(&read(&private("private: true")));
    assert!(accepted.check_privacy(&read(&private(""))).is_err());
    assert!(accepted.check_privacy(&read(&private("private: false"))).is_ok());
}

#[test]
fn an_endpoint_without_a_healthy_back_end_waits_then_blocks_and_is_degraded_if_it_has_worked() {
    let mut case = Case::of(&TREE.replace("6443", "8443"), 1);
    let address = case.listing().resources.values_mut().find(|it| it.key.kind.tier == Tier::Address).unwrap();
    address.address = Some("192.0.2.1".to_owned());
    let waits = |case: &Case| case.plan().waiting.iter().map(|it| (it.wait_kind, it.is_outage)).collect::<Vec<_>>();
    case.member(1).health = Some(TargetHealth::Unhealthy);
    assert_eq!(waits(&case), [(WaitKind::Blocked, false)]);
    let subject = case.member(1).key.to_string();
    case.observed.booting.insert(subject, RequestVerb::Create);
    assert_eq!(waits(&case), [(WaitKind::Soon, false)]);
    case.member(1).health = Some(TargetHealth::Healthy);
    case.update_state();
    case.member(1).health = Some(TargetHealth::Unhealthy);
    assert_eq!(waits(&case), [(WaitKind::Soon, true)]);
}

#[test]
fn a_first_control_plane_is_routed_to_before_it_is_healthy() {
    let mut case = Case::new(1);
    case.member(1).health = Some(TargetHealth::Unhealthy);
    assert_eq!((case.outcome().as_str(), case.observed.inventory().routed.len()), ("", 1));
    let api = Endpoint { address: "192.0.2.1".to_owned(), port: 443, backend_port: 6443, backend_pools: [].into() };
    case.demand = PoolDemand::Cluster(PoolNeed { api_endpoint: Some(api), ..need(1) });
    assert_eq!(case.outcome(), "wait api");
}

#[test]
fn an_old_node_is_routed_to_until_its_successor_is_healthy_and_it_has_drained() {
    for (port, without_successor) in [("6443", "wait 1"), ("30080", "delete back end vm1")] {
        let mut case = Case::of(&TREE.replace("6443", port), 2);
        case.set_shape(0, "older".to_owned());
        case.demand = PoolDemand::Cluster(PoolNeed { withdrawn: [name("dc-p-1")].into(), ..need(2) });
        case.member(2).health = Some(TargetHealth::Unhealthy);
        assert_eq!(case.outcome(), without_successor);
        let subject = case.member(2).key.to_string();
        case.observed.booting.insert(subject, RequestVerb::Create);
        assert_eq!(case.outcome(), "wait 1");
        case.member(2).health = Some(TargetHealth::Healthy);
        assert_eq!(case.outcome(), "delete back end vm1");
        case.member(1).health = Some(TargetHealth::Draining);
        assert_eq!((case.outcome().as_str(), case.observed.inventory().routed.len()), ("wait back end vm1", 2));
    }
}

#[test]
fn a_counted_machine_is_withdrawn_with_consent_and_deleted_once_it_has_drained() {
    let mut case = Case::of(&TREE.replace("debian", "debian, count: 1"), 2);
    case.demand = PoolDemand::Free;
    case.listing().resources.retain(|key, _| !key.name.contains("10.244"));
    case.set_shape(0, "older".to_owned());
    case.member(2).health = Some(TargetHealth::Unhealthy);
    assert_eq!((case.outcome().as_str(), case.plan().problems.len()), ("wait 1", 1));
    case.member(2).health = Some(TargetHealth::Healthy);
    assert_eq!((case.outcome().as_str(), case.plan().steps[0].losses().count()), ("take 1", 1));
    case.member(1).health = Some(TargetHealth::Draining);
    assert_eq!(case.outcome(), "wait 1");
    let drained = case.member(1).key.clone();
    case.listing().resources.remove(&drained);
    assert_eq!(case.outcome(), "delete 1");
}

#[test]
fn an_empty_listing_of_a_pinned_account_is_refused_until_the_tree_discards_that_pin() {
    let mut case = Case::new(1);
    let check = |tree: &str, case: &Case| account::check(&read(tree), &case.observed.journal, &CloudListing::default());
    let discarding = |id: &str| format!("{TREE}discard: [account {id}]\n");
    assert!(check(TREE, &case).unwrap_err().to_string().contains("discard: [account 1234]"));
    assert!(check(&discarding("1234"), &case).is_ok() && check(&discarding("5678"), &case).is_err());
    case.observed.journal.account = None;
    assert!(check(TREE, &case).is_err(), "the host keys that 0.1.0 stored are a pin too");
    assert!(check(&discarding(&digest("id1")), &case).is_ok());
    assert_eq!(case.outcome(), "pin account");
    case.observed.journal.host_keys.clear();
    assert!(check(TREE, &case).is_ok());
}

#[test]
fn leftovers_in_another_account_do_not_pass_for_the_pinned_one_and_no_machine_precedes_the_pin() {
    let mut case = Case::new(1);
    let passes = |case: &Case| account::check(&read(TREE), &case.observed.journal, &case.observed.listing).is_ok();
    let servers = std::mem::take(&mut case.listing().servers);
    assert!(passes(&case));
    case.listing().resources.values_mut().for_each(|resource| resource.id.push_str(" of another account"));
    assert!(!passes(&case));
    case.listing().servers = servers;
    assert!(passes(&case));

    let mut case = Case::new(1);
    (case.observed.journal.account, case.demand) = (None, PoolDemand::Cluster(need(2)));
    assert_eq!(case.outcome(), "pin account, wait 2");
}

#[test]
fn a_resource_that_keeps_failing_is_tried_three_times_until_a_retry_is_asked_for() {
    let mut case = Case::new(1);
    let key = case.listing().resources.keys().find(|key| key.kind.tier == Tier::Rule).unwrap().clone();
    let resource = case.listing().resources.remove(&key).unwrap();
    let verb = |case: &Case| case.outcome().split(' ').next().unwrap().to_owned();
    for (id, next) in [("a", "create"), ("b", "create"), ("c", "wait")] {
        let failure = FailedResource { id: id.to_owned(), reason: "no room".to_owned(), at: case.env.now };
        case.listing().faults.insert(key.clone(), failure.clone());
        assert_eq!(verb(&case), "note");
        case.observed.journal.failed_resources.entry(key.to_string()).or_default().push(failure);
        assert_eq!(verb(&case), next);
    }
    case.listing().faults.clear();
    assert!(case.plan().waiting[0].message.text.contains("3 times: no room"));
    case.edit(&TREE.replace("  project", "  retryAfter: 2020-01-01T00:00:00Z\n  project"));
    assert_eq!(verb(&case), "create");
    case.listing().resources.insert(key, resource);
    assert_eq!(verb(&case), "forget");
}

#[test]
fn a_zone_that_does_not_answer_keeps_its_machines_and_gets_no_new_one() {
    let mut case = Case::new(2);
    case.listing().outage = Some(["europe-west6-a".to_owned()].into());
    case.listing().resources.retain(|key, _| key.kind.tier != Tier::Member);
    case.demand = PoolDemand::Cluster(PoolNeed { released: [name("dc-p-2")].into(), ..need(3) });
    assert_eq!(case.outcome(), "create 3, create 4, wait zones, wait 2");
    assert!(case.plan().waiting[0].is_outage);
    case.edit(&TREE.replace("debian", "debian, zones: europe-west6-a"));
    assert_eq!(case.outcome(), "wait zones, wait 2, wait 3, wait 4");
}

#[test]
fn control_planes_that_share_a_zone_are_named() {
    let mut case = Case::new(2);
    let crowded = |case: &Case| case.plan().notices.iter().any(|it| it.text.contains("more than its share"));
    case.demand = PoolDemand::Cluster(need(2));
    assert!(crowded(&case));
    case.edit(&TREE.replace("debian", "debian, zones: europe-west6-a"));
    assert!(!crowded(&case));
}

#[test]
fn nodes_are_told_their_place_and_reach_the_api_by_the_control_planes_that_serve() {
    let mut case = Case::new(2);
    let instance = case.observed.inventory().machines[0].instance.clone().unwrap();
    assert_eq!(
        (instance.provider_id.as_str(), instance.node_name.as_deref()),
        ("gce://test/europe-west6-a/vm1", Some("vm1"))
    );
    assert_eq!(Vec::from_iter(instance.labels.values()), ["small", "europe-west6", "europe-west6-a"]);

    let proxy_file = |case: &Case, file: &str| {
        let demands = [(name("p"), case.demand.clone())].into();
        let input = ProviderInput { env: &case.env, goal: case.goal, fleet: &Fleet::default(), demands: &demands };
        let desired = case.observed.desired(&input).remove(&case.observed.cloud().path.child("apiProxy"))?;
        let content = &desired[&name("dc-p-2")].files[&format!("/etc/orbiter/api-proxy/{file}")].content;
        String::from_utf8(content.expose().to_vec()).ok()
    };
    case.demand = PoolDemand::Cluster(PoolNeed { withdrawn: [name("dc-p-2")].into(), ..need(1) });
    for (address, redirect) in
        [("192.0.2.1", "192.0.2.1 443 16443\n"), ("a.example", "127.0.64.1 443 16443 a.example\n")]
    {
        let listed = case.listing().resources.values_mut().find(|it| it.key.kind.tier == Tier::Address).unwrap();
        listed.address = Some(address.to_owned());
        assert_eq!(proxy_file(&case, "redirects").unwrap(), redirect);
        let config = proxy_file(&case, "haproxy.cfg").unwrap();
        assert!(config.contains("server dc-p-1 10.10.0.1:6443 ") && !config.contains("dc-p-2"), "{config}");
        assert_eq!(config.contains("\nresolvers system\n"), address == "a.example", "{config}");
    }
    case.demand = PoolDemand::Frozen;
    assert_eq!(proxy_file(&case, "redirects"), None);
}

fn listed(key: ResourceKey, body: Value) -> (ResourceKey, CloudResource) {
    (key.clone(), CloudResource::new(key.clone(), key.name, body))
}

#[test]
fn a_resource_waits_for_what_it_needs_and_outlasts_what_uses_it() {
    static LOW: ResourceKind = ResourceKind::new(0, "low", Tier::Network, "");
    static HIGH: ResourceKind = ResourceKind::new(1, "high", Tier::Balancer, "").watching(&["low"]);
    let changes = |found: &CloudResources| {
        let mut layout = Layout::new(found);
        let low = layout.add(LOW.key("new"), |_| json!({}));
        layout.add(HIGH.key("x"), |refs| json!({"low": refs.id(&low)}));
        layout.changes(&BTreeMap::new(), |_| false).into_values().collect::<Vec<_>>()
    };
    let mut found = BTreeMap::from([listed(LOW.key("old"), json!({})), listed(HIGH.key("x"), json!({"low": "old"}))]);
    let used = ResourceChange::Wait(ResourceWait::StillUsed(HIGH.key("x")));
    let lacks = ResourceChange::Wait(ResourceWait::Lacks(LOW.key("new")));
    assert_eq!(changes(&found), [ResourceChange::Create(json!({})), used.clone(), lacks]);
    found.extend([listed(LOW.key("new"), json!({}))]);
    assert_eq!(changes(&found), [used, ResourceChange::Update(json!({"low": "new"}))]);
    found.extend([listed(HIGH.key("x"), json!({"low": "new", "more": 1}))]);
    assert_eq!(changes(&found), [ResourceChange::Delete]);
}

#[test]
fn a_resource_with_a_fixed_field_is_made_again_once_what_it_needs_is_ready() {
    static LOW: ResourceKind = ResourceKind::new(0, "low", Tier::Balancer, "");
    static HIGH: ResourceKind =
        ResourceKind::new(1, "high", Tier::Balancer, "").watching(&["allow"]).with_fixed(&["low"]);
    let change = |found: &CloudResources| {
        let mut layout = Layout::new(found);
        let low = layout.add(LOW.key("new"), |_| json!({}));
        let high = layout.add(HIGH.key("x"), |refs| json!({"low": refs.id(&low), "allow": 1}));
        layout.changes(&BTreeMap::new(), |_| false).remove(&high)
    };
    let desired = json!({"low": "new", "allow": 1});
    let mut found = CloudResources::from([listed(HIGH.key("x"), json!({"low": "old", "allow": 1}))]);
    assert_eq!(change(&found), Some(ResourceChange::Wait(ResourceWait::Lacks(LOW.key("new")))));
    found.extend([listed(LOW.key("new"), json!({}))]);
    assert_eq!(change(&found), Some(ResourceChange::Delete));
    found.remove(&HIGH.key("x"));
    assert_eq!(change(&found), Some(ResourceChange::Create(desired.clone())));
    found.extend([listed(HIGH.key("x"), json!({"low": "new", "allow": 2}))]);
    assert_eq!(change(&found), Some(ResourceChange::Update(desired)));
}

#[test]
fn a_kept_resource_is_not_made_again_and_still_gets_its_watched_fields() {
    static LISTENER: ResourceKind =
        ResourceKind::new(0, "listener", Tier::Balancer, "").watching(&["allow"]).with_fixed(&["pool"]);
    let desired = json!({"pool": "new", "allow": 1});
    for (allow, expected) in
        [(1, ResourceChange::Wait(ResourceWait::Kept)), (2, ResourceChange::Update(desired.clone()))]
    {
        let found = CloudResources::from([listed(LISTENER.key("x"), json!({"pool": "old", "allow": allow}))]);
        let mut layout = Layout::new(&found);
        let key = layout.add(LISTENER.key("x"), |_| desired.clone());
        assert_eq!(layout.changes(&BTreeMap::new(), |_| true)[&key], expected);
    }
}

#[test]
fn only_the_tags_of_this_orb_and_this_provider_make_a_resource_ours() {
    let scope = TagScope::new(env().owner, name("a"));
    assert_eq!(scope.owned(&scope.tags("x")), Some("x"));
    assert_eq!(scope.owned(&TagScope::new(scope.owner.clone(), name("ab")).tags("x")), None);
    let of_namesake = TagScope::new(env().owner, name("a")).tags("x");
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
  tags: {Team: a, orbiter-pool: b, cost: c}
  firewall: {sshFrom: '2001:db8::/32'}
  pools: {}",
        &[
            "one source",
            "another region",
            "not a zone of GCE",
            "must be described",
            "`project` is missing",
            "IPv6",
            "GCE does not take",
            "sets the tag orbiter-pool",
        ],
    );
}
