//! Splits a host's operations into steps by what they disrupt.
//!
//! A file and the services that read it are always in the same batch, so a held restart holds its file too.

use std::collections::{BTreeMap, BTreeSet};

use orbiter_engine::disruption::{Change, Disruption};
use orbiter_engine::plan::Action;

use super::{FileEdit, HostPlanner, Operation, ServiceVerb, UserEdit};
use crate::applied::HostResource;
use crate::observe::PathEntry;
use crate::records::HostInventory;
use crate::resource;

#[derive(Default)]
pub struct Batch {
    pub operations: Vec<Operation>,
    pub actions: Vec<Action>,
    /// The host's inventory when the batch starts.
    pub inventory: HostInventory,
    /// The batch can cut Orbiter off, so it runs under the revert timer.
    pub needs_timer: bool,
    /// The files that the batch writes where nothing is yet.
    pub new_files: BTreeSet<String>,
    /// The files that the batch writes where a folder is.
    pub replaced_folders: BTreeSet<String>,
}

/// A host's batches run in this order, except for `FailingRepair`. Operations that are tied take their highest stage.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum BatchStage {
    Plain,
    Repair,
    /// A repair that has failed before runs last, so that it does not hold up the change that may fix the service.
    FailingRepair,
    Reload,
    /// Closing an account is a step of its own, so that the undo of another change cannot reopen it.
    Revocation,
    InPlace,
    Restart,
}

impl HostPlanner<'_> {
    pub(super) fn batches(&self, operations: Vec<Operation>, lacking: &BTreeMap<HostResource, Change>) -> Vec<Batch> {
        let actions: Vec<_> = operations.iter().map(|operation| self.action(operation, lacking)).collect();
        let stages = self.stages(&operations, &actions);
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (stage, entry) in stages.into_iter().zip(operations.into_iter().zip(actions)) {
            groups.entry((stage == BatchStage::FailingRepair, stage)).or_default().push(entry);
        }
        let mut inventory = None;
        let batch =
            |group| self.batch(group, inventory.get_or_insert_with(|| HostInventory::clone(&self.observed.inventory)));
        groups.into_values().map(batch).collect()
    }

    /// Takes all that Orbiter manages off the host in one step, with no trial.
    pub(super) fn removal_batch(&self) -> Batch {
        let operations: Vec<_> = self.operations().into_iter().chain([Operation::Unmark]).collect();
        let actions: Vec<_> = operations.iter().map(|operation| operation.action(self.observed)).collect();
        let group = operations.into_iter().zip(actions).collect();
        Batch { needs_timer: false, ..self.batch(group, &mut HostInventory::clone(&self.observed.inventory)) }
    }

    fn batch(&self, group: Vec<(Operation, Action)>, inventory: &mut HostInventory) -> Batch {
        let (operations, actions): (Vec<_>, Vec<_>) = group.into_iter().unzip();
        let before = inventory.clone();
        operations.iter().for_each(|operation| operation.record(inventory));
        let (mut shown, mut implied) = (Vec::new(), Vec::new());
        let touched = Operation::touched_by(&operations);
        for (operation, action) in operations.iter().zip(actions) {
            if operation.is_implied_by(&operations, &touched) {
                implied.push(action);
            } else {
                shown.push(action);
            }
        }
        // Each change is carried once, and by an action that is shown.
        let mut carried = BTreeSet::new();
        if let Some(last) = shown.last_mut() {
            last.changes.extend(implied.into_iter().flat_map(|action| action.changes));
        }
        for action in &mut shown {
            action.changes.retain(|change| carried.insert((change.subject.clone(), change.id.clone())));
        }
        let (mut new_files, mut replaced_folders) = (BTreeSet::new(), BTreeSet::new());
        for path in operations.iter().filter_map(Operation::path) {
            match self.observed.files.get(path) {
                Some(PathEntry::Nothing) => new_files.insert(path.to_owned()),
                Some(PathEntry::Folder { .. }) => replaced_folders.insert(path.to_owned()),
                _ => false,
            };
        }
        let needs_timer = operations.iter().any(|operation| operation.can_cut_off(&self.observed.login.user));
        Batch { operations, actions: shown, inventory: before, needs_timer, new_files, replaced_folders }
    }

    /// An operation on a resource that has a record either carries its change, or repairs drift.
    fn action(&self, operation: &Operation, lacking: &BTreeMap<HostResource, Change>) -> Action {
        let (action, altered) = (operation.action(self.observed), operation.alters());
        let is_recorded = altered.iter().any(|resource| self.observed.inventory.applied.contains_key(resource));
        let disrupts = action.disrupts.clone().max(if is_recorded { Disruption::Repair } else { Disruption::None });
        let of_graceful = match operation {
            Operation::Service { unit, files, .. } if !files.is_empty() => {
                self.desired.services.get(unit).and_then(|service| service.value.change.as_ref())
            }
            _ => None,
        };
        let changes = altered.iter().filter_map(|resource| lacking.get(resource)).chain(of_graceful);
        action.disrupting(disrupts).carrying(changes.cloned())
    }

    fn stages(&self, operations: &[Operation], actions: &[Action]) -> Vec<BatchStage> {
        let own = |(operation, action): (&Operation, &Action)| match (&action.disrupts, operation) {
            (Disruption::None, _) => BatchStage::Plain,
            (Disruption::Repair, Operation::Service { unit, verb: ServiceVerb::Start, .. })
                if self.observed.notes.has_failed_to_start(unit) =>
            {
                BatchStage::FailingRepair
            }
            (Disruption::Repair, _) => BatchStage::Repair,
            (Disruption::Reload, _) => BatchStage::Reload,
            (Disruption::InPlace, Operation::User { edit: UserEdit::Close(_), .. }) => BatchStage::Revocation,
            (Disruption::InPlace, _) => BatchStage::InPlace,
            _ => BatchStage::Restart,
        };
        let mut stages: Vec<_> = operations.iter().zip(actions).map(own).collect();
        let accounts = operations.iter().zip(&stages).filter(|(it, _)| makes_accounts(it)).map(|(_, it)| *it).max();
        for (operation, stage) in operations.iter().zip(&mut stages) {
            let unit = operation.unit().and_then(|unit| self.observed.units.get(unit));
            let needs_package = unit.is_some_and(|unit| !unit.exists);
            if needs_account(operation) || needs_package {
                *stage = accounts.unwrap_or(BatchStage::Plain).max(*stage);
            }
        }
        spread(&mut stages, &operations.iter().map(|operation| self.ties(operation)).collect::<Vec<_>>());
        if self.observed.facts.mark.is_none() {
            // A blank host serves nothing yet, and gets in one round trip all that restarts nothing.
            for stage in stages.iter_mut().filter(|stage| **stage != BatchStage::Restart) {
                *stage = BatchStage::Plain;
            }
        }
        stages
    }

    /// The resources that tie an operation to others, with which it shares a batch. All files and services of a tree
    /// entry that has a graceful service are tied together, and so is a file with those that it replaces as a folder.
    fn ties(&self, operation: &Operation) -> Vec<HostResource> {
        let inventory = &self.observed.inventory;
        let tree_paths = match operation {
            Operation::File { path, entry, .. } => {
                entry.as_ref().or(inventory.files.get(path)).map(|it| &it.tree_paths)
            }
            other => other.unit().and_then(|unit| {
                let desired = self.desired.services.get(unit).map(|service| &service.tree_paths);
                desired.or(inventory.services.get(unit).map(|entry| &entry.tree_paths))
            }),
        };
        let desired = self.desired.services.iter().map(|(unit, it)| (unit, it.value.graceful, &it.tree_paths));
        let recorded = inventory.services.iter().map(|(unit, it)| (unit, it.graceful, &it.tree_paths));
        let siblings = desired.chain(recorded).filter(|(_, graceful, theirs)| *graceful && Some(*theirs) == tree_paths);
        let siblings = siblings.map(|(unit, ..)| HostResource::Service(unit.clone()));
        let is_managed = |path: &&str| inventory.files.contains_key(*path) || self.desired.files.contains_key(*path);
        let above = operation.path().into_iter().flat_map(resource::folders_of).filter(is_managed);
        operation.resources().into_iter().chain(siblings).chain(above.map(HostResource::of_file)).collect()
    }
}

fn makes_accounts(operation: &Operation) -> bool {
    matches!(operation, Operation::User { edit: UserEdit::Create { .. }, .. } | Operation::Install { from: None, .. })
}

/// Whether the operation writes a file whose owner or folder may come with a new account.
fn needs_account(operation: &Operation) -> bool {
    let Operation::File { path, edit: FileEdit::Write(file) | FileEdit::Attributes(file), .. } = operation else {
        return false;
    };
    path.starts_with("/home/") || file.owner != "root" || file.group != "root"
}

/// Raises each stage to the highest among those that it is tied to, directly or through others.
fn spread(stages: &mut [BatchStage], ties: &[Vec<HostResource>]) {
    let mut highest: BTreeMap<&HostResource, BatchStage> = BTreeMap::new();
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for (stage, resources) in stages.iter_mut().zip(ties) {
            let tied = resources.iter().filter_map(|resource| highest.get(resource).copied());
            *stage = tied.fold(*stage, BatchStage::max);
            if *stage == BatchStage::Plain {
                continue;
            }
            for resource in resources {
                has_changed |= highest.insert(resource, *stage) != Some(*stage);
            }
        }
    }
}
