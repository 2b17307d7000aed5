//! Checks what a step would lose against the tree's consent. No other code does that.

use std::collections::BTreeSet;

use super::RoundInput;
use crate::names::TreePath;
use crate::plan::{Goal, Loss, MissingConsent, Step};
use crate::state::KnownResources;

impl RoundInput<'_> {
    /// `destroy` consents to the loss of all that its tree entry holds. Any other loss must be listed in `discard`.
    pub(super) fn check_consent(&self, step: &Step, known: &KnownResources) -> Result<(), MissingConsent> {
        let is_destroyed = self.goal(&step.path) == Goal::Absent;
        let goes_with_its_cluster = || {
            let mut own = self.orb().clusters.values().filter(|entry| entry.path.contains(&step.path));
            own.any(|entry| self.goal(&entry.path) == Goal::Absent && !entry.adapted.pools().is_empty())
        };
        let unconsented =
            step.actions.iter().filter(|it| !is_destroyed || (it.needs_discard && !goes_with_its_cluster()));
        let mut missing = Vec::new();
        for loss in unconsented.flat_map(|action| &action.losses) {
            match self.discard_entry(&step.path, &loss.name) {
                None => missing.push(loss.name.clone()),
                Some(entry) if known.discarded.get(&entry).is_some_and(|id| *id != loss.id) => {
                    return Err(MissingConsent::ConsentUsedUp(loss.name.clone()));
                }
                Some(_) => {}
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        missing.sort();
        missing.dedup();
        // A tree entry that has left the tree cannot hold `discard`, so the nearest one above it is named.
        let above = self.orb().outline.iter().map(|entry| &entry.path).filter(|path| path.contains(&step.path));
        let path = above.max_by_key(|path| path.as_str().len()).cloned().unwrap_or_else(TreePath::root);
        Err(MissingConsent::NoConsent { entries: missing, path })
    }

    /// The key in [`KnownResources::discarded`] for the nearest entry of `discard` that names the loss.
    fn discard_entry(&self, path: &TreePath, name: &str) -> Option<String> {
        let naming = self.orb().discards.iter().filter(|(above, names)| above.contains(path) && names.contains(name));
        naming.max_by_key(|(path, _)| path.as_str().len()).map(|(path, _)| discard_key(path, name))
    }

    /// Ties each entry of `discard` to the first thing that it covers, and forgets the entries that have left the tree.
    pub(super) fn bind_discards(&self, steps: &[Step], known: &mut KnownResources) {
        let listed = self.orb().discards.iter().flat_map(|(path, names)| names.iter().map(|it| discard_key(path, it)));
        let listed: BTreeSet<_> = listed.collect();
        known.discarded.retain(|key, _| listed.contains(key));
        for step in steps {
            for Loss { name, id } in step.losses() {
                if let Some(entry) = self.discard_entry(&step.path, name) {
                    known.discarded.entry(entry).or_insert_with(|| id.clone());
                }
            }
        }
    }
}

/// Two clusters can hold things of the same name, so the key includes the tree path.
fn discard_key(path: &TreePath, name: &str) -> String {
    format!("{path} {name}")
}
