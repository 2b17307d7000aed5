//! Checks where `detach` and `adopt` are used. Listed machines and what runs on them can change their owner; machines
//! that Orbiter creates cannot.

use std::collections::{BTreeMap, BTreeSet};

use super::Orb;
use crate::mistake::{Mistake, Place};
use crate::names::{Name, PoolRef};

/// `places` tells where each listed machine is written.
pub(super) fn mistakes(orb: &Orb, places: &BTreeMap<Name, Place>) -> Vec<Mistake> {
    let mut mistakes = Vec::new();
    let (detached, kept): (Vec<_>, Vec<_>) = orb.clusters.values().partition(|entry| entry.flags.detach);
    let clustered: BTreeSet<_> = kept.iter().flat_map(|entry| entry.adapted.pools()).collect();
    let makes_machines =
        |pool: &PoolRef| orb.providers.get(&pool.provider).is_some_and(|it| it.adapted.listed().is_none());
    let keeps_firewall = |pool: &PoolRef| {
        let provider = orb.providers.get(&pool.provider).filter(|it| it.adapted.has_firewall());
        let listed = provider.and_then(|it| it.adapted.listed()).unwrap_or_default();
        listed.iter().any(|machine| machine.pool == *pool && !machine.flags.detach && !machine.flags.destroy)
    };
    for entry in detached {
        if let Some(pool) = entry.adapted.pools().into_iter().find(keeps_firewall) {
            let message = format!("once this cluster is detached, the firewall of {} shuts its ports", pool.provider);
            mistakes.push(Mistake::new(
                &entry.place,
                message,
                "detach its machines too, or first remove `firewall` and open each `allow`",
            ));
        }
        if let Some(pool) = entry.adapted.pools().into_iter().find(makes_machines) {
            let message = format!("this cluster cannot be detached, as {} would delete its machines", pool.provider);
            mistakes.push(Mistake::new(&entry.place, message, "remove both from the tree, which leaves them running"));
        }
    }
    for entry in orb.providers.values() {
        let Some(machines) = entry.adapted.listed() else {
            // The Orb's `adopt` applies to whatever can be adopted, so only the provider's own is a mistake.
            if entry.flags.detach || (entry.flags.adopt && !orb.flags.adopt) {
                let (key, verb) = if entry.flags.detach { ("detach", "detached") } else { ("adopt", "adopted") };
                let suggestion = format!("remove `{key}`; a provider that leaves the tree is left running");
                mistakes.push(Mistake::new(&entry.place, format!("a {} cannot be {verb}", entry.kind), suggestion));
            }
            continue;
        };
        for machine in machines.iter().filter(|machine| machine.flags.detach && clustered.contains(&machine.pool)) {
            mistakes.push(Mistake::new(
                places.get(&machine.name).unwrap_or(&entry.place),
                format!("{} is to be detached, but a cluster uses its pool", machine.name),
                "detach the cluster too, or use `destroy: true`, which takes the machine out of it",
            ));
        }
    }
    mistakes
}
