//! Tests endpoints, firewall rules and the withdrawal of back ends.

use super::*;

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
