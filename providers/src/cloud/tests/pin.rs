//! Tests the pin of the account.

use super::*;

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
