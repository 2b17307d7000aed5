//! Tests the order in which resources are created and deleted.

use super::*;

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
