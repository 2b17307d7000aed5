//! A checked `spec.backup`: where backups go, when the next is due, and which have expired.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::last::LastBackup;
use super::listings::Listings;
use super::name::{BackupName, Series};
use super::{BackupListing, BackupStore};

/// A backup dated further in the future than this was taken with a wrong clock. It neither counts nor is deleted.
const MOST_SKEW: Duration = Duration::from_mins(10);
/// A backup that has been due for this long is overdue.
const GRACE: Duration = Duration::from_hours(1);
/// The default of `keep`.
pub const KEPT: usize = 14;

pub struct BackupPolicy {
    pub schedule: Schedule,
    pub store: BackupStore,
    /// The digest of the keys in `secrets/recipients.txt`.
    pub recipients: String,
    /// For the default folder, which each bastion has for itself: the host and the path.
    pub place: Option<String>,
    /// The items of `discard` that hold for the cluster.
    pub discards: BTreeSet<String>,
    pub listings: Listings,
    /// Held while a backup is taken, as two at once would share their temporary files.
    pub taking: tokio::sync::Mutex<()>,
    pub is_on_bastion: OnceLock<bool>,
}

impl BackupPolicy {
    pub fn new(schedule: Schedule, store: BackupStore) -> Self {
        let (recipients, discards, listings, taking, is_on_bastion) = Default::default();
        Self { schedule, store, recipients, place: None, discards, listings, taking, is_on_bastion }
    }

    /// The query finds this out.
    pub fn is_only_on_bastion(&self) -> bool {
        self.is_on_bastion.get() == Some(&true)
    }

    /// The series' newest backup. The recorded one counts where it cannot be listed: while the store is down, or if
    /// it lies in another bastion's default folder. Otherwise a colleague's `plan` would always find a backup due.
    pub fn last(
        &self,
        listing: Option<&BackupListing>,
        recorded: Option<&LastBackup>,
        series: &Series,
        now: Timestamp,
    ) -> Option<BackupName> {
        let is_elsewhere = |last: &LastBackup| self.place.is_some() && last.place.is_some() && last.place != self.place;
        let recorded = recorded.filter(|last| listing.is_none() || is_elsewhere(last)).and_then(LastBackup::name);
        let listed = listing.and_then(|listing| history(listing, series, now).first().copied().cloned());
        recorded.filter(|name| name.series == *series && name.taken <= now + MOST_SKEW).max(listed)
    }

    /// Deletes the expired backups. It lists the store again, as the plan's listing may be out of date.
    pub async fn prune(&self, series: &Series, now: Timestamp) -> anyhow::Result<()> {
        let listing = self.store.list(&series.cluster).await?;
        for name in self.schedule.expired(&listing, series, now).into_iter().rev() {
            self.store.delete(name).await?;
        }
        self.listings.forget();
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub every: Duration,
    pub keep: usize,
    /// The spec has no `keep`.
    pub is_keep_default: bool,
}

impl Schedule {
    pub fn is_due(&self, last: Option<&BackupName>, now: Timestamp) -> bool {
        last.is_none_or(|last| last.taken.checked_add(self.every).is_ok_and(|due| due <= now))
    }

    pub fn is_overdue(&self, last: Option<&BackupName>, now: Timestamp) -> bool {
        self.is_due(last, now - GRACE)
    }

    pub fn expired<'a>(&self, listing: &'a BackupListing, series: &Series, now: Timestamp) -> Vec<&'a BackupName> {
        if self.was_keep_deleted(listing, series, now) {
            return Vec::new();
        }
        history(listing, series, now).into_iter().skip(self.keep).collect()
    }

    /// Whether `keep` seems to have been deleted from the spec.
    pub fn was_keep_deleted(&self, listing: &BackupListing, series: &Series, now: Timestamp) -> bool {
        self.is_over_default(history(listing, series, now).len())
    }

    /// Whether a spec without `keep` cannot have led to so many backups. A steady schedule has at most one too many.
    pub fn is_over_default(&self, backups: usize) -> bool {
        self.is_keep_default && backups > self.keep + 1
    }
}

/// Whom new backups are encrypted to and since when, as the state branch records it.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecipientsRecord {
    /// The digest of the list of recipients.
    digest: String,
    since: Timestamp,
}

impl RecipientsRecord {
    pub const SUBJECT: &str = "the readers of backups";

    pub fn follow(recorded: Option<Self>, digest: &str, now: Timestamp) -> Self {
        let since = match recorded {
            Some(recorded) if recorded.digest == digest => recorded.since,
            Some(_) => now,
            None => Timestamp::UNIX_EPOCH,
        };
        Self { digest: digest.to_owned(), since }
    }

    pub fn can_open(&self, backup: &BackupName) -> bool {
        backup.taken.as_second() >= self.since.as_second()
    }
}

/// The series' backups, newest first.
pub fn history<'a>(listing: &'a BackupListing, series: &Series, now: Timestamp) -> Vec<&'a BackupName> {
    listing.keys().rev().filter(|name| name.series == *series && name.taken <= now + MOST_SKEW).collect()
}
