//! Tests how machines and resources are created, replaced and spread over zones.

use super::*;

#[test]
fn a_converged_cloud_has_no_step_and_tells_whom_it_routes_to() {
    let case = Case::new(2);
    assert_eq!(case.outcome(), "");
    assert_eq!(case.observed.inventory().routed, [name("dc-p-1"), name("dc-p-2")].into());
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
