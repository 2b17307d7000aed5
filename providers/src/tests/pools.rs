//! The pool planner: sizing, replacement and deletion.

use std::collections::BTreeMap;
use std::sync::Arc;

use orbiter_engine::kind::ProviderInput;
use orbiter_engine::model::Power::{Off, On};
use orbiter_engine::model::{Fleet, PoolDemand, PoolNeed, PoolOffer, Power};
use orbiter_engine::names::TreePath;
use orbiter_engine::plan::{Goal, Plan};

use super::{env, load_orb, name};
use crate::pools::{Instance, Pool, PoolChange, decide};

/// The pool `p` of the provider `dc`.
struct Case {
    machines: Vec<(u32, Power)>,
    /// `None` if the pool left the spec.
    count: Option<Option<usize>>,
    demand: PoolDemand,
    goal: Goal,
    retired: u32,
    /// The machines up to this serial are outdated.
    outdated: u32,
}

fn pool(machines: &[(u32, Power)]) -> Case {
    let (machines, demand) = (machines.to_vec(), PoolDemand::Free);
    Case { machines, count: Some(None), demand, goal: Goal::Present, retired: 0, outdated: 0 }
}

fn cluster(size: usize, released: &[u32]) -> PoolDemand {
    let released = released.iter().map(|serial| name(&format!("dc-p-{serial}"))).collect();
    PoolDemand::Cluster(PoolNeed { size, released, ..PoolNeed::default() })
}

fn outcome(case: Case) -> String {
    let mut env = env();
    let record = serde_json::json!({"retired": {"p": case.retired}});
    Arc::make_mut(&mut env.stored).records.insert(TreePath::provider(&name("dc")), record);
    let spec = |size| (name("p"), Pool { offer: PoolOffer { size, ..PoolOffer::default() }, ..Pool::default() });
    let pools: BTreeMap<_, _> = case.count.map(spec).into_iter().collect();
    let instance = |(serial, power): (u32, Power)| Instance {
        name: name(&format!("dc-p-{serial}")),
        pool: name("p"),
        power,
        outdated: serial <= case.outdated,
        detail: (),
    };
    let found: Vec<_> = case.machines.into_iter().map(instance).collect();
    let demands = [(name("p"), case.demand)].into();
    let input = ProviderInput { env: &env, goal: case.goal, fleet: &Fleet::default(), demands: &demands };
    let decision = decide(&name("dc"), &pools, &found, &input);
    let changes = decision.changes.iter().map(|(machine, change)| match change {
        PoolChange::Create { .. } => format!("create {machine}"),
        PoolChange::Start => format!("start {machine}"),
        PoolChange::Delete { .. } => format!("delete {machine}"),
    });
    let held = decision.held.iter().map(|(machine, reason)| format!("{reason:?} {machine}"));
    let orphans = decision.orphans.iter().map(|(machine, _)| format!("orphan {machine}"));
    changes.chain(held).chain(orphans).collect::<Vec<_>>().join(", ").replace("dc-p-", "")
}

#[test]
fn a_count_sizes_a_free_pool_and_stopped_and_young_machines_are_deleted_first() {
    let sized = |count, machines| outcome(Case { count: Some(Some(count)), ..pool(machines) });
    assert_eq!(sized(2, &[]), "create 1, create 2");
    assert_eq!(sized(2, &[(1, On), (2, On)]), "");
    assert_eq!(sized(2, &[(1, Off), (2, On)]), "start 1");
    assert_eq!(sized(1, &[(1, Off), (2, On), (3, On)]), "delete 3, delete 1");
}

#[test]
fn an_outdated_machine_stays_until_its_replacement_serves() {
    let rolling = |count, machines| outcome(Case { count: Some(Some(count)), outdated: 2, ..pool(machines) });
    assert_eq!(rolling(2, &[(1, On), (2, On)]), "create 3");
    assert_eq!(rolling(2, &[(1, On), (2, On), (3, On)]), "");
    assert_eq!(rolling(0, &[(1, On), (2, On)]), "delete 1, delete 2");
}

#[test]
fn a_clusters_surplus_stays_until_it_is_released() {
    let three = || pool(&[(1, On), (2, On), (3, On)]);
    assert_eq!(outcome(Case { demand: cluster(1, &[]), ..three() }), "");
    assert_eq!(outcome(Case { demand: cluster(1, &[1]), count: Some(Some(3)), ..three() }), "delete 1");
}

#[test]
fn a_replacement_takes_a_new_name_even_after_the_old_machine_is_gone() {
    assert_eq!(outcome(Case { demand: cluster(2, &[2]), ..pool(&[(1, On), (2, Off)]) }), "delete 2, create 3");
    assert_eq!(outcome(Case { demand: cluster(2, &[]), retired: 2, ..pool(&[(1, On)]) }), "create 3");
}

#[test]
fn a_machine_that_is_not_listed_yet_is_asked_for_by_the_same_name() {
    assert_eq!(outcome(Case { demand: cluster(3, &[]), ..pool(&[(2, On), (3, On)]) }), "create 1");
}

#[test]
fn a_frozen_pool_keeps_its_machines_running_and_gets_no_more() {
    for count in [0, 5] {
        let case = Case { demand: PoolDemand::Frozen, count: Some(Some(count)), ..pool(&[(1, On), (2, Off)]) };
        assert_eq!(outcome(case), "start 2");
    }
}

#[test]
fn machines_that_nothing_sizes_any_more_are_orphans() {
    assert_eq!(outcome(pool(&[(1, On)])), "orphan 1");
    assert_eq!(outcome(Case { count: None, demand: cluster(0, &[1]), ..pool(&[(1, Off)]) }), "orphan 1");
}

#[test]
fn destroying_deletes_what_no_cluster_holds_orphans_included() {
    let destroyed = || Case { goal: Goal::Absent, ..pool(&[(1, On), (2, Off)]) };
    assert_eq!(outcome(Case { count: None, ..destroyed() }), "delete 1, delete 2");
    assert_eq!(outcome(Case { demand: cluster(2, &[2]), ..destroyed() }), "delete 2, NotReleased 1");
    assert_eq!(outcome(Case { demand: PoolDemand::Frozen, ..destroyed() }), "ClusterUnknown 1, ClusterUnknown 2");
}

#[test]
fn an_offline_plan_asks_for_consent_to_shrink_a_local_pool() {
    let orb = |count: u32, discard: &str| {
        let provider = format!("kind: LocalProvider\n{discard}spec: {{pools: {{p: {{count: {count}}}}}}}");
        load_orb(&provider, crate::local::adapt).unwrap_or_else(|error| panic!("{error}"))
    };
    let old = orb(2, "");
    let baseline = old.providers["dc"].adapted.baseline(&old);
    for (count, discard, losses) in [(1, "", 1), (1, "discard: [machine dc-p-2]\n", 0), (3, "", 0), (0, "", 0)] {
        let (new, mut review) = (orb(count, discard), Plan::default());
        new.providers["dc"].adapted.check_edit(&new, &baseline, &mut review);
        assert_eq!(review.steps.iter().flat_map(|step| step.losses()).count(), losses, "{count} {discard}");
    }
}
