//! Decides which services to start, stop, restart, enable and put back.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::disruption::Disruption;
use orbiter_engine::model::DesiredService;

use super::{FileEdit, HostPlanner, Operation, ServiceVerb};
use crate::applied::HostResource;
use crate::observe::ObservedUnit;
use crate::records::{OriginalService, ServiceEntry};
use crate::{login, resource};

impl HostPlanner<'_> {
    /// Stops the services whose unit files leave. Without its file a service could run on, and not be stopped by name.
    pub(super) fn retirements(&self, files: &[Operation]) -> Vec<Operation> {
        let retire = |operation: &Operation| {
            let Operation::File { path, edit: FileEdit::RestoreOriginal, .. } = operation else { return None };
            let unit = resource::unit_defined_by(path)?;
            let graceful = self.observed.inventory.services.get(unit)?.graceful;
            let stays = self.observed.notes.has_original(path) || self.desired.services.contains_key(unit);
            if stays { None } else { Some(Operation::Retire { unit: unit.to_owned(), graceful }) }
        };
        files.iter().filter_map(retire).collect()
    }

    pub(super) fn services(&self, files: &[Operation], retired: &[Operation]) -> Vec<Operation> {
        let (notes, inventory) = (&self.observed.notes, &self.observed.inventory);
        let mut triggers: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
        for operation in files {
            let Operation::File { path, edit, entry } = operation else { continue };
            let entry = match edit {
                FileEdit::Write(_) | FileEdit::WriteCopy(..) => entry.as_ref(),
                FileEdit::RestoreOriginal => inventory.files.get(path),
                FileEdit::Attributes(_) | FileEdit::Track { .. } => continue,
            };
            for reader in entry.iter().flat_map(|entry| &entry.readers) {
                triggers.entry(reader).or_default().insert(path.clone());
            }
        }
        let is_known = |unit: &str| inventory.services.get(unit).is_none_or(|entry| self.all_known(&entry.tree_paths));
        for unit in notes.restarts_due().chain(notes.reloads_due()).filter(|unit| is_known(unit)) {
            triggers.entry(unit).or_default();
        }
        let mut operations = Vec::new();
        for (unit, service) in &self.desired.services {
            let Some(state) = self.observed.units.get(unit) else { continue };
            if service.tree_paths.iter().eq([self.input.provider]) {
                operations.extend(self.save_original(unit, &service.value, *state));
            }
            operations.extend(self.service(unit, &service.value, *state, triggers.remove(unit.as_str())));
        }
        for (unit, files) in triggers.into_iter().filter(|(unit, _)| resource::is_service(unit)) {
            let is_retired = retired.iter().any(|operation| operation.unit() == Some(unit));
            let is_idle = self.observed.units.get(unit).is_some_and(|state| state.idle);
            let is_graceful = inventory.services.get(unit).is_some_and(|entry| entry.graceful);
            let disrupts = match (is_retired || is_idle, is_graceful) {
                (true, _) => Disruption::None,
                (false, true) => Disruption::Reload,
                (false, false) => Disruption::Restart,
            };
            operations.push(Operation::Service {
                unit: unit.to_owned(),
                verb: ServiceVerb::TryRestart,
                disrupts,
                files,
            });
        }
        let has_left = |unit: &String| {
            !self.desired.services.contains_key(unit)
                && !self.desired.withheld.contains(&HostResource::Service(unit.clone()))
                && resource::is_service(unit)
                && self.all_known(&[self.input.provider.clone()].into())
        };
        for (unit, original) in inventory.original_services.iter().filter(|(unit, _)| has_left(unit)) {
            operations.push(Operation::RestoreService { unit: unit.clone(), original: *original });
        }
        operations
    }

    /// Records a service's state before its first change. A unit that does not exist yet has no earlier state. One that
    /// the login depends on is not recorded, so that deleting its line never stops it.
    fn save_original(&self, unit: &str, desired: &DesiredService, state: ObservedUnit) -> Option<Operation> {
        let inventory = &self.observed.inventory;
        let differs = state.running != desired.running || state.enabled == Some(!desired.enabled);
        let is_repair = desired.running && inventory.services.contains_key(unit);
        let is_first = !inventory.original_services.contains_key(unit) && !is_repair;
        let original = OriginalService { enabled: state.enabled, running: state.running };
        let is_due = differs && is_first && state.exists && !login::depends_on_service(unit);
        is_due.then(|| Operation::SaveService { unit: unit.to_owned(), original })
    }

    /// `changed` is `Some` if files of the service change now, or have changed since it last started or reloaded.
    fn service(
        &self,
        unit: &str,
        desired: &DesiredService,
        state: ObservedUnit,
        changed: Option<BTreeSet<String>>,
    ) -> Vec<Operation> {
        let only_reloads = |path: &String| desired.reload_on.contains(path) && !desired.restart_on.contains(path);
        let restart_due = self.observed.notes.restarts_due().any(|due| due == unit);
        let verb = match &changed {
            _ if desired.running && !state.running => Some(ServiceVerb::Start),
            _ if !desired.running && !state.idle => Some(ServiceVerb::Stop),
            None => None,
            Some(files) if !desired.running => files.is_empty().then_some(ServiceVerb::Stop),
            Some(files) if !restart_due && files.iter().all(only_reloads) => Some(ServiceVerb::Reload),
            Some(_) => Some(ServiceVerb::Restart),
        };
        let mut operations = Vec::new();
        if state.enabled == Some(!desired.enabled) {
            operations.push(Operation::Enable { unit: unit.to_owned(), enabled: desired.enabled });
        }
        if let Some(verb) = verb {
            let disrupts = match verb {
                ServiceVerb::Start if self.observed.inventory.services.contains_key(unit) => Disruption::Repair,
                _ if !state.running => Disruption::None,
                ServiceVerb::Reload | ServiceVerb::Stop if desired.graceful => Disruption::Reload,
                _ => Disruption::Restart,
            };
            let mut files = changed.unwrap_or_default();
            if self.observed.notes.is_stale(unit) {
                // An earlier batch was cut off after it wrote the files, so their changes are still to come into force.
                files.extend(desired.restart_on.iter().chain(&desired.reload_on).cloned());
            }
            operations.push(Operation::Service { unit: unit.to_owned(), verb, disrupts, files });
        }
        operations
    }

    /// Updates the inventory's list of the services that should run.
    pub(super) fn service_entries(&self) -> impl Iterator<Item = Operation> {
        let recorded = &self.observed.inventory.services;
        let units: BTreeSet<_> = recorded.keys().chain(self.desired.services.keys()).collect();
        units.into_iter().filter_map(move |unit| {
            let old = recorded.get(unit);
            let entry = match self.desired.services.get(unit) {
                Some(service) => service.value.running.then(|| ServiceEntry {
                    tree_paths: self.paths_to_record(&service.tree_paths, old.map(|entry| &entry.tree_paths)),
                    graceful: service.value.graceful,
                }),
                None if self.desired.withheld.contains(&HostResource::Service(unit.clone())) => old.cloned(),
                None => old.filter(|entry| !self.all_known(&entry.tree_paths)).cloned(),
            };
            (entry.as_ref() != old).then(|| Operation::TrackService { unit: unit.clone(), entry })
        })
    }
}
