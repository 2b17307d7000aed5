//! Pins the account that a provider's resources are in, so that another account's credentials build no second fleet.
//!
//! Not every cloud tells a token's account, so the resources themselves are the proof. One of them is recorded as the
//! anchor before any machine is made. A listing with neither the anchor nor a known machine is refused, and so is an
//! empty one, unless Orbiter has deleted those itself. The query fails, so that no cluster takes the machines for gone.

use orbiter_engine::plan::{Action, Plan, Target};

use super::journal::Journal;
use super::listing::CloudListing;
use super::observed::ObservedCloud;
use super::resources::ResourceChanges;
use super::spec::Cloud;
use super::{CloudResource, digest};

/// The pin's name in `discard`, unless there is no pin or the tree has given it up.
fn pin(cloud: &Cloud, id: Option<&String>) -> Option<String> {
    id.map(|id| format!("account {id}")).filter(|name| !cloud.discards.contains(name))
}

pub fn anchor_of(resource: &CloudResource) -> String {
    digest(&format!("{} {}", resource.key, resource.id))
}

/// Another account may hold resources with the same tags, as from a first takeoff with the wrong credentials.
fn is_foreign(journal: &Journal, listing: &CloudListing) -> bool {
    let Some(anchor) = &journal.anchor else { return listing.servers.is_empty() && listing.resources.is_empty() };
    listing.resources.values().all(|resource| anchor_of(resource) != *anchor)
        && listing.servers.iter().all(|server| !journal.host_keys.contains_key(&server.id))
}

pub fn check(cloud: &Cloud, journal: &Journal, listing: &CloudListing) -> anyhow::Result<()> {
    // A state of 0.1.0 has no pin, and its host keys show that machines were made.
    let of_host_keys = journal.host_keys.keys().next().map(|server| digest(server));
    match pin(cloud, journal.account.as_ref().or(of_host_keys.as_ref())) {
        Some(name) if is_foreign(journal, listing) => anyhow::bail!(
            "the credentials see nothing of what this provider has made, so they seem to be for another account or \
             project; use those of the first one, or if all there is gone for good, add to {}: discard: [{name}]",
            cloud.path
        ),
        _ => Ok(()),
    }
}

impl ObservedCloud {
    pub(super) fn is_pinned(&self) -> bool {
        pin(self.cloud(), self.journal.account.as_ref()).is_some()
    }

    pub(super) fn is_anchor(&self, resource: &CloudResource) -> bool {
        self.journal.anchor == Some(anchor_of(resource))
    }

    /// Pins the account once a resource is listed that is going to stay.
    pub(super) fn plan_account(&self, changes: &ResourceChanges, plan: &mut Plan) {
        let resources = &self.listing.resources;
        let is_anchored = self.is_pinned() && resources.values().any(|resource| self.is_anchor(resource));
        if !is_anchored && let Some(lasting) = resources.values().find(|it| !changes.contains_key(&it.key)) {
            let (executor, anchor) = (self.executor.clone(), anchor_of(lasting));
            let store = |context| async move { executor.pin_account(&context, anchor).await };
            plan.step(&self.cloud().path, Target::part("account"), [Action::safe("pin it")], store);
        }
    }

    /// Whether the listing may be empty once the resource is deleted. Resources of one rank are deleted at once.
    pub(super) fn may_be_last(&self, resource: &CloudResource) -> bool {
        self.live().next().is_none() && self.listing.resources.keys().all(|it| it.kind.rank >= resource.key.kind.rank)
    }
}
