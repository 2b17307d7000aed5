//! Which resources go through trials, which of them have a new value, and what stands in for a value that has failed.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::disruption::Change;
use orbiter_engine::model::DesiredFile;
use orbiter_engine::secret::{Content, Secret};

use super::merge::MergedHost;
use super::{FileEdit, HostPlanner, Operation, UserEdit};
use crate::applied::{AppliedValue, FileValue, HostResource};
use crate::last_good::{self, LastGood, PoolPeer};
use crate::observe::HostObservation;
use crate::{checks, login, resource};

/// The value to record for each resource. `None` deletes the record.
pub type NewValues = BTreeMap<HostResource, Option<AppliedValue>>;

impl HostPlanner<'_> {
    /// The resources whose record differs from what the tree asks for, or that leave the host in `operations`.
    pub(super) fn new_values(&self, operations: &[Operation]) -> NewValues {
        let (desired, recorded) = (self.desired, &self.observed.inventory.applied);
        let leaving = operations.iter().filter_map(|operation| self.removed_by(operation));
        let unasked = recorded.keys().filter(|resource| !self.may_stay(resource)).cloned();
        let mut values: NewValues = leaving.chain(unasked).map(|resource| (resource, None)).collect();
        for (name, pin) in desired.packages.iter().filter(|(_, pin)| pin.value.is_some()) {
            values.insert(HostResource::Package(name.clone()), pin.value.clone().map(AppliedValue::Package));
        }
        for (name, user) in &desired.users {
            values.insert(HostResource::User(name.clone()), Some(AppliedValue::User(user.value.clone())));
        }
        for (key, sysctl) in &desired.sysctl {
            values.insert(HostResource::Sysctl(key.clone()), Some(AppliedValue::Sysctl(sysctl.value.clone())));
        }
        for (path, file) in desired.files.iter().filter(|(path, file)| self.file_needs_trial(path, Some(&file.value))) {
            let value = AppliedValue::File(desired.value_of(path, &file.value));
            values.insert(HostResource::File(path.clone()), Some(value));
        }
        for (unit, service) in desired.services.iter().filter(|(_, service)| !service.value.graceful) {
            let value = AppliedValue::Service { enabled: service.value.enabled, running: service.value.running };
            values.insert(HostResource::Service(unit.clone()), Some(value));
        }
        values.retain(|resource, value| value.is_none() || value.as_ref() != recorded.get(resource));
        values
    }

    /// The resource that the operation takes off the host, if its removal needs a trial.
    pub(super) fn removed_by(&self, operation: &Operation) -> Option<HostResource> {
        match operation {
            Operation::File { path, edit: FileEdit::RestoreOriginal, .. } => {
                let resource = HostResource::of_file(path);
                let is_recorded = self.observed.inventory.applied.contains_key(&resource);
                let is_sysctl = matches!(resource, HostResource::Sysctl(_));
                (is_recorded || is_sysctl || self.file_needs_trial(path, None)).then_some(resource)
            }
            Operation::User { name, edit: UserEdit::Close(_), .. } => Some(HostResource::User(name.clone())),
            Operation::Retire { unit, graceful: false } | Operation::RestoreService { unit, .. } => {
                Some(HostResource::Service(unit.clone()))
            }
            _ => None,
        }
    }

    /// Whether a resource that nobody asks for now keeps its record: it is withheld, or an unknown tree entry has it.
    fn may_stay(&self, resource: &HostResource) -> bool {
        let inventory = &self.observed.inventory;
        let tree_paths = match resource {
            HostResource::User(name) => inventory.users.get(name).map(|entry| &entry.tree_paths),
            HostResource::Service(unit) => inventory.services.get(unit).map(|entry| &entry.tree_paths),
            other => other.path().and_then(|path| inventory.files.get(&path)).map(|entry| &entry.tree_paths),
        };
        let provider = [self.input.provider.clone()].into();
        self.desired.withheld.contains(resource) || !self.all_known(tree_paths.unwrap_or(&provider))
    }

    /// `file` is `None` for a removal. Files of a graceful service need no trial, as the service carries their change.
    fn file_needs_trial(&self, path: &str, file: Option<&DesiredFile>) -> bool {
        let entry = if file.is_none() { self.observed.inventory.files.get(path) } else { None };
        let readers = self.desired.readers(path).chain(entry.into_iter().flat_map(|entry| &entry.readers));
        let mut units = readers.map(String::as_str).chain(resource::unit_configured_by(path)).peekable();
        let has_own_reason = file.is_some_and(|file| file.needs_trial || file.check.is_some())
            || login::depends_on_file(path)
            || checks::built_in(path).is_some()
            || resource::configures_systemd(path);
        match units.peek() {
            _ if resource::sysctl_set_by(path).is_some() => false,
            Some(_) => units.any(|unit| !self.is_graceful(unit)),
            None => has_own_reason,
        }
    }

    fn is_graceful(&self, unit: &str) -> bool {
        match self.desired.services.get(unit) {
            Some(service) => service.value.graceful,
            None => self.observed.inventory.services.get(unit).is_some_and(|entry| entry.graceful),
        }
    }

    /// The changes that the host does not have. A new value that the host has already is only recorded.
    pub(super) fn lacking(&self, operations: &[Operation], values: &NewValues) -> BTreeMap<HostResource, Change> {
        let inventory = &self.observed.inventory;
        let removed: BTreeSet<_> = operations.iter().filter_map(|operation| self.removed_by(operation)).collect();
        let altered: BTreeSet<_> = operations.iter().flat_map(Operation::alters).collect();
        let lacked = values.iter().filter_map(|(resource, value)| {
            let change = self.change(resource, value.as_ref());
            let is_lacked = match (resource, value) {
                (_, None) => removed.contains(resource),
                // Release 0.1.0 recorded no values, but its inventory tells which services it has had running.
                (HostResource::Service(unit), Some(AppliedValue::Service { running: true, .. }))
                    if !inventory.applied.contains_key(resource) && inventory.services.contains_key(unit) =>
                {
                    false
                }
                _ => altered.contains(resource) || self.input.state.trials.has_failed(&change),
            };
            is_lacked.then(|| (resource.clone(), change))
        });
        lacked.collect()
    }

    fn change(&self, resource: &HostResource, value: Option<&AppliedValue>) -> Change {
        let text = |value: Option<&AppliedValue>| serde_json::to_vec(&value).unwrap_or_default();
        let change = Change::new(resource.to_string(), text(value));
        let (path, old) = (resource.path().unwrap_or_default(), self.observed.inventory.applied.get(resource));
        let is_old_unknown = old.is_none() && self.observed.inventory.files.contains_key(&path);
        if self.desired.files.get(&path).is_some_and(|file| file.value.content.is_secret()) {
            change.replacing(text(old)).of_secret(self.input.state)
        } else if is_old_unknown || self.observed.notes.holds_secret(&path) {
            change
        } else {
            change.replacing(text(old))
        }
    }
}

impl MergedHost {
    /// Asks for the last good value in place of one that has failed, or else leaves the resource alone.
    pub(super) fn fall_back(&mut self, resource: &HostResource, observed: &HostObservation, peers: &[PoolPeer<'_>]) {
        if self.use_last_good(resource, observed, peers).is_none() {
            self.withhold(resource, observed);
        }
    }

    /// Returns `None` if nothing can stand in for the failed value.
    fn use_last_good(&mut self, resource: &HostResource, host: &HostObservation, peers: &[PoolPeer<'_>]) -> Option<()> {
        let found = last_good::find(resource, host, peers);
        match (resource, found.as_ref().map(|found| found.value.clone())) {
            (HostResource::Package(name), Some(AppliedValue::Package(version))) => {
                self.packages.get_mut(name)?.value = Some(version);
            }
            (HostResource::Package(name), _) if host.facts.packages.get(name).is_some_and(Option::is_some) => {
                self.packages.get_mut(name)?.value = None;
            }
            (HostResource::User(name), Some(AppliedValue::User(user))) => self.users.get_mut(name)?.value = user,
            (HostResource::Sysctl(key), Some(AppliedValue::Sysctl(value))) => {
                let tree_paths = self.sysctl.get(key)?.tree_paths.clone();
                self.set_sysctl(key, value, tree_paths);
            }
            (HostResource::Service(unit), Some(AppliedValue::Service { enabled, running })) => {
                let service = &mut self.services.get_mut(unit)?.value;
                (service.enabled, service.running) = (enabled, running);
            }
            (HostResource::File(path), Some(AppliedValue::File(value))) => {
                let LastGood { is_secret, peer, .. } = found?;
                self.from_peers.extend(peer.map(|peer| (path.clone(), peer.clone())));
                self.from_copy.insert(path.clone(), value.clone());
                let content = if is_secret { Content::Secret(Secret::derived("")) } else { Content::plain("") };
                let FileValue { mode, owner, group, inherits, .. } = value;
                let file = DesiredFile { content, mode, owner, group, check: None, needs_trial: true, inherits };
                self.files.get_mut(path)?.value = file;
            }
            _ => return None,
        }
        Some(())
    }

    /// Leaves the resource as it is on the host, together with all that cannot work without it.
    fn withhold(&mut self, resource: &HostResource, observed: &HostObservation) {
        let mut dependents = Vec::new();
        match resource {
            HostResource::Package(name) => drop(self.packages.remove(name)),
            HostResource::Service(unit) => drop(self.services.remove(unit)),
            HostResource::Sysctl(key) => drop(self.sysctl.remove(key)),
            HostResource::User(name) => {
                if self.users.remove(name).is_some() && !matches!(observed.accounts.get(name), Some(Some(_))) {
                    let owned = self.files.iter().filter(|(_, it)| it.value.owner == *name || it.value.group == *name);
                    dependents.extend(owned.map(|(path, _)| HostResource::File(path.clone())));
                }
            }
            HostResource::File(path) => {
                let units = self.readers(path).map(String::as_str).chain(resource::unit_defined_by(path));
                let never_ran = units.filter(|unit| !observed.inventory.services.contains_key(*unit));
                dependents.extend(never_ran.map(|unit| HostResource::Service(unit.to_owned())));
                // A file becomes a folder, or a folder a file, only as a whole.
                let recorded = &observed.inventory.files;
                let is_managed = |it: &&str| self.files.contains_key(*it) || recorded.contains_key(*it);
                let above = resource::folders_of(path).filter(is_managed);
                let below = [resource::files_below(&self.files, path), resource::files_below(recorded, path)].concat();
                let nested = above.chain(below).map(HostResource::of_file);
                dependents.extend(nested.filter(|it| !self.withheld.contains(it)));
            }
        }
        if let Some(path) = resource.path() {
            self.files.remove(&path);
        }
        self.withheld.insert(resource.clone());
        dependents.iter().for_each(|dependent| self.withhold(dependent, observed));
    }
}
