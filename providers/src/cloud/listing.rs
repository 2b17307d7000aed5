//! What a cloud lists for a provider, and a cache of the last listing, which queries reuse and steps invalidate.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use super::failures::FailedResource;
use super::journal::Journal;
use super::{CloudResources, ResourceKey, Server};

/// While a cluster is worked on, rounds come twice a second, which would use up a cloud's quota of calls.
const REUSE_FOR: SignedDuration = SignedDuration::from_secs(5);
/// A listing in which something is under way is reused for this fraction of the time since the last call.
const BACKOFF_DIVISOR: i32 = 4;

#[derive(Default)]
pub struct CloudListing {
    /// Oldest first. Those of a zone that does not answer come from the journal.
    pub servers: Vec<Server>,
    /// The machines that the cloud has terminated for a fault.
    pub terminated: Vec<Server>,
    /// Machines that have the tags of one in `servers`, and were never logged in to. They are left alone.
    pub duplicates: Vec<Server>,
    pub resources: CloudResources,
    /// The latest failure of each resource that the cloud has failed to create.
    pub faults: BTreeMap<ResourceKey, FailedResource>,
    /// The host keys that are published and not stored yet, by server id.
    pub new_host_keys: BTreeMap<String, String>,
    /// See [`super::Listed::outage`].
    pub outage: Option<BTreeSet<String>>,
    /// What a cluster's controllers have left. It is looked for only once all machines are gone.
    pub leftovers: Vec<String>,
}

impl CloudListing {
    pub fn is_unreachable(&self, zone: &str) -> bool {
        self.outage.as_ref().is_some_and(|zones| zones.contains(zone))
    }
}

#[derive(Default)]
pub struct ListingCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    /// Counts invalidations, so a query can tell whether a step ran while it was listing.
    generation: u64,
    /// When the first listing of this generation was made.
    since: Option<Timestamp>,
    cached: Option<CachedListing>,
}

struct CachedListing {
    listing: Arc<CloudListing>,
    journal: Journal,
    valid: Range<Timestamp>,
}

impl ListingCache {
    /// Returns the generation, and the cached listing if it is recent and was made with this journal.
    pub fn get(&self, journal: &Journal, now: Timestamp) -> (u64, Option<Arc<CloudListing>>) {
        let CacheState { generation, cached, .. } = &*self.0.lock();
        let valid = cached.as_ref().filter(|cached| cached.valid.contains(&now) && cached.journal == *journal);
        (*generation, valid.map(|cached| cached.listing.clone()))
    }

    /// Caches a new listing, unless the cache was invalidated since [`Self::get`] returned `generation`.
    pub fn put(
        &self,
        generation: u64,
        listing: &Arc<CloudListing>,
        journal: &Journal,
        is_at_rest: bool,
        now: Timestamp,
    ) {
        let CacheState { generation: current, since, cached } = &mut *self.0.lock();
        if *current == generation && cached.as_ref().is_none_or(|cached| !Arc::ptr_eq(&cached.listing, listing)) {
            let backoff = now.duration_since(*since.get_or_insert(now)) / BACKOFF_DIVISOR;
            let until = now + if is_at_rest { REUSE_FOR } else { backoff.min(REUSE_FOR) };
            *cached = Some(CachedListing { listing: listing.clone(), journal: journal.clone(), valid: now..until });
        }
    }

    pub fn invalidate(&self) {
        let mut state = self.0.lock();
        *state = CacheState { generation: state.generation + 1, ..CacheState::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_boot_is_polled_less_often_than_a_fresh_request() {
        let (cache, journal) = (ListingCache::default(), Journal::default());
        let at = |second| Timestamp::from_second(second).unwrap();
        cache.put(0, &Arc::default(), &journal, false, at(0));
        assert!(cache.get(&journal, at(1)).1.is_none());
        cache.put(0, &Arc::default(), &journal, false, at(30));
        assert_eq!([29, 34, 35].map(|second| cache.get(&journal, at(second)).1.is_some()), [false, true, false]);
        cache.invalidate();
        assert!(cache.get(&journal, at(31)).1.is_none());
    }
}
