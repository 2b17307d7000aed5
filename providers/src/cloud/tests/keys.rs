//! Tests a cloud's spec, and the tags and names that follow from it.

use super::*;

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
