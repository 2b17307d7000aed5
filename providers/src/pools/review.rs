//! Which machines an edit of a pool would delete without consent, for `plan --offline`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use orbiter_engine::names::{Name, PoolRef, TreePath};
use orbiter_engine::plan::{Action, Impact, Loss, Plan};
use orbiter_engine::tree::Orb;
use orbiter_engine::words;
use serde::{Deserialize, Serialize};

use super::Pool;

/// A provider's pools that have a `count` and are in no cluster, so that deleting a machine of them needs consent.
#[derive(Serialize, Deserialize)]
pub struct CountedPools(BTreeMap<Name, CountedPool>);

#[derive(Default, Serialize, Deserialize)]
struct CountedPool {
    count: usize,
    /// The digest of the settings whose change replaces every machine.
    shape: String,
    zones: BTreeSet<String>,
    replace_times: BTreeSet<Timestamp>,
    /// The entries of `discard` that name a machine of the pool.
    discards: BTreeSet<String>,
}

impl CountedPools {
    pub fn of(provider: &Name, pools: &BTreeMap<Name, Pool>, discards: &BTreeSet<String>, orb: &Orb) -> Self {
        let in_clusters: BTreeSet<_> = orb.clusters.values().flat_map(|entry| entry.adapted.pools()).collect();
        let counted = pools.iter().filter_map(|(name, pool)| {
            let is_free = !in_clusters.contains(&PoolRef { provider: provider.clone(), pool: name.clone() });
            let start = format!("machine {provider}-{name}-");
            let is_own =
                |entry: &&String| entry.strip_prefix(&start).is_some_and(|serial| serial.parse::<u32>().is_ok());
            let counted = CountedPool {
                count: pool.offer.size.filter(|count| is_free && *count > 0)?,
                replace_times: pool.requests.replace_times(),
                discards: discards.iter().filter(is_own).cloned().collect(),
                ..CountedPool::default()
            };
            Some((name.clone(), counted))
        });
        Self(counted.collect())
    }

    pub fn set_shape(&mut self, pool: &Name, digest: String, zones: BTreeSet<String>) {
        if let Some(pool) = self.0.get_mut(pool) {
            (pool.shape, pool.zones) = (digest, zones);
        }
    }

    pub fn check_edit(&self, provider: &Name, old: &Self, review: &mut Plan) {
        for (name, pool) in &self.0 {
            let lost = old.0.get(name).map_or(0, |old| pool.unconsented_losses(old));
            if lost > 0 {
                let machines = words::count(lost, "machine");
                let text = format!("delete {machines} of the pool {name}, whose numbers `orbiter node list` shows");
                let loss = Loss { name: format!("machine {provider}-{name}-NUMBER"), id: String::new() };
                review.describe(&TreePath::provider(provider), Action::new(Impact::Destructive, text).losing([loss]));
            }
        }
    }
}

impl CountedPool {
    /// How many machines the edit deletes without consent. Their names are in the state, so entries are only counted,
    /// and those of the old tree are taken to be used up.
    fn unconsented_losses(&self, old: &Self) -> usize {
        let lost = if !self.replace_times.is_subset(&old.replace_times) {
            0
        } else if self.shape != old.shape {
            old.count
        } else {
            // Machines are spread evenly, so each zone has at least this many.
            let per_zone = old.count / old.zones.len().max(1);
            let in_dropped_zones = per_zone * old.zones.difference(&self.zones).count();
            in_dropped_zones.max(old.count.saturating_sub(self.count))
        };
        lost.saturating_sub(self.discards.difference(&old.discards).count())
    }
}
