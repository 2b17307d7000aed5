//! A daemon and a standby keep a highly available cluster through an hour of commits and faults.
//!
//! `SEED` chooses the order of the events, and `SOAK_MINUTES` how long new ones begin. However short that is, each kind
//! of event happens once.

mod deck;
mod events;
mod memory;
mod orb;
mod records;

use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::StdRng;

use self::deck::Deck;
use self::events::{EVENTS, Events};
use self::memory::{ProcessUsage, assert_flat};
use self::orb::Orb;
use crate::trials::NODES;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn two_daemons_keep_a_cluster_and_its_records_through_commits_and_faults() {
    let (seed, length) = (setting("SEED", 1), Duration::from_mins(setting("SOAK_MINUTES", 60)));
    let mut random = StdRng::seed_from_u64(seed);
    let (mut orb, mut deck, mut events) = (Orb::start(), Deck::of(&EVENTS), Events::new());
    let members = orb.cluster.etcd_members(NODES[0]);
    orb.cluster.note(&format!("SEED={seed}, for {length:?}"));

    let (start, mut usages) = (Instant::now(), Vec::new());
    while usages.len() < EVENTS.len() || start.elapsed() < length {
        let (number, event) = (usages.len() + 1, *deck.draw(&mut random));
        orb.cluster.note(&format!("*** event {number}: {event:?}"));
        events.play(event, number, &mut orb, &mut random);
        orb.wait_until_converged();
        orb.records.assert_none_is_lost(&orb.cluster);
        let usage = ProcessUsage::of(orb.standby.process.id());
        orb.cluster.note(&format!("converged; longest gaps: {}; the standby has {usage}", orb.records.longest_gaps()));
        usages.push(usage);
    }

    orb.cluster.note(&format!("{} events; {}", usages.len(), orb.records.summary()));
    assert_eq!(orb.cluster.ready_nodes(), NODES);
    assert_eq!(orb.cluster.etcd_members(NODES[0]), members);
    orb.stop_daemons();
    assert_eq!(orb.cluster.converge("the daemons have left nothing to do"), [""; 0]);
    assert_flat(&usages);
}
